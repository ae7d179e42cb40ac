"""The two-way tables of a network's targets. An empty cell puts its solution on the boundary."""

from typing import NamedTuple

import jax
import numpy as np

from jaxent._float64 import rounding, widen
from jaxent.network_problem import EnumeratedProblem, NetworkProblem

_MOST_CELLS = 1000  # that are reported


class Cell(NamedTuple):
    """Some sites in some states, and the features whose targets give that its probability."""

    name: str
    probability: float
    sites: tuple[int, ...]
    codes: tuple[int, ...]
    features: tuple[int, ...]


def empty_cells(problem: NetworkProblem) -> list[Cell]:
    """Those that hard equalities leave empty, after any that they make negative."""
    network, slack = problem.network, 64 * rounding(problem.constraints)
    with jax.enable_x64(True):
        bounds = jax.device_get(widen(problem).bounds)
    exact = (bounds.variance == 0) & np.equal(*bounds.ends)
    means = np.where(exact, bounds.lower, np.nan)
    sites, width, (first, second) = network.sites, network.width, np.triu_indices(network.sites, 1)
    singles, pairs = np.split(means, [network.inputs])
    singles, pairs = singles.reshape(sites, width), pairs.reshape(-1, width, width)
    pairs = pairs if problem.is_likelihood else pairs / 2  # each is a feature of both its sites
    if network.is_ising:
        # The indicator of a state is linear in the spin: (s − other) / (state − other).
        other = np.array(network.states[::-1])
        span, shifted = other[::-1] - other, np.where(other != 0, other * singles, 0)
        pairs = pairs - shifted[first, None] - shifted[second, :, None] + np.outer(other, other)
        singles, pairs = (singles - other) / span, pairs / np.outer(span, span)

    def cell(probability: float, where: tuple, codes: tuple, pair: int | None) -> Cell:
        features = [i * width + a % width for i, a in zip(where, codes, strict=True)]
        if pair is not None:
            own = network.inputs + (pair * width + codes[0] % width) * width + codes[1] % width
            felt = [network.is_ising and network.states[1 - b] != 0 for b in codes[::-1]]
            features = [own, *(j for j, is_felt in zip(features, felt, strict=True) if is_felt)]
        parts = (f"{names[i]} = {network.states[a]}" for i, a in zip(where, codes, strict=True))
        probability = probability if probability < -slack else 0
        return Cell(" with ".join(parts), probability, where, codes, tuple(features))

    names, absent = network.site_names, singles <= slack
    implied = (absent[first, :, None] | absent[second, None]) & (pairs >= -slack)
    found = [cell(singles[i, a], (i,), (a,), None) for i, a in np.argwhere(absent).tolist()]
    places = np.argwhere((pairs <= slack) & ~implied)
    places = places[np.argsort(pairs[tuple(places.T)] >= -slack, kind="stable")[:_MOST_CELLS]]
    for pair, a, b in places.tolist():
        found.append(cell(pairs[pair, a, b], (first[pair], second[pair]), (a, b), pair))
    return sorted(found, key=lambda cell: cell.probability)


def vanishing_states(problem: NetworkProblem, cells: list[Cell]) -> np.ndarray | None:
    """Shaped like an exact model's `probs`."""
    if not isinstance(problem, EnumeratedProblem):
        return None
    vanishing = np.zeros((2,) * problem.network.sites, bool)
    for cell in cells:
        np.moveaxis(vanishing, cell.sites, range(len(cell.sites)))[cell.codes] = True
    return vanishing.ravel()
