"""First and second derivatives, against automatic differentiation of the plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxent import Logits
from jaxent import information as info


def shares(x):
    return x / x.sum()


def entropy(x):
    return -(shares(x) * jnp.log(shares(x))).sum()


def kl(p, q):
    return (shares(p) * jnp.log(shares(p) / shares(q))).sum()


def js(p, q):
    return entropy(shares(p) + shares(q)) - (entropy(p) + entropy(q)) / 2


def renyi(p, q, order):
    return jnp.log((shares(p) ** order * shares(q) ** (1 - order)).sum()) / (order - 1)


def derivatives(function):
    """The gradient and Hessian with respect to the first argument."""

    @jax.jit
    def both(x, *rest):
        hessian, gradient = jax.jacfwd(lambda x: (jax.grad(function)(x, *rest),) * 2, has_aux=True)(
            x
        )
        return gradient, hessian

    return both


def assert_derivatives(got, want, along=..., tolerance=1e-9):
    assert all(np.isfinite(part).all() for part in got)
    size = got[0].size
    index = np.arange(size)[along]
    for a, b in zip(got, want, strict=True):
        a, b = (np.reshape(x, (size,) * (x.ndim // got[0].ndim)) for x in (a, b))
        block = np.ix_(*[index] * a.ndim)
        assert_allclose(a[block], b[block], rtol=tolerance, atol=tolerance, equal_nan=False)


P, Q = np.array([3.0, 1, 2]), np.array([1.0, 15, 2])
NEAR_ZERO = 1e-30


def limit(x):
    """Zeros moved just inside, where the plain formulas have the one-sided derivatives."""
    return np.where(x == 0, NEAR_ZERO, x)


def test_kl_of_weights():
    got, want = derivatives(lambda x: info.kl_divergence(*x)), derivatives(lambda x: kl(*x))
    for x in (np.stack([P, Q]), np.stack([P, P])):
        assert_derivatives(got(x), want(x))
    x = np.array([[0, 1, 2], [0, 5, 2.0]])  # only the slope along p[0] is infinite
    assert_derivatives(got(x), want(np.array([[1e-90, 1, 2], [1e-30, 5, 2]])), along=slice(1, 6))


def test_js_of_masked_logits_and_at_a_shared_zero():
    got = derivatives(lambda z: info.js_divergence(Logits(z), Q * [1, 0, 1]))
    want = derivatives(lambda z: js(jnp.exp(z), limit(Q * [1, 0, 1])))
    for z in ([-np.inf, 1, 2], [1, -np.inf, 2], [0.0, 1, -1]):
        assert_derivatives(got(np.array(z)), want(np.maximum(z, -70)))
    p, q = np.array([0.0, 1, 2]), np.array([0.0, 5, 2])
    slopes = jax.jit(jax.grad(js))(limit(p), q + 1e-90)
    assert_allclose(jax.jit(jax.grad(info.js_divergence))(p, q), slopes, rtol=1e-9)


def test_mutual_information_along_an_empty_row():
    def plain(table):
        return entropy(table.sum(0)) + entropy(table.sum(1)) - entropy(table)

    table = np.array([[0.0, 0], [1, 2], [5, 3]])
    got = derivatives(info.mutual_information)(table)
    want = derivatives(plain)(table + [[1e-12, 1e-30], [0, 0], [0, 0]])
    assert_derivatives(got, want, along=slice(2, 6))
    assert_allclose(got[0][0, 0], want[0][0, 0], rtol=1e-9)
    assert_allclose(got[1][0, 0, 1:], want[1][0, 0, 1:], rtol=1e-9)


@pytest.mark.slow
def test_conditional_measures_of_masked_logits():
    def ours(z):
        return info.conditional_mutual_information(Logits(z)) + info.conditional_entropy(
            Logits(z[0])
        )

    def plain(z):
        t = jnp.exp(z)
        information = entropy(t.sum(0)) + entropy(t.sum(1)) - entropy(t) - entropy(t.sum((0, 1)))
        return information + entropy(t[0]) - entropy(t[0].sum(1))

    z = np.random.default_rng(0).normal(size=(2, 2, 2))
    z[0, 0, 0] = z[1, :, 1] = -np.inf
    assert_derivatives(derivatives(ours)(z), derivatives(plain)(np.maximum(z, -70)))


@pytest.mark.slow
def test_renyi_divergence_at_every_order():
    got = derivatives(lambda x, order: info.renyi_divergence(*x, order))
    want = derivatives(lambda x, order: renyi(*x, order))
    for x in (np.stack([P, Q]), np.stack([P, P]), np.stack([P, P + 0.3])):
        for order in (0.0, 0.2, 0.5, 0.99, 2.0, 9.0):
            assert_derivatives(got(x, order), want(x, order))
        assert_derivatives(got(x, 1.0), got(x, 1 + 1e-11))
    x = np.stack([P * [1, 0, 1], Q])
    for order in (2.0, 3.0):
        assert_derivatives(got(x, order), want(limit(x), order))


@pytest.mark.slow
def test_tsallis_entropy_at_zeros_and_along_its_order():
    p = np.array([0.0, 1, 3])
    derive = derivatives(lambda x: info.tsallis_entropy(x[:3], x[3]))
    gini = derivatives(lambda x: 1 - (shares(x[:3]) ** 2).sum())
    assert_derivatives(derive(np.append(p, 2)), gini(np.append(p, 2)), along=slice(3))
    gradient, hessian = derive(np.append(p, 1))
    probs = shares(p[1:])
    assert_allclose(gradient[3], -(probs * np.log(probs) ** 2).sum() / 2, rtol=1e-12)
    assert_allclose(hessian[3, 3], -(probs * np.log(probs) ** 3).sum() / 3, rtol=1e-12)


def test_the_finite_convention_at_a_zero():
    p = np.array([0.0, 1, 3])
    assert_allclose(jax.grad(info.entropy)(p)[0], (1 - entropy(p[1:])) / 4, rtol=1e-12)


def test_a_hessian_through_tiny_probabilities():
    p = np.array([1e-30, 0.5, 0.5], np.float32)
    assert_allclose(jax.jit(jax.hessian(info.entropy))(p)[0, 0], -1e30, rtol=1e-4)


def test_a_bad_member_has_a_nan_gradient_and_spoils_no_other(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # blocks are for a single device
    p = np.random.default_rng(1).random((3, 400_000))  # large enough to go by blocks
    p[1, 0] = -1
    gradient = jax.grad(lambda p: info.entropy(p).sum())(p)
    assert np.isnan(gradient[1]).any()
    assert_allclose(
        gradient[::2], jax.jit(jax.vmap(jax.grad(entropy)))(p[::2]), rtol=1e-9, atol=1e-18
    )


def test_pairwise_kl_has_the_slopes_of_its_entries():
    z = np.random.default_rng(2).normal(size=(2, 3, 4))
    z[0, :, 0] = z[1, 0, 0] = -np.inf
    z[1, 1] = z[0, 1]
    pairs = jax.vmap(jax.vmap(kl, (None, 0)), (0, None))
    got = jax.jit(jax.grad(lambda z: (info.pairwise_kl(*map(Logits, z)) ** 2).sum()))(z)
    want = jax.jit(jax.grad(lambda z: (pairs(*jnp.exp(z)) ** 2).sum()))(np.maximum(z, -70))
    assert_allclose(got, want, atol=1e-12, equal_nan=False)
