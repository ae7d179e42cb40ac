"""A fitted model, applied to new data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, Logits, dot
from jaxent._compiled import compiled
from jaxent._float64 import joined, widen, widened
from jaxent.constructors.assembly import Data, rounding_of
from jaxent.constructors.conditional import of_candidates
from jaxent.constructors.outcomes import Outcomes
from jaxent.constructors.priors import logarithm, read_prior
from jaxent.constructors.targets import Goals
from jaxent.features.base import FeatureMap
from jaxent.features.coding import coded
from jaxent.fitting.solution import Solution
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import reworded
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem, require_table

Parts = tuple[Array, Array]  # an array as it was narrowed, and what it lost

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
    is_fit = isinstance(solution, Solution)
    weights = duality.flat_weights(solution.weights if is_fit else solution, problem)
    lost = solution.remainder.ravel() if is_fit and solution.remainder is not None else None
    with reworded("^(features|columns|X)\\b", "new"):
        features = coded(problem.features, new, groups is not None)
        if len(problem.features.rows) == 2:
            prior = _prior_of_candidates(problem, features) if prior is None else prior
            given = Data(mask=mask, prior=prior)
            candidates = of_candidates(features, groups, given, Goals(), problem.dtype)
            return _probs(weights, lost, candidates)
        if mask is not None or groups is not None:
            raise ValueError("A moment problem has one context, so it takes no mask and no groups.")
        return _on_fitted_scale(weights, lost, problem, features, prior)


def _in_float64(formula: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile a formula of weights and a problem so that large weights can cancel in it."""

    def narrow(weights: Array, lost: Array | None, *rest: Any) -> jax.Array:
        return formula(weights, *rest)

    def wide(weights: Array, lost: Array | None, *rest: Any) -> jax.Array:
        return formula(joined(weights, lost), *widen(rest)).astype(np.float32)

    def either(weights: Array, lost: Array | None, problem: TableProblem, *rest: Any) -> jax.Array:
        chosen = narrow if problem.dtype == np.float64 else widened(wide, narrow)
        return chosen(weights, lost, problem, *rest)

    return compiled(either)


_probs = _in_float64(duality.probs)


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
    weights: Array, lost: Array | None, problem: TableProblem, features: FeatureMap, prior: Any
) -> Array:
    outcomes = Outcomes(features, "new")
    if prior is None and problem.layout.has_prior:
        raise ValueError(_NO_PRIOR.format("outcomes"))

    def read(data: Any) -> Array:
        values = numbers(data, "prior")
        return values if values.ndim == 0 else outcomes.prior(data)

    prior = read_prior(prior, read)
    log_prior = np.zeros(()) if prior is None else logarithm(prior, problem.dtype)
    features, offsets = features.prepared(problem.dtype, None, True)
    parts = [
        (x.astype(problem.dtype), *rounding_of((x,), problem.dtype)) for x in (log_prior, *offsets)
    ]
    return _mass(weights, lost, problem, features, parts[0], parts[1:])


@_in_float64
def _mass(
    weights: Array,
    fitted: TableProblem,
    features: FeatureMap,
    log_prior: Parts,
    offsets: list[Parts],
) -> jax.Array:
    old_prior = jnp.zeros((), fitted.dtype) if fitted.log_prior is None else fitted.log_prior[0]
    level = jax.lax.stop_gradient(old_prior.max())
    log_total = jax.nn.logsumexp(fitted.features.scores(weights) + (old_prior - level))
    rounded, rest = map(jnp.hstack, zip(*offsets, strict=True))
    shift = rounded - jnp.hstack(fitted.offsets)
    shift += rest - jnp.hstack(fitted.layout.offset_rounding or ())
    scores = features.scores(weights) + dot(shift[0], weights)
    return jnp.exp(scores + (log_prior[0] - level + log_prior[1]) - log_total)
