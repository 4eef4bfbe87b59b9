"""Learning curves of naive Bayes and logistic regression, the same model family, on SMS spam."""

import dataclasses
import re
from collections.abc import Callable

import jax
import numpy as np
from scipy import sparse, special

import jlogit
from benchmarks.experiments.report import Panel, tuned
from evaluation import data
from jlogit import expfam

SIZES, DRAWS = (20, 50, 100, 200, 500, 1000, 2000, 3500), 20
SMOOTHINGS, PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0), (0.001, 0.01, 0.1, 1.0, 10.0)
POOL, VALIDATION, TEST = slice(3500), slice(3500, 4074), slice(4074, None)


@dataclasses.dataclass(frozen=True)
class Messages:
    """Counts of the pool's words. Weights choose the rows, so one compiled fit serves each size."""

    counts: sparse.csr_array
    x: jlogit.Sparse
    y: np.ndarray

    def draw(self, size: int, seed: int) -> np.ndarray:
        """Weights of one on `size` messages of the pool, among which are both classes."""
        rng = np.random.default_rng([size, seed])
        while True:
            rows = rng.choice(POOL.stop, size, replace=False)
            if 0 < self.y[rows].sum() < size:
                return np.bincount(rows, minlength=len(self.y)).astype(float)

    def losses(self, model: jlogit.Logistic) -> np.ndarray:
        """The error in percent and the log loss, each on the validation and the test messages."""
        margins = (2 * self.y - 1) * np.asarray(jlogit.scores(model, self.x))
        each = np.array([100.0 * (margins <= 0), -special.log_expit(margins)])
        return np.stack([each[:, VALIDATION].mean(1), each[:, TEST].mean(1)], 1)


def messages() -> Messages:
    rows = np.random.default_rng(0).permutation(data.lines("sms_spam.tsv.gz")).tolist()
    labels, texts = zip(*(row.split("\t", 1) for row in rows), strict=True)
    words = [re.findall(r"\w\w+", text.lower()) for text in texts]
    vocabulary = {word: j for j, word in enumerate(sorted(set().union(*words[POOL])))}
    entries = [(i, vocabulary[w]) for i, row in enumerate(words) for w in row if w in vocabulary]
    where = tuple(np.array(entries, np.int32).T)
    counts = sparse.csr_array((np.ones(len(entries)), where), (len(rows), len(vocabulary)))
    return Messages(counts, jlogit.as_sparse(counts), (np.array(labels) == "spam").astype(int))


def naive_bayes(sms: Messages, weight: np.ndarray, smoothing: float) -> jlogit.Logistic:
    """Multinomial naive Bayes on the words of the training rows.

    Smoothing the other words too would count each of them as evidence for the smaller class.
    """
    joint = expfam.fit(
        expfam.Multinomial(), sms.x, sms.y, sample_weight=weight, smoothing=smoothing
    )
    model, is_seen = expfam.to_logistic(joint), weight @ sms.counts > 0
    ham, spam = special.logsumexp(np.asarray(joint.natural)[:, is_seen], 1)
    coef = np.where(is_seen, np.asarray(model.coef) - (spam - ham), 0)
    return jlogit.Logistic(jax.device_put(coef), model.intercept)


def logistic(sms: Messages, weight: np.ndarray, l2: float) -> jlogit.Logistic:
    return jlogit.fit(sms.x, sms.y, sample_weight=weight, l2=l2).model


def learning_curves(
    sms: Messages,
    method: Callable[[Messages, np.ndarray, float], jlogit.Logistic],
    settings: tuple[float, ...],
    sizes: tuple[int, ...],
    draws: int = DRAWS,
) -> list[np.ndarray]:
    """The test error and the test log loss, each with its own best setting for each size."""
    losses = np.empty((2, 2, len(sizes), len(settings), draws))
    for i, j, seed in np.ndindex(*losses.shape[2:]):
        losses[..., i, j, seed] = sms.losses(method(sms, sms.draw(sizes[i], seed), settings[j]))
    return [tuned(validation, test) for validation, test in losses]


def run() -> list[Panel]:
    sms = messages()
    curves = {
        "naive Bayes": learning_curves(sms, naive_bayes, SMOOTHINGS, SIZES),
        "logistic regression": learning_curves(sms, logistic, PENALTIES, SIZES),
    }
    measures = [("SMS spam: test error, %", 1), ("SMS spam: test log loss, nats", 3)]
    return [
        Panel(title, "training messages", SIZES, {k: v[i] for k, v in curves.items()}, decimals)
        for i, (title, decimals) in enumerate(measures)
    ]
