"""What says how tokens form sequences, and which labels they may have."""

from typing import Any

import numpy as np

from jaxent._arrays import Array, is_traced
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, is_code, require
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.matching import Axis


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
