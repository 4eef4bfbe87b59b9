"""How near each inner loop comes to this machine's limits: ``python -m benchmarks.roofline``.

A loop can be no faster than its bytes at the memory's rate, nor than its operations at the rate
of a large matrix product. Both counts are the least that the loop's algorithm needs.
"""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jlogit
from benchmarks import chains, dense, generative, harness
from evaluation import corpora, data, stream_data
from jlogit import _matrix, bayes, crf, expfam, online, tagger

_KEY = jax.random.key(0)


class Loop(NamedTuple):
    name: str
    seconds: float
    num_bytes: float
    operations: float


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    """The least of many warm times, as a limit is compared with the machine at its best."""
    call = partial(function, *args)
    harness.timed(call)
    times = [harness.timed(call)[0] for _ in range(3)]
    while sum(times) < 2:
        times.append(harness.timed(call)[0])
    return min(times)


def _rates() -> tuple[float, float]:
    """Bytes and float32 operations a second, by the quicker of NumPy and JAX."""
    tall, square = np.ones((1 << 17, 1 << 10), np.float32), np.ones((2048, 2048), np.float32)
    multiply = partial(jnp.matmul, precision="highest")
    read = min(_seconds(np.matmul, tall, tall[0]), _seconds(jnp.sum, jnp.asarray(tall)))
    product = min(
        _seconds(np.matmul, square, square), _seconds(multiply, *[jnp.asarray(square)] * 2)
    )
    return tall.nbytes / read, 2 * len(square) ** 3 / product


@jax.jit
def _design(x: Any) -> _matrix.Design:
    return _matrix.standardise(x, None, jnp.zeros(x.shape[1]), intercept=True)[0]


def _dense_gradient() -> Loop:
    x, y = dense.tall(0.0)

    @jax.jit
    def sweep(design: _matrix.Design, params: Any, y: Any) -> Any:
        return design.sweep(params, lambda scores, y: jax.nn.sigmoid(scores) - y, y)

    seconds = _seconds(sweep, _design(x), jnp.full(x.shape[1] + 1, 0.1), jnp.asarray(y))
    return Loop("dense fit: scores and gradient, 500,000 x 100", seconds, x.nbytes, 4 * x.size)


def _grams(name: str, x: np.ndarray, count: int) -> Loop:
    """`count` weighted Gram matrices of each of the stacked `x`."""
    fits, rows, features = x.shape
    grams = jax.jit(jax.vmap(lambda design, weights: design.gram(weights, lambda w: w)))
    seconds = _seconds(grams, jax.vmap(_design)(x), jnp.ones((fits, count, rows)))
    return Loop(name, seconds, x.nbytes, fits * count * rows * (features + 1) * (features + 2))


def _softmax_hessian() -> Loop:
    return _grams("softmax fit: Hessian, letter", data.letter()[0][None], 26 * 25 // 2)


def _bootstrap_hessians() -> Loop:
    x = np.random.default_rng(0).standard_normal((1000, 500, 10), np.float32)
    return _grams("bootstrap: 1,000 Hessians, 500 x 10", x, 1)


def _sparse_products(name: str, load: Callable[[], Any]) -> Loop:
    x = load()[0]
    both = jax.jit(lambda design, params: design.rmatvec(design.matvec(params)))
    seconds = _seconds(both, _design(jlogit.as_sparse(x)), jnp.ones(x.shape[1] + 1))
    # Each product reads a value and an index per entry and one vector, and writes the other.
    num_bytes = 16 * x.nnz + 8 * sum(x.shape)
    return Loop(f"sparse fit: both products, {name}", seconds, num_bytes, 4 * x.nnz)


def _chain_gradient(shape: tuple[int, int, int]) -> Loop:
    args = jax.device_put(chains.inputs(shape))
    seconds, size = (
        _seconds(jax.jit(jax.value_and_grad(chains.summed_loss)), *args),
        math.prod(shape),
    )
    # Three products with the transitions: forward, backward, and for their gradient.
    return Loop(f"CRF loss and gradient {shape}", seconds, 8 * size, 6 * size * shape[2])


def _viterbi(shape: tuple[int, int, int]) -> Loop:
    scores, mask, _ = jax.device_put(chains.inputs(shape))
    seconds, size = _seconds(crf.viterbi, crf.Chain(*scores, mask=mask)), math.prod(shape)
    return Loop(f"Viterbi {shape}", seconds, 4 * size, 2 * size * shape[2])


def _tagger_step() -> Loop:
    (x, y), times = corpora.load("CoNLL-2000")[0], []
    with warnings.catch_warnings(action="ignore", category=jlogit.ConvergenceWarning):
        result = tagger.fit(x, y, max_steps=56, callback=lambda _: times.append(time.monotonic()))
    tokens, entries = sum(map(len, y)), sum(len(item) for items in x for item in items)
    # Two products read an index per entry. L-BFGS reads its 48 pairs of vectors twice.
    num_bytes = 8 * entries + 4 * 4 * 48 * result.num_features
    operations = 6 * tokens * len(result.model.labels) ** 2
    return Loop("tagger: a step, CoNLL-2000", np.diff(times[48:]).min(), num_bytes, operations)


def _svi_step() -> Loop:
    x, y = jax.device_put(data.german_credit()[:2])
    fit = partial(bayes.svi, _KEY, bayes.normal_prior(x.shape[1]), x, y)
    seconds = _seconds(fit) / int(fit().num_steps)
    # Two triangular products, and about 30 operations at each of a row's 64 nodes.
    operations = len(x) * (2 * (x.shape[1] + 1) ** 2 + 30 * 64)
    return Loop("`bayes.svi`: a step, German credit", seconds, x.nbytes, operations)


def _filter_row() -> Loop:
    x, y = jax.device_put(stream_data.elec2())
    learner, size = online.adf(), x.shape[1] + 1
    start = learner.init(_KEY, bayes.normal_prior(x.shape[1]))
    seconds = _seconds(online.run, learner, start, x, y) / len(y)
    return Loop("`adf`: a row, Elec2", seconds, 4 * size, 6 * size**2 + 10 * 16)


def _discriminant() -> Loop:
    x, y = jax.device_put(generative.table())
    joint = expfam.fit(expfam.Gaussian("per_class"), x, y, num_classes=5)
    seconds = _seconds(expfam.predict_proba, joint, x)
    return Loop("QDA: predicting, 200,000 x 50 x 5", seconds, x.nbytes, 5 * x.size * x.shape[1])


_LOOPS = [
    _dense_gradient,
    _softmax_hessian,
    _bootstrap_hessians,
    partial(_sparse_products, "w8a", partial(data.libsvm, "w8a.gz", 300)),
    partial(_sparse_products, "polarity", data.polarity),
    partial(_chain_gradient, (32, 128, 9)),
    partial(_chain_gradient, (32, 128, 128)),
    partial(_viterbi, (32, 128, 128)),
    _tagger_step,
    _svi_step,
    _filter_row,
    _discriminant,
]


def main() -> None:
    bandwidth, speed = _rates()
    print(f"{bandwidth / 1e9:.0f} GB/s and {speed / 1e9:.0f} GFLOP/s\n")
    print("| inner loop | time | limit | set by | share reached |\n" + "|---" * 5 + "|")
    for measure in _LOOPS:
        try:
            loop = measure()
        except data.UnavailableError as error:
            print(f"| skipped: {error} | | | | |")
            continue
        limit, cause = max(
            (loop.num_bytes / bandwidth, "memory"), (loop.operations / speed, "arithmetic")
        )
        times = " | ".join(map(harness.duration, (loop.seconds, limit)))
        print(
            f"| {loop.name} | {times} | {cause} | {100 * limit / loop.seconds:.2g}% |", flush=True
        )


if __name__ == "__main__":
    main()
