"""Chooses the methods for a problem, and runs them on one problem or on a sweep."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._blocks import count_groups, grouped, ungrouped
from jaxent.features.base import FeatureMap
from jaxent.solvers.first_order import Optax
from jaxent.solvers.loop import Confirm, Limits, Method, Search, iterate
from jaxent.solvers.newton import MAX_HESSIAN, Guarded, Newton, prefers_matrix
from jaxent.solvers.plain import LARGE, MEMBERS, Plain, Truncated
from jaxent.solvers.scaling import GIS, IIS, Scaling
from jaxent.solvers.standard import Standard
from jaxent.solvers.surveys import can_survey, fits_table
from jaxent.solvers.warm_start import from_sample

Arguments = tuple[Standard, Search, Limits]


def is_huge(features: FeatureMap) -> bool:
    """Whether a penalised fit defaults to a tolerance that float32 steps can reach."""
    return math.prod(features.rows) + features.size > 30_000 or features.work > 10**7


@dataclasses.dataclass(frozen=True)
class Plan:
    """What decides the methods, and so the compiled program.

    Attributes:
        shortcuts: Whether cheap methods may go first.
        guarded: Whether the method with every safeguard follows them. An eager solve leaves it
            out until it is needed, since it takes most of the time to compile.
    """

    solver: Any = Newton()
    shortcuts: bool = True
    guarded: bool = True

    def cheap_methods(
        self, features: FeatureMap, dtype: Any, swept: bool = False, shared: bool = False
    ) -> list[Method]:
        if (
            not (self.shortcuts and isinstance(self.solver, Newton))
            or self.solver.hessian == "autodiff"
        ):
            return []
        large = features.work > LARGE
        by_matrix = self._by_matrix(features)
        if can_survey(features) and (
            by_matrix or (self.solver == Newton() and features.size <= 256)
        ):
            return [Plain(swept=swept, shared_features=shared)] * (
                large or swept or not self.guarded
            )
        if self.solver.hessian == "exact" or not large:
            return []
        halves = dtype == jnp.float64 and is_huge(features)
        return [Truncated(narrow=True), Confirm()] if halves else [Truncated()]

    def _by_matrix(self, features: FeatureMap) -> bool:
        hessian = self.solver.hessian
        if hessian in ("exact", "autodiff") and features.size > MAX_HESSIAN:
            raise ValueError(
                f"A Hessian for {features.size} weights is too large (the limit is "
                f"{MAX_HESSIAN}). Use Newton(), which then works without one."
            )
        return prefers_matrix(features) if hessian == "auto" else hessian != "cg"

    def methods(self, problem: Standard, swept: bool = False, shared: bool = False) -> list[Method]:
        """Shortcuts first. The last method has every safeguard, and the last word."""
        if isinstance(self.solver, GIS | IIS):
            return [Scaling(improved=isinstance(self.solver, IIS))]
        if not isinstance(self.solver, Newton):
            return [Optax(self.solver)]
        cheap = self.cheap_methods(problem.features, problem.shares.dtype, swept, shared)
        if cheap and not self.guarded:
            return cheap
        hessian = "exact" if self._by_matrix(problem.features) else "cg"
        return [*cheap, Guarded("autodiff" if self.solver.hessian == "autodiff" else hessian)]


def run(plan: Plan, cold: bool, problem: Standard, search: Search, limits: Limits) -> Search:
    """Search for the maximum. Under `vmap` this sees the whole sweep, and takes it in chunks."""

    @jax.custom_batching.custom_vmap
    def one(problem: Standard, search: Search, limits: Limits) -> Search:
        first, *rest = plan.methods(problem)
        if cold and first.budget is not None:
            search = from_sample(first, problem, search)
        search = iterate(first, problem, search, limits)
        for method in rest:
            go_on = functools.partial(iterate, method, problem, limits=limits)
            if isinstance(method, Confirm):  # outside a branch, it shares `probs` with the result
                search = go_on(search)
            else:
                search = jax.lax.cond(search.unsettled, go_on, lambda s: s, search)
        return search

    @one.def_vmap
    def many(size: int, batched: list, *arguments: Any) -> tuple[Search, Any]:
        # An outer vmap loops over whole sweeps, so that memory stays that of one chunk.
        sweep = jax.custom_batching.sequential_vmap(
            functools.partial(_sweep, plan, size, tuple(batched))
        )
        result = sweep(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return one(problem, search, limits)


def _sweep(
    plan: Plan, size: int, batched: Any, problem: Standard, search: Search, limits: Limits
) -> Search:
    one = jax.eval_shape(lambda: _first((problem, search, limits), batched)[0])
    shared = not any(jax.tree.leaves(batched[0].features))
    groups, pending = count_groups(size, problem, search, limits), None
    for method in plan.methods(one, swept=True, shared=shared):
        lean = isinstance(method, Plain) and shared and fits_table(one)
        footprint = one.shape[0] * one.shape[1] if lean else one.features.work
        elements = (2**20 if lean else 2**18) if jax.default_backend() == "cpu" else 2**27
        chunk = max(128 if lean else 1, elements // (footprint + 4 * one.features.size**2))
        chunk = 1 << (chunk.bit_length() - 1)
        if pending is not None and jax.default_backend() == "cpu":
            chunk = min(chunk, 32)
        layout = (groups, size // groups, min(chunk, size // groups))
        search = _in_chunks(method, (problem, search, limits), batched, layout, pending)
        batched = (batched[0], jax.tree.map(lambda _: True, search), batched[2])
        pending = search.unsettled
    return search


def _where_batched(function: Callable, arguments: Arguments, batched: Any) -> Arguments:
    return jax.tree.map(lambda leaf, axis: function(leaf) if axis else leaf, arguments, batched)


def _first(arguments: Arguments, batched: Any) -> Arguments:
    return _where_batched(lambda leaf: leaf[0], arguments, batched)


def _in_chunks(
    method: Method, arguments: Arguments, batched: Any, layout: tuple[int, int, int], pending: Any
) -> Search:
    """Run a method on the pending members, or on all, so that a slow one delays only its chunk.

    The members lie in groups, one for each device. A chunk takes equally many from each.
    """
    groups, size, chunk = layout
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, batched)
    iterate_all = jax.vmap(
        functools.partial(iterate, method), axes, axis_size=groups * chunk, axis_name=MEMBERS
    )
    if pending is None:
        shapes = jax.eval_shape(lambda: _result_shape(arguments, batched))
        results = jax.tree.map(lambda s: jnp.zeros((groups, size, *s.shape), s.dtype), shapes)
        order, counts = jnp.broadcast_to(jnp.arange(size), (groups, size)), jnp.full(groups, size)
    else:
        results, pending = jax.tree.map(lambda a: grouped(a, groups), (arguments[1], pending))
        order, counts = jnp.argsort(~pending), pending.sum(1)
    take = jax.vmap(lambda leaf, members: leaf[members])
    put = jax.vmap(lambda whole, members, part: whole.at[members].set(part, mode="drop"))

    def work(i: Any, results: Search) -> Search:
        # A group that runs out of members repeats its last one, and drops the repeats.
        places = i * chunk + jnp.arange(chunk)
        members = take(order, jnp.minimum(places, counts[:, None] - 1))
        done = iterate_all(
            *_where_batched(
                lambda a: ungrouped(take(grouped(a, groups), members)), arguments, batched
            )
        )
        members = jnp.where(places < counts[:, None], members, size)
        return jax.tree.map(lambda a, part: put(a, members, grouped(part, groups)), results, done)

    return jax.tree.map(ungrouped, jax.lax.fori_loop(0, -(-counts.max() // chunk), work, results))


def _result_shape(arguments: Arguments, batched: Any) -> Search:
    search = _first(arguments, batched)[1]
    vector, scalar = search.weights, search.weights[0]
    return dataclasses.replace(
        search,
        status=search.steps,
        residual=scalar,
        dual=scalar,
        shortfall=vector,
        certificate=vector,
    )
