"""Damped Newton's method."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot, pytree
from jaxent.features.base import FeatureMap
from jaxent.features.dense import Dense
from jaxent.solvers import linear
from jaxent.solvers.line import Line
from jaxent.solvers.loop import Evidence, Method, Step, refutes
from jaxent.solvers.preconditioners import preconditioner
from jaxent.solvers.standard import Point, Standard

MAX_HESSIAN = 8192


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton:
    """Damped Newton's method: the default solver, and the one that takes bounds and `l1`.

    Args:
        hessian: How each step is solved. `"auto"` chooses by size between `"exact"`, which forms
            and factors the covariance of the features, and `"cg"`, which is preconditioned
            conjugate gradients with no matrix. `"autodiff"` takes `jax.grad` and `jax.hessian` of
            the dual and uses no fast path. A matrix is refused beyond 8,192 weights.
    """

    hessian: Literal["auto", "exact", "cg", "autodiff"] = "auto"

    def __post_init__(self) -> None:
        if self.hessian not in ("auto", "exact", "cg", "autodiff"):
            raise ValueError(f"hessian must be auto, exact, cg or autodiff, not {self.hessian!r}.")


def prefers_matrix(features: FeatureMap) -> bool:
    """Whether forming the Hessian is cheaper than the products that conjugate gradients need."""
    size, cost = features.size, features.size * features.work
    if isinstance(features, Dense):
        return size <= 256 or (size <= 2048 and cost <= 1e10)
    return size <= 8 or (size <= 512 and cost <= 2e7)


def direct_direction(problem: Standard, point: Point, gap: Array, hessian: Array) -> jax.Array:
    """Newton's direction from the matrix of second derivatives, its ridge included."""
    if problem.constraints.upper is None:
        return linear.solve_definite(hessian, gap, jnp.ones(len(gap), bool))
    return linear.step_within_orthant(
        lambda rhs, free: linear.solve_definite(hessian, rhs, free),
        lambda vector: (hessian * vector).sum(1),
        point.weights,
        gap,
        problem.constraints.has_kink,
        rounds=min(len(gap) + 1, 50),
    )


def _tails_hide_miss(problem: Standard, point: Point, tol: Array) -> Array:
    """Whether a moment is missed by much of its mean absolute deviation.

    Far outcomes of almost no mass can inflate a variance until, at float32's tolerance, a gross
    miss looks small beside it.
    """
    features = problem.features
    if not isinstance(features, Dense) or problem.shape[0] > 1 or problem.eps < 1e-10:
        return False
    typical = dot(point.probs[0], jnp.abs(features.matrix - (problem.origin - point.shortfall)))
    allowed = jnp.maximum(1e-3, 100 * tol) * (typical + jnp.sqrt(problem.constraints.variance))
    return (jnp.abs(point.gap) > allowed + point.noise + problem.offset_rounding).any()


@pytree
class _Memory:
    """What the guarded step carries along, to notice a stall or a face."""

    ridge: Array
    least_curvature: Array
    least_residual: Array
    idle_steps: Array
    best_dual: Array
    skew: Array
    on_face: Array
    recession: Array  # the direction in which the weights diverge, once on a face

    @classmethod
    def at(cls, point: Point, ridge: float) -> "_Memory":
        first, infinity, zero = (jnp.full_like(point.dual, x) for x in (ridge, jnp.inf, 0))
        idle, on_face = jnp.int32(0), jnp.array(False)
        return cls(first, infinity, infinity, idle, point.dual, zero, on_face, point.weights)

    def after(
        self,
        line: Line,
        direction: Array,
        length: Array,
        point: Point,
        broken: Array,
        least_ridge: float,
    ) -> "_Memory":
        """After a step to `point`. It is `broken` if the ridge was too small to factor with."""
        progress = ~broken & (
            (line.curvature < 0.8 * self.least_curvature)
            | (point.residual < 0.8 * self.least_residual)
            | ((length * line.clear_slope > 100 * line.eps) & (point.dual > self.best_dual))
        )
        on_face = line.reaches_face | (self.on_face & ~line.leaves_face)
        curvature = jnp.where(broken, jnp.inf, line.curvature)
        return _Memory(
            ridge=jnp.where(broken, self.ridge * 64, jnp.maximum(self.ridge / 8, least_ridge)),
            least_curvature=jnp.minimum(self.least_curvature, curvature),
            least_residual=jnp.minimum(self.least_residual, point.residual),
            idle_steps=jnp.where(progress, 0, self.idle_steps + 1),
            best_dual=jnp.maximum(self.best_dual, point.dual),
            skew=line.skew,
            on_face=on_face,
            recession=jnp.where(self.on_face & on_face, self.recession, direction),
        )


@dataclasses.dataclass(frozen=True)
class Guarded(Method):
    """Newton's step with every safeguard."""

    hessian: str = "exact"

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        constraints = problem.constraints
        least_ridge = problem.eps * (1 if self.hessian == "cg" else 2 + problem.features.size**0.5)
        solve = by_cg(problem, tol, False) if self.hessian == "cg" else self._by_matrix(problem)

        def step(point: Point, memory: _Memory) -> tuple[Point, _Memory, Evidence]:
            gap = problem.demands(point, memory.on_face)
            ridge = memory.ridge * point.variance + point.least_curvature + (problem.eps * gap) ** 2
            direction = solve(point, gap, ridge)
            broken = ~jnp.isfinite(direction).all()
            direction = jnp.where(broken, 0, direction)

            line = Line.along(problem, point, gap, ridge, direction)
            sign = linear.orthant(point.weights, gap, constraints.has_kink)
            room = linear.room(point.weights, direction, sign).min()
            length = line.search(jnp.where((line.damping < 0.5) | line.unresolved, room, 1))
            length = jnp.where(line.reaches_face, jnp.minimum(line.length_to_limit, room), length)
            moved = point.weights + length * direction
            after = problem.evaluate(jnp.where(moved * sign < 0, 0, moved), careful=True)

            # A step that mends the errors of a long draining step looks unskewed too.
            unskewed = (jnp.abs(line.skew) < 0.05) & (memory.skew > -0.5)
            error = line.curvature**0.5 * (jnp.abs(line.skew) + line.damping + jnp.abs(1 - length))
            memory = memory.after(line, direction, length, after, broken, least_ridge)
            by_step, step_refutes = refutes(problem, point, direction, tol)
            by_weights, weights_refute = refutes(problem, point, point.weights, tol)
            certificate = jnp.where(weights_refute, by_weights, memory.recession)
            evidence = Evidence(
                jnp.where(step_refutes, by_step, certificate),
                refuted=step_refutes | weights_refute,
                fading=line.fading | memory.on_face,
                finished=(unskewed & (error <= 10 * tol) & ~broken) | memory.on_face,
                unresolved=(line.unresolved | _tails_hide_miss(problem, after, tol))
                & ~memory.on_face,
                stuck=memory.idle_steps >= 6,
            )
            return after, memory, evidence

        point = problem.evaluate(weights, careful=True)
        # Starting high keeps rounding errors out of the weights of redundant features.
        memory = _Memory.at(point, least_ridge if self.hessian == "cg" else problem.eps**0.5)
        return point, memory, Evidence(jnp.zeros_like(weights), finished=False), step

    def _by_matrix(self, problem: Standard) -> Callable[[Point, Array, Array], jax.Array]:
        def solve(point: Point, gap: Array, ridge: Array) -> jax.Array:
            if self.hessian == "exact":
                added = problem.constraints.variance + ridge
                return direct_direction(
                    problem, point, gap, problem.covariance(point.probs) + jnp.diag(added)
                )
            with jax.default_matmul_precision("highest"):
                hessian = -jax.hessian(problem.dual)(point.weights)
                gradient = jax.grad(problem.dual)(point.weights)
            # Ψ may have a kink where a weight is zero.
            gap = jnp.where((point.weights == 0) | (gap == 0), gap, gradient)
            return direct_direction(problem, point, gap, hessian + jnp.diag(ridge))

        return solve


def by_cg(
    problem: Standard, tol: Array, shortcut: bool
) -> Callable[[Point, Array, Array], jax.Array]:
    approximate = preconditioner(problem)
    limit = min(20 + 2 * problem.features.size, 250 if shortcut else 2000)

    def solve(point: Point, gap: Array, ridge: Array) -> jax.Array:
        added = problem.constraints.variance + ridge
        added = jnp.where(added + point.variance > 0, added, 1)
        restricted = approximate(point.probs, point.variance, added)
        # Solve more exactly as the optimum nears. A shortcut needs only to reach the tolerance; a
        # step that gives a verdict must also find the flat direction that a face would leave.
        enough = 0.5 * tol / point.residual if shortcut else 0
        accuracy = jnp.maximum(point.residual**0.5, enough).clip(1e-3, 0.4)

        def product(vector: Array) -> jax.Array:
            return problem.covariance_product(point.probs, vector, not shortcut) + added * vector

        def on(rhs: Array, free: Array) -> jax.Array:
            return linear.conjugate_gradients(
                lambda vector: product(vector) * free, restricted(free), rhs * free, accuracy, limit
            )[0]

        if problem.constraints.upper is None:
            return on(gap, jnp.ones(len(gap), bool))
        return linear.step_within_orthant(
            on,
            product,
            point.weights,
            gap,
            problem.constraints.has_kink,
            rounds=10,
        )

    return solve
