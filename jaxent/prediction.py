"""A fitted model, applied to new data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import duality
from jaxent._arrays import Array, Logits, dot, is_traced
from jaxent._compiled import compiled
from jaxent._float64 import joined, widen, widened
from jaxent.constructors.assembly import Data, rounding_of
from jaxent.constructors.conditional import of_candidates
from jaxent.constructors.outcomes import Outcomes
from jaxent.constructors.priors import logarithm, read_prior
from jaxent.constructors.targets import Goals
from jaxent.densities.problem import DensityProblem
from jaxent.distributions import pdf
from jaxent.features.base import FeatureMap
from jaxent.features.coding import coded
from jaxent.fitting.solution import Solution
from jaxent.inputs.arrays import numbers
from jaxent.inputs.checks import reworded
from jaxent.inputs.labels import Labels
from jaxent.inputs.matching import checksum, require_rows, row_index
from jaxent.inputs.sequences import count_tokens, read_flags, read_lengths
from jaxent.network_problem import NetworkProblem
from jaxent.networks import probs_of_new
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.sequence_problem import ChainProblem
from jaxent.table_problem import TableProblem, require_table
from jaxent.trellis import Trellis

Parts = tuple[Array, Array]  # an array as it was narrowed, and what it lost

_OLD_NAMES = "^(features|columns|dicts|X)\\b"
_NO_PRIOR = (
    "The model was fitted with a prior that does not extend to the new {}. Pass theirs as prior=, "
    "on the same scale."
)


@on_automatic_axes
def predict(
    solution: Solution | Any,
    problem: Problem,
    new: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    prior: Any = None,
    groups: Any = None,
) -> jax.Array:
    """The fitted probabilities of new data, coded as the problem's own data was.

    A classifier or a conditional problem gives P(y|x), `[N, Y]`, or one for each row with `groups`.
    A chain gives each token's marginals, `[tokens, K]`.
    A moment problem gives q·exp(w·f) / Z for each row. That Z is the fitted one, so new cells are
    on the scale of the old, and need not sum to one. A density gives its value at each point. An
    Ising model gives the probability of each row of spins; a pseudo-likelihood gives that of each
    state of each site given the rest, `[N, sites, states]`.

    Args:
        solution: The fit, or its weights.
        problem: The problem that it solves.
        new: Raw data in the form of the training data, or a feature map. Columns are matched by
            name, and a frame may have others besides. Levels, classes, the intercept and the
            reference class are those of the fit. A new level switches on no indicator.
        lengths: For a chain, the number of tokens in each new sequence. By default there is one.
        mask: Which new candidates, or which labels of each token, are available.
        prior: That of the new data. It is needed if the fit had a prior for each context or
            outcome; one that all contexts shared is reused. A moment problem also takes a scalar.
        groups: For a long table, the id of each row's choice set.

    >>> import jaxent
    >>> die = jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5)
    >>> print(jaxent.predict(jaxent.solve(die), die, [6, 7]).round(3))
    [0.347 0.504]
    """
    given = New(new, lengths, mask, prior, groups)
    if isinstance(problem, DensityProblem):
        given.refuse("A density has its own support and prior", *New._fields[1:])
        return pdf(solution, problem, new)
    if isinstance(problem, NetworkProblem):
        given.refuse("This is an Ising or a Potts model", *New._fields[1:])
        return probs_of_new(solution, problem, new)
    fitted = Fitted.of(solution, problem, "predict")
    if isinstance(problem, ChainProblem):
        marginals = fitted.trellis(given)[0].marginals().astype(problem.dtype)
        return marginals if is_traced(marginals) else jax.device_put(marginals)
    with reworded(_OLD_NAMES, "new"):
        features, source = fitted.candidates(given)
        if source is not None:
            return _probs(fitted.weights, fitted.lost, source)
        return _on_fitted_scale(_mass, fitted, features, prior)


class New(NamedTuple):
    """New data, and what goes with it."""

    data: Any
    lengths: Any
    mask: Any
    prior: Any
    groups: Any

    def refuse(self, reason: str, *names: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise ValueError(f"{reason}, so it takes no {' and no '.join(given)}.")


class Fitted(NamedTuple):
    """Flat weights, what they lost in float32, and a problem that lists outcomes or labels."""

    weights: Array
    lost: Array | None
    problem: Any

    @classmethod
    def of(cls, solution: Solution | Any, problem: Problem, caller: str) -> Fitted:
        if not isinstance(problem, Problem):
            raise TypeError(
                f"{caller} takes a solution and then a Problem, not {type(problem).__name__}."
            )
        problem = problem if isinstance(problem, ChainProblem) else require_table(problem, caller)
        is_fit = isinstance(solution, Solution)
        weights = duality.flat_weights(solution.weights if is_fit else solution, problem)
        lost = solution.remainder.ravel() if is_fit and solution.remainder is not None else None
        return cls(weights, lost, problem)

    def trellis(self, new: New) -> tuple[Trellis, Array]:
        """A chain's paths, and the checksum of the tokens' index."""
        new.refuse("A chain's sequences are given by lengths=", "prior", "groups")
        if new.data is None:
            new.refuse("With no new data, a chain uses its own sequences", "lengths")
            trellis, index = Trellis.of_fit(*self), self.problem.index
        else:
            with reworded(_OLD_NAMES, "new"):
                inputs = coded(self.problem.inputs.map, new.data, False)
            tokens, index = count_tokens(inputs, "new"), checksum(inputs.row_labels)
            lengths = read_lengths(tokens if new.lengths is None else new.lengths, tokens, "new")
            trellis = Trellis.of_new(*self, inputs, lengths)
        if new.mask is None:
            return trellis, index
        same = require_rows(np.zeros(()), row_index(new.mask, "mask"), index, "mask") == 0
        classes = Labels(self.problem.classes)
        mask = read_flags(new.mask, "mask", (trellis.lanes.tokens, len(classes)), None, classes)
        return trellis.masked(same & mask), index

    def candidates(self, new: New) -> tuple[FeatureMap, TableProblem | None]:
        """A table's new features; and if it has contexts, the problem that they make."""
        new.refuse("This problem is no chain", "lengths")
        problem, prior = self.problem, new.prior
        features = coded(problem.features, new.data, new.groups is not None)
        if len(problem.features.rows) == 1:
            new.refuse("A moment problem has one context", "mask", "groups")
            return features, None
        prior = _prior_of_candidates(problem, features) if prior is None else prior
        given = Data(mask=new.mask, prior=prior)
        return features, of_candidates(features, new.groups, given, Goals(), problem.dtype)

    def table(self, new: New) -> tuple[Array, TableProblem, Array]:
        """log P `[N, Y]`, a problem with its layout, and the checksum of its index."""
        if new.data is None:
            new.refuse("With no new data, a table uses its own", *New._fields[1:])
            return _log_probs(*self), self.problem, self.problem.layout.index
        with reworded(_OLD_NAMES, "new"):
            features, source = self.candidates(new)
            if source is not None:
                return _log_probs(self.weights, self.lost, source), source, source.layout.index
            return (
                _on_fitted_scale(_log_shares, self, features, new.prior),
                self.problem,
                checksum(None),
            )


def _in_float64(formula: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile a formula of weights and a problem so that large weights can cancel in it."""

    def narrow(weights: Array, lost: Array | None, *rest: Any) -> jax.Array:
        return formula(weights, *rest)

    def wide(weights: Array, lost: Array | None, *rest: Any) -> jax.Array:
        return formula(joined(weights, lost), *widen(rest)).astype(np.float32)

    def either(weights: Array, lost: Array | None, problem: TableProblem, *rest: Any) -> jax.Array:
        chosen = narrow if problem.dtype == np.float64 else widened(wide, narrow)
        return chosen(weights, lost, problem, *rest)

    return compiled(either)


_probs, _log_probs = map(_in_float64, (duality.probs, duality.table_of_log_probs))


def _prior_of_candidates(problem: TableProblem, features: FeatureMap) -> Logits | None:
    shared = problem.layout.shared_log_prior
    fitted, new = problem.features.outcome_labels, features.outcome_labels
    same_outcomes = fitted is None or new is None or fitted.same_as(new)
    if shared is not None and features.rows[1:] == shared.shape and same_outcomes:
        return Logits(shared)
    if problem.layout.has_prior:
        raise ValueError(_NO_PRIOR.format("candidates"))
    return None


def _on_fitted_scale(formula: Callable, fitted: Fitted, features: FeatureMap, prior: Any) -> Array:
    problem, outcomes = fitted.problem, Outcomes(features, "new")
    if prior is None and problem.layout.has_prior:
        raise ValueError(_NO_PRIOR.format("outcomes"))

    def read(data: Any) -> Array:
        values = numbers(data, "prior")
        return values if values.ndim == 0 else outcomes.prior(data)

    prior = read_prior(prior, read)
    log_prior = np.zeros(()) if prior is None else logarithm(prior, problem.dtype)
    features, offsets = features.prepared(problem.dtype, None, True)
    parts = [
        (x.astype(problem.dtype), *rounding_of((x,), problem.dtype)) for x in (log_prior, *offsets)
    ]
    return formula(*fitted, features, parts[0], parts[1:])


def _log_mass(
    weights: Array,
    fitted: TableProblem,
    features: FeatureMap,
    log_prior: Parts,
    offsets: list[Parts],
) -> jax.Array:
    old_prior = jnp.zeros((), fitted.dtype) if fitted.log_prior is None else fitted.log_prior[0]
    level = jax.lax.stop_gradient(old_prior.max())
    log_total = jax.nn.logsumexp(fitted.features.scores(weights) + (old_prior - level))
    rounded, rest = map(jnp.hstack, zip(*offsets, strict=True))
    shift = rounded - jnp.hstack(fitted.offsets)
    shift += rest - jnp.hstack(fitted.layout.offset_rounding or ())
    scores = features.scores(weights) + dot(shift[0], weights)
    return scores + (log_prior[0] - level + log_prior[1]) - log_total


_mass = _in_float64(lambda *given: jnp.exp(_log_mass(*given)))
_log_shares = _in_float64(lambda *given: jax.nn.log_softmax(_log_mass(*given))[None])
