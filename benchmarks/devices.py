"""Each inner loop on a card beside the same call on that machine's CPU, with synthetic data.

The two devices run different forms of most loops, so their agreement is also the check of accuracy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse

import jlogit
from benchmarks import harness, large
from benchmarks.harness import Peer, Row
from jlogit import bayes, crf, expfam, online, tagger

# What to call the work, a function whose results must agree, and its arguments.
Work = tuple[str, Callable[..., Any], tuple]


def _table(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features), np.float32)
    return x, rng.logistic(size=rows) < x @ rng.normal(0, features**-0.5, features)


def sparse_fit(rows: int) -> Work:
    x = sparse.random_array((rows, rows), density=40 / rows, rng=0).tocsr()  # pyright: ignore[reportCallIssue]
    y = x @ np.cos(np.arange(rows)) > np.random.default_rng(0).logistic(size=rows)
    work = f"sparse fit, {rows:,} x {rows:,}, 40 entries a row"
    return work, lambda x, y: jlogit.fit(x, y, l2=1.0).objective, (jlogit.as_sparse(x), y)


def bootstrap(fits: int) -> Work:
    weights = np.random.default_rng(0).poisson(size=(fits, 500)).astype(np.float32)
    fit = jax.vmap(
        lambda x, y, weight: jlogit.fit(x, y, l2=1.0, sample_weight=weight).objective,
        (None, None, 0),
    )
    return f"{fits:,} bootstrap fits, 500 x 10", jax.jit(fit), (*_table(500, 10), weights)


def tagging(sentences: int) -> Work:
    rng = np.random.default_rng(0)
    words = rng.zipf(1.3, (sentences, 20)) % 20_000
    tags = (words + np.roll(words, 1, 1) % 2 + (rng.random(words.shape) < 0.1)) % 9
    x = [[[f"word={word}", f"end={word % 100}"] for word in row] for row in words.tolist()]
    y = tags.astype(str).tolist()
    return f"training a tagger, {sentences:,} sentences", lambda: tagger.fit(x, y).objective, ()


def paths(batch: int) -> Work:
    def several(chain: crf.Chain) -> Any:
        draws = crf.sample(jax.random.key(0), chain, (16,))
        return crf.entropy(chain), crf.top_k(chain, 5)[1], crf.log_prob(chain, draws).mean()

    rng = np.random.default_rng(0)
    chain = crf.Chain(*(rng.standard_normal(s, np.float32) for s in [(batch, 128, 9), (9, 9)]))
    return f"entropy, five best paths and 16 draws ({batch}, 128, 9)", jax.jit(several), (chain,)


def posterior(rows: int, features: int) -> Work:
    def fit(*arguments: Any) -> Any:
        return bayes.svi(jax.random.key(0), *arguments).log_evidence

    arguments = bayes.normal_prior(features), *_table(rows, features)
    return f"bayes.svi, {rows:,} x {features}", fit, arguments


def stream(name: str, rows: int, features: int, batch_size: int) -> Work:
    learner = getattr(online, name)()

    def run(*arguments: Any) -> Any:
        return online.run(learner, *arguments, batch_size=batch_size)[1].log_loss.sum()

    state = learner.init(jax.random.key(0), bayes.normal_prior(features))
    return f"online.run with {name}, {rows:,} x {features}", run, (state, *_table(rows, features))


def discriminant(rows: int) -> Work:
    def fit_and_predict(x: Any, y: Any) -> Any:
        return expfam.predict_proba(expfam.fit(expfam.Gaussian("per_class"), x, y), x)

    return f"QDA fit and predict, {rows:,} x 50", fit_and_predict, _table(rows, 50)


def beside_the_cpu(
    make: Callable[..., Work], *sizes: Any, target: float | None = None
) -> list[Row]:
    work, function, arguments = make(*sizes)

    def placed(device: Any) -> Callable[[], Any]:
        there = jax.device_put(arguments, device)
        return jax.default_device(device)(lambda: function(*there))

    on_card, on_cpu = placed(jax.devices()[0]), placed(jax.devices("cpu")[0])
    cold, result = harness.first_call(on_card)
    pairs = zip(*(jax.tree.leaves(jax.device_get(r)) for r in (result, on_cpu())), strict=True)
    error = max(np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs)
    harness.require(error < 1e-3, f"the devices disagree on {work}")
    peers, accuracy = [Peer("this machine's CPU", on_cpu, target)], f"{error:.0e} from the CPU's"
    return harness.compare(work, on_card, peers, cold_seconds=cold, memory=None, accuracy=accuracy)


_case = partial(partial, large.on_gpu, beside_the_cpu)
CASES = [
    _case(sparse_fit, 200_000),
    _case(bootstrap, 10_000),
    _case(tagging, 4000),
    _case(paths, 256),
    _case(posterior, 50_000, 500, target=10),
    _case(stream, "adf", 100_000, 30, 1),
    _case(stream, "svi", 100_000, 30, 1000),
    _case(discriminant, 1_000_000),
]
