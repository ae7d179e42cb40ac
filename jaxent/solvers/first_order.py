"""Any optax optimiser as a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array
from jaxent.solvers.loop import Evidence, Method, Step, refutes
from jaxent.solvers.standard import Point, Standard


@dataclasses.dataclass(frozen=True)
class Optax(Method):
    """Minimises −Ψ over weights measured in each feature's spread, so no rate depends on units."""

    optimiser: Any = None

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        import optax  # slow to import, and already loaded by whoever built the optimiser

        optimiser = optax.with_extra_args_support(self.optimiser)
        variance = problem.features.variances(problem.shares, problem.uniform)
        variance = (
            jnp.where(variance > problem.eps**2 * 1e3, variance, 1) + problem.constraints.variance
        )
        spread = jnp.sqrt(variance)

        def loss(parameters: Array) -> jax.Array:
            return -problem.dual(parameters / spread)

        def step(point: Point, memory: tuple) -> tuple[Point, tuple, Evidence]:
            state, idle_steps = memory
            parameters, gradient = point.weights * spread, -point.gap / spread
            updates, state = optimiser.update(
                gradient, state, parameters, value=-point.dual, grad=gradient, value_fn=loss
            )
            after = problem.evaluate(point.weights + updates.astype(weights.dtype) / spread)
            idle_steps = jnp.where((after.weights == point.weights).all(), idle_steps + 1, 0)
            diverged = ~jnp.isfinite(after.dual)
            after = jax.tree.map(lambda old, new: jnp.where(diverged, old, new), point, after)
            certificate, refuted = refutes(problem, after, after.weights, tol)
            return (
                after,
                (state, idle_steps),
                Evidence(certificate, refuted, stuck=diverged | (idle_steps > 100)),
            )

        point = problem.evaluate(weights)
        memory = (optimiser.init(weights * spread), jnp.int32(0))
        # Some optimisers start with scalars of another precision than they return.
        settled = jax.eval_shape(step, point, memory)[1]
        memory = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), memory, settled)
        return point, memory, Evidence(weights), step
