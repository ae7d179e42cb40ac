"""Feature maps with their rows or their columns in another order."""

import dataclasses
import functools
from typing import Self

import jax
import numpy as np

from jaxent._arrays import Array, is_traced, namespace, pytree, static
from jaxent.features.base import Entrywise, FeatureMap, Offsets
from jaxent.features.categorical import Categorical
from jaxent.features.combined import Concatenation
from jaxent.features.dense import Dense
from jaxent.features.dicts import Attributes
from jaxent.features.sparse import Sparse, sparse
from jaxent.inputs.labels import Labels


@functools.singledispatch
def take_rows(features: FeatureMap, rows: np.ndarray) -> FeatureMap:
    """The map whose candidate (x, y) is row `rows[x, y]` of this one."""
    return Rows(features, rows.ravel(), rows.shape)


@take_rows.register
def _(features: Dense, rows: np.ndarray) -> FeatureMap:
    values = namespace(features.values).take(features.values, rows.ravel(), 0)
    return dataclasses.replace(features, values=values, rows=rows.shape)


@take_rows.register
def _(features: Categorical, rows: np.ndarray) -> FeatureMap:
    codes, values = features.codes[rows.ravel()], features.values[rows.ravel()]
    return dataclasses.replace(features, codes=codes, values=values, rows=rows.shape)


@take_rows.register
def _(features: Sparse, rows: np.ndarray) -> FeatureMap:
    if features.sharding is not None or not isinstance(features.by_row.values, np.ndarray):
        return Rows(features, rows.ravel(), rows.shape)
    width = rows.shape[1] if rows.ndim > 1 else None
    # Built afresh, so that its columns are checked for offsets that differ from set to set.
    taken = sparse(features.by_row.to_csr(features.size)[rows.ravel()], n_outcomes=width)
    return dataclasses.replace(taken, labels=features.labels, grouped=True)


@take_rows.register
def _(features: Attributes, rows: np.ndarray) -> FeatureMap:
    if is_traced(features):
        return Rows(features, rows.ravel(), rows.shape)
    return take_rows(features.as_sparse(), rows)


@take_rows.register
def _(features: Concatenation, rows: np.ndarray) -> FeatureMap:
    return Concatenation(tuple(take_rows(part, rows) for part in features.parts))


@pytree
class Rows(FeatureMap):
    """The rows `taken` from a map that cannot be stored in another order."""

    source: FeatureMap
    taken: Array
    rows: tuple[int, ...] = static()

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.source.names

    @property
    def feature_labels(self) -> list[Labels]:
        return self.source.feature_labels

    @property
    def size(self) -> int:
        return self.source.size

    def scores(self, weights: Array) -> jax.Array:
        return self.source.scores(weights)[self.taken]

    def entrywise(self, function: Entrywise) -> Self:
        return dataclasses.replace(self, source=self.source.entrywise(function))

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        source, offsets = self.source.prepared(dtype, None, anchor)
        return dataclasses.replace(self, source=source), offsets


@pytree
class Columns(FeatureMap):
    """A map whose feature j is feature `places[j]` of its source. It serves for prediction."""

    source: FeatureMap
    places: Array
    names = None

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.source.rows

    @property
    def row_labels(self) -> Labels | None:  # type: ignore[override]
        return self.source.row_labels

    @property
    def size(self) -> int:
        return len(self.places)

    def scores(self, weights: Array) -> jax.Array:
        return self.source.scores(weights[self.places.argsort()])

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        source, offsets = self.source.prepared(dtype, mask, anchor)
        xp = namespace(*offsets)
        contexts = max(map(len, offsets))
        blocks = [xp.broadcast_to(block, (contexts, block.shape[1])) for block in offsets]
        return dataclasses.replace(self, source=source), (xp.hstack(blocks)[:, self.places],)


@take_rows.register
def _(features: Columns, rows: np.ndarray) -> FeatureMap:
    return Columns(take_rows(features.source, rows), features.places)
