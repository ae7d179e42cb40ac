"""Feature maps: linear maps from weights to scores, for when an `[N, Y, k]` array will not do."""

from jaxent.features.base import FeatureMap
from jaxent.features.categorical import categorical, levels_of
from jaxent.features.combined import concatenate, crossed
from jaxent.features.dense import dense
from jaxent.features.dicts import from_dicts
from jaxent.features.functions import from_functions
from jaxent.features.margins import margins
from jaxent.features.sparse import sparse

__all__ = [
    "FeatureMap",
    "categorical",
    "concatenate",
    "crossed",
    "dense",
    "from_dicts",
    "from_functions",
    "levels_of",
    "margins",
    "sparse",
]
