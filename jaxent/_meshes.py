"""Meshes with explicit axes, such as `jax.make_mesh` gives.

On them a sum over sharded rows must say where its result goes. jaxent leaves that to the compiler:
its public functions run on the same mesh with automatic axes, and hand back explicit results.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxent.problem import Problem

_ON_HOST = (np.ndarray, list, dict, float, int, type(None))
Function = TypeVar("Function", bound=Callable)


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


def _retyped(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
    """The same array on a mesh that differs only in the types of its axes."""
    if not isinstance(array, jax.Array) or jax.typeof(array).sharding.mesh.empty:
        return array
    if isinstance(array, jax.core.Tracer):
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(array, spec)
    placed: Any = array.sharding
    if not isinstance(placed, NamedSharding):  # it was made from no sharded input
        return jax.device_put(np.asarray(array))
    return jax.device_put(array, placed.update(mesh=placed.mesh.update(axis_types=mesh.axis_types)))


def _is_problem(node: Any) -> bool:
    return isinstance(node, Problem)


def _unplaced(node: Any) -> Any:
    """So that the public functions called within leave their results on automatic axes."""
    return dataclasses.replace(node, placement=None) if _is_problem(node) else node


def _parts(arguments: Iterable) -> list:
    """The arrays and problems among the arguments. A long list would be slow to flatten."""
    chosen = [argument for argument in arguments if not isinstance(argument, _ON_HOST)]
    return chosen and jax.tree.leaves(chosen, is_leaf=_is_problem)


def on_automatic_axes(function: Function) -> Function:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves = _parts((*args, *kwargs.values()))
        placement = _placement(leaves)
        if placement is None:
            return function(*args, **kwargs)
        mesh: Any = placement.mesh
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        retyped = functools.partial(_retyped, mesh=automatic, spec=PartitionSpec())
        args, kwargs = jax.tree.map(
            retyped, jax.tree.map(_unplaced, (args, kwargs), is_leaf=_is_problem)
        )
        with jax.sharding.use_abstract_mesh(automatic):
            result = function(*args, **kwargs)
        if isinstance(result, Problem):
            return dataclasses.replace(result, placement=placement)
        rows = next((leaf.features.rows for leaf in leaves if isinstance(leaf, Problem)), None)

        def explicit(leaf: Any) -> Any:
            by_row = rows and getattr(leaf, "shape", ()) in (rows, rows[:1])
            return _retyped(leaf, mesh, placement.spec if by_row else PartitionSpec())

        return jax.tree.map(explicit, result)

    return cast(Function, wrapped)
