"""Plain Newton steps: no line search and no certificates, only a step back if Ψ fell.

They settle most problems at a fraction of the guarded step's cost, to run and to compile, and
hand the others to it. Each method's first step only looks at the start, so that the pass over the
data is compiled once.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, pytree
from jaxent.features.crossed import Crossed
from jaxent.solvers.line import Line
from jaxent.solvers.loop import Evidence, Method, Step
from jaxent.solvers.newton import by_cg, direct_direction
from jaxent.solvers.standard import Point, Standard
from jaxent.solvers.surveys import Survey, surveyor, typical_logit

LARGE = 2**16  # multiplications in one product with the features
MEMBERS = "jaxent_members"  # the axis of a chunk of a sweep


@pytree
class _Course:
    """Newton's direction at the last good point, d·∇Ψ, and the share of the step to try."""

    direction: Array
    slope: Array
    length: Array

    @property
    def move(self) -> jax.Array:
        return self.direction * self.length

    @property
    def hopeless(self) -> jax.Array:
        return ~(self.slope < 1e3)

    @property
    def shorter(self) -> "_Course":
        return dataclasses.replace(self, length=self.length / 4)


def _trusted(slope: Array) -> jax.Array:
    """The length of a step that changes the scores by at most two, in root mean square."""
    return jnp.minimum(1, 2 * jax.lax.rsqrt(jnp.abs(slope)))


def _unseen(weights: Array) -> tuple[Point, _Course]:
    """A start that anything improves on, and a step that stays there."""
    zeros, zero = jnp.zeros_like(weights), jnp.zeros((), weights.dtype)
    point = Point(weights, zero - jnp.inf, zeros, zeros, zeros, zeros, zeros, zero + jnp.inf)
    return point, _Course(zeros, zero, zero + 1)


def _rose(problem: Standard, before: Point, after: Point, log_z: Array) -> jax.Array:
    rounding = 16 * problem.eps * (1 + jnp.abs(log_z) + jnp.abs(before.dual))
    return (after.dual > before.dual - rounding) | (before.dual == -jnp.inf)


def _ceiling(problem: Standard) -> Array:
    """More than the divergence of any distribution. Only an infeasible problem's Ψ exceeds it."""
    if problem.joint is not None:
        return jnp.inf
    lowest = (
        0 if problem.log_prior is None else jnp.where(problem.available, problem.log_prior, 0).min()
    )
    return jnp.where((problem.constraints.variance == 0).all(), 0.01 - lowest, jnp.inf)


def _either(condition: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


@dataclasses.dataclass(frozen=True)
class Plain(Method):
    """On dense features, with the Hessian as a matrix.

    Attributes:
        swept: Whether the problem is a member of a sweep.
        shared_features: Whether the members share their features.
    """

    budget: int | None = 12
    swept: bool = False
    shared_features: bool = False

    @property
    def starts_unseen(self) -> bool:
        return not self.swept  # members that share a start share the first pass

    def is_useful(self, problem: Standard, end: Point) -> Array:
        # In float32 these steps can come so close to a face that it no longer shows.
        near = (end.residual < 1e-2) & (end.weights.dtype == jnp.float64)
        return near | (end.dual > _ceiling(problem))

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        # A small problem gains nothing from a rough Hessian, or from keeping an old one.
        thrifty = self.swept or problem.features.work > LARGE
        dtype = jnp.float32 if thrifty else weights.dtype
        ridge = 2e-6 if dtype == jnp.float32 else 1e-8  # to cover the Hessian's rounding
        survey, ceiling = surveyor(problem, dtype, self.shared_features), _ceiling(problem)

        def look(weights: Array, seen: Survey, course: _Course, first: bool) -> Survey:
            # A lower bound on log Z, so that Z cannot underflow.
            estimate = seen.log_z + jnp.sum(course.move * seen.moments)
            if first or not thrifty:
                return survey(weights, estimate, True)

            def with_old_hessian() -> Survey:
                new = survey(weights, estimate, False)
                return dataclasses.replace(seen, log_z=new.log_z, moments=new.moments)

            if self.swept:
                close = jax.lax.pmax(jnp.where(course.hopeless, 0, course.slope), MEMBERS) < 1e-7
            else:
                close = (course.slope < 1e-5) & (course.slope > 0)
            return jax.lax.cond(close, with_old_hessian, lambda: survey(weights, estimate, True))

        def step(point: Point, memory: tuple, first: bool = False) -> tuple[Point, tuple, Evidence]:
            course, seen, first_variance, was_fast = memory
            weights = point.weights + course.move
            new = look(weights, seen, course, first)
            rounding = ridge * new.magnitude
            variance = jnp.maximum(jnp.diagonal(new.covariance) - rounding, 0)
            after = problem.point(weights, new.log_z, problem.origin - new.moments, variance)
            added = problem.constraints.variance + rounding + after.least_curvature
            gap = problem.demands(after)
            direction = direct_direction(problem, after, gap, new.covariance + jnp.diag(added))
            slope = jnp.sum(direction * gap)

            unseen = point.dual == -jnp.inf
            first_variance = jnp.where(unseen, variance, first_variance)
            rose = _rose(problem, point, after, seen.log_z) & (jnp.isfinite(slope) | unseen)
            # On the way to a face the slope falls by a factor of e in each step, not faster.
            fast = rose & (slope <= 100 * tol**2) & (was_fast | (slope <= course.slope / 100))
            finished = fast | (unseen & (slope <= (16 * problem.eps) ** 2))
            # A variance that has all but vanished may be a face that the ridge hides.
            finished &= (variance >= 1e-3 * first_variance).all()
            point, course, seen = _either(
                rose,
                (after, _Course(direction, slope, _trusted(slope)), new),
                (point, course.shorter, seen),
            )
            beyond = point.dual > ceiling
            course = dataclasses.replace(course, slope=jnp.where(beyond, jnp.inf, course.slope))
            evidence = Evidence(direction, finished=finished, stuck=course.hopeless)
            return point, (course, seen, first_variance, fast), evidence

        point, course = _unseen(weights)
        zeros = point.gap
        seen = Survey(typical_logit(problem, weights), zeros, jnp.outer(zeros, zeros), zeros)
        memory = (course, seen, zeros, jnp.array(False))
        if self.starts_unseen:
            return point, memory, Evidence(weights), step
        return *step(point, memory, first=True), step


@dataclasses.dataclass(frozen=True)
class Truncated(Method):
    """On any features, with each step solved roughly by conjugate gradients."""

    budget: int | None = 40
    narrow: bool = False

    @property
    def starts_unseen(self) -> bool:
        return True

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        bounded = has_maximum(problem)
        tol = jnp.where(bounded, tol, jnp.maximum(tol, 1e-5))
        solve = by_cg(problem, tol, shortcut=True)
        # These steps cannot tell a face. In float32 they could also come too close to see it.
        useless = ~bounded & (problem.eps > 1e-10 and not self.narrow)

        def step(point: Point, course: _Course) -> tuple[Point, _Course, Evidence]:
            after = problem.evaluate(point.weights + course.move)
            at_rounding = after.residual <= tol
            if self.narrow:  # float64 will make no allowance for float32's rounding
                scale = jnp.sqrt(after.variance + problem.constraints.variance)
                miss = jnp.where(jnp.abs(after.gap) > after.noise, jnp.abs(after.gap) / scale, 0)
                after = dataclasses.replace(after, residual=miss.max())
            rose = _rose(problem, point, after, jnp.sum(jnp.abs(after.weights * problem.origin)))
            idle = at_rounding & (after.residual > point.residual / 2)
            # Thousands of small misses can add up, so estimate what Ψ has left to gain.
            left = course.slope * (after.residual / point.residual) ** 2
            met = (after.residual <= tol) & (
                left <= jnp.maximum(20 * tol**2, 1e-8) * jnp.abs(after.dual)
            )
            done = rose & (idle | met)
            # A zero gradient costs no iterations.
            gap = jnp.where(rose & ~done & ~useless, problem.demands(after), 0)
            ridge = problem.eps * after.variance + after.least_curvature + (problem.eps * gap) ** 2
            direction = solve(after, gap, ridge)
            slope = jnp.sum(direction * gap)
            if problem.features.is_dense:
                length = _trusted(slope)
            else:  # a rare feature can overshoot by far, and hardly show in the slope
                line = Line.along(problem, after, gap, ridge, direction)
                length = line.search(4 if problem.constraints.upper is None else 1)
            after = dataclasses.replace(after, probs=None, log_probs=None)
            point, course = _either(
                rose,
                (after, _Course(direction, slope, length)),
                (point, course.shorter),
            )
            if self.narrow:  # what is done is for float64 to judge
                point = dataclasses.replace(point, residual=jnp.where(done, 0, point.residual))
            hopeless = useless | course.hopeless | ((course.length < 1e-4) & ~done)
            stuck = hopeless | (done & ~bounded)
            return point, course, Evidence(direction, finished=bounded & done, stuck=stuck)

        return *_unseen(weights), Evidence(weights), step


def has_maximum(problem: Standard) -> jax.Array:
    """Whether penalties rule out a face, so that a small residual is all that must be shown."""
    constraints, features = problem.constraints, problem.features
    held = constraints.variance > 0
    if problem.joint is None:
        return held.all()
    if constraints.upper is not None:
        held |= (constraints.lower < 0) & (constraints.upper > 0)
    if isinstance(features, Crossed) and features.unit is not None and problem.log_prior is None:
        # Free intercepts stay finite if every class was seen.
        seen = (problem.joint.sum(0) > 0).all()
        return held.all() | (held.reshape(features.weight_shape)[:-1].all() & seen)
    return held.all()
