"""One distribution over listed outcomes."""

from typing import Any

from jaxent.constructors.assembly import Data, assemble, precision
from jaxent.constructors.outcomes import Outcomes
from jaxent.constructors.priors import read_prior
from jaxent.constructors.targets import arranged_goals
from jaxent.features.combined import as_map
from jaxent.features.per_feature import FeatureOrder
from jaxent.placement import on_automatic_axes
from jaxent.table_problem import TableProblem


@on_automatic_axes
def moment_problem(
    features: Any,
    targets: Any = None,
    *,
    counts: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> TableProblem:
    """The distribution over n outcomes that is closest to a prior, given some moments.

    Args:
        features: `[n, k]`: an array, a DataFrame, a sparse matrix or a feature map.
        targets: The wanted means `[k]`, or constraints such as `between(lower, upper)`. By
            default, the means under `counts`.
        counts: How often each outcome was observed, `[n]`.
        prior: Non-negative weights `[n]`, or `Logits`. Outcomes of weight zero are ruled out.
            With no prior the solution has maximum entropy.
        l2: Subtracts ½·l2·w² from the mean log-likelihood. A scalar, or one for each weight.
        l1: Subtracts l1·|w| likewise.

    Labelled targets and penalties are matched to the features' columns, and labelled counts and
    priors to their rows. An outcome that `counts` leaves out was not observed. `counts` and `prior`
    may also be tables with n cells, which are flattened by rows.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> print(jaxent.solve(die).probs.round(3))
    [0.054 0.079 0.114 0.165 0.24  0.347]
    """
    features = as_map(features)
    outcomes = Outcomes(features)
    prior = read_prior(prior, outcomes.prior)
    counts = None if counts is None else outcomes.counts(counts)[None]
    features = outcomes.features
    goals = arranged_goals(FeatureOrder(features), targets, l1, l2)
    dtype = precision(features, goals.targets, prior)
    data = Data(counts, prior=prior, labels=outcomes.labels)
    features, offsets = features.prepared(dtype, None, True)
    return assemble(features, offsets, dtype, data, goals)
