"""Inputs crossed with classes, where only some pairs of an input and a class have a weight."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static
from jaxent._float64 import joined, remainder, rounding
from jaxent.features.base import Entrywise, FeatureMap
from jaxent.features.sparse import sparse

_MOST_SINGLE = 2  # classes of an input, up to which single entries beat a row of all classes
_LEAST_SINGLES = 2**16  # entries, to repay their kernels
_IN_BOUNDS: Any = {"mode": "promise_in_bounds"}


@pytree
class Singles:
    """Entries, each of which adds `value * weights[pair]` to one cell of the scores."""

    cells: Array
    pairs: Array
    values: Array
    remainder: Array | None

    def widened(self) -> Singles:
        return Singles(self.cells, self.pairs, joined(self.values, self.remainder), None)


class Chosen(NamedTuple):
    """The input and the class of each weight, sorted in that order."""

    inputs: Array
    classes: Array


@pytree
class Pairs(FeatureMap):
    """f(x, y) holds input j at the weight of the pair (j, y), if that has one.

    Attributes:
        inputs: Those that are multiplied by a row of weights, one for every class.
        chosen: The pairs that have weights, or None for all.
        table: `[inputs, K]`: the weight in each cell of those rows, or `size` for none.
        singles: The entries of the other inputs.
        units: The power of two that each weight's entries were divided by, if any was.
    """

    inputs: FeatureMap
    n_inputs: int = static()
    n_classes: int = static()
    chosen: Chosen | None = None
    table: Array | None = None
    singles: Singles | None = None
    units: Array | None = None
    names = None

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inputs.rows[0], self.n_classes

    @property
    def size(self) -> int:
        return self.n_inputs * self.n_classes if self.chosen is None else len(self.chosen.inputs)

    @property
    def work(self) -> int:
        singles = 0 if self.singles is None else len(self.singles.cells)
        return self.inputs.work * self.n_classes + singles

    @property
    def eps(self) -> Array:
        return max(np.max(self.inputs.eps), rounding(self.singles))

    def places(self, inputs: np.ndarray) -> Array:
        """`[inputs, K]`: the weight of each pair of these inputs, or `size` for none."""
        return _places(self.chosen, inputs, self.n_classes)

    def _in_units(self, values: Array) -> Array:
        return values if self.units is None else values * self.units

    def scores(self, weights: Array) -> jax.Array:
        weights = self._in_units(weights)
        rows = weights if self.table is None else looked_up(weights, self.table)
        scores = self.inputs.scores(rows.reshape(self.inputs.size, -1)).ravel()
        if (singles := self.singles) is None:
            return scores
        terms = singles.values * weights.at[singles.pairs].get(**_IN_BOUNDS)
        return scores.at[singles.cells].add(terms, **_IN_BOUNDS)

    def moments(self, mass: Array) -> jax.Array:
        return self._in_units(self._gathered(self.inputs.moments, lambda x: x, mass))

    def moments_of_squares(self, mass: Array) -> jax.Array:
        squares = self._gathered(self.inputs.moments_of_squares, jnp.square, mass)
        return self._in_units(self._in_units(squares))

    def _gathered(self, moments: Entrywise, function: Entrywise, mass: Array) -> jax.Array:
        total = moments(mass.reshape(self.rows)).ravel()
        if self.table is not None:
            total = gathered(total, self.table, self.size)
        if (singles := self.singles) is None:
            return total
        terms = function(singles.values) * mass.at[singles.cells].get(**_IN_BOUNDS)
        return total.at[singles.pairs].add(terms, **_IN_BOUNDS)

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        if self.units is not None:
            return dataclasses.replace(self, units=None), 1 / self.units
        if self.inputs.size < self.n_inputs:  # sparse, and in scale already
            return self, jnp.ones(self.size, dtype)
        inputs, scale = self.inputs.rescaled(dtype)
        scale = _for_each_pair(scale, self.chosen, self.n_classes)
        return dataclasses.replace(self, inputs=inputs), scale


def looked_up(weights: Array, places: Array) -> Array:
    """The weights at some places, and zero for a place past the last."""
    if not len(weights):
        return namespace(weights).zeros(places.shape, weights.dtype)
    xp = namespace(weights, places)
    return xp.where(places < len(weights), xp.take(weights, places, mode="clip"), 0)


def gathered(values: Array, places: Array, size: int) -> jax.Array:
    """The transpose of `looked_up`."""
    zeros = jnp.zeros(size, values.dtype)
    return zeros.at[places.ravel()].add(values.ravel(), mode="drop") if size else zeros


def _for_each_pair(values: Array, chosen: Chosen | None, n_classes: int) -> Array:
    return values.repeat(n_classes) if chosen is None else values[chosen.inputs]


def _places(chosen: Chosen | None, inputs: np.ndarray, n_classes: int) -> Array:
    every = np.arange(n_classes, dtype=np.int32)
    if chosen is None:
        return inputs[:, None] * np.int32(n_classes) + every
    xp, size = namespace(*chosen), len(chosen.inputs)
    # An input's pairs lie together, and there are at most K of them.
    own = xp.searchsorted(chosen.inputs, inputs.astype(np.int32))[:, None].astype(np.int32) + every
    if not size:
        return own * 0
    is_own = (own < size) & (xp.take(chosen.inputs, own, mode="clip") == inputs[:, None])
    columns = xp.where(is_own, xp.take(chosen.classes, own, mode="clip"), n_classes)
    places = xp.full((len(inputs), n_classes + 1), size, np.int32)
    options = {} if xp is np else {"inplace": False}
    changed = xp.put_along_axis(places, columns, own, 1, **options)
    return (places if changed is None else changed)[:, :-1]


def pairs_of_map(inputs: FeatureMap, n_classes: int, chosen: Chosen | None) -> Pairs:
    """Of a prepared map."""
    table = None if chosen is None else _places(chosen, np.arange(inputs.size), n_classes)
    return Pairs(inputs, inputs.size, n_classes, chosen, table)


def pairs_of_matrix(
    csr: Any, n_classes: int, chosen: Chosen | None, dtype: np.dtype, sharding: Any
) -> Pairs:
    """Most inputs of a language are seen with one class or two, and are kept as single entries."""
    from scipy.sparse import csr_array

    n_inputs, units = csr.shape[1], None
    if ((csr.data != 1) & (csr.data != 0)).any():
        largest = np.zeros(n_inputs, csr.dtype)
        np.maximum.at(largest, csr.indices, np.abs(csr.data))
        limit = np.finfo(dtype).maxexp // 2 - 8
        powers = 2.0 ** np.frexp(np.where(largest > 0, largest, 1) * 0.75)[1].clip(-limit, limit)
        powers = powers.astype(csr.dtype)
        csr = csr_array((csr.data / powers[csr.indices], csr.indices, csr.indptr), csr.shape)
        units = _for_each_pair(powers, chosen, n_classes).astype(dtype)
    table, singles = None, None
    if chosen is not None:
        counts = np.bincount(chosen.inputs, minlength=n_inputs)
        wide = counts > _MOST_SINGLE
        wide[counts.argmax()] = True  # a map cannot be empty
        if sharding is None and (~wide)[csr.indices].sum() >= _LEAST_SINGLES:
            singles, csr = _singles(csr, counts * ~wide, chosen, n_classes, dtype), csr[:, wide]
        else:
            wide[:] = True
        table = _places(chosen, np.flatnonzero(wide), n_classes)
    inputs = sparse(csr, sharding=sharding).prepared(dtype, None, False)[0]
    return Pairs(inputs, n_inputs, n_classes, chosen, table, singles, units)


def _singles(csr: Any, counts: np.ndarray, chosen: Chosen, n_classes: int, dtype: Any) -> Singles:
    """`counts` says how many pairs each input has, if it is to be kept so."""
    entries = np.flatnonzero((counts > 0)[csr.indices]).astype(csr.indptr.dtype)
    repeats = counts[csr.indices[entries]]
    firsts = np.searchsorted(chosen.inputs, np.arange(len(counts)))[csr.indices[entries]]
    pairs = (firsts - (repeats.cumsum() - repeats)).repeat(repeats) + np.arange(repeats.sum())
    rows = np.searchsorted(csr.indptr, entries, "right") - 1
    cells = (rows * n_classes).repeat(repeats) + chosen.classes[pairs]
    values = csr.data[entries].repeat(repeats)
    return Singles(
        cells.astype(np.uint32),
        pairs.astype(np.uint32),
        values.astype(dtype),
        remainder(values, dtype),
    )
