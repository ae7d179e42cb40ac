"""Columns of categories, as users hold them, become integer codes here."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxent._arrays import is_traced
from jaxent.inputs import frames, keys
from jaxent.inputs.arrays import as_array
from jaxent.inputs.checks import entry
from jaxent.inputs.keys import is_missing

Locate = Callable[[int], str]  # names the entry at a flat position, for messages


def as_categories(data: Any) -> Any:
    """An array in which distinct values stay distinct. A column of a frame stays as it is."""
    if frames.is_series(data) or hasattr(data, "factorize"):
        return data
    if np.ma.is_masked(data):
        return np.where(data.mask, None, data.data)
    array = as_array(data)
    if isinstance(data, list | tuple) and array.dtype.kind in "fSU" and not is_traced(array):
        return np.array(data, object)  # NumPy would round large ids, and spell NaN as a string
    return array


def shape_of(values: Any) -> tuple[int, ...]:
    return values.shape if hasattr(values, "shape") else (len(values),)


def encode(values: Any, locate: Locate) -> tuple[np.ndarray, np.ndarray]:
    """Codes in the shape of `values`, and the levels they index, which may have spares.

    The levels are sorted, unless `values` is an ordered categorical.
    """
    if (factor := frames.as_factor(values)) is not None:
        if (missing := factor.codes < 0).any():
            raise _not_a_category(locate(int(missing.argmax())), None)
        if factor.ordered:
            return factor.codes, factor.levels
        ranks, levels = _sort_objects(factor.levels, locate)
        codes = ranks[factor.codes]
        return (codes, levels) if factor.declared else _checked(codes, levels, locate)
    values = np.asarray(as_array(values))
    if values.dtype.kind in "OT":
        return _checked(*_sort_objects(values, locate), locate)
    if values.dtype.kind in "fV":  # bfloat16 is kind V
        _refuse(~np.isfinite(values) | (values != np.floor(values)), values, locate)
    elif values.dtype.kind in "mMc":
        _refuse((values != values) | (values.dtype.kind == "c"), values, locate)
    elif values.dtype.kind in "biu" and values.dtype.isnative:
        integers = values.view(np.uint8) if values.dtype == bool else values
        lowest = integers.min()
        span = int(integers.max()) - int(lowest) + 1
        if span <= values.size:  # no need to sort
            codes = (integers - lowest).view(f"u{values.itemsize}")  # undoes any wrapping round
            return codes, (np.arange(span).astype(lowest.dtype) + lowest).astype(values.dtype)
    levels, codes = np.unique(values, return_inverse=True)
    return codes.reshape(values.shape), levels


def _sort_objects(values: np.ndarray, locate: Locate) -> tuple[np.ndarray, np.ndarray]:
    """Hashing is several times faster than sorting Python objects, and allows mixed types."""
    items = list(values) if values.dtype.kind in "mM" else values.ravel().tolist()

    def order(item: Any) -> tuple[str, Any]:
        return ("~", 0) if is_missing(item) else (keys.kind(item), item)

    try:
        ranks = {item: rank for rank, item in enumerate(sorted(set(items), key=order))}
    except TypeError as error:
        raise ValueError(f"The categories at {locate(0)} cannot be sorted: {error}") from None
    codes = np.fromiter(map(ranks.__getitem__, items), np.intp, len(items))
    return codes.reshape(values.shape), np.fromiter(ranks, values.dtype, len(ranks))


def _checked(
    codes: np.ndarray, levels: np.ndarray, locate: Locate
) -> tuple[np.ndarray, np.ndarray]:
    wrong = np.array([is_missing(level) or is_fractional(level) for level in levels], bool)
    if wrong.any():
        _refuse(wrong[codes], levels[codes], locate)
    if clash := keys.look_alikes(levels.tolist()):
        position = int(np.argmax(codes == levels.tolist().index(clash[1])))
        raise ValueError(
            f"{locate(position)} is {clash[1]!r}, but the column holds {clash[0]!r} too. Give "
            "every label the same type."
        )
    return codes, levels


def is_fractional(item: Any) -> bool:
    return isinstance(item, numbers.Number) and keys.kind(item) == "number" and item % 1 != 0  # type: ignore[operator]


def _refuse(wrong: np.ndarray, values: np.ndarray, locate: Locate) -> None:
    if wrong.any():
        position = int(wrong.argmax())
        raise _not_a_category(locate(position), values.ravel()[position])


def _not_a_category(place: str, value: Any) -> ValueError:
    if is_missing(value) or value in (np.inf, -np.inf):
        return ValueError(
            f"{place} is {'missing' if is_missing(value) else value}, so not a category. Drop "
            "missing (NaN) and non-finite values, or give them a category of their own."
        )
    return ValueError(
        f"{place} is {value}, which is fractional and so not a category. Bin continuous values "
        "first, for example with numpy.digitize or pandas.qcut."
    )


def compact(codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Renumber codes below `size` without gaps. Also gives the old code of each new one."""
    if size > 4 * codes.size:
        return np.unique(codes, return_inverse=True)[::-1]
    used = np.zeros(size, bool)
    used[codes] = True
    return (codes if used.all() else (np.cumsum(used) - 1)[codes]), np.flatnonzero(used)


def encode_column(values: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes of one column, and the levels that occur in it."""
    if is_traced(values):
        raise ValueError(
            f"{name} is traced, so its levels cannot be found. Pass integer codes and their "
            "number (n_classes= or levels=)."
        )
    shape = shape_of(values)
    if 0 in shape:
        raise ValueError(f"{name} is empty: it has shape {shape}.")
    codes, levels = encode(
        values, lambda i: entry(name, np.unravel_index(i, shape), frames.headers(values))
    )
    codes, used = compact(codes.astype(np.intp, copy=False), len(levels))
    return codes, levels[used]


def encode_in_order(values: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """`encode_column`, for levels that get weights: their order must mean something."""
    codes, levels = encode_column(values, name)
    if levels.dtype != object:
        return codes, levels
    found = keys.kinds(levels)
    if len(found) > 1 and not getattr(frames.as_factor(values), "ordered", False):
        headers = frames.headers(values)
        place = name if headers is None else f"column {headers[0]!r}"
        raise ValueError(
            f"{place} mixes {'s and '.join(found)}s, such as {list(found.values())}. Give every "
            "label the same type."
        )
    return codes, np.array(levels.tolist()) if set(map(type, levels)) in ({str}, {int}) else levels


def look_up(seen: Sequence[Any], known: Sequence[Any], name: str) -> np.ndarray:
    """The place of each level that was seen among the known ones, or −1 if it is new."""
    places = {level: place for place, level in enumerate(known)}
    if len(places) < len(known):
        raise ValueError(f"The levels of {name} repeat one. Give each level once.")
    found = np.array([places.get(level, -1) for level in seen], int)
    if (found < 0).any():
        keys.refuse_incomparable(seen, known, (name, "its known levels"))
    return found
