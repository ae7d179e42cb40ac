"""Paths through a lattice: the best ones, and random ones. Both are `[groups, steps, lanes, n]`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent.models.lattice import NEVER, Forward, Lattice, by_group, ends_of, forward


def _top(scores: Array, n: int) -> tuple[jax.Array, jax.Array]:
    if n > 1:
        return jax.lax.top_k(scores, n)
    best = jax.lax.argmax(scores, scores.ndim - 1, np.int32)
    return scores.max(-1, keepdims=True), best[..., None]


@by_group
def best_paths(lattice: Lattice, n: int) -> jax.Array:
    """Viterbi's recursion, for the n best paths to each label. A path that does not exist is −1.

    A cell is one such path, numbered `label * n + rank`.
    """
    states, starts, transitions = lattice
    links = jnp.repeat(transitions.T, n, 1)  # to a label, from a cell
    fresh = np.where(np.arange(n) == 0, 0, NEVER).astype(states.dtype)

    def ahead(before: Array, slot: tuple[Array, Array]) -> tuple[Array, tuple]:
        scores, sources = _top(before[:, None] + links, n)
        scores = jnp.where(slot[1][:, None, None], fresh, scores) + slot[0][..., None]
        scores = jnp.maximum(scores.reshape(before.shape), NEVER)
        finals, cells = _top(scores, n)
        after = scores - jnp.where(finals[:, :1] > NEVER / 2, finals[:, :1], 0)
        return after, (sources.reshape(before.shape), jnp.where(finals > NEVER / 2, cells, -1))

    def back(cells: Array, slot: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        sources, finals, ends = slot
        cells = jnp.where(ends[:, None], finals, cells)
        return jnp.where(cells < 0, -1, jnp.take_along_axis(sources, cells, 1)), cells // n

    blank = jnp.zeros((starts.shape[1], links.shape[1]), states.dtype)
    _, (sources, finals) = jax.lax.scan(ahead, blank, (states, starts))
    return jax.lax.scan(back, finals[0], (sources, finals, ends_of(starts)), reverse=True)[1]


def random_paths(lattice: Lattice, key: Array, n: int, dtype: np.dtype) -> jax.Array:
    """Each label is drawn given the next, in `dtype`. A sequence with no path has a −1."""
    keys = jax.random.split(key, lattice.starts.shape[:2])
    return _drawn(lattice, forward(lattice), keys, n=n, dtype=dtype)


@by_group
def _drawn(lattice: Lattice, ahead: Forward, keys: Array, n: int, dtype: np.dtype) -> jax.Array:
    def back(following: Array, slot: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        filtered, ends, key = slot
        links = jnp.where(ends[:, None, None], 0, lattice.transitions.T[following])
        logits = filtered[:, None] + links
        noise = jax.random.gumbel(key, logits.shape, dtype)
        labels = jax.lax.argmax(logits - logits.max(2, keepdims=True) + noise, 2, np.int32)
        return labels, labels

    blank = jnp.zeros((lattice.starts.shape[1], n), np.int32)
    slots = ahead.filtered, ends_of(lattice.starts), keys
    labels = jax.lax.scan(back, blank, slots, reverse=True)[1]
    return jnp.where(ahead.gains[..., None] > NEVER / 2, labels, -1)
