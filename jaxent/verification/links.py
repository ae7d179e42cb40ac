"""The error of each link, for a given value of Ψ, and the size that its rounding is relative to."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, dot, row_sums
from jaxent._compiled import compiled
from jaxent.problem import Problem
from jaxent.solvers.scaled import ScaledProblem
from jaxent.table_problem import TableProblem


def _spread(problem: TableProblem, probs: Array) -> jax.Array:
    """Each feature's standard deviation."""
    table, scale = problem.conditioned().model.rescaled()
    return jnp.sqrt(table.features.variances(table.shares, probs)) / scale  # type: ignore[attr-defined]


def _magnitudes(problem: TableProblem, weights: Array, probs: Array) -> tuple[jax.Array, jax.Array]:
    """The sizes of the features and of the terms of Ψ, to which rounding is relative."""
    bound = problem.targets.bound(weights.reshape(problem.weight_shape)).ravel()
    features = _spread(problem, probs) + jnp.abs(duality.moments(weights, problem).ravel())
    features += jnp.abs(bound) + problem.bounds.variance * jnp.abs(weights)
    prior = (
        0
        if problem.log_prior is None
        else jnp.where(probs > 0, probs * jnp.abs(problem.log_prior), 0)
    )
    total = (
        problem.shares.sum() * (1 + np.log(problem.shape[1]))
        + dot(jnp.abs(weights), features)
        + jnp.sum(problem.shares[:, None] * prior)
    )
    return jnp.where(features > 0, features, 1), total


@compiled
def unit_steps(problem: Problem) -> jax.Array:
    """The change of each conditioned weight that moves the scores by about one."""
    scaled = ScaledProblem.of(problem)
    variance = scaled.model.typical_variance(jnp.zeros(problem.size, problem.dtype))
    spread = jnp.sqrt(variance + scaled.constraints.variance)
    return scaled.scale / jnp.where(spread > np.finfo(problem.dtype).eps ** 0.5, spread, 1)


@compiled
def random_point(problem: Problem, draws: Array, directions: Array) -> tuple[jax.Array, jax.Array]:
    """Weights that give scores of about one, with signs that the bounds allow; and directions."""
    steps = unit_steps(problem)
    weights, allowed = draws * steps / len(draws) ** 0.5, problem.bounds.admissible
    weights = jnp.where(allowed(weights) == 0, allowed(-weights), weights)
    return problem.from_conditioned(weights), jax.vmap(problem.from_conditioned)(directions * steps)


@compiled
def at_any_weights(
    problem: TableProblem,
    weights: Array,
    directions: Array,
    noise: Array,
    value: Array,
    gradient: Array,
    curves: Array,
) -> tuple[dict[str, Array], Array]:
    shares, bounds = problem.shares[:, None], problem.bounds
    log_probs = duality.table_of_log_probs(weights, problem)
    probs = jnp.exp(log_probs)
    sizes, magnitude = _magnitudes(problem, weights, probs)

    def lagrangian(probs: Array) -> jax.Array:
        return duality.lagrangian(weights, problem.as_given(probs), problem)

    least, slopes = jax.value_and_grad(lagrangian)(probs)
    # Divided by p̃(x), the slope is the same for every outcome: the multiplier of Σ P = 1.
    visible = shares * probs > jnp.finfo(probs.dtype).tiny ** 0.5
    slopes = jnp.where(visible, slopes / shares, 0)
    multipliers = (probs * slopes).sum(1, keepdims=True)
    others = [lagrangian(jax.nn.softmax(log_probs + size * noise)) for size in (0.1, 1)]
    moments = duality.moments(weights, problem).ravel()
    gap = (
        problem.targets.bound(weights.reshape(problem.weight_shape)).ravel()
        - bounds.variance * weights
        - moments
    )
    smooth = (weights != 0) | ~bounds.has_kink

    def hessian_error(direction: Array, curve: Array) -> jax.Array:
        scores = problem.features.scores(direction).reshape(problem.shape)
        centred = scores - row_sums(probs * scores)
        expected = (
            problem.features.moments((shares * probs * centred).ravel())
            + bounds.variance * direction
        )
        scale = sizes * jnp.maximum(
            dot(jnp.abs(direction), sizes) / magnitude, 1
        ) + bounds.variance * jnp.abs(direction)
        return jnp.max(jnp.where(smooth, jnp.abs(curve + expected) / scale, 0))

    errors = {
        "lagrangian": jnp.abs(value - least),
        "stationarity": jnp.maximum(
            jnp.max(jnp.where(visible, jnp.abs(slopes - multipliers) / (1 - log_probs), 0)),
            # Each multiplier is 1 − log Z(x), so their mean is 1 + Ψ − R.
            jnp.abs(jnp.sum(shares * (multipliers - 1)) - value + bounds.reward(weights)),
        ),
        "minimum": jnp.maximum(jnp.maximum(least, value) - jnp.minimum(*others), 0),
        "gradient": jnp.max(jnp.where(smooth, jnp.abs(gradient - gap) / sizes, 0)),
        "hessian": jax.vmap(hessian_error)(directions, curves).max(),
    }
    if problem.observed is not None:
        joint = problem.joint
        prior = (
            0
            if problem.log_prior is None
            else jnp.sum(joint * jnp.where(joint > 0, problem.log_prior, 0))
        )
        penalty = -bounds.shifted(-problem.features.moments(joint.ravel())).reward(weights)
        errors["likelihood"] = jnp.abs(
            value - (duality.log_likelihood(weights, problem) - prior - penalty)
        )
    return errors, magnitude


@compiled
def at_optimum(
    problem: TableProblem, weights: Array, given: Array, value: Array
) -> tuple[dict[str, Array], Array]:
    weights, bounds, probs = weights.ravel(), problem.bounds, problem.as_table(given)
    sizes, magnitude = _magnitudes(problem, weights, probs)
    relaxed = (
        problem.features.moments((problem.shares[:, None] * probs).ravel())
        + bounds.variance * weights
    )
    widest = _spread(problem, problem.model.uniform)
    scale = (
        _spread(problem, probs)
        + jnp.sqrt(bounds.variance)
        + 64 * jnp.finfo(probs.dtype).eps ** 0.5 * (sizes + widest)
    )
    errors = {
        "constraints": jnp.max(jnp.abs(bounds.bound(0, relaxed) - relaxed) / scale),
        "duality_gap": jnp.abs(duality.primal(given, problem) - value.reshape(())),
    }
    if bounds.upper is not None:
        errors["slackness"] = jnp.max(
            jnp.where(weights == 0, 0, jnp.abs(bounds.bound(weights) - relaxed) / scale)
        )
    return errors, magnitude


@compiled
def distance(problem: TableProblem, probs: Array, others: Array) -> jax.Array:
    """The mean total variation between two conditional distributions."""
    return dot(problem.shares, jnp.abs(problem.as_table(probs) - others).sum(1)) / 2
