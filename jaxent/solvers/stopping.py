"""When Newton's method has arrived. A small gradient is not enough if columns nearly repeat."""

import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent.solvers import linear
from jaxent.solvers.aim import Aim
from jaxent.solvers.loop import default_tol
from jaxent.solvers.scaled import MOST_BLUR, TINY, Optimality, ScaledProblem
from jaxent.solvers.secants import Secants
from jaxent.solvers.trial import MOST_LEFT, NO_FACE, ON_FACE, Direction, Trial

_SWAY = 1e-3  # over √N, the residual that leaves each of N contexts' probabilities within 1e-4
_FINEST, _LOOSEST = 1e-10, 1e-5  # the limits of such a residual
_DISTANCE = 1e-9  # the least that is asked; a slope's rounding hides less
_AIM = 0.2  # of the gaps allowed; a last solve that aims higher often needs another
_BEND = 30  # times its square, the residual that even an exact step may leave
_COARSEST = 0.4  # the relative error of a solve; a step with more gains little
_NOTHING = 1e-12  # a slope that moves no probability in its sixth digit
_OBJECTIVE = 1e-6  # the relative error in Ψ at which a large chain stops
_NOISY = 20  # times that, a gain which stands clear of a draft's rounding
_SLACK, _FAR = 0.05, 100  # times its `l1`: a gap that a plateau may leave, and one far from that
_MOST_SECANTS = 1000  # a few badly conditioned columns can drag them out


class Tolerance:
    """The stopping rule.

    Attributes:
        bounded: Whether the penalty bounds the error by the gradient, which spares a last solve.
        by_objective: Whether a small duality gap is enough.
        width: Each weight's `l1`, for steps by secants.
        finest: The least that `tol` may be tightened to.
        distance: That to the optimum which may be left, in the scores' root mean square.
    """

    def __init__(
        self, problem: ScaledProblem, tol: Array | None, matrix: bool, secants: bool
    ) -> None:
        model, self.penalty, self.matrix = problem.model, problem.constraints.variance, matrix
        trusts_gaps = model.is_large or secants
        self.bounded = model.is_strongly_concave(self.penalty) if trusts_gaps else np.False_
        self.tol = self.finest = default_tol(problem) if tol is None else tol
        self.is_loose = tol is None and model.is_large
        if self.is_loose:
            # An error in the scores' root mean square may all fall on the row that counts least.
            self.per_row = jnp.sqrt(model.least_share)
            self.least_curvature = 0 if matrix else model.least_curvature(self.penalty)
            self.tol = jnp.where(
                self.bounded, jnp.clip(_SWAY * self.per_row, _FINEST, _LOOSEST), self.tol
            )
            self.finest = jnp.where(self.bounded, _FINEST, self.finest)
        self.by_objective = self.is_loose and model.stops_by_objective
        lower, upper = problem.constraints.lower, problem.constraints.upper
        self.width = None if upper is None or not secants else (upper - lower) / 2
        # Conjugate gradients can underestimate the distance.
        self.distance = jnp.maximum(0 if tol is None else tol, _DISTANCE) / (1 if matrix else 10)

    def allowed(self, now: Optimality) -> Array:
        """How large each gap may be."""
        tolerated = self.tol * now.spread
        if self.is_loose:
            # Along columns that nearly repeat each other, the penalty may be all the curvature.
            least = self.penalty + self.least_curvature * now.spread**2
            guard = jnp.where(
                self.penalty > 0, MOST_BLUR / 2 * self.per_row * jnp.sqrt(least), jnp.inf
            )
            tolerated = jnp.clip(guard, self.finest * now.spread, tolerated)
        return tolerated + now.allowance + now.score_noise * now.spread

    def forcing(self, now: Optimality, allowed: Array) -> Array:
        """The relative error to leave in an inexact solve: less as the optimum nears."""
        if self.matrix:
            return 0
        # Below its noise, a gap holds only what redundant features can never take up.
        wanted = jnp.where(self.bounded, _AIM * allowed, now.noise + TINY)
        enough = 1 / (jnp.abs(now.gap) / wanted).max()
        useful = jnp.minimum(jnp.sqrt(now.residual), _BEND * now.residual)
        return jnp.fmax(useful, enough).clip(linear.FINEST, _COARSEST)

    def by_secants(
        self, now: Optimality, trial: Trial, secants: Secants, draft: Array
    ) -> tuple[Array, Array, Secants]:
        """Whether the search has arrived, whether it should leave the secants, and their new mark.

        Their slope is no evidence. With `l2` on every weight, the duality gap bounds the error in
        Ψ, which is all that a draft or a large chain needs. With `l1` alone, Ψ must have all but
        stopped rising, and every gap be small beside its `l1`. A plateau alone may hide a
        direction, but then none gains more than a small share of what it adds to the penalty.
        """
        enough = _OBJECTIVE * jnp.abs(now.dual) * jnp.where(draft, 0.9, 1)
        duality_gap = jnp.sum(now.gap**2 / jnp.where(now.gap == 0, 1, 2 * self.penalty))
        close, hopeless = duality_gap <= enough, secants.count >= _MOST_SECANTS
        notable = jnp.where(trial.is_start, -1, enough * jnp.where(draft, _NOISY, 0.5))
        secants = secants.marked(jnp.where(trial.rose, now.dual, -jnp.inf), notable)
        stopped = secants.are_still(1 / 4)
        if (width := self.width) is not None:
            # In units of its `l1`; a weight that has none must leave nothing to gain.
            slight = now.gap**2 <= 2 * self.penalty * enough / len(width)
            largest = jnp.where(slight, 0, jnp.abs(now.gap) / width).max()
            close |= ~self.bounded & stopped & (largest <= _SLACK)
            hopeless &= self.bounded | (largest > _FAR)
            stopped = secants.are_still(jnp.where(draft, 1 / 4, 1 / 2))
        close = (close & (draft | self.by_objective)) | (trial.met & self.bounded)
        return close, hopeless | (stopped & ~self.bounded), secants

    def is_reached(
        self, trial: Trial, last: Direction, aim: Aim, rough: Array, idle: Array
    ) -> Array:
        """The gaps are small, and there is a reason why further steps would change nothing."""
        near = aim.slope <= (self.distance * jnp.where(rough, 100, 1)) ** 2
        # Convergence is quadratic, and the ridge hides nothing.
        quadratic = near & trial.as_forecast & (trial.face == NO_FACE)
        quadratic &= (aim.slope <= last.slope / 100) & (aim.damped <= aim.slope / 100)
        # What is left is the rounding of the arithmetic.
        exhausted = aim.lost & (near | (aim.slope > last.slope / 4))
        # What is left lies along redundant features, or is the rounding of the data.
        undetermined = ~aim.distinct | (aim.undamped & (aim.slope <= 2 * aim.allowance))
        flat = aim.is_damped & (undetermined | (aim.slope**2 <= self.distance**2 * aim.curvature))
        # What is left is the last of a vanishing probability.
        left = jnp.clip(8 * jnp.maximum(aim.allowance, -aim.margin), _NOTHING, MOST_LEFT)
        at_limit = (trial.face == ON_FACE) & (aim.slope <= left)

        unusual = exhausted | flat | at_limit | (idle & (aim.slope <= _NOTHING))
        smooth = trial.as_forecast | (trial.is_start & ~aim.is_damped)
        ordinary = self.bounded | quadratic | (exhausted & smooth)
        return trial.met & jnp.where(rough, ordinary, ordinary | unusual)
