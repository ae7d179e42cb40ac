"""A fit to a sample of the rows, which spares a large problem its first few passes."""

import dataclasses

import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent._blocks import count_groups, strided
from jaxent.features.crossed import Crossed
from jaxent.features.dense import Dense
from jaxent.solvers.loop import Limits, Method, Search, iterate
from jaxent.solvers.standard import Standard


def from_sample(method: Method, problem: Standard, search: Search) -> Search:
    """Move the start to the sample's solution, if the rows are dense and many and it has one."""
    features, (contexts, outcomes) = problem.features, problem.shape
    matrix = features.inputs if isinstance(features, Crossed) else features
    stride = min((outcomes if contexts == 1 else contexts) // max(16 * features.size, 2000), 15) | 1
    if not isinstance(matrix, Dense) or stride < 5:
        return search
    groups = count_groups(outcomes if contexts == 1 else contexts, matrix)

    def sampled(table: Array) -> Array:
        if contexts == 1:
            return strided(table[0], stride, groups)[None]
        return table if len(table) == 1 else strided(table, stride, groups)

    values = sampled(matrix.values.reshape(contexts, -1, matrix.size))
    rows = values.shape[:2] if len(matrix.rows) == 2 else (values[..., 0].size,)
    matrix = Dense(values.reshape(-1, matrix.size), rows, scale=matrix.scale)
    features = (
        dataclasses.replace(features, inputs=matrix) if isinstance(features, Crossed) else matrix
    )
    shares = problem.shares if contexts == 1 else sampled(problem.shares)
    log_prior = None if problem.log_prior is None else sampled(problem.log_prior)
    sample = dataclasses.replace(
        problem, features=features, shares=shares / shares.sum(), log_prior=log_prior
    )
    if problem.joint is not None:
        joint = sampled(problem.joint) / sampled(problem.joint).sum()
        sample = dataclasses.replace(sample, joint=joint, origin=features.moments(joint.ravel()))
    end = iterate(method, sample, search, Limits(jnp.asarray(3e-3, shares.dtype), jnp.int32(10)))
    return dataclasses.replace(
        search, weights=jnp.where(end.converged, end.weights, search.weights)
    )
