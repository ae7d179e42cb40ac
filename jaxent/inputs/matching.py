"""Labels are never ignored: inputs that label the same axis are matched by label, or refused."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxent._arrays import Array, is_traced, namespace
from jaxent.inputs.checks import require
from jaxent.inputs.keys import kinds, refuse_incomparable
from jaxent.inputs.labels import Labels, index_of, repeated

# What else is refused beside a default index, because both readings make sense: its own numbers
# "permuted", as when `reset_index` followed a sort, or "shifted", such as 1 to n.
Doubt = Literal["permuted", "shifted"] | None

_REMEDIES = (
    "To pair them by label, give both the same index, as with .loc or .reindex. To pair them by "
    "position, pass one as an array, with .to_numpy()."
)


def same_rows(labelled: Mapping[str, Labels | None], axis: str = "index") -> Labels | None:
    """Samples and contexts are paired only if their labels agree. Gives the first labels.

    Inputs of different lengths are left to the checks of shape.
    """
    firsts: dict[int, tuple[str, Labels]] = {}
    for name, labels in labelled.items():
        if labels is not None:
            other, wanted = firsts.setdefault(len(labels), (name, labels))
            if not labels.same_as(wanted):
                raise ValueError(
                    f"The {axis} of {name}, {labels}, differs from that of {other}, {wanted}. "
                    f"{_REMEDIES}"
                )
    return next((labels for _, labels in firsts.values()), None)


def row_index(data: Any, name: str) -> Labels | None:
    """The labels of an input with an entry for each sample, which are paired and never matched."""
    if isinstance(data, Mapping):
        raise ValueError(f"{name} is a dict, but must have an entry for each row, in their order.")
    return index_of(data)


def indexes(**inputs: Any) -> dict[str, Labels | None]:
    return {name: row_index(data, name) for name, data in inputs.items()}


def checksum(labels: Labels | None) -> np.float32:
    return np.float32(0) if labels is None else labels.checksum


def require_rows(values: Array, labels: Labels | None, wanted: Array, name: str) -> Array:
    """`same_rows`, where only the `checksum` of the problem's rows is known."""
    if labels is None:
        return values
    ok = (wanted == 0) | (wanted == labels.checksum)
    complaint = f"has an index that differs from that of the problem's features. {_REMEDIES}"
    return require(ok if is_traced(ok) else np.asarray(ok), values, name, complaint)


def _by_label(first: Labels, second: Labels, names: tuple[str, str], doubt: Doubt) -> bool:
    """Whether to match by label. Only 0 to n − 1 leave a doubt: they may be positions."""
    plain, other = sorted((first, second), key=lambda x: (not x.is_default, not x.is_positions))
    if not plain.is_positions or other.unordered:
        return True
    if other.is_default:
        return False
    positions, found = range(len(plain)), set(other.keys)
    spelled = tuple(map(str, positions))
    if not plain.is_default:
        return "number" in kinds(found) or not found.isdisjoint(spelled)
    if found.isdisjoint(positions):
        return found == set(spelled) and other.keys != spelled  # to be refused for their type
    same_length, permuted = len(plain) == len(other), found == set(positions)
    ascending = same_length and other.is_ascending
    if ascending and (permuted or doubt != "shifted"):
        return False
    if doubt == "permuted" or (same_length and not permuted):
        default, labelled = names if plain is first else names[::-1]
        raise ValueError(
            f"It is not clear how to pair the labels of {labelled}, {other}, with the default "
            f"index of {default}, 0 to {len(plain) - 1}. {_REMEDIES} The keys of a dict are always "
            "labels."
        )
    return True


def _refuse_unordered(labels: Labels | None, name: str, other: str) -> None:
    if labels is not None and labels.unordered:
        raise ValueError(
            f"{name} is a dict, but there are no names in {other} to match its keys to. Label "
            "both, or pass a list."
        )


class Axis:
    """An axis of a problem, to which inputs are matched. `of_rows` marks the features' rows.

    Attributes:
        name: What lies along it, for messages.
        spellings: Its labels, in each form that they may be given in. Empty if it has none.
    """

    def __init__(self, name: str, *spellings: Labels | None, of_rows: bool = False) -> None:
        self.name = name
        self._doubt: Doubt = "permuted" if of_rows else None
        self.spellings = [labels for labels in spellings if labels is not None]
        self._by_position: dict[str, Labels] = {}

    def places(
        self, given: Labels | None, name: str, *, absent: bool = False, spare: Any = False
    ) -> np.ndarray | None:
        """Where `given` holds each entry of the axis, or None if the input is to stay as it is.

        Args:
            absent: Whether entries may be left out. Their place is −1.
            spare: Whether `given` may hold other labels too; or which of its labels may be such.
        """
        if given is None or any(map(given.same_as, self.spellings)):
            return None
        names = (name, self.name)
        tried = self.spellings[: 1 if given.is_default else None]
        if not any(_by_label(given, labels, names, self._doubt) for labels in tried):
            _refuse_unordered(given, *names)
            for labels in self.spellings[len(tried) :]:
                if len(labels) == len(given) and set(labels.keys) == set(given.keys):
                    _by_label(given, labels, names, "permuted")
            # With nothing to match them to, two labelled inputs must at least agree.
            for other, labels in self._by_position.items():
                plain = given.is_default or labels.is_default
                if not plain or _by_label(given, labels, (name, other), self._doubt):
                    same_rows({other: labels, name: given}, "labelling")
            self._by_position[name] = given
            return None
        given = given.with_levels_of(self.spellings[0])
        places = np.full(len(self.spellings[0]), -1)
        for labels in self.spellings:
            places = np.where(places < 0, given.places_of(labels, name), places)
        uses = np.bincount(places[places >= 0], minlength=len(given))
        if uses.max(initial=0) > 1:
            raise repeated(given.keys[int(uses.argmax())], self.name)
        lacking = np.flatnonzero((places < 0) & (not absent))
        unknown = np.flatnonzero((uses == 0) & ~np.asarray(spare))
        if len(lacking) or len(unknown):
            raise self._mismatch(given, name, lacking, unknown)
        return places

    def _mismatch(self, given: Labels, name: str, lacking: Any, unknown: Any) -> ValueError:
        closest = max(self.spellings, key=lambda labels: len({*labels.keys} & {*given.keys}))
        every = dict.fromkeys(label for labels in self.spellings[::-1] for label in labels.keys)
        if every.keys().isdisjoint(given.keys):
            refuse_incomparable(given.keys, every, (name, self.name))
        faults = [
            f"{verb} {Labels([labels.keys[i] for i in places[:5]])}"
            for verb, labels, places in (("lacks", closest, lacking), ("has", given, unknown))
            if len(places)
        ]
        return ValueError(
            f"The names, or index, of {name} must match those of {self.name}, but it "
            f"{' and '.join(faults)}{', which they do not' * bool(len(unknown))}. Reindex it, or "
            "pass an array to go by position."
        )

    def arrange(self, array: Array, given: Labels | None, name: str, axis: int = -1) -> Array:
        return take(array, self.places(given, name), axis)


def union(
    first: Labels | None, second: Labels | None, names: tuple[str, str]
) -> Sequence[np.ndarray | None]:
    """Where each input holds the labels that either has, with −1 for those that it lacks."""
    if first is None or second is None:
        _refuse_unordered(first, *names)
        _refuse_unordered(second, *names[::-1])
        return None, None
    if first.same_as(second) or not _by_label(first, second, names, "shifted"):
        return None, None
    second = second.with_levels_of(first)
    in_second, in_first = second.places_of(first, names[1]), first.places_of(second, names[0])
    extra = np.flatnonzero(in_first < 0)
    if (len(extra) or (in_second < 0).any()) and not first.of_one_type(second):
        refuse_incomparable(first.keys, second.keys, names)
    return np.r_[: len(first), in_first[extra]], np.r_[in_second, extra]


def take(array: Array, places: np.ndarray | None, axis: int = -1, fill: Any = 0) -> Array:
    """The entries at `places` along an axis, and `fill` where a place is −1."""
    if places is None:
        return array
    xp = namespace(array)
    if (places < 0).any():
        shape = list(array.shape)
        shape[axis] = 1
        filler = xp.full(
            shape, fill, array.dtype if fill == 0 or array.dtype.kind == "f" else float
        )
        array = xp.concatenate([array, filler], axis)
    return xp.take(array, places, axis)
