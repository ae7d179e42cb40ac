"""A fit by draws: sample the model, solve the reweighting of that sample, and repeat."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxent._arrays import Array, cast_floats, pytree
from jaxent._compiled import is_compiling
from jaxent._float64 import split
from jaxent.constraints import Constraints
from jaxent.constructors.sampled import UNTRACEABLE, SampledProblem, scores_of
from jaxent.diagnosis.cells import empty_cells
from jaxent.fitting.fit import Task
from jaxent.fitting.solution import Solution
from jaxent.models.gibbs import CHAINS, Draws
from jaxent.solvers.loop import Status
from jaxent.table_problem import TableProblem

_MOST_ROUNDS = 60
_MOST_STUCK = 3  # rounds in a row whose chains do not mix
_MOST_RETREATS = 4  # in a row; after more, it was the last round's log Z that had missed a mode
_EARLY = 8  # times fewer draws serve until they too agree with the targets
_PSEUDO_DRAWS = 2  # of each feature, that hold its weight back where the draws lack it
_EFFECTIVE = 0.3  # the least share of the draws that a reweighting may be worth
_LONGEST = 2.0  # change in a pair's log odds ratio, beyond which the draws say nothing
_GROUPS = 128  # of chains
_STEPS = 4  # of Newton's method on one sample; the next will differ anyway
_UNLIKELY = 4.0  # standard deviations


@pytree
class Estimates:
    """What a sampled fit knows of its model, from draws that its weights were not fitted to.

    Each error is a Monte Carlo standard error.

    Attributes:
        moment_errors: Of each moment's miss, which has that of the fit and that of these draws.
        effective_draws: How many independent draws they are worth.
        mixed: Whether the chains mixed.
    """

    log_partition: Array
    log_partition_error: Array
    entropy: Array
    entropy_error: Array
    moment_errors: Array
    effective_draws: Array
    mixed: Array

    def explained(self, status: Status) -> str:
        if not self.mixed:
            return (
                "the Gibbs chains do not mix, so their draws cannot vouch for the model. Its "
                "couplings are strong enough to trap them in modes. Weaken those with l2=, or use "
                "method='exact' on fewer spins."
            )
        return (
            "the model's own draws still miss the targets by more than their Monte Carlo error. "
            "Check that some distribution has these moments. You can raise max_steps, which "
            "counts rounds of draws; raise draws=; or add a small l2."
        )


class _Round(NamedTuple):
    """Some weights, judged by their own draws. `table` is the model near them.

    Attributes:
        errors: The Monte Carlo error of each mean.
        effective: How many independent draws they are worth.
    """

    weights: np.ndarray
    draws: Draws
    table: TableProblem
    scores: np.ndarray
    probs: np.ndarray
    mean: np.ndarray
    gap: np.ndarray
    errors: np.ndarray
    effective: float
    dual: float

    @classmethod
    def at(cls, problem: SampledProblem, weights: np.ndarray, count: int, turn: int) -> _Round:
        draws, table = problem.drawn(weights, count, turn)
        network, bounds, records = problem.network, table.bounds, len(draws.codes)
        scores = np.asarray(scores_of(table.features, weights))
        probs = np.exp(scores + np.asarray(table.log_prior)[0] - float(draws.log_z))
        # Neighbouring chains may have one ancestor, so errors come from whole groups of them.
        spins, mass = (
            np.reshape(x, (records, _GROUPS, -1)).swapaxes(0, 1).reshape(_GROUPS, -1, width)
            for x, width in ((np.asarray(table.features.spins), network.sites), (probs, 1))  # type: ignore[attr-defined]
        )
        pairs = ((spins * mass).mT @ spins)[:, *np.triu_indices(network.sites, 1)]
        sums = np.hstack([(mass.mT @ spins)[:, 0], pairs])
        mean, (low, high) = sums.sum(0), network.states
        variance = ((sums - mass.sum(1) * mean) ** 2).sum(0) * _GROUPS / (_GROUPS - 1)
        spread, kish = np.abs((mean - low) * (high - mean)), 1 / (probs @ probs)
        effective = kish / max(kish * variance.sum() / (spread.sum() + 1e-300), 1)
        floor = (_PSEUDO_DRAWS * (high - low) / kish) ** 2
        errors = np.sqrt(np.maximum(variance, spread / kish) + floor)
        gap = np.asarray(bounds.bound(weights, mean)) - bounds.variance * weights - mean
        dual = float(bounds.reward(weights)) - float(draws.log_z)
        return cls(weights, draws, table, scores, probs, mean, gap, errors, effective, dual)

    @property
    def size(self) -> int:
        return len(self.probs)

    def reweighted(self, attempt: Callable[[Task], Solution]) -> Solution:
        """The optimum on these draws. A slight pull to where they came from keeps it finite."""
        bounds, states = self.table.bounds, self.table.features.network.states  # type: ignore[attr-defined]
        pull = _PSEUDO_DRAWS * np.ptp(states) ** 4 / self.size
        held = dataclasses.replace(bounds, variance=bounds.variance + pull)
        table = dataclasses.replace(self.table, constraints=held.shifted(pull * self.weights))
        found = attempt(Task(table, self.weights, 0.01 / self.size**0.5, _STEPS))
        return dataclasses.replace(found, dual=found.dual - pull * self.weights @ self.weights / 2)

    def agrees(self, better: Solution) -> bool:
        """Whether the misses are chance: each one, and all together in the covariance's metric.

        A miss holds the error of these draws, and that of those which the weights came from.
        """
        size, chi_squared = len(self.gap), self.effective * (float(better.dual) - self.dual)
        largest = np.abs(self.gap / self.errors).max() / 2**0.5
        each = largest <= (2 * np.log(size) + _UNLIKELY**2) ** 0.5
        return bool(each and chi_squared <= size + _UNLIKELY * (2 * size) ** 0.5)

    def trusted(self, goal: np.ndarray) -> np.ndarray:
        """As far towards `goal` as these draws can see."""
        features: Any = self.table.features
        step, span = goal - self.weights, np.ptp(features.network.states)
        change = np.asarray(scores_of(features, step))
        strongest = np.abs(step[features.network.inputs :]).max(initial=0) * span**2
        length = min(1, _LONGEST / (strongest + 1e-300))
        while (mass := self.probs * np.exp(length * (change - change.max()))).sum() ** 2 <= (
            _EFFECTIVE * (mass @ mass) / (self.probs @ self.probs)
        ):
            length *= 0.8
        return goal if length == 1 else self.weights + length * step


def by_draws(attempt: Callable[[Task], Solution], task: Task) -> Solution:
    problem: Any = task.problem
    if is_compiling():
        raise ValueError(UNTRACEABLE)
    if task.tol is not None:
        raise ValueError("A sampled fit takes no tol. Its accuracy is set by draws=.")
    cells = empty_cells(problem)
    most = _MOST_ROUNDS if task.max_steps is None else int(task.max_steps)
    with jax.enable_x64(True):
        start = problem.start if task.init is None else task.init
        weights = np.asarray(problem.constraints.admissible(start), float)
        if cells and cells[0].probability < 0:
            return _solution(
                problem, _Round.at(problem, weights, 4 * CHAINS, 1), Status.INFEASIBLE, 0
            )
        status, now, rounds = _search(attempt, problem, weights, most)
        on_face = cells and status == Status.CONVERGED
        return _solution(problem, now, Status.BOUNDARY if on_face else status, rounds)


def _search(
    attempt: Callable[[Task], Solution], problem: SampledProblem, weights: np.ndarray, most: int
) -> tuple[Status, _Round, int]:
    count = min(max(problem.draws // _EARLY, 16 * problem.size, 4 * CHAINS), problem.draws)
    last, stuck, retreats, fully = None, 0, 0, False
    for turn in range(most + 1):
        now = _Round.at(problem, weights, count, turn + 1)
        if (stuck := 0 if now.draws.mixed else stuck + 1) >= _MOST_STUCK:
            return Status.STALLED, now, turn
        if last is not None and retreats < _MOST_RETREATS:
            doubt = _UNLIKELY * np.hypot(last.draws.log_z_error, now.draws.log_z_error)
            if now.dual < last.dual - doubt - problem.size / count:
                # The step raised states that no draw had shown.
                weights, retreats = (weights + last.weights) / 2, retreats + 1
                continue
        better = now.reweighted(attempt)
        agrees = now.agrees(better)
        if agrees and fully and now.draws.mixed:
            return Status.CONVERGED, now, turn
        last, retreats, weights = now, 0, now.trusted(np.asarray(better.weights))
        fully, count = count == problem.draws, problem.draws if agrees else count
    return Status.MAX_STEPS if now.draws.mixed else Status.STALLED, now, most


def _solution(problem: SampledProblem, now: _Round, status: Status, rounds: int) -> Solution:
    bounds: Constraints = now.table.bounds
    draws, effective = now.draws, now.effective
    variance = now.probs @ (now.scores - now.probs @ now.scores) ** 2
    entropy = float(draws.log_z) - now.weights @ now.mean
    error = (draws.log_z_error**2 + 2 * variance / effective) ** 0.5
    estimates = Estimates(
        draws.log_z, draws.log_z_error, entropy, error, 2**0.5 * now.errors, effective, draws.mixed
    )
    spread = np.sqrt(now.errors**2 * effective + bounds.variance)
    solution = Solution(
        weights=now.weights,
        probs=None,
        moments=now.mean,
        dual=now.dual,
        divergence=-entropy,
        status=np.int32(status),
        residual=np.abs(now.gap / spread).max(),
        steps=np.int32(rounds),
        certificate=np.zeros(problem.size),
        history=None,
        remainder=split(now.weights, problem.dtype)[1],
        details=estimates,
    )
    return jax.device_put(cast_floats(solution, problem.dtype))
