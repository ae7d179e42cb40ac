"""The edge of the library: data as users hold it becomes arrays here."""

import dataclasses
import functools
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# Host data stays in NumPy until a jitted function takes it: an eager `jnp` call costs as much as
# solving a small problem.
Array = Any
T = TypeVar("T")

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


def is_sparse(data: Any) -> bool:
    """Whether `data` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(data, "tocsr")


def as_array(data: Any) -> Array:
    """A JAX array as it is; anything else as a dense NumPy array of its own dtype."""
    if isinstance(data, jax.Array | jax.core.Tracer):
        return data
    if isinstance(data, list | tuple) and is_traced(data):
        return jnp.asarray(data)
    if np.ma.is_masked(data):
        raise ValueError(
            "A masked array has missing entries. Drop them, or fill them with .filled()."
        )
    return np.asarray(data.toarray() if is_sparse(data) else data)


def as_real(data: Any, name: str) -> Array:
    """`as_array` for an argument that must hold real numbers or booleans."""
    try:
        array = as_array(data)
        if array.dtype == object:  # pandas gives this for mixed or nullable columns
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        for label, column in data.items() if hasattr(data, "columns") else ():
            as_real(column, f"{name} column {label!r}")
        raise ValueError(
            f"{name} must be a rectangular array of numbers with no missing values: {error}"
        ) from None
    if array.dtype.kind in "cmMSTU":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def float_dtype(*arrays: Array) -> np.dtype:
    """The precision to compute in: the widest float given, at least float32.

    Integers and booleans alone get JAX's default float. Float64 needs JAX's x64 mode.
    """
    sizes = [a.dtype.itemsize for a in arrays if a.dtype.kind in "fV"]  # bfloat16 is kind V
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def namespace(*arrays: Any) -> Any:
    """NumPy while all the data is on the host, otherwise `jax.numpy`."""
    return jnp if any(isinstance(a, jax.Array) for a in arrays) else np


def to_host_if_small(array: Array) -> Array:
    """Small concrete JAX arrays as NumPy, which checks them without a dispatch or a compilation."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    local = concrete and array.size <= 2**16 and array.sharding.num_devices == 1
    return np.asarray(array) if local else array


def dot(a: Array, b: Array) -> jax.Array:
    """A matrix product at full precision: a GPU's float32 default keeps only three digits."""
    return jnp.matmul(a, b, precision=HIGHEST)


def cast_floats(tree: T, dtype: Any) -> T:
    def cast(leaf: Array) -> Array:
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def row_sums(table: Array) -> jax.Array:
    """`table.sum(1, keepdims=True)`, for a sum that is then combined with its own table."""
    if table.shape[1] <= 8 and len(table) >= 1000:  # XLA's own sum over a short axis is slow
        return functools.reduce(jnp.add, jnp.split(table, table.shape[1], axis=1))
    return unfused(table.sum(1, keepdims=True))


def unfused(sums: Array) -> jax.Array:
    """The same sums, behind a selection that XLA cannot fuse through, in derivatives too.

    On a CPU, jaxlib 0.10.2 miscompiles a batched float32 `x - (p * x).sum(...)` that it fuses.
    """
    return jnp.where(jnp.isnan(sums), jnp.nan, sums)


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A pytree field that is part of the structure: a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable pytree."""
    frozen: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    return jax.tree_util.register_dataclass(frozen)
