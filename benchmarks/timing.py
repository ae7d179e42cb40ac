"""The time and memory of a call."""

import contextlib
import ctypes
import dataclasses
import gc
import re
import time
from pathlib import Path

import jax

BUDGET = 0.5  # seconds of warm calls, for jaxent and for each peer
LONG = 5.0  # a call of this many seconds is steady enough not to be repeated


def clock(run):
    """Seconds for one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def best(run, known, budget=BUDGET):
    """The least of a `known` time and of as many more calls as fit in `budget` seconds."""
    times, end = [known], time.perf_counter() + budget
    while known < LONG and len(times) < 2000 and time.perf_counter() < end:
        times.append(clock(run)[0])
    return min(times)


def _glibc(function, *arguments):
    with contextlib.suppress(OSError, AttributeError):
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def keep_freed(size=64 * 2**20):
    """Let each heap keep this many freed bytes. The default is where glibc's own tuning ends."""
    _glibc("mallopt", -1, size)  # M_TRIM_THRESHOLD
    _glibc("mallopt", -3, 32 * 2**20)  # M_MMAP_THRESHOLD


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def clock_with_peak(run):
    """Seconds for one call, and the most bytes that it adds to the process's resident memory.

    That is Linux's high-water mark (VmHWM), reset before the call, less VmRSS at that moment; None
    on other systems. It counts temporaries, copies and the result, but not the input, the compiled
    code or anything on a GPU.
    """
    # Freed pages that stay resident would be reused unseen. malloc_trim releases most, but the
    # heap of each of JAX's threads shrinks only when that thread frees something.
    try:
        keep_freed(0)
        elapsed = clock(run)[0]
        gc.collect()
        _glibc("malloc_trim", 0)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return elapsed, None
        before = _resident("VmRSS")
        again, _result = clock(run)
        return min(elapsed, again), max(0, _resident("VmHWM") - before)
    finally:
        keep_freed()


@dataclasses.dataclass
class Timing:
    first: float
    warm: float
    peak: int | None


def measure(run):
    """The timing of a call from a cold start, and its result."""
    jax.clear_caches()
    first, result = clock(run)
    second, peak = clock_with_peak(run)
    return Timing(first, best(run, second), peak), result
