"""Measures of a joint distribution, held as a table with one axis for each variable."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent.information._engine import Measure
from jaxent.information._exact import Distribution, Given, kl, log_ratio, with_slopes
from jaxent.information._inputs import Axis, evaluate
from jaxent.information._shortcuts import Axes, Estimate, marginal_entropies, pointwise
from jaxent.information.distributions import ENTROPY

X_Y, X_Y_Z = (-2, -1), (-3, -2, -1)


def _others(axes: Axes) -> list[Axes]:
    """For each variable, the axes to sum out to leave its marginal."""
    return [tuple(other for other in axes if other != axis) for axis in axes]


def _independent(p: Distribution) -> Distribution:
    marginals = map(p.marginal, _others(tuple(range(p.probs.ndim))))
    return functools.reduce(Distribution.times, marginals)


def total_correlation_of(p: Distribution) -> Array:
    return kl(p, _independent(p))


def _total_correlation_shortcut(table: Given, *, axes: Axes) -> Estimate:
    return marginal_entropies(table, [(-1, ()), *((1, summed) for summed in _others(axes))], axes)


def _conditional_entropy(p: Distribution) -> Array:
    x = p.marginal(1)
    rows = jax.vmap(Distribution.within)(p, x)
    return with_slopes(p.expect(-rows.logs), p.entropy() - x.entropy())


def _conditional_information(p: Distribution) -> Array:
    xz, yz, z = p.marginal(1), p.marginal(0), p.marginal((0, 1))
    return kl(p, xz.times(jax.vmap(Distribution.within, 2, 2)(yz, z)))


def _pointwise(p: Distribution) -> Array:
    return jnp.where(p.support, log_ratio(p, _independent(p)), -jnp.inf)


def _normalized_pointwise(p: Distribution) -> Array:
    surprise = jnp.where(p.logs < 0, -p.logs, 1)
    ratio = jnp.where(p.support, _pointwise(p), 0) / surprise
    return jnp.where(p.support, jnp.where(p.logs < 0, _clip(ratio, -1), 1), -1)


def _clip(ratio: Array, lowest: int) -> Array:
    return with_slopes(ratio.clip(lowest, 1), ratio)


def _normalized(average: Callable[..., Array], p: Distribution) -> Array:
    x, y = p.marginal(1).entropy(), p.marginal(0).entropy()
    varies = (x > 0) & (y > 0)
    bound = average(jnp.where(varies, x, 1), jnp.where(varies, y, 1))
    return jnp.where(varies, _clip(total_correlation_of(p) / bound, 0), (x == 0) & (y == 0))


def _normalized_shortcut(average: Callable[..., Array], table: Given, *, axes: Axes) -> Estimate:
    x, y = (marginal_entropies(table, [(1, summed)], axes).value for summed in _others(axes))
    information, scale = _total_correlation_shortcut(table, axes=axes)
    return Estimate(_clip(information / average(x, y), 0), scale / jnp.abs(average(x, y)))


_TOTAL_CORRELATION = Measure(total_correlation_of, _total_correlation_shortcut)
_CONDITIONAL_ENTROPY = Measure(
    _conditional_entropy, functools.partial(marginal_entropies, terms=[(1, ()), (-1, (-1,))])
)
_CONDITIONAL_INFORMATION = Measure(
    _conditional_information,
    functools.partial(marginal_entropies, terms=[(1, (-2,)), (1, (-3,)), (-1, ()), (-1, (-3, -2))]),
)
_POINTWISE = Measure(_pointwise, pointwise, pointwise=True)
_NORMALIZED_POINTWISE = Measure(_normalized_pointwise, pointwise=True)
_AVERAGES: dict[str, Callable[..., Array]] = {
    "arithmetic": lambda x, y: (x + y) / 2,
    "geometric": lambda x, y: jnp.sqrt(x) * jnp.sqrt(y),
    "min": jnp.minimum,
    "max": jnp.maximum,
}
_NORMALIZED = {
    name: Measure(functools.partial(_normalized, f), functools.partial(_normalized_shortcut, f))
    for name, f in _AVERAGES.items()
}


def joint_entropy(table: Any, *, base: float | None = None) -> jax.Array:
    """H(X, Y), the entropy of the pair. Arguments are as for `mutual_information`.

    For more variables, use `entropy(table, axis=None)`.

    Example:
        >>> print(joint_entropy([[2, 0], [1, 1]], base=2).round(3))
        1.5
    """
    return evaluate(ENTROPY, {"table": table}, X_Y, base)


def conditional_entropy(table: Any, *, base: float | None = None) -> jax.Array:
    """H(Y|X) = H(X, Y) − H(X): what is left to learn about the column once the row is known.

    Rows that never occur add nothing. Arguments are as for `mutual_information`.

    Example:
        >>> print(conditional_entropy([[2, 0], [1, 1]], base=2).round(3))
        0.5
    """
    return evaluate(_CONDITIONAL_ENTROPY, {"table": table}, X_Y, base)


def mutual_information(table: Any, *, base: float | None = None) -> jax.Array:
    """I(X; Y) = Σ p(x, y) log(p(x, y) / p(x) p(y)): what either variable tells about the other.

    It is never negative, and zero only when the two are independent.

    Args:
        table: Joint probabilities, counts or `Logits`, of shape [..., x, y]. Leading axes are batch
            axes. `contingency` builds a table from samples.
        base: The base of the logarithm: 2 for bits. The default gives nats.

    Example:
        >>> print(mutual_information([[5, 0], [0, 5]], base=2).round(3))
        1.0
    """
    return evaluate(_TOTAL_CORRELATION, {"table": table}, X_Y, base)


def pointwise_mutual_information(
    table: Any, *, base: float | None = None, normalized: bool = False
) -> jax.Array:
    """log(p(x, y) / p(x) p(y)) for each cell. Its mean under p(x, y) is the mutual information.

    A pair that never occurs gets `-inf`, even in a row or column that is empty.

    Args:
        table: Joint probabilities, counts or `Logits`, of shape [..., x, y].
        base: The base of the logarithm: 2 for bits. The default gives nats.
        normalized: Divide by −log p(x, y), which gives −1 for a pair that never occurs, 0 at
            independence and 1 for values that only occur together, in every base.

    Example:
        >>> print(pointwise_mutual_information([[5, 0], [0, 5]], base=2).round(3))
        [[  1. -inf]
         [-inf   1.]]
    """
    if normalized:
        return evaluate(_NORMALIZED_POINTWISE, {"table": table}, X_Y, None)
    return evaluate(_POINTWISE, {"table": table}, X_Y, base)


def normalized_mutual_information(table: Any, *, average: str = "arithmetic") -> jax.Array:
    """I(X; Y) over an average of H(X) and H(Y): 0 at independence, 1 for a relabelling.

    As in scikit-learn, it is 1 if both variables are constant and 0 if only one is.

    Args:
        table: Joint probabilities, counts or `Logits`, of shape [..., x, y].
        average: "arithmetic", "geometric", "min" or "max".

    Example:
        >>> print(normalized_mutual_information([[2, 0, 0], [0, 1, 1]]).round(3))
        0.8
    """
    if average not in _NORMALIZED:
        raise ValueError(f"average must be one of {list(_NORMALIZED)}, but is {average!r}.")
    return evaluate(_NORMALIZED[average], {"table": table}, X_Y, None)


def conditional_mutual_information(table: Any, *, base: float | None = None) -> jax.Array:
    """I(X; Y | Z) = H(X|Z) − H(X|Y, Z): what Y adds about X once Z is known.

    Args:
        table: Joint probabilities, counts or `Logits`, of shape [..., x, y, z]. To condition on
            several variables, reshape them into the last axis.
        base: The base of the logarithm: 2 for bits. The default gives nats.

    Example:
        >>> exclusive_or = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
        >>> print(conditional_mutual_information(exclusive_or, base=2).round(3))
        1.0
    """
    return evaluate(_CONDITIONAL_INFORMATION, {"table": table}, X_Y_Z, base)


def total_correlation(table: Any, *, base: float | None = None, axis: Axis = None) -> jax.Array:
    """Σ H(Xᵢ) − H(X₁, …, Xₖ): the divergence from independence of any number of variables.

    Args:
        table: Joint probabilities, counts or `Logits`.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        axis: The axes that are variables; by default all. The rest are batch axes.

    Example:
        >>> three_copies = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]
        >>> print(total_correlation(three_copies, base=2).round(3))
        2.0
    """
    return evaluate(_TOTAL_CORRELATION, {"table": table}, axis, base)
