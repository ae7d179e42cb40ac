"""Each fast path gives what autodiff gives. Its own output is read, so no fallback can hide it."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse
from cases import further
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import jaxent
from jaxent import Status, _blocks
from jaxent.fitting import fit as core
from jaxent.models import table
from jaxent.models.base import ByAutodiff, Effort
from jaxent.solvers import linear
from jaxent.solvers.scaled import ScaledProblem

seeds = st.integers(0, 2**32 - 1)
AUTODIFF = jaxent.Newton("autodiff")
ROWS = 41  # in blocks of about 32 numbers, the last overlaps the one before


def small_problem(kind):
    rng = np.random.default_rng(0)
    if kind in ("moment", "categorical"):
        features = rng.normal(size=(ROWS, 3)) * [1, 1e4, 1e-3] + [50, 0, 0]
        if kind == "categorical":
            features = jaxent.features.categorical(rng.integers(2, size=(ROWS, 2)))
        prior = rng.random(ROWS) * (np.arange(ROWS) > 14)  # which rules out a whole block
        return jaxent.moment_problem(features, counts=prior > 0, prior=prior)
    if kind == "binary":
        X, y, prior = rng.normal(size=(ROWS, 2)) * [1, 1e3], *rng.random((2, ROWS, 2))
        return jaxent.classification_problem(X, y, reference_class=1, prior=prior)
    mask = np.c_[np.ones(ROWS, bool), rng.random((ROWS, 3)) < 0.7]
    counts = rng.integers(1, 4, (ROWS, 4)) * mask
    if kind == "conditional":
        return jaxent.conditional_problem(rng.normal(size=(ROWS, 4, 3)), counts, mask=mask)
    X = (scipy.sparse.csr_array if kind == "sparse" else np.asarray)(rng.normal(size=(ROWS, 2)))
    return jaxent.classification_problem(X, counts, sample_weight=rng.random(ROWS))


@pytest.fixture
def all_paths(monkeypatch):
    """Small problems take the paths of large ones."""
    monkeypatch.setattr(_blocks, "_CACHED", 32)
    monkeypatch.setattr(table, "_LARGE", 0)


def expansions(kind, matrix, effort, shared=False):
    """A, ∇A, the variances and a product with ∇²A: by the model's own pass, and by autodiff."""

    def both(problem, weights):
        model = ScaledProblem.of(problem).model.prepared(matrix, shared)
        assert model.has_rough_pass or not effort.rough
        for each, its in ((model, effort), (ByAutodiff(model), Effort())):
            at = each.expand(weights, matrix, its)
            vector = np.cos(np.arange(problem.size))
            if matrix:
                image = at.covariance @ vector
            elif its.rough:
                image = each.narrowed().covariance_product(
                    each.narrowed_expansion(at), np.float32(vector)
                )
            else:
                image = each.covariance_product(at, vector)
            yield at.log_z, at.mean, at.variance, image, each.along(at, vector, at.log_z)[0]

    problem = small_problem(kind)
    weights = np.random.default_rng(1).normal(size=problem.size)
    return jax.jit(lambda *arguments: tuple(both(*arguments)))(problem, weights)


@pytest.mark.parametrize("matrix", [True, False], ids=["matrix", "products"])
@pytest.mark.parametrize(
    "kind", ["moment", "categorical", "conditional", "binary", "crossed", "sparse"]
)
def test_an_exact_pass_is_autodiff_s(all_paths, kind, matrix):
    for ours, theirs in zip(*expansions(kind, matrix, Effort()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-13)


@pytest.mark.parametrize(
    ("kind", "matrix", "shared"),
    [
        ("moment", True, True),
        ("moment", True, False),
        ("conditional", True, False),
        ("binary", True, False),
        ("crossed", False, False),
        ("sparse", False, False),
    ],
)
def test_a_rough_pass_rounds_only_the_curvature(all_paths, kind, matrix, shared):
    ours, theirs = expansions(kind, matrix, Effort(rough=True), shared)
    for got, expected, atol in zip(ours, theirs, (1e-13, 1e-13, 1e-6, 1e-6, 1e-13), strict=True):
        np.testing.assert_allclose(got, expected, atol=atol, rtol=0)
    assert np.abs(ours[3] - theirs[3]).max() > 1e-12, "the pass was not rough"


def test_a_draft_by_products_is_the_pass_in_float32(all_paths):
    ours, theirs = expansions("crossed", False, Effort(rough=True, draft=True))
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert np.abs(ours[1] - theirs[1]).max() > 1e-12, "the pass was no draft"


@pytest.mark.parametrize("kind", ["moment", "binary"])
def test_a_draft_with_a_matrix_is_the_pass_over_some_blocks(monkeypatch, kind):
    monkeypatch.setattr(_blocks, "_CACHED", 200)
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(1200, 2)), rng.integers(2, size=1200), np.array([0.5, -1])

    def model(rows):
        if kind == "moment":
            return jaxent.moment_problem(X[rows]).model
        problem = jaxent.classification_problem(
            X[rows], y[rows], reference_class=0, intercept=False
        )
        return problem.conditioned().model

    draft = jax.jit(lambda m: m.expand(weights, True, Effort(True, True)))(model(slice(None)))
    sample = jax.jit(lambda m: ByAutodiff(m).expand(weights, True))(
        model(np.arange(1200) % 400 < 100)
    )
    np.testing.assert_allclose(draft.log_z, sample.log_z, atol=1e-13)
    np.testing.assert_allclose(draft.mean, sample.mean, atol=1e-13)
    np.testing.assert_allclose(draft.covariance, sample.covariance, atol=1e-6)


def test_a_pass_that_reuses_a_covariance_still_gives_the_exact_gradient(all_paths):
    ours, theirs = expansions("binary", True, Effort(True, False, True, 2 * np.eye(3)))
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-13)
    np.testing.assert_array_equal(ours[2], [2, 2, 2])


@pytest.mark.parametrize(("kind", "most"), [("crossed", 12), ("sparse", 12)])
def test_a_preconditioner_evens_out_the_curvature(kind, most):
    """Its inputs have an offset, which a diagonal cannot part from the intercept."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3)) * [1, 1e3, 1e-2] + [1.9, 1.9e3, 0]
    X = scipy.sparse.csr_array(X) if kind == "sparse" else X + np.outer(X[:, 0], [0, 9e3, 0])

    @jax.jit
    def conditions(problem):
        model, zeros = ScaledProblem.of(problem).model, np.zeros(problem.size)
        at, matrix = model.expand(zeros, False), model.expand(zeros, True).covariance
        inverse = model.preconditioner(zeros)(at, 1e-9 * at.variance, True)
        return jax.vmap(inverse)(matrix), matrix / at.variance

    problem = jaxent.classification_problem(X, rng.integers(3, size=300), reference_class=0)
    ours, diagonal = (np.abs(np.linalg.eigvals(x)) for x in conditions(problem))
    assert ours.max() / ours.min() < most < diagonal.max() / diagonal.min() / 4


def large_problem(kind):
    """Large enough for blocks that overlap, threads and float32 steps."""
    rng = np.random.default_rng(0)
    if kind == "moment":
        features = rng.lognormal(size=(150_001, 8)) + np.arange(8) * 1e3
        return jaxent.moment_problem(
            features, softmax(-features[:, 0]) @ features, prior=rng.random(150_001)
        )
    if kind == "conditional":
        mask = np.c_[np.ones((40_001, 2), bool), rng.random((40_001, 2)) < 0.7]
        features = np.where(
            mask[..., None],
            rng.normal(size=(40_001, 4, 7)) + rng.normal(0, 99, (40_001, 1, 7)),
            np.nan,
        )
        return jaxent.conditional_problem(features, features[:, :2, 0].argmax(1), mask=mask)
    inputs = (
        rng.normal(size=(12_001, 30)) @ rng.normal(size=(30, 30)) * np.geomspace(1e-3, 1e3, 30) + 5
    )
    return jaxent.classification_problem(inputs, rng.integers(3, size=12_001))


@pytest.mark.parametrize("kind", ["moment", "conditional", "crossed"])
def test_rough_passes_settle_a_large_fit_and_match_autodiff(kind, compilations):
    problem = large_problem(kind)
    solution = jaxent.solve(problem)
    assert sum(details["fun_name"] == "jit(burst)" for details in compilations) == 1
    expected = jaxent.solve(problem, AUTODIFF).probs
    np.testing.assert_allclose(solution.probs, expected, rtol=1e-7, atol=1e-14)


def test_the_rough_round_settles_the_ordinary_members_of_a_sweep(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 4))
    targets = softmax(rng.normal(0, 0.4, (50, 4)) @ features.T, axis=1) @ features
    exact = table.Table._in_one_pass

    def broken(*arguments):
        return jax.tree.map(lambda x: x * np.nan, exact(*arguments))

    monkeypatch.setattr(table.Table, "_in_one_pass", broken)
    options = dataclasses.replace(core.Options(), history_length=1)  # a program of this test's own
    sweep = jax.vmap(lambda b: core.fit(options, core.Task(jaxent.moment_problem(features, b))))
    solutions = jax.jit(sweep)(targets)
    assert (solutions.status == Status.CONVERGED).all()
    np.testing.assert_allclose(solutions.probs @ features, targets, atol=1e-9)


def test_a_sweep_of_many_chunks_matches_single_solves():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 3))
    targets = softmax(rng.normal(0, 2, (700, 3)) @ features.T, axis=1) @ features
    targets[::7] *= 10
    targets[3] = np.nan
    targets[5] = features[features[:, 0].argmax()]

    def fit(b):
        return jaxent.solve(jaxent.moment_problem(features, b))

    swept, single = jax.jit(jax.vmap(fit))(targets), jax.jit(lambda b: jax.lax.map(fit, b))(targets)
    assert set(swept.status.tolist()) == {
        Status.CONVERGED,
        Status.BOUNDARY,
        Status.INFEASIBLE,
        Status.INVALID,
    }
    np.testing.assert_array_equal(swept.status, single.status)
    np.testing.assert_allclose(swept.probs, single.probs, atol=1e-9)


def test_a_sweep_that_drops_probs_never_holds_members_by_outcomes():
    def keep(features, b):
        solution = jaxent.solve(jaxent.moment_problem(features, b))
        return solution.weights, solution.status, solution.divergence

    shapes = jax.ShapeDtypeStruct((10_000, 10), float), jax.ShapeDtypeStruct((100_000, 10), float)
    compiled = jax.jit(jax.vmap(keep, (None, 0))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 10_000 * 8 / (
        16 if jax.default_backend() == "cpu" else 1
    )


@pytest.mark.slow
def test_the_gradient_of_a_sweep_never_holds_members_by_outcomes_by_features():
    def total(targets, features):
        sweep = jax.vmap(lambda b: jaxent.solve(jaxent.moment_problem(features, b)))(targets)
        return sweep.weights[:, 0].sum(), sweep.probs[-1]

    features = np.random.default_rng(0).normal(size=(500, 12))
    targets = features.mean(0) + np.linspace(0, 0.1, 2048)[:, None]
    compiled = jax.jit(jax.grad(total, has_aux=True)).lower(targets, features).compile()
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 500 * 12 * 8 / 2
    slopes, probs = compiled(targets, features)
    covariance = np.cov(features.T, aweights=probs, bias=True)
    np.testing.assert_allclose(slopes[-1], np.linalg.inv(covariance)[0], atol=1e-9)


@given(seed=seeds, rank=st.integers(1, 6))
def test_the_generalised_inverse_solves_consistent_systems(seed, rank):
    factor = np.random.default_rng(seed).normal(size=(6, rank))
    matrix = factor @ factor.T
    inverse = np.asarray(
        jax.jit(linear.generalised_inverse)(matrix, np.ones(6, bool), 1e-14 * np.diag(matrix))
    )
    np.testing.assert_allclose(matrix @ inverse @ matrix, matrix, atol=1e-8)


@pytest.mark.parametrize("storage", ["dense", "sparse", "categorical"])
def test_float32_sums_over_a_million_rows_do_not_drift(storage):
    codes = (np.arange(1_000_000) % 10 < 7).astype(int)
    one_hot = np.eye(2, dtype=np.float32)[codes]
    features = {
        "dense": one_hot,
        "sparse": scipy.sparse.csr_array(one_hot),
        "categorical": jaxent.features.categorical(codes),
    }
    with jax.enable_x64(False):
        moments = jaxent.moments([0, 0], jaxent.moment_problem(features[storage]))
    np.testing.assert_allclose(moments, [0.3, 0.7], rtol=1e-5)


@pytest.mark.parametrize("contexts", [4, 8000])
def test_a_feature_that_is_constant_within_contexts_gets_no_weight(contexts):
    features = np.zeros((contexts, 4, 3))
    features[0, :, 1], features[0, 0, 2] = 1, 1
    solution = jaxent.solve(jaxent.conditional_problem(features, 2 + features[..., 2]))
    np.testing.assert_allclose(solution.weights, [0, 0, np.log(1.5)], atol=1e-7)


def test_a_solve_of_constants_under_jit_has_every_safeguard():
    problem = jaxent.moment_problem(np.arange(6.0), 5.0)
    assert jax.jit(lambda: jaxent.solve(problem))().status == Status.BOUNDARY


@pytest.mark.parametrize(
    ("storage", "dtype"), [further(np.asarray, np.float64), (scipy.sparse.csr_array, np.float32)]
)
@pytest.mark.slow
def test_inexact_steps_settle_a_penalised_fit_and_leave_faces_to_exact_ones(storage, dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(8000, 60)) * (rng.random((8000, 60)) < 0.6)).astype(dtype)
    y = np.argmax(X[:, :4] + rng.gumbel(size=(8000, 4)), 1)

    def fit(y, solver):
        problem = jaxent.classification_problem(storage(X), y, n_classes=4, l2=1e-3)
        return jaxent.solve(problem, solver, throw=False)

    solution = fit(y, jaxent.Newton("cg"))
    assert solution.status == Status.CONVERGED
    exact = jaxent.solve(jaxent.classification_problem(X.astype(float), y, l2=1e-3), AUTODIFF)
    np.testing.assert_allclose(solution.probs, exact.probs, atol=1e-4)
    assert fit(y % 3, jaxent.Newton("cg")).status == Status.BOUNDARY  # a class is never seen


@given(seed=seeds, density=st.sampled_from([0.0, 0.02, 0.3, 1.0]), long_row=st.booleans())
def test_sparse_products_are_scipy_s(seed, density, long_row):
    rng = np.random.default_rng(seed)
    matrix = scipy.sparse.random_array((40, 30), density=density, rng=rng).tolil()
    matrix[7] = long_row
    features, weights, mass = jaxent.features.sparse(matrix), rng.random((30, 2)), rng.random(40)
    scores, moments = both_products(features, weights, mass)
    np.testing.assert_allclose(scores, matrix @ weights, atol=1e-12)
    np.testing.assert_allclose(moments, mass @ matrix, atol=1e-12)


@jax.jit
def both_products(features, weights, mass):
    return features.scores(weights), features.moments(mass)


@pytest.mark.parametrize("rows", [20_000, 20_011])  # the second is prime, so it cannot be split
def test_a_transposed_product_split_over_threads_is_numpy_s(rows):
    rng = np.random.default_rng(0)
    values, mass = rng.normal(size=(rows, 30)), rng.random((rows, 3))
    moments = both_products(jaxent.features.dense(values), np.ones(30), mass)[1]
    np.testing.assert_allclose(moments, values.T @ mass, atol=1e-9)
