"""The labels that an input carries along an axis."""

import collections
import functools
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxent._arrays import Logits
from jaxent.inputs import frames
from jaxent.inputs.keys import keys, kinds


class Labels:
    """A label for each place on an axis. It is hashable, so a pytree can hold it as static.

    Attributes:
        values: A pandas index, an array, a range or a tuple. It never changes.
        unordered: The labels are the keys of a dict, so their positions mean nothing.
        made_up: They are positions that the user never gave, like those of a default index.
    """

    def __init__(self, values: Any, unordered: bool = False, made_up: bool = False) -> None:
        self.values: Any = tuple(values) if isinstance(values, list) else values
        self.unordered = unordered
        self.made_up = made_up or (hasattr(values, "step") and not isinstance(values, range))

    @functools.cached_property
    def keys(self) -> Sequence[Any]:
        return keys(self.values)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.values))

    @property
    def axis_names(self) -> list[Any]:
        """What a pandas index is called, or each level of a MultiIndex."""
        return list(getattr(self.values, "names", [None]))

    @functools.cached_property
    def is_positions(self) -> bool:
        """Whether the labels are 0 to n − 1 in order, and so may be no labels at all."""
        if self.unordered or self.axis_names != [None]:
            return False
        if hasattr(self.values, "step"):
            return not len(self) or (self.values[0], self.values[-1]) == (0, len(self) - 1)
        first = self.values[:1]
        return len(first) == 1 and keys(first) == (0,) and self.keys == tuple(range(len(self)))

    @property
    def is_default(self) -> bool:
        """Whether the labels are a default index. Those that `value_counts` finds are never so."""
        return self.made_up and self.is_positions

    @property
    def is_numeric(self) -> bool:
        return kinds(self.keys).keys() == {"number"} and None not in self.keys

    @property
    def is_ascending(self) -> bool:
        return self.is_numeric and all(a < b for a, b in itertools.pairwise(self.keys))

    @property
    def checksum(self) -> np.float32:
        """A number that is never zero, and almost surely differs for other labels."""
        total, names = 0, self.axis_names
        # Levels go in the order of their names, so that a transposed table differs.
        for i in sorted(range(len(names)), key=lambda i: str(names[i])):
            level = self.values.get_level_values(i) if len(names) > 1 else self.values
            values = np.asarray(level)
            if values.dtype.kind in "iuM":
                data = values.astype("M8[ns]" if values.dtype.kind == "M" else np.int64).tobytes()
            else:
                data = "\0".join(map(str, values.tolist())).encode(errors="replace")
            total = zlib.crc32(data, total)
        return np.float32(1 + total % (2**24 - 1))  # exact in float32

    def of_one_type(self, other: Labels) -> bool:
        """Whether pandas can compare them as they are, many times faster than by their keys."""
        found = [getattr(x.values, "inferred_type", None) for x in (self, other)]
        plain = found[0] == found[1] and found[0] in ("integer", "string", "datetime64")
        return plain and self.values.dtype == other.values.dtype

    def places_of(self, other: Labels, name: str) -> np.ndarray:
        """Where each of the other's labels is among these, or −1."""
        if self.of_one_type(other) and self.values.is_unique:
            return self.values.get_indexer(other.values)
        places = {label: place for place, label in enumerate(self.keys)}
        if len(places) < len(self):
            raise repeated(collections.Counter(self.keys).most_common(1)[0][0], name)
        return np.array([places.get(label, -1) for label in other.keys], int)

    def same_as(self, other: Labels) -> bool:
        """Whether the labels are equal, place by place."""
        if self.values is other.values or len(self) != len(other):
            return len(self) == len(other)
        if self.axis_names != other.axis_names and self.level_order(other):
            return self.with_levels_of(other).same_as(other)
        if hasattr(self.values, "equals") and self.values.equals(other.values):
            return True
        return not self.of_one_type(other) and tuple(self.keys) == tuple(other.keys)

    def level_order(self, other: Labels) -> list[Any] | None:
        """The names of the other's levels, if both are a MultiIndex of the same variables."""
        names = other.axis_names
        return (
            names if len(set(names)) == len(names) > 1 and {*names} == {*self.axis_names} else None
        )

    def with_levels_of(self, other: Labels) -> Labels:
        order = self.level_order(other)
        return self if order is None else Labels(self.values.reorder_levels(order))

    def of_long_table(self, shape: tuple[int, ...]) -> tuple[Labels | None, Labels | None]:
        """The labels of the sets and of their candidates, if levels of this index hold them."""
        if self.is_default:
            return None, None
        index, count = self.values, self.values.nlevels
        codes = [index.get_level_values(i).factorize()[0].reshape(shape) for i in range(count)]
        of_sets = {i for i, level in enumerate(codes) if (level == level[:, :1]).all()}
        of_candidates = {i for i, level in enumerate(codes) if (level == level[0]).all()} - of_sets

        def kept(levels: set[int], rows: slice) -> Labels | None:
            return Labels(index[rows].droplevel([*{*range(count)} - levels])) if levels else None

        return kept(of_sets, np.s_[:: shape[1]]), kept(of_candidates, np.s_[: shape[1]])

    def sides(self) -> list[Labels] | None:
        """The labels of each level, if this index runs through all their combinations in turn."""
        if len(self.axis_names) == 1:
            return [self]
        levels = [self.values.unique(i) for i in range(len(self.axis_names))]
        is_grid = math.prod(map(len, levels)) == len(self)
        is_grid = is_grid and self.values.from_product(levels).equals(self.values)
        return list(map(Labels, levels)) if is_grid else None

    def __len__(self) -> int:
        return len(self.values)

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Labels)
            and self.same_as(other)
            and (self.is_default, self.axis_names[1:]) == (other.is_default, other.axis_names[1:])
        )

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, keys(self.values[:4])))
        return f"[{shown}{', …' * (len(self) > 4)}]"


def cells_of(axes: Sequence[Labels]) -> Labels:
    """A label for each cell of a pandas frame, by rows."""
    import pandas as pd  # whoever gave an index has it

    places = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
    levels = [
        index.get_level_values(level).take(at)
        for index, at in zip((axis.values for axis in axes), places, strict=True)
        for level in range(index.nlevels)
    ]
    return Labels(pd.MultiIndex.from_arrays(levels))


def repeated(label: Any, name: str) -> ValueError:
    return ValueError(
        f"The label {label!r} is repeated in {name}, so it cannot be matched. Make the names, or "
        "the index, unique, or pass an array to go by position."
    )


def unwrapped(data: Any) -> Any:
    return data.values if isinstance(data, Logits) else data


def index_of(data: Any) -> Labels | None:
    """The labels of the first axis: an index, or the keys of a dict."""
    data = unwrapped(data)
    if isinstance(data, Mapping):
        return Labels(tuple(data), unordered=True)
    index = frames.index(data)
    return None if index is None else Labels(index)


def columns_of(data: Any, name: str) -> Labels | None:
    """The labels of the last axis of a frame, or of a list of series or of frames."""
    data = unwrapped(data)
    if frames.is_frame(data):
        return Labels(frames.headers(data))
    if not (isinstance(data, list | tuple) and data and not np.isscalar(data[0])):
        return None
    found = [
        (i, labels)
        for i, item in enumerate(data)
        if not isinstance(item, list | tuple | np.ndarray)
        and (labels := last_axis_of(item, name)) is not None
    ]
    for i, labels in found:
        if not labels.same_as(found[0][1]):
            raise ValueError(
                f"{name}[{i}] has the labels {labels}, but {name}[{found[0][0]}] has "
                f"{found[0][1]}. Join them into one frame, which matches them by label."
            )
    return found[0][1] if found else None


def last_axis_of(data: Any, name: str) -> Labels | None:
    columns = columns_of(data, name)
    return index_of(data) if columns is None else columns
