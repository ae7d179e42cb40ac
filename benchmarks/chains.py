"""The CRF estimator beside python-crfsuite: `python -m benchmarks.chains [WORD ...]`.

Each fit is the first call of a new process, from dicts. CRFsuite is stopped as soon as its
objective is within 1e-6 of jaxent's, or after 1,000 iterations.
"""

import contextlib
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import conll
from benchmarks.report import factor, mebibytes, seconds


class Case(NamedTuple):
    task: str = "chunking"
    sentences: int | None = None
    everything: bool = False
    c1: float = 0.0
    c2: float = 1.0


CASES = {
    "Chunks, seen pairs": Case(),
    "Chunks, all pairs": Case(everything=True),
    "Parts of speech": Case("tagging"),
    "Chunks, 2,000 sentences, c1 = c2 = 0.1": Case(sentences=2000, c1=0.1, c2=0.1),
    "Chunks, 500 sentences": Case(sentences=500),
}


def data(case, split):
    sentences = conll.sentences(split)[: case.sentences if split == "train" else None]
    return getattr(conll, case.task)(sentences)


def timed(run):
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def ours(case):
    from jaxent.sklearn import CRF

    X, y = data(case, "train")
    model = CRF(case.c1, case.c2, case.everything, case.everything)
    fitting = timed(lambda: model.fit(X, y))[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    X, y = data(case, "test")
    first, found = timed(lambda: model.predict(X))
    singly = timed(lambda: list(map(model.predict_single, X)))[0]
    tagging = first, timed(lambda: model.predict(X))[0], singly
    if case.task == "chunking":
        quality = f"F1 {100 * conll.chunk_f1(y, found):.2f}"
    else:
        quality = f"{np.mean(np.concatenate(found) == np.concatenate(y)):.2%} right"
    return fitting, model.n_iter_, model.objective_, peak, quality, tagging


def theirs(case, objective):
    import pycrfsuite

    class Trainer(pycrfsuite.Trainer):
        def message(self, text):
            stepped = self.logparser.feed(text) == "iteration"
            if stepped and self.logparser.last_iteration["loss"] <= objective * (1 + 1e-6):
                raise StopIteration

    def train(path, **options):
        trainer = Trainer()
        for pair in zip(X, y, strict=True):
            trainer.append(*pair)
        possible = {f"feature.possible_{x}": case.everything for x in ("states", "transitions")}
        trainer.set_params({"c1": case.c1, "c2": case.c2, "delta": 0} | possible | options)
        with contextlib.suppress(StopIteration):
            trainer.train(path)
        return trainer.logparser.last_iteration

    X, y = data(case, "train")
    with tempfile.NamedTemporaryFile() as model:
        fitting, last = timed(lambda: train(model.name, epsilon=1e-9, max_iterations=1000))
        # A fit that is stopped so writes no model. A short one has as many weights, unless `c1`.
        train(model.name, max_iterations=100 if case.c1 else 1)
        X, tagger = data(case, "test")[0], pycrfsuite.Tagger()
        tagger.open(model.name)
        tagging = min(timed(lambda: list(map(tagger.tag, X)))[0] for _ in range(2))
    return fitting, last["num"], last["loss"], tagging


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    if conll.sentences("test") is None:
        return print("Skipped: JAXENT_DATA must name a folder with conll2000_*.txt.gz")
    print(
        "| Training | jaxent | Steps | Objective | Test set | Peak memory | CRFsuite | Its steps "
        "| Ratio |\n" + "|---" * 9 + "|"
    )
    tagged = ["| Tagging the test set | First call | Warm | One at a time | CRFsuite |"]
    tagged.append("|---" * 5 + "|")
    for name, case in CASES.items():
        if len(sys.argv) > 1 and not any(word in name for word in sys.argv[1:]):
            continue
        fitting, steps, objective, peak, quality, tagging = in_new_process(ours, case)
        its_time, its_steps, loss, its_tagging = in_new_process(theirs, case, objective)
        short = "over " * (loss > objective * (1 + 1e-6))
        cells = seconds(fitting), steps, f"{objective:.3f}", quality, mebibytes(peak)
        cells += short + seconds(its_time), its_steps, short + factor(its_time / fitting)
        print("|", " | ".join(map(str, (name, *cells))), "|", flush=True)
        tagged.append(f"| {' | '.join([name, *map(seconds, (*tagging, its_tagging))])} |")
    print("", *tagged, sep="\n")


if __name__ == "__main__":
    main()
