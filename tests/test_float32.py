"""With x64 off, JAX's default, an answer is right or the status says that it is not."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer

import jaxent
from jaxent import Status

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(2000, 3))
Y = (RNG.random(2000) < expit(Z @ [1, -0.5, 0.3])).astype(int)


def in_both(compute):
    results = []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            results.append(jax.device_get(compute()))
    return results


def logistic(X):
    return jaxent.classification_problem(X, Y, reference_class=0)


@pytest.mark.parametrize("penalty", [{"l2": 1e-2}, {"l1": 1e-3}], ids=["l2", "l1"])
@pytest.mark.slow
def test_raw_breast_cancer_columns(penalty):
    X, y = load_breast_cancer(return_X_y=True)
    narrow, wide = in_both(lambda: jaxent.solve(jaxent.classification_problem(X, y, **penalty)))
    np.testing.assert_allclose(narrow.probs, wide.probs, atol=1e-3)


@pytest.mark.parametrize("piece", ["probs", "log_probs", "moments", "dual", "log_likelihood"])
@pytest.mark.slow
def test_batched_derivatives_of_the_pieces(piece):
    """At this size one CPU compiler fuses a sum with a subtraction, wrongly."""
    rng = np.random.default_rng(0)
    X, y, weights = (
        rng.normal(size=(569, 30)),
        rng.integers(2, size=569),
        rng.normal(0, 0.2, (31, 2)),
    )
    differentiate = jax.hessian if piece in ("dual", "log_likelihood") else jax.jacfwd
    derivative = jax.jit(differentiate(getattr(jaxent, piece)))
    narrow, wide = in_both(lambda: derivative(weights, jaxent.classification_problem(X, y)))
    np.testing.assert_allclose(narrow, wide, atol=1e-4)


@pytest.mark.parametrize("measure", ["kl_divergence", "js_divergence", "cross_entropy"])
@pytest.mark.slow
def test_batched_derivatives_of_measures(measure):
    p, q = np.random.default_rng(0).normal(size=(2, 300))

    def hessian():
        return jax.jit(
            jax.hessian(
                lambda p, q: getattr(jaxent, measure)(jaxent.Logits(p), jaxent.Logits(q)), (0, 1)
            )
        )(p, q)

    narrow, wide = in_both(hessian)
    np.testing.assert_allclose(narrow, wide, atol=1e-6)


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 3e-5])
def test_nearly_collinear_columns_are_resolved_or_refused(gap):
    """Down to the documented limit of 2e-5, below which columns count as redundant."""
    exact = jaxent.solve(logistic(Z)).probs
    with jax.enable_x64(False):
        solution = jaxent.solve(
            logistic(np.c_[Z[:, 0], Z[:, 0] + gap * Z[:, 1], Z[:, 2]]), throw=False
        )
    assert solution.ok or gap < 1e-3
    if solution.ok:
        np.testing.assert_allclose(solution.probs, exact, atol=max(1e-4, 2e-6 / gap))


def test_an_outlier_is_not_a_boundary():
    X = Z.copy()
    X[0, 0] = 99_999_999 * (2 * Y[0] - 1)
    narrow, wide = in_both(lambda: jaxent.solve(logistic(X)))
    assert narrow.status == Status.CONVERGED
    np.testing.assert_allclose(narrow.weights, wide.weights, atol=1e-4)


def test_a_soft_target_has_no_boundary():
    with jax.enable_x64(False):
        assert (
            jaxent.solve(jaxent.moment_problem(np.arange(1, 7), 7, l2=1e-8)).status
            == Status.CONVERGED
        )


def test_standard_errors_of_a_quadratic_in_years():
    years = np.random.default_rng(1).integers(1990, 2020, 2000)

    def errors():
        problem = logistic(np.c_[years, years**2, Z[:, 0]])
        return jaxent.standard_errors(jaxent.solve(problem).weights, problem)

    np.testing.assert_allclose(*in_both(errors), rtol=1e-2)


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_integers_keep_their_last_digits(x64):
    expected = jaxent.solve(jaxent.moment_problem(np.arange(1, 7), 5)).probs
    with jax.enable_x64(x64):
        solution = jaxent.solve(
            jaxent.moment_problem(np.arange(1, 7) + 17 * 10**17, 17 * 10**17 + 5)
        )
    np.testing.assert_allclose(solution.probs, expected, atol=1e-5)


def test_what_float32_would_damage_is_refused():
    timestamps = Z[:300].reshape(-1, 1) + np.repeat(np.arange(300) * 1e7, 3)[:, None] + 1.7e9
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="column 0.*jax_enable_x64"):
            jaxent.conditional_problem(
                jaxent.features.sparse(scipy.sparse.csr_array(timestamps), n_outcomes=3)
            )
        with pytest.raises(ValueError, match="prior.*jax_enable_x64"):
            jaxent.moment_problem([0, 1, 2], 1, prior=jaxent.Logits(1e9 + np.arange(3.0)))


def test_the_total_of_the_sample_weights_may_overflow():
    with jax.enable_x64(False):
        weighted = jaxent.classification_problem(
            Z, Y, reference_class=0, sample_weight=np.full(2000, 1e36)
        )
        np.testing.assert_allclose(
            jaxent.solve(weighted).weights, jaxent.solve(logistic(Z)).weights, atol=1e-5
        )


def test_a_gaussian_on_a_wide_grid_is_interior():
    grid = np.linspace(-50, 50, 2001)
    with jax.enable_x64(False):
        solution = jaxent.solve(
            jaxent.moment_problem(np.vander(grid, 5, True)[:, 1:], [0, 1, 0, 3]), throw=False
        )
    assert solution.status == Status.CONVERGED
    np.testing.assert_allclose(solution.probs, softmax(-(grid**2) / 2), atol=1e-5)


def test_margins_that_disagree_are_infeasible():
    rng = np.random.default_rng(0)
    codes = np.column_stack([rng.integers(n, size=20_000) for n in (50, 120, 200, 2)])
    shares = np.concatenate([np.bincount(column) / 20_000 for column in codes.T])
    shares[0] += 1e-3
    problem = lambda: jaxent.moment_problem(jaxent.features.categorical(codes), shares)  # noqa: E731
    assert in_both(lambda: jaxent.solve(problem(), throw=False).status) == [Status.INFEASIBLE] * 2
