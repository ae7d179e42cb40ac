"""The CoNLL-2000 chunking corpus as CRFsuite's attributes. It is not distributed with jaxent."""

import gzip
import os
from pathlib import Path

WORDS = [(-2,), (-1,), (0,), (1,), (2,), (-1, 0), (0, 1)]
TAGS = [tuple(range(start, start + n)) for n in (1, 2, 3) for start in range(-2, 4 - n)]


def sentences(split):
    """Lists of `(word, tag, chunk)`, or None if the folder that JAXENT_DATA names lacks them."""
    path = Path(os.environ.get("JAXENT_DATA", ""), f"conll2000_{split}.txt.gz")
    if not path.exists():
        return None
    blocks = gzip.decompress(path.read_bytes()).decode().strip().split("\n\n")
    return [[tuple(line.split()) for line in block.splitlines()] for block in blocks]


def chunking(sentences):
    """Words and tags in a window of five, with their pairs and triples; and the chunk labels."""
    templates = [
        ("|".join(f"{name}[{i}]" for i in offsets), field, offsets)
        for field, (name, windows) in enumerate((("w", WORDS), ("pos", TAGS)))
        for offsets in windows
    ]

    def attributes(sentence, t):
        found = {
            key: "|".join(sentence[t + i][field] for i in offsets)
            for key, field, offsets in templates
            if t + offsets[0] >= 0 and t + offsets[-1] < len(sentence)
        }
        ends = ("BOS",) * (t == 0) + ("EOS",) * (t == len(sentence) - 1)
        return found | dict.fromkeys(ends, True)

    X = [[attributes(sentence, t) for t in range(len(sentence))] for sentence in sentences]
    return X, [[chunk for *_, chunk in sentence] for sentence in sentences]


def tagging(sentences):
    """Each word's spelling and shape; and its part of speech, of which there are 44."""

    def attributes(word):
        return {
            "bias": 1.0,
            "lower": word.lower(),
            "suffix2": word[-2:],
            "suffix3": word[-3:],
            "title": word.istitle(),
            "digit": word[0].isdigit(),
            "length": len(word) / 10,
        }

    X = [[attributes(word) for word, *_ in sentence] for sentence in sentences]
    return X, [[tag for _, tag, _ in sentence] for sentence in sentences]


def chunk_f1(gold, predicted):
    """The harmonic mean of the precision and recall of whole chunks."""

    def chunks(sequences):
        found = []
        for i, labels in enumerate(sequences):
            for t, label in enumerate(labels):
                if label[0] == "I" and t and labels[t - 1][2:] == label[2:]:
                    found[-1][-1] = t
                elif label != "O":
                    found.append([i, label[2:], t, t])
        return set(map(tuple, found))

    wanted, given = chunks(gold), chunks(predicted)
    return 2 * len(wanted & given) / (len(wanted) + len(given))
