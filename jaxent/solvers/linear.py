"""Solving with the curvature: directly, by conjugate gradients, and within bounds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import _lapack
from jaxent._arrays import Array, cast_floats, either
from jaxent.inputs.meshes import count_devices
from jaxent.models.base import Expansion, Linear
from jaxent.solvers.scaled import ScaledProblem

FINEST = 1e-3  # the least relative error to ask for, which float32 products can still reach

_MOST_ROUGH_PRODUCTS, _MOST_PRODUCTS = 250, 2000  # in one solve; the next step carries on
_MOST_ELIMINATED = 12  # weights, beyond which LAPACK is faster; or 128 where it must take turns
_MANY_WEIGHTS = 2**14  # whose vectors cost as much as a product

# Solves for the free entries of a right-hand side, and gives zero for the others.
Solve = Callable[[Array, Array], jax.Array]
# (expansion, gradient, ridge, relative error allowed, whether rough) -> Newton's direction
Aimer = Callable[[Expansion, Array, Array, Array, Array], jax.Array]


def by_matrix(problem: ScaledProblem) -> Aimer:
    def aim(at: Expansion, gap: Array, ridge: Array, *_: Array) -> jax.Array:
        added = problem.constraints.variance + ridge
        matrix = at.covariance + jnp.where(_identity(len(gap)), added, 0)

        def solve(rhs: Array, free: Array) -> jax.Array:
            return solve_definite(matrix, rhs, free)

        return _within_bounds(problem, solve, lambda v: (matrix * v).sum(1), at.weights, gap, 50)

    return aim


def by_products(problem: ScaledProblem) -> Aimer:
    """Rough products are in float32. With many weights, so is the rest of a rough solve."""
    model, penalty = problem.model, problem.constraints.variance
    narrow, many = model.narrowed(), problem.size > _MANY_WEIGHTS
    wide_inverse = model.preconditioner(penalty)
    narrow_inverse = narrow.preconditioner(penalty.astype(np.float32)) if narrow and many else None

    def aim(at: Expansion, gap: Array, ridge: Array, error: Array, rough: Array) -> jax.Array:
        limit = jnp.minimum(
            20 + 2 * problem.size, jnp.where(rough, _MOST_ROUGH_PRODUCTS, _MOST_PRODUCTS)
        )
        in_float32 = at if narrow is None else model.narrowed_expansion(at)

        def solved(covariance: Linear, inverse: Any, at: Expansion) -> jax.Array:
            added, gradient = cast_floats(
                (penalty + ridge + 1e-30 * (at.mean.dtype != gap.dtype), gap), at.mean.dtype
            )

            def product(vector: Array) -> jax.Array:
                return covariance(vector) + added * vector

            def solve(rhs: Array, free: Array) -> jax.Array:
                return conjugate_gradients(
                    lambda v: product(v) * free, inverse(at, added, free), rhs * free, error, limit
                )[0]

            return _within_bounds(problem, solve, product, weights, gradient, 10).astype(gap.dtype)

        def rounded(vector: Array) -> jax.Array:
            image = narrow.covariance_product(in_float32, vector.astype(np.float32))  # type: ignore[union-attr]
            return image.astype(vector.dtype)

        exact, weights = functools.partial(model.covariance_product, at), at.weights
        if narrow is None:
            return solved(exact, wide_inverse, at)
        if narrow_inverse is None or problem.constraints.upper is not None:
            return solved(
                lambda v: either(rough, lambda: rounded(v), lambda: exact(v)), wide_inverse, at
            )
        return either(
            rough,
            lambda: solved(rounded, narrow_inverse, in_float32),
            lambda: solved(exact, wide_inverse, at),
        )

    return aim


def _within_bounds(
    problem: ScaledProblem, solve: Solve, product: Linear, weights: Array, gap: Array, rounds: int
) -> jax.Array:
    if problem.constraints.upper is None:
        return solve(gap, True)
    return step_within_orthant(solve, product, weights, gap, problem.constraints.has_kink, rounds)


def _identity(size: int) -> Array:
    return (np if size <= 32 else jnp).eye(size, dtype=bool)  # a small constant needs no kernel


def solve_definite(matrix: Array, rhs: Array, free: Array) -> jax.Array:
    """Solve a positive definite system on the free entries. NaN if it is not definite."""
    size = len(rhs)
    if free is not True:
        matrix, rhs = (
            jnp.where(free & free[:, None], matrix, _identity(size)),
            jnp.where(free, rhs, 0),
        )
    # LAPACK is called once for each member of a sweep; elimination vectorises over them.
    if size > (128 if count_devices(matrix) > 1 else _MOST_ELIMINATED):
        return _lapack.solve_definite(matrix, rhs)

    def eliminate(j: int, rows: jax.Array) -> jax.Array:
        pivot = rows[j] / jnp.where(rows[j, j] > 0, rows[j, j], jnp.nan)
        return jnp.where((jnp.arange(size) == j)[:, None], pivot, rows - rows[:, j, None] * pivot)

    return jax.lax.fori_loop(0, size, eliminate, jnp.column_stack([matrix, rhs]))[:, size]


def generalised_inverse(matrix: Array, free: Array, rounding: Array) -> jax.Array:
    """Invert a semidefinite matrix on the free entries, leaving out the redundant ones.

    Gauss–Jordan elimination takes the largest pivot first, and stops at pivots that are within
    `rounding`, the error of each diagonal entry.
    """
    size = len(matrix)
    usable = free & (rounding > 0)
    scale = jnp.where(usable, jax.lax.rsqrt(jnp.where(usable, rounding, 1)), 0)
    matrix = matrix * scale * scale[:, None]

    def sweep(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        matrix, swept = state
        pivots = jnp.where(swept, -1, jnp.diagonal(matrix))
        pivot = pivots.max()  # not `argmax`, which JAX expands after the x64 scope has closed
        j = jnp.where(pivots == pivot, jnp.arange(size), size - 1).min()
        chosen = (jnp.arange(size) == j) & (pivot > 1)
        row = jnp.where(chosen, -1, matrix[j]) / jnp.where(pivot > 1, pivot, jnp.inf)
        rest = matrix - matrix[j][:, None] * row
        return jnp.where(
            chosen[:, None], row, jnp.where(chosen, row[:, None], rest)
        ), swept | chosen

    matrix, swept = jax.lax.fori_loop(0, size, sweep, (matrix, jnp.zeros(size, bool)))
    scale = scale * swept
    return -matrix * scale * scale[:, None]


def conjugate_gradients(
    product: Linear, precondition: Linear, rhs: Array, accuracy: Array, limit: Array
) -> tuple[jax.Array, jax.Array]:
    """An approximate solution and the relative residual reached, in the preconditioner's norm.

    The solution is NaN if the matrix shows itself not to be positive definite.
    """

    def unfinished(state: tuple) -> jax.Array:
        *_, size, initial, count = state
        return (count == 0) | ((size > accuracy**2 * initial) & (count <= limit))

    def step(state: tuple) -> tuple:
        x, residual, direction, size, initial, count = state
        # The first round only applies the preconditioner, so that it is compiled once.
        image = either(count > 0, lambda: product(direction), lambda: direction)
        curvature = jnp.sum(direction * image)
        length = jnp.where(count == 0, 0, jnp.where(curvature > 0, size / curvature, jnp.nan))
        residual = residual - length * image
        z = precondition(residual)
        new = jnp.sum(residual * z)
        following = z + new / size * direction
        return (
            x + length * direction,
            residual,
            following,
            new,
            jnp.where(count, initial, new),
            count + 1,
        )

    zeros, one = jnp.zeros_like(rhs), jnp.ones((), rhs.dtype)
    x, _, _, size, initial, _ = jax.lax.while_loop(
        unfinished, step, (zeros, rhs, zeros, one, one, 0)
    )
    return x, jnp.sqrt(jnp.where(initial > 0, size / initial, 0))


def orthant(weights: Array, gap: Array, has_kink: Array) -> jax.Array:
    """The sign that each weight must keep during a step; zero if it has no kink or stays put."""
    return jnp.where(has_kink, jnp.sign(jnp.where(weights == 0, gap, weights)), 0)


def _room(weights: Array, direction: Array, sign: Array) -> jax.Array:
    """How far each weight can follow a direction before it reaches zero."""
    return jnp.where(direction * sign < 0, jnp.abs(weights / direction), jnp.inf)


def step_within_orthant(
    solve: Solve, product: Linear, weights: Array, gap: Array, has_kink: Array, rounds: int
) -> jax.Array:
    """Raise the quadratic model d·gap − ½ d·H d as far as no weight changes sign.

    Each round solves for the free weights and follows the solution, holding at exactly zero those
    that reach it. If that does not pay, it goes less far: up to the first such weight always does.
    """
    sign = orthant(weights, gap, has_kink)

    def advance(state: tuple) -> tuple:
        step, gradient, free, _, count = state
        direction = solve(gradient, free)
        rooms = _room(weights + step, direction, sign)
        first = jnp.minimum(rooms.min(), 1)

        def attempt(trial: tuple) -> tuple:
            tries = trial[3]
            length = jnp.where(tries < 4, jnp.maximum(0.25**tries, first), first).astype(gap.dtype)
            move = jnp.where(rooms <= length, -(weights + step), length * direction)
            image = product(move)
            pays = jnp.sum(move * (gradient * 0.9 - image / 2)) > 0
            return length, move, image, tries + 1, ~pays & (length > first)

        blocked = first < 1
        length, move, image, *_ = jax.lax.while_loop(
            lambda trial: trial[4], attempt, (jnp.ones_like(first), direction, gradient, 0, blocked)
        )
        held = rooms <= length
        return (
            jnp.where(held, -weights, step + move),
            gradient - image,
            free & ~held,
            blocked,
            count + 1,
        )

    state = (jnp.zeros_like(gap), gap, ~has_kink | (sign != 0), True, 0)
    return jax.lax.while_loop(lambda state: state[3] & (state[4] < rounds), advance, state)[0]
