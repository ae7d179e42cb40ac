"""A numerical check of each link in the proof that maximising the dual is maximum likelihood."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, is_traced
from jaxent._compiled import compiled, is_compiling
from jaxent.constructors.sampled import SampledProblem
from jaxent.densities.problem import DensityProblem
from jaxent.fitting.quadrature import table_of
from jaxent.fitting.solution import Solution
from jaxent.fitting.solve import solve
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.sequence_problem import ChainProblem
from jaxent.solvers.loop import Status
from jaxent.table_problem import TableProblem
from jaxent.verification import chain
from jaxent.verification.family import Errors, a_start, check_family
from jaxent.verification.links import at_any_weights, at_optimum, distance, random_point
from jaxent.verification.maximisers import likeliest_probs, maximiser
from jaxent.verification.report import Link, Report

__all__ = ["Report", "verify"]

Dual = Callable[[Array, Problem], Array]

_CLAIMS = {
    "likelihood": "Ψ(w) = mean log-likelihood, less prior and penalty",
    "lagrangian": "Ψ(w) = L(P_w, w)",
    "stationarity": "∂L/∂P = each context's multiplier at P_w",
    "minimum": "other distributions have a larger L",
    "gradient": "jax.grad(Ψ) = the moment gap",
    "hessian": "jax.hessian(Ψ) = −covariance",
    "maximiser": "Ψ and the likelihood have the same maximiser",
    "constraints": "the constraints hold",
    "slackness": "only binding constraints have weight",
    "duality_gap": "the duality gap is zero",
}

_FAMILY_CLAIMS = {
    "gradient": "jax.grad(A) integrates to A",
    "hessian": "jax.hessian(A) integrates to jax.grad(A)",
    "convexity": "A is convex",
}


@on_automatic_axes
def verify(
    problem: Problem, *, dual: Dual | None = None, seed: int = 0, init: Any = None
) -> Report:
    """Check each link of the theorem on a problem, at random weights and at the optimum.

    Links that need observed data are reported as not applicable without it. Tolerances are
    multiples of the precision's rounding error, and grow with the size of the scores. A
    `family_problem` has no probabilities. Its function's derivatives and convexity are checked
    around the optimum, and its constraints at it. A chain skips the two links that vary P freely.
    A density is checked on the nodes of its quadrature, and its Ψ near the optimum.

    Args:
        problem: A concrete problem with targets or data.
        dual: Your own Ψ as a JAX function `f(weights, problem)`, to check a derivation. Every
            link is then judged by it, and those at the optimum by its own maximiser.
        seed: For the random weights.
        init: As in `solve`.

    >>> import jaxent
    >>> coin = jaxent.moment_problem([0, 1], counts=[2, 8])
    >>> jaxent.verify(coin).ok
    True
    >>> jaxent.verify(coin, dual=lambda w, p: 0.8 * w[0] + jaxent.log_partition(w, p)).ok
    False
    """
    if is_traced(problem) or is_compiling():
        raise ValueError("verify reads its results in Python. Call it outside jit, vmap and grad.")
    if isinstance(problem, SampledProblem):
        raise ValueError("A sampled Ψ is only an estimate. Verify method='exact' on fewer spins.")
    rng = np.random.default_rng(seed)
    if isinstance(problem, DensityProblem):
        return _report(_CLAIMS, *_check_density(problem, dual, init, rng))
    if not isinstance(problem, TableProblem | ChainProblem):
        init = (
            a_start(problem, rng) if init is None else duality.flat_weights(init, problem, "init")
        )
    # Only a large fit has a looser default, and the others then share the program of `solve`.
    tol = 1e-10 if problem.dtype == np.float64 and problem.model.is_large else None
    if tol is None and problem.model.is_large and problem.model.stops_by_objective:
        tol = 1e-6
    solution = solve(problem, tol=tol, init=init, throw=False)
    if isinstance(problem, TableProblem | ChainProblem):
        claims, errors = _CLAIMS, _check_theorem(problem, dual, solution, rng)
    else:
        claims, errors = _CLAIMS | _FAMILY_CLAIMS, check_family(problem, dual, solution, init, rng)
    return _report(claims, errors, solution)


def _report(claims: dict[str, str], errors: Errors, solution: Solution) -> Report:
    def worst(pairs: list[tuple[float, float]]) -> tuple[float, ...]:
        return pairs[int(np.argmax([error / tolerance for error, tolerance in pairs]))]

    links = {
        name: Link(claim, *worst(errors[name])) if errors.get(name) else Link(claim)
        for name, claim in claims.items()
    }
    return Report(links, Status(int(solution.status)))


def _check_density(
    problem: DensityProblem, dual: Dual | None, init: Any, rng: np.random.Generator
) -> tuple[Errors, Solution]:
    """The links of its quadrature's table; and Ψ itself, near the optimum, against that table."""
    solution = solve(problem, init=init, throw=False)
    if not solution.ok:
        return {"constraints": [(np.inf, 1.0)]}, solution
    fitted = np.asarray(solution.details.coefficients)
    with jax.enable_x64(True):
        table = table_of(problem.near(problem.from_conditioned(fitted)), round_up=True)
        errors = _check_theorem(table, None, solve(table, init=fitted, throw=False), rng)
    for factor in rng.uniform(0.9, 1.1, 3):  # a multiple keeps the signs that make it integrable
        weights = problem.from_conditioned(factor * fitted).astype(problem.dtype)
        with jax.enable_x64(True):
            near = problem.near(weights)
            if near.doubt != 0 and np.isfinite(duality.dual(solution.weights, problem)):
                continue
            point = problem.to_conditioned(weights.astype(float))
            table = table_of(near, round_up=True)
            expected = {"lagrangian": duality.lagrangian(point, duality.probs(point, table), table)}
        if problem.observed is not None:
            shares = problem.counts / problem.counts.sum()  # type: ignore[union-attr]
            means = shares @ problem.observed
            penalty = -problem.constraints.shifted(-means[:-1]).reward(point)
            expected["likelihood"] = duality.log_likelihood(weights, problem) - means[-1] - penalty
        value = float((dual or duality.dual)(weights, problem))
        size = 1 + np.abs(weights) @ np.abs(solution.moments)
        for name, other in expected.items():
            errors[name].append(
                (abs(value - float(other)), 256 * np.finfo(problem.dtype).eps * size)
            )
    return errors, solution


def _check_theorem(
    problem: TableProblem | ChainProblem,
    dual: Dual | None,
    solution: Solution,
    rng: np.random.Generator,
) -> Errors:
    eps = float(np.finfo(problem.dtype).eps)
    derivatives = _compiled_derivatives if dual is None else functools.partial(_derivatives, dual)
    size = problem.size
    full = size <= 64 and size * problem.work <= 2**24  # else a few Hessian-vector products
    errors: Errors = {name: [] for name in _CLAIMS}
    points = []
    for _ in range(3):
        draws = rng.normal(size=(3, size)).astype(problem.dtype)
        weights, directions = random_point(
            problem, draws[0], np.eye(size, dtype=problem.dtype) if full else draws[1:]
        )
        points.append(weights)
        given = derivatives(problem, weights, directions)
        if isinstance(problem, ChainProblem):
            found, magnitude = chain.at_any_weights(problem, weights, directions, *given)
        else:
            noise = rng.normal(size=problem.shape).astype(problem.dtype)
            found, magnitude = at_any_weights(problem, weights, directions, noise, *given)
        for name, error in found.items():
            errors[name].append((float(error), 64 * eps * float(magnitude)))

    def judged(weights: Array, probs: Array) -> tuple[dict[str, Array], Array]:
        value = (dual or duality.dual)(weights, problem)
        if isinstance(problem, ChainProblem):
            return chain.at_optimum(problem, weights, value)
        return at_optimum(problem, weights, probs, value)

    optimum, probs = solution.weights, solution.probs
    found, magnitude = judged(optimum, probs)
    if dual is not None and solution.ok:
        better = _better_weights(dual, problem, optimum, points[0], 64 * eps * float(magnitude))
        if better is not None:
            # The tolerances stay those of the true optimum, however far off these weights are.
            probs = duality.probs(better, problem)
            found = judged(better, probs)[0]
    if isinstance(problem, TableProblem) and problem.observed is not None:
        found["maximiser"] = distance(problem, probs, likeliest_probs(problem))
    for name, error in found.items():
        tolerance = max(eps**0.5 * (10 if name == "maximiser" else 1), 64 * eps * float(magnitude))
        errors[name].append((float(error) if solution.ok else np.inf, min(tolerance, 0.01)))
    return errors


def _flat(dual: Dual, problem: Problem) -> Callable[[Array], Array]:
    return lambda weights: dual(weights.reshape(problem.weight_shape), problem).reshape(())


def _better_weights(
    dual: Dual, problem: Problem, optimum: Array, elsewhere: Array, rounding: float
) -> Array | None:
    """The maximiser of the user's dual, unless the true optimum is one to within rounding.

    The second start finds out a dual of the wrong sign, whose gradient is zero there too.
    """
    flat, optimum = _flat(dual, problem), optimum.ravel()
    with jax.default_matmul_precision("highest"):
        if not np.isfinite(value := float(flat(optimum))):
            return np.full(problem.weight_shape, np.nan, problem.dtype)
        found = (maximiser(flat, problem, start) for start in (optimum, elsewhere))
        better = next((weights for weights in found if flat(weights) > value + rounding), None)
    return None if better is None else better.reshape(problem.weight_shape)


def _derivatives(
    dual: Dual, problem: Problem, weights: Array, directions: Array
) -> tuple[Array, ...]:
    """Ψ, its gradient, and its Hessian times each direction."""
    flat = _flat(dual, problem)
    with jax.default_matmul_precision("highest"):
        gradient, curve = jax.linearize(jax.grad(flat), weights)
        return flat(weights), gradient, jax.vmap(curve)(directions)


_compiled_derivatives = compiled(functools.partial(_derivatives, duality.dual))
