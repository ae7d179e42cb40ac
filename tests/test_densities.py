"""Densities against their closed forms, and the refusal of those that do not exist."""

import functools
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from networks import lines
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxent
from jaxent import Status, cdf, density_problem, predict, solve

REFERENCE = json.loads((Path(__file__).parent / "data" / "models.json").read_text())
LINE, HALF, UNIT = (-np.inf, np.inf), (0, np.inf), (0, 1)
SAMPLES = np.random.default_rng(0).gamma(3, 1, 2000)


def quadratic(x):
    return jnp.array([x, x * x])


def quartic(x):
    return x ** jnp.arange(1, 5)


def with_log(x):
    return jnp.array([x, jnp.log(x)])


def powers(truth, order, support):
    return truth, order, [truth.moment(j + 1) for j in range(order)], support


def gamma(shape, scale):
    moments = [shape * scale, special.digamma(shape) + np.log(scale)]
    return stats.gamma(shape, 0, scale), with_log, moments, HALF


def beta(a, b):
    moments = special.digamma([a, b]) - special.digamma(a + b)
    return stats.beta(a, b), lambda x: [jnp.log(x), jnp.log1p(-x)], moments, UNIT


def von_mises(kappa):
    moments = [special.i1e(kappa) / special.i0e(kappa), 0]
    return stats.vonmises(kappa), lambda x: (jnp.cos(x), jnp.sin(x)), moments, (-np.pi, np.pi)


KNOWN = {
    "normal": powers(stats.norm(1, 2), 2, LINE),
    "far normal": powers(stats.norm(1000, 2), 2, LINE),
    "normal by four": powers(stats.norm(), 4, LINE),
    "normal by a function": (stats.norm(1e5, 100), quadratic, [1e5, 1e10 + 1e4], LINE),
    "normal by a quartic": (stats.norm(), quartic, [0, 1, 0, 3], LINE),
    "normal by a bound": (stats.norm(1, 2), 2, [jaxent.equal(1.0), jaxent.at_most(5.0)], LINE),
    "exponential": powers(stats.expon(0, 3), 1, HALF),
    "exponential by two": powers(stats.expon(2, 3), 2, (2, np.inf)),
    "gamma": gamma(3, 2),
    "singular gamma": gamma(0.1, 1e-3),
    "narrow gamma": gamma(400, 1e6),
    "beta": beta(2, 5),
    "arcsine": beta(0.5, 0.5),
    "singular beta": beta(3, 0.4),
    "narrow beta": beta(1e4, 2e4),
    "von Mises": von_mises(2),
    "Laplace": (stats.laplace(0.3, 2), lambda x: jnp.abs(x - 0.3), [2.0], LINE),
    "Cauchy in NumPy": (stats.cauchy(), lambda x: np.log1p(x * x), [np.log(4)], LINE),
    "spike": powers(stats.norm(0.3137, 1e-4), 2, UNIT),
    "spike by a function": (stats.norm(0.3137, 1e-4), quadratic, [0.3137, 0.3137**2 + 1e-8], UNIT),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_density_comes_back_from_its_moments(name):
    truth, features, moments, support = KNOWN[name]
    found = solve(problem := density_problem(features, moments, support=support))
    x = truth.ppf(np.linspace(0.02, 0.98, 9))
    assert_allclose(predict(found, problem, x), truth.pdf(x), rtol=1e-8)
    assert_allclose(cdf(found, problem, x), truth.cdf(x), atol=1e-8)
    assert_allclose([-found.divergence, found.details.entropy], truth.entropy(), atol=1e-8)


@pytest.mark.parametrize("name", ["far normal", "normal by a function", "arcsine", "spike"])
def test_x64_off_loses_only_the_last_digits(name):
    truth, features, moments, support = KNOWN[name]
    with jax.enable_x64(False):
        found = solve(problem := density_problem(features, moments, support=support))
        x = truth.ppf(np.linspace(0.02, 0.98, 9))
        assert found.weights.dtype == np.float32
        assert_allclose(predict(found, problem, x), truth.pdf(x), rtol=1e-6)
        assert_allclose(cdf(found, problem, x), truth.cdf(x), atol=1e-6)


def test_the_reference_densities():
    for line in lines("moment_problems.tsv.gz")[1:]:
        name, low, high, moments = line.split("\t")[:4]
        moments, case = np.array(moments.split(), float), REFERENCE["moment_densities"][name]
        support = float(low), float(high)
        found = solve(density_problem(len(moments) - 1, moments[1:] / moments[0], support=support))
        assert_allclose(found.weights, case["multipliers"][1:], rtol=1e-6)
        assert_allclose(-found.divergence, case["entropy"], atol=1e-9)


@given(
    arrays(float, 6, elements=st.floats(0.01, 1.99), unique=True),
    arrays(float, 3, elements=st.floats(-4, 4)),
    st.sampled_from([3, lambda x: x ** jnp.arange(1, 4)]),
)
def test_the_dual_is_the_likelihood(samples, w, features):
    problem = density_problem(features, samples=samples, support=(0, 2))
    score = np.polynomial.Polynomial([0, *w])
    total = integrate.quad(lambda x: np.exp(score(x)), 0, 2, epsabs=0, epsrel=1e-12)[0]
    expected = score(samples).mean() - np.log(total)
    assert_allclose(jaxent.dual(w, problem), expected, atol=1e-9)
    assert_allclose(jaxent.log_likelihood(w, problem), expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "support"), [(with_log, HALF), (2, LINE)])
def test_every_link_holds(features, support, either_x64):
    problem = density_problem(features, samples=SAMPLES, support=support)
    report = jaxent.verify(problem)
    assert report.ok and report.links["likelihood"].error is not None
    assert not jaxent.verify(problem, dual=lambda w, p: jaxent.dual(w, p) + 0.01).ok


def test_weights_that_give_no_density_give_no_numbers():
    problem = density_problem(2, samples=SAMPLES, support=LINE)
    assert np.isnan(jaxent.dual([0.0, 1e-3], problem))
    assert_allclose(jaxent.log_partition([0.0, -5e-7], problem), np.log(2e6 * np.pi) / 2)
    with pytest.raises(ValueError, match="no density that can be integrated"):
        predict([1.0, 0.0], problem, 0.0)


def test_standard_errors_are_those_of_the_gamma_family(either_x64):
    found = solve(problem := density_problem(with_log, samples=SAMPLES, support=HALF))
    shape, _, scale = stats.gamma.fit(SAMPLES, floc=0)
    information = [[shape * scale**2, scale], [scale, special.polygamma(1, shape)]]
    expected = np.sqrt(np.diag(np.linalg.inv(information)) / len(SAMPLES))
    assert_allclose(found.weights, [-1 / scale, shape - 1], rtol=1e-6)
    assert_allclose(jaxent.standard_errors(found.weights, problem), expected, rtol=1e-5)


def test_twelve_powers_far_from_the_origin(either_x64):
    samples, shift = np.round(SAMPLES * 1024) / 1024, 1.7e9
    problem = density_problem(12, samples=samples + shift, support=(shift, shift + 20))
    x = np.arange(20 * 1024 + 1) / 1024
    values = np.asarray(predict(solve(problem), problem, x + shift), float)
    for j in range(13):
        moment = integrate.simpson(values * special.eval_legendre(j, x / 10 - 1), x=x)
        assert_allclose(moment, special.eval_legendre(j, samples / 10 - 1).mean(), atol=1e-6)


@pytest.mark.parametrize("centre", [0.3137, 0.5, 0.77777, 0.0101])
@pytest.mark.parametrize("smooth", [False, True])
def test_a_spike_in_the_prior_is_found(centre, smooth):
    def prior(x):
        bump = jax.scipy.stats.norm.pdf(x, centre, 2e-5)
        return 1 + (bump if smooth else 1e4 * (abs(x - centre) < 5e-5))

    found = solve(problem := density_problem(1, [(0.5 + centre) / 2], support=UNIT, prior=prior))
    assert_allclose(found.weights, 0, atol=1e-8)
    assert_allclose(cdf(found, problem, centre + 1e-3), (1 + centre + 1e-3) / 2, atol=1e-8)


def test_a_prior_counts_in_the_divergence_and_not_in_the_entropy():
    found = solve(density_problem(1, [3.0], support=LINE, prior=jax.scipy.stats.norm.pdf))
    assert_allclose([found.weights[0], found.divergence], [3, 4.5])
    assert_allclose(found.details.entropy, stats.norm.entropy())


NO_MAXIMISER, NO_DISTRIBUTION = "no maximiser", "no distribution on this support"


@pytest.mark.parametrize(
    ("features", "moments", "support", "reason"),
    [
        (4, [0, 1, 0, 4], LINE, NO_MAXIMISER),
        (4, [0, 1, 0, 3.001], LINE, NO_MAXIMISER),
        (quartic, [0, 1, 0, 4], LINE, NO_MAXIMISER),
        (1, [0], LINE, NO_MAXIMISER),
        (2, [1, 3], HALF, NO_MAXIMISER),
        (2, [jaxent.equal(0.0), jaxent.at_least(1.0)], LINE, NO_MAXIMISER),
        (2, [1, 0.5], LINE, NO_DISTRIBUTION),
        (1, [2], UNIT, NO_DISTRIBUTION),
        (2, [0.5, 0.6], UNIT, NO_DISTRIBUTION),
        (4, [0, 1, 0, 1], LINE, "only point masses"),
        (1, [0], UNIT, "only point masses"),
        (quadratic, [0.3, 0.09], UNIT, "only point masses"),
        (2, [1e8, 1e16 + 1], LINE, "emptied"),
        (4, powers(stats.norm(1e4), 4, LINE)[2], LINE, "emptied"),
    ],
)
def test_no_density_is_no_success(features, moments, support, reason, either_x64):
    with pytest.raises(jaxent.SolveError, match=reason) as caught:
        solve(density_problem(features, moments, support=support))
    assert not caught.value.solution.ok


def test_a_little_skew_allows_a_kurtosis_of_four():
    found = solve(problem := density_problem(4, [0, 1, 0.05, 4], support=LINE))
    x = np.linspace(-20, 180, 200_001)  # the far bump is near 140
    values = np.asarray(predict(found, problem, x))
    assert_allclose([np.trapezoid(values * x**j, x) for j in (2, 3, 4)], [1, 0.05, 4], rtol=1e-7)


def test_the_density_is_zero_outside_and_far_away():
    found = solve(problem := density_problem(4, [1, 2, 6, 24], support=HALF))
    x = [[-np.inf, -1, 0], [1, 1e30, np.inf]]
    assert_allclose(predict(found, problem, x), [[0, 0, 1], [1 / np.e, 0, 0]], atol=1e-9)
    assert_allclose(cdf(found, problem, x), [[0, 0, 0], [1 - 1 / np.e, 1, 1]], atol=1e-9)


@pytest.mark.parametrize("name", ["gamma", "arcsine", "spike"])
def test_draws_follow_the_density(name, either_x64):
    truth, features, moments, support = KNOWN[name]
    found = solve(problem := density_problem(features, moments, support=support))
    draws = jaxent.sample(jax.random.key(0), found, problem, 100_000)
    assert stats.kstest(np.asarray(draws, float), truth.cdf).pvalue > 1e-3


def test_a_sweep_is_right_or_says_that_it_failed(either_x64):
    @jax.jit
    @jax.vmap
    def fit(moments):
        found = solve(problem := density_problem(with_log, moments, support=HALF))
        return found.ok, predict(found, problem, 0.5), cdf(found, problem, 0.5)

    cases = [gamma(3, 2), gamma(0.5, 1), gamma(2, 100), gamma(5000, 1)]
    ok, values, shares = fit(jnp.array([case[2] for case in cases]))
    assert list(ok) == [True, True, True, False] and np.isnan([values[3], shares[3]]).all()
    assert_allclose(values[:3], [case[0].pdf(0.5) for case in cases[:3]], rtol=1e-4)
    assert_allclose(shares[:3], [case[0].cdf(0.5) for case in cases[:3]], atol=1e-5)


@pytest.mark.slow
def test_a_sweep_over_powers(either_x64):
    moments = np.array(
        [[0, 1, 0, 2], [0, 1e-4, 0, 3e-8], [0, 1, 0.5, 3], [0, 1, 0, 4], [1, 0, 0, 1]]
    )
    build = functools.partial(density_problem, 4, support=LINE)
    found = jax.jit(jax.vmap(lambda m: solve(build(m))))(moments)
    assert list(found.status[:3]) == [Status.CONVERGED] * 3 and not found.ok[3:].any()
    assert_allclose(found.divergence[:3], [solve(build(m)).divergence for m in moments[:3]], 1e-5)


@pytest.mark.parametrize("features", [2, pytest.param(quadratic, marks=pytest.mark.slow)])
@pytest.mark.parametrize("outer", [jax.jit, pytest.param(lambda f: f, marks=pytest.mark.slow)])
def test_derivatives_over_the_moments(features, outer, either_x64):
    def fitted(moments):
        found = solve(problem := density_problem(features, moments, support=LINE))
        values = predict(found, problem, 0.5), cdf(found, problem, 0.5), -found.divergence
        return jnp.r_[*values, found.weights]

    def known(moments):
        mean, normal = moments[0], jax.scipy.stats.norm
        sd = jnp.sqrt(moments[1] - mean**2)
        values = normal.pdf(0.5, mean, sd), normal.cdf(0.5, mean, sd), jnp.log(sd)
        return jnp.r_[*values, mean / sd**2, -0.5 / sd**2]

    moments = jnp.array([1.0, 5.0])
    assert_allclose(outer(jax.jacrev(fitted))(moments), jax.jacrev(known)(moments), atol=1e-5)


@pytest.mark.parametrize("axes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_normal_density_in_a_box(axes):
    rng, names = np.random.default_rng(0), list("abc")[:axes]
    points = rng.normal(size=(999, axes)) + rng.normal(size=(999, 1)) + [5, -300, 0][:axes]
    frame, truth = (
        pd.DataFrame(points, columns=names),
        stats.multivariate_normal(points.mean(0), np.cov(points.T, ddof=0)),
    )

    def features(x):
        return jnp.r_[x, jnp.outer(x, x)[np.triu_indices(axes)]]

    found = solve(problem := density_problem(features, samples=frame, support=[LINE] * axes))
    assert_allclose(
        predict(found, problem, frame[names[::-1]][:5]), truth.pdf(points[:5]), rtol=1e-6
    )
    assert_allclose(cdf(found, problem, points[:5]), truth.cdf(points[:5]), atol=1e-4)
    assert_allclose(found.details.entropy, truth.entropy(), atol=1e-7)
    draws = np.asarray(jaxent.sample(jax.random.key(0), found, problem, 40_000))
    assert_allclose(np.cov(draws.T), truth.cov, atol=0.06)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (2, {"targets": [0, 1], "support": (1, 0)}, "low < high"),
        (2, {"targets": [1, 0, 1], "support": LINE}, r"shape \(3,\)"),
        (2, {"support": LINE}, "targets or samples"),
        (0, {"targets": [], "support": LINE}, "number of powers"),
        (2, {"targets": [0, 1], "support": [UNIT, UNIT]}, "must be a function"),
        (2, {"samples": [0.5, 1.5], "support": UNIT}, "1.5 is outside the support"),
        (2, {"samples": [0.5, np.nan], "support": UNIT}, "must be finite"),
        (with_log, {"samples": [0.0, 1.5], "support": HALF}, r"samples\[0\] has a feature"),
        (with_log, {"targets": [1, 0], "support": LINE}, "NaN at -"),
        (1, {"targets": [0], "support": LINE, "prior": lambda x: -x * x}, "not a log"),
        (1, {"targets": [0], "support": LINE, "prior": lambda x: 0 * x}, "prior is zero"),
    ],
)
def test_bad_input_is_refused(features, options, message):
    with pytest.raises(ValueError, match=message):
        density_problem(features, **options)


@pytest.mark.parametrize(
    ("order", "moments"), [(2, [0, 400]), (1, [37]), (1, [40]), (4, [0, 1, 0, 4])]
)
def test_a_prior_that_underflows_is_no_end_of_the_support(order, moments):
    normal = jax.scipy.stats.norm
    with pytest.raises(jaxent.SolveError, match="underflowed"):
        solve(density_problem(order, moments, support=LINE, prior=normal.pdf))
    problem = density_problem(order, moments, support=LINE, prior=jaxent.Logits(normal.logpdf))
    if order == 4:
        assert not solve(problem, throw=False).ok
    else:
        expected = stats.norm(0, 20 if order == 2 else 1).entropy()
        assert_allclose(solve(problem).details.entropy, expected)


@pytest.mark.slow
def test_a_spike_in_a_traced_prior_is_not_missed():
    def fit(centre):
        def prior(x):
            return 1 + 1e3 * jnp.exp(-0.5 * ((x - centre) / 1e-4) ** 2)

        return solve(density_problem(1, [0.5], support=UNIT, prior=prior))

    centres = np.array([0.613, 0.8311])
    found = jax.jit(jax.vmap(fit))(centres)
    expected = np.where(found.ok, [fit(centre).divergence for centre in centres], np.nan)
    assert_allclose(found.divergence, expected, atol=1e-6)


def test_float32_cannot_hide_behind_a_function():
    with jax.enable_x64(False):
        problem = density_problem(quadratic, samples=SAMPLES + 1e4, support=LINE)
        assert np.isnan(jaxent.log_likelihood(solve(problem).weights, problem))
        with pytest.raises(jaxent.SolveError, match="emptied"):
            solve(density_problem(quadratic, np.float32([300, 90000.09]), support=LINE))


def test_features_written_with_math():
    truth, _, moments, support = beta(2, 3)
    problem = density_problem(lambda x: [math.log(x), math.log(1 - x)], moments, support=support)
    assert_allclose(predict(solve(problem), problem, 0.3), truth.pdf(0.3), rtol=1e-7)


@pytest.mark.slow
def test_a_box_with_unscaled_axes():
    def features(x):
        return jnp.r_[x, x * x, x[0] * x[1]]

    mean, sd = np.array([40, 5e4]), np.array([10, 2e4])
    moments = np.r_[mean, mean**2 + sd**2, mean.prod() + 0.6 * sd.prod()]
    found = solve(density_problem(features, moments, support=[LINE] * 2))
    assert_allclose(found.details.entropy, np.log(2 * np.pi * np.e * sd.prod() * 0.8))


@pytest.mark.slow
def test_a_traced_fit_reaches_as_far_as_its_log_prior():
    def fit(mean):
        prior = jaxent.Logits(jax.scipy.stats.norm.logpdf)
        found = solve(density_problem(lambda x: x, mean, support=LINE, prior=prior, resolution=4))
        return found.weights[0]

    means = np.array([3.0, 43.0, 60.0])
    assert_allclose(jax.jit(jax.vmap(fit))(means), means, rtol=1e-8)
    with jax.enable_x64(False):  # where scores of 2,000 have too few digits
        assert_allclose(jax.jit(jax.vmap(fit))(means), [3, np.nan, np.nan], rtol=1e-5)
