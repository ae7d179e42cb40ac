"""The first rule of a density, which is laid out before anything is known of its weights."""

import jax.numpy as jnp
import numpy as np

from jaxent._arrays import is_traced
from jaxent.densities.axes import Axis, Cells, boxes
from jaxent.densities.integrand import Integrand
from jaxent.densities.rule import ORDERS, Nodes, Rule, contracted, cut, nodes_of, rule_on

# The edges of the cells in |z|, for powers, whose bulk is known; for a function; and in boxes.
_ABOUT_THE_MEAN = np.array([0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 64])
_ANYWHERE = np.sinh(np.arange(1, 34) / 6)
_IN_BOXES = {2: np.array([1.0, 2, 4, 6, 8]), 3: np.array([2.0, 4, 8])}
_SPARE_RINGS = 4  # for a function, since a traced solve cannot look for its density's scale
_PARTS = 64  # of each cell in a survey, which leaves no gap of a 10,000th of an interval
_UNSURVEYED = 24  # the resolution that leaves none, for functions that cannot be surveyed
_MOST_SURVEYED = 1024  # cells


def first_rule(
    integrand: Integrand, axes: tuple[Axis, ...], resolution: int
) -> tuple[Rule, Cells, Nodes]:
    """The rule, the rings beyond it, and enough of their nodes to see if a density reaches them."""
    is_blind = len(axes) == 1 and not isinstance(integrand.features, int)
    if integrand.is_traced and len(axes) == 1 and np.isfinite(axes[0].support).all():
        resolution = max(resolution, _UNSURVEYED)
    cells = boxes([_side(axis, len(axes), is_blind, resolution) for axis in axes])
    within = cells.ring <= _SPARE_RINGS * is_blind
    if is_traced(cells):  # each cell is in both, and has no volume in one
        inner, rings = (
            cells._replace(high=jnp.where(kept[:, None], cells.high, cells.low))
            for kept in (within, ~within)
        )
    else:
        inner, rings = cells.taken(within), cells.taken(~within)
        if integrand.functions and not integrand.is_traced:
            _require_defined(integrand, axes, inner)
            inner = _surveyed(integrand, axes, inner) if len(axes) == 1 else inner
    rule = rule_on(integrand, axes, inner)
    if not is_traced(rule) and not (rule.own.log_mass > -np.inf).any():
        raise ValueError("The prior is zero wherever it was tried. Narrow the support to its mass.")
    return rule, rings, nodes_of(integrand, axes, rings, ORDERS[1] if len(axes) == 1 else 3)


def _side(axis: Axis, axes: int, is_blind: bool, resolution: int) -> Cells:
    if axes > 1:
        inner, even = _IN_BOXES[axes], 16 // 2 ** (axes - 1)
        inner = inner[-1:] if max(-axis.ends[0], axis.ends[1]) <= 1.01 * inner[-1] else inner
    else:
        inner, even = _ANYWHERE if is_blind else _ABOUT_THE_MEAN, 32 if axis.is_open else 8
    return cut(axis.cells(inner, even, axes), 0, resolution)


def _require_defined(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells) -> None:
    """Far out, and at single points, a NaN is overflow or 0/0. Elsewhere it is a mistake."""
    t = cells.low + (cells.high - cells.low) / np.e
    x, z = (np.stack([axis.at(t[:, i])[j] for i, axis in enumerate(axes)], 1) for j in (0, 1))
    columns, inner = integrand.at(x, z), (np.abs(z) < 100) & (np.abs(t) < 16)
    if (bad := np.isnan(columns).any(1) & (columns[:, -1] != -np.inf) & inner.all(1)).any():
        raise ValueError(
            f"The features or the prior are NaN at {x[bad.argmax()].squeeze()}, which is in the "
            "support. Narrow the support to where they are defined."
        )


def _integrals(nodes: Nodes, absolute: bool = False) -> np.ndarray:
    """`[cells, k + 1]`: those of the prior, alone and times each feature."""
    mass = np.exp(nodes.log_mass).reshape(len(nodes.values), -1)
    values = nodes.values.reshape(*mass.shape, -1)
    return np.c_[mass.sum(1), contracted("cn,cnk->ck", mass, abs(values) if absolute else values)]


def _surveyed(integrand: Integrand, axes: tuple[Axis, ...], cells: Cells) -> Cells:
    """Cells that resolve the user's functions, whose spikes two coarse rules could both miss."""
    settled: list[Cells] = []
    eps, floor = max(1e-11, 64 * integrand.eps), None
    while len(cells.low) and sum(len(x.low) for x in (cells, *settled)) < _MOST_SURVEYED:
        _, own, finer = rule_on(integrand, axes, cells, _PARTS)
        sizes = _integrals(finer, absolute=True)
        floor = np.where(cells.ring > 0, 1e-6, 1) @ sizes if floor is None else floor
        rough = (abs(_integrals(finer) - _integrals(own)) > eps * (sizes + floor)).any(1)
        settled.append(cells.taken(~rough))
        cells = cut(cells.taken(rough), 0, 2)
    cells = cells.joined(*settled)
    return cells.taken(np.argsort(cells.low[:, 0]))
