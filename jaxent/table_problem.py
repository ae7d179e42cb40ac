"""Problems whose outcomes are listed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, row_sums, static
from jaxent._float64 import joined
from jaxent.constraints import Constraints
from jaxent.features.base import FeatureMap, Offsets, default_names, padded_rows
from jaxent.features.crossed import Crossed
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs.meshes import count_devices
from jaxent.models.base import as_matrix
from jaxent.models.table import Table
from jaxent.problem import Conditioned, Problem, normalised, or_one

_MOST_PADDED = 2**20  # multiplications in the scores; beyond them, the copy would show in the time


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
class TableProblem(Problem):
    """Features, a prior, data and constraints, for N contexts of Y outcomes.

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
        prior_remainder: What `log_prior` lost in float32, if that could move a probability.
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
    prior_remainder: Array | None = None
    table: ClassVar[type[Table]] = Table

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
    def weight_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.features.weight_shape

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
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
    def n_observations(self) -> Array | None:
        return self.context_counts.sum() if self.has_data else None

    @property
    def has_data(self) -> bool:
        return self.observed is not None  # with no sum, which would compile for each length

    def score_covariance(self, table: Table, probs: Array) -> jax.Array:
        """That of the observations' scores. With a penalty they do not average zero."""
        mean = table.features.moments((self.joint - self.shares[:, None] * probs).ravel())

        def product(direction: Array) -> jax.Array:
            weighted = self.joint * (table.centred_scores(probs, direction) - dot(mean, direction))
            return table.features.moments((weighted - probs * row_sums(weighted)).ravel())

        return as_matrix(product, mean, self.joint.size)

    @property
    def shares(self) -> jax.Array:
        """p̃(x): `[N]`."""
        if self.sample_weight is None and (self.observed is None or self.observed.ndim == 1):
            return jnp.full(self.shape[0], 1 / self.shape[0], self.dtype)
        return normalised(self.context_counts)

    @property
    def joint(self) -> jax.Array:
        """p̃(x, y): `[N, Y]`."""
        if self.observed is not None and self.observed.ndim == 1:
            return self.shares[:, None] * (
                self.observed[:, None] == np.arange(self.shape[1], dtype=np.int32)
            )
        return normalised(self.counts)

    @property
    def mean_offset(self) -> jax.Array:
        return mean_offset(self.offsets, self.shares).astype(self.dtype)

    @property
    def bounds(self) -> Constraints:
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
        bounds = self.bounds.shifted(self.mean_offset)
        return jax.tree.map(lambda leaf: leaf.reshape(self.weight_shape), bounds)

    @property
    def model(self) -> Table:  # type: ignore[override]
        return self.table(self.features, self.log_prior, self.shares)

    @property
    def work(self) -> int:
        return self.features.work

    @property
    def effective_samples(self) -> Array:
        """A row counts once, whatever its counts, since those may be overdispersed."""
        return 1 / jnp.sum((self.shares if self.shape[0] > 1 else self.joint) ** 2)

    @property
    def data_eps(self) -> Array:
        return self.features.eps

    def arranged(self, data: Any, name: str) -> Any:
        return FeatureOrder(self.features).arrange(data, name)

    @property
    def _anchor(self) -> Array | None:
        return self.features.anchor if isinstance(self.features, Crossed) else None

    def widened(self) -> Self:
        wide = super().widened()
        log_prior = joined(self.log_prior, self.prior_remainder)
        return dataclasses.replace(wide, log_prior=log_prior, prior_remainder=None)

    def conditioned(self) -> Conditioned:
        features, log_prior = self.features, self.log_prior
        constant: Array = 0.0
        if self._anchor is not None:
            features = dataclasses.replace(features, anchor_parts=None)  # type: ignore[type-var]
        if log_prior is not None:
            level = jax.lax.stop_gradient(jnp.max(log_prior, axis=1, keepdims=True))
            log_prior, constant = log_prior - level, jnp.sum(self.shares * level[:, 0])
        table = self.table(features, log_prior, self.shares)
        offset = jnp.abs(self.mean_offset)
        if self._anchor is not None:
            offset = jnp.repeat(jnp.abs(jnp.append(self._anchor, 0)), self.weight_shape[1])
        if not self.from_data:
            error = self.target_eps * (offset + jnp.abs(self.bounds.bound(0)))
            return Conditioned(table, self.bounds, constant, 0.0, offset, error)
        assert self.constraints is not None
        origin = features.moments(self.joint.ravel())
        if len(features.rows) == 1:
            return Conditioned(table, self.constraints.shifted(origin), constant, 0.0, offset)
        table = dataclasses.replace(table, joint=self.joint)
        return Conditioned(table, self.constraints, constant, origin, offset)

    def to_conditioned(self, weights: Array) -> Array:
        return self._absorb(weights, 1)

    def from_conditioned(self, weights: Array) -> Array:
        return self._absorb(weights, -1)

    def _absorb(self, weights: Array, sign: int) -> Array:
        """Move the offsets of a classifier's inputs into its intercept, or out of it."""
        if self._anchor is None:
            return weights
        table = weights.reshape(self.weight_shape)
        return jnp.vstack([table[:-1], table[-1] + sign * dot(self._anchor, table[:-1])]).ravel()

    def moments_from_conditioned(self, moments: Array) -> Array:
        return _with_anchor(moments, self._anchor) + self.mean_offset

    def spread_from_conditioned(self, spread: Array) -> Array:
        return _with_anchor(spread, None if self._anchor is None else jnp.abs(self._anchor))

    def canonical(self, weights: Array) -> Array:
        """Of a classifier's weights that differ by a constant over the classes, the smallest."""
        if not isinstance(self.features, Crossed) or self.features.reference is not None:
            return weights
        assert self.constraints is not None
        table, penalty, kinks = (
            x.reshape(self.weight_shape)
            for x in (weights, self.constraints.variance, self.constraints.has_kink)
        )
        even = (penalty == penalty[:, :1] * self.from_data) & ~kinks
        return (table - even.all(1, keepdims=True) * table.mean(1, keepdims=True)).ravel()

    def fitted_probs(self, model: Table, weights: Array) -> Array:
        return self.as_given(model.softmax(weights)[0])

    def harmless(self, solved: Array) -> Self:
        # A selection by member would copy the features that a sweep shares.
        features = jax.tree.map(lambda leaf: or_one(leaf == leaf, leaf), self.features)
        rest = dataclasses.replace(self, features=None)  # type: ignore[arg-type]
        return dataclasses.replace(Problem.harmless(rest, solved), features=features)

    def shares_data(self) -> bool:
        return not any(jax.tree.leaves(self.features))

    def padded(self) -> tuple[Problem, Callable[[Array], Array] | None]:
        """Outcomes are padded with a zero prior, and contexts with a zero weight."""
        count = self.features.rows[0]
        if count <= 8 or self.work > _MOST_PADDED or count_devices(self) > 1:
            return self, None
        size = 1 << (count - 1).bit_length()
        size = size * 3 // 4 if 4096 < count <= size * 3 // 4 else size
        if (features := self.features.padded(size)) is None:
            return self, None

        def extended(values: Array, fill: float) -> np.ndarray:
            longer = np.full(size, fill, self.dtype)
            longer[:count] = values
            return longer

        def repeated(array: Array | None) -> Array | None:
            return array if array is None or len(array) == 1 else padded_rows(array, count, size)

        prior, lost = self.log_prior, self.prior_remainder
        observed, weight = self.observed, self.sample_weight
        if len(features.rows) == 1:
            prior = extended(0 if prior is None else np.asarray(prior)[0], -np.inf)[None]
            observed, lost = (
                None if x is None else extended(np.asarray(x)[0], 0)[None] for x in (observed, lost)
            )
        else:
            prior, observed, lost = map(repeated, (prior, observed, lost))
            weight = extended(1 if weight is None else weight, 0)
        padded = dataclasses.replace(
            self,
            features=features,
            offsets=tuple(map(repeated, self.offsets)),
            log_prior=prior,
            prior_remainder=lost,
            observed=observed,
            sample_weight=weight,
            layout=Layout(None, None, None, None, False),
        )

        def unpadded(probs: jax.Array) -> jax.Array:
            device = probs.sharding if probs.committed else None
            return jax.device_put(self.as_given(np.asarray(probs)[:count]), device)

        return padded, unpadded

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


def require_table(problem: Problem, name: str) -> TableProblem:
    if not isinstance(problem, TableProblem):
        raise ValueError(
            f"{name} needs a problem that lists its outcomes, but this is a "
            f"{type(problem).__name__}."
        )
    return problem


def _with_anchor(moments: Array, anchor: Array | None) -> Array:
    if anchor is None:
        return moments
    table = moments.reshape(len(anchor) + 1, -1)
    return (table + jnp.append(anchor, 0)[:, None] * table[-1]).ravel()
