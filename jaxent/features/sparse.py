"""Sparse features, stored for products in both directions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_sparse, pytree, static
from jaxent.features.base import (
    Entrywise,
    FeatureMap,
    Offsets,
    is_offset,
    lanes,
    shape_of_rows,
    strings,
)


@pytree
class Pieces:
    """The rows of a sparse matrix, cut into pieces of equal width.

    Equal widths turn a product into a few gathers, whatever the lengths of the rows. The number
    of pieces is rounded up, so that similar matrices share a compilation.
    """

    columns: Array  # [width, pieces]
    values: Array  # [width, pieces], zero as padding
    owners: Array  # [pieces]: the row of each
    n_rows: int = static()

    @classmethod
    def cut(cls, csr: Any) -> "Pieces":
        lengths = np.diff(csr.indptr)
        typical = csr.nnz / max(np.count_nonzero(lengths), 1)
        width = 8 if typical > 6 else 4 if typical > 3 else 2
        counts = -(-lengths // width)
        total = int(counts.sum())
        step = 1 << max(total.bit_length() - (3 if total > 4096 else 0), 4)
        capacity = (total // step + 1) * step
        starts = (np.cumsum(counts) - counts) * width
        slots = np.arange(csr.nnz) + np.repeat(starts - csr.indptr[:-1], lengths)

        def stacked(entries: np.ndarray, dtype: Any) -> np.ndarray:
            padded = np.zeros(capacity * width, dtype)
            padded[slots] = entries
            return np.ascontiguousarray(padded.reshape(-1, width).T)

        owners = np.zeros(capacity, np.uint32)
        owners[:total] = np.repeat(np.arange(len(counts)), counts)
        return cls(
            stacked(csr.indices, np.uint32), stacked(csr.data, csr.dtype), owners, len(lengths)
        )

    def dot(self, operand: Array) -> jax.Array:
        operand = jnp.asarray(operand)
        trailing, capacity = operand.shape[1:], len(self.owners)
        n_lanes = lanes(capacity, self.n_rows, operand.dtype)
        # Blocks bound the memory that the sums of the pieces take.
        blocks = math.gcd(capacity, 1 << (capacity * math.prod(trailing) >> 21).bit_length())

        def add(i: Array, total: jax.Array) -> jax.Array:
            columns, values, owners = (
                jax.lax.dynamic_slice_in_dim(
                    array, i * (capacity // blocks), capacity // blocks, -1
                )
                for array in (self.columns, self.values, self.owners)
            )
            values = values.reshape(*values.shape, *[1] * len(trailing)).astype(operand.dtype)
            sums = sum(
                value * operand.at[column].get(mode="promise_in_bounds")
                for column, value in zip(columns, values, strict=True)
            )
            slots = owners * n_lanes + jnp.arange(len(owners), dtype=owners.dtype) % n_lanes
            return total.at[slots].add(sums, mode="promise_in_bounds")

        total = jnp.zeros((self.n_rows * n_lanes, *trailing), operand.dtype)
        total = add(0, total) if blocks == 1 else jax.lax.fori_loop(0, blocks, add, total)
        return total if n_lanes == 1 else total.reshape(self.n_rows, n_lanes, *trailing).sum(1)


@pytree
class Sparse(FeatureMap):
    """A sparse matrix and its transpose. `offsets` is what could be taken from its full columns."""

    by_row: Pieces
    by_column: Pieces
    offsets: Array
    rows: tuple[int, ...] = static()
    names: tuple[str, ...] | None = static(default=None)

    @property
    def size(self) -> int:
        return self.by_column.n_rows

    @property
    def work(self) -> int:
        return self.by_row.values.size + self.by_row.n_rows

    def scores(self, weights: Array) -> jax.Array:
        return self.by_row.dot(weights)

    def moments(self, mass: Array) -> jax.Array:
        return self.by_column.dot(mass)

    def _with_values(self, function: Callable[[Array, Array], Array]) -> Self:
        """Replace the entries by `function(values, the feature of each)`."""
        by_row = function(self.by_row.values, self.by_row.columns)
        by_column = function(self.by_column.values, self.by_column.owners)
        return dataclasses.replace(
            self,
            by_row=dataclasses.replace(self.by_row, values=by_row),
            by_column=dataclasses.replace(self.by_column, values=by_column),
        )

    def entrywise(self, function: Entrywise) -> Self:
        return self._with_values(lambda values, _: function(values))

    def _refuse_context_offsets(self, dtype: np.dtype) -> None:
        """Sparse storage cannot take an offset from each context, so the precision must hold it."""
        columns, values = self.by_row.columns, self.by_row.values
        counts = np.bincount(columns[values != 0], minlength=self.size)
        pieces = np.broadcast_to(np.asarray(self.by_row.owners), values.shape)
        for column in np.flatnonzero(counts == math.prod(self.rows)):
            entries, here = np.zeros(math.prod(self.rows)), (columns == column) & (values != 0)
            entries[pieces[here]] = values[here]
            entries = entries.reshape(self.rows)
            spread, size = entries.std(1).mean(), np.abs(entries - self.offsets[column]).mean()
            if 0 < spread < size * np.finfo(dtype).eps ** 0.5:
                raise ValueError(
                    f"features column {column} differs far more between contexts than within them, "
                    f"which {dtype} cannot resolve. Subtract each context's mean, store the column "
                    "densely with features.concatenate, or turn on jax_enable_x64."
                )

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        if len(self.rows) == 2 and isinstance(self.by_column.values, np.ndarray):
            self._refuse_context_offsets(dtype)
        offsets = self.offsets * anchor
        shift = not isinstance(offsets, np.ndarray) or offsets.any()

        def convert(values: Array, feature: Array) -> Array:
            shifted = values - (values != 0) * offsets[feature] if shift else values
            return shifted.astype(dtype, copy=False)

        converted = dataclasses.replace(
            self._with_values(convert), offsets=np.zeros(self.size, dtype)
        )
        return converted, (offsets[None],)


def sparse(matrix: Any, *, n_outcomes: int | None = None, names: Any = None) -> Sparse:
    """Features held as a SciPy sparse matrix with one row per outcome.

    Args:
        matrix: Shape `[n, k]`, in any sparse format.
        n_outcomes: For a conditional problem, the number Y of candidates. Row `x * Y + y` then
            holds f(x, y). Pad ragged sets with empty rows, and give the problem a `mask`.
        names: A name for each column.
    """
    if not is_sparse(matrix) or matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError("features must be a real, two-dimensional SciPy sparse matrix.")
    n, size = matrix.shape
    if n == 0 or size == 0:
        raise ValueError(f"features must not be empty; the shape is {matrix.shape}.")
    rows, names = shape_of_rows(n, n_outcomes), strings(names, size)
    by_column = matrix.astype(np.float32 if matrix.dtype == np.float32 else np.float64).tocsc()
    by_column.sum_duplicates()
    bad = np.flatnonzero(~np.isfinite(by_column.data))
    if len(bad):
        row, column = (
            by_column.indices[bad[0]],
            np.searchsorted(by_column.indptr, bad[0], "right") - 1,
        )
        raise ValueError(
            f"features[{row}, {column}] = {by_column.data[bad[0]]} is not finite. "
            "Drop or impute NaN and infinite entries."
        )
    offsets = np.zeros(size, by_column.dtype)
    for column in np.flatnonzero(np.diff(by_column.indptr) == n):
        entries = by_column.data[by_column.indptr[column] :][:n]
        offsets[column] = entries[0] * is_offset(
            entries.min(keepdims=True), entries.max(keepdims=True)
        )
    return Sparse(Pieces.cut(by_column.tocsr()), Pieces.cut(by_column.T), offsets, rows, names)
