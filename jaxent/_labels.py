"""Class labels and category levels as integer codes."""

from typing import Any

import numpy as np

from jaxent._arrays import Array, as_array, is_traced
from jaxent._checks import require


def as_labels(data: Any) -> Array:
    """`as_array`, except that a NaN or a number in a list of strings does not become a string."""
    labels = as_array(data)
    return (
        np.array(data, object)
        if labels.dtype.kind == "U" and isinstance(data, list | tuple)
        else labels
    )


def _checked(labels: Array, name: str) -> np.ndarray:
    if is_traced(labels):
        raise ValueError(
            f"{name} is traced, so its levels cannot be found. Pass integer codes and their "
            "number (n_classes= or levels=)."
        )
    labels = np.asarray(labels)
    missing = "is missing (NaN or None). Drop the row, or give it a level of its own."
    if labels.dtype == object:
        present = [isinstance(v, str) or (np.isscalar(v) and v == v) for v in labels.ravel()]
        require(np.reshape(present, labels.shape), labels, name, missing)
        if len({isinstance(v, str) for v in labels.ravel()}) > 1:
            raise ValueError(f"{name} mixes strings and numbers. Give every label the same type.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        require(np.isfinite(labels), labels, name, missing)
        require(labels % 1 == 0, labels, name, "is fractional, so not a label. Bin it first.")
    return labels


def sorted_levels(labels: Array, name: str) -> np.ndarray:
    return np.unique(_checked(labels, name))


def encode(labels: Array, levels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The position of each label among `levels`, and whether it is there at all."""
    labels = _checked(labels, name)
    order = np.argsort(levels)
    codes = order[np.searchsorted(levels, labels, sorter=order).clip(max=len(levels) - 1)]
    return codes.astype(np.int32), levels[codes] == labels
