"""Information measures and maximum-entropy models in JAX."""

from jaxent import datasets, features
from jaxent._arrays import Logits
from jaxent.constraints import Constraints, at_least, at_most, between, equal
from jaxent.constructors import (
    chain_problem,
    classification_problem,
    conditional_problem,
    family_problem,
    moment_problem,
)
from jaxent.decoding import decode, sample
from jaxent.diagnosis import Diagnosis, diagnose
from jaxent.duality import (
    context_shares,
    dual,
    empirical_distribution,
    empirical_moments,
    lagrangian,
    log_likelihood,
    log_partition,
    log_probs,
    moments,
    primal,
    probs,
)
from jaxent.fitting.solution import Solution
from jaxent.fitting.solve import BoundaryWarning, SolveError, solve
from jaxent.inference import (
    FitStatistics,
    effective_sample_size,
    fit_statistics,
    reweighted_mean,
    standard_errors,
    weight_covariance,
)
from jaxent.information import (
    conditional_entropy,
    conditional_mutual_information,
    contingency,
    cross_entropy,
    entropy,
    estimate_entropy,
    estimate_mutual_information,
    information_gain,
    joint_entropy,
    js_divergence,
    kl_divergence,
    mutual_information,
    normalized_mutual_information,
    pairwise_kl,
    pairwise_mutual_information,
    perplexity,
    pointwise_mutual_information,
    renyi_divergence,
    renyi_entropy,
    total_correlation,
    tsallis_entropy,
)
from jaxent.prediction import predict
from jaxent.problem import Problem
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import Newton
from jaxent.solvers.scaling import GIS, IIS
from jaxent.summaries import Summary, summary
from jaxent.verification import Report, verify

__all__ = [
    "BoundaryWarning",
    "Constraints",
    "Diagnosis",
    "FitStatistics",
    "GIS",
    "IIS",
    "Logits",
    "Newton",
    "Problem",
    "Report",
    "Solution",
    "SolveError",
    "Status",
    "Summary",
    "at_least",
    "at_most",
    "between",
    "chain_problem",
    "classification_problem",
    "conditional_entropy",
    "conditional_mutual_information",
    "conditional_problem",
    "context_shares",
    "contingency",
    "cross_entropy",
    "datasets",
    "decode",
    "diagnose",
    "dual",
    "effective_sample_size",
    "empirical_distribution",
    "empirical_moments",
    "entropy",
    "equal",
    "estimate_entropy",
    "estimate_mutual_information",
    "family_problem",
    "features",
    "fit_statistics",
    "information_gain",
    "joint_entropy",
    "js_divergence",
    "kl_divergence",
    "lagrangian",
    "log_likelihood",
    "log_partition",
    "log_probs",
    "moment_problem",
    "moments",
    "mutual_information",
    "normalized_mutual_information",
    "pairwise_kl",
    "pairwise_mutual_information",
    "perplexity",
    "pointwise_mutual_information",
    "predict",
    "primal",
    "probs",
    "renyi_divergence",
    "renyi_entropy",
    "reweighted_mean",
    "sample",
    "solve",
    "standard_errors",
    "summary",
    "total_correlation",
    "tsallis_entropy",
    "verify",
    "weight_covariance",
]
