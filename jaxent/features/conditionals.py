"""The features of a pseudo-likelihood: each site of each sample is a context."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, static
from jaxent.features.base import Entrywise, FeatureMap, Inverse
from jaxent.features.dense import Dense
from jaxent.features.network import Network, NetworkFeatures
from jaxent.features.sparse import sparse

_SPARSE = 2**26  # multiplications with dense indicators, beyond which gathers are faster


@pytree
class Conditionals(NetworkFeatures):
    """A state's score is its inputs times the field that the other sites put on it.

    Attributes:
        inputs: `[N, inputs]`.
        values: Those of a spin. None for Potts sites.
        commonest: `[sites, states]`: the state of each site that sparse inputs leave out.
    """

    inputs: FeatureMap
    values: Array | None
    commonest: Array | None
    network: Network = static()

    @classmethod
    def of(cls, codes: Array, network: Network, dtype: np.dtype) -> Conditionals:
        sites, width, count = network.sites, network.width, len(codes)
        if width <= 4 or count * network.inputs**2 <= _SPARSE or isinstance(codes, jax.Array):
            values = np.array(network.states, dtype) if network.is_ising else None
            return cls(Dense(network.encoded(codes, dtype), (count,)), values, None, network)
        from scipy.sparse import csr_array  # slow to import

        columns = codes + width * np.arange(sites)
        totals = np.bincount(columns.ravel(), minlength=network.inputs).reshape(sites, width)
        kept = codes != totals.argmax(1)
        entries = np.ones(kept.sum(), dtype), columns[kept], np.r_[0, kept.sum(1).cumsum()]
        inputs = sparse(csr_array(entries, (count, network.inputs))).prepared(dtype, None, False)[0]
        return cls(inputs, None, np.eye(width, dtype=dtype)[totals.argmax(1)], network)

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inputs.rows[0] * self.network.sites, len(self.network.states)

    @property
    def work(self) -> int:
        return self.inputs.work * self.network.inputs

    @property
    def gains_from_float32(self) -> bool:
        return True

    def _by_site(self, matrix: Array) -> tuple[Array, Array]:
        """Its rows `[sites, states, columns]`, and which of them the inputs leave out."""
        assert self.commonest is not None
        return matrix.reshape(*self.commonest.shape, -1), self.commonest[..., None]

    def scores(self, weights: Array) -> jax.Array:
        fields, couplings = self.network.unpacked(weights)
        if self.commonest is not None:
            rows, left_out = self._by_site(couplings)
            usual = (rows * left_out).sum(1, keepdims=True)
            fields, couplings = fields + usual.sum((0, 1)), (rows - usual).reshape(couplings.shape)
        local = self.inputs.scores(couplings) + fields
        return (local if self.values is None else local[..., None] * self.values).ravel()

    def _input_sums(self, mass: Array) -> tuple[jax.Array, jax.Array]:
        """Of `[N, columns]`: its totals, and its products with each input."""
        totals, sums = mass.sum(0), self.inputs.moments(mass)
        if self.commonest is None:
            return totals, sums
        rows, left_out = self._by_site(sums)
        return totals, (rows + left_out * (totals - rows.sum(1, keepdims=True))).reshape(sums.shape)

    def moments(self, mass: Array) -> jax.Array:
        if self.values is not None:
            mass = mass[::2] * self.values[0] + mass[1::2] * self.values[1]
        totals, sums = self._input_sums(mass.reshape(-1, self.network.inputs))
        return self.network.packed(totals, sums + sums.T)

    @property
    def has_covariance(self) -> bool:
        return self.network.is_ising

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        """Each spin is a logistic regression on the others, whose weights it shares with them."""
        sites, spins = self.network.sites, self.inputs.matrix  # type: ignore[attr-defined]
        variances = (shares * probs.prod(1)).reshape(-1, sites) * int(
            np.ptp(self.network.states)
        ) ** 2
        fields, pairs = self.network.unpacked(jnp.arange(self.size, dtype=np.int32))

        def add(total: Array, i: Array) -> tuple[jax.Array, None]:
            is_own = fields == i
            inputs, places = jnp.where(is_own, 1, spins), jnp.where(is_own, i, pairs[i])
            return total.at[places[:, None], places].add(
                dot(inputs.T * variances[:, i], inputs)
            ), None

        return jax.lax.scan(add, jnp.zeros((self.size,) * 2, probs.dtype), fields)[0]

    def entrywise(self, function: Entrywise) -> Self:
        """For a function of a product that is the product of its values, as a square is."""
        if self.values is None:
            return self
        inputs = self.inputs.entrywise(function)
        return dataclasses.replace(self, inputs=inputs, values=function(self.values))

    def preconditioner(self, shares: Array, penalty: Array) -> Inverse:
        means = self._input_sums(jnp.asarray(shares)[:: self.network.sites, None])[1]
        return self.network.preconditioner(means, 1.0)
