"""The ways to state a problem, one in each file. Data is converted and checked here, once."""

from jaxent.constructors.chain import chain_problem
from jaxent.constructors.classification import classification_problem
from jaxent.constructors.conditional import conditional_problem
from jaxent.constructors.density import density_problem
from jaxent.constructors.family import family_problem
from jaxent.constructors.moment import moment_problem
from jaxent.constructors.networks import ising_problem, potts_problem

__all__ = [
    "chain_problem",
    "classification_problem",
    "conditional_problem",
    "density_problem",
    "family_problem",
    "ising_problem",
    "moment_problem",
    "potts_problem",
]
