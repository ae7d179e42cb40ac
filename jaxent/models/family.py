"""The model of a log-partition function that the user wrote."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent.models.base import FULL_EFFORT, Effort, Expansion, Model
from jaxent.models.closure import Closure

_NUDGE = 2.0**-8  # standard deviations; its fourth power is far below float32's rounding
_MOST_NOISE = 3e-5  # likewise; a kink looks like noise too, and must not excuse a miss
_LEAST_COUNT = 100  # lets pass the rounding on a face, where a variance is all but gone


@pytree
class Family(Model):
    """An exponential family, known by its log-partition function alone."""

    function: Closure
    highest: Closure | None
    is_convex = False

    @property
    def eps(self) -> float:  # type: ignore[override]
        return self.function.program.eps

    @property
    def work(self) -> int:
        return 1 + self.function.work

    def log_partition(self, weights: Array) -> jax.Array:
        return self.function(weights)

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        at = super().expand(weights, matrix, effort)
        if self.eps <= Model.eps:  # any tolerance leaves room for float64 to cancel
            return at
        noise, variance = self._noise(at), jnp.abs(at.variance)
        excused = jnp.minimum(noise, _MOST_NOISE * jnp.sqrt(variance))
        # An error in a mean moves the scores of all the terms that A sums, each by its share.
        count = jnp.maximum((weights**2 * variance).sum(), _LEAST_COUNT)
        error = jnp.fmax(noise, self.eps * jnp.abs(at.mean) / 2)
        shift = error**2 / (count * variance + self.eps * at.mean**2 + error**2 + 1e-30)
        return dataclasses.replace(
            at,
            magnitude=jnp.fmax(at.magnitude, excused / self.eps),
            blur=jnp.sqrt(shift.sum()) + (0 if at.blur is None else at.blur),
        )

    def _noise(self, at: Expansion) -> jax.Array:
        """The rounding in ∇A, which fourth differences leave when the smooth part has gone.

        A mean may be the small difference of large terms, as a beta's ψ(a) − ψ(a + b) is.
        """
        weights, spread = at.weights, jnp.sqrt(jnp.abs(at.variance))
        step = _NUDGE * jnp.minimum(1 / spread, 1 + jnp.abs(weights)) / len(weights)
        points = weights + np.arange(-4.0, 4, dtype=weights.dtype)[:, None] * step
        means = jax.lax.map(jax.grad(self.log_partition), points)
        noise = jnp.abs(jnp.diff(means, 4, axis=0)).max(0) / 70**0.5  # the norm of 1, 4, 6, 4, 1
        return jax.lax.stop_gradient(jnp.where(jnp.isfinite(noise), noise, 0))

    def support(self, direction: Array) -> Array | None:
        return None if self.highest is None else self.highest(direction)
