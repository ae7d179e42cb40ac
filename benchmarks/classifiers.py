"""Logistic regression: eager fits, the estimator and the L1 path. Shapes end in the classes."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy import special

import jaxent
from benchmarks.corpora import on_corpus
from benchmarks.harness import BOTH, correlated, dimensions, objective_gap
from benchmarks.peers import Peer

FIRST_ORDER = ("newton-cg", "lbfgs")
SMALL_HESSIAN = ("newton-cholesky", *FIRST_ORDER)


def table(n, size, classes, informative=1.0):
    """Correlated inputs, and labels drawn from a logistic model of some of them."""
    rng = np.random.default_rng(0)
    X = correlated(rng, n, size)
    w = rng.normal(0, 1.5 / (size * informative) ** 0.5, (size, classes))
    w *= rng.random((size, 1)) < informative
    return X, np.argmax(X @ w + rng.gumbel(size=(n, classes)), 1)


def text(n, words, classes, length=12, long_rows=0):
    """Token counts. Zipf's law fills a few columns, and each class favours its own words."""
    rng = np.random.default_rng(0)
    y, lengths = rng.integers(classes, size=n), 1 + rng.poisson(length - 1, n)
    lengths[:long_rows] = words
    rows = np.repeat(np.arange(n), lengths)
    ranks = (words ** rng.random(len(rows))).astype(int) - 1
    topical = rng.random(len(rows)) < 0.3
    columns = (ranks + topical * rng.integers(words, size=classes)[y[rows]]) % words
    return scipy.sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (n, words)), y


def logistic_loss(X, y, w, l2=0.0, l1=0.0):
    """The objective and its residual, for weights `[d + 1, K]`, or `[d + 1, 1]` if binary."""
    n, slopes = len(y), w[:-1]
    scores = X @ slopes + w[-1]
    log_p = special.log_softmax(np.c_[np.zeros(n), scores] if w.shape[1] == 1 else scores, 1)
    value = -log_p[np.arange(n), y].mean() + l2 / 2 * np.sum(slopes**2) + l1 * np.abs(slopes).sum()
    misses = np.exp(log_p)
    misses[np.arange(n), y] -= 1
    misses = misses[:, -w.shape[1] :] / n
    slope = X.T @ misses + l2 * slopes
    slope += np.where(slopes == 0, -np.clip(slope, -l1, l1), l1 * np.sign(slopes))
    return value, max(np.abs(slope).max() / abs(X).max(), np.abs(misses.sum(0)).max())


def path_loss(X, y, kind, penalties):
    """`logistic_loss` along a path of `"l1"` or `"l2"` penalties."""

    def loss(path):
        pairs = zip(path, penalties, strict=True)
        values, residuals = np.transpose([logistic_loss(X, y, w, **{kind: v}) for w, v in pairs])
        return values, residuals.max()

    return loss


def stacked(model):
    return np.vstack([model.coef_.T, model.intercept_])


def warm_started(X, y, penalties, solver, tol, **options):
    """scikit-learn's weights at each penalty in turn."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(solver=solver.split()[0], tol=tol, max_iter=10_000, **options)
    model.set_params(warm_start=True, random_state=0)
    if "liblinear" in solver:
        # LIBLINEAR penalises the intercept, which a larger constant makes negligible.
        scaling = 10 if scipy.sparse.issparse(X) else 1
        model.set_params(dual="dual" in solver, intercept_scaling=scaling)
    return [stacked(model.set_params(alpha=v * len(y)).fit(X, y)) for v in penalties]


def scikit_learn(run, solvers, suffix=""):
    return [Peer(s + suffix, partial(run, s), "sklearn.linear_model") for s in solvers]


def compare(bench, name, X, y, solvers=FIRST_ORDER, l2=None, estimator=False, dtypes=BOTH[:1]):
    classes, y = np.unique(y, return_inverse=True)
    l2, reference = l2 or 1 / len(y), 0 if len(classes) == 2 else None

    def solved(X, **options):
        problem = jaxent.classification_problem(X, y, l2=l2, reference_class=reference)
        return jaxent.solve(problem, **options).weights

    def peer(X, solver, tol):
        return warm_started(X, y, [l2], solver, tol)[0]

    error = objective_gap(partial(logistic_loss, X, y, l2=l2), partial(solved, X, tol=1e-9))
    for dtype in dtypes:
        inputs = X.astype(dtype, copy=False)
        rows = {f"{name}, {dimensions(X)} × {len(classes)}": partial(solved, inputs)}
        if estimator and dtype == np.float64 and importlib.util.find_spec("sklearn"):
            from jaxent.sklearn import MaxEntClassifier

            model = partial(MaxEntClassifier, C=1 / (l2 * len(y)))
            rows["The same, `MaxEntClassifier`"] = lambda model=model: stacked(model().fit(X, y))
        timing = bench.compare(rows, error, scikit_learn(partial(peer, inputs), solvers), dtype)
    return timing


def dense(name, n, size, classes, solvers, bench, unscaled=False, **options):
    X, y = table(bench.size(n, 20 * classes), size, classes)
    if unscaled:
        X = (X + np.linspace(0, 5, size)) * np.geomspace(0.1, 1000, size)
    return compare(bench, name, X, y, solvers, **options)


def skewed(bench):
    X, y = text(bench.size(20_000, 200), bench.size(10_000, 100), 10, length=20, long_rows=5)
    X.data = np.log1p(X.data)
    compare(bench, "Sparse with long rows", X, y, l2=1e-4)


def l1_path(bench):
    X, y = table(bench.size(5000, 300), 100, 2, informative=0.2)
    n, columns = len(y), np.asfortranarray(X)
    penalties = np.abs(X.T @ (y - y.mean())).max() / n * np.geomspace(0.99, 0.01, 50)

    @jax.jit
    def ours(X, y, penalties, tol=None):
        def step(w, l1):
            problem = jaxent.classification_problem(X, y, n_classes=2, reference_class=0, l1=l1)
            w = jaxent.solve(problem, init=w, tol=tol).weights
            return w, w

        return jax.lax.scan(step, jnp.zeros((X.shape[1] + 1, 1)), penalties)[1]

    def skglm(tol):
        from skglm import SparseLogisticRegression

        model = SparseLogisticRegression(tol=tol, max_iter=100, warm_start=True)
        return [stacked(model.set_params(alpha=l1).fit(columns, y)) for l1 in penalties]

    def adelie(tol):
        from adelie import glm, grpnet

        options = {"tol": tol, "irls_tol": tol, "early_exit": False, "progress_bar": False}
        state = grpnet(columns, glm.binomial(y.astype(float)), lmda_path=penalties, **options)
        return np.c_[state.betas.toarray(), state.intercepts][..., None]

    bench.compare(
        {f"L1 path, {dimensions(X)}, 50 penalties, `lax.scan`": partial(ours, X, y, penalties)},
        objective_gap(path_loss(X, y, "l1", penalties), partial(ours, X, y, penalties, 1e-9)),
        [
            *scikit_learn(partial(warm_started, X, y, penalties, l1_ratio=1), ["saga"]),
            Peer("skglm", skglm, "skglm", compiles=True),
            Peer("adelie", adelie, "adelie"),
        ],
    )


_TALL = ("newton-cg", "newton-cholesky", "lbfgs")
_corpus_fit = partial(compare, l2=1e-4)

WORKLOADS = {
    "dense-tiny": partial(dense, "Dense", 150, 4, 3, SMALL_HESSIAN, estimator=True),
    "dense-small": partial(dense, "Dense", 1800, 64, 10, _TALL),
    "dense-multinomial": partial(dense, "Dense", 50_000, 54, 7, _TALL, estimator=True, dtypes=BOTH),
    "dense-unscaled": partial(dense, "Unscaled", 50_000, 54, 7, SMALL_HESSIAN, unscaled=True),
    "dense-wide": partial(dense, "Dense", 4000, 1000, 5, FIRST_ORDER),
    "dense-many-classes": partial(dense, "Dense", 20_000, 50, 50, FIRST_ORDER),
    "dense-binary": partial(
        dense, "Dense", 250_000, 100, 2, (*SMALL_HESSIAN, "liblinear"), dtypes=BOTH
    ),
    "sparse-banking77": partial(on_corpus, "banking77", _corpus_fit, estimator=True, dtypes=BOTH),
    "sparse-ppattach": partial(
        on_corpus, "ppattach", _corpus_fit, solvers=("liblinear", "liblinear dual", *FIRST_ORDER)
    ),
    "sparse-skewed": skewed,
    "l1-path": l1_path,
}
