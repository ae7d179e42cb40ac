"""Problems whose outcomes are sequences of labels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static
from jaxent._lanes import Lanes
from jaxent.constraints import Constraints
from jaxent.features.base import FeatureMap
from jaxent.features.matrices import Outline
from jaxent.features.pairs import Pairs, looked_up
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs.arrays import as_real
from jaxent.inputs.checks import check_shape
from jaxent.inputs.labels import Labels
from jaxent.models import chain, lattice
from jaxent.models.lattice import NEVER, Lattice
from jaxent.problem import Conditioned, Problem, normalised


@pytree
class ChainProblem(Problem):
    """Sequences, their labels and penalties. `chain_problem` builds it.

    The weights are flat: the pairs of an attribute and a label, sorted in that order, and then the
    transitions, sorted by their first label and their second.

    Attributes:
        classes: The labels, in the order of the columns of `probs`.
    """

    states: Pairs  # these four are as in `Chain`
    links: Array
    allowed: Array
    live: Array | None
    lanes: Lanes
    observed: Array | None  # in the slots
    sample_weight: Array | None
    constraints: Constraints | None  # measured from the observed means
    index: Array  # the checksum of the tokens' labels
    inputs: Outline = static()
    classes: tuple = static()
    weight_shape: tuple[int, ...] = static()
    dtype: np.dtype = static()
    placement: jax.sharding.NamedSharding | None = static(default=None)
    from_data = True

    def state_weights(self, weights: Any) -> Array:
        """Weights, or a solution's, as `[attributes, K]`, with zero for a pair that has none."""
        return looked_up(self.counting(weights), self.state_places(np.arange(self.states.n_inputs)))

    def transition_weights(self, weights: Any) -> Array:
        """The weights as `[K, K]`, from a row's label to a column's; zero where there is none."""
        return looked_up(self.counting(weights), self.links)

    def state_places(self, attributes: np.ndarray) -> Array:
        places = self.states.places(attributes)
        return namespace(places).where(places < self.states.size, places, self.size)

    def counting(self, weights: Any) -> Array:
        weights = weights.weights if dataclasses.is_dataclass(weights) else weights  # type: ignore[union-attr]
        weights = as_real(self.arranged(weights, "weights"), "weights")
        check_shape(weights, "weights", self.weight_shape)
        return weights if self.live is None else weights * self.live

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        inputs, size = self.inputs.map, len(self.classes)
        attributes = inputs.names or [f"x{j}" for j in range(inputs.size)]
        pairs = self.states.chosen or np.divmod(np.arange(self.states.size), size)
        states = zip(*(np.asarray(x).tolist() for x in pairs), strict=True)
        links = np.argwhere(np.asarray(self.links) < self.size)
        return (
            *(f"{attributes[j]}:{self.classes[k]}" for j, k in states),
            *(f"{self.classes[i]}→{self.classes[k]}" for i, k in links),
        )

    def arranged(self, data: Any, name: str) -> Any:
        return FeatureOrder(Weights(self)).arrange(data, name)

    @property
    def context_counts(self) -> jax.Array:
        """The weight of each sequence."""
        unweighted = self.sample_weight is None
        return jnp.ones(self.lanes.count, self.dtype) if unweighted else self.sample_weight  # type: ignore[return-value]

    @property
    def n_observations(self) -> Array | None:
        return None if self.observed is None else self.context_counts.sum()

    def context_shares(self) -> jax.Array:
        return self.shares

    @property
    def shares(self) -> jax.Array:
        return normalised(jnp.asarray(self.context_counts))

    @property
    def effective_samples(self) -> Array:
        return 1 / jnp.sum(self.shares**2)

    @property
    def model(self) -> chain.Chain:  # type: ignore[override]
        starts = self.lanes.starts
        shares = self.lanes.spread(self.shares).reshape(starts.shape)
        arrays = self.states, self.links, self.allowed, self.live, starts, shares
        return chain.Chain(*arrays, self.size, self.lanes.count)

    @property
    def work(self) -> int:
        return chain.work_of(self.states)

    @property
    def prefers_secants(self) -> bool:  # type: ignore[override]
        return chain.is_large(self.states)

    @property
    def data_eps(self) -> Array:
        return self.states.eps

    @property
    def labels(self) -> Array:
        if self.observed is None:
            raise ValueError(
                "This chain has no labels y, so it has no dual and no likelihood. It serves for "
                "probs, log_partition, moments, predict, decode and sample."
            )
        return self.observed

    @property
    def bounds(self) -> Constraints:
        origin = self.empirical_moments()
        assert self.constraints is not None
        return self.constraints.shifted(origin)

    def conditioned(self) -> Conditioned:
        model = self.model.measured_from(self.labels)
        assert self.constraints is not None
        return Conditioned(model, self.constraints, origin=model.moments(*model.counted))

    def fitted_probs(self, model: chain.Chain, weights: Array) -> jax.Array:
        return marginals_of(self.lanes, posterior_of(model.lattice(weights)))

    def probs(self, weights: Array) -> jax.Array:
        return self.fitted_probs(self.model, weights)

    def log_probs(self, weights: Array) -> jax.Array:
        logs = lattice.log_marginals(self.model.lattice(weights))
        return logs.reshape(self.states.rows)[self.lanes.places]

    def log_partition(self, weights: Array) -> jax.Array:
        totals = self.lanes.totals(posterior_of(self.model.lattice(weights)).gains.ravel())
        return jnp.where(totals < NEVER / 2, -jnp.inf, totals)

    def log_likelihood(self, weights: Array) -> jax.Array:
        model = self.model
        return jnp.sum(model.shares * lattice.log_probs_of(model.lattice(weights), self.labels))

    def empirical_moments(self) -> jax.Array:
        model = self.model.measured_from(self.labels)
        return model.moments(*model.counted)

    def __repr__(self) -> str:
        if not hasattr(self.lanes.places, "shape"):
            return f"Problem({vars(self)})"  # what `jax.tree.map` made of a problem
        return (
            f"Problem({self.lanes.count} sequences of {self.lanes.places.shape[-1]} tokens, "
            f"{len(self.classes)} labels, weights {list(self.weight_shape)}, {self.dtype})"
        )


@dataclasses.dataclass(frozen=True)
class Weights(FeatureMap):
    """A chain's weights, for inputs with an entry for each. They are named only if need be."""

    problem: ChainProblem

    @property
    def size(self) -> int:
        return self.problem.size

    @property
    def feature_labels(self) -> list[Labels]:
        return [Labels(self.problem.names)]


def posterior_of(scored: Lattice) -> lattice.Posterior:
    return lattice.posterior(scored, jnp.ones(scored.starts.shape, scored.states.dtype))


def marginals_of(lanes: Lanes, found: lattice.Posterior) -> Array:
    """`[tokens, K]`, with NaN for a sequence that has no path."""
    xp = namespace(found.gains)
    impossible = lanes.spread(lanes.totals(found.gains.ravel()) < NEVER / 2)
    marginals = found.marginals.reshape(len(impossible), -1)[lanes.places]
    return xp.where(impossible[lanes.places, None], np.nan, marginals)
