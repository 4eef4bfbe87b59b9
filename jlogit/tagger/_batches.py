"""Sentences as padded batches of a few fixed shapes, so that few programs are ever compiled."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# A batch holds about this many positions, or _LARGE times as many if the sentences fill it.
_POSITIONS, _LARGE = 1024, 16


class Batch(NamedTuple):
    """Rows beyond those of `sentences` are padding.

    Attributes:
        tokens: Each position's index among all tokens; zero where `mask` is false.
    """

    sentences: np.ndarray
    tokens: np.ndarray
    mask: np.ndarray


def batches(lengths: np.ndarray, *, may_be_large: bool = True) -> Iterator[Batch]:
    """Batches of 32, 64, 256, 1024, ... positions to a row. Empty sentences are in none."""
    starts, shortest, time = lengths.cumsum() - lengths, 1, 32
    while shortest <= lengths.max(initial=0):
        waiting = np.flatnonzero((lengths >= shortest) & (lengths <= time))
        while len(waiting):
            rows = max(_POSITIONS // time, 1)
            if may_be_large and len(waiting) >= rows * _LARGE * 3 // 4 and time <= _POSITIONS:
                rows *= _LARGE
            chosen, waiting = waiting[:rows], waiting[rows:]
            extra = 0, rows - len(chosen)
            mask = np.arange(time) < np.pad(lengths[chosen], extra)[:, None]
            tokens = (np.pad(starts[chosen], extra)[:, None] + np.arange(time)) * mask
            yield Batch(chosen, tokens, mask)
        shortest, time = time + 1, max(time * 4, 256) if time > 32 else 64
