"""A distribution over candidates in each of many contexts."""

from typing import Any

import numpy as np

from jaxent.constructors.assembly import Data, assemble, precision
from jaxent.constructors.candidates import Candidates
from jaxent.constructors.groups import ChoiceSets
from jaxent.constructors.targets import Goals, arranged_goals
from jaxent.features.base import FeatureMap
from jaxent.features.combined import as_map
from jaxent.features.per_feature import FeatureOrder
from jaxent.placement import on_automatic_axes
from jaxent.table_problem import TableProblem


@on_automatic_axes
def conditional_problem(
    features: Any,
    observed: Any = None,
    *,
    groups: Any = None,
    targets: Any = None,
    mask: Any = None,
    sample_weight: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> TableProblem:
    """A model P(y|x) ∝ q(y|x)·exp(w·f(x, y)) for N contexts of Y candidates each.

    Args:
        features: An array `[N, Y, k]` or a feature map.
        observed: The index of the chosen candidate `[N]`, or counts `[N, Y]`, which may be flat.
            Several choices in one context are independent draws.
        groups: For a long table of features `[n, k]`, the id of each row's choice set, in one
            column or several. Sets may differ in size, and rows come in any order. `observed`,
            `mask`, `prior` and the fitted `probs` then have an entry for each row, and
            `sample_weight` one for each row or set.
        targets: As in `moment_problem`. By default, the observed means.
        mask: `[N, Y]`, true where a candidate is available. The features of the others are
            ignored, and may be NaN.
        sample_weight: How many times each context counts, `[N]`.
        prior: `[Y]` or `[N, Y]`, as weights or `Logits`.
        l2: As in `moment_problem`.
        l1: As in `moment_problem`.

    >>> import jaxent
    >>> prices = [[[1.0], [2.0]], [[3.0], [2.0]], [[1.0], [2.0]]]
    >>> choices = jaxent.conditional_problem(prices, [0, 1, 1])
    >>> print(jaxent.solve(choices).weights.round(4))  # −log 2
    [-0.6931]
    """
    features = as_map(features)
    goals = arranged_goals(FeatureOrder(features), targets, l1, l2)
    return of_candidates(features, groups, Data(observed, sample_weight, mask, prior), goals)


def of_candidates(
    features: FeatureMap, groups: Any, given: Data, goals: Goals, dtype: np.dtype | None = None
) -> TableProblem:
    """The problem for data as the user gave it."""

    def build(features: FeatureMap, data: Data) -> TableProblem:
        chosen = precision(features, goals.targets, data.prior) if dtype is None else dtype
        features, offsets = features.prepared(chosen, data.mask, True)
        return assemble(features, offsets, chosen, data, goals)

    if groups is None:
        return build(features, Candidates(features).read(given))
    sets = ChoiceSets(groups, features)
    with sets.errors_by_row():
        return build(sets.features, sets.read(given))
