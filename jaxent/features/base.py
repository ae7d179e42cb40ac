"""What every feature map provides."""

import math
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, namespace, row_sums
from jaxent._float64 import rounding
from jaxent.inputs.labels import Labels

Entrywise = Callable[[jax.Array], jax.Array]
# Consecutive blocks of columns, each [contexts or 1, columns].
Offsets = tuple[Array, ...]
# (probs, the features' variances, what is added to those, the free weights) -> a linear function
Inverse = Callable[[Array, Array, Array, Array], Callable[[Array], jax.Array]]


class FeatureMap:
    """A linear map from weights to scores: a matrix with a row per outcome, however it is stored.

    Attributes:
        rows: `(n,)` for outcomes or inputs, `(N, Y)` for the candidates of N contexts.
        names: A name for each feature, or None.
    """

    rows: tuple[int, ...]
    names: tuple[str, ...] | None
    # The index of the frame that the rows came from. `prepared` drops it, so that a problem on
    # other rows needs no new compilation.
    row_labels: Labels | None = None

    @property
    def feature_labels(self) -> list[Labels]:
        """The labels by which inputs are matched to the features, in each form they may take."""
        return [] if self.names is None else [Labels(tuple(self.names))]

    @property
    def outcome_labels(self) -> Labels | None:
        """Those of the Y candidates, if every context has the same."""
        return None

    @property
    def table_shape(self) -> tuple[int, ...] | None:
        """The shape of the table whose cells the rows are, if the map knows of one."""
        return None

    @property
    def table_sides(self) -> tuple[Labels, ...] | None:
        """The labels along each axis of that table, once an input has given them."""
        return None

    def with_sides(self, sides: tuple[Labels, ...] | None) -> Self:
        return self

    @property
    def indexes(self) -> list[Labels]:
        """All the labels of rows: those of a long table may name its sets too."""
        if (labels := self.row_labels) is None:
            return []
        sets = labels.of_long_table(self.rows)[0] if len(labels) > self.rows[0] else None
        return [labels] if sets is None else [labels, sets]

    @property
    def size(self) -> int:
        """The number of features."""
        raise NotImplementedError

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def work(self) -> int:
        """Roughly how many multiplications one product takes."""
        return math.prod(self.rows) + sum(leaf.size for leaf in jax.tree.leaves(self))

    @property
    def is_dense(self) -> bool:
        """Whether the map is one array, or one crossed with classes."""
        return False

    @property
    def has_covariance(self) -> bool:
        return self.is_dense

    @property
    def prefers_matrix(self) -> bool:
        """Whether forming the covariance is cheaper than conjugate gradients."""
        return self.size <= 8 or (self.size <= 512 and self.size * self.work <= 2e7)

    @property
    def gains_from_float32(self) -> bool:
        """Whether products are much faster in float32."""
        return self.is_dense

    @property
    def eps(self) -> Array:
        """The relative rounding of the entries: of all, or of each feature's."""
        return rounding(self)

    @property
    def hides_ties(self) -> bool:
        """Whether a variance can vanish while the likely outcomes' features do not."""
        return True

    @property
    def intercepts(self) -> Array:
        """Which features are a constant for one outcome."""
        return False

    def scores(self, weights: Array) -> jax.Array:
        """The product with weights `[size, ...]`, flat over the rows: `[rows, ...]`."""
        raise NotImplementedError

    def moments(self, mass: Array) -> jax.Array:
        """The transposed product, Σ mass·f, from `[rows, ...]` to `[size, ...]`."""
        weights = jax.ShapeDtypeStruct((self.size, *mass.shape[1:]), mass.dtype)
        return jax.linear_transpose(self.scores, weights)(mass)[0]

    def entrywise(self, function: Entrywise) -> FeatureMap:
        """The map whose entries are `function` of these. It must send zero to zero."""
        raise NotImplementedError

    def moments_of_squares(self, mass: Array) -> jax.Array:
        """Σ mass·f²."""
        return self.entrywise(jnp.square).moments(mass)

    def variances(self, shares: Array, probs: Array) -> jax.Array:
        """Σ p̃(x) Var f, for probabilities `[N, Y]`.

        With several contexts this default leaves out the covariance between candidates that share
        a feature. It is then at least half the true variance, and serves as a scale.
        """
        if len(probs) > 1:
            return self.moments_of_squares(bernoulli_variances(shares, probs).ravel())
        second = self.moments_of_squares(probs[0])
        return jnp.maximum(
            second - self.moments(probs[0]) ** 2, jnp.finfo(probs.dtype).eps * second
        )

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        """Σ p̃(x) Cov f as a matrix, for probabilities `[N, Y]`, multiplied out in `dtype`."""
        raise NotImplementedError

    def by_rows(self) -> tuple[Array, Callable[[Array], FeatureMap]]:
        """A dense map's array, with the first axis of `rows`; and the map of a block of that."""
        raise NotImplementedError

    def preconditioner(self, shares: Array, penalty: Array) -> Inverse | None:
        """An approximate inverse of the covariance, if it knows a better one than the diagonal."""
        return None

    def least_curvature(self, shares: Array, penalty: Array) -> Array:
        """A share of the variances that no combination of the features falls below, or zero."""
        return 0.0

    def in_scale(self) -> Self:
        """The same map, with the factors of `rescaled` multiplied into its stored entries."""
        return self

    def padded(self, count: int) -> Self | None:
        """On the host, with the first axis of `rows` made up to `count`; None if it cannot be."""
        return None

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        """The checked map in `dtype`, less any large offsets if `anchor`; and those offsets."""
        return self, (np.zeros((1, self.size), dtype),)

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        """The map with columns multiplied so that their squares are in range; and the factors."""
        return self, jnp.ones(self.size, dtype)


def bernoulli_variances(shares: Array, probs: Array) -> jax.Array:
    """p̃(x)·P·(1 − P), accurate where P rounds to one."""
    top = probs > 0.75
    rest = row_sums(jnp.where(top, 0, probs))
    return shares[:, None] * probs * jnp.where(top, rest, 1 - probs)


def balanced(change: Array, probs: Array) -> jax.Array:
    """Make each row sum to zero at its dominant outcome, where 1 − P has lost its digits."""
    if probs.dtype == np.float32:  # which is only for rough work
        return change
    top = probs > 0.75
    return jnp.where(top, -row_sums(jnp.where(top, 0, change)), change)


def padded_rows(array: Array | None, rows: int, count: int) -> Array | None:
    """An array that is flat over so many rows, with the first repeated up to `count`."""
    if array is None:
        return None
    table = np.asarray(array).reshape(rows, -1)
    longer = np.empty((count, table.shape[1]), table.dtype)
    longer[:rows], longer[rows:] = table, table[0]
    return longer.reshape(-1, *array.shape[1:])


def shape_of_rows(count: int, n_outcomes: int | None) -> tuple[int, ...]:
    if n_outcomes is None:
        return (count,)
    n_outcomes = operator.index(n_outcomes)
    if n_outcomes < 1 or count % n_outcomes:
        raise ValueError(
            f"features have {count} rows, not a multiple of n_outcomes = {n_outcomes}. For sets "
            "of different sizes, give the id of each row's set as groups=."
        )
    return (count // n_outcomes, n_outcomes)


def default_names(size: int) -> tuple[str, ...]:
    return tuple(f"f{j}" for j in range(size))


def as_names(names: Any, size: int) -> Labels | None:
    labels = None if names is None else Labels(tuple(names))
    if labels is not None and len(labels) != size:
        raise ValueError(f"names has length {len(labels)}, but there are {size} features.")
    return labels


def is_offset(low: Array, high: Array) -> Array:
    """Whether columns with these extremes `[contexts, k]` lie far from zero for their spread."""
    distance = namespace(low).maximum(low, -high)
    return (distance * (distance > 0) - 2 * (high - low)).sum(0) > 0


def lanes(terms: int, sums: int, dtype: np.dtype) -> int:
    """How many running totals each scattered sum needs: one long one drifts in float32."""
    return max(1, min(terms // (16 * sums), 1024)) if dtype == jnp.float32 else 1
