"""Each fast path agrees with the plain definition: `jax.grad` and `jax.hessian` of the dual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import jaxent
from jaxent import Status
from jaxent.solvers import linear, surveys
from jaxent.solvers.standard import standardise

seeds = st.integers(0, 2**32 - 1)
AUTODIFF = jaxent.Newton("autodiff")


def random_problem(kind, rng):
    l2 = rng.choice([0.0, 0.1])
    if kind == "moment":
        features = rng.normal(size=(9, 3)) * [1, 1e4, 1e-3] + [50, 0, 0]
        return jaxent.moment_problem(
            features, features.mean(0), prior=rng.random(9) * (np.arange(9) > 0), l2=l2
        )
    if kind == "binary":
        return jaxent.classification_problem(
            rng.normal(size=(6, 2)) * [1, 1e3],
            rng.random((6, 2)),
            reference_class=rng.integers(2),
            prior=rng.random((6, 2)),
            l2=l2,
        )
    mask = np.c_[np.ones(6, bool), rng.random((6, 3)) < 0.7]
    counts = rng.integers(1, 4, (6, 4)) * mask
    if kind == "conditional":
        return jaxent.conditional_problem(rng.normal(size=(6, 4, 3)), counts, mask=mask, l2=l2)
    inputs = (
        scipy.sparse.csr_array(rng.normal(size=(6, 2)))
        if kind == "sparse"
        else rng.normal(size=(6, 2))
    )
    return jaxent.classification_problem(
        inputs, counts, intercept=False, sample_weight=rng.random(6), l2=l2
    )


@jax.jit
def by_autodiff(problem, standard_weights):
    standard, units = standardise(problem)

    def dual(u):
        return jaxent.dual(units.to_user(u), problem)

    covariance = -jax.hessian(dual)(standard_weights) - jnp.diag(standard.constraints.variance)
    return jax.grad(dual)(standard_weights), covariance


@jax.jit
def by_structure(problem, weights):
    standard = standardise(problem)[0]
    point = standard.evaluate(weights)
    product = standard.covariance_product(point.probs, weights)
    return point.gap, point.variance, standard.covariance(point.probs), product


@pytest.mark.parametrize("kind", ["moment", "conditional", "crossed", "sparse"])
@given(seed=seeds)
def test_structured_derivatives_are_those_of_the_dual(kind, seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(kind, rng)
    weights = rng.normal(size=problem.features.size)
    gradient, covariance = map(np.asarray, by_autodiff(problem, weights))
    expected = gradient, np.diag(covariance), covariance, covariance @ weights
    for got, want in zip(by_structure(problem, weights), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


@jax.jit(static_argnums=0)
def by_survey(surveyor, problem, weights):
    standard = standardise(problem)[0]
    seen = surveyor(standard, standard.features, np.float32)(weights, 0.0, True)
    return standard.point(
        weights, seen.log_z, standard.origin - seen.moments, 1.0
    ).gap, seen.covariance


@pytest.mark.parametrize(
    ("surveyor", "kind"),
    [
        (surveys._by_table, "moment"),
        (surveys._by_outcomes, "moment"),
        (surveys._by_contexts, "conditional"),
        (surveys._by_inputs, "binary"),
    ],
)
@given(seed=seeds)
def test_one_pass_surveys_give_the_derivatives_of_the_dual(surveyor, kind, seed):
    rng = np.random.default_rng(seed)
    problem, weights = random_problem(kind, rng), rng.normal(size=3)
    gradient, covariance = by_autodiff(problem, weights)
    gap, rough = by_survey(surveyor, problem, weights)
    np.testing.assert_allclose(gap, gradient, atol=1e-12)
    np.testing.assert_allclose(rough, covariance, atol=1e-6)  # the Hessian is float32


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
        rng.normal(size=(9001, 30)) @ rng.normal(size=(30, 30)) * np.geomspace(1e-3, 1e3, 30) + 5
    )
    return jaxent.classification_problem(inputs, rng.integers(3, size=9001))


@pytest.mark.parametrize("kind", ["moment", "conditional", "crossed"])
def test_large_fits_match_newton_on_autodiff_alone(kind):
    problem = large_problem(kind)
    np.testing.assert_allclose(
        jaxent.solve(problem).probs, jaxent.solve(problem, AUTODIFF).probs, rtol=1e-7, atol=1e-14
    )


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


@given(seed=seeds, rank=st.integers(1, 6))
def test_the_generalised_inverse_solves_consistent_systems(seed, rank):
    factor = np.random.default_rng(seed).normal(size=(6, rank))
    matrix = factor @ factor.T
    inverse = np.asarray(
        jax.jit(linear.generalised_inverse)(matrix, np.ones(6, bool), np.diag(matrix))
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


def test_an_eager_solve_compiles_the_safeguards_only_when_it_needs_them(compilations):
    def fits():
        return sum(details["fun_name"] == "jit(fit)" for details in compilations)

    faces = np.arange(37.0)
    assert jaxent.solve(jaxent.moment_problem(faces, 20.0)).status == Status.CONVERGED
    assert fits() == 1
    assert jaxent.solve(jaxent.moment_problem(faces, 36.0), throw=False).status == Status.BOUNDARY
    assert fits() == 2


def test_a_solve_of_constants_under_jit_has_every_safeguard():
    problem = jaxent.moment_problem(np.arange(6.0), 5.0)
    assert jax.jit(lambda: jaxent.solve(problem))().status == Status.BOUNDARY


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_truncated_steps_settle_a_penalised_fit_and_leave_faces_to_the_safeguards(storage, dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(3000, 60)) * (rng.random((3000, 60)) < 0.2)).astype(dtype)
    y = np.argmax(X[:, :4] + rng.gumbel(size=(3000, 4)), 1)

    def fit(y, solver):
        problem = jaxent.classification_problem(storage(X), y, n_classes=4, l2=1e-3)
        return jaxent.solve(problem, solver, throw=False)

    solution = fit(y, jaxent.Newton("cg"))
    assert solution.status == Status.CONVERGED
    exact = jaxent.solve(jaxent.classification_problem(X.astype(float), y, l2=1e-3), AUTODIFF)
    np.testing.assert_allclose(
        solution.probs, exact.probs, atol=1e-4 if dtype == np.float32 else 1e-8
    )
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
