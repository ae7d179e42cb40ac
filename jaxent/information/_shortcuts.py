"""Each measure as a few sums over unnormalised input, with the scale of its rounding error.

These run several times faster than the exact forms: they avoid `where`, so each sum fuses into one
vectorised pass. They need not be right at the edges, only honest. Bad input must show as NaN, and
cancellation or underflow as a large `scale`; those members are then computed exactly.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxent._arrays import Array, Logits
from jaxent.information._exact import Given, support_of, underflow_level, values_of

Axes = tuple[int, ...]


class Estimate(NamedTuple):
    """A value whose absolute error is about `scale` times the machine epsilon."""

    value: Array
    scale: Array

    def cancelled(self) -> Array:
        """Where over 30% of the digits are lost, or the value is NaN."""
        return ~(self.value >= self.scale * float(jnp.finfo(self.value.dtype).eps) ** 0.3)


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
    # Fused with the arithmetic that follows, a sum over many members is six times slower on a CPU.
    # XLA cannot fuse through this selection.
    sums = terms.sum(axes)
    return sums if sums.dtype == np.float64 else jnp.where(jnp.isnan(sums), jnp.nan, sums)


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


def _kl_terms(p: Array, q: Array) -> Array:
    """p log(p / q) − p + q, with an error in proportion to |p − q| instead of to p."""
    tiny = jnp.finfo(p.dtype).tiny
    ratio = p / (q + tiny)
    return q * (ratio * jnp.log(ratio + tiny) - (ratio - 1))


def _from_kl_terms(value: Array) -> Estimate:
    # By Pinsker's inequality, Σ |p − q| is at most about the square root of the divergence.
    return Estimate(value, jnp.finfo(value.dtype).eps + jnp.sqrt(value) + value)


def kl(p: Given, q: Given, *, axes: Axes) -> Estimate:
    a, b = _weigh(p, axes), _weigh(q, axes)
    shift = jnp.log(b.total / a.total)

    def from_log_ratio(log_ratio: Array) -> Estimate:
        value = _mean(a, log_ratio, axes) + shift
        mixed = (type(p) is not type(q)) * a.log_size
        return Estimate(value, 1 + jnp.abs(shift) + jnp.abs(value) + mixed)

    def from_terms() -> Estimate:
        terms = _kl_terms(a.values * jnp.expand_dims(b.total / a.total, axes), b.values)
        return _from_kl_terms(_sum(terms, axes) / b.total)

    if isinstance(p, Logits) or isinstance(q, Logits):
        value, scale = from_log_ratio(a.finite_logs - b.finite_logs)
    else:
        tiny = jnp.finfo(p.dtype).tiny
        rough = from_log_ratio(jnp.log(p / (q + tiny) + tiny))
        # A second pass costs about as much as repairing an eighth of the members.
        value, scale = lax.cond(rough.cancelled().mean() > 1 / 8, from_terms, lambda: rough)
    return Estimate(_unless_q_vanishes(p, q, axes, value), scale)


def js(p: Given, q: Given, *, axes: Axes) -> Estimate:
    a, b = (
        w.values * jnp.expand_dims(1 / w.total, axes) for w in (_weigh(p, axes), _weigh(q, axes))
    )
    mixture = (a + b) / 2
    value = _sum(_kl_terms(a, mixture) + _kl_terms(b, mixture), axes) / 2
    value = jnp.where(value > math.log(2), math.log(2) + 0 * value, value)
    return _from_kl_terms(_unless_negative(p, axes, _unless_negative(q, axes, value)))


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
