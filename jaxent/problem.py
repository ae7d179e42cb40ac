"""A problem is a model, which gives A(w), and constraints, which give R(w)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array
from jaxent._float64 import widen
from jaxent.constraints import Constraints
from jaxent.models.base import Model


class Conditioned(NamedTuple):
    """The dual Ψ = R − A − `constant`, with whatever is large and immaterial taken out.

    Attributes:
        origin: The moments from which this model and these constraints measure theirs.
        offset: The size of what was taken from each feature.
        target_error: How far rounding may have moved each target, beyond its own last digit.
    """

    model: Model
    constraints: Constraints
    constant: Array = 0.0
    origin: Array = 0.0
    offset: Array = 0.0
    target_error: Array = 0.0


class Problem:
    """A model and constraints on its moments: an immutable pytree.

    Build one with `moment_problem`, `conditional_problem`, `classification_problem`,
    `chain_problem`, `ising_problem`, `potts_problem`, `density_problem` or `family_problem`.

    Attributes:
        model: What gives the log-partition function.
        dtype: The precision of the results.
        weight_shape: The shape of the weights.
        names: The name of each weight, in flat order.
    """

    model: Model
    constraints: Constraints | None
    dtype: np.dtype
    weight_shape: tuple[int, ...]
    names: tuple[str, ...]
    from_data = False  # whether the targets are observed means, which some distribution has
    is_likelihood = True  # rather than a pseudo-likelihood, whose curvature overstates the evidence
    has_vast_probs = False  # whether they take longer to form than a step
    prefers_secants = False  # whether a gradient costs so much that products do not pay
    placement: jax.sharding.NamedSharding | None = None  # the rows' place on an explicit mesh

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.weight_shape)

    @property
    def work(self) -> int:
        """Roughly how many multiplications the dual takes."""
        return self.model.work

    @property
    def bounds(self) -> Constraints:
        """The flat constraints on the moments of `model`."""
        assert self.constraints is not None
        return self.constraints

    @property
    def targets(self) -> Constraints:
        """The constraints as they were given, shaped like the weights."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.weight_shape), self.bounds)

    @property
    def effective_samples(self) -> Array:
        """If `from_data`, how many observations of equal weight its targets are worth."""
        return 0.0

    @property
    def n_observations(self) -> Array | None:
        """The total weight of the data, if there is any."""
        return None

    @property
    def has_data(self) -> bool:
        return self.n_observations is not None

    @property
    def start(self) -> Array | None:
        """Better weights to start from than zeros."""
        return None

    @property
    def data_eps(self) -> Array:
        """The relative rounding of the features: of all, or of each."""
        return float(np.finfo(self.dtype).eps)

    def arranged(self, data: Any, name: str) -> Any:
        """Data with an entry for each weight, put in their order by any labels that it has."""
        return data

    def near(self, weights: Array) -> Problem:
        """A form of the problem whose model holds near these weights, if no one model does."""
        return self

    def widened(self) -> Self:
        fields = {
            field.name: widen(getattr(self, field.name))
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if not field.metadata
        }
        return dataclasses.replace(self, **fields, dtype=np.dtype(np.float64))  # type: ignore[type-var]

    def conditioned(self) -> Conditioned:
        return Conditioned(self.model, self.bounds)

    def to_conditioned(self, weights: Array) -> Array:
        return weights

    def from_conditioned(self, weights: Array) -> Array:
        return weights

    def moments_from_conditioned(self, moments: Array) -> Array:
        return moments

    def spread_from_conditioned(self, spread: Array) -> Array:
        """A bound on the standard deviation of each feature."""
        return spread

    def canonical(self, weights: Array) -> Array:
        """The preferred one of the weights that give the same model."""
        return weights

    def fitted_probs(self, model: Any, weights: Array) -> Array | None:
        """`Solution.probs`, from the conditioned model and its weights."""
        return None

    def keeps_its_digits(self, weights: Array) -> Array:
        """Whether the model, as it stands, is the widened one at these weights. It needs x64."""
        return True

    def harmless(self, solved: Array) -> Self:
        """Unless `solved`, a stand-in: a failed member's NaN would reach a sweep's gradient."""
        return jax.tree.map(lambda leaf: or_one(solved, leaf), self)

    def shares_data(self) -> bool:
        """Of a problem whose leaves say whether they are swept: if the members share features."""
        return False

    def padded(self) -> tuple[Problem, Callable[[Array], Array] | None]:
        """An equivalent concrete problem of a round size, and how to get our `probs` from its."""
        return self, None


def or_one(keep: Array, leaf: Array) -> Array:
    return jnp.where(keep, leaf, 1) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def normalised(counts: jax.Array) -> jax.Array:
    counts = counts / jax.lax.stop_gradient(counts.max())  # or the total could overflow
    return counts / counts.sum()
