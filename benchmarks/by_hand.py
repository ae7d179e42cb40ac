"""Solvers that a user would write in place of jaxent. Each keeps the precision of its input."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize


def tilt(features, w, prior=None):
    """The distribution with these weights, and its log-partition."""
    scores = features @ w
    top = scores.max()
    p = np.exp(scores - top)
    if prior is not None:
        p *= prior
    total = float(p.sum(dtype=float))  # a line search stalls on a float32 sum
    p /= total
    return p, top + np.log(total)


def covariance(features, p, mean):
    return (features.T * p) @ features - np.outer(mean, mean)


def newton(tol, features, target, prior=None):
    """Plain steps, with no safeguard. NaN if twenty do not suffice."""
    w = np.zeros_like(target)
    for _ in range(20):
        p = tilt(features, w, prior)[0]
        mean = p @ features
        if np.abs(target - mean).max() < tol:
            return w
        try:
            w = w + np.linalg.solve(covariance(features, p, mean), target - mean)
        except np.linalg.LinAlgError:
            break
    return np.full_like(w, np.nan)


def newton_gradient(tol, features, target):
    """The gradient of Σw in the target, which is Cov(f)⁻¹·1."""
    p = tilt(features, newton(tol, features, target))[0]
    return np.linalg.solve(covariance(features, p, p @ features), np.ones_like(target))


def _minimize(loss, size, tol, **extra):
    options = {"gtol": tol, "ftol": 0}
    start = np.zeros(size)
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options, **extra).x


def lbfgsb(tol, features, target, prior=None):
    def loss(w):
        p, log_total = tilt(features, w.astype(features.dtype, copy=False), prior)
        return log_total - w @ target, p @ features - target

    return _minimize(loss, len(target), tol).astype(features.dtype, copy=False)


def lbfgsb_between(tol, features, limits):
    """Each weight is the difference of the multipliers of its lower and upper bound."""
    size, signed = limits.shape[1], np.concatenate([limits[0], -limits[1]])

    def loss(both):
        p, log_total = tilt(features, both[:size] - both[size:])
        mean = p @ features
        return log_total - both @ signed, np.concatenate([mean, -mean]) - signed

    both = _minimize(loss, 2 * size, tol, bounds=optimize.Bounds(0, np.inf))
    return both[:size] - both[size:]


def optimistix_newton(tol, features, target, prior=None):
    import lineax
    import optimistix

    offset = 0 if prior is None else jnp.log(prior)
    with jax.default_matmul_precision("highest"):  # or a GPU's float32 is never accurate
        return optimistix.root_find(
            lambda w, target: jax.nn.softmax(features @ w + offset) @ features - target,
            optimistix.Newton(rtol=tol, atol=tol, linear_solver=lineax.Cholesky()),
            jnp.zeros_like(target),
            target,
            tags=frozenset({lineax.positive_semidefinite_tag}),
            max_steps=20,
            throw=False,
        ).value


def dual(w, features, target):
    return w @ target - jax.nn.logsumexp(features @ w)


@jax.jit
def optax_lbfgs(tol, features, target):
    import optax

    def loss(w):
        return -dual(w, features, target)

    def step(carry):
        w, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
        change, state = solver.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return w + change, state

    def unfinished(carry):
        count, grad = (optax.tree_utils.tree_get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | (count < 1000) & (jnp.abs(grad).max() > tol)

    solver, start = optax.lbfgs(), jnp.zeros_like(target)
    return jax.lax.while_loop(unfinished, step, (start, solver.init(start)))[0]


def ipf(tol, prior, targets, margin, spread):
    """Raking. `margin(p, j)` sums p to margin j, and `spread(x, j)` broadcasts x back from it."""
    p = prior / prior.sum()
    for _ in range(1000):
        miss = 0
        for j, target in enumerate(targets):
            current = margin(p, j)
            miss = max(miss, np.abs(current - target).max())
            p *= spread(target / current, j)
        if miss < tol:
            break
    return p
