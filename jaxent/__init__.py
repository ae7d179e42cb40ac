"""Information measures and maximum-entropy models in JAX."""

from jaxent import features, information
from jaxent._arrays import Logits
from jaxent.constraints import Constraints, at_least, at_most, between, equal
from jaxent.constructors import classification_problem, conditional_problem, moment_problem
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
from jaxent.fitting.diagnosis import Diagnosis, diagnose
from jaxent.fitting.solution import Solution
from jaxent.fitting.solve import BoundaryWarning, SolveError, solve
from jaxent.information import *  # noqa: F403
from jaxent.problem import Problem
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import Newton
from jaxent.solvers.scaling import GIS, IIS
