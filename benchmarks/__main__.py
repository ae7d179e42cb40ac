"""Time jaxent beside its peers, at equal achieved accuracy, and print Markdown tables."""

import argparse

import jax

from benchmarks import classifiers, fits, memory, sweeps
from benchmarks.harness import HEADER, Bench, remark


def measures(bench):
    if not bench.peers:
        return remark("Information measures", "skipped: their errors come from the peers")
    from benchmarks.measures import main

    main(scale=bench.scale)


TIMED = sweeps.WORKLOADS | fits.WORKLOADS | classifiers.WORKLOADS | {"measures": measures}
TABLES = {HEADER: TIMED, memory.HEADER: memory.WORKLOADS}


def main():
    known = [name for workloads in TABLES.values() for name in workloads]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any part of: {', '.join(known)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--no-peers", action="store_true", help="time jaxent alone")
    arguments = parser.parse_intermixed_args()
    for part in arguments.names:
        if not any(part in name for name in known):
            parser.error(f"no workload matches {part!r}; choose from {', '.join(known)}")
    jax.config.update("jax_enable_x64", True)
    bench = Bench(arguments.scale, not arguments.no_peers)
    parts = arguments.names or known
    for header, workloads in TABLES.items():
        chosen = [run for name, run in workloads.items() if any(part in name for part in parts)]
        if chosen:
            print(f"\n{header}", flush=True)
        for run in chosen:
            run(bench)


if __name__ == "__main__":
    main()
