"""A smallest set of weights whose divergence gives a boundary solution.

With redundant features many directions lead to the same face, and the solver's spreads over them
all. Any direction will do that keeps the remaining outcomes level and lowers the vanishing ones.
Finding one on given features is a linear programme.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._compiled import compiled
from jaxent.table_problem import TableProblem

# The search runs for every `BoundaryWarning`, so it is kept to about a second.
_MOST_FEATURES, _MOST_WORK = 256, 2**30  # it takes a pass over the features for each
_MOST_OUTCOMES = 2**14  # of each sort; the answer is checked on the rest
_BATCH, _MOST_TERMS = 64, 2**15  # rows join a programme as they are found to matter
_MOST_PROGRAMMES = 150  # for a set that is smaller than one with nothing to spare


def fewest_diverging(
    problem: TableProblem,
    certificate: Array,
    ranked: np.ndarray,
    spread: Array,
    level: Array,
    vanishing: Array,
) -> list[int] | None:
    """Flat indices, or None if the search is too large or finds nothing.

    Args:
        ranked: Every feature, by its part in the certificate.
        spread: The standard deviation of each, or one.
        level: `[N, Y]`: the outcomes that remain.
        vanishing: `[N, Y]`: those that do not.
    """
    bounds, signs = jax.device_get(problem.constraints), np.sign(np.ravel(certificate))
    hard = bounds.variance == 0
    equal = hard & np.equal(*bounds.ends)
    # The weight of an inequality can only go the way in which it binds.
    movable = np.stack([equal | (hard & (signs > 0)), equal | (hard & (signs < 0))])
    chosen = ranked[movable[:, ranked].any(0)]
    # A level that is ruled out goes first: redundant weights can outrank it in the certificate.
    squares = np.asarray(_squares(problem, np.stack([level.ravel(), vanishing.ravel()], 1)))[chosen]
    chosen = chosen[np.argsort((squares[:, 0] > 0) | (squares[:, 1] == 0), kind="stable")]
    chosen = chosen[: min(_MOST_FEATURES, _MOST_WORK // problem.features.work)]
    if not (len(chosen) and vanishing.any()):
        return None
    references, rng = level.argmax(1), np.random.default_rng(0)

    def rises(direction: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(hard), problem.dtype)
        weights[chosen] = direction
        return np.asarray(_rises(problem, weights, references))

    def distinct(outcomes: np.ndarray) -> np.ndarray:
        firsts = np.unique(fingerprints[outcomes.ravel()], return_index=True)[1]
        return rng.permutation(np.flatnonzero(outcomes)[firsts])[:_MOST_OUTCOMES]

    fingerprints = rises(rng.normal(size=len(chosen)) / spread[chosen])
    kept, lowered = distinct(level), distinct(vanishing)
    outcomes = np.resize(np.r_[kept, lowered], min(level.size, 2 * _MOST_OUTCOMES))  # one shape
    rows = np.asarray(_columns(problem, chosen, references, outcomes), float).T
    sizes = np.where(rows.any(0), np.abs(rows).max(0), 1)
    kept, lowered = np.split(rows[: len(kept) + len(lowered)] / sizes, [len(kept)])
    face = _Face(np.asarray(np.linalg.qr(kept, "r")), lowered, np.finfo(problem.dtype).eps ** 0.75)
    if (direction := face.sparsest(movable[:, chosen])) is None:
        return None
    change = rises(direction / sizes).reshape(level.shape)
    holds = np.abs(change[level]).max() < -change[vanishing].max() / 2
    return chosen[direction != 0].tolist() if holds else None


@compiled
def _squares(problem: TableProblem, outcomes: Array) -> jax.Array:
    return problem.features.moments_of_squares(outcomes.astype(problem.dtype))


@compiled
def _rises(problem: TableProblem, weights: Array, references: Array) -> jax.Array:
    """The flat scores, less that of one outcome in each context."""
    scores = problem.features.scores(weights).reshape(problem.shape)
    return (scores - jnp.take_along_axis(scores, references[:, None], 1)).ravel()


@compiled
def _columns(
    problem: TableProblem, indices: Array, references: Array, outcomes: Array
) -> jax.Array:
    def column(j: Array) -> jax.Array:
        unit = jax.nn.one_hot(j, problem.features.size, dtype=problem.dtype)
        return _rises(problem, unit, references)[outcomes]

    return jax.lax.map(column, indices)


class _Face:
    """The directions u with level·u = 0, up to rounding, and lowered·u ≤ −1.

    `movable` `[2, k]` marks the weights that may rise, and those that may fall.
    """

    def __init__(self, level: np.ndarray, lowered: np.ndarray, rounding: float) -> None:
        self.level, self.lowered = level, lowered
        self.rounding = rounding * np.maximum(np.linalg.norm(level, 2), 1)
        self.active = np.arange(len(lowered)) < _BATCH

    def sparsest(self, movable: np.ndarray) -> np.ndarray | None:
        if (best := self.shortest(movable)) is None:
            return None
        for j in np.argsort(np.abs(best), kind="stable"):
            if best[j] and np.count_nonzero(best) > 1:
                others = (best != 0) & (np.arange(len(best)) != j)
                best = best if (found := self.shortest(movable & others)) is None else found
        # A set that works must take a feature from outside each largest set that does not.
        needs: list[np.ndarray] = []
        for _ in range(_MOST_PROGRAMMES // len(best)):
            sets = (_one_of_each(needs, size) for size in range(np.count_nonzero(best)))
            if (fewer := next((x for x in sets if x is not None), None)) is None:
                break
            tried = np.isin(np.arange(len(best)), fewer)
            if (found := self.shortest(movable & tried)) is not None:
                return found
            for j in np.flatnonzero(~tried):
                tried[j] = True
                tried[j] = self.shortest(movable & tried) is None
            needs.append(np.flatnonzero(~tried))
        return best

    def shortest(self, movable: np.ndarray) -> np.ndarray | None:
        """The direction of least L1 norm."""
        from scipy.optimize import milp  # slow to import

        used, direction = movable.any(0), np.zeros(movable.shape[1])
        _, values, vectors = np.linalg.svd(self.level[:, used], full_matrices=False)
        basis, lowered = vectors[values > self.rounding], self.lowered[:, used]
        # The unknowns are the positive and the negative parts of u. A tie goes to the weight that
        # falls, which belongs to the level that is ruled out.
        costs = np.repeat([1.001, 1], used.sum())
        bounds = (0, np.where(movable[:, used], np.inf, 0).ravel())
        while len(basis) < used.sum() and lowered[self.active].size <= _MOST_TERMS:
            parts = ((basis, 0, 0), (lowered[self.active], -np.inf, -1))
            constraints = [(np.hstack([rows, -rows]), *ends) for rows, *ends in parts]
            if (found := milp(costs, bounds=bounds, constraints=constraints).x) is None:
                break
            direction[used] = np.subtract(*found.reshape(2, -1))
            rises = np.where(self.active, -1, self.lowered @ direction)
            if rises.max() < -0.5:
                return direction
            self.active[np.argsort(rises)[-_BATCH:]] = True
        return None


def _one_of_each(sets: list[np.ndarray], size: int) -> list[int] | None:
    """At most `size` items that include a member of every set."""
    if not sets or not size:
        return None if sets else []
    for item in min(sets, key=len):
        if (rest := _one_of_each([x for x in sets if item not in x], size - 1)) is not None:
            return [item, *rest]
    return None
