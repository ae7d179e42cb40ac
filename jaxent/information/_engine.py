"""Runs a measure over a batch: by its shortcut where that is accurate, and exactly elsewhere."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxent._arrays import Array
from jaxent.information._exact import Given, is_valid, normalize, values_of, with_slopes
from jaxent.information._shortcuts import Axes, Estimate

BLOCK = 2**18  # entries worked on at a time, so that intermediate results stay in cache


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """A function of one or two distributions, followed by any scalar parameters.

    Attributes:
        exact: The definition, for a single `Distribution` of each operand. It gives the derivatives.
        shortcut: An `Estimate` for a whole batch of operands as they were given.
        smooth_shortcut: Take the derivatives from the shortcut instead.
        of_counts: The operand must hold whole numbers, and reaches `exact` unnormalised.
    """

    exact: Callable[..., Array]
    shortcut: Callable[..., Estimate] | None = None
    smooth_shortcut: bool = False
    of_counts: bool = False


def run(
    measure: Measure, givens: Sequence[Given], parameters: Sequence[Array], axes: Axes, traced: bool
) -> Array:
    """The measure of each member of a batch. The operands have equal rank; `axes` are negative."""

    def exact(parameters: Sequence[Array], *members: Given) -> Array:
        valid = jnp.stack([is_valid(member) for member in members]).all()
        if measure.of_counts:
            valid &= (values_of(members[0]) % 1 == 0).all()
        operands = members if measure.of_counts else map(normalize, members)
        # A product, so that the derivatives are NaN too.
        value = measure.exact(*operands, *parameters) * jnp.where(valid, 1, jnp.nan)
        return with_slopes(jnp.where(value == 0, 0, value), value)  # no negative zero

    def all_exact() -> Array:
        members = _outcomes_last(givens, axes)
        return _over_batch(functools.partial(exact, parameters), members, len(axes))

    # On small input a shortcut only adds compilation; but traced input may be one of many.
    size = math.prod(jnp.broadcast_shapes(*(values_of(given).shape for given in givens)))
    small = size <= (16 if traced else 2048)
    # Members cannot be picked out along an explicitly sharded axis.
    sharded = any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(givens))
    if measure.shortcut is None or small or sharded:
        return all_exact()
    fixed, fixed_parameters = lax.stop_gradient((givens, parameters))
    operands = givens if measure.smooth_shortcut else (*fixed, *fixed_parameters)
    estimate = measure.shortcut(*operands, axes=axes)
    value = _repair(
        lax.stop_gradient(estimate), functools.partial(exact, fixed_parameters), fixed, axes
    )
    if not traced:
        return value
    return with_slopes(value, estimate.value if measure.smooth_shortcut else all_exact())


def _outcomes_last(givens: Sequence[Given], axes: Axes) -> Sequence[Given]:
    return jax.tree.map(lambda x: jnp.moveaxis(x, axes, range(-len(axes), 0)), givens)


def _over_batch(function: Callable[..., Array], givens: Sequence[Given], ndim: int) -> Array:
    """Apply `function` to each member. An operand that is broadcast is not copied."""
    lengths = [values_of(given).shape[0] for given in givens]
    if values_of(givens[0]).ndim == ndim:
        return function(*givens)
    axes = [None if n == 1 and set(lengths) != {1} else 0 for n in lengths]
    givens = [
        jax.tree.map(lambda x: x[0], given) if axis is None else given
        for given, axis in zip(givens, axes, strict=True)
    ]
    return jax.vmap(lambda *members: _over_batch(function, members, ndim), axes)(*givens)


def _repair(
    estimate: Estimate, exact: Callable[..., Array], givens: Sequence[Given], axes: Axes
) -> Array:
    """Recompute the members that lost over 30% of their digits, and only those."""
    value, scale = estimate
    trusted = (value >= scale * float(jnp.finfo(value.dtype).eps) ** 0.3) & (scale < jnp.inf)
    # Listing the doubtful members by groups is far cheaper than `nonzero` over the whole batch.
    group = min(16, value.size)
    doubtful = jnp.pad(~trusted.ravel(), (0, -value.size % group)).reshape(-1, group)
    counted = doubtful.sum(1, dtype=jnp.int32).cumsum()
    size = math.prod(values_of(givens[0]).shape[axis] for axis in axes)
    width = max(1, min(math.isqrt(value.size), BLOCK // size))

    def recompute(rank: Array) -> tuple[Array, Array]:
        """The position and exact value of the doubtful member that has this many before it."""
        row = jnp.searchsorted(counted, rank, side="right")
        from_end = doubtful[row, ::-1].cumsum(dtype=jnp.int32) >= counted[row] - rank
        position = row.astype(int) * group + group - 1 - from_end.argmax()
        index = jnp.unravel_index(position, value.shape)

        def pick(x: Array) -> Array:
            batch = iter(index)
            return x[
                tuple(
                    slice(None) if axis in axes else next(batch) * (x.shape[axis] > 1)
                    for axis in range(-x.ndim, 0)
                )
            ].transpose([sorted(axes).index(axis) for axis in axes])

        return position, exact(*jax.tree.map(pick, givens))

    def step(block: Array, values: Array) -> Array:
        positions, mended = jax.vmap(recompute)(block * width + jnp.arange(width, dtype=jnp.int32))
        return values.at[positions].set(mended, mode="drop")  # spare ranks fall past the end

    return lax.fori_loop(0, -(-counted[-1] // width), step, value.ravel()).reshape(value.shape)
