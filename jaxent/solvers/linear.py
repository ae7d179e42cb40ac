"""Solving with the covariance: directly, by conjugate gradients, and within bounds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent._blocks import on_several_cpus

Linear = Callable[[Array], jax.Array]
# Solves for the free entries of a right-hand side, and gives zero for the others.
Solve = Callable[[Array, Array], jax.Array]


def _equilibrated(matrix: Array, free: Array, diagonal: Array) -> tuple[jax.Array, jax.Array]:
    usable = free & (diagonal > 0)
    scale = jnp.where(usable, jax.lax.rsqrt(jnp.where(usable, diagonal, 1)), 0)
    return matrix * scale * scale[:, None], scale


def _by_lapack(factorise: Callable[..., Any], *arrays: Array) -> Any:
    """On several CPU devices, a batch of LAPACK calls deadlocks jaxlib 0.10: take one at a time."""
    if on_several_cpus(arrays[0]):
        return jax.custom_batching.sequential_vmap(lambda *arrays: factorise(*arrays))(*arrays)
    return factorise(*arrays)


def eigh(matrix: Array) -> tuple[jax.Array, jax.Array]:
    return _by_lapack(jnp.linalg.eigh, matrix)


def _by_cholesky(matrix: Array, rhs: Array) -> jax.Array:
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), rhs)


def solve_definite(matrix: Array, rhs: Array, free: Array) -> jax.Array:
    """Solve a positive definite system on the free entries. NaN if it is not definite."""
    matrix, scale = _equilibrated(matrix, free, jnp.diagonal(matrix))
    size = len(rhs)
    matrix = jnp.where(jnp.eye(size, dtype=bool), 1, matrix)
    if size > (128 if on_several_cpus(matrix) else 12):
        return scale * _by_lapack(_by_cholesky, matrix, scale * rhs)
    # LAPACK is called once for each member of a sweep; elimination vectorises over them.
    index = jnp.arange(size)

    def eliminate(j: int, rows: jax.Array) -> jax.Array:
        pivot = rows[j] / jnp.where(rows[j, j] > 0, rows[j, j], jnp.nan)
        return jnp.where(
            (index == j)[:, None], pivot, rows - (rows[:, j] * (index > j))[:, None] * pivot
        )

    rows = jax.lax.fori_loop(0, size, eliminate, jnp.column_stack([matrix, scale * rhs]))

    def substitute(i: int, x: jax.Array) -> jax.Array:
        j = size - 1 - i
        return x - rows[:, j] * (index < j) * x[j]

    return scale * jax.lax.fori_loop(0, size - 1, substitute, rows[:, size])


def generalised_inverse(matrix: Array, free: Array, magnitude: Array) -> jax.Array:
    """Invert a semidefinite matrix on the free entries, leaving out the redundant ones.

    Gauss–Jordan elimination takes the largest pivot first, and stops at pivots that are rounding
    errors beside `magnitude`, the size of the terms that made each diagonal entry.
    """
    size = len(matrix)
    matrix, scale = _equilibrated(matrix, free, magnitude)
    threshold = 8 * size**0.5 * jnp.finfo(matrix.dtype).eps

    def sweep(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        matrix, swept = state
        pivots = jnp.where(swept, -1, jnp.diagonal(matrix))
        j, pivot = pivots.argmax(), pivots.max()
        chosen = (jnp.arange(size) == j) & (pivot > threshold)
        row = jnp.where(chosen, -1, matrix[j]) / jnp.where(pivot > threshold, pivot, jnp.inf)
        rest = matrix - matrix[j][:, None] * row
        return jnp.where(
            chosen[:, None], row, jnp.where(chosen, row[:, None], rest)
        ), swept | chosen

    matrix, swept = jax.lax.fori_loop(0, size, sweep, (matrix, jnp.zeros(size, bool)))
    scale = scale * swept
    return -matrix * scale * scale[:, None]


def conjugate_gradients(
    product: Linear, precondition: Linear, rhs: Array, accuracy: Array, limit: int
) -> tuple[jax.Array, jax.Array]:
    """An approximate solution and the relative residual reached, in the preconditioner's norm."""
    norm = jnp.maximum(jnp.abs(rhs).max(), jnp.finfo(rhs.dtype).tiny)
    rhs = rhs / norm  # keeps the squares below within float32's range
    first = precondition(rhs)
    initial = jnp.sum(rhs * first)

    def unfinished(state: tuple) -> jax.Array:
        return (state[3] > accuracy**2 * initial) & (state[4] < limit)

    def step(state: tuple) -> tuple:
        x, residual, direction, size, count = state
        image = product(direction)
        curvature = jnp.sum(direction * image)
        length = jnp.where(curvature > 0, size / curvature, 0)
        residual = residual - length * image
        z = precondition(residual)
        new = jnp.sum(residual * z)
        count = jnp.where(curvature > 0, count + 1, limit)
        return x + length * direction, residual, z + new / size * direction, new, count

    x, _, _, size, _ = jax.lax.while_loop(
        unfinished, step, (jnp.zeros_like(rhs), rhs, first, initial, 0)
    )
    return x * norm, jnp.sqrt(jnp.where(initial > 0, size / initial, 0))


def orthant(weights: Array, gap: Array, has_kink: Array) -> jax.Array:
    """The sign that each weight must keep during a step; zero if it has no kink or stays put."""
    return jnp.where(has_kink, jnp.sign(jnp.where(weights == 0, gap, weights)), 0)


def room(weights: Array, direction: Array, sign: Array) -> jax.Array:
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
        rooms = room(weights + step, direction, sign)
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
