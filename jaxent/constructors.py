"""The three ways to state a problem. Data is converted and checked here, once."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array, Logits, float_dtype, is_traced, namespace
from jaxent._checks import called, check_shape, non_negative, numbers, require
from jaxent._labels import as_labels, encode, sorted_levels
from jaxent._meshes import on_automatic_axes
from jaxent._targets import build_constraints, in_feature_order
from jaxent.features.base import FeatureMap, Offsets
from jaxent.features.combined import as_map, crossed
from jaxent.features.crossed import Crossed
from jaxent.problem import Problem, mean_offset

_FLOAT32, _EXACT = np.dtype(np.float32), {int, np.dtype(np.int64)}


@on_automatic_axes
def moment_problem(
    features: Any,
    targets: Any = None,
    *,
    counts: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> Problem:
    """The distribution over n outcomes that is closest to a prior, given some moments.

    Args:
        features: `[n, k]`: an array, a DataFrame, a sparse matrix or a feature map.
        targets: The wanted means `[k]`, or constraints such as `between(lower, upper)`. A dict or
            a Series is matched to the columns by name. By default, the means under `counts`.
        counts: How often each outcome was observed, `[n]`.
        prior: Non-negative weights `[n]`, or `Logits`. Outcomes of weight zero are ruled out.
            With no prior the solution has maximum entropy.
        l2: Subtracts ½·l2·w² from the mean log-likelihood. A scalar, or one for each weight.
        l1: Subtracts l1·|w| likewise.

    `counts` and `prior` may also be tables with n cells, which are flattened by rows.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> print(jaxent.solve(die).probs.round(3))
    [0.054 0.079 0.114 0.165 0.24  0.347]
    """
    features = as_map(features)
    if len(features.rows) != 1:
        raise ValueError(
            f"features must have shape [n, k], but have {(*features.rows, features.size)}. "
            "For several contexts use conditional_problem."
        )

    def flat(data: Any, name: str) -> Array:
        array = numbers(data, name)
        array = array.ravel() if array.size == features.rows[0] else array
        check_shape(array, name, features.rows)
        return array

    if prior is not None:
        logits = isinstance(prior, Logits)
        prior = Logits(flat(prior.values, "prior")) if logits else flat(prior, "prior")
    dtype = _precision(features, targets, prior)
    if counts is not None:
        counts = non_negative(flat(counts, "counts"), "counts", dtype)[None]
    features, offsets = features.prepared(dtype, None, True)
    return _assemble(features, offsets, dtype, counts, None, targets, prior, None, l1, l2)


@on_automatic_axes
def conditional_problem(
    features: Any,
    observed: Any = None,
    *,
    targets: Any = None,
    mask: Any = None,
    sample_weight: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> Problem:
    """A model P(y|x) ∝ q(y|x)·exp(w·f(x, y)) for N contexts of Y candidates each.

    Args:
        features: An array `[N, Y, k]` or a feature map.
        observed: The index of the chosen candidate `[N]`, or counts `[N, Y]`, which may be flat.
        targets: As in `moment_problem`. By default, the observed means. With neither targets nor
            observations the problem serves for prediction.
        mask: `[N, Y]`, true where a candidate is available. The features of the others are
            ignored, and may be NaN.
        sample_weight: How many times each context counts, `[N]`.
        prior: `[Y]` or `[N, Y]`, as weights or `Logits`.
        l2: As in `moment_problem`.
        l1: As in `moment_problem`.

    >>> import jaxent
    >>> prices = [[[1.0], [2.0]], [[3.0], [2.0]], [[1.0], [2.0]]]
    >>> choices = jaxent.conditional_problem(prices, [0, 1, 1])
    >>> print(jaxent.solve(choices).weights.round(4))  # −log 2
    [-0.6931]
    """
    features = as_map(features)
    if len(features.rows) != 2:
        raise ValueError(
            f"features must have shape [N, Y, k], but have {(*features.rows, features.size)}. "
            "For one row per candidate use features.dense or features.sparse with n_outcomes=Y."
        )
    dtype = _precision(features, targets, prior)
    if mask is not None:
        mask = numbers(mask, "mask")
        check_shape(mask, "mask", features.rows)
        if not is_traced(mask):
            require((mask == 0) | (mask == 1), mask, "mask", "is neither true nor false.")
        mask = mask.astype(bool)
    features, offsets = features.prepared(dtype, mask, True)
    observed = None if observed is None else numbers(observed, "observed")
    if observed is not None and observed.shape == (math.prod(features.rows),) != features.rows[:1]:
        observed = observed.reshape(features.rows)
    return _assemble(
        features, offsets, dtype, observed, sample_weight, targets, prior, mask, l1, l2
    )


@on_automatic_axes
def classification_problem(
    X: Any,
    y: Any = None,
    *,
    targets: Any = None,
    n_classes: int | None = None,
    sample_weight: Any = None,
    intercept: bool = True,
    reference_class: Any = None,
    prior: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> Problem:
    """Multinomial logistic regression: P(y|x) ∝ exp(x·W[:-1, y] + W[-1, y]).

    The weights have shape `[d + 1, K]`, with the classes sorted and the intercept last.

    Args:
        X: `[N, d]`: an array, a DataFrame, a sparse matrix or a feature map.
        y: Labels `[N]` of any type, or soft labels or counts `[N, K]`.
        targets: Constraints on E[x·1(y = class)], shaped like the weights. By default, the
            observed means.
        n_classes: The number of classes. Numeric labels are then the indices 0 to K − 1. Needed
            when `y` is traced or absent.
        sample_weight: How many times each row counts, `[N]`.
        intercept: Whether to fit one. Without it the weights are `[d, K]`.
        reference_class: A class that scores zero. Its column is left out of the weights, which
            makes the others identifiable.
        prior: `[K]` or `[N, K]`, as weights or `Logits`.
        l2: Subtracts ½·l2·w² from the mean log-likelihood: a scalar, `[d]` or `[d, K]`, which
            spare the intercept, or one for each weight. scikit-learn's C is 1 / (l2·N).
        l1: Subtracts l1·|w| likewise.

    >>> import jaxent
    >>> problem = jaxent.classification_problem([[0], [1], [2], [3]], list("abab"), l2=0.1)
    >>> weights = jaxent.solve(problem).weights
    >>> print(jaxent.probs(weights, jaxent.classification_problem([[4]], n_classes=2)).round(2))
    [[0.13 0.87]]
    """
    observed, classes = _classes(y, n_classes)
    if reference_class is not None and reference_class not in classes:
        raise ValueError(
            f"reference_class {reference_class!r} is not one of the classes {classes}."
        )
    reference = None if reference_class is None else classes.index(reference_class)
    with called("X"):
        features = crossed(X, len(classes), intercept=intercept, reference=reference)
    if observed is not None:
        check_shape(observed, "y", features.rows[:1], features.rows)
    dtype = _precision(features, targets, prior)
    (l1, l1_spares), (l2, l2_spares) = _penalty(l1, "l1", features), _penalty(l2, "l2", features)
    # A free intercept absorbs any offset of the inputs.
    anchor = intercept and targets is None and l1_spares and l2_spares
    with called("X"):
        inputs, shifts = features.inputs.prepared(dtype, None, anchor)
    _refuse_narrowed_offsets(features.inputs, dtype)
    features = dataclasses.replace(
        features,
        inputs=inputs,
        unit=np.ones((), dtype) if intercept else None,
        classes=classes,
        anchor=mean_offset(shifts, np.ones(1)).astype(dtype) if anchor else None,
    )
    offsets = (np.zeros((1, features.size), dtype),)
    return _assemble(
        features, offsets, dtype, observed, sample_weight, targets, prior, None, l1, l2
    )


def _classes(y: Any, n_classes: int | None) -> tuple[Array | None, tuple]:
    """Labels as indices, or soft labels; and the classes."""
    if y is None:
        if n_classes is None:
            raise ValueError("Without y, classification_problem needs n_classes.")
        return None, tuple(range(n_classes))
    labels = as_labels(y)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim == 2:
        return numbers(labels, "y"), tuple(range(n_classes or labels.shape[1]))
    if n_classes is not None and labels.dtype.kind in "biuf":
        return numbers(labels, "y"), tuple(range(n_classes))
    levels = sorted_levels(labels, "y")
    if n_classes not in (None, len(levels)):
        raise ValueError(f"y holds {len(levels)} distinct labels, but n_classes is {n_classes}.")
    return encode(labels, levels, "y")[0], tuple(levels.tolist())


def _penalty(penalty: Any, name: str, features: Crossed) -> tuple[Array | None, bool]:
    """A penalty for each weight, and whether the intercept is sure to be spared."""
    if penalty is None:
        return None, True
    penalty = numbers(in_feature_order(penalty, name, features.inputs), name)
    xp, shape, inputs = namespace(penalty), features.weight_shape, features.inputs.size
    check_shape(penalty, name, (), (inputs,), (inputs, shape[1]), shape)
    if penalty.shape == shape:
        return penalty, not is_traced(penalty) and not penalty[-1].any()
    slopes = xp.broadcast_to(penalty.T, (shape[1], inputs)).T
    return xp.pad(slopes, ((0, shape[0] - inputs), (0, 0))), True


def _refuse_narrowed_offsets(inputs: FeatureMap, dtype: np.dtype) -> None:
    """A float32 intercept cannot cancel the offset of a timestamp: predictions would be wrong."""
    wide = any(leaf.dtype.itemsize == 8 for leaf in jax.tree.leaves(inputs))
    if dtype == np.float64 or not wide or is_traced(inputs):
        return
    with jax.ensure_compile_time_eval():
        shifted, offsets = inputs.prepared(dtype, None, True)
        offset = np.abs(mean_offset(offsets, np.ones(1)))
        if not offset.any():
            return
        uniform = np.full(inputs.rows, 1 / inputs.rows[0], dtype)
        spread = np.sqrt(shifted.moments_of_squares(uniform))
    damaged = np.flatnonzero((offset * np.finfo(dtype).eps > 1e-3 * spread) & (spread > 0))
    if len(damaged):
        column = repr(inputs.names[damaged[0]]) if inputs.names else damaged[0]
        raise ValueError(
            f"Column {column} of X lies too far from zero, for its spread, to fit in float32. "
            "Subtract a typical value from it, or turn on jax_enable_x64."
        )


def _precision(features: FeatureMap, *others: Any) -> np.dtype:
    """The features decide. If they are integers, any arrays among the other inputs do."""
    floats = [leaf for leaf in jax.tree.leaves(features) if leaf.dtype.kind in "fV"]
    return float_dtype(
        *floats or [a for a in jax.tree.leaves(others) if isinstance(a, np.ndarray | jax.Array)]
    )


def _assemble(
    features: FeatureMap,
    offsets: Offsets,
    dtype: np.dtype,
    observed: Array | None,
    sample_weight: Any,
    targets: Any,
    prior: Any,
    mask: Array | None,
    l1: Any,
    l2: Any,
) -> Problem:
    shape = (1, *features.rows)[-2:]
    log_prior = _log_prior(prior, mask, shape, dtype)
    if sample_weight is not None:
        sample_weight = non_negative(sample_weight, "sample_weight", dtype)
        check_shape(sample_weight, "sample_weight", shape[:1])
    if observed is not None:
        observed, sample_weight = _observed(observed, sample_weight, log_prior, shape, dtype)
    counts = None if observed is None or observed.ndim == 1 else observed.sum(1)
    if sample_weight is not None:
        counts = sample_weight if counts is None else counts * sample_weight
    if counts is not None and not is_traced(counts) and not counts.any():
        raise ValueError("The counts or sample weights are all zero, so there is no data to fit.")
    constraints = None
    if targets is not None:
        counts = np.ones(shape[0]) if counts is None else counts.astype(float)
        origin = mean_offset(offsets, counts / counts.sum())
        constraints = build_constraints(targets, l1, l2, features, origin, dtype)
    elif observed is not None:
        constraints = build_constraints(None, l1, l2, features, 0, dtype)
    offsets = tuple(offset.astype(dtype, copy=False) for offset in offsets)
    from_data = targets is None and observed is not None
    # Offsets are removed at the targets' own precision. One that was summed in float64 is often
    # off by more than its last digit.
    kinds = {getattr(leaf, "dtype", type(leaf)) for leaf in jax.tree.leaves(targets)}
    eps = np.asarray(2.0**-23 if _FLOAT32 in kinds else 0 if kinds <= _EXACT else 2.0**-47, dtype)
    return Problem(
        features, offsets, log_prior, observed, sample_weight, constraints, eps, from_data, dtype
    )


def _log_prior(
    prior: Any, mask: Array | None, shape: tuple[int, ...], dtype: np.dtype
) -> Array | None:
    if prior is None and mask is None:
        return None
    prior = Logits(np.zeros(shape[1], dtype)) if prior is None else prior
    logits = isinstance(prior, Logits)
    values = numbers(prior.values if logits else prior, "prior")
    check_shape(values, "prior", shape[1:], shape)
    xp = namespace(values, mask)
    values = values.astype(
        np.promote_types(values.dtype, dtype) if values.dtype.kind == "f" else float
    )
    if mask is not None:
        values = xp.where(mask, values, -np.inf if logits else 0)
    if logits:
        values = require(
            values < np.inf, values, "prior", "is NaN or +inf; logits are finite or -inf."
        )
    else:
        values = non_negative(values, "prior", values.dtype)
        values = xp.where(values == 0, -np.inf, xp.log(xp.where(values == 0, 1, values)))
    values = values.reshape(-1, shape[1])
    if xp is np and values.dtype != dtype:
        _refuse_narrowed_logits(values, dtype)
    values = values.astype(dtype)
    return require(
        (values != -np.inf).any(1),
        values.T,
        "context",
        "has no available outcome: its mask or prior is all zero. Leave at least one.",
    ).T


def _refuse_narrowed_logits(logits: np.ndarray, dtype: np.dtype) -> None:
    top = logits == logits.max(1, keepdims=True)
    with np.errstate(all="ignore"):
        near = logits > logits.max(1, keepdims=True) - 30
        errors = np.where(near, logits.astype(dtype) - logits, 0)
        damaged = near & (
            np.abs(errors - np.where(top, errors, -np.inf).max(1, keepdims=True)) > 1e-4
        )
    complaint = f"is too large for {dtype}. Subtract the largest, or turn on jax_enable_x64."
    require(~damaged, logits, "prior", complaint)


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
        "is an unavailable outcome: the mask or the prior rules it out. Correct one of them."
    )
    ignored = False if weight is None else weight == 0
    if observed.ndim == 2:
        observed = non_negative(observed, "observed", dtype)
        if log_prior is not None:
            ok = (((observed == 0) | (log_prior != -np.inf)).T | ignored).T
            observed = require(ok, observed, "observed", unavailable)
        return observed, weight
    ok = (observed >= 0) & (observed < shape[1])
    ok &= observed == xp.floor(observed) if observed.dtype.kind == "f" else True
    require(ok, observed, "observed", f"is not a label in the range 0 to {shape[1] - 1}.")
    labels = observed.astype(np.int32)
    if log_prior is not None:
        chosen = xp.take_along_axis(xp.broadcast_to(log_prior, shape), labels[:, None], 1)[:, 0]
        available = (chosen != -np.inf) | ignored
        require(available, labels, "observed", unavailable)
        ok = ok & available
    if is_traced(ok):
        weight = require(ok, np.ones(shape[0], dtype) if weight is None else weight, "", "")
    return labels, weight
