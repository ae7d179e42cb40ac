"""A prior and a mask, as users give them, into one table of log q."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxent._arrays import Array, Logits, namespace
from jaxent._float64 import remainder
from jaxent.inputs.checks import check_shape, non_negative, require
from jaxent.inputs.labels import unwrapped

Prior = Any  # an array of weights, `Logits` of an array, or None

_NEGLIGIBLE = 1e-5  # an error in a logit


def read_prior(prior: Any, read: Callable[[Any], Array]) -> Prior:
    if prior is None:
        return None
    return Logits(read(prior.values)) if isinstance(prior, Logits) else read(prior)


def logarithm(prior: Prior, dtype: np.dtype, mask: Array | None = None) -> Array:
    """log q, at least as precise as `dtype`. What the mask hides is not checked."""
    logits, values = isinstance(prior, Logits), unwrapped(prior)
    xp = namespace(values, mask)
    values = values.astype(
        np.promote_types(values.dtype, dtype) if values.dtype.kind == "f" else float
    )
    if mask is not None:
        values = xp.where(mask, values, -np.inf if logits else 0)
    if logits:
        return require(values < np.inf, values, "prior", "is {}, but logits are finite or -inf.")
    values = non_negative(values, "prior")
    return xp.where(values == 0, -np.inf, xp.log(xp.where(values == 0, 1, values)))


def log_prior(
    prior: Prior, mask: Array | None, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Array | None, Array | None]:
    """`[1, Y]` or `[N, Y]`, and None for q = 1; and what it lost in `dtype`, if that matters."""
    if prior is None and mask is None:
        return None, None
    prior = Logits(np.zeros(shape[1], dtype)) if prior is None else prior
    check_shape(unwrapped(prior), "prior", shape[1:], shape)
    values = logarithm(prior, dtype, mask).reshape(-1, shape[1])
    if (lost := remainder(values, dtype)) is not None:
        _refuse_narrowed_logits(values, dtype)
        lost = lost if np.abs(lost).max() > _NEGLIGIBLE else None
    values = values.astype(dtype)
    values = require(
        (values != -np.inf).any(1),
        values.T,
        "context",
        "has no available outcome: its mask or prior is all zero. Leave at least one.",
    )
    return values.T, lost


def shared_log_prior(prior: Prior, dtype: np.dtype) -> Array | None:
    """log q `[Y]`, if one prior was given for all contexts."""
    if prior is None or unwrapped(prior).ndim != 1:
        return None
    return logarithm(prior, dtype).astype(dtype)


def _refuse_narrowed_logits(logits: np.ndarray, dtype: np.dtype) -> None:
    top = logits == logits.max(1, keepdims=True)
    with np.errstate(all="ignore"):
        near = logits > logits.max(1, keepdims=True) - 30
        errors = np.where(near, logits.astype(dtype) - logits, 0)
        damaged = near & (
            np.abs(errors - np.where(top, errors, -np.inf).max(1, keepdims=True)) > 1e-4
        )
    complaint = f"= {{}} is too large for {dtype}. Subtract the largest, or turn on jax_enable_x64."
    require(~damaged, logits, "prior", complaint)
