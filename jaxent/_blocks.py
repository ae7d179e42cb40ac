"""Large arrays are visited in blocks of rows, which stay in cache and need no large temporaries."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array

_CACHED = 2**18


def sum_over_blocks(summand: Callable[[Callable, Array], Any], count: int, width: int) -> Any:
    """Add up `summand(cut, fresh)` over blocks of `count` rows of `width` numbers.

    `cut` takes the block from an array. The last block overlaps the one before; `fresh` is false
    for the rows that it repeats.
    """
    elements = _CACHED if jax.default_backend() == "cpu" else 2**26
    blocks = -(-count // max(1, elements // width))
    size = -(-count // blocks)
    if blocks == 1:
        return summand(lambda array: array, jnp.ones(count, bool))

    def block(i: Array) -> Any:
        start = jnp.minimum(i * size, count - size)
        fresh = start + jnp.arange(size) >= i * size
        return summand(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), fresh)

    def add(i: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, block(i))

    return jax.lax.fori_loop(0, blocks, add, jax.tree.map(jnp.zeros_like, jax.eval_shape(block, 0)))


def all_blocks(visit: Callable[[slice], bool], count: int, width: int) -> bool:
    """Run NumPy work on every block of rows, in threads, and say whether each returned true."""
    if count * width <= 4 * _CACHED:
        return visit(slice(None))
    size = max(1, _CACHED // width)
    with ThreadPoolExecutor(4) as pool:
        return all(list(pool.map(visit, (slice(i, i + size) for i in range(0, count, size)))))
