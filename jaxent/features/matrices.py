"""Feature maps as plain matrices on the host, for work that must not compile for each shape."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxent._arrays import is_traced
from jaxent.features.base import FeatureMap
from jaxent.features.categorical import Categorical
from jaxent.features.combined import Concatenation, as_map
from jaxent.features.dense import Dense
from jaxent.features.dicts import Attributes
from jaxent.features.selection import Columns
from jaxent.features.sparse import Sparse, compressed
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.checks import finite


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


def as_view(data: Any) -> FeatureMap:
    """`as_map`, for a caller that wants the matrix: a sparse one is not cut into pieces first."""
    if not is_sparse(data):
        return as_map(data)
    csr = compressed(data)
    csr.eliminate_zeros()
    return Attributes(csr.data, csr.indices, csr.indptr, csr.shape[1])


def require_finite(matrix: Any, name: str, columns: Any) -> None:
    """A sparse matrix was checked when it was read."""
    if isinstance(matrix, np.ndarray):
        finite(matrix, name, columns)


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
