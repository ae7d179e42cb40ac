"""Logistic regression, iterative scaling and the L1 path. Errors are relative, in the objective."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy import special

import jaxent
from benchmarks import corpora
from benchmarks.fits import objective_gap
from benchmarks.harness import LADDER, Peer, correlated, remark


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


def stacked(model):
    return np.vstack([model.coef_.T, model.intercept_])


def compare_classifiers(bench, name, X, y, solvers, l2=None):
    classes, y = np.unique(y, return_inverse=True)
    l2 = l2 or 1 / len(y)
    C, reference = 1 / (l2 * len(y)), 0 if len(classes) == 2 else None

    def ours(**options):
        problem = jaxent.classification_problem(X, y, l2=l2, reference_class=reference)
        return jaxent.solve(problem, **options).weights

    def scikit_learn(solver, tol):
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(C=C, solver=solver.split()[0], tol=tol, max_iter=10_000)
        if "liblinear" in solver:
            # LIBLINEAR penalises the intercept, which a larger constant makes negligible.
            scaling = 10 if scipy.sparse.issparse(X) else 1
            model.set_params(dual="dual" in solver, intercept_scaling=scaling, random_state=0)
        return stacked(model.fit(X, y))

    name += f", {X.shape[0]:,} × {X.shape[1]:,}, {len(classes)} classes"
    rows = {f"{name}, solve": ours}
    try:
        from jaxent.sklearn import MaxEntClassifier
    except ImportError as reason:
        remark(f"{name}, estimator", f"skipped: {reason}")
    else:
        rows[f"{name}, estimator"] = lambda: stacked(MaxEntClassifier(C=C).fit(X, y))
    bench.compare(
        rows,
        objective_gap(partial(logistic_loss, X, y, l2=l2), partial(ours, tol=1e-10)),
        [Peer(s, partial(scikit_learn, s), "sklearn.linear_model", LADDER[1:]) for s in solvers],
    )


# The likely winner comes first, since its time limits the others'.
FIRST_ORDER = ("newton-cg", "lbfgs")
SMALL_HESSIAN = ("newton-cholesky", *FIRST_ORDER)


def dense(name, n, size, classes, solvers, bench, unscaled=False):
    X, y = table(bench.size(n, 20 * classes), size, classes)
    if unscaled:
        X = (X + np.linspace(0, 5, size)) * np.geomspace(0.1, 1000, size)
    compare_classifiers(bench, name, X, y, solvers)


def skewed(bench):
    X, y = text(bench.size(20_000, 200), bench.size(10_000, 100), 10, length=20, long_rows=5)
    X.data = np.log1p(X.data)
    compare_classifiers(bench, "Sparse, long rows and columns", X, y, FIRST_ORDER, l2=1e-4)


def on_corpus(name, workload, bench, **options):
    """Run a workload on the training split; below scale 1, on a sample of its rows."""
    path = corpora.locate(name)
    if path is None:
        return remark(name, f"skipped: JAXENT_DATA must name a folder with {name}.tsv.gz")
    X, y, *_ = getattr(corpora, name)(path)
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[: bench.size(len(y), 200)])
    X = X[rows]
    workload(bench, name, X[:, X.getnnz(0) > 0], y[rows], **options)


def textbook_scaling(features, y, improved, steps):
    """GIS or IIS by definition, for indicators with a row for each context and binary label."""
    sums = features.getnnz(1)
    levels, level_of = np.unique(sums if improved else sums * 0 + sums.max(), return_inverse=True)
    counts, w = features.T @ np.eye(2)[y].ravel(), np.zeros(features.shape[1])
    for _ in range(steps):
        p = special.softmax((features @ w).reshape(-1, 2), 1).reshape(-1, 1)
        by_level, change = features.T @ (p * np.eye(len(levels))[level_of]), np.zeros_like(w)
        for _ in range(6):  # Newton on the logarithm, which is nearly linear
            terms = by_level * np.exp(np.outer(change, levels))
            total = terms.sum(1)
            change += np.log(counts / total) * total / (terms @ levels)
        w += change
    return w


def scaling(bench, name, X, y, solver, steps=10):
    """Equally many steps on NLTK's model: a weight for each feature and label seen together."""
    y, algorithm = np.unique(y, return_inverse=True)[1], type(solver).__name__
    features = scipy.sparse.kron(X, scipy.sparse.identity(2), "csr")
    features.eliminate_zeros()
    features = features[:, features.T @ np.eye(2)[y].ravel() > 0]

    def ours():
        problem = jaxent.conditional_problem(jaxent.features.sparse(features, n_outcomes=2), y)
        return jaxent.solve(problem, solver, max_steps=steps, throw=False).weights

    def loss(w):
        log_p = special.log_softmax((features @ np.asarray(w)).reshape(-1, 2), 1)
        return -log_p[np.arange(len(y)), y].mean()

    def error(w):
        return abs(loss(w) / loss(textbook_scaling(features, y, algorithm == "IIS", steps)) - 1)

    def nltk():  # a generator, so that the encoding is built only if wanted, and never timed
        try:
            from nltk.classify import maxent
        except ImportError:
            yield Peer("NLTK", None, "nltk")
            return
        # NLTK's GIS divides its step by the number of feature names, so name them by position.
        rows = X.sorted_indices().tolil().rows
        tokens = [(dict(enumerate(row)), k) for row, k in zip(rows, y.tolist(), strict=True)]
        kind = maxent.GISEncoding if algorithm == "GIS" else maxent.BinaryMaxentFeatureEncoding
        train = getattr(maxent, f"train_maxent_classifier_with_{algorithm.lower()}")
        # It takes one step fewer than max_iter.
        run = partial(train, tokens, trace=0, encoding=kind.train(tokens), max_iter=steps + 1)
        yield Peer("NLTK", lambda _: run().weights(), "nltk", (None,), checked=False)

    bench.compare({f"{algorithm}, {name}, {len(y):,} rows, {steps} steps": ours}, error, nltk())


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

    def loss(path):
        values, residuals = np.transpose(
            [logistic_loss(X, y, w, l1=l1) for w, l1 in zip(path, penalties, strict=True)]
        )
        return values, residuals.max()

    def saga(tol):
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(
            solver="saga", l1_ratio=1, tol=tol, max_iter=10_000, warm_start=True, random_state=0
        )
        return [stacked(model.set_params(C=1 / (l1 * n)).fit(X, y)) for l1 in penalties]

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
        {f"L1 path, {n:,} × {X.shape[1]}, 50 penalties": partial(ours, X, y, penalties)},
        objective_gap(loss, partial(ours, X, y, penalties, 1e-10)),
        [
            Peer("saga", saga, "sklearn.linear_model"),
            Peer("skglm", skglm, "skglm", compiles=True),
            Peer("adelie", adelie, "adelie"),
        ],
    )


_corpus_fit = partial(compare_classifiers, l2=1e-4)

WORKLOADS = {
    "dense-multinomial": partial(dense, "Dense multinomial", 50_000, 54, 7, SMALL_HESSIAN),
    "dense-wide": partial(dense, "Dense wide", 4000, 1000, 5, FIRST_ORDER),
    "dense-many-classes": partial(dense, "Dense many-class", 20_000, 50, 50, FIRST_ORDER),
    "dense-unscaled": partial(dense, "Dense unscaled", 50_000, 54, 7, SMALL_HESSIAN, unscaled=True),
    "dense-binary": partial(dense, "Dense binary", 250_000, 100, 2, (*SMALL_HESSIAN, "liblinear")),
    "sparse-banking77": partial(on_corpus, "banking77", _corpus_fit, solvers=FIRST_ORDER),
    "sparse-ppattach": partial(
        on_corpus, "ppattach", _corpus_fit, solvers=(*FIRST_ORDER, "liblinear", "liblinear dual")
    ),
    "sparse-skewed": skewed,
    "scaling-gis": partial(on_corpus, "ppattach", scaling, solver=jaxent.GIS()),
    "scaling-iis": partial(on_corpus, "ppattach", scaling, solver=jaxent.IIS()),
    "l1-path": l1_path,
}
