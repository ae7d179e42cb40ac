"""Many problems in one call: `jit(vmap(...))`, keeping the weights, unless a row says otherwise."""

from functools import partial

import jax
import numpy as np
from scipy import special

import jaxent
from benchmarks import by_hand, classifiers
from benchmarks.harness import correlated, dimensions, objective_gap
from benchmarks.peers import Peer


def solution(features, targets, prior=None):
    return jaxent.solve(jaxent.moment_problem(features, targets, prior=prior))


def weights(features, targets, prior=None):
    return solution(features, targets, prior).weights


def swept(function, axes=(None, 0)):
    return jax.jit(jax.vmap(function, axes))


def means(features, w, prior=1.0):
    w = np.asarray(w, float)
    if features.ndim == 3:
        return np.array([means(*member) for member in zip(features, w, strict=False)])
    return special.softmax(w @ features.T + np.log(prior), -1) @ features


def tilted(outcomes, size, members):
    """Features, and weights whose moments make reachable targets."""
    rng = np.random.default_rng(0)
    return correlated(rng, outcomes, size), rng.normal(0, 0.7 / size**0.5, (members, size))


def setup(bench, size=10, members=4096):
    features, w = tilted(bench.size(1000, 10 * size), size, 64 * bench.size(members // 64))
    return features, w, f"{dimensions(features)}, {len(w):,} members"


def miss(features, targets, result, prior=None):
    """The largest miss of any moment, over as many members as `result` holds."""
    w = np.asarray(getattr(result, "weights", result)).reshape(-1, features.shape[-1])
    found = means(features, w, 1.0 if prior is None else prior[: len(w)])
    return np.abs(found - np.atleast_2d(targets)[: len(w)]).max()


def _on_first(count, name, run, data, axes, **options):
    """A peer that is timed on the first `count` members."""
    members = len(data[axes.index(0)])
    some = [x if axis is None else x[:count] for x, axis in zip(data, axes, strict=True)]
    return Peer(name, lambda tol: run(tol, *some), share=min(1, count / members), **options)


def looped(name, fit, data, axes=(None, 0), count=200):
    def run(tol, *some):
        columns = [[x] * count if axis is None else x for x, axis in zip(some, axes, strict=True)]
        return np.array([fit(tol, *member) for member in zip(*columns, strict=False)])

    return _on_first(count, f"{name} loop", run, data, axes)


def mapped(fit, data, axes=(None, 0)):
    # optimistix holds members × outcomes × features numbers, several times over.
    outcomes, size = data[0].shape[-2:]
    count = max(16, 2 ** (27 if jax.default_backend() == "cpu" else 35) // (outcomes * size**2))
    run = swept(fit, (None, *axes))
    return _on_first(count, "optimistix", run, data, axes, needs="optimistix", compiles=True)


def peers(data, axes=(None, 0)):
    return [
        looped("NumPy Newton", by_hand.newton, data, axes),
        looped("SciPy L-BFGS-B", by_hand.lbfgsb, data, axes, count=50),
        mapped(by_hand.optimistix_newton, data, axes),
    ]


def equalities(bench, dtype=np.float64, forms=False, **shape):
    features, w, label = setup(bench, **shape)
    targets = means(features, w)
    data = features.astype(dtype), targets.astype(dtype)
    rows = {f"Targets, {label}": partial(swept(weights), *data)}
    if forms:
        plain, grid = jax.vmap(weights, (None, 0)), targets.reshape(-1, 64, w.shape[1])
        rows["The same, whole `Solution`"] = partial(swept(solution), *data)
        rows["The same, `vmap` without `jit`"] = partial(plain, *data)
        rows["The same, nested `vmap`"] = partial(swept(plain), features, grid)
    bench.compare(rows, partial(miss, features, targets), peers(data), dtype)


def infeasible(bench):
    features, w, label = setup(bench)
    targets, centre = means(features, w), features.mean(0)
    # Beyond the furthest outcome in some direction, though seldom beyond a feature's own range.
    lost = np.arange(len(w)) % 10 == 9
    targets[lost] = centre + 1.1 * (features[np.argmax(w[lost] @ features.T, 1)] - centre)

    def error(result):
        result, refused = np.asarray(result), lost[: len(result)]
        if not np.isnan(result[refused]).all():
            return np.inf
        return miss(features, targets[~lost], result[~refused])

    rows = {f"A tenth infeasible, {label}": partial(swept(weights), features, targets)}
    bench.compare(rows, error, [looped("NumPy Newton", by_hand.newton, (features, targets))])


def bounds(bench):
    features, w, label = setup(bench)
    # Bounds built from the optimality conditions, so that the answer is known. Half of them bind.
    w *= np.random.default_rng(1).random(w.shape) < 0.5
    targets = means(features, w)
    data = features, np.stack([targets - 0.1 * (w <= 0), targets + 0.1 * (w >= 0)], 1)
    run = swept(lambda features, limits: weights(features, jaxent.between(*limits)))
    bench.compare(
        {f"Bounds, {label}": partial(run, *data)},
        partial(miss, features, targets),
        [looped("SciPy L-BFGS-B", by_hand.lbfgsb_between, data, count=50)],
    )


def priors(bench):
    features, w, label = setup(bench)
    prior = np.random.default_rng(1).dirichlet(np.full(len(features), 2), len(w))
    data, axes = (features, means(features, w[0]), prior), (None, None, 0)
    rows = {f"Priors, {label}": partial(swept(weights, axes), *data)}
    bench.compare(rows, partial(miss, *data[:2], prior=prior), peers(data, axes))


def bootstrap(bench):
    features, w, label = setup(bench)
    total = 5 * len(features)
    counts = np.random.default_rng(1).multinomial(total, by_hand.tilt(features, w[0])[0], len(w))
    data = features, counts @ features / total  # the peers are spared this product
    run = swept(lambda f, counts: jaxent.solve(jaxent.moment_problem(f, counts=counts)).weights)
    rows = {f"Counts (a bootstrap), {label}": partial(run, features, counts)}
    bench.compare(rows, partial(miss, *data), peers(data))


def own_features(bench):
    shared, w, label = setup(bench, members=1024)
    features = correlated(np.random.default_rng(1), len(w), *shared.shape)
    data, axes = (features, means(features, w)), (0, 0)
    rows = {f"Features, {label}": partial(swept(weights, axes), *data)}
    bench.compare(rows, partial(miss, *data), peers(data, axes))


def penalties(bench):
    X, y = classifiers.table(bench.size(5000, 200), 20, 3)
    l2 = np.geomspace(1, 1e-4, 64)

    def fit(X, y, l2):
        return jaxent.solve(jaxent.classification_problem(X, y, n_classes=3, l2=l2)).weights

    run = partial(swept(fit, (None, None, 0)), X, y, l2)
    path = partial(classifiers.warm_started, X, y, l2)
    bench.compare(
        {f"`l2` of a classifier, {dimensions(X)} × 3, {len(l2)} members": run},
        objective_gap(classifiers.path_loss(X, y, "l2", l2), partial(path, "newton-cg", 1e-12)),
        classifiers.scikit_learn(path, classifiers.SMALL_HESSIAN, ", warm-started"),
    )


WORKLOADS = {
    "sweep-plain": partial(equalities, forms=True),
    "sweep-float32": partial(equalities, dtype=np.float32),
    "sweep-k2": partial(equalities, size=2),
    "sweep-k30": partial(equalities, size=30),
    "sweep-k100": partial(equalities, size=100, members=512),
    "sweep-infeasible": infeasible,
    "sweep-bounds": bounds,
    "sweep-priors": priors,
    "sweep-counts": bootstrap,
    "sweep-features": own_features,
    "sweep-penalties": penalties,
}
