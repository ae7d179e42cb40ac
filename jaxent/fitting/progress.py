"""The progress bar. The loop calls plain functions, so that showing it again does not recompile."""

from typing import Any

import numpy as np

_open_bars: list[Any] = []


def update_bar(steps: Any, residual: Any) -> None:
    from tqdm import tqdm

    if not _open_bars:
        _open_bars.append(tqdm(desc="solve", unit=" steps"))
    bar = _open_bars[0]
    bar.set_postfix_str(f"residual {float(residual):.1e}", refresh=False)
    bar.update(max(int(steps) - bar.n, 0))


def close_bar(steps: Any) -> None:
    """Takes the step count so that, under `jit`, it runs after the search."""
    while _open_bars:
        bar = _open_bars.pop()
        bar.n = int(np.max(steps))
        bar.close()
