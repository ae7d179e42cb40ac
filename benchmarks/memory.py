"""Peak resident memory, each program in a fresh process. Linux only."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxent
from benchmarks.classifiers import text
from benchmarks.harness import Bench
from benchmarks.sweeps import swept, tilted, weights

HEADER = (
    "| Workload | Peak RSS | On a tiny input | Input | All scores at once | Converged |\n"
    "|---|---|---|---|---|---|"
)
# getrusage would report the parent's peak if that were higher.
STATUS = Path("/proc/self/status")


def sweep(bench):
    features, targets = tilted(bench.size(10_000, 200), 10, bench.size(100_000, 10))
    targets /= 3  # close enough to the mean to be reachable
    ok = np.isfinite(swept(weights)(features, targets)).all()
    label = f"Sweep, {len(features):,} × 10, {len(targets):,} members, weights only"
    return label, features.nbytes + targets.nbytes, 8 * len(features) * len(targets), ok


def sparse_fit(bench):
    """Ten times banking77's rows, columns and entries."""
    X, y = text(bench.size(100_030, 200), bench.size(23_410, 100), 77)
    solution = jaxent.solve(jaxent.classification_problem(X, y, l2=1e-4), throw=False)
    label = f"Sparse fit, {len(y):,} × {X.shape[1]:,}, 77 classes"
    size = sum(array.nbytes for array in (X.data, X.indices, X.indptr, y))
    return label, size, solution.probs.nbytes, bool(solution.ok)


def _run(program, bench):
    jax.config.update("jax_enable_x64", True)
    result = program(bench)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1]), *result


def _in_subprocess(program, bench):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, program, bench).result()


def report(program, bench):
    if not STATUS.exists():
        return print(f"| {program.__name__} | skipped: needs {STATUS} | | | | |")
    peak, label, *sizes, ok = _in_subprocess(program, bench)
    tiny = _in_subprocess(program, Bench(scale=0))[0]
    cells = " | ".join(f"{size / 2**20:,.1f} MiB" for size in (peak, tiny, *sizes))
    print(f"| {label} | {cells} | {'yes' if ok else 'no'} |", flush=True)


WORKLOADS = {"memory-members": partial(report, sweep), "memory-text": partial(report, sparse_fit)}
