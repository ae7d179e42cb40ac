"""Why a problem is infeasible, or what its boundary solution gives up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._compiled import compiled
from jaxent.constraints import Constraints
from jaxent.diagnosis.cells import empty_cells, vanishing_states
from jaxent.diagnosis.diverging import fewest_diverging
from jaxent.diagnosis.shares import margin_off_one
from jaxent.fitting.fit import Options, Task, fit
from jaxent.fitting.solution import Solution
from jaxent.network_problem import NetworkProblem, PseudoProblem
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.solvers.loop import Status
from jaxent.solvers.scaled import ScaledProblem
from jaxent.table_problem import TableProblem

# Narrowing a conflict solves the problem again for each suspect.
_MOST_SUSPECTS, _MOST_WORK = 64, 2**22


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. Printing it gives `message`.

    Attributes:
        conflict: Flat indices of targets that cannot hold together.
        attainable: The range of the moment, if one target alone is to blame.
        vanishing: Shaped like `probs`: the outcomes that a boundary solution rules out.
        diverging: Flat indices of a smallest set of weights that reach it by going to infinity.
    """

    message: str
    conflict: tuple[int, ...] = ()
    attainable: tuple[float, float] | None = None
    vanishing: np.ndarray | None = None
    diverging: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return self.message


@on_automatic_axes
def diagnose(solution: Solution, problem: Problem) -> Diagnosis:
    """Explain an `INFEASIBLE` or `BOUNDARY` solution of one concrete problem.

    A conflict is narrowed until dropping any one of its targets makes the rest feasible. That
    takes a solve for each suspect, so past 64 suspects or four million feature values the
    features of the certificate are named instead, strongest first. They are also named for a
    boundary that is too large to search for the fewest diverging weights.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 6.5)
    >>> jaxent.diagnose(jaxent.solve(die, throw=False), die)
    The constraints are infeasible: the mean of f0 can only lie in [1, 6], but must be 6.5.
    """
    if np.ndim(solution.status):
        raise ValueError("diagnose takes one solution: pick a member with jax.tree.map.")
    status = Status(int(solution.status))
    if isinstance(problem, NetworkProblem) and (cells := _by_cells(status, problem)):
        return cells
    if solution.details is not None and not solution.ok:
        return Diagnosis(f"{status.name}: {solution.details.explained(status)}")
    if not isinstance(problem, TableProblem) or isinstance(problem, PseudoProblem):
        return _by_certificate(status, solution, problem)
    if status == Status.INFEASIBLE:
        return _infeasible(solution, problem)
    if status == Status.BOUNDARY:
        return _boundary(solution, problem)
    # A solver can stall on shares that are slightly off, and never prove them infeasible.
    if status in (Status.MAX_STEPS, Status.STALLED) and (found := _off_margin(problem)):
        return found
    return _by_certificate(status, solution, problem)


def _by_cells(status: Status, problem: NetworkProblem) -> Diagnosis | None:
    """What the two-way tables of a network show."""
    if status not in (Status.BOUNDARY, Status.INFEASIBLE) or not (cells := empty_cells(problem)):
        return None
    if (worst := cells[0]).probability < 0 and status == Status.INFEASIBLE:
        return Diagnosis(
            f"The constraints are infeasible: they give {worst.name} the probability "
            f"{worst.probability:.6g}. Targets are means of spins and of their products in the "
            f"coding {problem.network.states}, and not covariances.",
            worst.features,
        )
    if status == Status.INFEASIBLE:
        return None
    names = _names(problem)
    diverging = list(dict.fromkeys(j for cell in cells for j in cell.features))
    message = (
        f"The solution lies on the boundary: {_listed([cell.name for cell in cells])} never "
        f"occur{'s' * (len(cells) == 1)}, so the weights of "
        f"{_listed([names[j] for j in diverging])} diverge. l2= would keep them finite."
    )
    return Diagnosis(
        message, vanishing=vanishing_states(problem, cells), diverging=tuple(diverging)
    )


def _by_certificate(status: Status, solution: Solution, problem: Problem) -> Diagnosis:
    """All that can be said with no list of outcomes."""
    if status not in (Status.INFEASIBLE, Status.BOUNDARY):
        return Diagnosis(f"The status is {status.name}: neither infeasible nor on a boundary.")
    strongest, names = _strongest(np.abs(np.ravel(solution.certificate)), 1e-6), _names(problem)
    listed = _listed([names[j] for j in strongest])
    if status == Status.INFEASIBLE:
        message = f"The constraints are infeasible: by `support`, those on {listed} cannot hold."
        return Diagnosis(message, tuple(strongest))
    message = (
        f"The solution lies on the boundary: some or all of the weights of {listed} diverge. A "
        "target is at an extreme. l2= would keep the weights finite."
    )
    return Diagnosis(message, diverging=tuple(strongest))


def _names(problem: Problem) -> list[str]:
    return [repr(name) if " " in name or "," in name else name for name in problem.names]


def _listed(items: list[str]) -> str:
    return ", ".join(items[:8]) + (f" and {len(items) - 8} more" if len(items) > 8 else "")


@compiled
def _read_certificate(certificate: Array, problem: TableProblem) -> tuple[jax.Array, ...]:
    """Each feature's part in it and spread; each outcome's depth along it, and which count."""
    scaled = ScaledProblem.of(problem)
    table: Any = scaled.model
    direction = problem.to_conditioned(certificate.ravel()) / scaled.scale
    spread = jnp.sqrt(table.typical_variance(direction))
    scores = jnp.where(table.available, table.scores(direction), -jnp.inf)
    counted = table.available & (table.shares[:, None] > 0)
    depth = jnp.where(counted, scores.max(1, keepdims=True) - scores, 0)
    spread = jnp.where(spread > 0, spread, 1)
    return jnp.abs(direction) * spread, spread / scaled.scale, depth, counted


def _strongest(influence: np.ndarray, cutoff: float) -> list[int]:
    order = np.argsort(-influence, kind="stable")
    return order[influence[order] > cutoff * influence.max()].tolist()


def _boundary(solution: Solution, problem: TableProblem) -> Diagnosis:
    influence, spread, depth, counted = map(
        np.asarray, _read_certificate(solution.certificate, problem)
    )
    # A Newton step lowers the outcomes that it drains by one or more.
    table = (depth > 0.01) & (np.asarray(problem.as_table(solution.probs)) < 1e-2)
    ranked = np.argsort(-influence, kind="stable")
    fewest = fewest_diverging(
        problem, solution.certificate, ranked, spread, counted & ~table, table
    )
    diverging, names = fewest or _strongest(influence, 1e-3), _names(problem)
    vanishing = np.asarray(problem.as_given(table))
    places = np.argwhere(vanishing)
    shown = [str(p[0] if len(p) == 1 else tuple(p)) for p in places[:8].tolist()] + [""] * (
        len(places) - 8
    )
    message = (
        f"The solution lies on the boundary: {'' if fewest else 'some or all of '}the weights of "
        f"{_listed([names[j] for j in diverging])} diverge, and "
        f"{'outcomes' if vanishing.ndim == 1 else 'the (context, outcome) pairs'} "
        f"{_listed(shown)} vanish. A target is at an extreme, or the data are separable. probs is "
        "the limit; l2= would keep the weights finite."
    )
    return Diagnosis(message, vanishing=vanishing, diverging=tuple(diverging))


@compiled
def _attainable(problem: TableProblem, indices: Array) -> tuple[jax.Array, jax.Array]:
    available = problem.model.available

    def extremes(j: Array) -> tuple[jax.Array, jax.Array]:
        unit = jax.nn.one_hot(j, problem.features.size, dtype=problem.dtype)
        values = problem.features.scores(unit).reshape(problem.shape)
        low = jnp.where(available, values, jnp.inf).min(1)
        high = jnp.where(available, values, -jnp.inf).max(1)
        return jnp.sum(problem.shares * low), jnp.sum(problem.shares * high)

    return jax.lax.map(extremes, indices)


def _off_margin(problem: TableProblem, suspects: list[int] | None = None) -> Diagnosis | None:
    if (found := margin_off_one(problem, suspects)) is None:
        return None
    (margin, fault), names = found, _names(problem)
    shares = _listed([names[j] for j in margin])
    message = f"The constraints are infeasible: the shares of {shares} always sum to 1, but {fault}"
    return Diagnosis(message, tuple(margin))


def _infeasible(solution: Solution, problem: TableProblem) -> Diagnosis:
    suspects = _strongest(np.asarray(_read_certificate(solution.certificate, problem)[0]), 0)
    bounds, names = jax.device_get(problem.bounds), _names(problem)
    lower, upper = bounds.ends
    offset = np.asarray(problem.mean_offset, np.float64)

    def wanted(j: int) -> str:
        low, high = f"{lower[j] + offset[j]:{digits}}", f"{upper[j] + offset[j]:{digits}}"
        one_sided = f"at least {low}" if upper[j] == np.inf else f"at most {high}"
        return (
            low
            if low == high
            else one_sided
            if np.isinf(upper[j] - lower[j])
            else f"in [{low}, {high}]"
        )

    digits = ".12g" if problem.dtype == np.float64 else ".7g"
    few = np.array(suspects[:_MOST_SUSPECTS])
    for j, low, high in zip(few.tolist(), *map(np.asarray, _attainable(problem, few)), strict=True):
        rounding = 64 * np.finfo(problem.dtype).eps
        if lower[j] > high + rounding * abs(high) or upper[j] < low - rounding * abs(low):
            reach = (float(low + offset[j]), float(high + offset[j]))
            message = (
                f"The constraints are infeasible: the mean of {names[j]} can only lie in "
                f"[{reach[0]:{digits}}, {reach[1]:{digits}}], but must be {wanted(j)}."
            )
            if reach == (0, 1) and lower[j] >= 2:
                message += " Targets are means: divide totals by the size of the population."
            return Diagnosis(message, (j,), reach)

    if found := _off_margin(problem):
        return found

    def conflicts(kept: list[int]) -> bool:
        on = np.isin(np.arange(len(lower)), kept)
        relaxed = Constraints(
            np.where(on, lower, -np.inf), np.where(on, upper, np.inf), bounds.variance
        )
        trial = dataclasses.replace(problem, constraints=relaxed)
        return int(fit(Options(), Task(trial)).status) == Status.INFEASIBLE

    if problem.features.work <= _MOST_WORK:
        prefixes = (suspects[:n] for n in (2, 4, 8, 16, 32, _MOST_SUSPECTS))
        suspects = next(filter(conflicts, prefixes), suspects)
        for j in reversed(suspects if 2 < len(suspects) <= _MOST_SUSPECTS else []):
            others = [i for i in suspects if i != j]
            suspects = others if conflicts(others) else suspects
    suspects = sorted(suspects) if len(suspects) <= 8 else suspects
    if found := _off_margin(problem, suspects):
        return found
    message = (
        "The constraints are infeasible: no distribution has these means together: "
        f"{_listed([f'{names[j]} ({wanted(j)})' for j in suspects])}. Change or drop one of them, "
        "or soften them with l2=."
    )
    return Diagnosis(message, tuple(suspects))
