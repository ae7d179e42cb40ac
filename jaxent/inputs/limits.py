"""A small input can ask for a vast table. That is refused before anything is allocated."""

import math

# 2 GiB in float64, on each device. A solve holds several arrays of this size.
MAX_CELLS = 2**28
# For tables that NumPy fills, and that are then copied to a device.
MAX_HOST_CELLS = 2**27


def check_size(
    shape: tuple[int, ...], what: str, advice: str, limit: int = MAX_CELLS, given: int = 0
) -> None:
    """A table with no more cells than the input that was `given` fits if that does."""
    if (cells := math.prod(shape)) > max(limit, given):
        raise ValueError(
            f"{what} would have shape {shape}, and {cells:,} cells are past the size limit of "
            f"{limit:,}. {advice}"
        )
