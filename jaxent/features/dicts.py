"""Feature dicts, as NLTK and CRFsuite take them."""

import collections
import dataclasses
import functools
import itertools
import numbers
import reprlib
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

    Keys and values are numbered by loops that run in C, so that each is interpreted only once.
    """
    if isinstance(dicts, Mapping | str):
        raise ValueError("dicts must be a list with a dict for each row. Put one row in a list.")
    separator = known if isinstance(known, str) else known.separator
    rows = list(dicts)
    try:
        by_value, values = _numbered(map(_values_of, rows, range(len(rows)), strict=True))
        if frozenset in map(type, values):
            raise TypeError
    except TypeError:  # some values hold others
        flat = [list(_flattened(row, separator, i)) for i, row in enumerate(rows)]
        rows = [[name for name, _ in row] for row in flat]
        by_value, values = _numbered((value for _, value in row) for row in flat)
    (by_key, labels), offsets = _numbered(rows), np.cumsum([0, *map(len, rows)])
    endings, amounts = _interpreted(values, separator)
    if not (ok := np.isfinite(amounts)[by_value]).all():
        entry = int(ok.argmin())
        raise BadRow(
            int(np.searchsorted(offsets, entry, "right")) - 1,
            f"has {labels[by_key[entry]], values[by_value[entry]]!r}, but a number must be finite "
            "and real. Leave out a key whose value is missing, or give it None.",
        )
    pairs, codes = np.unique_inverse(by_key.astype(np.int64) * len(values) + by_value)
    starts, ends = np.divmod(pairs, max(len(values), 1))
    names = np.fromiter(map(_text, labels), object)[starts] + np.array(endings, object)[ends]
    names[np.array([value is None for value in values], bool)[ends]] = None
    if isinstance(known, str):
        known = Vocabulary(tuple(sorted(set(names) - {None})), separator)
    columns = _columns(names.tolist(), known)[codes]
    return _known_only(amounts[by_value], columns, offsets, known, index_of(dicts))


def _columns(names: Any, known: Vocabulary) -> np.ndarray:
    return np.fromiter(map(known.columns.get, names, itertools.repeat(-1)), np.int32, len(names))


def _known_only(
    values: Array, columns: Array, offsets: Array, known: Vocabulary, index: Labels | None
) -> Attributes:
    if not (kept := columns >= 0).all():
        columns, values, offsets = columns[kept], values[kept], np.r_[0, kept.cumsum()][offsets]
    return Attributes(values, columns, offsets.astype(np.int32), len(known), known, index)


def _values_of(row: Any, i: int) -> Iterable:
    """Those that go with its keys. A list of strings has keys alone."""
    if type(row) is dict or isinstance(row, Mapping):
        return row.values()
    if not isinstance(row, _COLLECTIONS) or not _are_strings(row):
        raise BadRow(i, f"is {reprlib.repr(row)}, but must be a dict or a list of strings.")
    return (1,) * len(row)


def _are_strings(items: Iterable) -> bool:
    return all(issubclass(kind, str | bytes) for kind in set(map(type, items)))


def _numbered(rows: Iterable[Iterable]) -> tuple[np.ndarray, list]:
    """A code for each item of each row, and the distinct items."""
    seen: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(seen.__getitem__, itertools.chain.from_iterable(rows)), np.int32)
    return codes, list(seen)


def _flattened(row: Any, separator: str, i: int, prefix: str = "") -> Iterator[tuple]:
    for label, value in zip(row, _values_of(row, i), strict=True):
        name = prefix + _text(label)
        value = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(value, Mapping):
            yield from _flattened(value, separator, i, name + separator)
        elif not isinstance(value, Iterable) or isinstance(value, str | bytes | tuple):
            yield name, value
        elif _are_strings(value):
            yield from ((name, item) for item in value)
        else:
            advice = "Give each number of a vector its own key."
            raise BadRow(i, f"has a list at {name!r} that is not of strings. {advice}")


def _text(item: Any) -> str:
    if type(item) is str:
        return item
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(key(item))


def _interpreted(values: list, separator: str) -> tuple[list[str], np.ndarray]:
    """What each value adds to its key's name; and its amount, which is NaN if it can have none."""
    endings = [separator + value if type(value) is str else "" for value in values]
    amounts: Array = np.ones(len(values))
    for i in [i for i, value in enumerate(values) if type(value) is not str and value is not None]:
        if isinstance(values[i], complex) or is_missing(values[i]):
            amounts[i] = np.nan
        elif isinstance(values[i], numbers.Number | np.bool_):
            amounts[i] = values[i]
        else:
            endings[i] = separator + _text(values[i])
    return endings, amounts
