"""A problem in the units that solvers work in, and the dual's local quantities there."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot, pytree, row_sums
from jaxent.constraints import Constraints
from jaxent.features.base import FeatureMap
from jaxent.features.crossed import Crossed
from jaxent.features.dense import Dense
from jaxent.problem import Problem


@pytree
class Point:
    """The dual at some weights.

    Attributes:
        shortfall: The origin of the constraints minus the model's moments.
        gap: The gradient of Ψ; where Ψ has a kink, its smallest supergradient.
        variance: Σ p̃(x) Var f under the model.
        noise: The rounding error of computing `gap`.
        allowance: `noise`, plus the rounding of the targets and of the scores.
    """

    weights: Array
    dual: Array
    shortfall: Array
    gap: Array
    variance: Array
    noise: Array
    allowance: Array
    residual: Array
    log_probs: Array = None
    probs: Array = None

    @property
    def least_curvature(self) -> jax.Array:
        """A floor under each variance, so that a gap that is only rounding causes no leap."""
        return jnp.minimum(self.allowance, self.noise + 0.01 * jnp.sqrt(self.variance)) ** 2


@pytree
class Standard:
    """A problem with its features centred and scaled, and its weights flat.

    Attributes:
        joint: p̃(x, y) if the constraints are measured from the observed means, else None.
        origin: Those means, or zeros.
        offset_rounding: The rounding of the targets that is due to the offset taken from them.
    """

    features: FeatureMap
    log_prior: Array | None
    shares: Array
    joint: Array | None
    origin: Array
    offset_rounding: Array
    constraints: Constraints

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.shares), self.features.rows[-1]

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.shares.dtype).eps)

    @property
    def available(self) -> jax.Array:
        """`[N, Y]`: which outcomes the prior and the mask allow."""
        return jnp.broadcast_to(
            True if self.log_prior is None else self.log_prior > -jnp.inf, self.shape
        )

    @property
    def uniform(self) -> jax.Array:
        available = self.available.astype(self.shares.dtype)
        return available / available.sum(1, keepdims=True)

    def scores(self, weights: Array) -> jax.Array:
        return self.features.scores(weights).reshape(self.shape)

    def logits(self, weights: Array) -> jax.Array:
        scores = self.scores(weights)
        return scores if self.log_prior is None else scores + self.log_prior

    def softmax(self, weights: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """log P, P and Σ p̃(x) log Z."""
        logits = self.logits(weights)
        top = jax.lax.stop_gradient(logits.max(1, keepdims=True))
        terms = jnp.exp(logits - top)
        total = row_sums(terms)
        log_total = jnp.log(total)
        return (
            logits - top - log_total,
            terms / total,
            jnp.sum(self.shares * (top[:, 0] + jnp.log(total[:, 0]))),
        )

    def dual(self, weights: Array, log_z: Array | None = None) -> jax.Array:
        log_z = self.softmax(weights)[2] if log_z is None else log_z
        return self.constraints.reward(weights) + dot(weights, self.origin) - log_z

    def shortfall(self, probs: Array) -> jax.Array:
        mass = self.shares[:, None] * probs
        if self.joint is None:
            return -self.features.moments(mass.ravel())
        return self.features.moments(_balanced(self.joint - mass, probs).ravel())

    def evaluate(self, weights: Array, careful: bool = False) -> Point:
        """If `careful`, one more product measures the rounding well enough to follow a face."""
        log_probs, probs, log_z = self.softmax(weights)
        variance = self.features.variances(self.shares, probs)
        terms: Array = 0
        if careful and self.joint is not None:
            # Where several outcomes share a context's mass, their differences are not small.
            contested = jnp.where(probs > 0.75, 0, self.shares[:, None] * probs)
            terms = self.features.entrywise(jnp.abs).moments(contested.ravel())
        point = self.point(weights, log_z, self.shortfall(probs), variance, terms)
        return dataclasses.replace(point, log_probs=log_probs, probs=probs)

    def point(
        self, weights: Array, log_z: Array, shortfall: Array, variance: Array, terms: Array = 0
    ) -> Point:
        """Measure the miss of the optimality condition, in the fitted spread of each feature."""
        eps, softness = self.eps, self.constraints.variance
        bound = self.constraints.bound(weights, -shortfall)
        gap = bound + shortfall - softness * weights
        spread, size = jnp.sqrt(variance), jnp.abs(self.origin - shortfall)
        # Against data the gap is a sum of small differences, unless the feature is a constant.
        cancels = (self.joint is None) | (spread <= 4 * eps * size)
        noise = 2 * eps * (spread + jnp.abs(bound) + jnp.maximum(size * cancels, terms))
        scores = jnp.minimum(eps * (4 + jnp.sum(jnp.abs(weights) * (spread + size))), eps**0.5)
        targets = self.offset_rounding + 2.0**-47 * jnp.abs(bound)
        allowance = noise + targets + spread * scores
        miss = jnp.maximum(jnp.abs(gap) - allowance, 0)
        residual = jnp.where(miss == 0, 0, miss / jnp.sqrt(variance + softness)).max()
        dual = self.dual(weights, log_z)
        residual = jnp.where(jnp.isnan(dual + gap.sum()), jnp.nan, residual)
        return Point(weights, dual, shortfall, gap, variance, noise, allowance, residual)

    def demands(self, point: Point, on_face: Array = False) -> jax.Array:
        """The gap, less the targets that are met to rounding and whose features cannot move."""
        constant = (point.variance <= (4 * point.noise) ** 2) & (self.constraints.variance == 0)
        content = (constant | on_face) & (jnp.abs(point.gap) <= point.allowance)
        return jnp.where(content, 0, point.gap)

    def centred_scores(self, probs: Array, direction: Array) -> jax.Array:
        """s = d·(f − E f): how a step in direction d changes log P, to first order."""
        scores = self.scores(direction)
        return scores - row_sums(probs * scores)

    def covariance_product(self, probs: Array, direction: Array, careful: bool = True) -> jax.Array:
        """Σ p̃(x) Cov f times a vector, without forming the matrix."""
        change = self.shares[:, None] * probs * self.centred_scores(probs, direction)
        return self.features.moments((_balanced(change, probs) if careful else change).ravel())

    def covariance(self, probs: Array) -> jax.Array:
        """Σ p̃(x) Cov f, which is minus the Hessian of the unpenalised dual."""
        if self.features.is_dense:
            columns = self.features.covariance(self.shares, probs)
        else:
            columns = self.by_column(functools.partial(self.covariance_product, probs))
        return (columns + columns.T) / 2

    def covariance_magnitude(self, probs: Array, covariance: Array) -> jax.Array:
        """The size of the terms that made each variance, against which its rounding is judged."""
        squares = self.features.moments((self.shares[:, None] * probs).ravel()) ** 2
        if isinstance(self.features, Dense):
            return jnp.diagonal(covariance) + self.eps * squares
        return self.features.variances(self.shares, probs) + squares * (self.shape[0] == 1)

    def by_column(self, product: Callable[[Array], Array]) -> jax.Array:
        """The matrix of a linear function of the weights, a few columns at a time."""
        size = self.features.size
        batch = max(1, min(size, 2**22 // (self.shape[0] * self.shape[1])))
        return jax.lax.map(product, jnp.eye(size, dtype=self.shares.dtype), batch_size=batch)


def _balanced(change: Array, probs: Array) -> jax.Array:
    """Make each row sum to zero at its dominant outcome, where 1 − P has lost its digits."""
    top = probs > 0.75
    return jnp.where(top, -row_sums(jnp.where(top, 0, change)), change)


@pytree
class Units:
    """The change of coordinates between a problem and its standard form."""

    scale: Array
    anchor: Array | None

    def _absorb(self, weights: Array, sign: int) -> jax.Array:
        """Move the offsets of a classifier's inputs into its intercept, or out of it."""
        if self.anchor is None:
            return weights
        table = weights.reshape(len(self.anchor) + 1, -1)
        return jnp.vstack([table[:-1], table[-1] + sign * dot(self.anchor, table[:-1])]).ravel()

    def to_standard(self, weights: Array) -> jax.Array:
        return self._absorb(weights, 1) / self.scale

    def to_user(self, weights: Array) -> jax.Array:
        return self._absorb(weights * self.scale, -1)

    def moments_to_user(self, moments: Array) -> jax.Array:
        moments = moments / self.scale
        if self.anchor is None:
            return moments
        table = moments.reshape(len(self.anchor) + 1, -1)
        return (table + jnp.append(self.anchor, 0)[:, None] * table[-1]).ravel()


def standardise(problem: Problem) -> tuple[Standard, Units]:
    features, anchor = problem.features, None
    if isinstance(features, Crossed):
        features, anchor = dataclasses.replace(features, anchor=None), features.anchor
    features, scale = features.rescaled(problem.dtype)
    given = problem.constraints if problem.from_data else problem.bounds
    assert given is not None
    upper = None if given.upper is None else given.upper * scale
    # The largest float stands for an infinite variance, in any units.
    largest = jnp.finfo(problem.dtype).max
    variance = jnp.where(given.variance == largest, largest**0.9, given.variance * scale * scale)
    constraints = Constraints(given.lower * scale, upper, variance)
    zeros = jnp.zeros_like(scale)
    joint = problem.joint if problem.from_data else None
    origin = zeros if joint is None else features.moments(joint.ravel())
    offset = problem.target_eps * jnp.abs(problem.mean_offset) * scale if joint is None else zeros
    log_prior = problem.log_prior
    if log_prior is not None:
        log_prior = log_prior - _prior_level(problem)[:, None]
    standard = Standard(features, log_prior, problem.shares, joint, origin, offset, constraints)
    return standard, Units(scale, anchor)


def _prior_level(problem: Problem) -> jax.Array:
    return jax.lax.stop_gradient(jnp.max(problem.log_prior, axis=1))  # type: ignore[arg-type]


def prior_constant(problem: Problem) -> Array:
    """The standard form's prior peaks at one, which adds this to Ψ and to D."""
    return 0 if problem.log_prior is None else jnp.sum(problem.shares * _prior_level(problem))
