"""Time this checkout beside another commit: `python -m benchmarks.against COMMIT [WORD ...]`.

Each lives in a process of its own. They take turns, so that a busy spell of the machine hits both.
"""

import argparse
import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.report import seconds

ROOT, TURNS = Path(__file__).parents[1], 6


def serve(folder, pipe, x64):
    """Answer a workload's name with the time of its first call, and None with a warm time."""
    sys.path.insert(0, folder)
    import jax

    from benchmarks import timing
    from benchmarks.workloads import WORKLOADS

    jax.config.update("jax_enable_x64", x64)
    timing.keep_freed()
    pipe.send(list(WORKLOADS))
    while (name := pipe.recv()) is not False:
        if name:
            jax.clear_caches()
            run = WORKLOADS[name]()
            pipe.send(run and timing.clock(run)[0])
        else:
            pipe.send(timing.best(run, timing.clock(run)[0], budget=0.3))


def ask(pipe, message):
    pipe.send(message)
    return pipe.recv()


def extract(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "jaxent"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("words", nargs="*", help="only the workloads whose names hold one")
    parser.add_argument("--no-x64", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as other:
        extract(arguments.commit, other)
        context, pipes = multiprocessing.get_context("spawn"), []
        for folder in (str(ROOT), other):
            ours, theirs = context.Pipe()
            given = (folder, theirs, not arguments.no_x64)
            context.Process(target=serve, args=given, daemon=True).start()
            pipes.append(ours)
        names, _ = (pipe.recv() for pipe in pipes)
        print("| Workload | Warm | Its warm | Times as long | First call | Its first call |")
        print("|---" * 6 + "|")
        for name in names:
            wanted = not arguments.words or any(word in name for word in arguments.words)
            if wanted and all(first := [ask(pipe, name) for pipe in pipes]):
                turns = [[ask(pipe, None) for pipe in pipes] for _ in range(TURNS)]
                now, then = map(min, zip(*turns, strict=True))
                cells = (
                    name,
                    seconds(now),
                    seconds(then),
                    f"{now / then:.2f}",
                    *map(seconds, first),
                )
                print("|", " | ".join(cells), "|", flush=True)
        for pipe in pipes:
            pipe.send(False)


if __name__ == "__main__":
    main()
