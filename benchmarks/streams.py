"""Online learners: their distance from exact Bayes, their guarantee, and their speed."""

import functools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from numpyro import distributions, infer
from numpyro.infer import autoguide

from benchmarks import harness
from benchmarks.harness import Peer, Row
from evaluation import data, references, stream_data
from jlogit import bayes, online

KEY = jax.random.key(0)
_ROWS_FROM_PYTHON = 1000
_BATCH, _STEPS_BY_HAND = 50, 1000


def _total(losses: Any) -> float:
    return float(np.asarray(losses, float).sum())


def _first_run(learner: online.Learner, x: Any, y: Any, **options: Any) -> tuple[Any, float, Any]:
    """A call that runs `learner` from the standard prior, its cold time and its first result."""
    start = learner.init(KEY, bayes.normal_prior(x.shape[1], **options))
    call = partial(online.run, learner, start, x, y)
    return call, *harness.first_call(call)


def _river(x: np.ndarray, y: np.ndarray) -> list[tuple[Peer, float]]:
    """River's logistic regression with its default settings, and its summed loss."""
    linear_model = harness.import_peer("river.linear_model", "river")
    if linear_model is None:
        return []
    rows = [(dict(enumerate(row)), bool(label)) for row, label in zip(x.tolist(), y, strict=True)]

    def learn() -> np.ndarray:
        model, probs = linear_model.LogisticRegression(), []
        for row, label in rows:
            probs.append(model.predict_proba_one(row)[label])
            model.learn_one(row, label)
        return np.array(probs)

    return [(Peer("river", learn), -np.log(learn()).sum())]


def _wabbit_lines(x: np.ndarray, y: np.ndarray) -> list[str]:
    return [
        f"{1 if label else -1} | " + " ".join(f"{j}:{value:g}" for j, value in enumerate(row))
        for row, label in zip(x.tolist(), y, strict=True)
    ]


def _wabbit_file(folder: str, x: np.ndarray, y: np.ndarray) -> Any:
    """A call that has Vowpal Wabbit learn from a text file and gives its summed loss, or None."""
    wabbit = harness.import_peer("vowpalwabbit", "vowpalwabbit")
    if wabbit is None:
        return None
    file = Path(folder) / "stream.txt"
    file.write_text("\n".join(_wabbit_lines(x, y)) + "\n")

    def learn(*options: str) -> float:
        arguments = ["--quiet", "--loss_function", "logistic", "-d", str(file), *options]
        workspace = wabbit.Workspace(arg_list=arguments)
        loss = workspace.get_sum_loss()
        workspace.finish()
        return loss

    return learn


def _losses(ours: float, peers: list[tuple[Peer, float]]) -> str:
    return "; ".join([f"{ours:,.1f} nats", *(f"{peer.name} {loss:,.0f}" for peer, loss in peers)])


def filtering() -> list[Row]:
    x, y = stream_data.elec2()
    call, cold, (_, info) = _first_run(online.adf(), x, y)
    peers = _river(x, y)
    for peer, _ in peers:
        peer.target = 3
    with tempfile.TemporaryDirectory() as folder:
        if learn := _wabbit_file(folder, x, y):
            peers.append((Peer("Vowpal Wabbit reading a file", learn), learn()))
        rows = harness.compare(
            "online.run with adf, Elec2",
            call,
            [peer for peer, _ in peers],
            cold_seconds=cold,
            memory=harness.temporary_bytes(call.func, *call.args),
            accuracy=_losses(_total(info.log_loss), peers),
        )
    for row in rows:
        row.work += f": {len(y) / row.seconds:,.0f} rows/s"
    return rows


def adapting() -> list[Row]:
    x, y = stream_data.elec2()
    call, cold, (_, info) = _first_run(online.adaptive(), x, y)
    harness.require(_total(info.log_loss) < 9000, "adaptive() lost over 9,000 nats on Elec2")
    peers = []
    with tempfile.TemporaryDirectory() as folder:
        if learn := _wabbit_file(folder, x, y):
            grid = [
                ("-l", str(rate), "--power_t", str(power), *rule)
                for rate in (0.5, 2, 8, 32, 128)
                for power in (0, 0.5)
                for rule in ((), ("--sgd",))
            ]
            tuned = partial(learn, *min(grid, key=lambda options: learn(*options)))
            peers.append((Peer("Vowpal Wabbit, tuned in hindsight", tuned), tuned()))
        return harness.compare(
            "online.adaptive() untuned, Elec2",
            call,
            [peer for peer, _ in peers],
            cold_seconds=cold,
            memory=None,
            accuracy=_losses(_total(info.log_loss), peers),
        )


def one_row_at_a_time() -> list[Row]:
    x, y = stream_data.elec2()
    learner, first = online.adf(), slice(_ROWS_FROM_PYTHON)
    start, _ = online.run(learner, learner.init(KEY, bayes.normal_prior(8)), x, y)
    rows = list(zip(x[first], y[first].tolist(), strict=True))

    def update() -> Any:
        return functools.reduce(lambda state, row: learner.update(state, *row)[0], rows, start)

    def predict() -> list[float]:
        return [float(learner.predict_proba(start, row)) for row, _ in rows]

    least = jax.jit(lambda row: row.sum())
    floor = Peer("the least jitted call", lambda: [float(least(row)) for row, _ in rows])
    peers = {"update": [peer for peer, _ in _river(x[first], y[first])], "predict_proba": [floor]}
    if wabbit := harness.import_peer("vowpalwabbit", "vowpalwabbit"):
        workspace = wabbit.Workspace(quiet=True, loss_function="logistic")
        lines = _wabbit_lines(x[first], y[first])
        peers["update"].append(Peer("Vowpal Wabbit", lambda: list(map(workspace.learn, lines))))
    results = []
    for name, call in (("update", update), ("predict_proba", predict)):
        cold, _ = harness.first_call(call)
        work = f"{name} from Python, {len(rows):,} single rows"
        results += harness.compare(
            work, call, peers[name], cold_seconds=cold, memory=None, accuracy=""
        )
    for row in results:
        row.work += f": {row.seconds / len(rows) * 1e6:.0f} µs each"
    return results


def _once(work: str, call: Any, cold: float, accuracy: str) -> list[Row]:
    """For cases about accuracy, one warm timing is enough."""
    seconds, _ = harness.timed(call)
    return [Row(work, seconds, max(cold - seconds, 0), None, accuracy)]


def near_exact(name: str) -> list[Row]:
    x, y = stream_data.STREAMS[name]()
    exact, error = stream_data.exact_loss(x, y)
    call, cold, (_, info) = _first_run(online.replay(capacity=len(y)), x, y)
    excess = _total(info.log_loss) - exact
    gap = float(online.bounds(bayes.normal_prior(x.shape[1]), x, y).variational) - exact
    harness.require(excess < 1.5, f"replay is {excess:.2f} nats above exact Bayes on {name}")
    harness.require(abs(gap) < 0.35, f"the variational bound is {gap:.2f} nats off on {name}")
    others = [f"{peer.name} {loss - exact:+,.0f}" for peer, loss in _river(x, y)]
    with tempfile.TemporaryDirectory() as folder:
        if learn := _wabbit_file(folder, x, y):
            others.append(f"Vowpal Wabbit {learn() - exact:+,.0f}")
    accuracy = f"{excess:+.2f} nats from exact Bayes ({exact:,.2f} ± {error:.2f}); bound {gap:+.2f}"
    if others:
        accuracy += f"; untuned {', '.join(others)}"
    return _once(f"online.replay, {name}", call, cold, accuracy)


def adversary(name: str) -> list[Row]:
    learner = online.guarded(online.adf())
    y = stream_data.ADVERSARIES[name](learner, 100_000)
    x, bound = np.ones((len(y), 1)), stream_data.theorem_5(y)
    _, plain = _first_run(online.adf(), x, y, fit_intercept=False)[2]
    call, cold, (_, info) = _first_run(learner, x, y, fit_intercept=False)
    slack = (bound - np.asarray(info.log_loss, float).cumsum()).min()
    harness.require(slack >= 0, f"guarded(adf()) breaks Theorem 5 on the {name} stream")
    accuracy = (
        f"{_total(info.log_loss):,.1f} nats, bound {bound[-1]:,.1f}, least slack {slack:.2f}; "
        f"plain adf {_total(plain.log_loss):,.1f}"
    )
    return _once(f"online.guarded(adf()), 100,000 {name} labels", call, cold, accuracy)


def sequential_svi(**options: Any) -> list[Row]:
    x, y = data.phishing()
    learner = online.svi(**options)
    start = learner.init(KEY, bayes.normal_prior(x.shape[1]))
    run = partial(online.run, learner, batch_size=32)
    cold, (state, info) = harness.first_call(lambda: run(start, x, y))
    exact_loss, mean, sd = references.exact_bayes(x, y)
    excess = float(info.log_loss.sum()) - exact_loss
    distance = np.abs((np.asarray(learner.posterior(state).loc) - mean) / sd).max()
    (row,) = harness.compare(
        f"online.svi({', '.join(f'{k}={v}' for k, v in options.items())}), phishing, batches of 32",
        lambda: run(start, x, y),
        [],
        cold_seconds=cold,
        memory=harness.temporary_bytes(run, start, x, y),
        accuracy=f"{excess:+.2f} nats, mean within {distance:.2f} sd",
    )
    row.work += f": {-(-len(y) // 32) / row.seconds:,.0f} updates/s"
    return [row]


def _model(loc: Any, root: Any, x: Any, y: Any) -> None:
    weights: Any = numpyro.sample("w", distributions.MultivariateNormal(loc, scale_tril=root))
    numpyro.sample("y", distributions.Bernoulli(logits=x @ weights[:-1] + weights[-1]), obs=y)


@jax.jit
def _by_hand(x: Any, y: Any) -> tuple[Any, Any]:
    """The usual NumPyro loop over stacked batches, compiled whole: the posterior after each."""

    def learn(prior: tuple[Any, Any], batch: tuple[Any, ...]) -> tuple[Any, Any]:
        key, *rows = batch
        guide = autoguide.AutoMultivariateNormal(_model)
        adam = optax.adam(optax.linear_schedule(0.02, 0, _STEPS_BY_HAND))
        svi = infer.SVI(_model, guide, adam, infer.Trace_ELBO(8))
        start = dict(zip(("auto_loc", "auto_scale_tril"), prior, strict=True))
        fit = svi.run(key, _STEPS_BY_HAND, *prior, *rows, init_params=start, progress_bar=False)
        posterior = fit.params["auto_loc"], fit.params["auto_scale_tril"]
        return posterior, posterior

    size, keys = x.shape[-1] + 1, jax.random.split(KEY, len(x))
    return jax.lax.scan(learn, (jnp.zeros(size), jnp.eye(size)), (keys, x, y))[1]


def numpyro_svi() -> list[Row]:
    """The loop's loss is the learners': that of a filter from the last batch's posterior."""
    x, y = data.phishing()
    prior, count = bayes.normal_prior(x.shape[1]), len(y) // _BATCH
    x, y = np.asarray(x[: count * _BATCH]), np.asarray(y[: count * _BATCH], float)
    stacked = x.reshape(count, _BATCH, -1), y.reshape(count, _BATCH)
    exact_loss, mean, sd = references.exact_bayes(x, y)

    def accuracy(loss: float, loc: Any) -> str:
        distance = np.abs((np.asarray(loc) - mean) / sd).max()
        return f"{loss - exact_loss:+.2f} nats, mean within {distance:.2f} sd"

    def of_learner(name: str, learner: online.Learner) -> list[Row]:
        call = partial(online.run, learner, learner.init(KEY, prior), x, y, batch_size=_BATCH)
        cold, (state, info) = harness.first_call(call)
        found = accuracy(_total(info.log_loss), learner.posterior(state).loc)
        return _once(f"{name}, phishing, batches of {_BATCH}", call, cold, found)

    call, adf = partial(_by_hand, *stacked), online.adf()
    cold, posteriors = harness.first_call(call)
    beliefs = [prior, *map(bayes.Belief, *jax.device_get(posteriors))]
    loss = sum(
        _total(adf.update(adf.init(KEY, belief), *batch)[1].log_loss)
        for belief, *batch in zip(beliefs[:-1], *stacked, strict=True)
    )
    work = f"NumPyro by hand, {_STEPS_BY_HAND:,} steps of Adam, phishing, batches of {_BATCH}"
    return [
        *of_learner("online.numpyro_svi()", online.numpyro_svi()),
        *of_learner("online.svi()", online.svi()),
        *of_learner("online.svi(window=0)", online.svi(window=0)),
        *_once(work, call, cold, accuracy(loss, beliefs[-1].loc)),
    ]


CASES = [
    filtering,
    one_row_at_a_time,
    adapting,
    *(partial(near_exact, name) for name in stream_data.STREAMS),
    *(partial(adversary, name) for name in stream_data.ADVERSARIES),
    sequential_svi,
    partial(sequential_svi, window=0),
    numpyro_svi,
]
