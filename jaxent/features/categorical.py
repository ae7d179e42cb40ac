"""Indicators of categories, with no one-hot matrix."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static
from jaxent.features.base import Entrywise, FeatureMap, Offsets, lanes, padded_rows
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.categories import (
    as_categories,
    encode_column,
    encode_in_order,
    is_fractional,
    look_up,
    shape_of,
)
from jaxent.inputs.checks import finite, is_code, require
from jaxent.inputs.keys import keys
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.limits import check_size
from jaxent.inputs.matching import Axis


@pytree
class Categorical(FeatureMap):
    """Row i has `values[i, c]` at feature `codes[i, c]`: one, or zero for an unknown level.

    Attributes:
        levels: Those of each column. A range stands for codes that were given as such.
        headers: The names of the columns.
    """

    codes: Array
    values: Array
    rows: tuple[int, ...] = static()
    levels: tuple[Labels, ...] = static()
    headers: Labels | None = static()
    row_labels: Labels | None = static(default=None)

    @property
    def size(self) -> int:
        return sum(map(len, self.levels))

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        if self.headers is None:
            return None
        columns = zip(self.headers.names, self.levels, strict=True)
        return tuple(f"{header}={level}" for header, levels in columns for level in levels.names)

    @property
    def feature_labels(self) -> list[Labels]:
        """A name, a column and a level, or a level alone where that leaves no doubt."""
        headers = self.headers.keys if self.headers else range(len(self.levels))
        columns = zip(headers, self.levels, strict=True)
        pairs = [(header, level) for header, levels in columns for level in levels.keys]
        return [*super().feature_labels, Labels(pairs), Labels([level for _, level in pairs])]

    def scores(self, weights: Array) -> jax.Array:
        # Reading from copies of the weights makes the transpose add in lanes.
        copies = lanes(self.codes.size, self.size, weights.dtype)
        table = jnp.broadcast_to(weights, (copies, *weights.shape)).reshape(-1, *weights.shape[1:])
        lane = jnp.arange(len(self.codes), dtype=np.int32)[:, None] % copies
        terms = table.at[self.codes + lane * self.size].get(mode="promise_in_bounds")
        values = self.values.reshape(*self.values.shape, *[1] * (weights.ndim - 1))
        return (values.astype(weights.dtype) * terms).sum(1)

    def padded(self, count: int) -> Self:
        codes, values = (padded_rows(x, self.rows[0], count) for x in (self.codes, self.values))
        return dataclasses.replace(self, codes=codes, values=values, rows=(count, *self.rows[1:]))

    def entrywise(self, function: Entrywise) -> Self:
        return dataclasses.replace(self, values=function(jnp.asarray(self.values, jnp.float32)))

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        return dataclasses.replace(self, row_labels=None), (np.zeros((1, self.size), dtype),)


class Levels(list):
    """The levels of each column, in a list that remembers the names of the columns."""

    def __init__(self, levels: Sequence[Any], headers: Labels | None) -> None:
        super().__init__(levels)
        self.headers = headers


def _columns(data: Any) -> tuple[list[Any], Labels | None]:
    if frames.is_frame(data):
        found, headers = frames.columns(data), columns_of(data, "columns")
    elif frames.is_series(data):
        found, headers = [data], frames.headers(data) and Labels(frames.headers(data))
    else:
        headers, array = columns_of(data, "columns"), as_categories(data)
        if len(shape := shape_of(array)) not in (1, 2, 3):
            raise ValueError(f"columns must have shape [n, c] or [N, Y, c], but have {shape}.")
        found = [array] if len(shape) == 1 else [array[..., c] for c in range(shape[-1])]
    if not found or 0 in shape_of(found[0]):
        raise ValueError(f"columns must not be empty, but have shape {np.shape(data)}.")
    return found, headers


def _name(c: int, headers: Labels | None) -> str:
    return f"column {c}" if headers is None else "columns"


def levels_of(columns: Any) -> list[np.ndarray]:
    """The levels of each column, as `categorical` orders them. They follow columns by name."""
    found, headers = _columns(columns)
    return Levels([encode_in_order(x, _name(c, headers))[1] for c, x in enumerate(found)], headers)


def categorical(
    columns: Any, *, levels: Sequence[Any] | Mapping[Any, Any] | None = None
) -> Categorical:
    """An indicator for each level of each column, in order of column and then of level.

    Args:
        columns: A DataFrame, a Series or an array `[n, c]`, or `[N, Y, c]` for the candidates of N
            contexts. Levels are integers, booleans, strings, dates, periods, bins or categoricals.
        levels: For each column, its levels; by default those seen, sorted or in the order of an
            ordered categorical. A value that is not among them switches on no indicator. A number n
            stands for the codes 0 to n − 1, which may then be traced. A dict, or the result of
            `levels_of`, is matched to the columns by name, and decides their order.

    Features of named columns are named `column=level`. A target may also be labelled by the pair
    `(column, level)`, or by the level alone if no other column has it.

    >>> import jaxent
    >>> people = jaxent.features.categorical([["f", "old"], ["m", "old"], ["m", "young"]])
    >>> people.size
    4
    """
    found, headers = _columns(columns)
    if levels is None:
        levels = [None] * len(found)
    else:
        wanted = levels.headers if isinstance(levels, Levels) else index_of(levels)
        levels = list(levels.values() if isinstance(levels, Mapping) else levels)
        lone = frames.is_series(columns) and isinstance(wanted, Labels) and not wanted.unordered
        places = None if lone else _places_of(wanted, headers)
        found = found if places is None else [found[place] for place in places]
        headers = headers if wanted is None or wanted.is_default else Labels(wanted.values)
        if len(levels) != len(found):
            raise ValueError(
                f"levels has length {len(levels)}, but there are {len(found)} columns."
            )
    coded = [
        _coded(*pair, _name(c, headers)) for c, pair in enumerate(zip(found, levels, strict=True))
    ]
    codes, values, known = zip(*coded, strict=True)
    starts = np.cumsum([0, *map(len, known)]).tolist()
    check_size((starts.pop(),), "The weights", "Number the levels that occur from zero.")
    xp = namespace(*codes)
    present = xp.stack([value.ravel() for value in values], 1)
    return Categorical(
        xp.stack([code.ravel() + start for code, start in zip(codes, starts, strict=True)], 1),
        present if present.dtype == bool else present.astype(float),
        codes[0].shape,
        known,
        headers,
        index_of(columns),
    )


def _places_of(wanted: Labels | None, headers: Labels | None) -> np.ndarray | None:
    """Where the data holds the column of each list of levels."""
    if wanted is None or (headers is None and not wanted.unordered):
        return None
    places = Axis("the columns", headers).places(wanted, "levels")
    return None if places is None else np.argsort(places)


def _coded(column: Any, levels: Any, name: str) -> tuple[Array, Array, Labels]:
    """The code of each value, whether it has one, and the levels."""
    if levels is None:
        codes, seen = encode_in_order(column, name)
        return codes.astype(np.int32), np.ones(codes.shape, bool), Labels(keys(seen))
    headers = frames.headers(column)
    if not hasattr(levels, "__len__") or getattr(levels, "ndim", 1) == 0:
        size, codes = operator.index(levels), numbers(column, name)
        ok = is_code(codes, size)
        require(ok, codes, name, f"= {{}} is not a code in the range 0 to {size - 1}.", headers)
        return codes.astype(np.int32), require(ok, ok, "", ""), Labels(range(size))
    known = Labels(tuple(keys(np.asarray(levels) if isinstance(levels, jax.Array) else levels)))
    label = name if headers is None else f"column {headers[0]!r}"
    if not known:
        raise ValueError(f"The levels of {label} are empty.")
    if any(map(is_fractional, known.keys)):  # the levels declare that fractions are categories
        values = finite(numbers(column, name), name, headers)
        seen, codes = np.unique(values, return_inverse=True)
    else:
        codes, seen = encode_column(column, name)
    codes = look_up(keys(seen), known.keys, label)[codes]
    return codes.clip(0).astype(np.int32), codes >= 0, known
