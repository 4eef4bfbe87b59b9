"""First calls, each in a new process. Run this module to plot their time against the rows."""

import json
import statistics
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.harness import Row

_ROUNDS = 5
_ROWS = (100, 1_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
_FIGURE = "docs/figures/cold.png"


def _medians(*commands: tuple[str, ...], rounds: int = _ROUNDS) -> tuple[list[float], list]:
    """Each command's median time, taking turns, and its result."""

    def run(command: tuple[str, ...]) -> list:
        arguments = [sys.executable, "-m", "benchmarks.first_calls", *command]
        return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)

    runs = [list(map(run, commands)) for _ in range(rounds)]
    times = [statistics.median(seconds for seconds, _ in own) for own in zip(*runs, strict=True)]
    return times, [np.array(values) for _, values in runs[0]]


def _beside(work: str, job: str, peer: str, target: float | None, tolerance: float) -> list[Row]:
    (ours, theirs), (got, right) = _medians((job, "jlogit"), (job, peer))
    error = np.abs(got - right).max()
    harness.require(error <= tolerance, f"{work}: the results differ by {error:.1e}")
    accuracy = f"results {error:.0e} apart"
    return [Row(f"cold: {work}", ours, 0, None, accuracy, peer, theirs, theirs / ours, target)]


def other_models() -> list[Row]:
    jobs = {"lasso": "lasso", "softmax": "softmax of five classes", "laplace": "Laplace fit"}
    (unit, *times), (_, *converged) = _medians(
        ("fit", "statsmodels"), *((job, "jlogit") for job in jobs)
    )
    harness.require(all(converged), "a first fit did not converge")
    peer = "one statsmodels Logit fit"
    return [
        Row(f"cold: {work}", ours, 0, None, "converged", peer, unit, unit / ours, 1 / 40)
        for work, ours in zip(jobs.values(), times, strict=True)
    ]


CASES = [
    partial(_beside, "a model column by column", "columns", "statsmodels", 0.5, 1e-6),
    partial(_beside, "GridSearchCV, 5 x 5 fits", "search", "scikit-learn", 0.4, 1e-4),
    other_models,
    partial(_beside, "a first script with a plot", "script", "scikit-learn", None, 1e-3),
]


def main() -> None:
    from matplotlib.figure import Figure

    libraries, figure = ("jlogit", "scikit-learn"), Figure((6, 3.6), layout="constrained")
    times = []
    for rows in _ROWS:
        seconds, (got, right) = _medians(
            *(("fit", name, str(rows)) for name in libraries), rounds=3
        )
        harness.require(np.abs(got - right).max() < 1e-2, f"the fits to {rows} rows differ")
        print(rows, *map(harness.duration, seconds), flush=True)
        times.append(seconds)
    axes = figure.subplots()
    axes.loglog(_ROWS, times, "o-", label=libraries)
    axes.set(xlabel="rows, of 8 columns", ylabel="seconds for the first fit")
    axes.legend()
    figure.savefig(_FIGURE, dpi=110)


if __name__ == "__main__":
    main()
