"""The likeliest outcomes of a fitted model, and random ones."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent._compiled import compiled
from jaxent._float64 import with_x64
from jaxent.densities.problem import DensityProblem
from jaxent.distributions import density_of, points_in
from jaxent.features.network import Network
from jaxent.features.spins import digits_of
from jaxent.fitting.solution import Solution
from jaxent.inputs.limits import check_size
from jaxent.inputs.sequences import read_fixed
from jaxent.network_problem import NetworkProblem
from jaxent.networks import gibbs_codes, listed_log_probs
from jaxent.placement import on_automatic_axes
from jaxent.prediction import Fitted, New
from jaxent.problem import Problem
from jaxent.sequence_problem import ChainProblem
from jaxent.table_problem import TableProblem


@on_automatic_axes
def decode(
    solution: Solution | Any,
    problem: Problem,
    new: Any = None,
    *,
    lengths: Any = None,
    n_best: int | None = None,
    fixed: Any = None,
    return_log_probs: bool = False,
    mask: Any = None,
    prior: Any = None,
    groups: Any = None,
) -> Any:
    """The likeliest outcomes: for a chain, the labels of each sequence's best path, `[tokens]`.

    A classifier gives a class for each row. Other tables give the index of an outcome for each
    context; a long table gives a row for each set, in the sorted order of their ids. Labels that
    are not numbers come as a NumPy array, and so not under `jit`. An Ising or a Potts model gives
    the state of each site, if all states can be listed.

    Args:
        solution: The fit, or its weights.
        problem: The problem that it solves.
        new: As in `predict`, like `lengths`, `mask`, `prior` and `groups`. By default, the
            problem's own data.
        n_best: Gives so many on a first axis, the best first. Where there are too few, the rest are
            −1 (or one below a negative label), or None if the labels are not numbers.
        fixed: A label for each token or context, with None, NaN or −1 for those that are free; or a
            dict from positions to labels.
        return_log_probs: Also gives log P of each sequence's or context's outcome, given `fixed`
            and `mask`.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> print(jaxent.decode(jaxent.solve(die), die, n_best=2))
    [5 4]
    """
    n = _count(1 if n_best is None else n_best, "n_best", 1)
    given, logs = New(new, lengths, mask, prior, groups), None
    if isinstance(problem, NetworkProblem):
        given.refuse("This is an Ising or a Potts model", *New._fields)
        if fixed is not None or (table := listed_log_probs(solution, problem)) is None:
            raise ValueError("decode lists a network's states: at most 4 million, and none fixed.")
        found, logs = (x[:, 0] for x in _top(table, None, n))
        outcomes = _as_states(found, problem.network)
    elif isinstance(problem, ChainProblem):
        fitted = Fitted.of(solution, problem, "decode")
        trellis, index = fitted.trellis(given)
        trellis = trellis.masked(read_fixed(fixed, problem.classes, trellis.lanes.tokens, index))
        found = trellis.best(n)
        outcomes = _as_labels(found, problem.classes)
        logs = trellis.log_probs(found) if return_log_probs else None
    else:
        table, source, index = Fitted.of(solution, problem, "decode").table(given)
        if fixed is not None and source.layout.places is not None:
            raise ValueError("A long table takes no fixed. Rule out its other rows with mask=.")
        classes = source.classes or range(table.shape[1])
        check_size((len(table), n), "The outcomes", "Lower n_best.")
        found, logs = _top(table, read_fixed(fixed, classes, len(table), index), n)
        if not is_traced(found) and (lacking := np.asarray(found)[0] < 0).any():
            raise ValueError(
                f"Context {lacking.argmax()} has no outcome: the one that is fixed is unavailable, "
                "or else the weights are not finite."
            )
        outcomes, logs = _as_outcomes(found, source), logs.reshape(n, *source.features.rows[:-1])
    first = slice(None) if n_best is not None else 0
    if return_log_probs:
        return _result(outcomes, first), _result(logs.astype(problem.dtype), first)  # type: ignore[union-attr]
    return _result(outcomes, first)


@on_automatic_axes
def sample(
    key: jax.Array,
    solution: Solution | Any,
    problem: Problem,
    n: int,
    *,
    new: Any = None,
    lengths: Any = None,
    mask: Any = None,
    prior: Any = None,
    groups: Any = None,
    sweeps: int | None = None,
) -> Any:
    """n independent draws from the fitted model, on the first axis. Each is as `decode` gives it.

    A chain gives whole paths, `[n, tokens]`, and a density points. An Ising or a Potts model gives
    `[n, sites]`: exact draws if its states can be listed, and otherwise those of annealed Gibbs
    chains, spaced until they are nearly independent. If `sweeps` (by default up to 2,048) are too
    few for that, an eager call gives a `MixingWarning`. The other arguments are as in `decode`.

    >>> import jax, jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> faces = 1 + jaxent.sample(jax.random.key(0), jaxent.solve(die), die, 100_000)
    >>> print(faces.mean().round(1))
    4.5
    """
    if not hasattr(key, "dtype"):
        raise TypeError(f"sample takes a key first, from jax.random.key, not {type(key).__name__}.")
    n = _count(n, "n", 0)
    given = New(new, lengths, mask, prior, groups)
    if isinstance(problem, NetworkProblem):
        given.refuse("This is an Ising or a Potts model", *New._fields)
        network, sweeps = problem.network, sweeps and _count(sweeps, "sweeps", 1)
        check_size((n, network.sites), "The draws", "Take fewer at a time.")
        if (table := listed_log_probs(solution, problem)) is not None:
            return _result(_as_states(_drawn(key, table, n)[:, 0], network), slice(None))
        found = gibbs_codes(key, solution, problem, n, sweeps)
        return _result(_as_labels(_seen(found), network.states), slice(None))
    if isinstance(problem, DensityProblem):
        given.refuse("A density has its own support and prior", *New._fields)
        check_size((n, len(problem.axes)), "The draws", "Take fewer at a time.")
        density, keys = density_of(solution, problem, "sample"), jax.random.split(key)
        cells = _drawn(keys[0], jnp.log(density.masses.sum(1))[None], n)[:, 0]
        return points_in(keys[1], cells, density, problem)
    fitted = Fitted.of(solution, problem, "sample")
    if isinstance(problem, ChainProblem):
        found = fitted.trellis(given)[0].drawn(key, n, problem.dtype)
        return _result(_as_labels(found, problem.classes), slice(None))
    table, source, _ = fitted.table(given)
    check_size((n, len(table)), "The draws", "Take fewer at a time.")
    return _result(_as_outcomes(_drawn(key, table, n), source), slice(None))


def _count(value: Any, name: str, least: int) -> int:
    if not hasattr(value, "__index__") or is_traced(value) or operator.index(value) < least:
        raise ValueError(f"{name} must be a static whole number from {least} up, not {value!r}.")
    return operator.index(value)


@functools.partial(compiled, static_argnums=2)
def _top(log_probs: Array, mask: Array | None, n: int) -> tuple[jax.Array, jax.Array]:
    if mask is not None:
        log_probs = jax.nn.log_softmax(jnp.where(mask, log_probs, -jnp.inf))
    spare = (0, 0), (0, max(n - log_probs.shape[1], 0))
    logs, found = jax.lax.top_k(jnp.pad(log_probs, spare, constant_values=-jnp.inf), n)
    return jnp.where(logs > -jnp.inf, found, -1).T, logs.T


@functools.partial(compiled, static_argnums=2)
def _drawn(key: Array, log_probs: Array, n: int) -> jax.Array:
    """By the inverse of the distribution function, whose steps float32 would lose."""

    def draw(bits: Array, log_probs: Array) -> jax.Array:
        totals = jax.lax.associative_scan(jnp.add, jnp.exp(log_probs.astype(float)), axis=1)
        high, low = bits.astype(float)
        levels = (high + jnp.floor(low / 2**11) / 2**21) / 2.0**32 * totals[:, -1:]
        found = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(totals, levels)
        return jnp.where(levels >= 0, found, -1).astype(np.int32).T

    bits = jax.random.bits(key, (2, len(log_probs), n), np.uint32)
    return with_x64(draw)(bits, jax.lax.stop_gradient(log_probs))


def _seen(found: Array) -> Array:
    return found if is_traced(found) else np.asarray(found)


def _as_states(found: Array, network: Network) -> Array:
    """`[n, sites]`, from the numbers of whole states."""
    found = _seen(found)
    codes = digits_of(found, len(network.states), network.sites)
    return _as_labels(namespace(found).where(found[:, None] < 0, -1, codes), network.states)


def _as_outcomes(found: Array, source: TableProblem) -> Array:
    """From indices `[n, N]` into the table."""
    found = _seen(found)
    if source.classes is not None:
        return _as_labels(found, source.classes)
    if (places := source.layout.places) is not None:
        rows = source.as_table(jnp.arange(len(places), dtype=np.int32))
        found = jnp.where(found < 0, -1, rows[np.arange(len(rows), dtype=np.int32), found])
    return found.reshape(len(found), *source.features.rows[:-1])


def _as_labels(found: Array, classes: Sequence) -> Array:
    """Index −1 stands for no label."""
    kinds = set(map(type, classes))
    if kinds <= {int, float}:
        labels = np.array([*classes, min(*classes, 0) - 1])
    elif not is_traced(found) and (found < 0).any() or kinds not in ({str}, {bool}):
        labels = np.fromiter([*classes, None], object)
    else:
        labels = np.array(classes)
    if is_traced(found) and not _fits_jax(labels):
        raise ValueError(
            f"Labels such as {classes[0]!r} cannot leave jit or vmap. Call this eagerly, or build "
            "the problem with the codes 0 to K − 1 and n_classes=."
        )
    return namespace(found).asarray(labels)[found]


def _fits_jax(values: np.ndarray) -> bool:
    if values.dtype.kind not in "bif":
        return False
    narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    return np.array_equal(narrowed, values, equal_nan=True)


def _result(values: Array, rows: int | slice) -> Array:
    """Slicing a JAX array would compile for each length."""
    if is_traced(values):
        return values[rows]
    values = np.asarray(values)[rows]
    return jax.device_put(values) if _fits_jax(np.asarray(values)) else values
