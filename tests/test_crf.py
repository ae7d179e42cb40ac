"""Feature dicts, and the estimator that stands in for sklearn-crfsuite."""

import pickle

import chains
import jax
import numpy as np
import pandas as pd
import pycrfsuite
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict

import jaxent
from benchmarks import conll
from jaxent.features import from_dicts
from jaxent.sklearn import CRF

slow = pytest.mark.slow
X, Y = chains.text(1, 30, K=3, words=40)


def test_dicts_hold_strings_booleans_numbers_and_collections():
    rows = [
        {"w": "a", "up": True, "n": np.float32(2.5), "tags": {"x", "y"}, "gone": None},
        {"up": np.False_, "n": -1, "prev": {"w": "a", "n": 3}, 7: ("a", "b")},
        ["w=a", "w=a", "up"],
        {},
    ]
    found = from_dicts(rows)
    assert found.names == (
        "7=('a', 'b')",
        "n",
        "prev=n",
        "prev=w=a",
        "tags=x",
        "tags=y",
        "up",
        "w=a",
    )
    wanted = [[0, 2.5, 0, 0, 1, 1, 1, 1], [1, -1, 3, 1, 0, 0, 0, 0], [0] * 6 + [1, 2], [0] * 8]
    assert_array_equal(found.scores(np.eye(8)), wanted)


def test_equal_values_have_one_name_however_they_are_held():
    plain = from_dicts([{"pair": ("a", "b"), "set": {"x", "y"}, "n": 2}])
    for other in (
        {"set": frozenset("yx"), "n": 2.0},
        {"set": dict.fromkeys("xy").keys(), "n": jax.numpy.float32(2)},
    ):
        found = from_dicts([{"pair": tuple(np.array(["a", "b"]))} | other])
        assert found.names == plain.names
        assert_array_equal(found.to_csr().toarray(), plain.to_csr().toarray())
    with pytest.raises(ValueError, match="missing"):
        from_dicts([{"n": pd.NA}])


def test_a_map_of_dicts_can_be_traced():
    tokens, labels = from_dicts(X[0] + X[1]), Y[0] + Y[1]

    def marginals(tokens, new):
        problem = jaxent.chain_problem(tokens, labels, lengths=[len(labels)], pairs="all")
        w = np.sin(np.arange(problem.size))
        return jaxent.probs(w, problem), jaxent.predict(w, problem, new)

    given = tokens, from_dicts(X[2])
    for found, wanted in zip(jax.jit(marginals)(*given), marginals(*given), strict=True):
        assert_allclose(found, wanted)


def test_a_classifier_takes_dicts_and_ignores_new_attributes():
    rows = [{"last": "a", "long": True}, {"last": "k"}, {"last": "a", "n": 2}, {"long": False}]
    problem = jaxent.classification_problem(from_dicts(rows), list("fmfm"), l2=0.1)
    w = np.arange(10.0).reshape(5, 2) ** 2 / 50
    new = [{"last": "z", "n": 3, "other": 1}, {"last": "k"}]
    wanted = jax.nn.softmax(np.array([3 * w[3], w[1]]) + w[4])
    for form in (new, from_dicts(new), pd.Series(new)):
        assert_allclose(jaxent.predict(w, problem, form), wanted)


def crfsuite(folder, X, y, **options):
    trainer, tagger = pycrfsuite.Trainer(verbose=False), pycrfsuite.Tagger()
    for pair in zip(X, y, strict=True):
        trainer.append(*pair)
    trainer.set_params({"epsilon": 1e-9, "delta": 0} | options)
    trainer.train(str(folder / "model"))
    tagger.open(str(folder / "model"))
    return tagger, trainer.logparser.iterations[-1]["loss"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        *(
            pytest.param(*pair, marks=slow)
            for pair in (
                ({"c1": 0.3, "c2": 0.05},) * 2,
                ({"min_freq": 3}, {"feature.minfreq": 3}),
                ({"all_possible_states": True}, {"feature.possible_states": 1}),
                ({"all_possible_transitions": True}, {"feature.possible_transitions": 1}),
                (
                    {"all_possible_states": True, "all_possible_transitions": True, "min_freq": 2},
                    {"feature.possible_states": 1, "feature.possible_transitions": 1}
                    | {"feature.minfreq": 2},
                ),
            )
        ),
    ],
    ids=str,
)
def test_the_estimator_matches_crfsuite(ours, theirs, tmp_path):
    train = [*X, [{"word": "only", "zero": 0.0, "size": 12.5}]], [*Y, ["rare"]]
    with jax.enable_x64(False):
        model = CRF(**ours).fit(*train)
    tagger, loss = crfsuite(tmp_path, *train, **theirs)
    assert_allclose(model.objective_, loss, rtol=1e-6)
    for found, wanted in (
        (model.state_features_, tagger.info().state_features),
        (model.transition_features_, tagger.info().transitions),
    ):
        assert found.keys() == wanted.keys()
        assert_allclose([found[pair] for pair in wanted], list(wanted.values()), atol=1e-3)
    new = chains.text(2, 5, K=3, words=40)[0]
    assert model.predict(new) == list(map(tagger.tag, new))
    for t, marginals in enumerate(model.predict_marginals_single(new[-1])):
        assert marginals == pytest.approx(
            {k: tagger.marginal(k, t) for k in tagger.labels()}, abs=1e-4
        )


@pytest.fixture(scope="module")
def model():
    return CRF().fit([*X, []], [*Y, []])


def test_a_pickle_holds_nothing_of_jax_and_predicts_alike(model):
    wanted = model.predict_marginals(X[:3])
    stored = pickle.dumps(model)
    assert stored.count(b"jax") == 1  # the name of the class
    assert pickle.loads(stored).predict_marginals(X[:3]) == wanted


def test_empty_sequences_and_unseen_attributes(model):
    assert model.predict([]) == [] and model.predict([[]]) == [[]] == model.predict_marginals([[]])
    assert model.predict_marginals([[{"new": 1}, ["newer"]]]) == model.predict_marginals([[{}, {}]])
    right = np.equal(chains.flat(model.predict(X)), chains.flat(Y))
    assert model.score(X, Y) == right.mean()


def test_n_best_lists_and_fixed_labels(model):
    empty, found = model.predict_n_best([[], X[0][:2]], 20)
    assert empty == [([], 1.0)] and len(found) == 9
    assert sum(p for _, p in found) == pytest.approx(1)
    wanted = next(labels for labels, _ in found if labels[1] == "L2")
    assert model.predict([X[0][:2]], fixed=[[None, "L2"]]) == [wanted]


@slow
def test_a_pair_whose_values_sum_below_zero_is_kept():
    found = CRF().fit([[{"x": -2.0}], [{"x": 1.0}]], [["a"], ["b"]]).state_features_
    assert found["x", "a"] < 0 < found["x", "b"]


@slow
def test_grid_search_and_a_limit_on_iterations(capsys):
    search = GridSearchCV(CRF(), {"c2": [0.1, 1e4]}, cv=2, error_score="raise").fit(X, Y)
    assert search.best_params_ == {"c2": 0.1}
    held_out = cross_val_predict(CRF(), X, Y, cv=2)
    assert list(held_out[15:]) == CRF().fit(X[:15], Y[:15]).predict(X[15:])
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        assert CRF(max_iterations=2, verbose=True).fit(X, Y).n_iter_ == 2
    assert "steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[{}], [{}, {}]], [["a"], ["b"]], "Sequence 1 has 2 tokens in X, but 1 labels"),
        ([[{}]], [["a"], ["b"]], "X has 1 sequences, but y has 2"),
        ([{"a": 1}], [["a"]], r"X\[0\] is a dict"),
        ([["word"]], [["a"]], r"X\[0\]\[0\] is 'word'"),
        ([[{}], [{}, {"n": np.nan}]], [["a"], ["a", "b"]], r"X\[1\]\[1\] has \('n', nan\)"),
        ([[{"v": [0.5, 1]}]], [["a"]], "its own key"),
        ([[{}], [{}, {}]], [["a"], ["b", None]], r"y\[1\]\[1\] is missing"),
        ([[]], [[]], "no tokens"),
    ],
)
def test_bad_data_is_named(X, y, message):
    with pytest.raises(ValueError, match=message):
        CRF().fit(X, y)


def test_an_unfitted_estimator_says_so():
    with pytest.raises(NotFittedError):
        CRF().predict(X)
    assert not hasattr(CRF(), "classes_")


@slow
@pytest.mark.parametrize(
    ("everything", "size", "objective", "f1"),
    [(False, 55_403, 1620.501074, 0.887954), (True, 799_919, 1417.009296, 0.891770)],
)
def test_the_first_500_sentences_of_conll_2000(everything, size, objective, f1):
    """The figures are python-crfsuite 0.9.12's, run to convergence."""
    if (sentences := conll.sentences("train")) is None:
        pytest.skip("JAXENT_DATA must name a folder with conll2000_train.txt.gz")
    (X, y), (new, gold) = map(conll.chunking, (sentences[:500], conll.sentences("test")))
    model = CRF(all_possible_states=everything, all_possible_transitions=everything).fit(X, y)
    assert len(model.state_features_) + len(model.transition_features_) == size
    assert -1e-9 <= model.objective_ / objective - 1 <= 1e-6
    assert conll.chunk_f1(gold, model.predict(new)) == pytest.approx(f1, abs=2e-4)
