"""A density on an interval or a box."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, Logits, float_dtype, is_traced, namespace
from jaxent._float64 import joined, widened
from jaxent.constraints import Constraints
from jaxent.constructors.family import Statistics, labels_of
from jaxent.constructors.targets import arranged_goals, build_constraints
from jaxent.densities.axes import Axis, standardised
from jaxent.densities.integrand import Function, Integrand, binomial
from jaxent.densities.problem import DensityProblem, known
from jaxent.densities.rule import contracted
from jaxent.densities.survey import first_rule
from jaxent.features.base import as_names
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import finite, require, sample_weights
from jaxent.inputs.labels import columns_of, unwrapped
from jaxent.inputs.matching import indexes, same_rows
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem

MAX_ORDER = 20
_MOST_RESOLUTION = {1: 256, 2: 4, 3: 2}  # by the number of axes


@on_automatic_axes
@np.errstate(all="ignore")
def density_problem(
    features: int | Callable[[Any], Any],
    targets: Any = None,
    *,
    support: Any,
    samples: Any = None,
    prior: Any = None,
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
        prior: A function from a point to a density, which need not be normalised; or `Logits` of
            a function to its logarithm, which cannot underflow.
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
    is_log, prior = isinstance(prior, Logits), unwrapped(prior)
    if prior is not None and not callable(prior):
        raise TypeError("prior must be a function from a point to its density, such as a pdf.")
    if not 1 <= operator.index(resolution) <= (most := _MOST_RESOLUTION[len(sides)]):
        raise ValueError(f"resolution must be from 1 to {most} here, but is {resolution}.")
    order = _read_order(features, len(sides))
    points, counts = _read_samples(samples, sample_weight, sides)
    arrays = [x for x in jax.tree.leaves(targets) if hasattr(x, "dtype")]
    dtype = float_dtype(*arrays if points is None else [points])
    points = points if points is None or is_traced(points) else np.asarray(points, float)

    middle = np.array([Axis.about(side, np.nan, np.nan, False, float).origin for side in sides])
    function = None if order else Function.of(features, middle)  # type: ignore[arg-type]
    statistics = _statistics(function.size if function else order, bool(order), names, targets)
    goals = arranged_goals(FeatureOrder(statistics), targets, l1, l2)
    precision = np.dtype(jnp.result_type(float) if is_traced(goals) else float)
    given = build_constraints(goals, statistics, 0, precision)
    given = dataclasses.replace(given, remainder=None)
    if order and (given.upper is not None or is_traced(given.variance) or given.variance.any()):
        # Bounds and penalties are on single raw moments, which no other basis keeps apart.
        function = Function.of(lambda x: jnp.stack([x ** (j + 1) for j in range(order)]), middle)
    integrand = Integrand.of(function or order, prior and Function.of(prior, middle), is_log, dtype)

    spans = _spans(sides, points, counts, given if order and targets is not None else None)
    if is_traced(spans) and (function or integrand.prior and integrand.prior.kind == "python"):
        spans = [(np.nan, np.nan)] * len(sides)  # so that the functions are given concrete points
    is_open = len(sides) == 1 and (prior is not None or not order)
    pairs = zip(sides, spans, strict=True)
    axes = tuple(Axis.about(side, mean, sd, is_open, dtype) for side, (mean, sd) in pairs)

    observed: Array = None if points is None else _at_samples(integrand, axes, points)
    constraints, rounding = given, np.zeros((statistics.size,) * 2)
    if targets is None:
        means = contracted("n,nk->k", counts / counts.sum(), observed[:, :-1])
        constraints = given.shifted(means)
    else:
        eps = max(np.finfo(x.dtype).eps for x in (given.lower, *arrays) if x.dtype.kind == "f") / 2
        constraints, terms = (given, _hard(given)) if function else _standardised(given, axes[0])
        rounding = terms * float(eps)
    sizes = abs(constraints.bound(0) if constraints.upper is not None else constraints.lower)
    if function and not is_traced(sizes) and (sizes > 1e-10 * integrand.largest).any():
        raise ValueError(f"The moments are too large for {dtype}. Rescale the features.")
    return DensityProblem(
        axes,
        *first_rule(integrand, axes, resolution),
        None if targets is None or function else given,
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


def _statistics(size: int, has_powers: bool, names: Any, targets: Any) -> Statistics:
    if has_powers and names is None:
        names = "x", *(f"x^{j}" for j in range(2, size + 1))
    return Statistics((size,), as_names(names, size) or labels_of(targets, (size,)))


def _at_samples(integrand: Integrand, axes: tuple[Axis, ...], points: Array) -> Array:
    columns = integrand.at(points, standardised(axes, points))
    ok = namespace(columns).isfinite(columns).all(1)
    complaint = "has a feature that is not finite, or a prior of zero."
    return require(ok, columns.T, "samples", complaint).T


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
    if sample_weight is None:
        return points, np.ones(len(points))
    return points, sample_weights(sample_weight, len(points)).astype(float)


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


def _hard(given: Constraints) -> Array:
    """`[k, k]`, with the exact targets on its diagonal."""
    lower, upper, variance = map(known, (*given.ends, given.variance))
    xp = namespace(lower, upper, variance)
    return xp.diag(xp.where((lower == upper) & (variance == 0), lower, 0))


def _standardised(given: Constraints, axis: Axis) -> tuple[Constraints, Array]:
    """The moments of z, and what each raw moment adds to them."""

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
    return dataclasses.replace(given, lower=moments), terms(*map(known, parts))[:, 1:]
