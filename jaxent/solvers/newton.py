"""Newton's step. `docs/architecture.md` derives it.

Each iteration expands the model at one trial point and makes one linear solve. If Ψ did not rise
enough, the next iteration tries a shorter step; there is no other line search.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, either, replaced_if
from jaxent.models.base import Effort, Expansion
from jaxent.problem import Problem
from jaxent.solvers import linear
from jaxent.solvers.aim import Aim, Request, System, system_at, take_aim
from jaxent.solvers.control import FIRST_TRUST, Control
from jaxent.solvers.loop import Evidence, Method, Search, Step
from jaxent.solvers.scaled import TINY, ScaledProblem
from jaxent.solvers.secants import Secants
from jaxent.solvers.stopping import Tolerance
from jaxent.solvers.trial import NO_FACE, ON_FACE, Direction, Trial

MAX_HESSIAN = 8192

_FIRST_RIDGE = 1e-10, 1e-5  # the least and the most, as shares of each variance
_MOST_RIDGE = 1e-4  # a covariance that needs more to be factored is not semidefinite
_MOST_IDLE = 16  # accepted steps in a row that bring nothing
_DRAFTED = 5e-5  # a slope from which one more step ends a draft
_HOPELESS = 1e3  # a slope that says the targets are far out, or out of reach
_MOST_ROUGH, _MOST_INEXACT = 12, 60  # rough steps with a matrix, and with conjugate gradients
_RENEWAL = 8  # secants, after which the variances are found again
_SHORTEST = 1e-8  # of a direction; if less of it does not raise Ψ, the secants have misled
_MOST_KEPT = 256  # weights whose covariance is carried from step to step


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton(Method):
    """Damped Newton's method: the default solver, and the one that takes bounds and `l1`.

    Args:
        hessian: How each step is solved. `"auto"` chooses by size between `"exact"`, which forms
            and factors the covariance of the features, and `"cg"`, which is preconditioned
            conjugate gradients with no matrix. `"autodiff"` forms it by differentiating the
            log-partition function, and uses no fast path. A matrix is refused beyond 8,192 weights.
            `"lbfgs"`, which large chains get, learns it from the last steps. Conjugate gradients
            finish what that leaves unsettled, and solve families and small tables alone.
    """

    hessian: Literal["auto", "exact", "cg", "lbfgs", "autodiff"] = "auto"
    first_notes = Direction(), Control()

    def __post_init__(self) -> None:
        if self.hessian not in ("auto", "exact", "cg", "lbfgs", "autodiff"):
            raise ValueError(
                f"hessian must be auto, exact, cg, lbfgs or autodiff, not {self.hessian!r}."
            )

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return 10_000 if self.takes_many_steps else 2000

    @property
    def takes_many_steps(self) -> bool:
        return self.hessian == "lbfgs"

    def chosen_for(self, problem: Problem) -> Newton:
        return Newton("lbfgs") if self.hessian == "auto" and problem.prefers_secants else self

    def uses_matrix(self, problem: ScaledProblem) -> bool:
        if self.hessian in ("exact", "autodiff") and problem.size > MAX_HESSIAN:
            raise ValueError(
                f"A Hessian for {problem.size} weights is too large (the limit is "
                f"{MAX_HESSIAN}). Use Newton(), which then works without one."
            )
        if self.hessian == "auto":
            return problem.model.prefers_matrix(problem.size)
        return self.hessian not in ("cg", "lbfgs")

    def prepared(self, problem: ScaledProblem, shared: bool) -> ScaledProblem:
        if self.hessian == "autodiff":
            return dataclasses.replace(problem, model=problem.model.by_autodiff())
        if self.hessian == "lbfgs":
            return dataclasses.replace(problem, model=problem.model.for_secants())
        model = problem.model.prepared(self.uses_matrix(problem), shared)
        return dataclasses.replace(problem, model=model)

    def blank_memory(self, size: int) -> Secants | np.ndarray | None:
        if self.hessian == "lbfgs":
            return Secants.blank(size)
        return np.zeros((size, size)) if size <= _MOST_KEPT else None

    def first_memory(self, problem: ScaledProblem, weights: Array) -> Secants | None:
        return Secants.blank(problem.size) if self.hessian == "lbfgs" else None

    def stepper(self, problem: ScaledProblem, tol: Array | None) -> Step:
        return NewtonStep(problem, tol, self.uses_matrix(problem), self.hessian == "lbfgs")

    def work(self, problem: ScaledProblem) -> float:
        if self.uses_matrix(problem):
            return problem.model.work * (2 + problem.size / 16) + problem.size**3 / 16
        return 4 * problem.model.work


class NewtonStep:
    def __init__(
        self, problem: ScaledProblem, tol: Array | None, matrix: bool, secants: bool
    ) -> None:
        self.problem, self.matrix = problem, matrix
        self.secants = secants and problem.model.has_rough_pass
        self.tolerance = Tolerance(problem, tol, matrix, self.secants)
        self.solve = (linear.by_matrix if matrix else linear.by_products)(problem)
        rounding = problem.model.eps * (2 + problem.size**0.5 * matrix)
        # Redundant features whose targets disagree by `tol` then drift by about one in a step.
        self.first_ridge = jnp.clip(jnp.maximum(self.tolerance.finest, rounding), *_FIRST_RIDGE)
        self.least_damping = rounding / self.first_ridge

    def __call__(self, search: Search, effort: Effort) -> tuple[Search, Evidence]:
        problem, tolerance, (last, control) = self.problem, self.tolerance, search.notes
        learns = self.secants and effort.rough

        # Take the step, and judge it.
        at = self._at_trial_point(search, control, effort)
        now = problem.optimality(at)
        allowed = tolerance.allowed(now)
        trial = Trial.of(problem, search, last, control.length, control.face, at, now, allowed)

        # Aim anew from there.
        ridge = control.damping * self.first_ridge
        least_damping = jnp.maximum(control.needed, self.least_damping)
        request = Request(
            ridge=ridge,
            undamped=control.damping <= least_damping,
            forcing=tolerance.forcing(now, allowed),
            allowed=allowed,
            tol=tolerance.tol,
            bounded=tolerance.bounded,
            rough=effort.rough,
        )
        system = system_at(problem, at, now, trial, request)
        vector, search = self._direction(search, at, trial, system, request, learns)
        aim = take_aim(problem, self.solve, at, now, trial, request, system, vector)

        # Move there, or stay and try something else.
        factored = (aim.slope >= 0) & (aim.slope < jnp.inf)
        accepted, retry = trial.rose & factored, trial.rose & ~factored & (ridge < _MOST_RIDGE)
        # A direction that drains outcomes is the certificate of the face that it leads to.
        drained = accepted & trial.drained & (control.face < ON_FACE)
        certificate = jnp.where(drained, search.direction, search.certificate)
        stayed = search._replace(
            certificate=jnp.where(aim.refuted, aim.certificate, certificate),
            notes=(last, control.after_failure(last, trial, retry)),
        )
        # A draft's last step needs no check, as the next pass evaluates it anyway.
        drafted = not self.secants and effort.draft & accepted & (aim.slope < _DRAFTED)
        kept = {"memory": at.covariance} if self._remembers(search) else {}
        after = replaced_if(
            accepted,
            stayed,
            weights=at.weights + jnp.where(drafted, aim.vector, 0),
            direction=aim.vector,
            mean=at.mean,
            variance=at.variance,
            dual=now.dual,
            residual=now.residual,
            notes=(aim.direction, control.after_success(last, trial, aim, least_damping)),
            **kept,
        )

        # Look for a verdict.
        control = after.notes[1]
        idle = control.idle_steps >= _MOST_IDLE
        ended = accepted & tolerance.is_reached(trial, last, aim, effort.rough, idle)
        on_face = trial.face == ON_FACE
        if self.secants:
            close, hopeless, marked = tolerance.by_secants(now, trial, after.memory, effort.draft)
            after, drafted = after._replace(memory=marked), accepted & close
            ended = drafted | jnp.where(learns, False, ended)
            on_face = jnp.where(learns, False, on_face)
            unusual = hopeless | (~accepted & (control.length < _SHORTEST))
        else:
            unusual = self._is_unusual(search.steps, control, last, trial, aim, accepted)
        return after, Evidence(
            solved=jnp.where(effort.draft, drafted, ended & aim.sharp),
            refuted=aim.refuted,
            stuck=ended | idle | (control.trust < TINY) | (effort.rough & unusual),
            invalid=trial.is_start & ~accepted & ~retry,
            on_face=on_face,
        )

    def _direction(
        self,
        search: Search,
        at: Expansion,
        trial: Trial,
        system: System,
        asked: Request,
        learns: Array,
    ) -> tuple[Array, Search]:
        def solved() -> tuple[Array, Any]:
            return self.solve(at, system.gap, system.ridge, asked.forcing, asked.rough), secants

        def learnt() -> tuple[Array, Secants]:
            move = at.weights - search.weights
            fall = at.mean - search.mean + self.problem.constraints.variance * move
            step = move, fall, trial.rose & ~trial.is_start
            return secants.aimed(self.problem, at, system.gap, step)

        secants = search.memory
        vector, memory = either(learns, learnt, solved)
        return vector, search._replace(memory=memory)

    def _remembers(self, search: Search) -> bool:
        return self.matrix and self.problem.model.has_rough_pass and search.memory is not None

    def _at_trial_point(self, search: Search, control: Control, effort: Effort) -> Expansion:
        weights = search.weights + control.length * search.direction
        crossed = self.problem.constraints.has_kink & (weights * search.weights < 0)
        if self._remembers(search):
            reuse = effort.rough & (control.reuse > 0)
            effort = effort._replace(reuse=reuse, covariance=search.memory)
        elif self.secants and effort.rough is not False:
            count = search.memory.count  # the variances change fastest at first
            stale = (count < _RENEWAL / 2) | (count % _RENEWAL == 0)
            effort = effort._replace(reuse=effort.rough & ~stale, variance=search.variance)
        return self.problem.model.expand(jnp.where(crossed, 0, weights), self.matrix, effort)

    def _is_unusual(
        self, steps: Array, control: Control, last: Direction, trial: Trial, aim: Aim, moved: Array
    ) -> Array:
        """Whether rough passes should leave this problem to exact ones."""
        slow = steps + 1 >= (_MOST_ROUGH if self.matrix else _MOST_INEXACT)
        near_face = (trial.face > NO_FACE) & ~self.tolerance.bounded
        receding = aim.slope > jnp.clip(4 * last.slope, FIRST_TRUST, _HOPELESS)
        return slow | (control.idle_steps >= 2) | near_face | (self.matrix & moved & receding)
