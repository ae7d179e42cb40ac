"""Counting with static shapes, for samples under a JAX transformation."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxent._arrays import Array
from jaxent.information._exact import with_slopes
from jaxent.information.distributions import entropy
from jaxent.information.tables import mutual_information
from jaxent.inputs.checks import is_code


def _tally(cells: Array, weights: Array | None, size: int) -> Array:
    def add(values: Array) -> Array:
        return jnp.zeros(size, values.dtype).at[cells].add(values)

    if weights is None:
        return add(jnp.ones(len(cells), int)).astype(float)
    rough = add(weights)
    if weights.dtype.itemsize > 4 or len(cells) <= 256:
        return rough
    # A long float32 sum drifts. Add whole numbers of a small unit instead, which is exact, and
    # then do the same for the remainders.
    total, rest = 0, lax.stop_gradient(weights)
    for _ in range(2):
        unit = jnp.maximum(add(rest) * 2.0**-26, jnp.finfo(weights.dtype).tiny)
        units = jnp.floor(rest / unit[cells])
        total += add(units.astype(jnp.int32)) * unit
        rest = jnp.maximum(rest - units * unit[cells], 0)
    return with_slopes(total + add(rest), rough)


def _nan_unless_valid(
    columns: Sequence[Array], sizes: Sequence[int], weights: Array | None
) -> Array:
    checks = [is_code(column, size).all() for column, size in zip(columns, sizes, strict=True)]
    if weights is not None:
        checks.append(((weights >= 0) & (weights < jnp.inf)).all() & (weights > 0).any())
    return jnp.where(jnp.stack(checks).all() & (len(columns[0]) > 0), 1, jnp.nan)


def table(columns: Sequence[Array], sizes: Sequence[int], weights: Array | None) -> Array:
    """The contingency table, or NaN throughout if a code or a weight is invalid."""
    codes = [jnp.asarray(column).astype(int) for column in columns]
    cells = jnp.ravel_multi_index(codes, sizes, mode="clip")
    counts = _tally(cells, weights, math.prod(sizes)).reshape(sizes)
    return counts * _nan_unless_valid(columns, sizes, weights)


def _entropy_by_sorting(columns: Sequence[Array], weights: Array | None) -> Array:
    """The joint entropy of some columns, with one cell for each sample at most."""
    order = jnp.lexsort(columns)
    ordered = jnp.stack([column.astype(int)[order] for column in columns])
    ranks = jnp.diff(ordered, prepend=ordered[:, :1]).any(0).cumsum()
    return entropy(_tally(ranks, None if weights is None else weights[order], len(order)))


def scores(x: Array, y: Array, sizes: tuple[int, int], weights: Array | None) -> Array:
    """I(X; Y) and H(X), in memory that follows the number of samples."""
    if math.prod(sizes) <= max(4 * len(x), 4096):
        counts = table((x, y), sizes, weights)
        return jnp.stack([mutual_information(counts), entropy(counts.sum(1))])
    of_x, of_y, of_both = (_entropy_by_sorting(part, weights) for part in ([x], [y], [x, y]))
    gain = of_x + of_y - of_both
    gain = with_slopes(gain.clip(0, jnp.minimum(of_x, of_y)), gain)
    return jnp.stack([gain, of_x]) * _nan_unless_valid((x, y), sizes, weights)
