"""Columns of categories, as users hold them, become integer codes here."""

import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxent._arrays import as_array, is_sparse, is_traced
from jaxent.information._engine import BLOCK

Locate = Callable[[int], str]  # names the entry at a flat position, for messages

LONG = 2**13  # from this many samples, a NumPy call for each column costs little


def as_categories(data: Any) -> Any:
    """An array in which distinct values stay distinct. pandas and sparse data stay as they are."""
    if hasattr(getattr(data, "dtype", None), "categories"):
        return getattr(data, "array", data)
    if hasattr(data, "iloc") and data.ndim == 2 or is_sparse(data) and data.ndim == 2:
        return data
    if np.ma.is_masked(data):
        return np.where(data.mask, None, data.data)
    array = as_array(data)
    if is_traced(array):
        return array
    if isinstance(data, list | tuple) and array.dtype.kind in "fSU":
        return np.array(data, object)  # NumPy would round large ids, and spell NaN as a string
    return np.asarray(array)


def encode(values: Any, locate: Locate) -> tuple[np.ndarray, np.ndarray]:
    """Codes in the shape of `values`, and the sorted levels they index, which may have spares."""
    if hasattr(values, "categories"):
        _refuse(values.codes < 0, values, locate)
        ranks, levels = _encode_objects(np.asarray(values.categories))
        return ranks[values.codes], levels
    if values.dtype.kind in "OT":
        try:
            codes, levels = _encode_objects(values)
        except TypeError as error:
            raise ValueError(f"The categories at {locate(0)} cannot be sorted: {error}") from None
        wrong = np.array([_is_missing(level) or _is_fractional(level) for level in levels], bool)
        _refuse(wrong[codes], values, locate)
        return codes, levels
    if values.dtype.kind in "fV":  # bfloat16 is kind V
        _refuse(~np.isfinite(values) | (values != np.floor(values)), values, locate)
    elif values.dtype.kind in "mMc":
        _refuse((values != values) | (values.dtype.kind == "c"), values, locate)
    elif values.dtype.kind in "biu":
        integers = values.view(np.uint8) if values.dtype == bool else values
        lowest = integers.min()
        span = int(integers.max()) - int(lowest) + 1
        if span <= values.size:  # no need to sort
            codes = (integers - lowest).view(f"u{values.itemsize}")  # undoes any wrapping round
            return codes, (np.arange(span).astype(lowest.dtype) + lowest).astype(values.dtype)
    levels, codes = np.unique(values, return_inverse=True)
    return codes.reshape(values.shape), levels


def _encode_objects(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hashing is several times faster than sorting Python objects, and allows mixed types."""
    items = values.ravel().tolist()

    def order(item: Any) -> tuple[str, Any]:
        if _is_missing(item):
            return "?", 0
        is_number = isinstance(item, numbers.Real | np.bool_)
        return "" if is_number else type(item).__name__.strip("_"), item

    ranks = {item: rank for rank, item in enumerate(sorted(set(items), key=order))}
    codes = np.fromiter(map(ranks.__getitem__, items), np.intp, len(items))
    return codes.reshape(values.shape), np.fromiter(ranks, values.dtype, len(ranks))


def _is_missing(item: Any) -> bool:
    same = item == item  # pandas' NA answers with itself
    return item is None or not (isinstance(same, bool | np.bool_) and same)


def _is_fractional(item: Any) -> bool:
    return isinstance(item, numbers.Number) and item % 1 != 0  # type: ignore[operator]


def _refuse(wrong: np.ndarray, values: Any, locate: Locate) -> None:
    if not wrong.any():
        return
    position = int(wrong.argmax())
    value = values.ravel()[position]
    if _is_missing(value) or value in (np.inf, -np.inf):
        advice = "Drop missing (NaN) and non-finite values, or give them a category of their own."
    else:
        advice = "Bin continuous values first, for example with numpy.digitize or pandas.qcut."
    raise ValueError(f"{locate(position)} is {value}, which is not a category. {advice}")


def compact(codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Renumber codes below `size` without gaps. Also gives the old code of each new one."""
    if size > 4 * codes.size:
        return np.unique(codes, return_inverse=True)[::-1]
    used = np.zeros(size, bool)
    used[codes] = True
    return (codes if used.all() else (np.cumsum(used) - 1)[codes]), np.flatnonzero(used)


def encode_column(values: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes of one column, and the sorted levels that occur in it."""
    codes, levels = encode(values, lambda row: f"{name}[{row}]")
    codes, used = compact(codes.astype(np.intp, copy=False), len(levels))
    return codes, levels[used]


def encode_columns(X: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Codes [columns, N] for successive groups of the columns of X, each with a bound on them."""
    n_samples, n_columns = X.shape
    if not n_columns:
        return
    if hasattr(X, "iloc"):
        if len(set(X.dtypes)) > 1 or not isinstance(X.dtypes.iloc[0], np.dtype):
            for name, column in X.items():
                codes, levels = encode(as_categories(column), partial(_entry, [name], n_samples))
                yield codes[None], len(levels)
            return
        names, X = list(X.columns), X.to_numpy()
    else:
        names = list(range(n_columns))
    columns, width = _transpose(X), max(1, BLOCK // 2 // n_samples)
    if columns.itemsize == 1 and n_samples >= LONG:  # few categories: these are counted together
        width = max(4, 8 * BLOCK // n_samples)
    for start in range(0, n_columns, width):
        group = slice(start, start + width)
        codes, levels = encode(columns[group], partial(_entry, names[group], n_samples))
        yield codes, len(levels)


def _entry(names: list[Any], n_samples: int, position: int) -> str:
    column, row = divmod(position, n_samples)
    return f"X[{row}, {names[column]!r}]"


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
