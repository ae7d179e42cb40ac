"""Shannon's measures of one distribution, and between two."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxent._arrays import HIGHEST, Array
from jaxent.information import _shortcuts
from jaxent.information._engine import Measure
from jaxent.information._exact import (
    Distribution,
    Given,
    forbids,
    is_valid,
    kl,
    log_or_zero,
    normalize,
    with_slopes,
)
from jaxent.information._inputs import Axis, as_base, evaluate
from jaxent.information._shortcuts import Axes, Estimate


def _entropy(p: Distribution) -> Array:
    value = p.entropy()
    return with_slopes(jnp.minimum(value, math.log(p.probs.size)), value)


def _perplexity_shortcut(p: Given, *, axes: Axes) -> Estimate:
    value, scale = _shortcuts.entropy(p, axes=axes)
    return Estimate(jnp.exp(value), jnp.exp(value) * scale)


def _cross_entropy(p: Distribution, q: Distribution) -> Array:
    return p.expect(-q.logs) + jnp.where(forbids(p, q), jnp.inf, 0)


def _js(p: Distribution, q: Distribution) -> Array:
    total = p.probs + q.probs
    mixture = Distribution(total / 2, log_or_zero(total) - math.log(2), p.support | q.support)
    value = (kl(p, mixture) + kl(q, mixture)) / 2
    return with_slopes(jnp.minimum(value, math.log(2)), value)


def _pairwise_shortcut(p: Given, q: Given, *, axes: Axes) -> Estimate:
    """Cross entropies are one matrix product. `p` is [m, 1, n] and `q` is [1, l, n]."""
    p, q = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (p, q))
    a, b = jax.vmap(normalize)(p), jax.vmap(normalize)(q)
    p_mark, q_mark = (jnp.where(jax.vmap(is_valid)(x), 1, jnp.nan)[:, None] for x in (p, q))
    entropies = jax.vmap(Distribution.entropy)(a)[:, None]
    left = jnp.hstack([a.probs, entropies]) * p_mark
    right = jnp.hstack([-b.logs, -jnp.ones_like(q_mark, left.dtype)]) * q_mark

    def finite() -> Array:
        return jnp.inner(left, right, precision=HIGHEST)

    def with_infinities() -> Array:
        allowed, ruled_out = a.support.astype(jnp.float32), (~b.support).astype(jnp.float32)
        return finite() + jnp.where(
            jnp.inner(allowed, ruled_out, precision=HIGHEST) > 0, jnp.inf, 0
        )

    return Estimate(lax.cond(b.support.all(), finite, with_infinities), 1 + entropies)


ENTROPY = Measure(_entropy, _shortcuts.entropy)
_PERPLEXITY = Measure(lambda p: jnp.exp(_entropy(p)), _perplexity_shortcut)
_CROSS_ENTROPY = Measure(_cross_entropy, _shortcuts.cross_entropy)
_KL = Measure(kl, _shortcuts.kl)
_JS = Measure(_js, _shortcuts.js)
_PAIRWISE_KL = Measure(kl, _pairwise_shortcut, pairwise=True)


def entropy(p: Any, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """Shannon entropy, H(p) = −Σ p log p: the mean surprise of an outcome.

    It runs from 0, for a certain outcome, to log n, for n equally likely ones. Outcomes of
    probability zero add nothing.

    Args:
        p: Probabilities, counts or `Logits`. They are normalised along `axis`.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        axis: The axis or axes of the outcomes, or None for all. The rest are batch axes.

    Returns:
        The entropy of each distribution, in the shape of the batch axes.

    Raises:
        ValueError: If `p` is negative, not finite, empty or all zero. Under a JAX transformation
            the result for that distribution is NaN instead.

    Example:
        >>> print(entropy([[5, 5, 0], [2, 1, 1]], base=2).round(3))
        [1.  1.5]
    """
    return evaluate(ENTROPY, {"p": p}, axis, base)


def perplexity(p: Any, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """The effective number of outcomes, exp H(p). Arguments are as for `entropy`.

    It is a count, so it comes out the same in every `base`.

    Example:
        >>> print(perplexity([1, 1, 0, 1]).round(3))
        3.0
    """
    as_base(base)
    return evaluate(_PERPLEXITY, {"p": p}, axis, None)


def cross_entropy(p: Any, q: Any, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """Cross entropy, −Σ p log q = H(p) + D(p‖q): the cost of coding p with a code built for q.

    It is infinite if q forbids an outcome that p allows. Arguments are as for `kl_divergence`;
    in particular `p` is a distribution, so class labels must be one-hot.

    Example:
        >>> print(cross_entropy([0, 1], [0.75, 0.25], base=2).round(3))
        2.0
    """
    return evaluate(_CROSS_ENTROPY, {"p": p, "q": q}, axis, base)


def kl_divergence(p: Any, q: Any, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """Kullback–Leibler divergence, D(p‖q) = Σ p log(p / q): the excess cost of believing q.

    It is never negative, zero only when p = q, and infinite if q forbids an outcome that p allows.

    Args:
        p: Probabilities, counts or `Logits`.
        q: The same outcomes, in any of those forms. Its batch axes broadcast with those of `p`.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        axis: The axis or axes of the outcomes, or None for all. They never broadcast.

    Example:
        >>> print(kl_divergence([1, 1], [[1, 3], [1, 0]], base=2).round(4))
        [0.2075    inf]
    """
    return evaluate(_KL, {"p": p, "q": q}, axis, base)


def js_divergence(p: Any, q: Any, *, base: float | None = None, axis: Axis = -1) -> jax.Array:
    """Jensen–Shannon divergence, ½ D(p‖m) + ½ D(q‖m) with m = (p + q) / 2.

    It is symmetric and at most log 2. SciPy's `jensenshannon` is its square root. Arguments are as
    for `kl_divergence`.

    Example:
        >>> print(js_divergence([1, 0], [0, 1], base=2).round(3))
        1.0
    """
    return evaluate(_JS, {"p": p, "q": q}, axis, base)


def pairwise_kl(p: Any, q: Any = None, *, base: float | None = None) -> jax.Array:
    """D(p[i]‖q[j]) for every pair of rows, such as the topic distributions of two sets of items.

    Memory grows with the inputs and the result, not with m × l × n.

    Args:
        p: Probabilities, counts or `Logits`, of shape [m, n].
        q: The same, of shape [l, n]. The default is `p`.
        base: The base of the logarithm: 2 for bits. The default gives nats.

    Returns:
        The divergences, of shape [m, l].

    Example:
        >>> print(pairwise_kl([[1, 1], [1, 3]], base=2).round(4))
        [[0.     0.2075]
         [0.1887 0.    ]]
    """
    return evaluate(_PAIRWISE_KL, {"p": p, "q": p if q is None else q}, -1, base)
