"""Single fits: reweighting, the die and conditional logit."""

import functools
from functools import partial

import jax
import numpy as np
from scipy import special

import jaxent
from benchmarks.harness import Peer, correlated
from benchmarks.sweeps import compare_gradient, lbfgsb, means, solution, tilted, weights


def objective_gap(loss, tight):
    """The relative error in `loss(w)`, which returns the objective and its optimality residual.

    The optimum comes from `tight()`, and is trusted only if `loss` finds it stationary.
    """

    @functools.cache
    def optimum():
        value, residual = loss(np.asarray(tight()))
        if not residual < 1e-8:
            raise RuntimeError(f"The reference fit is not optimal: its residual is {residual:.1e}.")
        return value

    return lambda w: np.max(np.abs(loss(np.asarray(w))[0] / optimum() - 1))


def _compare_distributions(bench, workload, features, target, others=()):
    def scipy_probs(tol):
        scores = features @ lbfgsb(features, target, tol)
        p = np.exp(scores - scores.max())
        return p / p.sum()

    def error(probs):
        p = np.ravel(np.asarray(probs))
        return np.abs(p @ features / p.sum() - target).max()

    rows = {workload: lambda: solution(features, target).probs}
    bench.compare(rows, error, [Peer("SciPy L-BFGS-B", scipy_probs), *others])


def _large(bench):
    features, (w,) = tilted(bench.size(250_000, 500), 50, 1)
    return features, w, f"{len(features):,} × 50"


def reweighting(bench):
    features, w, label = _large(bench)
    target, n = means(features, w), len(features)
    # Both packages take the normalisation as one more constraint.
    design, totals = np.c_[np.ones(n), features], np.r_[1, target]
    prior = np.full(n, 1 / n)

    def pooling(method, _):
        from entropy_pooling import ep

        return ep(prior[:, None], design.T, totals[:, None], method=method)

    def ebal(tol):
        from ebal import ebal_bin

        # The solver alone: `ebalance` adds a rank test and a regression of the outcome.
        model = ebal_bin(np.zeros(len(totals)), constraint_tolerance=tol, print_level=-1)
        return model._eb(totals, design, prior)

    others = [Peer("ebal", ebal, "ebal")] + [
        Peer(f"entropy-pooling {method}", partial(pooling, method), "entropy_pooling", (None,))
        for method in ("TNC", "L-BFGS-B")
    ]
    _compare_distributions(bench, f"Reweighting, {label}", features, target, others)


def gradient(bench):
    features, w, label = _large(bench)
    compare_gradient(bench, f"Gradient of a fit, {label}", jax.jit(weights), features, w)


def die(bench):
    _compare_distributions(bench, "Eager die", np.arange(1.0, 7)[:, None], np.array([4.5]))


def conditional_logit(bench):
    rng = np.random.default_rng(0)
    n, choices, size = bench.size(50_000, 200), 6, 12
    features = correlated(rng, n, choices, size)
    chosen = np.argmax(features @ rng.normal(0, 0.4, size) + rng.gumbel(size=(n, choices)), 1)
    observed = np.eye(choices)[chosen]
    table, (ids, alternatives) = features.reshape(-1, size), np.indices((n, choices)).reshape(2, -1)

    def ours(**options):
        return jaxent.solve(jaxent.conditional_problem(features, chosen), **options).weights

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

    # statsmodels is left out: its ConditionalLogit loops over the choosers in Python.
    bench.compare(
        {f"Conditional logit, {n:,} × {choices} × {size}": ours},
        objective_gap(loss, partial(ours, tol=1e-10)),
        [Peer("xlogit", xlogit, "xlogit")],
    )


WORKLOADS = {
    "reweighting": reweighting,
    "fit-grad": gradient,
    "die": die,
    "conditional-logit": conditional_logit,
}
