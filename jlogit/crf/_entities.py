"""The chunks of the best path, each with the probability that it is a chunk.

Given its scores, the tags are a Markov chain. A chunk's probability is that of beginning with its
type, times that of continuing at each later position, times that of not continuing after it.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jlogit._core import checks
from jlogit.crf import _chain
from jlogit.crf._chain import Chain
from jlogit.crf._decoding import viterbi
from jlogit.crf._inference import marginals, pair_marginals
from jlogit.crf._schemes import names_for, split_tag
from jlogit.crf._segments import Segments
from jlogit.crf._spelling import read_chunks


class Entity(NamedTuple):
    """A chunk of the positions from `start` to before `stop`. Tags without a type give ``""``."""

    start: int
    stop: int
    type: str
    probability: float


def entities(chain: Chain, tag_names: Iterable[str]) -> list[Any]:
    """The chunks of the `viterbi` path, in order, with their probabilities. Runs outside `jit`.

    A probability is that of all paths with this chunk, read as conlleval reads them, in any
    scheme. So it includes that the chunk begins and ends just there. A chunk passes over masked
    positions and never over a reset, and `stop` follows its last unmasked position.

    Returns:
        A list of `Entity`, inside one more list for each batch axis.

    Examples:
        >>> chain = Chain(np.log([[0.1, 0.9, 1e-9], [0.1, 0.2, 0.7]]), np.zeros((3, 3)))
        >>> ((start, stop, kind, probability),) = entities(chain, ["O", "B-PER", "I-PER"])
        >>> start, stop, kind, round(probability, 2)
        (0, 2, 'PER', 0.63)
    """
    checks.untraced("crf.entities", chain)
    if isinstance(chain, Segments):
        raise ValueError("for Segments, to_spans lists the best ones, and marginals scores them.")
    chain = _chain.checked(chain)
    grammar = Grammar(names_for(chain, tag_names))
    paths = np.asarray(viterbi(chain)[0])
    batch = paths.shape[:-1]
    found: list[list[Entity]] = [[] for _ in range(math.prod(batch))]
    for row, entity in grammar.entities(chain, paths):
        found[row].append(entity)
    return np.fromiter(found, object, len(found)).reshape(batch).tolist()


class Grammar:
    """How tags spell chunks.

    Attributes:
        kinds: Each tag's type, or None outside chunks.
        continues: Whether a pair of tags lies in one chunk.
    """

    def __init__(self, names: Iterable[Any]) -> None:
        self.names = list(names)
        parts = map(split_tag, self.names)
        self.kinds = np.array([None if prefix == "O" else kind for prefix, kind in parts], object)
        self.continues = self.kinds[:, None] == self.kinds
        for i, j in np.argwhere(self.continues):
            chunks = read_chunks([self.names[i], self.names[j]])
            self.continues[i, j] = chunks == [(self.kinds[i], 0, 2)]

    def entities(
        self, chain: Chain, paths: Int[np.ndarray, "*batch time"]
    ) -> list[tuple[int, Entity]]:
        """Each chunk of `paths`, which are -1 where masked, as its flat row and an `Entity`."""
        time, count = _chain.sizes(chain)
        if not (used := np.flatnonzero(paths >= 0)).size:
            return []
        rows, positions = np.divmod(used, time)
        # Entry i is the step into token i. It is zero at either end of a sequence.
        pairs = np.asarray(pair_marginals(chain)).reshape(-1, count, count)
        steps = np.zeros((len(used) + 1, count, count), pairs.dtype)
        steps[np.flatnonzero(positions)] = pairs[(used - rows - 1)[positions > 0]]
        is_linked = steps.sum((1, 2)) > 0

        names = [self.names[tag] for tag in paths.ravel()[used].tolist()]
        chunks = [
            (kind, first + start, first + stop)
            for first, last in itertools.pairwise(np.flatnonzero(~is_linked).tolist())
            for kind, start, stop in read_chunks(names[first:last])
        ]
        if not chunks:
            return []
        kinds, starts, stops = map(np.array, zip(*chunks, strict=True))
        alone = np.asarray(marginals(chain), np.float64).reshape(-1, count)[used[starts]]
        entering = (steps[starts] * ~self.continues).sum(1)
        is_own = kinds[:, None] == self.kinds
        opening = is_own * np.where(is_linked[starts, None], entering, alone)
        probs = self._completed(opening, steps, is_linked, starts, stops)
        columns = rows[starts], positions[starts], positions[stops - 1] + 1, kinds, probs
        return [
            (row, Entity(*fields))
            for row, *fields in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _completed(
        self,
        opening: Float[np.ndarray, "chunks tags"],
        steps: Float[np.ndarray, "steps tags tags"],
        is_linked: Bool[np.ndarray, " steps"],
        starts: Int[np.ndarray, " chunks"],
        stops: Int[np.ndarray, " chunks"],
    ) -> Float[np.ndarray, " chunks"]:
        """The probability that each chunk opens with some tag, and then goes on until its stop."""
        mass = opening.copy()
        for offset in range(1, (stops - starts).max()):
            going = np.flatnonzero(starts + offset < stops)
            moves = _given_earlier(steps[starts[going] + offset]) * self.continues
            mass[going] = np.einsum("ci,cij->cj", mass[going], moves)
        leaving = (_given_earlier(steps[stops]) * ~self.continues).sum(2)
        # Rounding can lift a certain chunk just above 1.
        return np.minimum((mass * np.where(is_linked[stops, None], leaving, 1)).sum(1), 1)


def _given_earlier(joint: np.ndarray) -> np.ndarray:
    totals = joint.sum(-1, keepdims=True, dtype=np.float64)
    return joint / np.where(totals > 0, totals, 1)
