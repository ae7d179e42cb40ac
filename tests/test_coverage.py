"""Each kind of standard error against simulation: its 95% interval covers 95% of the time."""

import ast
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import each
from scipy.special import expit, softmax

import jaxent
from jaxent import moment_problem as moment

DRAWS = 1000


def assert_covers(estimates, errors, truth):
    """Within four Monte Carlo errors, in the rate of coverage and in the size of the errors."""
    z = (np.asarray(estimates) - truth) / np.asarray(errors)
    rate, spread = np.mean(np.abs(z) < 1.96, 0), np.sqrt(np.mean(z**2, 0))
    assert np.all(np.abs(rate - 0.95) < 4 * np.sqrt(0.95 * 0.05 / len(z))), rate
    assert np.all(np.abs(spread - 1) < 4 / np.sqrt(2 * len(z))), spread


def fits(build, *samples, **options):
    def fit(*sample):
        problem = build(*sample)
        weights = jaxent.solve(problem).weights
        return weights, jaxent.standard_errors(weights, problem, **options)

    return jax.jit(jax.vmap(fit))(*samples)


@pytest.mark.usefixtures("either_x64")
@pytest.mark.slow
def test_classical_errors_on_a_grid_that_is_mostly_unobserved():
    x = np.linspace(-6, 6, 4001)
    features, truth = np.c_[x, x * x], np.array([0.3, -0.5])
    counts = np.random.default_rng(0).multinomial(500, softmax(features @ truth), DRAWS)
    assert_covers(*fits(lambda counts: moment(features, counts=counts), counts), truth)


@pytest.mark.slow
def test_classical_errors_from_targets_and_a_sample_size():
    x = np.arange(1.0, 7)
    means = np.random.default_rng(1).choice(x, (DRAWS, 300), p=softmax(0.4 * x)).mean(1)
    assert_covers(*fits(lambda mean: moment(x, mean), means, n_observations=300), 0.4)


@pytest.mark.slow
def test_classical_errors_with_a_ridge_cover_weights_drawn_from_its_prior():
    rng, x = np.random.default_rng(2), np.arange(3.0)
    truth = rng.normal(0, 0.1, (DRAWS, 1))
    counts = rng.multinomial(150, softmax(truth * x, 1))
    assert_covers(*fits(lambda c: moment(x, counts=c, l2=1 / (150 * 0.1**2)), counts), truth)


@pytest.mark.slow
def test_classical_errors_of_a_long_table():
    rng, truth = np.random.default_rng(3), np.array([0.8, -0.4])
    ids = rng.permutation(np.repeat(np.arange(400), rng.integers(2, 5, 400)))
    X = rng.normal(size=(len(ids), 2))
    utility = pd.DataFrame((X @ truth)[:, None] + rng.gumbel(size=(len(ids), DRAWS)))
    chosen = (utility == utility.groupby(ids).transform("max")).to_numpy().T
    assert_covers(*fits(lambda c: jaxent.conditional_problem(X, c, groups=ids), chosen), truth)


@each("penalty", {"none": {}, "l2": {"l2": 1.0}, "l1": {"l1": 0.15}}, ["l2"])
def test_sandwich_errors_of_a_wrong_model(penalty):
    """The truth is then the fit to the whole population."""
    x = np.arange(-2.0, 3)
    positive = expit(x + x**2 / 2 - 1)
    population = np.c_[1 - positive, positive] / len(x)

    def build(counts):
        return jaxent.classification_problem(x, counts, reference_class=0, **penalty)

    counts = np.random.default_rng(4).multinomial(2000, population.ravel(), DRAWS)
    truth = jaxent.solve(build(population)).weights
    assert_covers(*fits(build, counts.reshape(DRAWS, -1, 2), kind="sandwich"), truth)


@pytest.mark.slow
def test_sandwich_errors_where_a_ridge_leaves_the_scores_far_from_zero():
    def build(counts):
        return moment([0, 1], counts=counts, l2=1.0)

    counts = np.random.default_rng(5).multinomial(2000, [0.1, 0.9], DRAWS)
    truth = jaxent.solve(build([1, 9])).weights
    assert_covers(*fits(build, counts, kind="sandwich"), truth)


def test_the_error_of_a_reweighted_mean():
    def estimate(x, y):
        problem = moment(x, [0.3, -0.2])
        return jaxent.reweighted_mean(jaxent.solve(problem).weights, problem, y)

    rng = np.random.default_rng(6)
    x = rng.normal(size=(DRAWS, 1000, 2))
    y = 3 * x[..., 0] + x[..., 1] ** 2 + rng.normal(size=x.shape[:2])
    assert_covers(*jax.jit(jax.vmap(estimate))(x, y), 3 * 0.3 + 1 + 0.2**2)


@pytest.mark.slow
def test_the_error_of_the_notebook_s_treatment_effect():
    notebook = json.loads(
        (Path(__file__).parents[1] / "notebooks/6_reweighting.ipynb").read_bytes()
    )
    cells = ("".join(cell["source"]) for cell in notebook["cells"])
    source = next(cell for cell in cells if cell.startswith("def balanced_effect"))
    scope = {"jaxent": jaxent, "np": np, "sm": sm}
    exec(ast.unparse(ast.parse(source).body[0]), scope)
    rng = np.random.default_rng(7)

    def arm(size, mean, effect):
        X = pd.DataFrame(rng.normal(mean, 1, (size, 2)), columns=["a", "b"])
        return X, 4 * X.a - X.b + effect + rng.normal(size=size)

    found = [scope["balanced_effect"](*arm(1000, 0, 0), *arm(200, 0.3, 2)) for _ in range(500)]
    assert_covers(*np.transpose(found), 2)
