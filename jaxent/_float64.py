"""Float64 arithmetic and data, whatever JAX's x64 setting.

With x64 off JAX narrows every argument. So float64 data travels as two float32 arrays, its rounding
and the remainder, which hold 48 bits between them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxent._arrays import Array, cast_floats
from jaxent._compiled import numpy_rules
from jaxent.inputs.meshes import count_devices


def loses_digits(array: Array, dtype: np.dtype) -> bool:
    """Whether host data may hold digits that `dtype` cannot."""
    return isinstance(array, np.ndarray | np.generic) and array.dtype.itemsize > dtype.itemsize


def remainder(array: Array, dtype: np.dtype) -> Array | None:
    """What host data loses in `dtype`, or None if its type has nothing to lose."""
    if not loses_digits(array, dtype):
        return None
    with np.errstate(all="ignore"):
        lost = np.asarray(array - array.astype(dtype)).astype(dtype)
    return np.where(np.isfinite(lost), lost, 0)


def split(array: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
    """A float64 array in `dtype`, and its remainder."""
    if dtype == np.float64:
        return array, None
    rounded = jax.lax.reduce_precision(array, 8, 23)  # a compiler may drop a cast there and back
    return rounded.astype(dtype), (array - rounded).astype(dtype)


def joined(rounded: Array, lost: Array | None) -> Array:
    """In float64, so it needs x64."""
    wide = cast_floats(rounded, np.float64)
    return wide if lost is None else wide + cast_floats(lost, np.float64)


def _keeps_remainder(node: Any) -> bool:
    return hasattr(node, "widened")


def rounding(tree: Any) -> float:
    """The relative rounding of the coarsest floats in a pytree, with their remainders."""

    def of(node: Any) -> float:
        if not _keeps_remainder(node):
            return float(np.finfo(node.dtype).eps) if node.dtype.kind == "f" and node.ndim else 0
        return 2.0**-47 if node.remainder is not None else max(map(of, jax.tree.leaves(node)))

    nodes = jax.tree.leaves(tree, is_leaf=_keeps_remainder)
    return max([2.0**-52, *map(of, nodes)])


def widen[T](tree: T) -> T:
    """The same pytree in float64. A node that keeps a `remainder` has a method `widened`."""
    return jax.tree.map(
        lambda node: node.widened() if _keeps_remainder(node) else cast_floats(node, np.float64),
        tree,
        is_leaf=_keeps_remainder,
    )


def widened(wide: Callable, narrow: Callable) -> Callable:
    """`wide`, which takes and gives float32 and needs x64 within, with the derivatives of `narrow`.

    A backward pass is built after the x64 scope has closed, so it cannot run through `wide`.
    The derivatives are NaN if `narrow` misses the values.
    """
    function = jax.custom_jvp(with_x64(wide))

    @function.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple:
        values, (rounded, rates) = function(*primals), jax.jvp(narrow, primals, tangents)
        lost = jnp.array(jax.tree.leaves(jax.tree.map(_is_lost, values, rounded))).any()
        return values, jax.tree.map(lambda rate: rate * jnp.where(lost, jnp.nan, 1), rates)

    return function


def _is_lost(value: Array, rounded: Array) -> jax.Array:
    known = jnp.isfinite(value)
    size = jnp.where(known, jnp.abs(value), 0)
    return (known & ~(jnp.abs(rounded - value) <= (size + size.max() / 10) / 100 + 1e-30)).any()


def with_x64(function: Callable, batch: Callable | None = None, chunk: int = 2**62) -> Callable:
    """`function` under x64. It must narrow its results, and cannot be differentiated.

    `vmap` of a compiled function replays it outside the scope, unless a rule reopens that.

    Args:
        batch: `batch(batched, size, *arguments)` stands in for `vmap`. An outer one loops.
        chunk: Without `batch`, the most members to hold at once.
    """

    def scoped(function: Callable, *before: Any) -> Callable:
        def call(*arguments: Any) -> Any:
            with jax.enable_x64(True), numpy_rules():
                return function(*before, *arguments)

        return call

    one = custom_vmap(scoped(function))

    @one.def_vmap
    def rule(size: int, batched: list, *arguments: Any) -> tuple[Any, Any]:
        if batch is None:
            many = with_x64(
                functools.partial(_mapped, function, tuple(batched), size, chunk), None, chunk
            )
        else:
            many = jax.custom_batching.sequential_vmap(scoped(batch, tuple(batched), size))
        result = many(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *arguments: one(*arguments)


def _mapped(function: Callable, batched: tuple, size: int, chunk: int, *arguments: Any) -> Any:
    if size <= chunk or count_devices(arguments) > 1:  # a loop would gather sharded members
        return jax.vmap(function, axes_of(batched), axis_size=size)(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    swept = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(batched)) if flag}

    def member(own: dict[int, Array]) -> Any:
        mixed = [own.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, mixed))

    return jax.lax.map(member, swept, batch_size=chunk)


def axes_of(batched: Any) -> Any:
    """`in_axes` for a pytree that says of each leaf whether it is batched."""
    return jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
