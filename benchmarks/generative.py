"""LDA and QDA against scikit-learn, and an HMM's posteriors against hmmlearn."""

from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import harness
from benchmarks.harness import Peer, Row
from jlogit import crf, expfam

_CLASSES, _STATES, _SYMBOLS = 5, 16, 100
_AGREEMENT = 1e-3


def table() -> tuple[np.ndarray, np.ndarray]:
    """200,000 x 50, in overlapping classes that differ in mean and in covariance."""
    rng = np.random.default_rng(0)
    y = rng.integers(_CLASSES, size=200_000, dtype=np.int32)
    x = rng.standard_normal((len(y), 50), np.float32)
    for k in range(_CLASSES):
        mixing = np.eye(50) + rng.normal(0, 0.02, (50, 50))
        x[y == k] = x[y == k] @ mixing + rng.normal(0, 0.2, 50)
    return x, y


def discriminant(name: str, covariance: str) -> list[Row]:
    """Both sides start from the same float32 NumPy arrays, and every solver of the peer runs."""
    x, y = table()

    def ours(x: Any = x, y: Any = y) -> jax.Array:
        joint = expfam.fit(expfam.Gaussian(covariance), x, y, num_classes=_CLASSES)
        return expfam.predict_proba(joint, x)

    cold, probs = harness.first_call(ours)
    peers, accuracy = [], "not checked"
    if module := harness.import_peer("sklearn.discriminant_analysis", "scikit-learn"):
        if covariance == "shared":
            estimator, solvers = module.LinearDiscriminantAnalysis, ("svd", "lsqr", "eigen")
        else:
            estimator, solvers = module.QuadraticDiscriminantAnalysis, ("svd", "eigen")

        def theirs(solver: str, x: np.ndarray = x) -> np.ndarray:
            return estimator(solver=solver).fit(x, y).predict_proba(x)

        error = np.abs(np.asarray(probs) - theirs("eigen", x.astype(np.float64))).max()
        harness.require(error < _AGREEMENT, f"{name} disagrees with scikit-learn")
        accuracy = f"probabilities {error:.0e} from scikit-learn in float64"
        peers = [Peer(f"scikit-learn {solver}", partial(theirs, solver), 2) for solver in solvers]
    return harness.compare(
        f"{name} fit and predict, 200,000 x 50 x {_CLASSES}",
        ours,
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, x, y),
        accuracy=accuracy,
    )


def forward_backward(batch: int = 256, time: int = 200) -> list[Row]:
    """From symbols on the host to the evidence and each position's posterior."""
    rng = np.random.default_rng(0)
    initial, transitions = rng.dirichlet(np.ones(_STATES)), rng.dirichlet(np.ones(_STATES), _STATES)
    emissions = rng.dirichlet(np.ones(_SYMBOLS), _STATES)
    family = expfam.Categorical(_SYMBOLS)
    states = expfam.mixture([expfam.member(family, np.log(row)) for row in emissions])
    hmm = expfam.HMM(initial, transitions, states)
    x = np.asarray(expfam.sample_sequences(jax.random.key(0), hmm, time, batch)[0])

    @jax.jit
    def ours(hmm: expfam.HMM, x: Any) -> tuple[jax.Array, jax.Array]:
        chain = expfam.to_chain(hmm, x)
        return crf.log_partition(chain), crf.marginals(chain)

    cold, (evidence, posteriors) = harness.first_call(lambda: ours(hmm, x))
    peers, accuracy = [], "not checked"
    if module := harness.import_peer("hmmlearn.hmm", "hmmlearn"):
        for implementation in ("scaling", "log"):
            peer = module.CategoricalHMM(
                _STATES, n_features=_SYMBOLS, implementation=implementation
            )
            peer.startprob_, peer.transmat_, peer.emissionprob_ = initial, transitions, emissions
            theirs = partial(peer.score_samples, x.reshape(-1, 1), [time] * batch)
            total, right = theirs()
            error = np.abs(np.reshape(posteriors, right.shape) - right).max()
            harness.require(error < 1e-5, "the posteriors disagree with hmmlearn")
            harness.require(abs(evidence.sum() / total - 1) < 1e-5, "the evidence disagrees")
            accuracy = f"posteriors {error:.0e} from hmmlearn"
            peers.append(Peer(f"hmmlearn {implementation}", theirs, 3))
    return harness.compare(
        f"HMM forward-backward, {batch} x {time} x {_STATES} states",
        lambda: ours(hmm, x),
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, hmm, x),
        accuracy=accuracy,
    )


CASES = [
    partial(discriminant, "LDA", "shared"),
    partial(discriminant, "QDA", "per_class"),
    forward_backward,
]
