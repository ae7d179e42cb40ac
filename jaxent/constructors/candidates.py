"""Inputs with an entry for each context or candidate, where all contexts have Y candidates."""

import math
from typing import Any

from jaxent._arrays import Array
from jaxent.constructors.assembly import Data
from jaxent.constructors.priors import read_prior
from jaxent.features.base import FeatureMap
from jaxent.features.combined import named_indexes
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import check_shape, require
from jaxent.inputs.labels import columns_of, index_of
from jaxent.inputs.matching import Axis, row_index, same_rows


class Candidates:
    """Reads such inputs. Their rows must agree, and their columns are matched to the outcomes.

    Attributes:
        indexes: The row labels of each input that has been read.
    """

    def __init__(self, features: FeatureMap, name: str = "features") -> None:
        if len(features.rows) != 2:
            raise ValueError(
                f"{name} must have shape [N, Y, k], but have {(*features.rows, features.size)}. "
                "For a long table, with a row for each candidate, give the id of each row's set "
                "as groups=."
            )
        self.shape, self.indexes = features.rows, named_indexes(features, name)
        self._outcomes = Axis("the outcomes", features.outcome_labels)

    def read(self, given: Data) -> Data:
        observed, sample_weight, mask, prior = given[:4]
        if observed is not None:
            observed = self._observed(observed)
        if mask is not None:
            mask = self._table(mask, numbers(mask, "mask"), "mask")
            check_shape(mask, "mask", self.shape)
        self.indexes["sample_weight"] = row_index(sample_weight, "sample_weight")
        prior = read_prior(prior, self._prior)
        same_rows(self.indexes)
        contexts = (x for x in self.indexes.values() if x and len(x) == self.shape[0])
        return Data(observed, sample_weight, as_mask(mask), prior, next(contexts, None))

    def _table(self, data: Any, values: Array, name: str) -> Array:
        """`[N, Y]`, which may be given flat. Other shapes are left to the caller."""
        self.indexes[name] = row_index(data, name)
        if values.shape == (math.prod(self.shape),) != self.shape[:1]:
            return values.reshape(self.shape)
        is_table = values.ndim == 2
        return self._outcomes.arrange(values, columns_of(data, name), name) if is_table else values

    def _observed(self, data: Any) -> Array:
        given = numbers(data, "observed")
        observed = self._table(data, given, "observed")
        if observed.ndim == given.ndim:
            return observed
        choices = (observed != 0).sum(1)
        is_binary = ((observed == 0) | (observed == 1)).all()
        miscut = is_binary & (choices == 0).any() & (choices > 1).any()
        complaint = (
            f"is flat, and cutting it into sets of {self.shape[1]} rows leaves some with no choice "
            "and others with several. If the table is unsorted or its sets differ in size, give "
            "the id of each row's set as groups=. If the sets are right, reshape it to [N, Y]."
        )
        return require(~miscut, observed, "observed", complaint)

    def _prior(self, data: Any) -> Array:
        values = numbers(data, "prior")
        per_row = values.shape == (math.prod(self.shape),) != self.shape[1:]
        if values.ndim != 1 or per_row:
            return self._table(data, values, "prior")
        return self._outcomes.arrange(values, index_of(data), "prior")


def as_mask(mask: Array | None) -> Array | None:
    if mask is None:
        return None
    require((mask == 0) | (mask == 1), mask, "mask", "= {} is neither true nor false.")
    return mask.astype(bool)
