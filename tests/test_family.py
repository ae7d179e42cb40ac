"""Families that are given by a log-partition function, against closed forms and statsmodels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.special import gammaln, logsumexp
from scipy import special
from scipy.stats import zscore
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.discrete.discrete_model import Logit

import jaxent
from jaxent import Status, family_problem, solve

START = np.array([0.0, -1.0])
RATES = np.array([0.5, 3.0])
SCALE = 1.0
SCALES = np.ones(2)


def gamma(w):
    return gammaln(w[0] + 1) - (w[0] + 1) * jnp.log(-w[1])


def gamma_means(shape, rate):
    return np.array([special.digamma(shape) - np.log(rate), shape / rate])


def dirichlet(w):
    return gammaln(w + 1).sum() - gammaln((w + 1).sum())


def poissons(w, exposure=1.0):
    return (exposure * jnp.exp(w)).sum()


def polynomial(w, c):
    return c[0] * w**4 + c[1] * w**2 + c[2] * jax.lax.stop_gradient(w**2)


def in_float32(function):
    """As a function that casts its input is, or one that JAX cannot compile in float64."""
    return lambda *given: function(*(jnp.asarray(x, np.float32) for x in given))


def failures(report):
    return {name for name, link in report.links.items() if not link.ok}


def test_a_gamma_of_any_shape_and_rate(either_x64):
    wide = jax.config.jax_enable_x64
    for shape in (0.05, 1.5, 30, 1e4):
        for rate in (1e-3, 1e3):
            problem = family_problem(gamma, gamma_means(shape, rate))
            solution = solve(problem, init=START)
            assert solution.probs is None
            found = np.asarray(solution.weights) * [1, -1] + [1, 0]
            np.testing.assert_allclose(found, [shape, rate], rtol=1e-8 if wide else 1e-5)


def test_a_start_outside_the_domain_asks_for_init():
    problem = family_problem(gamma, gamma_means(2, 1))
    for init in ([0.0, 0.0], [-1.8, -1.0]):  # gammaln is finite at the second
        with pytest.raises(jaxent.SolveError, match=r"INVALID.*not finite.*init"):
            solve(problem, init=init)
    assert jaxent.verify(problem).ok  # it finds a start of its own


def test_no_step_jumps_a_pole_of_gammaln():
    """Past each pole lies a false optimum, which some of these would find."""
    shapes = np.exp(np.random.default_rng(0).uniform(-3, 5, (50, 20)))
    means = special.digamma(shapes) - special.digamma(shapes.sum(1, keepdims=True))
    function = jax.jit(dirichlet)
    weights = np.array([solve(family_problem(function, b)).weights for b in means])
    np.testing.assert_allclose(weights + 1, shapes, rtol=1e-8)


def test_gammaln_of_a_negative_constant_is_left_alone():
    problem = family_problem(jax.jit(lambda w, a: jnp.exp(w + gammaln(a))), 1.0, args=-0.5)
    np.testing.assert_allclose(jaxent.log_partition(0.0, problem), 2 * np.pi**0.5)


def test_terms_may_cancel_in_the_gradient_with_x64_off():
    with jax.enable_x64(False):
        for shapes in np.array([[150, 5], [237, 7], [173, 2.1], [1.35, 97], [0.05, 0.05]]):
            means = special.digamma(shapes) - special.digamma(shapes.sum())
            solution = solve(family_problem(dirichlet, means))
            np.testing.assert_allclose(solution.weights + 1, shapes, rtol=1e-5)
            rounded = solve(family_problem(in_float32(dirichlet), means), throw=False)
            assert rounded.ok or (rounded.status == Status.STALLED and shapes.max() > 50)
            # A unit in the last place of ψ(237) moves these shapes by 2e-4.
            np.testing.assert_allclose(rounded.weights + 1, shapes, rtol=1e-3)


def test_a_matrix_of_targets_gives_a_matrix_of_weights():
    def normal(w):
        return -jnp.linalg.slogdet(-w - w.T)[1] / 2

    covariance = np.array([[40.0, -3.0], [-3.0, 0.5]])
    weights = solve(family_problem(normal, covariance), init=-np.eye(2)).weights
    np.testing.assert_allclose(np.linalg.inv(-weights - weights.T), covariance, rtol=1e-9)


def several_choices(w, X, counts, most):
    def add(sums, odds):
        return sums.at[:, 1:].add(odds[:, None] * sums[:, :-1]), None

    empty = jnp.zeros((len(X), most + 1)).at[:, 0].set(1)
    sums = jax.lax.scan(add, empty, jnp.exp(X @ w).T)[0]
    return jnp.log(jnp.take_along_axis(sums, counts[:, None], 1)).sum()


@pytest.fixture(scope="module")
def choices():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4, 2))
    chosen = np.argsort(np.argsort(-X @ [1, -0.5] + rng.logistic(size=(60, 4)))) < 1
    chosen[::2, 0] = True
    model = ConditionalLogit(chosen.ravel(), X.reshape(-1, 2), groups=np.repeat(range(60), 4))
    return X, chosen, model.fit(method="newton", disp=False)


def test_several_choices_in_a_set_agree_with_statsmodels(choices):
    X, chosen, reference = choices
    X, chosen = np.tile(X, (50, 1, 1)), np.tile(chosen, (50, 1))  # a sum over 3,000 sets
    with jax.enable_x64(False):
        problem = family_problem(several_choices, X[chosen].sum(0), args=(X, chosen.sum(1), 2))
        solution = solve(problem)
        errors = jaxent.standard_errors(solution.weights, problem, n_observations=1)
    np.testing.assert_allclose(solution.weights, reference.params, rtol=1e-4)
    np.testing.assert_allclose(errors * 50**0.5, reference.bse, rtol=1e-4)
    np.testing.assert_allclose(solution.dual / 50, reference.llf, rtol=1e-5)


def test_totals_that_float32_cannot_resolve_are_refused():
    @in_float32
    def binomials(w, offset):
        return (1e4 * jax.nn.softplus(w) + offset * w).sum()

    with jax.enable_x64(False):
        near = solve(family_problem(binomials, 6e3, args=0.0))
        np.testing.assert_allclose(near.weights, np.log(1.5), rtol=1e-5)
        far = solve(family_problem(binomials, 6e3 + 1e8, args=1e8), throw=False)
        assert far.status == Status.STALLED


def logistic(w, X):
    return jax.nn.softplus(X @ w).mean()


def trend_in_the_year(first):
    rng = np.random.default_rng(0)
    year = rng.integers(first, 2021, 2000)
    X, y = np.c_[year, np.ones(2000)], rng.random(2000) < special.expit(zscore(year))
    return X, y @ X / 2000, Logit(y, X).fit(disp=0)


def test_a_function_of_float64_data_runs_in_float64_with_x64_off():
    @jax.jit
    def slopes(problem):
        def weights(shift):
            moved = problem.constraints.shifted(shift)
            return solve(dataclasses.replace(problem, constraints=moved)).weights

        return jax.jacfwd(weights)(np.zeros(2))

    for first in (1990, 2018):
        X, means, reference = trend_in_the_year(first)
        with jax.enable_x64(False):
            problem = family_problem(lambda w, X=X: logistic(w, X), means)
            weights = solve(problem).weights
            errors = jaxent.standard_errors(weights, problem, n_observations=2000)
            np.testing.assert_allclose(slopes(problem) / 2000, reference.cov_params(), rtol=1e-3)
            assert jaxent.verify(problem).ok
        np.testing.assert_allclose(weights, reference.params, rtol=1e-6)
        np.testing.assert_allclose(errors, reference.bse, rtol=1e-4)


def test_a_function_that_stays_in_float32_is_right_or_stalls():
    statuses = []
    for first in (1000, 1800, 1950, 1990, 2010, 2019):
        X, means, reference = trend_in_the_year(first)
        with jax.enable_x64(False):
            solution = solve(family_problem(in_float32(logistic), means, args=X), throw=False)
        statuses.append(int(solution.status))
        if solution.ok:
            fitted = special.expit(X @ np.asarray(solution.weights, float))
            np.testing.assert_allclose(fitted, reference.predict(), atol=1e-4)
    assert (statuses[0], statuses[-1]) == (Status.CONVERGED, Status.STALLED)


@pytest.mark.filterwarnings("error::jaxent.BoundaryWarning")
def test_timestamps_keep_their_digits_however_they_reach_the_function():
    times, mean = 1.7e9 + 10.0 * np.arange(6), 35.0
    nanoseconds = np.arange(6) * 10**10

    def weight(scale):
        def centred(w, times):
            return logsumexp(scale * w * (times - 1.7e9))

        return solve(family_problem(centred, mean, args=times)).weights

    with jax.enable_x64(False):
        closed = [family_problem(lambda w: logsumexp(w * times), 1.7e9 + mean) for _ in range(2)]
        integers = family_problem(lambda w, t: logsumexp(w * (t / 1e9)), mean, args=nanoseconds)
        value, slope = jax.jvp(weight, (1.0,), (1.0,))
        found = [*(solve(x).weights for x in closed), jax.jit(solve)(integers).weights, value]
    np.testing.assert_allclose(found, 0.0371049, rtol=1e-5)
    assert np.isnan(slope)  # in float32 all these times are equal


def test_float32_data_inside_a_jitted_function_is_known_to_be_rounded():
    Z = np.random.default_rng(0).normal(size=(50, 2))
    with jax.enable_x64(False):
        F = jnp.asarray(np.c_[Z, Z.sum(1)])
        probs = special.softmax(Z[:, 0])
        weights = solve(family_problem(jax.jit(lambda w: logsumexp(F @ w)), probs @ F)).weights
        np.testing.assert_allclose(jax.nn.softmax(F @ weights), probs, atol=1e-6)


def test_a_function_that_draws_keeps_its_draws():
    def sampled(w):
        return logsumexp(w * jax.random.normal(jax.random.key(0), 50))

    with jax.enable_x64(False):
        weight = solve(family_problem(sampled, 0.5)).weights
        np.testing.assert_allclose(jax.grad(sampled)(weight), 0.5, rtol=1e-4)


def test_transformations_reach_arguments_and_closures():
    def weight(x):  # log(x₀ / x₁x₂)
        problem = family_problem(lambda w, a: a * x[2] * jnp.exp(w), x[0], args=x[1])
        return solve(problem).weights

    points = np.array([[2, 3, 0.5], [0.1, 1, 4]])
    with jax.enable_x64(False):
        hessians = jax.jit(jax.vmap(jax.hessian(weight)))(points)
    expected = [np.diag([-1, 1, 1] / x**2) for x in points]
    np.testing.assert_allclose(hessians, expected, rtol=1e-5, atol=1e-5)


def test_control_flow_and_custom_rules_survive_the_float64_scope():
    exp = jax.custom_jvp(jnp.exp)
    exp.defjvp(lambda x, dx: (exp(x[0]), exp(x[0]) * dx[0]))

    def coin(w):
        scores = w * jnp.arange(2)
        top = scores[jnp.argmax(scores)]
        shifted = top + jnp.log(jnp.cumsum(exp(scores - top))[-1])
        return jax.lax.cond(w > 0, lambda: shifted, lambda: logsumexp(scores))

    with jax.enable_x64(False):
        logit = jax.value_and_grad(lambda p: solve(family_problem(coin, p)).weights)
        found = jax.jit(jax.vmap(logit))(np.array([0.2, 0.8]))
    np.testing.assert_allclose(found, [np.log([0.25, 4]), [6.25, 6.25]], rtol=1e-5)


def test_bounds_and_l1():
    for targets, l1, rates in (
        (jaxent.at_least(RATES), None, [1, 3]),
        (jaxent.between(RATES - 0.1, RATES + 0.1), None, [0.6, 2.9]),
        (RATES, 0.75, [1, 2.25]),
    ):
        weights = solve(family_problem(poissons, targets, l1=l1)).weights
        np.testing.assert_allclose(weights, np.log(rates), rtol=1e-9)


def test_l2():
    weights = solve(family_problem(poissons, RATES, l2=0.5)).weights
    np.testing.assert_allclose(np.exp(weights) + 0.5 * weights, RATES, rtol=1e-9)


@pytest.mark.parametrize("solver", [jaxent.Newton("cg"), optax.lbfgs()], ids=["cg", "lbfgs"])
def test_other_solvers_stay_in_the_domain(solver):
    solution = solve(family_problem(gamma, gamma_means(0.1, 2)), solver, init=START)
    np.testing.assert_allclose(solution.weights, [-0.9, -2], rtol=1e-8)


def test_support_proves_infeasibility():
    def coin(mean):
        return family_problem(jax.nn.softplus, mean, support=jax.nn.relu, names=["heads"])

    with pytest.raises(jaxent.SolveError, match=r"infeasible.*heads"):
        solve(coin(1.1))
    with pytest.warns(jaxent.BoundaryWarning, match="heads"):
        solution = solve(coin(1.0))
    assert jaxent.diagnose(solution, coin(1.0)).diverging == (0,)
    assert "heads" in repr(jaxent.summary(solution, coin(1.0)))
    with pytest.raises(jaxent.SolveError, match="support="):
        solve(family_problem(gamma, np.ones(2)), init=START)  # E log x > log E x


def test_faults_in_the_function_are_reported():
    def problem(*c):
        return family_problem(polynomial, 0.1, args=np.array(c, float))

    assert jaxent.verify(problem(1, 1, 0), init=2.0).ok
    with pytest.raises(jaxent.SolveError, match="not convex"):
        solve(problem(1, -1, 0), init=0.0)
    # From here the solve stays within one of the two wells.
    assert failures(jaxent.verify(problem(1, -1, 0), init=2.0)) == {"convexity"}
    assert "gradient" in failures(jaxent.verify(problem(1, 1, 0.01), init=2.0))


def test_programs_are_reused_only_for_the_same_computation(compilations, monkeypatch):
    def fit(exposure):
        return solve(family_problem(lambda w: poissons(w, exposure * SCALES), RATES)).weights

    fit(1.0)
    compilations.clear()
    monkeypatch.setitem(globals(), "SCALES", np.array([2.0, 5.0]))
    np.testing.assert_allclose(fit(3.0), np.log(RATES / [6, 15]), rtol=1e-9)
    assert not compilations

    ruled = jax.custom_jvp(lambda w: poissons(w))
    ruled.defjvp(lambda w, dw: (poissons(w[0]), SCALE * jnp.exp(w[0]) @ dw[0]))
    for function in (
        lambda w: poissons(w, SCALE),
        lambda w: jax.jit(lambda w: poissons(w, np.full(2, SCALE)))(w),
        ruled,
    ):
        for scale in (1.0, 2.0):
            monkeypatch.setitem(globals(), "SCALE", scale)
            moments = jaxent.moments(np.zeros(2), family_problem(function, RATES))
            np.testing.assert_allclose(moments, scale)


def test_callbacks_are_told_apart():
    def value(scale):
        def function(w):
            return jax.pure_callback(
                lambda w: scale * np.exp(w), jax.ShapeDtypeStruct((), w.dtype), w
            )

        return jaxent.log_partition(0.0, family_problem(function, 1.0))

    assert (value(1), value(2)) == (1, 2)


def test_a_function_is_as_coarse_as_its_coarsest_step():
    problem = family_problem(lambda w: poissons(w.astype(np.float32)).astype(w.dtype), RATES)
    assert problem.model.eps == np.finfo(np.float32).eps


def test_labels_are_matched_or_refused():
    targets = pd.Series(RATES, ["a", "b"])
    assert family_problem(poissons, targets).names == ("a", "b")
    problem = family_problem(poissons, targets, names=["b", "a"])
    np.testing.assert_array_equal(problem.targets.lower, RATES[::-1])
    table = pd.DataFrame([[1.0, 2], [3, 4]], ["a", "b"], ["x", "y"])
    problem = family_problem(poissons, table, l2=table.iloc[::-1, ::-1])
    np.testing.assert_array_equal(problem.targets.variance, table)
    for exposure in (targets[::-1], table.T[["b", "a"]]):
        with pytest.raises(ValueError, match="different orders"):
            family_problem(poissons, targets, args=exposure)
    with pytest.raises(ValueError, match="index"):
        family_problem(lambda w, x, y: poissons(w, x * y), RATES, args=(targets, targets[::-1]))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="must be a function"):
        family_problem(RATES, poissons)
    with pytest.raises(ValueError, match="one number"):
        family_problem(jnp.exp, RATES)
    with pytest.raises(ValueError, match="n_observations"):
        jaxent.standard_errors(RATES, family_problem(poissons, RATES))
    with pytest.raises(ValueError, match="lists its outcomes"):
        jaxent.probs(RATES, family_problem(poissons, RATES))

    def closes_over(scale):
        ruled = jax.custom_jvp(lambda w: scale * jnp.exp(w))
        ruled.defjvp(lambda w, dw: (ruled(w[0]), scale * jnp.exp(w[0]) * dw[0]))
        return family_problem(ruled, 1.0).constraints.lower

    with pytest.raises(ValueError, match="closes over a traced value"):
        jax.vmap(closes_over)(RATES)
