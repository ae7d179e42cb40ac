"""The one loop and the one stopping rule. A method supplies the steps."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxent._arrays import Array, cast_floats, dot, pytree, static
from jaxent.solvers.standard import Point, Standard


class Status(enum.IntEnum):
    """How a solve ended.

    Attributes:
        CONVERGED: The residual is within `tol`.
        BOUNDARY: The constraints hold, but only as some weights diverge. `probs` is the limit.
        INFEASIBLE: A certificate shows that no distribution meets the constraints.
        MAX_STEPS: The steps ran out.
        STALLED: No step makes progress at this precision.
        INVALID: Traced input holds a bad value, such as NaN or a negative count.
    """

    CONVERGED = 0
    BOUNDARY = 1
    INFEASIBLE = 2
    MAX_STEPS = 3
    STALLED = 4
    INVALID = 5


_RUNNING, _UNCONFIRMED = -1, -2
_STEPS_TO_FINISH = 30


@pytree
class Evidence:
    """What a step has learned, beyond the residual.

    Attributes:
        direction: The certificate, if `refuted` or `fading`.
        refuted: No distribution meets the constraints.
        fading: The step only drains outcomes of their mass, as on the way to a face.
        finished: Further steps would change nothing that matters, if the residual is small.
        stuck: Further steps are pointless, whatever the residual.
        unresolved: Ψ still rises along a direction too flat for the residual to show.
    """

    direction: Array
    refuted: Array = False
    fading: Array = False
    finished: Array = True
    stuck: Array = False
    unresolved: Array = False


Step = Callable[[Point, Any], tuple[Point, Any, Evidence]]


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to step. One with a `budget` is a shortcut, and hands on what it leaves unsettled."""

    budget: int | None = dataclasses.field(default=None, init=False, repr=False)
    narrow: bool = dataclasses.field(default=False, init=False, repr=False)  # works in float32

    @property
    def starts_unseen(self) -> bool:
        """Whether the first step only evaluates the start, and so does not count."""
        return False

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        """The first point, the method's memory, what is known so far, and the step function."""
        raise NotImplementedError

    def is_useful(self, problem: Standard, end: Point) -> Array:
        """Whether the next method should go on from where this one failed to settle."""
        return jnp.isfinite(end.residual)


@dataclasses.dataclass(frozen=True)
class Confirm(Method):
    """Takes no step: it judges in float64 what a float32 method found."""

    budget: int | None = 0

    def start(
        self, problem: Standard, weights: Array, tol: Array
    ) -> tuple[Point, Any, Evidence, Step]:
        _, probs, log_z = problem.softmax(weights)
        narrow, narrow_probs = cast_floats((problem, probs), jnp.float32)
        variance = narrow.features.variances(narrow.shares, narrow_probs)  # only a unit of measure
        point = problem.point(
            weights, log_z, problem.shortfall(probs), variance.astype(probs.dtype)
        )
        evidence = Evidence(weights)
        return point, None, evidence, lambda point, _: (point, None, evidence)


@pytree
class History:
    """Ψ and the residual at the start and after each step; NaN past the last, when traced."""

    dual: Array
    residual: Array


@pytree
class Search:
    """Where a search stands. It holds nothing of the size of the outcomes."""

    weights: Array
    steps: Array
    history: History | None
    status: Array = None
    residual: Array = None
    dual: Array = None
    shortfall: Array = None
    certificate: Array = None

    @property
    def converged(self) -> jax.Array:
        """At the precision that the last method worked in."""
        return (self.status == Status.CONVERGED) | (self.status == _UNCONFIRMED)

    @property
    def unsettled(self) -> jax.Array:
        return (self.status < 0) | (self.status >= Status.MAX_STEPS)


@pytree
class Limits:
    """When to stop, and whom to tell of each step."""

    tol: Array
    max_steps: Array
    report: Callable[[int, float], None] | None = static(default=None)


def iterate(method: Method, problem: Standard, search: Search, limits: Limits) -> Search:
    """Step from where `search` stands until there is a verdict."""
    if not method.narrow:
        return _iterate(method, problem, search, limits)
    limits = dataclasses.replace(limits, tol=jnp.maximum(0.9 * limits.tol, 1e-5))
    end = cast_floats(
        _iterate(method, *cast_floats((problem, search, limits), jnp.float32)), jnp.float64
    )
    # Only float64 gives verdicts.
    status = jnp.where(end.status == Status.CONVERGED, _UNCONFIRMED, jnp.int32(Status.STALLED))
    return dataclasses.replace(end, status=status)


def _iterate(method: Method, problem: Standard, search: Search, limits: Limits) -> Search:
    last = limits.max_steps
    if method.budget is not None:
        last = jnp.minimum(last, search.steps + method.budget)

    def judge(point: Point, evidence: Evidence, steps: Array, history: History | None) -> Search:
        met = (point.residual <= limits.tol) & jnp.logical_not(evidence.unresolved)
        over = evidence.stuck | (steps >= last)
        solved = met & (evidence.finished | (over & (method.budget is None)))
        status = jnp.int32(_RUNNING)
        for verdict, holds in (  # later lines overrule earlier ones
            (Status.MAX_STEPS, over),
            (Status.STALLED, evidence.stuck | jnp.isnan(point.residual)),
            (Status.CONVERGED, solved),
            (Status.BOUNDARY, solved & evidence.fading),
            (Status.INFEASIBLE, evidence.refuted),
        ):
            status = jnp.where(holds, jnp.int32(verdict), status)
        if history is not None:
            history = History(
                history.dual.at[steps].set(point.dual),
                history.residual.at[steps].set(point.residual),
            )
        return Search(
            point.weights,
            steps,
            history,
            status,
            point.residual,
            point.dual,
            point.shortfall,
            evidence.direction,
        )

    def advance(state: tuple[Point, Any, Search]) -> tuple[Point, Any, Search]:
        point, memory, now = state
        point, memory, evidence = step(point, memory)
        if limits.report is not None:
            jax.debug.callback(limits.report, now.steps + 1, point.residual)
        return point, memory, judge(point, evidence, now.steps + 1, now.history)

    point, memory, evidence, step = method.start(problem, search.weights, limits.tol)
    if search.status is not None:
        evidence = dataclasses.replace(evidence, finished=search.converged)
    steps = search.steps - 1 if method.starts_unseen else search.steps
    state = (point, memory, judge(point, evidence, steps, search.history))
    if method.budget == 0:
        return state[2]
    point, _, end = jax.lax.while_loop(lambda state: state[2].status == _RUNNING, advance, state)
    if method.budget is None:
        return end
    # Steps that are thrown away are not counted, and none are kept that would leave too few.
    useful = method.is_useful(problem, point) & (limits.max_steps - end.steps >= _STEPS_TO_FINISH)
    kept = useful | ~end.unsettled
    return dataclasses.replace(
        end,
        weights=jnp.where(kept, end.weights, search.weights),
        steps=jnp.where(kept, end.steps, search.steps),
    )


def refutes(problem: Standard, point: Point, direction: Array, tol: Array) -> tuple[Array, Array]:
    """Make a certificate u of a direction, and say whether it proves the constraints infeasible.

    It does if Σ min(u·lower, u·upper) exceeds the most that u·f can average, by more than the
    tolerance and rounding could explain.
    """
    constraints = problem.constraints
    if problem.joint is not None:  # the data themselves meet the constraints
        return direction, False
    u = jnp.where(constraints.variance == 0, constraints.admissible(direction), 0)
    scores = problem.scores(u)
    if problem.log_prior is not None:
        scores = jnp.where(problem.log_prior == -jnp.inf, -jnp.inf, scores)
    bound = constraints.bound(u)
    excess = dot(u, bound) - jnp.sum(problem.shares * scores.max(1))
    slack = point.allowance + 4 * problem.eps * jnp.abs(bound) + tol * jnp.sqrt(point.variance) / 2
    return u, excess > dot(jnp.abs(u), slack)
