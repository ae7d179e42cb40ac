"""Each measure as a few sums over unnormalised input, with the scale of its rounding error.

These run several times faster than the exact forms: they avoid `where`, so each sum fuses into one
vectorised pass. They need not be right at the edges, only honest. Bad input must show as NaN, and
cancellation or underflow as a large `scale`; those members are then computed exactly.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxent._arrays import Array, Logits
from jaxent.information._exact import Given, support_of, underflow_level, values_of

Axes = tuple[int, ...]


class Estimate(NamedTuple):
    """A value whose absolute error is about `scale` times the machine epsilon."""

    value: Array
    scale: Array


class _Weights(NamedTuple):
    values: Array
    logs: Array  # -inf at zeros
    finite_logs: Array
    total: Array  # NaN if it is so far from 1 that terms may have left the range of the dtype
    log_size: float


def _weigh(given: Given, axes: Axes) -> _Weights:
    values = values_of(given)
    info = jnp.finfo(values.dtype)
    if isinstance(given, Logits):
        # Storing the weights for two sums takes longer than computing them twice.
        top = values.max(axes, keepdims=True)
        for_total, for_values, for_logs = lax.optimization_barrier((top, top, top))
        total, logs = jnp.exp(values - for_total).sum(axes), values - for_logs
        values, finite_logs = jnp.exp(values - for_values), jnp.maximum(logs, info.min)
    else:
        total, logs, finite_logs = values.sum(axes), jnp.log(values), jnp.log(values + info.tiny)
    least = float(info.tiny) ** (1 / 3)
    total = jnp.where((total > least) & (total < 1 / least), total, jnp.nan)
    size = math.prod(values.shape[axis] for axis in axes)
    return _Weights(values, logs, finite_logs, total, math.log(size))


def _sum(terms: Array, axes: Axes) -> Array:
    """A sum, or NaN if it overflows.

    The `where` also ends the fused pass. Without it XLA takes in the arithmetic that follows, and
    runs six times slower on a CPU once there are more than about 16,000 members.
    """
    total = terms.sum(axes)
    return jnp.where(jnp.isfinite(total), total, jnp.nan)


def _mean(weights: _Weights, values: Array, axes: Axes) -> Array:
    return _sum(weights.values * values, axes) / weights.total


def _unless_negative(given: Given, axes: Axes, value: Array) -> Array:
    return value if isinstance(given, Logits) else jnp.where(given.min(axes) < 0, jnp.nan, value)


def _unless_q_vanishes(p: Given, q: Given, axes: Axes, value: Array) -> Array:
    """NaN where q is negative, or at or near zero on an outcome that p allows."""
    values = values_of(q)
    level = underflow_level(values)
    if isinstance(q, Logits):  # masked, or so far below the largest that the difference overflows
        level = values.max(axes, keepdims=True).clip(0) + jnp.finfo(values.dtype).min
    value = _unless_negative(q, axes, value)
    return lax.cond(
        (values.min(axes, keepdims=True) < level).any(),
        lambda: jnp.where((support_of(p) & (values < level)).any(axes), jnp.nan, value),
        lambda: value,
    )


def entropy(p: Given, *, axes: Axes) -> Estimate:
    w = _weigh(p, axes)
    value = jnp.log(w.total) - _mean(w, w.finite_logs, axes)
    value = jnp.where(value > w.log_size, w.log_size + 0 * value, value)
    return Estimate(value, 1 + jnp.abs(jnp.log(w.total)) + jnp.abs(value))


def cross_entropy(p: Given, q: Given, *, axes: Axes) -> Estimate:
    a, b = _weigh(p, axes), _weigh(q, axes)
    value = jnp.log(b.total) - _mean(a, b.finite_logs, axes)
    value = _unless_negative(p, axes, value)
    return Estimate(
        _unless_q_vanishes(p, q, axes, value), 1 + jnp.abs(jnp.log(b.total)) + jnp.abs(value)
    )


def kl(p: Given, q: Given, *, axes: Axes) -> Estimate:
    a, b = _weigh(p, axes), _weigh(q, axes)
    shift = jnp.log(b.total / a.total)
    scale = 1 + jnp.abs(shift)
    if isinstance(p, Logits) or isinstance(q, Logits):
        log_ratio = a.finite_logs - b.finite_logs
        scale += (type(p) is not type(q)) * a.log_size
    else:
        tiny = jnp.finfo(p.dtype).tiny
        log_ratio = jnp.log(p / (q + tiny) + tiny)
    value = _mean(a, log_ratio, axes) + shift
    return Estimate(_unless_q_vanishes(p, q, axes, value), scale + jnp.abs(value))


def js(p: Given, q: Given, *, axes: Axes) -> Estimate:
    a, b = (
        w.values * jnp.expand_dims(1 / w.total, axes) for w in (_weigh(p, axes), _weigh(q, axes))
    )
    tiny = jnp.finfo(a.dtype).tiny
    mixture = (a + b) / 2 + tiny
    value = _sum(a * jnp.log(a / mixture + tiny) + b * jnp.log(b / mixture + tiny), axes) / 2
    value = jnp.where(value > math.log(2), math.log(2) + 0 * value, value)
    return Estimate(_unless_negative(p, axes, _unless_negative(q, axes, value)), 1 + value)


def marginal_entropies(table: Given, terms: Sequence[tuple[int, Axes]], axes: Axes) -> Estimate:
    """Σ sign · H(the table with some axes summed out), over `terms` of (sign, summed axes)."""
    weights = _weigh(table, axes).values
    parts = [
        (sign, entropy(weights.sum(summed, keepdims=True) if summed else table, axes=axes))
        for sign, summed in terms
    ]
    return Estimate(sum(sign * h.value for sign, h in parts), sum(h.scale for _, h in parts))


def pointwise(table: Given, *, axes: Axes) -> Estimate:
    w = _weigh(table, axes)
    rows, columns = (w.values.sum(axis, keepdims=True) for axis in axes)
    value = jnp.log(w.values / rows * (jnp.expand_dims(w.total, axes) / columns))
    faint = support_of(table) & (w.values < float(jnp.finfo(value.dtype).tiny) ** 0.5)
    scale = _unless_negative(table, axes, jnp.where(faint.any(axes), jnp.inf, w.total / w.total))
    return Estimate(jnp.where(w.values == 0, -jnp.inf, value), scale)


def hartley_entropy(p: Given, *, axes: Axes) -> Estimate:
    total = _unless_negative(p, axes, _weigh(p, axes).total)
    return Estimate(jnp.log(support_of(p).sum(axes).astype(total.dtype)), total / total)


def min_entropy(p: Given, *, axes: Axes) -> Estimate:
    total = _unless_negative(p, axes, _weigh(p, axes).total)
    value = jnp.log(total if isinstance(p, Logits) else total / p.max(axes))
    return Estimate(value, 1 + value)


def renyi(*operands: Any, axes: Axes) -> Estimate:
    """The entropy of (p, order), or the divergence of (p, q, order)."""
    *givens, order = operands
    parts = [
        (_weigh(given, axes), power)
        for given, power in zip(givens, (order, 1 - order), strict=False)
    ]
    total = _sum(jnp.exp(sum(power * w.logs for w, power in parts)), axes)
    value = jnp.log(total) - sum(power * jnp.log(w.total) for w, power in parts)
    scale = 1 + jnp.abs(value)
    info = jnp.finfo(total.dtype)
    for w, power in parts:
        scale += jnp.abs(power) * (w.log_size + jnp.abs(jnp.log(w.total)))
        # What underflowed may matter, above all when it is raised to a low power.
        lost = info.tiny ** jnp.where((power < 0) | (power > 1), 1, power) * math.exp(w.log_size)
        scale += lost / total / info.eps * sum(1 + w.total for w, _ in parts)
    sign = 1 if len(parts) == 2 else -1
    return Estimate(sign * value / (order - 1), scale / jnp.abs(order - 1))
