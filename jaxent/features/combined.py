"""Feature maps made from other things: several maps, classes, or Python functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, is_sparse, pytree
from jaxent.features.base import Entrywise, FeatureMap, Offsets
from jaxent.features.crossed import Crossed
from jaxent.features.dense import Dense, dense
from jaxent.features.sparse import sparse


def as_map(features: Any) -> FeatureMap:
    if isinstance(features, FeatureMap):
        return features
    return sparse(features) if is_sparse(features) else dense(features)


@pytree
class Concatenation(FeatureMap):
    """Maps side by side."""

    parts: tuple[FeatureMap, ...]

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.parts[0].rows

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        names = [name for part in self.parts for name in part.names or [""] * part.size]
        return tuple(name or f"f{j}" for j, name in enumerate(names)) if any(names) else None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def work(self) -> int:
        return sum(part.work for part in self.parts)

    def scores(self, weights: Array) -> jax.Array:
        pieces = jnp.split(weights, np.cumsum([part.size for part in self.parts])[:-1])
        first, *rest = (part.scores(w) for part, w in zip(self.parts, pieces, strict=True))
        return sum(rest, first)

    def moments(self, mass: Array) -> jax.Array:
        return jnp.concatenate([part.moments(mass) for part in self.parts])

    def entrywise(self, function: Entrywise) -> Self:
        return type(self)(tuple(part.entrywise(function) for part in self.parts))

    def variances(self, shares: Array, probs: Array) -> jax.Array:
        return jnp.concatenate([part.variances(shares, probs) for part in self.parts])

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        parts, offsets = zip(*(p.prepared(dtype, mask, anchor) for p in self.parts), strict=True)
        return type(self)(parts), sum(offsets, ())

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        parts, scales = zip(*(part.rescaled(dtype) for part in self.parts), strict=True)
        return type(self)(parts), jnp.concatenate(scales)


def concatenate(maps: Sequence[Any]) -> Concatenation:
    """Join maps or arrays that describe the same outcomes. Their weights form one flat vector."""
    parts = tuple(map(as_map, maps))
    if len({part.rows for part in parts}) != 1:
        raise ValueError(f"maps must share one shape of rows, but have {[p.rows for p in parts]}.")
    return Concatenation(parts)


def crossed(
    inputs: Any, n_classes: int, *, intercept: bool = True, reference: int | None = None
) -> Crossed:
    """Inputs `[N, d]` crossed with classes: a weight for each input and class.

    `classification_problem` builds this itself. Call it to `concatenate` the traits of a chooser
    with the features of the choices.

    Args:
        inputs: An array, a DataFrame, a sparse matrix or a feature map, with a row per context.
        n_classes: The number of classes.
        intercept: Whether to append a constant input.
        reference: The index of a class that scores zero and has no weights.
    """
    inputs = as_map(inputs)
    if len(inputs.rows) != 1:
        raise ValueError(f"X must have shape [N, d], but has {(*inputs.rows, inputs.size)}.")
    if n_classes < 2:
        raise ValueError(f"there must be at least two classes, but there is {n_classes} class.")
    if reference is not None and not 0 <= reference < n_classes:
        raise ValueError(
            f"the reference class {reference} is not in the range 0 to {n_classes - 1}."
        )
    return Crossed(inputs, np.True_ if intercept else None, int(n_classes), reference)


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
    names = list(functions) if isinstance(functions, Mapping) else None
    calls = list(functions.values() if isinstance(functions, Mapping) else functions)
    rows = contexts.itertuples(index=False) if hasattr(contexts, "itertuples") else contexts
    return dense([[[f(x, y) for f in calls] for y in outcomes] for x in rows], names=names)
