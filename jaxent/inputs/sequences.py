"""What says how tokens form sequences, and which labels they may have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxent._arrays import Array, is_traced
from jaxent.inputs.arrays import as_array, numbers
from jaxent.inputs.checks import check_shape, is_code, require
from jaxent.inputs.keys import keys
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.matching import Axis, require_rows


def count_tokens(inputs: Any, name: str) -> int:
    """The rows of a feature map, which must not be a padded batch."""
    if len(inputs.rows) != 1:
        raise ValueError(
            f"{name} has shape {(*inputs.rows, inputs.size)}, but must be [tokens, d]. Put the "
            f"sequences end to end: {name}[numpy.arange({name}.shape[1]) < lengths[:, None]]."
        )
    return inputs.rows[0]


def read_lengths(data: Any, tokens: int, of: str) -> np.ndarray:
    if is_traced(data):
        raise ValueError(
            "lengths is traced, but it decides the shapes of arrays. Close over it, or make it a "
            "static argument."
        )
    lengths = np.atleast_1d(numbers(data, "lengths"))
    if lengths.ndim != 1 or not len(lengths):
        raise ValueError(f"lengths must hold a number for each sequence, but is {lengths.shape}.")
    require(is_code(lengths, 2**31 - 1), lengths, "lengths", "= {} is not a number of tokens.")
    lengths = lengths.astype(np.int64)
    if lengths.sum() != tokens:
        raise ValueError(f"lengths add up to {lengths.sum()}, but {of} has {tokens} tokens.")
    return lengths


def read_flags(
    data: Any, name: str, shape: tuple[int, int], rows: Labels | None, columns: Labels | None
) -> Array:
    """A table of booleans, all true by default. A frame is matched by label."""
    if data is None:
        return np.ones(shape, bool)
    flags = numbers(data, name)
    if flags.ndim == 2:
        flags = Axis("the labels", columns).arrange(flags, columns_of(data, name), name)
        if rows is not None:
            flags = Axis(f"its rows, {rows}", rows).arrange(flags, index_of(data), name, 0)
    check_shape(flags, name, shape)
    require((flags == 0) | (flags == 1), flags, name, "is {}, but must be true or false.")
    return flags == 1


def read_fixed(data: Any, classes: Sequence, count: int, index: Array) -> Array | None:
    """`[count, K]`: which labels each row may have, given one for some of the rows.

    `index` is the checksum of the rows' labels.
    """
    if data is None:
        return None
    if isinstance(data, Mapping):
        if (stray := next((t for t in data if t not in range(count)), None)) is not None:
            raise ValueError(f"fixed has the key {stray!r}, which is no position below {count}.")
        data = [data.get(t) for t in range(count)]
    same = require_rows(np.zeros(()), index_of(data), index, "fixed") == 0  # or none is allowed
    if is_traced(data):
        labels = as_array(data)
        check_shape(labels, "fixed", (count,))
        if not set(map(type, classes)) <= {int, float}:
            raise ValueError(f"fixed is traced, so it cannot hold labels such as {classes[0]!r}.")
        free = (labels != labels) | ((labels == -1) & (-1 not in classes))
        return same & (free[:, None] | (labels[:, None] == np.array(classes)))
    given = np.fromiter(data, object) if isinstance(data, list | tuple) else as_array(data)
    check_shape(given, "fixed", (count,))
    places = {-1: -1, None: -1} | {label: k for k, label in enumerate(classes)}
    labels = keys(np.asarray(given))
    if (t := next((t for t, x in enumerate(labels) if x not in places), None)) is not None:
        raise ValueError(
            f"fixed[{t}] is {labels[t]!r}, which is not among the labels {Labels(tuple(classes))}. "
            "Give None where a label is free."
        )
    codes = np.array([places[label] for label in labels], int)[:, None]
    return same & ((codes < 0) | (codes == np.arange(len(classes))))
