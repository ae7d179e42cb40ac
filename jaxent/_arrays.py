"""Small helpers for arrays and pytrees, which every layer uses."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# Host data stays in NumPy until a jitted function takes it: an eager `jnp` call costs as much as
# solving a small problem.
Array = Any

HIGHEST = jax.lax.Precision.HIGHEST


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """Unnormalised log-probabilities, accepted wherever a distribution or a prior is.

    An entry of `-inf` is an outcome of probability zero.
    """

    values: Array


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is abstract, so that its values cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def float_dtype(*arrays: Array) -> np.dtype:
    """The precision to compute in: the widest float given, at least float32.

    Integers and booleans alone get JAX's default float. Float64 needs JAX's x64 mode.
    """
    sizes = [a.dtype.itemsize for a in arrays if a.dtype.kind in "fV"]  # bfloat16 is kind V
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def namespace(*arrays: Any) -> Any:
    """NumPy while all the data is on the host, otherwise `jax.numpy`."""
    return jnp if any(isinstance(a, jax.Array) for a in arrays) else np


def dot(a: Array, b: Array) -> jax.Array:
    """A matrix product at full precision: a GPU's float32 default keeps only three digits."""
    return jnp.matmul(a, b, precision=HIGHEST)


def cast_floats[T](tree: T, dtype: Any) -> T:
    def cast(leaf: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf).astype(dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def either[T](condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` that traces and compiles only one branch if the condition is known."""
    if isinstance(condition, bool | np.bool_):
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def replaced_if(condition: Array, record: Any, **fields: Any) -> Any:
    """A named tuple's `_replace`, where a traced condition holds."""
    old = {name: getattr(record, name) for name in fields}
    return record._replace(**jax.tree.map(functools.partial(jnp.where, condition), fields, old))


def totals(*vectors: Array, largest: Array = None) -> tuple[jax.Array, ...]:
    """The sum of each vector, and then the maximum of `largest`, all in one kernel.

    Compilation takes time for each kernel, and XLA spends up to three on a lone reduction. This one
    is not vectorised, but stores none of its terms.
    """
    operands = jnp.broadcast_arrays(*vectors, *() if largest is None else (largest,))
    dtype = jnp.result_type(*operands)
    starts = [np.array(0 if i < len(vectors) else -np.inf, dtype) for i in range(len(operands))]

    def combine(these: list, those: list) -> list:
        pairs = enumerate(zip(these, those, strict=True))
        return [a + b if i < len(vectors) else jnp.maximum(a, b) for i, (a, b) in pairs]

    return tuple(jax.lax.reduce([x.astype(dtype) for x in operands], starts, combine, (0,)))


def diagonal(matrix: Array) -> jax.Array:
    """As a slice, which XLA fuses where it cannot fuse the gather of `jnp.diagonal`."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def row_sums(table: Array) -> jax.Array:
    """`table.sum(1, keepdims=True)`."""
    if table.shape[1] <= 8 and len(table) >= 1000:  # XLA's own sum over a short axis is slow
        return functools.reduce(jnp.add, jnp.split(table, table.shape[1], axis=1))
    return table.sum(1, keepdims=True)


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A pytree field that is part of the structure: a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class an immutable pytree."""
    plain = cls.__repr__ is object.__repr__
    frozen: Any = dataclasses.dataclass(frozen=True, eq=False, repr=plain)(cls)
    return jax.tree_util.register_dataclass(frozen)
