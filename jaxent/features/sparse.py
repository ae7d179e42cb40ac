"""Sparse features, stored for products in both directions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding

from jaxent._arrays import Array, pytree, static
from jaxent._blocks import grouped, ungrouped
from jaxent._float64 import rounding
from jaxent.features.base import Entrywise, FeatureMap, Offsets, as_names, is_offset, shape_of_rows
from jaxent.features.pieces import Pieces, cut
from jaxent.inputs import meshes
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.labels import Labels


@pytree
class Sparse(FeatureMap):
    """A sparse matrix and its transpose; if sharded, those of each device's rows.

    Attributes:
        offsets: What could be taken from each column that has no zeros.
        contrast: For such a column, its spread within contexts over its size. None once checked.
        grouped: Whether its sets were found by id, so that their size says nothing of new data.
    """

    by_row: Pieces
    by_column: Pieces
    offsets: Array
    contrast: Array | None
    rows: tuple[int, ...] = static()
    labels: Labels | None = static(default=None)
    sharding: NamedSharding | None = static(default=None)
    grouped: bool = static(default=False)

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if self.labels is None else self.labels.names

    @property
    def feature_labels(self) -> list[Labels]:
        return [self.labels] if self.labels else []

    @property
    def size(self) -> int:
        return self.by_column.n_rows

    @property
    def eps(self) -> Array:
        return rounding(self.by_row)

    @property
    def work(self) -> int:
        return self.by_row.work + math.prod(self.rows)

    def scores(self, weights: Array) -> jax.Array:
        if self.sharding is None:
            return self.by_row.dot(weights)
        return ungrouped(jax.vmap(Pieces.dot, (0, None))(self.by_row, weights))

    def moments(self, mass: Array) -> jax.Array:
        if self.sharding is None:
            return self.by_column.dot(mass)
        groups = len(self.by_column.values)
        return jax.vmap(Pieces.dot)(self.by_column, grouped(mass, groups)).sum(0)

    def _with_values(self, function: Callable[[Array, Array], Array]) -> Self:
        """Replace the entries by `function(values, the feature of each)`."""
        return dataclasses.replace(
            self,
            by_row=self.by_row.mapped(lambda values, _, columns: function(values, columns)),
            by_column=self.by_column.mapped(lambda values, rows, _: function(values, rows)),
        )

    def entrywise(self, function: Entrywise) -> Self:
        return self._with_values(lambda values, _: function(values))

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        # Sparse storage cannot take an offset from each context, so the precision must hold it.
        if isinstance(self.contrast, np.ndarray) and self.contrast.min() ** 2 < np.finfo(dtype).eps:
            raise ValueError(
                f"features column {self.contrast.argmin()} differs far more between contexts than "
                f"within them, which {dtype} cannot resolve. Subtract each context's mean, store "
                "the column densely with features.concatenate, or turn on jax_enable_x64."
            )
        offsets = self.offsets * anchor
        shift = not isinstance(offsets, np.ndarray) or offsets.any()

        def convert(values: Array, feature: Array) -> Array:
            return values - (values != 0) * offsets[feature] if shift else values

        converted = self._with_values(convert)
        pieces = (converted.by_row.narrowed(dtype), converted.by_column.narrowed(dtype))
        if self.sharding is not None:
            pieces = jax.tree.map(self._placed, pieces)
        zeros = np.zeros(self.size, dtype)
        ready = type(self)(
            *pieces, zeros, None, self.rows, self.labels, self.sharding, self.grouped
        )
        return ready, (offsets[None],)

    def _placed(self, array: Array) -> jax.Array:
        if isinstance(array, np.ndarray):
            return jax.make_array_from_process_local_data(self.sharding, array)
        return jax.device_put(array, self.sharding)


def sparse(
    matrix: Any,
    *,
    n_outcomes: int | None = None,
    names: Any = None,
    sharding: NamedSharding | None = None,
) -> Sparse:
    """Features held as a SciPy sparse matrix with one row per outcome.

    Args:
        matrix: Shape `[n, k]`, in any sparse format.
        n_outcomes: For a conditional problem whose rows are sorted into sets of one size, the
            number Y of candidates. Row `x * Y + y` then holds f(x, y).
        names: A name for each column.
        sharding: Spreads the rows over devices. With several processes, each passes its own rows.
    """
    csr = compressed(matrix)
    rows, names = shape_of_rows(csr.shape[0], n_outcomes), as_names(names, csr.shape[1])
    if sharding is not None:
        return _sharded(csr, rows, names, sharding)
    (by_row,), (by_column,) = cut([csr], _alone), cut([csr.T.tocsr()], _alone)
    return Sparse(by_row, by_column, *_full_columns(csr, rows, _alone), rows, names)


def compressed(matrix: Any) -> Any:
    """A checked copy in floats, by rows."""
    if not is_sparse(matrix) or matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise ValueError("features must be a real, two-dimensional SciPy sparse matrix.")
    if 0 in matrix.shape:
        raise ValueError(f"features must not be empty; the shape is {matrix.shape}.")
    csr = matrix.astype(np.float32 if matrix.dtype == np.float32 else np.float64).tocsr()
    csr.sum_duplicates()
    bad = np.flatnonzero(~np.isfinite(csr.data))
    if len(bad):
        row = np.searchsorted(csr.indptr, bad[0], "right") - 1
        raise ValueError(
            f"features[{row}, {csr.indices[bad[0]]}] = {csr.data[bad[0]]} is not finite. "
            "Drop or impute NaN and infinite entries."
        )
    return csr


def _alone(array: np.ndarray) -> np.ndarray:
    return array[None]


def _sharded(csr: Any, rows: tuple[int, ...], names: Any, sharding: Any) -> Sparse:
    sharding = meshes.of_rows(None, sharding)
    total = meshes.count_parts(sharding)
    own = len(
        {index[0].start for index in sharding.addressable_devices_indices_map((total,)).values()}
    )
    shapes = process_allgather(np.array([rows[0], csr.shape[1]]))
    if rows[0] % own or (shapes != shapes[0]).any():
        raise ValueError(
            f"features need the same columns and equally many rows on each of {total} devices, "
            f"but the processes hold {shapes.tolist()}. Pad with empty rows of weight zero."
        )
    size = csr.shape[0] // own
    blocks = [csr[start : start + size] for start in range(0, csr.shape[0], size)]
    by_row, by_column = (
        jax.tree.map(lambda *arrays: np.stack(arrays), *cut(matrices, process_allgather))
        for matrices in (blocks, [block.T.tocsr() for block in blocks])
    )
    columns = _full_columns(csr, rows, process_allgather)
    return Sparse(by_row, by_column, *columns, (rows[0] // own * total, *rows[1:]), names, sharding)


def _full_columns(csr: Any, rows: tuple[int, ...], gather: Callable) -> tuple[Array, Array | None]:
    """The offsets and contrasts of the columns that have no zeros."""
    size = csr.shape[1]
    full = gather(np.bincount(csr.indices[csr.data != 0], minlength=size) == csr.shape[0]).all(0)
    offsets, contrast = np.zeros(size, csr.dtype), np.ones(size, csr.dtype)
    if not full.any():
        return offsets, None
    entries = csr[:, full].toarray()
    low, high = gather(entries.min(0)).min(0), gather(entries.max(0)).max(0)
    offsets[full] = low * is_offset(low[None], high[None])
    if len(rows) == 1:
        return offsets, None
    spread = gather(entries.reshape(*rows, -1).std(1).mean(0)).mean(0)
    distance = gather(np.abs(entries - offsets[full]).mean(0)).mean(0)
    contrast[full] = np.divide(spread, distance, np.ones_like(spread), where=spread * distance > 0)
    return offsets, contrast
