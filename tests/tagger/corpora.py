"""Small random corpora, and the tagger's model written out by enumeration."""

import itertools

import numpy as np
from scipy.special import logsumexp

from jlogit import tagger

LABELS = ("O", "B-X", "I-X")


def corpus(seed=0, size=40, longest=5):
    """Noisy BIO sentences whose items are lists of strings."""
    rng = np.random.default_rng(seed)
    sentences, labels = [], []
    for length in rng.integers(1, longest + 1, size):
        tags = [0]
        for _ in range(length):
            tags.append(rng.integers(3 if tags[-1] else 2))
        words = [(3 * tag + rng.integers(6)) % 10 for tag in tags[1:]]
        sentences.append([["bias", f"w={w}", f"rare={rng.integers(60)}"] for w in words])
        labels.append([LABELS[tag] for tag in tags[1:]])
    return sentences, labels


def with_values(sentences, scale=1.0, seed=1):
    rng = np.random.default_rng(seed)
    return [
        [{**dict.fromkeys(item, 1.0), "size": scale * rng.random()} for item in sentence]
        for sentence in sentences
    ]


def log_probs(model, sentence):
    """The log-probability of every labelling, from the listed weights."""
    weights = tagger.state_weights(model)
    items = [item if isinstance(item, dict) else dict.fromkeys(item, 1) for item in sentence]
    scores = [
        [sum(v * weights.get((a, label), 0) for a, v in item.items()) for label in model.labels]
        for item in items
    ]
    steps, start, end = (np.asarray(x, float) for x in (model.transitions, model.start, model.end))
    totals = {
        tuple(model.labels[i] for i in path): start[path[0]]
        + end[path[-1]]
        + sum(row[i] for row, i in zip(scores, path, strict=True))
        + sum(steps[pair] for pair in itertools.pairwise(path))
        for path in itertools.product(range(len(model.labels)), repeat=len(sentence))
    }
    normaliser = logsumexp(list(totals.values()))
    return {path: total - normaliser for path, total in totals.items()}


def objective(model, sentences, labels, l1=0.0, l2=2.0):
    def fits(label, given):
        return given is None or (label in given if isinstance(given, set) else label == given)

    loss = -sum(
        logsumexp([p for path, p in log_probs(model, x).items() if all(map(fits, path, y))])
        for x, y in zip(sentences, labels, strict=True)
    )
    listed = tagger.state_weights(model), tagger.transition_weights(model)
    weights = np.array([weight for part in listed for weight in part.values()])
    return loss + l2 / 2 * weights @ weights + l1 * np.abs(weights).sum()
