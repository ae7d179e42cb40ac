"""Margins whose target shares do not sum to one: the commonest way for raking to fail."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._compiled import compiled
from jaxent.table_problem import TableProblem, mean_offset

_MOST_TRIES = 64  # each is a pass over the features


def margin_off_one(
    problem: TableProblem, suspects: list[int] | None
) -> tuple[list[int], str] | None:
    """Features that sum to one in every outcome, and what their targets sum to instead.

    It tries the suspects, or without any, each run of neighbouring features.
    """
    if problem.shape[0] > 1 or problem.from_data:
        return None
    offset = mean_offset(jax.device_get(problem.offsets), np.ones(1))
    targets, eps = jax.device_get(problem.bounds).shifted(offset), np.finfo(problem.dtype).eps
    for margin in _runs(problem) if suspects is None else [suspects]:
        low, high = (end[margin].sum(dtype=float) for end in targets.ends)
        total = np.clip(1, low, high)
        if abs(total - 1) <= 64 * eps or targets.variance[margin].any():
            continue
        if suspects is None or _is_margin(problem, margin):
            shown = f"{total:.{6 if abs(total - 1) > 5e-6 else 14}g}"
            if low == high:
                return margin, f"their targets sum to {shown}. Make them sum to 1."
            side = "at least" if total > 1 else "at most"
            return margin, f"their bounds, with any l1, allow a sum of {side} {shown}. Widen them."
    return None


def _is_margin(problem: TableProblem, features: list[int]) -> bool:
    return bool(_sums_to_one(problem, np.isin(np.arange(problem.features.size), features)))


def _runs(problem: TableProblem) -> Iterator[list[int]]:
    """The margins whose features are neighbours."""
    # The indicators of a margin are on in as many outcomes as there are.
    counts, outcomes = (np.asarray(x, float) for x in _counts(problem))
    counts = np.where((counts >= 0) & (counts % 1 == 0), counts, outcomes + 1)
    totals = np.cumsum([0, *np.minimum(counts, outcomes + 1)])
    ends = np.searchsorted(totals, totals + outcomes, "right") - 1
    starts = np.flatnonzero(totals[ends] == totals + outcomes)
    for _ in range(_MOST_TRIES):
        if not len(starts):
            return
        run, starts = list(range(starts[0], ends[starts[0]])), starts[1:]
        if _is_margin(problem, run):
            yield run
            starts = starts[starts > run[-1]]


@compiled
def _counts(problem: TableProblem) -> tuple[jax.Array, jax.Array]:
    ones = problem.model.available[0].astype(problem.dtype)
    return problem.features.moments(ones) + problem.mean_offset * ones.sum(), ones.sum()


@compiled
def _sums_to_one(problem: TableProblem, chosen: Array) -> jax.Array:
    sums = problem.features.scores(chosen.astype(problem.dtype))
    sums += jnp.where(chosen, problem.mean_offset, 0).sum()
    return jnp.all((sums == 1) | ~problem.model.available[0])
