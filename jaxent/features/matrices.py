"""Feature maps as plain matrices on the host, for work that must not compile for each shape."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxent._arrays import is_traced
from jaxent.features.base import FeatureMap
from jaxent.features.categorical import Categorical
from jaxent.features.combined import Concatenation
from jaxent.features.dense import Dense
from jaxent.features.dicts import Attributes
from jaxent.features.selection import Columns
from jaxent.features.sparse import Sparse


def matrix_of(features: FeatureMap) -> Any:
    """An array or a CSR matrix; None if the map is traced, or of the user's own kind."""
    from scipy import sparse

    if is_traced(features):
        return None
    match features:
        case Dense():
            return np.asarray(features.values)
        case Attributes():
            return features.to_csr()
        case Sparse():
            pieces = jax.device_get(features.by_row)
            groups = [()] if features.sharding is None else range(len(pieces.values))
            parts = (jax.tree.map(lambda x, i=i: x[i], pieces) for i in groups)
            return sparse.vstack([part.to_csr(features.size) for part in parts], "csr")
        case Categorical():
            codes, values = np.asarray(features.codes), np.asarray(features.values, float)
            offsets = np.arange(len(codes) + 1) * codes.shape[1]
            shape = len(codes), features.size
            matrix = sparse.csr_array((values.ravel(), codes.ravel(), offsets), shape, copy=True)
            matrix.eliminate_zeros()
            return matrix
        case Columns():
            source = matrix_of(features.source)
            return None if source is None else source[:, features.places]
        case Concatenation():
            blocks = list(map(matrix_of, features.parts))
            if any(block is None for block in blocks):
                return None
            if all(isinstance(block, np.ndarray) for block in blocks):
                return np.hstack(blocks)
            return sparse.hstack([sparse.csr_array(x, dtype=float) for x in blocks], "csr")
    return None


@dataclasses.dataclass(frozen=True)
class Outline:
    """A map with shapes in place of its arrays: enough to code new data, and hashable."""

    structure: Any
    shapes: tuple

    @classmethod
    def of(cls, features: FeatureMap) -> Outline:
        def has_index(node: Any) -> bool:
            return isinstance(node, Dense | Categorical | Attributes)

        def without_index(node: Any) -> Any:
            return dataclasses.replace(node, row_labels=None) if has_index(node) else node

        leaves, structure = jax.tree.flatten(
            jax.tree.map(without_index, features, is_leaf=has_index)
        )
        return cls(structure, tuple(jax.ShapeDtypeStruct(np.shape(x), bool) for x in leaves))

    @property
    def map(self) -> FeatureMap:
        return jax.tree.unflatten(self.structure, self.shapes)
