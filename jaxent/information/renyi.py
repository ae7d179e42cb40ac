"""The families of Rényi and Tsallis, which weight rare against common outcomes by an order α."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, is_traced
from jaxent.information import _shortcuts
from jaxent.information._engine import Measure
from jaxent.information._exact import (
    SERIES_RADIUS,
    Distribution,
    Given,
    exp_remainder,
    forbids,
    kl_terms,
    log_ratio,
    underflow_level,
    with_slopes,
)
from jaxent.information._inputs import Axis, as_scalar, evaluate
from jaxent.information._shortcuts import Axes, Estimate


def _divergence_from(p: Distribution, q: Distribution, order: Array, normalized: bool) -> Array:
    """log(Σ p^α q^(1−α)) / (α − 1), for a distribution q or for the counting measure q = 1."""
    shared = p.support & q.support
    x = jnp.where(shared, log_ratio(p, q), 0)
    unbounded = order > 1e20  # the limit, to within rounding
    alpha = jnp.where(unbounded, 2, order)
    t, low = alpha - 1, alpha < 0.5
    divisor = jnp.where(t == 0, 1, t)
    exponents = jnp.where(shared, jnp.where(low, q.logs + alpha * x, p.logs + t * x), -jnp.inf)
    # Off the shared support a term is zero, but at these two orders it has finite derivatives.
    squared = (alpha == 2) & q.support & ~p.support & (q.probs > underflow_level(x))
    edge = jnp.where(squared, p.probs**2 / jnp.where(squared, q.probs, 1), 0)
    edge += jnp.where((alpha == 0) & p.support & ~q.support, q.probs, 0)
    log_sum = jax.nn.logsumexp(jnp.where(shared.any(), exponents, 1))
    log_sum += jnp.log1p(edge.sum() * jnp.exp(-log_sum.clip(-80)))

    # Where the sum is near 1 its logarithm has few digits, so find (sum − 1) / t term by term.
    powers = jnp.exp(jnp.minimum(exponents, 1)) + edge
    if normalized:
        direct = (powers - alpha * p.probs) / divisor + q.probs
        # Low orders mirror high ones: (1 − α) D_α(p‖q) = α D_(1−α)(q‖p).
        a, b, y, s = jax.tree.map(
            functools.partial(jnp.where, low), (q, p, -x, -alpha), (p, q, x, t)
        )
        shannon, factor = kl_terms(a, b, y), jnp.where(low, -alpha / divisor, 1)
    else:
        direct = (powers - p.probs) / divisor
        a, y, s, shannon, factor = p, x, t, p.probs * x, jnp.ones_like(t)
    close = shared & (jnp.abs(s * y) < SERIES_RADIUS)
    small = jnp.where(close, s * y, 0)
    series = factor * (shannon + a.probs * y * small * exp_remainder(small))
    direct = jnp.where(
        t == 0, p.probs * (p.logs - q.logs) + normalized * (q.probs - p.probs), direct
    )
    near = (t == 0) | (jnp.abs(log_sum) < SERIES_RADIUS)
    excess = jnp.where(near, jnp.where(close, series, direct).sum(), 0)

    value = jnp.where(near, excess / _expm1_ratio(jnp.log1p(t * excess)), log_sum / divisor)
    value = jnp.where(unbounded, jnp.where(shared, x, -jnp.inf).max(), value)
    infinite = jnp.where(order < 1, ~shared.any(), forbids(p, q))
    return with_slopes(jnp.where(infinite & (order >= 0), jnp.inf, value), value)


def _expm1_ratio(x: Array) -> Array:
    """(eˣ − 1) / x, smooth through zero."""
    close = jnp.abs(x) < SERIES_RADIUS
    small, large = jnp.where(close, x, 0), jnp.where(close, 1, x)
    return jnp.where(close, 1 + small * exp_remainder(small), jnp.expm1(large) / large)


def _entropy(p: Distribution, order: Array) -> Array:
    ones = jnp.ones_like(p.probs)
    return -_divergence_from(p, Distribution(ones, 0 * ones, ones > 0), order, normalized=False)


def _divergence(p: Distribution, q: Distribution, order: Array) -> Array:
    value = _divergence_from(p, q, order, normalized=True)
    return with_slopes(jnp.where(value < 0, 0, value), value)


def _to_tsallis(renyi: Array, order: Array) -> Array:
    finite = order != jnp.inf
    return finite * renyi * _expm1_ratio(jnp.where(finite, 1 - order, 0) * renyi)


# The general shortcut is 0/0 at these orders, which would send every member the slow way.
_LIMITS: dict[tuple[int, float | None], Callable[..., Estimate]] = {
    (1, 0): _shortcuts.hartley_entropy,
    (1, 1): _shortcuts.entropy,
    (1, math.inf): _shortcuts.min_entropy,
    (2, 1): _shortcuts.kl,
}


def _shortcut(limit: float | None, *operands: Any, axes: Axes) -> Estimate:
    givens = operands[:-1]
    special = _LIMITS.get((len(givens), limit))
    return special(*givens, axes=axes) if special else _shortcuts.renyi(*operands, axes=axes)


def _tsallis_shortcut(limit: float | None, p: Given, order: Array, *, axes: Axes) -> Estimate:
    renyi, scale = _shortcut(limit, p, order, axes=axes)
    return Estimate(_to_tsallis(renyi, order), scale * jnp.exp((1 - order) * renyi))


def _tsallis(p: Distribution, order: Array) -> Array:
    return _to_tsallis(_entropy(p, order), order)


@functools.cache
def _measure(exact: Callable[..., Array], limit: float | None) -> Measure:
    return Measure(
        exact, functools.partial(_tsallis_shortcut if exact is _tsallis else _shortcut, limit)
    )


def _at_order(
    exact: Callable[..., Array], operands: dict, order: Any, axis: Axis, base: Any
) -> jax.Array:
    order = as_scalar(order, "order", 0, math.inf)
    limit = order if not is_traced(order) and order in (0, 1, math.inf) else None
    return evaluate(_measure(exact, limit), operands, axis, base, order)


def renyi_entropy(p: Any, order: float, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """Rényi entropy, log(Σ p^α) / (1 − α), which falls as the order α grows.

    Order 0 gives the logarithm of the number of possible outcomes, 1 Shannon's entropy, 2 the
    collision entropy, and ∞ the min-entropy −log max p. It is smooth through order 1.

    Args:
        p: Probabilities, counts or `Logits`.
        order: A scalar from 0 to `inf`. It may be traced and differentiated.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        axis: The axis or axes of the outcomes, or None for all.

    Example:
        >>> for order in (0, 1, 2, float("inf")):
        ...     print(f"{renyi_entropy([2, 1, 1, 0], order, base=2):.3f}", end=" ")
        1.585 1.500 1.415 1.000
    """
    return _at_order(_entropy, {"p": p}, order, axis, base)


def tsallis_entropy(
    p: Any, order: float, *, base: float | None = None, axis: Axis = -1
) -> jax.Array:
    """Tsallis entropy, (1 − Σ p^α) / (α − 1). Arguments are as for `renyi_entropy`.

    Order 1 gives Shannon's entropy, 2 the Gini impurity, and ∞ zero. With `base`, the result is
    divided by log(base), so that order 1 matches `entropy` in every base.

    Example:
        >>> print(tsallis_entropy([2, 1, 1], 2).round(3))
        0.625
    """
    return _at_order(_tsallis, {"p": p}, order, axis, base)


def renyi_divergence(
    p: Any, q: Any, order: float, *, base: float | None = None, axis: Axis = -1
) -> jax.Array:
    """Rényi divergence, log(Σ p^α q^(1−α)) / (α − 1), which grows with the order α.

    Order 0 gives −log q(the support of p), 1 the KL divergence, and ∞ log max(p / q). From order 1
    up it is infinite if q forbids an outcome that p allows; below, only if they share no outcome.
    Arguments are as for `kl_divergence` and `renyi_entropy`.

    Example:
        >>> print(renyi_divergence([1, 1], [1, 3], float("inf"), base=2).round(3))
        1.0
    """
    return _at_order(_divergence, {"p": p, "q": q}, order, axis, base)
