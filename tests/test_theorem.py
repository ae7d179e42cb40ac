"""Each link of the proof that the dual is the likelihood, against formulas written in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize
from scipy.special import logsumexp, xlogy

import jaxent

N, Y, K = 4, 4, 3
precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@dataclasses.dataclass
class Data:
    """A conditional problem with everything switched on, and its textbook formulas."""

    features: np.ndarray
    counts: np.ndarray
    mask: np.ndarray
    prior: np.ndarray
    sample_weight: np.ndarray
    l2: np.ndarray

    def problem(self, dtype=np.float64, **more):
        given = {name: np.asarray(v, dtype) for name, v in vars(self).items()} | {"mask": self.mask}
        given["features"] = np.where(self.mask[..., None], given["features"], np.nan)
        return jaxent.conditional_problem(
            given.pop("features"), given.pop("counts"), **given | more
        )

    @property
    def joint(self):
        weighted = self.counts * self.sample_weight[:, None]
        return weighted / weighted.sum()

    @property
    def shares(self):
        return self.joint.sum(1)

    @property
    def targets(self):
        return np.einsum("xy,xyk->k", self.joint, self.features)

    def log_partition(self, w):
        return logsumexp(self.features @ w, b=self.prior * self.mask, axis=1)

    def probs(self, w):
        return self.mask * self.prior * np.exp(self.features @ w - self.log_partition(w)[:, None])

    def moments(self, probs):
        return np.einsum("x,xy,xyk->k", self.shares, probs, self.features)

    def covariance(self, probs):
        centred = self.features - np.einsum("xy,xyk->xk", probs, self.features)[:, None]
        return np.einsum("x,xy,xyj,xyk->jk", self.shares, probs, centred, centred)

    def divergence(self, probs):
        return self.shares @ xlogy(probs, probs / self.prior).sum(1)

    def log_likelihood(self, w):
        return xlogy(self.joint, self.probs(w)).sum()

    def penalised_likelihood(self, w):
        return self.log_likelihood(w) - np.sum(self.joint * np.log(self.prior)) - self.l2 @ w**2 / 2


def eighths(shape, low, high):
    """Numbers that float32 holds exactly, so that both precisions see the same problem."""
    whole = st.integers(int(8 * low), int(8 * high))
    return arrays(int, shape, elements=whole, fill=st.nothing()).map(lambda array: array / 8)


@st.composite
def data(draw, least_count=0):
    """With `least_count=1` every available outcome is observed, so that the optimum is finite."""
    mask = draw(eighths((N, Y), 0, 1)) < 0.75
    mask[np.arange(N), draw(arrays(int, N, elements=st.integers(0, Y - 1)))] = True
    counts = mask * draw(arrays(int, (N, Y), elements=st.integers(least_count, 9)))
    sample_weight = draw(eighths(N, 0, 3))
    counts[0, mask[0].argmax()] += 1
    sample_weight[0] += 1
    l2 = draw(eighths(K, 0, 1)) * draw(arrays(bool, K))
    prior = draw(eighths((N, Y), 0.125, 4))
    return Data(draw(eighths((N, Y, K), -3, 3)), counts, mask, prior, sample_weight, l2)


weights = eighths(K, -1, 1)


def assert_close(got, expected, dtype):
    """Terms are at most about ten in size, and a few dozen of them are summed."""
    assert got.dtype == dtype
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def example(seed=0, l2=0.0):
    rng = np.random.default_rng(seed)
    mask = ~np.eye(N, Y, dtype=bool)
    counts, sample_weight = mask * rng.integers(1, 9, (N, Y)), np.array([1.0, 5.0, 0.5, 2.0])
    prior = rng.uniform(0.5, 2, (N, Y))
    return Data(rng.normal(size=(N, Y, K)), counts, mask, prior, sample_weight, np.full(K, l2))


gradient, hessian = jax.jit(jax.grad(jaxent.dual)), jax.jit(jax.hessian(jaxent.dual))
lagrangian_slopes = jax.jit(jax.grad(jaxent.lagrangian, 1))
likelihood_hessian = jax.jit(jax.hessian(jaxent.log_likelihood))


@precisions
@given(data(), weights)
def test_each_piece_is_its_formula(dtype, d, w):
    problem, probs = d.problem(dtype), d.probs(w)
    assert_close(jaxent.probs(w, problem), probs, dtype)
    with np.errstate(divide="ignore"):
        assert_close(jaxent.log_probs(w, problem), np.log(probs), dtype)
    assert_close(jaxent.log_partition(w, problem), d.log_partition(w), dtype)
    assert_close(jaxent.moments(w, problem), d.moments(probs), dtype)
    assert_close(jaxent.log_likelihood(w, problem), d.log_likelihood(w), dtype)
    assert_close(jaxent.empirical_distribution(problem), d.joint, dtype)
    assert_close(jaxent.context_shares(problem), d.shares, dtype)
    assert_close(jaxent.empirical_moments(problem), d.targets, dtype)


@precisions
@given(data(), weights)
def test_dual_is_likelihood_is_lagrangian_at_every_weight(dtype, d, w):
    problem, expected = d.problem(dtype), d.penalised_likelihood(w)
    assert_close(jaxent.dual(w, problem), expected, dtype)
    assert_close(jaxent.lagrangian(w, jaxent.probs(w, problem), problem), expected, dtype)


@precisions
@given(data(), weights)
def test_the_lagrangian_is_stationary_at_the_model(dtype, d, w):
    slopes = np.asarray(lagrangian_slopes(w, d.probs(w).astype(dtype), d.problem(dtype)))
    assert np.isfinite(slopes).all()
    # Each context's multiplier, up to a shift of its features that no probability can see.
    multipliers = np.where(d.mask, slopes, -np.inf).max(1, keepdims=True)
    assert_close(np.where(d.mask, slopes - multipliers, 0), 0, dtype)


@precisions
@given(data(), weights, eighths((N, Y), 0.125, 4))
def test_other_distributions_score_higher_by_their_divergence(dtype, d, w, other):
    other = other * d.mask / (other * d.mask).sum(1, keepdims=True)
    excess = d.shares @ (xlogy(other, other) - xlogy(other, d.probs(w))).sum(1)
    found = jaxent.lagrangian(w, other, d.problem(dtype))
    assert_close(found, d.penalised_likelihood(w) + excess, dtype)


@precisions
@given(data(), weights)
def test_derivatives_are_the_moment_gap_and_minus_the_covariance(dtype, d, w):
    problem, probs, point = d.problem(dtype), d.probs(w), w.astype(dtype)
    assert_close(gradient(point, problem), d.targets - d.moments(probs) - d.l2 * w, dtype)
    assert_close(hessian(point, problem), -d.covariance(probs) - np.diag(d.l2), dtype)
    assert_close(likelihood_hessian(point, problem), -d.covariance(probs), dtype)


def assert_near_optimum(got, expected, dtype):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 if dtype == np.float64 else 1e-4)


@precisions
@given(data(least_count=1))
def test_the_constraints_hold_and_the_duality_gap_is_zero(dtype, d):
    problem = d.problem(dtype)
    solution = jaxent.solve(problem)
    probs, w = np.asarray(solution.probs, float), np.asarray(solution.weights, float)
    assert solution.status == jaxent.Status.CONVERGED
    assert solution.probs.dtype == solution.weights.dtype == dtype
    assert_near_optimum(probs, d.probs(w), dtype)
    assert_near_optimum(solution.moments, d.moments(probs), dtype)
    assert_near_optimum(d.moments(probs) + d.l2 * w, d.targets, dtype)
    assert_near_optimum(solution.divergence, d.divergence(probs), dtype)
    assert_near_optimum(solution.dual, d.divergence(probs) + d.l2 @ w**2 / 2, dtype)
    assert_near_optimum(jaxent.primal(solution.probs, problem), solution.dual, dtype)


@precisions
@given(data(least_count=1))
def test_the_dual_s_maximiser_is_the_likeliest_model(dtype, d):
    best = minimize(lambda w: -d.penalised_likelihood(w), np.zeros(K), jac="3-point", tol=1e-10)
    solution, shares = jaxent.solve(d.problem(dtype)), d.shares[:, None]
    assert_near_optimum(solution.dual, -best.fun, dtype)
    assert_near_optimum(shares * solution.probs, shares * d.probs(best.x), dtype)


@precisions
@given(data(least_count=1))
def test_the_dual_s_maximiser_solves_the_primal(dtype, d):
    d = dataclasses.replace(d, l2=np.zeros(K))
    live = d.mask & (d.shares[:, None] > 0)
    context = np.nonzero(live)[0]
    start, measure = d.joint[live], d.shares[context] * d.prior[live]
    # The observed distribution is feasible. Move it only in ways that keep every constraint.
    _, sizes, directions = np.linalg.svd(np.hstack([np.eye(N)[context], d.features[live]]).T)
    free = directions[np.sum(sizes > 1e-10) :].T

    def divergence(move):
        joint = np.maximum(start + free @ move, 1e-300)
        return joint @ np.log(joint / measure), free.T @ (np.log(joint / measure) + 1)

    move = np.zeros(free.shape[1])
    if move.size:
        positive = {"type": "ineq", "fun": lambda move: start + free @ move, "jac": lambda _: free}
        options = {"ftol": 1e-16, "maxiter": 1000}
        move = minimize(divergence, move, jac=True, constraints=positive, options=options).x
    solution = jaxent.solve(d.problem(dtype))
    assert_near_optimum(solution.divergence, divergence(move)[0], dtype)
    assert_near_optimum((d.shares[:, None] * solution.probs)[live], start + free @ move, dtype)


@precisions
def test_a_feature_that_varies_only_in_a_context_that_does_not_count(dtype):
    features, counts, everywhere = np.zeros((N, Y, K)), np.ones((N, Y)), np.ones((N, Y), bool)
    features[0, :, 1], features[1, 2, 1], counts[0, 0] = 0.125, -0.25, 2
    d = Data(features, counts, everywhere, everywhere / 8, np.eye(N)[0], np.zeros(K))
    assert_near_optimum(jaxent.solve(d.problem(dtype)).probs, 1 / Y, dtype)


@precisions
@given(data(least_count=1))
def test_verify_passes(dtype, d):
    report = jaxent.verify(d.problem(dtype))
    assert report.ok, report


@given(data(), weights, eighths(K, 0, 0.5))
def test_the_relaxed_dual_is_the_penalised_likelihood(d, w, l1):
    expected = d.penalised_likelihood(w) - l1 @ np.abs(w)
    assert_close(jaxent.dual(w, d.problem(l1=l1)), expected, np.float64)
    assert_close(jaxent.lagrangian(w, d.probs(w), d.problem(l1=l1)), expected, np.float64)


@given(data(least_count=1), eighths(K, 0, 0.5))
@pytest.mark.slow
def test_verify_covers_the_regularised_theorem(d, l1):
    report = jaxent.verify(d.problem(l1=l1))
    assert report.ok, report
    assert all(link.error is not None for link in report.links.values())


def derivation(d, slip=None):
    """Ψ as a researcher would write it, with or without a slip."""

    def dual(w, problem):
        log_z = jaxent.log_partition(w, problem)
        expected = {
            None: d.shares @ log_z,
            "flipped sign": -d.shares @ log_z,
            "dropped shares": log_z.sum(),
            "uniform shares": log_z.mean(),
            "bits": d.shares @ log_z / np.log(2),
            "forgotten penalty": d.shares @ log_z - jnp.dot(d.l2, w**2) / 2,
        }
        return (jnp.dot(d.targets, w) - jnp.dot(d.l2, w**2) / 2 - expected[slip]).astype(w.dtype)

    return dual


@precisions
@pytest.mark.slow
def test_verify_accepts_a_right_derivation(dtype):
    d = example(l2=0.25)
    report = jaxent.verify(d.problem(dtype), dual=derivation(d))
    assert report.ok, report


@precisions
@pytest.mark.parametrize(
    "slip", ["flipped sign", "dropped shares", "uniform shares", "bits", "forgotten penalty"]
)
def test_verify_catches_a_slip(dtype, slip):
    d = example(l2=0.25)
    report = jaxent.verify(d.problem(dtype), dual=derivation(d, slip))
    failed = {name for name, link in report.links.items() if not link.ok}
    holds = {"slackness"}  # there are no bounds
    if slip == "forgotten penalty":
        holds.add("duality_gap")  # its maximiser meets the targets, so the penalty costs nothing
    elif slip != "flipped sign":
        holds.add("minimum")  # a dual that is too low is still a lower bound
    assert failed == report.links.keys() - holds
    assert not report.ok and not report
    assert str(report).count("FAILED") == len(failed) + 1


def test_a_report_prints_each_link_s_error_and_tolerance():
    report = jaxent.verify(example().problem(l1=np.full(K, 0.1)))
    for link, line in zip(report.links.values(), str(report).splitlines()[2:], strict=True):
        assert link.claim in line
        assert line.split()[-3:] == [f"{link.error:.1e}", f"{link.tolerance:.1e}", "ok"]
    assert report._repr_html_().count("<tr>") == len(report.links) + 1


def test_links_that_need_data_do_not_apply_without_it():
    report = jaxent.verify(jaxent.moment_problem(np.arange(1.0, 7), 4.5))
    skipped = {name for name, link in report.links.items() if link.error is None}
    assert report.ok
    assert skipped == {"likelihood", "maximiser", "slackness"}
    assert str(report).count("not applicable") == 3


def test_an_infeasible_problem_does_not_verify():
    report = jaxent.verify(jaxent.moment_problem(np.arange(1.0, 7), 6.5))
    assert not report.ok and not report.links["constraints"].ok
    assert "INFEASIBLE" in str(report)
