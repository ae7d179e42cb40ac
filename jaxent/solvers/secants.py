"""Newton's direction by limited-memory BFGS: the last steps' secants stand in for the curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot
from jaxent.models.base import Expansion
from jaxent.solvers.linear import orthant
from jaxent.solvers.scaled import ScaledProblem

_FEWEST, _MOST = 8, 24  # secants; tripling them saves a tenth of the steps
_ROOM = 2**23  # numbers that the moves may take, so that reading them costs less than that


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
        zero = np.zeros(())
        return cls(moves, falls, np.zeros((rows, rows)), zero, zero + 1, (zero - np.inf, zero))

    def aimed(
        self, problem: ScaledProblem, at: Expansion, gap: Array, ridge: Array, step: tuple
    ) -> tuple[jax.Array, Secants]:
        """The direction, once the `step` that led here is learnt: its move, fall and success."""
        constraints, (move, fall, taken) = problem.constraints, step
        sign = orthant(at.weights, gap, constraints.has_kink)
        free = True if constraints.upper is None else ~constraints.has_kink | (sign != 0)
        added = constraints.variance + ridge
        precondition = problem.model.preconditioner(constraints.variance)(at, added, free)

        curvature, spread = dot(move, fall), dot(fall, precondition(fall))
        usable = taken & (curvature > 0) & (spread > 0) & jnp.isfinite(curvature / spread)
        row = (self.count % len(self.moves)).astype(np.int32)
        moves, falls = (
            jax.lax.dynamic_update_index_in_dim(
                old, jnp.where(usable, new * jax.lax.rsqrt(curvature), 0).astype(old.dtype), row, 0
            )
            for old, new in ((self.moves, move), (self.falls, fall))
        )
        is_new = np.arange(len(moves), dtype=np.int32) == row
        overlaps = jnp.where(is_new, dot(moves, falls[row])[:, None], self.overlaps)
        stretch = jnp.where(usable, curvature / spread, self.stretch)

        # The two loops of L-BFGS are triangular systems in the overlaps.
        age = (row - np.arange(len(moves), dtype=np.int32)) % len(moves)
        older = jnp.where(age[:, None] > age, overlaps, 0)
        first = _unit_solve(older, _narrow_dot(moves, gap))
        guess = stretch * precondition(gap - _narrow_dot(first, falls))
        second = _unit_solve(older.T, first - _narrow_dot(falls, guess))
        direction = guess + _narrow_dot(second, moves)
        if constraints.upper is not None:
            direction = _within_orthant(direction * free, at.weights, gap, sign)
        return direction, Secants(moves, falls, overlaps, self.count + usable, stretch, self.mark)


def _narrow_dot(a: Array, b: Array) -> jax.Array:
    return dot(a.astype(np.float32), b.astype(np.float32)).astype(np.float64)


def _unit_solve(strict: Array, rhs: Array) -> jax.Array:
    """(I + N)⁻¹·rhs, for an N that is strictly triangular in some order of its rows."""
    return jax.lax.fori_loop(0, len(rhs), lambda _, x: rhs - (strict * x).sum(1), rhs)


def _within_orthant(direction: Array, weights: Array, gap: Array, sign: Array) -> jax.Array:
    """Stop each weight at zero. If that spoils the slope, move only those that add to it."""
    stopped = jnp.where((weights + direction) * sign < 0, -weights, direction)
    spoilt = dot(stopped, gap) < dot(direction, gap) / 10
    return jnp.where(spoilt & (stopped * gap < 0), 0, stopped)
