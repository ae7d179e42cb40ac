"""Exact Ising models and pseudo-likelihoods, against listed tables and formulas in NumPy."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import data_file
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from networks import (
    CODINGS,
    conditionals,
    correlated_spins,
    indicators,
    lines,
    products,
    recorded,
    related_codes,
    states_of,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import jaxent
from jaxent import Status, ising_problem, potts_problem, solve

REFERENCE = json.loads((Path(__file__).parent / "data" / "models.json").read_text())
codings = pytest.mark.parametrize("coding", CODINGS)


@codings
@given(
    arrays(bool, (12, 5)),
    arrays(float, 12, elements=st.floats(0.1, 5)),
    arrays(float, 15, elements=st.floats(-3, 3)),
)
def test_the_dual_is_the_likelihood(coding, bits, weight, w):
    spins = np.array(coding)[bits.astype(int)]
    problem = ising_problem(spins, coding=coding, sample_weight=weight)
    log_z = logsumexp(products(states_of(5, coding)) @ w)
    expected = np.average(products(spins) @ w, weights=weight) - log_z
    assert_allclose(jaxent.dual(w, problem), expected, atol=1e-11)
    assert_allclose(jaxent.log_likelihood(w, problem), expected, atol=1e-11)


@codings
@pytest.mark.parametrize("sites", [1, 2, 7, 17, 18])
def test_a_pass_has_the_moments_of_the_listed_states(coding, sites):
    problem = ising_problem(correlated_spins(0, 50, sites, coding))
    w, d = np.random.default_rng(0).normal(size=(2, problem.size)) / sites**0.5
    table = products(states_of(sites, coding))
    probs = softmax(table @ w)
    centred = table - probs @ table

    @jax.jit
    def passes(model):
        at = model.expand(w, True)
        return at, model.support(d), model.along(at, d, 1.0)[0]

    at, support, variance = passes(problem.model)
    assert_allclose(at.log_z, logsumexp(table @ w), atol=1e-12)
    assert_allclose(at.mean, probs @ table, atol=1e-12)
    assert_allclose(at.covariance, centred.T * probs @ centred, atol=1e-12)
    assert_allclose([support, variance], [(table @ d).max(), probs @ (centred @ d) ** 2])


@codings
def test_an_exact_fit_is_that_of_its_table(coding, either_x64):
    spins = correlated_spins(1, 400, 5, coding)
    states = states_of(5, coding)
    counts = (spins[:, None] == states).all(2).sum(0)
    problem, table = ising_problem(spins), jaxent.moment_problem(products(states), counts=counts)
    found, expected = solve(problem), solve(table)
    assert_allclose(found.weights, expected.weights, atol=2e-5)
    assert_allclose(found.probs, expected.probs, atol=1e-6)
    assert_allclose(-found.divergence, jaxent.entropy(found.probs), rtol=1e-5)
    for kind in ("classical", "sandwich"):
        errors = (jaxent.standard_errors(found.weights, x, kind=kind) for x in (problem, table))
        assert_allclose(*errors, rtol=1e-4)
    assert_allclose(jaxent.predict(found, problem, states[::-1]), found.probs[::-1], rtol=1e-4)
    assert_array_equal(jaxent.decode(found, problem), states[np.argmax(found.probs)])
    fields, couplings = jaxent.couplings(found, problem)
    scores = states @ fields + ((states @ couplings) * states).sum(1) / 2
    assert_allclose(softmax(scores), found.probs, rtol=1e-4)
    from_targets = ising_problem(targets=products(spins).mean(0), coding=coding)
    assert_allclose(solve(from_targets).probs, found.probs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_every_link_holds(method):
    problem = ising_problem(correlated_spins(2, 200, 4), method=method, l2=0.01)
    assert jaxent.verify(problem).ok
    assert not jaxent.verify(problem, dual=lambda w, p: jaxent.dual(w, p) / 4).ok


def test_sweeps_and_derivatives_over_targets(either_x64):
    def fit(r):
        return solve(ising_problem(targets=jnp.r_[jnp.zeros(3), r, r, r], coding="±1"))

    found = jax.vmap(fit)(jnp.array([0.0, 0.5, 1.0, -0.4]))
    assert list(found.status) == [Status.CONVERGED] * 2 + [Status.BOUNDARY, Status.INFEASIBLE]
    # Two states have the score 3J and six have −J, so J = log((1 + 3r) / (1 − r)) / 4.
    assert_allclose(found.weights[1, 3:], np.log(5) / 4, rtol=1e-5)
    assert_allclose(jax.grad(lambda r: fit(r).weights[3])(0.5), (3 / 2.5 + 2) / 4, rtol=1e-4)


@codings
@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_an_empty_pair_cell_is_a_named_boundary(coding, method):
    frame = pd.DataFrame(correlated_spins(3, 500, 4, coding), columns=list("abcd"))
    frame = frame[(frame.b != 1) | (frame.d == 1)]
    problem = ising_problem(frame, method=method)
    with pytest.warns(jaxent.BoundaryWarning, match=f"b = 1 with d = {coding[0]} never occurs"):
        found = solve(problem)
    diagnosis = jaxent.diagnose(found, problem)
    expected = {"b:d", "b", "d"} if coding[0] else {"b:d", "b"}
    assert {problem.names[j] for j in diagnosis.diverging} == expected
    if method == "exact":
        assert_array_equal(diagnosis.vanishing, np.asarray(found.probs) < 1e-9)


@codings
def test_a_face_with_no_empty_cell_is_a_boundary(coding):
    with pytest.warns(jaxent.BoundaryWarning, match="outcomes 0, 7 vanish"):
        solve(ising_problem(states_of(3, coding)[1:-1]))


def test_covariances_for_targets_are_called_infeasible():
    with pytest.raises(jaxent.SolveError, match=r"s0 = -1 with s1 = -1 the probability -0\.15"):
        solve(ising_problem(targets=[0.8, 0.8, 0.0], coding="±1"))


SPINS = correlated_spins(4, 20, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spins": correlated_spins(0, 5, 27)}, "27 spins.*'sampled'.*'pseudo'"),
        ({"targets": np.zeros(50 * 51 // 2), "coding": "±1"}, "50 spins"),
        ({"targets": [0.0, 0, 0]}, "need a coding"),
        ({"targets": [0.0, 0], "coding": "±1"}, r"n·\(n \+ 1\)/2"),
        ({"targets": [0.0, 0, 0], "coding": "±1", "method": "pseudo"}, "pass spins"),
        ({"spins": np.ones((4, 2))}, "only ones"),
        ({"spins": [[1, 0], [-1, 1]]}, r"spins\[0, 1\] is 0"),
        ({"spins": [[1, np.nan], [0, 1]]}, r"spins\[0, 1\] is nan"),
        ({"spins": SPINS, "coding": "0/1"}, "must be 0 or 1"),
        ({"spins": SPINS, "coding": (1, 2)}, "coding must be"),
        ({"spins": SPINS[0]}, r"\[samples, sites\]"),
        ({"spins": SPINS, "method": "gibbs"}, "method must be"),
        ({"spins": SPINS, "sample_weight": np.zeros(20)}, "no data"),
    ],
)
def test_bad_spins_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ising_problem(**arguments)


@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_a_bad_traced_spin_spoils_its_member_alone(method):
    spins = np.stack([correlated_spins(5, 100, 3)] * 2)
    spins[1, 7, 2] = 0
    found = jax.vmap(lambda x: solve(ising_problem(x, coding="±1", method=method)))(spins)
    assert list(found.status) == [Status.CONVERGED, Status.INVALID]


def pseudo_cases():
    for coding in CODINGS:
        spins = correlated_spins(6, 150, 4, coding)
        yield spins, coding, products, functools.partial(ising_problem, spins, method="pseudo")
    codes = related_codes(0, 150, 3, 3)
    yield codes, range(3), lambda x: indicators(x, 3), functools.partial(potts_problem, codes)


@pytest.mark.parametrize(("samples", "states", "features", "build"), list(pseudo_cases()))
def test_a_pseudo_likelihood_and_its_sandwich(samples, states, features, build):
    weight = np.random.default_rng(0).integers(1, 4, len(samples))
    problem = build(l2=0.05, sample_weight=weight)
    found, codes = solve(problem), np.searchsorted(states, samples)[..., None]
    w, steps = np.asarray(found.weights), 1e-4 * np.eye(problem.size)

    def each(w):
        logs = conditionals(w, samples, states, features)
        return np.take_along_axis(logs, codes, 2).sum((1, 2))

    assert_allclose(found.probs, np.exp(conditionals(w, samples, states, features)))
    assert_allclose(jaxent.predict(found, problem, samples[:5]), found.probs[:5])
    assert_allclose(found.dual, np.average(each(w), weights=weight) - 0.025 * w @ w)
    scores = np.array([each(w + h) - each(w - h) for h in steps]) / 2e-4
    assert_allclose(np.average(scores, 1, weight), 0.05 * w, atol=1e-7)
    bread = np.linalg.inv(jax.hessian(jaxent.dual)(w, problem))
    expected = bread @ np.cov(scores, fweights=weight, ddof=0) @ bread / weight.sum()
    assert_allclose(jaxent.standard_errors(w, problem), np.diag(expected) ** 0.5, rtol=1e-5)
    with pytest.raises(ValueError, match="too small"):
        jaxent.standard_errors(w, problem, kind="classical")
    with pytest.raises(ValueError, match="no AIC"):
        jaxent.fit_statistics(w, problem)


def test_sparse_and_merged_sequences_give_the_dense_fit(either_x64):
    codes = related_codes(1, 900, 14, 20)
    codes = np.vstack([codes, codes[:500]])
    weight = np.random.default_rng(0).uniform(0.1, 1, len(codes))
    problem = potts_problem(codes, sample_weight=weight, l2=0.02, field_l2=1e-3)
    assert problem.features.commonest is not None and problem.padded()[0].shape[0] < 14 * 1000

    @jax.jit
    def dense(codes, w):
        plain = potts_problem(codes, n_states=20, sample_weight=weight, l2=0.02, field_l2=1e-3)
        return *jax.value_and_grad(jaxent.dual)(w, plain), jaxent.probs(w, plain)

    found = solve(problem)
    dual, slope, probs = dense(codes, found.weights)
    assert_allclose(found.dual, dual, rtol=1e-5)
    assert np.sum(slope**2 / problem.targets.variance) / 2 < 2e-6 * abs(dual)
    assert_allclose(found.probs, probs, atol=1e-5)
    assert found.steps < 40  # without the preconditioner it takes several times as many


@pytest.mark.slow
def test_a_large_pseudo_likelihood_has_its_probabilities_right(either_x64):
    problem = ising_problem(
        correlated_spins(7, 1500, 120, (0, 1), 0.5, -1), method="pseudo", l2=1e-3
    )
    with jax.enable_x64(True):
        tight = solve(problem.widened(), tol=1e-11).probs
    assert_allclose(solve(problem).probs, tight, atol=1e-4)


def test_an_alignment_in_any_form():
    texts = ["AC-A", "CCGA", "A-GC", "GC-C"]
    table = np.array(list(map(list, texts)))
    codes = np.searchsorted(list("-ACG"), table)
    expected = jaxent.empirical_moments(potts_problem(codes))
    forms = texts, np.array(texts, "S"), pd.Series(texts), dict(enumerate(texts)), table
    forms += (pd.DataFrame({"sequence": texts}),)
    for form in (*forms, pd.DataFrame(table), pd.DataFrame(table, dtype="category"), 1.0 * codes):
        assert_array_equal(jaxent.empirical_moments(potts_problem(form)), expected)
    assert potts_problem(texts, alphabet="ACGT-").names[3:5] == ("s0=T", "s0=-")


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        (["ACG", "AC"], {}, r"sequences\[1\] has 2 letters"),
        (["ACG", None], {}, "must be a string"),
        (["ACG", "aCG"], {}, "both 'a' and 'A'"),
        (["ACG", "AXG"], {"alphabet": "ACG"}, r"sequences\[1, 1\] is X"),
        (["ACG", "ACG"], {"n_states": 4}, "alphabet="),
        ({"a": [0, 1, 2], "b": [1, 1, 0]}, {}, "Make it a frame"),
        ([["a", "b"], ["a", np.nan]], {}, "is missing"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), {}, "mixes strings"),
        (["AC", "CA"], {"field_l2": pd.DataFrame(np.ones((2, 2)))}, "by position"),
        ([[0, -1], [1, 2]], {}, r"sequences\[0, 1\] is -1"),
        ([[0, 3], [1, 2]], {"n_states": 3}, "from 0 to 2"),
        ([[0, 10**6], [1, 2]], {}, "size limit"),
        ([[0, 1], [1, 2]], {"field_l2": [1.0, 2]}, "field_l2 must be"),
    ],
)
def test_bad_alignments_are_refused(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        potts_problem(sequences, **options)


@pytest.mark.parametrize(("identity", "least"), [(0.8, 44), (0.7, 39), (1, 55)])
def test_sequence_weights_count_neighbours(identity, least):
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 4, (200, 55)) * (rng.random((200, 55)) < rng.uniform(0, 0.3, (200, 1)))
    expected = 1 / ((codes[:, None] == codes).sum(2) >= least).sum(1)
    assert_allclose(jaxent.sequence_weights(codes, identity), expected)


def test_contact_scores_ignore_the_gauge_and_the_gap():
    problem = potts_problem(["AC-AC", "CCGA-", "A-GCG"])
    w = np.random.default_rng(0).normal(size=problem.size)
    blocks = np.asarray(jaxent.couplings(w, problem)[1])
    assert_array_equal(blocks, blocks.transpose(1, 0, 3, 2))
    assert_array_equal(blocks[0, 2].ravel(), w[36:52])
    centre = np.eye(4) - 1 / 4
    norms = np.linalg.norm((centre @ blocks @ centre)[..., 1:, 1:], axis=(2, 3))
    expected = norms - np.outer(norms.sum(0), norms.sum(0)) / norms.sum() * 5 / 4
    w[20:36] += np.repeat([1, 2, 3, 4], 4)
    assert_allclose(jaxent.contact_scores(w, problem), expected * (1 - np.eye(5)))


@pytest.mark.parametrize(("name", "data"), [("scotus", "scotus_votes"), ("spikes15", "spikes15")])
@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_reference_ising_models(name, data, method):
    case = REFERENCE[f"ising_{name}"]
    problem = ising_problem(recorded(data), method=method, l2=case["l2"])
    found, expected = solve(problem), case.get(f"{method}_likelihood", case)
    assert_allclose(found.weights, expected["h"] + expected["J"], atol=1e-6)
    assert_allclose(-found.dual, expected["objective"], rtol=1e-10)
    if method == "exact":
        assert_allclose(-found.divergence, case["entropy"], rtol=1e-8)
        assert_allclose(jaxent.log_partition(found.weights, problem), case["log_partition"])


@pytest.mark.slow
def test_reference_potts_model():
    case, sequences = REFERENCE["potts_PF00014"], lines("PF00014.fasta.gz")
    weight = jaxent.sequence_weights(sequences)
    assert_allclose(total := weight.sum(), case["effective_sequences"])
    problem = potts_problem(sequences, sample_weight=weight, l2=20.8 / total, field_l2=0.02 / total)
    found = solve(problem)
    assert_allclose(-found.dual * total, case["objective"], rtol=1e-6)
    assert_allclose(np.linalg.norm(found.weights[53 * 21 :]), case["coupling_norm"], rtol=1e-4)
    plmc = np.asarray(jaxent.contact_scores(found, problem, gap=None, zero_sum=False))
    for i, j, score in case["top_pairs"]:
        assert_allclose(plmc[i - 1, j - 1], score, atol=5e-3)
    i, j, distance = np.loadtxt(data_file("PF00014_distances.tsv.gz"), skiprows=1).T
    apart, places = j - i >= 5, (i.astype(int) - 1, j.astype(int) - 1)
    for scores, hits in ((plmc, 52), (np.asarray(jaxent.contact_scores(found, problem)), 50)):
        assert (distance[apart][np.argsort(-scores[places][apart])[:53]] < 8).sum() == hits
