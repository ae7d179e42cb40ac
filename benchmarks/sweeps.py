"""Many small problems that share their features. Errors are the largest miss of any moment."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxent
from benchmarks.harness import Peer, correlated


def solution(features, targets):
    return jaxent.solve(jaxent.moment_problem(features, targets))


def weights(features, targets):
    return solution(features, targets).weights


def swept(function):
    return jax.jit(jax.vmap(function, (None, 0)))


def means(features, w):
    return special.softmax(np.asarray(w) @ features.T, -1) @ features


def tilted(outcomes, size, members):
    """Features, and weights whose moments make reachable targets."""
    rng = np.random.default_rng(0)
    return correlated(rng, outcomes, size), rng.normal(0, 0.7 / size**0.5, (members, size))


def bare_newton(features, target, tol, max_steps=20):
    w = np.zeros(len(target))
    for _ in range(max_steps):
        scores = features @ w
        p = np.exp(scores - scores.max())
        p /= p.sum()
        mean = p @ features
        if np.abs(target - mean).max() < tol:
            return w
        try:
            w = w + np.linalg.solve(
                (features.T * p) @ features - np.outer(mean, mean), target - mean
            )
        except np.linalg.LinAlgError:
            break
    return np.full_like(w, np.nan)


def lbfgsb(features, target, tol):
    def loss(w):
        scores = features @ w
        top = scores.max()
        p = np.exp(scores - top)
        total = p.sum()
        return top + np.log(total) - w @ target, p @ features / total - target

    options = {"gtol": tol, "ftol": 0}
    start = np.zeros(len(target))
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, None))
def optimistix_newton(features, target, tol):
    import lineax
    import optimistix

    return optimistix.root_find(
        lambda w, _: jax.nn.softmax(features @ w) @ features - target,
        optimistix.Newton(rtol=tol, atol=tol, linear_solver=lineax.Cholesky()),
        jnp.zeros_like(target),
        tags=frozenset({lineax.positive_semidefinite_tag}),
        max_steps=20,
        throw=False,
    ).value


def peers(features, targets):
    def on_first(count, name, run, **options):
        some = targets[:count]
        name += f" (from {len(some):,} members)" if len(some) < len(targets) else ""
        return Peer(name, partial(run, features, some), share=len(some) / len(targets), **options)

    def loop(fit):
        return lambda features, some, tol: np.array([fit(features, t, tol) for t in some])

    # optimistix holds members × outcomes × features numbers, several times over.
    work = 2**29 if jax.default_backend() == "cpu" else 2**35
    batch = max(16, work // (features.size * features.shape[1]))
    return [
        on_first(200, "NumPy Newton loop", loop(bare_newton)),
        on_first(100, "SciPy L-BFGS-B loop", loop(lbfgsb)),
        on_first(batch, "optimistix", optimistix_newton, needs="optimistix", compiles=True),
    ]


def _setup(bench, size=10, members=4096):
    features, w = tilted(bench.size(1000, 5 * size), size, bench.size(members, 10))
    return features, w, f"{len(features):,} × {size}, {len(w):,} members"


def _miss(features, targets, result):
    w = np.asarray(getattr(result, "weights", result))
    return np.abs(means(features, w) - targets[: len(w)]).max()


def equalities(bench, whole=False, **shape):
    features, w, label = _setup(bench, **shape)
    targets = means(features, w)
    rows = {f"Sweep, {label}": partial(swept(weights), features, targets)}
    if whole:
        rows[f"Sweep, {label}, whole Solution"] = partial(swept(solution), features, targets)
    bench.compare(rows, partial(_miss, features, targets), peers(features, targets))


def infeasible(bench):
    features, w, label = _setup(bench)
    targets, centre = means(features, w), features.mean(0)
    # Beyond the furthest outcome in some direction, though seldom beyond a feature's own range.
    lost = np.arange(len(w)) % 10 == 9
    targets[lost] = centre + 1.1 * (features[np.argmax(w[lost] @ features.T, 1)] - centre)

    def error(result):
        result, refused = np.asarray(result), lost[: len(result)]
        if not np.isnan(result[refused]).all():
            return np.inf
        return _miss(features, targets[~lost], result[~refused])

    rows = {f"Sweep, {label}, a tenth infeasible": partial(swept(weights), features, targets)}
    bench.compare(rows, error, peers(features, targets)[:1])


def bounds(bench):
    features, w, label = _setup(bench)
    # Bounds built from the optimality conditions, so that the answer is known.
    w *= np.random.default_rng(1).random(w.shape) < 0.5
    targets = means(features, w)
    limits = np.stack([targets - 0.1 * (w <= 0), targets + 0.1 * (w >= 0)], 1)
    run = swept(lambda features, limits: weights(features, jaxent.between(*limits)))
    bench.compare(
        {f"Sweep over bounds, {label}": partial(run, features, limits)},
        partial(_miss, features, targets),
        baselines={"jaxent, exact targets": partial(swept(weights), features, targets)},
    )


def compare_gradient(bench, workload, fit, features, w):
    """The gradient of Σw in the targets, which is Cov(f)⁻¹·1, against the fit alone."""
    targets = means(features, w)
    gradient = jax.jit(jax.grad(lambda *data: fit(*data).sum(), 1))

    def error(result):
        pairs = zip(np.atleast_2d(w)[:100], np.atleast_2d(result), strict=False)
        products = [
            np.cov(features.T, aweights=special.softmax(features @ v), ddof=0) @ g for v, g in pairs
        ]
        return np.abs(np.array(products) - 1).max()

    bench.compare(
        {workload: partial(gradient, features, targets)},
        error,
        baselines={"jaxent, no gradient": partial(fit, features, targets)},
    )


def gradient(bench):
    features, w, label = _setup(bench)
    compare_gradient(bench, f"Gradient of a sweep, {label}", swept(weights), features, w)


WORKLOADS = {
    "sweep-plain": partial(equalities, whole=True),
    "sweep-k2": partial(equalities, size=2),
    "sweep-k30": partial(equalities, size=30),
    "sweep-k100": partial(equalities, size=100, members=512),
    "sweep-infeasible": infeasible,
    "sweep-bounds": bounds,
    "sweep-grad": gradient,
}
