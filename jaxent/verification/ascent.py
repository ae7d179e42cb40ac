"""Maximise a function of the weights from its own values and gradients, with no use of `solve`.

The model's curvature only sets the direction of each step, so it has no say in where they end.
The loop is in Python, because a user's function need not compile.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, dot
from jaxent.problem import Problem
from jaxent.solvers import linear
from jaxent.solvers.newton import prefers_matrix
from jaxent.solvers.standard import Units, standardise

Objective = Callable[[Array], tuple[Array, Array]]  # a value and a gradient, in standard units

_MOST_STEPS, _MOST_HALVINGS = 300, 100
_IDLE_STEPS = 3  # the gradient still resolves a few steps whose gain the value cannot


def likeliest_probs(problem: Problem) -> jax.Array:
    """P `[N, Y]` at the maximum of `log_likelihood` less the penalty."""
    zeros = np.zeros(problem.features.size, problem.dtype)
    return _ascend(functools.partial(_likelihood, problem), problem, zeros)[1]


def maximiser(function: Callable[[Array], Array], problem: Problem, start: Array) -> jax.Array:
    """Flat weights that maximise a function of them, or as good as could be found."""
    units = _units(problem)
    objective = jax.value_and_grad(lambda weights: function(units.to_user(weights)))
    return units.to_user(_ascend(objective, problem, np.asarray(units.to_standard(start)))[0])


@jax.jit
def _units(problem: Problem) -> Units:
    return standardise(problem)[1]


@jax.jit
@functools.partial(jax.value_and_grad, argnums=1)
def _likelihood(problem: Problem, weights: Array) -> jax.Array:
    standard = standardise(problem)[0]
    constraints = standard.constraints
    if not problem.from_data:
        constraints = constraints.shifted(-standard.features.moments(problem.joint.ravel()))
    data = dataclasses.replace(problem, features=standard.features)
    return duality.log_likelihood(weights, data) + constraints.reward(weights)


def _ascend(objective: Objective, problem: Problem, weights: np.ndarray) -> tuple[Array, Array]:
    limits, bounds = np.finfo(problem.dtype), jax.device_get(problem.constraints)
    upper = bounds.lower if bounds.upper is None else bounds.upper
    value, slope = objective(weights)
    idle = 0
    for _ in range(_MOST_STEPS):
        right = left = slope
        if (resting := (weights == 0) & (bounds.lower < upper)).any():
            # On a kink each side has its own slope. No weight may press on an infinite bound.
            nudges = (resting * np.isfinite(b) * limits.tiny**0.5 for b in (bounds.lower, upper))
            right, left = (
                objective(weights + s * x)[1] for s, x in zip((1, -1), nudges, strict=True)
            )
        direction, gain, probs = _step(problem, weights, right, left)
        if idle == _IDLE_STEPS:
            break
        direction, gain, before = np.asarray(direction), float(gain), float(value)
        rounding = 4 * float(limits.eps) * (1 + abs(before))
        for length in (0.5**i for i in range(_MOST_HALVINGS)):
            with np.errstate(over="ignore"):
                trial = weights + length * direction
            value, slope = objective(trial)
            if before + length * gain / 4 - rounding <= float(value) < np.inf:
                break
        else:
            break
        weights, idle = trial, idle + (length * gain < rounding)
    return weights, probs


@jax.jit
def _step(problem: Problem, weights: Array, right: Array, left: Array) -> tuple[jax.Array, ...]:
    """A Newton direction for these one-sided slopes, its first-order gain, and P."""
    standard = standardise(problem)[0]
    constraints, eps, probs = standard.constraints, standard.eps, standard.softmax(weights)[1]
    gap = right
    if constraints.upper is not None:
        up = jnp.where(jnp.isfinite(constraints.lower), jnp.maximum(right, 0), 0)
        down = jnp.where(jnp.isfinite(constraints.upper), jnp.minimum(left, 0), 0)
        gap = jnp.where((weights == 0) & constraints.has_kink, jnp.where(up > 0, up, down), right)
    variance = standard.features.variances(standard.shares, probs)
    added = constraints.variance + 16 * eps * (variance + eps**0.5)

    def product(vector: Array) -> jax.Array:
        return added * vector + standard.covariance_product(probs, vector)

    def newton(rhs: Array, free: Array) -> jax.Array:
        if prefers_matrix(standard.features):
            return linear.solve_definite(standard.by_column(product), rhs, free)
        scaled = free / (variance + added)
        return linear.conjugate_gradients(
            lambda v: product(v) * free, lambda r: r * scaled, rhs * free, 1e-2, 1000
        )[0]

    direction = linear.step_within_orthant(newton, product, weights, gap, constraints.has_kink, 20)
    direction = jnp.nan_to_num(direction)
    return direction, dot(direction, gap), probs
