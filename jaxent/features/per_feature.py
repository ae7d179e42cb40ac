"""Inputs with an entry for each weight are put in the features' order, by label."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxent.features.base import FeatureMap, default_names
from jaxent.features.crossed import Crossed
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.keys import with_axis_names
from jaxent.inputs.labels import Labels, cells_of, columns_of, index_of
from jaxent.inputs.matching import Axis


def is_labelled(data: Any) -> bool:
    """Whether the data comes in a container that can hold labels."""
    return isinstance(data, Mapping) or frames.is_series(data) or frames.is_frame(data)


class FeatureOrder:
    """Arranges the inputs of one call, so that it can also see if they disagree with each other."""

    def __init__(self, features: FeatureMap) -> None:
        self.features = features

    @functools.cached_property
    def _flat(self) -> Axis:
        return Axis("the features", *self.features.feature_labels)

    def _as_shown(self, labels: Labels | None) -> Axis | None:
        """Features with no names are shown as f0, f1 and so on, and answer to those."""
        if self._flat.spellings or not labels or not str(labels.keys[0]).startswith("f"):
            return None
        shown = Labels(default_names(self.features.size))
        return Axis("the features", shown) if {*labels.keys} == {*shown.keys} else None

    @functools.cached_property
    def _table(self) -> tuple[Axis, Axis]:
        """The rows and the columns of a classifier's weights."""
        assert isinstance(self.features, Crossed)
        classes = self.features.free_classes
        return (
            Axis("the inputs and the intercept", *self.features.input_labels),
            Axis("the classes", Labels(classes) if len(classes) > 1 else None),
        )

    @functools.cached_property
    def _inputs(self) -> Axis:
        assert isinstance(self.features, Crossed)
        return Axis("the columns of X", *self.features.inputs.feature_labels)

    def arrange(
        self, data: Any, name: str, part: slice | None = None, by_input: bool = False
    ) -> Any:
        """An array, or a list for a dict. Data with no labels stays as it is.

        Args:
            part: The flat features that the data is for, if not all.
            by_input: Whether a classifier's data may have an entry for each input alone.
        """
        if data is None or isinstance(data, np.ndarray):
            return data
        if isinstance(data, Mapping):
            data = _flattened(data)
        elif (columns := columns_of(data, name)) is not None:
            return self._arrange_table(data, columns, name, part, by_input)
        elif not frames.is_series(data):
            return data
        labels = index_of(data)
        axis = self._inputs if by_input else self._axis(labels, part)
        places = axis.places(labels if by_input else _qualified(labels, self._flat), name)
        if isinstance(data, Mapping) or getattr(data, "dtype", None) == np.dtype(object):
            items = list(data.values() if isinstance(data, Mapping) else data)  # maybe constraints
            return items if places is None else [items[place] for place in places]
        return numbers(data, name)[slice(None) if places is None else places]

    def _axis(self, labels: Labels | None, part: slice | None) -> Axis:
        if part is None or labels is None:
            return self._as_shown(labels) or self._flat
        spellings = (Labels(tuple(each.keys[part])) for each in self._flat.spellings)
        return Axis(f"features {part.start} to {part.stop - 1}", *spellings)

    def _arrange_table(
        self, data: Any, columns: Labels, name: str, part: slice | None, by_input: bool
    ) -> Any:
        table, index = numbers(data, name), index_of(data)
        if isinstance(self.features, Crossed) and table.ndim == 2 and part is None:
            rows, classes = self._table
            rows = self._inputs if by_input and len(table) == self.features.inputs.size else rows
            return classes.arrange(rows.arrange(table, index, name, 0), columns, name)
        if table.shape in ((1, table.size), (table.size, 1)):
            labels = columns if len(table) == 1 else index  # one row is how polars gives means
        elif index and not (index.is_default and columns.is_default) and self._flat.spellings:
            labels = cells_of([index, columns])
        else:
            return table  # unlabelled, or left to the check of its shape
        return self._axis(labels, part).arrange(table.ravel(), _qualified(labels, self._flat), name)


def _flattened(data: Mapping) -> Mapping:
    """`{column: {level: value}}` as `{(column, level): value}`."""
    flat = {}
    for outer, value in data.items():
        if index_of(value) is None:
            flat[outer] = value
        else:
            flat.update({(outer, inner): item for inner, item in value.items()})
    return flat


def _qualified(labels: Labels | None, features: Axis) -> Labels | None:
    """An index is often named after its variables, which tells like levels apart."""
    if labels is None or None in (names := labels.axis_names):
        return labels
    cells = labels.keys if len(names) > 1 else zip(labels.keys)
    qualified = [with_axis_names(names, cell) for cell in cells]
    known = any({*qualified} <= {*each.keys} for each in features.spellings)
    return Labels(qualified) if known else labels
