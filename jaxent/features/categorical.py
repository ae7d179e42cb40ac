"""Indicators of categories and of the margins of a table, with no one-hot matrix."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static
from jaxent._checks import require
from jaxent._labels import as_labels, encode, sorted_levels
from jaxent.features.base import Entrywise, FeatureMap, lanes


@pytree
class Categorical(FeatureMap):
    """Row i has `values[i, c]` at feature `codes[i, c]`: one, or zero for an unknown level."""

    codes: Array
    values: Array
    n_features: int = static()
    rows: tuple[int, ...] = static()
    names: tuple[str, ...] | None = static(default=None)

    @property
    def size(self) -> int:
        return self.n_features

    def scores(self, weights: Array) -> jax.Array:
        # Reading from copies of the weights makes the transpose add in lanes.
        copies = lanes(self.codes.size, self.size, weights.dtype)
        table = jnp.broadcast_to(weights, (copies, *weights.shape))
        lane = jnp.arange(len(self.codes)) % copies
        values = self.values.reshape(*self.values.shape, *[1] * (weights.ndim - 1))
        return sum(
            values[:, c].astype(weights.dtype) * table[lane, self.codes[:, c]]
            for c in range(self.codes.shape[1])
        )  # type: ignore[return-value]

    def entrywise(self, function: Entrywise) -> "Categorical":
        values = function(jnp.asarray(self.values, jnp.float32))
        return Categorical(self.codes, values, self.n_features, self.rows)


def _columns(data: Any) -> tuple[list[Array], list[str] | None]:
    if hasattr(data, "columns"):
        return [as_labels(column) for _, column in data.items()], list(map(str, data.columns))
    array = as_labels(data)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(f"columns must have shape [n, c] or [N, Y, c], but have {array.shape}.")
    return [array[..., c] for c in range(array.shape[-1])], None


def levels_of(columns: Any) -> list[np.ndarray]:
    """The sorted levels of each column. Pass them to `categorical` to code new data alike."""
    return [sorted_levels(column, f"column {c}") for c, column in enumerate(_columns(columns)[0])]


def categorical(columns: Any, *, levels: Sequence[Any] | None = None) -> Categorical:
    """An indicator for each level of each column, in order of column and then of level.

    Args:
        columns: A DataFrame or array `[n, c]`, or `[N, Y, c]` for the candidates of N contexts.
            Levels are integers, booleans, strings or pandas categoricals.
        levels: For each column, its levels; by default those seen, sorted. A value that is not
            among them switches on no indicator. A number n stands for the codes 0 to n − 1, which
            may then be traced.

    Features of a DataFrame are named `column=level`.

    >>> import jaxent
    >>> people = jaxent.features.categorical([["f", "old"], ["m", "old"], ["m", "young"]])
    >>> people.size
    4
    """
    arrays, headers = _columns(columns)
    levels = levels_of(columns) if levels is None else levels
    if len(levels) != len(arrays):
        raise ValueError(f"levels has length {len(levels)}, but there are {len(arrays)} columns.")
    codes, values, names, start = [], [], [], 0
    for c, (array, known) in enumerate(zip(arrays, levels, strict=True)):
        name = headers[c] if headers else f"column {c}"
        if np.ndim(known) == 0:
            ok = (array >= 0) & (array < known) & (array % 1 == 0)
            value = require(ok, ok, name, f"is not a code in the range 0 to {known - 1}.")
            code, known = array.astype(np.int32), range(known)
        else:
            code, value = encode(array, np.asarray(known), name)
        codes.append(code.ravel() + start)
        values.append(value.ravel())
        names += [f"{name}={level}" for level in known] if headers else []
        start += len(known)
    xp = namespace(*codes)
    present = xp.stack(values, 1)
    present = present if present.dtype == bool else present.astype(float)
    return Categorical(xp.stack(codes, 1), present, start, arrays[0].shape, tuple(names) or None)


@pytree
class Margins(FeatureMap):
    """`unit` times the indicators of the cells of some margins of a table."""

    unit: Array
    shape: tuple[int, ...] = static()
    axes: tuple[tuple[int, ...], ...] = static()
    names: tuple[str, ...] | None = static(default=None)

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return (math.prod(self.shape),)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(self.shape[axis] for axis in axes) for axes in self.axes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def work(self) -> int:
        return self.rows[0] * len(self.axes)

    def scores(self, weights: Array) -> jax.Array:
        trailing = weights.shape[1:]
        total = jnp.zeros((*self.shape, *trailing), weights.dtype)
        for axes, part in zip(
            self.axes, jnp.split(weights, np.cumsum(self.sizes)[:-1]), strict=True
        ):
            margin = part.reshape(*(self.shape[axis] for axis in axes), *trailing)
            kept = (*axes, *range(len(self.shape), total.ndim))
            others = [axis for axis in range(len(self.shape)) if axis not in axes]
            total += jnp.expand_dims(margin.transpose(np.argsort(kept)), others)
        return (total * jnp.asarray(self.unit, weights.dtype)).reshape(-1, *trailing)

    def entrywise(self, function: Entrywise) -> Self:
        return type(self)(function(jnp.asarray(self.unit, jnp.float32)), self.shape, self.axes)


def margins(shape: Sequence[int], axes: Sequence[int | Sequence[int]]) -> Margins:
    """Indicators of chosen margins of an n-way table, for raking and log-linear models.

    The outcomes are the table's cells, flattened by rows. The features are the cells of each
    margin in turn, also flattened by rows.

    Args:
        shape: The shape of the table.
        axes: For each margin, the axis or axes that it keeps. `[0, 1]` is rows and columns;
            `[(0, 1), (0, 2), (1, 2)]` is every two-way margin of a three-way table.

    >>> import jaxent
    >>> seed = [[1, 2], [3, 4]]
    >>> rows_and_columns = jaxent.features.margins((2, 2), [0, 1])
    >>> problem = jaxent.moment_problem(rows_and_columns, [0.5, 0.5, 0.5, 0.5], prior=seed)
    >>> print(jaxent.solve(problem).probs.round(3))
    [0.225 0.275 0.275 0.225]
    """
    shape = tuple(map(int, shape))
    kept = tuple(np.lib.array_utils.normalize_axis_tuple(a, len(shape), "axes") for a in axes)
    if not kept or 0 in shape:
        raise ValueError(f"features are empty: the table has shape {shape} and margins {kept}.")
    cells = ((a, cell) for a in kept for cell in itertools.product(*(range(shape[i]) for i in a)))
    labels = (",".join(f"axis{i}={j}" for i, j in zip(*pair, strict=True)) for pair in cells)
    names = tuple(itertools.islice(labels, 1001))
    return Margins(np.True_, shape, kept, names if len(names) <= 1000 else None)
