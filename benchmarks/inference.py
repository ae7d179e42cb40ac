"""Derivatives, and what is computed from a fit. Problems are built beforehand, but to predict."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxent
from benchmarks import by_hand, sweeps
from benchmarks.classifiers import table
from benchmarks.fits import moment_data
from benchmarks.harness import dimensions, distance_from
from benchmarks.peers import Peer, direct


def _gradient_of_sum(fit):
    """The gradient of Σw in the targets, which are the last argument of `fit`."""
    return lambda *data: jax.grad(lambda targets: fit(*data[:-1], targets).sum())(data[-1])


def sweep_gradient(bench):
    features, w, label = sweeps.setup(bench)
    data = features, sweeps.means(features, w)
    loop = sweeps.looped("NumPy Newton", by_hand.newton_gradient, data)
    exact = loop.run(1e-12)
    ours = jax.jit(_gradient_of_sum(sweeps.swept(sweeps.weights)))
    bench.compare(
        {f"Gradient of a sweep, {label}": partial(ours, *data)},
        lambda found: distance_from(exact[: len(found)])(found[: len(exact)]),
        [loop, sweeps.mapped(_gradient_of_sum(by_hand.optimistix_newton), data)],
    )


def fit_gradient(bench):
    data, ours = moment_data(bench), jax.jit(_gradient_of_sum(sweeps.weights))
    peer = Peer("NumPy Newton", lambda tol: by_hand.newton_gradient(tol, *data))
    rows = {f"Gradient of a fit, {dimensions(data[0])}": partial(ours, *data)}
    bench.compare(rows, distance_from(peer.run(1e-12)), [peer])


def dual(bench):
    features, target = map(jnp.asarray, moment_data(bench))
    w, problem = jnp.full_like(target, 0.02), jaxent.moment_problem(features, target)
    bench.evaluate(
        f"`dual` and its gradient under `jit`, {dimensions(features)}",
        partial(jax.jit(jax.value_and_grad(jaxent.dual)), w, problem),
        partial(jax.jit(jax.value_and_grad(by_hand.dual)), w, features, target),
        "JAX by hand",
        compiles=True,
    )


def _classifier(bench, n, size, classes):
    """Data and arbitrary weights: these functions cost the same at any, and no fit need compile."""
    X, y = table(bench.size(n, 1000), size, classes)
    w = np.random.default_rng(1).normal(0, 0.1, (size + 1, classes))
    return X, y, w, f"{dimensions(X)} × {classes}"


def prediction(bench):
    from sklearn.linear_model import LogisticRegression

    from jaxent.sklearn import MaxEntClassifier

    X, _, w, shape = _classifier(bench, 50_000, 54, 7)
    ours, theirs = MaxEntClassifier(), LogisticRegression()
    for model in (ours, theirs):
        model.coef_, model.intercept_, model.classes_ = w[:-1].T, w[-1], np.arange(7)
    problem = jaxent.classification_problem(X[:1], n_classes=7)
    rows = {
        f"`predict`, {shape}": partial(jaxent.predict, w, problem, X),
        "The same, `predict_proba`": partial(ours.predict_proba, X),
    }
    peers = [
        direct("NumPy", lambda: special.softmax(X @ w[:-1] + w[-1], 1)),
        direct("scikit-learn", partial(theirs.predict_proba, X)),
    ]
    bench.compare(rows, distance_from(peers[0].run(None)), peers)


def duality(bench):
    X, y, w, shape = _classifier(bench, 50_000, 54, 7)
    problem, n = jaxent.classification_problem(X, y), len(y)
    p, observed = special.softmax(X @ w[:-1], 1), np.eye(7)[y]

    def log_likelihood():
        return special.log_softmax(X @ w[:-1] + w[-1], 1)[np.arange(n), y].mean()

    def moments():
        fitted = special.softmax(X @ w[:-1] + w[-1], 1)
        return np.vstack([(fitted.T @ X).T, fitted.sum(0)]) / n

    def lagrangian():
        return (np.vdot(observed - p, X @ w[:-1] + w[-1]) - special.entr(p).sum()) / n

    for reference, *given in ((log_likelihood, w), (moments, w), (lagrangian, w, p)):
        ours = partial(getattr(jaxent, reference.__name__), *given, problem)
        bench.evaluate(f"`{reference.__name__}`, {shape}", ours, reference)


def uncertainty(bench):
    X, y, _, shape = _classifier(bench, 100_000, 50, 2)
    problem = jaxent.classification_problem(X, y, reference_class=0)
    w, design = np.asarray(jaxent.solve(problem).weights), np.c_[X, np.ones(len(y))]

    def information():
        p = special.expit(design @ w[:, 0])
        return p, _gram(design, np.sqrt(p * (1 - p)))

    def classical():
        return np.sqrt(np.diag(np.linalg.inv(information()[1])))[:, None]

    def sandwich():
        p, hessian = information()
        bread = np.linalg.inv(hessian)
        return bread @ _gram(design, y - p) @ bread

    def aic():
        p, hessian = information()
        return 2 * (np.linalg.matrix_rank(hessian) - np.log(np.where(y, p, 1 - p)).sum())

    for name, ours, reference in (
        ("`standard_errors`", jaxent.standard_errors, classical),
        ("Sandwich covariance", partial(jaxent.weight_covariance, kind="sandwich"), sandwich),
        ("`fit_statistics`", lambda *fit: jaxent.fit_statistics(*fit).aic, aic),
    ):
        bench.evaluate(f"{name}, {shape}", partial(ours, w, problem), reference)


def _gram(design, factors):
    scaled = design * factors[:, None]
    return scaled.T @ scaled


def survey(bench):
    features, (w,) = sweeps.tilted(bench.size(250_000, 500), 50, 1)
    values, p = np.sin(features[:, 0]), by_hand.tilt(features, w)[0]
    problem = jaxent.moment_problem(features, p @ features)

    def calibrated():
        p = by_hand.tilt(features, w)[0]
        mean, centred = p @ values, features - p @ features
        slopes = np.linalg.solve(_gram(centred, np.sqrt(p)), (p * values) @ centred)
        return mean, np.linalg.norm(p * (values - mean - centred @ slopes))

    ours = partial(jaxent.reweighted_mean, w, problem, values)
    bench.evaluate(f"`reweighted_mean`, {dimensions(features)}", ours, calibrated)
    ours = partial(jaxent.effective_sample_size, p)
    bench.evaluate(f"`effective_sample_size`, {len(p):,}", ours, lambda: p.sum() ** 2 / (p @ p))


def verify(bench):
    features, _ = moment_data(bench, 1000, 10)
    counts = np.random.default_rng(1).poisson(5, len(features))
    problem = jaxent.moment_problem(features, counts=counts)
    rows = {f"`verify`, {dimensions(features)}": lambda: jaxent.verify(problem).ok}
    bench.compare(rows, lambda ok: 0 if ok else np.inf)


def diagnose(bench):
    features, _ = moment_data(bench, 1000, 10)
    features[:, 1] = features[:, 0] ** 2
    target = features.mean(0)
    target[:2] = 0.5, 0.2  # a negative variance
    problem = jaxent.moment_problem(features, target)

    def ours():
        return jaxent.diagnose(jaxent.solve(problem, throw=False), problem).conflict

    rows = {f"An infeasible solve and `diagnose`, {dimensions(features)}": ours}
    bench.compare(rows, lambda conflict: 0 if sorted(conflict) == [0, 1] else np.inf)


WORKLOADS = {
    "grad-sweep": sweep_gradient,
    "grad-fit": fit_gradient,
    "grad-dual": dual,
    "prediction": prediction,
    "duality": duality,
    "standard-errors": uncertainty,
    "reweighted-mean": survey,
    "verify": verify,
    "diagnose": diagnose,
}
