"""What a step has shown, once its end is evaluated: whether Ψ rose, and whether a face is near."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxent._arrays import Array, totals
from jaxent.models.base import Expansion
from jaxent.solvers.loop import Search
from jaxent.solvers.scaled import Optimality, ScaledProblem

NO_FACE, NEAR_FACE, ON_FACE = 0, 1, 2
MOST_LEFT = 2e-5  # the most that rounded targets may excuse of a probability that should vanish

_ENOUGH_GAIN = 0.1  # of what the slope forecasts; a full step on a quadratic gains 0.5
_DRAINING = 0.8  # of the forecast fall in the slope; a full step towards a face gives 1 − 1/e
_SUSPECT_MASS = 1e-6  # a probability that is still draining at this size may be on its way to zero
_NEGLIGIBLE_MASS = 1e-20  # and at this size counts as zero
_MARGIN = 1e3  # of safety, where an estimate gives only the order of magnitude


class Direction(NamedTuple):
    """What is known of a Newton direction d at the point where it starts.

    Attributes:
        slope: d·∇Ψ. Its root is the distance to the optimum, in the scores' root mean square.
        curvature: −d·∇²Ψ·d, which is the slope less what the ridge took.
        mean: d·E f.
        margin: That of d as a certificate.
    """

    slope: Array = math.inf
    curvature: Array = math.inf
    mean: Array = 0.0
    margin: Array = math.inf


class Trial(NamedTuple):
    """The outcome of a step along a direction.

    Attributes:
        is_start: There was no step, and the first weights were only evaluated.
        gain: In Ψ, with a rounding error of `gain_noise`.
        rose: Ψ is finite and rose enough.
        met: Every gap is within what is allowed.
        as_forecast: It was a full step, and Ψ was all but quadratic along it.
        drained: It lowered some outcomes, as a step towards a face does, and raised none.
        face: `NO_FACE`; `NEAR_FACE` if a small probability is draining; or `ON_FACE`.
    """

    is_start: Array
    gain: Array
    gain_noise: Array
    rose: Array
    met: Array
    as_forecast: Array
    drained: Array
    face: Array

    @classmethod
    def of(
        cls,
        problem: ScaledProblem,
        search: Search,
        last: Direction,
        length: Array,
        face: Array,
        at: Expansion,
        now: Optimality,
        allowed: Array,
    ) -> Trial:
        d, penalty = search.direction, problem.constraints.variance
        first, gain = search.dual == -jnp.inf, now.dual - search.dual
        mean, softness, soft_part, noise, allowance, faults, misses = totals(
            d * at.mean,
            penalty * d**2,
            jnp.where(penalty == 0, 0, d * now.spread) ** 2,
            jnp.abs(d) * (now.noise + now.score_noise * now.spread),
            jnp.abs(d) * now.allowance,
            ~(at.variance >= -4 * at.ridge) | jnp.isnan(now.gap),
            jnp.abs(now.gap) > allowed,
        )
        fall = mean - last.mean + length * softness  # of the slope, from one end to the other
        slope_left, hoped, doubt = last.slope - fall, length * last.slope, _MARGIN * now.dual_noise

        # Ψ is concave, so a slope that is still steep proves a rise. Where Ψ is lost in rounding,
        # the slopes at the two ends decide.
        rose = slope_left >= _ENOUGH_GAIN * last.slope
        rose |= gain > _ENOUGH_GAIN * hoped + now.dual_noise
        blind = (hoped < doubt) & (gain > -doubt)
        rose |= blind & (jnp.abs(slope_left) <= (1 - 2 * _ENOUGH_GAIN) * last.slope + 4 * noise)
        if not problem.model.is_convex:  # a step past a pole can land on finite values
            rose &= (gain <= hoped + doubt) & (gain >= length * slope_left - doubt)
        rose = (rose | first) & jnp.isfinite(now.dual) & (faults == 0)

        # Towards a face Ψ is c − m·exp(−t), and m is the curvature. However small m is, the slope
        # falls by less than forecast. Near an interior optimum the difference tends to zero.
        mass, forecast = last.curvature, length * last.curvature
        as_forecast = (length == 1) & (jnp.abs(fall - forecast) <= forecast / 10 + 4 * noise)
        draining = ~first & (fall < _DRAINING * forecast - 4 * noise) & (soft_part < mass / 100)
        if not problem.model.is_convex:  # autodiff may take m as E f² − (E f)², and lose it
            draining &= mass > 8 * problem.model.eps * last.mean**2
        # Far tails drain too, but only while likelier outcomes rise.
        unknown = last.margin == jnp.inf
        drained = draining & ((last.margin * jnp.abs(last.margin) <= mass) | unknown)
        proved = last.margin <= jnp.minimum(4 * allowance, MOST_LEFT)
        # Stop while the draining still stands clear of rounding: by 1,350, or by 24 in float32.
        vanished = mass <= problem.model.eps**-0.2 * noise + _NEGLIGIBLE_MASS
        # Rounded targets end the draining early, so the rest must be settling in step with m.
        excused = (mass <= 8 * allowance) & ((last.margin <= _MARGIN * mass) | unknown)
        reached = drained & (proved | ((vanished | excused) & (mass <= MOST_LEFT)))
        seen = jnp.where(
            reached, ON_FACE, jnp.where(drained & (mass < _SUSPECT_MASS), NEAR_FACE, NO_FACE)
        )
        # What looked like a face was none if there is again much to gain.
        face = jnp.maximum(seen, jnp.where(mass <= 2 * MOST_LEFT, face, NO_FACE))
        return cls(first, gain, now.dual_noise, rose, misses == 0, as_forecast, drained, face)
