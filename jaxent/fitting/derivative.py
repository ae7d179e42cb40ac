"""Derivatives of a solution, from its optimality condition and for any solver.

On the weights that are free to move, bound − v·w − ∇A = 0. So a change in the problem moves
them by dw = (∇²A + V)⁻¹·∂(bound − v·w − ∇A). That solve is in float64, whatever the x64 setting.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxent._arrays import Array, dot
from jaxent._compiled import numpy_rules
from jaxent._float64 import joined, widen, with_x64
from jaxent.problem import Problem
from jaxent.solvers import linear
from jaxent.solvers.loop import Status
from jaxent.solvers.scaled import EPS, Precision, ScaledProblem
from jaxent.solvers.sweep import chunk_size

_MOST_ERROR = 1e-2  # a derivative that rounding may have changed by more is NaN
_RIDGE = 256  # times the results' rounding: features that differ by less give NaN without a matrix
_ACCURACY = 1e-11  # of conjugate gradients, which find a weak direction last


class Optimum(NamedTuple):
    """The results that have derivatives."""

    weights: Array
    probs: Array | None
    moments: Array
    dual: Array
    divergence: Array

    @classmethod
    def at(cls, weights: Array, problem: Problem) -> Optimum:
        """For conditioned weights, by the definitions."""
        given, shape = problem.conditioned(), problem.weight_shape
        log_z, mean = jax.value_and_grad(given.model.log_partition)(weights)
        return cls(
            problem.canonical(problem.from_conditioned(weights)).reshape(shape),
            problem.fitted_probs(given.model, weights),
            problem.moments_from_conditioned(mean + given.origin).reshape(shape),
            given.constraints.reward(weights) - log_z - given.constant,
            dot(weights, mean) - log_z - given.constant,
        )


@jax.custom_jvp
def differentiable(problem: Problem, found: Optimum, exact: tuple, status: Array) -> Optimum:
    """What a search found. `exact` holds its conditioned weights and their remainder."""
    return found


@jax.custom_jvp
def _conditioned_weights(problem: Problem, exact: tuple, status: Array) -> Array:
    return jnp.where(status <= Status.BOUNDARY, exact[0], 0)


def _as_function(problem: Problem, tangent: Problem, status: Array) -> tuple[Any, dict, dict]:
    """The problem as a function of the leaves that vary; those leaves; and their changes."""
    leaves, structure = jax.tree.flatten(problem)
    changes = dict(enumerate(jax.tree.leaves(tangent)))
    changes = {i: change for i, change in changes.items() if not isinstance(change, SymbolicZero)}

    def problem_at(inputs: dict[int, Array]) -> Problem:
        varied = jax.tree.unflatten(structure, [inputs.get(i, x) for i, x in enumerate(leaves)])
        return varied.harmless(status <= Status.BOUNDARY)

    return problem_at, {i: leaves[i] for i in changes}, changes


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
@numpy_rules()
def _rates(primals: tuple, tangents: tuple) -> tuple[Optimum, Optimum]:
    problem, _, exact, status = primals
    problem_at, inputs, changes = _as_function(problem, tangents[0], status)

    def optimum(inputs: dict[int, Array]) -> Optimum:
        varied = problem_at(inputs)
        return Optimum.at(_conditioned_weights(varied, exact, status), varied)

    return differentiable(*primals), jax.jvp(optimum, (inputs,), (changes,))[1]


@functools.partial(_conditioned_weights.defjvp, symbolic_zeros=True)
@numpy_rules()
def _movement(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, exact, status = primals
    problem_at, inputs, changes = _as_function(problem, tangents[0], status)
    weights = _conditioned_weights(*primals)
    free = (weights != 0) | ~problem.conditioned().constraints.has_kink

    def condition(weights: Array, inputs: dict[int, Array]) -> jax.Array:
        model, constraints, *_ = problem_at(inputs).conditioned()
        bound = constraints.bound(weights)
        if constraints.upper is not None:  # bounds that meet move as one
            bound = jnp.where((weights == 0) & free, sum(constraints.ends) / 2, bound)
        mean = jax.grad(model.log_partition)(weights)
        return jnp.where(free, bound - constraints.variance * weights - mean, 0)

    def curvature(vector: Array) -> jax.Array:
        return -jax.jvp(lambda w: condition(w, inputs), (weights,), (vector * free,))[1]

    chunk = max(chunk_size(problem.model.work), 32)
    solve = with_x64(functools.partial(_solve, Precision.of(problem)), chunk=chunk)
    fixed = jax.lax.stop_gradient((problem, exact, free, status))
    force = jax.jvp(functools.partial(condition, weights), (inputs,), (changes,))[1]
    return weights, jax.lax.custom_linear_solve(
        curvature, force, lambda _, rhs: solve(*fixed, rhs), symmetric=True
    )


def _solve(
    precision: Precision, given: Problem, exact: tuple, free: Array, status: Array, force: Array
) -> jax.Array:
    problem = ScaledProblem.of(widen(given), precision)
    model, penalty, size = problem.model, problem.constraints.variance, problem.size
    matrix, eps = model.prefers_matrix(size), float(np.finfo(precision.dtype).eps)
    at = model.expand(joined(*exact) / problem.scale, matrix)
    rhs = jnp.where(free, joined(force, None) * problem.scale, 0)
    variance = jnp.maximum(at.variance, 0) + penalty
    redundant = problem.redundancy(at)
    rounding = 8 * size**0.5 * model.eps * variance + at.ridge + redundant
    if matrix:
        hessian = at.covariance + jnp.diag(penalty)
        inverse = linear.generalised_inverse(hessian, free, rounding)
        movement = dot(inverse, rhs)
        # A direction that the matrix left out must really have no variance.
        probe = jnp.where(free & (variance > 0), np.cos(np.arange(size)) / jnp.sqrt(variance), 0)
        null = jnp.where(jnp.diagonal(inverse) == 0, probe, 0)
        null -= dot(inverse, dot(hessian, null))
        leak = model.along(at, null, at.log_z)[0] + dot(penalty * null, null)
        right = leak <= dot(100 * redundant + 1e-20 * variance + at.ridge, null**2)
        if model.eps > EPS:  # which float32 arithmetic cannot show, so nothing may ask about it
            right &= jnp.abs(dot(null, rhs)) <= _MOST_ERROR * dot(jnp.abs(null), jnp.abs(rhs))
        right |= status != Status.CONVERGED
    else:
        # Where features are redundant, the force's rounding must not grow without bound.
        ridge = (_RIDGE * eps) ** 2 * variance
        added = penalty + jnp.where(variance > 0, ridge + model.eps * variance, 1)
        movement, reached = linear.conjugate_gradients(
            lambda v: (model.covariance_product(at, v) + (penalty + ridge) * v) * free,
            model.preconditioner(penalty)(at, added, free),
            rhs,
            _ACCURACY,
            min(100 + 10 * size, 10_000),
        )
        hidden = dot(ridge * movement, movement) > _MOST_ERROR / 3 * dot(movement, rhs)
        right = (reached < _ACCURACY**0.5) & ~(hidden & (status == Status.CONVERGED))
    # What follows the solve is at the problem's precision, where large terms must not cancel.
    blur = 2 * eps * jnp.sqrt(dot(movement * variance, movement))
    right &= (status != Status.CONVERGED) | (blur**2 <= _MOST_ERROR**2 * dot(movement, rhs))
    right &= (status != Status.CONVERGED) | given.keeps_its_digits(joined(*exact))
    movement = jnp.where(right, movement * problem.scale, jnp.nan)
    return jnp.where(status <= Status.BOUNDARY, movement, 0).astype(force.dtype)
