"""The spins and their products in pairs, for every state or for some."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, static
from jaxent._blocks import sum_over_blocks
from jaxent.features.base import Inverse
from jaxent.features.network import Network, NetworkFeatures

_IN_CACHE = 16  # spins that vary within a block of states


@pytree
class AllStates(NetworkFeatures):
    """All 2ⁿ states, counted in binary with the first spin as the highest digit.

    A product of spins is known by its bit mask. The Walsh–Hadamard transform of P (in 0/1, its
    sum over supersets) holds the mean of every product, of any order, at its mask.
    """

    network: Network = static()

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.network.states) ** self.network.sites,)

    @property
    def work(self) -> int:
        return self.rows[0] * self.network.sites

    @property
    def prefers_matrix(self) -> bool:
        return True

    @property
    def has_covariance(self) -> bool:
        return True

    @property
    def blocks(self) -> int:
        return 2 ** max(self.network.sites - _IN_CACHE, 0) if self.network.is_ising else 1

    @property
    def masks(self) -> np.ndarray:
        bits = [1 << i for i in reversed(range(self.network.sites))]
        return np.array([*bits, *map(sum, itertools.combinations(bits, 2))], np.int32)

    @property
    def product_masks(self) -> np.ndarray:
        """`[k, k]`. The square of a spin is itself in 0/1, and one in ±1."""
        product = np.bitwise_or if self.network.states[0] == 0 else np.bitwise_xor
        return product.outer(self.masks, self.masks)

    def factors(self, weights: Array) -> tuple[jax.Array, jax.Array]:
        """The scores are `left @ right`, since half of the sites are a field for the others.

        `left` is cut into blocks, on a first axis, whose scores fit in cache.
        """
        network, (fields, couplings) = self.network, self.network.unpacked(weights)
        sites = network.sites // 2, network.sites - network.sites // 2
        parts = first, last = np.s_[: sites[0] * network.width], np.s_[sites[0] * network.width :]
        halves = [self._inputs(count, weights.dtype) for count in sites]
        rows, columns = (
            ((fields[part] + dot(half, couplings[part, part] / 2)) * half).sum(1)
            for half, part in zip(halves, parts, strict=True)
        )
        left = jnp.column_stack([dot(halves[0], couplings[first, last]), rows, jnp.ones_like(rows)])
        right = jnp.vstack([halves[1].T, jnp.ones_like(columns), columns])
        return left.reshape(self.blocks, -1, len(right)), right

    def scores(self, weights: Array) -> jax.Array:
        left, right = self.factors(weights)
        return dot(left.reshape(-1, len(right)), right).ravel()

    def _inputs(self, sites: int, dtype: np.dtype) -> jax.Array:
        base = len(self.network.states)
        codes = digits_of(jax.lax.iota(np.int32, base**sites), base, sites)
        return self.network.encoded(codes, dtype)

    def _transform(self, mass: Array) -> jax.Array:
        """From `[states, ...]`, Σ mass·product for each mask: `[..., masks]`, flat."""
        (low, high), spins = self.network.states, len(mass).bit_length() - 1

        def one(mass: Array) -> jax.Array:
            """Takes the first digit, and leaves it last."""
            down, up = mass.reshape(2, -1)
            return jnp.stack([down + up, low * down + high * up], 1).ravel()

        def two(_: Array, mass: Array) -> jax.Array:
            a, b, c, d = mass.reshape(4, -1)
            sums, products = (a + c, b + d), (low * a + high * c, low * b + high * d)
            parts = [x for p, q in (sums, products) for x in (p + q, low * p + high * q)]
            return jnp.stack(parts, 1).ravel()

        mass = one(mass) if spins % 2 else mass.ravel()
        return jax.lax.fori_loop(0, spins // 2, two, mass) if spins > 1 else mass

    @property
    def _low_orders(self) -> np.ndarray:
        return np.flatnonzero(np.bitwise_count(np.arange(self.rows[0] // self.blocks)) <= 4)

    def block_moments(self, mass: Array) -> jax.Array:
        """Those up to the fourth order, of the spins that vary within a block."""
        return self._transform(mass.ravel())[self._low_orders.astype(np.int32)]

    def joined(self, moments: Array, *masks: np.ndarray) -> list[jax.Array]:
        """Σ mass·product for some masks, from the `block_moments` of every block."""
        table, found = self._transform(moments), []
        for high, low in (np.divmod(x, self.rows[0] // self.blocks) for x in masks):
            places = np.searchsorted(self._low_orders, low) * self.blocks + high
            found.append(table[places.astype(np.int32)])
        return found

    def _sums(self, mass: Array, masks: np.ndarray) -> jax.Array:
        if mass.ndim > 1:
            return jnp.moveaxis(
                jax.lax.map(lambda x: self._sums(x, masks), jnp.moveaxis(mass, -1, 0)), 0, -1
            )
        return self.joined(jax.lax.map(self.block_moments, mass.reshape(self.blocks, -1)), masks)[0]

    def moments(self, mass: Array) -> jax.Array:
        return self._sums(mass, self.masks)

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        mean = self.moments(probs[0])
        return self._sums(probs[0], self.product_masks) - jnp.outer(mean, mean)

    def moments_of_squares(self, mass: Array) -> jax.Array:
        return self._sums(mass, self.product_masks.diagonal())


@pytree
class SomeStates(NetworkFeatures):
    """The states `[n, spins]` that a sampler drew."""

    spins: Array
    network: Network = static()

    @property
    def rows(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.spins.shape[:1]

    @property
    def work(self) -> int:
        return self.spins.size * self.network.sites

    @property
    def has_covariance(self) -> bool:
        return True

    @property
    def gains_from_float32(self) -> bool:
        return True

    def scores(self, weights: Array) -> jax.Array:
        fields, couplings = self.network.unpacked(weights)
        return ((fields + dot(self.spins, couplings / 2)) * self.spins).sum(1)

    def moments(self, mass: Array) -> jax.Array:
        def sums(fresh: Array, spins: Array, mass: Array) -> tuple[jax.Array, jax.Array]:
            weighted = spins * (mass * fresh)[:, None]
            return weighted.sum(0), dot(weighted.T, spins)

        return self.network.packed(*sum_over_blocks(sums, self.spins, mass))

    def moments_of_squares(self, mass: Array) -> jax.Array:
        is_binary = self.network.states[0] == 0
        return self.moments(mass) if is_binary else jnp.full(self.size, mass.sum())

    def covariance(self, shares: Array, probs: Array, dtype: Any) -> jax.Array:
        (first, second), mean = np.triu_indices(self.network.sites, 1), self.moments(probs[0])

        def squares(fresh: Array, spins: Array, mass: Array) -> jax.Array:
            deviations = jnp.hstack([spins, spins[:, first] * spins[:, second]]) - mean
            return dot(deviations.T * (mass * fresh), deviations)

        return sum_over_blocks(squares, self.spins, probs[0])

    def preconditioner(self, shares: Array, penalty: Array) -> Inverse:
        return self.network.preconditioner(self.spins.mean(0), 0.5)


def digits_of(numbers: Array, base: int, length: int) -> Array:
    """`[..., length]`, the highest first."""
    return numbers[..., None] // base ** np.arange(length, dtype=np.int32)[::-1] % base
