"""Features stored as an array."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import HIGHEST, Array, dot, namespace, pytree, static
from jaxent._blocks import all_blocks, grouped, row_sample, sum_over_blocks, sum_over_groups
from jaxent._compiled import compiled
from jaxent._float64 import joined, loses_digits, remainder, widen
from jaxent.features.base import (
    Entrywise,
    FeatureMap,
    Offsets,
    as_names,
    is_offset,
    padded_rows,
    shape_of_rows,
)
from jaxent.inputs.arrays import as_real, to_host_if_small
from jaxent.inputs.checks import finite, require
from jaxent.inputs.labels import Labels, columns_of, index_of

_SUM_BLOCK = 256


@pytree
class Dense(FeatureMap):
    """The matrix `values * scale`, with `values` flat over the rows.

    Attributes:
        labels: The names that were given, or else `headers`.
        headers: The columns of the frame that was read.
        long: Whether that was a long table, cut into sets of equal size.
        outcomes: The candidates, if a level of that table's index lists the same in every set.
        remainder: What the values lost when they were narrowed to float32.
    """

    values: Array
    rows: tuple[int, ...] = static()
    labels: Labels | None = static(default=None)
    scale: Array | None = None
    headers: Labels | None = static(default=None)
    long: bool = static(default=False)
    row_labels: Labels | None = static(default=None)
    outcomes: Labels | None = static(default=None)
    remainder: Array | None = None

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if self.labels is None else self.labels.names

    @property
    def feature_labels(self) -> list[Labels]:
        return [labels for labels in dict.fromkeys([self.labels, self.headers]) if labels]

    @property
    def outcome_labels(self) -> Labels | None:
        return self.outcomes

    def owned(self) -> Self:
        copied = isinstance(self.values, np.ndarray)
        return dataclasses.replace(self, values=self.values.copy("K")) if copied else self

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def work(self) -> int:
        return math.prod(self.rows) * (self.size + 1)

    @property
    def prefers_matrix(self) -> bool:
        return self.size <= 256 or (self.size <= 2048 and self.size * self.work <= 1e10)

    def widened(self) -> Self:
        values, scale = joined(self.values, self.remainder), widen(self.scale)
        return dataclasses.replace(self, values=values, scale=scale, remainder=None)

    def by_rows(self) -> tuple[Array, Callable[[Array], Dense]]:
        def with_rows(block: Array) -> Dense:
            rows = (len(block), *self.rows[1:])
            return Dense(block.reshape(-1, self.size), rows, scale=self.scale)

        return self.values.reshape(self.rows[0], -1), with_rows

    def in_scale(self) -> Self:
        return dataclasses.replace(self, values=self.matrix, scale=None)

    def padded(self, count: int) -> Dense:
        values, lost = (padded_rows(x, self.rows[0], count) for x in (self.values, self.remainder))
        return Dense(values, (count, *self.rows[1:]), remainder=lost)

    @property
    def matrix(self) -> jax.Array:
        return self.values if self.scale is None else self.values * self.scale

    def _scaled(self, columns: Array) -> Array:
        return columns if self.scale is None else (columns.T * self.scale).T

    def scores(self, weights: Array) -> jax.Array:
        return dot(self.values, self._scaled(weights))

    def moments(self, mass: Array) -> jax.Array:
        if mass.size == len(mass) and self.values.size > 2**21:
            # Out of cache, a fused sum reads the rows twice as fast as a product with one column.
            sums = (mass.reshape(-1, 1) * self.values).sum(0)
            return self._scaled(sums.reshape(-1, *mass.shape[1:]))
        if mass.ndim == 2 and self.values.size > 2**19 and mass.shape[1] <= 16:
            return self._scaled(sum_over_groups(_split_product, mass, self.values))
        if mass.ndim > 1 or mass.dtype != jnp.float32 or len(mass) <= 4 * _SUM_BLOCK:
            return self._scaled(dot(mass.T, self.values).T)
        return self._scaled(sum_over_groups(_short_sums, mass, self.values))

    def entrywise(self, function: Entrywise) -> Dense:
        return Dense(function(self.matrix), self.rows)

    def moments_of_squares(self, mass: Array) -> jax.Array:
        def summand(fresh: Array, values: Array, mass: Array) -> jax.Array:
            block = dataclasses.replace(self, values=values)
            return block.entrywise(jnp.square).moments((mass.T * fresh).T)

        return sum_over_blocks(summand, self.values, mass)

    def deviations(self, shares: Array, probs: Array) -> jax.Array:
        """√(p̃(x) P) · (f − E f), flat over the rows: its Gram matrix is the covariance."""
        matrix = self.matrix.reshape(*probs.shape, self.size)
        means = (probs[..., None] * matrix).sum(1, keepdims=True)
        root = jnp.sqrt(shares[:, None] * probs)
        return (root[..., None] * (matrix - means)).reshape(-1, self.size)

    def _over_deviations(self, summand: Callable, shares: Array, probs: Array) -> jax.Array:
        """Add up a function of the deviations, without holding them all."""
        if len(probs) > 1:

            def contexts(fresh: Array, values: Array, shares: Array, probs: Array) -> jax.Array:
                block = dataclasses.replace(self, values=values.reshape(-1, self.size))
                return summand(
                    block.deviations(shares, probs) * jnp.repeat(fresh, probs.shape[1])[:, None]
                )

            return sum_over_blocks(contexts, self.values.reshape(len(probs), -1), shares, probs)
        means = self.moments(probs[0])

        def outcomes(fresh: Array, values: Array, probs: Array) -> jax.Array:
            block = dataclasses.replace(self, values=values)
            root = jnp.sqrt(probs if isinstance(fresh, np.ndarray) else probs * fresh)
            return summand(root[:, None] * (block.matrix - means))

        return sum_over_blocks(outcomes, self.values, probs[0])

    def variances(self, shares: Array, probs: Array) -> jax.Array:
        return self._over_deviations(lambda rows: jnp.square(rows).sum(0), shares, probs)

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        return self._over_deviations(functools.partial(gram, dtype=dtype), shares, probs)

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        largest = jnp.abs(jax.lax.stop_gradient(row_sample(self.values))).max(0)
        limit = 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 8)
        # Rounding to no mantissa gives the power of two that brings it between a half and one.
        inverse = jnp.where(largest > 0, 0.7505 / largest, 1).clip(1 / limit, limit)
        scale = jax.lax.reduce_precision(inverse, jnp.finfo(inverse.dtype).nexp, 0)
        scaled = dataclasses.replace(self, scale=scale)
        return scaled.in_scale() if self.values.size <= 2**18 else scaled, scale  # a cheap copy

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        given = self.values.reshape(-1, self.rows[-1], self.size)
        copy = _copy_on_host if namespace(given, mask) is np else _copy_on_device
        if copy is _copy_on_device and isinstance(given, np.ndarray):
            given = given.copy()  # JAX may read it after the call has returned
        values, lost, offsets, ok = copy(given, mask, dtype, anchor)
        if not isinstance(ok, jax.core.Tracer) and not ok:
            shown = np.asarray(given) if mask is None else np.where(mask[..., None], given, 0)
            shown = finite(shown.reshape(*self.rows, -1), "features", self.names)
            complaint = f"= {{}} overflows {dtype}. Rescale the column, or turn on jax_enable_x64."
            require(
                np.isfinite(values).reshape(shown.shape), shown, "features", complaint, self.names
            )
        if isinstance(values, np.ndarray) and values.size > 2**16:
            with jax.ensure_compile_time_eval():
                values, lost = jax.device_put((values, lost))
        return dataclasses.replace(self, values=values, remainder=lost, row_labels=None), (offsets,)


def dense(values: Any, *, n_outcomes: int | None = None, names: Any = None) -> Dense:
    """Features held as an array: `[n, k]`, or `[N, Y, k]` for the candidates of N contexts.

    The constructors of problems read any array or DataFrame this way. A vector is one feature.

    Args:
        values: The features.
        n_outcomes: For a long table that is sorted into sets of one size, the number Y of
            candidates. Row `x * Y + y` then holds f(x, y).
        names: A name for each feature. By default, the columns of a DataFrame.
    """
    return dense_view(values, n_outcomes, names).owned()


def dense_view(values: Any, n_outcomes: int | None = None, names: Any = None) -> Dense:
    """`dense`, on the caller's own memory until `prepared` or `owned` copies it."""
    headers = columns_of(values, "features")
    array = to_host_if_small(as_real(values, "features"))
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim not in (2, 3):
        raise ValueError(f"features must have shape [n, k] or [N, Y, k], not {array.shape}.")
    if array.size == 0:
        raise ValueError(f"features must not be empty; the shape is {array.shape}.")
    rows, size = array.shape[:-1], array.shape[-1]
    if array.ndim == 3 and n_outcomes not in (None, rows[1]):
        raise ValueError(f"features have shape {array.shape}, but n_outcomes is {n_outcomes}.")
    long = array.ndim == 2 and n_outcomes is not None
    rows, index = shape_of_rows(rows[0], n_outcomes) if long else rows, index_of(values)
    return Dense(
        array.reshape(-1, size),
        rows,
        headers if names is None else as_names(names, size),
        headers=headers,
        long=long,
        row_labels=index,
        outcomes=index.of_long_table(rows)[1] if long and index else None,
    )


def gram(rows: Array, dtype: Any) -> jax.Array:
    """rowsᵀ·rows, multiplied out in `dtype`."""
    narrow = rows.astype(dtype)
    return dot(narrow.T, narrow).astype(rows.dtype)


def _split_product(mass: Array, values: Array) -> jax.Array:
    """XLA gives a product with a small result one thread, and a batch of them all the threads."""
    parts = next(n for n in (8, 10, 6, 4, 5, 7, 9, 2, 3, 1) if len(mass) % n == 0)
    return dot(grouped(mass, parts).mT, grouped(values, parts)).sum(0).T


def _short_sums(mass: Array, values: Array) -> jax.Array:
    """One float32 dot product over 200,000 rows loses three digits; short ones do not."""
    head = len(mass) - len(mass) % _SUM_BLOCK
    blocks = jnp.einsum(
        "br,brk->bk",
        mass[:head].reshape(-1, _SUM_BLOCK),
        values[:head].reshape(-1, _SUM_BLOCK, values.shape[1]),
        precision=HIGHEST,
    )
    return blocks.sum(0) + dot(mass[head:], values[head:])


def _first_available(values: Array, mask: Array | None) -> Array:
    if mask is None:
        return values[:, 0]
    return namespace(values, mask).take_along_axis(values, mask.argmax(1)[:, None, None], 1)[:, 0]


def _offsets(values: Array, mask: Array | None, anchor: bool) -> Array:
    """Each context's first candidate, in the columns that are mostly offset; else zero.

    A shift within a context changes no probability. Making it before any cast keeps timestamps
    right in float32, and zeroes the features that never vary.
    """
    xp = namespace(values, mask)
    contexts, _, size = values.shape
    wide = values.dtype if values.dtype in (np.float32, np.float64) else float
    nothing = xp.zeros((1, size), wide)
    if not anchor:
        return nothing
    first = _first_available(values, mask)

    def sampled(array: Array) -> Array:
        return row_sample(array, like=values) if contexts > 1 else row_sample(array[0])[None]

    sample = sampled(values)
    if mask is not None:
        sample = xp.where(sampled(mask)[..., None], sample, sampled(first[:, None]))
    sample = sample.astype(wide, copy=False)
    columns = is_offset(sample.min(1), sample.max(1))
    first = first if xp is np and values.dtype == np.int64 else first.astype(wide)  # stay exact
    return nothing if xp is np and not columns.any() else xp.where(columns, first, 0)


def _copy_on_host(given: Array, mask: Array | None, dtype: np.dtype, anchor: bool) -> tuple:
    """The flat values less their offsets, their remainders, the offsets, and if all are finite."""
    flat = (-1, given.shape[-1])
    with np.errstate(all="ignore"):
        offsets = _offsets(given, mask, anchor)
        if given.size <= 2**12 and mask is None:
            exact = (given - offsets[:, None]).reshape(flat)
            values = exact.astype(dtype, copy=False)
            lost = remainder(exact, dtype) if loses_digits(given, dtype) else None
            return values, lost, offsets, np.isfinite(values).all()
    values = _aligned_empty(given.shape, dtype)
    lost = _aligned_empty(given.shape, dtype) if loses_digits(given, dtype) else None
    shift = np.broadcast_to(offsets[:, None], given.shape) if offsets.any() else None
    axis = int(len(given) == 1)

    def copy(rows: slice) -> bool:
        block = (slice(None),) * axis + (rows,)
        with np.errstate(all="ignore"):
            values[block] = exact = given[block] if shift is None else given[block] - shift[block]
            if lost is not None:
                np.subtract(exact, values[block], out=lost[block], casting="unsafe")
        if mask is not None:
            values[block][~mask[block]] = 0
            if lost is not None:
                lost[block][~mask[block]] = 0
        return bool(np.isfinite(values[block]).all())

    ok = all_blocks(copy, given.shape[axis], given.size // given.shape[axis])
    return values.reshape(flat), None if lost is None else lost.reshape(flat), offsets, ok


@functools.partial(compiled, static_argnums=(2, 3))
def _copy_on_device(given: Array, mask: Array | None, dtype: np.dtype, anchor: bool) -> tuple:
    offsets = jax.lax.stop_gradient(_offsets(given, mask, anchor))
    values = (given - offsets[:, None]).astype(dtype)
    values = values if mask is None else jnp.where(mask[..., None], values, 0)
    ok = jnp.isfinite(values)
    return jnp.where(ok, values, jnp.nan).reshape(-1, given.shape[-1]), None, offsets, ok.all()


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX adopts a 64-byte-aligned buffer on a CPU; its own copy costs as much as a whole fit."""
    nbytes = math.prod(shape) * dtype.itemsize
    buffer = np.empty(nbytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + nbytes].view(dtype).reshape(shape)
