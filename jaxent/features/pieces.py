"""A sparse matrix in a form that XLA multiplies quickly."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent._float64 import joined, remainder
from jaxent.features.base import lanes

_WIDTHS = np.array(list(itertools.product((0, 1, 2, 4, 8, 12, 16), (2, 4, 8))))  # head, tail
_SCATTER = 3  # what adding a piece to its row costs, in gathers


@pytree
class Pieces:
    """The first few entries of every row, and the rest cut into pieces of equal width.

    Equal widths turn a product into a few gathers, whatever the lengths of the rows. Padding has
    the value zero. A sharded matrix has one more axis in front, over the devices.
    """

    head_columns: Array  # [width, rows]
    head_values: Array
    columns: Array  # [width, pieces]
    values: Array
    owners: Array  # [pieces]: the row of each
    remainder: tuple[Array, Array] | None = None  # what both lost when narrowed to float32

    @property
    def n_rows(self) -> int:
        return self.head_values.shape[-1]

    @property
    def work(self) -> int:
        return self.head_values.size + self.values.size

    def mapped(self, function: Callable[[Array, Array, Array], Array]) -> Self:
        """Replace the entries by `function(values, rows, columns)`."""
        return dataclasses.replace(
            self,
            head_values=function(self.head_values, np.s_[:], self.head_columns),
            values=function(self.values, self.owners[..., None, :], self.columns),
            remainder=None,
        )

    def narrowed(self, dtype: np.dtype) -> Self:
        both = self.head_values, self.values
        lost: Any = tuple(remainder(x, dtype) for x in both)
        narrow = self.mapped(lambda values, *_: values.astype(dtype, copy=False))
        return narrow if lost[0] is None else dataclasses.replace(narrow, remainder=lost)

    def widened(self) -> Self:
        head, rest = map(
            joined, (self.head_values, self.values), self.remainder or (None, None), strict=True
        )
        return dataclasses.replace(self, head_values=head, values=rest, remainder=None)

    def to_csr(self, n_columns: int) -> Any:
        """The matrix again, if it is on the host. Whoever gave it has SciPy."""
        from scipy.sparse import csr_array

        owners = np.arange(self.n_rows), self.owners
        values, columns = (self.head_values, self.values), (self.head_columns, self.columns)
        rows = [np.broadcast_to(*pair) for pair in zip(owners, map(np.shape, values), strict=True)]
        entries, *places = (np.append(*part) for part in (values, rows, columns))
        kept = entries != 0
        return csr_array((entries[kept], [p[kept] for p in places]), (self.n_rows, n_columns))

    def dot(self, operand: Array) -> jax.Array:
        operand = jnp.asarray(operand)
        trailing, capacity = operand.shape[1:], len(self.owners)

        def sums(columns: Array, values: Array) -> jax.Array:
            values = values.reshape(*values.shape, *[1] * len(trailing)).astype(operand.dtype)
            terms = (
                value * operand.at[column].get(mode="promise_in_bounds")
                for column, value in zip(columns, values, strict=True)
            )
            return sum(terms, jnp.zeros((values.shape[1], *trailing), operand.dtype))

        head = sums(self.head_columns, self.head_values)
        if not capacity:
            return head
        n_lanes = lanes(capacity, self.n_rows, operand.dtype)
        # Blocks bound the memory that the sums of the pieces take.
        blocks = math.gcd(capacity, 1 << (capacity * math.prod(trailing) >> 21).bit_length())
        size = capacity // blocks

        def add(i: Array, total: jax.Array) -> jax.Array:
            columns, values, owners = (
                jax.lax.dynamic_slice_in_dim(array, i * size, size, -1)
                for array in (self.columns, self.values, self.owners)
            )
            slots = owners * n_lanes + jnp.arange(size, dtype=owners.dtype) % n_lanes
            return total.at[slots].add(sums(columns, values), mode="promise_in_bounds")

        total = head if n_lanes == 1 else jnp.zeros((len(head) * n_lanes, *trailing), head.dtype)
        total = add(0, total) if blocks == 1 else jax.lax.fori_loop(0, blocks, add, total)
        return total if n_lanes == 1 else head + total.reshape(-1, n_lanes, *trailing).sum(1)


def cut(matrices: Sequence[Any], gather: Callable[[np.ndarray], np.ndarray]) -> list[Pieces]:
    """CSR matrices in one layout. `gather` stacks an array from every process that holds some."""
    counts = gather(np.max([_count_pieces(csr) for csr in matrices], 0)).max(0)
    costs = _WIDTHS[:, 0] * matrices[0].shape[0] + (_WIDTHS[:, 1] + _SCATTER) * counts
    (head, width), count = _WIDTHS[costs.argmin()], int(counts[costs.argmin()])
    # Rounding up lets similar matrices share a compilation.
    step = 1 << max(count.bit_length() - (3 if count > 4096 else 0), 4)
    return [_cut(csr, head, width, -(-count // step) * step) for csr in matrices]


def _count_pieces(csr: Any) -> np.ndarray:
    """How many pieces each pair of widths would need."""
    frequencies = np.bincount(np.diff(csr.indptr))
    lengths = np.flatnonzero(frequencies)
    return -(np.minimum(_WIDTHS[:, :1] - lengths, 0) // _WIDTHS[:, 1:]) @ frequencies[lengths]


def _cut(csr: Any, head: int, width: int, capacity: int) -> Pieces:
    n_rows, lengths = csr.shape[0], np.diff(csr.indptr)
    counts = -(np.minimum(head - lengths, 0) // width)
    # With no more arrays of the size of the entries than it takes, since they set the peak memory.
    index = np.int32 if head * n_rows + width * capacity < 2**31 else np.int64
    rank = np.arange(csr.nnz, dtype=index) - csr.indptr[:-1].astype(index).repeat(lengths)
    slots = ((np.cumsum(counts) - counts).astype(index) + index(head * n_rows)).repeat(lengths)
    slots += (rank - index(head)) // index(width)
    slots += (rank - index(head)) % index(width) * index(capacity)
    first = rank < head
    slots[first] = (
        rank[first] * index(n_rows) + np.arange(n_rows, dtype=index).repeat(lengths)[first]
    )

    def laid_out(entries: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        padded = np.zeros(head * n_rows + width * capacity, dtype)
        padded[slots] = entries
        first, rest = np.split(padded, [head * n_rows])
        return first.reshape(head, n_rows), rest.reshape(width, capacity)

    owners = np.zeros(capacity, np.uint32)
    owners[: counts.sum()] = np.repeat(np.arange(n_rows), counts)
    head_columns, columns = laid_out(csr.indices, np.uint32)
    head_values, values = laid_out(csr.data, csr.dtype)
    return Pieces(head_columns, head_values, columns, values, owners)
