"""Runs the methods of a plan on one problem or on a sweep."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._blocks import count_groups, grouped, ungrouped
from jaxent.solvers.loop import Confirm, Limits, Method, Search, iterate
from jaxent.solvers.plain import MEMBERS, Plain
from jaxent.solvers.plan import Plan
from jaxent.solvers.standard import Standard
from jaxent.solvers.surveys import fits_table
from jaxent.solvers.warm_start import from_sample

Arguments = tuple[Standard, Search, Limits]


def run(plan: Plan, cold: bool, problem: Standard, search: Search, limits: Limits) -> Search:
    """Search for the maximum. Under `vmap` this sees the whole sweep, and takes it in chunks."""

    @jax.custom_batching.custom_vmap
    def one(problem: Standard, search: Search, limits: Limits) -> Search:
        first, *rest = plan.methods(problem.features, problem.shares.dtype)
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
    for method in plan.methods(one.features, one.shares.dtype, swept=True, shared=shared):
        table = isinstance(method, Plain) and shared and fits_table(one)
        chunk = _chunk_size(one, table, first=pending is None)
        layout = (groups, size // groups, min(chunk, size // groups))
        search = _in_chunks(method, (problem, search, limits), batched, layout, pending)
        batched = (batched[0], jax.tree.map(lambda _: True, search), batched[2])
        pending = search.unsettled
    return search


def _chunk_size(member: Standard, table: bool, first: bool) -> int:
    """As many members as stay in a CPU's cache, or as fill an accelerator: a power of two."""
    scores = member.shape[0] * member.shape[1]
    footprint = (scores if table else member.features.work) + 4 * member.features.size**2
    if jax.default_backend() != "cpu":
        chunk = 2**27 // footprint
    elif table:  # each chunk reads the whole table, so it pays to take more
        chunk = max(2**20 // footprint, min(2**22 // scores, 128), 16)
    else:  # few members are left after the first method, and their steps vary
        chunk = 2**18 // footprint if first else min(2**18 // footprint, 32)
    return 1 << (max(chunk, 1).bit_length() - 1)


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
