"""Single eager fits, the building of the problem included."""

from functools import partial

import numpy as np
from scipy import special

import jaxent
from benchmarks import by_hand, scaling
from benchmarks.corpora import on_corpus
from benchmarks.harness import correlated, dimensions, objective_gap
from benchmarks.peers import Peer, direct
from benchmarks.sweeps import means, miss, solution, tilted


def moment_data(bench, outcomes=250_000, size=50):
    features, (w,) = tilted(bench.size(outcomes, 10 * size), size, 1)
    return features, means(features, w)


def _packages(features, target):
    n = len(features)
    # Both take the normalisation as one more constraint.
    design = np.c_[np.ones(n, features.dtype), features]
    totals, prior = np.insert(target, 0, 1), np.full(n, 1 / n, features.dtype)

    def pooling(method):
        from entropy_pooling import ep

        return ep(prior[:, None], design.T, totals[:, None], method=method)

    def ebal(tol):
        from ebal import ebal_bin

        # The solver alone: `ebalance` adds a rank test and a regression of the outcome.
        start = np.zeros_like(totals)
        return ebal_bin(start, constraint_tolerance=tol, print_level=-1)._eb(totals, design, prior)

    yield Peer("ebal", ebal, "ebal")
    for method in ("TNC", "L-BFGS-B"):
        yield direct(f"entropy-pooling {method}", partial(pooling, method), needs="entropy_pooling")


def _compare_distributions(bench, label, features, target, dtype=np.float64):
    data = features.astype(dtype, copy=False), target.astype(dtype)

    def probs(fit, tol):
        return by_hand.tilt(data[0], fit(tol, *data))[0]

    def error(probs):
        p = np.ravel(np.asarray(probs, float))
        return np.abs(p @ features / p.sum() - target).max()

    def peers():  # a generator, so that their input is built only if wanted
        yield Peer("NumPy Newton", partial(probs, by_hand.newton))
        yield Peer("SciPy L-BFGS-B", partial(probs, by_hand.lbfgsb))
        yield from _packages(*data)

    return bench.compare({label: lambda: solution(*data).probs}, error, peers(), dtype)


def reweighting(bench, dtype=np.float64, name="Reweighting", **shape):
    features, target = moment_data(bench, **shape)
    return _compare_distributions(bench, f"{name}, {dimensions(features)}", features, target, dtype)


def die(bench):
    _compare_distributions(bench, "A die, 6 × 1", np.arange(1.0, 7)[:, None], np.array([4.5]))


def lbfgs(bench):
    """Against the same method only. The default `tol` is meant for Newton."""
    import optax

    data, solver = moment_data(bench, 20_000, 20), optax.lbfgs()

    def ours():
        return jaxent.solve(jaxent.moment_problem(*data), solver, tol=5e-7).weights

    peers = [
        Peer("SciPy L-BFGS-B", lambda tol: by_hand.lbfgsb(tol, *data)),
        Peer("optax by hand", lambda tol: by_hand.optax_lbfgs(tol, *data), compiles=True),
    ]
    bench.compare({f"`optax.lbfgs`, {dimensions(data[0])}": ours}, partial(miss, *data), peers)


def _answers(n, questions, levels):
    """Correlated answers to a survey, as codes, and the weights of a population that differs."""
    scores = correlated(np.random.default_rng(0), n, questions)
    return (special.ndtr(scores) * levels).astype(int), np.exp(0.5 * scores.mean(1))


def _compare_raking(bench, label, make_features, prior, population, count, margin, spread):
    targets = [margin(population / population.sum(), j) for j in range(count)]
    flat = np.concatenate(targets)

    def error(probs):
        p = np.asarray(probs).reshape(prior.shape)
        return np.abs(np.concatenate([margin(p, j) for j in range(count)]) - flat).max()

    peer = Peer("NumPy IPF", lambda tol: by_hand.ipf(tol, prior, targets, margin, spread))
    bench.compare({label: lambda: solution(make_features(), flat, prior).probs}, error, [peer])


def raked_table(bench):
    axes, levels = range(4), max(3, round(20 * bench.scale**0.25))
    codes, tilt = _answers(levels**4, len(axes), levels)
    seed, population = (0.5 + np.histogramdd(codes, levels, weights=w)[0] for w in (None, tilt))
    others = [tuple(i for i in axes if i != j) for j in axes]
    _compare_raking(
        bench,
        f"Raking with `margins`, {dimensions(seed)}",
        partial(jaxent.features.margins, seed.shape, list(axes)),
        seed,
        population,
        len(axes),
        margin=lambda p, j: p.sum(others[j]),
        spread=lambda x, j: np.expand_dims(x, others[j]),
    )


def raked_sample(bench):
    codes, population = _answers(bench.size(200_000, 1000), 8, 6)
    columns = codes.T.copy()
    _compare_raking(
        bench,
        f"Raking with `categorical`, {dimensions(codes)}, 6 levels",
        partial(jaxent.features.categorical, codes),
        np.ones(len(codes)),
        population,
        len(columns),
        margin=lambda p, j: np.bincount(columns[j], p),
        spread=lambda x, j: x[columns[j]],
    )


def conditional_logit(bench, n_traits=0):
    rng = np.random.default_rng(0)
    n, choices = bench.size(50_000, 500), 6
    own, traits = correlated(rng, n, choices, 12), rng.standard_normal((n, n_traits))
    # A trait of the chooser has a weight for each choice but the first.
    by_choice = np.einsum("nt,yc->nytc", traits, np.eye(choices)[:, 1:]).reshape(n, choices, -1)
    features = np.concatenate([own, by_choice], 2)
    size = features.shape[2]
    chosen = np.argmax(features @ rng.normal(0, 0.4, size) + rng.gumbel(size=(n, choices)), 1)
    observed = np.eye(choices)[chosen]
    table, (ids, alternatives) = features.reshape(-1, size), np.indices((n, choices)).reshape(2, -1)

    def ours(**options):
        given = own
        if n_traits:
            crossed = jaxent.features.crossed(traits, choices, intercept=False, reference=0)
            given = jaxent.features.concatenate([own, crossed])
        return jaxent.solve(jaxent.conditional_problem(given, chosen), **options).weights

    def loss(w):
        log_p = special.log_softmax(features @ w, 1)
        slope = (np.exp(log_p) - observed).ravel() @ table / n
        return -np.sum(observed * log_p) / n, np.abs(slope).max()

    def xlogit(tol):
        from xlogit import MultinomialLogit

        model, names = MultinomialLogit(), [f"x{j}" for j in range(size)]
        # Its tolerance is on the summed log-likelihood.
        options = {"tol_opts": {"ftol": tol * n}, "skip_std_errs": True, "verbose": 0}
        model.fit(table, observed.ravel(), names, alternatives, ids, **options)
        return model.coeff_

    label = f"Conditional logit, {dimensions(own)}"
    # statsmodels is left out: its ConditionalLogit loops over the choosers in Python.
    bench.compare(
        {label + (f", {n_traits} `crossed` traits" if n_traits else ""): ours},
        objective_gap(loss, partial(ours, tol=1e-9)),
        [Peer("xlogit", xlogit, "xlogit")],
    )


def long_table(bench):
    """Ragged sets in a shuffled frame. xlogit needs them sorted and padded, which is timed too."""
    import pandas as pd

    rng, n, most = np.random.default_rng(0), bench.size(50_000, 500), 8
    ids = rng.permutation(np.repeat(np.arange(n), rng.integers(2, most + 1, n)))
    table = pd.DataFrame(correlated(rng, len(ids), 12)).add_prefix("x")
    utility = table @ rng.normal(0, 0.4, 12) + rng.gumbel(size=len(ids))
    chosen = utility == utility.groupby(ids).transform("max")

    def ours(**options):
        problem = jaxent.conditional_problem(table, chosen, groups=ids)
        return jaxent.solve(problem, **options).weights

    def loss(w):
        mass = np.exp(table.to_numpy() @ w)
        p = mass / np.bincount(ids, mass)[ids]
        return -np.log(p[chosen]).sum() / n, np.abs((p - chosen) @ table).max() / n

    def xlogit(tol):
        from xlogit import MultinomialLogit

        places = ids * most + chosen.groupby(ids).cumcount().to_numpy()
        X, y, available = np.zeros((n * most, 12)), np.zeros(n * most), np.zeros(n * most)
        X[places], y[places], available[places] = table, chosen, 1
        model, (sets, alternatives) = MultinomialLogit(), np.indices((n, most)).reshape(2, -1)
        options = {"tol_opts": {"ftol": tol * n}, "skip_std_errs": True, "verbose": 0}
        model.fit(X, y, list(table), alternatives, sets, avail=available, **options)
        return model.coeff_

    bench.compare(
        {f"A long table with `groups`, {dimensions(table)}, sets of 2 to {most}": ours},
        objective_gap(loss, partial(ours, tol=1e-9)),
        [Peer("xlogit", xlogit, "xlogit")],
    )


WORKLOADS = {
    "die": die,
    "moments-mid": partial(reweighting, name="Moments", outcomes=1000, size=10),
    "reweighting": reweighting,
    "reweighting-float32": partial(reweighting, dtype=np.float32),
    "raking-margins": raked_table,
    "raking-categorical": raked_sample,
    "conditional-logit": conditional_logit,
    "conditional-traits": partial(conditional_logit, n_traits=3),
    "long-table": long_table,
    "optax-lbfgs": lbfgs,
    "scaling-gis": partial(on_corpus, "ppattach", scaling.compare, solver=jaxent.GIS()),
    "scaling-iis": partial(on_corpus, "ppattach", scaling.compare, solver=jaxent.IIS()),
}
