"""Grouped binary data, real and simulated, and Laplace's approximation by dense matrices."""

import csv
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from evaluation import data


class Study(NamedTuple):
    """Rows, and for each term its labels and any slopes' columns. Every term has an intercept."""

    x: np.ndarray
    y: np.ndarray
    terms: list[tuple[np.ndarray, np.ndarray | None]]
    weight: np.ndarray | None = None


def _columns(name: str) -> dict[str, np.ndarray]:
    rows = list(csv.DictReader(data.lines(f"{name}.csv.gz")))
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def cbpp() -> Study:
    """``cbind(incidence, size - incidence) ~ period + (1 | herd)``"""
    table = {key: values.astype(int) for key, values in _columns("cbpp").items()}
    x, y = np.eye(4)[table["period"] - 1, 1:], table["incidence"] / table["size"]
    return Study(x, y, [(table["herd"], None)], table["size"])


def contraception(*, urban_varies: bool = False) -> Study:
    """``use ~ age + I(age^2) + ch + urban + (1 | district)``, or ``(1 + urban | district)``."""
    table = _columns("contraception")
    age = table["age"].astype(float)
    x = np.column_stack([age, age**2, table["livch"] != "0", table["urban"] == "Y"])
    slopes = x[:, 3:] if urban_varies else None
    return Study(x, table["use"] == "Y", [(table["district"].astype(int), slopes)])


def verbagg() -> Study:
    """``r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)``"""
    table = _columns("verbagg")
    levels = ("Gender", "M"), ("btype", "scold"), ("btype", "shout"), ("situ", "self")
    x = np.column_stack([table["Anger"].astype(float), *(table[k] == v for k, v in levels)])
    return Study(x, table["r2"] == "Y", [(table["id"].astype(int), None), (table["item"], None)])


def simulated(rows: int, first: int, second: int, *, nested: bool, seed: int = 0) -> Study:
    """Three features and two factors' intercepts. If `nested`, the first lies within the second."""
    rng = np.random.default_rng(seed)
    x, inner = rng.normal(size=(rows, 3)), rng.integers(first, size=rows)
    outer = inner % second if nested else rng.integers(second, size=rows)
    scores = x @ [1, -0.5, 0] + rng.normal(size=first)[inner] + rng.normal(0, 0.7, second)[outer]
    return Study(x, rng.logistic(size=rows) < scores, [(inner, None), (outer, None)])


class Laplace(NamedTuple):
    """The approximation, and each term's ``(levels, columns)`` effects and their errors."""

    log_likelihood: float
    effects: list[np.ndarray]
    std_err: list[np.ndarray]


def dense_laplace(study: Study, scores: np.ndarray, roots: list[np.ndarray]) -> Laplace:
    """For the logit, at the shared weights' `scores` and square `roots` of the covariances.

    The binomial coefficients are left out.
    """
    weight = np.ones(len(scores)) if study.weight is None else study.weight
    columns, blocks = [], []
    for (labels, slopes), root in zip(study.terms, roots, strict=True):
        own = np.column_stack([np.ones(len(scores)), *([] if slopes is None else [slopes])])
        members = labels[:, None] == np.unique(labels)
        columns.append((members[:, :, None] * own[:, None]).reshape(len(scores), -1))
        blocks.append(np.kron(np.eye(members.shape[1]), root))
    loadings: Any = linalg.block_diag(*blocks)
    a = np.hstack(columns) @ loadings
    mode = np.zeros(a.shape[1])
    for _ in range(200):
        p = special.expit(scores + a @ mode)
        precision = np.eye(len(mode)) + a.T * (weight * p * (1 - p)) @ a
        step = np.linalg.solve(precision, a.T @ (weight * (study.y - p)) - mode)
        if abs(step).max() < 1e-12:
            break
        mode += step / max(1, abs(a @ step).max())
    else:
        raise RuntimeError("the reference did not find the mode")
    total = scores + a @ mode
    value = weight @ (study.y * total - np.logaddexp(0, total)) - mode @ mode / 2
    variances = (loadings @ np.linalg.inv(precision) * loadings).sum(1)

    def by_term(values: np.ndarray) -> list[np.ndarray]:
        parts = np.split(values, np.cumsum([len(block) for block in blocks])[:-1])
        return [part.reshape(-1, len(root)) for part, root in zip(parts, roots, strict=True)]

    value -= np.linalg.slogdet(precision)[1] / 2
    return Laplace(float(value), by_term(loadings @ mode), by_term(np.sqrt(variances)))
