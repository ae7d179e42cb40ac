"""Features from Python functions of a context and an outcome."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxent.features.dense import Dense, dense_view
from jaxent.inputs import frames
from jaxent.inputs.labels import Labels, index_of
from jaxent.inputs.limits import MAX_HOST_CELLS, check_size


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What it takes to evaluate the same features in other contexts."""

    functions: Sequence[Callable] | Mapping[str, Callable]
    outcomes: tuple
    headers: Labels | None

    def __reduce__(self) -> tuple:
        return type(None), ()  # a lambda does not pickle, and its problem must


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluated(Dense):
    """Dense features with their recipe, which is lost in a pickle or a JAX transformation.

    As part of the pytree's structure, it would compile again for every new lambda.
    """

    recipe: Recipe | None = None

    @property
    def outcome_labels(self) -> Labels | None:
        return None if self.recipe is None else Labels(self.recipe.outcomes)


_STATIC = [field.name for field in dataclasses.fields(Dense) if field.metadata.get("static")]
jax.tree_util.register_dataclass(
    Evaluated, ["values", "scale", "remainder"], _STATIC, drop_fields=["recipe"]
)


def from_functions(
    functions: Sequence[Callable] | Mapping[str, Callable], contexts: Any, outcomes: Sequence[Any]
) -> Dense:
    """Evaluate feature functions f(x, y) at every context x and outcome y.

    Args:
        functions: Python functions that return a number or a boolean; a dict also names them.
        contexts: Any objects. A DataFrame gives its rows, as named tuples.
        outcomes: The Y outcomes that every context chooses from.

    >>> import jaxent
    >>> functions = {"-ing verb": lambda word, tag: word.endswith("ing") and tag == "VERB"}
    >>> jaxent.features.from_functions(functions, ["going", "dog"], ["NOUN", "VERB"]).rows
    (2, 2)
    """
    named, is_frame = isinstance(functions, Mapping), frames.is_frame(contexts)
    functions = dict(functions) if isinstance(functions, Mapping) else list(functions)
    calls = list(functions.values() if isinstance(functions, Mapping) else functions)
    rows, outcomes = list(frames.rows(contexts) if is_frame else contexts), tuple(outcomes)
    shape = (len(rows), len(outcomes), len(calls))
    check_size(shape, "The features", "Build a sparse matrix instead.", MAX_HOST_CELLS)
    values = [[[f(x, y) for f in calls] for y in outcomes] for x in rows]
    table = dense_view(values, names=functions if named else None)
    recipe = Recipe(functions, outcomes, Labels(frames.headers(contexts)) if is_frame else None)
    index = None if isinstance(contexts, Mapping) else index_of(contexts)
    return Evaluated(table.values, table.rows, table.labels, row_labels=index, recipe=recipe)
