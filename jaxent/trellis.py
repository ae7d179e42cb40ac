"""Questions asked of scored sequences. Eager ones are in float64, and reuse a few programs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent._compiled import compiled, is_compiling
from jaxent._float64 import joined, widen
from jaxent._lanes import Lanes
from jaxent.features.base import FeatureMap
from jaxent.features.matrices import matrix_of, require_finite
from jaxent.features.pairs import looked_up
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.checks import reworded
from jaxent.inputs.limits import check_size
from jaxent.models import paths
from jaxent.models.lattice import NEVER, Lattice, log_probs_of
from jaxent.sequence_problem import ChainProblem, marginals_of, posterior_of


class Trellis(NamedTuple):
    """Sequences, and the scores of their paths."""

    lanes: Lanes
    lattice: Lattice

    @classmethod
    def of_scores(cls, scores: Array, transitions: Array, lengths: np.ndarray) -> Trellis:
        """From each token's scores, `[tokens, K]`."""
        lanes = Lanes.of(lengths, rounded=True)
        return cls(lanes, Lattice.of(lanes.packed(scores), lanes.starts, transitions))

    @classmethod
    def of_fit(cls, weights: Array, lost: Array | None, problem: ChainProblem) -> Trellis:
        """Of the problem's own sequences. `lost` is the remainder of the weights."""
        return cls(problem.lanes, _run(_own_lattice, weights, lost, problem))

    @classmethod
    def of_new(
        cls,
        weights: Array,
        lost: Array | None,
        problem: ChainProblem,
        new: FeatureMap,
        lengths: np.ndarray,
    ) -> Trellis:
        """Concrete data is scored on the host, where a new shape costs nothing."""
        check_size((*new.rows, len(problem.classes)), "The scores", "Take fewer tokens at a time.")
        traced = is_traced(weights, problem.states.chosen, problem.links, problem.live)
        if traced or (matrix := matrix_of(new)) is None:
            with reworded("^features", "new"):
                new = new.prepared(problem.dtype, None, False)[0]
            scores = new.scores(jnp.asarray(problem.state_weights(weights)))
            transitions = problem.transition_weights(weights)
            return cls.of_scores(scores, _allowed_only(transitions, problem.allowed), lengths)

        def wide(places: Array) -> Array:
            parts = (np.asarray(x) for x in (weights, lost) if x is not None)
            values = sum(looked_up(x, np.asarray(places)).astype(float) for x in parts)
            return values * (1 if problem.live is None else looked_up(problem.live, places))

        require_finite(matrix, "new", new.names)
        used = np.arange(new.size)
        if is_sparse(matrix):  # a sentence has few of the attributes
            used, columns = np.unique(matrix.indices, return_inverse=True)
            matrix = type(matrix)((matrix.data, columns, matrix.indptr), (*new.rows, len(used)))
        transitions = _allowed_only(wide(problem.links), problem.allowed)
        return cls.of_scores(matrix @ wide(problem.state_places(used)), transitions, lengths)

    def masked(self, mask: Array | None) -> Trellis:
        """With only the labels that `mask` `[tokens, K]` allows."""
        if mask is None:
            return self
        mask = self.lanes.packed(mask, True).reshape(self.lattice.states.shape)
        states = _allowed_only(self.lattice.states, mask)
        return self._replace(lattice=self.lattice._replace(states=states))

    def marginals(self) -> Array:
        """`[tokens, K]`."""
        found = marginals_of(self.lanes, _run(_posterior, self.lattice))
        self._require_paths(~namespace(found).isnan(found[:, 0]))
        return found

    def best(self, n: int) -> Array:
        """`[n, tokens]`, with −1 for a sequence that has too few paths."""
        check_size(
            (self.lattice.states.size, n), "The paths", "Lower n_best, or take fewer tokens."
        )
        labels = self._by_token(_run(_best_paths, self.lattice, n=n))
        self._require_paths(labels[0] >= 0)
        return labels

    def drawn(self, key: Array, n: int, dtype: np.dtype) -> Array:
        """`[n, tokens]`."""
        width = self.lattice.states[:, 0].size
        check_size((max(self.lanes.starts.size, width), n), "The draws", "Take fewer at a time.")
        labels = self._by_token(_run(_random_paths, self.lattice, key, n=n, dtype=dtype))
        self._require_paths((labels >= 0).all(0))
        return labels

    def log_probs(self, labels: Array) -> Array:
        """`[n, sequences]`, of labels as `best` gives them."""
        xp, slots = namespace(labels), self.lanes.packed(labels.T).T
        terms = xp.where(slots < 0, -np.inf, _run(_log_probs, self.lattice, slots))
        totals = xp.stack([self.lanes.totals(row) for row in terms])
        is_empty = self.lanes.totals(np.ones(slots.shape[1])) == 0  # and so has one path
        return xp.where(is_empty & (np.arange(len(totals)) > 0)[:, None], -np.inf, totals)

    def _by_token(self, labels: Array) -> Array:
        return labels.reshape(self.lanes.starts.size, -1)[self.lanes.places].T

    def _require_paths(self, ok: Array) -> None:
        if not is_traced(ok) and not ok.all():
            sequence = self.lanes.owners[self.lanes.places[ok.argmin()]]
            raise ValueError(
                f"Sequence {sequence} has no labelling: allowed, and any fixed labels or mask, "
                "rule out every one, or else the weights are not finite."
            )


def _allowed_only(scores: Array, allowed: Array) -> Array:
    if is_traced(scores, allowed):
        return jnp.where(allowed, scores, NEVER)
    return np.where(allowed, scores, NEVER)


def _run(program: Callable, *arguments: Any, **options: Any) -> Any:
    if is_traced(arguments) or is_compiling():
        return program(*arguments, **options)
    with jax.enable_x64(True):
        return jax.device_get(program(*arguments, **options))


@compiled
def _own_lattice(weights: Array, lost: Array | None, problem: ChainProblem) -> Lattice:
    if jax.enable_x64.value:
        weights, problem = joined(weights, lost), widen(problem)
    return problem.model.lattice(weights)


@functools.partial(compiled, static_argnames=("n", "dtype"))
def _random_paths(lattice: Lattice, key: Array, n: int, dtype: np.dtype) -> jax.Array:
    return paths.random_paths(lattice, key, n, dtype)


@compiled
def _log_probs(lattice: Lattice, labels: Array) -> jax.Array:
    return jax.vmap(lambda path: log_probs_of(lattice, path).ravel())(labels)


_posterior = compiled(posterior_of)
_best_paths = compiled(lambda lattice, n: paths.best_paths(lattice, n=n), static_argnames="n")
