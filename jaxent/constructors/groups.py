"""A long table, with a row for each candidate, laid out as choice sets padded to one size."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent.constructors.assembly import Data
from jaxent.constructors.candidates import as_mask
from jaxent.constructors.priors import read_prior
from jaxent.features.base import FeatureMap
from jaxent.features.selection import take_rows
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.categories import as_categories, encode_column, shape_of
from jaxent.inputs.checks import check_shape, masses, require, reworded
from jaxent.inputs.keys import keys
from jaxent.inputs.labels import Labels, index_of
from jaxent.inputs.limits import check_size
from jaxent.inputs.matching import Axis, row_index, same_rows, take

_MODEST_PADDING = 4  # times the size of the input: so much is allowed at any size


def _as_ids(groups: Any) -> Any:
    """Several columns, such as a person and a task, make one id together."""
    if not frames.is_frame(groups):
        return as_categories(groups)
    coded = (encode_column(column, "groups") for column in frames.columns(groups))
    return np.fromiter(zip(*(levels[codes] for codes, levels in coded), strict=True), object)


class ChoiceSets:
    """Sets are in the order of their ids, and candidates in the order of the table.

    Attributes:
        ids: The id of each set, `[N]`.
        sets: The set of each row, `[n]`.
        places: The flat place of each row in `[N, Y]`.
        rows: The row in each place, `[N, Y]`. Padding repeats the first row of its set.
        filled: False for padding, `[N, Y]`.
        features: Those of the candidates in each place.
        indexes: The row labels of each input that has been read.
    """

    def __init__(self, groups: Any, features: FeatureMap) -> None:
        if len(features.rows) != 1:
            raise ValueError(
                "With groups, the features must be a long table with a row for each candidate, "
                f"but they have shape {(*features.rows, features.size)}."
            )
        if is_traced(groups):
            raise ValueError("groups decides the shapes, so it cannot be traced. Close over it.")
        self.indexes = {"features": features.row_labels, "groups": row_index(groups, "groups")}
        groups, (count,) = _as_ids(groups), features.rows
        if shape_of(groups) != (count,):
            raise ValueError(
                f"groups has shape {shape_of(groups)}, but needs an id for each of {count} rows. "
                "Give several columns of ids as a frame."
            )
        self.sets, self.ids = encode_column(groups, "groups")
        sizes = np.bincount(self.sets)
        shape = (len(sizes), int(sizes.max()))
        check_size(
            (*shape, max(features.work // count - 1, 1)),
            "Padded to the largest of the groups, the features",
            f"The set {self._id(sizes.argmax())!r} has {shape[1]:,} rows, where the median is "
            f"{np.median(sizes):g}. Check its id, or sample its candidates.",
            given=_MODEST_PADDING * features.work,
        )
        order = np.sort(self.sets * count + np.arange(count)) % count  # a fast stable argsort
        starts = np.cumsum(sizes) - sizes
        self.filled = np.arange(shape[1]) < sizes[:, None]
        self.rows = order[starts[:, None] + np.arange(shape[1]) * self.filled]
        self.places = np.empty(count, np.int32)
        self.places[order] = np.flatnonzero(self.filled)
        self.features = take_rows(features, self.rows)

    def _id(self, index: Any) -> Any:
        return keys(self.ids[index : index + 1])[0]

    def read(self, given: Data) -> Data:
        observed, weights, mask, prior = given[:4]
        observed = None if observed is None else self._table(observed, "observed")
        weights = None if weights is None else self._weights(weights)
        padding = None if self.filled.all() else self.filled
        mask = padding if mask is None else as_mask(self._table(mask, "mask"))
        prior = read_prior(prior, lambda data: self._table(data, "prior"))
        return Data(observed, weights, mask, prior, same_rows(self.indexes), self.places)

    def _table(self, data: Any, name: str) -> Array:
        """A value for each row, as `[N, Y]` with zeros for padding."""
        self.indexes[name] = row_index(data, name)
        values = numbers(data, name)
        check_shape(values, name, self.sets.shape)
        return namespace(values).where(self.filled, values[self.rows], np.zeros((), values.dtype))

    def _weights(self, data: Any) -> Array:
        """The weight of each set, from one for each row or one for each set."""
        name, labels = "sample_weight", index_of(data)
        weights = masses(data, name)
        if weights.shape == self.sets.shape and not (labels and labels.unordered):
            self.indexes[name] = labels
            same_rows(self.indexes)
            first = weights[self.rows[:, 0]]
            complaint = "= {} differs from that of the first row of its set. A set has one weight."
            return require(weights == first[self.sets], weights, name, complaint)[self.rows].max(1)
        if labels is not None and not labels.is_default:
            ids = Axis("the ids in groups", Labels(keys(self.ids)))
            return take(weights, ids.places(labels, name, spare=True))
        check_shape(weights, name, self.sets.shape, self.ids.shape)
        if (np.diff(self.rows[:, 0]) < 0).any():
            raise ValueError(
                "The table is not sorted by groups, so it is not clear which set each "
                "sample_weight is for. Give a weight for each row, or a Series or a dict by id."
            )
        return weights

    @contextlib.contextmanager
    def errors_by_row(self) -> Iterator[None]:
        """Errors raised within name the table's rows, and not places in the padded sets."""

        def row(found: re.Match) -> str:
            return f"{found[1]}[{self.rows[int(found[2]), int(found[3])]}"

        with (
            reworded(r"^(\w+)\[(\d+), (\d+)", row),
            reworded(r"^context\[(\d+)\]", lambda found: f"The set {self._id(int(found[1]))!r}"),
        ):
            yield
