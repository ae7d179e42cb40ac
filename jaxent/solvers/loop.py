"""The one loop. A method supplies its steps and their evidence, and the loop names the verdict."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent.models.base import Effort
from jaxent.solvers.scaled import MOST_BLUR, Optimality, ScaledProblem


class Status(enum.IntEnum):
    """How a solve ended.

    Attributes:
        CONVERGED: The residual is within `tol`.
        BOUNDARY: The constraints hold, but only as some weights diverge. `probs` is the limit.
        INFEASIBLE: A certificate shows that no distribution meets the constraints.
        MAX_STEPS: The steps ran out.
        STALLED: No step makes progress at this precision, or the results' precision is too low.
        INVALID: Traced input holds a bad value, or the start is not in the model's domain.
    """

    CONVERGED = 0
    BOUNDARY = 1
    INFEASIBLE = 2
    MAX_STEPS = 3
    STALLED = 4
    INVALID = 5


# Before its verdict, the status of a search is the kind of pass that it takes next.
NEW, DRAFT, ROUGH, EXACT = -4, -3, -2, -1
_LEAST_TO_DRAFT = 30  # steps; with fewer allowed, a draft would hide or waste them
_HANDED_ON = -1  # a new stage starts its notes afresh, so the last one can hold this mark for it
_NOTES = 12  # scalars that a method may carry


@pytree
class History:
    """Ψ and the residual at the start and after each step; NaN past the last, when traced."""

    dual: Array
    residual: Array


class Search(NamedTuple):
    """Where a search stands. It holds nothing of the size of the data.

    Attributes:
        weights: The best so far. `mean`, `variance`, `dual` and `residual` are theirs.
        dual: `-inf` until the weights have been evaluated, which is not counted as a step.
        notes: The method's own scalars.
        memory: The method's own pytree.
    """

    weights: Array
    direction: Array
    certificate: Array
    mean: Array
    variance: Array
    status: Array
    steps: Array
    dual: Array
    residual: Array
    notes: tuple
    memory: Any
    history: Array | None

    def packed(self, scale: Array = 1.0) -> "Packed":
        """`scale` is the unit of the weights here; in the result it is one."""
        scalars = (*self[5:9], *self.notes, *[0.0] * (_NOTES - len(self.notes)))
        halves = jnp.array(scalars[:8], np.float64), jnp.array(scalars[8:], np.float64)
        vectors = jnp.stack([x * unit for x, unit in zip(self, _units(scale), strict=False)])
        return Packed(vectors, halves, self.memory, self.history)


def _units(scale: Array) -> tuple:
    return scale, scale, scale, 1 / scale, scale**-2


class Packed(NamedTuple):
    """A `Search` in few arrays: each that a loop carries is a kernel, of up to eight scalars."""

    vectors: Array
    scalars: tuple[Array, Array]
    memory: Any
    history: Array | None

    @classmethod
    def blank(cls, size: int, memory: Any, history_length: int | None) -> "Packed":
        scalars = np.array([NEW, -1, -np.inf, np.inf, *[0] * _NOTES])
        history = None if history_length is None else np.zeros((history_length, 2))
        return cls(np.zeros((5, size)), (scalars[:8], scalars[8:]), memory, history)

    @property
    def status(self) -> Array:
        return self.scalars[0][..., 0]

    @property
    def steps(self) -> Array:
        return self.scalars[0][..., 1]

    @property
    def is_handed_on(self) -> bool:
        return np.asarray(self.scalars[1])[-1] == _HANDED_ON

    def unpacked(self, scale: Array = 1.0) -> Search:
        scalars, vectors = (
            (*self.scalars[0], *self.scalars[1]),
            map(jnp.multiply, self.vectors, _units(1 / scale)),
        )
        return Search._make((*vectors, *scalars[:4], scalars[4:], self.memory, self.history))


class Evidence(NamedTuple):
    """What a step has shown."""

    solved: Array
    refuted: Array
    stuck: Array
    invalid: Array
    on_face: Array = False


class Watch(NamedTuple):
    """What the loop needs beside the step.

    Attributes:
        pause: A count of steps after which to return with no verdict.
        report: Whom to tell of each step.
        members: In a sweep, the axis of the chunk.
        cold: Whether the search starts from zero.
        sampled: Whether drafts are of a sample. Their steps are then neither counted nor recorded.
    """

    max_steps: Array
    pause: Array | None
    report: Callable | None
    members: str | None
    cold: bool
    sampled: bool

    def everywhere(self, condition: Array) -> Array:
        return condition if self.members is None else jax.lax.pmin(condition, self.members)


class Step:
    """One iteration of a method on a problem."""

    first_notes: tuple = ()

    def __call__(self, search: Search, effort: Effort) -> tuple[Search, Evidence]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to step."""

    max_steps = 0  # by default

    def prepared(self, problem: ScaledProblem, shared: bool) -> ScaledProblem:
        return problem

    def blank_memory(self, size: int) -> Any:
        """Any memory that can be made on the host, for one problem alone."""
        return None

    def first_memory(self, problem: ScaledProblem, weights: Array) -> Any:
        return None

    def stepper(self, problem: ScaledProblem, tol: Array | None) -> Step:
        raise NotImplementedError

    def work(self, problem: ScaledProblem) -> float:
        """Roughly how many multiplications a step takes."""
        return 4 * problem.model.work


def default_tol(problem: ScaledProblem) -> float:
    return 1e-10 if problem.precision.dtype == np.float64 else 1e-5


def judged_by_residual(
    problem: ScaledProblem, search: Search, at: Any, now: Optimality, tol: Array, stuck: Array
) -> tuple[Search, Evidence]:
    """The end of a step that has no curvature to go by. If Ψ is not finite, it is taken back."""
    (certificate,), _, (refuted,) = problem.certificates(at.weights[None], now, tol)
    finite = jnp.isfinite(now.dual) & ~jnp.isnan(now.residual)
    found = {
        "weights": at.weights,
        "certificate": certificate,
        "mean": at.mean,
        "variance": at.variance,
        "dual": now.dual,
        "residual": now.residual,
    }
    kept: dict[str, Any] = {
        name: jnp.where(finite, new, getattr(search, name)) for name, new in found.items()
    }
    invalid = ~finite & (search.dual == -jnp.inf)
    met = finite & (now.residual <= tol)
    solved, stuck = met & (now.blur <= MOST_BLUR), stuck | met
    return search._replace(**kept), Evidence(solved, finite & refuted, stuck | ~finite, invalid)


def iterate(step: Step, search: Search, stages: tuple[Array, ...], watch: Watch) -> Search:
    """Take a search through those of these stages that it has yet to pass."""
    if len(stages) == 1:
        return _stage(step, search, stages[0], stages[0] != EXACT, False, watch)

    def one(stage: Array, state: Packed) -> Packed:  # one compiled loop serves them all
        rough, draft = stages[-1] != EXACT or stage != EXACT, stages[0] == DRAFT and stage == DRAFT
        return _stage(step, state.unpacked(), stage, rough, draft, watch).packed()

    return jax.lax.fori_loop(stages[0], stages[-1] + 1, one, search.packed()).unpacked()


def _stage(
    step: Step, search: Search, stage: Array, rough: Array, draft: Array, watch: Watch
) -> Search:
    """Step until there is a verdict. If it is not to be trusted, leave the next stage to go on."""

    def goes_on(state: Packed) -> jax.Array:
        pending = state.status == stage
        return pending if watch.pause is None else pending & (state.steps < watch.pause)

    def advance(state: Packed) -> Packed:
        before = state.unpacked()
        at_zero = watch.everywhere(before.steps < 0) if watch.members and watch.cold else False
        after = _judged(*step(before, Effort(rough, draft, at_zero=at_zero)), watch)
        if watch.members:  # JAX would select after packing, which XLA cannot vectorise
            after = after._replace(notes=(*after.notes, *before.notes[len(after.notes) :]))
            after = jax.tree.map(functools.partial(jnp.where, goes_on(state)), after, before)
        return after.packed()

    fresh = (search.status == NEW) | (search.status == stage) & (search.notes[-1] == _HANDED_ON)
    skipped = fresh & draft & (watch.max_steps < _LEAST_TO_DRAFT)
    notes = zip([*step.first_notes, *[0] * _NOTES], search.notes, strict=False)
    search = search._replace(
        status=jnp.where(fresh & ~skipped, stage, search.status),
        dual=jnp.where(fresh, -jnp.inf, search.dual),
        notes=tuple(jnp.where(fresh, *pair) for pair in notes),
    )
    pending = search.status == stage
    end = jax.lax.while_loop(
        lambda state: ~watch.everywhere(~goes_on(state)), advance, search.packed()
    )
    search = end.unpacked()
    if rough is False:
        return search
    # A draft only finds a start, and a sample's is dropped if it fails. Rough passes can only
    # succeed: after any other verdict, the next stage evaluates the same weights again.
    failed = pending & (search.status > Status.CONVERGED)
    hands_on = (draft & pending & (search.status >= 0)) | (rough & failed)
    return search._replace(
        weights=jnp.where(draft & watch.sampled & failed, 0, search.weights),
        status=jnp.where(hands_on, stage + 1, search.status),
        steps=jnp.where(hands_on & draft & watch.sampled, -1, search.steps - (hands_on & failed)),
        notes=(*search.notes[:-1], jnp.where(hands_on, _HANDED_ON, search.notes[-1])),
    )


def _judged(search: Search, evidence: Evidence, watch: Watch) -> Search:
    steps, status, history = search.steps + 1, search.status, search.history
    for holds, verdict in (  # later lines overrule earlier ones
        (steps >= watch.max_steps, Status.MAX_STEPS),
        (evidence.stuck, Status.STALLED),
        (evidence.solved, Status.CONVERGED),
        (evidence.solved & evidence.on_face, Status.BOUNDARY),
        (evidence.refuted, Status.INFEASIBLE),
        (evidence.invalid, Status.INVALID),
    ):
        status = jnp.where(holds, float(verdict), status)
    if history is not None:
        history = history.at[steps.astype(np.int32)].set([search.dual, search.residual])
    if watch.report is not None:
        watch.report(watch.members, steps, search.residual)
    return search._replace(status=status, steps=steps, history=history)
