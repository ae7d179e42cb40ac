"""Two labelled distributions are compared on the union of their labels."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxent._arrays import Logits
from jaxent.information._exact import Given, values_of
from jaxent.inputs.frames import is_frame
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.limits import MAX_HOST_CELLS, check_size
from jaxent.inputs.matching import Axis, same_rows, take, union

_TALLIES = ("count", "proportion")


def on_common_outcomes(
    operands: Mapping[str, Any], givens: list[Given], axis: Any, pairwise: bool
) -> list[Given]:
    """`givens`, the arrays of the operands, with the same label in the same place.

    An outcome that one operand lacks has no mass there. Members of a batch are never made up.
    """
    labelled = [_labels(data, name) for name, data in operands.items()]
    if any(labelled) and np.ndim(axis) == 0 and axis in (-1, None):
        for name, labels in zip(operands, labelled, strict=True):
            _refuse_tally(labels.get(-1), operands[name], name)
    if len(givens) == 1 or not any(labelled):
        return givens
    (p, q), (of_p, of_q) = operands, labelled
    _refuse_transposed(of_p, of_q, p, q)
    rank = max(values_of(given).ndim for given in givens)
    outcomes = range(-rank, 0) if axis is None else np.atleast_1d(axis) % rank - rank
    for along in sorted({*of_p, *of_q}):
        first, second = of_p.get(along), of_q.get(along)
        if along in outcomes:
            places = union(first, second, (p, q))
        elif pairwise or first is None or second is None or 1 in (len(first), len(second)):
            continue
        elif along == -1:
            places = None, Axis(p, first).places(second, q)
        else:
            same_rows({p: first, q: second})
            continue
        givens = [_taken(*each, along) for each in zip(givens, places, operands, strict=True)]
    return givens


def _labels(data: Any, name: str) -> dict[int, Labels]:
    """By axis, counted from the end."""
    if isinstance(data, np.ndarray):
        return {}
    index, columns = index_of(data), columns_of(data, name)
    found = {-1: index} if columns is None else {-1: columns, -2: index}
    return {axis: labels for axis, labels in found.items() if labels is not None}


def _refuse_tally(columns: Labels | None, data: Any, name: str) -> None:
    """polars' `value_counts` holds the labels in a column, where they would be read as mass."""
    if columns and len(columns) == 2 and is_frame(data) and columns.keys[1] in _TALLIES:
        raise ValueError(
            f"{name} has the columns {columns}, so it looks like the result of value_counts. Pass "
            "a dict from each label to its count, such as dict(frame.iter_rows())."
        )


def _refuse_transposed(of_p: dict[int, Labels], of_q: dict[int, Labels], p: str, q: str) -> None:
    ours, theirs = ([axes[axis].axis_names for axis in sorted(axes)] for axes in (of_p, of_q))
    if ours != theirs and ours == theirs[::-1] and [None] not in ours:
        raise ValueError(f"The rows of {p} are the columns of {q}, {ours[0]}. Transpose one.")


def _taken(given: Given, places: np.ndarray | None, name: str, axis: int) -> Given:
    if places is None:
        return given
    values, shape = values_of(given), list(values_of(given).shape)
    shape[axis] = len(places)
    advice = "Pass the rows in blocks."
    check_size(
        tuple(shape), f"{name}, with the labels of both,", advice, MAX_HOST_CELLS, values.size
    )
    fill = -np.inf if isinstance(given, Logits) else 0
    return jax.tree.map(lambda x: take(x, places, axis, fill), given)
