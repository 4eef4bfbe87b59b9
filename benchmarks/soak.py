"""Calls of ever new shapes in one process, whose memory and memory maps should level off.

    python -m benchmarks.soak --shapes 2000

Rows, lengths and non-zeros change at every call, and columns and tags now and then. It reads
`/proc`, so it needs Linux.
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse

import jlogit
from jlogit import bayes, crf, online

# Linux's default limit.
_MOST_MAPS = 65_530
_RNG, _KEY = np.random.default_rng(0), jax.random.key(0)

Place = Callable[[Any], Any]


def _table(rows: int, columns: int, place: Place) -> tuple[Any, Any]:
    return place(_RNG.normal(size=(rows, columns))), place(np.arange(rows) % 2)


def _fit(size: int, width: int, place: Place) -> Any:
    return jlogit.fit(*_table(size, width, place), l2=1.0)


def _sparse_prediction(size: int, width: int, place: Place) -> Any:
    x = sparse.random_array((size, 100 * width), density=0.02, rng=_RNG)
    model = jlogit.Logistic(place(_RNG.normal(size=100 * width)), place(np.zeros(())))
    return jlogit.predict_proba(model, x if place is np.asarray else jlogit.as_sparse(x))


def _viterbi(size: int, width: int, place: Place) -> Any:
    scores = _RNG.normal(size=(size, width)), _RNG.normal(size=(width, width))
    return crf.viterbi(crf.Chain(*map(place, scores)))


def _update(size: int, width: int, place: Place) -> Any:
    learner = online.adf()
    state = learner.init(_KEY, bayes.normal_prior(width))
    return learner.update(state, *_table(size, width, place))


CALLS = {"fit": _fit, "sparse": _sparse_prediction, "viterbi": _viterbi, "update": _update}


def _usage() -> tuple[float, int]:
    """The resident megabytes and the number of memory maps."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6, Path("/proc/self/maps").read_text().count("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Call jlogit with ever new shapes.")
    parser.add_argument("--shapes", type=int, default=2000, help="for each call")
    parser.add_argument("--widths", type=int, default=40, help="numbers of columns and tags")
    parser.add_argument("--only", nargs="+", choices=CALLS, default=list(CALLS))
    options = parser.parse_args()

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: (
            events.append(event) if event.endswith("backend_compile_duration") else None
        )
    )
    started, most = time.perf_counter(), 0
    print("| shapes | seconds | compilations | resident MB | maps |\n|---|---|---|---|---|")
    for done in range(1, options.shapes + 1):
        size, width = 20 + done, 2 + (done - 1) * options.widths // options.shapes
        for name in options.only:
            for place in np.asarray, jax.device_put:
                jax.block_until_ready(CALLS[name](size, width, place))
        if done % max(options.shapes // 20, 1) == 0 or done == options.shapes:
            (megabytes, maps), seconds = _usage(), time.perf_counter() - started
            most = max(most, maps)
            print(
                f"| {done:,} | {seconds:,.0f} | {len(events):,} | {megabytes:,.0f} | {maps:,} |",
                flush=True,
            )
    print(f"\nAt most {most:,} maps, of the {_MOST_MAPS:,} that Linux allows.")


if __name__ == "__main__":
    main()
