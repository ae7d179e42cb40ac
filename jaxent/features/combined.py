"""Feature maps made from other things: several maps, or inputs and classes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent.features.base import Entrywise, FeatureMap, Offsets
from jaxent.features.crossed import Crossed
from jaxent.features.dense import dense, dense_view
from jaxent.features.dicts import from_dicts, is_dicts
from jaxent.features.sparse import Sparse, sparse
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.labels import Labels
from jaxent.inputs.limits import MAX_CELLS, check_size
from jaxent.inputs.matching import same_rows
from jaxent.inputs.meshes import count_devices


def as_map(features: Any) -> FeatureMap:
    """The map may be on the caller's own memory until it is `prepared`."""
    if isinstance(features, FeatureMap):
        return features
    if is_dicts(features):
        return from_dicts(features)
    return sparse(features) if is_sparse(features) else dense_view(features)


def _own_map(features: Any) -> FeatureMap:
    is_dense = not (isinstance(features, FeatureMap) or is_sparse(features) or is_dicts(features))
    return dense(features) if is_dense else as_map(features)


@pytree
class Concatenation(FeatureMap):
    """Maps side by side."""

    parts: tuple[FeatureMap, ...]

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.parts[0].rows

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        names = [name for part in self.parts for name in part.names or [""] * part.size]
        return tuple(name or f"f{j}" for j, name in enumerate(names)) if any(names) else None

    @property
    def feature_labels(self) -> list[Labels]:
        forms = [part.feature_labels for part in self.parts]

        def joined(form: int) -> Labels:
            labels: list[Any] = []
            for part, its in zip(self.parts, forms, strict=True):
                places = range(len(labels), len(labels) + part.size)
                labels += its[min(form, len(its) - 1)].keys if its else (f"f{j}" for j in places)
            return Labels(labels)

        return [joined(form) for form in range(max(map(len, forms)))]

    @property
    def row_labels(self) -> Labels | None:  # type: ignore[override]
        return next(filter(None, (part.row_labels for part in self.parts)), None)

    @property
    def outcome_labels(self) -> Labels | None:
        found = filter(None, (part.outcome_labels for part in self.parts))
        return min(found, key=lambda labels: labels.is_positions, default=None)

    @property
    def table_shape(self) -> tuple[int, ...] | None:
        return next(filter(None, (part.table_shape for part in self.parts)), None)

    @property
    def table_sides(self) -> tuple[Labels, ...] | None:
        return next(filter(None, (part.table_sides for part in self.parts)), None)

    def with_sides(self, sides: tuple[Labels, ...] | None) -> Self:
        return type(self)(tuple(part.with_sides(sides) for part in self.parts))

    @property
    def indexes(self) -> list[Labels]:
        return [labels for part in self.parts for labels in part.indexes]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def eps(self) -> Array:
        return np.concatenate([np.broadcast_to(part.eps, part.size) for part in self.parts])

    @property
    def work(self) -> int:
        return sum(part.work for part in self.parts)

    def scores(self, weights: Array) -> jax.Array:
        pieces = jnp.split(weights, np.cumsum([part.size for part in self.parts])[:-1])
        first, *rest = (part.scores(w) for part, w in zip(self.parts, pieces, strict=True))
        return sum(rest, first)

    def moments(self, mass: Array) -> jax.Array:
        return jnp.concatenate([part.moments(mass) for part in self.parts])

    def entrywise(self, function: Entrywise) -> Self:
        return type(self)(tuple(part.entrywise(function) for part in self.parts))

    def variances(self, shares: Array, probs: Array) -> jax.Array:
        return jnp.concatenate([part.variances(shares, probs) for part in self.parts])

    def padded(self, count: int) -> Self | None:
        parts: Any = tuple(part.padded(count) for part in self.parts)
        return None if None in parts else type(self)(parts)

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        parts, offsets = zip(*(p.prepared(dtype, mask, anchor) for p in self.parts), strict=True)
        return type(self)(parts), sum(offsets, ())

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        parts, scales = zip(*(part.rescaled(dtype) for part in self.parts), strict=True)
        return type(self)(parts), jnp.concatenate(scales)


def named_indexes(features: FeatureMap, name: str) -> dict[str, Labels | None]:
    """For `same_rows`."""
    found = features.indexes
    longest = max(map(len, found), default=0)
    return {name if len(x) == longest else f"the sets of {name}": x for x in found}


def require_same_rows(parts: Sequence[FeatureMap], name: str) -> None:
    each = (named_indexes(part, f"{name}[{i}]") for i, part in enumerate(parts))
    same_rows({part: labels for indexes in each for part, labels in indexes.items()})


def concatenate(maps: Sequence[Any]) -> Concatenation:
    """Join maps or arrays that describe the same outcomes. Their weights form one flat vector."""
    parts = tuple(map(_own_map, maps))
    if len({part.rows for part in parts}) != 1:
        raise ValueError(f"maps must share one shape of rows, but have {[p.rows for p in parts]}.")
    require_same_rows(parts, "maps")
    tables = {part.table_shape for part in parts} - {None}
    if len(tables) > 1:
        raise ValueError(f"maps must be margins of one table, but have the shapes {tables}.")
    return Concatenation(parts)


def crossed(
    inputs: Any, n_classes: int, *, intercept: bool = True, reference: int | None = None
) -> Crossed:
    """Inputs `[N, d]` crossed with classes: a weight for each input and class.

    `classification_problem` builds this itself. Call it to `concatenate` the traits of a chooser
    with the features of the choices.

    Args:
        inputs: An array, a DataFrame, a sparse matrix or a feature map, with a row per context.
        n_classes: The number of classes.
        intercept: Whether to append a constant input.
        reference: The index of a class that scores zero and has no weights.
    """
    return cross(_own_map(inputs), n_classes, intercept, reference)


def cross(inputs: FeatureMap, n_classes: int, intercept: bool, reference: int | None) -> Crossed:
    n_classes = operator.index(n_classes)
    if len(inputs.rows) != 1:
        raise ValueError(f"X must have shape [N, d], but has {(*inputs.rows, inputs.size)}.")
    if n_classes < 2:
        raise ValueError(f"there must be at least two classes, but there is {n_classes} class.")
    if reference is not None and not 0 <= reference < n_classes:
        raise ValueError(
            f"the reference class {reference} is not in the range 0 to {n_classes - 1}."
        )
    shape = (max(inputs.rows[0], inputs.size), n_classes)
    if math.prod(shape) > MAX_CELLS:
        sharding = inputs.sharding if isinstance(inputs, Sparse) else None
        devices = count_devices(inputs) if sharding is None else sharding.num_devices
        check_size(
            shape,
            f"A table of {'rows' if shape[0] == inputs.rows[0] else 'inputs'} by classes",
            f"Are there really {n_classes:,} classes? If the labels are ids or measurements, bin "
            "them. If not, use fewer rows or inputs at a time, or shard the rows over devices.",
            MAX_CELLS * devices,
            given=inputs.work,
        )
    reference = None if reference is None else int(reference)
    return Crossed(inputs, np.True_ if intercept else None, n_classes, reference)
