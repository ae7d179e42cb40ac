"""The edge of the library: data as users hold it becomes arrays here."""

import dataclasses
from typing import Any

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


def is_sparse(data: Any) -> bool:
    """Whether `data` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(data, "tocsr")


def as_array(data: Any) -> Array:
    """A JAX array as it is; anything else as a dense NumPy array of its own dtype."""
    if isinstance(data, jax.Array | jax.core.Tracer):
        return data
    if isinstance(data, list | tuple) and is_traced(data):
        return jnp.asarray(data)
    return np.asarray(data.toarray() if is_sparse(data) else data)


def as_real(data: Any, name: str) -> Array:
    """`as_array` for an argument that must hold real numbers or booleans."""
    try:
        array = as_array(data)
        if array.dtype == object:  # pandas gives this for mixed or nullable columns
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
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
