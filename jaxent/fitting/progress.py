"""The progress bar. The loop calls plain functions, so that showing it again does not recompile."""

from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array

_open_bars: list[Any] = []


def report(members: str | None, steps: Array, residual: Array) -> None:
    """Of a chunk of a sweep, the slowest member. JAX would otherwise unroll a call for each."""
    if members is not None:
        steps, residual = jax.lax.pmax((steps, residual), members)
    jax.debug.callback(_update_bar, steps.astype(np.int32), residual.astype(np.float32))


def _update_bar(steps: Any, residual: Any) -> None:
    from tqdm import tqdm

    if not _open_bars:
        _open_bars.append(tqdm(desc="solve", unit=" steps"))
    bar = _open_bars[0]
    bar.set_postfix_str(f"residual {float(residual):.1e}", refresh=False)
    bar.update(max(int(steps) - bar.n, 0))


@jax.custom_batching.custom_vmap
def most(steps: Array) -> Array:
    """The steps of the slowest member of any sweep."""
    return steps


@most.def_vmap
def _over_members(size: int, batched: list, steps: Array) -> tuple[Array, bool]:
    return most(steps.max()), False


def close_bar(steps: Any = None) -> None:
    """Takes the step count so that, under `jit`, it runs after the search."""
    while _open_bars:
        bar = _open_bars.pop()
        bar.close()
