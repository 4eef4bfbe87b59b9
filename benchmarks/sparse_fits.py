"""Sparse fits against scikit-learn and glum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jlogit
from benchmarks import harness, tuning
from benchmarks.harness import Peer, Row
from evaluation import data

_NARROW = ("newton-cholesky", "liblinear", "lbfgs", "newton-cg", "sag", "saga")
_SETS: dict[str, Callable[[], Any]] = {
    "a9a": partial(data.libsvm, "a9a.gz", 123),
    "w8a": partial(data.libsvm, "w8a.gz", 300),
    "polarity": data.polarity,
}


def fit(name: str, l2: float, l1: float, target: float) -> list[Row]:
    x, y = _SETS[name]()
    converted, is_wide = jlogit.as_sparse(x), x.shape[1] > x.shape[0]

    def ours(x: Any = converted, tol: float | None = None) -> jlogit.Fit:
        return jlogit.fit(x, y, l2=l2, l1=l1 or None, tol=tol)

    def weights(result: jlogit.Fit) -> tuning.Weights:
        return np.asarray(result.model.coef), np.asarray(result.model.intercept)

    cold, result = harness.first_call(ours)
    solvers = ("liblinear",) if l1 else _NARROW[is_wide:]
    settings = tuning.scikit_learn(x, y, l2, l1, solvers)
    tight = [tuning.quietly(partial(solve, 1e-7)) for _, solve in settings[:1]]
    gap = tuning.gap_to_best(x, y, l2, l1, [weights(result), weights(ours(tol=1e-6)), *tight])
    harness.require(
        result.converged and gap(weights(result)) <= tuning.GAP, f"{name} missed the optimum"
    )
    best = tuning.fastest(settings, gap, target)
    # glum's other solvers, the only one for L1 among them, form a Hessian too large for wide data.
    rivals = () if l1 else ("lbfgs",) if is_wide else ("irls-ls", "lbfgs")
    rows = harness.compare(
        f"sparse fit, {name}, {'l1' if l1 else 'l2'}=1",
        ours,
        best + tuning.fastest(tuning.glum(x, y, l2, l1, rivals), gap, None),
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, converted),
        accuracy=f"objective {gap(weights(result)):.0e} above the best",
    )
    if l1:
        return rows
    peers = [Peer("scikit-learn's fit", peer.call, 1) for peer in best]
    convert = partial(jlogit.as_sparse, x)
    return rows + harness.compare(
        f"as_sparse, {name}", convert, peers, cold_seconds=0, memory=None, accuracy=""
    )


CASES = [
    partial(fit, "a9a", 1.0, 0.0, 2.5),
    partial(fit, "w8a", 1.0, 0.0, 1.5),
    partial(fit, "polarity", 1.0, 0.0, 1.5),
    partial(fit, "polarity", 0.0, 1.0, 1.0),
]
