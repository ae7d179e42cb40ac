"""Information gain of concrete samples, from the cells that are occupied.

NumPy counts in 64 bits whatever JAX's mode, and needs no compilation for a new alphabet.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxent.information._columns import LONG
from jaxent.inputs.categories import compact, encode


class Label(NamedTuple):
    codes: np.ndarray
    weights: np.ndarray | None
    masses: np.ndarray  # of each class
    total: float

    @classmethod
    def of(cls, codes: np.ndarray, weights: np.ndarray | None) -> Label:
        masses = np.bincount(codes, weights)
        narrow = codes.astype(np.min_scalar_type(-len(masses)))
        return cls(narrow, weights, masses, masses.cumsum()[-1].item())


def _occupied(keys: np.ndarray, size: int, weights: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The keys that occur, in order, and the mass of each."""
    if size <= 4 * keys.size:
        masses = np.bincount(keys, weights)
        cells = np.flatnonzero(masses)
        return cells, masses[cells]
    if weights is None:
        return np.unique(keys, return_counts=True)
    cells, codes = np.unique(keys, return_inverse=True)
    return cells, np.bincount(codes, weights)


def _row_masses(rows: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """For each cell, the mass of its row. `rows` is sorted."""
    ranks = np.zeros(len(rows), np.intp)
    np.cumsum(rows[1:] > rows[:-1], out=ranks[1:])
    return np.bincount(ranks, masses)[ranks]


def _scores(cells: tuple[np.ndarray, ...], n_columns: int, total: float) -> np.ndarray:
    """I(X; Y) and H(X), as [2, n_columns], from each cell's column, mass, and two margins."""
    kept = cells[1] > total * np.finfo(float).tiny
    column, joint, x, y = (part[kept] for part in cells)
    p, ratio = joint / total, x / total * (y / joint)
    # The divergence from independence in non-negative terms, in which an empty cell counts as
    # p(x) p(y). What is left of that mass in a full table is rounding.
    gain, covered, entropy = (
        np.bincount(column, p * term, n_columns)
        for term in (ratio - 1 - np.log(ratio), ratio, np.log(total / x).clip(0))
    )
    gain += np.where(1 - covered > 1e-14, 1 - covered, 0)
    return np.stack([gain.clip(0, entropy), entropy])


def _count_together(codes: np.ndarray, size: int, label: Label) -> Iterator[np.ndarray]:
    """Each column's table [size, classes], as a margin of the joint table of them all."""
    keys = label.codes.astype(np.uint16)
    for column in codes:
        keys *= size
        np.add(keys, column, out=keys, casting="unsafe")
    joint: np.ndarray = np.bincount(keys, label.weights, len(label.masses) * size ** len(codes))
    for _ in codes:
        joint = joint.reshape(len(label.masses), size, -1)
        yield joint.sum(2).T
        joint = joint.sum(1)


def _cells(codes: np.ndarray, size: int, label: Label) -> tuple[np.ndarray, ...]:
    """`_occupied` for the table [columns, size, classes]."""
    (n_columns, n_samples), n_classes = codes.shape, len(label.masses)
    room = min(n_samples // 4, 2**15)  # for the cells of a joint table
    if n_samples >= LONG and size * n_classes <= room:
        # Counting is most of the time, so one count serves several columns. Weights are summed in
        # the label's order instead, which leaves a constant column no entropy from rounding.
        depth = int(math.log(room / n_classes, max(size, 2))) if label.weights is None else 1
        groups = np.split(codes, range(0, n_columns, depth)[1:])
        masses = np.ravel([table for g in groups for table in _count_together(g, size, label)])
        return np.flatnonzero(masses), masses[masses > 0]
    n_cells = n_columns * size * n_classes
    keys = codes.astype(np.min_scalar_type(-n_cells - 1), order="C")
    keys += (np.arange(n_columns) * size).astype(keys.dtype)[:, None]
    keys *= n_classes
    keys += label.codes
    weights = label.weights
    if weights is not None and n_columns > 1:
        weights = np.tile(weights, n_columns)
    return _occupied(keys.ravel(), n_cells, weights)


def dense_scores(codes: np.ndarray, size: int, label: Label) -> np.ndarray:
    """`_scores` for codes [columns, N] that are less than `size`."""
    n_columns, n_classes = len(codes), len(label.masses)
    cells, masses = _cells(codes, size, label)
    rows, classes = np.divmod(cells, n_classes)
    margins = _row_masses(rows, masses), label.masses[classes]
    return _scores((rows // size, masses, *margins), n_columns, label.total)


class SparseColumns(NamedTuple):
    """The non-zero entries of a matrix, by columns. A level is a value in a given column."""

    samples: np.ndarray
    columns: np.ndarray
    levels: np.ndarray
    level_columns: np.ndarray
    n_columns: int

    @classmethod
    def of(cls, X: Any) -> SparseColumns:
        X = X.tocsc(copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        columns = np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))
        if not X.nnz:
            return cls(X.indices, columns, columns, columns, X.shape[1])
        codes, values = encode(X.data, lambda entry: f"X[{X.indices[entry]}, {columns[entry]}]")
        levels, keys = compact(columns * len(values) + codes.astype(int), X.shape[1] * len(values))
        return cls(X.indices, columns, levels, keys // len(values), X.shape[1])

    def codes(self, column: int, n_samples: int) -> np.ndarray:
        entries = slice(*np.searchsorted(self.columns, [column, column + 1]))
        codes = np.zeros(n_samples, int)
        codes[self.samples[entries]] = (
            1 + self.levels[entries] - self.level_columns.searchsorted(column)
        )
        return codes

    def scores(self, label: Label) -> np.ndarray:
        """`_scores`, in time and memory that follow the number of non-zeros."""
        n_classes, d = len(label.masses), self.n_columns
        y = label.codes[self.samples]
        weights = None if label.weights is None else label.weights[self.samples]

        def tally(rows: np.ndarray, n_rows: int) -> tuple[np.ndarray, ...]:
            cells, masses = _occupied(rows * n_classes + y, n_rows * n_classes, weights)
            return cells // n_classes, masses, label.masses[cells % n_classes]

        levels, masses, y_masses = tally(self.levels, len(self.level_columns))
        stored = self.level_columns[levels], masses, _row_masses(levels, masses), y_masses
        # The zeros are what the entries leave of each class; these sums run in the label's order,
        # so nothing is left when nothing should be. Merging the classes that a column never touches
        # changes no score.
        columns, taken, touched = tally(self.columns, d)
        untouched = label.total - np.bincount(columns, touched, d)
        columns, left = np.append(columns, np.arange(d)), np.append(touched - taken, untouched)
        zeros = columns, left, np.bincount(columns, left)[columns], np.append(touched, untouched)
        return _scores(tuple(map(np.append, stored, zeros, strict=True)), d, label.total)
