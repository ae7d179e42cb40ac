"""Measures of information in distributions, tables and samples."""

from jaxent.information.distributions import (
    cross_entropy,
    entropy,
    js_divergence,
    kl_divergence,
    pairwise_kl,
    perplexity,
)
from jaxent.information.estimators import estimate_entropy, estimate_mutual_information
from jaxent.information.renyi import renyi_divergence, renyi_entropy, tsallis_entropy
from jaxent.information.samples import contingency, information_gain, pairwise_mutual_information
from jaxent.information.tables import (
    conditional_entropy,
    conditional_mutual_information,
    joint_entropy,
    mutual_information,
    normalized_mutual_information,
    pointwise_mutual_information,
    total_correlation,
)

__all__ = [
    "conditional_entropy",
    "conditional_mutual_information",
    "contingency",
    "cross_entropy",
    "entropy",
    "estimate_entropy",
    "estimate_mutual_information",
    "information_gain",
    "joint_entropy",
    "js_divergence",
    "kl_divergence",
    "mutual_information",
    "normalized_mutual_information",
    "pairwise_kl",
    "pairwise_mutual_information",
    "perplexity",
    "pointwise_mutual_information",
    "renyi_divergence",
    "renyi_entropy",
    "total_correlation",
    "tsallis_entropy",
]
