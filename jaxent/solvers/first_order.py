"""Any optax optimiser as a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent.models.base import Effort
from jaxent.solvers.loop import Evidence, Method, Search, Step, default_tol, judged_by_residual
from jaxent.solvers.scaled import EPS, ScaledProblem

_MOST_IDLE = 100  # updates in a row that are too small to change a weight


@dataclasses.dataclass(frozen=True)
class Optax(Method):
    """Minimises −Ψ over weights measured in each feature's spread, so no rate depends on units."""

    optimiser: Any
    max_steps = 20_000
    first_notes = 0.0  # how many updates in a row have been idle

    def first_memory(self, problem: ScaledProblem, weights: Array) -> Any:
        import optax  # slow to import, and already loaded by whoever built the optimiser

        variance = problem.model.typical_variance(weights)
        unit = jnp.sqrt(
            jnp.where(variance > 1e3 * EPS**2, variance, 1) + problem.constraints.variance
        )
        state = self.optimiser.init(weights * unit)
        if _holds(state, optax.LookaheadState):
            raise ValueError(
                "optax.lookahead keeps two sets of weights, which solve does not. Pass the "
                "optimiser that it wraps, or run it on jax.grad of jaxent.dual in your own loop."
            )
        # Some optimisers start with scalars of another precision than they return.
        settled = jax.eval_shape(lambda: self.update(problem, weights, unit, state)[1])
        return unit, jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, settled)

    def update(self, problem: ScaledProblem, weights: Array, unit: Array, state: Any) -> tuple:
        import optax

        def loss(parameters: Array) -> jax.Array:
            return -problem.dual(parameters / unit)

        value, gradient = jax.value_and_grad(loss)(weights * unit)
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        if _holds(state, optax.contrib.SAMState):  # it takes no others
            extras = {"grad_fn": lambda parameters, _: jax.grad(loss)(parameters)}
        optimiser = optax.with_extra_args_support(self.optimiser)
        return optimiser.update(gradient, state, weights * unit, **extras)

    def stepper(self, problem: ScaledProblem, tol: Array | None) -> Step:
        return _OptaxStep(self, problem, default_tol(problem) if tol is None else tol)


@dataclasses.dataclass(frozen=True)
class _OptaxStep:
    method: Optax
    problem: ScaledProblem
    tol: Array

    def __call__(self, search: Search, effort: Effort) -> tuple[Search, Evidence]:
        (unit, state), weights = search.memory, search.weights + search.direction
        updates, state = self.method.update(self.problem, weights, unit, state)
        change = updates / unit
        # An update of exactly zero is a schedule's choice, and no stall.
        idle = (weights + change == weights).all() & (change != 0).any()
        idle_steps = jnp.where(idle, search.notes + 1, 0)
        search = search._replace(direction=change, notes=idle_steps, memory=(unit, state))
        at = self.problem.model.expand(weights, False)
        now = self.problem.optimality(at)
        return judged_by_residual(self.problem, search, at, now, self.tol, idle_steps > _MOST_IDLE)


def _holds(state: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
