"""Bounds and soft targets, and what is said when they cannot hold."""

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import softmax

import jaxent
from jaxent import Status, at_least, at_most, between, equal

N, Y, K = 3, 8, 5
KINDS = ["equal", "between", "at_least", "at_most", "off"]
FEATURES = np.random.default_rng(0).normal(size=(Y, K))
COUNTS = np.array([3.0, 9, 1, 4, 7, 2, 8, 6])
MEANS = COUNTS @ FEATURES / COUNTS.sum()
mixtures = st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), min_size=K, max_size=K)


def mixed_bounds(rng, attained, mixture):
    """Bounds of the given kinds. The hard ones hold at `attained`; soft ones may be far off."""
    kinds, soft = map(np.array, zip(*mixture, strict=True))
    centre = attained + soft * rng.normal(size=len(kinds))
    below, above = rng.uniform(0, 0.1, (2, len(kinds))) * (kinds != "equal")
    lower = np.where(np.isin(kinds, ["at_most", "off"]), -np.inf, centre - below)
    upper = np.where(np.isin(kinds, ["at_least", "off"]), np.inf, centre + above)
    return lower, upper, soft * rng.uniform(0.05, 2, len(kinds))


def assert_solves_the_primal(solution, features, shares, prior, lower, upper, variance):
    probs, slack = cp.Variable(prior.shape), cp.Variable(len(lower))
    means = sum(share * (probs[x] @ features[x]) for x, share in enumerate(shares))
    relaxed = means + cp.multiply(np.sqrt(variance), slack)
    rules = [cp.sum(probs, axis=1) == 1]
    for j, (low, high) in enumerate(zip(lower, upper, strict=True)):
        if low == high:
            rules.append(relaxed[j] == low)
        else:
            rules += [relaxed[j] >= low] if low > -np.inf else []
            rules += [relaxed[j] <= high] if high < np.inf else []
    cost = shares @ cp.sum(cp.rel_entr(probs, prior), axis=1) + cp.sum_squares(slack) / 2
    best = cp.Problem(cp.Minimize(cost), rules).solve(cp.CLARABEL)
    assert solution.status == Status.CONVERGED
    # Clarabel's objective is good to about 1e-8, and so its minimiser to about 1e-4.
    assert solution.dual == pytest.approx(best, abs=1e-6)
    np.testing.assert_allclose(np.reshape(solution.probs, prior.shape), probs.value, atol=2e-4)

    weights = np.ravel(solution.weights)
    reached = np.ravel(solution.moments) + variance * weights
    np.testing.assert_allclose(reached[weights > 0], lower[weights > 0], atol=1e-9)
    np.testing.assert_allclose(reached[weights < 0], upper[weights < 0], atol=1e-9)
    assert np.all((lower - 1e-9 <= reached) & (reached <= upper + 1e-9))


@given(st.integers(0, 2**32), mixtures)
def test_mixed_constraints_on_a_distribution(seed, mixture):
    rng = np.random.default_rng(seed)
    features, prior = rng.normal(size=(Y, K)), rng.uniform(0.2, 2, Y)
    bounds = mixed_bounds(rng, rng.dirichlet(np.full(Y, 2)) @ features, mixture)
    solution = jaxent.solve(jaxent.moment_problem(features, between(*bounds), prior=prior))
    assert_solves_the_primal(solution, features[None], np.ones(1), prior[None], *bounds)


@pytest.mark.parametrize("hessian", ["exact", "cg"])
@given(st.integers(0, 2**32), mixtures)
def test_mixed_constraints_on_a_conditional_model(hessian, seed, mixture):
    rng = np.random.default_rng(seed)
    features, prior = rng.normal(size=(N, Y, K)), rng.uniform(0.2, 2, (N, Y))
    features[..., -1] = features[..., 0] - features[..., 1]
    shares, witness = rng.dirichlet(np.full(N, 5)), rng.dirichlet(np.ones(Y), N)
    bounds = mixed_bounds(rng, np.einsum("x,xy,xyk->k", shares, witness, features), mixture)
    problem = jaxent.conditional_problem(
        features, targets=between(*bounds), prior=prior, sample_weight=7 * shares
    )
    solution = jaxent.solve(problem, jaxent.Newton(hessian))
    assert_solves_the_primal(solution, features, shares, prior, *bounds)


@given(st.integers(0, 2**32), mixtures)
def test_mixed_constraints_on_a_classifier(seed, mixture):
    rng = np.random.default_rng(seed)
    X, witness = rng.normal(size=(Y, 2)), rng.dirichlet(np.ones(2), Y)
    features = np.einsum("xd,yc->xydc", np.c_[X, np.ones(Y)], np.eye(2)).reshape(Y, 2, 6)
    attained = np.einsum("xy,xyk->k", witness / Y, features)
    bounds = mixed_bounds(rng, attained, [*mixture, ("equal", False)])
    targets = between(*(bound.reshape(3, 2) for bound in bounds))
    solution = jaxent.solve(jaxent.classification_problem(X, targets=targets, n_classes=2))
    assert_solves_the_primal(solution, features, np.full(Y, 1 / Y), np.ones((Y, 2)), *bounds)


def bounded(targets, features=FEATURES, **options):
    return jaxent.moment_problem(features, targets, prior=np.ones(Y), **options)


def test_a_list_mixes_kinds_feature_by_feature():
    b = MEANS
    kinds = [b[0], equal(b[1], 0.5), between(b[2] - 0.01, b[2], 0.2), at_least(b[3]), at_most(b[4])]
    lower = np.array([b[0], b[1], b[2] - 0.01, b[3], -np.inf])
    upper, variance = np.array([*b[:3], np.inf, b[4]]), np.array([0, 0.5, 0.2, 0, 0])
    solution = jaxent.solve(bounded(kinds))
    assert_solves_the_primal(
        solution, FEATURES[None], np.ones(1), np.ones((1, Y)), lower, upper, variance
    )


def test_l1_and_l2_are_a_soft_interval():
    l1, l2 = np.array([0.02, 1.0, 0.0, 0.03, 1.0]), np.array([0.0, 0.1, 0.3, 0.2, 0.0])
    solution = jaxent.solve(bounded(MEANS, l1=l1, l2=l2))
    assert_solves_the_primal(
        solution, FEATURES[None], np.ones(1), np.ones((1, Y)), MEANS - l1, MEANS + l1, l2
    )
    assert solution.weights[1] == solution.weights[4] == 0


def test_a_gaussian_prior_with_any_mean():
    mean, sigma = np.array([1.0, -2.0, 0.0, 0.5, 3.0]), 0.7
    variance = 1 / (COUNTS.sum() * sigma**2)
    weights = jaxent.solve(bounded(equal(MEANS + variance * mean, variance))).weights
    score = (COUNTS - COUNTS.sum() * softmax(FEATURES @ weights)) @ FEATURES
    np.testing.assert_allclose(score, (weights - mean) / sigma**2, atol=1e-8)


def test_an_unbounded_feature_is_switched_off_without_recompiling(compilations):
    everything = jaxent.solve(bounded(between(MEANS, MEANS)))
    compilations.clear()
    on = np.array([True, False, True, True, False])
    some = jaxent.solve(bounded(between(np.where(on, MEANS, -np.inf), np.where(on, MEANS, np.inf))))
    nothing = jaxent.solve(bounded(between(-np.inf, np.inf)))
    assert not compilations
    assert np.all(everything.weights != 0)
    np.testing.assert_array_equal(some.weights != 0, on)
    np.testing.assert_allclose(np.asarray(some.moments)[on], MEANS[on], atol=1e-10)
    np.testing.assert_allclose(nothing.probs, 1 / Y, rtol=1e-14)


def test_bounds_and_variances_can_be_swept():
    rng = np.random.default_rng(1)
    mixture = [[(rng.choice(KINDS), rng.random() < 0.3) for _ in range(K)] for _ in range(40)]
    members = [mixed_bounds(rng, MEANS, kinds) for kinds in mixture]
    sweep = jax.jit(jax.vmap(lambda *bounds: jaxent.solve(bounded(between(*bounds))).weights))
    found = sweep(*np.swapaxes(members, 0, 1))
    expected = np.array([jaxent.solve(bounded(between(*bounds))).weights for bounds in members])
    np.testing.assert_allclose(found, expected, atol=1e-8)
    np.testing.assert_array_equal(found == 0, expected == 0)


def test_a_penalty_path_is_warm_started_with_scan():
    largest = np.abs(MEANS - FEATURES.mean(0)).max()
    penalties = largest * np.geomspace(1.001, 1e-3, 30)

    def advance(weights, l1):
        solution = jaxent.solve(bounded(MEANS, l1=l1), init=weights)
        return solution.weights, solution

    _, path = jax.lax.scan(advance, np.zeros(K), penalties)
    cold = [jaxent.solve(bounded(MEANS, l1=l1)) for l1 in penalties]
    np.testing.assert_allclose(path.weights, [each.weights for each in cold], atol=1e-8)
    assert np.count_nonzero(path.weights, axis=1)[np.array([0, -1])].tolist() == [0, K]
    assert path.steps.sum() < sum(each.steps for each in cold)


@pytest.mark.slow
def test_a_lasso_too_wide_for_a_hessian():
    rng = np.random.default_rng(2)
    X = scipy.sparse.random_array((1000, 20_000), density=0.002, rng=rng, format="csr")
    y, l1 = rng.integers(0, 3, 1000), 1e-3
    solution = jaxent.solve(jaxent.classification_problem(X, y, l1=l1))
    slopes, intercept = np.split(np.asarray(solution.weights), [-1])
    residuals = (np.eye(3)[y] - softmax(X @ slopes + intercept, axis=1)) / len(y)
    scores, active = X.T @ residuals, slopes != 0
    assert 0 < active.mean() < 0.1
    np.testing.assert_allclose(scores[active], l1 * np.sign(slopes[active]), rtol=1e-6)
    assert np.abs(scores).max() <= l1 * (1 + 1e-6)
    np.testing.assert_allclose(residuals.sum(0), 0, atol=1e-10)


NAMES = ["age", "height", "income", "rent", "savings"]


def named(targets, features=FEATURES):
    return bounded(targets, jaxent.features.dense(features, names=NAMES))


def mentioned(message):
    return [name for name in NAMES if name in str(message)]


def is_feasible(lower, upper, kept):
    rows = np.vstack([FEATURES.T[kept], -FEATURES.T[kept]])
    limits = np.r_[upper[kept], -lower[kept]]
    return linprog(np.zeros(Y), rows, limits, np.ones((1, Y)), [1]).success


def test_one_target_out_of_reach_is_named_with_its_range():
    targets = MEANS + 50 * np.eye(K)[2]
    problem = named(between(targets, targets))
    with pytest.raises(jaxent.SolveError, match="infeasible") as raised:
        jaxent.solve(problem)
    diagnosis = jaxent.diagnose(raised.value.solution, problem)
    low, high = FEATURES[:, 2].min(), FEATURES[:, 2].max()
    assert mentioned(raised.value) == ["income"]
    assert diagnosis.conflict == (2,)
    assert diagnosis.attainable == pytest.approx((low, high))
    assert f"[{low:.12g}, {high:.12g}]" in str(raised.value)


@pytest.mark.parametrize("seed", range(12))
def test_a_conflict_is_real_and_no_part_of_it_is(seed):
    rng = np.random.default_rng(seed)
    lower = upper = MEANS
    while is_feasible(lower, upper, list(range(K))):
        lower = rng.uniform(FEATURES.min(0), FEATURES.max(0))
        upper = lower + rng.choice([0, 0.2], K)
    problem = named(between(lower, upper))
    solution = jaxent.solve(problem, throw=False)
    diagnosis, u = jaxent.diagnose(solution, problem), np.asarray(solution.certificate)
    conflict = list(diagnosis.conflict)
    assert solution.status == Status.INFEASIBLE
    assert np.minimum(u * lower, u * upper).sum() > (FEATURES @ u).max()
    assert mentioned(diagnosis) == [NAMES[j] for j in conflict]
    assert not is_feasible(lower, upper, conflict)
    assert all(is_feasible(lower, upper, [i for i in conflict if i != j]) for j in conflict)


def test_a_soft_target_is_never_infeasible():
    targets = MEANS + 50 * np.eye(K)[2]
    solution = jaxent.solve(named(between(targets, targets, 100)))
    assert solution.status == Status.CONVERGED
    np.testing.assert_allclose(solution.moments + 100 * solution.weights, targets, atol=1e-8)


def test_a_boundary_says_which_outcomes_vanish_and_which_weights_diverge():
    features = FEATURES.copy()
    features[:, 3] = gone = np.isin(np.arange(Y), [1, 6])
    targets = (COUNTS * ~gone) @ features / (COUNTS * ~gone).sum()
    problem = named(between(targets, targets), features)
    with pytest.warns(jaxent.BoundaryWarning, match="1, 6 vanish") as caught:
        solution = jaxent.solve(problem)
    diagnosis = jaxent.diagnose(solution, problem)
    assert solution.status == Status.BOUNDARY
    assert mentioned(caught[0].message) == ["rent"]
    assert diagnosis.diverging == (3,)
    np.testing.assert_array_equal(diagnosis.vanishing, gone)
    np.testing.assert_allclose(solution.probs @ features, targets, atol=1e-9)
