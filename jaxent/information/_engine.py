"""Runs a measure over a batch: by its shortcut where that is accurate, and exactly elsewhere."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxent._arrays import Array
from jaxent.information._exact import Given, is_valid, normalize, values_of, with_slopes
from jaxent.information._shortcuts import Axes, Estimate
from jaxent.inputs import meshes

BLOCK = 2**18  # entries worked on at a time, so that intermediate results stay in cache
LARGE = 4 * BLOCK
SMALL = 2048  # up to this many entries, a shortcut only adds compilation


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """A function of one or two distributions, followed by any scalar parameters.

    Attributes:
        exact: The definition, for a single `Distribution` of each operand. Gives the derivatives.
        shortcut: An `Estimate` for a whole batch of operands as they were given.
        pairwise: Compares every row of one matrix with every row of another. The derivatives come
            from the shortcut, as those of `exact` would need memory for every pair's outcomes.
        pointwise: Gives a value for each outcome.
        of_counts: The operand must hold whole numbers, and reaches `exact` unnormalised.
    """

    exact: Callable[..., Array]
    shortcut: Callable[..., Estimate] | None = None
    pairwise: bool = False
    pointwise: bool = False
    of_counts: bool = False


# TRACED can be differentiated and mapped. DRAFT leaves NaN where the shortcut is in doubt.
Mode = enum.Enum("Mode", ["TRACED", "CONCRETE", "DRAFT"])


def run(
    measure: Measure, givens: Sequence[Given], parameters: Sequence[Array], axes: Axes, mode: Mode
) -> Array:
    """The measure of each member of a batch. The operands have equal rank; `axes` are negative."""
    compute = functools.partial(_run, measure, axes, mode)
    shardings = meshes.shardings(givens)
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return compute(givens, parameters)
    # The compiler places the intermediate results; each axis of the result follows an operand.
    spec: dict[int, Any] = {}
    for sharding in shardings:
        for axis, name in enumerate(sharding.spec, -values_of(givens[0]).ndim):
            if (measure.pointwise or axis not in axes) and not spec.get(axis):
                spec[axis] = None if name in spec.values() else name
    result = meshes.with_automatic_axes(compute, (givens, parameters), mesh)
    return meshes.retyped(result, mesh, jax.P(*spec.values()))


def _run(
    measure: Measure, axes: Axes, mode: Mode, givens: Sequence[Given], parameters: Sequence[Array]
) -> Array:
    if measure.shortcut is None or not _size(givens):
        return _all_exact(measure, axes, givens, parameters)
    if mode is Mode.DRAFT:
        estimate = measure.shortcut(*givens, *parameters, axes=axes)
        return _where(_trusted(measure, estimate), estimate.value, jnp.nan)
    if mode is Mode.CONCRETE:
        return _values(measure, axes, givens, parameters)
    if measure.pairwise:
        estimate = measure.shortcut(*givens, axes=axes)
        value = _repair(measure, axes, *lax.stop_gradient((givens, parameters, estimate)))
        return with_slopes(value, estimate.value)

    @jax.custom_batching.custom_vmap
    def values(givens: Sequence[Given], parameters: Sequence[Array]) -> Array:
        return _values(measure, axes, givens, parameters)

    @values.def_vmap
    def _as_one_batch(
        _: int, mapped: list[Any], givens: Any, parameters: Any
    ) -> tuple[Array, bool]:
        if any(mapped[1]):  # shortcuts take scalar parameters
            in_axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, mapped)
            each = jax.vmap(functools.partial(_all_exact, measure, axes), in_axes)
            return each(givens, parameters), True
        # Mapped member by member, the repair would run for all of them.
        givens = jax.tree.map(lambda x, has_axis: x if has_axis else x[None], givens, mapped[0])
        return values(givens, parameters), True

    fast = values(*lax.stop_gradient((givens, parameters)))
    return with_slopes(fast, _all_exact(measure, axes, givens, parameters))


def _values(
    measure: Measure, axes: Axes, givens: Sequence[Given], parameters: Sequence[Array]
) -> Array:
    if measure.shortcut is None or _size(givens) <= SMALL:
        return _all_exact(measure, axes, givens, parameters)
    estimate = measure.shortcut(*givens, *parameters, axes=axes)
    return _repair(measure, axes, givens, parameters, estimate)


def _size(givens: Sequence[Given]) -> int:
    return math.prod(jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(givens))))


def _exact(measure: Measure, parameters: Sequence[Array], *members: Given) -> Array:
    valid = jnp.stack([is_valid(member) for member in members]).all()
    if measure.of_counts:
        valid &= (values_of(members[0]) % 1 == 0).all()
    operands = members if measure.of_counts else map(normalize, members)
    # A product, so that the derivatives are NaN too.
    value = measure.exact(*operands, *parameters) * jnp.where(valid, 1, jnp.nan)
    return with_slopes(jnp.where(value == 0, 0, value), value)  # no negative zero


def _all_exact(
    measure: Measure, axes: Axes, givens: Sequence[Given], parameters: Sequence[Array]
) -> Array:
    members = jax.tree.map(lambda x: jnp.moveaxis(x, axes, range(-len(axes), 0)), givens)
    return _over_batch(functools.partial(_exact, measure, parameters), members, len(axes))


def _over_batch(function: Callable[..., Array], givens: Sequence[Given], ndim: int) -> Array:
    """Apply `function` to each member. An operand that is broadcast is not copied."""
    arrays, tree = jax.tree.flatten(givens)
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    if len(shape) == ndim:
        return function(*givens)
    mapped = [x if len(x) == shape[0] else None for x in arrays]

    def inner(slices: list[Array | None]) -> Array:
        members = (x[0] if part is None else part for x, part in zip(arrays, slices, strict=True))
        return _over_batch(function, jax.tree.unflatten(tree, members), ndim)

    # Blocks would cut across shards, and a tracer does not show `in_shardings`.
    if math.prod(shape) < LARGE or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return jax.vmap(inner)(mapped)
    # Blocks stay in cache, in the backward pass too. A remainder would be compiled separately.
    width = max(1, BLOCK // math.prod(shape[1:]))
    width = next((w for w in range(width, width // 4, -1) if shape[0] % w == 0), width)
    return lax.map(jax.checkpoint(inner, prevent_cse=False), mapped, batch_size=width)


def _trusted(measure: Measure, estimate: Estimate) -> Array:
    finite = estimate.scale < jnp.inf
    # Pointwise values are only as accurate as their scale anyway.
    return finite if measure.pointwise else finite & ~estimate.cancelled()


def _where(members: Array, chosen: Array, otherwise: Array) -> Array:
    return jnp.where(lax.expand_dims(members, range(members.ndim, chosen.ndim)), chosen, otherwise)


def _repair(
    measure: Measure,
    axes: Axes,
    givens: Sequence[Given],
    parameters: Sequence[Array],
    estimate: Estimate,
) -> Array:
    """Replace the doubtful values by exact ones, without moving members between devices."""
    value, trusted = estimate.value, _trusted(measure, estimate)
    exact = functools.partial(_exact, measure, parameters)
    if meshes.count_devices(givens) == 1:
        return _repair_members(value, trusted, exact, givens, axes)
    if measure.pairwise:
        return _repair_rows(value, trusted, exact, givens)
    return lax.cond(
        trusted.all(),
        lambda: value,
        lambda: _where(trusted, value, _all_exact(measure, axes, givens, parameters)),
    )


def _repair_rows(
    value: Array, trusted: Array, exact: Callable[..., Array], givens: Sequence[Given]
) -> Array:
    """In each round, every row of p mends one of its pairs."""
    p, q = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), givens)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        value, trusted = state
        columns = trusted.argmin(1)
        mended = jax.vmap(exact)(p, jax.tree.map(lambda x: x[columns], q))
        chosen = ~trusted & (columns[:, None] == jnp.arange(value.shape[1]))
        return jnp.where(chosen, mended[:, None], value), trusted | chosen

    return lax.while_loop(lambda state: ~state[1].all(), step, (value, trusted))[0]


def _repair_members(
    value: Array, trusted: Array, exact: Callable[..., Array], givens: Sequence[Given], axes: Axes
) -> Array:
    """Pick out the doubtful members, a block at a time."""
    # Listing the doubtful members by groups is far cheaper than `nonzero` over the whole batch.
    group = min(16, trusted.size)
    doubtful = jnp.pad(~trusted.ravel(), (0, -trusted.size % group)).reshape(-1, group)
    counted = doubtful.sum(1, dtype=jnp.int32).cumsum()
    size = math.prod(values_of(givens[0]).shape[axis] for axis in axes)
    width = max(1, min(math.isqrt(trusted.size), BLOCK // size))

    def recompute(rank: Array) -> tuple[Array, Array]:
        """The position and exact value of the doubtful member that has this many before it."""
        row = jnp.searchsorted(counted, rank, side="right")
        from_end = doubtful[row, ::-1].cumsum(dtype=jnp.int32) >= counted[row] - rank
        position = row.astype(int) * group + group - 1 - from_end.argmax()
        index = jnp.unravel_index(position, trusted.shape)

        def pick(x: Array) -> Array:
            batch = iter(index)
            where = (
                slice(None) if axis in axes else next(batch) * (x.shape[axis] > 1)
                for axis in range(-x.ndim, 0)
            )
            return x[tuple(where)]

        return position, exact(*jax.tree.map(pick, givens))

    def step(block: Array, values: Array) -> Array:
        positions, mended = jax.vmap(recompute)(block * width + jnp.arange(width, dtype=jnp.int32))
        return values.at[positions].set(mended, mode="drop")  # spare ranks fall past the end

    members = value.reshape(-1, *value.shape[trusted.ndim :])
    return lax.fori_loop(0, -(-counted[-1] // width), step, members).reshape(value.shape)
