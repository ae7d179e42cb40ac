"""The members of a sweep, in chunks that stay in cache, so that a slow one delays only its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._blocks import grouped, ungrouped
from jaxent._float64 import axes_of
from jaxent._packed import Packed

MEMBERS = "jaxent_members"  # the axis of a chunk
_PLAIN: Any = {"wrap_negative_indices": False}  # which would take a kernel


def chunk_size(footprint: int) -> int:
    """As many members as stay in a CPU's cache, or as fill an accelerator: a power of two."""
    room = 2**18 if jax.default_backend() == "cpu" else 2**27
    return 1 << (max(room // footprint, 1).bit_length() - 1)


def in_chunks(
    run: Callable[[Any, Packed], Packed],
    stage: Array,
    arguments: Any,
    batched: Any,
    state: Packed,
    groups: int,
    chunk: int,
) -> Packed:
    """`run(arguments, state)` for each member that has yet to pass this stage.

    The members lie in `groups`, one for each device. A chunk takes equally many from each.
    """
    pending = grouped(jax.vmap(lambda one: one.unpacked().status)(state), groups) <= stage
    size = pending.shape[1]
    # The pending members come first. The other places are out of range, and are never written.
    order = jax.lax.sort(jnp.where(pending, jnp.arange(size, dtype=np.int32), size))
    take = _by_group(groups, lambda leaf, members: leaf.at[members].get(mode="clip", **_PLAIN))
    put = _by_group(groups, lambda whole, i, part: whole.at[i].set(part, mode="drop", **_PLAIN))
    run_all = jax.vmap(run, (axes_of(batched), 0), axis_name=MEMBERS)

    def unfinished(carry: tuple[Array, Packed]) -> jax.Array:
        return (carry[0] < size) & (order[:, carry[0]] < size).any()

    def work(carry: tuple[Array, Packed]) -> tuple[Array, Packed]:
        start, state = carry
        # The last chunk may overlap the one before, whose members are done and stay as they are.
        members = jax.lax.dynamic_slice_in_dim(order, start, min(chunk, size), 1)

        def chosen(leaf: Array) -> Array:
            return ungrouped(take(leaf, members))

        done = run_all(
            jax.tree.map(lambda x, b: chosen(grouped(x, groups)) if b else x, arguments, batched),
            jax.tree.map(chosen, state),
        )
        state = jax.tree.map(lambda a, part: put(a, members, grouped(part, groups)), state, done)
        return start + min(chunk, size), state

    state = jax.tree.map(lambda leaf: grouped(leaf, groups), state)
    return jax.tree.map(ungrouped, jax.lax.while_loop(unfinished, work, (np.uint32(0), state))[1])


def _by_group(groups: int, function: Callable) -> Callable:
    """`vmap` over the groups. For one, that would only add kernels to make indices."""
    return jax.vmap(function) if groups > 1 else lambda *rows: function(*(x[0] for x in rows))[None]
