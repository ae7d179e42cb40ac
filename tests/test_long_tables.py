"""Choice sets of different sizes, in any order, given by the id of each row's set."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxent
from jaxent import conditional_problem as conditional
from jaxent import features

pytestmark = pytest.mark.usefixtures("either_x64")


def long_table():
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(40) * 3, rng.integers(2, 6, 40)))
    table = pd.DataFrame(rng.normal(size=(len(ids), 2)), columns=["a", "b"])
    utility = table.a - table.b + rng.gumbel(size=len(ids))
    return table.assign(id=ids, chosen=utility == utility.groupby(ids).transform("max"))


TABLE = long_table()
X = TABLE[["a", "b"]]
WEIGHTS = np.array([0.5, -1.0])


def within_sets(mass):
    return mass / pd.Series(mass).groupby(TABLE.id).transform("sum")


def test_it_is_the_conditional_logit():
    expected = ConditionalLogit(TABLE.chosen * 1, X, groups=TABLE.id).fit(method="newton")
    problem = conditional(X, TABLE.chosen, groups=TABLE.id)
    solution = jaxent.solve(problem)
    assert_allclose(solution.weights, expected.params, rtol=1e-4)
    assert_allclose(jaxent.standard_errors(solution.weights, problem), expected.bse, rtol=1e-4)
    assert_allclose(solution.probs, within_sets(np.exp(X @ expected.params)), rtol=1e-3)
    statistics = jaxent.fit_statistics(solution.weights, problem)
    assert_allclose(statistics.log_likelihood, expected.llf, rtol=1e-6)
    assert (statistics.n_observations, statistics.degrees_of_freedom) == (40, len(X) - 42)
    assert jaxent.verify(problem).ok


SIGNS = np.sign(X).astype(int)
MAPS = {
    "dense": (X, X),
    "offset by set": (X.add(TABLE.id * 1e7, axis=0), X),
    "sparse": (scipy.sparse.csr_array(X), X),
    "categorical": (features.categorical(SIGNS.a), pd.get_dummies(SIGNS.a) * 1),
    "joined": (features.concatenate([X.a, scipy.sparse.csr_array(X[["b"]])]), X),
}


@pytest.mark.parametrize(("table", "plain"), MAPS.values(), ids=MAPS)
def test_results_have_an_entry_for_each_row(table, plain):
    prior, mask = np.arange(1, len(X) + 1), TABLE.chosen | (TABLE.index % 5 > 0)
    problem = conditional(table, TABLE.chosen, groups=TABLE.id.astype(str), prior=prior, mask=mask)
    expected = within_sets(prior * mask * np.exp(plain @ WEIGHTS))
    probs = jaxent.probs(WEIGHTS, problem)
    assert_allclose(probs, expected, rtol=1e-5)
    assert_allclose(np.exp(jaxent.log_probs(WEIGHTS, problem)), expected, rtol=1e-5)
    assert_allclose(jaxent.empirical_distribution(problem), TABLE.chosen / 40, rtol=1e-6)
    assert_allclose(jaxent.lagrangian(WEIGHTS, probs, problem), jaxent.dual(WEIGHTS, problem), 1e-5)
    new = jaxent.predict(WEIGHTS, problem, table, groups=TABLE.id, prior=prior, mask=mask)
    assert_allclose(new, expected, rtol=1e-5)


def test_a_set_s_weight_comes_by_row_or_by_id():
    ids = TABLE.id.unique()
    by_id = pd.Series(ids % 4, ids)
    by_row = TABLE.id.map(by_id)
    logs = np.log(within_sets(np.exp(X @ WEIGHTS)))
    for weights in by_row, by_id, by_id.to_dict():
        problem = conditional(X, TABLE.chosen, groups=TABLE.id, sample_weight=weights)
        expected = np.average(logs, weights=by_row * TABLE.chosen)
        assert_allclose(jaxent.log_likelihood(WEIGHTS, problem), expected, rtol=1e-5)


def test_several_columns_make_one_id():
    ids = pd.DataFrame({"person": TABLE.id // 9, "task": (TABLE.id % 9).astype(str)})
    found = jaxent.probs(WEIGHTS, conditional(X, groups=ids))
    assert_allclose(found, within_sets(np.exp(X @ WEIGHTS)), rtol=1e-5)


def test_several_choices_in_a_set_are_independent_draws():
    problem = conditional([0, 1, 1], [1, 1, 1], groups=[7, 7, 7])
    assert_allclose(jaxent.log_likelihood([0], problem), np.log(1 / 3), rtol=1e-6)


def test_the_table_may_be_traced():
    def fit(table, chosen):
        return jaxent.solve(conditional(table, chosen, groups=TABLE.id)).probs

    assert_allclose(jax.jit(fit)(X.values, TABLE.chosen.values), fit(X, TABLE.chosen), rtol=1e-3)


def test_a_boundary_is_described_by_row():
    problem = conditional(
        [[1, 0], [0, 0], [0, 1], [0, 0], [0, 0]], [0, 1, 1, 1, 0], groups=[*"babba"]
    )
    diagnosis = jaxent.diagnose(jaxent.solve(problem, throw=False), problem)
    assert (np.flatnonzero(diagnosis.vanishing).tolist(), diagnosis.diverging) == ([0], (0,))


REFUSED = {
    r"features\[17, 1\] \(column 'b'\)": {"features": X.assign(b=X.b.mask(X.index == 17))},
    r"observed\[5\] is -1": {"observed": TABLE.chosen.astype(int).mask(X.index == 5, -1)},
    r"groups\[3\].*missing": {"groups": TABLE.id.mask(X.index == 3)},
    "The set 6 has no available": {"observed": None, "mask": TABLE.id != 6},
    "A set has one weight": {"sample_weight": X.a.abs()},
    "not sorted by groups": {"sample_weight": np.arange(40)},
    r"sample_weight has shape \(200,\)": {"sample_weight": pd.Series(np.ones(200))},
    "an id for each": {"groups": np.arange(40)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_fault_is_named_by_its_row(message):
    with pytest.raises(ValueError, match=message):
        conditional(
            **{"features": X, "observed": TABLE.chosen, "groups": TABLE.id} | REFUSED[message]
        )


def test_a_miscut_table_is_invalid_when_traced():
    def status(chosen):
        return jaxent.solve(conditional(features.dense([1, 2, 3, 5], n_outcomes=2), chosen)).status

    found = jax.vmap(status)(np.array([[1, 0, 0, 1], [1, 1, 0, 0]]))
    assert found.tolist() == [jaxent.Status.CONVERGED, jaxent.Status.INVALID]
