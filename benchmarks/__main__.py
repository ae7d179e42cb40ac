"""Time jaxent beside its peers, at equal achieved accuracy, and print Markdown tables.

Error is the largest miss of a moment for sweeps and moment problems, the relative excess of the
objective for other fits, and otherwise the distance from a float64 NumPy answer, relative to its
largest entry. Both sides must reach 1e-6, or 1e-4 in float32. Peak memory is what one warm call
adds to the resident memory of the process. Ratio is the peer's time over jaxent's. The slower
peers, and those that failed, go to stderr.
"""

import argparse
import sys
import traceback

import jax

from benchmarks import classifiers, fits, growth, inference, measures, report, sweeps
from benchmarks.harness import Bench
from benchmarks.timing import keep_freed

SECTIONS = {
    "sweeps": ("Sweeps", sweeps.WORKLOADS),
    "fits": ("Single fits", fits.WORKLOADS),
    "classifiers": ("Classifiers", classifiers.WORKLOADS),
    "inference": ("Derivatives and inference", inference.WORKLOADS),
    "measures": ("Measures", measures.WORKLOADS),
    "growth": ("Growth", growth.WORKLOADS),
}
KNOWN = [name for _, workloads in SECTIONS.values() for name in workloads]


def matches(word):
    """The workloads of a section, or the one of this name, or else all whose names contain it."""
    if word in SECTIONS:
        return list(SECTIONS[word][1])
    return [word] if word in KNOWN else [name for name in KNOWN if word in name]


def main():
    choices = f"a section ({', '.join(SECTIONS)}), or any part of: {', '.join(KNOWN)}"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=choices)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--no-peers", action="store_true", help="time jaxent alone")
    arguments = parser.parse_intermixed_args()
    for word in arguments.names:
        if not matches(word):
            parser.error(f"no workload matches {word!r}; choose {choices}")
    chosen = {name for word in arguments.names or SECTIONS for name in matches(word)}
    keep_freed()  # so that no timing depends on what ran before it
    jax.config.update("jax_enable_x64", True)
    bench, failed = Bench(arguments.scale, not arguments.no_peers), []
    for title, workloads in SECTIONS.values():
        names = [name for name in workloads if name in chosen]
        if names:
            report.heading(title)
        for name in names:
            try:
                workloads[name](bench)
            except Exception as error:
                traceback.print_exc()
                report.row(name, f"**raised {type(error).__name__}**")
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
