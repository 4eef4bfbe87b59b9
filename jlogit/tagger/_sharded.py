"""The loss of a corpus whose sentences are dealt out to the devices of a mesh.

The solver runs on the host, and the arrays of a share have shapes of their own. So each device
runs its own `CorpusLoss`, and only the sums cross the mesh.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jlogit._matrix.placement import Placement
from jlogit.tagger._items import Corpus
from jlogit.tagger._loss import CorpusLoss, damped, units_of
from jlogit.tagger._targets import Targets


class ShardedLoss:
    """Stands in for the `CorpusLoss` of the whole corpus."""

    def __init__(
        self,
        placement: Placement,
        corpus: Corpus,
        targets: Targets,
        pairs: sparse.csr_array,
        is_free: np.ndarray,
        rules: tuple[np.ndarray, ...],
        ridge: float,
        dtype: np.dtype,
    ) -> None:
        layout = corpus.lengths, corpus.matrix.indices, targets.given.indices, pairs.indices
        if not placement.agrees(b"".join(part.tobytes() for part in layout)):
            raise ValueError(
                "the processes' sentences, attributes or labels differ, at least in their order; "
                "pass the same whole corpus on each."
            )
        self.placement, self.targets, self.ridge, self.dtype = placement, targets, ridge, dtype

        def build(shard: int) -> CorpusLoss:
            share = _share(corpus, targets, shard, placement.count)
            return CorpusLoss(*share, pairs, is_free, rules, ridge, dtype)

        self.parts = self._on_devices(build, placement.own)
        first = self.parts[0]
        self.size, self.start, self.end = first.size, first.start, first.end
        self.transitions = first.transitions
        self.overflows_left = first.overflows_left if targets.is_complete else 0
        matrix = sparse.csr_array(corpus.matrix, dtype=dtype, copy=True)
        matrix.eliminate_zeros()
        self.units = units_of(matrix, pairs, is_free, targets)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        # An overflow on one device spoils the step for all, so all change their way together.
        for part in self.parts:
            part.overflows_left = self.overflows_left
        results = self._on_devices(lambda part: part.evaluate(weights), self.parts)
        value = self._exact_total([value for value, _ in results])
        if not math.isfinite(value):
            self.overflows_left = max(self.overflows_left - 1, 0)
            return math.inf, np.zeros_like(weights)
        return value, self._total([gradient for _, gradient in results])

    def preconditioner(self) -> np.ndarray:
        diagonal = self._total(self._on_devices(CorpusLoss.diagonal, self.parts))
        return damped(diagonal, self.ridge, self.units)

    def _on_devices(self, function: Callable[[Any], Any], items: list) -> list:
        def run(device: Any, item: Any) -> Any:
            # These settings belong to a thread.
            with jax.default_device(device), jax.enable_x64(self.dtype == np.float64):
                return function(item)

        with ThreadPoolExecutor(len(items)) as pool:
            return list(pool.map(run, self.placement.mesh.local_devices, items))

    def _total(self, arrays: list[np.ndarray]) -> np.ndarray:
        return self.placement.total(sum(arrays[1:], arrays[0]))

    @np.errstate(over="ignore", invalid="ignore")
    def _exact_total(self, values: list[float]) -> float:
        """A line search needs more digits than float32 has, so each value travels as two."""
        slots, own = np.zeros((2, self.placement.count), self.dtype), self.placement.own
        slots[0, own] = values
        slots[1, own] = np.array(values) - slots[0, own]
        return float(self.placement.total(slots).sum(dtype=np.float64))


def _share(corpus: Corpus, targets: Targets, shard: int, count: int) -> tuple[Corpus, Targets]:
    """Every `count`-th sentence in order of length."""
    order = np.argsort(corpus.lengths, kind="stable")[np.count_nonzero(corpus.lengths == 0) :]
    # With more devices than sentences, copies of a sentence share its weight.
    copies = -(-count // len(order))
    is_own = np.zeros(len(corpus.lengths), bool)
    is_own[np.tile(order, copies)[shard::count]] = True
    tokens = np.flatnonzero(np.repeat(is_own, corpus.lengths))
    known = targets.given[tokens], targets.weights[tokens] / copies, targets.is_first[tokens]
    return Corpus(corpus.matrix[tokens], corpus.lengths[is_own]), Targets(targets.names, *known)
