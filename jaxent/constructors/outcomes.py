"""Inputs with an entry for each outcome of a moment problem."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxent._arrays import Array
from jaxent.features.base import FeatureMap
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, masses
from jaxent.inputs.labels import Labels, cells_of, columns_of, index_of
from jaxent.inputs.matching import Axis, take


class Outcomes:
    """Reads such inputs, flat or as tables, and matches them to the rows of the features.

    Attributes:
        labels: Those of the rows, from the features or else from the first input that has any.
        features: The map, with the labels of its table if an input has given them.
    """

    def __init__(self, features: FeatureMap, name: str = "features") -> None:
        if len(features.rows) != 1:
            raise ValueError(
                f"{name} must have shape [n, k], but have {(*features.rows, features.size)}. "
                "For several contexts use conditional_problem."
            )
        self.features, self.labels = features, features.row_labels
        self._rows = Axis(f"the rows of {name}", self.labels, of_rows=True)
        self._axes: dict[tuple, Axis] = collections.defaultdict(lambda: Axis("the table"))
        self._names: dict[str, list] = {}
        if sides := features.table_sides:
            self._agree("side", sides, "the fitted table")

    def counts(self, data: Any) -> Array:
        values = masses(data, "counts")
        unseen = values.ravel() == 0 if isinstance(values, np.ndarray) else False
        return self._arranged(data, values, "counts", True, unseen)

    def prior(self, data: Any) -> Array:
        return self._arranged(data, numbers(data, "prior"), "prior", False, True)

    def _arranged(self, data: Any, values: Array, name: str, absent: bool, spare: Any) -> Array:
        index, columns = index_of(data), columns_of(data, name)
        if columns is None or values.shape[-1] == 1:
            axes = [index]
        else:
            axes = [columns] if 1 in values.shape else [index, columns]
        labels = axes[0] if len(axes) == 1 else self._cells(*axes)
        rows = self.features.row_labels
        # The cells of a table can be matched only to rows that are labelled as cells.
        if len(axes) == 1 or (rows and labels and len(rows.axis_names) == len(labels.axis_names)):
            places = self._rows.places(labels, name, absent=absent, spare=spare)
            if places is not None:
                return take(values.ravel(), places)
        if rows is None or len(rows.axis_names) == 1:
            self._note_sides(axes, name)
        self.labels = self.labels or labels
        flat, table = self.features.rows, self.features.table_shape
        # Neighbouring axes may be merged, as in the rows of a crosstab.
        merged = table is None or {1, *np.cumprod(table)}.issuperset(np.cumprod(values.shape))
        if values.size != flat[0] or not merged:
            check_shape(values, name, flat, table or flat)
        return values.ravel()

    @staticmethod
    def _cells(index: Labels | None, columns: Labels | None) -> Labels | None:
        if not (index and columns) or (index.is_default and columns.is_default):
            return None
        return cells_of([index, columns])

    def _note_sides(self, axes: list[Labels | None], name: str) -> None:
        """A table goes by position, stacked or not, so it must be in order and like others."""
        shape, first = self.features.table_shape, axes[0]
        if first is None or (len(axes) == 1 and len(first.axis_names) == 1):
            return
        sides = [side for labels in axes if labels for side in labels.sides() or [labels]]
        fits = tuple(map(len, sides)) == shape
        in_order = len(axes) > 1 or all(x.is_ascending or not x.is_numeric for x in sides)
        levels = sum(len(labels.axis_names) for labels in axes if labels)
        if shape and len(axes) < levels == len(shape) and not (fits and in_order):
            raise ValueError(
                f"The index of {name}, {first}, does not run in order through a table of shape "
                f"{shape}. To match it by label, sort it and fill any gaps. To go by position, "
                "pass .to_numpy()."
            )
        self._agree("axis", axes, name)
        self._agree("side", sides, name)
        if fits and not self.features.table_sides:
            self.features = self.features.with_sides(tuple(sides))

    def _agree(self, kind: str, axes: Sequence[Labels | None], name: str) -> None:
        for place, labels in enumerate(axes):
            self._axes[kind, len(axes), place].places(labels, name)
        names = [labels and labels.axis_names for labels in axes]
        known = self._names.setdefault(kind, names)
        if names != known and sorted(map(str, names)) == sorted(map(str, known)):
            raise ValueError(f"The axes of {name}, {names}, must be in the order {known}.")
