"""jaxent alone, at one size and at ten times that."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import classifiers, fits, sweeps
from benchmarks.harness import dimensions


def tenfold(workload, bench):
    smaller = workload(replace(bench, peers=False))
    workload(replace(bench, peers=False, scale=10 * bench.scale, smaller=smaller))


def _sweep(bench, outcomes, members):
    features, targets = sweeps.tilted(outcomes, 10, members)
    targets /= 3  # close enough to the mean to be reachable
    some = slice(None, None, 1 + outcomes * members // 10**7)

    def error(w):
        w = np.asarray(w)
        return sweeps.miss(features, targets[some], w[some]) if np.isfinite(w).all() else np.inf

    run = partial(sweeps.swept(sweeps.weights), features, targets)
    return bench.compare({f"Sweep, {dimensions(features)}, {members:,} members": run}, error)


def sweep(bench):
    return _sweep(bench, 1000, bench.size(4096, 10))


def huge_sweep(bench):
    """Its scores would take 7.5 GiB if they were all held at once."""
    _sweep(bench, bench.size(10_000, 200), bench.size(100_000, 10))


def sparse(bench):
    """banking77's rows, columns and entries."""
    X, y = classifiers.text(bench.size(10_003, 1000), bench.size(2341, 100), 77)
    return classifiers.compare(bench, "Sparse", X, y, l2=1e-4)


WORKLOADS = {
    "growth-sweep": partial(tenfold, sweep),
    "growth-huge-sweep": huge_sweep,
    "growth-reweighting": partial(tenfold, partial(fits.reweighting, outcomes=100_000)),
    "growth-dense": partial(tenfold, partial(classifiers.dense, "Dense", 50_000, 54, 7, ())),
    "growth-sparse": partial(tenfold, sparse),
}
