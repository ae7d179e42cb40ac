"""A status can be trusted: it agrees with a linear program, and success means right moments."""

import itertools

import jax
import numpy as np
import pytest
from cases import further
from scipy.optimize import linprog
from scipy.special import softmax

import jaxent
from jaxent import Status

OUTCOMES, FEATURES = 16, 5


def random_problem(rng, bounded):
    """Interior, on a face or infeasible. Short binary fractions make a face exact."""
    features = (
        rng.integers(*[(0, 2), (-3, 4), (-40, 41)][rng.integers(3)], (OUTCOMES, FEATURES)) / 1.0
    )
    if rng.random() < 0.3:
        features[:, -1] = features[:, 0] - 2 * features[:, 1]
    prior = rng.lognormal(0, 2, OUTCOMES) * (rng.random(OUTCOMES) < 0.9)
    kind = rng.integers(3)
    scores = np.where(prior > 0, features @ rng.integers(-1, 2, FEATURES), -np.inf)
    support = scores == scores.max() if kind == 1 else prior > 0
    targets = rng.multinomial(64, support / support.sum()) / 64 @ features
    if kind == 2:
        targets += rng.integers(-8, 9, FEATURES) * np.abs(features).max() / 2 ** rng.integers(2, 7)
    below, above = rng.choice([0, 0, 0.125, np.inf] if bounded else [0], (2, FEATURES))
    return features, prior, targets - below, targets + above


def status_by_linear_program(features, prior, lower, upper):
    """Maximise the smallest probability."""
    f = features[prior > 0].T
    n = f.shape[1]
    rows, limits = np.vstack([f, -f, -np.eye(n)]), np.r_[upper, -lower, np.zeros(n)]
    rows = np.column_stack([rows, np.r_[np.zeros(2 * len(f)), np.ones(n)]])
    finite = np.isfinite(limits)
    result = linprog(
        np.r_[np.zeros(n), -1], rows[finite], limits[finite], [np.r_[np.ones(n), 0]], [1]
    )
    if result.status == 2:
        return Status.INFEASIBLE
    return Status.CONVERGED if -result.fun > 1e-9 else Status.BOUNDARY


@pytest.mark.parametrize(
    ("bounded", "x64"), [(False, False), (True, True), further(False, True), further(True, False)]
)
def test_statuses_agree_with_a_linear_program(bounded, x64):
    rng = np.random.default_rng(int(bounded))
    problems = [random_problem(rng, bounded) for _ in range(500)]
    expected = np.array([status_by_linear_program(*problem) for problem in problems])
    assert np.bincount(expected).min() > 25
    features, prior, lower, upper = map(np.array, zip(*problems, strict=True))
    # Units and offsets must not matter.
    scale = 2.0 ** rng.integers(-12, 13, lower.shape)
    offset = rng.choice([0, 0, 256], lower.shape)
    arguments = (
        (features + offset[:, None]) * scale[:, None],
        prior,
        (lower + offset) * scale,
        (upper + offset) * scale,
    )

    def status(features, prior, lower, upper):
        targets = jaxent.between(lower, upper) if bounded else lower
        return jaxent.solve(jaxent.moment_problem(features, targets, prior=prior)).status

    with jax.enable_x64(x64):
        found = np.asarray(jax.jit(jax.vmap(status))(*arguments))
    wrong = [
        (i, Status(expected[i]).name, Status(found[i]).name)
        for i in np.flatnonzero(found != expected)
    ]
    assert len(wrong) <= 0.01 * len(problems), wrong
    assert not np.any((found == Status.INFEASIBLE) & (expected != Status.INFEASIBLE)), wrong
    assert not np.any((found <= Status.BOUNDARY) & (expected == Status.INFEASIBLE)), wrong


def densities(rng):
    width = rng.choice([3, 10, 30, 100])
    x = np.linspace(-width, width, 512) + rng.choice([0, 0, 5])
    centres, scales = rng.normal(0, 1, 2), rng.uniform(0.5, 1.5, 2)
    probs = softmax(-(((x - centres[0]) / scales[0]) ** 2) / 2) + softmax(
        -(((x - centres[1]) / scales[1]) ** 4)
    )
    return np.vander(x, 7, increasing=True)[:, 1:] * (
        np.arange(6) < rng.choice([2, 4, 6])
    ), probs / 2


def polynomials(rng):
    x = rng.uniform(0, rng.choice([1, 10, 1000]), 512) + rng.choice([0, 0, 1, 100])
    powers = np.vander(x, 7, increasing=True)[:, 1:] * (np.arange(6) < rng.integers(2, 7))
    return powers, softmax(
        rng.uniform(0, 4) * np.sin(rng.uniform(1, 9) * (x - x.min()) / np.ptp(x))
    )


def ising(rng):
    spins = np.array(list(itertools.product([-1.0, 1.0], repeat=8)))
    i, j = np.triu_indices(8, 1)
    features = np.hstack([spins, spins[:, i] * spins[:, j]])
    return features, softmax(features @ rng.normal(0, rng.choice([0.1, 0.5, 1.5]), 36))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", [densities, polynomials, ising])
@pytest.mark.slow
def test_success_means_that_the_moments_are_right(family, dtype):
    rng = np.random.default_rng(0)
    features, truth = map(np.array, zip(*(family(rng) for _ in range(60)), strict=True))
    features = features.astype(dtype)
    exact = features.astype(np.float64)
    targets = np.einsum("mn,mnk->mk", truth, exact)
    spread = np.sqrt(np.einsum("mn,mnk->mk", truth, (exact - targets[:, None]) ** 2))
    with jax.enable_x64(dtype == np.float64):
        fit = jax.jit(lambda f, b: jaxent.solve(jaxent.moment_problem(f, b), throw=False))
        solutions = [
            jax.device_get(fit(f, b.astype(dtype))) for f, b in zip(features, targets, strict=True)
        ]
    statuses = np.array([solution.status for solution in solutions])
    achieved = np.einsum("mn,mnk->mk", [s.probs.astype(np.float64) for s in solutions], exact)
    allowed = (1e-7 if dtype == np.float64 else 1e-3) * spread + 64 * np.finfo(dtype).eps * np.abs(
        targets
    )
    solved = statuses <= Status.BOUNDARY
    assert np.all(np.abs(achieved - targets)[solved] <= allowed[solved])
    assert not np.any(statuses == Status.INFEASIBLE)
    assert solved.mean() >= (1 if dtype == np.float64 else 0.5)


@pytest.mark.parametrize("case", ["overlapping", "separable", "absent", "absent with l2", "hidden"])
def test_faces_are_found_without_a_hessian(case):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(6000, 30)), rng.normal(size=(30, 4))
    y = np.argmax(0.3 * X @ weights + rng.gumbel(size=(6000, 4)) * (case != "separable"), 1)
    if case == "hidden":  # class 2 never occurs where this column is zero
        X[:, 0] = (rng.random(6000) > 0.05) | (y == 2)
    y = y % 3 if case.startswith("absent") else y
    problem = jaxent.classification_problem(X, y, n_classes=4, l2=1e-3 * ("l2" in case))
    expected = Status.CONVERGED if case == "overlapping" else Status.BOUNDARY
    assert jaxent.solve(problem, throw=False).status == expected


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_choices_that_leave_ties_on_a_face_are_a_boundary(dtype):
    """Everyone takes a candidate with the largest first feature, and several may have it."""
    for seed in range(60):
        rng = np.random.default_rng(seed)
        features = rng.integers(3, size=(15, 3, 3)).astype(dtype)
        chosen = (features[..., 0] + rng.random((15, 3))).argmax(1)
        solution = jaxent.solve(jaxent.conditional_problem(features, chosen), throw=False)
        assert solution.status == Status.BOUNDARY, seed


@pytest.mark.parametrize("dtype", [np.float64, further(np.float32)])
@pytest.mark.parametrize(("mean", "steps"), [(4.5, 1), (5.9, 3), (6.0, 8), (7.0, 1)])
def test_rough_passes_cost_none_of_a_few_steps(dtype, mean, steps):
    def fit(mean, **options):
        die = jaxent.moment_problem(np.arange(1, 7, dtype=dtype), mean)
        return jaxent.solve(die, max_steps=steps, throw=False, **options)

    expected = fit(mean, solver=jaxent.Newton("autodiff"))
    for solution in (fit(mean), jax.vmap(fit)(np.array([mean]))):
        assert solution.status == expected.status
        if mean <= 6:  # the last iterate of an infeasible problem means nothing
            np.testing.assert_allclose(np.ravel(solution.probs), expected.probs, atol=1e-5)
