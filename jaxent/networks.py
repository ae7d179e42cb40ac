"""What is read from a fitted Ising or Potts model: couplings, contacts, probabilities and draws."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, is_traced
from jaxent._compiled import compiled
from jaxent.features.coding import picked
from jaxent.features.conditionals import Conditionals
from jaxent.features.network import Network
from jaxent.features.spins import AllStates, SomeStates
from jaxent.fitting.solution import Solution
from jaxent.inputs.checks import check_shape
from jaxent.inputs.sites import read_alignment, read_spins
from jaxent.models.gibbs import CHAINS, gibbs, most_sweeps
from jaxent.network_problem import EnumeratedProblem, NetworkProblem, PseudoProblem, distinct_rows
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem

_MOST_LISTED = 2**22  # states, for exact draws from a model that was not fitted by listing them
_FEWEST_CHAINS = 256  # by which to judge the mixing


class MixingWarning(UserWarning):
    """Gibbs chains did not mix, so their draws may not follow the model."""


def _weights_of(solution: Solution | Any, problem: Problem, caller: str) -> tuple[Array, Network]:
    if not isinstance(problem, NetworkProblem):
        raise TypeError(
            f"{caller} takes a solution and then a problem from ising_problem or potts_problem, "
            f"not {type(problem).__name__}."
        )
    weights = solution.weights if isinstance(solution, Solution) else solution
    return duality.flat_weights(weights, problem), problem.network


@on_automatic_axes
def couplings(solution: Solution | Any, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The fields h and the symmetric couplings J, with zeros on the diagonal.

    They are `[n]` and `[n, n]` for spins, in the problem's coding; and `[L, q]` and `[L, L, q, q]`
    for Potts sites. Each pair stands twice in J, so a state's score is h·s + ½ s·J·s.

    Args:
        solution: The fit, or any array shaped like its weights, such as their standard errors.
        problem: The problem that it solves.

    >>> import jaxent
    >>> pair = jaxent.ising_problem(targets=[0.0, 0.0, 0.5], coding="±1")
    >>> print(jaxent.couplings(jaxent.solve(pair), pair)[1].round(3))
    [[0.    0.549]
     [0.549 0.   ]]
    """
    return _couplings(*_weights_of(solution, problem, "couplings"))


@functools.partial(compiled, static_argnums=1)
def _couplings(weights: Array, network: Network) -> tuple[jax.Array, jax.Array]:
    fields, matrix = network.unpacked(weights)
    if network.is_ising:
        return fields, matrix
    shape = network.sites, network.width
    return fields.reshape(shape), matrix.reshape(shape * 2).swapaxes(1, 2)


@on_automatic_axes
def contact_scores(
    solution: Solution | Any,
    problem: Problem,
    *,
    gap: Any = "-",
    zero_sum: bool = True,
    apc: bool = True,
) -> jax.Array:
    """How strongly each pair of sites interacts, `[L, L]`: the norm of its block of couplings.

    Args:
        solution: The fit, or its weights.
        problem: The problem that it solves.
        gap: The state that the norm leaves out, or None. By default `"-"`, if there is one.
        zero_sum: First moves into the fields whatever they can take, so that each block's rows and
            columns sum to zero. plmc's scores are those with `gap=None, zero_sum=False`.
        apc: Subtracts the average product, (mean of row i)·(mean of row j) / (mean of all), which
            is the part that a site has with every other. The means leave out the diagonal.
    """
    weights, network = _weights_of(solution, problem, "contact_scores")
    if gap not in (None, "-", *network.states):
        raise ValueError(f"gap is {gap!r}, which is not among the states {network.states}.")
    kept = np.array([state != gap for state in network.states])
    return _contact_scores(weights, kept, network, zero_sum, apc)


@functools.partial(compiled, static_argnums=(2, 3, 4))
def _contact_scores(
    weights: Array, kept: Array, network: Network, zero_sum: bool, apc: bool
) -> jax.Array:
    blocks, sites = _couplings(weights, network)[1], network.sites
    if network.is_ising:
        blocks = blocks[..., None, None] * np.outer(network.states, network.states).astype(np.int8)
    for axis in (2, 3) * zero_sum:
        blocks -= blocks.mean(axis, keepdims=True)
    squares = jnp.where(kept & kept[:, None], blocks**2, 0).sum((2, 3))
    norms = jnp.sqrt(jnp.where(squares == 0, 1, squares)) * (squares != 0)
    norms = jnp.triu(norms, 1) + jnp.triu(norms, 1).T  # symmetric to the last digit
    if apc and sites > 1:
        means = norms.sum(1) / (sites - 1)
        norms -= jnp.outer(means, means) / jnp.where(means.any(), means.mean(), 1)
    return jnp.where(np.eye(sites, dtype=bool), 0, norms)


def sequence_weights(sequences: Any, identity: float = 0.8, *, alphabet: Any = None) -> np.ndarray:
    """One over the number of sequences, itself included, that each is nearly identical to.

    As `sample_weight`, these keep a family's much-sequenced members from swamping the rest. Their
    sum is the effective number of sequences. The time grows with the square of their number.

    Args:
        sequences: As in `potts_problem`, like `alphabet`.
        identity: The least share of sites at which two must agree. Gaps count like any state.

    >>> import jaxent
    >>> print(jaxent.sequence_weights(["AAAAA", "AAAAC", "CCGGT"]))
    [0.5 0.5 1. ]
    """
    if not 0 <= identity <= 1:
        raise ValueError(f"identity is a share, from 0 to 1, but is {identity}.")
    if is_traced(sequences):
        raise ValueError("sequence_weights takes concrete sequences. Call it outside the trace.")
    codes = read_alignment(sequences, None, alphabet, "sequences").codes
    firsts, places = distinct_rows(codes)
    least = math.ceil(round(identity * codes.shape[1], 9))
    with jax.ensure_compile_time_eval():
        near = _count_neighbours(codes[firsts], np.bincount(places).astype(np.int32), least)
    return 1 / np.asarray(near)[places]


@compiled
def _count_neighbours(codes: Array, copies: Array, least: Array) -> jax.Array:
    columns = codes.T

    def count(row: Array) -> jax.Array:
        return jnp.where((columns == row[:, None]).sum(0, dtype=np.int32) >= least, copies, 0).sum()

    return jax.lax.map(count, codes)


def probs_of_new(solution: Solution | Any, problem: NetworkProblem, new: Any) -> jax.Array:
    """Each site's conditionals for a pseudo-likelihood, and otherwise each state's probability."""
    weights, network = _weights_of(solution, problem, "predict")
    new = picked(new, network.labels)
    if network.is_ising:
        sites = read_spins(new, network.states, "new")
    elif network.states == tuple(range(network.width)):
        sites = read_alignment(new, network.width, None, "new")
    else:
        sites = read_alignment(new, None, network.states, "new")
    check_shape(sites.codes, "new", (len(sites.codes), network.sites))
    if isinstance(problem, PseudoProblem):
        found = _conditionals(weights, Conditionals.of(sites.codes, network, problem.dtype))
    else:
        if isinstance(problem, EnumeratedProblem) or not isinstance(solution, Solution):
            log_z = duality.log_partition(weights, problem)
        else:
            log_z = solution.details.log_partition
        found = _mass(
            weights, SomeStates(network.encoded(sites.codes, problem.dtype), network), log_z
        )
    return jnp.where(sites.valid, found.T, np.nan).T if is_traced(sites.valid) else found


@compiled
def _conditionals(weights: Array, features: Conditionals) -> jax.Array:
    shape = -1, features.network.sites, len(features.network.states)
    return jax.nn.softmax(features.scores(weights).reshape(shape))


@compiled
def _mass(weights: Array, features: SomeStates, log_z: Array) -> jax.Array:
    return jnp.exp(features.scores(weights) - log_z)


def listed_log_probs(solution: Solution | Any, problem: NetworkProblem) -> jax.Array | None:
    """log P `[1, states]` in the order of `AllStates`, or None if those are too many."""
    weights, network = _weights_of(solution, problem, "sample")
    few = len(network.states) ** network.sites <= _MOST_LISTED
    return _log_probs(weights, AllStates(network)) if few or problem.method == "exact" else None


@compiled
def _log_probs(weights: Array, features: AllStates) -> jax.Array:
    return jax.nn.log_softmax(features.scores(weights))[None]


def gibbs_codes(
    key: Array, solution: Solution | Any, problem: NetworkProblem, n: int, sweeps: int | None
) -> Array:
    """`[n, sites]`, with −1 throughout if the weights are not finite."""
    weights, network = _weights_of(solution, problem, "sample")
    chains = min(max(1 << max(n - 1, 1).bit_length(), _FEWEST_CHAINS), CHAINS)
    records, most = -(-n // chains), sweeps or most_sweeps(network, chains)
    counts = np.int32(most), np.int32(records)
    found = gibbs(network, chains, max(records, 1), key, jax.lax.stop_gradient(weights), *counts)
    if not is_traced(found) and not found.mixed:
        warnings.warn(
            f"The Gibbs chains did not mix in {most} sweeps, so the draws may be correlated, or "
            "have the model's modes in the wrong proportions. A larger sweeps= gives them longer.",
            MixingWarning,
            stacklevel=4,
        )
    # Neighbouring chains may have one ancestor, and any part of the draws should be a fair sample.
    order = jax.random.permutation(jax.random.fold_in(key, 1), chains)
    codes = found.codes[:, order].reshape(-1, network.sites)[:n]
    return jnp.where(jnp.isfinite(weights).all(), codes, -1)
