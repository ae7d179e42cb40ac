"""The mesh that the input lies on.

On explicit axes, such as `jax.make_mesh` gives, a sum over sharded rows must say where its result
goes. jaxent leaves that to the compiler: it runs on the same mesh with automatic axes, and hands
back explicit results.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def shardings(tree: Any) -> list[NamedSharding]:
    """What the types of the JAX arrays say of their place. On automatic axes, only the mesh."""
    leaves = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return [jax.typeof(leaf).sharding for leaf in leaves]


def count_devices(tree: Any) -> int:
    """Over how many devices these arrays may be spread."""
    if isinstance(tree, np.ndarray):
        return 1
    meshes = (sharding.mesh for sharding in shardings(tree))
    sizes = (map(mesh.shape.get, (*mesh.auto_axes, *mesh.explicit_axes)) for mesh in meshes)
    return max(map(math.prod, sizes), default=1)


def with_automatic_axes(function: Callable[..., Any], arguments: Any, mesh: Any) -> Any:
    """`function(*arguments)`, for input on an explicit mesh. The results are left automatic."""
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    arguments = jax.tree.map(lambda leaf: retyped(leaf, automatic, PartitionSpec()), arguments)
    with jax.sharding.use_abstract_mesh(automatic):
        return function(*arguments)


def retyped(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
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


def of_rows(data: Any, given: Any) -> NamedSharding | None:
    """Where rows are to lie, on automatic axes: as `given`, or over the mesh that `data` is on."""
    given = given or getattr(data, "sharding", None)
    if given is None:
        if count_devices(data) == 1:
            return None
        leaves = [x for x in jax.tree.leaves(data) if count_devices(x) > 1]
        traced = isinstance(leaves[0], jax.core.Tracer)
        mesh = (jax.typeof(leaves[0]) if traced else leaves[0]).sharding.mesh
        given = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if not isinstance(given, NamedSharding) or any(given.spec[1:]):
        raise ValueError(f"sharding must be a NamedSharding of the rows alone, not {given}.")
    mesh = given.mesh.update(axis_types=(AxisType.Auto,) * len(given.mesh.axis_names))
    return NamedSharding(mesh, PartitionSpec(*given.spec[:1]))


def count_parts(sharding: NamedSharding | None) -> int:
    """Into how many parts it cuts the rows."""
    size = 1 if sharding is None else sharding.mesh.size
    return size if sharding is None else size // sharding.shard_shape((size,))[0]


def placed(tree: Any, sharding: NamedSharding) -> Any:
    """Arrays, sharded along their first axis."""
    if isinstance(sharding.mesh, jax.sharding.Mesh):
        return jax.device_put(tree, sharding)
    return jax.lax.with_sharding_constraint(tree, sharding)
