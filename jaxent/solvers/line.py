"""The dual along a Newton direction: how far to go, and what the direction reveals."""

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot, pytree, row_sums
from jaxent.solvers.standard import Point, Standard


@pytree
class Line:
    """The dual along a direction d, in terms of the change s that d makes to the centred scores.

    Attributes:
        slope: d·∇Ψ.
        rounding: The rounding error of `slope`.
        clear_slope: What is left of it after that and the rounding of the targets.
        data_slope: `slope` again, summed from the observations' s, whose rounding errors average
            out where those of nearly equal moments do not. Zero without data.
        softness: Σ v·d².
        curvature: E[s²] + `softness`.
        length_squared: Σ Var f·d², which is what E[s²] would be for uncorrelated features.
        damping: The share of the curvature that the ridge added.
        skew: E[s³] over the curvature. It tends to zero at an interior optimum, and stays near
            −1 on the way to a face, where each step drains the same outcomes.
        rise: Σ p̃(x)·max s, which tends to zero on the way to a face.
    """

    shares: Array
    log_probs: Array
    probs: Array
    change: Array
    slope: Array
    rounding: Array
    clear_slope: Array
    data_slope: Array
    softness: Array
    curvature: Array
    length_squared: Array
    moves_hard_weights: Array
    damping: Array
    skew: Array
    rise: Array

    @classmethod
    def along(cls, problem: Standard, point: Point, gap: Array, ridge: Array, d: Array) -> "Line":
        shares = problem.shares[:, None]
        change = problem.centred_scores(point.probs, d)
        change = jnp.where((point.log_probs == -jnp.inf) | (shares == 0), 0, change)
        squares = shares * point.probs * change * change
        softness, damped = dot(problem.constraints.variance * d, d), dot(ridge * d, d)
        curvature = squares.sum() + softness
        slope, rounding = dot(d, gap), dot(jnp.abs(d), point.noise)
        data_slope: Array = 0
        if problem.joint is not None:
            data_slope = jnp.sum(problem.joint * change) + dot(d, point.gap - point.shortfall)
        return cls(
            problem.shares,
            point.log_probs,
            point.probs,
            change,
            slope,
            rounding,
            clear_slope=slope - 2 * rounding - dot(jnp.abs(d), problem.offset_rounding),
            data_slope=data_slope,
            softness=softness,
            curvature=curvature,
            length_squared=dot(point.variance * d, d),
            moves_hard_weights=((problem.constraints.variance == 0) & (d != 0)).any(),
            damping=damped / jnp.maximum(damped + curvature, jnp.finfo(gap.dtype).tiny),
            skew=jnp.sum(squares / jnp.where(curvature > 0, curvature, 1) * change),
            rise=jnp.sum(problem.shares * change.max(1)),
        )

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.slope.dtype).eps)

    @property
    def unresolved(self) -> jax.Array:
        """Whether the ridge hides a real gain, as between nearly collinear features.

        Those differ by more than rounding, where redundant ones do not.
        """
        distinct = self.curvature > (100 * self.eps) ** 2 * self.length_squared
        # The moments can round away a miss that moves the probabilities in their second digit.
        spread = self.curvature**0.5
        gains = (self.clear_slope > 3e-3 * spread) | (jnp.abs(self.data_slope) > 1e-2 * spread)
        return (self.damping > 0.5) & distinct & gains

    @property
    def fading(self) -> jax.Array:
        """Whether the step drains some outcomes, raises none, and meets no penalty."""
        small = self.eps**0.4
        one_sided = (self.skew < -0.05) & (self.rise < jnp.minimum(-self.skew, 1) * small)
        return one_sided & self.moves_hard_weights & (self.softness < self.curvature / 100)

    @property
    def reaches_face(self) -> jax.Array:
        """Whether the draining has gone as far as Newton's method can follow it."""
        # The far tails of a density fade too, but only while likelier outcomes rise.
        level = self.rise <= 30 * (self.slope + self.rounding)
        level |= (self.faded_mass <= self.eps**1.55) & (self.skew > -3)
        return self.fading & level & (self.faded_mass <= self.least_mass)

    @property
    def leaves_face(self) -> jax.Array:
        """Whether mass is coming back, or much is left to gain: a face seen before was none."""
        large = (self.skew > 1) | (self.curvature > self.eps**0.5)
        return large & (self.slope > 16 * self.rounding)

    @property
    def length_to_limit(self) -> jax.Array:
        """The step that leaves a negligible mass off the face."""
        return jnp.maximum(jnp.log(self.faded_mass / self.eps**1.65) / -self.skew, 1)

    @property
    def faded_mass(self) -> jax.Array:
        """The probability of the outcomes that are being drained."""
        return self.curvature / self.skew**2

    @property
    def least_mass(self) -> jax.Array:
        """The least faded mass that still stands clear of rounding."""
        eps = self.eps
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
