"""Newton's step. `docs/architecture.md` derives it.

Each iteration expands the model at one trial point and makes one linear solve. If Ψ did not rise
enough, the next iteration tries a shorter step; there is no other line search.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, either, replaced_if, totals
from jaxent.models.base import Effort, Expansion
from jaxent.solvers import linear
from jaxent.solvers.loop import Evidence, Method, Search, Step
from jaxent.solvers.scaled import EPS, Optimality, ScaledProblem
from jaxent.solvers.stopping import Aim, Tolerance
from jaxent.solvers.trial import NO_FACE, ON_FACE, Direction, Trial

MAX_HESSIAN = 8192

_FIRST_TRUST = 4.0  # the mean square change in the scores that a first step may make
_MOST_RIDGE = 1e-4  # of each variance; a covariance that needs more is not semidefinite
_MOST_IDLE = 16  # accepted steps in a row that bring nothing
_NEAR = 1e-5  # a slope below which the next step hardly changes the covariance
_DRAFTED = 5e-5  # a slope from which one more step ends a draft
_HOPELESS = 1e3  # a slope that says the targets are far out, or out of reach
_MOST_ROUGH, _MOST_INEXACT = 12, 60  # rough steps with a matrix, and with conjugate gradients
_SHED = 32  # by what the damping is divided: faster than a vanishing probability falls
_CLEARLY = 1e4  # times what rounding could give, a curvature is beyond doubt
_SIGNIFICANT = 30  # a χ² that chance never gives, beyond one for each weight
_BARE = 1e-13  # of each variance, a ridge that only covers the covariance's own rounding
_MASKING = 1e3  # times below the most blur, it already masks a direction under the ridge
_MOST_KEPT = 256  # weights whose covariance is carried from step to step


class Control(NamedTuple):
    """What one iteration hands to the next, beside the direction.

    Attributes:
        length: The multiple of the direction to try.
        trust: The square of the longest step to be trusted, in the units of a slope.
        damping: The ridge, as a multiple of the first one.
        least_damping: What the covariance has needed to be factored.
        reuse: Whether the last covariance will serve again.
    """

    length: Array = 0.0
    trust: Array = _FIRST_TRUST
    damping: Array = 1.0
    least_damping: Array = 0.0
    face: Array = float(NO_FACE)
    least_slope: Array = np.inf
    idle_steps: Array = 0.0
    reuse: Array = 0.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton(Method):
    """Damped Newton's method: the default solver, and the one that takes bounds and `l1`.

    Args:
        hessian: How each step is solved. `"auto"` chooses by size between `"exact"`, which forms
            and factors the covariance of the features, and `"cg"`, which is preconditioned
            conjugate gradients with no matrix. `"autodiff"` forms it by differentiating the
            log-partition function, and uses no fast path. A matrix is refused beyond 8,192 weights.
    """

    hessian: Literal["auto", "exact", "cg", "autodiff"] = "auto"
    max_steps = 2000
    first_notes = Direction(), Control()

    def __post_init__(self) -> None:
        if self.hessian not in ("auto", "exact", "cg", "autodiff"):
            raise ValueError(f"hessian must be auto, exact, cg or autodiff, not {self.hessian!r}.")

    def uses_matrix(self, problem: ScaledProblem) -> bool:
        if self.hessian in ("exact", "autodiff") and problem.size > MAX_HESSIAN:
            raise ValueError(
                f"A Hessian for {problem.size} weights is too large (the limit is "
                f"{MAX_HESSIAN}). Use Newton(), which then works without one."
            )
        if self.hessian == "auto":
            return problem.model.prefers_matrix(problem.size)
        return self.hessian != "cg"

    def prepared(self, problem: ScaledProblem, shared: bool) -> ScaledProblem:
        if self.hessian == "autodiff":
            return dataclasses.replace(problem, model=problem.model.by_autodiff())
        model = problem.model.prepared(self.uses_matrix(problem), shared)
        return dataclasses.replace(problem, model=model)

    def blank_memory(self, size: int) -> np.ndarray | None:
        return np.zeros((size, size)) if size <= _MOST_KEPT else None

    def stepper(self, problem: ScaledProblem, tol: Array | None) -> Step:
        return NewtonStep(problem, tol, self.uses_matrix(problem))

    def work(self, problem: ScaledProblem) -> float:
        if self.uses_matrix(problem):
            return problem.model.work * (2 + problem.size / 16) + problem.size**3 / 16
        return 4 * problem.model.work


class NewtonStep:
    def __init__(self, problem: ScaledProblem, tol: Array | None, matrix: bool) -> None:
        self.problem, self.model, self.matrix = problem, problem.model, matrix
        self.penalty, self.tolerance = problem.constraints.variance, Tolerance(problem, tol, matrix)
        self.solve = (linear.by_matrix if matrix else linear.by_products)(problem)
        least = self.model.eps * (2 + problem.size**0.5 * matrix)
        # Redundant features whose targets disagree by `tol` then drift by about one in a step.
        self.first_ridge = jnp.clip(self.tolerance.finest, max(least, 1e-10), _MOST_RIDGE / 10)
        self.least_damping = least / self.first_ridge

    def __call__(self, search: Search, effort: Effort) -> tuple[Search, Evidence]:
        problem, first, (rough, draft, *_) = self.problem, search.dual == -jnp.inf, effort
        last, control = search.notes
        was_on_face = control.face == ON_FACE
        weights = search.weights + control.length * search.direction
        weights = jnp.where(
            problem.constraints.has_kink & (weights * search.weights < 0), 0, weights
        )
        remembers = self.matrix and self.model.has_rough_pass and search.memory is not None
        if remembers:
            effort = effort._replace(reuse=rough & (control.reuse > 0), covariance=search.memory)
        at = self.model.expand(weights, self.matrix, effort)
        now = problem.optimality(at)
        allowed = self.tolerance.allowed(now)
        trial = Trial.of(problem, search, last, control.length, control.face, at, now, allowed)

        aim, found, longest, certificate, refuted = self.aim(
            at, now, trial, allowed, control, rough
        )
        factored = (aim.slope >= 0) & (aim.slope < jnp.inf)
        accepted = trial.rose & factored
        retry = trial.rose & ~factored & (control.damping * self.first_ridge < _MOST_RIDGE)
        control = jax.tree.map(
            lambda ahead, back: jnp.where(accepted, ahead, back),
            self.after_success(control, last, trial, aim, longest, now),
            self.after_failure(control, last, trial, retry),
        )

        idle = control.idle_steps >= _MOST_IDLE
        ended = accepted & self.tolerance.is_reached(trial, last, aim, rough, first, idle)
        # Rough passes leave whatever is out of the ordinary to exact ones.
        unusual = (search.steps + 1 >= (_MOST_ROUGH if self.matrix else _MOST_INEXACT)) | (
            control.idle_steps >= 2
        )
        unusual |= (trial.face > NO_FACE) & ~self.tolerance.bounded
        receding = aim.slope > jnp.clip(4 * last.slope, _FIRST_TRUST, _HOPELESS)
        unusual |= self.matrix & accepted & receding
        evidence = Evidence(
            solved=jnp.where(draft, accepted & (aim.slope < _DRAFTED), ended & aim.is_sharp),
            refuted=refuted,
            stuck=ended | idle | (control.trust < 1e-290) | (rough & unusual),
            invalid=first & ~accepted & ~retry,
            on_face=trial.face == ON_FACE,
        )

        drained = accepted & trial.drained & ~was_on_face
        certificate = jnp.where(
            refuted, certificate, jnp.where(drained, search.direction, search.certificate)
        )
        search = search._replace(certificate=certificate, notes=(last, control))
        return replaced_if(
            accepted,
            search,
            # A draft's last step needs no check, as the next pass evaluates it anyway.
            weights=weights + jnp.where(draft & evidence.solved, aim.vector, 0),
            direction=aim.vector,
            mean=at.mean,
            variance=at.variance,
            dual=now.dual,
            residual=now.residual,
            notes=(found, control),
            memory=at.covariance if remembers else search.memory,
        ), evidence

    def aim(
        self,
        at: Expansion,
        now: Optimality,
        trial: Trial,
        allowed: Array,
        control: Control,
        rough: Array,
    ) -> tuple[Aim, Direction, Array, Array, Array]:
        """Newton's direction, how far it may be followed, and any proof of infeasibility."""
        problem, bounded = self.problem, self.tolerance.bounded
        # A feature that can no longer move is left alone if its target is met to rounding.
        constant = (at.variance <= now.allowance * at.magnitude / 4) & (self.penalty == 0)
        frozen = constant & (jnp.abs(now.gap) <= now.allowance)
        # A gradient of zero costs conjugate gradients no products.
        gap = jnp.where(frozen | ~trial.rose | (trial.met & bounded), 0, now.gap)
        floor = at.ridge + frozen * at.magnitude**2
        floor += (10 * now.noise) ** 2 + (EPS * gap) ** 2 + 1e-290  # where a variance has vanished
        ridge = floor + control.damping * self.first_ridge * at.variance
        forcing = self.tolerance.forcing(now, allowed)
        vector = self.solve(at, gap, ridge, forcing, rough)

        size, rounding = jnp.abs(vector), problem.redundancy(at)
        slope, damped, mean, softness, noise, allowance, excused, rounded = totals(
            vector * gap,
            ridge * vector**2,
            vector * at.mean,
            self.penalty * vector**2,
            size * now.noise,
            size * now.allowance,
            size * allowed,
            rounding * vector**2,
        )

        def probe() -> tuple[Array, ...]:
            variance, longest = self.model.along(at, vector, slope)
            judge = functools.partial(problem.certificate, now=now, tol=self.tolerance.tol)
            if problem.from_data:  # which cannot be refuted
                return variance + softness, judge(vector)[1], longest, vector, np.False_
            us, margins, refutes = jax.vmap(judge)(jnp.stack([vector, at.weights]))
            return (
                variance + softness,
                margins[0],
                longest,
                jnp.where(refutes[0], *us),
                refutes[0] | refutes[1],
            )

        def guess() -> tuple[Array, ...]:
            unknown = jnp.full_like(slope, jnp.inf)
            return jnp.maximum(slope - damped, 0), unknown, unknown, vector, np.False_

        curvature, margin, *rest = either(rough is True or rough | bounded, guess, probe)
        # Observed means are exact, so a real direction that stays under the ridge is a real miss.
        undamped = control.damping <= jnp.maximum(control.least_damping, self.least_damping)
        no_face = trial.face == NO_FACE
        unreached = (damped > slope / 2) & (curvature > _CLEARLY * rounded)
        left = jnp.where(unreached & no_face, slope / jnp.sqrt(curvature), 0)
        blur = jnp.where(problem.from_data & undamped, jnp.maximum(_MASKING * now.blur, left), 0)
        if problem.samples is not None and rough is not True:
            # One within float32's rounding is real too, if a score test says that it is no noise.
            tested = jnp.where(trial.met & ~jnp.asarray(rough) & (damped > slope / 2), gap, 0)
            score = tested @ self.solve(at, tested, floor + _BARE * at.variance, 1e-3, False)
            real = no_face & (score * problem.samples > _SIGNIFICANT + problem.size)
            blur = jnp.where(real, jnp.inf, blur)
        aim = Aim(
            vector,
            slope,
            curvature,
            damped,
            margin,
            allowance,
            lost=slope <= 8 * noise + now.score_noise**2,
            distinct=curvature > rounded,
            leaves_miss=damped > excused,
            undamped=undamped,
            blur=jnp.maximum(blur, now.blur),
        )
        return aim, Direction(slope, curvature, mean, margin), *rest  # type: ignore[return-value]

    def after_success(
        self,
        control: Control,
        last: Direction,
        trial: Trial,
        aim: Aim,
        longest: Array,
        now: Optimality,
    ) -> Control:
        # The ridge must go if it keeps a miss in place, or hides a direction that is more than the
        # rounding of redundant features. Whatever it does not hide shrinks from step to step.
        hidden = aim.distinct & (aim.curvature > last.curvature / 100) & (trial.face < ON_FACE)
        hampered = (aim.damped > aim.slope / 1000) & (aim.leaves_miss | hidden) & ~aim.lost
        damping = jnp.where(hampered, control.damping / _SHED, control.damping)

        # A short step that gained most of what a quadratic would may be four times as long.
        forecast = control.length * last.slope * (1 - control.length / 2)
        trusted = (control.length < 1) & (trial.gain >= 0.7 * forecast - now.dual_noise)
        trust = jnp.fmax(
            control.trust, jnp.where(trusted, (4 * control.length) ** 2 * last.slope, 0)
        )
        # With no damping left to shed, the true curvature says how far a hidden direction goes.
        stretched = hidden & hampered & aim.is_damped & aim.undamped
        curvature = jnp.where(stretched, aim.curvature, aim.slope)
        length = jnp.where(stretched, aim.slope / curvature, 1)
        length = jnp.fmin(jnp.minimum(length, jnp.sqrt(trust / curvature)), longest)

        progress = (trial.gain > now.dual_noise / 10) | (aim.slope < 0.8 * control.least_slope)
        progress |= hampered & ~aim.undamped
        return Control(
            length,
            trust,
            jnp.maximum(damping, jnp.maximum(control.least_damping, self.least_damping)),
            control.least_damping,
            trial.face,
            jnp.where(progress, aim.slope, control.least_slope),
            jnp.where(progress, 0, control.idle_steps + 1),
            (aim.slope < _NEAR) & (aim.slope < last.slope / 100),
        )

    def after_failure(
        self, control: Control, last: Direction, trial: Trial, retry: Array
    ) -> Control:
        """If the covariance could not be factored, damp it more. Otherwise go less far."""
        hoped = control.length * last.slope
        # To the peak of the parabola through what is known, within limits.
        share = jnp.where(hoped > trial.gain, hoped / (hoped - trial.gain) / 2, 0).clip(0.1, 0.5)
        damping = jnp.where(retry, 8 * control.damping, control.damping)
        return control._replace(
            length=jnp.where(retry, 1, share) * control.length,
            trust=jnp.where(retry, control.trust, (share * control.length) ** 2 * last.slope),
            damping=damping,
            least_damping=jnp.where(retry, damping, control.least_damping),
            reuse=False,
        )
