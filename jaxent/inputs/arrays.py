"""Lists, frames, sparse matrices and arrays of any type become arrays of numbers here."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced
from jaxent.inputs import frames
from jaxent.inputs.keys import is_missing
from jaxent.inputs.limits import MAX_HOST_CELLS, check_size


def is_sparse(data: Any) -> bool:
    """Whether `data` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(type(data), "tocsr")


def as_array(data: Any) -> Array:
    """A JAX array as it is; anything else as a dense NumPy array, which may be the caller's."""
    if type(data) is np.ndarray or isinstance(data, jax.Array):
        return data
    if isinstance(data, list | tuple):
        return jnp.asarray(data) if is_traced(data) else np.asarray(data)
    if frames.is_series(data):
        return frames.to_numpy(data)
    if np.ma.is_masked(data):
        raise ValueError(
            "A masked array has missing entries. Drop them, or fill them with .filled()."
        )
    return np.asarray(data.toarray() if is_sparse(data) else data)


def as_real(data: Any, name: str) -> Array:
    """`as_array` for an argument that must hold real numbers. A missing one becomes NaN."""
    if frames.is_frame(data):
        return _from_frame(data, name)
    if is_sparse(data):
        advice = "information_gain takes columns with any number of categories, and needs no table."
        check_size(data.shape, f"{name}, as a dense table,", advice, MAX_HOST_CELLS)
    try:
        array = as_array(data)
        array = _from_objects(array) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array or a frame of numbers, but this "
            f"{type(data).__name__} is not: {error}"
        ) from None
    if array.dtype.kind in "cmMSTU":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    try:
        return array.astype(np.float64)
    except TypeError:  # NumPy reads None as NaN, but not pandas' NA
        return np.where(np.vectorize(is_missing)(array), np.nan, array).astype(np.float64)


def _from_frame(frame: Any, name: str) -> np.ndarray:
    if frames.is_one_block(frame) and (block := np.asarray(frame)).dtype.kind in "biuf":
        return block
    if frames.has_sparse_columns(frame):
        advice = "Pass frame.sparse.to_coo(), which stays sparse."
        check_size(frame.shape, f"{name}, as a dense table,", advice, MAX_HOST_CELLS)
    named = zip(frames.columns(frame), frames.headers(frame), strict=True)
    columns = [as_real(column, f"{name} column {header!r}") for column, header in named]
    if not columns:
        return np.empty(frame.shape)
    types = {column.dtype for column in columns}
    # A boolean column says nothing of precision, so beside numbers it does not narrow them.
    dtype = np.float64 if len(types) > 1 and np.dtype(bool) in types else np.result_type(*types)
    return np.stack(columns, dtype=dtype).T


def numbers(data: Any, name: str) -> Array:
    """An argument as real numbers of our own. The values of a dict are taken in order.

    JAX may read a NumPy array after a call has returned, so the caller's is copied. Small JAX
    arrays move to NumPy, which checks them without a dispatch or a compilation.
    """
    array = as_real(list(data.values()) if isinstance(data, Mapping) else data, name)
    if isinstance(data, Mapping) and array.ndim != 1:
        raise ValueError(f"{name} is a dict, so each of its values must be one number.")
    return array.copy() if isinstance(array, np.ndarray) else to_host_if_small(array)


def to_host_if_small(array: Array) -> Array:
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    local = concrete and array.size <= 2**16 and array.sharding.num_devices == 1
    return np.asarray(array) if local else array
