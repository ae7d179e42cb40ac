"""Factorisations that are safe under `vmap` on several devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot
from jaxent.inputs.meshes import count_devices


def guarded(factorise: Callable[..., Any], *arrays: Array) -> Any:
    """On several CPU devices, a batch of LAPACK calls can deadlock: take one at a time."""
    if count_devices(arrays) == 1:
        return factorise(*arrays)
    in_turn = jax.custom_batching.sequential_vmap(lambda *arrays: factorise(*arrays))
    return jax.lax.platform_dependent(*arrays, cpu=in_turn, default=factorise)


def eigh(matrix: Array) -> tuple[jax.Array, jax.Array]:
    return guarded(lambda matrix: tuple(jnp.linalg.eigh(matrix)), matrix)


def solve_definite(matrix: Array, rhs: Array) -> jax.Array:
    """By Cholesky's method. NaN if the matrix is not positive definite."""

    def solve(matrix: Array, rhs: Array) -> jax.Array:
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.cho_solve((factor, True), rhs)

    return guarded(solve, matrix, rhs)


def inverse(matrix: Array) -> jax.Array:
    """Of a symmetric matrix. Its derivative comes from the equation, and needs no guard."""
    solved = guarded(jnp.linalg.inv, jax.lax.stop_gradient(matrix))
    return jax.lax.custom_linear_solve(
        lambda x: dot(matrix, x),
        jnp.eye(len(matrix), dtype=matrix.dtype),
        lambda _, rhs: dot(solved, rhs),
        symmetric=True,
    )
