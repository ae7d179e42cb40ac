"""Targets and penalties, as users give them, into one set of constraints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent._float64 import remainder
from jaxent.constraints import Constraints
from jaxent.features.base import FeatureMap
from jaxent.features.per_feature import FeatureOrder, is_labelled
from jaxent.inputs import frames
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, finite, require


class Goals(NamedTuple):
    """Targets and penalties in the order of the features, with no labels left."""

    targets: Any = None
    l1: Any = None
    l2: Any = None


def arranged_goals(order: FeatureOrder, targets: Any, l1: Any, l2: Any) -> Goals:
    return Goals(arranged_targets(targets, order), order.arrange(l1, "l1"), order.arrange(l2, "l2"))


def arranged_targets(targets: Any, order: FeatureOrder, part: slice | None = None) -> Any:
    """Each piece of a list is matched to the features that lie in its place."""
    if isinstance(targets, Constraints):
        return Constraints(
            arranged_targets(targets.lower, order, part),
            arranged_targets(targets.upper, order, part),
            order.arrange(targets.variance, "variance", part),
        )
    if not _is_pieces(targets):
        return order.arrange(targets, "targets", part)
    ends = np.cumsum([0 if part is None else part.start, *map(_size, targets)]).tolist()
    parts = map(slice, ends[:-1], ends[1:], strict=True)
    pieces = (arranged_targets(x, order, at) for x, at in zip(targets, parts, strict=True))
    return list(map(_as_constraints, pieces))


def _as_constraints(targets: Any) -> Constraints:
    return targets if isinstance(targets, Constraints) else Constraints(targets, None, 0)


def _is_pieces(targets: Any) -> bool:
    return isinstance(targets, list | tuple) and any(
        type(item) not in (int, float) and (isinstance(item, Constraints) or is_labelled(item))
        for item in targets
    )


def _size(targets: Any) -> int:
    if isinstance(targets, Constraints):
        return max(_size(field) for field in (*targets.ends, targets.variance))
    if isinstance(targets, Mapping) or _is_pieces(targets):
        return sum(map(_size, targets.values() if isinstance(targets, Mapping) else targets))
    return len(targets) if frames.is_series(targets) else numbers(targets, "targets").size


def shape_of_targets(targets: Any) -> tuple[int, ...]:
    if isinstance(targets, Constraints):
        return np.broadcast_shapes(*map(shape_of_targets, (*targets.ends, targets.variance)))
    flat = isinstance(targets, Mapping) or frames.is_series(targets) or _is_pieces(targets)
    return (_size(targets),) if flat else numbers(targets, "targets").shape


def _joined(targets: Any) -> Any:
    """A list of constraints and numbers, end to end."""
    if not _is_pieces(targets):
        return targets
    parts = [_as_constraints(_joined(piece)) for piece in targets]
    rows = []
    for part in parts:
        arrays = [numbers(field, "targets") for field in (*part.ends, part.variance)]
        rows.append([a.ravel() for a in namespace(*arrays).broadcast_arrays(*arrays)])
    lower, upper, variance = (namespace(*f).concatenate(f) for f in zip(*rows, strict=True))
    return Constraints(lower, None if all(p.upper is None for p in parts) else upper, variance)


def per_feature(data: Any, name: str, features: FeatureMap, broadcast: bool = True) -> Array:
    array = numbers(_joined(data).lower if _is_pieces(data) else data, name)
    if array.ndim == 0 and (broadcast or features.size == 1):
        return namespace(array).full(features.size, array)
    check_shape(array, name, features.weight_shape, (features.size,))
    return array.ravel()


def build_constraints(
    goals: Goals, features: FeatureMap, origin: Array, dtype: np.dtype
) -> Constraints:
    """Flat, checked constraints, measured from `origin`. With no targets they are zero."""

    def penalty(data: Any, name: str) -> Array:
        with np.errstate(over="ignore"):
            values = per_feature(data, name, features).astype(dtype, copy=False)
        return require(values >= 0, values, name, "is {}, but must not be negative or NaN.")

    targets = _joined(goals.targets)
    if isinstance(targets, Constraints):
        lower = per_feature(targets.lower, "targets", features)
        upper, variance = targets.upper, penalty(targets.variance, "variance")
    else:
        lower = per_feature(0 if targets is None else targets, "targets", features, targets is None)
        upper, variance = None, np.zeros(features.size, dtype)
    if goals.l2 is not None:
        variance = variance + penalty(goals.l2, "l2")
    width = None if goals.l1 is None else penalty(goals.l1, "l1")
    off = np.zeros(features.size, bool)
    for values in (variance, width):
        off = off if values is None or is_traced(values) else off | np.asarray(values == np.inf)
    if upper is not None:
        upper = per_feature(upper, "the upper bound", features)
    if off.any():  # a target that is switched off may be NaN
        xp, ends = namespace(lower, upper), Constraints(lower, upper, variance).ends
        lower, upper = xp.where(off, -np.inf, ends[0]), xp.where(off, np.inf, ends[1])
        variance = namespace(variance).where(off, 0, variance)
    if upper is None:
        lower = finite(lower, "targets") - origin
    else:
        ok = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        complaint = (
            "= {} is above its upper bound, or a bound is NaN or infinite on the wrong side."
        )
        lower = require(ok, lower, "the lower bound", complaint)
        lower, upper = lower - origin, upper - origin
    if width is not None:
        lower, upper = lower - width, (lower if upper is None else upper) + width
    if is_traced(variance):
        # Bounds would slow every sweep over a penalty, so the largest float stands for infinity.
        variance = variance.clip(max=np.finfo(dtype).max)
    ends = (lower, upper)
    lost = None
    if dtype == np.float32 and not is_traced(ends) and isinstance(lower, np.ndarray):
        lost = jax.tree.map(lambda end: remainder(np.asarray(end, float), dtype), ends)
    lower, upper = jax.tree.map(lambda end: end.astype(dtype), ends)
    return Constraints(lower, upper, variance, lost)
