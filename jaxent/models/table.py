"""The model of outcomes that can be listed: A(w) = Σ p̃(x) log Σ_y q(y|x)·exp(w·f(x, y))."""

import dataclasses
import functools
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import (
    Array,
    cast_floats,
    diagonal,
    dot,
    either,
    pytree,
    row_sums,
    static,
    totals,
)
from jaxent._blocks import count_blocks, row_sample, sum_over_blocks
from jaxent.features.base import FeatureMap, balanced
from jaxent.inputs.meshes import count_devices
from jaxent.models.base import (
    FULL_EFFORT,
    ByAutodiff,
    Effort,
    Expansion,
    Model,
    Preconditioner,
    as_matrix,
)

_LARGE = 2**20  # multiplications in the scores, beyond which float32 repays its compilation
_ROUGH_RIDGE = 1e-6  # the rounding of a float32 sum of squares


@pytree
class Table(Model):
    """N contexts of Y outcomes.

    Attributes:
        joint: p̃(x, y), to measure the features from their observed means. The gradient is then a
            sum of small differences, which keeps its digits where probabilities round to one.
        narrow: The table in float32, for drafts and rough products.
        pairs: For a sweep's rough pass, the table that `_by_pairs` describes.
    """

    features: FeatureMap
    log_prior: Array | None
    shares: Array
    joint: Array | None = None
    narrow: Table | None = None
    pairs: tuple[Array, Array, Array] | None = None
    has_rough_pass: bool = static(default=False)
    has_draft: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.shares), self.features.rows[-1]

    @property
    def available(self) -> jax.Array:
        """`[N, Y]`: which outcomes the prior and the mask allow."""
        allowed = True if self.log_prior is None else self.log_prior > -jnp.inf
        return jnp.broadcast_to(allowed, self.shape)

    @property
    def uniform(self) -> jax.Array:
        available = self.available.astype(self.shares.dtype)
        return available / available.sum(1, keepdims=True)

    def scores(self, weights: Array) -> jax.Array:
        return self.features.scores(weights).reshape(self.shape)

    def log_partition(self, weights: Array) -> jax.Array:
        return self.softmax(weights)[1]

    def softmax(self, weights: Array) -> tuple[jax.Array, jax.Array]:
        """P and A."""
        scores, shifted, total, peak = self._exponentials(weights)
        return jnp.exp(shifted) / total, self._average(peak + jnp.log(total), scores)

    def _average(self, values: Array, scores: Array) -> jax.Array:
        """Σ p̃(x)·value(x), less the observed mean of the scores if they are measured from it."""
        if self.joint is None:
            return jnp.sum(self.shares[:, None] * values)
        return jnp.sum(self.joint * (values - scores))

    def _exponentials(self, weights: Array) -> tuple[jax.Array, ...]:
        """The scores; the logits less their peak; the sum of those's exponentials; and the peak."""
        scores = self.scores(weights)
        logits = scores if self.log_prior is None else scores + self.log_prior
        # A block of outcomes may have none available.
        peak = jax.lax.stop_gradient(logits.max(1, keepdims=True)).clip(jnp.finfo(logits.dtype).min)
        return scores, logits - peak, jnp.maximum(row_sums(jnp.exp(logits - peak)), 0.5), peak

    def support(self, direction: Array) -> jax.Array:
        scores = self.scores(direction)
        allowed = scores if self.log_prior is None else jnp.where(self.available, scores, -jnp.inf)
        return self._average(allowed.max(1, keepdims=True), scores)

    def centred_scores(self, probs: Array, direction: Array) -> jax.Array:
        """d·(f − E f): how a step in direction d changes log P, to first order."""
        scores = self.scores(direction)
        return scores - row_sums(probs * scores)

    def mean(self, probs: Array) -> jax.Array:
        """∇A."""
        mass = probs if len(self.features.rows) == 1 else self.shares[:, None] * probs
        if self.joint is not None:
            mass = balanced(mass - self.joint, probs)
        return self.features.moments(mass.ravel())

    def product(self, probs: Array, vector: Array) -> jax.Array:
        """∇²A times a vector."""
        change = self.shares[:, None] * probs * self.centred_scores(probs, vector)
        return self.features.moments(balanced(change, probs).ravel())

    def covariance(self, probs: Array, dtype: Any = None) -> jax.Array:
        """∇²A. Dense features multiply it out in `dtype`."""
        if self.features.has_covariance:
            return self.features.covariance(self.shares, probs, dtype or probs.dtype)
        like = jnp.zeros(self.features.size, probs.dtype)
        return as_matrix(functools.partial(self.product, probs), like, probs.size)

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        terms: Array = 0.0
        if self.pairs is not None:
            log_z, mean, covariance, squares = either(
                effort.rough,
                lambda: self._by_pairs(weights, effort.at_zero),
                lambda: (*(sums := self._in_one_pass(weights, FULL_EFFORT)[:3]), diagonal(sums[2])),
            )
            variance, cache = diagonal(covariance), None
            ridge = 2 * _ROUGH_RIDGE * effort.rough * squares
        elif matrix and self.features.is_dense:
            log_z, mean, covariance, terms = self._in_one_pass(weights, effort)
            variance = squares = diagonal(covariance)
            ridge, cache = _ROUGH_RIDGE * effort.rough * variance, None
        else:
            log_z, mean, variance, covariance, cache = self._in_parts(weights, matrix, effort)
            terms, squares = self._terms(cache[0], effort.rough), variance
            # These variances are not taken about the mean.
            ridge = 4 * self.eps * mean**2 + _ROUGH_RIDGE / 10 * effort.rough * variance
        variance = jnp.maximum(variance, 0)
        magnitude = jnp.abs(mean) + jnp.sqrt(jnp.maximum(squares, 0)) + terms
        return Expansion(weights, log_z, mean, variance, magnitude, covariance, ridge, cache=cache)

    def _terms(self, probs: Array, rough: Array) -> Array:
        """Σ mass·|f| where outcomes contest a context: if they tie, the variance hides its size."""
        if self.joint is None or not self.features.hides_ties:
            return 0.0

        def terms() -> jax.Array:
            contested = jnp.where(probs > 0.75, 0, self.shares[:, None] * probs)
            return self.features.entrywise(jnp.abs).moments(contested.ravel())

        return either(rough, lambda: jnp.zeros(self.features.size, probs.dtype), terms)

    def _in_parts(self, weights: Array, matrix: bool, effort: Effort) -> tuple:
        """By the map's products. A draft is in float32. The cache holds P in both precisions."""
        narrow: Any = self.narrow

        def gradient(table: Table) -> tuple:
            probs, log_z = table.softmax(weights.astype(table.shares.dtype))
            rounded = None if narrow is None else probs.astype(np.float32)
            return *cast_floats((log_z, table.mean(probs), probs), weights.dtype), rounded

        def variances(table: Table, probs: Array) -> jax.Array:
            return table.features.variances(table.shares, probs).astype(weights.dtype)

        log_z, mean, *cache = either(effort.draft, lambda: gradient(narrow), lambda: gradient(self))
        if matrix:
            covariance = self.covariance(cache[0])
            return log_z, mean, diagonal(covariance), covariance, cache
        variance = either(
            effort.reuse,
            lambda: effort.variance,
            lambda: either(
                effort.rough, lambda: variances(narrow, cache[1]), lambda: variances(self, cache[0])
            ),
        )
        return log_z, mean, variance, None, cache

    def _in_one_pass(self, weights: Array, effort: Effort) -> tuple:
        """A, ∇A, ∇²A and `_terms`, from blocks of rows that stay in cache for all four.

        A draft visits some of the blocks.
        """
        rows, with_rows = self.features.by_rows()
        stride = jnp.where(effort.draft, self._stride, 1) if effort.draft is not False else 1

        def moments(block: Table) -> tuple:
            probs, log_z = block.softmax(weights)
            covariance = either(
                effort.rough,
                lambda: either(
                    effort.reuse,
                    lambda: jnp.zeros_like(effort.covariance),
                    lambda: block.covariance(probs, np.float32),
                ),
                lambda: block.covariance(probs),
            )
            return log_z, block.mean(probs), covariance, block._terms(probs, effort.rough)

        def of_contexts(fresh: Array, rows: Array, shares: Array, prior: Any, joint: Any) -> tuple:
            joint = None if joint is None else joint * fresh[:, None]
            prior = self.log_prior if prior is None else prior
            block = Table(with_rows(rows), prior, shares * fresh, joint)
            return moments(block), 1.0 if effort.draft is False else block.shares.sum()

        def of_outcomes(fresh: Array, rows: Array, prior: Any) -> tuple:
            if not isinstance(fresh, np.ndarray):
                prior = jnp.where(fresh, 0 if prior is None else prior, -jnp.inf)
            return moments(
                Table(with_rows(rows), None if prior is None else prior[None], np.ones(1))
            )[:3]

        prior = self.log_prior
        if len(self.features.rows) == 2:
            prior = None if prior is None or len(prior) < len(rows) else prior
            arrays = rows, self.shares, prior, self.joint
            sums, share = sum_over_blocks(of_contexts, *arrays, stride=stride)
            log_z, mean, covariance, terms = (x / jnp.where(effort.draft, share, 1) for x in sums)
        else:
            arrays = rows, None if prior is None else prior[0]  # type: ignore[assignment]
            log_z, mean, covariance = sum_over_blocks(
                of_outcomes, *arrays, total=_mixture, stride=stride
            )
            terms = 0.0
        if effort.reuse is not False:
            covariance = jnp.where(effort.reuse, effort.covariance, covariance)
        return log_z, mean, covariance, terms

    @property
    def _stride(self) -> int:
        """A draft takes one block in so many: 100 rows for each weight, from all over the data."""
        rows, size = self.features.rows[0], self.features.size
        return min(rows // (100 * size), count_blocks(self.features.by_rows()[0]) // 3, 12)

    def _by_pairs(self, weights: Array, at_zero: Array) -> tuple:
        """A, ∇A, ∇²A and the mean squares, to which the rounding of ∇²A is relative.

        With the products of all pairs of columns, one matrix product serves a whole chunk.
        """
        assert self.pairs is not None
        centre, columns, products = self.pairs
        log_prior = jnp.zeros(len(columns)) if self.log_prior is None else self.log_prior[0]

        def sums_of(logits: Array) -> tuple[jax.Array, jax.Array]:
            terms = jnp.exp(logits + log_prior)
            return dot(terms, columns), dot(terms.astype(np.float32), products.T)

        sums, second = either(
            at_zero, lambda: sums_of(0), lambda: sums_of(dot(jnp.append(weights, 0), columns.T))
        )
        total, shift = sums[-1], sums[:-1] / sums[-1]
        second = second[_pair_index(len(weights))] / total
        log_z = jnp.log(total) + jnp.sum(weights * centre)
        return log_z, centre + shift, second - jnp.outer(shift, shift), diagonal(second)

    def covariance_product(self, at: Expansion, vector: Array) -> jax.Array:
        return self.product(self.probs(at), vector)

    def narrowed(self) -> Table | None:
        return self.narrow

    def narrowed_expansion(self, at: Expansion) -> Expansion:
        return cast_floats(dataclasses.replace(at, cache=at.cache[1:]), np.float32)

    def along(self, at: Expansion, direction: Array, slope: Array) -> tuple[jax.Array, jax.Array]:
        if self.joint is None and len(self.shares) == 1:  # so that `at` holds log Z and E f
            logits = self.scores(at.weights) + (0 if self.log_prior is None else self.log_prior)
            log_probs = logits - at.log_z
            probs, change = jnp.exp(log_probs), self.scores(direction) - dot(direction, at.mean)
        else:
            probs, (_, shifted, total, _) = self.probs(at), self._exponentials(at.weights)
            log_probs, change = shifted - jnp.log(total), self.centred_scores(probs, direction)
        return along_outcomes(self.shares[:, None], probs, log_probs, change, slope)

    def probs(self, at: Expansion) -> jax.Array:
        return self.softmax(at.weights)[0] if at.cache is None else at.cache[0]

    def typical_variance(self, start: Array) -> Array:
        return self.features.variances(self.shares, self.uniform)

    def preconditioner(self, penalty: Array) -> Preconditioner:
        inverse = self.features.preconditioner(self.shares, penalty)
        if inverse is None:
            return super().preconditioner(penalty)
        return lambda at, added, free: inverse(self.probs(at), at.variance, added, free)

    def prefers_matrix(self, size: int) -> bool:
        return self.features.prefers_matrix

    def prepared(self, matrix: bool, shared: bool) -> Self:
        features, large = self.features, self.work + 16 * self.features.size > _LARGE
        if not matrix:
            if not (large and features.gains_from_float32):
                return self
            narrow = cast_floats(
                dataclasses.replace(self, features=features.in_scale()), np.float32
            )
            return dataclasses.replace(self, narrow=narrow, has_rough_pass=True, has_draft=True)
        if shared and self._fits_pairs:
            values = features.matrix  # type: ignore[attr-defined]
            centre = row_sample(values).mean(0)
            columns = jnp.pad(values - centre, ((0, 0), (0, 1)), constant_values=1)
            first, second = np.triu_indices(features.size)
            rows = columns.T.astype(np.float32)
            pairs = centre, columns, rows[first] * rows[second]
            return dataclasses.replace(self, pairs=pairs, has_rough_pass=True)
        rough = features.is_dense and large
        return dataclasses.replace(
            self, has_rough_pass=rough, has_draft=rough and self._stride >= 4
        )

    @property
    def _fits_pairs(self) -> bool:
        features = self.features
        return features.is_dense and len(features.rows) == 1 and self.work * features.size <= 2**24

    def by_autodiff(self) -> Model:
        return _TableByAutodiff(self)

    def rescaled(self) -> tuple[Self, Array]:
        features, scale = self.features.rescaled(self.shares.dtype)
        return dataclasses.replace(self, features=features), scale

    def is_strongly_concave(self, penalty: Array) -> Array:
        held = penalty > 0
        if self.joint is not None and self.log_prior is None:
            held |= self.features.intercepts & (self.joint.sum(0) > 0).all()  # if each was seen
        return held.all()

    def least_curvature(self, penalty: Array) -> Array:
        return self.features.least_curvature(self.shares, penalty)

    @property
    def work(self) -> int:
        return self.features.work

    @property
    def drafts_by_sample(self) -> bool:  # type: ignore[override]
        return self.narrow is None

    @property
    def is_large(self) -> bool:  # type: ignore[override]
        return self.shape[0] * self.shape[1] + self.features.size > 30_000 or self.work > 10**7

    @property
    def observations(self) -> int:
        return self.features.rows[0]

    @property
    def least_share(self) -> Array:
        return jnp.where(self.shares > 0, self.shares, 1).min().clip(max=1 / self.observations)

    @property
    def footprint(self) -> int:
        # Each chunk reads the whole table of pairs, so it pays to take more members.
        return self.work if self.pairs is None else min(self.shape[1] // 2, 2**11)


@pytree
class _TableByAutodiff(ByAutodiff):
    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        """Autodiff cannot know the size of what cancels, as for a feature of the context alone."""
        at, table = super().expand(weights, matrix), cast(Table, self.model)
        mass = table.shares[:, None] * table.softmax(weights)[0]
        squares = table.features.moments_of_squares(mass.ravel())
        return dataclasses.replace(
            at, magnitude=at.magnitude + jnp.sqrt(squares), ridge=at.ridge + 4 * self.eps * squares
        )


def along_outcomes(
    shares: Array, probs: Array, log_probs: Array, change: Array, slope: Array
) -> tuple[jax.Array, jax.Array]:
    """`Model.along`, for a `change` in log P. A far tail has no curvature until it rises.

    An outcome may rise until it cancels the slope, or by 8, but not until it swamps the rest.
    """
    depth = -log_probs - jnp.log(shares)
    headroom = jnp.maximum(depth + jnp.minimum(jnp.log(slope / change), 2), 8)
    squares, rates = shares * probs * change**2, jnp.where(change > 0, change / headroom, 0)
    # A joint reduction would gather sharded parts, and take its logarithms one at a time.
    if count_devices(probs) > 1 or probs.size > 2**13:
        return squares.sum(), 1 / rates.max()
    variance, rate = totals(squares.ravel(), largest=rates.ravel())
    return variance, 1 / rate


def _mixture(parts: tuple[Array, Array, Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """log Z, the mean and the covariance of a union of outcomes, from those of its parts."""
    log_z, means, covariances = parts
    masses = jnp.exp(log_z - log_z.max())
    shares = masses / masses.sum()
    mean = (shares[:, None] * means).sum(0)
    apart = means - mean
    covariances += apart[:, :, None] * apart[:, None]
    return log_z.max() + jnp.log(masses.sum()), mean, (shares[:, None, None] * covariances).sum(0)


def _pair_index(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its flat upper triangle."""
    first, second = np.triu_indices(size)
    index = np.zeros((size, size), np.int32)
    index[first, second] = index[second, first] = np.arange(len(first))
    return index
