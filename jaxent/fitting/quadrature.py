"""A fit of a density: solve on a rule, check that with a finer and a wider one, and improve it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array, Logits, is_traced, namespace
from jaxent._compiled import is_compiling
from jaxent.constructors.moment import moment_problem
from jaxent.densities.density import Density, Fault
from jaxent.densities.problem import (
    MOST_BLUR,
    MOST_FAINT,
    MOST_ROUNDS,
    PASS,
    DensityProblem,
    known,
    padded,
)
from jaxent.densities.rule import Check, logits_of, normalised
from jaxent.fitting.fit import Task
from jaxent.fitting.solution import Solution
from jaxent.solvers.loop import Status
from jaxent.table_problem import TableProblem

Attempt = Callable[[Task], Solution]

_FEWEST_NODES = 4096  # to which an eager rule is padded, so that most need the same program
_MOST_FAILURES = 50  # in a row; as many halvings take a cell below the spacing of floats
_MOST_STALLS = 6


def table_of(problem: DensityProblem, round_up: bool = False) -> TableProblem:
    """The nodes as outcomes, with the rule's weights in their prior."""
    values, log_mass = problem.rule.own.values, problem.rule.own.log_mass.ravel()
    size = max(_FEWEST_NODES, 1 << (len(log_mass) - 1).bit_length())
    xp, spare = namespace(values, log_mass), round_up * (size - len(log_mass))
    values = values.reshape(-1, problem.size)
    # A node with no mass takes the features of one that has, so as to set no scale or offset.
    values = xp.where(log_mass[:, None] > -np.inf, values, values[log_mass.argmax()])
    values = xp.pad(values, ((0, spare), (0, 0)), "wrap")
    prior = Logits(xp.pad(log_mass, (0, spare), constant_values=-np.inf))
    return moment_problem(values, problem.constraints, prior=prior)


def by_quadrature(attempt: Attempt, task: Task) -> Solution:
    problem: Any = task.problem
    init = _guess(problem) if task.init is None else problem.to_conditioned(task.init)
    seen, rest = problem.concrete(), jax.tree.map(known, (init, task.tol, task.max_steps))
    if seen is not None and not is_traced(rest) and not is_compiling():
        with jax.enable_x64(True):
            seen, found, escaped = refined_fit(attempt, Task(seen.narrowest(), *rest))
        seen = dataclasses.replace(seen, rule=padded(seen.rule))
        if not is_traced(problem):
            return _finish(seen, found, escaped)
        # Under an eager `grad`, the rule that the values need carries the derivatives.
        problem = dataclasses.replace(problem, rule=seen.rule, outside=seen.outside)
        init = found.weights
    return _finish(problem, attempt(task._replace(problem=table_of(problem), init=init)), False)


def _guess(problem: DensityProblem) -> np.ndarray:
    """For powers, the normal density with their mean and variance."""
    guess = np.zeros(problem.size)
    guess[1:2] = -0.5 * problem.has_powers
    return guess


@np.errstate(all="ignore")
def refined_fit(attempt: Attempt, task: Task) -> tuple[DensityProblem, Solution, bool]:
    """The last rule, its table's solution, and whether mass was still moving outwards."""
    problem: Any = task.problem
    init, failures, stalls, escaped = task.init, 0, 0, False
    for _ in range(MOST_ROUNDS):
        solved = problem
        table = table_of(problem, round_up=True)
        found = jax.device_get(attempt(task._replace(problem=table, init=init)))
        if found.status == Status.INVALID or _is_emptied(problem):
            break
        check = problem.check(found.weights)
        if found.status == Status.INFEASIBLE:
            finer = _towards(problem, found.certificate)
        else:
            finer = problem.refined(check, found.weights)
            outward = check.beyond > problem.tolerance(found.weights, PASS)
            escaped = outward or (escaped and not (found.ok and check.errors.sum() < 1e-3))
        failures = 0 if found.ok else failures + 1
        stalls = stalls + 1 if found.status > Status.INFEASIBLE else 0
        if finer is None or failures >= _MOST_FAILURES or stalls >= _MOST_STALLS:
            break
        problem = finer
        starts = task.init, task.init if found.status == Status.INFEASIBLE else found.weights
        init = max(starts, key=lambda weights: _dual(problem, weights))  # noqa: B023
    return solved, found, escaped


def _dual(problem: DensityProblem, coefficients: Array) -> float:
    log_z = normalised(problem.rule.own, coefficients)[1]
    return np.nan_to_num(float(problem.constraints.reward(coefficients)) - log_z, nan=-np.inf)


def _towards(problem: DensityProblem, certificate: np.ndarray) -> DensityProblem | None:
    """A rule's nodes may only have missed the targets. More go where the certificate is highest."""

    def heights(nodes: Any) -> np.ndarray:
        bare = nodes._replace(log_mass=np.where(nodes.log_mass > -np.inf, 0, -np.inf))
        return logits_of(bare, certificate).max(-1)

    finer, own = heights(problem.rule.finer), heights(problem.rule.own)
    sides = problem.rule.cells.high - problem.rule.cells.low
    top = np.argsort(-finer.max(1), kind="stable")[: 2 * problem.size]
    halved = np.zeros(sides.shape, bool)
    halved[top, sides[top].argmax(1)] = True
    return problem.improved(halved, heights(problem.outside).max(initial=-np.inf) >= own.max())


def _underflows(problem: DensityProblem) -> Array:
    """Whether the prior fades into zeros that are not its own."""
    logs = problem.rule.finer.log_mass - problem.rule.finer.log_volume
    return ((logs > -np.inf) & (logs < problem.integrand.faintest / 2)).any()


def _is_emptied(problem: DensityProblem) -> Array:
    """Whether rounding leaves even the standardised moments unknown."""
    xp = namespace(problem.rounding, problem.constraints.lower)
    sizes = 1 + xp.abs(problem.constraints.lower)
    return ~(xp.abs(problem.rounding).sum(1) <= 10 * MOST_BLUR * sizes).all()


@np.errstate(all="ignore")
def _finish(problem: DensityProblem, found: Solution, escaped: bool) -> Solution:
    """In the user's features, with the status that the check allows."""
    fixed = jax.tree.map(known, problem) if is_traced(problem, found) else problem
    weights = known(found.weights)
    check: Check = fixed.check(weights)
    xp, status = namespace(check.noise, found.status), found.status
    solved, refuted = status <= Status.BOUNDARY, status == Status.INFEASIBLE
    passes, tolerance = fixed.passes(check, weights), fixed.tolerance(weights, PASS)
    interior = solved if problem.has_powers else status == Status.CONVERGED
    fault = Fault.NONE
    for holds, reason in (  # later lines overrule earlier ones
        (~passes & ~refuted, Fault.UNRESOLVED),
        (~refuted & (check.noise > 1e-4), Fault.CONCENTRATED),
        (~refuted & ~(solved & passes) & (escaped | (check.beyond > tolerance)), Fault.ESCAPES),
        ((check.faint > MOST_FAINT) | (refuted & _underflows(fixed)), Fault.UNDERFLOW),
        (_is_emptied(fixed) | (interior & passes & (check.blur > MOST_BLUR)), Fault.EMPTIED),
    ):
        fault = xp.where(holds & (status != Status.INVALID), int(reason), fault)
    # A fixed rule refutes nothing between its nodes, nor can one search an unbounded box.
    unbounded = not np.isfinite([axis.support for axis in problem.axes]).all()
    if is_traced(found) or (unbounded and len(problem.axes) > 1):
        fault = xp.where(refuted & (fault == 0), int(Fault.UNREACHED), fault)
    # Powers have no face that a density lies on, though far tails can fade like one.
    status = xp.where(solved & problem.has_powers, int(Status.CONVERGED), status)
    status = xp.where((fault > 0) & (status != Status.MAX_STEPS), int(Status.STALLED), status)
    density = Density.of(problem.rule, found.weights, check.errors.sum() + check.beyond, fault)
    results = dataclasses.replace(
        found,
        weights=problem.from_conditioned(found.weights),
        probs=None,
        moments=problem.moments_from_conditioned(found.moments),
        status=status.astype(np.int32),
        certificate=problem.from_conditioned(found.certificate),
        remainder=None,
    )
    results = jax.tree.map(lambda x: x.astype(problem.dtype) if x.dtype.kind == "f" else x, results)
    return dataclasses.replace(
        results if is_traced(results) else jax.device_put(results), details=density
    )
