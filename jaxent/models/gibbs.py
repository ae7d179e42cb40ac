"""Draws from a network by Gibbs sampling, with the evidence that its chains have mixed.

Chains start from uniform states and are annealed to the model. Their importance weights estimate
log Z, and put modes that no chain can leave in their right proportions.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, dot
from jaxent._compiled import compiled
from jaxent.features.network import Network

CHAINS = 4096  # at most
_FIRST_ANNEALING = 32  # sweeps
_EFFECTIVE = 0.5  # the least share of the chains that their importance weights may be worth
_FORGOTTEN = 0.1  # the most correlation between the draws of one chain
_WORK = 2**40  # multiplications in the longest annealing, by default: about a minute


class Draws(NamedTuple):
    """`codes` is `[records, chains, sites]`. `spacing` is the sweeps between two records.

    Attributes:
        mixed: Whether the annealing was slow enough, and each record has forgotten the last.
    """

    codes: Array
    log_z: Array
    log_z_error: Array
    spacing: Array
    mixed: Array


def most_sweeps(network: Network, chains: int) -> int:
    return int(np.clip(_WORK // (chains * network.inputs * (network.inputs + 400)), 64, 2048))


class _Chains:
    """Steps for inputs `[sites, width, chains]`, in float32."""

    def __init__(self, network: Network, weights: Array, count: int) -> None:
        self.fields, self.couplings = network.unpacked(weights.astype(np.float32))
        self.shape = network.sites, network.width, count
        self.network, self.book = network, network.codebook.astype(np.float32)

    def scores(self, inputs: Array) -> jax.Array:
        inputs = inputs.reshape(-1, self.shape[2])
        return ((self.fields[:, None] + dot(self.couplings, inputs) / 2) * inputs).sum(0)

    def sweep(self, key: Array, inputs: Array, coldness: Array) -> jax.Array:
        """Draw each site in turn given the others, from P to the power `coldness`."""
        sites, width, count = self.shape
        levels = jax.random.uniform(key, (sites, count), np.float32)
        fields, couplings = (
            self.fields.reshape(sites, -1, 1),
            self.couplings.reshape(sites, width, -1),
        )

        def update(i: Array, inputs: Array) -> jax.Array:
            if (
                self.network.is_ising
            ):  # XLA's product with one row is ten times slower than this sum
                local = coldness * (fields[i] + (couplings[i].T * inputs[:, 0]).sum(0))
                low, high = self.book[:, 0]
                new = jnp.where(levels[i] * (1 + jnp.exp((low - high) * local)) < 1, high, low)
            else:
                local = coldness * (fields[i] + dot(couplings[i], inputs.reshape(-1, count)))
                totals = dot(np.tril(np.ones_like(self.book)), jnp.exp(local - local.max(0)))
                state = (totals[:-1] <= levels[i] * totals[-1]).sum(0, dtype=np.int32)
                new = state == np.arange(width, dtype=np.int32)[:, None]
            return inputs.at[i].set(new.astype(np.float32))

        return jax.lax.fori_loop(np.int32(0), np.int32(sites), update, inputs)

    def swept(self, key: Array, inputs: Array, sweeps: Array) -> jax.Array:
        def sweep(t: Array, inputs: Array) -> jax.Array:
            return self.sweep(jax.random.fold_in(key, t), inputs, 1)

        return jax.lax.fori_loop(np.int32(0), sweeps, sweep, inputs)

    def annealed(self, key: Array, sweeps: Array) -> tuple[jax.Array, jax.Array]:
        """The inputs, and the logarithms of weights whose mean is Z over the number of states."""

        def sweep(t: Array, state: tuple) -> tuple:
            inputs = self.sweep(jax.random.fold_in(key, t), state[0], coldness(t))
            return inputs, state[1] + (coldness(t + 1) - coldness(t)) * self.scores(inputs)

        def coldness(t: Array) -> jax.Array:
            """Slowly at first, which is when strong couplings choose a mode."""
            return (t.astype(np.float32) / sweeps.astype(np.float32)) ** 2

        blank = jnp.zeros(self.shape, np.float32), jnp.zeros(self.shape[2], np.float32)
        return jax.lax.fori_loop(np.int32(0), sweeps, sweep, blank)

    def memory(self, before: Array, after: Array) -> jax.Array:
        """The most correlation in the score, the inputs, or their leading principal component."""
        old, new = (x.reshape(-1, self.shape[2]) for x in (before, after))
        centred = old - old.mean(1, keepdims=True)

        def leading(_: Array, axis: Array) -> jax.Array:
            axis = dot(centred, dot(axis, centred))
            return axis / (jnp.abs(axis).max() + 1e-30)

        axis = jax.lax.fori_loop(0, 8, leading, 1 + np.cos(np.arange(len(old), dtype=np.float32)))
        pairs = (self.scores(before), self.scores(after)), (dot(axis, old), dot(axis, new))
        return jnp.array([_correlation(*pair) for pair in (*pairs, (old, new))]).max()

    def codes(self, inputs: Array) -> jax.Array:
        numbers = np.arange(self.shape[1], dtype=np.float32)[:, None]
        found = inputs[:, 0] > 0 if self.network.is_ising else (inputs * numbers).sum(1)
        return found.T.astype(np.min_scalar_type(-len(self.book)))


def _correlation(first: Array, second: Array) -> jax.Array:
    first, second = (x - x[..., :1] for x in (first, second))  # so that a constant is exactly zero
    first, second = (x - x.mean(-1, keepdims=True) for x in (first, second))
    return 2 * jnp.sum(first * second) / (jnp.sum(first**2 + second**2) + 1e-3)


def _effective_share(logs: Array) -> jax.Array:
    return 1 / (len(logs) * jnp.sum(jax.nn.softmax(logs) ** 2))


@functools.partial(compiled, size=2, static_argnums=(0, 1, 2))
def gibbs(
    network: Network,
    count: int,
    room: int,
    key: Array,
    weights: Array,
    sweeps: Array,
    records: Array,
) -> Draws:
    """From `count` chains. There is `room` for more than `records`, so that one program serves.

    Annealing and spacing are doubled as needed, up to so many `sweeps` and an eighth of them.
    """
    chains, keys = _Chains(network, weights, count), jax.random.split(key, 4)

    def anneal(state: tuple) -> tuple:
        length = jnp.clip(2 * state[0], _FIRST_ANNEALING, sweeps)
        return length, *chains.annealed(jax.random.fold_in(keys[0], length), length)

    def too_quick(state: tuple) -> jax.Array:
        length, _, logs = state
        return (length == 0) | ((_effective_share(logs) < _EFFECTIVE) & (length < sweeps))

    blank = jnp.zeros(chains.shape, np.float32), jnp.zeros(count, np.float32)
    _, inputs, logs = jax.lax.while_loop(too_quick, anneal, (np.int32(0), *blank))
    share, slots = _effective_share(logs), np.arange(count, dtype=np.int32)
    levels = (slots.astype(np.float32) + jax.random.uniform(keys[1], (), np.float32)) / count
    chosen = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(logs))[:-1], levels)
    # Weights that a few chains dominate would leave only copies of those.
    inputs = inputs[..., jnp.where(share >= _EFFECTIVE / 8, chosen, slots)]

    def widen(state: tuple) -> tuple:
        spacing = jnp.maximum(2 * state[0], 1)
        after = chains.swept(jax.random.fold_in(keys[2], spacing), state[1], spacing)
        return spacing, after, chains.memory(state[1], after)

    forgotten = max(_FORGOTTEN, 3 / math.sqrt(count))
    spacing, inputs, memory = jax.lax.while_loop(
        lambda state: (state[2] > forgotten) & (8 * state[0] < sweeps),
        widen,
        (jnp.int32(0), inputs, np.float32(1)),
    )
    spacing = jnp.where(memory > 0.5, jnp.minimum(spacing, 8), spacing)  # none helps stuck chains

    def record(t: Array, state: tuple) -> tuple:
        inputs = chains.swept(jax.random.fold_in(keys[3], t), state[0], spacing)
        return inputs, state[1].at[t].set(chains.codes(inputs))

    codes = jnp.zeros_like(chains.codes(inputs), shape=(room, count, network.sites))
    codes = jax.lax.fori_loop(np.int32(0), records, record, (inputs, codes))[1]
    states = network.sites * math.log(len(network.states))
    log_z = jax.nn.logsumexp(logs) + (states - math.log(count))
    error = jnp.sqrt(jnp.maximum(1 / share - 1, 0) / count)
    return Draws(codes, log_z, error, spacing, (share >= _EFFECTIVE / 2) & (memory <= forgotten))
