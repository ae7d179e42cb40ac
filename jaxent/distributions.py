"""A fitted density at new points: its value, its distribution function, and draws from it."""

from typing import Any

import jax
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, is_traced, namespace
from jaxent.constructors.density import read_points
from jaxent.densities.axes import coordinates
from jaxent.densities.density import Density, drawn, mass_below
from jaxent.densities.problem import DensityProblem, known
from jaxent.features.coding import picked
from jaxent.fitting.solution import Solution
from jaxent.inputs import frames
from jaxent.inputs.checks import require
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem


def density_of(solution: Solution | Any, problem: Problem, caller: str) -> Density:
    if not isinstance(problem, DensityProblem):
        raise TypeError(
            f"{caller} takes a solution and then a problem from density_problem, not "
            f"{type(problem).__name__}."
        )
    is_fit = isinstance(solution, Solution)
    weights = duality.flat_weights(solution.weights if is_fit else solution, problem)
    if is_fit and isinstance(solution.details, Density):
        return jax.tree.map(lambda x: x if is_traced(x) else known(x), solution.details)
    weights = weights if is_traced(weights) else known(weights)
    near = problem.near(weights)
    complaint = "give no density that can be integrated, or have too few digits. Pass the solution."
    doubt = require(near.doubt == 0, near.doubt, "The weights", complaint)
    return Density.of(near.rule, near.to_conditioned(weights) + doubt, 0, 0)


def points_of(data: Any, name: str, problem: DensityProblem) -> tuple[Array, tuple[int, ...]]:
    """`[n, axes]`, and the shape of the results."""
    axes = len(problem.axes)
    points = read_points(
        picked(data, problem.columns) if frames.is_frame(data) else data, name, axes
    )
    shape = points.shape[: 1 if frames.is_frame(data) and points.size == axes * len(points) else -1]
    points = points if is_traced(points) else np.asarray(points)
    require(points == points, points, name, "is NaN. Drop or fill in missing values.")
    return points.astype(float).reshape(-1, axes), shape


def _result(values: Array, problem: DensityProblem) -> jax.Array:
    values = values.astype(problem.dtype)
    return values if is_traced(values) else jax.device_put(values)


def pdf(solution: Solution | Any, problem: DensityProblem, new: Any) -> jax.Array:
    density, (points, shape) = (
        density_of(solution, problem, "predict"),
        points_of(new, "new", problem),
    )
    return _result(density.at(problem, points).reshape(shape), problem)


@on_automatic_axes
@np.errstate(all="ignore")
def cdf(solution: Solution | Any, problem: Problem, x: Any) -> jax.Array:
    """P(X ≤ x) under a fitted density, shaped like x. In a box, x is `[..., axes]`.

    >>> import jaxent
    >>> waiting = jaxent.density_problem(1, [2.0], support=(0, float("inf")))
    >>> print(jaxent.cdf(jaxent.solve(waiting), waiting, [0, 2, 100]).round(6))
    [0.       0.632121 1.      ]
    """
    density = density_of(solution, problem, "cdf")
    assert isinstance(problem, DensityProblem)
    points, shape = points_of(x, "x", problem)
    given = density.low, density.high, density.masses, coordinates(problem.axes, points)
    if is_traced(given):
        return _result(mass_below(*given).reshape(shape), problem)
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        found = np.asarray(mass_below(*given))
    return _result(found.reshape(shape), problem)


@np.errstate(all="ignore")
def points_in(key: Array, cells: Array, density: Density, problem: DensityProblem) -> jax.Array:
    """A draw from each of these cells: `[n]`, or `[n, axes]` in a box."""
    shares = drawn(key, cells, len(problem.axes), density.masses)
    xp = namespace(*(x if is_traced(x) else None for x in jax.tree.leaves((shares, problem.axes))))
    low, high = (xp.asarray(x)[xp.asarray(cells)] for x in (density.low, density.high))
    t = low + (high - low) * xp.asarray(shares) + 0 * density.log_z
    points = xp.stack([axis.at(t[:, i])[0] for i, axis in enumerate(problem.axes)], 1)
    return _result(points[:, 0] if len(problem.axes) == 1 else points, problem)
