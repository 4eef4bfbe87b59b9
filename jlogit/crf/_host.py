"""Viterbi's algorithm in NumPy, for a job that takes less time than compiling would.

Here a step costs what its Python calls do. So unlike `_paths` this has no masks or resets:
with the longest sequences first, those that reach a position are always the first few.
"""

import numpy as np

from jlogit.crf._chain import Chain

_PAIRS_AT_ONCE = 1 << 18


def viterbi_on_host(chain: Chain, lengths: np.ndarray) -> np.ndarray:
    """The best tags of sequences that lie end to end. One without a legal path ends in -1.

    The chain is valid, has start and end scores, and has no batch axes, mask, edges or resets.
    """
    emissions, *shared = map(
        np.asarray, (chain.emissions, chain.transitions, chain.start, chain.end)
    )
    starts, tags = lengths.cumsum() - lengths, np.empty(len(emissions), np.int32)
    order, size = np.argsort(-lengths), max(_PAIRS_AT_ONCE // shared[0].size, 1)
    for first in range(0, len(order), size):
        group = order[first : first + size]
        counts, firsts = len(group) - np.bincount(lengths[group]).cumsum()[:-1], starts[group]
        positions = [firsts[:count] + t for t, count in enumerate(counts.tolist())]
        _decode(emissions, *shared, positions=positions, tags=tags)
    return tags


def _decode(
    emissions: np.ndarray,
    transitions: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    *,
    positions: list[np.ndarray],
    tags: np.ndarray,
) -> None:
    """Fill in `tags` at the indices of each position. A message has shape (tags, sequences)."""
    messages: list[np.ndarray] = []
    entering, lowest = start[:, None], np.finfo(emissions.dtype).min
    for indices in positions:
        if messages:
            entering = (messages[-1][:, None, : len(indices)] + transitions[..., None]).max(0)
        message = np.add(entering, emissions[indices].T, order="C")
        messages.append(message - message.max(0, initial=lowest))

    best = np.zeros(0, int)
    for indices, options in zip(positions[::-1], messages[::-1], strict=True):
        options[:, : len(best)] += transitions[:, best]
        options[:, len(best) :] += end[:, None]
        best = options.argmax(0)
        tags[indices] = np.where(options.max(0) > -np.inf, best, -1)
