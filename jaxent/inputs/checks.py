"""Bad values raise when they can be seen, and turn into NaN when they are traced."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.keys import key

Columns = Sequence[Any] | None  # the headers of a frame, or the name of a series


def entry(name: str, index: Sequence[Any], columns: Columns = None) -> str:
    """How a message refers to one entry of an argument."""
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    if columns is None:
        return place
    return f"{place} (column {key(columns[int(index[-1]) if len(columns) > 1 else 0])!r})"


def require(ok: Array, values: Array, name: str, complaint: str, columns: Columns = None) -> Array:
    """Return `values` if `ok` holds everywhere. If not, raise, or poison them under a trace.

    The first offender goes where the complaint has `{}`.
    """
    if isinstance(ok, jax.core.Tracer):
        return jnp.where(ok, values, np.nan)
    if ok.all():
        return values
    index = np.unravel_index(np.argmin(np.asarray(ok)), ok.shape)
    if "{}" in complaint:
        complaint = complaint.replace("{}", str(values[index]))
    raise ValueError(f"{entry(name, index, columns)} {complaint}")


def finite(values: Array, name: str, columns: Columns = None) -> Array:
    complaint = "is {}, but must be finite. Drop or fill in NaN and missing values."
    return require(namespace(values).isfinite(values), values, name, complaint, columns)


def non_negative(values: Array, name: str, columns: Columns = None, advice: str = "") -> Array:
    values = finite(values, name, columns)
    return require(
        values >= 0, values, name, f"is {{}}, but must not be negative.{advice}", columns
    )


def masses(data: Any, name: str, dtype: np.dtype | None = None) -> Array:
    """An argument of counts or weights: finite and at least zero."""
    values = numbers(data, name)
    with np.errstate(over="ignore"):
        values = values if dtype is None else values.astype(dtype, copy=False)
    return non_negative(values, name, frames.headers(data))


def sample_weights(data: Any, count: int, dtype: np.dtype | None = None) -> Array:
    """How many times each of `count` samples counts."""
    weights = masses(data, "sample_weight", dtype)
    check_shape(weights, "sample_weight", (count,))
    if not is_traced(some := weights.any()) and not some:
        raise ValueError("sample_weight is empty or all zero, so there is no data.")
    return weights


def is_code(values: Array, size: int) -> Array:
    """Where the values are whole numbers from 0 to `size` − 1."""
    if values.dtype.itemsize < 4:  # `size` would be wrapped or rounded to such a type
        values = values.astype(np.float32)
    ok = (values >= 0) & (values < size)
    return ok & (values == namespace(values).floor(values)) if values.dtype.kind == "f" else ok


def check_shape(array: Array, name: str, *allowed: tuple[int, ...]) -> None:
    if array.shape not in allowed:
        shapes = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shapes}.")


@contextlib.contextmanager
def reworded(pattern: str, replacement: str | Callable[[re.Match], str]) -> Iterator[None]:
    """Errors raised within name things as the caller knows them."""
    try:
        yield
    except ValueError as error:
        error.args = (re.sub(pattern, replacement, str(error)),)
        raise
