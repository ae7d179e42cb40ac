"""Runs a measure over a batch: by its shortcut where that is accurate, and exactly elsewhere."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxent._arrays import Array
from jaxent.information._exact import Given, is_valid, normalize, values_of, with_slopes
from jaxent.information._shortcuts import Estimate

BLOCK = 2**18  # entries worked on at a time, so that intermediate results stay in cache
ALIGNMENT = 64  # bytes; JAX reads host memory in place only if it starts at such a boundary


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


def run(measure: Measure, givens: Sequence[Given], parameters: Sequence[Array], ndim: int) -> Array:
    """The measure of each member. The operands have equal rank, and end in `ndim` outcome axes."""

    def exact(*members: Given) -> Array:
        valid = jnp.stack([is_valid(member) for member in members]).all()
        if measure.of_counts:
            valid &= (values_of(members[0]) % 1 == 0).all()
        value = measure.exact(
            *(members if measure.of_counts else map(normalize, members)), *parameters
        )
        # A product, so that the derivatives are NaN too. Adding zero clears the sign of −0.
        value *= jnp.where(valid, 1, jnp.nan).astype(value.dtype)
        return with_slopes(jnp.where(value == 0, 0, value), value)

    if measure.shortcut is None:
        return _over_batch(exact, givens, ndim)
    frozen = lax.stop_gradient((givens, parameters))
    operands = (givens, parameters) if measure.smooth_shortcut else frozen
    estimate = measure.shortcut(*operands[0], *operands[1], axes=tuple(range(-ndim, 0)))
    formula = estimate.value if measure.smooth_shortcut else _over_batch(exact, givens, ndim)
    parameters = frozen[1]
    return with_slopes(_repair(lax.stop_gradient(estimate), exact, frozen[0], ndim), formula)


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
    estimate: Estimate, exact: Callable[..., Array], givens: Sequence[Given], ndim: int
) -> Array:
    """Recompute the members that lost over 30% of their digits, at a cost in step with their number."""
    value, scale = estimate
    trusted = (value >= scale * float(jnp.finfo(value.dtype).eps) ** 0.3) & (scale < jnp.inf)
    doubtful = ~(trusted & ((value < jnp.inf) | (scale == 0))).ravel()
    count = doubtful.sum()
    shape = values_of(givens[0]).shape
    width = max(1, min(value.size // 8, BLOCK // math.prod(shape[-ndim:])))

    def member(position: Array) -> Array:
        index = jnp.unravel_index(position, value.shape)
        pick = lambda x: x[tuple(i % n for i, n in zip(index, x.shape, strict=False))]  # noqa: E731
        return exact(*jax.tree.map(pick, givens))

    def recompute() -> Array:
        (queue,) = jnp.nonzero(doubtful, size=value.size + width, fill_value=value.size)

        def step(block: Array, values: Array) -> Array:
            positions = lax.dynamic_slice_in_dim(queue, block * width, width)
            return values.at[positions].set(jax.vmap(member)(positions), mode="drop")

        return lax.fori_loop(0, -(-count // width), step, value.ravel()).reshape(value.shape)

    return lax.cond(count > 0, recompute, lambda: value) if value.size else value


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["flat", "skipped", "ends"], meta_fields=["shape"]
)
@dataclasses.dataclass(frozen=True)
class HostRows:
    """A large NumPy array, passed so that JAX reads it in place, a block of members at a time.

    Copying it would take several times longer than measuring it. `flat` is the aligned part of its
    memory, which begins `skipped` entries in, and `ends` holds the first and last blocks.
    """

    flat: Array
    skipped: int
    ends: Array
    shape: tuple[int, ...]

    @staticmethod
    def suits(array: Array, ndim: int) -> bool:
        return (
            isinstance(array, np.ndarray)
            and array.size >= 4 * max(BLOCK, math.prod(array.shape[-ndim:]))
            and array.flags.c_contiguous
        )

    @classmethod
    def of(cls, array: np.ndarray, ndim: int) -> "HostRows":
        members = array.reshape(-1, *array.shape[-ndim:])
        width = max(1, BLOCK // members[0].size)
        skipped = -array.ctypes.data % ALIGNMENT // array.itemsize
        flat = array.ravel()[skipped : skipped + array.size - ALIGNMENT]
        return cls(flat, skipped, np.stack([members[:width], members[-width:]]), array.shape)

    def block(self, start: Array, last: int) -> Array:
        size = math.prod(self.ends.shape[1:])
        offset = start * (size // self.ends.shape[1]) - self.skipped
        return lax.cond(
            (start == 0) | (start == last),
            lambda: self.ends[jnp.sign(start)],
            lambda: lax.dynamic_slice_in_dim(self.flat, offset, size).reshape(self.ends.shape[1:]),
        )


def by_blocks(function: Callable[[Any], Array], operands: Any, ndim: int) -> Array:
    """Apply `function` to blocks of the `HostRows` in `operands`; the others are single members."""
    is_rows = lambda x: isinstance(x, HostRows)  # noqa: E731
    rows = next(filter(is_rows, jax.tree.leaves(operands, is_leaf=is_rows)))
    batch, width = rows.shape[:-ndim], rows.ends.shape[1]
    count = math.prod(batch)
    # Blocks overlap a little, so that all have one shape.
    starts = np.linspace(0, count - width, -(-count // width)).round().astype(int)

    def step(start: Array) -> Array:
        def take(x: Any) -> Array:
            return x.block(start, count - width) if is_rows(x) else x.reshape(1, *x.shape[-ndim:])

        return function(jax.tree.map(take, operands, is_leaf=is_rows))

    blocks = lax.map(step, starts)
    positions = jnp.arange(count)
    owner = jnp.repeat(
        jnp.arange(len(starts)), np.diff(starts, append=count), total_repeat_length=count
    )
    values = blocks[owner, positions - jnp.asarray(starts)[owner]]
    return values.reshape(batch + values.shape[1:])
