"""The problem of a density. It holds a first rule, which an eager call may refine."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, is_traced, namespace, pytree, static
from jaxent.constraints import Constraints
from jaxent.densities.axes import LAST_RING, Axis, Cells
from jaxent.densities.integrand import Integrand, binomial
from jaxent.densities.rule import Check, Nodes, Rule, contracted, cut, rule_on
from jaxent.features.base import FeatureMap, default_names
from jaxent.features.dense import Dense
from jaxent.features.per_feature import FeatureOrder
from jaxent.inputs.labels import Labels
from jaxent.models.base import Model
from jaxent.models.table import Table
from jaxent.problem import Conditioned, Problem

# By the number of axes: the error that refinement aims at, and the most that passes.
AIM, PASS = {1: 1e-11, 2: 1e-9, 3: 1e-7}, {1: 1e-8, 2: 1e-7, 3: 1e-6}
MOST_ROUNDS = 150
MOST_BLUR = 1e-3  # in the log density, from the rounding of raw moments or of raw weights
MOST_FAINT = 1e-14  # probability where the prior is about to underflow
_MOST_VALUES = 2**24  # of the features at all of a rule's nodes, the finer ones too


@pytree
class Integral(Model):
    """A(w) by a rule, whose table has the features less `offset`, in the basis of `change`."""

    table: Table
    change: Array
    offset: Array

    def log_partition(self, weights: Array) -> jax.Array:
        return self.table.log_partition(dot(weights, self.change)) + dot(weights, self.offset)


@pytree
class DensityProblem(Problem):
    """Weights and `bounds` are of the user's features. The rest is of the integrand's.

    Attributes:
        rings: The cells that the rule has yet to take in, and `outside` their nodes.
        given: Raw moments as they were given, where `constraints` has those of z.
        rounding: `[k, k]`: how the rounding of each raw moment may have moved those.
        observed: The integrand at the samples, and `counts` their weights.
        doubt: Zero; or NaN in a form whose rule is not to be trusted.
    """

    axes: tuple[Axis, ...]
    rule: Rule
    rings: Cells
    outside: Nodes
    given: Constraints | None
    constraints: Constraints
    rounding: Array
    observed: Array | None
    counts: Array | None
    doubt: Array
    integrand: Integrand = static()
    statistics: FeatureMap = static()
    columns: Labels | None = static()
    dtype: np.dtype = static()
    placement: jax.sharding.NamedSharding | None = static(default=None)

    @property
    def weight_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.rule.own.values.shape[-1:]

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        labels = self.statistics.feature_labels
        return labels[0].names if labels else default_names(self.size)

    def arranged(self, data: Any, name: str) -> Any:
        return FeatureOrder(self.statistics).arrange(data, name)

    @property
    def bounds(self) -> Constraints:
        if not self.has_powers:
            return self.constraints
        raw = self.moments_from_conditioned(self.constraints.lower)
        return self.given or dataclasses.replace(self.constraints, lower=raw)

    @property
    def n_observations(self) -> Array | None:
        return None if self.counts is None else self.counts.sum()

    @property
    def has_powers(self) -> bool:
        return isinstance(self.integrand.features, int)

    def _change(self, to_z: bool) -> Array:
        """`[k, k + 1]`: each power of x in those of z from the zeroth, or each of z in x's."""
        if not self.has_powers:
            return np.eye(self.size + 1, dtype=np.int8)[1:]
        origin, scale = self.axes[0].origin, self.axes[0].scale
        return binomial(*(origin, scale) if to_z else (-origin / scale, 1 / scale), self.size)[1:]

    def to_conditioned(self, weights: Array) -> Array:
        return contracted("j,jk->k", weights, self._change(True)[:, 1:])

    def from_conditioned(self, weights: Array) -> Array:
        return contracted("j,jk->k", weights, self._change(False)[:, 1:])

    def moments_from_conditioned(self, moments: Array) -> Array:
        change = self._change(True)
        return change[:, 0] + contracted("jk,k->j", change[:, 1:], moments)

    @property
    def table(self) -> Table:
        values, log_mass, _ = self.rule.own
        features = Dense(values.reshape(-1, self.size) + self.doubt, (log_mass.size,))
        return Table(features, log_mass.reshape(1, -1), np.ones(1, values.dtype))

    @property
    def model(self) -> Integral:  # type: ignore[override]
        change = self._change(True)
        return Integral(self.table, change[:, 1:], change[:, 0])

    @property
    def work(self) -> int:
        return self.rule.own.values.size

    def conditioned(self) -> Conditioned:
        return Conditioned(self.table, self.constraints)

    def log_partition(self, weights: Array) -> jax.Array:
        return self.model.log_partition(weights).astype(self.dtype)

    def moments(self, weights: Array) -> jax.Array:
        return jax.grad(self.model.log_partition)(weights)

    def dual(self, weights: Array) -> jax.Array:
        weights = self.to_conditioned(weights)
        dual = self.constraints.reward(weights) - self.table.log_partition(weights)
        return dual.astype(self.dtype)

    def _mean_of(self, columns: Array) -> jax.Array:
        if self.counts is None:
            raise ValueError("This needs observed data: give the problem samples.")
        return dot(self.counts / self.counts.sum(), columns)

    def log_likelihood(self, weights: Array) -> jax.Array:
        weights, observed = self.to_conditioned(weights), self.observed
        logs = None if observed is None else dot(observed, jnp.append(weights, 1))
        return (self._mean_of(logs) - self.table.log_partition(weights)).astype(self.dtype)

    def empirical_moments(self) -> jax.Array:
        return self.moments_from_conditioned(self._mean_of(self.observed)[:-1]).astype(self.dtype)

    def eps(self, coefficients: Array) -> float:
        """Of the arithmetic with which the rule is checked."""
        arrays = coefficients, self.rule.own.values, self.rounding
        traced = float(np.finfo(jnp.result_type(float)).eps) if is_traced(arrays) else 0
        return max(traced, self.integrand.eps)

    def check(self, coefficients: Array) -> Check:
        eps, faintest = self.eps(coefficients), self.integrand.faintest
        if eps > 1e-10:  # the prior is in float32, whatever it could be
            faintest = faintest if faintest == -np.inf else -70.0
        return Check.of(self.rule, self.outside, coefficients, eps, self.rounding, faintest)

    def tolerance(self, coefficients: Array, table: dict[int, float]) -> float:
        return max(table[len(self.axes)], 256 * self.eps(coefficients))

    def passes(self, check: Check, coefficients: Array) -> Array:
        within = check.errors.sum() + check.beyond <= self.tolerance(coefficients, PASS)
        return within & (check.noise <= 1e-4) & (check.faint <= MOST_FAINT)

    def improved(self, halved: np.ndarray, widens: bool) -> DensityProblem | None:
        """With the next ring, and cells halved along the axes marked. None if it cannot be."""
        rule, rings, outside = self.rule, self.rings, self.outside
        ends = np.maximum(np.abs(rule.cells.low), np.abs(rule.cells.high))
        halved = halved & (rule.cells.high - rule.cells.low > 1e-14 * ends)
        chosen, along = halved.any(1), halved.argmax(1)
        parts = [cut(rule.cells.taken(chosen & (along == i)), i, 2) for i in range(len(self.axes))]
        if widens and (rings.ring < LAST_RING).any():
            taken = rings.ring == rings.ring.min()
            parts.append(rings.taken(taken))
            rings, outside = jax.tree.map(lambda x: x[~taken], (rings, outside))
        new = Cells.joined(*parts)
        count = len(new.low) + (~chosen).sum()
        if not len(new.low) or count * rule.finer.values[0].size > _MOST_VALUES:
            return None
        rule = rule.taken(~chosen).joined(rule_on(self.integrand, self.axes, new))
        return dataclasses.replace(self, rule=rule, rings=rings, outside=outside)

    def narrowest(self) -> DensityProblem:
        """Less the rings that the first rule has in case it is the only one."""
        cells, own = self.rule.cells, self.rule.own
        outer = cells.ring > cells.ring[(own.log_mass > -np.inf).any(1)].min()
        if not outer.any():
            return self
        rings, outside = jax.tree.map(
            lambda old, new: np.concatenate([old, new[outer]]),
            (self.rings, self.outside),
            (cells, own),
        )
        return dataclasses.replace(self, rule=self.rule.taken(~outer), rings=rings, outside=outside)

    def refined(self, check: Check, coefficients: Array) -> DensityProblem | None:
        """Where the check found fault. None if it found none, or nothing more can be done."""
        aim, errors = self.tolerance(coefficients, AIM), np.nan_to_num(check.errors)
        worst = errors == errors.max(1, keepdims=True)
        halved = (
            worst & (errors > max(aim / errors.size, errors.max() / 1e4)) & (errors.sum() > aim)
        )
        return self.improved(halved, check.beyond > aim)

    def concrete(self) -> DensityProblem | None:
        """In float64 on the host, if its values can be seen, as they can under an eager `grad`."""
        if self.integrand.is_traced:
            return None
        seen = jax.tree.map(known, self)
        return None if is_traced(seen) else seen

    @np.errstate(all="ignore")
    def near(self, weights: Array) -> DensityProblem:
        """With a rule that integrates these weights. If none does, whatever uses it is NaN."""
        weights, seen = known(weights), self.concrete()
        problem = jax.lax.stop_gradient(self) if seen is None else seen
        coefficients = problem.to_conditioned(weights)
        check = problem.check(coefficients)
        if seen is not None and not is_traced(weights):
            for _ in range(MOST_ROUNDS):
                if (finer := problem.refined(check, coefficients)) is None:
                    break
                problem, check = finer, finer.check(coefficients)
        else:
            problem = self
        xp = namespace(weights, check.noise)
        sizes = contracted("j,jk->k", xp.abs(weights), xp.abs(problem._change(True)[:, 1:]))
        sway = sizes[:2].sum() if self.has_powers else check.noise / problem.eps(coefficients)
        held = np.finfo(self.dtype).eps * sway <= MOST_BLUR
        doubt = xp.where(problem.passes(check, coefficients) & held, 0, np.nan)
        return dataclasses.replace(self, rule=padded(problem.rule), doubt=doubt.astype(self.dtype))

    def __repr__(self) -> str:
        support = " × ".join(f"[{x.support[0]:g}, {x.support[1]:g}]" for x in self.axes)
        return f"Problem(a density on {support}, weights [{self.integrand.size}], {self.dtype})"


def known(array: Array) -> Array:
    """With no derivative; and on the host in float64, unless it is abstract."""
    array = jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array
    if isinstance(array, jax.core.Tracer):
        return array
    array = np.asarray(array)
    return array.astype(float, copy=False) if array.dtype.kind == "f" else array


def padded(rule: Rule) -> Rule:
    """In order along the first axis, and with empty cells up to a number that recurs."""
    if is_traced(rule):
        return rule
    order = np.argsort(rule.cells.low[:, 0], kind="stable")
    step = max(64, 1 << max(len(order).bit_length() - 2, 0))
    spare = rule.taken(order[-1:].repeat(-len(order) % step))
    own, finer = (x._replace(log_mass=x.log_mass - np.inf) for x in (spare.own, spare.finer))
    return rule.taken(order).joined(Rule(spare.cells._replace(low=spare.cells.high), own, finer))
