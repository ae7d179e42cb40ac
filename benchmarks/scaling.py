"""GIS and IIS beside NLTK. The error is that of the loss after equally many textbook steps."""

from functools import partial

import numpy as np
import scipy.sparse
from scipy import special

import jaxent
from benchmarks.peers import direct


def textbook_scaling(features, y, improved, steps):
    """GIS or IIS by definition, for indicators with a row for each context and binary label."""
    sums = features.getnnz(1)
    levels, level_of = np.unique(sums if improved else sums * 0 + sums.max(), return_inverse=True)
    counts, w = features.T @ np.eye(2)[y].ravel(), np.zeros(features.shape[1])
    for _ in range(steps):
        p = special.softmax((features @ w).reshape(-1, 2), 1).reshape(-1, 1)
        by_level, change = features.T @ (p * np.eye(len(levels))[level_of]), np.zeros_like(w)
        for _ in range(6):  # Newton on the logarithm, which is nearly linear
            terms = by_level * np.exp(np.outer(change, levels))
            total = terms.sum(1)
            change += np.log(counts / total) * total / (terms @ levels)
        w += change
    return w


def compare(bench, name, X, y, solver, steps=10):
    """Equally many steps on NLTK's model: a weight for each feature and label seen together."""
    y, algorithm = np.unique(y, return_inverse=True)[1], type(solver).__name__
    features = scipy.sparse.kron(X, scipy.sparse.identity(2), "csr")
    features.eliminate_zeros()
    features = features[:, features.T @ np.eye(2)[y].ravel() > 0]

    def ours():
        problem = jaxent.conditional_problem(jaxent.features.sparse(features, n_outcomes=2), y)
        return jaxent.solve(problem, solver, max_steps=steps, throw=False).weights

    def loss(w):
        log_p = special.log_softmax((features @ np.asarray(w)).reshape(-1, 2), 1)
        return -log_p[np.arange(len(y)), y].mean()

    def error(w):
        return abs(loss(w) / loss(textbook_scaling(features, y, algorithm == "IIS", steps)) - 1)

    def nltk():  # a generator, so that the encoding is built only if wanted, and never timed
        try:
            from nltk.classify import maxent
        except ImportError:
            yield direct("NLTK", None, needs="nltk")
            return
        # NLTK's GIS divides its step by the number of feature names, so name them by position.
        rows = X.sorted_indices().tolil().rows
        tokens = [(dict(enumerate(row)), k) for row, k in zip(rows, y.tolist(), strict=True)]
        kind = maxent.GISEncoding if algorithm == "GIS" else maxent.BinaryMaxentFeatureEncoding
        train = getattr(maxent, f"train_maxent_classifier_with_{algorithm.lower()}")
        # It takes one step fewer than max_iter.
        run = partial(train, tokens, trace=0, encoding=kind.train(tokens), max_iter=steps + 1)
        yield direct("NLTK", lambda: run().weights(), needs="nltk", checked=False, threads=(None,))

    bench.compare({f"{algorithm}, {name}, {len(y):,} rows, {steps} steps": ours}, error, nltk())
