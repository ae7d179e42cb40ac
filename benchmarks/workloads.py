"""Plain calls of jaxent, to compare it with itself. Each builds its data and returns the call."""

from functools import partial

import numpy as np

import jaxent
from benchmarks import classifiers, corpora, sweeps
from benchmarks.harness import correlated


def sweep(size=10):
    features, w = sweeps.tilted(1000, size, 4096)
    return partial(sweeps.swept(sweeps.weights), features, sweeps.means(features, w))


def reweighting(outcomes=250_000, size=50):
    features, (w,) = sweeps.tilted(outcomes, size, 1)
    return partial(sweeps.solution, features, sweeps.means(features, w))


def classifier(X, y):
    classes, y = np.unique(y, return_inverse=True)
    options = {"l2": 1 / len(y), "reference_class": 0 if len(classes) == 2 else None}
    return lambda: jaxent.solve(jaxent.classification_problem(X, y, **options))


def unscaled():
    X, y = classifiers.table(50_000, 54, 7)
    return classifier(X * np.geomspace(1e-2, 1e3, 54), y)


def corpus(name):
    path = corpora.locate(name)
    return path and classifier(*getattr(corpora, name)(path)[:2])


def logit():
    rng = np.random.default_rng(0)
    features = correlated(rng, 50_000, 6, 12)
    chosen = np.argmax(features @ rng.normal(0, 0.4, 12) + rng.gumbel(size=(50_000, 6)), 1)
    return lambda: jaxent.solve(jaxent.conditional_problem(features, chosen))


def raking_data(columns=8):
    rng = np.random.default_rng(0)
    codes = rng.integers(6, size=(200_000, columns))
    mass = np.exp(codes @ rng.normal(0, 0.1, columns))
    return codes, np.concatenate([np.bincount(column, mass) for column in codes.T]) / mass.sum()


def rake(codes, shares):
    features = jaxent.features.categorical(codes, levels=[6] * codes.shape[1])
    return sweeps.solution(features, shares)


WORKLOADS = {
    "Sweep, 1,000 × 10, 4,096 members": sweep,
    "Sweep, 1,000 × 30, 4,096 members": partial(sweep, 30),
    "Reweighting, 250,000 × 50": reweighting,
    "Dense, 50,000 × 54 × 7": lambda: classifier(*classifiers.table(50_000, 54, 7)),
    "Unscaled, 50,000 × 54 × 7": unscaled,
    "Dense, 250,000 × 100 × 2": lambda: classifier(*classifiers.table(250_000, 100, 2)),
    "banking77": partial(corpus, "banking77"),
    "ppattach": partial(corpus, "ppattach"),
    "Sparse, 20,000 × 10,000 × 10": lambda: classifier(*classifiers.text(20_000, 10_000, 10)),
    "Conditional logit, 50,000 × 6 × 12": logit,
    "Raking, 200,000 × 8": lambda: partial(rake, *raking_data()),
    "Moments, 1,000 × 10": partial(reweighting, 1000, 10),
    "A die": lambda: partial(sweeps.solution, np.arange(1.0, 7), 4.5),
}
