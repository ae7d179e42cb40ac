"""Timing other libraries, each at the loosest tolerance that is accurate."""

import contextlib
import dataclasses
import importlib
import signal
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.report import seconds
from benchmarks.timing import BUDGET, best, clock

LADDER = tuple(10.0**-digits for digits in range(1, 13))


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
    # NumPy's and SciPy's BLAS threads can fight each other, so one is tried before the default.
    threads: tuple = (1, None)


def direct(name, run, **options):
    """A peer that has no tolerance."""
    return Peer(name, lambda _: run(), ladder=(None,), **options)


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


def _blas_threads(count):
    try:
        from threadpoolctl import threadpool_limits
    except ImportError:
        return contextlib.nullcontext()
    return threadpool_limits(count, "blas")


def _attempt(peer, run, threads, limit):
    """`clock`, or None if that takes too long."""
    limit = 0 if peer.compiles else limit  # an interrupted JAX call would keep running
    with contextlib.suppress(_OutOfTime), _blas_threads(threads), _time_limit(limit):
        return clock(run)


def _best_time(peer, run, elapsed, threads):
    """`elapsed` was seen with the first of these thread counts."""
    times = []
    for count in threads:
        seen = _attempt(peer, run, count, 1.5 * elapsed + 0.1) if times else (elapsed,)
        if seen:
            with _blas_threads(count):
                times.append(best(run, seen[0], BUDGET / len(threads)))
    return min(times)


def _climb(peer, error, bar, limit):
    """Seconds at the loosest tolerance that is accurate, or in words why there is none."""
    importlib.import_module(peer.needs)
    if peer.compiles:
        clock(partial(peer.run, peer.ladder[0]))
    threads, ladder = list(peer.threads), list(peer.ladder)
    while threads and ladder:
        run = partial(peer.run, ladder[0])
        if not (seen := _attempt(peer, run, threads[0], limit)):
            threads.pop(0)
            continue
        elapsed, result = seen
        miss = error(result) if peer.checked else 0
        if miss <= bar:
            return _best_time(peer, run, elapsed, threads) / peer.share
        if elapsed > limit:
            break
        ladder.pop(0)
    if ladder:
        return f"was stopped after {seconds(limit / peer.share)}"
    return f"is never accurate (error {miss:.0e} in {seconds(elapsed / peer.share)})"


def race(peers, error, bar):
    """The seconds of each accurate peer, fastest first, and what became of the others.

    List the likely winner first: a peer that has taken twice as long as another is stopped.
    """
    times, failures = {}, []
    for peer in peers:
        limit = max(1, 2 * peer.share * min(times.values(), default=30))
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                outcome = _climb(peer, error, bar, limit)
        except Exception as reason:
            outcome = f"raised {reason!r}"
        if isinstance(outcome, str):
            failures.append(f"{peer.name} {outcome}")
        else:
            times[peer.name] = outcome
    return sorted(times.items(), key=lambda item: item[1]), failures
