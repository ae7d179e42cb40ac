"""Damped Newton's method, and what its steps reveal about faces and infeasibility."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot, pytree, row_sums
from jaxent.features.dense import Dense
from jaxent.solvers import linear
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


def prefers_matrix(problem: Standard) -> bool:
    """Whether forming the Hessian is cheaper than the products that conjugate gradients need."""
    size, cost = problem.features.size, problem.features.size * problem.features.work
    if isinstance(problem.features, Dense):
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


@pytree
class _Memory:
    ridge: Array
    least_curvature: Array
    least_residual: Array
    idle_steps: Array
    best_dual: Array
    skew: Array
    on_face: Array
    recession: Array  # the direction in which the weights diverge, once on a face


@dataclasses.dataclass(frozen=True)
class Guarded(Method):
    """Newton's step with every safeguard."""

    hessian: str = "exact"

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        least_ridge = problem.eps * (1 if self.hessian == "cg" else 2 + problem.features.size**0.5)
        solve = (
            _by_cg(problem, tol, self.narrow) if self.hessian == "cg" else self._by_matrix(problem)
        )

        def step(point: Point, memory: _Memory) -> tuple[Point, _Memory, Evidence]:
            # A target that is met to rounding has nothing to ask if its feature cannot move.
            constant = (point.variance <= (4 * point.noise) ** 2) & (
                problem.constraints.variance == 0
            )
            gap = jnp.where(
                (constant | memory.on_face) & (jnp.abs(point.gap) <= point.allowance), 0, point.gap
            )
            ridge = memory.ridge * point.variance + point.least_curvature + (problem.eps * gap) ** 2
            direction = solve(point, gap, ridge)
            broken = ~jnp.isfinite(direction).all()
            direction = jnp.where(broken, 0, direction)
            line = _Line.along(problem, point, gap, direction)
            sign = linear.orthant(point.weights, gap, problem.constraints.has_kink)
            damped = jnp.sum(ridge * direction * direction)
            damping = damped / jnp.maximum(damped + line.curvature, jnp.finfo(gap.dtype).tiny)
            room = linear.room(point.weights, direction, sign).min()
            # Nearly collinear features differ by more than rounding, where redundant ones do not.
            distinct = line.curvature > (100 * problem.eps) ** 2 * dot(
                point.variance * direction, direction
            )
            clear_slope = (
                line.slope - 2 * line.rounding - dot(jnp.abs(direction), problem.offset_rounding)
            )
            unresolved = (
                (damping > 0.5) & distinct & (clear_slope > 3e-3 * jnp.sqrt(line.curvature))
            )
            longest = jnp.where((damping < 0.5) | unresolved, room, 1)
            fading = (line.skew < -0.05) & (
                line.rise < jnp.minimum(-line.skew, 1) * problem.eps**0.4
            )
            fading &= line.softness < line.curvature * problem.eps**0.4  # a penalty holds it back
            # The far tails of a density fade too, but only while likelier outcomes rise.
            level = line.rise <= 30 * (line.slope + line.rounding)
            level |= (line.faded_mass <= problem.eps**1.55) & (line.skew > -3)
            drained = fading & level & (line.faded_mass <= line.least_mass)
            # Rounding is about to swamp the Newton step, so finish the draining in one go.
            to_limit = jnp.log(line.faded_mass / problem.eps**1.65) / -line.skew
            length = jnp.where(
                drained, jnp.minimum(jnp.maximum(to_limit, 1), room), line.search(longest)
            )
            moved = point.weights + length * direction
            after = problem.evaluate(jnp.where(moved * sign < 0, 0, moved))

            progress = (
                (line.curvature < 0.8 * memory.least_curvature)
                | (after.residual < 0.8 * memory.least_residual)
                | ((length * clear_slope > 100 * problem.eps) & (after.dual > memory.best_dual))
            )
            # A step that mends the errors of a long draining step looks unskewed too.
            unskewed = (jnp.abs(line.skew) < 0.05) & (memory.skew > -0.5)
            refilling = ((line.skew > 1) | (line.curvature > problem.eps**0.5)) & (
                line.slope > 16 * line.rounding
            )
            on_face = drained | (memory.on_face & ~refilling)
            memory = _Memory(
                # Starting high keeps rounding errors out of the weights of redundant features.
                ridge=jnp.where(
                    broken, memory.ridge * 64, jnp.maximum(memory.ridge / 8, least_ridge)
                ),
                least_curvature=jnp.minimum(
                    memory.least_curvature, jnp.where(broken, jnp.inf, line.curvature)
                ),
                least_residual=jnp.minimum(memory.least_residual, after.residual),
                idle_steps=jnp.where(progress & ~broken, 0, memory.idle_steps + 1),
                best_dual=jnp.maximum(memory.best_dual, after.dual),
                skew=line.skew,
                on_face=on_face,
                recession=jnp.where(memory.on_face & on_face, memory.recession, direction),
            )
            error = jnp.sqrt(line.curvature) * (jnp.abs(line.skew) + damping + jnp.abs(1 - length))
            interior = unskewed & (error <= 10 * tol) & ~broken
            by_step, step_refutes = refutes(problem, point, direction, tol)
            by_weights, weights_refute = refutes(problem, point, point.weights, tol)
            evidence = Evidence(
                jnp.where(
                    step_refutes, by_step, jnp.where(weights_refute, by_weights, memory.recession)
                ),
                refuted=step_refutes | weights_refute,
                fading=fading | on_face,
                finished=interior | on_face,
                unresolved=unresolved & ~on_face,
                stuck=memory.idle_steps >= 6,
            )
            return after, memory, evidence

        point = problem.evaluate(weights)
        first_ridge = least_ridge if self.hessian == "cg" else problem.eps**0.5
        infinity = jnp.full_like(point.dual, jnp.inf)
        memory = _Memory(
            jnp.full_like(point.dual, first_ridge),
            infinity,
            infinity,
            jnp.int32(0),
            point.dual,
            jnp.zeros_like(infinity),
            jnp.array(False),
            weights,
        )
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
            gap = jnp.where(
                (point.weights == 0) | (gap == 0), gap, gradient
            )  # Ψ may have a kink at 0
            return direct_direction(problem, point, gap, hessian + jnp.diag(ridge))

        return solve


@dataclasses.dataclass(frozen=True)
class SinglePrecisionCG(Guarded):
    """Goes as far as float32 can, at half the cost. The next method checks it in float64."""

    budget: int | None = 40
    hessian: str = "cg"
    narrow: bool = True


def _by_cg(
    problem: Standard, tol: Array, shortcut: bool
) -> Callable[[Point, Array, Array], jax.Array]:
    approximate = preconditioner(problem)
    limit = min(20 + 2 * problem.features.size, 250 if shortcut else 2000)

    def solve(point: Point, gap: Array, ridge: Array) -> jax.Array:
        added = problem.constraints.variance + ridge
        added = jnp.where(added + point.variance > 0, added, 1)
        restricted = approximate(point.probs, point.variance, added)
        # Solve more exactly as the optimum nears, but no more so than the tolerance needs.
        accuracy = jnp.maximum(point.residual**0.5, 0.3 * tol / point.residual).clip(1e-3, 0.4)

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


@pytree
class _Line:
    """The dual along a direction d, in terms of the change s that d makes to the centred scores.

    Attributes:
        curvature: E[s²] + Σ v·d².
        skew: E[s³] over the curvature. It tends to zero at an interior optimum, and stays near
            −1 on the way to a face, where each step drains the same outcomes.
        rise: Σ p̃(x)·max s, which tends to zero on the way to a face.
        rounding: The rounding error of `slope`.
    """

    shares: Array
    log_probs: Array
    probs: Array
    change: Array
    slope: Array
    softness: Array
    curvature: Array
    skew: Array
    rise: Array
    rounding: Array

    @classmethod
    def along(cls, problem: Standard, point: Point, gap: Array, direction: Array) -> "_Line":
        log_probs, probs = point.log_probs, point.probs
        change = problem.centred_scores(probs, direction)
        change = jnp.where((log_probs == -jnp.inf) | (problem.shares[:, None] == 0), 0, change)
        squares = problem.shares[:, None] * probs * change * change
        softness = jnp.sum(problem.constraints.variance * direction * direction)
        curvature = squares.sum() + softness
        skew = jnp.sum(squares / jnp.where(curvature > 0, curvature, 1) * change)
        rise = jnp.sum(problem.shares * change.max(1))
        slope, rounding = dot(direction, gap), dot(jnp.abs(direction), point.noise)
        return cls(
            problem.shares,
            log_probs,
            probs,
            change,
            slope,
            softness,
            curvature,
            skew,
            rise,
            rounding,
        )

    @property
    def faded_mass(self) -> jax.Array:
        """The probability of the outcomes that are being drained."""
        return self.curvature / self.skew**2

    @property
    def least_mass(self) -> jax.Array:
        """The least faded mass that still stands clear of rounding."""
        eps = jnp.finfo(self.slope.dtype).eps
        return jnp.maximum(4 * eps**-0.14 * self.rounding / jnp.abs(self.skew), eps**1.55)

    def gain(self, length: Array) -> jax.Array:
        """Ψ(w + t·d) − Ψ(w), from terms that do not cancel."""
        x = length * self.change
        series = self.probs * x * x * (1 / 2 + x * (1 / 6 + x / 24))
        excess = jnp.where(
            jnp.abs(x) < 0.03, series, jnp.exp(self.log_probs + x) - self.probs * (1 + x)
        )
        loss = jnp.sum(self.shares * jnp.log1p(row_sums(excess)[:, 0]))
        return length * (self.slope - length * self.softness / 2) - loss

    def search(self, longest: Array) -> jax.Array:
        """Halve the step until it pays. If the full step pays better than forecast, double it."""
        # An outcome may rise until it cancels the slope, or by 8, but not until it swamps the rest.
        log_mass = self.log_probs + jnp.log(self.shares)[:, None]
        cancelling = jnp.log(self.slope / self.change) - log_mass
        headroom = jnp.minimum(jnp.maximum(cancelling, 8), 2 - log_mass) / self.change
        cap = jnp.where(self.change > 0, headroom, jnp.inf).min()
        cap = jnp.minimum(cap, jnp.where(self.skew < 0, -8 / self.skew, jnp.inf))
        # Draining past rounding level would wipe out the evidence of a face.
        visible = jnp.log(self.faded_mass / self.least_mass) / -self.skew
        longest = jnp.minimum(
            longest,
            jnp.where(self.skew < -0.05, jnp.maximum(visible, 1), 4 * self.slope / self.curvature),
        )
        longest = jnp.minimum(longest, cap)

        def attempt(state: tuple) -> tuple:
            length, best, best_gain, tries, _ = state
            gain = self.gain(length)
            better = (gain > best_gain) & (gain > 0.01 * jnp.minimum(length, 1) * self.slope)
            longer = better & (length < longest) & (tries >= 0) & (gain > 0.57 * self.slope)
            shorter = ~better & (best == 0) & (tries > -40)
            following = jnp.where(longer, jnp.minimum(2 * length, longest), length / 2)
            best, best_gain = jnp.where(better, length, best), jnp.where(better, gain, best_gain)
            return following, best, best_gain, tries - shorter, longer | shorter

        zero = jnp.zeros_like(self.slope)
        state = (jnp.minimum(longest, 1), zero, zero, jnp.int32(0), self.slope > 0)
        return jax.lax.while_loop(lambda state: state[4], attempt, state)[1]
