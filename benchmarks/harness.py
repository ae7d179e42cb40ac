"""Timing and reporting shared by the benchmarks."""

import dataclasses
import time

import jax


def clock(run):
    """Seconds for one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


@dataclasses.dataclass
class Timing:
    first: float
    warm: float
    result: object


def measure(run, budget=1.5):
    """Time the first call, then take the best of as many warm calls as fit in `budget` seconds."""
    first, result = clock(run)
    times = [clock(run)[0]]
    while sum(times) < budget and len(times) < 2000:
        times.append(clock(run)[0])
    return Timing(first, min(times), result)


def seconds(value):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if value >= size:
            return f"{value / size:.3g} {unit}"
    return f"{value * 1e6:.3g} µs"


HEADER = (
    "| Workload | jaxent | First call | Error | Fastest peer | Its time | Ratio | Other peers |\n"
    "|---|---|---|---|---|---|---|---|"
)


def report(workload, ours, error, peers):
    """Print one table row. `peers` maps the name of each accurate peer to its seconds."""
    (best, best_time), *others = sorted(peers.items(), key=lambda item: item[1])
    rest = ", ".join(f"{name} {seconds(value)}" for name, value in others)
    print(
        f"| {workload} | {seconds(ours.warm)} | {seconds(ours.first)} | {error:.0e} | {best} "
        f"| {seconds(best_time)} | {best_time / ours.warm:.1f}× | {rest} |",
        flush=True,
    )
