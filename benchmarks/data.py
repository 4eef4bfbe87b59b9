"""The public data sets, from the folder named by ``JLOGIT_DATA``. The tests use these too."""

import gzip
import os
from pathlib import Path

import numpy as np

SETTING = "JLOGIT_DATA"


class UnavailableError(Exception):
    """A data set or a peer is not on this machine."""


def lines(name: str) -> list[str]:
    folder = os.environ.get(SETTING)
    if not folder:
        raise UnavailableError(f"{SETTING} is not set; it names the folder that holds {name}")
    path = Path(folder) / name
    if not path.is_file():
        raise UnavailableError(f"{name} is not in the folder that {SETTING} names")
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def letter() -> tuple[np.ndarray, np.ndarray]:
    """The customary 16,000 training rows."""
    rows = [line.split(",") for line in lines("letter-recognition.data.gz")[:16_000]]
    x = np.array([row[1:] for row in rows], np.float32)
    return x, np.array([ord(row[0]) - ord("A") for row in rows])


def phishing() -> tuple[np.ndarray, np.ndarray]:
    values = np.loadtxt(lines("phishing.csv.gz")[1:], delimiter=",")
    return values[:, :-1], values[:, -1]
