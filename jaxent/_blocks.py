"""Large arrays are visited in blocks of rows, which stay in cache and on their own device.

XLA gathers a sharded array to slice it. So the rows are first reshaped into one group for each
device, and every slice is taken within the groups.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent.inputs.meshes import count_devices

_CACHED = 2**18


def count_groups(rows: int, *arrays: Any) -> int:
    """Over how many devices so many rows of these arrays may be spread."""
    return math.gcd(rows, count_devices(arrays))


def grouped(array: Array, groups: int) -> Array:
    return array.reshape(groups, -1, *array.shape[1:])


def ungrouped(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def strided(array: Array, stride: int, groups: int) -> Array:
    """One row in every `stride`."""
    return array[::stride] if groups == 1 else ungrouped(grouped(array, groups)[:, ::stride])


def row_sample(values: Array, size: int = 512, like: Array = None) -> Array:
    """Evenly spaced rows, the same ones as of `like`. An odd stride keeps out of step with data."""
    groups = count_groups(len(values), values if like is None else like)
    return strided(values, (len(values) // size) | 1, groups)


def _added(parts: Any) -> Any:
    return jax.tree.map(lambda part: part.sum(0), parts)


def sum_over_groups(summand: Callable[..., Any], *arrays: Any, total: Callable = _added) -> Any:
    """Add up what `summand` makes of each device's rows. `total` adds along a first axis."""
    groups = count_groups(len(arrays[0]), arrays)
    if groups == 1:
        return summand(*arrays)
    return total(jax.vmap(summand)(*jax.tree.map(lambda array: grouped(array, groups), arrays)))


def count_blocks(rows: Array) -> int:
    elements = _CACHED if jax.default_backend() == "cpu" else 2**26
    return -(-len(rows) // max(1, elements // rows.shape[1]))


def sum_over_blocks(
    summand: Callable[..., Any], *arrays: Any, total: Callable = _added, stride: Array = 1
) -> Any:
    """Add up `summand(fresh, *blocks)` over every `stride`th block of the arrays' rows.

    The last block overlaps the one before; `fresh` is false for the rows that it repeats.
    """

    def local(*arrays: Any) -> Any:
        count, blocks = len(arrays[0]), count_blocks(arrays[0])
        size = -(-count // blocks)
        if blocks == 1:
            return summand(np.ones(count, bool), *arrays)

        @jax.jit  # traced once, for its shapes and for the loop
        def block(i: Array) -> Any:
            start = jnp.minimum(i * size, count - size)
            cut = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), arrays)
            return summand(start + jnp.arange(size) >= i * size, *cut)

        def add(i: Array, so_far: Any) -> Any:
            part = block(i * stride)
            if total is _added:
                return jax.tree.map(jnp.add, so_far, part)
            both = total(jax.tree.map(lambda *pair: jnp.stack(pair), so_far, part))
            return jax.tree.map(functools.partial(jnp.where, i == 0), part, both)

        zeros = jax.tree.map(jnp.zeros_like, block.eval_shape(0 * stride))
        return jax.lax.fori_loop(0, (blocks + stride - 1) // stride, add, zeros)

    return sum_over_groups(local, *arrays, total=total)


def all_blocks(visit: Callable[[slice], bool], count: int, width: int) -> bool:
    """Run NumPy work on every block of rows, in threads, and say whether each returned true."""
    if count * width <= 4 * _CACHED:
        return visit(slice(None))
    size = max(1, _CACHED // width)
    with ThreadPoolExecutor(4) as pool:
        return all(list(pool.map(visit, (slice(i, i + size) for i in range(0, count, size)))))
