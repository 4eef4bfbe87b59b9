"""Finding a peer's fastest setting that comes close enough to the best objective."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import harness
from benchmarks.harness import Peer
from evaluation import references

GAP = 1e-5

Weights = tuple[np.ndarray, np.ndarray]


def quietly(call: Callable[[], Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return call()


def fastest(
    settings: Iterable[tuple[str, Callable[[float], Any]]],
    gap: Callable[[Any], float],
    target: float | None,
    loosest: float = 0.1,
) -> list[Peer]:
    """The fastest of the named settings, each at its loosest tolerance whose `gap` is small enough.

    Tolerances fall by decades, and the last decade is then searched finely. A setting is dropped
    once a run takes much longer than the best so far.
    """
    best_seconds, best = np.inf, []
    for name, solve in settings:

        @functools.cache
        def trial(tol: float, solve: Callable = solve) -> tuple[float, bool]:
            seconds, result = harness.timed(lambda: quietly(lambda: solve(tol)))
            return seconds, gap(result) <= GAP

        decade = loosest
        while decade > 1e-9 and not trial(decade)[1] and trial(decade)[0] <= 1.5 * best_seconds:
            decade /= 10
        if trial(decade)[0] > 5 * best_seconds:
            continue
        for tol in (5 * decade, 3 * decade, 2 * decade, decade):
            seconds, is_accurate = trial(tol)
            if seconds > 1.5 * best_seconds:
                break
            if is_accurate:
                call = functools.partial(quietly, functools.partial(solve, tol))
                seconds = min(seconds, harness.timed(call)[0])
                if seconds < best_seconds:
                    best_seconds, best = seconds, [Peer(f"{name}, tol {tol:.0e}", call, target)]
                break
    return best


def scikit_learn(
    x: Any, y: np.ndarray, l2: float, l1: float = 0.0, solvers: Iterable[str] = ()
) -> list[tuple[str, Callable[[float], Weights]]]:
    """Its solvers on float64 and float32 input. The conversion is not timed."""
    linear_model = harness.import_peer("sklearn.linear_model", "scikit-learn")
    if linear_model is None:
        return []

    def setting(solver: str, x: Any) -> tuple[str, Callable[[float], Weights]]:
        def solve(tol: float) -> Weights:
            # liblinear penalises the intercept unless its column is scaled up.
            model = linear_model.LogisticRegression(
                C=1 / (l1 + l2),
                l1_ratio=l1 / (l1 + l2),
                solver=solver,
                tol=tol,
                max_iter=1000,
                intercept_scaling=100,
                random_state=0,
            ).fit(x, y)
            if len(model.coef_) == 1:
                return model.coef_[0], model.intercept_[0]
            return model.coef_.T, model.intercept_

        return f"scikit-learn {solver}, {x.dtype}", solve

    copies = x.astype(np.float64), x.astype(np.float32)
    return [setting(solver, copy) for solver in solvers for copy in copies]


def glum(
    x: Any, y: np.ndarray, l2: float, l1: float, solvers: Iterable[str]
) -> list[tuple[str, Callable[[float], Weights]]]:
    module = harness.import_peer("glum", "glum")
    if module is None:
        return []
    columns = sparse.csc_matrix(x) if sparse.issparse(x) else x

    def solve(solver: str, tol: float) -> Weights:
        model = module.GeneralizedLinearRegressor(
            family="binomial",
            alpha=(l1 + l2) / len(y),
            l1_ratio=l1 / (l1 + l2),
            solver=solver,
            gradient_tol=tol,
            max_iter=1000,
        ).fit(columns, y)
        return model.coef_, model.intercept_

    return [(f"glum {solver}", functools.partial(solve, solver)) for solver in solvers]


def gap_to_best(
    x: Any, y: np.ndarray, l2: float, l1: float, candidates: Iterable[Weights]
) -> Callable[[Weights], float]:
    """The relative distance, in float64, from the least objective of `candidates`."""
    wide = x.astype(np.float64)
    best = min(references.objective(*weights, wide, y, l2, l1) for weights in candidates)
    return lambda weights: references.objective(*weights, wide, y, l2, l1) / best - 1
