"""Bad values raise when they can be seen, and turn into NaN when they are traced."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, as_real, namespace, to_host_if_small


def numbers(data: Any, name: str) -> Array:
    """An argument as an array of real numbers."""
    return to_host_if_small(as_real(data, name))


def require(
    ok: Array,
    values: Array,
    name: str,
    complaint: str,
    columns: Sequence[str] | None = None,
    poison: float = np.nan,
) -> Array:
    """Return `values` if `ok` holds everywhere. If not, raise, or poison them under a trace."""
    if isinstance(ok, jax.core.Tracer):
        return jnp.where(ok, values, poison)
    if ok.all():
        return values
    index = np.unravel_index(np.argmin(np.asarray(ok)), ok.shape)
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    if columns:
        place += f" (column {columns[int(index[-1])]!r})"
    if not isinstance(values, jax.core.Tracer) and np.shape(values) == ok.shape:
        place += f" = {values[index]}"
    raise ValueError(f"{place} {complaint}")


def finite(values: Array, name: str, columns: Sequence[str] | None = None) -> Array:
    ok = namespace(values).isfinite(values)
    complaint = "is not finite. Drop or impute NaN and infinite entries."
    return require(ok, values, name, complaint, columns)


def non_negative(data: Any, name: str, dtype: np.dtype) -> Array:
    """Counts, weights and penalties: finite and at least zero."""
    values = finite(numbers(data, name).astype(dtype), name)
    return require(values >= 0, values, name, "is negative. Every entry must be at least zero.")


@contextlib.contextmanager
def called(name: str) -> Iterator[None]:
    """Errors about `features` name the argument as the caller knows it."""
    try:
        yield
    except ValueError as error:
        error.args = (re.sub("^features", name, str(error)),)
        raise


def check_shape(array: Array, name: str, *allowed: tuple[int, ...]) -> None:
    if array.shape not in allowed:
        shapes = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {array.shape}, but this problem needs shape {shapes}.")
