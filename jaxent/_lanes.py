"""Sequences of any lengths, packed end to end in lanes that one scan runs along together."""

import jax
import numpy as np

from jaxent._arrays import Array, namespace, pytree, static

_MOST_ON_CPU = 256  # lanes, whose step then stays in cache


@pytree
class Lanes:
    """The tokens' places among slots `[groups, steps, lanes]`. Each device holds one group.

    Attributes:
        starts: Where a sequence starts, in that shape. So does every slot that holds no token.
        places: The flat slot of each token.
        owners: The sequence of each flat slot, or `count` if it holds no token.
        count: The number of sequences.
    """

    starts: Array
    places: Array
    owners: Array
    count: int = static()

    @classmethod
    def of(cls, lengths: np.ndarray, groups: int = 1, rounded: bool = False) -> Lanes:
        """`rounded` takes the shape from a short ladder, so that programs are reused."""
        most = _MOST_ON_CPU if jax.default_backend() == "cpu" else 2**14
        width = int(np.clip(lengths.sum() // max(lengths.max(initial=0), 1) // groups, 1, most))
        width = 1 << width.bit_length() - 1 if rounded else width
        # Dealt back and forth from the longest down, sequences fill the lanes almost evenly.
        rounds = max(-(-len(lengths) // (groups * width)), 1)
        dealt = np.arange(rounds * groups * width).reshape(rounds, -1)
        dealt[1::2] = dealt[1::2, ::-1].copy()
        seats = np.empty(len(lengths), int)
        seats[np.argsort(-lengths, kind="stable")] = dealt.ravel()[: len(lengths)]
        loads = np.bincount(seats, lengths, dealt.size).astype(int).reshape(dealt.shape)
        steps = _on_ladder(int(loads.sum(0).max())) if rounded else int(loads.sum(0).max())
        lane, group = np.divmod(seats % (groups * width), groups)
        first = (group * steps + (loads.cumsum(0) - loads).ravel()[seats]) * width + lane

        owner = np.repeat(np.arange(len(lengths)), lengths)
        rank = np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner]
        places = (first[owner] + rank * width).astype(np.int32)
        starts = np.ones(groups * steps * width, bool)
        owners = np.full(len(starts), len(lengths), np.int32)
        starts[places], owners[places] = rank == 0, owner
        return cls(starts.reshape(groups, steps, width), places, owners, len(lengths))

    @property
    def tokens(self) -> int:
        return len(self.places)

    def packed(self, values: Array, fill: float = 0) -> Array:
        """From tokens to flat slots, along the first axis."""
        shape = (self.starts.size, *values.shape[1:])
        if namespace(values, self.places) is not np:
            return jax.numpy.full(shape, fill, values.dtype).at[self.places].set(values)
        slots = np.full(shape, fill, values.dtype)
        slots[self.places] = values
        return slots

    def spread(self, values: Array) -> Array:
        """From sequences to flat slots, with zero in those that hold no token."""
        return namespace(values, self.owners).pad(values, (0, 1))[self.owners]

    def totals(self, values: Array) -> Array:
        """Sums from flat slots to sequences."""
        if namespace(values, self.owners) is np:
            return np.bincount(self.owners, values, self.count + 1)[:-1]
        return jax.ops.segment_sum(values, self.owners, self.count)


def _on_ladder(steps: int) -> int:
    rung = 1 << max((steps - 1).bit_length() - 2 * (steps > 256), 6)
    return max(-(-steps // rung), 1) * rung
