"""Work made of many fits: a bootstrap, and a search for the penalty."""

from typing import Any

import jax
import numpy as np
from scipy import sparse, special

import jlogit
from benchmarks import harness, tuning
from benchmarks.harness import Peer, Row
from evaluation import data, references


def bootstrap() -> list[Row]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 10)).astype(np.float32)
    y = (rng.random(500) < special.expit(x @ rng.normal(0, 0.5, 10))).astype(np.int32)
    draws = rng.integers(500, size=(1000, 500))
    xs, ys = x[draws], y[draws]
    ours = jax.jit(jax.vmap(lambda x, y: jlogit.fit(x, y, l2=1.0)))
    cold, fits = harness.first_call(lambda: ours(xs, ys))
    models = list(zip(np.asarray(fits.model.coef), np.asarray(fits.model.intercept), strict=True))

    # The peer is tuned on the first 50 samples.
    solvers = ("newton-cholesky", "liblinear", "lbfgs", "newton-cg")
    each = [
        tuning.scikit_learn(x, y, 1.0, solvers=solvers) + tuning.glum(x, y, 1.0, 0.0, ["irls-ls"])
        for x, y in zip(xs, ys, strict=True)
    ]
    tight = [[solve(1e-10) for _, solve in settings[:1]] for settings in each[:50]]
    gaps = [tuning.gap_to_best(xs[i], ys[i], 1.0, 0.0, [models[i], *tight[i]]) for i in range(50)]
    size = [50]

    def loop(index: int) -> Any:
        return lambda tol: [settings[index][1](tol) for settings in each[: size[0]]]

    def gap(results: list) -> float:
        return max(one(result) for one, result in zip(gaps, results, strict=False))

    harness.require(fits.converged.all() and gap(models) <= tuning.GAP, "a bootstrap fit missed")
    loops = [(f"a loop of {name}", loop(i)) for i, (name, _) in enumerate(each[0])]
    peers = tuning.fastest([pair for pair in loops if "glum" not in pair[0]], gap, 15)
    peers += tuning.fastest([pair for pair in loops if "glum" in pair[0]], gap, None)
    size[0] = len(each)
    return harness.compare(
        "1,000 bootstrap fits, 500 x 10",
        lambda: ours(xs, ys),
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, xs, ys),
        accuracy=f"objective {gap(models):.0e} above the best",
    )


def search() -> list[Row]:
    x, y = data.libsvm("a9a.gz", 123)
    l2, folds = np.geomspace(1e3, 1e-2, 30), np.arange(len(y)) % 5
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(5)]
    converted = jlogit.as_sparse(x)

    def ours(x: Any = converted) -> jlogit.CrossValidation:
        return jlogit.cross_validate(x, y, folds, l2=l2)

    cold, result = harness.first_call(ours)
    harness.require(result.converged.all(), "a fit of the search did not converge")

    def objectives(paths: Any) -> np.ndarray:
        """`paths` has shape (folds, penalties, weights), the intercept last."""
        parts = [(x[train], y[train]) for train, _ in splits]
        return np.array(
            [
                [
                    references.objective(w[:-1], w[-1], *part, strength)
                    for w, strength in zip(path, l2, strict=True)
                ]
                for path, part in zip(paths, parts, strict=True)
            ]
        )

    def our_objectives(tol: float | None) -> np.ndarray:
        fits = [
            jlogit.fit_path(converted, y, l2=l2, sample_weight=folds != k, tol=tol)
            for k in range(5)
        ]
        return objectives([np.column_stack([f.model.coef, f.model.intercept]) for f in fits])

    reached = our_objectives(None)
    best = np.minimum(reached, our_objectives(1e-6))
    error = (reached / best - 1).max()
    harness.require(error <= tuning.GAP, "the search missed an optimum")

    peers: list[Peer] = []
    linear_model = harness.import_peer("sklearn.linear_model", "scikit-learn")
    if linear_model is not None:

        def setting(solver: str) -> Any:
            return lambda tol: linear_model.LogisticRegressionCV(
                Cs=1 / l2,
                l1_ratios=(0,),
                cv=splits,
                solver=solver,
                tol=tol,
                max_iter=1000,
                scoring="neg_log_loss",
                refit=False,
                use_legacy_attributes=False,
            ).fit(x, y)

        def gap(model: Any) -> float:
            return (objectives(model.coefs_paths_.reshape(5, len(l2), -1)) / best - 1).max()

        settings = [
            (f"LogisticRegressionCV {s}", setting(s))
            for s in ("newton-cholesky", "lbfgs", "newton-cg")
        ]
        peers = tuning.fastest(settings, gap, 2, loosest=1e-4)
    glum = harness.import_peer("glum", "glum")
    if glum is not None:
        columns = [(sparse.csc_matrix(x[train]), y[train]) for train, _ in splits]

        def paths(tol: float) -> list[np.ndarray]:
            options = {"family": "binomial", "alpha_search": True, "gradient_tol": tol}
            models = [
                glum.GeneralizedLinearRegressor(alpha=l2 / len(y), l1_ratio=0, **options).fit(x, y)
                for x, y in columns
            ]
            return [np.column_stack([m.coef_path_, m.intercept_path_]) for m in models]

        peers += tuning.fastest(
            [("glum's five paths", paths)],
            lambda found: (objectives(found) / best - 1).max(),
            None,
            loosest=1e-3,
        )
    return harness.compare(
        "5 folds x 30 penalties, a9a",
        ours,
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, converted),
        accuracy=f"objectives {error:.0e} above the best",
    )


CASES = [bootstrap, search]
