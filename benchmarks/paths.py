"""Lasso paths against adelie.

It asks for NumPy 1 but runs on NumPy 2, so it is no part of the extra "benchmarks".
`make benchmarks` installs it with ``pip install --no-deps adelie``, beside IPython.
"""

from functools import partial

import numpy as np
from scipy import special

import jlogit
from benchmarks import harness, tuning
from benchmarks.harness import Row

_PENALTIES, _SMALLEST = 50, 0.02
_SIGNALS = 20


def problem(rows: int, columns: int, correlation: float) -> tuple[np.ndarray, ...]:
    """Standardised columns whose neighbours correlate, labels, and the penalties."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((columns, rows))
    for j in range(1, columns):
        x[j] = correlation * x[j - 1] + (1 - correlation**2) ** 0.5 * x[j]
    x = np.ascontiguousarray(((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)).T)
    coef = np.zeros(columns)
    coef[rng.choice(columns, _SIGNALS, replace=False)] = rng.standard_normal(_SIGNALS)
    y = (rng.random(rows) < special.expit(x @ coef)).astype(float)
    largest = np.abs((y - y.mean()) @ x).max()
    return x, y, largest * np.geomspace(1, _SMALLEST, _PENALTIES)


def objectives(x: np.ndarray, y: np.ndarray, l1: np.ndarray, path: tuning.Weights) -> np.ndarray:
    coef, intercept = (np.asarray(part, np.float64) for part in path)
    scores = coef @ x.T + intercept[:, None]
    return (np.logaddexp(0, scores) - y * scores).sum(1) + l1 * np.abs(coef).sum(1)


def lasso(rows: int, columns: int, correlation: float, target: float) -> list[Row]:
    """Both sides start from NumPy's float64 arrays, and adelie from the order that it prefers."""
    x, y, l1 = problem(rows, columns, correlation)
    by_columns = np.asfortranarray(x)
    adelie = harness.import_peer("adelie", "adelie (with pip's --no-deps)")

    def ours() -> jlogit.Fit:
        return jlogit.fit_path(x, y, l1=l1)

    def theirs(threads: int, tol: float) -> tuning.Weights:
        state = adelie.grpnet(
            by_columns,
            adelie.glm.binomial(y),
            lmda_path=l1 / rows,
            tol=tol,
            irls_tol=tol,
            n_threads=threads,
            early_exit=False,
            progress_bar=False,
        )
        return state.betas.toarray(), state.intercepts

    cold, result = harness.first_call(ours)
    weights = np.asarray(result.model.coef), np.asarray(result.model.intercept)
    tight = [theirs(1, 1e-12)] if adelie else []
    best = np.min([objectives(x, y, l1, path) for path in (weights, *tight)], 0)

    def gap(path: tuning.Weights) -> float:
        return (objectives(x, y, l1, path) / best - 1).max()

    work = f"lasso path, {rows:,} x {columns:,}, correlation {correlation}"
    is_right = np.all(result.converged) and gap(weights) <= tuning.GAP
    harness.require(is_right, f"{work} missed an optimum")
    settings = [(f"adelie, n_threads={n}", partial(theirs, n)) for n in (1, 2) if adelie]
    return harness.compare(
        work,
        ours,
        tuning.fastest(settings, gap, target, loosest=1e-4),
        cold_seconds=cold,
        memory=None,
        accuracy=f"objectives at most {gap(weights):.0e} above the best" if tight else "converged",
    )


CASES = [partial(lasso, 250, 750, 0.7, 0.4), partial(lasso, 2000, 5000, 0.0, 0.4)]
