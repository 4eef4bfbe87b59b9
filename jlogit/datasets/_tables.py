"""Labelled tables bundled with the package."""

import dataclasses
import gzip
from importlib import resources

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Raw, unscaled rows and their labels, which index `class_names`."""

    x: Float[np.ndarray, "rows features"]
    y: Int[np.ndarray, " rows"]
    feature_names: tuple[str, ...]
    class_names: tuple[str, ...]


def breast_cancer() -> Table:
    """Wisconsin diagnostic breast cancer: 569 samples, 30 measurements of cell nuclei.

    By Wolberg, Mangasarian, Street and Street; UCI repository, CC BY 4.0. Label 1 is malignant.
    """
    return _read("breast_cancer", ("benign", "malignant"))


def digits() -> Table:
    """Optical handwritten digits: 1,797 images of 8 x 8 counts from 0 to 16.

    By Alpaydin and Kaynak; UCI repository, CC BY 4.0.
    """
    return _read("digits", tuple("0123456789"))


def _read(name: str, class_names: tuple[str, ...]) -> Table:
    packed = (resources.files("jlogit.datasets") / f"{name}.csv.gz").read_bytes()
    header, *lines = gzip.decompress(packed).decode().splitlines()
    values = np.loadtxt(lines, delimiter=",")
    names = tuple(header.split(",")[:-1])
    return Table(values[:, :-1].copy(), values[:, -1].astype(np.int32), names, class_names)
