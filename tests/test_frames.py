"""Frames of every library, and columns of every type, give the result of clean arrays."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxent
from jaxent import classification_problem as classification
from jaxent import conditional_problem as conditional
from jaxent import moment_problem as moment
from jaxent.features import categorical, concatenate, dense, levels_of

pytestmark = pytest.mark.usefixtures("either_x64")

COLUMNS = {
    "age": [31, 45, 22, 60, 38, 51],
    "pay": [1.5, 2.25, 0.5, 3.0, 2.0, 1.0],
    "owns": [True, False, False, True, True, False],
    "city": list("bacabc"),
    "job": list("xyxyyx"),
    "id": list("pqpqpq"),
    "chosen": [1, 0, 0, 1, 0, 0],
}
NUMERIC = ["age", "pay", "owns"]
ARRAY = np.array([COLUMNS[name] for name in NUMERIC], float).T
LIBRARIES = {
    "pandas": pd.DataFrame,
    "objects": lambda data: pd.DataFrame(data, dtype=object),
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "arrow types": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
}
libraries = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)


def dense_problem(frame):
    return classification(frame, [0, 1, 0])


def results(frame, column):
    """One call of each kind, from a frame and a column by their names."""
    X, labels, weights = frame(NUMERIC), frame(["city", "job"]), column("pay")
    problems = [
        moment(X, [40, 1.5, 0.5], prior=weights),
        moment(categorical(labels), counts=column("age")),
        classification(X, column("city"), sample_weight=weights, l2=0.1),
        conditional(X, column("chosen"), groups=column("id")),
    ]
    return [
        *(jaxent.dual(np.cos(np.arange(len(p.names))) / 99, p) for p in problems),
        jaxent.predict(np.eye(4, 3) / 9, problems[2], X),
        jaxent.reweighted_mean(np.zeros(3), problems[0], column("age"))[0],
        jaxent.kl_divergence(weights, column("age")),
        jaxent.entropy(X, axis=0),
        jaxent.contingency(column("city"), column("owns"), sample_weight=weights),
        jaxent.information_gain(labels, column("owns")),
        jaxent.pairwise_mutual_information(labels),
    ]


@libraries
def test_a_frame_gives_the_result_of_arrays(library):
    expected = results(
        lambda names: np.array([COLUMNS[name] for name in names]).T,
        lambda name: np.array(COLUMNS[name]),
    )
    found = results(
        lambda names: library({name: COLUMNS[name] for name in names}),
        lambda name: library(COLUMNS)[name],
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours, theirs, rtol=1e-6)


@libraries
@pytest.mark.parametrize("value", [1, 1.5, True, "a", datetime.datetime(2020, 1, 1)], ids=repr)
def test_a_missing_value_names_its_column(library, value):
    frame = library({"fine": [1, 2, 1], "holed": [value, None, value]})
    calls = [dense_problem] if value == 1.5 else [categorical, jaxent.pairwise_mutual_information]
    for call in calls + [dense_problem] * (value == 1):
        with pytest.raises(ValueError, match="'holed'.*missing"):
            call(frame)


@pytest.mark.parametrize("call", [categorical, jaxent.pairwise_mutual_information, dense_problem])
def test_a_null_in_an_arrow_dictionary_is_missing(call):
    with pytest.raises(ValueError, match="'holed'.*missing"):
        call(pa.table({"holed": pd.Categorical([1, None, 2])}))


def test_a_frame_of_labels_and_counts_is_not_read_as_rows_of_mass():
    p, q = (pl.Series(x).value_counts() for x in ([1, 1, 1, 2], [1, 2, 2, 2]))
    with pytest.raises(ValueError, match="value_counts"):
        jaxent.kl_divergence(p, q)
    found = jaxent.kl_divergence(dict(p.iter_rows()), dict(q.iter_rows()))
    assert_allclose(found, np.log(3) / 2, rtol=1e-6)


DAYS = pd.to_datetime(["2021-03-01", "2019-01-01", "2021-03-01", "2020-06-01"])
RANKED = ["high", "low", "high", "mid"], ["low", "mid", "high"]
CATEGORIES = {
    "bins": pd.Series(pd.cut([100, 3, 150, 20], [0, 9, 99, 999])),
    "periods": pd.Series(DAYS.to_period("M")),
    "dates": pd.Series(DAYS),
    "zoned": pd.Series(DAYS.tz_localize("UTC")),
    "durations": pd.Series(DAYS - DAYS[1]),
    "python dates": list(DAYS.date),
    "polars dates": pl.Series(list(DAYS.date)),
    "ordered": pd.Series(pd.Categorical(*RANKED, ordered=True)),
    "enum": pl.Series(RANKED[0], dtype=pl.Enum(RANKED[1])),
    "int8": np.int8([127, -128, 127, 0]),
    "large ids": [2**60 + 2, 2**60, 2**60 + 2, 2**60 + 1],
}


@pytest.mark.parametrize("column", CATEGORIES.values(), ids=CATEGORIES)
def test_categories_of_any_type_keep_their_order(column):
    expected = np.eye(3)[[2, 0, 2, 1]]
    assert_array_equal(jaxent.contingency(range(4), column), expected)
    assert_allclose(jaxent.empirical_distribution(classification(np.eye(4), column)), expected / 4)
    for levels in None, levels_of(column):
        problem = moment(categorical(column, levels=levels), counts=[1, 2, 3, 4])
        assert_allclose(jaxent.empirical_moments(problem), [0.2, 0.4, 0.4], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_narrow_integers_never_wrap(dtype, transform):
    def compute(codes):
        one_hot = categorical(codes, levels=[300, 300])
        choices = conditional(np.ones((2, 300, 1)), codes[:, 0])
        return (
            jaxent.empirical_moments(moment(one_hot, counts=codes[:, 1]))[np.array([100, 427])],
            jaxent.log_likelihood([0], choices),
            jaxent.entropy(codes[0]),
            jaxent.effective_sample_size(codes[0]),
        )

    found = transform(compute)(np.array([[127, 127], [100, 127]], dtype))
    assert_allclose(np.hstack(found), [0.5, 1, -np.log(300), np.log(2), 2], rtol=1e-6)


SIZE = 100_000
LATER = {
    "features": lambda x: moment(x, 0.5),
    "a map": lambda x: dense(x),
    "joined maps": lambda x: concatenate([x, x]),
    "counts": lambda x: moment(np.arange(SIZE), counts=x),
    "prior": lambda x: moment(np.arange(SIZE), prior=jaxent.Logits(x)),
    "inputs": lambda x: classification(x, np.arange(SIZE) % 2, sample_weight=x),
    "bounds": lambda x: jaxent.between(x, x, x),
    "weights": lambda x: jaxent.probs(x, moment(categorical(np.arange(SIZE)))),
    "probs": lambda x: jaxent.primal(x, moment(np.arange(SIZE))),
    "new data": lambda x: jaxent.predict([0.5], moment([0, 1]), x),
    "entropy": jaxent.entropy,
    "divergence": lambda x: jaxent.kl_divergence(x, x[::-1]),
}


@pytest.mark.parametrize("call", LATER.values(), ids=LATER)
def test_no_result_reads_the_caller_s_array_later(call):
    values = np.linspace(1, 2, SIZE, dtype=jax.dtypes.canonicalize_dtype(float))
    expected = jax.device_get(jax.tree.leaves(call(values)))
    buffer = np.empty(SIZE + 16, values.dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize  # JAX shares aligned memory
    given = buffer[start : start + SIZE]
    for _ in range(5):
        given[:] = values
        result = call(given)
        given[:] = np.nan
        for ours, theirs in zip(jax.tree.leaves(result), expected, strict=True):
            assert_array_equal(ours, theirs)
