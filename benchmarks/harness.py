"""Timing and reporting shared by the benchmarks."""

import contextlib
import dataclasses
import importlib
import signal
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np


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


ACCURACY = 1e-6
LADDER = tuple(10.0**-digits for digits in range(1, 13))


def correlated(rng, *shape):
    """Normal features of unit variance. Columns i and j have correlation 0.7^|i − j|."""
    lags = np.arange(shape[-1])
    mixing = np.linalg.cholesky(0.7 ** np.abs(lags - lags[:, None]))
    return rng.standard_normal(shape) @ mixing.T


@dataclasses.dataclass
class Peer:
    """Another solver. `run(tol)` gives its answer in the same form as jaxent's."""

    name: str
    run: Callable
    needs: str = "scipy"
    ladder: tuple = LADDER
    share: float = 1.0  # the part of the workload that `run` does
    compiles: bool = False
    checked: bool = True


class _OutOfTime(BaseException):
    """Not an Exception, which a peer might catch."""


@contextlib.contextmanager
def _time_limit(limit):
    def stop(*_):
        raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _best_time(run, elapsed):
    """NumPy's and SciPy's BLAS threads can fight each other, so one thread is tried as well."""
    if elapsed < 1:
        elapsed = min(elapsed, measure(run, budget=0.3).warm)
    with contextlib.suppress(ImportError, _OutOfTime):
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "blas"), _time_limit(max(3, elapsed)):
            elapsed = min(elapsed, measure(run, budget=0.3).warm if elapsed < 1 else clock(run)[0])
    return elapsed


def _climb(peer, error, limit):
    """Seconds at the loosest tolerance that is accurate, or in words why there is none."""
    try:
        importlib.import_module(peer.needs)
    except ImportError:
        return "is not installed"
    if peer.compiles:
        clock(lambda: peer.run(peer.ladder[0]))
    for tol in peer.ladder:
        try:
            with _time_limit(limit):
                elapsed, result = clock(lambda tol=tol: peer.run(tol))
        except _OutOfTime:
            return f"was stopped after {seconds(limit / peer.share)}, not yet accurate"
        miss = error(result) if peer.checked else 0
        if miss <= ACCURACY:
            return _best_time(lambda tol=tol: peer.run(tol), elapsed) / peer.share
    return f"is never accurate (error {miss:.0e} in {seconds(elapsed / peer.share)})"


def _race(peers, error):
    times, failures = {}, []
    for peer in peers:
        # A peer that has taken twice as long as another cannot change the ratio.
        limit = max(3, 2 * min(times.values(), default=60))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            outcome = _climb(peer, error, limit)
        if isinstance(outcome, str):
            failures.append(f"{peer.name} {outcome}")
        else:
            times[peer.name] = outcome
    return times, failures


def remark(workload, text):
    print(f"| {workload} | | | | | | | {text} |", flush=True)


@dataclasses.dataclass
class Bench:
    """The options of a run, which every workload receives."""

    scale: float = 1.0
    peers: bool = True

    def size(self, count, least=1):
        return max(least, round(count * self.scale))

    def compare(self, rows, error, peers=(), baselines=None):
        """Print a row for each call in `rows`, against the same peers.

        `error` judges any answer. `baselines` are other calls of jaxent, timed like peers.
        """
        timings = {}
        for workload, run in rows.items():
            jax.clear_caches()  # so that every first call compiles
            timings[workload] = measure(run)
        times, failures = _race(peers if self.peers else (), error)
        times |= {name: measure(run).warm for name, run in (baselines or {}).items()}
        for workload, ours in timings.items():
            miss = error(ours.result)
            if times:
                report(workload, ours, miss, times)
            else:
                cells = f"{workload} | {seconds(ours.warm)} | {seconds(ours.first)} | {miss:.0e}"
                print(f"| {cells} | | | | |", flush=True)
        if failures:
            remark("↳", "; ".join(failures))
