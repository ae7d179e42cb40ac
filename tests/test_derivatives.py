"""Derivatives through `solve`, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxent
from jaxent import Status

N, Y, K = 5, 4, 4
rng = np.random.default_rng(0)
FEATURES = rng.normal(size=(9, 3))
TARGETS = rng.dirichlet(np.full(9, 3)) @ FEATURES
PRIOR = rng.uniform(0.5, 2, 9)
MASK = ~np.eye(N, Y, dtype=bool)


def along(function, point, direction, step=1e-4):
    """A fourth-order central difference of a function from pytrees to pytrees."""
    values = [
        jax.device_get(function(jax.tree.map(lambda x, d, t=t: x + t * step * d, point, direction)))
        for t in (-2, -1, 1, 2)
    ]
    return jax.tree.map(lambda a, b, c, d: (a - 8 * b + 8 * c - d) / (12 * step), *values)


def assert_close(got, expected, tolerance=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance, equal_nan=False
        ),
        got,
        expected,
    )


def like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)


def inner(a, b):
    return sum(np.vdot(x, y) for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


def results(problem, solver=None):
    solution = jaxent.solve(problem, solver or jaxent.Newton(), tol=1e-13)
    names = ("weights", "probs", "moments", "dual", "divergence")
    return {name: getattr(solution, name) for name in names}


class Fit:
    """A fit as a function of named inputs, with its derivatives compiled once."""

    def __init__(self, function, **inputs):
        def gradient(inputs, cotangent):
            return jax.vjp(function, inputs)[1](cotangent)[0]

        self.inputs, self.value = inputs, function
        self.forward = jax.jit(lambda inputs, change: jax.jvp(function, (inputs,), (change,))[1])
        self.reverse = jax.jit(gradient)
        self.second = jax.jit(
            lambda inputs, cotangent, change: jax.jvp(
                lambda inputs: gradient(inputs, cotangent), (inputs,), (change,)
            )[1]
        )

    def change_in(self, name):
        return {key: (key == name) * d for key, d in like(self.inputs, 1).items()}


def from_data(x):
    problem = jaxent.conditional_problem(
        x["features"],
        x["counts"] * MASK,
        mask=MASK,
        sample_weight=x["sample_weight"],
        prior=x["prior"],
        l2=x["l2"],
    )
    return results(problem)


def from_bounds(x):
    """At its lower bound, at its upper bound, slack, and soft and one-sided."""
    lower = jnp.where(np.arange(K) == 3, -np.inf, x["lower"])
    targets = jaxent.between(lower, x["upper"], x["variance"] * np.array([0, 0, 1, 1]))
    return results(jaxent.moment_problem(x["features"], targets, prior=jaxent.Logits(x["logits"])))


def from_labels(x):
    """Offset inputs, an intercept that only differences identify, and a lasso."""
    labels = np.arange(12) % 3
    return results(jaxent.classification_problem(x["X"], labels, l1=x["l1"], l2=x["l2"]))


def from_redundant_features(x):
    mixing = np.column_stack([np.eye(3), [1, -2, 0], np.zeros(3)])
    features, targets = x["features"] @ mixing + 1, x["targets"] @ mixing + 1
    found = results(jaxent.moment_problem(features, targets, prior=x["prior"]))
    return found | {"weights": mixing @ found["weights"]}


WIDE = rng.normal(size=(9, K))
FITS = {
    "data": Fit(
        from_data,
        features=rng.normal(size=(N, Y, K)),
        counts=rng.uniform(1, 5, (N, Y)),
        sample_weight=rng.uniform(0.5, 2, N),
        prior=rng.uniform(0.5, 2, (N, Y)),
        l2=rng.uniform(0.05, 0.2, K),
    ),
    "bounds": Fit(
        from_bounds,
        features=WIDE,
        lower=WIDE.mean(0) + [0.2, -1, -2, 0],
        upper=WIDE.mean(0) + [1, -0.2, 2, -0.8],
        variance=np.full(K, 0.5),
        logits=0.1 * rng.normal(size=9),
    ),
    "labels": Fit(from_labels, X=rng.normal(size=(12, 2)) + [0, 50], l1=0.03, l2=0.1),
    "redundant": Fit(from_redundant_features, features=FEATURES, targets=TARGETS, prior=PRIOR),
}


def test_the_examples_have_the_active_sets_that_they_claim():
    bounds, labels = (FITS[n].value(FITS[n].inputs)["weights"] for n in ("bounds", "labels"))
    assert np.sign(bounds).tolist() == [1, -1, 0, -1]
    assert 0 < np.count_nonzero(labels[:-1]) < labels[:-1].size


every_input = pytest.mark.parametrize(
    "case, name", [(case, name) for case, fit in FITS.items() for name in fit.inputs]
)


@every_input
def test_reverse_derivatives(case, name):
    fit = FITS[case]
    change, cotangent = fit.change_in(name), like(fit.value(fit.inputs), 2)
    expected = along(fit.value, fit.inputs, change)
    assert np.abs(expected["probs"]).max() > 1e-3
    assert_close(inner(fit.reverse(fit.inputs, cotangent), change), inner(cotangent, expected))


@pytest.mark.slow
@every_input
def test_forward_derivatives(case, name):
    fit = FITS[case]
    change = fit.change_in(name)
    assert_close(fit.forward(fit.inputs, change), along(fit.value, fit.inputs, change))


@pytest.mark.parametrize("case", ["data", "bounds", "redundant"])
@pytest.mark.slow
def test_second_derivatives(case):
    fit = FITS[case]
    change, cotangent = like(fit.inputs, 3), like(fit.value(fit.inputs), 2)
    expected = along(lambda inputs: fit.reverse(inputs, cotangent), fit.inputs, change)
    assert_close(fit.second(fit.inputs, cotangent, change), expected)


def distribution(targets, solver=None, **options):
    problem = jaxent.moment_problem(FEATURES, targets, prior=PRIOR)
    return jaxent.solve(problem, solver or jaxent.Newton(), **options)


def inverse_covariance(probs):
    return np.linalg.inv(np.cov(FEATURES.T, aweights=probs, bias=True))


def test_the_optimal_value_has_gradient_w_and_hessian_the_inverse_covariance():
    solution = distribution(TARGETS)
    assert_close(jax.grad(lambda b: distribution(b).dual)(TARGETS), solution.weights, 1e-9)
    curvature = jax.jit(jax.jacrev(jax.grad(lambda b: distribution(b).divergence)))(TARGETS)
    assert_close(curvature, inverse_covariance(solution.probs), 1e-8)


@pytest.mark.parametrize("solver", [jaxent.IIS(), optax.lbfgs()], ids=["iis", "lbfgs"])
@pytest.mark.slow
def test_any_solver_s_weights_move_by_the_inverse_covariance(solver):
    slopes = jax.jit(jax.jacrev(lambda b: distribution(b, solver).weights))(TARGETS)
    assert_close(slopes, inverse_covariance(distribution(TARGETS).probs), 1e-8)


@pytest.mark.slow
def test_derivatives_under_vmap():
    targets = np.random.default_rng(4).dirichlet(np.full(9, 3), 20) @ FEATURES
    slopes = jax.jit(jax.vmap(jax.jacfwd(lambda b: distribution(b).weights)))(targets)
    expected = np.array([inverse_covariance(distribution(b).probs) for b in targets])
    assert_close(slopes, expected, 1e-8)


def test_derivatives_in_float32():
    def weights(targets):
        problem = jaxent.moment_problem(FEATURES.astype(np.float32), targets, prior=PRIOR)
        return jaxent.solve(problem).weights

    expected = inverse_covariance(distribution(TARGETS).probs)
    with jax.enable_x64(False):
        slopes = jax.jit(jax.jacrev(weights))(TARGETS)
    assert slopes.dtype == np.float32
    assert_close(slopes, expected, 1e-4)


@pytest.mark.slow
def test_a_derivative_where_no_hessian_would_fit():
    """The Hessian of these 300,003 weights would take 720 GB."""
    rng = np.random.default_rng(5)
    X = scipy.sparse.random_array((200, 100_000), density=2e-4, rng=rng, format="csr")
    y, cotangent = rng.integers(0, 3, 200), rng.normal(size=(200, 3))

    @jax.jit
    @jax.value_and_grad
    def objective(x):
        problem = jaxent.classification_problem(X, y, sample_weight=x["weight"], l2=x["l2"] / 100)
        return jnp.vdot(cotangent, results(problem)["probs"])

    inputs = {"weight": rng.uniform(0.5, 2, 200), "l2": np.float64(1)}
    change = like(inputs, 6)
    expected = along(lambda x: objective(x)[0], inputs, change)
    assert_close(inner(objective(inputs)[1], change), expected)


def test_failed_members_masked_with_where_leave_the_shared_gradient_right():
    def loss(shared, members):
        def member(targets):
            problem = jaxent.moment_problem(shared["features"], targets, prior=shared["prior"])
            return jaxent.solve(problem, tol=1e-13)

        sweep = jax.vmap(member)(members)
        losses = sweep.probs[:, 0] + sweep.weights[:, 1] + sweep.dual + sweep.divergence
        return jnp.where(sweep.ok, losses, 0).sum(), sweep.status

    def loss_of_the_good_member(shared):
        problem = jaxent.moment_problem(shared["features"], TARGETS, prior=shared["prior"])
        fit = jaxent.solve(problem, tol=1e-13)
        return fit.probs[0] + fit.weights[1] + fit.dual + fit.divergence

    shared = {"features": FEATURES, "prior": PRIOR}
    members = np.stack([TARGETS + 100, TARGETS, TARGETS * np.nan, TARGETS + np.inf])
    gradient, status = jax.jit(jax.grad(loss, has_aux=True))(shared, members)
    assert status.tolist() == [Status.INFEASIBLE, Status.CONVERGED, Status.INVALID, Status.INVALID]
    change = like(shared, 7)
    assert_close(inner(gradient, change), along(loss_of_the_good_member, shared, change))
