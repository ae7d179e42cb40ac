"""The links of a chain. Its distribution is too large to list, so only P_w itself is tried."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot
from jaxent._compiled import compiled
from jaxent.models import lattice
from jaxent.sequence_problem import ChainProblem


def _divergence(problem: ChainProblem, weights: Array) -> jax.Array:
    """D(P_w), as the mean of Σ log P(yₜ | yₜ₊₁, x)."""
    model = problem.model
    scored = model.lattice(weights)
    ahead, found = lattice.forward(scored), lattice.posterior(scored, model.shares)
    logs = jnp.where(found.marginals > 0, ahead.filtered - ahead.predicted, 0)
    return jnp.sum(found.marginals * logs) + jnp.sum(found.pairs * scored.transitions)


def _moments(problem: ChainProblem, weights: Array) -> tuple[jax.Array, ...]:
    """E f by the solver's pass; the spread and size of the features; the size of Ψ's terms."""
    model, bounds = problem.model, problem.bounds
    at = model.expand(weights, False)
    sizes = at.magnitude + jnp.abs(bounds.bound(weights)) + bounds.variance * jnp.abs(weights)
    terms = 1 + model.shares.sum() * np.log(len(problem.classes)) + dot(jnp.abs(weights), sizes)
    return at.mean, jnp.sqrt(at.variance), jnp.where(sizes > 0, sizes, 1), terms


def _penalised_likelihood(weights: Array, problem: ChainProblem) -> jax.Array:
    assert problem.constraints is not None
    return problem.log_likelihood(weights) + problem.constraints.reward(weights)


@compiled
def at_any_weights(
    problem: ChainProblem,
    weights: Array,
    directions: Array,
    value: Array,
    gradient: Array,
    curves: Array,
) -> tuple[dict[str, Array], Array]:
    model, bounds = problem.model, problem.bounds
    mean, _, sizes, magnitude = _moments(problem, weights)
    gap = bounds.bound(weights) - bounds.variance * weights - mean
    smooth, at = (weights != 0) | ~bounds.has_kink, model.expand(weights, False)

    def hessian_error(pair: tuple[Array, Array]) -> jax.Array:
        direction, curve = pair
        expected = model.covariance_product(at, direction) + bounds.variance * direction
        scale = sizes * jnp.maximum(dot(jnp.abs(direction), sizes) / magnitude, 1)
        scale += bounds.variance * jnp.abs(direction)
        return jnp.max(jnp.where(smooth, jnp.abs(curve + expected) / scale, 0))

    lagrangian = _divergence(problem, weights) + bounds.reward(weights) - dot(weights, mean)
    errors = {
        "likelihood": jnp.abs(value - _penalised_likelihood(weights, problem)),
        "lagrangian": jnp.abs(value - lagrangian),
        "gradient": jnp.max(jnp.where(smooth, jnp.abs(gradient - gap) / sizes, 0)),
        "hessian": jax.lax.map(hessian_error, (directions, curves)).max(),
    }
    return errors, magnitude


@compiled
def at_optimum(
    problem: ChainProblem, weights: Array, value: Array
) -> tuple[dict[str, Array], Array]:
    bounds, penalties = problem.bounds, problem.constraints
    assert penalties is not None
    mean, spread, sizes, magnitude = _moments(problem, weights)
    relaxed, hard = mean + bounds.variance * weights, bounds.variance == 0
    scale = spread + jnp.sqrt(bounds.variance) + 64 * jnp.finfo(mean.dtype).eps ** 0.5 * sizes
    miss = bounds.bound(0, mean) - mean
    cost = jnp.sum(jnp.where(hard, 0, miss**2) / jnp.where(hard, 1, 2 * bounds.variance))
    # The likelihood is concave, so these weights maximise it if its least supergradient is zero.
    slope = jax.grad(problem.log_likelihood)(weights) - bounds.variance * weights
    errors = {
        "constraints": jnp.max(jnp.abs(bounds.bound(0, relaxed) - relaxed) / scale),
        "duality_gap": jnp.abs(_divergence(problem, weights) + cost - value.reshape(())),
        "maximiser": jnp.max(jnp.abs(slope + penalties.bound(weights, -slope)) / scale),
    }
    if bounds.upper is not None:
        pressed = jnp.abs(bounds.bound(weights) - relaxed) / scale
        errors["slackness"] = jnp.max(jnp.where(weights == 0, 0, pressed))
    return errors, magnitude
