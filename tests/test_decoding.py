"""`decode` and `sample` of tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxent
from jaxent import decode, sample

KEY = jax.random.key(0)
X = np.array([[-2.0], [0.1], [3]])
W = np.array([[-1.0, 0, 1], [0, 0.5, 0]])


def classifier(y="abc"):
    return jaxent.classification_problem(X, list(y))


def test_a_classifier_gives_its_classes(either_x64):
    problem = classifier()
    assert decode(W, problem).tolist() == list("abc")
    assert decode(W, problem, X[::-1], fixed=[None, "a", None]).tolist() == list("caa")
    ranked, logs = decode(W, problem, X[:1], n_best=4, return_log_probs=True)
    assert ranked[:, 0].tolist() == ["a", "b", "c", None]
    assert_allclose(np.exp(logs[:, 0]), [*jaxent.probs(W, problem)[0], 0], rtol=1e-5)


def test_numeric_classes_can_be_traced():
    problem = classifier([-1, 5, 7])
    assert jax.jit(lambda w: decode(w, problem, X))(W).tolist() == [-1, 5, 7]
    with pytest.raises(ValueError, match="cannot leave jit"):
        jax.jit(lambda w: decode(w, classifier()))(W)


def test_draws_have_the_fitted_frequencies(either_x64):
    problem, n = classifier([0, 1, 2]), 50_000
    draws = jax.jit(lambda key: sample(key, W, problem, n))(KEY)
    assert_allclose(np.eye(3)[np.asarray(draws)].mean(0), jaxent.probs(W, problem), atol=0.01)
    assert_array_equal(draws, sample(KEY, W, problem, n))


def test_a_moment_problem_never_draws_what_its_prior_rules_out(either_x64):
    problem = jaxent.moment_problem([0, 1, 2, 3], prior=[0, 1, 0, 3])
    draws = jax.vmap(lambda key: sample(key, [0.0], problem, 1000))(jax.random.split(KEY, 20))
    assert_allclose(np.bincount(draws.ravel()) / draws.size, [0, 0.25, 0, 0.75], rtol=0.05)
    assert decode([0.0], problem, n_best=3).tolist() == [3, 1, -1]
    assert decode([-1.0], problem, [2000, 1000], prior=1) == 1


def test_a_long_table_gives_rows():
    table, groups = np.array([[1.0], [5], [2], [0], [9]]), list("bacab")
    problem = jaxent.conditional_problem(table, [1, 1, 1, 0, 0], groups=groups)
    assert decode([1.0], problem, n_best=2).tolist() == [[1, 4, 2], [3, 0, -1]]
    assert decode([-1.0], problem, table[:2], groups=[7, 7]).tolist() == [0]
    assert set(np.ravel(sample(KEY, [0.0], problem, 100)[:, 1]).tolist()) == {0, 4}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode(W, classifier(), n_best=0), "n_best"),
        (lambda: decode(W, classifier(), fixed=["a", "z", None]), r"fixed\[1\] is 'z'"),
        (lambda: decode(W, classifier(), X, lengths=[3]), "no chain"),
        (lambda: decode(W, classifier(), X, mask=np.eye(3) > 0, fixed={0: "b"}), "Context 0"),
        (lambda: sample(KEY, W, classifier(), 10**9), "size limit"),
        (lambda: sample(KEY, 0.0, jaxent.family_problem(jnp.exp, 3.0), 1), "lists its outcomes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_traced_problem_does_not_take_another_index_by_position():
    X = pd.DataFrame(np.eye(3), index=[7, 8, 9])
    problem = jaxent.chain_problem(X, [0, 1, 0], lengths=[3], pairs="all")

    def decoded(index):
        fixed = pd.Series([1, 0, 1], index)
        return jax.jit(lambda p: jaxent.decode(np.zeros(p.size), p, fixed=fixed))(problem).tolist()

    assert decoded([7, 8, 9]) == [1, 0, 1] and decoded([9, 7, 8]) == [-1, -1, -1]
