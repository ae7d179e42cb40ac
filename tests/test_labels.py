"""Labels are never ignored: permuting one labelled input gives the same answer, or a refusal."""

import inspect

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cases import each
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxent
import jaxent.plot
from jaxent import classification_problem as classification
from jaxent import conditional_problem as conditional
from jaxent import moment_problem as moment
from jaxent.features import (
    categorical,
    concatenate,
    crossed,
    dense,
    from_functions,
    levels_of,
    margins,
)

N, K = 6, 3
PAIR = jaxent.ising_problem([[0, 1], [1, 1]])
LABELLINGS = {
    "strings": lambda n: pd.Index(list("qwerty")[:n]),
    "integers": lambda n: pd.Index([30, 10, 20, 60, 40, 50][:n]),
    "from one": lambda n: pd.Index(np.arange(1, n + 1)),
    "default": pd.RangeIndex,
    "dates": lambda n: pd.date_range("2020", periods=n),
    "bins": lambda n: pd.interval_range(0, n),
    "pairs": lambda n: pd.MultiIndex.from_product([["a", "b", "c"], [1, 2]])[:n],
}


class Inputs:
    """Labelled data of every shape that the functions take."""

    def __init__(self, labelling):
        rng, rows, columns = np.random.default_rng(0), labelling(N), labelling(K)
        self.rows, self.columns = rows, columns

        def by_row(values):
            return pd.Series(values, rows)

        def by_column(values):
            return pd.Series(values, columns)

        def table(values):
            return pd.DataFrame(values, rows, columns)

        self.X, self.P, self.Q = table(rng.normal(size=(N, K))), *map(table, rng.random((2, N, K)))
        self.p, self.q = map(by_row, rng.dirichlet(np.ones(N), 2))
        self.b, self.v, self.w = map(by_column, rng.random((3, K)))
        self.y, self.g = by_row([0, 1, 2, 2, 1, 0]), by_row([7, 7, 7, 9, 9, 9])
        self.chosen, self.open = by_row([1, 0, 0, 0, 1, 0]), by_row([1, 1, 0, 1, 1, 1])
        self.codes = table(rng.integers(0, 2, (N, K)) + [0, 1, 5])
        self.mask = table(np.arange(N * K).reshape(N, K) % 7 != 1)
        self.points = self.P.iloc[:, :2]
        self.choices = rng.normal(size=(N, K, 2))


def seen(problem):
    """All that a solver would see of a problem."""
    weights = np.cos(np.arange(len(problem.names))) / 10
    return jaxent.dual(weights, problem), jaxent.probs(weights, problem)


def of_classes(d, **options):
    return classification(d.X, d.P, **options)


def of_groups(d, **given):
    inputs = {"features": d.X, "observed": d.chosen, "groups": d.g} | given
    return seen(conditional(**inputs))


def chain(d):
    return jaxent.chain_problem(d.X, d.y, lengths=[4, 2], pairs="all")


def of_outcomes(d):
    functions = [lambda x, y: x[0] * list(d.columns).index(y)]
    return from_functions(functions, d.X.set_axis(list("abc"), axis=1), d.columns)


def drawn(d, values):
    sweep = jax.vmap(lambda b: jaxent.solve(moment([0, 1], b)))(d.p.to_numpy())
    try:
        return jaxent.plot.sweep(sweep, d.p, values=values).lines[0].get_ydata()
    finally:
        plt.close()


def divergences(f):
    return [
        ("p", 0, lambda d, x: f(x, d.q)),
        ("q", 0, lambda d, x: f(d.p, x)),
        ("P", 1, lambda d, x: f(d.Q, x)),
        ("P", 0, lambda d, x: f(d.Q, x)),
        ("P", 0, lambda d, x: f(d.Q, x, axis=0)),
        ("v", 0, lambda d, x: f(d.Q, x)),
        ("q", 0, lambda d, x: f(d.p, jaxent.Logits(x))),
    ]


def of_weights(f):
    return [("w", 0, lambda d, x: f(x, moment(d.X, counts=d.p)))]


def box(targets=None, **options):
    return jaxent.density_problem(3, targets, support=(0, 1), **options)


def plane(d):
    return jaxent.density_problem(lambda x: x, samples=d.Q.iloc[:, :2], support=[(0, 1)] * 2)


def for_a_pair(d, weights):
    return weights.set_axis(np.array(PAIR.names)[d.columns.get_indexer(weights.index)])


def family(targets, **options):
    return jaxent.family_problem(lambda w: w @ w, targets, **options)


# For each function: the input to permute, its axis, and the call.
CALLS = {
    "cross_entropy": divergences(jaxent.cross_entropy),
    "kl_divergence": divergences(jaxent.kl_divergence),
    "js_divergence": divergences(jaxent.js_divergence),
    "renyi_divergence": divergences(lambda p, q, **kw: jaxent.renyi_divergence(p, q, 2, **kw)),
    "pairwise_kl": [("Q", 1, lambda d, x: jaxent.pairwise_kl(d.P, x))],
    "contingency": [
        ("g", 0, lambda d, x: jaxent.contingency(d.y, x)),
        ("p", 0, lambda d, x: jaxent.contingency(d.y, d.g, sample_weight=x)),
    ],
    "information_gain": [
        ("y", 0, lambda d, x: jaxent.information_gain(d.codes, x)),
        ("p", 0, lambda d, x: jaxent.information_gain(d.codes, d.y, sample_weight=x)),
    ],
    "pairwise_mutual_information": [
        ("p", 0, lambda d, x: jaxent.pairwise_mutual_information(d.codes, sample_weight=x))
    ],
    "chain_problem": [
        ("y", 0, lambda d, x: seen(jaxent.chain_problem(d.X, x, lengths=[4, 2]))),
    ],
    "decode": [
        ("X", 1, lambda d, x: jaxent.decode(np.sin(np.arange(18)), chain(d), x)),
        ("y", 0, lambda d, x: jaxent.decode(np.zeros(18), chain(d), fixed=x)),
    ],
    "sample": [
        ("w", 0, lambda d, x: jaxent.sample(jax.random.key(0), x, moment(d.X, counts=d.p), 50)),
    ],
    "ising_problem": [
        ("p", 0, lambda d, x: seen(jaxent.ising_problem(d.mask, sample_weight=x))),
    ],
    "potts_problem": [
        ("p", 0, lambda d, x: seen(jaxent.potts_problem(d.codes, sample_weight=x))),
    ],
    "density_problem": [
        ("b", 0, lambda d, x: box(x, names=d.columns).targets.lower),
        ("p", 0, lambda d, x: box(samples=d.q, sample_weight=x).targets.lower),
    ],
    "cdf": [("points", 1, lambda d, x: jaxent.cdf([1.0, 2.0], plane(d), x))],
    "couplings": [("w", 0, lambda d, x: jaxent.couplings(for_a_pair(d, x), PAIR))],
    "contact_scores": [("w", 0, lambda d, x: jaxent.contact_scores(for_a_pair(d, x), PAIR))],
    "family_problem": [
        ("b", 0, lambda d, x: family(x, names=d.X.columns).targets.lower),
        ("v", 0, lambda d, x: family(d.b, l2=x).targets.variance),
    ],
    "moment_problem": [
        ("b", 0, lambda d, x: seen(moment(d.X, x))),
        ("b", 0, lambda d, x: seen(moment(d.X, x.to_dict()))),
        ("b", 0, lambda d, x: seen(moment(d.X, x.to_frame()))),
        ("b", 0, lambda d, x: seen(moment(concatenate([d.X, d.y.rename("y")]), [x, 0.5]))),
        ("v", 0, lambda d, x: seen(moment(d.X, d.b, l2=x))),
        ("v", 0, lambda d, x: seen(moment(d.X, d.b, l1=x))),
        ("v", 0, lambda d, x: seen(moment(d.X.to_numpy(), d.b, l2=x))),
        ("p", 0, lambda d, x: seen(moment(d.X, counts=x))),
        ("p", 0, lambda d, x: seen(moment(d.X, counts=x.to_frame()))),
        ("q", 0, lambda d, x: seen(moment(d.X, d.b, prior=x))),
        ("q", 0, lambda d, x: seen(moment(d.X, d.b, prior=jaxent.Logits(x)))),
        ("q", 0, lambda d, x: seen(moment(d.X.to_numpy(), counts=d.p, prior=x))),
        ("Q", 0, lambda d, x: seen(moment(margins((N, K), [0]), counts=d.P, prior=x))),
        ("Q", 1, lambda d, x: seen(moment(margins((N, K), [0]), counts=d.P, prior=x))),
    ],
    "equal": [("v", 0, lambda d, x: seen(moment(d.X, jaxent.equal(d.b, x))))],
    "at_most": [("v", 0, lambda d, x: moment(d.X, jaxent.at_most(x, d.b)).targets.upper)],
    "at_least": [("v", 0, lambda d, x: moment(d.X, jaxent.at_least(x, d.b)).targets.lower)],
    "between": [("v", 0, lambda d, x: seen(moment(d.X, jaxent.between(-d.b, x))))],
    "conditional_problem": [
        ("y", 0, lambda d, x: seen(conditional(d.choices, x, sample_weight=d.p))),
        ("p", 0, lambda d, x: seen(conditional(d.choices, d.y, sample_weight=x))),
        ("mask", 0, lambda d, x: seen(conditional(d.choices, d.P * d.mask, mask=x))),
        ("mask", 1, lambda d, x: seen(conditional(d.choices, d.P * d.mask, mask=x))),
        ("Q", 0, lambda d, x: seen(conditional(d.choices, d.P, prior=x))),
        ("Q", 1, lambda d, x: seen(conditional(d.choices, d.P, prior=x))),
        ("v", 0, lambda d, x: seen(conditional(d.choices, d.P, prior=x))),
        ("P", 0, lambda d, x: seen(conditional(of_outcomes(d), x))),
        ("P", 1, lambda d, x: seen(conditional(of_outcomes(d), x))),
        ("p", 0, lambda d, x: seen(conditional(dense(d.X, n_outcomes=K), x))),
        ("chosen", 0, lambda d, x: of_groups(d, observed=x)),
        ("g", 0, lambda d, x: of_groups(d, groups=x)),
        ("g", 0, lambda d, x: of_groups(d, sample_weight=x)),
        ("open", 0, lambda d, x: of_groups(d, mask=x)),
        ("q", 0, lambda d, x: of_groups(d, prior=x)),
        ("v", 0, lambda d, x: of_groups(d, l2=x)),
    ],
    "classification_problem": [
        ("y", 0, lambda d, x: seen(classification(d.X, x))),
        ("P", 0, lambda d, x: seen(classification(d.X, x))),
        ("p", 0, lambda d, x: seen(classification(d.X, d.y, sample_weight=x))),
        ("v", 0, lambda d, x: seen(of_classes(d, l2=x))),
        ("v", 0, lambda d, x: seen(of_classes(d, prior=x))),
        ("Q", 0, lambda d, x: seen(of_classes(d, prior=x))),
        ("Q", 1, lambda d, x: seen(of_classes(d, prior=x))),
        ("Q", 1, lambda d, x: seen(of_classes(d, intercept=False, targets=d.X.T @ x))),
        ("X", 1, lambda d, x: seen(of_classes(d, intercept=False, targets=x.T @ d.Q))),
    ],
    "predict": [
        ("X", 1, lambda d, x: jaxent.predict(d.w, moment(d.X), x)),
        ("X", 1, lambda d, x: jaxent.predict(np.eye(K + 1, K), of_classes(d), x)),
        ("q", 0, lambda d, x: jaxent.predict(d.w, moment(d.X), d.X, prior=x)),
        ("mask", 0, lambda d, x: jaxent.predict(np.eye(K + 1, K), of_classes(d), d.X, mask=x)),
        ("mask", 1, lambda d, x: jaxent.predict(np.eye(K + 1, K), of_classes(d), d.X, mask=x)),
        ("g", 0, lambda d, x: jaxent.predict(d.w, conditional(d.X, groups=d.g), d.X, groups=x)),
    ],
    "solve": [
        ("w", 0, lambda d, x: jaxent.solve(moment(d.X, d.b), init=x, max_steps=0, throw=False).dual)
    ],
    "primal": [
        ("p", 0, lambda d, x: jaxent.primal(x, moment(d.X, prior=d.q))),
        ("Q", 0, lambda d, x: jaxent.primal(x, of_classes(d, l2=1))),
        ("Q", 1, lambda d, x: jaxent.primal(x, of_classes(d, l2=1))),
    ],
    "lagrangian": [
        ("p", 0, lambda d, x: jaxent.lagrangian(d.w, x, moment(d.X, d.b))),
        ("w", 0, lambda d, x: jaxent.lagrangian(x, d.p, moment(d.X, d.b))),
    ],
    "reweighted_mean": [
        ("q", 0, lambda d, x: jaxent.reweighted_mean(d.w, moment(d.X, d.b), x)),
        ("q", 0, lambda d, x: jaxent.reweighted_mean([1], moment(range(N), 2, prior=d.p), x)),
    ],
    "concatenate": [("Q", 0, lambda d, x: seen(moment(concatenate([d.X, x]), counts=np.ones(N))))],
    "categorical": [
        (
            "codes",
            1,
            lambda d, x: seen(moment(categorical(x, levels=levels_of(d.codes)), counts=d.p)),
        )
    ],
    "sweep": [("q", 0, drawn)],
} | {
    name: of_weights(getattr(jaxent, name))
    for name in (
        *("dual", "probs", "log_probs", "log_partition", "log_likelihood", "moments"),
        *("standard_errors", "weight_covariance", "fit_statistics"),
    )
}


@each("labelling", LABELLINGS, ["integers"])
@pytest.mark.parametrize("function", CALLS)
@settings(max_examples=5)
@given(order=st.permutations(range(N)))
def test_permuting_one_input_gives_the_same_answer_or_a_refusal(function, labelling, order):
    inputs = Inputs(labelling)
    for number, (name, axis, call) in enumerate(CALLS[function]):
        data = getattr(inputs, name)
        expected = jax.tree.leaves(call(inputs, data))
        permuted = data.take([i for i in order if i < data.shape[axis]], axis=axis)
        try:
            found = jax.tree.leaves(call(inputs, permuted))
        except ValueError as error:
            assert "by label" in str(error) and "position" in str(error), (number, error)
            continue
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-9, err_msg=f"call {number}")


def test_every_function_of_two_inputs_is_permuted():
    """Those left out take one input, or a second that is a number, a shape or a list of names."""
    spared = {
        "renyi_entropy",
        "tsallis_entropy",
        "verify",
        "summary",
        "diagnose",
        "sequence_weights",
    }
    spared |= {"dense", "sparse", "crossed", "margins", "from_functions"}
    for module in (jaxent, jaxent.features):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)) and name not in spared:
                kinds = [p.annotation for p in inspect.signature(function).parameters.values()]
                inputs = sum("Any" in str(kind) or kind is jaxent.Problem for kind in kinds)
                assert inputs < 2 or name in CALLS, name


def lower(problem):
    return np.ravel(problem.targets.lower)


PEOPLE = pd.DataFrame({"sex": list("ffmm"), "owns": ["no", "yes"] * 2, "rents": ["yes", "no"] * 2})
SHARES = {
    "sex": {"m": 0.6, "f": 0.4},
    "owns": {"yes": 0.7, "no": 0.3},
    "rents": {"yes": 0.1, "no": 0.9},
}


@pytest.mark.parametrize(
    "targets",
    [
        SHARES,
        {f"{c}={level}": x for c, shares in SHARES.items() for level, x in shares.items()},
        pd.concat({c: pd.Series(shares) for c, shares in reversed(SHARES.items())}),
        [pd.Series(shares) for shares in SHARES.values()],
    ],
    ids=["nested", "names", "two levels", "pieces"],
)
def test_shares_in_any_form_find_their_levels(targets):
    assert_allclose(lower(moment(categorical(PEOPLE), targets)), [0.4, 0.6, 0.3, 0.7, 0.9, 0.1])


def test_shares_of_one_column_are_not_taken_for_another_s():
    pieces = [PEOPLE[c].value_counts(normalize=True) for c in ("sex", "rents", "owns")]
    with pytest.raises(ValueError, match="rents"):
        moment(categorical(PEOPLE), pieces)


def test_an_outcome_that_counts_leave_out_was_not_observed():
    die = pd.DataFrame({"face": [1, 2, 3]}, index=list("abc"))
    found = jaxent.empirical_distribution(moment(die, counts={"c": 3, "a": 1, "z": 0}))
    assert_allclose(found, [0.25, 0, 0.75])


def test_a_crosstab_is_matched_to_labelled_cells():
    table = pd.DataFrame(
        [[1, 2, 3], [4, 5, 6]], pd.Index([*"ab"], name="r"), pd.Index([*"xyz"], name="c")
    )
    cells = table.stack().sort_values(ascending=False)
    for counts in table, table.T, cells.swaplevel().sort_index():
        found = jaxent.empirical_distribution(moment(cells.to_frame(), counts=counts))
        assert_allclose(found, cells / 21)


def test_margins_are_matched_to_the_labels_of_their_table():
    seed = pd.DataFrame([[1, 2], [3, 4]], ["north", "south"], [2020, 2010])
    targets = [{"south": 0.7, "north": 0.3}, pd.Series({2010: 0.6, 2020: 0.4})]
    both = margins((2, 2), [0, 1])
    assert_allclose(lower(moment(both, targets, prior=seed)), [0.3, 0.7, 0.4, 0.6])
    by_coordinate = [pd.Series({1: 0.7, 0: 0.3}), [0.4, 0.6]]
    assert_allclose(lower(moment(both, by_coordinate)), [0.3, 0.7, 0.4, 0.6])


TABLE = pd.DataFrame(
    [[1, 2, 3], [4, 5, 6], [9, 8, 7]], pd.Index([1, 2, 3], name="a"), pd.Index([1, 2, 3], name="c")
)


@pytest.mark.parametrize(
    "cells", [TABLE, TABLE[::-1], TABLE.T, TABLE.unstack(), jaxent.equal(TABLE[[3, 1, 2]])]
)
def test_a_two_way_margin_is_matched_cell_by_cell(cells):
    joined = concatenate([margins((3, 3), [(0, 1)]), margins((3, 3), [1])])
    found = lower(moment(joined, [cells, {3: 30, 1: 10, 2: 20}], prior=TABLE))
    assert_allclose(found, [*TABLE.to_numpy().ravel(), 10, 20, 30])


def raking():
    return moment(margins((3, 3), [0, 1]), [0.2, 0.3, 0.5] * 2, prior=TABLE)


def test_later_inputs_use_the_labels_of_the_table():
    weights, new = np.arange(6) / 9, pd.DataFrame({"c": [2, 3], "a": [1, 3]})
    probs = np.asarray(jaxent.probs(weights, raking()))
    assert_allclose(jaxent.predict(weights, raking(), new, prior=[2, 7]), probs[[1, 8]])
    assert_allclose(
        jaxent.reweighted_mean(weights, raking(), TABLE.stack())[0], probs @ TABLE.stack()
    )


def with_choosers(order):
    trips = pd.DataFrame({"cost": range(4)}, pd.MultiIndex.from_product([[7, 9], ["car", "bus"]]))
    return concatenate(
        [dense(trips, n_outcomes=2), crossed(pd.DataFrame({"pay": [1, 2]}, order), 2)]
    )


def test_a_fraction_is_one_label_at_any_precision():
    p = pd.Series([1, 3], [0.1, 0.2])
    assert jaxent.kl_divergence(p, p.set_axis(p.index.astype(np.float32)).iloc[::-1]) == 0


def test_the_sets_of_a_long_table_have_labels_too():
    index = pd.MultiIndex.from_product([["ann", "bob"], ["car", "bus"]])
    trips = dense(pd.DataFrame({"cost": [1.0, 2, 3, 5]}, index), n_outcomes=2)
    found = jaxent.probs([0], conditional(trips, prior={"bus": 3, "car": 1}))
    assert_allclose(found, [[0.25, 0.75]] * 2)
    with pytest.raises(ValueError, match="index of observed"):
        conditional(trips, pd.Series({"bob": 0, "ann": 1}))


def test_a_label_that_one_distribution_lacks_has_no_mass_there():
    p, q = pd.Series({"a": 1, "b": 1}), pd.Series({"c": 2, "b": 1, "a": 1})
    assert_allclose(jaxent.kl_divergence(p, q), np.log(2))
    assert jaxent.kl_divergence(q, p) == np.inf
    assert_allclose(jaxent.pairwise_kl(p.to_frame().T, q.to_frame().T), [[np.log(2)]])
    assert_allclose(jaxent.cross_entropy(dict(p), dict(q)), np.log(4))


BY_ID = pd.DataFrame({1: [0.0, 1], 2: [1.0, 3]}, index=["u", "v"])
REFUSED = {
    "different types.*'2'": lambda: moment(BY_ID, {"1": 0.5, "2": 2}),
    r"different types.*\(string\)": lambda: jaxent.kl_divergence({1: 1, 2: 1}, {"1": 1, "2": 3}),
    "'a' is repeated": lambda: jaxent.kl_divergence(pd.Series([1, 2], [*"aa"]), {"a": 1, "b": 1}),
    "different bins": lambda: jaxent.js_divergence(
        *(pd.Series(pd.cut(x, 2)).value_counts() for x in ([1, 5], [2, 7]))
    ),
    r"counts.*has \['w'\]": lambda: moment(BY_ID, counts={"u": 1, "w": 2}),
    r"prior.*lacks \['v'\]": lambda: moment(BY_ID, prior={"u": 1}),
    "dict.*no names": lambda: moment([[0, 1], [1, 3]], {"a": 0.5, "b": 2}),
    "sample_weight is a dict": lambda: classification(
        BY_ID, [0, 1], sample_weight={"v": 1, "u": 2}
    ),
    "index of y.*reindex.*to_numpy": lambda: classification(BY_ID, pd.Series([0, 1])),
    r"targets, 0 to 2.*dict": lambda: moment(
        categorical([0, 1, 2], levels=[[2, 1, 0]]), pd.Series([0.2, 0.3, 0.5])
    ),
    r"q, \[1, 2, 3\].*default": lambda: jaxent.kl_divergence(
        pd.Series([7, 2, 1]), pd.Series([7, 2, 1], [1, 2, 3])
    ),
    "p and q were cut": lambda: jaxent.kl_divergence(
        *(pd.DataFrame({"a": pd.cut(x, 2), "b": 0}).value_counts() for x in ([1, 5], [2, 7]))
    ),
    "labelling of counts": lambda: moment(
        margins((2, 2), [0]), counts=BY_ID.stack(), prior=BY_ID.iloc[::-1]
    ),
    "counts.*in order through a table": lambda: moment(
        margins((2, 2), [0]), counts=pd.DataFrame([[1, 1], [1, 0], [0, 1], [0, 0]]).value_counts()
    ),
    r"maps\[1\].*the sets of maps\[0\]": lambda: with_choosers([9, 7]),
    "index of observed": lambda: conditional(with_choosers([7, 9]), pd.Series([1, 0, 0, 1])),
    r"features 0 to 2.*\('c', 1\)": lambda: moment(
        margins((3, 3), [0, 1]), [TABLE.sum(), TABLE.T.sum()], prior=TABLE
    ),
    "axes of counts": lambda: moment(margins((3, 3), [0]), counts=TABLE.T, prior=TABLE),
    "values has an index": lambda: jaxent.reweighted_mean([0] * 6, raking(), TABLE.unstack()),
    "prior.*the fitted table": lambda: jaxent.predict(
        [0] * 6, raking(), margins((3, 3), [0, 1]), prior=TABLE[::-1]
    ),
    r"new\[0, 1\] is not a label": lambda: jaxent.predict([0] * 6, raking(), [[1, 0]], prior=1),
    r"table of shape \(2, 3, 3\)": lambda: moment(
        margins((2, 3, 3), [0]), counts=pd.concat({"x": TABLE, "y": TABLE}).swaplevel().sort_index()
    ),
    r"prior has shape \(3, 2\)": lambda: moment(margins((2, 3), [0]), prior=np.ones((3, 2))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_labels_that_cannot_be_matched_are_named(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_a_new_index_compiles_nothing(compilations):
    jaxent.solve(moment(BY_ID, counts=[1, 2]))
    compilations.clear()
    jaxent.solve(moment(BY_ID.set_axis([7, 3]), counts=[1, 2]))
    assert not compilations
