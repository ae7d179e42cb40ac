"""A density on an interval or a box."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, float_dtype, is_traced, namespace
from jaxent._float64 import joined, widened
from jaxent.constraints import Constraints
from jaxent.constructors.family import Statistics, labels_of
from jaxent.constructors.targets import arranged_goals, build_constraints
from jaxent.densities.axes import Axis, Cells, boxes
from jaxent.densities.integrand import Function, Integrand, binomial
from jaxent.densities.problem import DensityProblem, known
from jaxent.densities.rule import ORDERS, contracted, cut, nodes_of, rule_on
from jaxent.features.base import as_names
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import finite, require, sample_weights
from jaxent.inputs.labels import Labels, columns_of
from jaxent.inputs.matching import indexes, same_rows
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem

MAX_ORDER = 20
_SURVEY = 64  # parts of each first cell, so that no gap is a 10,000th of an interval
_BLIND_RINGS = 4  # that a first rule takes in, since a traced solve cannot look for the scale
_MOST_SURVEYED = 1024  # cells


@on_automatic_axes
@np.errstate(all="ignore")
def density_problem(
    features: int | Callable[[Any], Any],
    targets: Any = None,
    *,
    support: Any,
    samples: Any = None,
    prior: Callable[[Any], Any] | None = None,
    sample_weight: Any = None,
    l2: Any = None,
    l1: Any = None,
    names: Any = None,
    resolution: int = 1,
) -> Problem:
    """The density q(x)·exp(w·f(x)) / Z that has some moments, and is otherwise closest to q.

    `predict` gives the fitted density, `cdf` its distribution function and `sample` its draws. Its
    differential entropy is `solution.details.entropy`, and with no prior `-solution.divergence`.

    Args:
        features: k for the powers x, x², …, xᵏ; or a function from a point to `[k]`. A point is a
            scalar, or `[2]` or `[3]` in a box.
        targets: The wanted means `[k]`, or constraints on them. By default those of the samples.
        support: `(low, high)`, where either may be infinite; or such a pair for each axis of a box.
        samples: `[N]`, or `[N, axes]`.
        prior: A function from a point to a density, which need not be normalised.
        sample_weight: How many times each sample counts.
        l2: Subtracts ½·l2·w² from the dual. A scalar, or one for each weight.
        l1: Subtracts l1·|w| likewise.
        names: A name for each feature.
        resolution: Makes the first rule so many times finer. Under `jit` or `vmap` it is the only
            one, so raise this if a sweep's members are `STALLED` but solve eagerly.

    >>> import jaxent
    >>> normal = jaxent.density_problem(2, [0.0, 1.0], support=(-float("inf"), float("inf")))
    >>> print(jaxent.predict(jaxent.solve(normal), normal, [0.0, 1.0]).round(6))
    [0.398942 0.241971]
    """
    sides = _read_support(support)
    if targets is None and samples is None:
        raise ValueError("density_problem needs targets or samples.")
    if prior is not None and not callable(prior):
        raise TypeError("prior must be a function from a point to its density, such as a pdf.")
    if not 1 <= operator.index(resolution) <= 256 ** (1 / len(sides) ** 2) + 1:
        raise ValueError(f"resolution is {resolution}, but is at most 256, or 5 and 2 in a box.")
    order = _read_order(features, len(sides))
    points, counts = _read_samples(samples, sample_weight, sides)
    arrays = [x for x in jax.tree.leaves(targets) if hasattr(x, "dtype")]
    dtype = float_dtype(*arrays if points is None else [points])
    points = points if points is None or is_traced(points) else known(points).astype(float)

    middle = np.array([Axis.about(x, np.nan, np.nan, False, float).origin for x in sides])
    function = None if order else Function.of(features, middle)  # type: ignore[arg-type]
    density = prior and Function.of(prior, middle)
    if density and density.size != 1:
        raise ValueError(f"prior must give one number for a point, but gives {density.size}.")
    size = function.size if function else order
    labels = as_names(names, size) or (None if order else labels_of(targets, (size,)))
    if order and labels is None:
        labels = Labels(("x", *(f"x^{j}" for j in range(2, order + 1))))
    statistics = Statistics((size,), labels)
    goals = arranged_goals(FeatureOrder(statistics), targets, l1, l2)
    wide = np.dtype(jnp.result_type(float) if is_traced(goals) else float)
    given = build_constraints(goals, statistics, 0, wide)
    given = dataclasses.replace(given, remainder=None)

    # Bounds and penalties are on single raw moments, which no other basis keeps apart.
    is_plain = given.upper is None and not is_traced(given.variance) and not given.variance.any()
    if order and not is_plain:
        function = Function.of(lambda x: jnp.stack([x ** (j + 1) for j in range(order)]), middle)
    integrand = Integrand(function or order, density)
    spans = _spans(sides, points, counts, given if order and targets is not None else None)
    if integrand.functions and is_traced(spans) and (function or density.kind == "python"):
        spans = [(np.nan, np.nan)] * len(sides)  # so that a sweep shares one table
    is_open = len(sides) == 1 and bool(density or not order)
    axes = tuple(
        Axis.about(side, *map(_as_array, span), is_open, dtype)
        for side, span in zip(sides, spans, strict=True)
    )

    observed, rounding, constraints = None, np.zeros((size, size)), given
    if points is not None:
        z = namespace(points, axes[0].scale).stack(
            [a.z_of(points[:, i]) for i, a in enumerate(axes)], 1
        )
        observed = integrand.at(points, z)
        complaint = "has a feature that is not finite, or a prior of zero."
        ok = namespace(observed).isfinite(observed).all(1)
        observed = require(ok, observed.T, "samples", complaint).T
    if targets is None:
        means = contracted("n,nk->k", counts / counts.sum(), observed[:, :-1])
        constraints = given = given.shifted(means)
    elif not function:
        constraints, rounding = _standardised(given, axes[0], arrays)
    cells = boxes([_first_cells(axis, bool(function), len(axes), resolution) for axis in axes])
    problem = DensityProblem(
        axes,
        *_first_rule(integrand, axes, cells, _BLIND_RINGS * (bool(function) and len(axes) == 1)),
        given,
        constraints,
        rounding,
        observed,
        counts,
        np.zeros((), dtype),
        integrand,
        statistics,
        columns_of(samples, "samples"),
        dtype,
    )
    if targets is None and not function:
        raw = dataclasses.replace(given, lower=problem.moments_from_conditioned(given.lower))
        problem = dataclasses.replace(problem, given=raw)
    return problem


def _as_array(value: Any) -> Array:
    return value if is_traced(value) else np.asarray(value, float)


def _read_support(support: Any) -> list[tuple[float, float]]:
    if is_traced(support):
        raise ValueError("support is traced, but it decides the quadrature. Close over it.")
    sides = np.atleast_2d(np.asarray(numbers(support, "support"), float))
    if sides.shape not in ((1, 2), (2, 2), (3, 2)) or not (sides[:, 0] < sides[:, 1]).all():
        raise ValueError(
            f"support must be (low, high) with low < high, or such a pair for each of two or three "
            f"axes, not {support!r}. Use numpy.inf for an end that is not there."
        )
    return list(map(tuple, sides.tolist()))


def _read_order(features: Any, axes: int) -> int:
    """Zero for a function."""
    if callable(features):
        return 0
    if not hasattr(features, "__index__") or np.ndim(features) or not 1 <= features <= MAX_ORDER:
        raise ValueError(
            f"features must be a number of powers from 1 to {MAX_ORDER}, or one function from a "
            f"point to all its features, not {features!r}."
        )
    if axes > 1:
        raise ValueError("In a box, features must be a function from a point to its features.")
    return operator.index(features)


def read_points(data: Any, name: str, axes: int) -> Array:
    """`[..., axes]`. On a line, the points have no such axis."""
    points = numbers(data, name)
    if axes > 1 and points.shape[-1:] != (axes,):
        raise ValueError(f"{name} has shape {points.shape}, but a point has {axes} coordinates.")
    return points if axes > 1 else points[..., None]


def _read_samples(samples: Any, sample_weight: Any, sides: list) -> tuple[Array, Array]:
    if samples is None:
        if sample_weight is not None:
            raise ValueError("sample_weight needs samples.")
        return None, None
    same_rows(indexes(samples=samples, sample_weight=sample_weight))
    points = read_points(samples, "samples", len(sides))
    if not points.size or points.size != len(points) * len(sides):
        raise ValueError(f"samples has shape {np.shape(samples)}, but must have a row for each.")
    points = finite(points.reshape(len(points), -1), "samples")
    low, high = np.array(sides, points.dtype if points.dtype.kind == "f" else float).T
    points = require(
        (points >= low) & (points <= high), points, "samples", "= {} is outside the support."
    )
    counts = (
        np.ones(len(points))
        if sample_weight is None
        else sample_weights(sample_weight, len(points))
    )
    return points, counts.astype(float)


def _spans(sides: list, points: Array, counts: Array, moments: Constraints | None) -> list[tuple]:
    """Where the mass is on each axis, and how wide; NaN if that is unknown."""
    if moments is not None:
        raw = known(sum(moments.ends) / 2)
        xp = namespace(raw)
        if len(raw) == 1:
            return [(raw[0], xp.minimum(raw[0] - sides[0][0], sides[0][1] - raw[0]))]
        least = np.finfo(raw.dtype).eps * raw[0] ** 2
        return [(raw[0], xp.sqrt(xp.maximum(xp.abs(raw[1] - raw[0] ** 2), least)))]
    if points is None:
        return [(np.nan, np.nan)] * len(sides)
    points, shares = known(points), known(counts / counts.sum())
    centre = points[0] + contracted("n,nk->k", shares, points - points[0])
    spread = contracted("n,nk->k", shares, (points - centre) ** 2) ** 0.5
    return list(zip(centre, spread, strict=True))


def _standardised(given: Constraints, axis: Axis, arrays: list) -> tuple[Constraints, Array]:
    """The moments of z, and what the rounding of each raw moment may add to them."""

    def terms(raw: Array, *frame: Array) -> Array:
        origin, scale = frame[0] + frame[1] * frame[2], frame[1]
        change = binomial(-origin / scale, 1 / scale, len(raw))[1:]
        return change * namespace(raw, change).append(1, raw)

    def narrow(*given: Array) -> Array:
        return terms(*given).sum(1)

    def wide(*given: Array) -> Array:
        return narrow(*(joined(x, None) for x in given)).astype(np.float32)

    parts = given.lower, axis.centre, axis.scale, axis.shift
    moments = (widened(wide, narrow) if given.lower.dtype == np.float32 else narrow)(*parts)
    eps = max(np.finfo(x.dtype).eps for x in (given.lower, *arrays) if x.dtype.kind == "f")
    return dataclasses.replace(given, lower=moments), terms(*map(known, parts))[:, 1:] * eps / 2


def _first_cells(axis: Axis, is_blind: bool, axes: int, resolution: int) -> Cells:
    """If nothing says where the mass is, the first rule is finer, and reaches further."""
    if axes > 1:
        inner = np.array([1.0, 2, 4, 6, 8] if axes == 2 else [2.0, 4, 8])
        inner = inner[-1:] if np.isfinite(axis.support).all() and axis.ends[1] <= 8 else inner
        even = 8 if axes == 2 else 4
    elif is_blind:
        inner, even = np.sinh(np.arange(1, 34) / 6), 32
    else:
        inner, even = (
            np.array([0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 64]),
            32 if axis.is_open else 8,
        )
    low, high, ring = axis.cells(inner, even, axes)
    finer = cut(Cells(low[:, None], high[:, None], ring), 0, resolution)
    return Cells(finer.low[:, 0], finer.high[:, 0], finer.ring)


def _first_rule(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells, reach: int) -> tuple:
    """The rule, the rings beyond it, and enough of their nodes to see if a density reaches them."""
    if is_traced(cells):  # each is in both, and has no volume in one
        inner = cells._replace(high=jnp.where(cells.ring[:, None] <= reach, cells.high, cells.low))
        rings = cells._replace(high=jnp.where(cells.ring[:, None] > reach, cells.high, cells.low))
    else:
        inner, rings = (
            jax.tree.map(lambda x, i=i: x[i], cells)
            for i in (cells.ring <= reach, cells.ring > reach)
        )
        if integrand.functions and all(x.kind != "traced" for x in integrand.functions):
            _require_defined(integrand, axes, inner)
            inner = _surveyed(integrand, axes, inner) if len(axes) == 1 else inner
    outside = nodes_of(integrand, axes, rings, ORDERS[1] if len(axes) == 1 else 3)
    rule = rule_on(integrand, axes, inner)
    if not is_traced(rule) and not (rule.own.log_mass > -np.inf).any():
        raise ValueError("The prior is zero wherever it was tried. Narrow the support to its mass.")
    return rule, rings, outside


def _require_defined(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells) -> None:
    """Far out, and at single points, a NaN is overflow or 0/0. Elsewhere it is a mistake."""
    t = cells.low + (cells.high - cells.low) * 0.381966
    x, z = (np.stack([axis.at(t[:, i])[j] for i, axis in enumerate(axes)], 1) for j in (0, 1))
    columns, inner = integrand.at(x, z), (np.abs(z) < 100) & (np.abs(t) < 16)
    if (bad := np.isnan(columns).any(1) & (columns[:, -1] != -np.inf) & inner.all(1)).any():
        raise ValueError(
            f"The features or the prior are NaN at {x[bad.argmax()].squeeze()}, which is in the "
            "support. Narrow the support to where they are defined."
        )


def _surveyed(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells) -> Cells:
    """Cells that resolve the user's functions, whose spikes two coarse rules could both miss."""
    settled, totals = [], None
    while len(cells.low) and sum(len(x.low) for x in (cells, *settled)) < _MOST_SURVEYED:
        _, own, finer = rule_on(integrand, axes, cells, _SURVEY)
        (mass, sums, _), (more, finely, sizes) = (
            (
                (p := np.exp(x.log_mass)).sum(-1),
                *(contracted("...n,...nk->...k", p, f) for f in (x.values, np.abs(x.values))),
            )
            for x in (own, finer)
        )
        sizes = np.c_[more, sizes[:, 0]]
        totals = sizes.sum(0) if totals is None else totals
        misses = np.abs(np.c_[more - mass[:, None], finely[:, 0] - sums])
        eps = max(1e-11, *(64 * x.eps for x in integrand.functions))
        rough = (misses > eps * totals).any(1)
        settled.append(jax.tree.map(lambda x: x[~rough], cells))  # noqa: B023
        cells = cut(jax.tree.map(lambda x: x[rough], cells), 0, 2)  # noqa: B023
    cells = Cells(*map(np.concatenate, zip(cells, *settled, strict=True)))
    return jax.tree.map(lambda x: x[np.argsort(cells.low[:, 0])], cells)
