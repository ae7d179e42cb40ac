"""Standard errors, fit statistics and summaries, against statsmodels and the textbook."""

from html.parser import HTMLParser

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import jaxent

N = 60
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)) * [1, 1e3, 1e-2] + [0, 5e3, 1]
# The square is left out of the model, so that the sandwich differs from the classical errors.
Y = (rng.random(N) < expit(X[:, 0] + X[:, 0] ** 2 - 1)).astype(int)
FREQUENCIES = rng.integers(0, 4, N)
KINDS = {"classical": "nonrobust", "sandwich": "HC0"}


def logit(X=X, y=Y, sample_weight=None, **options):
    sample_weight = np.ones(N) if sample_weight is None else sample_weight
    problem = jaxent.classification_problem(
        X, y, reference_class=0, sample_weight=sample_weight, **options
    )
    return jaxent.solve(problem).weights, problem


def statsmodels_logit(X=X, y=Y, kind="classical"):
    return sm.Logit(y, np.c_[X, np.ones(len(X))]).fit(cov_type=KINDS[kind], disp=False, tol=1e-13)


@pytest.mark.parametrize("kind", KINDS)
def test_covariance_with_sample_weights_as_frequencies(kind):
    expected = statsmodels_logit(X.repeat(FREQUENCIES, 0), Y.repeat(FREQUENCIES), kind)
    fit = logit(sample_weight=FREQUENCIES)
    covariance = jaxent.weight_covariance(*fit, kind=kind)
    np.testing.assert_allclose(covariance, expected.cov_params(), rtol=1e-7)
    errors = jaxent.standard_errors(*fit, kind=kind)
    np.testing.assert_allclose(errors, expected.bse[:, None], rtol=1e-8)


def test_fit_statistics_with_sample_weights_as_frequencies():
    expected = statsmodels_logit(X.repeat(FREQUENCIES, 0), Y.repeat(FREQUENCIES))
    found = jaxent.fit_statistics(*logit(sample_weight=FREQUENCIES))
    np.testing.assert_allclose(
        [found.log_likelihood, found.aic, found.bic, found.g_squared],
        [expected.llf, expected.aic, expected.bic, -2 * expected.llf],
        rtol=1e-11,
    )
    assert (found.n_parameters, found.n_observations) == (4, FREQUENCIES.sum())
    assert f"{expected.aic:.8g}" in repr(found)


@pytest.mark.parametrize("kind", KINDS)
def test_counts_are_as_many_observations(kind):
    counts = np.random.default_rng(1).integers(0, 4, (N, 2))
    labels = np.tile([0, 1], N).repeat(counts.ravel())
    expected = statsmodels_logit(X.repeat(counts.sum(1), 0), labels, kind)
    errors = jaxent.standard_errors(*logit(y=counts), kind=kind)
    np.testing.assert_allclose(errors[:, 0], expected.bse, rtol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_redundant_weights_get_no_finite_error_and_spoil_no_other(kind):
    fit = logit(np.c_[X[:, :2], -3 * X[:, 1]])
    errors, expected = jaxent.standard_errors(*fit, kind=kind), statsmodels_logit(X[:, :2], Y, kind)
    np.testing.assert_allclose(
        errors[:, 0], [expected.bse[0], np.inf, np.inf, expected.bse[2]], rtol=1e-8
    )
    assert jaxent.fit_statistics(*fit).aic == pytest.approx(expected.aic, rel=1e-11)


def test_a_diverging_weight_gets_no_finite_error():
    certain = (Y == 1) & (np.arange(N) < 15)
    with pytest.warns(jaxent.BoundaryWarning):
        fit = logit(np.c_[X[:, :2], certain])
    rest = statsmodels_logit(X[~certain, :2], Y[~certain]).bse
    errors = jaxent.standard_errors(*fit)[:, 0]
    np.testing.assert_allclose(errors, [*rest[:2], np.inf, rest[2]], rtol=1e-7)


def test_without_a_reference_class_no_weight_is_identified():
    problem = jaxent.classification_problem(X, Y)
    weights = logit()[0] * np.array([-0.5, 0.5])
    assert np.isposinf(jaxent.standard_errors(weights, problem)).all()


def test_a_ridge_adds_to_the_hessian():
    l2 = np.array([0.3, 0.0, 0.01])
    weights, problem = logit(l2=l2)
    design = np.c_[X, np.ones(N)]
    p = expit(design @ weights[:, 0])
    information = design.T * (p * (1 - p)) @ design
    expected = np.linalg.inv(information + N * np.diag([*l2, 0]))
    np.testing.assert_allclose(jaxent.weight_covariance(weights, problem), expected, rtol=1e-7)
    effective = jaxent.fit_statistics(weights, problem).n_parameters
    assert effective == pytest.approx(np.trace(expected @ information), rel=1e-8)


def test_standard_errors_under_vmap():
    weights, problem = logit()
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), (weights, problem))
    errors = jax.vmap(jaxent.standard_errors)(*stacked)[..., 0]
    np.testing.assert_allclose(errors, [statsmodels_logit().bse] * 2, rtol=1e-8)


def jit_of_vmap(f):
    return lambda w: jax.jit(jax.vmap(jax.jit(f)))(w[None])[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [jax.jit, jit_of_vmap])
def test_traced_errors_keep_their_digits_with_x64_off(kind, transform):
    year = 2000.0 + np.arange(N) % 20
    features = np.c_[year, year**2]
    with jax.enable_x64(False):
        weights, problem = logit(features)
        errors = transform(lambda w: jaxent.standard_errors(w, problem, kind=kind))(weights)
        eager = jaxent.standard_errors(weights, problem, kind=kind)
    assert errors.dtype == np.float32 and np.isfinite(errors).all()
    np.testing.assert_allclose(errors, eager, rtol=1e-5)


@pytest.mark.usefixtures("either_x64")
def test_errors_have_derivatives():
    def error(counts):
        problem = jaxent.moment_problem([0, 1], counts=counts)
        return jaxent.standard_errors(jaxent.solve(problem).weights, problem)[0]

    counts = np.array([2.0, 8.0])
    expected = -(counts**-2) / 2 / np.sqrt((1 / counts).sum())
    np.testing.assert_allclose(jax.jit(jax.grad(error))(counts), expected, rtol=1e-4)


@pytest.mark.usefixtures("either_x64")
@pytest.mark.parametrize("scale", [1, 1e8])
def test_vanishing_outcomes_are_no_degrees_of_freedom(scale):
    counts = scale * np.array([[10, 5, 0], [3, 8, 0], [7, 7, 0]])
    problem = jaxent.moment_problem(jaxent.features.margins((3, 3), [0, 1]), counts=counts)
    fit = jaxent.fit_statistics(jaxent.solve(problem, throw=False).weights, problem)
    assert (fit.n_parameters, fit.degrees_of_freedom) == (3, 2)


@pytest.mark.usefixtures("either_x64")
def test_a_reweighted_mean_reads_counts_as_units_and_keeps_an_offset():
    x, y, counts = np.array([0, 1, 0, 1.0]), np.array([0, 0, 1, 1.0]), [400, 100, 200, 300]
    rows = jaxent.moment_problem(x.repeat(counts), 0.5)
    cells = jaxent.moment_problem(x, 0.5, counts=counts, prior=counts)
    weights = jaxent.solve(rows).weights
    expected = np.array(jaxent.reweighted_mean(weights, rows, y.repeat(counts))) + [1.7e9, 0]
    found = jax.jit(lambda w: jaxent.reweighted_mean(w, cells, y + 1.7e9))(weights)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


UNITS = rng.normal(size=(N, 3))
DESIGN_WEIGHTS = rng.uniform(1, 3, N)
HOSTILE = ["<script>alert(1)</script>", "a &amp; b", "$5 to $9"]


def reweighting():
    """An equality, a bound that binds and a bound that does not."""
    targets = [0.2, jaxent.at_least(0.5), jaxent.between(-2, 2)]
    frame = pd.DataFrame(UNITS, columns=HOSTILE)
    problem = jaxent.moment_problem(frame, targets, prior=DESIGN_WEIGHTS)
    return jaxent.solve(problem), problem


def test_a_reweighted_mean_has_the_error_of_a_regression_estimator():
    solution, problem = reweighting()
    values, probs = UNITS @ [2, -1, 3] + np.sin(np.arange(N)), np.asarray(solution.probs)
    binding = np.c_[np.ones(N), UNITS[:, :2] - [0.2, 0.5]]
    expected = sm.WLS(values, binding, probs).fit(cov_type="HC0")
    mean, error = jaxent.reweighted_mean(solution.weights, problem, values)
    assert mean == pytest.approx(probs @ values, rel=1e-12)
    assert error == pytest.approx(expected.bse[0], rel=1e-8)


def test_a_balanced_feature_s_mean_has_no_error():
    solution, problem = reweighting()
    found = jaxent.reweighted_mean(solution.weights, problem, UNITS[:, 0])
    assert found == pytest.approx((0.2, 0), abs=1e-10)


def test_effective_sample_size():
    found = jaxent.effective_sample_size([[1, 1, 1, 1], [3e200, 1e200, 0, 0], [0, 0, 1e-200, 0]])
    np.testing.assert_allclose(found, [4, 1.6, 1])


def test_errors_from_targets_need_a_sample_size_and_skip_slack_bounds():
    solution, problem = reweighting()
    with pytest.raises(ValueError, match="n_observations"):
        jaxent.standard_errors(solution.weights, problem)
    covariance = np.cov(UNITS[:, :2].T, aweights=solution.probs, bias=True)
    expected = np.sqrt(np.diag(np.linalg.inv(500 * covariance)))
    errors = jaxent.standard_errors(solution.weights, problem, n_observations=500)
    np.testing.assert_allclose(errors, [*expected, np.nan], rtol=1e-9)


def test_inference_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="sandwich"):
        jaxent.standard_errors(*logit(), kind="robust")
    wide = jaxent.moment_problem(np.ones((2, 5000)), counts=[1, 2])
    with pytest.raises(ValueError, match="5000"):
        jaxent.standard_errors(np.zeros(5000), wide)


def test_a_summary_of_a_reweighting():
    solution, problem = reweighting()
    summary = jaxent.summary(solution, problem)
    table = pd.DataFrame(summary.columns).set_index("feature")
    assert table.index.tolist() == HOSTILE
    assert table["binds"].tolist() == [True, True, False]
    np.testing.assert_allclose(table[["lower", "upper"]], [[0.2, 0.2], [0.5, np.inf], [-2, 2]])
    np.testing.assert_allclose(table["moment"], solution.probs @ UNITS, rtol=1e-10)
    np.testing.assert_array_equal(table["weight"], solution.weights)
    rows = str(summary).splitlines()[2:]
    for row, name, target in zip(rows, HOSTILE, ["0.2", "≥ 0.5", "[-2, 2]"], strict=True):
        assert row.strip().removeprefix(name).strip().startswith(target)


@pytest.mark.parametrize("kind", KINDS)
def test_a_summary_of_a_classifier(kind):
    _, problem = logit()
    columns = jaxent.summary(jaxent.solve(problem), problem, kind=kind).columns
    expected = statsmodels_logit(kind=kind)
    assert columns["feature"].tolist() == ["x0:1", "x1:1", "x2:1", "intercept:1"]
    np.testing.assert_allclose(columns["lower"], Y @ np.c_[X, np.ones(N)] / N, rtol=1e-12)
    np.testing.assert_allclose(columns["weight"], expected.params, rtol=1e-8)
    np.testing.assert_allclose(columns["standard_error"], expected.bse, rtol=1e-8)


def test_feature_names_in_html_stay_text():
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(jaxent.summary(*reweighting())._repr_html_())
    assert "table" in tags and "script" not in tags
    assert all(name in "".join(texts) for name in HOSTILE)
    assert max(text.count("$") for text in texts) == 1, "Jupyter would typeset a name"
