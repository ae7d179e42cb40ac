"""Frames and series of any library that narwhals reads: pandas, polars, pyarrow and others."""

from collections import namedtuple
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

# Asking narwhals takes as long as a small measure, so the common types are ruled out first.
_PLAIN = (np.ndarray, list, tuple, int, float, type(None), dict, jax.Array)


def is_frame(data: Any) -> bool:
    return not isinstance(data, _PLAIN) and nw.dependencies.is_into_dataframe(data)


def is_series(data: Any) -> bool:
    return not isinstance(data, _PLAIN) and nw.dependencies.is_into_series(data)


def index(data: Any) -> Any:
    """The row labels. Only pandas and its imitators have them."""
    if isinstance(data, _PLAIN):
        return None
    is_pandas = nw.dependencies.is_pandas_like_series, nw.dependencies.is_pandas_like_dataframe
    return data.index if any(test(data) for test in is_pandas) else None


def headers(data: Any) -> Any:
    """The columns' labels, or the name of a series if it has one."""
    if is_frame(data):
        return nw.from_native(data).columns if index(data) is None else data.columns
    name = getattr(data, "name", None) if is_series(data) else None
    return None if name is None or name == "" else [name]


def select(frame: Any, positions: np.ndarray) -> Any:
    # Narwhals refuses the repeated headers that pandas allows.
    if index(frame) is not None:
        return frame.iloc[:, positions]
    return nw.from_native(frame)[:, positions.tolist()].to_native()


def columns(frame: Any) -> list[Any]:
    if index(frame) is not None:
        return [column for _, column in frame.items()]
    return list(nw.from_native(frame).iter_columns())  # pyarrow's own would have no names


def rows(frame: Any) -> Any:
    """The rows, as named tuples."""
    if index(frame) is not None:
        return frame.itertuples(index=False)
    frame = nw.from_native(frame)
    row: Any = namedtuple("Row", frame.columns, rename=True)  # type: ignore[misc]
    return map(row._make, frame.iter_rows())


def is_one_block(frame: Any) -> bool:
    """Whether every column has the same NumPy type, so that pandas can give them with no copy."""
    types = set() if index(frame) is None else set(frame.dtypes.tolist())
    return len(types) == 1 and isinstance(types.pop(), np.dtype)


def has_sparse_columns(frame: Any) -> bool:
    return index(frame) is not None and any(hasattr(x, "fill_value") for x in set(frame.dtypes))


def to_numpy(series: Any) -> np.ndarray:
    """A nullable or Arrow type becomes NumPy's own, and a missing number NaN."""
    if isinstance(getattr(series, "dtype", None), np.dtype):
        return np.asarray(series)
    series = nw.from_native(series, series_only=True)
    # The direct conversion drops a time zone, and fills the nulls of an Arrow dictionary.
    zoned = getattr(series.dtype, "time_zone", None)
    if zoned or (series.dtype == nw.Categorical and series.null_count()):
        return np.array(series.to_list(), object)
    return series.to_numpy()


class Factor(NamedTuple):
    """A column that its library has already coded. A missing value has the code −1.

    Attributes:
        declared: Whether its type is categorical, so that even a fraction is a category.
        ordered: Whether `levels` are in an order that means something.
    """

    codes: np.ndarray
    levels: np.ndarray
    declared: bool
    ordered: bool


def as_factor(column: Any) -> Factor | None:
    """Categoricals, bins, periods and Arrow strings, without a Python object for each row."""
    dtype = getattr(column, "dtype", None)
    if hasattr(column, "factorize"):
        if isinstance(dtype, np.dtype) or column.dtype.kind in "biuf":
            return None
        array = getattr(column, "array", column)
        coded = hasattr(array, "categories")
        codes, levels = (array.codes, array.categories) if coded else array.factorize()
        ordered = getattr(getattr(dtype, "pyarrow_dtype", dtype), "ordered", None)
        return Factor(codes, np.asarray(levels), ordered is not None, bool(ordered))
    series = nw.from_native(column, series_only=True) if is_series(column) else None
    if series is None or not nw.is_ordered_categorical(series):
        return None
    levels = series.cat.get_categories().to_numpy()
    ranks = {level: rank for rank, level in enumerate(levels.tolist())}
    return Factor(np.array([ranks.get(x, -1) for x in series.to_list()], int), levels, True, True)
