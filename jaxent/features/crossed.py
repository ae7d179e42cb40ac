"""Inputs crossed with classes: the features of multinomial logistic regression."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, static
from jaxent._blocks import sum_over_blocks
from jaxent.features.base import Entrywise, FeatureMap, Inverse, Offsets, bernoulli_variances
from jaxent.features.dense import gram
from jaxent.features.preconditioners import for_classes, independence
from jaxent.inputs.labels import Labels


@pytree
class Crossed(FeatureMap):
    """f(x, y) holds the inputs x in the column of class y, and zeros in the others.

    The weights are `[d + 1, K]`, intercept last. The reference class, if any, has no column.
    The inputs are `inputs + anchor`. `unit` is the intercept's constant, or None without one.
    """

    inputs: FeatureMap
    unit: Array | None
    n_classes: int = static()
    reference: int | None = static(default=None)
    classes: tuple | None = static(default=None)
    anchor_parts: Array | None = None  # in float32, the second row is what the first has lost

    @property
    def anchor(self) -> Array | None:
        parts = self.anchor_parts
        return None if parts is None else parts[0] if len(parts) == 1 else parts[0] + parts[1]

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.inputs.rows[0], self.n_classes)

    @property
    def weight_shape(self) -> tuple[int, int]:
        columns = self.n_classes - (self.reference is not None)
        return (self.inputs.size + (self.unit is not None), columns)

    @property
    def size(self) -> int:
        return self.weight_shape[0] * self.weight_shape[1]

    @property
    def is_dense(self) -> bool:
        return self.inputs.is_dense

    @property
    def prefers_matrix(self) -> bool:
        one_score = self.is_dense and self.weight_shape[1] == 1
        return self.inputs.prefers_matrix if one_score else super().prefers_matrix

    @property
    def gains_from_float32(self) -> bool:
        return True

    @property
    def hides_ties(self) -> bool:
        return False

    @property
    def intercepts(self) -> Array:
        return np.arange(self.size) >= self.inputs.size * self.weight_shape[1]

    @property
    def eps(self) -> Array:
        if np.ndim(eps := self.inputs.eps) == 0:
            return eps
        return np.repeat(
            np.append(eps, [eps.min()] * (self.unit is not None)), self.weight_shape[1]
        )

    @property
    def work(self) -> int:
        return self.inputs.work * self.n_classes

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        inputs = self.inputs.names or tuple(f"x{j}" for j in range(self.inputs.size))
        inputs += ("intercept",) * (self.unit is not None)
        return tuple(f"{name}:{label}" for name in inputs for label in self.free_classes)

    @property
    def free_classes(self) -> tuple:
        classes = self.classes or range(self.n_classes)
        return tuple(label for i, label in enumerate(classes) if i != self.reference)

    @property
    def input_labels(self) -> list[Labels]:
        """Those of the rows of the weights."""
        if self.unit is None:
            return self.inputs.feature_labels
        return [Labels((*labels.keys, "intercept")) for labels in self.inputs.feature_labels]

    @property
    def feature_labels(self) -> list[Labels]:
        """A name, an input and a class, or either of those where it leaves no doubt."""
        classes, inputs = self.free_classes, self.input_labels
        return [
            Labels(self.names),
            *(Labels(tuple(itertools.product(labels.keys, classes))) for labels in inputs),
            *(inputs if len(classes) == 1 else [Labels(classes * self.weight_shape[0])]),
        ]

    @property
    def row_labels(self) -> Labels | None:  # type: ignore[override]
        return self.inputs.row_labels

    @property
    def outcome_labels(self) -> Labels:
        return Labels(self.classes or range(self.n_classes), made_up=self.classes is None)

    def free_columns(self, table: Array) -> jax.Array:
        """`[N, K]` without the reference class."""
        if self.reference is None:
            return table
        return jnp.concatenate([table[:, : self.reference], table[:, self.reference + 1 :]], 1)

    def scores(self, weights: Array) -> jax.Array:
        if weights.ndim > 1:
            return jax.vmap(self.scores, 1, 1)(weights)
        weights = weights.reshape(self.weight_shape)
        slopes = weights[: self.inputs.size]
        constant = 0 if self.unit is None else weights[-1] * self.unit
        if self.anchor is not None:
            constant += dot(self.anchor, slopes)
        scores = self.inputs.scores(slopes) + constant
        if self.reference is not None:
            before, after = scores[:, : self.reference], scores[:, self.reference :]
            scores = jnp.concatenate([before, jnp.zeros((len(scores), 1), scores.dtype), after], 1)
        return scores.ravel()

    def moments(self, mass: Array) -> jax.Array:
        if mass.ndim > 1:
            return jax.vmap(self.moments, 1, 1)(mass)
        mass = self.free_columns(mass.reshape(self.rows))
        moments = self.inputs.moments(mass)
        if self.unit is None:
            return moments.ravel()
        totals = mass.sum(0)
        if self.anchor is not None:
            moments += self.anchor[:, None] * totals
        return jnp.concatenate([moments, totals[None] * self.unit]).ravel()

    def entrywise(self, function: Entrywise) -> Self:
        unit = None if self.unit is None else function(jnp.asarray(self.unit))
        return dataclasses.replace(self, inputs=self.inputs.entrywise(function), unit=unit)

    def by_rows(self) -> tuple[Array, Callable[[Array], Crossed]]:
        rows, with_rows = self.inputs.by_rows()
        return rows, lambda block: dataclasses.replace(self, inputs=with_rows(block))

    def preconditioner(self, shares: Array, penalty: Array) -> Inverse:
        return for_classes(self, shares, penalty)

    def least_curvature(self, shares: Array, penalty: Array) -> Array:
        return independence(self, shares, penalty)

    def in_scale(self) -> Self:
        return dataclasses.replace(self, inputs=self.inputs.in_scale())

    def padded(self, count: int) -> Self | None:
        inputs = self.inputs.padded(count)
        return None if inputs is None else dataclasses.replace(self, inputs=inputs, classes=None)

    def variances(self, shares: Array, probs: Array) -> jax.Array:
        mass = self.free_columns(bernoulli_variances(shares, probs))
        slopes = self.inputs.moments_of_squares(mass).ravel()
        return slopes if self.unit is None else jnp.append(slopes, mass.sum(0) * self.unit**2)

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        """Σ p̃(x)·x xᵀ ⊗ (diag P − P Pᵀ), for dense inputs with no anchor."""
        inputs: Any = self.inputs
        size, classes = self.weight_shape

        def summand(fresh: Array, values: Array, shares: Array, probs: Array) -> jax.Array:
            x = dataclasses.replace(inputs, values=values).matrix
            x = jnp.pad(x, ((0, 0), (0, size - x.shape[1])), constant_values=1) * fresh[:, None]

            def by_class(table: Array) -> jax.Array:
                return (x[..., None] * self.free_columns(table)[:, None]).reshape(len(x), -1)

            variances = bernoulli_variances(shares, probs)
            if classes == 1:
                return gram(by_class(jnp.sqrt(variances)), dtype)
            within = dot(by_class(variances).T, x).reshape(size, -1, size, 1)
            between = gram(by_class(jnp.sqrt(shares)[:, None] * probs), dtype)
            between = between.reshape(self.weight_shape * 2)
            return jnp.where(jnp.eye(classes, dtype=bool)[:, None], within, -between)

        total = sum_over_blocks(summand, inputs.values, shares, probs)
        return total.reshape(self.size, self.size)

    def prepared(self, dtype: np.dtype, mask: Array | None, anchor: bool) -> tuple[Self, Offsets]:
        inputs, _ = self.inputs.prepared(dtype, None, False)
        unit = None if self.unit is None else np.ones((), dtype)
        return dataclasses.replace(self, inputs=inputs, unit=unit), (
            np.zeros((1, self.size), dtype),
        )

    def rescaled(self, dtype: np.dtype) -> tuple[Self, jax.Array]:
        inputs, scale = self.inputs.rescaled(dtype)
        scale = jnp.pad(scale, (0, self.unit is not None), constant_values=1)
        return dataclasses.replace(self, inputs=inputs), jnp.repeat(scale, self.weight_shape[1])
