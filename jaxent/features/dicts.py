"""Feature dicts, as NLTK and CRFsuite take them."""

import collections
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_traced, pytree, static
from jaxent.features.base import Entrywise, FeatureMap, Offsets
from jaxent.features.sparse import Sparse, sparse
from jaxent.inputs.keys import is_missing, key
from jaxent.inputs.labels import Labels, index_of

_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


class Vocabulary(Labels):
    """The names of attributes, and the separator by which they were spelt."""

    def __init__(self, names: tuple[str, ...], separator: str) -> None:
        super().__init__(names)
        self.keys = self.names = names
        self.separator = separator

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        return dict(zip(self.names, itertools.count()))


@pytree
class Attributes(FeatureMap):
    """A matrix in compressed rows. An entry of zero records that its attribute was present."""

    values: Array
    columns: Array
    offsets: Array
    width: int = static()
    labels: Vocabulary | None = static(default=None)
    row_labels: Labels | None = static(default=None)

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.offsets) - 1,)

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if self.labels is None else self.labels.names

    @property
    def feature_labels(self) -> list[Labels]:
        return [self.labels] if self.labels else []

    @property
    def size(self) -> int:
        return self.width

    def to_csr(self) -> Any:
        from scipy.sparse import csr_array

        arrays = tuple(map(np.asarray, (self.values, self.columns, self.offsets)))
        return csr_array(arrays, (*self.rows, self.size))

    def scores(self, weights: Array) -> jax.Array:
        (count,), entries = self.rows, len(self.values)
        rows = jnp.repeat(jnp.arange(count), jnp.diff(self.offsets), total_repeat_length=entries)
        return jax.ops.segment_sum(
            (jnp.asarray(weights)[self.columns].T * self.values).T, rows, count
        )

    def entrywise(self, function: Entrywise) -> Self:
        return dataclasses.replace(self, values=function(self.values))

    def in_vocabulary(self, known: Vocabulary) -> Attributes:
        """With the columns of another map. Attributes that it lacks are dropped."""
        assert self.labels is not None
        if known.separator != self.labels.separator:
            raise ValueError(f"new must be built with separator={known.separator!r}, as X was.")
        places = _columns(self.names, known)
        if is_traced(self):
            columns = jnp.asarray(places)[self.columns]
            values = self.values * (columns >= 0)
            return Attributes(values, columns.clip(0), self.offsets, len(known), known)
        columns = places[self.columns]
        return _known_only(self.values, columns, self.offsets, known, self.row_labels)

    def as_sparse(self) -> Sparse:
        return dataclasses.replace(sparse(self.to_csr()), labels=self.labels)

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Any, Offsets]:
        if is_traced(self):
            ready = dataclasses.replace(self, values=self.values.astype(dtype), row_labels=None)
            return ready, (np.zeros((1, self.size), dtype),)
        return self.as_sparse().prepared(dtype, mask, anchor)


def from_dicts(dicts: Iterable[Any], *, separator: str = "=") -> Attributes:
    """Sparse features from a dict for each row, named and sorted by attribute.

    | Entry | Attribute | Value |
    |---|---|---|
    | `"word": "the"` | `word=the` | 1 |
    | `"title": True`, `"length": 3` | `title`, `length` | The number. `False` is 0. |
    | `"tags": ["a", "b"]`, or a set | `tags=a`, `tags=b` | 1 |
    | `"last": {"word": "a"}` | `last=word=a` | As in the inner dict |
    | `"word": None`, or no such key | None | |

    A tuple, or any other value, is a category like a string. A row may also be a list of strings,
    each of which is an attribute. `predict` and `decode` take new rows as they are, and ignore the
    attributes that were not seen here.

    Args:
        dicts: The rows.
        separator: What joins a key to a string.

    >>> import jaxent
    >>> jaxent.features.from_dicts([{"last": "a", "length": 4}, {"last": "k", "title": True}]).names
    ('last=a', 'last=k', 'length', 'title')
    """
    found = read_dicts(dicts, separator)
    if not found.size:
        raise ValueError("dicts holds no attribute at all, so there are no features.")
    return found


def is_dicts(data: Any) -> bool:
    """Whether data is rows for `from_dicts`, and no table of numbers."""
    is_column = isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object)
    return is_column and isinstance(next(iter(data), None), Mapping)


class BadRow(ValueError):
    """A fault in one row, which the caller may know by another name."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(f"dicts[{row}] {fault}")
        self.row, self.fault = row, fault

    def __reduce__(self) -> tuple:
        return ValueError, self.args


def read_dicts(dicts: Iterable[Any], known: Vocabulary | str) -> Attributes:
    """In a known vocabulary, or in a new one with this separator.

    Equal entries are numbered by a loop that runs in C, so that each is interpreted only once.
    """
    if isinstance(dicts, Mapping | str):
        raise ValueError("dicts must be a list with a dict for each row. Put one row in a list.")
    separator = known if isinstance(known, str) else known.separator
    rows = [_entries(row, i) for i, row in enumerate(dicts)]
    try:
        codes, distinct = _numbered(rows)
    except TypeError:  # a list or a dict among the values
        rows = [list(_flattened(row, separator, i)) for i, row in enumerate(rows)]
        codes, distinct = _numbered(rows)
    offsets = np.cumsum([0, *map(len, rows)])
    names, values = _interpreted(distinct, separator)
    if not (ok := np.isfinite(values)).all():
        code = int(ok.argmin())
        row = int(np.searchsorted(offsets, (codes == code).argmax(), "right")) - 1
        raise BadRow(
            row,
            f"has {distinct[code]!r}, but an attribute is a string, or a key with a string or a "
            "finite number. Leave out a key whose value is missing, or give it None.",
        )
    if isinstance(known, str):
        known = Vocabulary(tuple(sorted(set(names) - {None})), separator)
    return _known_only(
        values[codes], _columns(names, known)[codes], offsets, known, index_of(dicts)
    )


def _columns(names: Any, known: Vocabulary) -> np.ndarray:
    return np.fromiter(map(known.columns.get, names, itertools.repeat(-1)), np.int32, len(names))


def _known_only(
    values: Array, columns: Array, offsets: Array, known: Vocabulary, index: Labels | None
) -> Attributes:
    if not (kept := columns >= 0).all():
        columns, values, offsets = columns[kept], values[kept], np.r_[0, kept.cumsum()][offsets]
    return Attributes(values, columns, offsets.astype(np.int32), len(known), known, index)


def _entries(row: Any, i: int) -> Any:
    if type(row) is dict or isinstance(row, Mapping):
        return row.items()
    if isinstance(row, _COLLECTIONS):
        return row
    raise BadRow(i, f"is {row!r}, but must be a dict or a list of strings.")


def _numbered(rows: list) -> tuple[np.ndarray, list]:
    """It raises `TypeError` if a value holds others."""
    seen: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(seen.__getitem__, itertools.chain.from_iterable(rows)), np.int32)
    if any(type(entry) is tuple and type(entry[-1]) is frozenset for entry in seen if entry):
        raise TypeError
    return codes, list(seen)


def _flattened(entries: Any, separator: str, row: int, prefix: str = "") -> Iterator[Any]:
    for entry in entries:
        if not (isinstance(entry, str | bytes) or (type(entry) is tuple and len(entry) == 2)):
            raise BadRow(row, f"holds a {type(entry).__name__}, but must hold strings.")
        pair: Any = entry if type(entry) is tuple else (entry, 1)
        label, value = pair
        name = prefix + _text(label)
        value = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(value, Mapping):
            yield from _flattened(value.items(), separator, row, name + separator)
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes | tuple):
            if not all(isinstance(item, str | bytes) for item in value):
                raise BadRow(
                    row,
                    f"has a list at {name!r} that is not of strings. Give each number of a vector "
                    "its own key.",
                )
            yield from ((name, item) for item in value)
        else:
            yield name, value


def _text(item: Any) -> str:
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(key(item))


def _interpreted(entries: list, separator: str) -> tuple[list, np.ndarray]:
    """The attribute of each entry, or None; and its value, which is NaN if it can have none."""
    names: list[str | None] = []
    values: Array = np.ones(len(entries))
    for i, entry in enumerate(entries):
        if type(entry) is not tuple or len(entry) != 2:
            names.append(_text(entry))
            if not isinstance(entry, str | bytes):
                values[i] = np.nan
            continue
        label, value = entry
        if type(label) is str and type(value) is str:
            names.append(label + separator + value)
        elif value is None:
            names.append(None)
        elif isinstance(value, numbers.Number | np.bool_) or is_missing(value):
            names.append(_text(label))
            values[i] = np.nan if isinstance(value, complex) or is_missing(value) else value
        else:
            names.append(_text(label) + separator + _text(value))
    return names, values
