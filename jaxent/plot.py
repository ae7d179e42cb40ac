"""Plots of solutions. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxent import distributions, duality, networks
from jaxent._compiled import compiled
from jaxent.densities.problem import DensityProblem
from jaxent.fitting.solution import Solution
from jaxent.inputs.arrays import numbers
from jaxent.inputs.matching import indexes, same_rows
from jaxent.problem import Problem
from jaxent.solvers.loop import Status

__all__ = ["convergence", "couplings", "density", "moments", "statuses", "sweep"]

_COLOURS = {
    Status.CONVERGED: "#56b4e9",
    Status.BOUNDARY: "#000000",
    Status.INFEASIBLE: "#dddddd",
    Status.MAX_STEPS: "#e69f00",
    Status.STALLED: "#d55e00",
    Status.INVALID: "#cc79a7",
}
_MOST_FEATURES = 60
_TAIL = 1e-3  # of a density, what a plot may leave out on each side


def convergence(
    solutions: Solution | Mapping[str, Solution],
    *,
    quantity: Literal["residual", "dual"] = "residual",
    ax: Axes | None = None,
) -> Axes:
    """The residual or the dual at each step of a solve with `history=True`.

    The residual is drawn on a logarithmic axis. It is exactly zero once rounding explains the
    whole miss, and the line then leaves through the bottom of the plot.

    Args:
        solutions: A solution, or a dict from labels to solutions. A sweep gives a line for each
            member, in one colour.
        quantity: What to draw.
        ax: Where to draw it.
    """
    if quantity not in ("residual", "dual"):
        raise ValueError(f"quantity must be 'residual' or 'dual', not {quantity!r}.")
    labelled = solutions if isinstance(solutions, Mapping) else {"": solutions}
    if any(solution.history is None for solution in labelled.values()):
        raise ValueError("The solution has no history. Call solve with history=True.")
    ax = _axes(ax)
    for label, solution in labelled.items():
        values = np.asarray(getattr(solution.history, quantity))
        members = values.reshape(-1, values.shape[-1])[:, : int(np.max(solution.steps)) + 1]
        marker = "." if members.shape[1] <= 50 else None
        (line,) = ax.plot(members[0], marker=marker, label=label)
        ax.plot(members[1:].T, marker=marker, color=line.get_color())
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if quantity == "dual":
        ax.set_ylabel("dual Ψ (nats)")
    else:
        ax.set_ylabel("residual (fitted standard deviations)")
        if any((np.asarray(line.get_ydata()) > 0).any() for line in ax.lines):
            ax.set_yscale("log")
    if any(labelled):
        ax.legend()
    return ax


def sweep(
    solutions: Solution,
    x: Any,
    y: Any = None,
    *,
    values: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A value for each member of a sweep: a line over `x`, or a colour map over `x` and `y`.

    Members with no answer are left blank.

    Args:
        solutions: The result of `vmap`. On a grid, member `[i, j]` belongs to `x[i]` and `y[j]`;
            the members may also be flattened in that order.
        x: The swept values, a vector.
        y: Those of a second axis.
        values: A number for each member. By default the divergence.
        label: The name and unit of `values`.
        ax: Where to draw them.
    """
    axes = _coordinates(x, y)
    ok = _on_grid(solutions.ok, "solutions", axes)
    same_rows(indexes(x=x, values=values))
    if values is None:
        values, label = solutions.divergence, label or "divergence D (nats)"
    shown = np.ma.masked_array(_on_grid(values, "values", axes), ~ok)
    ax = _axes(ax)
    if y is None:
        ax.plot(axes[0], shown)
        ax.set_ylabel(label or "")
    else:
        mesh = ax.pcolormesh(*axes, shown.T, shading="nearest", rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label)
    return ax


def statuses(solutions: Solution, x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The status of each member of a sweep, with the arguments of `sweep`.

    Over two targets this draws the feasible region.
    """
    axes = _coordinates(x, y)
    codes = _on_grid(solutions.status, "solutions", axes)
    seen = [Status(code) for code in np.unique(codes)]
    ax = _axes(ax)
    if y is None:
        colours = [_COLOURS[code] for code in codes]
        ax.scatter(axes[0], np.searchsorted(seen, codes), c=colours, marker="s")
        ax.set_yticks(range(len(seen)), [status.name for status in seen])
        ax.set_ylim(len(seen) - 0.5, -0.5)
    else:
        palette = ListedColormap([_COLOURS[status] for status in Status])
        ax.pcolormesh(
            *axes,
            codes.T,
            cmap=palette,
            vmin=-0.5,
            vmax=len(Status) - 0.5,
            shading="nearest",
            rasterized=True,
        )
        keys = [Patch(facecolor=_COLOURS[s], edgecolor="0.4", label=s.name) for s in seen]
        ax.legend(handles=keys, loc="upper left")
    return ax


def moments(
    solution: Solution,
    problem: Problem,
    *,
    features: Sequence[str | int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each moment against its target, before the fit (at zero weights) and after it.

    Distances are in each feature's standard deviation before the fit, so that features of any
    unit share the axis. They are measured from the target, the middle of an interval or its one
    finite end. A grey bar shows the range that an inequality allows.

    Args:
        solution: One solution.
        problem: The problem that it solves.
        features: The names or flat indices of the features to show. Needed if there are over 60.
        ax: Where to draw them.
    """
    _require_one(solution, "moments")
    names, targets = problem.names, problem.targets
    chosen = _indices(features, names)
    before, variance = map(np.asarray, _before_fit(problem, chosen))
    lower, upper, after = (np.ravel(array)[chosen] for array in (*targets.ends, solution.moments))
    low = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, before))
    centre = (low + np.where(np.isfinite(upper), upper, low)) / 2
    spread = np.sqrt(np.where(variance > 0, variance, 1))
    before, after, lower, upper = ((a - centre) / spread for a in (before, after, lower, upper))

    ax, rows = _axes(ax), np.arange(len(chosen))
    ax.axvline(0, color="0.6", linewidth=1)
    ax.plot(before, rows, "o", color="C1", markerfacecolor="none", label="before")
    ax.plot(after, rows, "o", color="C0", markersize=4, label="fitted")
    if (wide := lower < upper).any():
        ends = np.concatenate([before, after, lower, upper])
        ends = ends[np.isfinite(ends)]
        margin = 0.05 * np.ptp(ends) or 1
        left, right = ax.set_xlim(ends.min() - margin, ends.max() + margin)
        lower, upper = lower[wide].clip(left, right), upper[wide].clip(left, right)
        ax.barh(rows[wide], upper - lower, 0.5, lower, color="0.85", label="allowed")
    # Names come from data, and a pair of dollar signs must not be typeset.
    ax.set_yticks(rows, [names[j] for j in chosen], parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel("moment − target (standard deviations before the fit)")
    ax.legend()
    return ax


def couplings(solution: Solution, problem: Problem, *, ax: Axes | None = None) -> Axes:
    """The matrix of an Ising model's couplings, or of a Potts model's `contact_scores`."""
    _require_one(solution, "couplings")
    matrix, label = np.asarray(networks.couplings(solution, problem)[1]), "coupling J"
    if matrix.ndim > 2:
        matrix, label = np.asarray(networks.contact_scores(solution, problem)), "contact score"
    ax, limit = _axes(ax), np.nanmax(np.abs(matrix), initial=0) or 1
    ax.figure.colorbar(ax.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit), ax=ax, label=label)
    labels = problem.network.labels  # type: ignore[attr-defined]
    if labels is not None and len(labels) <= _MOST_FEATURES:
        ax.set_xticks(range(len(labels)), labels.names, parse_math=False, rotation=90)
        ax.set_yticks(range(len(labels)), labels.names, parse_math=False)
    else:
        ax.set(xlabel="site", ylabel="site")
        ax.locator_params(integer=True)
    return ax


def density(
    solution: Solution, problem: Problem, *, samples: Any = None, ax: Axes | None = None
) -> Axes:
    """A fitted density where its mass is: a curve, or filled contours on two axes.

    Args:
        solution: One solution.
        problem: The problem that it solves.
        samples: Are drawn too, as a histogram or as points.
        ax: Where to draw it.
    """
    _require_one(solution, "density")
    fitted = distributions.density_of(solution, problem, "density")
    assert isinstance(problem, DensityProblem)
    if len(problem.axes) > 2:
        raise ValueError("density draws one or two axes, but this box has three.")
    mass, sides = np.asarray(fitted.masses).sum(1), []
    for axis, low, high in zip(problem.axes, fitted.low.T, fitted.high.T, strict=True):
        start = np.quantile(low, _TAIL, weights=mass, method="inverted_cdf")
        stop = np.quantile(high, 1 - _TAIL, weights=mass, method="inverted_cdf")
        ends, count = axis.at(np.array([start, stop]))[0], 1000 // len(problem.axes) ** 2
        sides.append(np.linspace(ends[0], ends[1], 2 * count + 1)[1::2])  # an end may be singular
    ax = _axes(ax)
    if len(sides) == 1:
        if samples is not None:
            ax.hist(np.ravel(numbers(samples, "samples")), 50, density=True, color="0.85")
        ax.plot(sides[0], distributions.pdf(solution, problem, sides[0]))
        ax.set(xlabel="x", ylabel="density", ylim=(0, None))
        return ax
    values = distributions.pdf(solution, problem, np.stack(np.meshgrid(*sides), -1))
    ax.figure.colorbar(ax.contourf(*sides, values, 12, cmap="Blues"), ax=ax, label="density")
    if samples is not None:
        ax.plot(*distributions.points_of(samples, "samples", problem)[0].T, "k.", markersize=2)
    if problem.columns is not None:
        ax.set(xlabel=problem.columns.names[0], ylabel=problem.columns.names[1])
    return ax


def _require_one(solution: Solution, caller: str) -> None:
    if np.ndim(solution.status):
        raise ValueError(f"{caller} takes one solution: pick a member with jax.tree.map.")


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _coordinates(x: Any, y: Any) -> list[np.ndarray]:
    axes = [np.asarray(axis) for axis in ([x] if y is None else [x, y])]
    if any(axis.ndim != 1 for axis in axes):
        raise ValueError(f"x and y must be vectors, but have shapes {[a.shape for a in axes]}.")
    return axes


def _on_grid(values: Any, name: str, axes: list[np.ndarray]) -> np.ndarray:
    values, shape = np.asarray(values), tuple(map(len, axes))
    if values.shape not in (shape, (np.prod(shape),)):
        raise ValueError(f"{name} must have the sweep's shape {shape}, but have {values.shape}.")
    return values.reshape(shape)


def _indices(features: Sequence[str | int] | None, names: tuple[str, ...]) -> np.ndarray:
    if features is None:
        if len(names) > _MOST_FEATURES:
            raise ValueError(f"{len(names)} features are too many to read. Choose with features=.")
        return np.arange(len(names))
    known: dict[str | int, int] = {key: j for j, name in enumerate(names) for key in (j, name)}
    unknown = [feature for feature in features if feature not in known]
    if unknown or not len(features):
        raise ValueError(f"features must list names or indices of features, not {unknown}.")
    return np.array([known[feature] for feature in features])


@compiled
def _before_fit(problem: Problem, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Means and variances at zero weights. A variance is the slope of a mean in its own weight."""
    zeros = jnp.zeros(problem.size, problem.dtype)
    means, slope = jax.linearize(lambda w: duality.moments(w, problem).ravel(), zeros)
    return means[indices], jax.lax.map(lambda j: slope(zeros.at[j].set(1))[j], indices)
