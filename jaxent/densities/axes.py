"""The coordinates of a density: x as given, z about its bulk, and t, in which it is integrated."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxent._arrays import Array, is_traced, namespace, pytree, static

# Beyond the first rule lie rings of cells, which join it only if the density reaches them. These
# are their edges: multiples of the window, and powers of 1/e in the distance from an open end.
_RINGS = {
    1: [1, 2, 4, 16, 64, 256, 4096, 1e6, 1e9, 1e13, 1e18, 1e25],
    2: [1, 2, 4, 16, 64, 256, 1024, 4096, 16384, 65536, 1e6],
    3: [1, 2, 8, 64, 1e3, 1e6],
}
_DEPTHS, _DEEP_RINGS = [1, 2, 4, 7, 11, 16, 24, 32, 48], [64, 96, 160, 280, 440, 620, 660]
LAST_RING = 99  # never joins, so that it can always show a density that goes on for ever


class Cells(NamedTuple):
    """Boxes in t, `[cells, axes]`. Those of the first rule have the ring zero."""

    low: Array
    high: Array
    ring: Array

    def taken(self, chosen: np.ndarray) -> Cells:
        return Cells(*(x[chosen] for x in self))

    def joined(self, *others: Cells) -> Cells:
        return Cells(*map(np.concatenate, zip(self, *others, strict=True)))


@pytree
class Axis:
    """z = (x − centre)/scale − shift. The three are exact in the results' precision.

    t is asinh z on the real line. Otherwise it is the log of the ratio of the distances from two
    poles, which are at infinity or at twice the distance of an end.

    Attributes:
        ends: The support, in z.
        is_open: Whether the poles are the ends themselves, so that a singularity there is smooth.
    """

    centre: Array
    scale: Array
    shift: Array
    ends: tuple[Array, Array]
    support: tuple[float, float] = static()
    is_open: bool = static()

    @classmethod
    def about(cls, support: tuple, centre: Any, scale: Any, is_open: bool, dtype: Any) -> Axis:
        """A centre or a scale that is of no use gives way to one from the support."""
        xp, (low, high) = namespace(centre, scale), support
        unit = (high - low) / 16 if np.isfinite(high - low) else 1.0
        inward = [end + step for end, step in ((low, unit), (high, -unit)) if np.isfinite(end)]
        middle = np.mean(inward or [0.0])
        centre = xp.where((centre > low) & (centre < high), centre, middle)
        scale = xp.where((scale > 0) & (scale < np.inf), scale, unit)
        if xp is not np:
            shift = xp.zeros_like(centre)
        else:
            rounded, scale = (np.float64(x.astype(dtype)) for x in (centre, scale))
            centre, shift = rounded, np.float64(((centre - rounded) / scale).astype(dtype))
        axis = cls(centre, scale, shift, (0, 0), support, is_open)
        return dataclasses.replace(axis, ends=(axis.z_of(low), axis.z_of(high)))

    @property
    def origin(self) -> Array:
        """The x at which z is zero."""
        return self.centre + self.scale * self.shift

    def z_of(self, x: Array) -> Array:
        return (x - self.centre) / self.scale - self.shift

    @property
    def _is_line(self) -> bool:
        return self.support == (-np.inf, np.inf)

    @property
    def _nearness(self) -> tuple[Array, Array]:
        """One over the distance to each pole."""
        share = 1 if self.is_open else 0.5
        return -share / self.ends[0], share / self.ends[1]

    def t_of_z(self, z: Array) -> Array:
        xp, (below, above) = namespace(z, self.scale), self._nearness
        return xp.arcsinh(z) if self._is_line else xp.log1p(below * z) - xp.log1p(-above * z)

    def t_of(self, x: Array) -> Array:
        """For x strictly inside the support. Near an open end, z would lose the distance."""
        xp, z = namespace(x, self.scale), self.z_of(x)
        if self._is_line or not self.is_open:
            return self.t_of_z(z)
        logs = []
        for end, share in zip(self.support, (self._nearness[0], -self._nearness[1]), strict=True):
            near = (share * z < -0.5) & np.isfinite(end)
            distance = xp.where(near, (x - np.nan_to_num(end)) / self.scale * share, 1)
            logs.append(xp.log(distance) + xp.log1p(xp.where(near, 0, share * z)))
        return logs[0] - logs[1]

    def at(self, t: Array) -> tuple[Array, Array, Array, Array]:
        """x, z, log dx/dt, and the log of the distance from the open end that t is near, or NaN."""
        xp = namespace(t, self.scale)
        if self._is_line:
            z, slope, depth = xp.sinh(t), xp.logaddexp(t, -t) - np.log(2), t * np.nan
        else:
            below, above = self._nearness
            near, far = xp.where(t > 0, above, below), xp.where(t > 0, below, above)
            rest = near + far * xp.exp(-xp.abs(t))
            z = -xp.sign(t) * xp.expm1(-xp.abs(t)) / rest
            slope = xp.log(below + above) - xp.abs(t) - 2 * xp.log(rest)
            at_end = self.is_open & (near > 0) & (slope + xp.log(rest) < -1)
            depth = slope + xp.log(rest * self.scale / xp.where(at_end, near, np.nan))
        x = self.centre + self.scale * (z + self.shift)
        from_end = xp.where(t > 0, self.support[1] - xp.exp(depth), self.support[0] + xp.exp(depth))
        x = xp.clip(xp.where(depth == depth, from_end, x), *self.support)
        return x, z, slope + xp.log(self.scale), depth

    def cells(self, inner: np.ndarray, even: int, axes: int) -> Cells:
        """With edges at ±`inner` in z, at the rings beyond, and at `even` steps of an interval."""
        xp, (low, high) = namespace(self.scale), self.ends
        rings = inner[-1] * np.array(_RINGS[axes])
        zs = xp.asarray(np.r_[-rings, -inner, 0, inner, rings])
        if np.isfinite(self.support).all():
            zs = xp.append(zs, xp.clip(xp.linspace(low, high, even + 1), -rings[0], rings[0]))
        inside = 1 - np.exp(-1) if self.is_open else 1
        edges, limits = [self.t_of_z(xp.clip(zs, inside * low, inside * high))], []
        for sign, end, other in ((-1, low, high), (1, high, low)):
            limit = self.t_of_z(xp.clip(sign * xp.asarray(rings), inside * low, inside * high))
            limit = xp.where(rings < inside * xp.abs(end), xp.abs(limit), np.inf)
            if self.is_open and np.isfinite(self.support[sign > 0]):
                depths = np.array(_DEPTHS + _DEEP_RINGS, float)
                ts = depths + xp.log1p(end / other * np.expm1(-depths))
                edges.append(sign * ts)
                limit = xp.append(limit, ts[len(_DEPTHS) :])
            limits.append(limit * (1 - 1e-6))
        ts = xp.sort(xp.concatenate(edges))
        ts = ts if is_traced(ts) else np.unique(ts)
        ring = (-ts[1:, None] >= limits[0]).sum(1) + (ts[:-1, None] >= limits[1]).sum(1)
        for place, end in ((0, low), (len(ring) - 1, high)):
            endless = self.is_open | (xp.abs(end) >= rings[-1])
            ring = xp.where(endless & (np.arange(len(ring)) == place), LAST_RING, ring)
        return Cells(ts[:-1, None], ts[1:, None], ring)


def standardised(axes: tuple[Axis, ...], x: Array) -> Array:
    """z, for points `[n, axes]`."""
    columns = [axis.z_of(x[:, i]) for i, axis in enumerate(axes)]
    return namespace(*columns).stack(columns, 1)


def coordinates(axes: tuple[Axis, ...], x: Array) -> Array:
    """t, for points `[n, axes]`. Those at an end or past it lie beyond every cell."""
    xp, columns = namespace(x, axes[0].scale), []
    for axis, values in zip(axes, x.T, strict=True):
        below, above = values <= axis.support[0], values >= axis.support[1]
        t = axis.t_of(xp.where(below | above, axis.origin, values))
        columns.append(xp.where(below, -1e4, xp.where(above, 1e4, t)))
    return xp.stack(columns, 1)


def boxes(sides: list[Cells]) -> Cells:
    """Every combination of a cell from each axis."""
    xp = namespace(*itertools.chain(*sides))
    low, high, rings = (
        [grid.ravel() for grid in xp.meshgrid(*(x.ravel() for x in arrays), indexing="ij")]
        for arrays in zip(*sides, strict=True)
    )
    return Cells(xp.stack(low, 1), xp.stack(high, 1), functools.reduce(xp.maximum, rings))
