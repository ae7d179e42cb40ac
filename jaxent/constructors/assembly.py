"""What every constructor ends with: checked arrays become a problem."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxent._arrays import Array, float_dtype, is_traced, namespace
from jaxent._float64 import remainder
from jaxent.constructors import priors
from jaxent.constructors.targets import Goals, build_constraints
from jaxent.features.base import FeatureMap, Offsets
from jaxent.inputs.checks import check_shape, is_code, masses, require
from jaxent.inputs.labels import Labels
from jaxent.inputs.matching import checksum
from jaxent.table_problem import Layout, TableProblem, mean_offset

_FLOAT32, _EXACT = np.dtype(np.float32), {int, np.dtype(np.int64)}


class Data(NamedTuple):
    """The inputs that run over contexts and outcomes.

    Attributes:
        labels: The index of the rows that results will have.
        places: As in `Layout`.
    """

    observed: Any = None
    sample_weight: Any = None
    mask: Any = None
    prior: Any = None
    labels: Labels | None = None
    places: np.ndarray | None = None


def precision(features: FeatureMap, *others: Any) -> np.dtype:
    """The features decide. If they are integers, any arrays among the other inputs do."""
    floats = [leaf for leaf in jax.tree.leaves(features) if leaf.dtype.kind in "fV"]
    return float_dtype(
        *floats or [a for a in jax.tree.leaves(others) if isinstance(a, np.ndarray | jax.Array)]
    )


def assemble(
    features: FeatureMap, offsets: Offsets, dtype: np.dtype, data: Data, goals: Goals
) -> TableProblem:
    shape, observed, weight = (1, *features.rows)[-2:], data.observed, data.sample_weight
    log_prior, lost = priors.log_prior(data.prior, data.mask, shape, dtype)
    if weight is not None:
        weight = masses(weight, "sample_weight", dtype)
        check_shape(weight, "sample_weight", shape[:1])
    if observed is not None:
        observed, weight = _observed(observed, weight, log_prior, shape, dtype)
    counts = None if observed is None or observed.ndim == 1 else observed.sum(1)
    if weight is not None:
        counts = weight if counts is None else counts * weight
    if counts is not None and not is_traced(counts) and not counts.any():
        raise ValueError("The counts or sample weights are all zero, so there is no data to fit.")
    constraints, from_data = None, goals.targets is None and observed is not None
    if goals.targets is not None:
        counts = np.ones(shape[0]) if counts is None else counts.astype(float)
        origin = mean_offset(offsets, counts / counts.sum())
        constraints = build_constraints(goals, features, origin, dtype)
    elif from_data:
        constraints = build_constraints(goals, features, 0, dtype)
    # Offsets are removed at the targets' own precision. One that was summed in float64 is often
    # off by more than its last digit.
    kinds = {getattr(leaf, "dtype", type(leaf)) for leaf in jax.tree.leaves(goals.targets)}
    eps = np.asarray(2.0**-23 if _FLOAT32 in kinds else 0 if kinds <= _EXACT else 2.0**-47, dtype)
    conditional = len(features.rows) == 2
    layout = Layout(
        checksum(data.labels),
        data.places,
        priors.shared_log_prior(data.prior, dtype) if conditional else None,
        None if conditional else rounding_of(offsets, dtype),
        data.prior is not None,
    )
    offsets = tuple(offset.astype(dtype, copy=False) for offset in offsets)
    arrays = features, offsets, log_prior, observed, weight, constraints, eps
    return TableProblem(*arrays, layout, from_data, dtype, prior_remainder=lost)


def rounding_of(offsets: Offsets, dtype: np.dtype) -> Offsets:
    """What the offsets lose in `dtype`."""
    return tuple(
        np.zeros(x.shape, dtype) if (lost := remainder(x, dtype)) is None else lost for x in offsets
    )


def _observed(
    observed: Array,
    weight: Array | None,
    log_prior: Array | None,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    """Checked labels or counts. An integer cannot be NaN, so a bad label poisons its weight."""
    check_shape(observed, "observed", shape[:1], shape)
    xp = namespace(observed, weight, log_prior)
    unavailable = (
        "= {} is an unavailable outcome: the mask or the prior rules it out. Correct one of them."
    )
    ignored = False if weight is None else weight == 0
    if observed.ndim == 2:
        observed = masses(observed, "observed", dtype)
        if log_prior is not None:
            ok = (((observed == 0) | (log_prior != -np.inf)).T | ignored).T
            observed = require(ok, observed, "observed", unavailable)
        return observed, weight
    ok = is_code(observed, shape[1])
    require(ok, observed, "observed", f"= {{}} is not a label in the range 0 to {shape[1] - 1}.")
    labels = observed.astype(np.int32)
    if log_prior is not None:
        chosen = xp.take_along_axis(xp.broadcast_to(log_prior, shape), labels[:, None], 1)[:, 0]
        available = (chosen != -np.inf) | ignored
        require(available, labels, "observed", unavailable)
        ok = ok & available
    if is_traced(ok):
        weight = require(ok, np.ones(shape[0], dtype) if weight is None else weight, "", "")
    return labels, weight
