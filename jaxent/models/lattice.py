"""The forward and backward recursions of a linear chain.

The recursion in logarithms is the definition, and autodiff gives its derivatives. The scaled one is
a matrix product a step, and many times as fast, but it can underflow.

Within a step the lanes are the last axis, along which XLA vectorises.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot

# The logarithm of zero. Its exponential is exactly that, and unlike -inf it has no NaN derivatives.
NEVER = -1e30
# Of each precision, the least probability beside which all that has underflowed is negligible.
_LEAST = {np.dtype(np.float32): 1e-15, np.dtype(np.float64): 1e-100}
_MOST_IN_LOGS = 2**16  # terms, below which a second recursion does not repay its compilation


class Lattice(NamedTuple):
    """The scores of every path, in the slots of `Lanes`. What is ruled out scores `NEVER`.

    Attributes:
        states: `[groups, steps, lanes, K]`.
        starts: `[groups, steps, lanes]`.
        transitions: `[K, K]`, from a row's label to a column's.
    """

    states: Array
    starts: Array
    transitions: Array

    @classmethod
    def of(cls, scores: Array, starts: Array, transitions: Array) -> Lattice:
        """From the scores of the flat slots."""
        return cls(scores.reshape(*starts.shape, len(transitions)), starts, transitions)


class Forward(NamedTuple):
    """In logarithms, for each slot.

    Attributes:
        filtered: P(yₜ), given the scores up to t.
        predicted: Σ over yₜ₋₁ of that and the transition. Zero at a start.
        gains: What the token adds to log Z.
    """

    filtered: Array
    predicted: Array
    gains: Array


class Posterior(NamedTuple):
    """Each slot's gain, and its marginals times its weight; and the weighted count of each pair."""

    gains: Array
    marginals: Array
    pairs: Array


def by_group(function: Callable) -> Callable:
    """Let a function of one group's lattice, and of arrays with a first axis alike, take all."""

    @functools.wraps(function)
    def mapped(lattice: Lattice, *arrays: Any, **options: Any) -> Any:
        one = functools.partial(function, **options)
        if len(lattice.starts) > 1:
            return jax.vmap(one, (Lattice(0, 0, None), *[0] * len(arrays)))(lattice, *arrays)
        first = Lattice(lattice.states[0], lattice.starts[0], lattice.transitions)
        return jax.tree.map(lambda x: x[None], one(first, *jax.tree.map(lambda x: x[0], arrays)))

    return mapped


def ends_of(starts: Array) -> jax.Array:
    """Where a sequence ends, along the axis of the steps."""
    return jnp.roll(starts, -1, -2)  # every lane opens with a start


def _log_sum(terms: Array, axis: int) -> jax.Array:
    peak = jax.lax.stop_gradient(terms.max(axis, keepdims=True))
    return jnp.log(jnp.exp(terms - peak).sum(axis)) + peak.squeeze(axis)


@by_group
def forward(lattice: Lattice, total: Callable = _log_sum) -> Forward:
    """With `total=jnp.max`, the gains add up to the best path's score."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient keeps K² for each token
    def step(before: Array, slot: tuple[Array, Array]) -> tuple[Array, Forward]:
        states, starts = slot
        predicted = total(before[:, None] + lattice.transitions[:, :, None], 0)
        predicted = jnp.where(starts, 0, predicted)
        joint = jnp.maximum(predicted + states.T, NEVER)
        gains = total(joint, 0)
        return joint - gains, Forward((joint - gains).T, predicted.T, gains)

    return jax.lax.scan(step, jnp.zeros_like(lattice.states[0].T), lattice[:2])[1]


def log_probs_of(lattice: Lattice, labels: Array) -> jax.Array:
    """log P(yₜ | yₜ₊₁, x) for each slot. Over a sequence they add up to log P(y | x)."""
    labels, ahead = labels.reshape(lattice.starts.shape), forward(lattice)
    filtered, predicted = (jnp.take_along_axis(x, labels[..., None], -1)[..., 0] for x in ahead[:2])
    link = lattice.transitions[jnp.roll(labels, 1, 1), labels] - predicted
    return filtered + jnp.roll(jnp.where(lattice.starts, 0, link), -1, 1)


def log_marginals(lattice: Lattice) -> jax.Array:
    """They stay finite where the marginals underflow."""
    states, starts, transitions = lattice
    backward = forward(Lattice(states[:, ::-1], ends_of(starts)[:, ::-1], transitions.T))
    logits = forward(lattice).filtered + backward.predicted[:, ::-1]
    return jnp.where(logits < NEVER / 2, -jnp.inf, jax.nn.log_softmax(logits))


def _in_logs(lattice: Lattice, weights: Array) -> Posterior:
    def total(states: Array, transitions: Array) -> tuple[jax.Array, jax.Array]:
        gains = forward(Lattice(states, lattice.starts, transitions)).gains
        return jnp.sum(weights * gains), gains

    slopes, gains = jax.grad(total, (0, 1), has_aux=True)(lattice.states, lattice.transitions)
    return Posterior(gains, *slopes)


@by_group
def _scaled(lattice: Lattice, weights: Array) -> tuple[Posterior, jax.Array]:
    states, starts, transitions = lattice
    least, level = _LEAST[states.dtype], jax.lax.stop_gradient(transitions.max())
    links = jnp.exp(transitions - level)
    unreachable = (transitions <= NEVER).all(0)[:, None]

    def ahead(before: Array, slot: tuple[Array, Array]) -> tuple[Array, tuple]:
        scores, starts = slot[0].T, slot[1]
        peak = jax.lax.stop_gradient(scores.max(0))
        predicted = jnp.where(starts, 1, dot(links.T, before))
        joint = predicted * jnp.exp(scores - peak)
        total = jnp.maximum(joint.sum(0), least)
        return joint / total, (joint / total, predicted + unreachable, total, peak)

    def back(carry: tuple[Array, Array], slot: tuple) -> tuple[tuple, Array]:
        (ratios, pairs), (filtered, predicted, starts, ends, weights) = carry, slot
        marginals = filtered * jnp.where(ends, 1, dot(links, ratios))
        total = marginals.sum(0)  # its rounding would add up along a sequence
        marginals *= weights / jnp.where(total > 0, total, 1)
        following = jnp.where(starts, 0, marginals / jnp.maximum(predicted, least))
        return (following, pairs + dot(filtered, ratios.T)), marginals.T

    blank = jnp.zeros_like(states[0].T)
    _, (filtered, predicted, totals, peaks) = jax.lax.scan(ahead, blank, (states, starts))
    slots = filtered, predicted, starts, ends_of(starts), weights
    # The pairs add up in the widest float, since a draft's small gradient is their difference.
    (_, pairs), marginals = jax.lax.scan(back, (blank, jnp.zeros(links.shape)), slots, reverse=True)
    gains = jnp.log(totals) + peaks + jnp.where(starts, 0, level)
    underflowed = (predicted.min() < least) | (totals.min() <= least)
    return Posterior(gains, marginals, (pairs * links).astype(links.dtype)), underflowed


def scaled(lattice: Lattice, weights: Array) -> tuple[Posterior, jax.Array]:
    """The posterior, and whether underflow may have spoilt it."""
    found, underflowed = _scaled(lattice, weights)
    return found._replace(pairs=found.pairs.sum(0)), underflowed.any()


def guarded(lattice: Lattice, weights: Array) -> Posterior:
    """The posterior by the faster recursion that is right. It has forward derivatives alone."""
    if lattice.states.size * len(lattice.transitions) <= _MOST_IN_LOGS:
        return _in_logs(lattice, weights)
    # Under `vmap` a `cond` would take both branches, but a loop runs only if some member needs it.
    return jax.lax.while_loop(
        lambda state: state[1],
        lambda _: (_in_logs(lattice, weights), jnp.bool(False)),
        scaled(lattice, weights),
    )[0]


posterior = jax.custom_jvp(guarded)
posterior.defjvp(functools.partial(jax.jvp, _in_logs))


@jax.custom_jvp
def log_partition(lattice: Lattice, weights: Array) -> jax.Array:
    """Σ weight·log Z, given each slot the weight of its sequence."""
    return jnp.sum(weights * posterior(lattice, weights).gains)


@log_partition.defjvp
def _by_marginals(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (_, weights), (change, reweighting), found = primals, tangents, posterior(*primals)
    rates = zip(found, (reweighting, change.states, change.transitions), strict=True)
    return jnp.sum(weights * found.gains), sum(jnp.sum(a * b) for a, b in rates)  # type: ignore[return-value]
