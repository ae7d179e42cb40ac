"""Samples of spins or of aligned sequences, as the number of each site's state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent.inputs import frames
from jaxent.inputs.arrays import as_array, as_real
from jaxent.inputs.checks import is_code, require
from jaxent.inputs.keys import keys
from jaxent.inputs.labels import Labels, columns_of, index_of

_CODINGS = {"±1": (-1, 1), "+-1": (-1, 1), "0/1": (0, 1)}


class Sites(NamedTuple):
    """Samples `[N, sites]`.

    Attributes:
        valid: If the samples are traced, whether each holds only states.
        given: The numbers as they were read, whose type says the precision.
    """

    codes: Array
    states: tuple
    labels: Labels | None
    rows: Labels | None
    valid: Array
    given: Array


def read_coding(coding: Any) -> tuple[int, int]:
    found: Any = (
        _CODINGS.get(coding) if isinstance(coding, str) else tuple(np.sort(np.ravel(coding)))
    )
    if found not in _CODINGS.values():
        raise ValueError(f"coding must be '±1' or (-1, 1), or '0/1' or (0, 1), not {coding!r}.")
    return int(found[0]), 1


def _check_table(values: Array, name: str) -> None:
    if values.ndim != 2 or not values.size:
        raise ValueError(f"{name} must be [samples, sites], but has shape {values.shape}.")


def _checked(ok: Array, values: Array, name: str, complaint: str, data: Any) -> Array:
    require(ok, values, name, complaint, frames.headers(data))
    return ok.all(1) if is_traced(ok) else np.True_


def read_spins(data: Any, coding: Any, name: str) -> Sites:
    values = as_real(data, name)
    values = values if is_traced(values) else np.asarray(values)
    _check_table(values, name)
    if coding is None and values.dtype != bool:
        if is_traced(values) or (values == 1).all():
            why = "is traced" if is_traced(values) else "holds only ones"
            raise ValueError(f"{name} {why}, so say its coding: coding='±1' or coding='0/1'.")
        coding = "±1" if (values == -1).any() else "0/1"
    low, high = states = read_coding("0/1" if coding is None else coding)
    complaint = (
        f"is {{}}, but each spin must be {low} or 1. Drop samples with missing values. To go from "
        "0/1 to ±1, take 2 * spins - 1; for more than two states, use potts_problem."
    )
    valid = _checked((values == low) | (values == high), values, name, complaint, data)
    codes = (values == high).astype(np.int8)
    return Sites(codes, states, columns_of(data, name), index_of(data), valid, values)


def read_alignment(data: Any, n_states: int | None, alphabet: Any, name: str) -> Sites:
    """Strings, or a table of codes or of labels. By default the states are those seen, sorted."""
    labels, index = columns_of(data, name), index_of(data)
    if isinstance(data, Mapping):
        data = list(data.values())
        if not all(isinstance(x, str) for x in data):
            raise ValueError(f"{name} is a dict, so its values must be strings. Make it a frame.")
    elif frames.is_frame(data) and data.shape[1] == 1:
        column = as_array(frames.columns(data)[0])
        if column.dtype.kind in "OSTU":  # whole sequences, since one site would have no pairs
            data, labels = column, None
    values = _table_of(data, name)
    if values.dtype.kind in "OU" or alphabet is not None:
        codes, states = _coded(np.asarray(values), alphabet, name)
        if n_states not in (None, len(states)):
            raise ValueError(
                f"n_states is {n_states}, but there are {len(states)} states, {Labels(states)}. "
                "To have some that the data lacks, list them all as alphabet=."
            )
        return Sites(codes, states, labels, index, np.True_, codes)
    if n_states is None:
        if is_traced(values):
            raise ValueError(f"{name} is traced, so pass n_states.")
        n_states = int(np.max(values, where=is_code(values, 2**31 - 1), initial=0)) + 1
    complaint = (
        f"is {{}}, but must be a code from 0 to {n_states - 1}. Give a gap or a missing value a "
        "code of its own, or list the states as alphabet=."
    )
    ok = is_code(values, n_states)
    valid = _checked(ok, values, name, complaint, data)
    codes = namespace(values).where(ok, values, 0).astype(np.int32)
    return Sites(codes, tuple(range(n_states)), labels, index, valid, values)


def _table_of(data: Any, name: str) -> Array:
    if frames.is_frame(data):
        data = np.column_stack([as_array(column) for column in frames.columns(data)])
    values = as_array(data)
    if values.dtype.kind == "U" and isinstance(data, list | tuple):
        values = np.array(data, object)  # or NaN would be the label "nan"
    if values.dtype.kind in "ST":
        values = np.array(values.tolist(), str)
    if values.dtype.kind in "OU" and values.ndim == 1:
        texts = values.tolist()
        if (i := next((i for i, x in enumerate(texts) if not isinstance(x, str)), -1)) >= 0:
            raise ValueError(f"{name}[{i}] is {texts[i]!r}, but must be a string.")
        if (i := next((i for i, x in enumerate(texts) if len(x) != len(texts[0])), -1)) >= 0:
            raise ValueError(
                f"{name}[{i}] has {len(texts[i])} letters, but {name}[0] has {len(texts[0])}. "
                "Align the sequences first."
            )
        values = np.array(texts, str).view("U1").reshape(len(texts), -1)
    _check_table(values, name)
    return values if is_traced(values) else np.asarray(values)


def _coded(values: np.ndarray, alphabet: Any, name: str) -> tuple[np.ndarray, tuple]:
    if values.dtype == object:
        known = np.array([key is not None for key in keys(values.ravel())]).reshape(values.shape)
        require(known, values, name, "is missing. Give a gap a state of its own, such as '-'.")
        if len({isinstance(x, str) for x in values.flat}) > 1:
            raise ValueError(f"{name} mixes strings and numbers, but all sites have one alphabet.")
    found, codes = np.unique(values, return_inverse=True)
    seen = tuple(keys(found))
    if alphabet is None:
        if both := [x for x in seen if isinstance(x, str) and x != x.upper() and x.upper() in seen]:
            raise ValueError(
                f"{name} holds both {both[0]!r} and {both[0].upper()!r}. Drop the inserts, or put "
                "the letters in one case; or if they are different states, pass alphabet=."
            )
        return codes.astype(np.int32), seen
    states = tuple(keys(np.fromiter(alphabet, object)))
    if len(set(states)) < len(states):
        raise ValueError(f"alphabet repeats a state: {alphabet!r}.")
    known = np.array([states.index(x) if x in states else -1 for x in seen], np.int32)[codes]
    require(known >= 0, values, name, f"is {{}}, which is not among the states {states}.")
    return known, states
