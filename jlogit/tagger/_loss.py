"""The summed negative log-likelihood of a corpus, as the solver sees it."""

import math
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jlogit import crf
from jlogit._core import control
from jlogit._core.buckets import bucket
from jlogit._matrix import columns
from jlogit.tagger import _products
from jlogit.tagger._batches import batches, training_grid
from jlogit.tagger._items import Corpus
from jlogit.tagger._products import Products, num_columns
from jlogit.tagger._targets import Targets

# Scores beyond the range of `crf.Lanes` usually mean a step that was too long. If it happens this
# often, they belong to the solution.
_OVERFLOWS = 6
_DAMPING = 0.55


class CorpusLoss:
    """A function of the state weights in the order of `pairs`, then the free transitions."""

    def __init__(
        self,
        corpus: Corpus,
        targets: Targets,
        pairs: sparse.csr_array,
        is_free: np.ndarray,
        rules: tuple[np.ndarray, ...],
        ridge: float,
        dtype: np.dtype,
    ) -> None:
        self.targets, self.is_free, self.ridge, self.dtype = targets, is_free, ridge, dtype
        self.lengths, self.num_states = corpus.lengths[corpus.lengths > 0], pairs.nnz
        self.size = pairs.nnz + int(is_free.sum())
        self.steps, self.start, self.end = (np.where(r, 0, -np.inf).astype(dtype) for r in rules)
        self.overflows_left = _OVERFLOWS if targets.is_complete else 0
        self.counts = targets.transition_counts()

        self.width = crf.Lanes.width(len(targets.names))
        self.places, (time, lanes) = training_grid(self.lengths)
        self.shape = bucket(time - 1, lanes * self.width) + 1, lanes, self.width
        self.num_weights = _products.with_spare(pairs.nnz)
        matrix = _rearranged(corpus.matrix, self.places, math.prod(self.shape[:2]), dtype)
        self.products = _products.build(matrix, pairs, self.width, self.num_weights - 1)
        self.units = units_of(matrix, pairs, is_free, targets)
        # Each step writes over the last one's arrays, which spares allocating them.
        self.buffers = [
            jax.device_put(np.zeros(self.shape, dtype), may_alias=False) for _ in range(3)
        ]

    @cached_property
    def lanes(self) -> crf.Lanes:
        targets, rules = self.targets, (self.start == 0, self.end == 0)
        given = targets.given.indices, targets.is_first, targets.weights.astype(self.dtype)
        tags, resets, weights = (self._placed(values, 0) for values in given)
        return crf.Lanes.of(tags, resets, weights, *rules)

    def _placed(self, values: np.ndarray, padding: int) -> np.ndarray:
        grid = np.full(self.shape[:2], padding, values.dtype)
        grid.flat[self.places] = values
        return grid

    @cached_property
    def batches(self) -> list[tuple]:
        allowed, weights = self.targets.allowed(), self.targets.weights.astype(self.dtype)
        return [
            (self.places[tokens], mask, jax.device_put((allowed[tokens], weights[tokens[:, 0]])))
            for _, tokens, mask in batches(self.lengths, self.width)
        ]

    def transitions(self, weights: np.ndarray) -> np.ndarray:
        transitions = self.steps.copy()
        transitions[self.is_free] = weights[self.num_states :]
        return transitions

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        states = np.zeros(self.num_weights, self.dtype)
        states[: self.num_states] = weights[: self.num_states]
        self.buffers[0] = _scores(self.buffers[0], self.products, states)
        passes = self._in_lanes if self.overflows_left else self._in_batches
        value, self.pair_gradient = passes(self.transitions(weights))
        if not math.isfinite(value + self.pair_gradient.sum()):
            self.overflows_left = max(self.overflows_left - 1, 0)
            return math.inf, np.zeros_like(weights)
        # Rounding can push the loss of a perfect fit below zero.
        return max(value, 0.0), self._gathered(self.buffers[2], 1, self.pair_gradient)

    def preconditioner(self) -> np.ndarray:
        return damped(self.diagonal(), self.ridge, self.units)

    def diagonal(self) -> np.ndarray:
        """An estimate of the Hessian's, at the weights last evaluated."""
        self.buffers[1] = _variances(self.buffers[1], self.buffers[2], self._position_weights)
        return self._gathered(self.buffers[1], 2, 0.1 * (self.counts + self.pair_gradient))

    @cached_property
    def _position_weights(self) -> Array:
        return jax.device_put(self._placed(self.targets.weights.astype(self.dtype), 1)[..., None])

    def _gathered(self, terms: Array, power: int, of_pairs: np.ndarray) -> np.ndarray:
        # Without values, both powers are one program.
        power = 1 if self.products.values is None else power
        states = np.asarray(_transposed(self.products, terms, self.num_weights, power))
        return np.concatenate([states[: self.num_states], of_pairs[self.is_free]], dtype=self.dtype)

    def _in_lanes(self, transitions: np.ndarray) -> tuple[float, np.ndarray]:
        self.buffers, value, pairs = self.lanes.evaluate(self.buffers, transitions)
        return value, pairs - self.counts

    def _in_batches(self, transitions: np.ndarray) -> tuple[float, np.ndarray]:
        """The slower way, for any range of scores and for labels that are not known."""
        count = len(transitions)
        scores = np.array(self.buffers[0]).reshape(-1, self.width)[:, :count]
        rules = jax.device_put((transitions, self.start, self.end))
        results = [
            _batch_gradient(scores[places], *rules, mask, *known)
            for places, mask, known in self.batches
        ]
        value, pairs = 0.0, np.zeros(transitions.shape)
        gradient = np.zeros((len(scores), self.width), self.dtype)
        for (places, mask, _), result in zip(self.batches, results, strict=True):
            loss, (of_scores, of_pairs) = jax.device_get(result)
            value, pairs = value + float(loss), pairs + of_pairs
            gradient[places[mask], :count] = of_scores[mask]
        self.buffers[2] = jax.device_put(gradient.reshape(self.shape))
        return value, pairs


def damped(diagonal: np.ndarray, ridge: float, units: np.ndarray) -> np.ndarray:
    """The Hessian's diagonal, damped where it is large.

    Frequent attributes overlap, so their curvature is shared: the plain diagonal would freeze
    the differences between them, which only the penalty holds.
    """
    diagonal = np.abs(diagonal)
    damping = (1 + diagonal / (ridge + units)) ** _DAMPING
    return (diagonal + ridge + 1e-3 * units) / damping


def units_of(
    matrix: sparse.csr_array, pairs: sparse.csr_array, is_free: np.ndarray, targets: Targets
) -> np.ndarray:
    """The curvature that one token gives each weight. `matrix` stores no zeros."""
    units = np.append(_units(matrix, pairs), np.ones(is_free.sum())) * targets.weights.mean()
    return units.clip(1e-30, 1e35).astype(matrix.dtype)


def _rearranged(
    matrix: sparse.csr_array, places: np.ndarray, size: int, dtype: np.dtype
) -> sparse.csr_array:
    """`matrix` without its zeros, with row ``i`` at ``places[i]`` among `size` rows."""
    pointers = np.append(matrix.indptr, matrix.indptr[-1:])
    sources = np.full(size, len(places), np.int32)
    sources[places] = np.arange(len(places))
    shape = len(places) + 1, num_columns(matrix)
    result = sparse.csr_array((matrix.data.astype(dtype), matrix.indices, pointers), shape)[sources]
    result.eliminate_zeros()
    return result


def _units(matrix: sparse.csr_array, pairs: sparse.csr_array) -> np.ndarray:
    """For each weight, a typical square of its attribute's values. An outlier hardly moves it."""
    if (matrix.data == 1).all():
        return np.ones(pairs.nnz)
    sizes = columns.typical_sizes(columns.log_sizes(matrix.tocsc())).astype(np.float64)
    return np.repeat(sizes**2, np.diff(pairs.indptr))


@partial(control.jit, donate_argnums=0, keep_unused=True)
def _scores(buffer: Array, products: Products, weights: Array) -> Array:
    return products.scores(weights, math.prod(buffer.shape[:2])).reshape(buffer.shape)


@partial(control.jit, static_argnums=(2, 3))
def _transposed(products: Products, terms: Array, size: int, power: int) -> Array:
    return products.transposed(terms.reshape(-1, terms.shape[-1]), size, power)


@partial(control.jit, donate_argnums=0, keep_unused=True)
def _variances(buffer: Array, gradient: Array, weights: Array) -> Array:
    return jnp.abs(gradient) * (1 - jnp.abs(gradient) / weights)


@control.jit
@partial(jax.value_and_grad, argnums=(0, 1))
def _batch_gradient(
    scores: Array,
    transitions: Array,
    start: Array,
    end: Array,
    mask: Array,
    allowed: Array,
    weights: Array,
) -> Array:
    chain = crf.Chain(scores, transitions, start, end, mask)
    return -(weights * crf.partial_log_prob(chain, allowed)).sum()
