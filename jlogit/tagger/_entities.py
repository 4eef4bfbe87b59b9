"""The chunks of the best labelling, each with the probability that it is a chunk.

Given its sentence, the labels are a Markov chain. A chunk's probability is that of beginning with
its type, times that of continuing at each later token, times that of not continuing after it.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jlogit import crf
from jlogit.tagger import _predict
from jlogit.tagger._batches import packed
from jlogit.tagger._items import Sentences
from jlogit.tagger._model import Tagger

_PAIRS_AT_ONCE = 1 << 22


class Entity(NamedTuple):
    """A chunk of the tokens from `start` to before `stop`. Labels without a type give ``""``."""

    start: int
    stop: int
    type: str
    probability: float


def entities(model: Tagger, sentences: Sentences) -> list[list[Entity]]:
    """For each sentence the chunks of its `predict`ed labels, in order, with their probabilities.

    A probability is that of all labellings with this chunk, read as `chunk_scores` reads them. So
    it includes that the chunk begins and ends just there.
    """
    scores, lengths = _predict.token_scores(model, sentences)
    kinds, continues = _grammar(model.labels)
    best: list = _predict.best_labels(model, scores, lengths)
    chunks = [crf.read_chunks(labels) for labels in best]
    # By first token: each chunk's length, the labels of its type, and its probability.
    sizes, is_own = np.zeros(len(scores), int), np.zeros(scores.shape, bool)
    offsets, probs = (lengths.cumsum() - lengths).tolist(), np.zeros(len(scores))
    for offset, found in zip(offsets, chunks, strict=True):
        for kind, start, stop in found:
            sizes[offset + start], is_own[offset + start] = stop - start, kinds == kind
    for batch in packed(lengths, _PAIRS_AT_ONCE // continues.size):
        chain = _predict.chain_of(model, scores, batch)
        rows, starts = np.nonzero(sizes[batch.tokens] * batch.mask)
        firsts = batch.tokens[rows, starts]
        opening = is_own[firsts], rows, starts, starts + sizes[firsts]
        probs[firsts] = _probs(crf.marginals(chain), crf.pair_marginals(chain), continues, *opening)
    return [
        [Entity(start, stop, kind, float(probs[offset + start])) for kind, start, stop in found]
        for offset, found in zip(offsets, chunks, strict=True)
    ]


def _grammar(labels: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Each label's type, or None outside chunks, and whether a pair of labels is one chunk."""
    parts = [crf.split_tag(label) for label in labels]
    kinds = np.array([None if prefix == "O" else kind for prefix, kind in parts], object)
    continues = kinds[:, None] == kinds
    for i, j in np.argwhere(continues):
        continues[i, j] = crf.read_chunks([labels[i], labels[j]]) == [(kinds[i], 0, 2)]
    return kinds, continues


def _probs(
    marginals: Array,
    steps: Array,
    continues: np.ndarray,
    is_own: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> np.ndarray:
    """The probabilities of chunks in packed rows, from the marginals of labels and of pairs."""
    # Entry t is the step into position t. It is zero at either end of a sentence.
    pairs = np.pad(np.asarray(steps), ((0, 0), (1, 1), (0, 0), (0, 0)))

    def given_earlier(joint: np.ndarray) -> np.ndarray:
        totals = joint.sum(-1, keepdims=True, dtype=np.float64)
        return joint / np.where(totals > 0, totals, 1)

    entering, leaving = pairs[rows, starts], pairs[rows, stops]
    alone = np.asarray(marginals, np.float64)[rows, starts]
    is_linked, is_followed = (step.sum((1, 2))[:, None] > 0 for step in (entering, leaving))
    mass = is_own * np.where(is_linked, (entering * ~continues).sum(1), alone)
    for offset in range(1, (stops - starts).max(initial=0)):
        going = np.flatnonzero(starts + offset < stops)
        moves = given_earlier(pairs[rows[going], starts[going] + offset]) * continues
        mass[going] = np.einsum("ci,cij->cj", mass[going], moves)
    ends = np.where(is_followed, (given_earlier(leaving) * ~continues).sum(2), 1)
    # Rounding can lift a certain chunk just above 1.
    return np.minimum((mass * ends).sum(1), 1)
