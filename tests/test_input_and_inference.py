"""A small case of each way to get a wrong answer in silence, at default settings."""

import contextlib

import jax
import numpy as np
import pandas as pd
import polars
import pytest
from numpy.testing import assert_allclose

import jaxent
from jaxent.features import categorical, levels_of, margins
from jaxent.sklearn import MaxEntClassifier

pytestmark = pytest.mark.usefixtures("either_x64")


@contextlib.contextmanager
def right_or_refused(*causes):
    """For ambiguous input: the right answer, or a message that names the cause."""
    try:
        yield
    except ValueError as error:
        assert any(cause in str(error).lower() for cause in causes), error


def fitted(*args, **options):
    return jaxent.solve(jaxent.moment_problem(*args, **options))


CODES = pd.Series([1] * 2 + [2] * 3 + [3] * 5)
CENSUS = pd.Series([1] * 6 + [2] * 9 + [3] * 5).value_counts(normalize=True)  # ordered 2, 1, 3


@pytest.mark.parametrize("encode", [pd.get_dummies, categorical])
def test_targets_with_an_integer_index_are_matched_by_label(encode):
    assert_allclose(fitted(encode(CODES), CENSUS).moments, [0.3, 0.45, 0.25], atol=1e-5)


def test_bounds_are_matched_by_label():
    frame = pd.DataFrame({2010: [0, 1, 0, 1], 2020: [0, 0, 1, 1]})
    lower, upper = pd.Series({2020: 0.8, 2010: 0.1}), pd.Series({2020: 0.9, 2010: 0.2})
    assert_allclose(fitted(frame, jaxent.between(lower, upper)).moments, [0.2, 0.8], atol=1e-5)


def test_repeated_names_do_not_collapse():
    frame = pd.concat([pd.get_dummies(pd.Series(list(s))) for s in ("nnyy", "nyny")], axis=1)
    with right_or_refused("duplicate", "repeat", "twice"):
        targets = pd.Series([0.8, 0.2, 0.4, 0.6], frame.columns)
        assert_allclose(fitted(frame, targets).moments, targets, atol=1e-5)


def test_labelled_distributions_are_compared_by_label():
    def counts(text):
        return pd.Series(list(text)).value_counts()

    assert_allclose(jaxent.kl_divergence(counts("aaaab"), counts("abbbb")), 0.6 * np.log(4), 1e-5)
    assert_allclose(jaxent.js_divergence(counts("ab"), counts("cd")), np.log(2), 1e-5)


def test_counts_are_matched_to_outcomes_by_label():
    die, rolls = pd.DataFrame({"face": [1, 2, 3]}, index=[1, 2, 3]), pd.Series([3, 3, 3, 2, 2, 1])
    assert_allclose(fitted(die, counts=rolls.value_counts()).moments, [rolls.mean()], 1e-5)


def test_rows_in_another_order_are_not_paired_by_position():
    people = pd.DataFrame({"x": [3.0, 1, 2, 0], "base": [8.0, 1, 1, 2]})
    ordered = people.sort_values("x")
    right = fitted(ordered[["x"]], [1.5], prior=ordered.base).probs
    with right_or_refused("index"):
        assert_allclose(fitted(ordered[["x"]], [1.5], prior=people.base).probs, right, atol=1e-5)


def test_a_transposed_table_is_refused():
    with pytest.raises(ValueError, match="shape"):
        jaxent.moment_problem(margins((2, 3), [0]), counts=np.ones((3, 2)))


def test_levels_follow_their_columns():
    train = pd.DataFrame({"zone": [10, 20, 30], "cars": [0, 1, 2]})
    for new in train[["cars", "zone"]], train.astype({"zone": str}):
        with right_or_refused("zone"):
            coded = categorical(new, levels=levels_of(train))
            assert_allclose(jaxent.moments(np.zeros(6), jaxent.moment_problem(coded)), 1 / 3, 1e-5)


def test_an_ordered_categorical_keeps_its_order():
    age = pd.Categorical(["old", "young", "middle"], ["young", "middle", "old"], ordered=True)
    assert categorical(pd.DataFrame({"age": age})).names == ("age=young", "age=middle", "age=old")


@pytest.mark.parametrize(
    "column", [pd.cut([20, 40, 70], [17, 35, 60, 99]), pd.period_range("2020", periods=3, freq="Y")]
)
def test_bins_and_periods_are_categories(column):
    assert categorical(pd.DataFrame({"c": column})).size == 3


def test_a_polars_frame_is_read_like_a_pandas_one():
    assert categorical(polars.DataFrame({"a": ["x", "y"], "b": [0, 1]})).names == (
        "a=x",
        "a=y",
        "b=0",
        "b=1",
    )


def test_prediction_matches_columns_by_name():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("abc"))
    problem = jaxent.classification_problem(
        X, (X + rng.gumbel(size=X.shape)).idxmax(axis=1), l2=0.01
    )
    solution = jaxent.solve(problem)
    assert_allclose(jaxent.predict(solution, problem, X[list("cab")]), solution.probs, atol=1e-5)


def choices():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3, 2))
    y = (X @ [1.0, -0.5] + rng.gumbel(size=(60, 3))).argmax(1)
    table = pd.DataFrame(X.reshape(-1, 2), columns=["a", "b"])
    return X, y, table.assign(id=np.repeat(range(60), 3), chosen=np.eye(3, dtype=int)[y].ravel())


def test_a_long_table_is_grouped_by_its_ids():
    X, y, table = choices()
    absent = table[table.chosen == 0].groupby("id").head(1).index[:9]
    right = jaxent.solve(
        jaxent.conditional_problem(X, y, mask=~table.index.isin(absent).reshape(60, 3))
    )
    table = table.drop(absent).sample(frac=1, random_state=0)
    problem = jaxent.conditional_problem(table[["a", "b"]], table.chosen, groups=table.id)
    assert_allclose(jaxent.solve(problem).weights, right.weights, 1e-4)


def test_a_long_table_cut_into_the_wrong_sets_is_refused():
    table = choices()[2].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="groups"):
        jaxent.conditional_problem(
            jaxent.features.dense(table[["a", "b"]], n_outcomes=3), table.chosen
        )


def test_narrow_integer_labels_do_not_wrap():
    def likelihood(y):
        problem = jaxent.classification_problem(np.ones((2, 1)), y, n_classes=256)
        return jaxent.log_likelihood(np.zeros((2, 256)), problem)

    assert_allclose(jax.jit(likelihood)(np.uint8([3, 200])), -np.log(256), 1e-5)


def test_an_infinite_variance_switches_a_target_off():
    assert_allclose(fitted([1, 2, 3], jaxent.equal(2.9, variance=np.inf)).probs, 1 / 3, 1e-5)


def test_standard_errors_with_many_unobserved_outcomes():
    x = np.linspace(-50, 50, 400_001)
    features = np.c_[x, x * x]
    counts = np.bincount(
        np.searchsorted(x, np.random.default_rng(0).normal(0, 10, 50)), minlength=len(x)
    )
    problem = jaxent.moment_problem(features, counts=counts)
    solution = jaxent.solve(problem)
    information = 50 * np.cov(features.T, aweights=np.asarray(solution.probs, float), bias=True)
    assert_allclose(
        jaxent.standard_errors(solution.weights, problem),
        np.diag(np.linalg.inv(information)) ** 0.5,
        1e-3,
    )


def test_sandwich_errors_with_a_penalty():
    problem = jaxent.moment_problem([0, 1], counts=[200, 1800], l2=1.0)
    solution = jaxent.solve(problem)
    right = (0.9 * 0.1 / 2000) ** 0.5 / (solution.probs.prod() + 1)  # the delta method
    assert_allclose(
        jaxent.standard_errors(solution.weights, problem, kind="sandwich"), [right], 1e-3
    )


def test_a_result_does_not_read_its_input_after_the_call():
    rng = np.random.default_rng(0)
    problem = jaxent.moment_problem(rng.normal(size=(200_000, 5)), np.zeros(5))
    for _ in range(20):
        values = np.full(200_000, 5.0)
        mean = jaxent.reweighted_mean(np.zeros(5), problem, values)[0]
        values[:] = 0
        assert_allclose(mean, 5, 1e-5)


def test_verify_judges_the_maximiser_of_the_users_own_dual():
    coin = jaxent.moment_problem([0, 1], counts=[2, 8])
    report = jaxent.verify(
        coin, dual=lambda w, problem: 0.3 * w[0] - jaxent.log_partition(w, problem)
    )
    assert not next(line for line in str(report).splitlines() if "same maximiser" in line).endswith(
        "ok"
    )


def test_a_zero_share_blames_only_its_own_variable():
    people = pd.DataFrame({"sex": list("fffmmm"), "age": list("abcabc")})
    problem = jaxent.moment_problem(
        categorical(people), {"sex=f": 0.5, "sex=m": 0.5, "age=a": 0, "age=b": 0.4, "age=c": 0.6}
    )
    diverging = jaxent.diagnose(jaxent.solve(problem, throw=False), problem).diverging
    assert [problem.names[j] for j in diverging] == ["age=a"]


def test_the_estimator_refuses_a_nan_class_weight():
    with pytest.raises(ValueError, match="class_weight"):
        MaxEntClassifier(class_weight={0: 1, 1: np.nan}).fit([[0], [1], [2], [3]], [0, 1, 0, 1])


def test_the_estimator_advises_in_its_own_terms():
    with pytest.warns(UserWarning, match="max_iter"):
        MaxEntClassifier(max_iter=1).fit([[0], [1], [2], [3]], [0, 0, 1, 1])


def test_a_table_beyond_memory_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="classes"):
        jaxent.solve(
            jaxent.classification_problem(np.ones((200_000, 1)), np.arange(200_000), l2=1e-3)
        )
