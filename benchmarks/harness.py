"""What every workload shares: its options, the comparison, and ways to judge an answer."""

import dataclasses

import jax
import numpy as np

from benchmarks import report
from benchmarks.peers import direct, race
from benchmarks.report import factor, seconds
from benchmarks.timing import Timing, measure

ACCURACY = {np.float64: 1e-6, np.float32: 1e-4}
BOTH = tuple(ACCURACY)


def correlated(rng, *shape):
    """Normal features of unit variance. Columns i and j have correlation 0.7^|i − j|."""
    lags = np.arange(shape[-1])
    mixing = np.linalg.cholesky(0.7 ** np.abs(lags - lags[:, None]))
    return rng.standard_normal(shape) @ mixing.T


def dimensions(array):
    return " × ".join(f"{n:,}" for n in array.shape)


def objective_gap(loss, tight):
    """The relative error in `loss(w)`, which returns the objective and its optimality residual.

    The optimum is the first answer if `loss` finds that stationary, which spares a compilation.
    Otherwise it is `tight()`, which must pass the same test.
    """
    optimum = None

    def error(w):
        nonlocal optimum
        value, residual = loss(np.asarray(w, float))
        if optimum is None:
            optimum, residual = (value, residual) if residual < 1e-8 else loss(np.asarray(tight()))
            if not residual < 1e-8:
                raise RuntimeError(f"The reference fit has a residual of {residual:.1e}.")
        return np.max(np.abs(value / optimum - 1))

    return error


def distance_from(answer):
    """The largest error in any array of a result, relative to that array's largest entry."""
    wanted = [np.asarray(x) for x in jax.tree.leaves(answer)]

    def error(result):
        pairs = zip(jax.tree.leaves(result), wanted, strict=True)
        return np.max([np.abs(np.asarray(x) - y).max() / np.abs(y).max() for x, y in pairs])

    return error


@dataclasses.dataclass
class Bench:
    """The options of a run, which every workload receives."""

    scale: float = 1.0
    peers: bool = True
    smaller: Timing | None = None  # a tenth of the workload, to show in place of a peer

    def size(self, count, least=1):
        return max(least, round(count * self.scale))

    def compare(self, rows, error, peers=(), dtype=np.float64):
        """Print a row for each call in `rows`, against the same peers; return the last's timing.

        `error` judges any answer. Float32 runs with x64 off, as it does for most who use it.
        """
        bar, suffix = ACCURACY[dtype], "" if dtype == np.float64 else ", float32"
        measured = {}
        with jax.enable_x64(dtype == np.float64):
            for label, run in rows.items():
                ours, result = measure(run)
                measured[label + suffix] = ours, error(result)
            times, failures = race(peers if self.peers else (), error, bar)
        for label, (ours, miss) in measured.items():
            peer, its_time, ratio = self._versus(ours, times, failures)
            own = seconds(ours.warm), seconds(ours.first), f"{miss:.0e}" if miss else "0"
            ratio = ratio if miss <= bar else f"**misses {bar:.0e}**"
            report.row(label, *own, report.mebibytes(ours.peak), peer, its_time, ratio)
        if others := [f"{name} {seconds(value)}" for name, value in times[1:]] + failures:
            report.note(f"{next(iter(measured))}: {'; '.join(others)}")
        return ours

    def evaluate(self, label, ours, reference, name="NumPy", **options):
        """Compare with one peer that has no tolerance, and whose answer is taken to be right."""
        peer = direct(name, reference, **options)
        self.compare({label: ours}, distance_from(reference()), [peer])

    def _versus(self, ours, times, failures):
        if base := self.smaller:
            growth = f"{factor(ours.warm / base.warm)} the time"
            if (base.peak or 0) >= 2**20:
                growth += f", {factor(ours.peak / base.peak)} the memory"
            return "itself, at a tenth", seconds(base.warm), growth
        if not times:
            return "none succeeded" if failures else "", "", ""
        name, value = times[0]
        return name, seconds(value), factor(value / ours.warm)
