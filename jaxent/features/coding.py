"""New data, coded as a feature map coded its own."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxent._arrays import namespace
from jaxent.features.base import FeatureMap
from jaxent.features.categorical import Categorical, Levels, categorical
from jaxent.features.combined import Concatenation, as_map, cross, require_same_rows
from jaxent.features.crossed import Crossed
from jaxent.features.dense import Dense, dense_view
from jaxent.features.dicts import Attributes, Vocabulary, read_dicts
from jaxent.features.functions import Evaluated, from_functions
from jaxent.features.margins import Margins
from jaxent.features.matrices import as_view
from jaxent.features.selection import Columns, Rows
from jaxent.features.sparse import Sparse, sparse
from jaxent.inputs import frames
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.categories import look_up
from jaxent.inputs.checks import require
from jaxent.inputs.labels import Labels, columns_of, index_of
from jaxent.inputs.matching import Axis

_TRAINING = "the training features"


@functools.singledispatch
def coded(fitted: FeatureMap, new: Any, grouped: bool) -> FeatureMap:
    """A map of `new` with the features of `fitted`, in their order.

    A long table is cut into sets as the training data was, unless it is to be `grouped` by ids.
    """
    if not isinstance(new, FeatureMap):
        raise ValueError(
            f"jaxent cannot code raw data for a {type(fitted).__name__}. Pass new as such a map."
        )
    return _by_name(fitted, new)


def _by_name(fitted: FeatureMap, new: FeatureMap) -> FeatureMap:
    given = next(iter(new.feature_labels), None)
    places = Axis(_TRAINING, *fitted.feature_labels).places(given, "new")
    if new.size != fitted.size:
        raise ValueError(
            f"new has shape {(*new.rows, new.size)}, but the model has {fitted.size} columns."
        )
    return new if places is None else Columns(new, places)


def picked(new: Any, *headers: Labels | None) -> Any:
    """The columns of a frame that the training data had, in its order."""
    known = next((labels for labels in headers if labels and not labels.is_default), None)
    if known and frames.is_series(new):
        index = index_of(new)
        if (
            index
            and not index.is_default
            and {*known.keys} <= {*index.keys}
            and new.name not in known.keys
        ):
            new = new.to_frame().T.infer_objects()  # one row
        elif frames.headers(new) is not None:
            new = new.to_frame()
    if not frames.is_frame(new):
        return new
    places = Axis(_TRAINING, *headers).places(columns_of(new, "new"), "new", spare=True)
    return new if places is None else frames.select(new, places)


@coded.register(Attributes)
@coded.register(Dense)
@coded.register(Sparse)
def _(fitted: Attributes | Dense | Sparse, new: Any, grouped: bool) -> FeatureMap:
    is_table = frames.is_frame(new) or getattr(getattr(new, "dtype", None), "kind", "O") in "biuf"
    if isinstance(fitted.labels, Vocabulary) and not is_table:
        if isinstance(new, Attributes):
            return new.in_vocabulary(fitted.labels)
        if not isinstance(new, FeatureMap):
            return read_dicts(new, fitted.labels)
    if isinstance(new, FeatureMap):
        if isinstance(new, Dense) and new.long:
            _require_outcomes(fitted, new)
        return _by_name(fitted, new)
    long = isinstance(fitted, Sparse) and len(fitted.rows) == 2 and not fitted.grouped
    long = fitted.long if isinstance(fitted, Dense) else long
    n_outcomes = fitted.rows[1] if long and not grouped else None
    if is_sparse(new):
        return _by_name(fitted, sparse(new, n_outcomes=n_outcomes) if n_outcomes else as_view(new))
    new = picked(new, *fitted.feature_labels[::-1])
    cut = n_outcomes is not None and (frames.is_frame(new) or np.ndim(new) < 3)
    table = dense_view(new, n_outcomes if cut else None)
    if cut:
        _require_outcomes(fitted, table)
    return _by_name(fitted, table)


def _require_outcomes(fitted: FeatureMap, new: FeatureMap) -> None:
    """A shared prior, and weights for each outcome, go to the candidates by position."""
    wanted, found, index = fitted.outcome_labels, new.outcome_labels, new.row_labels
    lists_them = found is not None or (index is not None and len(index.axis_names) > 1)
    if wanted is not None and lists_them and not (found and found.same_as(wanted)):
        raise ValueError(
            f"Each set of new must list the candidates {wanted} in that order, as the training "
            "data did. Sort its index so."
        )


@coded.register
def _(fitted: Evaluated, new: Any, grouped: bool) -> FeatureMap:
    if isinstance(new, FeatureMap):
        return _by_name(fitted, new)
    if fitted.recipe is None:
        raise ValueError(
            "The feature functions did not survive a pickle or a JAX transformation. Pass new as a "
            "map, from features.from_functions."
        )
    functions, outcomes, headers = vars(fitted.recipe).values()
    return from_functions(functions, picked(new, headers), outcomes)


@coded.register
def _(fitted: Categorical, new: Any, grouped: bool) -> FeatureMap:
    if isinstance(new, Categorical):
        return _recoded(fitted, new)
    if isinstance(new, FeatureMap):
        return _by_name(fitted, new)
    levels = [len(x) if isinstance(x.values, range) else x.values for x in fitted.levels]
    return categorical(picked(new, fitted.headers), levels=Levels(levels, fitted.headers))


def _recoded(fitted: Categorical, new: Categorical) -> Categorical:
    """A map that found its own levels, with the codes of the fitted ones."""
    order = Axis(_TRAINING, fitted.headers).places(new.headers, "new", spare=True)
    order = np.arange(len(new.levels)) if order is None else order
    if len(order) != len(fitted.levels):
        raise ValueError(f"new has {len(order)} columns, but the model has {len(fitted.levels)}.")
    starts, old_starts = (np.cumsum([0, *map(len, x.levels)]) for x in (new, fitted))
    targets = np.full(new.size, -1, np.int32)
    for c, (source, known) in enumerate(zip(order, fitted.levels, strict=True)):
        name = f"column {fitted.headers.keys[c] if fitted.headers else c!r}"
        found = look_up(new.levels[source].keys, known.keys, name)
        targets[starts[source] : starts[source + 1]] = np.where(
            found < 0, -1, found + old_starts[c]
        )
    codes = namespace(new.codes).asarray(targets)[new.codes[:, order]]
    values = new.values[:, order] * (codes >= 0)
    return dataclasses.replace(
        fitted, codes=codes.clip(0), values=values, rows=new.rows, row_labels=new.row_labels
    )


@coded.register
def _(fitted: Margins, new: Any, grouped: bool) -> FeatureMap:
    """Raw data holds a cell in each row: its labels in the table, or else its coordinates."""
    if isinstance(new, Margins):
        if new.shape != fitted.shape:
            raise ValueError(f"new is a table of shape {new.shape}, not {fitted.shape}.")
        new = new.with_sides(fitted.sides)
    if isinstance(new, FeatureMap):
        return _by_name(fitted, new)
    sides = fitted.sides or ()
    names = [side.axis_names[0] for side in sides]
    new = picked(new, Labels(names) if names and None not in names else None)
    if np.shape(new)[1:] != (len(fitted.shape),):
        raise ValueError(
            f"new has shape {np.shape(new)}, but must hold a row of {len(fitted.shape)} "
            "coordinates for each cell."
        )
    found = categorical(new, levels=[side.keys for side in sides] or fitted.shape)
    cells = (found.codes - np.cumsum([0, *fitted.shape[:-1]])).astype(float)
    cells = require(found.values == 1, cells, "new", "is not a label of the table's axis.")
    xp = namespace(cells)
    codes = [
        cells[:, list(axes)] @ np.cumprod([1, *(fitted.shape[a] for a in axes[:0:-1])])[::-1]
        for axes in fitted.axes
    ]
    table = categorical(xp.stack(codes, 1), levels=fitted.sizes)
    return dataclasses.replace(table, row_labels=index_of(new))


@coded.register
def _(fitted: Crossed, new: Any, grouped: bool) -> FeatureMap:
    inputs = coded(fitted.inputs, new.inputs if isinstance(new, Crossed) else new, False)
    crossed = cross(inputs, fitted.n_classes, fitted.unit is not None, fitted.reference)
    return dataclasses.replace(crossed, classes=fitted.classes)


@coded.register
def _(fitted: Rows, new: Any, grouped: bool) -> FeatureMap:
    return coded(fitted.source, new, grouped)


@coded.register
def _(fitted: Concatenation, new: Any, grouped: bool) -> FeatureMap:
    if isinstance(new, Concatenation) and len(new.parts) == len(fitted.parts):
        sources = _in_order(fitted.parts, new.parts)
    elif frames.is_frame(new) and all(map(_headers, fitted.parts)) and not _shares_names(fitted):
        sources = [new] * len(fitted.parts)
    elif isinstance(new, FeatureMap) or all(isinstance(p, Dense | Sparse) for p in fitted.parts):
        return _by_name(fitted, as_map(new))
    else:
        raise ValueError(
            "It is not clear which columns of new belong to which part of the features. Join its "
            f"{len(fitted.parts)} parts with features.concatenate."
        )
    parts = tuple(coded(*pair, grouped) for pair in zip(fitted.parts, sources, strict=True))
    if len({part.rows for part in parts}) > 1:
        raise ValueError(
            f"The parts of new have rows of the shapes {[part.rows for part in parts]}. Build a "
            "map for each, and join them with features.concatenate."
        )
    require_same_rows(parts, "the parts of new")
    return Concatenation(parts)


def _headers(features: FeatureMap) -> frozenset:
    """The names of the columns that a map reads, if they have any."""
    if isinstance(features, Concatenation):
        parts = list(map(_headers, features.parts))
        return frozenset().union(*parts) if all(parts) else frozenset()
    if isinstance(features, Crossed):
        return _headers(features.inputs)
    found = [features.headers] if isinstance(features, Categorical) else features.feature_labels
    return frozenset(found[0].keys if found and found[0] and not found[0].is_default else ())


def _shares_names(joined: Concatenation) -> bool:
    """Two parts that read one name in the same way held different columns, such as x and x²."""
    read = [(type(part), name) for part in joined.parts for name in _headers(part)]
    return len(set(read)) < len(read)


def _in_order(fitted: tuple[FeatureMap, ...], new: tuple[FeatureMap, ...]) -> list[FeatureMap]:
    """Each named part goes to the part of the same kind and names. The others keep their order."""
    left, found = list(new), {}
    for i, part in enumerate(fitted):
        alike = (x for x in left if type(x) is type(part) and _headers(x) == _headers(part))
        if _headers(part) and (match := next(alike, None)) is not None:
            found[i] = left.pop(left.index(match))
    return [found[i] if i in found else left.pop(0) for i in range(len(fitted))]
