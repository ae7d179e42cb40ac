"""Quadrature on cells, and how far a finer rule or a wider one disagrees with it.

Each function takes NumPy arrays in an eager solve, and traced ones otherwise.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.polynomial import legendre

from jaxent import _lapack
from jaxent._arrays import HIGHEST, Array, is_traced, namespace
from jaxent._compiled import compiled
from jaxent.densities.axes import Axis, Cells
from jaxent.densities.integrand import Integrand

ORDERS = {1: 16, 2: 10, 3: 8}  # nodes along each side of a cell, by the number of axes
_SPECK = 1e-16  # a probability too small to hold up a moment
_NUDGE = 1e-13  # keeps nodes off the round numbers at which functions jump or are undefined


class Nodes(NamedTuple):
    """`values` is `[..., nodes, k]`. `log_mass` has the prior, and `log_volume` does not."""

    values: Array
    log_mass: Array
    log_volume: Array


class Rule(NamedTuple):
    """Cells and their nodes. `finer` is `[cells, axes, ...]`: each cell cut along each axis."""

    cells: Cells
    own: Nodes
    finer: Nodes

    def taken(self, chosen: np.ndarray) -> Rule:
        return jax.tree.map(lambda x: x[chosen], self)

    def joined(self, other: Rule) -> Rule:
        return jax.tree.map(lambda *pair: np.concatenate(pair), self, other)


@functools.cache
def lobatto(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]. A rule with no node at its ends can miss a jump near one."""
    last = legendre.Legendre.basis(order - 1)
    nodes = np.r_[-1, last.deriv().roots().real, 1]
    nodes[1:-1] -= last.deriv()(nodes[1:-1]) / last.deriv(2)(nodes[1:-1])
    return (nodes + 1) / 2, 1 / (order * (order - 1) * last(nodes) ** 2)


def cut(cells: Cells, axis: int, parts: int) -> Cells:
    """Each cell's parts in turn."""
    xp, axes = namespace(cells.low), cells.low.shape[1]
    shares = np.linspace(0, 1, parts + 1)[:, None]
    edges = cells.low[:, None] * (1 - shares) + cells.high[:, None] * shares
    along = np.arange(axes) == axis
    low = xp.where(along, edges[:, :-1], cells.low[:, None]).reshape(-1, axes)
    high = xp.where(along, edges[:, 1:], cells.high[:, None]).reshape(-1, axes)
    return Cells(low, high, xp.repeat(cells.ring, parts))


@np.errstate(all="ignore")
def nodes_of(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells, order: int) -> Nodes:
    """A node at which a function is undefined or singular has no mass."""
    places, weights = lobatto(order)
    places = np.array(list(itertools.product(places.clip(_NUDGE, 1 - _NUDGE), repeat=len(axes))))
    weights = functools.reduce(np.kron, [weights] * len(axes))
    sides = cells.high - cells.low
    t = cells.low[:, None] + sides[:, None] * places
    columns, slopes = integrand.at_nodes(axes, t.reshape(-1, len(axes)))
    xp, shape = namespace(columns, sides), t.shape[:2]
    volume = xp.log(sides.prod(1))[:, None] + np.log(weights) + slopes.reshape(shape)
    columns = columns.reshape(*shape, integrand.size + 1)
    values, prior = columns[..., :-1], columns[..., -1]
    usable = xp.isfinite(values).all(-1) & xp.isfinite(prior + volume)
    # Features that are vast far out keep their direction, which decides whether the tail falls.
    sizes = xp.where(usable[..., None], abs(values), 0).max(-1, keepdims=True)
    values = values * (integrand.largest / xp.maximum(sizes, integrand.largest))
    volume = xp.where(usable, volume, 0)
    return Nodes(
        xp.where(usable[..., None], values, 0), xp.where(usable, volume + prior, -np.inf), volume
    )


def rule_on(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells, parts: int = 2) -> Rule:
    order, count = ORDERS[len(axes)], len(cells.low)
    size = parts * order ** len(axes)

    def by_cell(*sides: Array) -> Array:
        return namespace(*sides).stack([x.reshape(count, size, *x.shape[2:]) for x in sides], 1)

    finer = [nodes_of(integrand, axes, cut(cells, i, parts), order) for i in range(len(axes))]
    return Rule(
        cells, nodes_of(integrand, axes, cells, order), Nodes(*map(by_cell, *finer, strict=True))
    )


def on_host_or_compiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """In NumPy if every array is concrete. Otherwise as one program, in which all are traced."""
    on_host, program = np.errstate(all="ignore")(function), compiled(function)
    return functools.wraps(function)(
        lambda *given, **named: (program if is_traced(given) else on_host)(*given, **named)
    )


def contracted(pattern: str, *arrays: Array) -> Array:
    if namespace(*arrays) is np:
        return np.einsum(pattern, *arrays)
    return jax.numpy.einsum(pattern, *arrays, precision=HIGHEST)


def logits_of(nodes: Nodes, coefficients: Array) -> Array:
    return contracted("...k,k->...", nodes.values, coefficients) + nodes.log_mass


def normalised(nodes: Nodes, coefficients: Array) -> tuple[Array, Array]:
    """The nodes' masses, and log Z."""
    logits = logits_of(nodes, coefficients)
    xp = namespace(logits)
    peak = jax.lax.stop_gradient(logits.max()) if is_traced(logits) else logits.max()
    mass = xp.exp(logits - peak)
    return mass / mass.sum(), peak + xp.log(mass.sum())


class Check(NamedTuple):
    """How well a rule integrates a density. Errors are in the features' standard deviations.

    Attributes:
        errors: `[cells, axes]`: what a finer rule changes, beyond rounding.
        beyond: What the cells outside the rule would add, even if the coefficients erred their way.
        noise: The rounding error of the log density.
        blur: How far the rounding of the targets may have moved that.
        faint: The probability where the prior has all but underflowed.
    """

    errors: Array
    beyond: Array
    noise: Array
    blur: Array
    faint: Array

    @staticmethod
    @on_host_or_compiled
    def of(
        rule: Rule,
        outside: Nodes,
        coefficients: Array,
        eps: float,
        rounding: Array,
        faintest: float,
    ) -> Check:
        """`rounding` `[k, k]` has a column for each source of error in the targets."""
        xp, own = namespace(coefficients), rule.own
        probs, log_z = normalised(own, coefficients)
        finer = xp.exp(xp.minimum(logits_of(rule.finer, coefficients) - log_z, 30))
        sums = contracted("cn,cnk->ck", probs, own.values)
        mean = sums.sum(0)
        deviations = (xp.sqrt(probs)[..., None] * (own.values - mean)).reshape(-1, len(mean))
        covariance = contracted("nj,nk->jk", deviations, deviations)
        spread = xp.sqrt(xp.diagonal(covariance) + eps * mean**2)
        spread = xp.where(spread > 0, spread, 1)

        mass, more = probs.sum(1)[:, None, None], finer.sum(2)[..., None]
        coarse = (sums[:, None] - mass * mean) / spread
        fine = (contracted("can,cank->cak", finer, rule.finer.values) - more * mean) / spread
        sizes = contracted("cn,cnk->ck", probs, xp.abs(own.values))[:, None]
        noise = eps * (contracted("cak,k->ca", sizes, xp.abs(coefficients))[..., None] + 4 * mass)
        excused = noise * (1 + xp.abs(coarse) / xp.where(mass > 0, mass, 1)) + eps * sizes / spread
        errors = xp.maximum(xp.abs(fine - coarse), xp.abs(more - mass)) - 4 * excused

        # A coefficient that should be zero, as a normal's fourth, may have either sign.
        correlation = xp.nan_to_num(covariance / spread / spread[:, None])
        values, vectors = np.linalg.eigh(correlation) if xp is np else _lapack.eigh(correlation)
        whiten = vectors / xp.sqrt(xp.where(values > 8 * eps, values, np.inf)) / spread[:, None]
        blur = xp.linalg.norm(contracted("jk,jl->kl", whiten, rounding))
        doubt = (xp.maximum(1e-9, 100 * eps) + 4 * blur) * xp.linalg.norm(whiten, axis=1)
        logs = logits_of(outside, coefficients) - log_z
        logs -= contracted("...k,k->...", xp.abs(outside.values), doubt)
        reach = (xp.abs(outside.values - mean) / spread).max(-1)
        beyond = xp.exp(xp.minimum(xp.nan_to_num(logs) + xp.log1p(reach), 30)).sum()
        # Where no maximiser exists, a speck far enough out meets the targets within any tolerance.
        specks = (rule.cells.ring > 0) & (probs.sum(1) < _SPECK)
        squares = (deviations / spread).reshape(own.values.shape) ** 2
        carried = xp.where(specks[:, None], squares.sum(1), 0).sum(0).max()
        beyond += xp.where(carried > 0.01, carried, 0)
        faint = xp.where(own.log_mass - own.log_volume < faintest, probs, 0).sum()
        return Check(xp.maximum(errors.max(-1), 0), beyond, noise.sum(), blur, faint)
