"""Public functions of problems take input on explicit meshes, and give results on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxent._compiled import numpy_rules
from jaxent.inputs import meshes
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem

_ON_HOST = (np.ndarray, list, dict, float, int, type(None))


def _placement(leaves: list) -> NamedSharding | None:
    """The explicit mesh in use, if there is one, and how the rows lie on it."""
    shardings = [
        leaf.placement if isinstance(leaf, Problem) else jax.typeof(leaf).sharding
        for leaf in leaves
        if isinstance(leaf, jax.Array | Problem)
    ]
    explicit = [s for s in shardings if s is not None and s.mesh.explicit_axes]
    if explicit:
        rows = next((s.spec[0] for s in explicit if len(s.spec) and s.spec[0]), None)
        return NamedSharding(explicit[0].mesh, PartitionSpec(rows))
    mesh = jax.sharding.get_abstract_mesh()
    return NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None


def _is_problem(node: Any) -> bool:
    return isinstance(node, Problem)


def _unplaced(node: Any) -> Any:
    """So that the public functions called within leave their results on automatic axes."""
    return dataclasses.replace(node, placement=None) if _is_problem(node) else node


def _parts(arguments: Iterable) -> list:
    """The arrays and problems among the arguments. A long list would be slow to flatten."""
    chosen = [argument for argument in arguments if not isinstance(argument, _ON_HOST)]
    return chosen and jax.tree.leaves(chosen, is_leaf=lambda x: isinstance(x, Problem | dict))


def on_automatic_axes[Function: Callable](function: Function) -> Function:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves = _parts((*args, *kwargs.values()))
        placement = _placement(leaves)
        if placement is None:
            with numpy_rules():
                return function(*args, **kwargs)
        arguments = jax.tree.map(_unplaced, (args, kwargs), is_leaf=_is_problem)
        with numpy_rules():
            result = meshes.with_automatic_axes(
                lambda args, kwargs: function(*args, **kwargs), arguments, placement.mesh
            )
        if isinstance(result, Problem):
            return dataclasses.replace(result, placement=placement)  # type: ignore[type-var]
        rows = next((x.features.rows for x in leaves if isinstance(x, TableProblem)), None)

        def explicit(leaf: Any) -> Any:
            by_row = rows and getattr(leaf, "shape", ()) in (rows, rows[:1])
            return meshes.retyped(
                leaf, placement.mesh, placement.spec if by_row else PartitionSpec()
            )

        return jax.tree.map(explicit, result)

    return cast(Function, wrapped)
