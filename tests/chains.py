"""Short chains, and their answers by listing every path."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

LENGTHS = [3, 0, 1, 4, 2, 4]


class Listed(NamedTuple):
    """Every path of one sequence that is allowed, the likeliest first."""

    paths: np.ndarray
    log_probs: np.ndarray
    log_z: float
    marginals: np.ndarray


def listed(scores, links, lengths, allowed=None, mask=None):
    links = links if allowed is None else np.where(allowed, links, -np.inf)
    scores = scores if mask is None else np.where(mask, scores, -np.inf)
    found = []
    for own in np.split(scores, np.cumsum(lengths)[:-1]):
        paths = np.array(list(itertools.product(range(len(links)), repeat=len(own))), int)
        totals = own[np.arange(len(own)), paths].sum(1) + links[paths[:, :-1], paths[:, 1:]].sum(1)
        order = np.argsort(-totals)[: np.isfinite(totals).sum()]
        paths, log_z = paths[order], logsumexp(totals)
        log_probs = totals[order] - log_z
        marginals = np.einsum("p,ptk->tk", np.exp(log_probs), np.eye(len(links))[paths])
        found.append(Listed(paths, log_probs, log_z, marginals))
    return found


def marginals(found):
    return np.vstack([each.marginals for each in found])


def log_likelihoods(found, y):
    own = np.split(np.asarray(y), np.cumsum([len(each.marginals) for each in found])[:-1])
    return np.array(
        [x.log_probs[(x.paths == path).all(1)][0] for x, path in zip(found, own, strict=True)]
    )


def draw(seed, lengths=LENGTHS, d=4, K=3, forbids=False):
    """Inputs with many zeros, labels that `allowed` permits, and `allowed`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(sum(lengths), d)) * (rng.random((sum(lengths), d)) < 0.6)
    allowed = (rng.random((K, K)) < 0.6) | np.roll(np.eye(K, dtype=bool), 1, 1) | (not forbids)
    y = [0]
    for _ in range(len(X)):
        y.append(rng.choice(np.flatnonzero(allowed[y[-1]])))
    return X, np.array(y[1:]), allowed


def text(seed, sequences, K=5, words=300):
    """Dicts and labels from a hidden Markov model, with words of very uneven frequency."""
    rng = np.random.default_rng(seed)
    links, emissions = rng.dirichlet(np.full(K, 0.5), K), rng.dirichlet(np.full(words, 0.05), K)
    X, y = [], []
    for length in rng.integers(1, 25, sequences):
        labels = [rng.integers(K)]
        while len(labels) < length:
            labels.append(rng.choice(K, p=links[labels[-1]]))
        said = [f"w{np.searchsorted(emissions[k].cumsum(), rng.random())}" for k in labels]
        X.append(
            [
                {"word": word, "pair": last + word, "last": last, "odd": word[-1] in "13579"}
                for last, word in itertools.pairwise(["", *said])
            ]
        )
        y.append([f"L{k}" for k in labels])
    return X, y


def flat(sequences):
    return list(itertools.chain.from_iterable(sequences))
