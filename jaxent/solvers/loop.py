"""The one loop. A method supplies its steps and their evidence, and the loop names the verdict."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree, replaced_if
from jaxent._packed import Packed
from jaxent.models.base import Effort
from jaxent.problem import Problem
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


# Until its verdict, the status of a search is the roughest kind of pass that it may still take.
DRAFT, ROUGH, EXACT = -3, -2, -1
_STRAGGLERS = 1 / 8  # of a chunk; they are cheaper to gather with those of other chunks
_LEAST_TO_DRAFT = 30  # steps; with fewer allowed, a draft would hide or waste them


@pytree
class History:
    """Ψ and the residual at the start and after each step; NaN past the last, when traced."""

    dual: Array
    residual: Array


class Search(NamedTuple):
    """Where a search stands, in the solver's units. It holds nothing of the size of the data.

    Attributes:
        weights: The best so far. `mean`, `variance`, `dual` and `residual` are theirs.
        status: A stage while it is negative, and then a `Status`. Like all the scalars it is a
            float, so that they can be packed together.
        dual: `-inf` until the weights have been evaluated, which is not counted as a step.
        notes: The method's own scalars.
        memory: The method's own arrays.
    """

    weights: Array
    direction: Array
    certificate: Array
    mean: Array
    variance: Array
    status: Array = float(DRAFT)
    steps: Array = -1.0
    dual: Array = -np.inf
    residual: Array = np.inf
    notes: Any = ()
    memory: Any = None
    history: Array | None = None


class Evidence(NamedTuple):
    """What a step has shown. After a rough pass, `stuck` asks for exact ones."""

    solved: Array
    refuted: Array
    stuck: Array
    invalid: Array
    on_face: Array = False


class Watch(NamedTuple):
    """What the loop needs beside the step.

    Attributes:
        stages: The kinds of pass to take, in order. A lone one may be traced.
        pause: A count of steps after which to return with no verdict.
        report: Whom to tell of each step.
        members: In a sweep, the axis of the chunk.
        opening: Whether this is a sweep's first round, which leaves stragglers to the next.
        cold: Whether the search starts from zero.
        sampled: Whether drafts are of a sample. Their steps are then neither counted nor recorded.
        patient: Whether exact passes are to look for a verdict when rough ones run out of steps.
    """

    stages: tuple[Array, ...]
    max_steps: Array
    pause: Array | None
    report: Callable | None
    members: str | None
    opening: Array
    cold: bool
    sampled: bool
    patient: bool


Step = Callable[[Search, Effort], tuple[Search, Evidence]]


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to step."""

    max_steps: ClassVar[int]  # by default
    first_notes: ClassVar[Any] = ()

    @property
    def takes_many_steps(self) -> bool:
        """Whether it pays to update its state in place, and to form a solution only once."""
        return False

    def chosen_for(self, problem: Problem) -> Method:
        """With any choice made that the form of its memory depends on."""
        return self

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
    certificate, _, refuted = problem.certificate(at.weights, now, tol)
    finite = jnp.isfinite(now.dual) & ~jnp.isnan(now.residual)
    kept = replaced_if(
        finite,
        search,
        weights=at.weights,
        certificate=certificate,
        mean=at.mean,
        variance=at.variance,
        dual=now.dual,
        residual=now.residual,
    )
    invalid = ~finite & (search.dual == -jnp.inf)
    met = finite & (now.residual <= tol)
    solved, stuck = met & (now.blur <= MOST_BLUR), stuck | met
    return kept, Evidence(solved, finite & refuted, stuck | ~finite, invalid)


def iterate(step: Step, first_notes: Any, state: Packed[Search], watch: Watch) -> Packed[Search]:
    """Step until there is a verdict, a pause, or need of a pass that is not among the stages.

    What the stages decide stays a Python bool, so that a pass which cannot occur is not compiled.
    """
    first, last = watch.stages[0], watch.stages[-1]
    drafts = len(watch.stages) > 1 and first == DRAFT
    if drafts:
        first = jnp.where(watch.max_steps < _LEAST_TO_DRAFT, ROUGH, DRAFT)

    def goes_on(search: Search) -> jax.Array:
        pending = search.status <= last
        return pending if watch.pause is None else pending & (search.steps < watch.pause)

    def any_goes_on(carry: tuple[Packed[Search], Array]) -> jax.Array:
        pending = goes_on(carry[0].unpacked())
        if watch.members is None:
            return pending
        share = jax.lax.pmean(pending.astype(float), watch.members)
        return share > _STRAGGLERS * watch.opening

    def advance(carry: tuple[Packed[Search], Array]) -> tuple[Packed[Search], Array]:
        before, at_zero = carry[0].unpacked(), False if carry[1] is None else carry[1]
        stage = last if len(watch.stages) == 1 else jnp.maximum(before.status, first)
        rough = (len(watch.stages) > 1 and last != EXACT) or stage != EXACT
        effort = Effort(rough, drafts and stage == DRAFT, at_zero=at_zero)
        after = _judged(*step(before, effort), watch)
        if rough is not False:
            after = _handed_on(after, effort, first_notes, watch)
        if watch.members:  # JAX would select after packing, which XLA cannot vectorise
            after = jax.tree.map(functools.partial(jnp.where, goes_on(before)), after, before)
        return state.holding(after), None if carry[1] is None else False

    at_zero = watch.opening if watch.members and watch.cold else None
    return jax.lax.while_loop(any_goes_on, advance, (state, at_zero))[0]


def _handed_on(search: Search, effort: Effort, first_notes: Any, watch: Watch) -> Search:
    """Leave a verdict that is not to be trusted to the next stage, which starts afresh.

    A draft only finds a start, and a sample's is dropped if it fails. Rough passes can only
    succeed: after any other verdict, exact ones evaluate the same weights again.
    """
    failed, sampled = search.status > Status.CONVERGED, watch.sampled
    doubted = failed if watch.patient else failed & (search.status != Status.MAX_STEPS)
    ends = (effort.draft & (search.status >= 0)) | (effort.rough & doubted)
    afresh = {
        "status": jnp.where(effort.draft, float(ROUGH), float(EXACT)),
        "steps": jnp.where(effort.draft & sampled, -1, search.steps - failed.astype(float)),
        "dual": -np.inf,
        "notes": first_notes,
    }
    if sampled and effort.draft is not False:
        afresh["weights"] = jnp.where(effort.draft & failed, 0, search.weights)
    return replaced_if(ends, search, **afresh)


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
