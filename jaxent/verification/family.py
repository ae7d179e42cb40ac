"""The links that need neither probabilities nor data: derivatives, convexity and constraints."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array
from jaxent._compiled import compiled
from jaxent.diagnosis.domain import least_curvature
from jaxent.fitting.solution import Solution
from jaxent.problem import Problem

Errors = dict[str, list[tuple[float, float]]]  # each link's errors and tolerances
_POINTS, _TRIES = 8, 64
_WALK = np.sinh(np.linspace(0, 6.3, 126))  # to 270 standard deviations, in steps of a twentieth
_LENGTHS = 14  # in each compiled call
_SIGNIFICANT = 1e-2  # of a standard deviation: beyond it, rounding is no excuse


def a_start(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Zeros if the function is finite there, or else the first random weights where it is."""
    draws = rng.normal(size=(_TRIES, problem.size)).astype(problem.dtype)
    for weights in (0 * draws[0], -np.abs(draws[0]), np.abs(draws[0]), *draws):
        weights = np.asarray(problem.bounds.admissible(weights), problem.dtype)
        if np.isfinite(duality.log_partition(weights, problem)):
            return weights
    raise ValueError("log_partition is not finite at zero or at random weights. Pass an init=.")


def check_family(
    problem: Problem,
    dual: Callable | None,
    solution: Solution,
    start: Array,
    rng: np.random.Generator,
) -> Errors:
    eps, errors = problem.model.eps, Errors()
    centre = np.ravel(solution.weights if solution.ok else start).astype(problem.dtype)
    mean, variance = map(np.asarray, _moments(centre, problem))
    spread = np.sqrt(np.abs(variance))
    unit = 1 / np.where(spread > eps * np.abs(mean), spread, 1) / problem.size**0.5

    def note(name: str, error: float, tolerance: float) -> None:
        errors.setdefault(name, []).append((float(error), float(tolerance)))

    for i in range(_POINTS):
        direction = (unit * rng.normal(size=problem.size)).astype(problem.dtype)
        # A function may be finite past a pole, so keep to where it stays finite and moderate.
        radius = 4.0 ** (i % 2)
        while radius > eps and not _stays_inside(problem, centre, radius * direction):
            radius /= 2
        point = centre + (radius / 2 * direction if i else 0)
        note("convexity", np.fmax(-least_curvature(point, problem), 0), eps**0.4)
        for way in (direction, -direction):
            note("convexity", _sag(problem, centre, way), eps**0.4)
        for name, error in _derivative_errors(problem, dual, point, radius * direction).items():
            note(name, error, _SIGNIFICANT if eps > 1e-10 else 1e-5)

    bounds = jax.device_get(problem.bounds)
    relaxed = mean + bounds.variance * centre
    scale = spread + np.sqrt(bounds.variance) + 64 * eps**0.5 * (1e-6 + np.abs(mean))
    misses = {"constraints": np.clip(relaxed, *bounds.ends) - relaxed}
    if bounds.upper is not None:
        misses["slackness"] = np.where(centre == 0, 0, np.where(centre > 0, *bounds.ends) - relaxed)
    for name, miss in misses.items():
        note(name, np.abs(miss / scale).max() if solution.ok else np.inf, eps**0.5)
    return errors


@compiled
def _moments(weights: Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
    at = problem.model.expand(weights, False)
    return at.mean, at.variance


@compiled
def _stays_inside(problem: Problem, centre: Array, step: Array) -> jax.Array:
    lengths = jnp.linspace(-1, 1, 33, dtype=step.dtype)
    values = jax.lax.map(lambda t: problem.model.log_partition(centre + t * step), lengths)
    bends = jnp.abs(jnp.diff(values, 2))
    rounding = 64 * problem.model.eps * (1 + jnp.abs(values).max())
    return jnp.isfinite(values).all() & (bends.max() <= 4 * jnp.median(bends) + rounding)


@np.errstate(all="ignore")
def _sag(problem: Problem, centre: Array, direction: Array) -> float:
    """How far below zero the curvature falls along a ray, as a share of the most before that.

    The walk ends where A stops being smooth: `slogdet` is finite past the end of its domain.
    """
    parts = _WALK.astype(problem.dtype).reshape(-1, _LENGTHS)
    values, slopes, bends = np.hstack([_along(problem, centre, direction, t) for t in parts])
    h, eps = np.diff(_WALK), problem.model.eps
    allowed = h * (np.abs(bends[1:]) + np.abs(bends[:-1])) / 8
    smooth = np.isfinite(values + slopes + bends)[1:]
    for ends, rates, limit in ((values, slopes, h * allowed), (slopes, bends, allowed)):
        miss = np.diff(ends) - h * (rates[1:] + rates[:-1]) / 2
        smooth &= np.abs(miss) <= limit + 64 * eps * (1 + np.abs(ends[1:]))
    sags = -(bends + 16 * eps * slopes**2) / np.maximum.accumulate(np.abs(bends))
    return float(np.fmax.reduce(sags[1:][np.logical_and.accumulate(smooth)], initial=0))


def _derivative_errors(
    problem: Problem, dual: Callable | None, point: Array, step: Array
) -> dict[str, float]:
    """The slope must integrate to the change in A, and the curvature to the change in the slope.

    A user's dual must also be this one.
    """
    nodes, masses = np.polynomial.legendre.leggauss(_LENGTHS - 2)
    lengths = np.r_[0, 1, (nodes + 1) / 2].astype(problem.dtype) / 4
    values, slopes, bends = np.asarray(_along(problem, point, step, lengths), float)
    rounding = 64 * problem.model.eps * (1 + np.abs(values).max() + np.abs(slopes).max())
    # Large terms may cancel in A. What they leave shows in fourth differences over a short way.
    close = np.arange(_LENGTHS, dtype=problem.dtype) / 256
    rounding += 2 * np.abs(np.diff(np.asarray(_along(problem, point, step, close))[:2], 4)).max()
    size = np.abs(bends).max() / 4 + 1e-30
    found = {
        name: max(abs(ends[1] - ends[0] - masses @ rates[2:] / 8) - rounding, 0) / size
        for name, ends, rates in (("gradient", values, slopes), ("hessian", slopes, bends))
    }
    if dual is not None:
        weights = problem.bounds.admissible(point).reshape(problem.weight_shape)
        apart = abs(float(jnp.reshape(dual(weights, problem), ()) - duality.dual(weights, problem)))
        found["gradient"] = np.maximum(found["gradient"], np.maximum(apart - rounding, 0) / size)
    return found


@compiled
def _along(problem: Problem, point: Array, step: Array, lengths: Array) -> jax.Array:
    def value(length: Array) -> jax.Array:
        return problem.model.log_partition(point + length * step)

    def all_three(length: Array) -> jax.Array:
        (height, slope), (_, bend) = jax.jvp(
            jax.value_and_grad(value), (length,), (length * 0 + 1,)
        )
        return jnp.stack([height, slope, bend])

    return jax.lax.map(all_three, lengths).T
