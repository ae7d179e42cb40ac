"""Targets and penalties, as users give them, into one set of constraints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxent._arrays import Array, namespace
from jaxent._checks import check_shape, finite, non_negative, numbers, require
from jaxent.constraints import Constraints, equal
from jaxent.features.base import FeatureMap


def in_feature_order(data: Any, name: str, features: FeatureMap) -> Any:
    """A dict or a labelled Series is matched to the features by name, never by position."""
    if isinstance(data, Mapping):
        given = {str(key): value for key, value in data.items()}
    elif hasattr(data, "to_dict") and data.ndim == 1 and data.index.dtype.kind == "O":
        if features.names is None:
            return data
        given = {str(key): value for key, value in data.items()}
    else:
        return data
    names = features.names or ()
    if set(given) != set(names):
        odd = sorted(set(given) ^ set(names))[:5]
        raise ValueError(f"{name} and the features must have the same names, but differ in {odd}.")
    return [given[feature] for feature in names]


def _per_feature(data: Any, name: str, features: FeatureMap, broadcast: bool = True) -> Array:
    array = numbers(in_feature_order(data, name, features), name)
    if array.ndim == 0 and (broadcast or features.size == 1):
        return namespace(array).full(features.size, array)
    check_shape(array, name, features.weight_shape, (features.size,))
    return array.ravel()


def _joined(items: Any) -> Constraints:
    """A list of constraints and numbers, end to end."""
    parts = [item if isinstance(item, Constraints) else equal(item) for item in items]
    rows = []
    for part in parts:
        fields = (part.lower, part.lower if part.upper is None else part.upper, part.variance)
        arrays = [numbers(field, "targets") for field in fields]
        rows.append([a.ravel() for a in namespace(*arrays).broadcast_arrays(*arrays)])
    lower, upper, variance = (namespace(*f).concatenate(f) for f in zip(*rows, strict=True))
    return Constraints(lower, None if all(p.upper is None for p in parts) else upper, variance)


def build_constraints(
    targets: Any, l1: Any, l2: Any, features: FeatureMap, origin: Array, dtype: np.dtype
) -> Constraints:
    """Flat, checked constraints, measured from `origin`. With no targets they are zero."""
    targets = in_feature_order(targets, "targets", features)
    if isinstance(targets, list | tuple) and any(isinstance(t, Constraints) for t in targets):
        targets = _joined(targets)
    given = (
        targets if isinstance(targets, Constraints) else equal(0 if targets is None else targets)
    )
    lower = _per_feature(given.lower, "targets", features, given is targets or targets is None)
    if given.upper is None:
        lower, upper = (finite(lower, "targets") - origin).astype(dtype), None
    else:
        upper = _per_feature(given.upper, "the upper bound", features)
        ok = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        complaint = "is above its upper bound, or a bound is NaN or infinite on the wrong side."
        lower = require(ok, lower, "the lower bound", complaint)
        lower, upper = (lower - origin).astype(dtype), (upper - origin).astype(dtype)

    def penalty(data: Any, name: str) -> Array:
        return non_negative(_per_feature(data, name, features), name, dtype)

    variance = (
        penalty(given.variance, "variance") if given is targets else np.zeros(len(lower), dtype)
    )
    if l2 is not None:
        variance = variance + penalty(l2, "l2")
    if l1 is not None:
        width = penalty(l1, "l1")
        lower, upper = lower - width, (lower if upper is None else upper) + width
    return Constraints(lower, upper, variance)
