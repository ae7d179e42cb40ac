"""Estimates from small samples, where observed frequencies understate the entropy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, Logits
from jaxent.information._engine import Measure
from jaxent.information._exact import Distribution, normalize
from jaxent.information._inputs import Axis, evaluate
from jaxent.information.tables import X_Y, total_correlation_of


def _miller_madow(counts: Array) -> Array:
    p = normalize(counts)
    return p.entropy() + (p.support.sum(dtype=counts.dtype) - 1) / (2 * counts.sum())


def _chao_shen(counts: Array) -> Array:
    p, n = normalize(counts), counts.sum()
    unseen = jnp.minimum((counts == 1).sum(dtype=counts.dtype), n - 1) / n
    probs = (1 - unseen) * p.probs
    uncertain = p.support & (probs < 1)
    seen = -jnp.expm1(n * jnp.log1p(-jnp.where(uncertain, probs, 0.5)))
    return -(probs * (p.logs + jnp.log1p(-unseen)) / jnp.where(uncertain, seen, 1)).sum()


def _shrunk(counts: Array) -> Distribution:
    probs, uniform = normalize(counts).probs, 1 / counts.size
    variance = (probs * (1 - probs)).sum()
    distance = (counts.sum() - 1) * ((probs - uniform) ** 2).sum()
    partial = variance < distance
    weight = jnp.where(partial, variance / jnp.where(partial, distance, 1), 1)
    return normalize(weight * uniform + (1 - weight) * probs)


def _from_entropies(entropy: Callable[[Array], Array], table: Array) -> Array:
    return entropy(table.sum(1)) + entropy(table.sum(0)) - entropy(table)


_ENTROPY = {
    "miller_madow": Measure(_miller_madow, of_counts=True),
    "chao_shen": Measure(_chao_shen, of_counts=True),
    "james_stein": Measure(lambda counts: _shrunk(counts).entropy(), of_counts=True),
}
_INFORMATION = {
    "miller_madow": Measure(functools.partial(_from_entropies, _miller_madow), of_counts=True),
    "chao_shen": Measure(functools.partial(_from_entropies, _chao_shen), of_counts=True),
    "james_stein": Measure(lambda table: total_correlation_of(_shrunk(table)), of_counts=True),
}


def _choose(measures: dict[str, Measure], method: str, counts: Any) -> Measure:
    if isinstance(counts, Logits):
        raise ValueError("An estimate depends on the sample size: pass counts, not Logits.")
    if method not in measures:
        raise ValueError(f"method must be one of {list(measures)}, but is {method!r}.")
    return measures[method]


def estimate_entropy(
    counts: Any, *, method: str = "chao_shen", base: float | None = None, axis: Axis = -1
) -> jax.Array:
    """The entropy of the distribution behind N samples, with less bias than `entropy(counts)`.

    - "miller_madow" adds (m − 1) / 2N, for m outcomes seen. It suits N well above m.
    - "chao_shen" scales the frequencies by the coverage 1 − (outcomes seen once) / N, and divides
      each term by its chance of being seen. It needs no knowledge of the unseen outcomes.
    - "james_stein" shrinks the frequencies towards uniform, by the weight that minimises the
      estimated squared error. Give it a zero for every outcome that is possible but unseen.

    Args:
        counts: Whole numbers of observations.
        method: One of the above.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        axis: The axis or axes of the outcomes, or None for all.

    Example:
        >>> print(f"{estimate_entropy([4, 2, 3, 0, 2, 4, 0, 0, 2, 1, 1]):.4f}")
        2.2011
    """
    return evaluate(_choose(_ENTROPY, method, counts), {"counts": counts}, axis, base)


def estimate_mutual_information(
    table: Any, *, method: str = "miller_madow", base: float | None = None
) -> jax.Array:
    """The mutual information behind a table of counts, which `mutual_information` overstates.

    "miller_madow" and "chao_shen" correct each term of H(X) + H(Y) − H(X, Y), and can come out
    negative: clipping them would bring the bias back. "james_stein" is the mutual information of
    the table shrunk towards uniform. See `estimate_entropy`.

    Args:
        table: Whole numbers of observations, of shape [..., x, y].
        method: One of the above.
        base: The base of the logarithm: 2 for bits. The default gives nats.

    Example:
        >>> print(f"{estimate_mutual_information([[4, 1], [1, 4]]):.4f}")
        0.1427
    """
    return evaluate(_choose(_INFORMATION, method, table), {"table": table}, X_Y, base)
