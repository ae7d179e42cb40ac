"""The columns of a table of samples as codes, in groups that are counted together."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxent.information._engine import BLOCK
from jaxent.inputs import frames
from jaxent.inputs.categories import encode
from jaxent.inputs.keys import key

LONG = 2**13  # from this many samples, a NumPy call for each column costs little


def encode_columns(X: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Codes [columns, N] for successive groups of the columns of X, each with a bound on them."""
    n_samples, n_columns = X.shape
    if not n_columns:
        return
    names = list(frames.headers(X) if frames.is_frame(X) else range(n_columns))
    X = np.asarray(X) if not frames.is_frame(X) or frames.is_one_block(X) else X
    if frames.is_frame(X) or X.dtype == object:  # each column has a type of its own
        for name, column in zip(
            names, frames.columns(X) if frames.is_frame(X) else X.T, strict=True
        ):
            codes, levels = encode(column, partial(_entry, [name], n_samples))
            yield codes[None], len(levels)
        return
    columns, width = _transpose(X), max(1, BLOCK // 2 // n_samples)
    if columns.itemsize == 1 and n_samples >= LONG:  # few categories: these are counted together
        width = max(4, 8 * BLOCK // n_samples)
    for start in range(0, n_columns, width):
        group = slice(start, start + width)
        codes, levels = encode(columns[group], partial(_entry, names[group], n_samples))
        yield codes, len(levels)


def _entry(names: list[Any], n_samples: int, position: int) -> str:
    column, row = divmod(position, n_samples)
    return f"X[{row}, {key(names[column])!r}]"


def _transpose(X: np.ndarray) -> np.ndarray:
    """X.T, in the fewest bytes that hold it: the rest of the work is bound by memory traffic."""
    if X.dtype.kind not in "biuf":
        return X.T
    height = max(16, BLOCK // 4 // X.shape[1]) if X.flags.c_contiguous else BLOCK // 4
    for dtype in (np.int8, np.int16, np.int32):
        columns = np.empty(X.shape[::-1], dtype)
        for start in range(0, len(X), height):
            rows = X[start : start + height]
            with np.errstate(invalid="ignore"):
                narrowed = rows.astype(dtype)
            # Integers usually count from 0, which one reduction confirms.
            fits = rows.dtype == np.int64 and rows.view(np.uint64).max() <= np.iinfo(dtype).max
            if not (fits or np.array_equal(narrowed, rows)):
                break
            columns[:, start : start + height] = narrowed.T
        else:
            return columns
    return X.T
