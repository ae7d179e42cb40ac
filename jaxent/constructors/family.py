"""An exponential family that is given by its log-partition function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, float_dtype, pytree, static
from jaxent._float64 import widen
from jaxent.constraints import Constraints
from jaxent.constructors.targets import arranged_goals, build_constraints, shape_of_targets
from jaxent.features.base import FeatureMap, as_names, default_names
from jaxent.features.per_feature import FeatureOrder, is_labelled
from jaxent.inputs.arrays import numbers
from jaxent.inputs.labels import Labels, cells_of, columns_of, index_of
from jaxent.inputs.matching import same_rows
from jaxent.models.closure import Closure
from jaxent.models.family import Family
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem

_MOST_APART = 3e-3  # of a spread or a variance, which leaves derivatives within about 1%


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Statistics(FeatureMap):
    """What is known of a family's features: their shape and their labels."""

    shape: tuple[int, ...]
    labels: Labels | None

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def feature_labels(self) -> list[Labels]:
        return [self.labels] if self.labels else []


@pytree
class FamilyProblem(Problem):
    family: Family
    statistics: Statistics
    constraints: Constraints
    dtype: np.dtype = static()
    placement: jax.sharding.NamedSharding | None = static(default=None)

    @property
    def model(self) -> Family:  # type: ignore[override]
        return self.family

    @property
    def weight_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.statistics.shape

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        labels = self.statistics.labels
        return default_names(self.size) if labels is None else labels.names

    @property
    def data_eps(self) -> float:
        return self.family.function.data_eps

    def keeps_its_digits(self, weights: Array) -> Array:
        """A function may subtract an offset from data that float32 has already spoilt."""
        if self.family.function.wide is None:
            return True
        narrow, wide = (x.expand(weights, False) for x in (self.family, widen(self.family)))
        spread = jnp.sqrt(jnp.abs(wide.variance))
        means = jnp.abs(narrow.mean - wide.mean) <= _MOST_APART * spread
        variances = jnp.abs(narrow.variance - wide.variance) <= _MOST_APART * spread**2
        return ((means & variances) | (spread == 0)).all()

    def arranged(self, data: Any, name: str) -> Any:
        return FeatureOrder(self.statistics).arrange(data, name)

    def __repr__(self) -> str:
        name = self.family.function.program.name
        return f"Problem(the family of {name}, weights {list(self.weight_shape)}, {self.dtype})"


@on_automatic_axes
def family_problem(
    log_partition: Callable[..., Any],
    targets: Any,
    *,
    args: Any = (),
    support: Callable[..., Any] | None = None,
    names: Any = None,
    l2: Any = None,
    l1: Any = None,
) -> Problem:
    """The member of your own exponential family that has some moments.

    The dual is w·b − A(w), and `jax.grad` of A gives the moments. There is no list of outcomes, so
    the solution's `probs` is None.

    Args:
        log_partition: `A(weights, *args)`, a convex scalar that JAX can differentiate twice. It
            should be NaN or infinite outside its domain. If zero is outside, `solve` needs `init`.
        targets: The wanted moments, or constraints on them. The weights have their shape.
        args: More arguments of both functions. They may close over arrays instead. Either way,
            `jit`, `vmap` and `grad` reach those.
        support: `support(u, *args)`: the most that u·f can average. With it, targets that are out
            of reach are proved `INFEASIBLE`; without it, their solve fails to converge.
        names: A name for each weight, in flat order. By default, any labels of the targets.
        l2: Subtracts ½·l2·w² from the dual. A scalar, or one for each weight.
        l1: Subtracts l1·|w| likewise.

    >>> import jax.numpy as jnp, jaxent
    >>> poisson = jaxent.family_problem(jnp.exp, 3.0)
    >>> print(jnp.exp(jaxent.solve(poisson).weights).round(6))
    3.0
    """
    if not callable(log_partition):
        raise TypeError(f"log_partition must be a function, not {type(log_partition).__name__}.")
    if targets is None:
        raise ValueError("family_problem needs targets: the means of the sufficient statistics.")
    shape = shape_of_targets(targets)
    if 0 in shape:
        raise ValueError(f"targets must not be empty; the shape is {shape}.")
    labels = as_names(names, int(np.prod(shape))) or labels_of(targets, shape)
    statistics = Statistics(shape, labels)
    goals = arranged_goals(FeatureOrder(statistics), targets, l1, l2)
    dtype = float_dtype(*(x for x in jax.tree.leaves(goals.targets) if hasattr(x, "dtype")))
    args, like = _as_arrays(args, labels), jax.ShapeDtypeStruct(shape, dtype)
    function = Closure.of(log_partition, args, like, "log_partition").with_rules(like)
    highest = support and Closure.of(support, args, like, "support")
    family = Family(function, highest)
    if dtype == np.float32:
        function = function.with_float64(log_partition, args, shape)
        highest = support and highest and highest.with_float64(support, args, shape)
        # A margin in float32 could refute targets that float64 finds on a face.
        family = family if highest and not highest.wide else Family(function, highest)
    return FamilyProblem(family, statistics, build_constraints(goals, statistics, 0, dtype), dtype)


def labels_of(targets: Any, shape: tuple[int, ...]) -> Labels | None:
    fields = targets.ends if isinstance(targets, Constraints) else (targets,)
    found = (_labels_of_field(field, shape) for field in fields if is_labelled(field))
    labels = next((each for each in found if each is not None and not each.is_default), None)
    return None if labels is None else Labels(tuple(labels.keys))


def _labels_of_field(field: Any, shape: tuple[int, ...]) -> Labels | None:
    index, columns = index_of(field), columns_of(field, "targets")
    if columns is None:
        return index if len(shape) == 1 else None
    if 1 in shape:
        return columns if shape[0] == 1 else index
    if index is None or (index.is_default and columns.is_default):
        return None
    return cells_of([index, columns])


def _as_arrays(args: Any, labels: Labels | None) -> tuple:
    """Frames become arrays, so those of one length must have the same rows."""
    args = args if isinstance(args, tuple) else tuple(args) if isinstance(args, list) else (args,)
    paths, structure = jax.tree.flatten_with_path(args)
    named = {f"args{jax.tree_util.keystr(path)}": leaf for path, leaf in paths}
    frames = {name: leaf for name, leaf in named.items() if is_labelled(leaf)}
    for length in set(map(len, frames.values())):
        same_rows({name: index_of(x) for name, x in frames.items() if len(x) == length})
    for name, frame in frames.items():
        _same_order(labels, index_of(frame), f"the index of {name}")
        _same_order(labels, columns_of(frame, name), f"the columns of {name}")
    leaves = [numbers(leaf, name) if name in frames else leaf for name, leaf in named.items()]
    return jax.tree.unflatten(structure, leaves)


def _same_order(labels: Labels | None, found: Labels | None, name: str) -> None:
    """The function may pair them with the weights or pick them by place, so neither is moved."""
    if labels is None or found is None or found.is_default or len(found) != len(labels):
        return
    if list(found.keys) != list(labels.keys) and {*found.keys} == {*labels.keys}:
        raise ValueError(
            f"The weights and {name} have the same labels in different orders, and log_partition "
            "sees only arrays. Put them in one order, or pass that order as names=."
        )
