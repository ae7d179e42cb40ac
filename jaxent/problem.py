"""The one problem type."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, static
from jaxent.constraints import Constraints
from jaxent.features.base import FeatureMap, Offsets, default_names


@pytree
class Layout:
    """How the data was given. No solver reads it: it serves to match and code later inputs.

    Attributes:
        index: A checksum of the row labels, or zero. As a leaf, a new index compiles nothing.
        places: With groups, the flat place in `[N, Y]` of each row of the long table.
        shared_log_prior: log q `[Y]`, if all contexts were given one prior.
        offset_rounding: In a moment problem, what the offsets lost when they were narrowed.
        has_prior: Whether a prior was given, and not only a mask.
    """

    index: Array
    places: Array | None
    shared_log_prior: Array | None
    offset_rounding: Offsets | None
    has_prior: bool = static()


@pytree
class Problem:
    """Features, a prior, data and constraints: an immutable pytree.

    Build one with `moment_problem`, `conditional_problem` or `classification_problem`. Inside,
    every problem has N contexts of Y outcomes, and its weights are flat.

    Attributes:
        features: The feature map, less `offsets`.
        offsets: What was taken from each context's features to keep their scores accurate.
        log_prior: log q, broadcastable to `[N, Y]` and `-inf` where an outcome is unavailable;
            None for q = 1.
        observed: Labels `[N]`, counts `[N, Y]` or None.
        sample_weight: `[N]` or None.
        constraints: Measured from the observed means if `from_data`, else from the mean offset.
            None in a problem with neither targets nor data.
        target_eps: The relative rounding of the targets as they were given.
        from_data: Whether the targets are the observed means.
        placement: If the input was on a mesh with explicit axes, how its rows lay there.
    """

    features: FeatureMap
    offsets: Offsets
    log_prior: Array | None
    observed: Array | None
    sample_weight: Array | None
    constraints: Constraints | None
    target_eps: Array
    layout: Layout
    from_data: bool = static()
    dtype: np.dtype = static()
    placement: jax.sharding.NamedSharding | None = static(default=None)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of contexts and of outcomes."""
        return math.prod(self.features.rows[:-1]), self.features.rows[-1]

    @property
    def probs_shape(self) -> tuple[int, ...]:
        """`[n]` for a moment problem or a long table, otherwise `[N, Y]`."""
        return self.features.rows if self.layout.places is None else self.layout.places.shape

    def as_given(self, table: Array) -> Array:
        """A table `[N, Y]`, in the shape and order of the user's data."""
        places = self.layout.places
        return table.reshape(self.features.rows) if places is None else table.ravel()[places]

    def as_table(self, values: Array) -> Array:
        """The inverse of `as_given`, with zeros for padding."""
        if self.layout.places is not None:
            values = (
                jnp.zeros(math.prod(self.shape), values.dtype).at[self.layout.places].set(values)
            )
        return values.reshape(self.shape)

    @property
    def classes(self) -> tuple | None:
        """A classifier's classes, in the order of the columns of `probs`."""
        return getattr(self.features, "classes", None)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.features.weight_shape

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each weight, in flat order."""
        return self.features.names or default_names(self.features.size)

    @property
    def counts(self) -> jax.Array:
        """How often each outcome was seen in each context, times the sample weight: `[N, Y]`."""
        if self.observed is None:
            raise ValueError("This needs observed data: give the problem labels or counts.")
        counts = jnp.asarray(self.observed)
        if counts.ndim == 1:
            counts = jax.nn.one_hot(counts, self.shape[1], dtype=self.dtype)
        return counts if self.sample_weight is None else counts * self.sample_weight[:, None]

    @property
    def context_counts(self) -> jax.Array:
        """The total weight of each context: `[N]`."""
        if self.observed is not None and self.observed.ndim == 2:
            return self.counts.sum(1)
        unweighted = self.sample_weight is None
        return (
            jnp.ones(self.shape[0], self.dtype) if unweighted else jnp.asarray(self.sample_weight)
        )

    @property
    def shares(self) -> jax.Array:
        """p̃(x): `[N]`."""
        return _normalised(self.context_counts)

    @property
    def joint(self) -> jax.Array:
        """p̃(x, y): `[N, Y]`."""
        return _normalised(self.counts)

    @property
    def mean_offset(self) -> jax.Array:
        return mean_offset(self.offsets, self.shares).astype(self.dtype)

    @property
    def bounds(self) -> Constraints:
        """The constraints on the moments of `features`."""
        if self.constraints is None:
            raise ValueError(
                "This problem has neither targets nor observed data, so it has no dual. It "
                "serves only for probs, log_probs, log_partition and moments."
            )
        if not self.from_data:
            return self.constraints
        return self.constraints.shifted(self.features.moments(self.joint.ravel()))

    @property
    def targets(self) -> Constraints:
        """The constraints on the features as they were given, shaped like the weights."""
        bounds = self.bounds.shifted(self.mean_offset)
        return jax.tree.map(lambda leaf: leaf.reshape(self.weight_shape), bounds)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self.features)
        if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
            return f"Problem({vars(self)})"  # what `jax.tree.map` made of a problem
        contexts, outcomes = self.shape
        return (
            f"Problem({contexts} × {outcomes} outcomes, weights {list(self.weight_shape)}, "
            f"{type(self.features).__name__.lower()} features, {self.dtype})"
        )


def mean_offset(offsets: Offsets, shares: Array) -> Array:
    """Σ p̃(x)·offset(x), in NumPy and at the offsets' own precision while both are on the host."""
    if all(isinstance(array, np.ndarray) for array in (*offsets, shares)):
        return np.concatenate([o[0] if len(o) == 1 else shares @ o for o in offsets])
    return jnp.concatenate([o[0] if len(o) == 1 else dot(shares, o) for o in offsets])


def _normalised(counts: jax.Array) -> jax.Array:
    counts = counts / jax.lax.stop_gradient(counts.max())  # or the total could overflow
    return counts / counts.sum()
