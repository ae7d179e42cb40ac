"""Ising and Potts models: `python -m benchmarks.networks [WORD ...]`.

Each contender has a new process. jaxent's times include building the problem. An exact Ising model
is set beside the table of its states in release 0.2.0, and a Potts model beside SciPy's L-BFGS-B,
which is stopped as soon as its objective is within 1e-5 of jaxent's.
"""

import gzip
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.against import extract
from benchmarks.chains import in_new_process, timed
from benchmarks.report import factor, mebibytes, seconds

RELEASE = "ae83773"
COUPLING_PENALTY, FIELD_PENALTY = 10.4, 0.01  # plmc's, on the summed loss


def lines(name):
    with gzip.open(Path(os.environ["JAXENT_DATA"]) / name, "rt") as file:
        return [line.strip() for line in file if not line.startswith(">")]


def spikes(count):
    return 2 * np.array([list(line[:count]) for line in lines("spikes50.txt.gz")], int) - 1


def alignment(share):
    """PF00014 as codes. Past its size come copies with a tenth of their letters from other rows."""
    letters = np.array([list(line) for line in lines("PF00014.fasta.gz")])
    codes = np.unique(letters, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    copies = np.where(rng.random(codes.shape) < 0.1, rng.permuted(codes, axis=0), codes)
    return np.vstack([codes, copies])[: round(share * len(codes))]


def first_and_warm(build, repeats=2):
    import jax

    import jaxent

    jax.config.update("jax_enable_x64", True)
    times = [
        timed(lambda: jax.block_until_ready(jaxent.solve(build(jaxent)))) for _ in range(repeats)
    ]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    solution = times[0][1]
    return (
        times[0][0],
        min(x[0] for x in times[1:]),
        peak,
        int(solution.steps),
        float(solution.dual),
    )


def exact(count):
    spins = spikes(count)
    return first_and_warm(
        lambda jaxent: jaxent.ising_problem(spins, l2=1e-4), 4 if count < 23 else 2
    )


def listed(count, folder):
    """The time leaves out the making of the table."""
    sys.path.insert(0, folder)
    first, second = np.triu_indices(count, 1)

    def features(spins):
        return np.hstack([spins, spins[:, first] * spins[:, second]]).astype(float)

    states = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(np.int8)
    table, targets = features(2 * states - 1), features(spikes(count)).mean(0)
    return first_and_warm(lambda jaxent: jaxent.moment_problem(table, targets, l2=1e-4))


def weights_of(share):
    import jaxent

    return jaxent.sequence_weights(alignment(share))


def penalties(weight):
    return {"l2": 2 * COUPLING_PENALTY / weight.sum(), "field_l2": 2 * FIELD_PENALTY / weight.sum()}


def potts(share, weight):
    codes, options = alignment(share), penalties(weight) | {"sample_weight": weight}
    return first_and_warm(lambda jaxent: jaxent.potts_problem(codes, **options))


def by_scipy(share, weight, objective):
    """On centred and scaled variables, from the fields of independent sites."""
    from scipy import optimize, sparse

    codes = alignment(share)
    (count, sites), states = codes.shape, codes.max() + 1
    size, columns = sites * states, codes + states * np.arange(sites)
    rows = np.arange(count)[:, None]
    X = sparse.csr_array(
        (np.ones(codes.size), (rows.repeat(sites), columns.ravel())), (count, size)
    )
    transposed, means = X.T.tocsr(), weight @ X / weight.sum()
    upper = np.kron(np.triu(np.ones((sites, sites)), 1), np.ones((states, states))) > 0
    spread = means * (1 - means)
    curvatures = (
        weight.sum() * spread + 2 * FIELD_PENALTY + 1,
        (2 * weight.sum() * np.outer(spread, spread) + 2 * COUPLING_PENALTY)[upper],
    )
    scale = np.concatenate(curvatures) ** -0.5

    def loss(variables):
        variables, J = variables * scale, np.zeros((size, size))
        J[upper] = variables[size:]
        J += J.T
        h = variables[:size] - means @ J
        scores = X @ J
        scores += h
        value = -weight @ scores[rows, columns].sum(1)
        probs = np.exp(scores, out=scores).reshape(count, sites, states)
        totals = probs.sum(2, keepdims=True)
        value += weight @ np.log(totals[..., 0]).sum(1)
        probs *= weight[:, None, None] / totals
        scores[rows, columns] -= weight[:, None]
        value += FIELD_PENALTY * h @ h + COUPLING_PENALTY * variables[size:] @ variables[size:]
        by_field = scores.sum(0) + 2 * FIELD_PENALTY * h
        by_pair = transposed @ scores - np.outer(means, by_field)
        by_pair = (by_pair + by_pair.T)[upper] + 2 * COUPLING_PENALTY * variables[size:]
        return value, np.r_[by_field, by_pair] * scale

    def stop(intermediate_result):
        if intermediate_result.fun <= objective * (1 + 1e-5):
            raise StopIteration

    logs = np.log(means + 1 / weight.sum()).reshape(sites, states)
    start = np.r_[(logs - logs.mean(1, keepdims=True)).ravel(), np.zeros(upper.sum())] / scale
    options = {"method": "L-BFGS-B", "jac": True, "callback": stop, "options": {"ftol": 0}}
    time, found = timed(lambda: optimize.minimize(loss, start, **options))
    return time, found.nfev, found.fun


def main():
    if "JAXENT_DATA" not in os.environ:
        return print("Skipped: JAXENT_DATA must name a folder with spikes50 and PF00014.")

    def wanted(name):
        return len(sys.argv) == 1 or any(word in name for word in sys.argv[1:])

    def report(name, ours, peer=None, note=""):
        first, warm, peak, steps, _ = ours
        versus = (
            (seconds(peer) + note, factor(peer / warm), factor(peer / first)) if peer else [""] * 3
        )
        cells = name, seconds(warm), seconds(first), steps, mebibytes(peak), *versus
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print("| Fit | Warm | First call | Steps | Peak memory | Peer | Ratio | On the first call |")
    print("|---" * 8 + "|")
    for count in (19, 20, 21, 24, 26):
        if not wanted(name := f"Ising, {count} spins"):
            continue
        ours = in_new_process(exact, count)
        if count > 20:
            report(name, ours)
            continue
        with tempfile.TemporaryDirectory() as folder:
            extract(RELEASE, folder)
            _, warm, peak, _, dual = in_new_process(listed, count, folder)
        assert abs(dual / ours[-1] - 1) < 1e-9
        report(name, ours, warm, f", {mebibytes(peak)}")
    for share, name in ((0.5, "half of PF00014"), (1, "PF00014 itself"), (2, "twice PF00014")):
        if wanted(name := f"Potts, {name}"):
            weight = in_new_process(weights_of, share)
            ours = in_new_process(potts, share, weight)
            objective = -ours[-1] * weight.sum()
            time, gradients, value = in_new_process(by_scipy, share, weight, objective)
            assert 0 < value / objective - 1 <= 1e-5
            report(name, ours, time, f", {gradients} gradients")


if __name__ == "__main__":
    main()
