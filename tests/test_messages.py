"""What jaxent says of a fit is true: of margins, of diverging weights and of a user's dual."""

import dataclasses
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import jaxent
from jaxent import moment_problem as moment
from jaxent.features import categorical, margins
from jaxent.sklearn import MaxEntClassifier

pytestmark = pytest.mark.usefixtures("either_x64")

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"a": rng.integers(0, 3, 3000), "b": rng.integers(0, 80, 3000)})
DUMMIES = pd.get_dummies(PEOPLE.astype("category"))
SHUFFLED = DUMMIES.columns[rng.permutation(83)]
OFF_ONE = {
    "few levels": (categorical(PEOPLE), [0.333] * 3 + [1 / 80] * 80, "a=0", "0.999"),
    "many levels": (DUMMIES, [0.2, 0.3, 0.5] + [0.999 / 80] * 80, "b_0", "0.999"),
    "scattered": (
        DUMMIES[SHUFFLED],
        pd.Series([0.333] * 3 + [1 / 80] * 80, DUMMIES.columns),
        "a_0",
        "0.999",
    ),
    "a table": (margins((2, 4), [0, 1]), [0.5, 0.5, 0.25, 0.25, 0.25, 0.26], "axis1=0", "1.01"),
}


@pytest.mark.parametrize(("features", "targets", "name", "total"), OFF_ONE.values(), ids=OFF_ONE)
def test_shares_that_do_not_sum_to_one_are_said_not_to(features, targets, name, total):
    with pytest.raises(jaxent.SolveError, match=rf"{name}.*targets sum to {total}\."):
        jaxent.solve(moment(features, targets), max_steps=200)


@pytest.mark.parametrize(
    ("shares", "fault"),
    [
        (jaxent.equal([0.33333] * 3), r"targets sum to 0\.99999\. "),
        (jaxent.between([0.1] * 3, 0.3), r"bounds.*at most 0\.9\. "),
        (jaxent.at_least([0.4] * 3), r"bounds.*at least 1\.2\. "),
    ],
)
def test_the_sum_is_that_of_what_was_given(shares, fault):
    with pytest.raises(jaxent.SolveError, match=fault):
        jaxent.solve(moment(margins((2, 3), [0, 1]), [0.5, 0.5, shares]))


def test_good_shares_are_not_blamed_for_another_failure():
    problem = moment(categorical(PEOPLE), [0.2, 0.3, 0.5] + [1 / 80] * 80)
    with pytest.raises(jaxent.SolveError, match="raise max_steps"):
        jaxent.solve(problem, max_steps=1)


def reaches(features, vanishing, chosen):
    """Whether these weights alone can lower the vanishing outcomes and keep the others level."""
    rows = (features - features[~vanishing][0])[:, list(chosen)]
    lowered, level = rows[vanishing], rows[~vanishing]
    ends = -np.ones(len(lowered)), np.zeros(len(level))
    return linprog([0] * len(chosen), lowered, ends[0], level, ends[1], (None, None)).success


@pytest.mark.parametrize("seed", range(8))
def test_no_smaller_set_of_weights_reaches_the_boundary(seed):
    rng = np.random.default_rng(seed)
    base = rng.integers(0, 3, (40, 4))
    features = np.c_[base, base @ rng.integers(-1, 2, (4, 4))]
    scores = base @ rng.choice([-1, 0, 1, 1], 4)
    problem = moment(features, counts=scores == scores.max())
    diagnosis = jaxent.diagnose(jaxent.solve(problem, throw=False), problem)
    assert reaches(features, diagnosis.vanishing, diagnosis.diverging)
    for size in range(1, len(diagnosis.diverging)):
        sets = itertools.combinations(range(8), size)
        assert not any(reaches(features, diagnosis.vanishing, chosen) for chosen in sets)


def test_zero_shares_among_many_variables_blame_their_own_levels():
    people = pd.DataFrame(np.random.default_rng(1).integers(0, 8, (6000, 5)), columns=[*"abcde"])
    targets = np.full((5, 8), 1 / 8)
    targets[[1, 4], :2] = [0, 1 / 4]
    problem = moment(categorical(people), targets.ravel())
    diverging = jaxent.diagnose(jaxent.solve(problem, throw=False), problem).diverging
    assert {problem.names[j] for j in diverging} == {"b=0", "e=0"}


def test_a_zero_share_among_hundreds_of_levels_blames_its_own():
    shares = np.r_[[1 / 399] * 399, 0, 0.2, 0.3, 0.5]
    problem = moment(margins((400, 3), [0, 1]), shares)
    certificate = np.r_[[1.0] * 399, 0.9, -1, -1, -1]  # mostly the margins' redundancy
    solution = jaxent.solve(problem, throw=False)
    solution = dataclasses.replace(solution, status=np.int32(1), certificate=10 * certificate)
    assert jaxent.diagnose(solution, problem).diverging == (399,)


DIE = np.c_[np.arange(1.0, 7), np.arange(6) % 2]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e15])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_infinite_variance_is_the_problem_without_that_target(scale, transform):
    expected = jaxent.solve(moment(DIE[:, 0], 4.5))

    def fit(variance):
        features, targets = DIE * [1, scale], [4.5, 0.9 * scale]
        soft, penalised = jaxent.equal(targets, variance), moment(features, targets, l2=variance)
        return jaxent.solve(moment(features, soft)), jaxent.solve(penalised)

    for solution in transform(fit)(np.array([0, np.inf])):
        assert solution.status == jaxent.Status.CONVERGED
        assert_allclose(solution.probs, expected.probs, rtol=1e-4)
        assert_allclose(solution.dual, expected.dual, rtol=1e-5)


def test_a_target_that_is_switched_off_may_be_missing():
    solution = jaxent.solve(moment(DIE, jaxent.equal([3.5, np.nan], [0, np.inf])))
    assert_allclose(solution.probs, 1 / 6, rtol=1e-5)
    assert_allclose(jaxent.solve(moment(DIE, [3.5, np.nan], l1=[0, np.inf])).probs, 1 / 6, 1e-5)


COUNTS = np.array([1, 1, 2, 3, 5, 8])
MEANS = COUNTS @ DIE / 20


def lasso_dual(width):
    return lambda w, p: w @ MEANS - width * jnp.abs(w).sum() - jaxent.log_partition(w, p)


def failed(report):
    return {name for name, link in report.links.items() if not link.ok}


@pytest.mark.slow
def test_verify_follows_a_user_s_dual_over_its_kinks():
    problem = moment(DIE, counts=COUNTS, l1=0.1)
    assert jaxent.solve(problem).weights[1] == 0
    assert jaxent.verify(problem, dual=lasso_dual(0.1)).ok
    assert {"maximiser", "slackness"} <= failed(jaxent.verify(problem, dual=lasso_dual(0.0)))
    assert {"maximiser", "constraints"} <= failed(jaxent.verify(problem, dual=lasso_dual(0.5)))


def test_verify_tells_a_wrong_value_from_a_wrong_maximiser():
    def judge(change):
        problem = moment(DIE, counts=COUNTS)
        return failed(jaxent.verify(problem, dual=lambda w, p: change(jaxent.dual(w, p))))

    assert judge(lambda dual: dual - 1) == {
        "likelihood",
        "lagrangian",
        "stationarity",
        "duality_gap",
    }
    assert "maximiser" not in judge(lambda dual: 3 * dual)
    assert "maximiser" in judge(lambda dual: -dual)
    assert "maximiser" in judge(lambda dual: dual * np.nan)


@pytest.mark.slow
def test_verify_finds_the_maximiser_of_a_dual_that_curves_where_the_model_does_not():
    X, y = load_iris(return_X_y=True)
    design, calls = np.c_[X, np.ones(len(X))], []

    def penalises_the_intercept(w, problem):
        calls.append(None)
        return jax.nn.log_softmax(design @ w)[np.arange(len(y)), y].mean() - (w**2).sum() / 200

    problem = jaxent.classification_problem(X, y, l2=0.01)
    theirs = jaxent.classification_problem(design, y, l2=0.01, intercept=False)
    apart = np.abs(jaxent.solve(problem).probs - jaxent.solve(theirs).probs).sum(1).mean() / 2
    report = jaxent.verify(problem, dual=penalises_the_intercept)
    assert_allclose(report.links["maximiser"].error, apart, rtol=0.02)
    assert len(calls) < 700


X, Y = [[0], [1], [2], [3], [4], [5]], list("aabcbc")


@pytest.mark.parametrize(
    "advice, model",
    [
        (r"\['b'\] have no weight", MaxEntClassifier(class_weight={"b": 0})),
        ("raise max_iter, lower C or raise tol", MaxEntClassifier(max_iter=1)),
        ("solver=None", MaxEntClassifier(solver=optax.sgd(1e-3), max_iter=3)),
        ("separable.*finite C", MaxEntClassifier(C=np.inf)),
    ],
)
def test_the_estimator_advises_in_its_own_parameters(advice, model):
    with pytest.warns(ConvergenceWarning, match=advice) as caught:
        model.fit(X, Y)
    assert not any(word in str(caught[0].message) for word in ("max_steps", "l2", "throw"))


def test_the_estimator_blames_neither_a_finite_c_nor_a_class_that_keeps_its_probability():
    X, y = load_iris(return_X_y=True)
    with warnings.catch_warnings(action="error"):
        narrow, wide = (MaxEntClassifier(C=1e6).fit(x, y) for x in (X.astype(np.float32), X))
    np.testing.assert_allclose(narrow.predict_proba(X), wide.predict_proba(X), atol=1e-4)
    X = np.c_[np.random.default_rng(0).normal(size=60), np.arange(60) == 1]
    model = MaxEntClassifier(np.inf, fit_intercept=False, class_weight={0: 0})
    with pytest.warns(ConvergenceWarning, match="separable"):
        model.fit(X, np.arange(60) % 3)


@pytest.mark.parametrize("weight", [np.nan, -1, np.inf])
def test_the_estimator_names_a_bad_class_weight(weight):
    with pytest.raises(ValueError, match=r"class_weight\['b'\]"):
        MaxEntClassifier(class_weight={"b": weight}).fit(X, Y)


def test_verify_says_that_it_cannot_be_traced():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(jaxent.verify)(moment(DIE, counts=COUNTS))
