"""Indicators of the margins of a table, with no one-hot matrix."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree, static
from jaxent.features.base import Entrywise, FeatureMap
from jaxent.inputs.keys import key, with_axis_names
from jaxent.inputs.labels import Labels
from jaxent.inputs.limits import check_size


@pytree
class Margins(FeatureMap):
    """`unit` times the indicators of the cells of some margins of a table."""

    unit: Array
    shape: tuple[int, ...] = static()
    axes: tuple[tuple[int, ...], ...] = static()
    sides: tuple[Labels, ...] | None = static(default=None)

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(
            ",".join(f"axis{axis}={i}" for axis, i in zip(axes, cell, strict=True))
            for axes in self.axes
            for cell in itertools.product(*(range(self.shape[axis]) for axis in axes))
        )

    @property
    def feature_labels(self) -> list[Labels]:
        """A name, or the cell of a margin, with the names of its axes or without."""
        sides = self.sides or [Labels(range(length)) for length in self.shape]
        cells = [
            ([sides[axis].axis_names[0] for axis in axes], cell)
            for axes in self.axes
            for cell in itertools.product(*(sides[axis].keys for axis in axes))
        ]
        qualified = [with_axis_names(*cell) for cell in cells]
        return [Labels(self.names), Labels(qualified), Labels([key(cell) for _, cell in cells])]

    @property
    def table_sides(self) -> tuple[Labels, ...] | None:
        return self.sides

    def with_sides(self, sides: tuple[Labels, ...] | None) -> Self:
        return dataclasses.replace(self, sides=sides)

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return (math.prod(self.shape),)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(self.shape[axis] for axis in axes) for axes in self.axes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def work(self) -> int:
        return self.rows[0] * len(self.axes)

    def scores(self, weights: Array) -> jax.Array:
        trailing = weights.shape[1:]
        total = jnp.zeros((*self.shape, *trailing), weights.dtype)
        for axes, part in zip(
            self.axes, jnp.split(weights, np.cumsum(self.sizes)[:-1]), strict=True
        ):
            margin = part.reshape(*(self.shape[axis] for axis in axes), *trailing)
            kept = (*axes, *range(len(self.shape), total.ndim))
            others = [axis for axis in range(len(self.shape)) if axis not in axes]
            total += jnp.expand_dims(margin.transpose(np.argsort(kept)), others)
        return (total * jnp.asarray(self.unit, weights.dtype)).reshape(-1, *trailing)

    def entrywise(self, function: Entrywise) -> Self:
        return dataclasses.replace(self, unit=function(jnp.asarray(self.unit, jnp.float32)))


def margins(shape: Sequence[int], axes: Sequence[int | Sequence[int]]) -> Margins:
    """Indicators of chosen margins of an n-way table, for raking and log-linear models.

    The outcomes are the table's cells, flattened by rows. The features are the cells of each
    margin in turn, also flattened by rows. Labelled targets are matched to the labels of the
    problem's `prior` or `counts`, or else to the coordinates.

    Args:
        shape: The shape of the table.
        axes: For each margin, the axis or axes that it keeps. `[0, 1]` is rows and columns;
            `[(0, 1), (0, 2), (1, 2)]` is every two-way margin of a three-way table.

    >>> import jaxent
    >>> seed = [[1, 2], [3, 4]]
    >>> rows_and_columns = jaxent.features.margins((2, 2), [0, 1])
    >>> problem = jaxent.moment_problem(rows_and_columns, [0.5, 0.5, 0.5, 0.5], prior=seed)
    >>> print(jaxent.solve(problem).probs.round(3))
    [0.225 0.275 0.275 0.225]
    """
    shape = tuple(map(int, shape))
    kept = tuple(np.lib.array_utils.normalize_axis_tuple(a, len(shape), "axes") for a in axes)
    if not kept or 0 in shape:
        raise ValueError(f"features are empty: the table has shape {shape} and margins {kept}.")
    advice = "List only the cells that can occur, and pass their coordinates to categorical."
    check_size(shape, "The table", advice)
    return Margins(np.True_, shape, kept)
