"""An Ising model with too many states to list."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jaxent._arrays import Array, Logits, cast_floats, is_traced, pytree, static
from jaxent._compiled import compiled
from jaxent.constraints import Constraints
from jaxent.constructors.assembly import Data, assemble
from jaxent.constructors.targets import Goals, build_constraints
from jaxent.features.network import Network
from jaxent.features.per_feature import FeatureOrder
from jaxent.features.spins import AllStates, SomeStates
from jaxent.inputs.sites import Sites
from jaxent.models.gibbs import CHAINS, Draws, gibbs, most_sweeps
from jaxent.models.table import Table
from jaxent.network_problem import NetworkProblem
from jaxent.problem import Problem
from jaxent.table_problem import TableProblem

UNTRACEABLE = (
    "A sampled fit decides in Python when its draws agree, so it cannot be traced. Loop over its "
    "inputs, or use method='exact' or 'pseudo' under jit, vmap and grad."
)
_HEAT, _MOST_HEAT = 2.0, 0.3  # in standard deviations of the score, and as a share of the weights
scores_of = compiled(SomeStates.scores)


@pytree
class SampledProblem(NetworkProblem):
    """An Ising model that is known only through its draws.

    Attributes:
        total: The total weight of the data behind the targets, if there was any.
        draws: How many a fit is checked with.
    """

    features: AllStates
    constraints: Constraints
    total: Array | None
    key: Array
    draws: int = static()
    dtype: np.dtype = static()
    placement: jax.sharding.NamedSharding | None = static(default=None)
    method = "sampled"

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.features.network

    @property
    def model(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "A sampled model's log Z is known only by its draws, so this cannot be done exactly. "
            "Its solution holds estimates, with their errors in `solution.details`."
        )

    @property
    def work(self) -> int:
        return self.draws * self.size

    @property
    def weight_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.network.size,)

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.network.names

    @property
    def n_observations(self) -> Array | None:
        return self.total

    def arranged(self, data: Any, name: str) -> Any:
        return FeatureOrder(self.features).arrange(data, name)

    def drawn(self, weights: Array, count: int, turn: int) -> tuple[Draws, TableProblem]:
        """Fresh draws, and their table, whose prior makes it the model near these weights.

        A quarter come from a hotter model. They show the rare states that a step could make common.
        """
        if is_traced(self, weights):
            raise ValueError(UNTRACEABLE)
        network, weights = self.network, np.asarray(weights, float)
        keys = jax.random.split(jax.random.fold_in(self.key, turn))
        sweeps, records = np.int32(most_sweeps(network, CHAINS)), -(-count // CHAINS)

        def draw(key: Array, weights: Array, records: int) -> Draws:
            room = -(-self.draws // CHAINS)
            found = gibbs(network, CHAINS, room, key, weights, sweeps, np.int32(records))
            return jax.device_get(found)._replace(codes=np.asarray(found.codes)[:records])

        def listed(codes: np.ndarray) -> SomeStates:
            spins = network.encoded(codes.reshape(-1, network.sites), np.dtype(float))
            return SomeStates(jax.device_put(spins), network)

        with jax.enable_x64(True):
            cold = draw(keys[0], weights, records - records // 4)
            spread = np.std(scores_of(listed(cold.codes[0]), weights))
            coldness = 1 - _HEAT / max(float(spread), _HEAT / _MOST_HEAT)
            hot = draw(keys[1], coldness * weights, records // 4)
            found = cold._replace(codes=np.concatenate([cold.codes, hot.codes]))
            features = listed(found.codes)
            scores = np.asarray(scores_of(features, weights))
            prior = Logits(_mixture_prior(scores, coldness, cold, hot))
            offsets = (np.zeros((1, self.size)),)
            table = assemble(features, offsets, scores.dtype, Data(prior=prior), Goals())
            return found, dataclasses.replace(table, constraints=self.constraints.widened())

    def near(self, weights: Array) -> Problem:
        count = min(self.draws, max(2**16, 32 * self.size))
        draws, table = self.drawn(weights, count, 0)
        if not draws.mixed:
            raise ValueError(
                "The Gibbs chains do not mix at these weights, so they estimate nothing."
            )
        with jax.enable_x64(True):
            model = cast_floats(table.model, self.dtype)
        return DrawnProblem(model, self.constraints, self.total, self.weight_shape, self.dtype)


@pytree
class DrawnProblem(Problem):
    """A sampled problem's stand-in near some weights, which shows none of its draws."""

    model: Table
    constraints: Constraints
    total: Array | None
    weight_shape: tuple[int, ...] = static()
    dtype: np.dtype = static()

    @property
    def n_observations(self) -> Array | None:
        return self.total

    @property
    def data_eps(self) -> float:
        return 2.0**-52


def _mixture_prior(scores: np.ndarray, coldness: float, cold: Draws, hot: Draws) -> np.ndarray:
    """Minus the log of how often each draw was to be expected, on the scale of the cold log Z.

    The draws themselves give the ratio of the two Zs more closely than the annealing (Bennett).
    """
    counts = [x.codes[..., 0].size for x in (cold, hot)]
    own = scores - float(cold.log_z)
    other = coldness * scores - float(hot.log_z)
    for _ in range(8):
        prior = -np.logaddexp(own + np.log(counts[0]), other + np.log(counts[1]))
        totals = [np.log(np.exp(x + prior).sum()) for x in (own, other)]
        other -= totals[1] - totals[0]
    return prior - totals[0]


def sampled(
    features: AllStates,
    sites: Sites | None,
    weight: Array | None,
    goals: Goals,
    dtype: np.dtype,
    key: Any,
    draws: int | None,
) -> Problem:
    network, total, worth = features.network, None, 0.0
    if not hasattr(key, "dtype"):
        raise TypeError("method='sampled' needs a key, from jax.random.key.")
    if is_traced(sites and sites.codes, weight, goals, key):
        raise ValueError(UNTRACEABLE)
    if sites is not None:
        spins = network.encoded(sites.codes, np.dtype(float))
        weight = np.ones(len(spins)) if weight is None else np.asarray(weight, float)
        total, worth = weight.sum(), weight.sum() ** 2 / (weight**2).sum()
        pairs = ((spins.T * weight) @ spins)[np.triu_indices(network.sites, 1)]
        if goals.targets is None:
            goals = goals._replace(targets=np.r_[weight @ spins, pairs] / total)
    if draws is None:
        wanted = max(2**16, 4 * worth, 4 * (total or 0), 32 * network.size)
        draws = 1 << (int(min(wanted, 2**25 / network.sites)) - 1).bit_length()
    elif not 16 * max(network.size, 1024) <= draws <= 2**27 // network.sites:
        raise ValueError(
            f"draws is {draws}, but {network.sites} spins need from {16 * max(network.size, 1024)} "
            f"to {2**27 // network.sites}."
        )
    constraints = build_constraints(goals, features, 0, dtype)
    return SampledProblem(features, constraints, total, key, int(draws), dtype)
