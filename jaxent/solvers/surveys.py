"""Ψ, its gradient and its Hessian in one pass over dense features.

The Hessian has a `dtype` of its own: it steers, and does not decide the answer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree
from jaxent._blocks import row_sample, sum_over_blocks
from jaxent.features.base import FeatureMap
from jaxent.features.crossed import Crossed
from jaxent.features.dense import Dense
from jaxent.solvers.standard import Standard


@pytree
class Survey:
    """Σ p̃(x) log Z, the moments, the covariance, and the size of the terms in its diagonal."""

    log_z: Array
    moments: Array
    covariance: Array
    magnitude: Array


# (weights, an estimate of log Z, whether the covariance is wanted)
Surveyor = Callable[[Array, Array, bool], Survey]


def fits_table(problem: Standard) -> bool:
    features = problem.features
    return (
        isinstance(features, Dense)
        and problem.shape[0] == 1
        and features.work * features.size <= 2**24
    )


def _from_sums(estimate: Array, total: Array, first: Array, second: Array, centre: Array) -> Survey:
    moments, second = first / total, second.astype(first.dtype) / total
    covariance = second - jnp.outer(moments - centre, moments - centre)
    return Survey(estimate + jnp.log(total), moments, covariance, jnp.diagonal(second))


def product_table(matrix: Array, dtype: Any) -> tuple[jax.Array, Callable[[Array], jax.Array]]:
    """The products of all pairs of columns, and the function that makes a matrix of their means.

    With features shared by a sweep, one matrix product then gives every member's second moments.
    """
    i, j = np.triu_indices(matrix.shape[1])
    position = np.zeros((matrix.shape[1],) * 2, np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    columns = matrix.T.astype(dtype)
    return columns[i] * columns[j], lambda means: means[position]


def _by_table(problem: Standard, features: Dense, dtype: Any) -> Surveyor:
    centre = row_sample(features.matrix).mean(0)
    table, unpack = product_table(features.matrix - centre, dtype)
    padded = Dense(jnp.pad(features.matrix, ((0, 0), (0, 1)), constant_values=1), features.rows)

    def survey(weights: Array, estimate: Array, wanted: bool) -> Survey:
        logits = dot(jnp.append(weights, -estimate), padded.values.T)
        terms = jnp.exp(logits if problem.log_prior is None else logits + problem.log_prior[0])
        sums = padded.moments(terms)
        second = unpack(dot(terms.astype(dtype), table.T)) if wanted else jnp.zeros((1, 1))
        return _from_sums(estimate, sums[-1], sums[:-1], second, centre)

    return survey


def _gram(rows: Array, dtype: Any, wanted: bool) -> jax.Array:
    rows = rows.astype(dtype)
    return dot(rows.T, rows) if wanted else jnp.zeros((rows.shape[1],) * 2, dtype)


def _by_outcomes(problem: Standard, features: Dense, dtype: Any) -> Surveyor:
    centre = row_sample(features.values).mean(0) * features.scale

    def survey(weights: Array, estimate: Array, wanted: bool) -> Survey:
        def summand(fresh: Array, values: Array, prior: Array | None) -> tuple:
            block = dataclasses.replace(features, values=values)
            prior = 0 if prior is None else prior
            terms = jnp.where(fresh, jnp.exp(block.scores(weights) + prior - estimate), 0)
            rows = (block.matrix - centre) * jnp.sqrt(terms)[:, None]
            return terms.sum(), block.moments(terms), _gram(rows, dtype, wanted)

        prior = None if problem.log_prior is None else problem.log_prior[0]
        total, first, second = sum_over_blocks(summand, features.values, prior)
        return _from_sums(estimate, total, first, second, centre)

    return survey


def _by_contexts(problem: Standard, features: Dense, dtype: Any) -> Surveyor:
    rows = features.values.reshape(problem.shape[0], -1)

    def survey(weights: Array, _: Array, wanted: bool) -> Survey:
        def summand(fresh: Array, rows: Array, shares: Array, prior: Array | None) -> tuple:
            block = dataclasses.replace(features, values=rows.reshape(-1, features.size))
            shares, prior = shares * fresh, problem.log_prior if prior is None else prior
            part = dataclasses.replace(problem, features=block, shares=shares, log_prior=prior)
            _, probs, log_z = part.softmax(weights)
            moments = block.moments((shares[:, None] * probs).ravel())
            return log_z, moments, _gram(block.deviations(shares, probs), dtype, wanted)

        return _from_contexts(summand, rows, problem)

    return survey


def _by_inputs(problem: Standard, features: Crossed, dtype: Any) -> Surveyor:
    """Two classes, one of them the reference: each context has one score."""
    inputs: Any = features.inputs
    sign = 1 if features.reference == 0 else -1

    def survey(weights: Array, _: Array, wanted: bool) -> Survey:
        def summand(fresh: Array, values: Array, shares: Array, prior: Array | None) -> tuple:
            block = dataclasses.replace(inputs, values=values)
            scores = block.scores(weights[: inputs.size])
            scores += 0 if features.unit is None else weights[-1]
            base, other = 0, scores
            if problem.log_prior is not None:
                prior = problem.log_prior if prior is None else prior
                base, other = prior[:, ::sign].T
                other += scores
            shares, odds = shares * fresh, jnp.exp(-jnp.abs(other - base))
            mass = shares * jnp.where(other > base, 1, odds) / (1 + odds)
            log_z = jnp.sum(shares * (jnp.maximum(base, other) + jnp.log1p(odds)))
            rows, moments = block.matrix, (mass[:, None] * values).sum(0) * inputs.scale
            if features.unit is not None:
                rows = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)
                moments = jnp.append(moments, mass.sum())
            spread = jnp.sqrt(shares * odds) / (1 + odds)
            return log_z, moments, _gram(rows * spread[:, None], dtype, wanted)

        return _from_contexts(summand, inputs.values, problem)

    return survey


def _from_contexts(summand: Callable, rows: Array, problem: Standard) -> Survey:
    own_prior = problem.log_prior is not None and len(problem.log_prior) > 1
    prior = problem.log_prior if own_prior else None
    log_z, moments, gram = sum_over_blocks(summand, rows, problem.shares, prior)
    covariance = gram.astype(moments.dtype)
    return Survey(log_z, moments, covariance, jnp.diagonal(covariance))


def can_survey(features: FeatureMap) -> bool:
    if isinstance(features, Crossed):
        return features.is_dense and features.weight_shape[1] == 1
    return isinstance(features, Dense)


def surveyor(problem: Standard, dtype: Any, shared_features: bool) -> Surveyor:
    features: Any = problem.features
    if isinstance(features, Crossed):
        return _by_inputs(problem, features, dtype)
    if shared_features and fits_table(problem):
        return _by_table(problem, features, dtype)
    return (_by_outcomes if problem.shape[0] == 1 else _by_contexts)(problem, features, dtype)


def typical_logit(problem: Standard, weights: Array) -> jax.Array:
    """A first estimate of log Z, for which a sample of the outcomes is enough."""
    features = problem.features
    if problem.shape[0] > 1 or not isinstance(features, Dense):
        return jnp.zeros((), weights.dtype)
    return dot(row_sample(features.values), weights * features.scale).max()
