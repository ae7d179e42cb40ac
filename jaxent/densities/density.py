"""A fitted density: its values, its distribution function and its draws."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from jaxent._arrays import Array, dot, namespace, pytree
from jaxent._compiled import compiled
from jaxent.densities.axes import coordinates, standardised
from jaxent.densities.problem import MOST_BLUR, DensityProblem
from jaxent.densities.rule import (
    ORDERS,
    Rule,
    contracted,
    cut,
    lobatto,
    logits_of,
    normalised,
    on_host_or_compiled,
)
from jaxent.solvers.loop import Status

_BATCH = 2**22  # numbers held at once, while points are taken in turn
_BISECTIONS = 40


class Fault(enum.IntEnum):
    NONE, UNRESOLVED, ESCAPES, EMPTIED, CONCENTRATED, UNDERFLOW, UNREACHED = range(7)


_TRACED = (
    " Under jit or vmap the rule is fixed: call solve eagerly, narrow the support, or raise "
    "resolution=."
)
_REASONS = {
    Fault.NONE: (
        "the solver did not converge on this quadrature. You can raise max_steps, use fewer "
        "moments, give samples in place of raw moments, or add a small l2."
    ),
    Fault.UNRESOLVED: (
        "a finer quadrature gives other moments, so the density is too narrow or too rough to "
        "integrate. Check that the targets are not at an extreme." + _TRACED
    ),
    Fault.ESCAPES: (
        "the entropy has no maximiser on this support, or none within reach: however far "
        "out the integral goes, a little mass moves further. So it is for a kurtosis above 3 "
        "with no skew, or an odd highest power. Give the support finite ends, or use features or a "
        "prior that allow heavier tails." + _TRACED
    ),
    Fault.EMPTIED: (
        "rounding has emptied these raw moments of their information: the density is so narrow, "
        "for its distance from zero, that their last digits decide its shape, or whether it is a "
        "point mass. Give samples, or moments about a nearer origin; use float64 data, with "
        "jax_enable_x64 under a trace; or take fewer moments."
    ),
    Fault.UNREACHED: (
        "no distribution on the quadrature's nodes has these moments. Either they are infeasible "
        "(targets are raw means, and not variances), or the rule did not find the density: give "
        "samples, or bring each axis to a mean near zero and a spread near one." + _TRACED
    ),
    Fault.UNDERFLOW: (
        "the targets ask for mass where the prior has underflowed to zero. Give its logarithm, as "
        "prior=Logits(function)."
    ),
    Fault.CONCENTRATED: (
        "no density has these moments. They lie on the edge of those that are possible, which "
        "only point masses reach, or too near it to resolve."
    ),
}
_INFEASIBLE = (
    "the constraints are infeasible: no distribution on this support has these moments. Targets "
    "are raw means, such as E x², and not variances."
)


@pytree
class Density:
    """What a solution holds of its density, beside weights that may be badly conditioned.

    Attributes:
        entropy: The differential entropy, in nats.
        error: What a finer and wider rule changes in the moments, in their standard deviations.
        coefficients: The weights; for powers, those of the powers of a standardised x.
    """

    entropy: Array
    error: Array
    coefficients: Array
    log_z: Array
    low: Array  # the cells, and the mass at each of their nodes
    high: Array
    masses: Array
    fault: Array

    @staticmethod
    @on_host_or_compiled
    def of(rule: Rule, coefficients: Array, error: Array, fault: Array) -> Density:
        cells, nodes = rule.cells, rule.own
        if cells.low.shape[1] == 1:  # between nodes it takes the finer rule to be as accurate
            cells, nodes = cut(cells, 0, 2), rule.finer
        masses, log_z = normalised(nodes, coefficients)
        logs = logits_of(nodes, coefficients) - nodes.log_volume - log_z
        entropy = -(masses * namespace(masses).where(masses > 0, logs, 0)).sum()
        masses = masses.reshape(len(cells.low), -1)
        return Density(entropy, error, coefficients, log_z, cells.low, cells.high, masses, fault)

    def explained(self, status: Status) -> str:
        fault = Fault(int(self.fault))
        return _INFEASIBLE if (status, fault) == (Status.INFEASIBLE, 0) else _REASONS[fault]

    @np.errstate(all="ignore")
    def at(self, problem: DensityProblem, x: Array) -> Array:
        """The density at points `[n, axes]`."""
        axes, xp = problem.axes, namespace(x, problem.axes[0].scale)
        low, high = np.array([axis.support for axis in axes]).T
        inside = ((x >= low) & (x <= high) & xp.isfinite(x)).all(1)
        # What lies outside is evaluated elsewhere, since a NaN there would reach the gradient.
        safe = xp.where(inside[:, None], x, xp.stack([axis.origin for axis in axes]))
        z, t = standardised(axes, safe), coordinates(axes, safe)
        found = _values(self, axes, problem.integrand.at(safe, z), z, t, inside)
        return namespace(found).where(xp.isnan(x).any(1), np.nan, found)


@on_host_or_compiled
def _values(
    density: Density, axes: tuple, columns: Array, z: Array, t: Array, inside: Array
) -> Array:
    xp, inside = namespace(columns), inside & (columns[:, -1] != -np.inf)
    columns = xp.where(inside[:, None], columns, 0)
    logs = contracted("nk,k->n", columns, xp.append(density.coefficients, 1)) - density.log_z
    # Beyond the rule, only the rounding of a coefficient can make the formula rise again.
    beyond = ((t < density.low.min(0)) | (t > density.high.max(0))) & (abs(z) > 8) & (abs(t) < 1e4)
    inside &= ~beyond.any(1) | (logs + sum(xp.log(axis.scale) for axis in axes) < -16)
    found = xp.where(inside, xp.exp(xp.where(inside, logs, 0)), 0 * density.log_z)
    noise = np.finfo(logs.dtype).eps * contracted(
        "nk,k->n", abs(columns[:, :-1]), abs(density.coefficients)
    )
    return xp.where((noise > 10 * MOST_BLUR) & (found > 0) & xp.isfinite(found), np.nan, found)


@functools.cache
def _antiderivatives(order: int) -> np.ndarray:
    """For a unit mass at each node, the Legendre series of how much lies left of a point."""
    places, weights = lobatto(order)
    series = np.linalg.inv(legendre.legvander(2 * places - 1, order - 1)) / weights
    return legendre.legint(series, lbnd=-1) / 2


def _left_of(share: Array, order: int) -> jax.Array:
    """`[..., order]`: how much of each node's mass lies in the first `share` of its cell."""
    u = 2 * share - 1
    terms = [jnp.ones_like(u), u]
    for n in range(1, order):
        terms.append(((2 * n + 1) * u * terms[-1] - n * terms[-2]) / (n + 1))
    found = dot(jnp.stack(terms, -1), _antiderivatives(order).astype(u.dtype))
    return jnp.where(share[..., None] <= 0, 0, jnp.where(share[..., None] >= 1, 1, found))


@compiled
def mass_below(low: Array, high: Array, masses: Array, t: Array) -> jax.Array:
    """For each point `[n, axes]`, by the polynomial through each cell's nodes."""
    axes = low.shape[1]
    before = jnp.append(0, jnp.cumsum(masses.sum(1)))

    def below(point: Array) -> jax.Array:
        cells: Array = np.s_[:]
        whole: Array = 0
        if axes == 1:  # the cells are in order, and only one is cut
            cells = jnp.searchsorted(high[:-1, 0], point[0])[None]
            whole = before[cells[0]]
        sides, left = high[cells] - low[cells], masses[cells]
        shares = jnp.clip((point - low[cells]) / jnp.where(sides > 0, sides, 1), 0, 1)
        for part in _left_of(shares.T, ORDERS[axes]):
            left = (left.reshape(*part.shape, -1) * part[..., None]).sum(1)
        return jnp.clip(whole + left.sum(), 0, 1)

    return jax.lax.map(below, t, batch_size=max(_BATCH // (masses.size if axes > 1 else 64), 1))


@functools.partial(compiled, static_argnums=2)
def drawn(key: Array, cells: Array, axes: int, masses: Array) -> jax.Array:
    """A place in each cell given, as shares of its sides. Each axis is drawn given the last."""
    order = ORDERS[axes]

    def one(given: tuple[Array, Array]) -> jax.Array:
        cell, levels = given
        left = masses[cell]
        shares: list[Array] = []
        for level in levels:
            left = left.reshape(order, -1)
            margin = left.sum(1)

            def halve(i: Array, start: Array, margin: Array = margin, level: Array = level) -> Any:
                middle = start + 0.5 ** (i + 1).astype(start.dtype)
                below = jnp.sum(_left_of(middle, order) * margin)
                return jnp.where(below < level * margin.sum(), middle, start)

            share = jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.zeros_like(level))
            share = share.clip(1e-7, 1 - 1e-7)
            slopes = jax.jvp(lambda s: _left_of(s, order), (share,), (jnp.ones_like(share),))[1]
            left, shares = (slopes[:, None] * left).sum(0), [*shares, share]
        return jnp.stack(shares)

    levels = jax.random.uniform(key, (len(cells), axes), masses.dtype)
    return jax.lax.map(one, (cells, levels), batch_size=2**12)
