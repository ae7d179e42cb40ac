"""Generalised and improved iterative scaling.

With f#(x, y) = Σ |f_j|, Jensen's inequality bounds the gain of a step δ from below by a sum with
one term for each weight. Each term is largest where

    Σ p̃·P·f_j·exp(δ_j·sign(f_j)·f#) + v_j·(w_j + δ_j) = b_j,

so Ψ never falls. The bound still holds if f# is rounded up. GIS rounds it up to its maximum.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, either
from jaxent.models.base import Effort
from jaxent.solvers.loop import Evidence, Method, Search, Step, default_tol, judged_by_residual
from jaxent.solvers.scaled import ScaledProblem

# A target of zero asks for an infinite step; this is as much as a score may change instead.
_LARGEST_CHANGE = 30


@dataclasses.dataclass(frozen=True)
class _Scaling(Method):
    max_steps = 200_000

    def levels(self, size: int) -> int:
        """Into how many levels the sums of the features may be rounded."""
        return 1

    def work(self, problem: ScaledProblem) -> float:
        return (8 + self.levels(problem.size)) * problem.model.work

    def stepper(self, problem: ScaledProblem, tol: Array | None) -> Step:
        tol = default_tol(problem) if tol is None else tol
        return _ScalingStep(problem, tol, self.levels(problem.size))


class _ScalingStep:
    def __init__(self, problem: ScaledProblem, tol: Array, capacity: int) -> None:
        table: Any = problem.model
        self.problem, self.table, self.tol, ones = problem, table, tol, jnp.ones(problem.size)
        self.positive = table.features.entrywise(lambda f: jnp.maximum(f, 0))
        self.negative = table.features.entrywise(lambda f: jnp.maximum(-f, 0))
        below = self.negative.scores(ones)
        self.signed = below.max() > 0
        sums = (self.positive.scores(ones) + below).reshape(table.shape)
        live = (table.shares[:, None] > 0) & table.available
        self.levels, self.count, self.level_of = _levels(jnp.where(live, sums, 0).ravel(), capacity)

    def __call__(self, search: Search, effort: Effort) -> tuple[Search, Evidence]:
        problem, at = self.problem, self.table.expand(search.weights + search.direction, False)
        now, mass = problem.optimality(at), self.table.shares[:, None] * self.table.probs(at)

        def fill(i: Array, by_level: Array) -> jax.Array:
            part = jnp.where(self.level_of == i, mass.ravel(), 0)
            up = self.positive.moments(part)
            down = either(self.signed, lambda: self.negative.moments(part), lambda: 0 * up)
            both = jnp.stack([up, down])
            return by_level.at[i].set(jnp.where(now.gap > 0, both, both[::-1]))

        by_level = jnp.zeros((len(self.levels), 2, problem.size))
        by_level = jax.lax.fori_loop(0, self.count, fill, by_level)
        penalty = problem.constraints.variance
        length = _root(by_level, self.levels, self.count, penalty, jnp.abs(now.gap))
        change = jnp.where(jnp.abs(now.gap) > now.noise, jnp.sign(now.gap) * length, 0)
        stuck = (at.weights + change == at.weights).all()
        search = search._replace(direction=change)
        return judged_by_residual(problem, search, at, now, self.tol, stuck)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GIS(_Scaling):
    """Generalised iterative scaling (Darroch and Ratcliff, 1972).

    For non-negative features and no penalty the step is δ = log(b / E f) / C, where C is the
    largest sum of the features. Signed features, unequal sums, masks and `l2` are handled; bounds
    and `l1` are refused.
    """


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class IIS(_Scaling):
    """Improved iterative scaling (Della Pietra, Della Pietra and Lafferty, 1997).

    Like `GIS`, but each outcome counts with its own sum of features, which allows longer steps
    when the sums differ. Outcomes are grouped by that sum into at most 64 levels (fewer beyond
    65,536 weights); sums that lie between levels are rounded up.
    """

    def levels(self, size: int) -> int:
        return max(4, min(64, 2**22 // size))


def _levels(sums: Array, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Descending levels among the sums, their number, and the one that each sum rounds up to."""
    largest = jnp.where(sums.max() > 0, sums.max(), 1)
    ratio = jnp.minimum(
        (jnp.where(sums > 0, sums, largest).min() / largest) ** (1 / capacity), 0.99
    )

    ratio = jnp.where((largest <= capacity) & (sums % 1 == 0).all(), 1, ratio)  # all fit exactly

    def descend(level: Array, _: None) -> tuple[jax.Array, jax.Array]:
        return jnp.where(sums < level * ratio, sums, 0).max(), level

    levels = jax.lax.scan(descend, largest, length=capacity)[1]
    count = jnp.sum(levels > 0)
    return levels, count, jnp.minimum((levels >= sums[:, None]).sum(1), count) - 1


def _root(by_level: Array, levels: Array, count: Array, softness: Array, gap: Array) -> jax.Array:
    """For each weight, the x ≥ 0 with Σ_m A_m·(e^{mx} − 1) + B_m·(1 − e^{−mx}) + v·x = gap.

    Each iteration fits one exponential to the left side, which is exact for textbook GIS, and
    falls back on bisection.
    """
    cap = _LARGEST_CHANGE / levels[0]

    def refine(x: Array, low: Array, high: Array, at_zero: bool = False) -> tuple:
        def add(i: Array, totals: tuple) -> tuple:
            (growing, shrinking), m = by_level[i], levels[i]
            growth = 0 if at_zero else jnp.expm1(m * x)
            decay = 1 / (1 + growth)
            up, down = growing * (1 + growth), shrinking * decay
            terms = (growth * (growing + down), m * (up + down), m * m * (up - down))
            return jax.tree.map(jnp.add, totals, terms)

        value, slope, bend = jax.lax.fori_loop(
            0, count, add, (softness * x, softness, jnp.zeros_like(x))
        )
        miss = gap - value
        low, high = jnp.where(miss >= 0, x, low), jnp.where(miss < 0, x, high)
        newton = miss / slope
        z = newton * bend / slope
        guess = jnp.minimum(x + newton * jnp.where(jnp.abs(z) < 1e-6, 1, jnp.log1p(z) / z), cap)
        guess = jnp.where((z <= -1) | (slope == 0), cap, guess)
        guess = jnp.where(
            (guess >= low) & (guess < high), guess, (low + jnp.minimum(high, cap)) / 2
        )
        return guess, low, high, (jnp.abs(guess - x) > 1e-3 * guess).any()

    zeros = jnp.zeros_like(gap)
    state: tuple = (*refine(zeros, zeros, jnp.full_like(gap, jnp.inf), at_zero=True), 0)
    return jax.lax.while_loop(
        lambda state: state[3] & (state[4] < 50),
        lambda state: (*refine(state[0], state[1], state[2]), state[4] + 1),
        state,
    )[0]
