"""Passes large NumPy arrays to JAX without its copy, which takes longer than most measures."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxent._arrays import Array, pytree, static
from jaxent.information._engine import BLOCK, LARGE
from jaxent.inputs.meshes import count_devices

ALIGNMENT = 64  # bytes; JAX reads host memory in place only if it starts at such a boundary


@pytree
class HostRows:
    """A batch read where it lies, a block of members at a time.

    `flat` is the aligned part of its memory, which begins `skipped` entries in. That misses a
    little of the first and last blocks, so those come separately.
    """

    flat: Array
    skipped: int
    first: Array
    last: Array
    batch: tuple[int, ...] = static()

    def block(self, start: Array) -> Array:
        width, size = len(self.first), self.first.size
        offset = start * (size // width) - self.skipped
        branches = (
            lambda: lax.dynamic_slice_in_dim(self.flat, offset, size).reshape(self.first.shape),
            lambda: self.first,
            lambda: self.last,
        )
        return lax.switch((start == 0) + 2 * (start == math.prod(self.batch) - width), branches)


def in_place(operands: Any, axes: tuple[int, ...]) -> Any:
    """Prepare the large arrays among `operands`, whose outcomes lie along `axes`."""
    arrays, ndim = jax.tree.leaves(operands), len(axes)
    if (
        not any(map(_is_large, arrays))
        or jax.default_backend() != "cpu"
        or count_devices(arrays) > 1
    ):
        return operands
    batched = [array for array in arrays if array.ndim > ndim]
    width = BLOCK // math.prod(arrays[0].shape[axis] for axis in axes)
    alike = all(_is_large(array) and array.shape == batched[0].shape for array in batched)
    if not (alike and width and axes == tuple(range(-ndim, 0))):
        return jax.tree.map(lambda x: _aligned_copy(x) if _is_large(x) else x, operands)

    def rows(array: np.ndarray) -> HostRows:
        members, skipped = array.reshape(-1, *array.shape[-ndim:]), _misalignment(array)
        flat = array.ravel()[skipped : skipped + array.size - ALIGNMENT]
        return HostRows(flat, skipped, members[:width], members[-width:], array.shape[:-ndim])

    return jax.tree.map(lambda x: rows(x) if x.ndim > ndim else x, operands)


def _is_large(array: Array) -> bool:
    # The upper bound keeps offsets within int32.
    return (
        isinstance(array, np.ndarray) and LARGE <= array.size < 2**31 and array.flags.c_contiguous
    )


def _misalignment(array: np.ndarray) -> int:
    return -array.ctypes.data % ALIGNMENT // array.itemsize


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """NumPy allocates in huge pages, which makes its copy several times faster than JAX's."""
    buffer = np.empty(array.size + ALIGNMENT, array.dtype)
    copy = buffer[_misalignment(buffer) :][: array.size].reshape(array.shape)
    copy[...] = array
    return copy


def by_blocks(function: Callable[[Any], Array], operands: Any) -> Array:
    """Apply `function` to each block of the `HostRows` in `operands`, and join the results."""
    leaves, tree = jax.tree.flatten(operands, is_leaf=lambda x: isinstance(x, HostRows))
    rows = next(leaf for leaf in leaves if isinstance(leaf, HostRows))
    count, width = math.prod(rows.batch), len(rows.first)
    # Blocks overlap a little, so that all have one shape.
    starts = jnp.array(np.linspace(0, count - width, -(-count // width)).round(), jnp.int32)

    @jax.jit  # traced once, for its shape and for the loop
    def measure(start: Array) -> Array:
        blocks = (x.block(start) if isinstance(x, HostRows) else x for x in leaves)
        return function(jax.tree.unflatten(tree, blocks))

    def step(values: Array, start: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice_in_dim(values, measure(start), start, 0), None

    block = jax.eval_shape(measure, starts[0])
    values, _ = lax.scan(step, jnp.empty((count, *block.shape[1:]), block.dtype), starts)
    return values.reshape(rows.batch + block.shape[1:])
