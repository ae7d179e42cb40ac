"""The compiled core of `solve`: from a problem to a solution, with no Python-side errors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent.features.crossed import Crossed
from jaxent.fitting.derivative import differentiable
from jaxent.fitting.solution import Solution
from jaxent.problem import Problem
from jaxent.solvers.loop import History, Limits, Search, Status
from jaxent.solvers.newton import Newton
from jaxent.solvers.plan import Plan, is_huge
from jaxent.solvers.scaling import GIS, IIS
from jaxent.solvers.search import run
from jaxent.solvers.standard import Standard, prior_constant, standardise


@dataclasses.dataclass(frozen=True)
class Options:
    """What changes the compiled program."""

    plan: Plan = Plan()
    history_length: int | None = None
    report: Callable[[int, float], None] | None = None


def default_max_steps(solver: Any) -> int:
    return (
        2000 if isinstance(solver, Newton) else 200_000 if isinstance(solver, GIS | IIS) else 20_000
    )


def _default_tol(problem: Standard) -> Array:
    if problem.shares.dtype == jnp.float32:
        return 1e-5
    if not is_huge(problem.features):
        return 1e-10
    # A large penalised fit stops once its objective is right to better than 1e-8.
    soft = problem.constraints.variance > 0
    if isinstance(problem.features, Crossed):
        soft = soft.reshape(problem.features.weight_shape)[: problem.features.inputs.size]
    return jnp.where(soft.all(), 3e-5, 1e-10)


def _is_valid(problem: Standard, weights: Array) -> jax.Array:
    """Constructors turn bad traced values into NaN. Bad features show in the first dual."""
    small = dataclasses.replace(problem, features=None, joint=None)  # type: ignore[arg-type]
    broken = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(small)]
    return ~jnp.stack(broken).any() & jnp.isfinite(weights).all()


def _centre_classes(problem: Standard, weights: Array) -> Array:
    """Of the weights that differ by a constant over the classes, those that sum to zero."""
    features, constraints = problem.features, problem.constraints
    if not isinstance(features, Crossed) or features.reference is not None:
        return weights
    hard = ((constraints.variance == 0) & ~constraints.has_kink).reshape(features.weight_shape)
    table = weights.reshape(features.weight_shape)
    return (table - hard.all(1, keepdims=True) * table.mean(1, keepdims=True)).ravel()


@functools.partial(jax.jit, static_argnums=0)
def fit(
    options: Options,
    problem: Problem,
    init: Array | None,
    tol: Array | None,
    max_steps: Array | None,
) -> Solution:
    standard, units = standardise(problem)
    dtype = problem.dtype
    weights = jnp.zeros_like(units.scale) if init is None else units.to_standard(init)
    if init is not None:
        weights = standard.constraints.admissible(weights)
    history = None
    if options.history_length is not None:
        history = History(*jnp.full((2, options.history_length), jnp.nan, dtype))
    limits = Limits(
        jnp.asarray(_default_tol(standard) if tol is None else tol, dtype),
        jnp.asarray(
            default_max_steps(options.plan.solver) if max_steps is None else max_steps, jnp.int32
        ),
        options.report,
    )
    arguments = jax.lax.stop_gradient((standard, Search(weights, jnp.int32(0), history), limits))
    search = run(options.plan, init is None, *arguments)

    invalid = ~_is_valid(arguments[0], arguments[1].weights) | (
        jnp.isnan(search.dual) & (search.steps == 0)
    )
    status = jnp.where(invalid, jnp.int32(Status.INVALID), search.status)
    solved = status <= Status.BOUNDARY
    optimum = differentiable(standard, (search.weights, search.shortfall, search.dual), solved)
    constant = prior_constant(problem)
    results = (
        _centre_classes(standard, units.to_user(optimum.weights)).reshape(problem.weight_shape),
        problem.as_given(optimum.probs),
        (units.moments_to_user(optimum.moments) + problem.mean_offset).reshape(
            problem.weight_shape
        ),
        optimum.dual - constant,
        optimum.divergence - constant,
    )
    weights, probs, moments, dual, divergence = (jnp.where(invalid, jnp.nan, x) for x in results)
    has_certificate = (status == Status.BOUNDARY) | (status == Status.INFEASIBLE)
    certificate = jnp.where(has_certificate, units.to_user(search.certificate), 0)
    history = search.history and History(search.history.dual - constant, search.history.residual)
    return Solution(
        weights,
        probs,
        moments,
        dual,
        divergence,
        status,
        search.residual,
        search.steps,
        certificate.reshape(problem.weight_shape),
        history,
    )
