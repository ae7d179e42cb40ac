"""`MaxEntClassifier` as scikit-learn and its users see it."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxent
from jaxent.sklearn import MaxEntClassifier

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4)) * (rng.random((60, 4)) < 0.8)
SCORES = X[:, :3] + rng.gumbel(size=(60, 3))
SAMPLE_WEIGHT = rng.uniform(0, 3, 60)
both = pytest.mark.parametrize(
    "y", [SCORES[:, :2].argmax(1), SCORES.argmax(1)], ids=["two", "three"]
)
Y = SCORES.argmax(1)


def converged(C=1.0, **options):
    options["alpha"] = 1 / C
    return LogisticRegression(**{"solver": "newton-cg", "tol": 1e-12, "max_iter": 10**6} | options)


def assert_same_model(ours, theirs, X=X, atol=1e-7):
    np.testing.assert_array_equal(ours.classes_, theirs.classes_)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=atol)
    assert (ours.coef_.shape, ours.intercept_.shape) == (
        theirs.coef_.shape,
        theirs.intercept_.shape,
    )
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=atol)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


@parametrize_with_checks([MaxEntClassifier()])
@pytest.mark.slow
def test_check_estimator(estimator, check):
    check(estimator)


@both
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.01},
        {"C": 1.0},
        {"C": 1e3},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3.0, 1: 0.5}},
    ],
    ids=str,
)
def test_it_is_logistic_regression(y, options):
    for weights in (None, SAMPLE_WEIGHT):
        ours = MaxEntClassifier(**options).fit(X, y, weights)
        theirs = converged(**options).fit(X, y, weights)
        if options.get("C") == np.inf and len(theirs.coef_) > 1:
            # With no penalty a constant over the classes is arbitrary; ours is zero.
            theirs.coef_ -= theirs.coef_.mean(0)
            theirs.intercept_ -= theirs.intercept_.mean()
        assert_same_model(ours, theirs)


@both
@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
def test_the_elastic_net_has_saga_s_zeros(y, l1_ratio):
    ours = MaxEntClassifier(0.3 * l1_ratio, l1_ratio=l1_ratio).fit(X, y)
    theirs = converged(C=ours.C, l1_ratio=l1_ratio, solver="saga", random_state=0).fit(X, y)
    assert_same_model(ours, theirs)
    assert 0 < np.count_nonzero(ours.coef_) < ours.coef_.size
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


def test_data_frames_and_string_labels():
    frame, labels = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.array(list("zyx"))[Y])
    ours = MaxEntClassifier().fit(frame, labels)
    assert_same_model(ours, converged().fit(frame, labels), frame)
    assert ours.feature_names_in_.tolist() == list("abcd")


def test_sparse_matrices():
    sparse = scipy.sparse.csc_array(X)
    assert_same_model(MaxEntClassifier().fit(sparse, Y), converged().fit(X, Y), sparse)


def test_another_solver():
    ours = MaxEntClassifier(solver=jaxent.IIS()).fit(X, Y)
    assert_same_model(ours, converged().fit(X, Y))
    assert ours.n_iter_ > MaxEntClassifier().fit(X, Y).n_iter_


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype, atol", [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_the_input_decides_the_precision(x64, dtype, atol):
    with jax.enable_x64(x64):
        ours = MaxEntClassifier().fit(X.astype(dtype), Y)
        assert jax.config.jax_enable_x64 == x64
        assert ours.coef_.dtype == ours.predict_proba(X.astype(dtype)).dtype == dtype
    theirs = converged().fit(X, Y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=atol)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=atol)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=atol)


def test_a_pickle_keeps_float64_whatever_the_setting():
    ours = MaxEntClassifier(solver=jaxent.Newton()).fit(X, Y)
    with jax.enable_x64(False):
        assert_same_model(pickle.loads(pickle.dumps(ours)), ours, atol=0)


def test_separable_data_warns_unless_it_is_penalised(recwarn):
    y = X[:, 0] > 0.1
    MaxEntClassifier().fit(X, y)
    assert not recwarn
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = MaxEntClassifier(C=np.inf).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], y, atol=1e-6)


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert MaxEntClassifier(max_iter=1).fit(X, Y).n_iter_ == 1


@pytest.mark.parametrize("options", [{"C": 0}, {"C": np.nan}, {"l1_ratio": 1.5}], ids=str)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
        MaxEntClassifier(**options).fit(X, Y)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.slow
def test_a_grid_search_compiles_once_or_twice(convert, compilations):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(303, 23)) * (rng.random((303, 23)) < 0.3)
    y, C = (X[:, :3] + rng.gumbel(size=(303, 3))).argmax(1), np.array([0.01, 0.3, 1, 100])
    ours, theirs = (
        GridSearchCV(model, grid, scoring="neg_log_loss", error_score="raise").fit(convert(X), y)
        for model, grid in ((MaxEntClassifier(), {"C": C}), (converged(), {"alpha": 1 / C}))
    )
    assert 1 <= sum("burst" in x["fun_name"] for x in compilations) <= 2
    scores = ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"]
    np.testing.assert_allclose(*scores, rtol=1e-7)
