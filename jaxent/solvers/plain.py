"""Plain Newton steps on dense features: one pass over the data each, and no line search.

They settle most problems at a fraction of the guarded step's cost, and hand the others to it.
Only the Hessian is computed in float32; it steers, and does not decide the answer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree
from jaxent._blocks import row_sample, sum_over_blocks
from jaxent.features.dense import Dense
from jaxent.solvers.loop import Evidence, Method, Step
from jaxent.solvers.newton import direct_direction
from jaxent.solvers.standard import Point, Standard

_RIDGE = 2e-6
MEMBERS = "jaxent_members"  # the axis of a chunk of a sweep


@pytree
class Survey:
    """Σ p̃(x) log Z, the moments, the covariance, and the size of the terms in its diagonal."""

    log_z: Array
    moments: Array
    covariance: Array
    magnitude: Array


# (weights, an estimate of log Z, whether the covariance is wanted)
Surveyor = Callable[[Array, Array, bool], Survey]


def fits_table(problem: Standard) -> bool:
    features = problem.features
    return (
        isinstance(features, Dense)
        and problem.shape[0] == 1
        and features.work * features.size <= 2**24
    )


def _from_sums(estimate: Array, total: Array, first: Array, second: Array, centre: Array) -> Survey:
    moments, second = first / total, second.astype(first.dtype) / total
    covariance = second - jnp.outer(moments - centre, moments - centre)
    return Survey(estimate + jnp.log(total), moments, covariance, jnp.diagonal(second))


def product_table(matrix: Array, dtype: Any) -> tuple[jax.Array, Callable[[Array], jax.Array]]:
    """The products of all pairs of columns, and the function that makes a matrix of their means.

    With features shared by a sweep, one matrix product then gives every member's second moments.
    """
    i, j = np.triu_indices(matrix.shape[1])
    position = np.zeros((matrix.shape[1],) * 2, np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    return (matrix[:, i] * matrix[:, j]).astype(dtype), lambda means: means[position]


def _by_table(problem: Standard, features: Dense) -> Surveyor:
    centre = row_sample(features.matrix).mean(0)
    table, unpack = product_table(features.matrix - centre, jnp.float32)
    padded = Dense(jnp.pad(features.matrix, ((0, 0), (0, 1)), constant_values=1), features.rows)

    def survey(weights: Array, estimate: Array, wanted: bool) -> Survey:
        logits = dot(jnp.append(weights, -estimate), padded.values.T)
        terms = jnp.exp(logits if problem.log_prior is None else logits + problem.log_prior[0])
        sums = padded.moments(terms)
        second = unpack(dot(terms.astype(jnp.float32), table)) if wanted else jnp.zeros((1, 1))
        return _from_sums(estimate, sums[-1], sums[:-1], second, centre)

    return survey


def _gram(rows: Array, wanted: bool) -> jax.Array:
    rows = rows.astype(jnp.float32)
    return dot(rows.T, rows) if wanted else jnp.zeros((rows.shape[1],) * 2, jnp.float32)


def _by_outcomes(problem: Standard, features: Dense) -> Surveyor:
    centre = row_sample(features.values).mean(0) * features.scale

    def survey(weights: Array, estimate: Array, wanted: bool) -> Survey:
        def summand(fresh: Array, values: Array, prior: Array | None) -> tuple:
            block = dataclasses.replace(features, values=values)
            prior = 0 if prior is None else prior
            terms = jnp.where(fresh, jnp.exp(block.scores(weights) + prior - estimate), 0)
            rows = (block.matrix - centre) * jnp.sqrt(terms)[:, None]
            return terms.sum(), block.moments(terms), _gram(rows, wanted)

        prior = None if problem.log_prior is None else problem.log_prior[0]
        total, first, second = sum_over_blocks(summand, features.values, prior)
        return _from_sums(estimate, total, first, second, centre)

    return survey


def _by_contexts(problem: Standard, features: Dense) -> Surveyor:
    rows = features.values.reshape(problem.shape[0], -1)
    own_prior = problem.log_prior is not None and len(problem.log_prior) > 1

    def survey(weights: Array, _: Array, wanted: bool) -> Survey:
        def summand(fresh: Array, rows: Array, shares: Array, prior: Array | None) -> tuple:
            block = dataclasses.replace(features, values=rows.reshape(-1, features.size))
            shares, prior = shares * fresh, prior if own_prior else problem.log_prior
            part = dataclasses.replace(problem, features=block, shares=shares, log_prior=prior)
            _, probs, log_z = part.softmax(weights)
            moments = block.moments((shares[:, None] * probs).ravel())
            return log_z, moments, _gram(block.deviations(shares, probs), wanted)

        prior = problem.log_prior if own_prior else None
        log_z, moments, gram = sum_over_blocks(summand, rows, problem.shares, prior)
        covariance = gram.astype(moments.dtype)
        return Survey(log_z, moments, covariance, jnp.diagonal(covariance))

    return survey


@dataclasses.dataclass(frozen=True)
class Plain(Method):
    """Take Newton's step, and go back to take less of it if Ψ fell.

    Attributes:
        swept: Whether the problem is a member of a sweep.
        shared_features: Whether the members share their features.
    """

    budget: int | None = 12
    swept: bool = False
    shared_features: bool = False

    def handover(self, start: Array, end: Point) -> Array:
        # In float32 these steps can come so close to a face that it no longer shows.
        return jnp.where((end.residual < 1e-2) & (start.dtype == jnp.float64), end.weights, start)

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        features = problem.features
        assert isinstance(features, Dense)
        if self.shared_features and fits_table(problem):
            survey = _by_table(problem, features)
        else:
            survey = (_by_outcomes if problem.shape[0] == 1 else _by_contexts)(problem, features)

        def assess(weights: Array, seen: Survey) -> tuple[Point, jax.Array, jax.Array]:
            rounding = _RIDGE * seen.magnitude
            variance = jnp.maximum(jnp.diagonal(seen.covariance) - rounding, 0)
            point = problem.point(weights, seen.log_z, problem.origin - seen.moments, variance)
            added = problem.constraints.variance + rounding + point.least_curvature
            gap = jnp.where((variance == 0) & (jnp.abs(point.gap) <= point.allowance), 0, point.gap)
            direction = direct_direction(problem, point, gap, seen.covariance + jnp.diag(added))
            return point, direction, jnp.sum(direction * gap)

        def step(point: Point, memory: tuple) -> tuple[Point, tuple, Evidence]:
            seen, direction, slope, caution = memory
            move = direction * caution * jnp.minimum(1, 2 * jax.lax.rsqrt(slope))
            weights = point.weights + move
            estimate = seen.log_z + jnp.sum(
                move * seen.moments
            )  # a lower bound, so Z cannot underflow

            def with_old_hessian() -> Survey:
                new = survey(weights, estimate, False)
                return dataclasses.replace(seen, log_z=new.log_z, moments=new.moments)

            close = jax.lax.pmax(slope, MEMBERS) < 1e-7 if self.swept else slope < 1e-5
            new = jax.lax.cond(close, with_old_hessian, lambda: survey(weights, estimate, True))
            after, new_direction, new_slope = assess(weights, new)
            rounding = 16 * problem.eps * (1 + jnp.abs(seen.log_z) + jnp.abs(point.dual))
            rose = (after.dual > point.dual - rounding) & jnp.isfinite(new_slope)
            # On the way to a face the slope falls by a factor of e in each step, not faster.
            finished = rose & (new_slope <= 100 * tol**2) & (new_slope <= slope / 100)
            # A variance that has all but vanished may be a face that the ridge hides.
            finished &= (after.variance >= 1e-3 * first_variance).all()
            kept = jax.tree.map(
                lambda new, old: jnp.where(rose, new, old),
                (after, new, new_direction, new_slope, jnp.ones_like(caution)),
                (point, seen, direction, slope, caution / 4),
            )
            hopeless = ~(kept[3] < 1e3)
            return kept[0], kept[1:], Evidence(direction, finished=finished, stuck=hopeless)

        estimate = (
            jnp.zeros((), weights.dtype)
            if problem.shape[0] > 1
            else _typical_logit(problem, features, weights)
        )
        seen = survey(weights, estimate, True)
        point, direction, slope = assess(weights, seen)
        first_variance = point.variance
        evidence = Evidence(direction, finished=slope <= (16 * problem.eps) ** 2)
        return point, (seen, direction, slope, jnp.ones_like(slope)), evidence, step


def _typical_logit(problem: Standard, features: Dense, weights: Array) -> jax.Array:
    """A level for the first exponentials, which a sample of the outcomes is enough to set."""
    scores = dot(row_sample(features.values), weights * features.scale)
    return scores.max()
