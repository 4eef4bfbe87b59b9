"""Viterbi in NumPy. For a usual tagging job, compiling `crf.viterbi` takes longer than this."""

import numpy as np

from jlogit.tagger._model import Tagger

_PAIRS_AT_ONCE = 1 << 18
# In pairs of labels compared: Python's cost of a step, and a few tenths of a second.
_STEP_COST, _MAX_COST = 50_000, 300_000_000


def is_quick(lengths: np.ndarray, num_labels: int) -> bool:
    steps = int(lengths.max(initial=0))
    return int(lengths.sum()) * num_labels**2 + _STEP_COST * steps <= _MAX_COST


def viterbi(model: Tagger, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each token's best tag. A sentence without a legal path ends in -1."""
    transitions, start, end = map(np.asarray, (model.transitions, model.start, model.end))
    starts, tags = lengths.cumsum() - lengths, np.empty(len(scores), np.int32)
    order, size = np.argsort(-lengths), max(_PAIRS_AT_ONCE // transitions.size, 1)
    for first in range(0, len(order), size):
        group = order[first : first + size]
        # The longest come first, so those that reach a position are always the first few.
        counts = len(group) - np.bincount(lengths[group]).cumsum()[:-1]
        firsts = starts[group]
        positions = [firsts[:count] + t for t, count in enumerate(counts)]
        _decode(transitions, start, end, scores, positions, tags)
    return tags


def _decode(
    transitions: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    scores: np.ndarray,
    positions: list[np.ndarray],
    tags: np.ndarray,
) -> None:
    """Fill in `tags` at the tokens of each position. Messages are (labels, sentences)."""
    messages: list[np.ndarray] = []
    for tokens in positions:
        entering = start[:, None]
        if messages:
            entering = (messages[-1][:, None, : len(tokens)] + transitions[..., None]).max(0)
        message = np.add(entering, scores[tokens].T, order="C")
        peaks = message.max(0)
        messages.append(message - np.where(peaks > -np.inf, peaks, 0))

    best = np.zeros(0, int)
    for tokens, options in zip(positions[::-1], messages[::-1], strict=True):
        options[:, : len(best)] += transitions[:, best]
        options[:, len(best) :] += end[:, None]
        best = options.argmax(0)
        tags[tokens] = np.where(options.max(0) > -np.inf, best, -1)
