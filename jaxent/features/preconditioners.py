"""Cheap approximate inverses of the covariance of inputs crossed with classes."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, dot, row_sums
from jaxent._arrays import diagonal as diagonal_of
from jaxent._blocks import row_sample
from jaxent._lapack import eigh
from jaxent.features.base import Inverse, bernoulli_variances
from jaxent.features.dense import Dense

if TYPE_CHECKING:
    from jaxent.features.crossed import Crossed

Linear = Callable[[Array], jax.Array]

# Lent to a direction that has none. With less, float32's rounding along it would be magnified.
_NULL_CURVATURE = 0.1


def for_classes(features: Crossed, shares: Array, penalty: Array) -> Inverse:
    return (
        _kronecker(features, shares, penalty)
        if _is_narrow(features)
        else _per_input(features, shares)
    )


def independence(features: Crossed, shares: Array, penalty: Array) -> Array:
    """The inputs' least correlation eigenvalue, less a margin for rows that count unevenly."""
    if not _is_narrow(features) or features.weight_shape[1] == 1:
        return 0.0
    return jnp.maximum(_Gram.of(features, shares, penalty).values[0], 0) / 4


def _is_narrow(features: Crossed) -> bool:
    """A Gram matrix's set-up is cubic in the inputs, which only pays when there are many scores."""
    inputs = features.inputs
    return isinstance(inputs, Dense) and inputs.size**2 <= min(8 * math.prod(features.rows), 2**20)


def _per_input(features: Crossed, shares: Array) -> Inverse:
    """One block for each input, centred on its mean so that it is apart from the intercept.

    A block is diag(D) − D Dᵀ / ΣD, like the covariance of the class indicators: it knows that
    adding a constant to every class changes nothing.
    """
    shape = features.weight_shape

    def at(probs: Array, variance: Array, added: Array, free: Array) -> Linear:
        diagonal, added = variance.reshape(shape), added.reshape(shape)
        mean = jnp.zeros((shape[0], 1), variance.dtype)
        if features.unit is not None:
            first = features.moments(bernoulli_variances(shares, probs).ravel()).reshape(shape)
            totals = first[-1]
            mean = (first.sum(1, keepdims=True) / jnp.maximum(totals.sum(), 1e-30)).at[-1].set(0)
            diagonal = jnp.maximum(
                diagonal - mean * (2 * first - mean * totals), jnp.finfo(probs.dtype).eps * diagonal
            )

        free = jnp.broadcast_to(free, variance.shape).reshape(shape)
        inverse = jnp.where(free, 1 / (diagonal + added), 0)
        share = diagonal * inverse
        null = (diagonal * (1.001 - share)).sum(1, keepdims=True)
        coupling = jnp.where(null > 0, 1 / null, 0)

        # XLA sums a vector ten times as fast as a matrix of one column.
        form = shape if shape[1] > 1 else shape[:1]
        centre, inverse = (mean * free * free[-1]).reshape(form), inverse.reshape(form)

        def apply(residual: Array) -> jax.Array:
            r = residual.reshape(form)
            r = r - centre * r[-1]
            z = r * inverse
            if features.reference is None:
                z += share * coupling * row_sums(share * r)
            return z.at[-1].add(-(centre * z).sum(0)).ravel()

        return apply

    return at


class _Gram(NamedTuple):
    """The second moments of a sample of the inputs, plus the penalty, as eigenvalues and vectors.

    Attributes:
        root: The unit of each input.
        size: The size of the sample, as `row_sample` takes it.
        shares: Those of its rows.
    """

    values: Array
    vectors: Array
    root: Array
    penalty: Array
    floor: Array
    squares: Array
    size: int
    shares: Array

    @classmethod
    def of(cls, features: Crossed, shares: Array, l2: Array) -> _Gram:
        (rows, classes), inputs = features.weight_shape, cast(Dense, features.inputs)
        count = max(4096, 16 * rows)
        sample = Dense(row_sample(inputs.values, count), inputs.rows, scale=inputs.scale).matrix
        if features.unit is not None:
            sample = jnp.pad(sample, ((0, 0), (0, 1)), constant_values=1)
        some = row_sample(shares, count, inputs.values) * (inputs.rows[0] / len(sample))
        sample *= jnp.sqrt(some)[:, None]
        gram = dot(sample.T, sample)
        # The sample misses rare inputs and heavy rows, so make up its diagonal from all the data.
        squares = inputs.moments_of_squares(shares)
        squares = jnp.pad(squares, (0, rows - inputs.size), constant_values=1)
        gram += jnp.diag(jnp.where(diagonal_of(gram) < squares / 2, squares, 0))
        penalty = l2.reshape(rows, classes).mean(1) * features.n_classes
        floor = 4 * rows**0.5 * jnp.finfo(shares.dtype).eps
        penalty += jnp.where(squares > 0, floor * diagonal_of(gram), 1)
        # A Cholesky factor would do, but inverting it wakes BLAS threads that then slow XLA's own.
        root = jnp.sqrt(diagonal_of(gram) + penalty)
        values, vectors = eigh((gram + jnp.diag(penalty)) / root / root[:, None])
        return cls(values, vectors, root, penalty, floor, squares, count, some)


def _kronecker(features: Crossed, shares: Array, l2: Array) -> Inverse:
    """The second moments of the inputs, times the mean covariance of the class indicators."""
    (rows, classes), typical = features.weight_shape, 1 / features.n_classes
    values, vectors, root, penalty, floor, squares, count, some = _Gram.of(features, shares, l2)
    # One basis makes both the Gram matrix and the penalty diagonal.
    whiten = (vectors / jnp.sqrt(jnp.maximum(values, floor))).T / root
    penalised, rotation = eigh(dot(whiten * penalty, whiten.T))
    basis, penalised = dot(whiten.T, rotation), penalised.clip(floor, 1)[:, None]

    def at(probs: Array, variance: Array, added: Array, free: Array) -> Linear:
        probs = row_sample(probs, count, features.by_rows()[0])
        weighted = features.free_columns(probs) * jnp.sqrt(some)[:, None]
        exact = features.free_columns(bernoulli_variances(some, probs)).sum(0)
        between = jnp.where(jnp.eye(classes, dtype=bool), exact + 1e-30, -dot(weighted.T, weighted))
        curvature, mixing = eigh(between)
        curvature = jnp.maximum(curvature, 16 * jnp.finfo(probs.dtype).eps * curvature[-1])
        if features.reference is None:  # a constant added to every class has no curvature
            curvature += jnp.square(mixing.sum(0)) / classes * _NULL_CURVATURE * curvature[-1]
        softness = jnp.where(l2.max() > 0, typical, curvature)
        inverse = 1 / ((1 - penalised) * curvature + penalised * softness)
        # Near a face some features all but lose their variance, which no Kronecker product shows.
        faded = variance + added < 1e-4 * jnp.repeat(squares, classes) * exact.max()
        extra = jnp.where(faded, 1 / (variance + added), 0)

        def apply(residual: Array) -> jax.Array:
            r = dot(dot(basis.T, (residual * free).reshape(rows, classes)), mixing)
            return (dot(basis, dot(r * inverse, mixing.T)).ravel() + extra * residual) * free

        return apply

    return at
