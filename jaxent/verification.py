"""A numerical check of each link in the proof that maximising the dual is maximum likelihood."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, dot, row_sums
from jaxent._meshes import on_automatic_axes
from jaxent._tables import Tabular
from jaxent.fitting.solution import Solution
from jaxent.fitting.solve import solve
from jaxent.problem import Problem
from jaxent.solvers import linear
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import prefers_matrix
from jaxent.solvers.standard import standardise

Dual = Callable[[Array, Problem], Array]

_CLAIMS = {
    "likelihood": "Ψ(w) = mean log-likelihood, less prior and penalty",
    "lagrangian": "Ψ(w) = L(P_w, w)",
    "stationarity": "∂L/∂P = each context's multiplier at P_w",
    "minimum": "other distributions have a larger L",
    "gradient": "jax.grad(Ψ) = the moment gap",
    "hessian": "jax.hessian(Ψ) = −covariance",
    "maximiser": "Ψ and the likelihood have the same maximiser",
    "constraints": "the constraints hold",
    "slackness": "only binding constraints have weight",
    "duality_gap": "the duality gap is zero",
}


@dataclasses.dataclass(frozen=True)
class Link:
    """One claim, its largest error and the tolerance. The error is None where it does not apply."""

    claim: str
    error: float | None = None
    tolerance: float | None = None

    @property
    def ok(self) -> bool:
        return self.error is None or self.tolerance is None or self.error <= self.tolerance


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What `verify` found: `links` by name, and the `status` of the solve that some use."""

    links: dict[str, Link]
    status: Status

    @property
    def ok(self) -> bool:
        """Whether every link that applies holds."""
        return all(link.ok for link in self.links.values())

    def __bool__(self) -> bool:
        return self.ok

    def table(self) -> tuple[str, list[str], list[list[str]]]:
        rows = [
            [link.claim, "", "", "not applicable"]
            if link.error is None
            else [
                link.claim,
                f"{link.error:.1e}",
                f"{link.tolerance:.1e}",
                "ok" if link.ok else "FAILED",
            ]
            for link in self.links.values()
        ]
        failures = sum(not link.ok for link in self.links.values())
        verdict = f"{failures} of {len(rows)} links FAILED" if failures else "every link holds"
        return (
            f"Dual = maximum likelihood: {verdict} (solve: {self.status.name})",
            ["link", "error", "tolerance", ""],
            rows,
        )


@on_automatic_axes
def verify(problem: Problem, *, dual: Dual | None = None, seed: int = 0) -> Report:
    """Check each link of the theorem on a problem, at random weights and at the optimum.

    Links that need observed data are reported as not applicable without it. Tolerances are
    multiples of the precision's rounding error, and grow with the size of the scores.

    Args:
        problem: A concrete problem with targets or data.
        dual: Your own Ψ as a JAX function `f(weights, problem)`, to check a derivation.
        seed: For the random weights.

    >>> import jaxent
    >>> coin = jaxent.moment_problem([0, 1], counts=[2, 8])
    >>> jaxent.verify(coin).ok
    True
    >>> jaxent.verify(coin, dual=lambda w, p: 0.8 * w[0] + jaxent.log_partition(w, p)).ok
    False
    """
    rng, eps = np.random.default_rng(seed), float(np.finfo(problem.dtype).eps)
    solution = solve(problem, tol=1e-10 if problem.dtype == np.float64 else None, throw=False)
    derivatives = _compiled_derivatives if dual is None else functools.partial(_derivatives, dual)
    size = problem.features.size
    full = (
        size <= 64 and size * problem.features.work <= 2**24
    )  # else a few Hessian-vector products
    errors: dict[str, list[tuple[float, float]]] = {name: [] for name in _CLAIMS}
    for _ in range(3):
        draws = rng.normal(size=(3, size)).astype(problem.dtype)
        weights, directions = _random_point(
            problem, draws[0], np.eye(size, dtype=problem.dtype) if full else draws[1:]
        )
        noise = rng.normal(size=problem.shape).astype(problem.dtype)
        found, magnitude = _at_any_weights(
            problem, weights, directions, noise, *derivatives(problem, weights, directions)
        )
        for name, error in found.items():
            errors[name].append((float(error), 64 * eps * float(magnitude)))
    value = (dual or duality.dual)(solution.weights, problem)
    found, magnitude = _at_optimum(problem, solution, value)
    if problem.observed is not None:
        found["maximiser"] = _distance(problem, solution.probs, _likeliest_probs(problem))
    for name, error in found.items():
        tolerance = max(eps**0.5 * (10 if name == "maximiser" else 1), 64 * eps * float(magnitude))
        errors[name].append((float(error) if solution.ok else np.inf, min(tolerance, 0.01)))

    def worst(pairs: list[tuple[float, float]]) -> tuple[float, ...]:
        return (
            pairs[int(np.argmax([error / tolerance for error, tolerance in pairs]))]
            if pairs
            else ()
        )

    links = {name: Link(claim, *worst(errors[name])) for name, claim in _CLAIMS.items()}
    return Report(links, Status(int(solution.status)))


def _derivatives(
    dual: Dual, problem: Problem, weights: Array, directions: Array
) -> tuple[Array, ...]:
    """Ψ, its gradient, and its Hessian times each direction."""

    def flat(weights: Array) -> Array:
        return dual(weights.reshape(problem.weight_shape), problem).reshape(())

    with jax.default_matmul_precision("highest"):
        gradient, curve = jax.linearize(jax.grad(flat), weights)
        return flat(weights), gradient, jax.vmap(curve)(directions)


_compiled_derivatives = jax.jit(functools.partial(_derivatives, duality.dual))


def _spread(problem: Problem, probs: Array) -> jax.Array:
    """Each feature's standard deviation."""
    standard, units = standardise(problem)
    return jnp.sqrt(standard.features.variances(standard.shares, probs)) / units.scale


def _magnitudes(problem: Problem, weights: Array, probs: Array) -> tuple[jax.Array, jax.Array]:
    """The sizes of the features and of the terms of Ψ, to which rounding is relative."""
    bound = problem.targets.bound(weights.reshape(problem.weight_shape)).ravel()
    features = _spread(problem, probs) + jnp.abs(duality.moments(weights, problem).ravel())
    features += jnp.abs(bound) + problem.bounds.variance * jnp.abs(weights)
    prior = (
        0
        if problem.log_prior is None
        else jnp.where(probs > 0, probs * jnp.abs(problem.log_prior), 0)
    )
    total = (
        1
        + np.log(problem.shape[1])
        + dot(jnp.abs(weights), features)
        + jnp.sum(problem.shares[:, None] * prior)
    )
    return jnp.where(features > 0, features, 1), total


@jax.jit
def _random_point(problem: Problem, draws: Array, directions: Array) -> tuple[jax.Array, jax.Array]:
    """Weights that give scores of about one, with signs that the bounds allow; and directions."""
    standard, units = standardise(problem)
    spread = jnp.sqrt(
        standard.features.variances(standard.shares, standard.uniform)
        + standard.constraints.variance
    )
    spread = jnp.where(spread > standard.eps**0.5, spread, 1)
    weights = draws / spread / len(draws) ** 0.5
    allowed = standard.constraints.admissible
    weights = jnp.where(allowed(weights) == 0, allowed(-weights), weights)
    return units.to_user(weights), jax.vmap(units.to_user)(directions / spread)


@jax.jit
def _at_any_weights(
    problem: Problem,
    weights: Array,
    directions: Array,
    noise: Array,
    value: Array,
    gradient: Array,
    curves: Array,
) -> tuple[dict[str, Array], Array]:
    rows, shares, bounds = problem.features.rows, problem.shares[:, None], problem.bounds
    log_probs = duality.log_probs(weights, problem).reshape(problem.shape)
    probs = jnp.exp(log_probs)
    sizes, magnitude = _magnitudes(problem, weights, probs)

    def lagrangian(probs: Array) -> jax.Array:
        return duality.lagrangian(weights, probs.reshape(rows), problem)

    least, slopes = jax.value_and_grad(lagrangian)(probs)
    # Divided by p̃(x), the slope is the same for every outcome: the multiplier of Σ P = 1.
    visible = shares * probs > jnp.finfo(probs.dtype).tiny ** 0.5
    slopes = jnp.where(visible, slopes / shares, 0)
    multipliers = (probs * slopes).sum(1, keepdims=True)
    others = [lagrangian(jax.nn.softmax(log_probs + size * noise)) for size in (0.1, 1)]
    moments = duality.moments(weights, problem).ravel()
    gap = (
        problem.targets.bound(weights.reshape(problem.weight_shape)).ravel()
        - bounds.variance * weights
        - moments
    )
    smooth = (weights != 0) | ~bounds.has_kink

    def hessian_error(direction: Array, curve: Array) -> jax.Array:
        scores = problem.features.scores(direction).reshape(problem.shape)
        centred = scores - row_sums(probs * scores)
        expected = (
            problem.features.moments((shares * probs * centred).ravel())
            + bounds.variance * direction
        )
        scale = sizes * jnp.maximum(
            dot(jnp.abs(direction), sizes) / magnitude, 1
        ) + bounds.variance * jnp.abs(direction)
        return jnp.max(jnp.where(smooth, jnp.abs(curve + expected) / scale, 0))

    errors = {
        "lagrangian": jnp.abs(value - least),
        "stationarity": jnp.max(
            jnp.where(visible, jnp.abs(slopes - multipliers) / (1 - log_probs), 0)
        ),
        "minimum": jnp.maximum(least - jnp.minimum(*others), 0),
        "gradient": jnp.max(jnp.where(smooth, jnp.abs(gradient - gap) / sizes, 0)),
        "hessian": jax.vmap(hessian_error)(directions, curves).max(),
    }
    if problem.observed is not None:
        joint = problem.joint
        prior = (
            0
            if problem.log_prior is None
            else jnp.sum(joint * jnp.where(joint > 0, problem.log_prior, 0))
        )
        penalty = -bounds.shifted(-problem.features.moments(joint.ravel())).reward(weights)
        errors["likelihood"] = jnp.abs(
            value - (duality.log_likelihood(weights, problem) - prior - penalty)
        )
    return errors, magnitude


@jax.jit
def _at_optimum(
    problem: Problem, solution: Solution, value: Array
) -> tuple[dict[str, Array], Array]:
    weights, bounds = solution.weights.ravel(), problem.bounds
    probs = solution.probs.reshape(problem.shape)
    sizes, magnitude = _magnitudes(problem, weights, probs)
    relaxed = (
        problem.features.moments((problem.shares[:, None] * probs).ravel())
        + bounds.variance * weights
    )
    widest = _spread(problem, standardise(problem)[0].uniform)
    scale = (
        _spread(problem, probs)
        + jnp.sqrt(bounds.variance)
        + 64 * jnp.finfo(probs.dtype).eps ** 0.5 * (sizes + widest)
    )
    errors = {
        "constraints": jnp.max(jnp.abs(bounds.bound(0, relaxed) - relaxed) / scale),
        "duality_gap": jnp.abs(duality.primal(solution.probs, problem) - value.reshape(())),
    }
    if bounds.upper is not None:
        errors["slackness"] = jnp.max(
            jnp.where(weights == 0, 0, jnp.abs(bounds.bound(weights) - relaxed) / scale)
        )
    return errors, magnitude


def _distance(problem: Problem, probs: Array, others: Array) -> float:
    """The mean total variation between two conditional distributions."""
    return (
        float(np.asarray(problem.shares) @ np.abs(np.reshape(probs, problem.shape) - others).sum(1))
        / 2
    )


@jax.jit
def _likeliest_probs(problem: Problem) -> jax.Array:
    """Maximise `log_likelihood` less the penalty by autodiff alone, with no use of the dual."""
    standard, units = standardise(problem)
    data = dataclasses.replace(problem, features=standard.features)
    constraints, eps = standard.constraints, standard.eps
    if not problem.from_data:
        constraints = constraints.shifted(-standard.features.moments(problem.joint.ravel()))

    def likelihood(weights: Array) -> jax.Array:
        return duality.log_likelihood(weights, data)

    def improve(state: tuple) -> tuple:
        weights, idle, steps = state
        slope, curve = jax.linearize(jax.grad(likelihood), weights)
        gap = slope + constraints.bound(weights, -slope) - constraints.variance * weights
        variance = standard.features.variances(standard.shares, standard.softmax(weights)[1])
        added = constraints.variance + 16 * eps * (variance + eps**0.5)

        def product(vector: Array) -> jax.Array:
            return added * vector - curve(vector)

        def newton(rhs: Array, free: Array) -> jax.Array:
            if prefers_matrix(standard.features):
                return linear.solve_definite(standard.by_column(product), rhs, free)
            scaled = free / (variance + added)
            return linear.conjugate_gradients(
                lambda v: product(v) * free, lambda r: r * scaled, rhs * free, 1e-2, 1000
            )[0]

        direction = linear.step_within_orthant(
            newton, product, weights, gap, constraints.has_kink, 20
        )
        direction = jnp.nan_to_num(direction)
        before = likelihood(weights) + constraints.reward(weights)
        rounding = 4 * eps * (1 + jnp.abs(before))

        def too_long(length: Array) -> jax.Array:
            trial = weights + length * direction
            wanted = before + length * dot(direction, gap) / 4 - rounding
            return ~(likelihood(trial) + constraints.reward(trial) >= wanted) & (length > 1e-30)

        length = jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones_like(before))
        return (
            weights + length * direction,
            idle + (length * dot(direction, gap) < rounding),
            steps + 1,
        )

    with jax.default_matmul_precision("highest"):
        start = (jnp.zeros_like(units.scale), 0, 0)
        weights = jax.lax.while_loop(
            lambda state: (state[1] < 3) & (state[2] < 300), improve, start
        )[0]
    return standard.softmax(weights)[1]
