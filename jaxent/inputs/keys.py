"""When two labels are the same label, whichever library made them."""

import datetime
import itertools
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np


def is_missing(item: Any) -> bool:
    """None, NaN, NaT or pandas' NA, which answers a comparison with itself."""
    same = item == item
    return item is None or not (isinstance(same, bool | np.bool_) and same)


def key(label: Any) -> Any:
    """A plain Python value that is equal, and hashes alike, for every form of a label."""
    if type(label) in (str, int):
        return label
    if isinstance(label, tuple):
        return key(label[0]) if len(label) == 1 else tuple(map(key, label))
    if is_missing(label):
        return None
    if isinstance(label, np.datetime64 | np.timedelta64):
        # `item` would give nanoseconds as an integer.
        coarse = label.astype(f"{label.dtype.kind}8[us]")
        label = coarse.item() if coarse == label else label
    elif isinstance(label, np.float32 | np.float16):
        label = float(str(label))  # so that 0.1 is one label at any precision
    elif isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, datetime.datetime):
        midnight = datetime.datetime(label.year, label.month, label.day)
        return label.date() if label == midnight else label
    return label


def keys(labels: Any) -> Sequence[Any]:
    if isinstance(labels, range):
        return labels
    dtype = getattr(labels, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuU":
        return tuple(labels.tolist())
    return tuple(map(key, np.asarray(labels) if dtype in (np.float32, np.float16) else labels))


def with_axis_names(names: Sequence[Any], cell: tuple) -> Any:
    """A key for a cell of a table that is the same in whatever order the axes come."""
    return key(tuple(sorted(zip(names, cell, strict=True), key=lambda pair: str(pair[0]))))


def kind(label: Any) -> str:
    """Labels of different kinds are never equal. 1, 1.0 and True are of one kind."""
    if isinstance(label, str):
        return "string"
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return "duration"
    if isinstance(label, numbers.Number | np.bool_):
        return "number"
    if isinstance(label, tuple):
        return f"({', '.join(map(kind, label))})"
    if isinstance(label, datetime.date | np.datetime64):
        return "date" if getattr(label, "tzinfo", None) is None else "date with a time zone"
    name = type(label).__name__.strip("_")
    return f"{name}[{label.freqstr}]" if hasattr(label, "freqstr") else name


def kinds(labels: Iterable[Any]) -> dict[str, Any]:
    """An example of each kind."""
    return {kind(label): label for label in labels if label is not None}


def look_alikes(labels: Collection[Any]) -> tuple[Any, Any] | None:
    """Two labels, such as 1 and "1", that are surely one label held in two types."""
    others = [label for label in labels if not isinstance(label, str) and label is not None]
    if len(others) in (0, len(labels)):
        return None
    strings = {label for label in labels if isinstance(label, str)}
    return next(((label, str(label)) for label in others if str(label) in strings), None)


def refuse_incomparable(
    first: Collection[Any], second: Collection[Any], names: tuple[str, str]
) -> None:
    """Raise if labels fail to match because of how they are held, and not what they mean."""
    ours, theirs = kinds(first), kinds(second)
    clash: tuple[Any, Any] | None
    if ours and theirs and not ours.keys() & theirs.keys():
        clash = next(iter(ours.values())), next(iter(theirs.values()))
    else:
        clash = look_alikes({*first, *second})
    if clash:
        a, b = (f"{label!r} ({kind(label)})" for label in clash)
        raise ValueError(
            f"{names[0]} and {names[1]} have labels of different types, such as {a} and {b}. "
            "Convert one of them with astype, or pass plain arrays to go by position."
        )
    if len(ours.keys() | theirs.keys()) == 1 and ours and theirs and min(ours).startswith("("):
        sides = (zip(*filter(None, labels), strict=True) for labels in (first, second))
        for level, other in zip(*sides, strict=True):
            refuse_incomparable(set(level), set(other), names)
    if "Interval" in ours and "Interval" in theirs:
        bins = sorted(label for label in {*first, *second} if kind(label) == "Interval")
        if not (set(bins) <= set(first) or set(bins) <= set(second)):
            for a, b in itertools.pairwise(bins):
                if a.overlaps(b):
                    raise ValueError(
                        f"{names[0]} and {names[1]} were cut into different bins: {a} overlaps "
                        f"{b}. Cut both at the same edges."
                    )
