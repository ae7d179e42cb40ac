"""A fitted model, applied to new data."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, Logits, dot, is_traced
from jaxent._compiled import compiled
from jaxent.constructors.assembly import Data, rounding_of
from jaxent.constructors.conditional import of_candidates
from jaxent.constructors.outcomes import Outcomes
from jaxent.constructors.priors import logarithm, read_prior
from jaxent.constructors.targets import Goals
from jaxent.features.base import FeatureMap, Offsets
from jaxent.features.coding import coded
from jaxent.fitting.solution import Solution
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import reworded
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem, require_table

_NO_PRIOR = (
    "The model was fitted with a prior that does not extend to the new {}. Pass theirs as prior=, "
    "on the same scale."
)


@on_automatic_axes
def predict(
    solution: Solution | Any,
    problem: Problem,
    new: Any,
    *,
    mask: Any = None,
    prior: Any = None,
    groups: Any = None,
) -> jax.Array:
    """The fitted probabilities of new data, coded as the problem's own data was.

    A classifier or a conditional problem gives P(y|x), `[N, Y]`, or one for each row with `groups`.
    A moment problem gives q·exp(w·f) / Z for each row. That Z is the fitted one, so new cells are
    on the scale of the old, and need not sum to one.

    Args:
        solution: The fit, or its weights.
        problem: The problem that it solves.
        new: Raw data in the form of the training data, or a feature map. Columns are matched by
            name, and a frame may have others besides. Levels, classes, the intercept and the
            reference class are those of the fit. A new level switches on no indicator.
        mask: Which new candidates are available.
        prior: That of the new data. It is needed if the fit had a prior for each context or
            outcome; one that all contexts shared is reused. A moment problem also takes a scalar.
        groups: For a long table, the id of each row's choice set.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> print(jaxent.predict(jaxent.solve(die), die, [6, 7]).round(3))
    [0.347 0.504]
    """
    if not isinstance(problem, Problem):
        raise TypeError(
            f"predict takes a solution and then a Problem, not {type(problem).__name__}."
        )
    problem = require_table(problem, "predict")
    weights = solution.weights if isinstance(solution, Solution) else solution
    weights = duality.flat_weights(weights, problem)
    with reworded("^(features|columns|X)\\b", "new"):
        features = coded(problem.features, new, groups is not None)
        if len(problem.features.rows) == 2:
            prior = _prior_of_candidates(problem, features) if prior is None else prior
            given = Data(mask=mask, prior=prior)
            return duality.probs(
                weights, of_candidates(features, groups, given, Goals(), problem.dtype)
            )
        if mask is not None or groups is not None:
            raise ValueError("A moment problem has one context, so it takes no mask and no groups.")
        return _on_fitted_scale(weights, problem, features, prior)


def _prior_of_candidates(problem: TableProblem, features: FeatureMap) -> Logits | None:
    shared = problem.layout.shared_log_prior
    fitted, new = problem.features.outcome_labels, features.outcome_labels
    same_outcomes = fitted is None or new is None or fitted.same_as(new)
    if shared is not None and features.rows[1:] == shared.shape and same_outcomes:
        return Logits(shared)
    if problem.layout.has_prior:
        raise ValueError(_NO_PRIOR.format("candidates"))
    return None


def _on_fitted_scale(
    weights: Array, problem: TableProblem, features: FeatureMap, prior: Any
) -> Array:
    outcomes = Outcomes(features, "new")
    if prior is None and problem.layout.has_prior:
        raise ValueError(_NO_PRIOR.format("outcomes"))

    def read(data: Any) -> Array:
        values = numbers(data, "prior")
        return values if values.ndim == 0 else outcomes.prior(data)

    prior = read_prior(prior, read)
    level, log_total = _log_total(weights, problem)
    fitted = _Fitted(weights, level, log_total, problem.offsets, problem.layout.offset_rounding)
    # New points need not lie near each other, so an offset of their own may not save their digits.
    widen = problem.dtype == np.float32 and not is_traced(fitted, features, prior)
    dtype = np.dtype(np.float64) if widen else problem.dtype
    with jax.enable_x64(True) if widen else contextlib.nullcontext():
        log_prior = 0.0 if prior is None else logarithm(prior, dtype).astype(dtype)
        features, offsets = features.prepared(dtype, None, True)
        shift = tuple(offset.astype(dtype) for offset in offsets), rounding_of(offsets, dtype)
        return _mass(fitted, features, *shift, log_prior)


class _Fitted(NamedTuple):
    """log Z is `level`, the largest log q, plus `log_total`, plus the score of the offsets."""

    weights: Array
    level: Array
    log_total: Array
    offsets: Offsets
    rounding: Any


@compiled
def _log_total(weights: Array, problem: TableProblem) -> tuple[jax.Array, jax.Array]:
    log_prior = jnp.zeros((), problem.dtype) if problem.log_prior is None else problem.log_prior[0]
    level = jax.lax.stop_gradient(log_prior.max())
    return level, jax.nn.logsumexp(problem.features.scores(weights) + (log_prior - level))


@compiled
def _mass(
    fitted: _Fitted, features: FeatureMap, offsets: Offsets, rounding: Offsets, log_prior: Array
) -> jax.Array:
    shift = jnp.hstack(offsets) - jnp.hstack(fitted.offsets)
    shift += jnp.hstack(rounding) - jnp.hstack(fitted.rounding)
    weights = fitted.weights.astype(shift.dtype)
    scores = features.scores(weights) + dot(shift[0], weights)
    logs = scores + (log_prior - fitted.level) - fitted.log_total
    return jnp.exp(logs).astype(fitted.weights.dtype)
