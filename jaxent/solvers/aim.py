"""Newton's direction from a point, and what can be learnt of it before it is followed."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, either, totals
from jaxent.models.base import Expansion
from jaxent.solvers import linear
from jaxent.solvers.scaled import EPS, MOST_BLUR, TINY, Optimality, ScaledProblem
from jaxent.solvers.trial import NO_FACE, Direction, Trial

_CLEARLY = 1e4  # times what rounding could give, a curvature is beyond doubt
_MASKING = 1e3  # times below the most blur, it already masks a direction under the ridge
_SIGNIFICANT = 30  # a χ² that chance never gives, beyond one for each weight
_BARE = 1e-13  # of each variance, a ridge that only covers the covariance's own rounding


class Request(NamedTuple):
    """How a direction is to be found.

    Attributes:
        ridge: What to add to the covariance's diagonal, as a share of each variance.
        undamped: That ridge is as low as it can go.
        forcing: The relative error that an inexact solve may leave.
        allowed: How large each gap may stay.
        bounded: A small gap is proof enough, as in `Tolerance`.
    """

    ridge: Array
    undamped: Array
    forcing: Array
    allowed: Array
    tol: Array
    bounded: Array
    rough: Array


class Probe(NamedTuple):
    """What a pass along a direction shows. `curvature` and `margin` are as in `Direction`.

    Attributes:
        longest: The multiple of the direction beyond which a far tail would take over.
        refuted: Whether `certificate` proves the constraints infeasible.
    """

    curvature: Array
    margin: Array
    longest: Array
    certificate: Array
    refuted: Array


class Aim(NamedTuple):
    """A new direction. The fields not named here are as in `Direction` and `Probe`.

    Attributes:
        damped: The part of the slope that the ridge took.
        allowance: How much of the slope the rounding of the data could explain.
        lost: The slope is within the rounding of the arithmetic.
        distinct: The curvature is more than rounding could give to redundant features.
        leaves_miss: The ridge keeps more of the gap in place than is allowed.
        undamped: The ridge is as low as it can go.
        sharp: If the search ended here, its scores would be within `MOST_BLUR` of the optimum's.
    """

    slope: Array
    mean: Array
    curvature: Array
    margin: Array
    longest: Array
    certificate: Array
    refuted: Array
    vector: Array
    damped: Array
    allowance: Array
    lost: Array
    distinct: Array
    leaves_miss: Array
    undamped: Array
    sharp: Array

    @property
    def direction(self) -> Direction:
        return Direction(self.slope, self.curvature, self.mean, self.margin)

    @property
    def is_damped(self) -> Array:
        return self.damped > self.slope / 2


class System(NamedTuple):
    """(∇²A + V + ridge)·d = gap, whose solution is the direction. No ridge is less than `floor`."""

    gap: Array
    ridge: Array
    floor: Array


def system_at(
    problem: ScaledProblem, at: Expansion, now: Optimality, trial: Trial, asked: Request
) -> System:
    penalty = problem.constraints.variance
    # A feature that can no longer move is left alone if its target is met to rounding.
    constant = (at.variance <= now.allowance * at.magnitude / 4) & (penalty == 0)
    frozen = constant & (jnp.abs(now.gap) <= now.allowance)
    # Where no direction is needed, a gradient of zero costs conjugate gradients no products.
    gap = jnp.where(frozen | ~trial.rose | (trial.met & asked.bounded), 0, now.gap)
    floor = at.ridge + frozen * at.magnitude**2
    floor += (10 * now.noise) ** 2 + (EPS * gap) ** 2 + TINY  # where a variance has vanished
    return System(gap, floor + asked.ridge * at.variance, floor)


def take_aim(
    problem: ScaledProblem,
    solve: linear.Aimer,
    at: Expansion,
    now: Optimality,
    trial: Trial,
    asked: Request,
    system: System,
    vector: Array,
) -> Aim:
    """What is known of `vector`, which solves the system."""
    (gap, ridge, floor), penalty = system, problem.constraints.variance
    size = jnp.abs(vector)
    slope, damped, mean, softness, noise, allowance, excused, rounded = totals(
        vector * gap,
        ridge * vector**2,
        vector * at.mean,
        penalty * vector**2,
        size * now.noise,
        size * now.allowance,
        size * asked.allowed,
        problem.redundancy(at) * vector**2,
    )
    unknown = jnp.full_like(slope, jnp.inf)
    probe = either(
        asked.rough is True or asked.rough | asked.bounded,
        lambda: Probe(jnp.maximum(slope - damped, 0), unknown, unknown, vector, np.False_),
        lambda: _probe(problem, at, now, asked.tol, vector, slope, softness),
    )

    # Observed means are exact, so a real direction that stays under the ridge is a real miss.
    blur, buried = now.blur, (damped > slope / 2) & (trial.face == NO_FACE)
    if problem.from_data:
        real = buried & (probe.curvature > _CLEARLY * rounded)
        left = jnp.where(real, slope / jnp.sqrt(probe.curvature), 0)
        blur = jnp.where(asked.undamped, jnp.maximum(_MASKING * blur, left), blur)
    if (eps := problem.model.eps) > EPS:
        # In float32 arithmetic, the noise in the gap is a large error along a weak direction.
        flat = _CLEARLY * eps**2 * (vector**2 @ (at.variance + at.mean**2)) + 8 * eps * mean**2
        real = (probe.curvature > flat) & (trial.face == NO_FACE)
        blur = jnp.fmax(blur, jnp.where(real, (slope + noise / 4) / jnp.sqrt(probe.curvature), 0))
    if problem.samples is not None and asked.rough is not True:
        # One within float32's rounding is real too, if a score test says that it is no noise.
        tested = jnp.where(buried & trial.met & jnp.logical_not(asked.rough), gap, 0)
        score = tested @ solve(at, tested, floor + _BARE * at.variance, linear.FINEST, False)
        blur = jnp.where(score * problem.samples > _SIGNIFICANT + problem.size, jnp.inf, blur)
    return Aim(
        slope,
        mean,
        *probe,
        vector,
        damped,
        allowance,
        lost=slope <= 8 * noise + now.score_noise**2,
        distinct=probe.curvature > rounded,
        leaves_miss=damped > excused,
        undamped=asked.undamped,
        sharp=blur <= MOST_BLUR,
    )


def _probe(
    problem: ScaledProblem,
    at: Expansion,
    now: Optimality,
    tol: Array,
    vector: Array,
    slope: Array,
    softness: Array,
) -> Probe:
    variance, longest = problem.model.along(at, vector, slope)
    judge = functools.partial(problem.certificate, now=now, tol=tol)
    if problem.from_data:  # which cannot be refuted
        return Probe(variance + softness, judge(vector)[1], longest, vector, np.False_)
    # Weights that run away become a certificate too, often before the direction does.
    us, margins, refutes = jax.vmap(judge)(jnp.stack([vector, at.weights]))
    proof = jnp.where(refutes[0], us[0], us[1]), refutes[0] | refutes[1]
    return Probe(variance + softness, margins[0], longest, *proof)
