"""A problem in the units that solvers work in, and how far some weights are from solving it."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, totals
from jaxent._float64 import rounding
from jaxent.constraints import Constraints
from jaxent.models.base import Expansion, Model
from jaxent.problem import Problem

EPS = 2.0**-52
TINY = 1e-290  # stands in for zero, with room to divide by it
MOST_BLUR = 3e-4  # the error in the scores that leaves probabilities within 1e-4
_MOST_SCORE_NOISE = 1e-4  # or weights that run away would excuse any miss


class Precision(NamedTuple):
    """What was known of a problem's rounding before it was widened to float64."""

    dtype: np.dtype
    features: Array
    targets: Array

    @classmethod
    def of(cls, problem: Problem) -> Precision:
        features = problem.data_eps
        targets = 0 if problem.from_data else np.maximum(features, rounding(problem.constraints))
        return cls(problem.dtype, features, targets)


class Optimality(NamedTuple):
    """Ψ and its gradient at some weights, with the errors that rounding may have put in them.

    Attributes:
        gap: ∇Ψ; where Ψ has a kink, its smallest supergradient.
        spread: √(Var f + v), the unit in which a gap is measured.
        noise: The error of the arithmetic in `gap`.
        allowance: `noise`, plus the rounding of the features and targets as they were given.
        score_noise: The error of the arithmetic in the scores.
        blur: The part of that which can move a probability.
        residual: The largest gap beyond its rounding, in units of `spread`.
    """

    dual: Array
    dual_noise: Array
    gap: Array
    spread: Array
    noise: Array
    allowance: Array
    score_noise: Array
    blur: Array
    residual: Array


@dataclasses.dataclass(frozen=True)
class ScaledProblem:
    """Ψ = R − A − `constant` for weights in units of `scale`. The rest is as in `Conditioned`.

    Attributes:
        samples: What the observations are worth, if they could tell float32 features' rounding
            from a real direction. Otherwise None.
    """

    model: Model
    constraints: Constraints
    scale: Array
    constant: Array
    offset: Array
    target_error: Array
    precision: Precision
    from_data: bool
    samples: Array | None

    @classmethod
    def of(cls, problem: Problem, precision: Precision | None = None) -> ScaledProblem:
        given = problem.conditioned()
        model, scale = given.model.rescaled()
        precision = precision or Precision.of(problem)
        coarse = problem.from_data and np.max(precision.features) > EPS**0.5
        return cls(
            model,
            given.constraints.scaled(scale),
            scale,
            given.constant,
            given.offset * scale,
            given.target_error * scale,
            precision,
            problem.from_data,
            problem.effective_samples if coarse else None,
        )

    @property
    def size(self) -> int:
        return len(self.constraints.lower)

    def dual(self, weights: Array) -> jax.Array:
        return self.constraints.reward(weights) - self.model.log_partition(weights) - self.constant

    def optimality(self, at: Expansion) -> Optimality:
        chex.assert_shape([at.weights, at.mean, at.variance, at.magnitude], (self.size,))
        chex.assert_shape(at.log_z, ())
        weights, penalty, eps = at.weights, self.constraints.variance, self.model.eps
        bound = self.constraints.bound(weights, at.mean)
        gap = bound - penalty * weights - at.mean
        if self.constraints.upper is not None:  # a bad traced bound is NaN, and would never bind
            gap = jnp.where(jnp.isnan(self.constraints.lower), jnp.nan, gap)
        spread = jnp.sqrt(jnp.maximum(at.variance, 0) + penalty)
        # A float64 sum is taken in order, so its error grows as a random walk does.
        noise = (4 * eps + EPS * self.model.observations**0.5 / 4) * at.magnitude
        noise += 4 * EPS * jnp.abs(penalty * weights)
        allowance = noise + self.precision.targets * at.magnitude + self.target_error
        miss = jnp.abs(gap) - allowance
        reward, score_size, sway, reward_noise, largest = totals(
            weights * (bound - penalty * weights / 2),
            jnp.abs(weights) * at.magnitude,
            jnp.abs(weights) * spread,
            jnp.abs(weights) * noise,
            largest=jnp.where(miss <= 0, 0, miss / spread),
        )
        score_noise = jnp.minimum(eps * (4 + score_size), _MOST_SCORE_NOISE)
        residual = jnp.maximum(largest - score_noise, 0)
        dual_noise = 2 * reward_noise + 16 * eps * (1 + jnp.abs(at.log_z))
        dual = reward - at.log_z - self.constant
        dual_noise += 2 * EPS * jnp.abs(dual) + (0 if at.log_z_noise is None else at.log_z_noise)
        return Optimality(
            dual,
            dual_noise,
            gap,
            spread,
            noise,
            allowance,
            score_noise,
            eps * sway + (0 if at.blur is None else at.blur),
            residual,
        )

    def redundancy(self, at: Expansion) -> jax.Array:
        """The variance that each feature's rounding could give a sum that should be constant."""
        return (4 * self.precision.features * (at.magnitude + self.offset)) ** 2

    def certificate(
        self, direction: Array, now: Optimality, tol: Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A direction's part u on the hard constraints, a margin, and whether u refutes them.

        The margin is the most that u·f can average, less what the constraints ask of it. Zero means
        that only a face meets them. Below zero, by more than `tol` and rounding could explain, it
        proves them infeasible. It is infinite if the model cannot say.
        """
        constraints = self.constraints
        u = jnp.where(constraints.variance == 0, constraints.admissible(direction), 0)
        slack = now.allowance + tol * now.spread / 2
        asked, excused = totals(u * constraints.bound(u), jnp.abs(u) * slack)
        support = self.model.support(u)
        margin = (jnp.inf if support is None else support) - asked
        return u, margin, (margin < -excused) & (not self.from_data)
