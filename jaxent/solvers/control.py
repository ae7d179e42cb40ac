"""How far Newton's next step goes, and how much its covariance is damped."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent.solvers.aim import Aim
from jaxent.solvers.trial import NO_FACE, ON_FACE, Direction, Trial

FIRST_TRUST = 4.0  # the mean square change in the scores that a first step may make

_SHED = 32  # by what the damping is divided: faster than a vanishing probability falls
_STIFFEN = 8  # and multiplied, if the covariance cannot be factored
_STRIDE = 4  # times as long as a short step that went well, the next may be
_WELL = 0.7  # of what it would on a quadratic, such a step gains
_SHORTER = 0.1, 0.5  # the least and the most of a rejected step to try next
_NEAR = 1e-5  # a slope below which the next step hardly changes the covariance


class Control(NamedTuple):
    """What one iteration hands to the next, beside the direction.

    Attributes:
        length: The multiple of the direction to try.
        trust: The square of the longest step to be trusted, in the units of a slope.
        damping: The ridge, as a multiple of the first one.
        needed: The least damping with which the covariance is known to factor.
        face: As in `Trial`.
        least_slope: The slope at the last step that brought something.
        idle_steps: How many have been accepted since.
        reuse: Whether the last covariance will serve again.
    """

    length: Array = 0.0
    trust: Array = FIRST_TRUST
    damping: Array = 1.0
    needed: Array = 0.0
    face: Array = float(NO_FACE)
    least_slope: Array = np.inf
    idle_steps: Array = 0.0
    reuse: Array = 0.0

    def after_success(
        self, last: Direction, trial: Trial, aim: Aim, least_damping: Array
    ) -> Control:
        # The ridge must go if it keeps a miss in place, or hides a direction that is more than the
        # rounding of redundant features. Whatever it does not hide shrinks from step to step.
        hidden = aim.distinct & (aim.curvature > last.curvature / 100) & (trial.face < ON_FACE)
        hampered = (aim.damped > aim.slope / 1000) & (aim.leaves_miss | hidden) & ~aim.lost
        damping = jnp.where(hampered, self.damping / _SHED, self.damping)

        forecast = self.length * last.slope * (1 - self.length / 2)
        went_well = (self.length < 1) & (trial.gain >= _WELL * forecast - trial.gain_noise)
        farther = jnp.where(went_well, (_STRIDE * self.length) ** 2 * last.slope, 0)
        trust = jnp.fmax(self.trust, farther)
        # With no damping left to shed, the true curvature says how far a hidden direction goes.
        stretched = hidden & hampered & aim.is_damped & aim.undamped
        curvature = jnp.where(stretched, aim.curvature, aim.slope)
        length = jnp.where(stretched, aim.slope / curvature, 1)

        progress = (trial.gain > trial.gain_noise / 10) | (aim.slope < 0.8 * self.least_slope)
        progress |= hampered & ~aim.undamped
        return self._replace(
            length=jnp.fmin(jnp.minimum(length, jnp.sqrt(trust / curvature)), aim.longest),
            trust=trust,
            damping=jnp.maximum(damping, least_damping),
            face=trial.face,
            least_slope=jnp.where(progress, aim.slope, self.least_slope),
            idle_steps=jnp.where(progress, 0, self.idle_steps + 1),
            reuse=(aim.slope < _NEAR) & (aim.slope < last.slope / 100),
        )

    def after_failure(self, last: Direction, trial: Trial, retry: Array) -> Control:
        """To `retry` a covariance that could not be factored, damp it more. Else go less far."""
        hoped = self.length * last.slope
        peak = jnp.where(hoped > trial.gain, hoped / (hoped - trial.gain) / 2, 0)  # of a parabola
        length = jnp.where(retry, 1, peak.clip(*_SHORTER)) * self.length
        damping = jnp.where(retry, _STIFFEN * self.damping, self.damping)
        return self._replace(
            length=length,
            trust=jnp.where(retry, self.trust, length**2 * last.slope),
            damping=damping,
            needed=jnp.where(retry, damping, self.needed),
            reuse=False,
        )
