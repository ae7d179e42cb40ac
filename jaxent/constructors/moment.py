"""One distribution over listed outcomes."""

import itertools
from typing import Any

import numpy as np

from jaxent._arrays import Array
from jaxent.constructors.assembly import Data, assemble, precision
from jaxent.constructors.priors import read_prior
from jaxent.constructors.targets import arranged_goals
from jaxent.features.base import FeatureMap
from jaxent.features.combined import as_map
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, non_negative
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.matching import Axis, take
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem


@on_automatic_axes
def moment_problem(
    features: Any,
    targets: Any = None,
    *,
    counts: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> Problem:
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
    outcomes, goals = Outcomes(features), arranged_goals(features, targets, l1, l2)
    prior = read_prior(prior, outcomes.prior)
    dtype = precision(features, goals.targets, prior)
    if counts is not None:
        counts = outcomes.counts(counts, dtype)[None]
    data = Data(counts, prior=prior, labels=outcomes.labels)
    features, offsets = features.prepared(dtype, None, True)
    return assemble(features, offsets, dtype, data, goals)


class Outcomes:
    """Reads inputs that have an entry for each row of the features.

    Attributes:
        labels: Those of the rows, from the features or else from the first input that has any.
    """

    def __init__(self, features: FeatureMap, name: str = "features") -> None:
        if len(features.rows) != 1:
            raise ValueError(
                f"{name} must have shape [n, k], but have {(*features.rows, features.size)}. "
                "For several contexts use conditional_problem."
            )
        self.features, self.labels = features, features.row_labels
        self._rows = Axis(f"the rows of {name}", self.labels, of_rows=True)
        self._sides = Axis("the rows of the table"), Axis("the columns of the table")

    def counts(self, data: Any, dtype: np.dtype) -> Array:
        values = numbers(data, "counts")
        with np.errstate(over="ignore"):
            flat = non_negative(values.astype(dtype, copy=False).ravel(), "counts")
        unseen = flat == 0 if isinstance(flat, np.ndarray) else False
        return self._arranged(data, flat.reshape(values.shape), "counts", True, unseen)

    def prior(self, data: Any) -> Array:
        return self._arranged(data, numbers(data, "prior"), "prior", False, True)

    def _arranged(self, data: Any, values: Array, name: str, absent: bool, spare: Any) -> Array:
        labels = self._labels(data, values, name)
        places = self._rows.places(labels, name, absent=absent, spare=spare)
        if places is not None:
            return take(values.ravel(), places)
        self.labels = self.labels or labels
        rows, table = self.features.rows, self.features.table_shape
        # Neighbouring axes may be merged, as in the rows of a crosstab.
        ends = {1, *np.cumprod(table or values.shape)}
        if values.size == rows[0] and ends.issuperset(np.cumprod(values.shape)):
            return values.ravel()
        check_shape(values, name, rows, table or rows)
        return values

    def _labels(self, data: Any, values: Array, name: str) -> Labels | None:
        """A label for each cell, if there are any to match."""
        index, columns = index_of(data), columns_of(data, name)
        if columns is None or values.shape[1:] == (1,):
            return index
        if len(values) == 1:
            return columns
        rows = self.features.row_labels
        if rows and index and len(rows.axis_names) == len(index.axis_names + columns.axis_names):
            sides = (
                [x if isinstance(x, tuple) else (x,) for x in s.values] for s in (index, columns)
            )
            cells = [row + column for row, column in itertools.product(*sides)]
            return Labels(
                rows.values.from_tuples(cells, names=index.axis_names + columns.axis_names)
            )
        for side, labels in zip(self._sides, (index, columns), strict=True):
            side.places(labels, name)  # two tables must agree
        return None
