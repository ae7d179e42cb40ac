"""The spins and their products in pairs, for every state or for some."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot, pytree, static
from jaxent._blocks import sum_over_blocks
from jaxent.features.base import Inverse
from jaxent.features.network import Network, NetworkFeatures

_AT_ONCE = 5  # spins in one matrix product of the transform


@pytree
class AllStates(NetworkFeatures):
    """All 2ⁿ states, counted in binary with the first spin as the highest digit.

    A product of spins is known by its bit mask. The scores are a Walsh–Hadamard transform of the
    weights at their masks, and the transposed transform of P holds every moment of every order.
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
    def masks(self) -> np.ndarray:
        bits = [1 << i for i in reversed(range(self.network.sites))]
        return np.array([*bits, *map(sum, itertools.combinations(bits, 2))], np.int32)

    @property
    def product_masks(self) -> np.ndarray:
        """`[k, k]`. The square of a spin is itself in 0/1, and one in ±1."""
        product = np.bitwise_or if self.network.states[0] == 0 else np.bitwise_xor
        return product.outer(self.masks, self.masks)

    def scores(self, weights: Array) -> jax.Array:
        """As one matrix product: each half of the spins is a field for the other."""
        network, (fields, couplings) = self.network, self.network.unpacked(weights)
        sites = network.sites // 2, network.sites - network.sites // 2
        parts = first, last = np.s_[: sites[0] * network.width], np.s_[sites[0] * network.width :]
        halves = [self._inputs(count, weights.dtype) for count in sites]
        rows, columns = (
            ((fields[part] + dot(half, couplings[part, part] / 2)) * half).sum(1)
            for half, part in zip(halves, parts, strict=True)
        )
        across = dot(dot(halves[0], couplings[first, last]), halves[1].T)
        return (across + rows[:, None] + columns).ravel()

    def _inputs(self, sites: int, dtype: np.dtype) -> jax.Array:
        base = len(self.network.states)
        codes = digits_of(jax.lax.iota(np.int32, base**sites), base, sites)
        return self.network.encoded(codes, dtype)

    def all_moments(self, mass: Array) -> jax.Array:
        """Σ mass·product for every mask."""
        one = np.array([[1, state] for state in self.network.states], mass.dtype)
        n = self.network.sites
        for spins in np.array_split(range(n), -(-n // _AT_ONCE)):
            # Each product takes the leading digits, and leaves them last.
            kernel = functools.reduce(np.kron, [one] * len(spins))
            mass = dot(mass.reshape(len(kernel), -1).T, kernel)
        return mass.ravel()

    def moments(self, mass: Array) -> jax.Array:
        return self.all_moments(mass)[self.masks]

    def moments_of_squares(self, mass: Array) -> jax.Array:
        return self.all_moments(mass)[self.product_masks.diagonal()]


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

    def preconditioner(self, shares: Array, penalty: Array) -> Inverse:
        return self.network.preconditioner(self.spins.mean(0), 0.5)


def digits_of(numbers: Array, base: int, length: int) -> Array:
    """`[..., length]`, the highest first."""
    return numbers[..., None] // base ** np.arange(length, dtype=np.int32)[::-1] % base
