"""The features and the prior of a density, evaluated at points."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent.densities.axes import Axis
from jaxent.inputs.checks import require

_UNTRACEABLE = jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError
_BATCH = 4096  # points; eager JAX compiles each operation for each shape
_CLOSEST = 2.0**-42, 2.0**-34  # to an end, as shares of it: where its asymptote is read


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function of one point, with `size` results.

    Attributes:
        kind: `"jax"`; `"traced"` if it closes over a tracer; or `"python"` if JAX cannot run it.
        eps: The rounding of its results, where it is given float64.
    """

    function: Callable
    kind: str
    size: int
    eps: float

    @classmethod
    def of(cls, function: Callable, point: np.ndarray) -> Function:
        points = np.reshape(point, (1, -1))
        try:
            with jax.ensure_compile_time_eval():
                found = cls(function, "traced", 0, 0)(points)
            kind = "traced" if is_traced(found) else "jax"
        except _UNTRACEABLE:
            found, kind = np.ravel(function(_one(points[0])))[None], "python"
        eps = cls(function, kind, found.shape[1], 0)._at(points).dtype
        return cls(function, kind, found.shape[1], float(np.finfo(np.result_type(eps, 1.0)).eps))

    def __call__(self, points: Array) -> Array:
        """`[n, size]`, from `[n, axes]`. Concrete points get float64."""
        return self._at(points).astype(float)

    def _at(self, points: Array) -> Array:
        many = jax.vmap(lambda point: jnp.ravel(jnp.asarray(self.function(_one(point)))))
        if self.kind == "traced" or (self.kind == "jax" and is_traced(points)):
            return many(jnp.asarray(points))
        if is_traced(points):
            raise ValueError("Write features and prior with jax.numpy, to take traced points.")
        if self.kind == "python":
            return np.array([self._in_python(point) for point in points]).reshape(-1, self.size)
        size = max(_BATCH, 1 << len(points).bit_length() - 4 if len(points) > _BATCH else 0)
        batches = np.resize(points, (max(-(-len(points) // size), 1), size, points.shape[1]))
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.concatenate([np.asarray(many(jnp.asarray(x))) for x in batches])[
                : len(points)
            ]

    def _in_python(self, point: np.ndarray) -> np.ndarray:
        try:
            return np.ravel(self.function(_one(point)))
        except ArithmeticError, ValueError:  # as `math` raises, far out or at an end
            return np.full(self.size, np.nan)


def _one(point: Array) -> Array:
    return point[0] if len(point) == 1 else point


@dataclasses.dataclass(frozen=True)
class Integrand:
    """`features` is a function, or the number of powers of z that stand in for those of x.

    Attributes:
        largest: The most that a feature may be, for a solve to hold its square.
        is_log: Whether `prior` gives the log of a density.
    """

    features: Function | int
    prior: Function | None
    largest: float
    is_log: bool

    @classmethod
    def of(
        cls, features: Function | int, prior: Function | None, is_log: bool, dtype: np.dtype
    ) -> Integrand:
        if prior and prior.size != 1:
            raise ValueError(f"prior must give one number for a point, but gives {prior.size}.")
        return cls(features, prior, 1e130 if dtype == np.float64 else 1e36, is_log)

    @property
    def size(self) -> int:
        return self.features if isinstance(self.features, int) else self.features.size

    @property
    def functions(self) -> list[Function]:
        return [x for x in (self.features, self.prior) if isinstance(x, Function)]

    @property
    def is_traced(self) -> bool:
        return any(x.kind == "traced" for x in self.functions)

    @property
    def faintest(self) -> float:
        """The log prior below which it is about to underflow, and would seem to end the support."""
        if self.prior is None or self.is_log:
            return -np.inf
        return -640.0 if self.prior.eps < 1e-10 else -70.0

    @property
    def eps(self) -> float:
        return max([2.0**-52, *(x.eps for x in self.functions)])

    @np.errstate(all="ignore")
    def at(self, x: Array, z: Array) -> Array:
        """The features and then log q, `[n, k + 1]`, at points `[n, axes]`."""
        if isinstance(self.features, int):
            values = namespace(z).cumprod(namespace(z).repeat(z, self.features, 1), 1)
        else:
            values = self.features(x)
        prior = np.ones((len(x), 1)) if self.prior is None else self.prior(x)
        if self.is_log:
            return namespace(values, prior).hstack([values, prior])
        if not is_traced(prior) and (prior < 0).any():
            where = _one(np.asarray(x)[prior.argmin()])
            require(
                np.False_, prior, "prior", f"is negative at {where}. It is a density, not a log."
            )
        xp = namespace(values, prior)
        log_prior = xp.where(prior == 0, -np.inf, xp.log(xp.where(prior == 0, 1, prior)))
        return xp.hstack([values, log_prior])

    @np.errstate(all="ignore")
    def at_nodes(self, axes: tuple[Axis, ...], t: Array) -> tuple[Array, Array]:
        """`at` the points t `[n, axes]`; and log dx/dt."""
        xp = namespace(t, axes[0].scale)
        found = (axis.at(t[:, i]) for i, axis in enumerate(axes))
        x, z, slopes, depth = (xp.stack(each, 1) for each in zip(*found, strict=True))
        if not axes[0].is_open or is_traced(x):
            return self.at(x, z), slopes.sum(1)
        # Floats cannot come near an end that is not zero, where a log may hold much of the mass.
        # So the last stretch follows the line in log distance that the columns are on.
        ends = np.where(t > 0, axes[0].support[1], axes[0].support[0])
        inward, close = -np.sign(t), np.isfinite(depth) & (ends != 0)
        nearest = np.minimum(np.abs(ends) * _CLOSEST[0], axes[0].scale * 1e-9)
        x = np.where(close & (depth < np.log(nearest)), ends + inward * nearest, x)
        values, lost = self.at(x, z), depth - np.log(np.abs(x - ends))
        for end, sign in zip(axes[0].support, (1, -1), strict=True):
            if (rows := close & (ends == end)).any():
                step = min(abs(end) * _CLOSEST[0], axes[0].scale * 1e-9)
                pair = end + sign * step * np.array([[1], [_CLOSEST[1] / _CLOSEST[0]]])
                rise = (two := self.at(pair, axes[0].z_of(pair)))[1] - two[0]
                slope = namespace(rise).nan_to_num(rise / np.diff(np.log(abs(pair - end)), axis=0))
                # What has a limit there is as good as constant.
                slope = namespace(rise).where(abs(rise) > 1e-4 * abs(two[0]), slope, 0)
                values = values + np.where(rows & np.isfinite(lost), lost, 0) * slope
        return values, slopes.sum(1)


def binomial(origin: Any, scale: Any, order: int) -> Array:
    """Row j holds the coefficients of (origin + scale·z)^j, for j from 0 to `order`."""
    xp, powers = namespace(origin, scale), range(order + 1)
    origins, scales = (xp.stack([x**j for j in powers]) for x in (origin, scale))
    counts = np.array([[math.comb(j, i) for i in powers] for j in powers], np.int32)
    return counts * origins[np.subtract.outer(powers, powers).clip(0).astype(np.int32)] * scales
