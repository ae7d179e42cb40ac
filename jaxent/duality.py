"""The pieces of the theorem, each computed by its own formula.

Contexts x have shares p̃(x), and outcomes y have features f(x, y) and a prior q(y|x). Logarithms
are natural. A problem keeps its features less a per-context offset and its targets less the mean
of that offset, which changes nothing here but `log_partition` and `moments`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot
from jaxent._compiled import compiled
from jaxent.inputs.arrays import as_real
from jaxent.inputs.checks import check_shape
from jaxent.inputs.labels import columns_of
from jaxent.inputs.matching import Axis, require_rows, row_index
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem, require_table


def flat_weights(weights: Any, problem: Problem, name: str = "weights") -> Array:
    if not isinstance(weights, jax.Array):
        weights = problem.arranged(weights, name)
    weights = as_real(weights, name)
    scalar = [()] if problem.size == 1 else []
    check_shape(weights, name, problem.weight_shape, (problem.size,), *scalar)
    return weights.astype(problem.dtype).ravel()


def _table(probs: Any, problem: TableProblem) -> Array:
    index, values = row_index(probs, "probs"), as_real(probs, "probs")
    check_shape(values, "probs", problem.probs_shape)
    if (columns := columns_of(probs, "probs")) is not None:
        values = Axis("the outcomes", problem.features.outcome_labels).arrange(
            values, columns, "probs"
        )
    values = require_rows(values.astype(problem.dtype), index, problem.layout.index, "probs")
    return problem.as_table(values)


def _own_or(formula: Callable[..., jax.Array], problem: Problem, *weights: Array) -> jax.Array:
    """A problem that lists no outcomes may have its own formula, as a method of the same name."""
    if hasattr(problem, name := formula.__name__):
        return getattr(problem, name)(*weights)
    of_tables = formula.__annotations__["problem"] is TableProblem
    return formula(*weights, require_table(problem, name) if of_tables else problem)


def _of_data(formula: Callable[[Any], jax.Array]) -> Callable[[Problem], jax.Array]:
    @on_automatic_axes
    @compiled
    @functools.wraps(formula)
    def piece(problem: Problem) -> jax.Array:
        return _own_or(formula, problem)

    return piece


def _of_weights(formula: Callable[[Array, Any], jax.Array]) -> Callable[[Any, Problem], jax.Array]:
    """Compile a formula, and let it take the weights in any form."""

    @compiled
    @functools.wraps(formula)
    def program(weights: Array, problem: Problem) -> jax.Array:
        return _own_or(formula, problem, weights)

    @on_automatic_axes
    @functools.wraps(formula)
    def piece(weights: Any, problem: Problem) -> jax.Array:
        weights = flat_weights(weights, problem)
        return program(weights, problem.near(weights))

    return piece


def _logits(weights: Array, problem: TableProblem) -> jax.Array:
    """log q + w·f."""
    scores = problem.features.scores(weights).reshape(problem.shape)
    return scores if problem.log_prior is None else scores + problem.log_prior


def table_of_log_probs(weights: Array, problem: TableProblem) -> jax.Array:
    """log P_w as `[N, Y]`, for flat weights."""
    return jax.nn.log_softmax(_logits(weights, problem))


def _expected(probs: Array, problem: TableProblem) -> jax.Array:
    """E_P f."""
    return problem.features.moments((problem.shares[:, None] * probs).ravel())


def _divergence(probs: Array, problem: TableProblem) -> jax.Array:
    """D(P). An outcome of probability zero adds nothing to it or to its derivatives."""
    shares = problem.shares[:, None]
    nothing = (probs == 0) | (shares == 0)
    log_ratio = jnp.log(jnp.where(nothing, 1, probs))
    if problem.log_prior is not None:
        log_ratio -= jnp.where(nothing, 0, problem.log_prior)
    return jnp.sum(shares * probs * log_ratio)


@_of_weights
def log_probs(weights: Array, problem: TableProblem) -> jax.Array:
    """log P_w(y|x) = log q(y|x) + w·f(x, y) − log Z_w(x): `[n]` or `[N, Y]`, `-inf` if masked."""
    return problem.as_given(table_of_log_probs(weights, problem))


@_of_weights
def probs(weights: Array, problem: TableProblem) -> jax.Array:
    """P_w(y|x) = q(y|x)·exp(w·f(x, y)) / Z_w(x): `[n]` or `[N, Y]`.

    A chain gives each token's marginals, `[tokens, K]`. For new data, use `predict`.

    >>> import jaxent
    >>> print(jaxent.probs([0.0], jaxent.moment_problem([0, 1], prior=[1, 3])))
    [0.25 0.75]
    """
    return problem.as_given(jax.nn.softmax(_logits(weights, problem)))


@_of_weights
def log_partition(weights: Array, problem: Problem) -> jax.Array:
    """log Z_w(x) = log Σ_y q(y|x)·exp(w·f(x, y)): a scalar, or `[N]` for a conditional problem.

    The sets of a long table are in the sorted order of their ids. A chain gives one for each
    sequence, and a family its own function.
    """
    if not isinstance(problem, TableProblem):
        return problem.model.log_partition(weights)
    blocks = jnp.split(weights, np.cumsum([offset.shape[1] for offset in problem.offsets])[:-1])
    offset = sum(map(dot, problem.offsets, blocks, strict=True))
    log_z = jax.nn.logsumexp(_logits(weights, problem), axis=1) + offset
    return log_z.reshape(problem.features.rows[:-1])


@_of_weights
def moments(weights: Array, problem: Problem) -> jax.Array:
    """E_P f = Σ p̃(x)·P_w(y|x)·f(x, y), shaped like the weights."""
    if not isinstance(problem, TableProblem):
        return jax.grad(problem.model.log_partition)(weights).reshape(problem.weight_shape)
    expected = _expected(jax.nn.softmax(_logits(weights, problem)), problem)
    return (expected + problem.mean_offset).reshape(problem.weight_shape)


@_of_weights
def dual(weights: Array, problem: Problem) -> jax.Array:
    """Ψ(w) = R(w) − Σ p̃(x)·log Z_w(x), where R(w) = w·b for exact targets b.

    In general R(w) = Σ min(w·lower, w·upper) − ½ Σ v·w². Ψ is concave. Its gradient is the gap
    b − E_P f, and its Hessian is minus the covariance of the features.

    >>> import jax, jaxent
    >>> coin = jaxent.moment_problem([0, 1], counts=[2, 8])
    >>> print(jax.grad(jaxent.dual)(0.0, coin).round(6), jax.hessian(jaxent.dual)(0.0, coin))
    0.3 -0.25
    """
    return problem.bounds.reward(weights) - problem.model.log_partition(weights)


@_of_weights
def log_likelihood(weights: Array, problem: TableProblem) -> jax.Array:
    """The mean log-likelihood Σ p̃(x, y)·log P_w(y|x), with no penalty.

    When the targets are the observed means and there is no prior, this equals `dual` at every w.
    """
    joint, logs = problem.joint, table_of_log_probs(weights, problem)
    return jnp.sum(joint * jnp.where((joint == 0) & (logs == -jnp.inf), 0, logs))


@on_automatic_axes
def primal(probs: Any, problem: Problem) -> jax.Array:
    """D(P) = Σ p̃(x)·P(y|x)·log(P(y|x) / q(y|x)), plus miss² / 2v for each soft constraint.

    With no prior, D is minus the conditional entropy. Hard constraints add nothing: they define
    the set of P over which this is minimised.
    """
    problem = require_table(problem, "primal")
    return _primal(_table(probs, problem), problem)


@compiled
def _primal(probs: Array, problem: TableProblem) -> jax.Array:
    if problem.constraints is None:
        return _divergence(probs, problem)
    bounds, expected = problem.bounds, _expected(probs, problem)
    miss = bounds.bound(0, expected) - expected
    hard = bounds.variance == 0
    cost = jnp.where(hard, 0, miss**2) / jnp.where(hard, 1, 2 * bounds.variance)
    return _divergence(probs, problem) + cost.sum()


@on_automatic_axes
def lagrangian(weights: Any, probs: Any, problem: Problem) -> jax.Array:
    """L(P, w) = D(P) + R(w) − w·E_P f. Over P it is smallest at P_w, where it equals `dual`."""
    problem = require_table(problem, "lagrangian")
    return _lagrangian(flat_weights(weights, problem), _table(probs, problem), problem)


@compiled
def _lagrangian(weights: Array, probs: Array, problem: TableProblem) -> jax.Array:
    reward = problem.bounds.reward(weights)
    return _divergence(probs, problem) + reward - dot(weights, _expected(probs, problem))


@_of_data
def empirical_distribution(problem: TableProblem) -> jax.Array:
    """p̃(x, y): the observed counts as shares of their total, `[n]` or `[N, Y]`."""
    return problem.as_given(problem.joint)


@_of_data
def context_shares(problem: TableProblem) -> jax.Array:
    """p̃(x): each context's share of the total weight, `[N]`."""
    return problem.shares


@_of_data
def empirical_moments(problem: TableProblem) -> jax.Array:
    """Σ p̃(x, y)·f(x, y): the observed means of the features, shaped like the weights."""
    observed = problem.features.moments(problem.joint.ravel())
    return (observed + problem.mean_offset).reshape(problem.weight_shape)
