"""Jobs that are timed once, in a new process, after their imports.

    python -m benchmarks.first_calls JOB LIBRARY [ROWS]

prints the seconds and a few numbers by which the result is checked, as JSON.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Job = Callable[[], Any]


def _table(rows: int, columns: int = 8) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, binary labels and labels of five classes."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns))
    y = rng.logistic(size=rows) < x @ np.linspace(1, 0, columns)
    return x, y.astype(int), (x[:, :5] + rng.gumbel(size=(rows, 5))).argmax(1)


def _estimators(library: str) -> Any:
    return importlib.import_module(
        "jlogit.sklearn" if library == "jlogit" else "sklearn.linear_model"
    )


def columns(library: str, rows: int) -> Job:
    x, y, _ = _table(rows)
    if library == "statsmodels":
        import statsmodels.api as sm

        def one(x: np.ndarray) -> np.ndarray:
            design = sm.add_constant(x)
            result = sm.Logit(y, design).fit(disp=0)
            str(result.summary())
            return result.predict(design)
    else:
        import jlogit

        def one(x: np.ndarray) -> np.ndarray:
            result = jlogit.fit(x, y)
            str(jlogit.summary(result, x, y))
            return np.asarray(jlogit.predict_proba(result.model, x))

    return lambda: [one(x[:, :count])[0] for count in range(1, 9)]


def search(library: str, rows: int) -> Job:
    from sklearn.model_selection import GridSearchCV

    x, y, _ = _table(rows)
    estimator = _estimators(library).LogisticRegression()
    grid = GridSearchCV(estimator, {"C": np.logspace(-3, 1, 5)}, scoring="neg_log_loss")
    return lambda: grid.fit(x, y).cv_results_["mean_test_score"]


def fit(library: str, rows: int) -> Job:
    x, y, _ = _table(rows)
    if library == "statsmodels":
        import statsmodels.api as sm

        return lambda: sm.Logit(y, sm.add_constant(x)).fit(disp=0).params[1:]
    if library == "scikit-learn":
        estimator = _estimators(library).LogisticRegression()
        return lambda: estimator.fit(x, y).coef_[0]
    import jlogit

    return lambda: np.asarray(jlogit.fit(x, y, l2=1).model.coef)


def lasso(library: str, rows: int) -> Job:
    import jlogit

    x, y, _ = _table(rows)
    return lambda: [bool(jlogit.fit(x, y, l1=10).converged)]


def softmax(library: str, rows: int) -> Job:
    import jlogit

    x, _, y = _table(rows)
    return lambda: [bool(jlogit.fit(x, y, num_classes=5).converged)]


def laplace(library: str, rows: int) -> Job:
    from jlogit import bayes

    x, y, _ = _table(rows)
    return lambda: [bool(bayes.laplace(bayes.normal_prior(8), x, y).converged)]


def script(library: str, rows: int) -> Job:
    """A fit whose results are used as a newcomer would: a threshold, an accuracy and a plot."""
    from matplotlib.figure import Figure

    x, y, _ = _table(rows)
    if library == "jlogit":
        import jlogit

        def probabilities() -> Any:
            return jlogit.predict_proba(jlogit.fit(x, y, l2=1).model, x)
    else:
        estimator = _estimators(library).LogisticRegression()

        def probabilities() -> Any:
            return estimator.fit(x, y).predict_proba(x)[:, 1]

    def job() -> list[float]:
        probs = probabilities()
        accuracy = float(((probs > 0.5) == y).mean())
        figure = Figure()
        figure.subplots().scatter(x[:, 0], probs)
        figure.draw_without_rendering()
        return [accuracy]

    return job


def main() -> None:
    name, library, *rows = sys.argv[1:]
    job = globals()[name](library, int(rows[0]) if rows else 6000)
    started = time.perf_counter()
    values = job()
    print(json.dumps([time.perf_counter() - started, np.asarray(values, float).tolist()]))


if __name__ == "__main__":
    main()
