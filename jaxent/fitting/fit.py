"""The compiled core of `solve`: from a problem to a solution, with no Python-side errors."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, cast_floats, replaced_if, totals
from jaxent._blocks import count_groups
from jaxent._compiled import compiled
from jaxent._float64 import axes_of, split, widen, with_x64
from jaxent._packed import Packed
from jaxent.fitting.derivative import Optimum, differentiable
from jaxent.fitting.progress import report
from jaxent.fitting.solution import Solution
from jaxent.problem import Problem
from jaxent.solvers.loop import DRAFT, EXACT, ROUGH, History, Method, Search, Status, Watch, iterate
from jaxent.solvers.newton import Newton
from jaxent.solvers.scaled import Precision, ScaledProblem
from jaxent.solvers.sweep import MEMBERS, chunk_size, in_chunks

# The change in the scores, in root mean square, that rounding the weights may at worst make. It is
# typically a third of that, and moves a probability by a quarter as much.
_MOST_ROUNDING = 4e-3
_BURST = 4e9  # multiplications in about half a second
_OVERHEAD = 1e5  # and in the time that the smallest step takes


@dataclasses.dataclass(frozen=True)
class Options:
    """What changes the compiled program."""

    method: Method = Newton()
    history_length: int | None = None
    progress: bool = False

    def blank(self, size: int, swept: bool = False) -> Packed[Search]:
        """A search that has not begun, on the host. It needs x64."""
        memory = None if swept else self.method.blank_memory(size)
        history = None if self.history_length is None else np.zeros((self.history_length, 2))
        vectors: Any = np.zeros((5, size))
        return Packed.of(
            Search(*vectors)._replace(notes=self.method.first_notes, memory=memory, history=history)
        )


class Task(NamedTuple):
    """The arrays that a solve is given."""

    problem: Problem
    init: Array | None = None
    tol: Array | None = None
    max_steps: Array | None = None

    @property
    def work(self) -> int:
        return self.problem.work


class _Round(NamedTuple):
    """Of a sweep: whether its members share their data, and whether this round is its first."""

    shared: bool
    opening: Array


@functools.partial(compiled, size=4, static_argnums=0)
def fit(options: Options, task: Task) -> Solution:
    """The whole solve as one program, which `vmap` and `grad` can transform."""
    precision = Precision.of(task.problem)

    def one(task: Task) -> tuple[Solution, Any]:
        task = widen(task)
        state = _start(options, task, options.blank(task.problem.size))
        return _finish(task, precision, _run(options, precision, task, state))

    found, exact = with_x64(one, functools.partial(_sweep, options, precision))(
        jax.lax.stop_gradient(task)
    )
    results = Optimum(*(getattr(found, name) for name in Optimum._fields))
    results = differentiable(task.problem, results, exact, found.status)
    history = found.history and jax.tree.map(
        lambda x: jnp.where(jnp.arange(len(x)) <= found.steps, x, jnp.nan), found.history
    )
    return dataclasses.replace(found, **results._asdict(), history=history)


def _advanced(options: Options, rough: bool, task: Task, state: Packed, length: Array) -> Packed:
    precision, task = Precision.of(task.problem), widen(task)
    stages = (DRAFT, ROUGH) if rough else (EXACT,)
    return _run(options, precision, task, _start(options, task, state), stages, length)


def _solution(task: Task, state: Packed) -> Solution:
    return _finish(widen(task), Precision.of(task.problem), state)[0]


@functools.partial(compiled, size=4, static_argnums=(0, 1))
def burst(
    options: Options, rough: bool, task: Task, state: Packed, length: Array
) -> tuple[Solution, Packed]:
    """Go on from `state` for about `length` half seconds. It needs x64, and gives any status."""
    state = _advanced(options, rough, task, state, length)
    return _solution(task, state), state


@functools.partial(compiled, size=3, static_argnums=(0, 1), donate_argnums=3)
def long_burst(
    options: Options, rough: bool, task: Task, state: Packed, length: Array
) -> tuple[Array, Packed]:
    """One of many: it overwrites `state`, and gives the status alone. `conclude` does the rest."""
    state = _advanced(options, rough, task, state, length)
    return state.unpacked().status, state


conclude = compiled(_solution)


def _start(options: Options, task: Task, state: Packed) -> Packed:
    """The state with the first weights and memory put in, unless it is under way."""
    problem, scaled, search = task.problem, ScaledProblem.of(task.problem), state.unpacked()
    if (init := problem.start if task.init is None else task.init) is not None:
        weights = scaled.constraints.admissible(problem.to_conditioned(init) / scaled.scale)
        search = replaced_if(search.steps < 0, search, weights=weights)
    if search.memory is None:
        search = search._replace(memory=options.method.first_memory(scaled, search.weights))
    unchanged = init is None and jax.tree.structure(search) == state.structure
    return state if unchanged else Packed.of(search)


def _run(
    options: Options,
    precision: Precision,
    task: Task,
    state: Packed,
    stages: tuple[Array, ...] = (DRAFT, ROUGH, EXACT),
    length: Array | None = None,
    sweep: _Round | None = None,
) -> Packed:
    """Search, in the solver's units, by those of the stages that the model has.

    `length` is as in `burst`.
    """
    method, pause = options.method, None
    problem = method.prepared(
        ScaledProblem.of(task.problem, precision), bool(sweep and sweep.shared)
    )
    if length is not None:
        steps = _BURST / (method.work(problem) + _OVERHEAD)
        pause = state.unpacked().steps + jnp.ceil(length * steps)
    if not problem.model.has_rough_pass:
        stages = (EXACT,)
    elif len(stages) > 1 and not (problem.model.has_draft and task.init is None):
        stages = stages[1:]
    watch = Watch(
        stages,
        method.max_steps if task.max_steps is None else task.max_steps,
        pause,
        report if options.progress else None,
        MEMBERS if sweep else None,
        sweep.opening if sweep else False,
        task.init is None,
        problem.model.drafts_by_sample,
        not method.takes_many_steps,
    )
    return iterate(method.stepper(problem, task.tol), method.first_notes, state, watch)


def _sweep(
    options: Options, precision: Precision, batched: tuple[Task], size: int, task: Task
) -> tuple[Solution, Any]:
    """In rounds: all members, then the stragglers, then those that need exact passes."""
    groups, shared = count_groups(size, task), batched[0].problem.shares_data()
    member = jax.tree.map(
        lambda leaf, swept: jax.ShapeDtypeStruct(leaf.shape[swept:], leaf.dtype), task, batched[0]
    )
    task, member = widen(task), jax.eval_shape(widen, member)
    flags = jax.tree.map(lambda leaf, one: leaf.ndim > one.ndim, task, member)
    axes = (axes_of(flags),)
    blank = options.blank(member.problem.size, swept=True)
    state = jax.vmap(lambda task: _start(options, task, blank), axes, axis_size=size)(task)
    model = jax.eval_shape(
        lambda task: options.method.prepared(ScaledProblem.of(task.problem), shared).model, member
    )
    chunk = chunk_size(model.footprint + min(member.problem.size, 512) ** 2)

    def one_round(carry: tuple[Array, Packed]) -> tuple[Array, Packed]:
        number, state = carry
        stage = jnp.where(number < 2, float(ROUGH), EXACT) if model.has_rough_pass else EXACT

        def run(task: Task, state: Packed) -> Packed:
            return _run(
                options, precision, task, state, (stage,), None, _Round(shared, number == 0)
            )

        return number + 1, in_chunks(run, stage, task, flags, state, groups, chunk)

    if size:
        rounds = 2 + model.has_rough_pass
        _, state = jax.lax.while_loop(lambda carry: carry[0] < rounds, one_round, (0, state))
    return jax.vmap(lambda task, state: _finish(task, precision, state), (*axes, 0))(task, state)


def _finish(task: Task, precision: Precision, state: Packed) -> tuple[Solution, Any]:
    """The solution in the problem's own units and precision, and its conditioned weights."""
    problem, search, scale = task.problem, state.unpacked(), ScaledProblem.of(task.problem).scale
    search = search._replace(
        weights=search.weights * scale,
        certificate=search.certificate * scale,
        mean=search.mean / scale,
        variance=search.variance / scale**2,
    )
    given, shape = problem.conditioned(), problem.weight_shape
    weights = problem.canonical(problem.from_conditioned(search.weights))
    bound = given.constraints.bound(search.weights)
    excess, sway = totals(
        search.weights * (search.mean - bound + given.constraints.variance * search.weights / 2),
        jnp.abs(weights) * problem.spread_from_conditioned(jnp.sqrt(jnp.abs(search.variance))),
    )
    too_coarse = np.finfo(precision.dtype).eps / 2 * sway > _MOST_ROUNDING
    status = jnp.where(
        too_coarse & (search.status == Status.CONVERGED), Status.STALLED, search.status
    )
    results = Optimum(
        weights.reshape(shape),
        problem.fitted_probs(given.model, search.weights),
        problem.moments_from_conditioned(search.mean + given.origin).reshape(shape),
        search.dual,
        search.dual + excess,
    )
    results = jax.tree.map(lambda x: jnp.where(status == Status.INVALID, jnp.nan, x), results)
    proven = (status == Status.BOUNDARY) | (status == Status.INFEASIBLE)
    solution = Solution(
        **results._asdict(),
        status=status.astype(np.int32),
        residual=search.residual,
        steps=jnp.maximum(search.steps, 0).astype(np.int32),
        certificate=jnp.where(proven, problem.from_conditioned(search.certificate), 0).reshape(
            shape
        ),
        history=None if search.history is None else History(*search.history.T),
        remainder=split(results.weights, precision.dtype)[1],
    )
    return cast_floats(solution, precision.dtype), split(search.weights, precision.dtype)
