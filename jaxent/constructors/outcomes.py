"""Inputs with an entry for each outcome of a moment problem."""

import collections
import itertools
from typing import Any

import numpy as np

from jaxent._arrays import Array
from jaxent.features.base import FeatureMap
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, masses
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.matching import Axis, take


class Outcomes:
    """Reads such inputs, flat or as tables, and matches them to the rows of the features.

    Attributes:
        labels: Those of the rows, from the features or else from the first input that has any.
        sides: Those along each axis of the table that the features know of, if an input has any.
    """

    def __init__(self, features: FeatureMap, name: str = "features") -> None:
        if len(features.rows) != 1:
            raise ValueError(
                f"{name} must have shape [n, k], but have {(*features.rows, features.size)}. "
                "For several contexts use conditional_problem."
            )
        self.features, self.labels = features, features.row_labels
        self.sides: list[Labels] | None = None
        self._rows = Axis(f"the rows of {name}", self.labels, of_rows=True)
        self._axes: dict[tuple, Axis] = collections.defaultdict(lambda: Axis("the table"))

    def counts(self, data: Any) -> Array:
        values = masses(data, "counts")
        unseen = values.ravel() == 0 if isinstance(values, np.ndarray) else False
        return self._arranged(data, values, "counts", True, unseen)

    def prior(self, data: Any) -> Array:
        return self._arranged(data, numbers(data, "prior"), "prior", False, True)

    def _arranged(self, data: Any, values: Array, name: str, absent: bool, spare: Any) -> Array:
        axes = [index_of(data), columns_of(data, name)]
        if axes[1] is None or 1 in values.shape:
            axes = [axes[axes[1] is not None and values.shape[-1] != 1]]
        labels = axes[0] if len(axes) == 1 else self._cells(*axes)
        places = self._rows.places(labels, name, absent=absent, spare=spare)
        if places is not None:
            return take(values.ravel(), places)
        if self.features.row_labels is None or labels is None:
            self._note_sides(axes, name)
        self.labels = self.labels or labels
        rows, table = self.features.rows, self.features.table_shape
        # Neighbouring axes may be merged, as in the rows of a crosstab.
        merged = table is None or {1, *np.cumprod(table)}.issuperset(np.cumprod(values.shape))
        if values.size != rows[0] or not merged:
            check_shape(values, name, rows, table or rows)
        return values.ravel()

    def _cells(self, index: Labels | None, columns: Labels | None) -> Labels | None:
        """A label for each cell of a table, if the features' rows have labels of that form."""
        rows = self.features.row_labels
        if not (rows and index and columns):
            return None
        if len(names := index.axis_names + columns.axis_names) != len(rows.axis_names):
            return None
        sides = ([x if isinstance(x, tuple) else (x,) for x in s.values] for s in (index, columns))
        cells = [row + column for row, column in itertools.product(*sides)]
        return Labels(rows.values.from_tuples(cells, names=names))

    def _note_sides(self, axes: list[Labels | None], name: str) -> None:
        """A table goes by position, stacked or not, so it must be in order and like others."""
        shape, first = self.features.table_shape, axes[0]
        if first is None or (len(axes) == 1 and len(first.axis_names) == 1):
            return
        sides = [side for labels in axes if labels for side in labels.sides() or [labels]]
        fits = tuple(map(len, sides)) == shape
        stacked = len(axes) == 1 and shape is not None and len(first.axis_names) == len(shape)
        if stacked and not (fits and all(x.is_ascending or not x.is_numeric for x in sides)):
            raise ValueError(
                f"The index of {name}, {first}, does not run in order through a table of shape "
                f"{shape}. To match it by label, .unstack() it, filling any gaps. To go by "
                "position, pass .to_numpy()."
            )
        for key, each in (("axis", axes), ("side", sides)):
            for axis, labels in enumerate(each):
                self._axes[key, len(each), axis].places(labels, name)
        self.sides = self.sides or (sides if fits else None)
