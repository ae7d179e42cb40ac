"""A pytree in few arrays, since each one that a loop carries takes a kernel to compile."""

from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static

_MOST_STACKED = 8  # XLA splits a longer stack into several kernels
_LONGEST = 2**13  # and fills a stack far more slowly than a lone array


@pytree
class Packed[T]:
    """Its small float64 leaves are stacked with others of their shape.

    Attributes:
        places: For each stack, which leaves it holds. A lone leaf is held as it is.
    """

    stacks: tuple[Array, ...]
    places: tuple[tuple[int, ...], ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, tree: T) -> Packed[T]:
        leaves, structure = jax.tree.flatten(tree)
        alike: dict[Any, list[int]] = {}
        for i, leaf in enumerate(leaves):
            small = np.ndim(leaf) <= 1 and np.size(leaf) <= _LONGEST
            stacks = small and jax.numpy.result_type(leaf) == np.float64
            alike.setdefault(np.shape(leaf) if stacks else i, []).append(i)
        places = tuple(
            tuple(group[start : start + _MOST_STACKED])
            for group in alike.values()
            for start in range(0, len(group), _MOST_STACKED)
        )
        return cls(_stacked(leaves, places), places, structure)

    def holding(self, tree: T) -> Packed[T]:
        """Another tree of the same form, with the types of this one."""
        stacks = _stacked(self.structure.flatten_up_to(tree), self.places)
        typed = (new.astype(old.dtype) for new, old in zip(stacks, self.stacks, strict=True))
        return Packed(tuple(typed), self.places, self.structure)

    def unpacked(self) -> T:
        leaves: dict[int, Array] = {}
        for stack, place in zip(self.stacks, self.places, strict=True):
            leaves.update(zip(place, stack if len(place) > 1 else [stack], strict=True))
        return jax.tree.unflatten(self.structure, [leaves[i] for i in sorted(leaves)])


def _stacked(leaves: list[Array], places: tuple[tuple[int, ...], ...]) -> tuple[Array, ...]:
    parts = ([leaves[i] for i in place] for place in places)
    return tuple(namespace(*leaves).array(x if len(x) > 1 else x[0], copy=None) for x in parts)
