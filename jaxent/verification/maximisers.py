"""Maximisers of the likelihood and of a user's dual, found with no use of `solve`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, dot
from jaxent._compiled import compiled
from jaxent.models.base import as_matrix
from jaxent.problem import Problem
from jaxent.solvers import linear
from jaxent.solvers.scaled import ScaledProblem
from jaxent.table_problem import TableProblem
from jaxent.verification.links import unit_steps

_MOST_CALLS = 300  # a user's function need not compile, so each is an eager call
_MOST_ORTHANTS = 6


def maximiser(function: Callable[[Array], Array], problem: Problem, start: Array) -> jax.Array:
    """The best flat weights that L-BFGS-B finds for any function, of whatever curvature.

    A weight with a kink keeps to one side of zero at a time, where the function is smooth.
    """
    from scipy.optimize import Bounds, minimize  # slow to import

    steps = unit_steps(problem)
    objective = jax.value_and_grad(lambda x: -function(problem.from_conditioned(x * steps)))
    lower, upper = jax.device_get(problem.bounds).ends
    best, least, calls = np.asarray(problem.to_conditioned(start) / steps, float), np.inf, 0

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, least, calls
        with np.errstate(over="ignore"):
            value, slope = objective(x.astype(problem.dtype))
        calls += 1
        if -np.inf < value < least:
            best, least = x.copy(), float(value)
        return float(value), np.asarray(slope, float)

    kinked, edge = lower < upper, float(np.finfo(problem.dtype).tiny) ** 0.25
    signs, may_rise, may_fall = np.sign(best), np.isfinite(lower), np.isfinite(upper)
    for _ in range(_MOST_ORTHANTS if kinked.any() else 1):
        resting = np.abs(best) <= edge
        signs = np.where(resting, np.where(may_rise & ((signs <= 0) | ~may_fall), 1, -1), signs)
        low = np.where(kinked & (signs > 0), edge, -np.inf)
        high = np.where(kinked & (signs < 0), -edge, np.inf)
        bounds = Bounds(*(np.where(may_rise | may_fall, end, 0) for end in (low, high)))
        if calls < _MOST_CALLS:
            options = {
                "maxfun": _MOST_CALLS - calls,
                "ftol": np.finfo(problem.dtype).eps,
                "gtol": 0,
            }
            minimize(loss, best, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    best = np.where(np.abs(best) <= edge, 0, best)
    return problem.from_conditioned(best.astype(problem.dtype) * steps)


@compiled
def likeliest_probs(problem: TableProblem) -> jax.Array:
    """Maximise `log_likelihood` less the penalty by autodiff alone, with no use of the dual."""
    scaled = ScaledProblem.of(dataclasses.replace(problem, from_data=False))
    table: Any = scaled.model
    data = dataclasses.replace(problem, features=table.features)
    constraints, eps = scaled.constraints, np.finfo(problem.dtype).eps
    if not problem.from_data:
        constraints = constraints.shifted(-table.features.moments(problem.joint.ravel()))

    def likelihood(weights: Array) -> jax.Array:
        return duality.log_likelihood(weights, data)

    def improve(state: tuple) -> tuple:
        weights, idle, steps = state
        slope, curve = jax.linearize(jax.grad(likelihood), weights)
        gap = slope + constraints.bound(weights, -slope) - constraints.variance * weights
        variance = table.features.variances(table.shares, table.softmax(weights)[0])
        added = constraints.variance + 16 * eps * (variance + eps**0.5)

        def product(vector: Array) -> jax.Array:
            return added * vector - curve(vector)

        def newton(rhs: Array, free: Array) -> jax.Array:
            if table.features.prefers_matrix:
                return linear.solve_definite(as_matrix(product, rhs, table.work), rhs, free)
            inverse = free / (variance + added)
            return linear.conjugate_gradients(
                lambda v: product(v) * free, lambda r: r * inverse, rhs * free, 1e-2, 1000
            )[0]

        direction = linear.step_within_orthant(
            newton, product, weights, gap, constraints.has_kink, 20
        )
        direction = jnp.nan_to_num(direction)
        before = likelihood(weights) + constraints.reward(weights)
        rounding = 4 * eps * (1 + jnp.abs(before))

        def too_long(length: Array) -> jax.Array:
            trial = weights + length * direction
            wanted = before + length * dot(direction, gap) / 4 - rounding
            return ~(likelihood(trial) + constraints.reward(trial) >= wanted) & (length > 1e-30)

        length = jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones_like(before))
        return (
            weights + length * direction,
            idle + (length * dot(direction, gap) < rounding),
            steps + 1,
        )

    with jax.default_matmul_precision("highest"):
        start = (jnp.zeros(problem.size, problem.dtype), 0, 0)
        weights = jax.lax.while_loop(
            lambda state: (state[1] < 3) & (state[2] < 300), improve, start
        )[0]
    return table.softmax(weights)[0]
