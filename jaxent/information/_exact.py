"""One normalised distribution, and arithmetic on it that holds at zeros and does not cancel.

Nothing here has batch axes: the callers `vmap`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxent._arrays import Array, Logits

Given = Array | Logits  # a distribution as it was passed: weights of any total, or logits

DOMINANT = 0.75
SERIES_RADIUS = 0.5


class Distribution(NamedTuple):
    """Probabilities beside their logarithms, which survive where a probability underflows.

    Off the support `logs` is finite and `probs` is zero, so that 0 log 0 = 0 needs no mask.
    """

    probs: Array
    logs: Array
    support: Array

    def marginal(self, summed: int | tuple[int, ...]) -> Distribution:
        """Sum out some axes, keeping them with length one."""
        probs = self.probs.sum(summed, keepdims=True)
        support = self.support.any(summed, keepdims=True)
        logs = jnp.where(self.support, self.logs, jnp.finfo(probs.dtype).min)
        rescued = jnp.where(support, jax.nn.logsumexp(logs, summed, keepdims=True), 0)
        logs = jnp.where(probs > underflow_level(probs), log_or_zero(probs), rescued)
        return Distribution(*_sharpen(probs, logs), support)

    def times(self, other: Distribution) -> Distribution:
        """The joint distribution of independent variables that lie along different axes."""
        logs = jnp.maximum(self.logs + other.logs, jnp.finfo(self.logs.dtype).min)
        return Distribution(self.probs * other.probs, logs, self.support & other.support)

    def within(self, whole: Distribution) -> Distribution:
        """A slice of a table as a conditional distribution, given the slice's marginal."""
        logs = self.logs - whole.logs
        normal = whole.probs > underflow_level(logs)
        rescued = jnp.where(self.support, jnp.exp(logs), 0)
        probs = jnp.where(normal, self.probs / jnp.where(normal, whole.probs, 1), rescued)
        probs, sharp = _sharpen(probs, jnp.where(probs > 0.1, jnp.log(probs), logs))
        return Distribution(probs, with_slopes(sharp, logs), self.support)

    def entropy(self) -> Array:
        return self.expect(-self.logs)

    def expect(self, values: Array) -> Array:
        return (self.probs * values).sum()


@jax.custom_jvp
def with_slopes(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of `formula`: the same quantity, written to be smooth."""
    return value


with_slopes.defjvp(lambda primals, tangents: (with_slopes(*primals), tangents[1]))


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


@_log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Differentiating dx / x forms 1 / x², which overflows long before the Hessian of x log x does.
    (x,), (dx,) = primals, tangents
    scale = lax.stop_gradient(1 / x)
    return _log(x), dx * scale / (x * scale)


def log_or_zero(x: Array) -> Array:
    return _log(jnp.where(x >= jnp.finfo(x.dtype).tiny, x, 1))


def underflow_level(like: Array) -> float:
    """Above this, a sum is not affected by terms that underflowed."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.75


def values_of(given: Given) -> Array:
    return given.values if isinstance(given, Logits) else given


def support_of(given: Given) -> Array:
    # Compared as floats, subnormal numbers are zero on a CPU.
    return given.values > -jnp.inf if isinstance(given, Logits) else _bits(given) > 0


def is_valid(given: Given) -> Array:
    lowest = -jnp.inf if isinstance(given, Logits) else 0
    values = values_of(given)
    return ((values >= lowest) & (values < jnp.inf)).all() & support_of(given).any()


def normalize(given: Given) -> Distribution:
    support = support_of(given)
    probs, logs = _softmax(given.values) if isinstance(given, Logits) else _shares(given)
    return Distribution(*_sharpen(probs, jnp.where(support, logs, 0)), support)


def _softmax(logits: Array) -> tuple[Array, Array]:
    shifted = logits - lax.stop_gradient(logits.max())
    shifted = jnp.maximum(shifted, jnp.finfo(logits.dtype).min)
    weights = jnp.exp(shifted)
    total = weights.sum()
    return weights * (1 / total), shifted - jnp.log(total)


def _shares(weights: Array) -> tuple[Array, Array]:
    """Weights over their total, and the logarithms, across the whole range of the dtype."""
    info = jnp.finfo(weights.dtype)
    # A power of two brings the total to where its square is finite, and rounds nothing.
    exponent = jnp.maximum(_bits(weights).max() >> info.nmant, 2)
    unit = jnp.maximum(2 * info.maxexp - 2 - exponent, 1) << info.nmant
    unit = lax.bitcast_convert_type(unit, weights.dtype)
    # Arithmetic flushes subnormal numbers, so they are read from their bits, in units of `tiny`.
    subnormal = weights < info.tiny
    lifted = jnp.where(subnormal, _bits(weights).clip(0).astype(weights.dtype) * info.eps, weights)
    scaled = with_slopes(lifted * jnp.where(subnormal, info.tiny * unit, unit), weights * unit)
    total = scaled.sum()
    probs = scaled / total
    normal = probs >= info.tiny
    offset = jnp.log(unit) - jnp.log(total) + subnormal * math.log(info.tiny)
    return probs, log_or_zero(jnp.where(normal, probs, lifted)) + jnp.where(normal, 0, offset)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}")


def _sharpen(probs: Array, logs: Array) -> tuple[Array, Array]:
    """Take a dominant probability from the others, whose sum 1 − p would round away."""
    dominant = probs > DOMINANT
    rest = jnp.minimum(jnp.where(dominant, 0, probs).sum(), 0.5)
    return jnp.where(dominant, 1 - rest, probs), jnp.where(dominant, jnp.log1p(-rest), logs)


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    """A power series, lowest power first. Float32 needs about half the terms."""
    kept = coefficients if x.dtype.itemsize > 4 else coefficients[:8]
    return functools.reduce(lambda total, coefficient: total * x + coefficient, kept[::-1])


def exp_remainder(x: Array) -> Array:
    """(eˣ − 1 − x) / x², to full precision for |x| ≤ SERIES_RADIUS."""
    return _polynomial(x, [1 / math.factorial(k + 2) for k in range(14)])


def log_ratio(p: Distribution, q: Distribution) -> Array:
    """log(p / q), which keeps its digits where the two nearly agree."""
    rough = p.logs - q.logs
    middling = (p.probs < DOMINANT) & (jnp.minimum(p.probs, q.probs) > underflow_level(rough))
    close = middling & (jnp.abs(rough) < SERIES_RADIUS)
    # 2 artanh(t) as a series, which vectorises where log1p does not; |t| < 1/4.
    t = (p.probs - q.probs) / (p.probs + q.probs)
    series = _polynomial(t * t, [2 / (2 * k + 1) for k in range(13)])
    return with_slopes(jnp.where(close, t * series, rough), rough)


def kl_terms(p: Distribution, q: Distribution, x: Array) -> Array:
    """p x − p + q for x = log(p / q): the terms of the divergence, each made non-negative."""
    close = (jnp.abs(x) < SERIES_RADIUS) & p.support & q.support
    small = jnp.where(close, x, 0)
    series = p.probs * small**2 * exp_remainder(-small)
    return jnp.where(close, series, p.probs * (x - 1) + q.probs)


def forbids(p: Distribution, q: Distribution) -> Array:
    """Whether q rules out something that p allows."""
    return (p.support & ~q.support).any()


def kl(p: Distribution, q: Distribution) -> Array:
    value = jnp.maximum(kl_terms(p, q, log_ratio(p, q)).sum(), 0)
    return with_slopes(jnp.where(forbids(p, q), jnp.inf, value), p.expect(p.logs - q.logs))
