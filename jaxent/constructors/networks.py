"""Ising and Potts models."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, float_dtype, is_traced, namespace
from jaxent.constructors.assembly import Data, assemble
from jaxent.constructors.sampled import sampled
from jaxent.constructors.targets import (
    Goals,
    arranged_goals,
    per_feature,
    shape_of_targets,
)
from jaxent.features.base import FeatureMap, as_names
from jaxent.features.conditionals import Conditionals
from jaxent.features.network import Network
from jaxent.features.per_feature import FeatureOrder, is_labelled
from jaxent.features.spins import AllStates
from jaxent.inputs.checks import masses, require, sample_weights
from jaxent.inputs.limits import check_size
from jaxent.inputs.matching import row_index, same_rows
from jaxent.inputs.sites import Sites, read_alignment, read_coding, read_spins
from jaxent.network_problem import EnumeratedProblem, PseudoProblem
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem

MAX_EXACT, MAX_SAMPLED = 26, 200  # spins
_MOST_WEIGHTS = 2**26  # a solve holds some twenty vectors of them


@on_automatic_axes
def ising_problem(
    spins: Any = None,
    *,
    targets: Any = None,
    coding: Any = None,
    method: Literal["exact", "pseudo", "sampled"] = "exact",
    key: jax.Array | None = None,
    sample_weight: Any = None,
    l2: Any = None,
    l1: Any = None,
    names: Any = None,
    draws: int | None = None,
) -> Problem:
    """The maximum-entropy model of n binary variables with given means and pair moments.

    P(s) ∝ exp(Σ hᵢ·sᵢ + Σ Jᵢⱼ·sᵢ·sⱼ), over the pairs i < j. Weights and targets list the n spins,
    and then the pairs' upper triangle by rows. `couplings` gives h and J.

    Args:
        spins: Samples `[N, n]` in ±1 or in 0/1. The model is in that coding.
        targets: The means of sᵢ and of sᵢ·sⱼ (not covariances), or constraints on them.
        coding: `"±1"` or `(-1, 1)`; `"0/1"` or `(0, 1)`. Targets and traced spins need it.
        method: `"exact"` sums over all states, for up to 26 spins; `probs` then counts them in
            binary, with the first spin as the highest digit. `"pseudo"` maximises the sum of
            log P(sᵢ | the rest), for thousands; `probs` is those conditionals, `[N, n, 2]`.
            `"sampled"` matches the moments of Gibbs draws, for up to 200; `probs` is None.
        key: From `jax.random.key`, for `"sampled"`. The same key gives the same answer.
        sample_weight: How many times each sample counts.
        l2: Subtracts ½·l2·w² from the mean log-likelihood. A scalar, or one for each weight.
        l1: Subtracts l1·|w| likewise.
        names: A name for each spin. By default, the columns of a frame.
        draws: How many a sampled fit ends with. By default at least four for each sample.

    >>> import jaxent
    >>> pair = jaxent.ising_problem(targets=[0.0, 0.0, 0.5], coding="±1")
    >>> print(jaxent.solve(pair).probs.round(3))
    [0.375 0.125 0.125 0.375]
    """
    if method not in ("exact", "pseudo", "sampled"):
        raise ValueError(f"method must be 'exact', 'pseudo' or 'sampled', not {method!r}.")
    if method == "pseudo" and (spins is None or targets is not None):
        raise ValueError("A pseudo-likelihood is made of samples: pass spins, and no targets.")
    if spins is not None:
        sites = read_spins(spins, coding, "spins")
        count, states, labels = sites.codes.shape[1], sites.states, sites.labels
        dtype, weight = float_dtype(sites.given), _weights_of(sites, sample_weight, "spins")
    else:
        count, states, labels = (
            _count_spins(targets, coding, sample_weight),
            read_coding(coding),
            None,
        )
        dtype = float_dtype(*(x for x in jax.tree.leaves(targets) if hasattr(x, "dtype")))
        sites, weight = None, None
    if names is not None and labels is not None and not labels.is_default:
        raise ValueError("The columns of spins already name them. Rename those, and drop names=.")
    network = Network(count, states, True, as_names(names, count) or labels)
    if count > {"exact": MAX_EXACT, "sampled": MAX_SAMPLED}.get(method, count):
        raise ValueError(
            f"{count} spins are past the limit of method={method!r}. 'exact' takes up to "
            f"{MAX_EXACT}, 'sampled' up to {MAX_SAMPLED} and 'pseudo' thousands."
        )
    features = AllStates(network)
    goals = arranged_goals(FeatureOrder(features), targets, l1, l2)
    if method == "pseudo":
        assert sites is not None
        return _pseudo(network, sites, weight, goals, dtype)
    if method == "sampled":
        return sampled(features, sites, weight, goals, dtype, key, draws)
    counts = None if sites is None else _count_states(sites.codes, weight, dtype)[None]
    return _as(EnumeratedProblem, features, dtype, Data(counts), goals)


@on_automatic_axes
def potts_problem(
    sequences: Any,
    *,
    n_states: int | None = None,
    sample_weight: Any = None,
    field_l2: Any = None,
    l2: Any = None,
    l1: Any = None,
    alphabet: Any = None,
) -> Problem:
    """A pairwise model of L sites with q states each, fitted by pseudo-likelihood.

    P(x) ∝ exp(Σ hᵢ(xᵢ) + Σ Jᵢⱼ(xᵢ, xⱼ)), over the pairs i < j. The weights list the fields
    `[L, q]`, and then a block `[q, q]` for each pair of the upper triangle by rows. Ψ is the sum
    over the sites of log P(xᵢ | the rest), averaged over the sequences. `probs` is `[N, L, q]`.

    Args:
        sequences: Aligned strings; or `[N, L]` codes from 0 to q − 1, or labels.
        n_states: q. By default, one more than the largest code.
        sample_weight: How many times each sequence counts, as from `sequence_weights`.
        field_l2: Takes the place of `l2` for the fields. A scalar, or `[L, q]`.
        l2: Subtracts ½·l2·w² from Ψ. A scalar, or one for each weight. Real alignments need it,
            since most pairs of states are never seen. plmc's λ is ½·l2·Σ sample_weight.
        l1: Subtracts l1·|w| likewise.
        alphabet: The states, in order. By default those that are seen, sorted.

    >>> import jaxent
    >>> family = jaxent.potts_problem(["AAC", "AAG", "CCC", "CCG", "GGC"], l2=0.1)
    >>> [x.shape for x in jaxent.couplings(jaxent.solve(family), family)]
    [(3, 3), (3, 3, 3, 3)]
    """
    sites = read_alignment(sequences, n_states, alphabet, "sequences")
    network = Network(sites.codes.shape[1], sites.states, False, sites.labels)
    check_size((network.size,), "The weights", "Use fewer sites or states.", _MOST_WEIGHTS)
    features = AllStates(network)
    goals = arranged_goals(FeatureOrder(features), None, l1, l2)
    if field_l2 is not None:
        if is_labelled(field_l2):
            raise ValueError("field_l2 goes by position. Pass an array, or label l2 by weight.")
        own = masses(field_l2, "field_l2")
        if own.shape not in ((), (network.sites, network.width)):
            raise ValueError(f"field_l2 must be a scalar or [L, q], but has shape {own.shape}.")
        rest = per_feature(0 if l2 is None else goals.l2, "l2", features)[network.inputs :]
        xp = namespace(own, rest)
        goals = goals._replace(l2=xp.append(xp.resize(own, network.inputs), rest))
    weight = _weights_of(sites, sample_weight, "sequences")
    return _pseudo(network, sites, weight, goals, float_dtype(sites.given))


def _count_spins(targets: Any, coding: Any, sample_weight: Any) -> int:
    if targets is None or sample_weight is not None:
        raise ValueError("ising_problem needs spins, or else targets with no sample_weight.")
    if coding is None:
        raise ValueError("Targets need a coding: pass coding='±1' or coding='0/1'.")
    shape = shape_of_targets(targets)
    count = math.isqrt(2 * math.prod(shape))
    if not count or shape != (math.comb(count + 1, 2),):
        raise ValueError(
            f"targets has shape {shape}, but n spins have n·(n + 1)/2 of them: the n means, and "
            "then the pair moments at numpy.triu_indices(n, 1)."
        )
    return count


def _weights_of(sites: Sites, sample_weight: Any, name: str) -> Array | None:
    """A traced sample that holds a bad value has the weight NaN."""
    count, weight = len(sites.codes), None
    if sample_weight is not None:
        same_rows({name: sites.rows, "sample_weight": row_index(sample_weight, "sample_weight")})
        weight = sample_weights(sample_weight, count)
    if not is_traced(sites.valid):
        return weight
    return require(sites.valid, np.ones(count) if weight is None else weight, "", "")


def _count_states(codes: Array, weight: Array | None, dtype: np.dtype) -> Array:
    xp, size = namespace(codes, weight), codes.shape[1]
    numbers = (codes.astype(np.int32) << np.arange(size, dtype=np.int32)[::-1]).sum(1)
    if xp is np:
        return np.bincount(numbers, weight, 2**size).astype(dtype, copy=False)
    return jnp.zeros(2**size, dtype).at[numbers].add(1 if weight is None else weight.astype(dtype))


def _as(kind: type, features: FeatureMap, dtype: np.dtype, data: Data, goals: Goals) -> Problem:
    table = assemble(*features.prepared(dtype, None, False), dtype, data, goals)
    return kind(*(getattr(table, field.name) for field in dataclasses.fields(table)))


def _pseudo(
    network: Network, sites: Sites, weight: Array | None, goals: Goals, dtype: np.dtype
) -> Problem:
    shape = *sites.codes.shape, len(network.states)
    check_size(shape, "The conditional probabilities", "Use fewer samples or sites.")
    check_size((network.size,), "The weights", "Use fewer sites.", _MOST_WEIGHTS)
    data = Data(sites.codes.ravel(), None if weight is None else weight.repeat(network.sites))
    return _as(PseudoProblem, Conditionals.of(sites.codes, network, dtype), dtype, data, goals)
