"""Margins whose target shares do not sum to one: the commonest way for raking to fail."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent.problem import Problem

_MOST_TRIES = 64  # each is a pass over the features


def margin_off_one(problem: Problem, suspects: list[int]) -> tuple[list[int], float] | None:
    """Features that sum to one in every outcome, and the sum of their targets, which is not one.

    The suspects are tried, and then runs of neighbouring features.
    """
    if problem.shape[0] > 1 or problem.from_data:
        return None
    targets = jax.device_get(problem.targets)
    lower, upper = targets.lower, targets.lower if targets.upper is None else targets.upper

    def total(margin: list[int]) -> float:
        if targets.variance[margin].any():
            return 1
        return float(np.clip(1, lower[margin].sum(dtype=float), upper[margin].sum(dtype=float)))

    found = ((margin, total(margin)) for margin in _margins(problem, suspects))
    return next((x for x in found if abs(x[1] - 1) > 64 * np.finfo(problem.dtype).eps), None)


def _margins(problem: Problem, suspects: list[int]) -> Iterator[list[int]]:
    size = problem.features.size

    def is_margin(features: list[int]) -> bool:
        return bool(_sums_to_one(problem, np.isin(np.arange(size), features)))

    if suspects and is_margin(suspects):
        yield suspects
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
        if is_margin(run):
            yield run
            starts = starts[starts > run[-1]]


def _available(problem: Problem) -> jax.Array:
    everywhere = jnp.ones(problem.shape[1], bool)
    return everywhere if problem.log_prior is None else problem.log_prior[0] > -jnp.inf


@jax.jit
def _counts(problem: Problem) -> tuple[jax.Array, jax.Array]:
    ones = _available(problem).astype(problem.dtype)
    return problem.features.moments(ones) + problem.mean_offset * ones.sum(), ones.sum()


@jax.jit
def _sums_to_one(problem: Problem, chosen: Array) -> jax.Array:
    sums = problem.features.scores(chosen.astype(problem.dtype))
    sums += jnp.where(chosen, problem.mean_offset, 0).sum()
    return jnp.all((sums == 1) | ~_available(problem))
