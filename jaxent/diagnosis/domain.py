"""What may be wrong with a log-partition function that is not known to be convex."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._compiled import compiled
from jaxent.problem import Problem

_MOST_WEIGHTS = 2048  # for the eigenvalues of a Hessian
_LENGTHS = 10.0 ** np.arange(-6, 2)


@np.errstate(all="ignore")
def fault_near(weights: Array, problem: Problem) -> str | None:
    """Look at these weights, and uphill from them, where a solve that stopped was heading."""
    given = np.asarray(weights, problem.dtype).ravel()
    weights = np.asarray(problem.bounds.admissible(given), problem.dtype)
    shown = np.array2string(weights.reshape(problem.weight_shape), precision=4, threshold=8)
    value, gap, variance = map(np.asarray, _slopes(weights, problem))
    if not all(np.isfinite(x).all() for x in (value, gap, variance)):
        if (weights != given).any():
            return (
                f"log_partition is not finite at {shown}, where the bounds moved init: at_least "
                "allows no negative weight, and at_most no positive one. Give an init with those "
                "signs inside the function's domain. If it has none, no member fits these bounds."
            )
        return (
            f"log_partition or its derivatives are not finite at the start, {shown}. Give solve "
            "an init inside the function's domain, and look for NaN in its data."
        )
    uphill = gap / np.where(variance != 0, np.abs(variance), 1)
    uphill *= (1 + np.abs(weights).max()) / max(np.abs(uphill).max(), 1e-30)
    for point in (weights, *(weights + length * uphill for length in _LENGTHS)):
        if is_saddle(point, problem):
            return (
                f"log_partition is not convex {'at' if point is weights else 'near'} {shown}: its "
                "Hessian has a negative eigenvalue there. Check its signs. If those weights are "
                "outside its domain, make it return NaN there, and start inside with init."
            )
    return None


def is_saddle(weights: Array, problem: Problem) -> bool:
    """Whether the function bends the wrong way at these weights, by more than rounding."""
    least = least_curvature(np.asarray(weights, problem.dtype).ravel(), problem)
    return least < -(problem.model.eps**0.4)


def least_curvature(weights: Array, problem: Problem) -> float:
    """The least eigenvalue of the Hessian, in units of its diagonal; NaN outside the domain."""
    matrix = problem.size <= _MOST_WEIGHTS
    value, hessian = (np.asarray(x, float) for x in _curvature(weights, problem, matrix))
    if not (np.isfinite(value) and np.isfinite(hessian).all()):
        return np.nan
    if not matrix:
        return float(np.sign(hessian).min())
    unit = np.sqrt(np.where(np.diagonal(hessian) != 0, np.abs(np.diagonal(hessian)), 1))
    return float(np.linalg.eigvalsh(hessian / unit / unit[:, None])[0])


@compiled
def _slopes(weights: Array, problem: Problem) -> tuple[jax.Array, ...]:
    at = problem.model.expand(weights, False)
    return at.log_z, problem.bounds.bound(weights, at.mean) - at.mean, at.variance


def _hessian(weights: Array, problem: Problem, matrix: bool) -> tuple[jax.Array, jax.Array]:
    at = problem.model.expand(weights, matrix)
    # Autodiff may take a variance as E f² − (E f)², which rounding can make negative.
    rounding = 16 * problem.model.eps * at.mean**2
    if at.covariance is not None:
        return at.log_z, at.covariance + jnp.diag(rounding)
    direction = jnp.cos(jnp.arange(len(weights), dtype=weights.dtype))
    return at.log_z, problem.model.along(at, direction, at.log_z)[0] + (
        rounding * direction**2
    ).sum()


_curvature = compiled(_hessian, static_argnums=2)
