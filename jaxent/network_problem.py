"""Problems of Ising and Potts models that are tables: exact, and by pseudo-likelihood."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree
from jaxent._blocks import sum_over_blocks
from jaxent.features.conditionals import Conditionals
from jaxent.features.network import Network
from jaxent.features.spins import AllStates
from jaxent.models.networks import Enumeration, PseudoLikelihood
from jaxent.models.table import Table
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem

_RAREST = 1e-4  # share of a state at the start; the solver finds any that is rarer
_MERGED = 2**22  # multiplications in the scores, beyond which equal samples are worth finding


class NetworkProblem(Problem):
    """What Ising and Potts problems share."""

    method: ClassVar[str]
    network: Network

    @property
    def input_means(self) -> Array:
        """Of the data, or the nearest to an even chance that the targets allow."""
        even = np.resize(self.network.codebook.mean(0), self.size).astype(self.dtype)
        return self.bounds.bound(0, even)[: self.network.inputs]

    @property
    def start(self) -> jax.Array:
        """Independent sites with the right means."""
        network, means = self.network, self.input_means
        if network.is_ising:
            low, high = network.states
            share = jnp.clip((means - low) / (high - low), _RAREST, 1 - _RAREST)
            fields = jax.scipy.special.logit(share) / (high - low)
        else:
            logs = jnp.log(jnp.maximum(means, 0) + _RAREST).reshape(network.sites, -1)
            fields = (logs - logs.mean(1, keepdims=True)).ravel()
        return jnp.pad(fields, (0, self.size - network.inputs))

    def __repr__(self) -> str:
        network = self.network
        sites = f"spins in {network.states}" if network.is_ising else f"sites of {network.width}"
        return (
            f"Problem({network.sites} {sites}, {self.method}, weights [{self.size}], {self.dtype})"
        )


@pytree
class EnumeratedProblem(NetworkProblem, TableProblem):
    """An Ising model as the table of all its states."""

    features: AllStates
    method, table = "exact", Enumeration

    @property
    def has_vast_probs(self) -> bool:  # type: ignore[override]
        return self.shape[1] > 2**21

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.features.network


@pytree
class PseudoProblem(NetworkProblem, TableProblem):
    """Each site of each sample is a context. Ψ sums over the sites and averages over samples."""

    features: Conditionals
    method, table = "pseudo", PseudoLikelihood
    is_likelihood = False

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.features.network

    @property
    def probs_shape(self) -> tuple[int, ...]:
        return self.features.inputs.rows[0], self.network.sites, self.shape[1]

    def as_given(self, table: Array) -> Array:
        return table.reshape(self.probs_shape)

    @property
    def shares(self) -> jax.Array:
        return super().shares * self.network.sites

    @property
    def n_observations(self) -> Array:
        return self.context_counts.sum() / self.network.sites

    def score_covariance(self, table: Table, probs: Array) -> jax.Array:
        """A sample's score is the sum of those of its sites."""
        network, (count, sites, _) = self.network, self.probs_shape
        codes, book = self.observed.reshape(count, sites), network.codebook.astype(probs.dtype)  # type: ignore[union-attr]
        inputs = network.encoded(jnp.asarray(codes), probs.dtype)
        misses = inputs - dot(probs, book).reshape(inputs.shape)
        mean = table.features.moments((self.joint - self.shares[:, None] * probs).ravel())

        def score(inputs: Array, misses: Array) -> jax.Array:
            products = jnp.outer(inputs, misses)
            return network.packed(misses, products + products.T) - mean

        def squares(fresh: Array, inputs: Array, misses: Array, shares: Array) -> jax.Array:
            scores = jax.vmap(score)(inputs, misses)
            return dot(scores.T * (shares * fresh), scores)

        return sum_over_blocks(squares, inputs, misses, self.shares[::sites])

    @property
    def input_means(self) -> Array:
        seen = self.joint.reshape(self.probs_shape).sum(0)
        return (seen[..., None] * self.network.codebook.astype(seen.dtype)).sum(1).ravel()

    @property
    def prefers_secants(self) -> bool:  # type: ignore[override]
        return not self.network.is_ising and self.shape[0] * self.shape[1] + self.size > 30_000

    def padded(self) -> tuple[Problem, Callable[[Array], Array] | None]:
        """Equal samples are merged, and those that remain are made up to a round number."""
        if self.work <= _MERGED:
            return self, None
        count, sites = self.probs_shape[:2]
        codes = np.asarray(self.observed).reshape(count, sites)
        firsts, places = distinct_rows(codes)
        step = 1 << max(len(firsts).bit_length() - 5, 0)
        if (size := -(-len(firsts) // step) * step) > 0.9 * count:
            return self, None
        codes = codes[np.resize(firsts, size)]
        weight = None if self.sample_weight is None else np.asarray(self.sample_weight)[::sites]
        merged = dataclasses.replace(
            self,
            features=Conditionals.of(codes, self.network, self.dtype),
            observed=codes.ravel(),
            sample_weight=np.bincount(places, weight, size).astype(self.dtype).repeat(sites),
        )
        return merged, lambda probs: jax.device_put(np.asarray(probs)[places])


def distinct_rows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, and which set each row is in."""
    codes = np.ascontiguousarray(codes, np.min_scalar_type(codes.max()))
    rows = codes.view(np.dtype((np.void, codes[0].nbytes))).ravel()
    return np.unique(rows, return_index=True, return_inverse=True)[1:]
