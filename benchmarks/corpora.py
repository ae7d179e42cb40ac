"""Two text corpora as CSR matrices: `(X_train, y_train, X_test, y_test)`.

The files are gzipped TSV with a header and a `split` column. They are not distributed with jaxent.
"""

import gzip
import itertools
import os
import re
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks.report import note


def locate(name):
    """The corpus's file in the folder that JAXENT_DATA names, or None."""
    folder = os.environ.get("JAXENT_DATA")
    path = Path(folder, f"{name}.tsv.gz") if folder else None
    return path if path and path.exists() else None


def ppattach(path):
    """Ratnaparkhi's attachments: an indicator for each combination of the four head words."""
    # Terms sort by template, so that the j-th entry of every training row is of the same one.
    templates = [c for n in range(1, 5) for c in itertools.combinations(range(4), n)]

    def example(*fields):
        return [(slots, *(fields[i] for i in slots)) for slots in templates], fields[4]

    return _load(path, example)


def banking77(path):
    """PolyAI's banking queries: counts of lower-case tokens."""
    return _load(path, lambda label, text: (re.findall("[a-z0-9]+", text.lower()), label))


def on_corpus(name, workload, bench, **options):
    """Run a workload on the training split; below scale 1, on a sample of its rows."""
    path = locate(name)
    if path is None:
        return note(f"Skipped: JAXENT_DATA must name a folder with {name}.tsv.gz")
    X, y, *_ = {"ppattach": ppattach, "banking77": banking77}[name](path)
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[: bench.size(len(y), 200)])
    X = X[rows]
    workload(bench, name, X[:, X.getnnz(0) > 0], y[rows], **options)


def _load(path, example):
    splits = {"train": [], "test": []}
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for line in lines:
            split, *fields = line.rstrip("\n").split("\t")
            if split in splits:
                splits[split].append(example(*fields))
    seen = sorted({term for terms, _ in splits["train"] for term in terms})
    column = {term: j for j, term in enumerate(seen)}

    def encode(examples):
        documents, labels = zip(*examples, strict=True)
        cells = [(i, column[t]) for i, terms in enumerate(documents) for t in terms if t in column]
        shape = (len(documents), len(column))
        X = scipy.sparse.csr_matrix((np.ones(len(cells)), tuple(np.transpose(cells))), shape)
        return X, np.array(labels)

    return *encode(splits["train"]), *encode(splits["test"])
