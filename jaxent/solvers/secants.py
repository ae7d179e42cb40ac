"""Newton's direction by limited-memory BFGS: the last steps' secants stand in for the curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, cast_floats, dot
from jaxent.models.base import Expansion
from jaxent.solvers.linear import orthant
from jaxent.solvers.scaled import ScaledProblem

_FEWEST, _MOST = 8, 24  # secants; tripling them saves a tenth of the steps
_ROOM = 2**23  # numbers that the moves may take, so that reading them costs less than that
_FEWEST_STEPS = 80  # by which to judge a plateau
_BOLDNESS = 1.5  # times the usual stretch, whose steps stop a third short of the line's maximum


class Secants(NamedTuple):
    """Moves s and the falls y in the gradient along them, in float32 and scaled so that s·y = 1.

    Attributes:
        overlaps: sᵢ·yⱼ, wherever i is the older.
        count: How many there have been. They take the rows in turn.
        stretch: What the preconditioner is multiplied by, to fit the last.
        mark: Ψ and the count, when Ψ last rose by enough to matter.
    """

    moves: Array
    falls: Array
    overlaps: Array
    count: Array
    stretch: Array
    mark: tuple[Array, Array]

    @classmethod
    def blank(cls, size: int) -> Secants:
        rows = min(max(_ROOM // size, _FEWEST), _MOST)
        moves, falls = (jnp.zeros((rows, size), np.float32) for _ in range(2))
        overlaps, zero = np.zeros((rows, rows), np.float32), np.zeros(())
        return cls(moves, falls, overlaps, zero, np.ones((), np.float32), (zero - np.inf, zero))

    def marked(self, dual: Array, notable: Array) -> Secants:
        """With a new mark, if Ψ has risen notably since the last. A negative amount resets it."""
        rose = (notable < 0) | (dual > self.mark[0] + notable)
        level, since = (
            jnp.where(rose, dual, self.mark[0]),
            jnp.where(rose, self.count, self.mark[1]),
        )
        return self._replace(mark=(level, since))

    def are_still(self, share: Array) -> Array:
        """Whether the mark has stood for this share of the steps."""
        return self.count - self.mark[1] >= share * jnp.maximum(self.count, _FEWEST_STEPS)

    def aimed(
        self, problem: ScaledProblem, at: Expansion, gap: Array, step: tuple
    ) -> tuple[jax.Array, Secants]:
        """The direction, once the `step` that led here is learnt: its move, fall and success."""
        model, constraints, (move, fall, taken) = problem.model, problem.constraints, step
        sign = orthant(at.weights, gap, constraints.has_kink)
        free = True if constraints.upper is None else ~constraints.has_kink | (sign != 0)
        # With no `l2`, a weight whose variance has faded would swamp the direction.
        added = jnp.where(constraints.variance > 0, constraints.variance, model.least_share / 4)
        floats = move, fall, gap, constraints.variance, added + 1e-30
        move, fall, gradient, penalty, added = cast_floats(floats, np.float32)
        inverse = (model.narrowed() or model).preconditioner(penalty)
        precondition = inverse(model.narrowed_expansion(at), added, free)

        curvature, spread = dot(move, fall), dot(fall, precondition(fall))
        usable = taken & (curvature > 0) & (spread > 0) & jnp.isfinite(curvature / spread)
        stretch = jnp.where(usable, _BOLDNESS * curvature / spread, self.stretch)
        row = (self.count % len(self.moves)).astype(np.int32)
        move, fall = (jnp.where(usable, x * jax.lax.rsqrt(curvature), 0) for x in (move, fall))
        moves, falls = self.moves.at[row].set(move), self.falls.at[row].set(fall)
        age = (row - np.arange(len(moves), dtype=np.int32)) % len(moves)
        overlaps = jnp.where(age == 0, dot(moves, fall)[:, None], self.overlaps)

        # The two loops of L-BFGS are triangular systems in the overlaps.
        older = jnp.where(age[:, None] > age, overlaps, 0)
        first = _unit_solve(older, dot(moves, gradient))
        guess = stretch * precondition(gradient - dot(first, falls))
        second = _unit_solve(older.T, first - dot(falls, guess))
        direction = (guess + dot(second, moves)).astype(gap.dtype)
        if constraints.upper is not None:
            direction = _within_orthant(direction * free, at.weights, gap, sign)
        return direction, Secants(moves, falls, overlaps, self.count + usable, stretch, self.mark)


def _unit_solve(strict: Array, rhs: Array) -> jax.Array:
    """(I + N)⁻¹·rhs, for an N that is strictly triangular in some order of its rows."""
    return jax.lax.fori_loop(0, len(rhs), lambda _, x: rhs - (strict * x).sum(1), rhs)


def _within_orthant(direction: Array, weights: Array, gap: Array, sign: Array) -> jax.Array:
    """Stop each weight at zero. If that spoils the slope, move only those that add to it."""
    stopped = jnp.where((weights + direction) * sign < 0, -weights, direction)
    spoilt = dot(stopped, gap) < dot(direction, gap) / 10
    return jnp.where(spoilt & (stopped * gap < 0), 0, stopped)
