"""What each fast path of the solver is worth: `python -m benchmarks.switched_off [WORD ...]`."""

import dataclasses
import importlib
import os
import sys
from unittest import mock

import jax
import numpy as np

from benchmarks import conll, networks, timing
from benchmarks.report import factor, seconds
from benchmarks.workloads import WORKLOADS
from jaxent import Newton, Problem, _blocks, ising_problem, network_problem, potts_problem, solve
from jaxent.features import conditionals, pairs, spins
from jaxent.features.base import FeatureMap
from jaxent.features.conditionals import Conditionals
from jaxent.features.crossed import Crossed
from jaxent.fitting import fit
from jaxent.models import chain, lattice, table
from jaxent.models import networks as models
from jaxent.models.table import Table
from jaxent.solvers import control, linear, loop

SWEEP, _, REWEIGHTING, DENSE, UNSCALED, BINARY, BANKING, *_ = WORKLOADS
dense = importlib.import_module("jaxent.features.dense")  # a function has the same name
crf = importlib.import_module("jaxent.sklearn.crf")
CHUNKS = "`CRF`, 3,000 sentences of CoNLL-2000"
SPINS, POTTS = "20 spins, exactly", "Potts, half of PF00014"
MORE_SPINS, FAMILY = "23 spins, exactly", "Potts, PF00014"
_by_pairs, _prepared = Table._by_pairs, Table.prepared


def without_draft(*arguments):
    return dataclasses.replace(_prepared(*arguments), has_draft=False)


def chunking():
    if sentences := conll.sentences("train"):
        X, y = conll.chunking(sentences[:3000])
        return lambda: crf.CRF().fit(X, y).n_iter_


def exact_spins(count):
    if "JAXENT_DATA" in os.environ:
        problem = ising_problem(networks.spikes(count), l2=1e-4)
        return lambda: solve(problem).weights


def family(share):
    if "JAXENT_DATA" in os.environ:
        codes, weight = networks.alignment(share), networks.weights_of(share)
        penalties = networks.penalties(weight)
        return lambda: solve(potts_problem(codes, sample_weight=weight, **penalties)).weights


def in_logs(*given):
    return lattice._in_logs(*given), False


def all_columns(matrix):
    return matrix, np.ones(matrix.shape[1]), np.arange(matrix.shape[1])


MORE = {
    CHUNKS: chunking,
    SPINS: lambda: exact_spins(20),
    MORE_SPINS: lambda: exact_spins(23),
    POTTS: lambda: family(0.5),
    FAMILY: lambda: family(1),
}
# The path, its workload, and the attribute whose new value switches it off.
PATHS = [
    ("The table's own `expand`", REWEIGHTING, Table, "prepared", lambda t, *_: t.by_autodiff()),
    ("One pass in blocks", REWEIGHTING, _blocks, "_CACHED", 2**40),
    ("Rough passes, with drafts", BINARY, table, "_LARGE", 2**60),
    ("Rough passes, with drafts", DENSE, table, "_LARGE", 2**60),
    ("A draft from a sample", BINARY, Table, "prepared", without_draft),
    ("A draft in float32", DENSE, Table, "prepared", without_draft),
    ("Reusing the last covariance", BINARY, control, "_NEAR", 0),
    ("Stopping by the penalty's bound", BANKING, Table, "is_large", False),
    ("That bound, from the inputs' correlations", UNSCALED, Table, "least_curvature", lambda *_: 0),
    (
        "The Kronecker preconditioner",
        DENSE,
        Crossed,
        "preconditioner",
        FeatureMap.preconditioner,
    ),
    (
        "The preconditioner by input",
        BANKING,
        Crossed,
        "preconditioner",
        FeatureMap.preconditioner,
    ),
    ("Conjugate gradients wholly in float32", BANKING, linear, "_MANY_WEIGHTS", 2**60),
    ("A transposed product in parts", DENSE, dense, "_split_product", lambda m, v: (m.T @ v).T),
    ("The table of pairs", SWEEP, Table, "_fits_pairs", False),
    (
        "A first pass shared by all members",
        SWEEP,
        Table,
        "_by_pairs",
        lambda t, w, _: _by_pairs(t, w, False),
    ),
    ("A second round for stragglers", SWEEP, loop, "_STRAGGLERS", 0),
    ("Chunks", SWEEP, fit, "chunk_size", lambda _: 2**30),
    ("Conjugate gradients, and not secants", BANKING, Problem, "prefers_secants", True),
    ("Secants, and not conjugate gradients", CHUNKS, crf, "Newton", lambda _: Newton("cg")),
    ("The scaled recursion", CHUNKS, lattice, "scaled", in_logs),
    ("A draft in float32", CHUNKS, chain, "_DRAFTED", 2**60),
    ("Single entries for rare attributes", CHUNKS, pairs, "_LEAST_SINGLES", 2**60),
    ("Merging equal columns", CHUNKS, crf, "_distinct_columns", all_columns),
    ("An Ising pass in blocks", SPINS, spins, "_IN_CACHE", 30),
    ("The same blocks", MORE_SPINS, spins, "_IN_CACHE", 30),
    ("An Ising model's rough passes", SPINS, models, "_MANY_STATES", 2**60),
    (
        "A network's preconditioner",
        POTTS,
        Conditionals,
        "preconditioner",
        FeatureMap.preconditioner,
    ),
    ("Sparse indicators for Potts sites", POTTS, conditionals, "_SPARSE", 2**60),
    ("Merging equal samples", FAMILY, network_problem, "_MERGED", 2**60),
]


def warm(run):
    jax.clear_caches()
    timing.clock(run)
    return timing.best(run, timing.clock(run)[0], budget=1)


def main():
    jax.config.update("jax_enable_x64", True)
    timing.keep_freed()
    print("| Path | Workload | On | Off | Gain |\n" + "|---" * 5 + "|")
    for path, workload, *switch in PATHS:
        wanted = len(sys.argv) == 1 or any(word in path for word in sys.argv[1:])
        if wanted and (run := (WORKLOADS | MORE)[workload]()):
            on = warm(run)
            with mock.patch.object(*switch):
                off = warm(run)
            cells = path, workload, seconds(on), seconds(off), factor(off / on)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
