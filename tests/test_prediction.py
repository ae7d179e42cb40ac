"""`predict` codes new data as the training data was coded."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxent
from jaxent import classification_problem as classification
from jaxent import conditional_problem as conditional
from jaxent import features, predict
from jaxent import moment_problem as moment

pytestmark = pytest.mark.usefixtures("either_x64")

rng = np.random.default_rng(0)
N = 24
DATA = pd.DataFrame(
    {
        "age": rng.normal(40, 9, N),
        "pay": rng.normal(size=N),
        "city": np.tile(list("cab"), N // 3),
        "cars": np.arange(N) // 6,
    }
)
NUMERIC, CODED = ["age", "pay"], ["city", "cars"]
Y = pd.Series(rng.choice(["yes", "no", "maybe"], N))
ROWS = [7, 3, 4]  # they lack some levels and classes
NEW = DATA.iloc[ROWS, ::-1].assign(note="spare")


def mixed(data):
    return features.concatenate([data[NUMERIC], features.categorical(data[CODED])])


def some_weights(problem):
    return np.cos(np.arange(len(problem.names))).reshape(problem.weight_shape) / 10


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=2e-5 if found.dtype == np.float32 else 1e-11)


# The training features, and forms of the same rows as new data.
FORMS = {
    "frame": (DATA[NUMERIC], [NEW, pl.from_pandas(NEW), NEW[NUMERIC].to_numpy()]),
    "array": (DATA[NUMERIC].to_numpy(), [NEW[NUMERIC].to_numpy().tolist()]),
    "named": (
        features.dense(DATA[NUMERIC].to_numpy(), names=NUMERIC),
        [NEW, features.dense(NEW[["pay", "age"]])],
    ),
    "sparse": (
        features.sparse(scipy.sparse.csr_array(DATA[NUMERIC]), names=NUMERIC),
        [
            NEW,
            scipy.sparse.coo_array(NEW[NUMERIC]),
            features.sparse(scipy.sparse.csr_array(NEW[["pay", "age"]]), names=["pay", "age"]),
        ],
    ),
    "categorical": (
        features.categorical(DATA[CODED]),
        [NEW, pl.from_pandas(NEW), features.categorical(NEW[["cars", "city"]])],
    ),
    "mixed": (
        mixed(DATA),
        [NEW, mixed(NEW), features.concatenate([features.categorical(NEW[CODED]), NEW[NUMERIC]])],
    ),
}
MODELS = {
    "moment": lambda X: moment(X, counts=np.ones(N)),
    "classifier": lambda X: classification(X, Y),
    "reference": lambda X: classification(
        X, Y, reference_class="no", intercept=False, prior={"yes": 1, "no": 2, "maybe": 3}
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", MODELS)
def test_training_rows_get_their_fitted_probabilities(model, form):
    train, forms = FORMS[form]
    problem = MODELS[model](train)
    weights = some_weights(problem)
    for new in forms:
        found = predict(weights, problem, new)
        assert found.dtype == problem.dtype
        assert_close(found, np.asarray(jaxent.probs(weights, problem))[ROWS])


def test_the_classes_are_those_of_the_fit():
    assert classification(DATA[NUMERIC], Y).classes == ("maybe", "no", "yes")
    votes = pd.get_dummies(Y)[["yes", "no", "maybe"]]
    assert classification(DATA[NUMERIC], votes, reference_class="no").names[:2] == (
        "age:yes",
        "age:maybe",
    )


def test_a_new_level_switches_on_no_indicator():
    problem = classification(features.categorical(DATA[CODED]), Y)
    weights = some_weights(problem)
    found = predict(weights, problem, pd.DataFrame({"cars": [1], "city": ["z"]}))
    assert_close(found[0], softmax(weights[4] + weights[-1]))


def test_a_moment_problem_keeps_its_normaliser():
    x, prior, new = np.arange(5.0), np.array([1, 2, 0, 4, 5]), np.array([-3, 2.5, 9])
    problem = moment(x, 3.0, prior=prior)
    solution = jaxent.solve(problem)
    w = float(solution.weights[0])
    expected = np.exp(w * new) / (prior @ np.exp(w * x))
    assert_close(predict(solution, problem, new, prior=1), expected)
    assert_close(predict(solution, problem, new, prior=[2, 0, 3]), expected * [2, 0, 3])
    assert_close(
        predict(solution, problem, new, prior=jaxent.Logits([0, 0, 1])), expected * [1, 1, np.e]
    )


def test_timestamps_keep_their_digits():
    start = 1_700_000_003
    problem = moment(start + np.arange(5), start + 2.5)
    solution = jaxent.solve(problem)
    scattered = predict(solution, problem, [start + 3, 0, start])
    assert_allclose(scattered, [solution.probs[3], 0, solution.probs[0]], rtol=1e-5)
    traced = jax.jit(lambda s, p: predict(s, p, start + np.arange(5)))(solution, problem)
    assert_close(traced, solution.probs)


def test_cells_of_a_table_are_given_by_their_coordinates():
    problem = moment(features.margins((2, 3, 2), [(2, 0), 1]))
    weights = some_weights(problem)
    table = np.asarray(jaxent.probs(weights, problem)).reshape(2, 3, 2)
    assert_close(predict(weights, problem, [[1, 2, 0], [0, 1, 1]]), table[[1, 0], [2, 1], [0, 1]])


def test_feature_functions_are_called_on_new_contexts():
    functions = [lambda word, tag: word.endswith("ing") and tag == "V", lambda _, tag: tag == "N"]
    problem = conditional(features.from_functions(functions, ["dog", "going"], "NV"), [0, 1])
    assert_close(predict([2.0, 1.0], problem, ["seeing"]), softmax([[1, 2]], 1))


def test_a_shared_prior_is_not_reused_for_other_outcomes():
    def tags(outcomes):
        return features.from_functions([lambda _, tag: tag == "N"], ["dog"], outcomes)

    problem = conditional(tags("NV"), prior={"V": 3, "N": 1})
    assert_close(predict([0], problem, tags("NV")), [[0.25, 0.75]])
    with pytest.raises(ValueError, match="new candidates.*prior="):
        predict([0], problem, tags("VN"))


def test_new_candidates_may_differ_in_number_and_availability():
    problem = conditional(rng.normal(size=(5, 3, 2)), [0, 1, 2, 0, 1], mask=np.ones((5, 3)))
    new, mask, weights = rng.normal(size=(2, 4, 2)), np.eye(2, 4) == 0, np.array([1.0, -2.0])
    expected = softmax(np.where(mask, new @ weights, -np.inf), 1)
    assert_close(predict(weights, problem, new, mask=mask), expected)
    flat = predict(weights, problem, new.reshape(8, 2), mask=mask.ravel(), groups=[*"aaaabbbb"])
    assert_close(flat, expected.ravel())


def test_a_long_table_is_cut_as_the_training_data_was():
    problem = conditional(features.dense(DATA[NUMERIC], n_outcomes=3), prior=[1, 2, 3])
    weights = some_weights(problem)
    assert_close(predict(weights, problem, DATA.iloc[6:12]), jaxent.probs(weights, problem)[2:4])


@pytest.mark.parametrize("model", ["moment", "classifier"])
def test_prediction_can_be_compiled_mapped_and_differentiated(model):
    problem, new = MODELS[model](DATA[NUMERIC]), NEW[NUMERIC].to_numpy()
    weights = some_weights(problem)
    expected = np.asarray(jaxent.probs(weights, problem))[ROWS]
    assert_close(jax.jit(predict)(weights, problem, new), expected)
    assert_close(jax.vmap(lambda w: predict(w, problem, NEW))(weights[None])[0], expected)
    slopes = jax.grad(lambda w: predict(w, problem, NEW).ravel()[0])(weights)
    right = jax.grad(lambda w: jaxent.probs(w, problem)[ROWS[0]].ravel()[0])(weights)
    assert_allclose(slopes, right, rtol=1e-4)


def test_a_series_is_a_row_or_a_named_column():
    problem = classification(DATA[["age"]], Y)
    weights = some_weights(problem)
    expected = jaxent.probs(weights, problem)
    assert_close(predict(weights, problem, DATA.age), expected)
    assert_close(predict(weights, problem, DATA.iloc[2]), expected[2:3])


@pytest.mark.parametrize(
    ("train", "new"),
    [
        (pd.Categorical([0.1, 2.0]), pd.DataFrame({"x": np.float32([0.1, 2])})),
        (days := pd.date_range("2020", periods=2, tz="Asia/Tokyo"), pl.DataFrame({"x": [*days]})),
    ],
    ids=["fractions", "time zones"],
)
def test_levels_are_found_in_another_type_of_column(train, new):
    problem = moment(features.categorical(pd.DataFrame({"x": train})))
    assert_close(predict([0, 1], problem, new), softmax([0, 1]))


TRIPS = DATA[NUMERIC].set_axis(pd.MultiIndex.from_product([range(8), ["bus", "car", "rail"]]))


def by_mode():
    return conditional(features.dense(TRIPS, n_outcomes=3), prior={"car": 1, "bus": 8, "rail": 1})


def test_one_set_takes_a_prior_by_label():
    found = predict([0, 0], by_mode(), TRIPS.iloc[:3], prior={"rail": 2, "car": 1, "bus": 1})
    assert_close(found, [[0.25, 0.25, 0.5]])


CLASSIFIER = lambda: classification(mixed(DATA), Y)  # noqa: E731
REFUSED = {
    r"lacks \['pay'\]": (CLASSIFIER, NEW.drop(columns="pay"), {}),
    "'cars'.*different types": (CLASSIFIER, NEW.astype({"cars": str}), {}),
    r"new\[0, 1\] \(column 'pay'\).*finite": (CLASSIFIER, NEW.assign(pay=np.nan), {}),
    r"shape \(3, 1\).*2 columns": (lambda: moment(DATA[NUMERIC]), [1, 2, 3], {}),
    "new outcomes.*prior=": (lambda: moment([1, 2], prior=[1, 3]), [3], {}),
    "new candidates.*prior=": (
        lambda: classification(DATA[NUMERIC], Y, prior=np.ones((N, 3))),
        NEW,
        {},
    ),
    "groups=": (lambda: conditional(DATA[NUMERIC], groups=DATA.cars), NEW, {}),
    r"lacks \['age'\]": (lambda: moment(DATA[["age"]]), DATA.pay, {}),
    "'age' is repeated": (
        lambda: moment(features.concatenate([DATA[["age"]], DATA[["age"]] ** 2])),
        DATA[["age"]],
        {},
    ),
    "candidates.*in that order": (by_mode, TRIPS.iloc[::-1], {}),
    "long table.*groups=": (
        lambda: conditional(scipy.sparse.csr_array(DATA[NUMERIC]), groups=DATA.cars),
        scipy.sparse.csr_array(DATA[NUMERIC]),
        {},
    ),
    "no mask": (lambda: moment([1, 2]), [3], {"mask": [True]}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_new_data_that_cannot_be_coded_is_refused(message):
    build, new, options = REFUSED[message]
    problem = build()
    with pytest.raises(ValueError, match=message):
        predict(some_weights(problem), problem, new, **options)
