"""The one loop. A method supplies its steps and their evidence, and the loop names the verdict."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, pytree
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
_LEAST_TO_DRAFT = 30  # a draft's steps are not counted, so none is made if few are allowed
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
        halves = (jnp.array(half, np.float64) for half in (scalars[:8], scalars[8:]))
        vectors = jnp.stack(self[:5]) * _units(scale)
        return Packed(vectors, jnp.stack(list(halves)), self.memory, self.history)


def _units(scale: Array) -> Array:
    if isinstance(scale, float):
        return scale
    return jnp.stack([scale, scale, scale, 1 / scale, scale**-2])


class Packed(NamedTuple):
    """A `Search` in two arrays. Each that a loop carries is a kernel, as is each eight scalars."""

    vectors: Array
    scalars: Array
    memory: Any
    history: Array | None

    @classmethod
    def blank(cls, size: int, memory: Any, history_length: int | None) -> "Packed":
        scalars = np.array([NEW, -1, -np.inf, np.inf, *[0] * _NOTES]).reshape(2, 8)
        history = None if history_length is None else np.zeros((history_length, 2))
        return cls(np.zeros((5, size)), scalars, memory, history)

    @property
    def status(self) -> Array:
        return self.scalars[..., 0, 0]

    @property
    def steps(self) -> Array:
        return self.scalars[..., 0, 1]

    def unpacked(self, scale: Array = 1.0) -> Search:
        scalars, vectors = tuple(self.scalars.ravel()), self.vectors / _units(scale)
        return Search._make((*vectors, *scalars[:4], scalars[4:], self.memory, self.history))


class Evidence(NamedTuple):
    """What a step has shown."""

    solved: Array
    refuted: Array
    stuck: Array
    invalid: Array
    on_face: Array = False


class Limits(NamedTuple):
    """When to stop. `pause` is a count of steps after which to return with no verdict."""

    max_steps: Array
    pause: Array | None = None


class Step:
    """One iteration of a method on a problem. `rough` and `draft` are as in `Effort`."""

    first_notes: tuple = ()

    def __call__(self, search: Search, rough: Array, draft: Array) -> tuple[Search, Evidence]:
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


def iterate(
    step: Step,
    search: Search,
    rough: Array | None,
    drafts: bool,
    limits: Limits,
    report: Callable | None,
) -> Search:
    """Step until there is a verdict.

    Args:
        rough: Whether to take only the draft and rough passes, or only exact ones. None is all.
        drafts: Whether a search may be at the draft stage.
    """

    def afresh(search: Search, condition: Array) -> Search:
        notes = [*step.first_notes, *[0] * _NOTES]
        return search._replace(
            dual=jnp.where(condition, -jnp.inf, search.dual),
            notes=tuple(
                jnp.where(condition, *pair) for pair in zip(notes, search.notes, strict=False)
            ),
        )

    def advance(state: Packed) -> Packed:
        stage = state.status
        is_rough, draft = stage < EXACT if rough is None else rough, drafts and stage == DRAFT
        search, evidence = step(state.unpacked(), is_rough, draft)
        steps, status = search.steps + 1, stage
        for holds, verdict in (  # later lines overrule earlier ones
            (steps >= limits.max_steps, Status.MAX_STEPS),
            (evidence.stuck, Status.STALLED),
            (evidence.solved, Status.CONVERGED),
            (evidence.solved & evidence.on_face, Status.BOUNDARY),
            (evidence.refuted, Status.INFEASIBLE),
            (evidence.invalid, Status.INVALID),
        ):
            status = jnp.where(holds, float(verdict), status)
        history = search.history
        if history is not None:
            history = history.at[steps.astype(np.int32)].set([search.dual, search.residual])
        if report is not None:
            report(steps, search.residual)
        search = search._replace(status=status, steps=steps, history=history)
        if is_rough is False:
            return search.packed()
        # A draft only finds a start, and is dropped if it fails. Rough passes can only succeed.
        failed = status > Status.CONVERGED
        hands_on = (draft & (status >= 0)) | (is_rough & failed)
        search = search._replace(
            weights=jnp.where(draft & failed, 0, search.weights),
            status=jnp.where(hands_on, stage + 1, status),
            steps=jnp.where(hands_on, jnp.where(draft, -1, steps - 1), steps),
        )
        return afresh(search, hands_on).packed()

    def goes_on(state: Packed) -> jax.Array:
        pending = is_pending(state.status, False if rough is None else rough)
        return pending if limits.pause is None else pending & (state.steps < limits.pause)

    new = search.status == NEW
    stage = jnp.where(
        drafts & (limits.max_steps >= _LEAST_TO_DRAFT), DRAFT, EXACT if rough is False else ROUGH
    )
    search = afresh(search._replace(status=jnp.where(new, stage, search.status)), new)
    return jax.lax.while_loop(goes_on, advance, search.packed()).unpacked()


def is_pending(status: Array, rough: Array) -> jax.Array:
    return status < jnp.where(rough, EXACT, 0)
