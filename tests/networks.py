"""Ising and Potts models by their definitions, in NumPy."""

import gzip
import itertools

import numpy as np
from cases import data_file
from scipy.special import expit, logsumexp

CODINGS = [(-1, 1), (0, 1)]


def lines(name):
    with gzip.open(data_file(name), "rt") as file:
        return [line.strip() for line in file if not line.startswith(">")]


def recorded(name):
    return 2 * np.array([list(line) for line in lines(f"{name}.txt.gz")], int) - 1


def states_of(sites, states):
    return np.array(list(itertools.product(states, repeat=sites)))


def products(spins):
    first, second = np.triu_indices(spins.shape[1], 1)
    return np.hstack([spins, spins[:, first] * spins[:, second]]).astype(float)


def indicators(codes, states):
    hot = np.eye(states)[codes]
    pairs = itertools.combinations(hot.swapaxes(0, 1), 2)
    blocks = [hot, *(a[:, :, None] * b[:, None] for a, b in pairs)]
    return np.hstack([block.reshape(len(codes), -1) for block in blocks])


def conditionals(weights, samples, states, features):
    """log P of each state of each site given the rest, by changing that site."""
    scores = np.zeros((*samples.shape, len(states)))
    for i, (a, state) in itertools.product(range(samples.shape[1]), enumerate(states)):
        scores[:, i, a] = (
            features(np.where(np.arange(samples.shape[1]) == i, state, samples)) @ weights
        )
    return scores - logsumexp(scores, 2, keepdims=True)


def correlated_spins(seed, count, sites, coding=(-1, 1), common=0.8, level=-0.4):
    rng = np.random.default_rng(seed)
    latent = level + common * rng.normal(size=(count, 1)) + rng.normal(size=(count, sites))
    return np.array(coding)[(latent > 0).astype(int)]


def related_codes(seed, count, sites, states):
    rng = np.random.default_rng(seed)
    codes = rng.choice(states, (count, sites), p=rng.dirichlet(np.full(states, 3)))
    for i in range(1, sites):
        codes[:, i] = np.where(rng.random(count) < 0.3, (codes[:, i - 1] + i) % states, codes[:, i])
    return codes


def gibbs(fields, couplings, chains, sweeps, seed=0):
    """Plain chains in ±1, from random states."""
    rng = np.random.default_rng(seed)
    spins = rng.choice([-1.0, 1.0], (len(fields), chains))
    for i in list(range(len(fields))) * sweeps:
        spins[i] = 2.0 * (rng.random(chains) < expit(2 * (fields[i] + couplings[i] @ spins))) - 1
    return spins.T
