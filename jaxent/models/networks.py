"""The tables of Ising and Potts models."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, diagonal, pytree
from jaxent.features.conditionals import Conditionals
from jaxent.features.spins import AllStates
from jaxent.models.base import FULL_EFFORT, Effort, Expansion
from jaxent.models.table import Table

_MANY_STATES = 2**14  # beyond which it pays not to probe each step for a face


@pytree
class Enumeration(Table):
    """Every state of an Ising model. Its covariance is a look-up in the moments of all orders."""

    features: AllStates

    def _first_two(self, probs: Array) -> tuple[jax.Array, jax.Array]:
        moments = self.features.all_moments(probs[0])
        mean = moments[self.features.masks] / moments[0]
        return mean, moments[self.features.product_masks] / moments[0] - jnp.outer(mean, mean)

    def covariance(self, probs: Array, dtype: object = None) -> jax.Array:
        return self._first_two(probs)[1]

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        probs, log_z = self.softmax(weights)
        mean, covariance = self._first_two(probs)
        variance = jnp.maximum(diagonal(covariance), 0)
        magnitude = jnp.sqrt(variance + mean**2)
        ridge = 4 * self.eps * magnitude**2
        return Expansion(weights, log_z, mean, variance, 2 * magnitude, covariance, ridge)

    def prepared(self, matrix: bool, shared: bool) -> Self:
        return dataclasses.replace(self, has_rough_pass=matrix and self.shape[1] > _MANY_STATES)

    @property
    def is_large(self) -> bool:  # type: ignore[override]
        return False  # one more step costs little, and gives the weights all their digits

    @property
    def observations(self) -> int:
        return 32 * self.features.network.sites  # the transform sums by stages


@pytree
class PseudoLikelihood(Table):
    """Each site given the others. The shares of one site's contexts sum to one."""

    features: Conditionals

    @property
    def stops_by_objective(self) -> bool:  # type: ignore[override]
        return not self.features.network.is_ising

    @property
    def observations(self) -> int:
        return self.features.inputs.rows[0]
