"""The public data sets, from the folder named by ``JLOGIT_DATA``."""

import gzip
import itertools
import os
import re
from pathlib import Path

import numpy as np
from scipy import sparse, stats

SETTING = "JLOGIT_DATA"


class UnavailableError(Exception):
    """A data set or a peer is not on this machine."""


def path(name: str) -> Path:
    folder = os.environ.get(SETTING)
    if not folder:
        raise UnavailableError(f"{SETTING} is not set; it names the folder that holds {name}")
    file = Path(folder) / name
    if not file.is_file():
        raise UnavailableError(f"{name} is not in the folder that {SETTING} names")
    return file


def lines(name: str) -> list[str]:
    return gzip.decompress(path(name).read_bytes()).decode().removesuffix("\n").split("\n")


def letter() -> tuple[np.ndarray, np.ndarray]:
    """The customary 16,000 training rows."""
    rows = [line.split(",") for line in lines("letter-recognition.data.gz")[:16_000]]
    x = np.array([row[1:] for row in rows], np.float32)
    return x, np.array([ord(row[0]) - ord("A") for row in rows])


def phishing() -> tuple[np.ndarray, np.ndarray]:
    values = np.loadtxt(lines("phishing.csv.gz")[1:], delimiter=",")
    return values[:, :-1], values[:, -1]


def libsvm(name: str, num_features: int) -> tuple[sparse.csr_array, np.ndarray]:
    """A LIBSVM file with 1-based indices and labels -1/+1, as a matrix and 0/1 labels."""
    rows = [line.split() for line in lines(name)]
    pairs = np.array([pair.split(":") for row in rows for pair in row[1:]], float)
    starts = np.cumsum([0] + [len(row) - 1 for row in rows]).astype(np.int32)
    parts = pairs[:, 1].copy(), pairs[:, 0].astype(np.int32) - 1, starts
    labels = np.array([float(row[0]) > 0 for row in rows], np.int32)
    return sparse.csr_array(parts, (len(rows), num_features)), labels


def polarity() -> tuple[sparse.csr_array, np.ndarray]:
    """Counts of unigrams and bigrams in 10,662 film-review snippets; label 1 is positive."""
    negative, positive = lines("rt-polarity.neg.gz"), lines("rt-polarity.pos.gz")
    vocabulary: dict[str, int] = {}
    rows, columns = [], []
    for row, snippet in enumerate(negative + positive):
        words = re.findall(r"\w\w+", snippet)
        for term in [*words, *map(" ".join, itertools.pairwise(words))]:
            rows.append(row)
            columns.append(vocabulary.setdefault(term, len(vocabulary)))
    where = np.array(rows, np.int32), np.array(columns, np.int32)
    labels = np.repeat(np.array([0, 1], np.int32), [len(negative), len(positive)])
    return sparse.csr_array((np.ones(len(rows)), where)), labels


def german_credit() -> tuple[np.ndarray, ...]:
    """Standardised rows, labels, and the reference posterior's means and standard deviations."""
    table = np.loadtxt(lines("german.data-numeric.gz"))
    posterior = lines("german_posterior.csv.gz")[1:]
    mean, sd = np.loadtxt(posterior, delimiter=",", usecols=(1, 2)).T
    return np.asarray(stats.zscore(table[:, :-1])), table[:, -1] == 2, mean, sd
