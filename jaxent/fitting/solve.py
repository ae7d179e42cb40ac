"""The one front door."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import is_traced
from jaxent.duality import flat_weights
from jaxent.fitting.diagnosis import diagnose
from jaxent.fitting.fit import Options, default_max_steps, fit
from jaxent.fitting.progress import close_bar, update_bar
from jaxent.fitting.solution import Solution
from jaxent.inputs.checks import finite
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import Newton
from jaxent.solvers.plan import Plan
from jaxent.solvers.scaling import GIS, IIS

_CONVERGED = int(Status.CONVERGED)  # NumPy is slow to compare with an enum


class BoundaryWarning(UserWarning):
    """The constraints hold only as some weights diverge."""


class SolveError(ValueError, RuntimeError):
    """A solve gave no answer. `solution` holds its last iterate and its status."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution


@on_automatic_axes
def solve(
    problem: Problem,
    solver: Any = Newton(),  # noqa: B008 (it is immutable)
    *,
    tol: Any = None,
    max_steps: Any = None,
    init: Any = None,
    throw: bool = True,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Maximise the dual Ψ(w), which finds the maximum-entropy distribution.

    It works eagerly and under `jit`, `vmap` and `grad`.

    Args:
        problem: From `moment_problem`, `conditional_problem` or `classification_problem`.
        solver: `Newton()`, `GIS()`, `IIS()` or any optax optimiser.
        tol: The largest miss allowed in any moment, in its fitted standard deviations. By default
            1e-10 in float64 and 1e-5 in float32, or 3e-5 in float64 if every weight but the
            intercept has an `l2` and the problem is large: over 30,000 scores and weights, or over
            ten million multiplications to compute the scores.
        max_steps: By default 2,000 for Newton, 20,000 for optax and 200,000 for iterative scaling.
        init: Weights to start from. By default zeros.
        throw: If there is no answer, raise `SolveError`, or give NaN when traced. An eager
            `BOUNDARY` warns. With `False`, return the last iterate and its status in silence.
        history: Whether to record Ψ and the residual at every step.
        progress: Whether to show a progress bar. It needs tqdm, and works under `jit`.

    >>> import jax, jax.numpy as jnp, jaxent
    >>> def loaded_die(mean):
    ...     return jaxent.solve(jaxent.moment_problem([1, 2, 3, 4, 5, 6], mean))
    >>> jax.vmap(loaded_die)(jnp.array([3.5, 4.5, 6.0, 7.0]))
    Solutions [4]: 2 CONVERGED, 1 BOUNDARY, 1 INFEASIBLE
    ...
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"solve takes a Problem first, not {type(problem).__name__}.")
    if not isinstance(solver, Newton):
        problem = _for_equalities_only(problem, solver)
    if init is not None:
        init = finite(flat_weights(init, problem, "init"), "init")
    for name, limit in (("tol", tol), ("max_steps", max_steps)):
        if limit is not None and not is_traced(limit) and not limit >= 0:
            raise ValueError(f"{name} must be at least zero, but is {limit}.")
    length = (
        (default_max_steps(solver) if max_steps is None else int(max_steps)) + 1
        if history
        else None
    )
    if isinstance(solver, Newton) and not (history or progress or is_traced(problem, init, tol)):
        # The safeguards take most of the time to compile, so they wait until they are needed.
        plan = Plan(solver, guarded=False)
        solution = fit(Options(plan), problem, init, tol, max_steps)
        if isinstance(solution.status, jax.core.Tracer):  # constants, under a trace
            solution = fit(Options(Plan(solver)), problem, init, tol, max_steps)
        elif np.asarray(solution.status) == _CONVERGED:
            return solution
        elif plan.cheap_methods(problem.features, problem.dtype):
            solution = _go_on(solution, problem, solver, tol, max_steps)
    else:
        options = Options(Plan(solver, not history), length, update_bar if progress else None)
        solution = fit(options, problem, init, tol, max_steps)
    if is_traced(solution.status, solution.weights):
        if progress:
            jax.debug.callback(close_bar, solution.steps)
        return _blank_failure(solution) if throw else solution
    status = int(solution.status)
    if progress:
        jax.effects_barrier()
        close_bar(solution.steps)
    if history:
        taken = jax.tree.map(
            lambda values: np.asarray(values)[: int(solution.steps) + 1], solution.history
        )
        solution = dataclasses.replace(solution, history=taken)
    if throw and status == Status.BOUNDARY:
        warnings.warn(diagnose(solution, problem).message, BoundaryWarning, stacklevel=3)
    elif throw and status != Status.CONVERGED:
        raise SolveError(_explain(solution, problem, solver), solution)
    return solution


def _go_on(first: Solution, problem: Problem, solver: Newton, tol: Any, max_steps: Any) -> Solution:
    """Take guarded steps from where the shortcuts left off."""
    taken = np.asarray(first.steps)
    left = (default_max_steps(solver) if max_steps is None else max_steps) - taken
    start = np.nan_to_num(first.weights, posinf=0, neginf=0).ravel()
    last = fit(Options(Plan(solver, shortcuts=False)), problem, start, tol, np.int32(left))
    return dataclasses.replace(last, steps=jax.device_put(taken + np.asarray(last.steps)))


def _blank_failure(solution: Solution) -> Solution:
    results = ("weights", "probs", "moments", "dual", "divergence")
    blanked: dict[str, Any] = {
        name: jnp.where(solution.ok, getattr(solution, name), jnp.nan) for name in results
    }
    return dataclasses.replace(solution, **blanked)


def _for_equalities_only(problem: Problem, solver: Any) -> Problem:
    if not isinstance(solver, GIS | IIS) and not hasattr(solver, "update"):
        raise TypeError(
            f"solver must be Newton(), GIS(), IIS() or an optax optimiser, not {solver!r}."
        )
    given = problem.constraints
    if given is None or given.upper is None:
        return problem
    if is_traced(given.lower, given.upper) or not np.array_equal(given.lower, given.upper):
        raise ValueError(
            "Only Newton(), the default solver, handles inequality constraints, l1 and infinite "
            "variances."
        )
    return dataclasses.replace(problem, constraints=dataclasses.replace(given, upper=None))


def _explain(solution: Solution, problem: Problem, solver: Any) -> str:
    status = Status(int(solution.status))
    if (diagnosis := diagnose(solution, problem)).conflict:
        return diagnosis.message
    if status == Status.INVALID:
        return "INVALID: the problem holds NaN, or numbers so large that its dual overflows."
    remedies = ["raise max_steps"] if status == Status.MAX_STEPS else []
    if not isinstance(solver, Newton):
        remedies.append("use the default solver, Newton()")
    if problem.dtype == np.float32:
        remedies.append(
            "use float64 data with jax_enable_x64 on, since float32 may not resolve this problem"
        )
    remedies += ["use features that are less collinear", "add a small l2", "loosen tol"]
    return (
        f"{status.name}: the solve did not converge; after {solution.steps} steps the residual is "
        f"{float(solution.residual):.1e}. You can {'; '.join(remedies[:-1])}; or {remedies[-1]}. "
        "throw=False returns the last iterate."
    )
