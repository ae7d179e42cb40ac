"""Multinomial logistic regression."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent._float64 import remainder
from jaxent.constructors.assembly import Data, assemble, precision
from jaxent.constructors.candidates import Candidates
from jaxent.constructors.targets import Goals, arranged_targets
from jaxent.features.base import FeatureMap
from jaxent.features.combined import as_map, cross
from jaxent.features.crossed import Crossed
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs import frames
from jaxent.inputs.arrays import as_array, is_sparse, numbers
from jaxent.inputs.categories import as_categories, encode_in_order, shape_of
from jaxent.inputs.checks import check_shape, reworded
from jaxent.inputs.keys import key, keys
from jaxent.inputs.labels import Labels, columns_of
from jaxent.inputs.matching import row_index
from jaxent.placement import on_automatic_axes
from jaxent.table_problem import TableProblem, mean_offset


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
) -> TableProblem:
    """Multinomial logistic regression: P(y|x) ∝ exp(x·W[:-1, y] + W[-1, y]).

    The weights have shape `[d + 1, K]`, with the intercept last. The classes, `problem.classes`,
    are sorted, unless `y` is an ordered categorical or a frame with a column for each.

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
    >>> print(jaxent.predict(jaxent.solve(problem), problem, [[4]]).round(2))
    [[0.13 0.87]]
    """
    observed, classes = read_classes(y, n_classes, "classification_problem")
    with reworded("^(features|dicts)", "X"):
        inputs = as_map(X)
    features = cross(inputs, len(classes), intercept, _reference(reference_class, classes, y))
    features = dataclasses.replace(features, classes=tuple(classes))
    if observed is not None:
        check_shape(observed, "y", features.rows[:1], features.rows)
    candidates, order = Candidates(features, "X"), FeatureOrder(features)
    candidates.indexes["y"] = row_index(y, "y")
    data = candidates.read(Data(None, sample_weight, None, prior))._replace(observed=observed)
    targets = arranged_targets(targets, order)
    dtype = precision(features, targets, data.prior)
    l1, l1_spares = _penalty(l1, "l1", features, order)
    l2, l2_spares = _penalty(l2, "l2", features, order)
    # A free intercept absorbs any offset of the inputs.
    anchor = intercept and targets is None and l1_spares and l2_spares
    with reworded("^features", "X"):
        prepared, shifts = inputs.prepared(dtype, None, anchor)
    _refuse_narrowed_offsets(inputs, dtype)
    features = dataclasses.replace(
        features,
        inputs=prepared,
        unit=np.ones((), dtype) if intercept else None,
        anchor_parts=_parts(mean_offset(shifts, np.ones(1)), dtype) if anchor else None,
    )
    offsets = (np.zeros((1, features.size), dtype),)
    with reworded("^observed", "y"):
        return assemble(features, offsets, dtype, data, Goals(targets, l1, l2))


def _parts(anchor: Array, dtype: np.dtype) -> Array:
    rounded, lost = anchor.astype(dtype), remainder(anchor, dtype)
    return rounded[None] if lost is None else np.stack([rounded, lost])


def read_classes(y: Any, n_classes: int | None, caller: str) -> tuple[Array | None, Sequence]:
    """Labels as indices, or soft labels; and the classes."""
    if y is None:
        if n_classes is None:
            raise ValueError(f"Without y, {caller} needs n_classes.")
        return None, range(n_classes)
    labels = y if frames.is_frame(y) or is_sparse(y) else as_categories(y)
    if shape_of(labels)[1:] == (1,):
        y = labels = frames.columns(y)[0] if frames.is_frame(y) else as_array(labels)[:, 0]
    if len(shape_of(labels)) == 2:
        soft, headers = numbers(y, "y"), columns_of(y, "y")
        if headers is None or n_classes not in (None, len(headers)):
            return soft, range(n_classes or soft.shape[1])
        return soft, headers.keys
    if n_classes is not None and (indices := _as_numbers(y)) is not None:
        return indices, range(n_classes)
    codes, levels = encode_in_order(labels, "y")
    if n_classes not in (None, len(levels)):
        raise ValueError(f"y holds {len(levels)} distinct labels, but n_classes is {n_classes}.")
    return codes, keys(levels)


def _as_numbers(y: Any) -> Array | None:
    array = as_array(y)
    array = np.array(array.tolist()) if array.dtype == object else array
    return numbers(array, "y") if array.dtype.kind in "biufV" else None


def _reference(label: Any, classes: Sequence, y: Any) -> int | None:
    if label is None:
        return None
    label = key(label.item() if getattr(label, "dtype", None) in (int, np.int32) else label)
    if label in classes:
        return classes.index(label)
    by_position = frames.is_frame(y) and y.shape[1] > 1 and all(type(c) is str for c in classes)
    if by_position and label in range(len(classes)):
        return label
    raise ValueError(f"reference_class {label!r} is not one of the classes {Labels(classes)}.")


def _penalty(
    penalty: Any, name: str, features: Crossed, order: FeatureOrder
) -> tuple[Array | None, bool]:
    """A penalty for each weight, and whether the intercept is sure to be spared."""
    if penalty is None:
        return None, True
    penalty = numbers(order.arrange(penalty, name, by_input=True), name)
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
