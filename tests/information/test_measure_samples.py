"""Counting, information gain and all-pairs mutual information."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from cases import REFERENCE
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import mutual_info_score

from jaxent import information as info

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, 300)
X = np.c_[RNG.integers(0, 4, (300, 2)), (Y + RNG.integers(0, 2, 300)) % 4, Y == 1, 0 * Y, 0 * Y + 2]
WEIGHTS = RNG.integers(0, 4, 300)


def reference(X, y):
    return np.array([mutual_info_score(column, y) for column in X.T])


def frame(X):
    columns = [
        pd.Categorical(X[:, 0] / 2, categories=[9, 1.5, 1, 0.5, 0]),
        pd.array(X[:, 1] + 2**60, "Int64"),
        pd.cut(X[:, 2], 4),
        X[:, 3] > 0,
        X[:, 4].astype(str),
        X[:, 5].astype(float),
    ]
    return pd.DataFrame(dict(zip("abcdef", columns, strict=True)))


FORMS = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "jax": jnp.asarray,
    "list": lambda X: (X * 1.0).tolist(),
    "int8 extremes": lambda X: (X * 85 - 128).astype(np.int8),
    "int16": lambda X: X * 1000,
    "64-bit ids": lambda X: X * 2**32 + 5,
    "uint64": lambda X: np.uint64(2**64 - 1) - X.astype(np.uint64),
    "huge floats": lambda X: X * 1e300,
    "bfloat16": lambda X: X.astype(jnp.bfloat16),
    "strings": lambda X: X.astype(str),
    "plain frame": pd.DataFrame,
    "mixed frame": frame,
    "csr": scipy.sparse.csr_array,
    "negative lil": lambda X: scipy.sparse.lil_matrix(-1.0 * X),
}


@pytest.mark.parametrize("form", FORMS)
def test_scores_match_scikit_learn_in_every_form(form):
    held = FORMS[form](X)
    assert_allclose(info.information_gain(held, Y), reference(X, Y), rtol=1e-11, atol=1e-15)
    repeated, labels = X.repeat(WEIGHTS, 0), Y.repeat(WEIGHTS)
    pairs = np.array([reference(repeated, column) for column in repeated.T])
    got = info.pairwise_mutual_information(held, sample_weight=WEIGHTS * 1e307)
    assert_allclose(got, pairs, rtol=1e-11, atol=1e-15)
    ratios = info.information_gain(held, Y.astype(str), sample_weight=WEIGHTS / 7, ratio=True)
    assert_allclose(ratios[:4], reference(repeated, labels)[:4] / pairs.diagonal()[:4], rtol=1e-11)
    assert_array_equal(ratios[4:], 0)


def test_play_tennis():
    case = REFERENCE["play_tennis"]
    data = pd.DataFrame(case["inputs"]["rows"], columns=case["inputs"]["columns"])
    play = data.pop("play")
    got = {
        "entropy_nats": info.entropy(info.contingency(play)),
        "entropy_bits": info.entropy(info.contingency(play), base=2),
        "gains_nats": info.information_gain(data, play),
        "gains_bits": info.information_gain(data, play, base=2),
        "gain_ratios": info.information_gain(data, play, ratio=True, base=2),
    }
    for name, want in case["expected"].items():
        assert_allclose(got[name], want, rtol=case["rtol"])


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_select_k_best(hold):
    chosen = SelectKBest(info.information_gain, k=2).fit(hold(X), Y)
    assert_array_equal(chosen.get_support(indices=True), [2, 3])


def test_columns_in_several_groups_with_a_late_wide_value():
    X = np.random.default_rng(1).integers(0, 3, (50_000, 5))
    X[-1, 0], X[:, 4] = 256, np.arange(50_000) // 2
    want = np.array([reference(X, column) for column in X.T])
    assert_allclose(info.pairwise_mutual_information(X), want, rtol=1e-9)


@pytest.mark.parametrize("n_categories", [2, 7, 200])
def test_long_columns_that_are_counted_together(n_categories):
    rng = np.random.default_rng(2)
    y, weights = rng.integers(0, 3, (2, 9000))
    X = (y[:, None] * np.arange(11) + rng.geometric(0.3, (9000, 11))) % n_categories - 100
    X[:, 5] = -100
    assert_allclose(info.information_gain(X, y), reference(X, y), rtol=1e-10, atol=1e-15)
    want = reference(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(info.information_gain(X, y, sample_weight=weights), want, 1e-10, 1e-15)
    assert info.information_gain(X, y, sample_weight=rng.random(9000), ratio=True)[5] == 0


def test_weak_dependence_keeps_its_digits():
    weights = [60000001, 39999999, 89999999, 60000001]
    got = info.information_gain([0, 0, 1, 1], [0, 1, 0, 1], sample_weight=weights)
    assert_allclose(got, 1.3888888901748972e-16, rtol=1e-6)


def test_sparse_entries_that_repeat_or_cancel():
    entries = scipy.sparse.csc_array(([1, -1, 1, 1, 2, 0], [0, 0, 1, 1, 2, 3], [0, 6]), (4, 1))
    assert_allclose(info.information_gain(entries, [0, 1, 1, 0], base=2), [1], rtol=1e-14)
    assert entries.nnz == 6
    assert_array_equal(info.information_gain(scipy.sparse.csr_array((4, 2)), [0, 1, 1, 0]), [0, 0])


@pytest.mark.parametrize("sparse", [False, True])
def test_memory_follows_the_samples(sparse):
    ids = np.arange(50_000)
    X = scipy.sparse.eye(len(ids), format="csr") if sparse else ids[::-1, None]
    tracemalloc.start()
    gains = info.information_gain(X, ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(ids)
    assert_allclose(gains, scipy.stats.entropy([1, len(ids) - 1] if sparse else ids * 0 + 1), 1e-9)


def test_contingency_of_several_columns():
    words = np.array(["b", "a", "c"])[Y]
    table, levels = info.contingency(frame(X).a, words, -X[:, 2], return_levels=True)
    want = scipy.stats.contingency.crosstab(X[:, 0] / 2, words, -X[:, 2])
    assert_array_equal(table, want.count)
    assert [list(level) for level in levels] == [list(level) for level in want.elements]


def test_counting_under_jit_and_vmap():
    def count(x, weights):
        return info.contingency(x, Y, sample_weight=weights, n_categories=(5, 3))

    columns, weights = np.tile(X[:, 0] * 1.0, (7, 1)), np.tile(WEIGHTS * 1.0, (7, 1))
    columns[1:5, 0], weights[5, 0], weights[6] = [-1, 5, 0.5, np.nan], -1, 0
    tables = jax.jit(jax.vmap(count))(columns, weights)
    assert_array_equal(tables[0], count(X[:, 0], WEIGHTS))
    assert tables[0].sum() == WEIGHTS.sum()
    assert np.isnan(tables[1:]).all()


@pytest.mark.parametrize("n_categories", [4, 10**9])
@pytest.mark.slow
def test_information_gain_under_jit(n_categories):
    @jax.jit
    def ratios(X, y, weights):
        sizes = {"n_categories": n_categories, "n_classes": 3}
        return info.information_gain(X, y, sample_weight=weights, ratio=True, **sizes)

    got = ratios(np.c_[X, -Y], Y, WEIGHTS * 1e307)
    assert_allclose(got[:-1], info.information_gain(X, Y, sample_weight=WEIGHTS, ratio=True), 1e-10)
    assert np.isnan(got[-1])


def test_slopes_along_the_sample_weights():
    def pairs(weights):
        return info.pairwise_mutual_information(frame(X), sample_weight=weights)

    weights, step = WEIGHTS + 1.0, 1e-5 * X[:, 0]
    value, slope = jax.jit(lambda w: jax.jvp(pairs, (w,), (step,)))(weights)
    assert_allclose(value, pairs(weights), rtol=1e-10, atol=1e-15)
    assert_allclose(slope, (pairs(weights + step) - pairs(weights - step)) / 2, 1e-6, 1e-15)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: info.contingency([1, 2.5]), r"\[1\] is 2.5.*Bin"),
        (lambda: info.contingency(["a", np.nan]), "missing"),
        (lambda: info.contingency(["a", None]), "missing"),
        (lambda: info.contingency(np.array([1, np.inf])), "finite"),
        (lambda: info.contingency(pd.Series(["a", None], dtype="string")), "missing"),
        (lambda: info.contingency(pd.Categorical(["a", None])), "missing"),
        (lambda: info.contingency(np.array(["2020", "NaT"], "M8[Y]")), "missing"),
        (lambda: info.contingency(np.ma.array([1, 2], mask=[0, 1])), "missing"),
        (lambda: info.contingency([]), "empty"),
        (lambda: info.contingency([1, 2], [1]), "length"),
        (lambda: info.contingency(*[np.arange(10**5)] * 2), "limit.*information_gain"),
        (lambda: info.contingency([0, 1], sample_weight=[1, -1]), r"sample_weight\[1\].*negative"),
        (lambda: info.contingency([0, 1], sample_weight=[0, 0]), "zero"),
        (lambda: info.contingency([0, 0], sample_weight=[1e308, 1e308]), "cannot hold"),
        (lambda: jax.jit(info.contingency)(Y), "n_categories"),
        (lambda: info.information_gain(X, Y, n_categories=3), "range"),
        (lambda: info.information_gain(frame(X).assign(z=0.5), Y), r"X\[0, 'z'\].*Bin"),
        (lambda: info.information_gain(scipy.sparse.csr_array([[0, 0.5]]), [1]), r"X\[0, 1\].*Bin"),
        (lambda: info.information_gain(X, Y, sample_weight=[1]), "shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
