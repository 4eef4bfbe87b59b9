"""Time and peak memory at one and ten times the work: ``python -m benchmarks.growth``.

Each size runs in a process of its own, so that its peak is its own, and the two take turns. It
needs Linux.
"""

import functools
import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse, special

import jlogit
from benchmarks import harness
from evaluation import corpora, data
from jlogit import bayes, crf, online, tagger

_MAX_RATIO = 14
_CAP = 1 << 30

Call = Callable[[], Any]


def _rows(count: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, features), np.float32)
    return x, rng.random(count) < special.expit(x @ np.cos(np.arange(features, dtype="f4")) / 4)


def dense_fit(rows: int) -> Call:
    x, y = jax.device_put(_rows(rows, 50))
    return lambda: jlogit.fit(x, y, l2=1.0)


def sparse_fit(non_zeros: int) -> Call:
    rng, rows = np.random.default_rng(0), non_zeros // 20
    columns = (5000 * rng.random(non_zeros) ** 2).astype(np.int32)
    x = sparse.csr_array(
        (np.ones(non_zeros, "f4"), columns, 20 * np.arange(rows + 1)), (rows, 5000)
    )
    y = rng.random(rows) < special.expit(x @ rng.normal(0, 0.3, 5000))
    return lambda: jlogit.fit(x, y, l2=1.0)


def chain_gradient(length: int) -> Call:
    rng = np.random.default_rng(0)
    emissions, tags = (
        rng.standard_normal((32, length, 32), "f4"),
        rng.integers(32, size=(32, length)),
    )
    given = jax.device_put(((emissions, rng.standard_normal((32, 32), "f4")), tags))
    both = jax.value_and_grad(lambda scores, tags: crf.log_prob(crf.Chain(*scores), tags).sum())
    return lambda compiled=jax.jit(both): compiled(*given)  # noqa: B008


def tagger_fit(num_sentences: int) -> Call:
    rng = np.random.default_rng(0)
    words = [rng.zipf(1.2, rng.integers(5, 40)) % 20_000 for _ in range(num_sentences)]
    noisy = [(w % 3 + 3 * (np.roll(w, 1) % 3) + (rng.random(len(w)) < 0.1)) % 9 for w in words]
    sentences = [tagger.word_features([f"w{word}" for word in sentence]) for sentence in words]
    labels = [[f"t{tag}" for tag in tags] for tags in noisy]
    return lambda: tagger.fit(sentences, labels).objective


def chunker_fit(num_sentences: int) -> Call:
    sentences, labels = (part[:num_sentences] for part in corpora.load("CoNLL-2000")[0])
    return lambda: tagger.fit(sentences, labels).objective


def stream(rows: int) -> Call:
    learner, (x, y) = online.adf(), jax.device_put(_rows(rows, 10))
    state = learner.init(jax.random.key(0), bayes.normal_prior(10))
    return lambda: online.run(learner, state, x, y)


def batches(rows: int) -> Call:
    """Rows of 100 columns in a mapped file, fitted while the process may hold 1 GiB of data."""
    folder = tempfile.TemporaryDirectory()
    path, labels = Path(folder.name) / "x", []
    with path.open("wb") as file:
        for seed in range(rows // 100_000):
            x, y = _rows(100_000, 100, seed)
            x.tofile(file)
            labels.append(y)
    jlogit.fit_batches([_rows(100_000, 100)], l2=1.0)  # compiles what the timed call needs
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
    source = [(np.memmap(path, np.float32, "r", shape=(rows, 100)), np.concatenate(labels))]
    return lambda _=folder: jlogit.fit_batches(source, l2=1.0)


_CASES = [
    ("dense fit, rows x 50", dense_fit, 200_000),
    ("sparse fit with its conversion, non-zeros", sparse_fit, 1_000_000),
    *(("CRF loss and gradient, (32, length, 32)", chain_gradient, n) for n in (128, 500, 5_000)),
    ("tagger training, sentences of CoNLL-2000", chunker_fit, 890),
    ("tagger training, synthetic sentences", tagger_fit, 2_000),
    ("`adf` on 10 features, rows", stream, 100_000),
    ("`fit_batches` under a 1 GiB cap, rows x 100", batches, 1_000_000),
]


def _status(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(float(line.split()[1]) / 1024 for line in lines if line.startswith(field))


@functools.cache
def _warmed(prepare: Callable[[int], Call], size: int) -> tuple[Call, list[float]]:
    """The call, and the most memory of its own that the process has been seen to hold."""
    call, held = prepare(size), [0.0]

    def watch() -> None:
        while True:
            held[0] = max(held[0], _status("RssAnon"))
            time.sleep(0.02)

    # The pages of a mapped file count as resident, although the system may drop them at any time.
    # Linux keeps no peak of the rest.
    if prepare is batches:
        threading.Thread(target=watch, daemon=True).start()
    else:
        harness.timed(call)
    return call, held


def _turn(prepare: Callable[[int], Call], size: int) -> tuple[float, float]:
    call, held = _warmed(prepare, size)
    times = [harness.timed(call)[0]]
    while sum(times) < 1:
        times.append(harness.timed(call)[0])
    return statistics.median(times), held[0] or _status("VmHWM")


def _measure(prepare: Callable[[int], Call], size: int) -> np.ndarray:
    """The median time and the peak, at `size` and at ten times that."""
    context, rounds = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, context) as small, ProcessPoolExecutor(1, context) as large:
        while len(rounds) < 5 and sum(second[0] for _, second in rounds) < 20:
            turns = (small, size), (large, 10 * size)
            rounds.append([pool.submit(_turn, prepare, n).result() for pool, n in turns])
        # The small size gets the last turn too, since one turn of the large may take a minute.
        rounds.append([small.submit(_turn, prepare, size).result(), (np.nan, np.nan)])
    times, peaks = np.transpose(rounds)
    return np.column_stack([np.nanmedian(times, 1), np.nanmax(peaks, 1)])


def main() -> None:
    print("| work | size | time | peak | time at 10x | peak at 10x | ratio of times |")
    print("|---" * 7 + "|")
    for name, prepare, size in _CASES:
        try:
            small, large = _measure(prepare, size)
        except data.UnavailableError as error:
            print(f"| {name} | skipped: {error} |")
            continue
        ratio = large[0] / small[0]
        cells = " | ".join(f"{harness.duration(t)} | {peak:,.0f} MB" for t, peak in (small, large))
        verdict = " MISSED" if ratio > _MAX_RATIO else ""
        print(f"| {name} | {size:,} | {cells} | {ratio:.1f}{verdict} |", flush=True)


if __name__ == "__main__":
    main()
