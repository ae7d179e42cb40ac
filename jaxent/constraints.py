"""What is asked of each moment: a lower bound, an upper bound and a variance."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent._float64 import joined


@pytree
class Constraints:
    """Bounds on the moments, soft where the variance is positive.

    Build them with `equal`, `between`, `at_least` and `at_most`. `upper` is None when every
    constraint is an equality, which lets solvers skip the handling of bounds.
    """

    lower: Array
    upper: Array | None
    variance: Array
    remainder: tuple[Array, Array | None] | None = None  # what the bounds lost in float32

    @property
    def ends(self) -> tuple[Array, Array]:
        """The lower and the upper bounds, which are the same for equalities."""
        return self.lower, self.lower if self.upper is None else self.upper

    @property
    def has_kink(self) -> jax.Array:
        """Where the dual has a kink at a weight of zero."""
        return jnp.zeros_like(self.lower, bool) if self.upper is None else self.lower < self.upper

    def bound(self, weights: Array, slack: Array = 0) -> jax.Array:
        """The bound that each weight presses on; for a zero weight, `slack` clipped to both."""
        if self.upper is None:
            return self.lower
        resting = jnp.where(
            slack <= self.lower, self.lower, jnp.where(slack >= self.upper, self.upper, slack)
        )
        return jnp.where(weights > 0, self.lower, jnp.where(weights < 0, self.upper, resting))

    def reward(self, weights: Array) -> jax.Array:
        """R(w) = Σ min(w·lower, w·upper) − ½ Σ v·w²."""
        return jnp.sum(weights * (self.bound(weights) - self.variance * weights / 2))

    def admissible(self, weights: Array) -> jax.Array:
        """The weights, less those that press on an infinite bound."""
        return (
            weights if self.upper is None else jnp.where(jnp.isinf(self.bound(weights)), 0, weights)
        )

    def shifted(self, amount: Array) -> Constraints:
        upper = None if self.upper is None else self.upper + amount
        return Constraints(self.lower + amount, upper, self.variance)

    def scaled(self, factor: Array) -> Constraints:
        """For features that are multiplied by `factor`."""
        # The largest float stands for an infinite variance, in any units.
        largest = jnp.finfo(self.variance.dtype).max
        variance = jnp.where(self.variance == largest, largest**0.9, self.variance * factor**2)
        upper = None if self.upper is None else self.upper * factor
        return Constraints(self.lower * factor, upper, variance)

    def widened(self) -> Constraints:
        below, above = self.remainder or (None, None)
        upper = None if self.upper is None else joined(self.upper, above)
        infinite = self.variance == jnp.finfo(self.variance.dtype).max
        variance = jnp.where(infinite, np.finfo(np.float64).max, joined(self.variance, None))
        return Constraints(joined(self.lower, below), upper, variance)


def _of_copies(*fields: Any) -> Constraints:
    """The caller may change an array, a list or a Series before the constraints are used."""
    fixed = (jax.Array, int, float, type(None))
    lower, upper, variance = (x if isinstance(x, fixed) else copy.deepcopy(x) for x in fields)
    return Constraints(lower, upper, variance)


def equal(b: Any, variance: Any = 0) -> Constraints:
    """E f = b. With a variance v the target is soft: a miss costs miss² / 2v.

    Every argument of a constraint is a scalar or has one entry per feature, which may be labelled.
    A list of constraints and plain numbers mixes kinds, feature by feature. An infinite variance
    switches a target off.

    >>> import jaxent
    >>> die = [[face, face**2] for face in range(1, 7)]
    >>> problem = jaxent.moment_problem(die, [jaxent.equal(3.5), jaxent.at_most(14)])
    >>> print(jaxent.solve(problem).moments.round(6))
    [ 3.5 14. ]
    """
    return _of_copies(b, None, variance)


def between(lower: Any, upper: Any, variance: Any = 0) -> Constraints:
    """lower ≤ E f ≤ upper. The weight is exactly zero unless a bound binds.

    `between(-inf, inf)` switches a feature off.
    """
    return _of_copies(lower, upper, variance)


def at_least(b: Any, variance: Any = 0) -> Constraints:
    """E f ≥ b, so that the weight is never negative."""
    return _of_copies(b, np.inf, variance)


def at_most(b: Any, variance: Any = 0) -> Constraints:
    """E f ≤ b, so that the weight is never positive."""
    return _of_copies(-np.inf, b, variance)
