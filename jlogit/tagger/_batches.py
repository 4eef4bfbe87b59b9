"""Sentences as rows: packed end to end, which leaves almost no padding, or one to a row."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jlogit._core import devices
from jlogit._core.buckets import bucket

# Rows are at least this long where they are compiled, so that short sentences share a program.
PACKED_TIME, _PADDED_TIME = 128, 32
_POSITIONS = 1024
# An accelerator's time goes to launching each batch's kernels, so it takes fewer and larger ones.
_ACCELERATOR_FACTOR, _ACCELERATOR_NUMBERS = 16, 1 << 24
_MANY_ROWS, _EXTRA_ROWS = 128, 8


class Batch(NamedTuple):
    """Rows beyond those of `sentences` are padding.

    Attributes:
        tokens: Each position's index among all tokens; zero where `mask` is false.
    """

    sentences: np.ndarray
    tokens: np.ndarray
    mask: np.ndarray


class Packed(NamedTuple):
    """Rows of several sentences, with `tokens` as in a `Batch`."""

    tokens: np.ndarray
    mask: np.ndarray
    resets: np.ndarray


def at_once(on_a_cpu: int, width: int) -> int:
    """The positions in a batch on the default device, if each holds `width` numbers."""
    if devices.is_cpu():
        return on_a_cpu
    return max(on_a_cpu, min(_ACCELERATOR_FACTOR * on_a_cpu, _ACCELERATOR_NUMBERS // width))


def batches(lengths: np.ndarray, width: int) -> Iterator[Batch]:
    """A sentence to a row, with one shape for each bucket of lengths. Empty ones are in none."""
    starts, shortest = lengths.cumsum() - lengths, 1
    while shortest <= lengths.max(initial=0):
        time = bucket(max(int(lengths[lengths >= shortest].min()), _PADDED_TIME))
        waiting = np.flatnonzero((lengths >= shortest) & (lengths <= time))
        rows, shortest = max(at_once(_POSITIONS, width) // time, 1), time + 1
        for first in range(0, len(waiting), rows):
            chosen = waiting[first : first + rows]
            extra = 0, rows - len(chosen)
            mask = np.arange(time) < np.pad(lengths[chosen], extra)[:, None]
            tokens = (np.pad(starts[chosen], extra)[:, None] + np.arange(time)) * mask
            yield Batch(chosen, tokens, mask)


def pack(lengths: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Each token's place in a flattened ``(time, count)`` grid of rows, and the time they need."""
    ends = [(0, row) for row in range(count)]
    firsts = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    for sentence, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        end, row = ends[0]
        firsts[sentence] = end * count + row
        heapq.heapreplace(ends, (end + length, row))
    starts = lengths.cumsum() - lengths
    places = np.repeat(firsts - starts * count, lengths) + np.arange(lengths.sum()) * count
    return places, max(ends)[0]


def training_grid(lengths: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """`pack` into a bucket of rows, and the shape of a grid whose last position stays empty."""
    time = max(int(lengths.max()), PACKED_TIME)
    # Extra rows would stay empty beside the longest sentence, so aim for a bucket below.
    count = bucket(max(int(lengths.sum()) * 8 // (time * 9), 2 if time == PACKED_TIME else 1), time)
    # Gathering reads many streams, a grid apart. At a round size they share sets of the cache,
    # and an odd one does not divide among threads. Either at least doubles its time.
    count += _EXTRA_ROWS * (count >= _MANY_ROWS)
    places, time = pack(lengths, count)
    return places, (max(time, PACKED_TIME) + 1, count)


def packed(lengths: np.ndarray, positions: int) -> Iterator[Packed]:
    """All sentences in packed batches of one shape, with about so many positions at most."""
    if not lengths.any():
        return
    lengths, time = lengths[lengths > 0], max(int(lengths.max()), PACKED_TIME)
    count = -(-int(lengths.sum()) // time)
    parts = -(-count // max(positions // time, 1))
    count += -count % parts
    places, time = pack(lengths, count)
    grid = np.zeros((3, max(time, PACKED_TIME) * count), int)
    grid[0, places], grid[1, places] = np.arange(len(places)), 1
    grid[2, places[lengths.cumsum() - lengths]] = 1
    for tokens, mask, resets in grid.reshape(3, -1, parts, count // parts).transpose(2, 0, 3, 1):
        yield Packed(tokens, mask == 1, resets == 1)
