"""The members of a sweep, in chunks that stay in cache, so that a slow one delays only its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._blocks import grouped, ungrouped
from jaxent._float64 import axes_of
from jaxent.solvers.loop import Packed

MEMBERS = "jaxent_members"  # the axis of a chunk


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
    state = jax.tree.map(lambda leaf: grouped(leaf, groups), state)
    pending = state.status <= stage
    size = pending.shape[1]
    places = jnp.arange(size, dtype=np.int32)
    order, chunk = jax.lax.sort(jnp.where(pending, places, size)), min(chunk, size)
    counts = jax.vmap(lambda row: row.sum(dtype=np.int32))(pending)
    take = _by_group(groups, lambda leaf, members: leaf.at[members].get(mode="promise_in_bounds"))
    put = _by_group(groups, lambda whole, members, part: whole.at[members].set(part, mode="drop"))
    run_all = jax.vmap(run, (axes_of(batched), 0), axis_name=MEMBERS)

    def work(i: Array, state: Packed) -> Packed:
        # A group that runs out of members repeats its last one, and drops the repeats.
        places = i * chunk + jnp.arange(chunk, dtype=np.int32)
        members = take(order, jnp.minimum(places, counts[:, None] - 1).clip(0)).clip(max=size - 1)

        def chosen(leaf: Array) -> Array:
            return ungrouped(take(leaf, members))

        done = run_all(
            jax.tree.map(lambda x, b: chosen(grouped(x, groups)) if b else x, arguments, batched),
            jax.tree.map(chosen, state),
        )
        members = jnp.where(places < counts[:, None], members, size)
        return jax.tree.map(lambda a, part: put(a, members, grouped(part, groups)), state, done)

    chunks = (counts.max() + chunk - 1) // chunk
    return jax.tree.map(ungrouped, jax.lax.fori_loop(np.int32(0), chunks, work, state))


def _by_group(groups: int, function: Callable) -> Callable:
    """`vmap` over the groups. For one, that would only add kernels to make indices."""
    return jax.vmap(function) if groups > 1 else lambda *rows: function(*(x[0] for x in rows))[None]
