"""The model of a linear chain: A(w) = Σ p̃(x) log Σ_y exp Σₜ (state(xₜ, yₜ) + link(yₜ₋₁, yₜ))."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, cast_floats, diagonal, either, pytree, static
from jaxent.features.base import balanced, bernoulli_variances, lanes
from jaxent.features.pairs import Pairs, gathered, looked_up
from jaxent.models import lattice
from jaxent.models.base import (
    FULL_EFFORT,
    ByAutodiff,
    Effort,
    Expansion,
    Linear,
    Model,
    Preconditioner,
    as_matrix,
)
from jaxent.models.lattice import NEVER, Lattice, Posterior

_DRAFTED = 2**23  # multiplications in a pass, beyond which float32 repays its compilation


@pytree
class Chain(Model):
    """Sequences in the slots of `Lanes`. The weights of the states come before those of the links.

    Attributes:
        links: `[K, K]`: which weight each transition has, or `size` for none.
        allowed: `[K, K]`: which transitions can occur.
        live: Which weights count, if traced data decides that.
        shares: p̃(x) of each slot's sequence, shaped like `starts`.
        observed: The slots' labels and their pairs, to measure the features from their means.
        narrow: The chain in float32, for drafts.
        count: The number of sequences.
    """

    states: Pairs
    links: Array
    allowed: Array
    live: Array | None
    starts: Array
    shares: Array
    size: int = static()
    count: int = static()
    observed: tuple[Array, Array] | None = None
    narrow: Chain | None = None
    has_rough_pass: bool = static(default=False)
    has_draft: bool = static(default=False)
    stops_by_objective = True

    def transitions(self, weights: Array) -> jax.Array:
        return looked_up(self._live(weights), self.links)

    def _live(self, values: Array) -> Array:
        return values if self.live is None else values * self.live

    def lattice(self, weights: Array) -> Lattice:
        scores = self.states.scores(self._live(weights)[: self.states.size])
        links = jnp.where(self.allowed, self.transitions(weights), NEVER)
        return Lattice.of(scores, self.starts, links)

    def moments(self, marginals: Array, pairs: Array) -> jax.Array:
        """The transpose of `lattice`."""
        return self._joined(self.states.moments(marginals.ravel()), pairs)

    def _joined(self, states: Array, pairs: Array) -> jax.Array:
        links = gathered(pairs, self.links - len(states), self.size - len(states))
        return self._live(jnp.concatenate([states, links]))

    def measured_from(self, labels: Array) -> Self:
        labels, size = labels.reshape(self.starts.shape), len(self.links)
        shares = jnp.where(self.starts, 0, self.shares)
        # A sum for each lane, since one long one would drift in float32.
        count = lanes(labels.size, size**2, shares.dtype)
        lane = np.arange(labels.shape[2], dtype=np.int32) % count
        pairs = jnp.zeros((lane.max() + 1, size, size), shares.dtype)
        pairs = pairs.at[lane, jnp.roll(labels, 1, 1), labels].add(shares).sum(0)
        return dataclasses.replace(self, observed=(labels, pairs))

    @property
    def counted(self) -> tuple[jax.Array, jax.Array]:
        """The observed marginals and pairs, weighted by the shares."""
        assert self.observed is not None
        labels, pairs = self.observed
        is_label = labels[..., None] == np.arange(len(pairs), dtype=np.int32)
        return jnp.where(is_label, self.shares[..., None], 0), pairs

    def _observed_scores(self, scored: Lattice) -> Array:
        """What each slot adds to the score of the observed path."""
        if self.observed is None:
            return 0.0
        labels = self.observed[0]
        states = jnp.take_along_axis(scored.states, labels[..., None], -1)[..., 0]
        links = scored.transitions[jnp.roll(labels, 1, 1), labels]
        return states + jnp.where(self.starts, 0, links)

    def log_partition(self, weights: Array) -> jax.Array:
        scored = self.lattice(weights)
        observed = jnp.sum(self.shares * self._observed_scores(scored))
        return lattice.log_partition(scored, self.shares) - observed

    def support(self, direction: Array) -> jax.Array:
        scored = self.lattice(direction)
        gains = lattice.forward(scored, total=jnp.max).gains
        return jnp.sum(self.shares * (gains - self._observed_scores(scored)))

    def _mean(self, found: Posterior) -> jax.Array:
        if self.observed is None:
            return self.moments(found.marginals, found.pairs)
        marginals, pairs = self.counted
        size = len(pairs)
        change = balanced((found.marginals - marginals).reshape(-1, size), self._probs(found))
        return self.moments(change, found.pairs - pairs)

    def _probs(self, found: Posterior) -> jax.Array:
        probs = found.marginals / jnp.where(self.shares > 0, self.shares, 1)[..., None]
        return probs.reshape(-1, len(self.links))

    def _variances(self, found: Posterior) -> jax.Array:
        """As if the tokens were independent. They serve as a scale."""
        mass = bernoulli_variances(self.shares.ravel(), self._probs(found))
        labels = mass.sum(0)
        pairs = jnp.minimum(found.pairs, labels + labels[:, None])
        return self._joined(self.states.moments_of_squares(mass.ravel()), pairs)

    def _pass(self, weights: Array, draft: bool) -> tuple:
        scored = self.lattice(weights.astype(self.shares.dtype))
        if draft:  # which only ends early if it underflows
            found = lattice.scaled(scored, self.shares)[0]
        else:
            found = lattice.guarded(scored, self.shares)
        shares = self.shares.astype(weights.dtype)
        log_z = jnp.sum(shares * (found.gains - self._observed_scores(scored)))
        noise = np.finfo(self.shares.dtype).eps * jnp.sum(shares * jnp.abs(found.gains))
        return log_z, noise, self._mean(found).astype(weights.dtype), found

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        rough: Any = self if self.narrow is None or effort.rough is False else self.narrow

        def exact() -> tuple:
            *sums, found = self._pass(weights, False)
            return *sums, cast_floats(found, rough.shares.dtype)

        log_z, noise, mean, found = either(effort.draft, lambda: rough._pass(weights, True), exact)
        variance = either(
            effort.reuse,
            lambda: effort.variance,
            lambda: rough._variances(found).astype(weights.dtype),
        )
        covariance = None
        if matrix:
            covariance = as_matrix(functools.partial(self._product, weights), weights, self.work)
            variance = jnp.maximum(diagonal(covariance), 0)
        counts: Array = 0.0
        if effort.rough is not True:  # the transitions' moments are differences of these
            pairs = found.pairs.astype(mean.dtype)
            counts = self._joined(jnp.zeros(self.states.size, mean.dtype), pairs)
        magnitude, ridge = jnp.abs(mean) + jnp.sqrt(variance) + counts, 16 * self.eps * counts
        return Expansion(
            weights, log_z, mean, variance, magnitude, covariance, ridge, log_z_noise=noise
        )

    def _product(self, weights: Array, vector: Array) -> jax.Array:
        def mean(weights: Array) -> jax.Array:
            return self._mean(lattice.guarded(self.lattice(weights), self.shares))

        return jax.jvp(mean, (weights,), (vector,))[1]

    def covariance_product(self, at: Expansion, vector: Array) -> jax.Array:
        return self._product(at.weights, vector)

    def preconditioner(self, penalty: Array) -> Preconditioner:
        """A token's attributes overlap, so along many directions a large variance cancels out.

        So each weight's scale is that of one occurrence, moved towards its variance by a cube root.
        """

        def inverse(at: Expansion, added: Array, free: Array) -> Linear:
            once = added + jnp.minimum(at.variance, self.least_share / 4)
            scale = jnp.exp(jnp.log(once / (at.variance + added)) / 3) / once
            return functools.partial(jnp.multiply, jnp.where(free, scale, 0))

        return inverse

    def prefers_matrix(self, size: int) -> bool:
        return size <= 512 and size * self.work <= 2e7 and not self.is_large

    def for_secants(self) -> Self:
        narrow = cast_floats(self, np.float32) if self.work > _DRAFTED else None
        return dataclasses.replace(self, narrow=narrow, has_rough_pass=True, has_draft=bool(narrow))

    def by_autodiff(self) -> Model:
        return ByAutodiff(self)

    def rescaled(self) -> tuple[Self, Array]:
        states, scale = self.states.rescaled(self.shares.dtype)
        scale = jnp.pad(scale, (0, self.size - states.size), constant_values=1)
        return dataclasses.replace(self, states=states), scale

    @property
    def work(self) -> int:
        return work_of(self.states)

    @property
    def is_large(self) -> bool:  # type: ignore[override]
        return is_large(self.states)

    @property
    def observations(self) -> int:
        return self.starts.size

    @property
    def least_share(self) -> Array:
        return 1 / self.count


def work_of(states: Pairs) -> int:
    slots, size = states.rows
    return states.work + slots * size**2


def is_large(states: Pairs) -> bool:
    return states.rows[0] * states.rows[1] + states.size > 30_000
