"""The tables of Ising and Potts models."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, diagonal, dot, pytree
from jaxent.features.conditionals import Conditionals
from jaxent.features.spins import AllStates
from jaxent.models.base import FULL_EFFORT, Effort, Expansion
from jaxent.models.table import Table, along_outcomes

_MANY_STATES = 2**14  # beyond which it pays not to probe each step for a face


@pytree
class Enumeration(Table):
    """Every state of an Ising model. A pass holds one block of them at a time."""

    features: AllStates

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        features, (left, right) = self.features, self.features.factors(weights)

        def of_block(left: Array) -> tuple[jax.Array, jax.Array]:
            scores = dot(left, right)
            peak = jax.lax.stop_gradient(scores.max())
            return peak, features.block_moments(jnp.exp(scores - peak))

        peaks, moments = jax.lax.map(of_block, left)
        moments *= jnp.exp(peaks - peaks.max())[:, None]
        total = moments[:, 0].sum()
        mean, second = features.joined(moments / total, features.masks, features.product_masks)
        covariance = second - jnp.outer(mean, mean)
        variance = jnp.maximum(diagonal(covariance), 0)
        squares, log_z = variance + mean**2, peaks.max() + jnp.log(total)
        magnitude, ridge = 2 * jnp.sqrt(squares), 4 * self.eps * squares
        return Expansion(weights, log_z, mean, variance, magnitude, covariance, ridge)

    def support(self, direction: Array) -> jax.Array:
        left, right = self.features.factors(direction)
        return jax.lax.map(lambda left: dot(left, right).max(), left).max()

    def along(self, at: Expansion, direction: Array, slope: Array) -> tuple[jax.Array, jax.Array]:
        lefts, rights = zip(*map(self.features.factors, (at.weights, direction)), strict=True)

        def of_block(lefts: tuple) -> tuple[jax.Array, jax.Array]:
            scores, change = map(dot, lefts, rights, strict=True)
            logs, change = scores - at.log_z, change - dot(direction, at.mean)
            return along_outcomes(1.0, jnp.exp(logs), logs, change, slope)

        variances, longest = jax.lax.map(of_block, lefts)
        return variances.sum(), longest.min()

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
