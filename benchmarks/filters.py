"""`adf` where its rows are costly: many classes, and many features."""

from functools import partial

import jax
import numpy as np
from scipy import special

from benchmarks import harness
from benchmarks.harness import Peer, Row
from evaluation import data
from jlogit import bayes, online

KEY, ADF = jax.random.key(0), online.adf()
_LETTERS, _LETTER_ROWS = 26, 2048
_WIDE_FEATURES, _WIDE_ROWS = 500, 16_384


def _mean_loss(info: online.Info) -> float:
    return float(np.asarray(info.log_loss, float).mean())


def _with_rate(rows: list[Row], count: int) -> list[Row]:
    for row in rows:
        row.work += f": {count / row.seconds:,.0f} rows/s"
    return rows


def many_classes(covariance: str = "full") -> list[Row]:
    x, y = (part[:_LETTER_ROWS] for part in data.letter())
    x = (x - x.mean(0)) / x.std(0)
    prior = bayes.normal_prior(x.shape[1], num_classes=_LETTERS, covariance=covariance)
    call = partial(online.run, ADF, ADF.init(KEY, prior), x, y)
    cold, (_, info) = harness.first_call(call)
    peers, accuracy = [], f"{_mean_loss(info):.3f} nats a row"
    if linear_model := harness.import_peer("river.linear_model", "river"):
        rows = list(zip(map(dict, map(enumerate, x.tolist())), y.tolist(), strict=True))

        def learn() -> float:
            model, probs = linear_model.SoftmaxRegression(), []
            for row, label in rows:
                # River knows only the classes that it has seen.
                probs.append(model.predict_proba_one(row).get(label, 1 / _LETTERS))
                model.learn_one(row, label)
            return -np.log(probs).mean()

        peers.append(Peer("river", learn, 0.6))
        loss = learn()
        harness.require(_mean_loss(info) <= loss, "adf lost more than river on letter")
        accuracy += f"; river {loss:.3f}"
    work = f"online.run with adf, letter, {_LETTERS} classes, {covariance} covariance"
    return _with_rate(
        harness.compare(work, call, peers, cold_seconds=cold, memory=None, accuracy=accuracy),
        len(y),
    )


def wide() -> list[Row]:
    """On a GPU the peer is the same call on that machine's CPU."""
    rng = np.random.default_rng(0)
    x = (2 * rng.normal(size=(_WIDE_ROWS, _WIDE_FEATURES)) / _WIDE_FEATURES**0.5).astype("f4")
    y = rng.random(len(x)) < special.expit(x @ rng.normal(size=_WIDE_FEATURES))
    given = ADF.init(KEY, bayes.normal_prior(_WIDE_FEATURES)), x, y
    call = partial(online.run, ADF, *jax.device_put(given))
    cold, (_, info) = harness.first_call(call)
    peers = []
    if harness.is_gpu():
        cpu = jax.devices("cpu")[0]
        there = jax.device_put(given, cpu)

        def on_cpu() -> online.Info:
            with jax.default_device(cpu):
                return online.run(ADF, *there)[1]

        gap = np.abs(np.asarray(on_cpu().log_loss) - np.asarray(info.log_loss)).max()
        harness.require(gap < 1e-3, f"a row's loss is {gap:.1e} from the CPU's")
        peers.append(Peer("jlogit on the CPU", on_cpu, 10))
    work = f"online.run with adf, {_WIDE_ROWS:,} x {_WIDE_FEATURES}"
    accuracy = f"{_mean_loss(info):.3f} nats a row"
    return _with_rate(
        harness.compare(work, call, peers, cold_seconds=cold, memory=None, accuracy=accuracy),
        len(y),
    )


CASES = [many_classes, partial(many_classes, "diagonal"), wide]
