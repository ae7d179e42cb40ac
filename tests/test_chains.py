"""Chains against the enumeration of their paths."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from chains import LENGTHS, draw, flat, listed
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import jaxent
from jaxent import Status, chain_problem, solve
from jaxent.features import pairs as pairs_module
from jaxent.models import chain as chain_module
from jaxent.models import lattice

seeds, scales = st.integers(0, 10**6), st.sampled_from([0.3, 3, 1000])
slow = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _scaled_recursion():
    """Chains this small would skip the fast recursion, and its guard."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lattice, "_MOST_IN_LOGS", 0)
        yield


def build(seed, forbids=False, **options):
    X, y, allowed = draw(seed, forbids=forbids)
    options = {"lengths": LENGTHS, "n_classes": 3, "pairs": "all", "allowed": allowed} | options
    return chain_problem(X, y, **options), X, y, allowed


def enumerated(problem, w, X, lengths=LENGTHS, **options):
    W, T = (np.asarray(f(w), float) for f in (problem.state_weights, problem.transition_weights))
    return listed(X @ W, T, lengths, np.asarray(problem.allowed), **options)


@given(seeds, scales, st.booleans())
def test_the_pieces_agree_with_enumeration_and_the_dual_is_the_likelihood(seed, scale, forbids):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(0, 3, 6) * (np.arange(6) != 2)
    problem, X, y, _ = build(seed, forbids, sample_weight=weight)
    w = scale * rng.normal(size=problem.size)
    found, close = enumerated(problem, w, X), {"rtol": 1e-11, "atol": 1e-11}
    assert_allclose(jaxent.log_partition(w, problem), [x.log_z for x in found], **close)
    assert_allclose(jaxent.probs(w, problem), chains.marginals(found), **close)
    assert_allclose(np.exp(jaxent.log_probs(w, problem)), chains.marginals(found), **close)
    likelihood = np.average(chains.log_likelihoods(found, y), weights=weight)
    assert_allclose(jaxent.log_likelihood(w, problem), likelihood, **close)
    assert_allclose(jaxent.dual(w, problem), likelihood, **close)


@given(seeds, scales, st.booleans())
def test_the_solver_s_pass_agrees_with_autodiff_of_the_likelihood(seed, scale, forbids):
    problem = build(seed, forbids)[0]
    w = scale * np.random.default_rng(seed).normal(size=problem.size)
    ours, theirs = _both_passes(w, problem)
    for a, b in zip(ours, theirs, strict=True):
        assert_allclose(a, -b, rtol=1e-9, atol=1e-10)


@jax.jit
def _both_passes(w, problem):
    at, f = problem.conditioned().model.expand(w, True), problem.log_likelihood
    return (at.log_z, at.mean, at.covariance), (f(w), jax.grad(f)(w), jax.hessian(f)(w))


@given(seeds, scales, st.booleans())
def test_predictions_and_n_best_lists_agree_with_enumeration(seed, scale, forbids):
    problem, rng = build(seed, forbids)[0], np.random.default_rng(seed)
    lengths = rng.integers([0, 0, 1], 6).tolist()
    X = rng.normal(size=(sum(lengths), 4))
    y = np.arange(len(X)) % 3  # always allowed
    fixed = np.where(rng.random(len(X)) < 0.3, y, -1)
    mask = (fixed[:, None] < 0) | (fixed[:, None] == np.arange(3))
    w = scale * rng.normal(size=problem.size)
    found = enumerated(problem, w, X, lengths, mask=mask)
    probs = jaxent.predict(w, problem, X, lengths=lengths, mask=mask)
    assert_allclose(probs, chains.marginals(found), atol=1e-11)
    options = {"lengths": lengths, "fixed": fixed}
    paths, logs = jaxent.decode(w, problem, X, n_best=5, return_log_probs=True, **options)
    assert_array_equal(jaxent.decode(w, problem, X, **options), paths[0])
    ends = np.cumsum(lengths)[:-1]
    for each, own, its_logs in zip(
        found, np.split(np.asarray(paths), ends, 1), logs.T, strict=True
    ):
        count = min(len(each.paths), 5)
        assert_array_equal(own[:count], each.paths[:5])
        assert (own[count:] == -1).all() and (its_logs[count:] == -np.inf).all()
        assert_allclose(its_logs[:count], each.log_probs[:5], rtol=1e-11, atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_samples_have_the_frequencies_of_whole_paths(seed, either_x64):
    problem, X, *_ = build(seed, forbids=seed % 2)
    w, n = np.random.default_rng(seed).normal(size=problem.size), 20_000
    draws = np.asarray(jaxent.sample(jax.random.key(seed), w, problem, n))
    parts = np.split(draws, np.cumsum(LENGTHS)[:-1], 1)
    for each, own in zip(enumerated(problem, w, X), parts, strict=True):
        counts, wanted = (own[:, None] == each.paths).all(2).sum(0), n * np.exp(each.log_probs)
        assert counts.sum() == n
        assert (np.abs(counts - wanted) <= 4.5 * np.sqrt(wanted) + 2).all()
    ends = [np.argmax(np.bincount(parts[i][:, -1])) == parts[i][:, -1] for i in (3, 5)]
    assert abs(np.corrcoef(*ends)[0, 1]) < 0.03


@pytest.mark.parametrize(
    "options", [{"l2": 0.1}, pytest.param({"l1": 0.05, "l2": 0.01}, marks=slow)], ids=str
)
def test_a_fit_is_the_maximum_of_the_enumerated_likelihood(options, either_x64):
    problem, X, y, _ = build(1, True, pairs="seen", **options)
    fit = solve(problem)

    def loss(parts):
        w = parts[: problem.size] - parts[problem.size :]
        penalty = options["l2"] / 2 * w @ w + options.get("l1", 0) * parts.sum()
        return penalty - chains.log_likelihoods(enumerated(problem, w, X), y).mean()

    start = np.zeros(2 * problem.size)
    best = scipy.optimize.minimize(loss, start, bounds=[(0, None)] * len(start), tol=1e-13)
    assert_allclose(-fit.dual, best.fun, rtol=1e-6)
    weights = best.x[: problem.size] - best.x[problem.size :]
    assert_allclose(fit.weights, weights, atol=1e-4)
    assert_array_equal(fit.weights == 0, np.abs(weights) < 1e-6)
    assert_allclose(fit.probs, chains.marginals(enumerated(problem, fit.weights, X)), atol=1e-6)


@slow
@pytest.mark.parametrize("options", [{"l2": 0.1}, {"l1": 0.02}], ids=str)
def test_verify_passes_and_catches_a_wrong_dual(options, either_x64):
    problem = build(2, True, **options)[0]
    report = jaxent.verify(problem)
    assert report.ok, report
    assert report.links["likelihood"].error is not None
    assert not jaxent.verify(problem, dual=lambda w, p: jaxent.dual(w, p) + 0.05 * w[0]).ok


def test_only_the_pairs_seen_in_weighted_sequences_have_weights():
    X = pd.DataFrame({"a": [1.0, 0, -1, 2, 1], "b": [0.0, 3, 0, 0, 1]})
    problem = chain_problem(X, list("xyxyz"), lengths=[3, 1, 1], sample_weight=[1, 2, 0])
    assert problem.names == ("a:x", "a:y", "b:y", "x→y", "y→x")
    w = pd.Series([5.0, 4, 3, 2, 1], problem.names[::-1])
    assert_array_equal(problem.state_weights(w), [[1, 2, 0], [0, 3, 0]])
    assert_array_equal(problem.transition_weights(w), [[0, 4, 0], [5, 0, 0], [0, 0, 0]])
    assert_allclose(jaxent.empirical_moments(problem), np.array([0, 4, 3, 1, 1]) / 3)


def test_every_form_of_the_features_gives_the_same_model(monkeypatch):
    monkeypatch.setattr(pairs_module, "_LEAST_SINGLES", 0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"u": rng.choice(list("abcdefg"), 14), "v": rng.choice(list("pq"), 14)})
    frame["x"], y = rng.normal(size=14) * 1e3, rng.choice(list("ABC"), 14)
    dense, features = (
        pd.get_dummies(frame)[["u_" + u for u in sorted(set(frame.u))] + ["v_p", "v_q", "x"]],
        jaxent.features,
    )
    forms = [
        dense,
        scipy.sparse.coo_matrix(dense.to_numpy(float)),
        frame.to_dict("records"),
        features.concatenate([features.categorical(frame[["u", "v"]]), frame[["x"]]]),
    ]
    problems = [chain_problem(X, y, lengths=LENGTHS, l2=0.1) for X in forms]
    assert problems[1].states.singles is not None
    w = rng.normal(size=problems[0].size) / np.where(["x:" in n for n in problems[0].names], 1e3, 1)
    found = enumerated(problems[0], w, dense.to_numpy(float))
    slope = jax.grad(jaxent.log_likelihood)(w, problems[0])
    for X, problem in zip(forms, problems, strict=True):
        assert_allclose(
            jaxent.predict(w, problem, X, lengths=LENGTHS), chains.marginals(found), atol=1e-12
        )
        gap = jaxent.empirical_moments(problem) - jaxent.moments(w, problem)
        assert_allclose(gap, slope, atol=1e-10)


@slow
def test_sample_weights_are_frequencies_and_can_be_swept():
    X, y, _ = draw(3)
    counts = np.array([2, 1, 0, 3, 1, 0])
    rows = flat(
        np.repeat([own], n, 0).ravel().astype(int)
        for own, n in zip(np.split(np.arange(14), np.cumsum(LENGTHS)[:-1]), counts, strict=True)
    )
    repeated = chain_problem(
        X[rows], y[rows], lengths=np.repeat(LENGTHS, counts), n_classes=3, l2=0.1
    )

    def fit(counts):
        return solve(chain_problem(X, y, lengths=LENGTHS, sample_weight=counts, l2=0.1))

    wanted = solve(repeated)
    for found in (
        fit(counts),
        jax.tree.map(lambda x: x[0], jax.vmap(fit)(jnp.array([counts, counts + 1]))),
    ):
        assert_allclose(found.dual, wanted.dual, rtol=1e-10)
        assert_allclose(found.probs[np.array(rows)], wanted.probs, atol=1e-8)


@slow
@pytest.mark.parametrize("pairs", ["seen", "all"])
def test_grad_through_solve_reaches_the_token_features(pairs, either_x64):
    X, y, allowed = draw(4, forbids=True)
    mixing, change = np.random.default_rng(0).normal(size=(2, 4, 3))

    def loss(mixing):
        hidden = jnp.tanh(X @ mixing + 0.1)
        problem = chain_problem(hidden, y, lengths=LENGTHS, pairs=pairs, allowed=allowed, l2=0.1)
        fit = solve(problem)
        return fit.dual + fit.probs[3, 1] + jaxent.predict(fit, problem, hidden[:3] * 2)[1, 0]

    slope = (jax.jit(jax.grad(loss))(mixing) * change).sum()
    with jax.enable_x64(True):
        wanted = (loss(mixing + 1e-5 * change) - loss(mixing - 1e-5 * change)) / 2e-5
        assert_allclose(slope, wanted, rtol=1e-6 if slope.dtype == np.float64 else 1e-3)


def test_separable_labels_are_a_boundary():
    X, y = np.eye(3)[[0, 1, 2, 2, 2, 0, 1]], [0, 1, 0, 1, 1, 0, 1]
    with pytest.warns(jaxent.BoundaryWarning):
        fit = solve(chain_problem(X, y, lengths=[2, 1, 1, 1, 2], pairs="all"))
    assert_allclose(fit.probs[:, 1], [0, 1, 2 / 3, 2 / 3, 2 / 3, 0, 1], atol=1e-7)


def forward_in_numpy(scores, links):
    alpha = scores[0]
    for row in scores[1:]:
        alpha = np.logaddexp.reduce(alpha[:, None] + links) + row
    return logsumexp(alpha)


@pytest.mark.parametrize("scale", [1, 1000])
def test_one_vast_sequence_among_short_ones(scale, either_x64):
    rng, lengths = np.random.default_rng(0), [3] * 2000 + [100_000] + [2] * 500
    X, allowed = rng.normal(size=(sum(lengths), 2)), ~np.eye(3, k=1, dtype=bool)
    problem = chain_problem(X, lengths=lengths, n_classes=3, allowed=allowed)
    assert problem.lanes.starts.size < 2 * len(X)
    w = (scale * rng.normal(size=problem.size)).astype(np.float32)
    W, T = problem.state_weights(w), problem.transition_weights(w).astype(float)
    wanted = forward_in_numpy(X[6000:106_000] @ W, np.where(allowed, T, -np.inf))
    rtol = 1e-10 if problem.dtype == np.float64 else 1e-5
    assert_allclose(jaxent.log_partition(w, problem)[2000], wanted, rtol=rtol)
    probs = np.asarray(jaxent.predict(w, problem, X, lengths=lengths))
    assert_allclose(probs.sum(1), 1, rtol=1e-6)
    assert_allclose(probs[:6], chains.marginals(enumerated(problem, w, X[:6], [3, 3])), atol=1e-6)


def test_a_path_that_underflows_early_can_win_later():
    X = np.array([[-900.0], [0], [0], [2000]])
    problem = chain_problem(X, lengths=[4], n_classes=2, allowed=np.eye(2, dtype=bool))
    assert_allclose(jaxent.probs([1.0, 0, 0, 0, 0, 0], problem), [[1, 0]] * 4)


def large(**options):
    X, y = chains.text(0, 500)
    return chain_problem(flat(X), flat(y), lengths=list(map(len, y)), **options)


@slow
@pytest.mark.parametrize(
    "options", [{"l2": 1e-3}, {"l2": 1e-4, "l1": 1e-3, "pairs": "all"}, {"l1": 2e-3}], ids=str
)
def test_secants_reach_the_objective_that_conjugate_gradients_do(options, monkeypatch):
    monkeypatch.setattr(chain_module, "_DRAFTED", 0)
    problem = large(**options)
    assert problem.prefers_secants
    fit = solve(problem)
    best = solve(problem, jaxent.Newton("cg"), tol=1e-8, init=fit.weights)
    assert 0 <= 1 - best.dual / fit.dual <= 1e-6
    assert_allclose(jaxent.dual(fit.weights, problem), fit.dual, rtol=1e-12)
    assert "l1" not in options or (fit.weights == 0).mean() > 0.5


@slow
@pytest.mark.parametrize("penalty", [{"l1": 1e-3}, {"l1": 1e-5}, {"l2": 1e-5}], ids=str)
def test_secants_are_not_fooled_by_a_plateau_between_close_columns(penalty):
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 8000, 1))
    y = (a * [1, 0, -1, 0] + b * [0, 1, 0, 0] + rng.gumbel(size=(8000, 4))).argmax(1)
    X = np.hstack([a**0, 1e4 * a, 1e4 * a + b, c])
    problem = chain_problem(X, y, lengths=[2] * 4000, **penalty)
    best = solve(problem, jaxent.Newton("exact"), tol=1e-9)
    assert_allclose(solve(problem, jaxent.Newton("lbfgs")).dual, best.dual, rtol=1e-6)


@slow
def test_secants_solve_a_sparse_classifier(monkeypatch):
    monkeypatch.setattr("jaxent.models.table._LARGE", 0)
    X, y = map(flat, chains.text(0, 1500))
    problem = jaxent.classification_problem(X, y, l2=1e-3)
    fit, wanted = solve(problem, jaxent.Newton("lbfgs")), solve(problem)
    assert fit.steps > wanted.steps
    assert_allclose(fit.probs, wanted.probs, atol=1e-4)


def test_fixed_labels_and_masks_must_have_the_index_of_the_tokens():
    X, y, _ = draw(0)
    frame, labels = pd.DataFrame(X, range(14, 0, -1)), pd.Series(y, range(14, 0, -1))
    for problem in (
        chain_problem(frame, labels, lengths=LENGTHS),
        jaxent.classification_problem(frame, labels),
    ):
        w = np.zeros(problem.size)
        assert_array_equal(jaxent.decode(w, problem, fixed=labels), y)
        for new in (None, frame):
            with pytest.raises(ValueError, match="index"):
                jaxent.decode(w, problem, new, fixed=labels.sort_index())
    with pytest.raises(ValueError, match="index"):
        jaxent.decode(
            np.zeros(21), build(0, pairs="all")[0], frame, mask=pd.get_dummies(labels).sort_index()
        )


@slow
def test_a_large_chain_under_jit_and_vmap_and_with_few_steps():
    with jax.enable_x64(False):
        penalties = jnp.array([1e-2, 1e-3])
        swept = jax.jit(jax.vmap(lambda l2: solve(large(l2=l2)).dual))(penalties)
        assert_allclose(swept, [solve(large(l2=l2)).dual for l2 in penalties], rtol=2e-6)
        short = solve(large(l2=1e-3), max_steps=5, throw=False)
        assert (short.status, short.steps) == (Status.MAX_STEPS, 5)


@slow
def test_optax_and_standard_errors_take_a_chain():
    problem = build(5, l2=0.2)[0]
    fit = solve(problem)
    assert_allclose(solve(problem, optax.lbfgs(), tol=1e-8).weights, fit.weights, atol=1e-6)
    hessian = -jax.hessian(jaxent.dual)(fit.weights, problem) * len(LENGTHS)
    wanted = np.sqrt(np.diag(np.linalg.inv(hessian)))
    assert_allclose(jaxent.standard_errors(fit.weights, problem), wanted, rtol=1e-8)


@slow
@pytest.mark.parametrize("form", ["sparse", "array", "explicit"])
def test_sharded_sequences_give_the_same_fit(form):
    lengths = np.random.default_rng(0).multinomial(400, np.full(37, 1 / 37))
    X, y, allowed = draw(0, lengths, forbids=True)
    mesh = (
        jax.make_mesh((4,), ("d",)) if form == "explicit" else jax.sharding.Mesh(jax.devices(), "d")
    )
    rows, options = (
        jax.NamedSharding(mesh, jax.P("d")),
        {"lengths": lengths, "allowed": allowed, "l2": 0.01},
    )
    if form == "sparse":
        problem = chain_problem(scipy.sparse.csr_array(X), y, sharding=rows, **options)
    else:
        problem = chain_problem(jax.device_put(X, rows), y, **options)
    alone = chain_problem(X, y, **options)
    fit, wanted = solve(problem), solve(alone)
    assert_allclose(fit.probs, wanted.probs, atol=1e-9)
    assert_array_equal(jaxent.decode(fit, problem), jaxent.decode(wanted, alone))
    program = (
        jax.jit(jax.grad(jaxent.dual)).lower(np.zeros(alone.size), problem).compile().as_text()
    )
    assert "all-reduce" in program and "all-gather" not in program


def test_sentences_of_new_lengths_compile_nothing(compilations):
    X, y = chains.text(0, 20)
    problem = chain_problem(flat(X), flat(y), lengths=list(map(len, y)))
    w, tokens = jnp.ones(problem.size), flat(X)
    for length in range(1, 60):
        if length == 2:
            compilations.clear()
        jaxent.predict(w, problem, tokens[:length], lengths=[length])
        jaxent.decode(w, problem, tokens[:length], n_best=2, return_log_probs=True)
    assert not compilations


def test_labelled_inputs_are_matched():
    X, y, _ = draw(0)
    names, frame = np.array(list("cab")), pd.DataFrame(X, columns=list("pqrs"))
    allowed = pd.DataFrame(True, list("cba"), list("bca"))
    allowed.loc["a", "c"] = False
    problem = chain_problem(frame, names[y], lengths=[1] * 14, allowed=allowed, pairs="all")
    assert np.argwhere(~problem.allowed).tolist() == [[0, 2]]
    w = np.random.default_rng(0).normal(size=problem.size)
    labels = jaxent.decode(w, problem, frame[list("srqp")][:4], fixed={1: "a"})
    mask = np.arange(4)[:, None] != [[-1, 1, 1]]
    assert_array_equal(
        labels, np.sort(names)[enumerated(problem, w, X[:4], [4], mask=mask)[0].paths[0]]
    )
    with pytest.raises(ValueError, match="Sequence 1 has no labelling"):
        jaxent.decode(w, problem, frame[:3], lengths=[1, 2], fixed=[None, "a", "c"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [3, 3]}, "lengths add up to 6, but X has 4"),
        ({"lengths": [5, -1]}, r"lengths\[1\] = -1"),
        ({"y": [0, 1, 1]}, "y has shape"),
        ({"y": [[0, 1], [1, 0]]}, "end to end"),
        ({"X": np.ones((2, 2, 3))}, "end to end"),
        ({"X": [[1.0], [np.nan], [0], [1]]}, r"X\[1, 0\] is nan"),
        ({"X": scipy.sparse.csr_array([[1.0], [0], [np.inf], [1]])}, r"X\[2, 0\] = inf"),
        ({"allowed": [[1, 1], [0, 1]]}, r"y\[3\], in sequence 1, is 0 after 1"),
        ({"allowed": [[0, -np.inf], [0, 0]]}, "true or false"),
        ({"pairs": "some"}, "pairs must be"),
        ({"pairs": ("all", None)}, "pairs must be"),
        ({"X": [[{"a": 1}], [{"a": 1}] * 3]}, "end to end"),
        ({"sample_weight": [1, 1, 1, 1]}, "sample_weight has shape"),
        (
            {"X": pd.DataFrame({"x": [1.0] * 4}), "y": pd.Series([0, 1, 1, 0], [3, 2, 1, 0])},
            "index",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        chain_problem(**{"X": np.ones((4, 1)), "y": [0, 1, 1, 0], "lengths": [2, 2]} | change)
