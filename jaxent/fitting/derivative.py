"""Derivatives of a solution, from its optimality condition and for any solver.

On the weights that are free to move, bound − v·w − E f = 0. So a change in the problem moves
them by dw = (Cov f + V)⁻¹·∂(bound − v·w − E f).
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxent._arrays import Array, dot, pytree
from jaxent.features.dense import Dense
from jaxent.solvers import linear
from jaxent.solvers.newton import prefers_matrix
from jaxent.solvers.preconditioners import preconditioner
from jaxent.solvers.standard import Standard
from jaxent.solvers.surveys import fits_table, product_table


@pytree
class Optimum:
    """The differentiable results, in standard units."""

    weights: Array
    probs: Array
    moments: Array
    dual: Array
    divergence: Array

    @classmethod
    def known(cls, problem: Standard, weights: Array, shortfall: Array, dual: Array) -> "Optimum":
        """From what the search computed. Unless `probs` is used, no outcome is touched again."""
        divergence = dual - problem.constraints.reward(weights) - dot(weights, shortfall)
        return cls(
            weights, problem.softmax(weights)[1], problem.origin - shortfall, dual, divergence
        )

    @classmethod
    def at(cls, weights: Array, problem: Standard) -> "Optimum":
        _, probs, log_z = problem.softmax(weights)
        return cls.known(problem, weights, problem.shortfall(probs), problem.dual(weights, log_z))


@jax.custom_jvp
def differentiable(problem: Standard, found: tuple[Array, Array, Array], solved: Array) -> Optimum:
    """The optimum for the weights, shortfall and dual that a search found."""
    return Optimum.known(problem, *found)


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
def _rule(primals: tuple, tangents: tuple) -> tuple[Optimum, Optimum]:
    given, found, solved = primals
    optimum = differentiable(*primals)
    leaves, structure = jax.tree.flatten(given)
    changes = {
        i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(t, SymbolicZero)
    }
    inputs = {i: leaves[i] for i in changes}

    def problem_at(inputs: dict[int, Array]) -> Standard:
        problem = jax.tree.unflatten(
            structure, [inputs.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return _harmless(problem, solved)

    weights = jnp.where(solved, optimum.weights, 0)
    free = (weights != 0) | ~problem_at(inputs).constraints.has_kink

    def condition(inputs: dict[int, Array]) -> jax.Array:
        problem = problem_at(inputs)
        constraints = problem.constraints
        bound = constraints.bound(weights)
        if constraints.upper is not None:  # bounds that meet move as one
            bound = jnp.where(
                (weights == 0) & free, (constraints.lower + constraints.upper) / 2, bound
            )
        shortfall = problem.shortfall(problem.softmax(weights)[1])
        return jnp.where(free, bound - constraints.variance * weights + shortfall, 0)

    force = jax.jvp(condition, (inputs,), (changes,))[1]
    movement = _solve_curvature(problem_at(inputs), weights, free, force)
    rates = jax.jvp(
        lambda w, inputs: Optimum.at(w, problem_at(inputs)), (weights, inputs), (movement, changes)
    )[1]
    return optimum, rates


def _harmless(problem: Standard, solved: Array) -> Standard:
    """Stand in for a failed member, whose NaN would reach the gradient of a whole sweep."""

    def finite(leaf: Array) -> Array:
        return (
            jnp.where(jnp.isnan(leaf), 0, leaf)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else leaf
        )

    rest = jax.tree.map(lambda leaf: jnp.where(solved, leaf, 1), problem)
    return dataclasses.replace(rest, features=jax.tree.map(finite, problem.features))


def _solve_curvature(problem: Standard, weights: Array, free: Array, force: Array) -> jax.Array:
    probs, softness = problem.softmax(weights)[1], problem.constraints.variance

    def product(vector: Array) -> jax.Array:
        vector = vector * free
        return (problem.covariance_product(probs, vector) + softness * vector) * free

    fixed, fixed_probs = jax.lax.stop_gradient((problem, probs))
    if prefers_matrix(problem.features):
        covariance, magnitude = _covariance(fixed, fixed_probs)
        added = fixed.constraints.variance
        inverse = linear.generalised_inverse(covariance + jnp.diag(added), free, magnitude + added)

        def solve(product: linear.Linear, rhs: Array) -> jax.Array:
            return dot(inverse, rhs)
    else:
        variance = fixed.features.variances(fixed.shares, fixed_probs)
        added = fixed.constraints.variance + jnp.where(variance > 0, fixed.eps * variance, 1)
        approximate = preconditioner(fixed)(fixed_probs, variance, added)(free)

        def solve(product: linear.Linear, rhs: Array) -> jax.Array:
            limit = min(100 + 10 * len(rhs), 10_000)
            x, reached = linear.conjugate_gradients(
                product, approximate, rhs * free, fixed.eps**0.7, limit
            )
            return jnp.where(reached < 1e-3, x, jnp.nan)

    return jax.lax.custom_linear_solve(product, force, solve, symmetric=True)


def _covariance(problem: Standard, probs: Array) -> tuple[jax.Array, jax.Array]:
    """The covariance, and the size of the terms that made its diagonal."""
    features = problem.features
    if isinstance(features, Dense) and fits_table(problem) and probs.dtype == jnp.float64:
        moments = features.moments(probs[0])
        table, unpack = product_table(features.matrix, probs.dtype)
        second = unpack(dot(probs[0], table.T))
        return second - jnp.outer(moments, moments), 8 * jnp.diagonal(second)
    covariance = problem.covariance(probs)
    return covariance, problem.covariance_magnitude(probs, covariance)
