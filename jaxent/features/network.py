"""Sites that interact in pairs: how the weights of Ising and Potts models are laid out."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxent import _lapack
from jaxent._arrays import HIGHEST, Array, dot, namespace
from jaxent.features.base import FeatureMap, Inverse
from jaxent.inputs.labels import Labels

_RARE = 7e-3  # of a site's curvature, what its rare states get so that they do not overshoot
_GAUGE = 1e-3  # of a block's curvature, what stands in for none so that rounding does not grow


@dataclasses.dataclass(frozen=True)
class Network:
    """A field for each input, then a block of couplings for each pair of sites i < j, by rows.

    A spin is one input, its value. A Potts site has an indicator for each state.

    Attributes:
        states: The two values of a spin, or the labels of a Potts site's states.
        labels: Those of the sites.
    """

    sites: int
    states: tuple
    is_ising: bool
    labels: Labels | None = None

    @property
    def width(self) -> int:
        """The inputs of one site."""
        return 1 if self.is_ising else len(self.states)

    @property
    def inputs(self) -> int:
        return self.sites * self.width

    @property
    def size(self) -> int:
        return self.inputs + math.comb(self.sites, 2) * self.width**2

    @property
    def work(self) -> int:
        """Whatever is compiled for a network visits many states, however few its weights."""
        return self.size * 2**10

    @property
    def codebook(self) -> np.ndarray:
        """`[states, width]`: the inputs of a site in each state."""
        return np.array(self.states)[:, None] if self.is_ising else np.eye(self.width, dtype=int)

    @property
    def site_names(self) -> tuple[str, ...]:
        unnamed = self.labels is None or self.labels.is_positions
        return tuple(f"s{i}" for i in range(self.sites)) if unnamed else self.labels.names  # type: ignore[union-attr]

    @property
    def names(self) -> tuple[str, ...]:
        sites = [
            [site] if self.is_ising else [f"{site}={state}" for state in self.states]
            for site in self.site_names
        ]
        pairs = (f"{a}:{b}" for x, y in itertools.combinations(sites, 2) for a in x for b in y)
        return (*itertools.chain(*sites), *pairs)

    def encoded(self, codes: Array, dtype: np.dtype) -> Array:
        """`[N, inputs]`, from the number of each site's state."""
        book = namespace(codes).asarray(self.codebook, dtype)
        return book[codes].reshape(len(codes), codes.shape[1] * self.width)

    def unpacked(self, weights: Array) -> tuple[jax.Array, jax.Array]:
        """The fields `[inputs]`, and the symmetric couplings `[inputs, inputs]`."""
        width, size = self.width, self.inputs
        if self.sites == 1:
            return weights, jnp.zeros((size, size), weights.dtype)
        i, j = (jax.lax.broadcasted_iota(np.int32, (self.sites,) * 2, axis) for axis in (0, 1))
        places = jnp.where(i < j, i * (2 * self.sites - i - 1) // 2 + j - i - 1, 0)
        blocks = jnp.asarray(weights[size:]).reshape(-1, width, width)
        blocks = blocks.at[places].get(mode="promise_in_bounds")
        upper = jnp.where((i < j)[..., None, None], blocks, 0).swapaxes(1, 2).reshape(size, size)
        return weights[:size], upper + upper.T

    def packed(self, fields: Array, couplings: Array) -> jax.Array:
        """The inverse of `unpacked`. It reads only the blocks above the diagonal."""
        pair = jax.lax.iota(np.int32, math.comb(self.sites, 2))
        starts = np.cumsum(np.r_[0, self.sites - 1 : 0 : -1]).astype(np.int32)
        i = jnp.searchsorted(starts, pair, "right").astype(np.int32) - 1
        blocks = couplings.reshape(self.sites, self.width, self.sites, self.width).swapaxes(1, 2)
        blocks = jnp.asarray(blocks).at[i, pair - jnp.asarray(starts)[i] + i + 1]
        return jnp.concatenate([fields, blocks.get(mode="promise_in_bounds").ravel()])

    def preconditioner(self, means: Array, overlap: float) -> Inverse:
        """The inverse curvature of independent sites whose inputs have these means.

        About the means, and in the principal axes of each site, that curvature is diagonal. A
        coupling has `overlap` times the curvature of each of its fields, per unit of the other's
        variance.
        """
        sites, width = self.sites, self.width
        means = means.reshape(sites, width)
        if self.is_ising:
            low, high = self.states
            spreads, axes = (means - low) * (high - means), jnp.ones_like(means)[..., None]
        else:
            identity = np.eye(width, dtype=means.dtype)
            spreads, axes = _lapack.eigh(means[..., None] * (identity - means[:, None]))
        spreads = jnp.maximum(spreads, 0)
        totals = spreads.sum(1, keepdims=True)
        shares = jnp.where(totals > 0, spreads / totals, 1 / width)

        def turned(fields: Array, couplings: Array, axes: Array) -> tuple[Array, Array]:
            if self.is_ising:
                return fields, couplings
            turn = functools.partial(jnp.einsum, "iab,iax->ibx", axes, precision=HIGHEST)

            def rows(matrix: Array) -> jax.Array:
                return turn(matrix.reshape(sites, width, -1)).reshape(matrix.shape)

            return rows(fields), rows(rows(couplings).T)

        def levelled(values: Array) -> tuple[Array, Array]:
            """The mean of each block, in every place of it."""
            parts = values[: self.inputs].reshape(-1, width), values[self.inputs :]
            blocks = parts[0], parts[1].reshape(-1, width**2)
            flat = [jnp.repeat(x.mean(1), x.shape[1]) for x in blocks]
            return self.unpacked(jnp.concatenate(flat))

        centre = jnp.einsum("iab,ia->ib", axes, means, precision=HIGHEST).ravel()

        def inverse(_: Array, variance: Array, added: Array, free: Array) -> Array:
            level = variance[: self.inputs].reshape(sites, width).mean(1, keepdims=True)
            own = (level * (width * shares + _GAUGE)).ravel()
            held, tied = levelled(added)
            cross = overlap * jnp.outer(own, (spreads + _GAUGE * totals / width).ravel())
            # A penalty on a field keeps it from taking up the mean of what its couplings add.
            taken = own / (own + held)
            cross += jnp.outer(taken * held, centre**2)
            firm = own + held + _RARE * level.repeat(width)
            scale = jnp.where(tied > 0, 1 / (cross + cross.T + tied), 0)

            def apply(vector: Array) -> jax.Array:
                fields, couplings = turned(*self.unpacked(vector * free), axes)
                shift = jnp.outer(taken * fields, centre)
                couplings = (couplings - shift - shift.T) * scale
                fields = fields / firm - taken * dot(couplings, centre)
                return self.packed(*turned(fields, couplings, axes.mT)) * free

            return apply

        return inverse


class NetworkFeatures(FeatureMap):
    """A map whose weights are those of a network."""

    network: Network

    @property
    def size(self) -> int:
        return self.network.size

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.network.names

    @property
    def eps(self) -> float:
        return 2.0**-52  # the entries are whole numbers
