"""How well the data pin down a fit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import _lapack, duality
from jaxent._arrays import Array, cast_floats, dot, float_dtype, is_traced, pytree, row_sums
from jaxent._compiled import compiled
from jaxent._float64 import widen, widened
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, finite, masses, require
from jaxent.inputs.matching import require_rows, row_index
from jaxent.models.base import Model
from jaxent.models.table import Table
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.solvers.scaled import ScaledProblem
from jaxent.table_problem import TableProblem, require_table

MAX_WEIGHTS = 4096
_PSEUDO = "A pseudo-likelihood counts each pair of sites twice, so"
Kind = Literal["classical", "sandwich"] | None


@on_automatic_axes
def _in_float64(
    compute: Callable, weights: Any, problem: Problem, *arguments: Any, **options: Any
) -> Any:
    """Inverting a Hessian squares the condition number, which float32 can seldom afford."""
    if problem.size > MAX_WEIGHTS:
        raise ValueError(
            f"Inference forms the Hessian, which is limited to {MAX_WEIGHTS} weights; this problem "
            f"has {problem.size}. Bootstrap the sample weights instead."
        )
    weights, eps = duality.flat_weights(weights, problem), float(np.finfo(problem.dtype).eps)
    problem = problem.near(weights)

    def narrow(weights: Array, problem: Problem, *arguments: Any) -> Any:
        return compute(weights, problem, eps, *arguments, **options)

    def wide(*given: Any) -> Any:
        return cast_floats(narrow(*_widen(given)), np.float32)

    if problem.dtype == np.float64:
        return narrow(weights, problem, *arguments)
    if is_traced(weights, problem, arguments):
        return widened(wide, narrow)(weights, problem, *arguments)
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return wide(weights, problem, *arguments)


_widen = compiled(widen)


@pytree
class _Information:
    """The curvature of the mean log-likelihood at a fit, in the solver's units.

    Attributes:
        units: Those of the weights.
        inverse: A generalised inverse of covariance plus penalty, over the free weights.
        null: Orthonormal columns, or zeros, that span what is not identified, in units of `scale`.
    """

    model: Any
    units: Array
    probs: Array
    free: Array
    covariance: Array
    inverse: Array
    null: Array
    scale: Array

    @classmethod
    def at(cls, weights: Array, problem: Problem, eps: Array) -> _Information:
        """`eps` is the precision of the data and of the fit."""
        scaled = ScaledProblem.of(problem)
        model: Any = scaled.model
        point, penalty = problem.to_conditioned(weights) / scaled.scale, scaled.constraints.variance
        free = (weights != 0) | ~scaled.constraints.has_kink
        if isinstance(problem, TableProblem):
            probs = model.softmax(point)[0]
            covariance = model.covariance(probs)
            fixed = jax.lax.stop_gradient((model, probs, covariance))
            lasting, rounding = _without_faded(*fixed, _faded(probs, problem, eps))
        else:
            probs, covariance = None, model.expand(point, True).covariance
            lasting, rounding = _with_rounding(*jax.lax.stop_gradient((model, point, covariance)))
        scale, null = _unidentified(lasting, rounding, jax.lax.stop_gradient(penalty), free, eps)
        scaling, projection = jnp.outer(scale * free, scale * free), dot(null, null.T)
        matrix = (covariance + jnp.diag(penalty)) * scaling + jnp.diag(~free)
        matrix -= dot(projection, matrix)
        matrix -= dot(matrix, projection)
        inverse = (_lapack.inverse(matrix + projection) - projection) * scaling
        return cls(model, scaled.scale, probs, free, covariance, inverse, null, scale)


def _faded(probs: Array, problem: TableProblem, eps: Array) -> jax.Array:
    """The outcomes that a boundary solution may be ruling out, however far the solver went."""
    faded = probs < eps**1.5
    if problem.observed is not None:
        faded = (faded | (probs < eps**0.75 / problem.shape[1])) & (problem.counts == 0)
    return faded & (probs > 0)


def _without_faded(table: Table, probs: Array, covariance: Array, faded: Array) -> tuple:
    """The covariance of the other outcomes, and the rounding error of its diagonal.

    A direction in which only faded outcomes move is not identified. In any other direction they are
    an ordinary tail, and their information counts.
    """
    kept = jnp.where(faded, 0, probs)
    kept /= row_sums(kept)
    covariance = jax.lax.cond(faded.any(), table.covariance, lambda _: covariance, kept)
    eps = jnp.finfo(probs.dtype).eps
    squares = table.features.moments((table.shares[:, None] * kept).ravel()) ** 2
    if table.features.is_dense and not table.features.weight_shape[1:]:
        return covariance, eps * (jnp.diagonal(covariance) + eps * squares)
    return covariance, eps * (
        table.features.variances(table.shares, kept) + squares * (len(probs) == 1)
    )


def _with_rounding(model: Model, point: Array, covariance: Array) -> tuple[jax.Array, jax.Array]:
    """The rounding in a user's function is unknown, but shows when its last digits are changed."""
    variance = jnp.abs(jnp.diagonal(covariance))
    unit = jnp.where(variance > 0, jax.lax.rsqrt(variance), 0)
    nudge = 4 * model.eps * (jnp.abs(point) + jnp.minimum(unit, 1))
    change = jnp.abs(model.expand(point + nudge, True).covariance - covariance)
    return covariance, variance * (model.eps + (change * unit * unit[:, None]).max(1) / 4)


def _unidentified(
    covariance: Array, rounding: Array, penalty: Array, free: Array, eps: Array
) -> tuple[jax.Array, jax.Array]:
    """A scale for each weight, and the directions whose curvature may be mere rounding."""
    least = jnp.finfo(covariance.dtype).eps
    magnitude = rounding / least + penalty
    scale = jax.lax.rsqrt(jnp.where(magnitude > 0, magnitude, 1))
    matrix = (covariance + jnp.diag(penalty)) * jnp.outer(scale * free, scale * free)
    values, vectors = _lapack.eigh(matrix + jnp.diag(~free))
    largest = jnp.diagonal(matrix).max()
    flat = values < (64 * least + (8 * eps) ** 2 * largest) * jnp.maximum(values[-1], 1)
    return scale * jax.lax.rsqrt(jnp.where(largest > 0, largest, 1)), vectors * flat


def weight_covariance(
    weights: Any, problem: Problem, *, kind: Kind = None, n_observations: Any = None
) -> jax.Array:
    """The covariance of fitted weights, `[k, k]` over the flattened weights.

    Sample weights and counts are frequencies. With `l2` the Hessian includes the penalty. A weight
    that is not identified (a redundant feature, a diverging weight, any weight of an unpenalised
    classifier with no reference class) has an infinite variance. One that is held at zero by a
    bound or by `l1` has NaN. The covariances of either with other weights are NaN.

    Args:
        weights: The fitted weights. At most 4,096.
        problem: The problem that they solve.
        kind: `"classical"` is the inverse Hessian H⁻¹ of the total log-likelihood. `"sandwich"` is
            H⁻¹ B H⁻¹, with B the sum of the outer products of the observations' centred scores; it
            stays right when the model is wrong, and is the sampling error of a penalised fit. By
            default classical; but a pseudo-likelihood has only the sandwich, clustered by sample.
        n_observations: The size of the sample behind the targets, if the problem holds no data.
    """
    return _uncertainty(weights, problem, kind, n_observations)[0]


def _uncertainty(
    weights: Any, problem: Problem, kind: Kind, n_observations: Any
) -> tuple[jax.Array, jax.Array]:
    """The covariance and the standard errors."""
    if kind is None:
        kind = "classical" if problem.is_likelihood else "sandwich"
    if kind == "classical" and not problem.is_likelihood:
        raise ValueError(f"{_PSEUDO} its classical errors are too small. Leave out kind=.")
    if kind not in ("classical", "sandwich"):
        raise ValueError(f"kind must be 'classical' or 'sandwich', not {kind!r}.")
    if kind == "sandwich":
        require_table(problem, "kind='sandwich', which takes each observation's score,")
    if n_observations is not None:
        n_observations = masses(n_observations, "n_observations", problem.dtype)
        check_shape(n_observations, "n_observations", ())
    elif not problem.has_data:
        raise ValueError(
            "Standard errors need a sample size: give the problem its data, or pass n_observations."
        )
    return _in_float64(_covariance, weights, problem, n_observations, kind=kind)


@functools.partial(compiled, static_argnames="kind")
def _covariance(
    weights: Array, problem: Any, eps: Array, total: Array | None, kind: Kind
) -> tuple[jax.Array, jax.Array]:
    information = _Information.at(weights, problem, eps)
    table, probs, covariance = information.model, information.probs, information.inverse
    if kind == "sandwich":
        filling = problem.score_covariance(table, probs)
        covariance = dot(covariance, dot(filling, covariance))
    to_user = jax.vmap(lambda column: problem.from_conditioned(column * information.units), 1, 1)
    total = problem.n_observations if total is None else total
    covariance = to_user(to_user(covariance).T) / total
    reach = to_user(jnp.diag(information.scale))
    reach /= jnp.abs(reach).max(1, keepdims=True)
    unidentified = jnp.linalg.norm(dot(reach, information.null), axis=1) > eps**0.4
    known = information.free & ~unidentified
    unknown = jnp.where(jnp.diag(unidentified & information.free), jnp.inf, jnp.nan)
    covariance = jnp.where(known & known[:, None], covariance, unknown)
    return covariance, jnp.sqrt(jnp.diagonal(covariance)).reshape(problem.weight_shape)


def standard_errors(
    weights: Any, problem: Problem, *, kind: Kind = None, n_observations: Any = None
) -> jax.Array:
    """The standard error of each weight: the root of the diagonal of `weight_covariance`.

    >>> import jaxent
    >>> coin = jaxent.moment_problem([0, 1], counts=[2, 8])
    >>> print(jaxent.standard_errors(jaxent.solve(coin).weights, coin).round(4))  # √(1/2 + 1/8)
    [0.7906]
    """
    return _uncertainty(weights, problem, kind, n_observations)[1]


@pytree
class FitStatistics:
    """Measures of fit, with counts and sample weights as frequencies.

    Attributes:
        log_likelihood: The total, Σ count·log P(y|x).
        aic: −2·log_likelihood + 2·n_parameters.
        bic: −2·log_likelihood + n_parameters·log(n_observations).
        g_squared: The deviance 2 Σ count·log(count / fitted count).
        degrees_of_freedom: Those of `g_squared`: the available outcomes, less one for each
            context, less `n_parameters`. Outcomes that a boundary solution rules out do not count.
        n_parameters: The rank of the free weights' information; with `l2`, their effective number.
        n_observations: The total count.
    """

    log_likelihood: Array
    aic: Array
    bic: Array
    g_squared: Array
    degrees_of_freedom: Array
    n_parameters: Array
    n_observations: Array

    def __repr__(self) -> str:
        return "\n".join(
            f"{f.name:<20}{getattr(self, f.name):{_style(getattr(self, f.name))}}"
            for f in dataclasses.fields(self)
        )


def _style(value: Any) -> str:
    return (
        ".8g"
        if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer)
        else ""
    )


def fit_statistics(weights: Any, problem: Problem) -> FitStatistics:
    """Total log-likelihood, AIC, BIC and G² of a fit to observed data."""
    if not problem.is_likelihood:
        raise ValueError(f"{_PSEUDO} it has no AIC, BIC or G². Compare fits on held-out data.")
    return _in_float64(_fit_statistics, weights, require_table(problem, "fit_statistics"))


@compiled
def _fit_statistics(weights: Array, problem: TableProblem, eps: Array) -> FitStatistics:
    counts, totals, information = (
        problem.counts,
        problem.context_counts,
        _Information.at(weights, problem, eps),
    )
    size = totals.sum()
    total = size * duality.log_likelihood(weights, problem)
    seen = counts > 0
    log_shares = jnp.log(jnp.where(seen, counts, 1) / jnp.where(seen, totals[:, None], 1))
    log_probs = jnp.where(seen, duality.table_of_log_probs(weights, problem), 0)
    parameters = jnp.sum(information.inverse * information.covariance)
    parameters = jnp.where(problem.bounds.variance.any(), parameters, parameters.round())
    # A vanishing outcome is fitted exactly, by weights that are not counted as parameters.
    direction = information.scale * dot(information.null, jnp.cos(jnp.arange(len(weights))))
    moved = jnp.abs(information.model.centred_scores(information.probs, direction)) > eps**0.4
    remaining = information.model.available & ~(moved & ~seen)
    cells = jnp.sum((totals > 0) * (remaining.sum(1) - 1))
    aic, bic = 2 * (parameters - total), parameters * jnp.log(size) - 2 * total
    deviance = jnp.maximum(2 * jnp.sum(counts * (log_shares - log_probs)), 0)
    return FitStatistics(total, aic, bic, deviance, cells - parameters, parameters, size)


def effective_sample_size(probs: Any) -> jax.Array:
    """Kish's (Σ p)² / Σ p²: the size of an unweighted sample as precise as this reweighting.

    >>> import jaxent
    >>> print(jaxent.effective_sample_size([0.5, 0.5, 0.0]))
    2.0
    """
    probs = masses(probs, "probs")
    dtype = float_dtype(probs)
    probs = probs.astype(np.promote_types(probs.dtype, dtype))
    largest = probs.max(-1, keepdims=True)
    largest = require(largest > 0, largest, "the largest of probs", "is zero: there is no mass.")
    probs = probs / largest
    return jnp.asarray(probs.sum(-1) ** 2 / (probs * probs).sum(-1), dtype)


def reweighted_mean(weights: Any, problem: Problem, values: Any) -> tuple[jax.Array, jax.Array]:
    """The mean of `values` `[n]` under a reweighting of n sampled units, and its standard error.

    The error is that of a calibration estimator with fixed targets: √(Σ p²·e²), where e is what
    is left of the values after their p-weighted regression on the features that bind. With
    `counts`, each row stands for that many units.
    """
    problem = require_table(problem, "reweighted_mean")
    if len(problem.features.rows) != 1:
        raise ValueError(
            "reweighted_mean needs a moment_problem, whose outcomes are the sampled units."
        )
    if problem.from_data:
        raise ValueError(
            "reweighted_mean takes the targets as fixed, but this problem's are its own observed "
            "means. Give it targets."
        )
    index, headers, values = (
        row_index(values, "values"),
        frames.headers(values),
        numbers(values, "values"),
    )
    check_shape(values, "values", problem.features.rows)
    values = finite(values if values.dtype.kind == "f" else values.astype(float), "values", headers)
    values = require_rows(values, index, problem.layout.index, "values")
    if not (isinstance(values, np.ndarray) and is_traced(weights, problem)):
        return _in_float64(_reweighted_mean, weights, problem, values)
    # The trace narrows the values, which would lose a small spread about a large mean.
    centre = float(np.median(values))
    mean, error = _in_float64(_reweighted_mean, weights, problem, values - centre)
    return mean + centre, error


@compiled
def _reweighted_mean(
    weights: Array, problem: TableProblem, eps: Array, values: Array
) -> tuple[jax.Array, jax.Array]:
    values = values.astype(problem.dtype)
    information = _Information.at(weights, problem, eps)
    table, probs = information.model, information.probs[0]
    mean = jnp.sum(probs * values)
    slopes = dot(information.inverse, table.features.moments(probs * (values - mean)))
    residuals = values - mean - table.centred_scores(information.probs, slopes)[0]
    units = 1 if problem.observed is None else jnp.where(probs > 0, problem.counts[0], 1)
    return mean, jnp.linalg.norm(probs * residuals / jnp.sqrt(units))
