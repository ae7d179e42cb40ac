"""The one front door."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import is_traced
from jaxent._compiled import is_compiling
from jaxent.constructors.sampled import SampledProblem
from jaxent.densities.problem import DensityProblem
from jaxent.diagnosis import diagnose
from jaxent.diagnosis.domain import fault_near, is_saddle
from jaxent.duality import flat_weights
from jaxent.fitting.derivative import Optimum
from jaxent.fitting.eager import fit_in_bursts
from jaxent.fitting.fit import Options, Task, fit
from jaxent.fitting.progress import close_bar, most
from jaxent.fitting.quadrature import by_quadrature
from jaxent.fitting.sampled import by_draws
from jaxent.fitting.solution import Solution
from jaxent.inputs.checks import finite
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.solvers.first_order import Optax
from jaxent.solvers.loop import Method, Status
from jaxent.solvers.newton import Newton
from jaxent.solvers.scaling import GIS, IIS
from jaxent.table_problem import TableProblem

# Problems that take one loop around the solver: fresh draws, or a finer quadrature.
_IN_ROUNDS: dict[type, Callable[..., Solution]] = {
    SampledProblem: by_draws,
    DensityProblem: by_quadrature,
}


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
        problem: From `moment_problem` or any other constructor.
        solver: `Newton()`, `GIS()`, `IIS()` or any optax optimiser.
        tol: The largest miss allowed in any moment, in its fitted standard deviations. By default
            1e-10 in float64 and 1e-5 in float32. A large fit with an `l2` on every weight but the
            intercept stops once its probabilities are right to 1e-4, and a large penalised chain
            once its objective is to 1e-6.
        max_steps: By default 2,000 for Newton, 10,000 with `"lbfgs"`, 20,000 for optax and
            200,000 for iterative scaling.
        init: Weights to start from. By default zeros, or the model's own guess.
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
    attempt = functools.partial(_attempt, solver, history, progress)
    task = Task(problem, init, tol, max_steps)
    solution = rounds(attempt, task) if (rounds := _IN_ROUNDS.get(type(problem))) else attempt(task)
    if not throw:
        return solution
    if isinstance(solution.dual, jax.core.Tracer):
        return _blank_failure(solution)
    status = int(np.asarray(solution.status))
    if status == Status.BOUNDARY:
        warnings.warn(diagnose(solution, problem).message, BoundaryWarning, stacklevel=3)
    elif status != Status.CONVERGED:
        raise SolveError(_explain(solution, problem, solver, init), solution)
    return solution


def _attempt(solver: Any, history: bool, progress: bool, task: Task) -> Solution:
    """One search, to whatever status."""
    problem, max_steps = task.problem, task.max_steps
    method = solver.chosen_for(problem) if isinstance(solver, Method) else Optax(solver)
    length = (method.max_steps if max_steps is None else int(max_steps)) + 1 if history else None
    options = Options(method, length, progress)
    if is_traced(task) or is_compiling():
        solution = fit(options, task)
        if progress:
            jax.debug.callback(close_bar, most(solution.steps))
        return solution
    try:
        solution = fit_in_bursts(options, task)
    finally:
        if progress:
            jax.effects_barrier()
            close_bar()
    unseen = getattr(solver, "hessian", "cg") in ("cg", "lbfgs") and not problem.model.is_convex
    if unseen and solution.status == Status.CONVERGED and is_saddle(solution.weights, problem):
        # Only a method that forms no Hessian can end there.
        return dataclasses.replace(solution, status=jax.device_put(np.int32(Status.STALLED)))
    return solution


def _blank_failure(solution: Solution) -> Solution:
    results = {name: getattr(solution, name) for name in Optimum._fields}
    blanked = jax.tree.map(
        lambda x: jnp.where(solution.ok, x, jnp.nan) if jnp.result_type(x).kind == "f" else x,
        results | {"details": solution.details},
    )
    return dataclasses.replace(solution, **blanked)


def _for_equalities_only(problem: Problem, solver: Any) -> Problem:
    if not isinstance(solver, GIS | IIS) and not hasattr(solver, "update"):
        raise TypeError(
            f"solver must be Newton(), GIS(), IIS() or an optax optimiser, not {solver!r}."
        )
    if isinstance(solver, GIS | IIS) and type(problem) is not TableProblem:
        raise ValueError(
            f"{type(solver).__name__} needs a problem that lists its outcomes and their features, "
            f"but this is a {type(problem).__name__}."
        )
    given = problem.constraints
    if given is None or given.upper is None:
        return problem
    if is_traced(given.lower, given.upper) or not np.array_equal(given.lower, given.upper):
        raise ValueError(
            "Only Newton(), the default solver, handles inequality constraints, l1 and infinite "
            "variances."
        )
    return dataclasses.replace(problem, constraints=dataclasses.replace(given, upper=None))  # type: ignore[type-var]


def _explain(solution: Solution, problem: Problem, solver: Any, init: Any) -> str:
    status = Status(int(solution.status))
    if (diagnosis := diagnose(solution, problem)).conflict or solution.details is not None:
        return diagnosis.message
    if not problem.model.is_convex:
        start = np.zeros(problem.size) if init is None else init
        if fault := fault_near(start if status == Status.INVALID else solution.weights, problem):
            return f"{status.name}: {fault}"
    if status == Status.INVALID:
        return "INVALID: the problem holds NaN, or numbers so large that its dual overflows."
    unsure = "" if problem.model.is_convex else " Check too that the targets are not at an extreme."
    if status == Status.STALLED and problem.dtype == np.float32 and solution.residual <= 1e-5:
        return (
            "STALLED: the moments match, but float32 cannot hold this answer: its weights are "
            "large and cancel, as for powers of a year or two close columns. Turn on "
            f"jax_enable_x64 and use float64 data, or centre and decorrelate the features.{unsure}"
        )
    remedies = ["raise max_steps"] if status == Status.MAX_STEPS else []
    if not isinstance(solver, Newton):
        remedies.append("use the default solver, Newton()")
    if problem.dtype == np.float32:
        remedies.append(
            "use float64 data with jax_enable_x64 on, since float32 may not resolve this problem"
        )
    elif problem.model.eps > np.finfo(float).eps:
        remedies.append("keep log_partition in float64 throughout")
    if not problem.model.is_convex:
        remedies.append("check that the targets can be reached, which support= would prove")
    remedies += ["use features that are less collinear", "add a small l2", "loosen tol"]
    return (
        f"{status.name}: the solve did not converge; after {solution.steps} steps the residual is "
        f"{float(solution.residual):.1e}. You can {'; '.join(remedies[:-1])}; or {remedies[-1]}. "
        "throw=False returns the last iterate."
    )
