"""Training: checks, the choice of weights, and the trained model."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from jlogit._core import checks
from jlogit._core.arrays import ArrayLike, float_dtype
from jlogit._core.status import Status, warn
from jlogit._matrix.placement import Placement
from jlogit._solvers import quasi_newton
from jlogit.tagger import _items, _targets
from jlogit.tagger._items import Corpus, Sentences
from jlogit.tagger._loss import CorpusLoss
from jlogit.tagger._model import Fit, Label, Tagger
from jlogit.tagger._sharded import ShardedLoss

MAX_ALL_PAIRS = 100_000_000
MAX_SCORES = 1_000_000_000
_MAX_STEPS = 2000


class Progress(NamedTuple):
    """What the callback of `fit` sees after a step.

    Attributes:
        step: Counts from one.
        gap: A proven bound on how far `objective` lies above its minimum.
        num_active: The weights that are not zero.
    """

    step: int
    objective: float
    gap: float
    num_active: int


def fit(
    sentences: Sentences,
    labels: Iterable[Iterable[Label | Collection[Label] | None]],
    *,
    l1: float | None = None,
    l2: float = 2.0,
    sample_weight: ArrayLike | None = None,
    scheme: str | None = None,
    all_pairs: bool = False,
    all_transitions: bool = False,
    min_count: float = 0.0,
    tol: float | None = None,
    max_steps: int | None = None,
    callback: Callable[[Progress], Any] | None = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Train a tagger by minimising CRFsuite's objective,

    ``-sum_i sample_weight_i * log p(labels_i | sentence_i) + l2/2 * |w|^2 + l1 * |w|_1``.

    Args:
        sentences: For each token a list of attribute names, or a dict as in python-crfsuite.
        labels: For each token a string or an integer; a set of them if it is one of several, or
            None if it is unknown.
        l1: CRFsuite's ``c1``.
        l2: Twice CRFsuite's ``c2``.
        sample_weight: One for each sentence. Zero leaves it out.
        scheme: One of those of `crf.allowed_transitions`, such as ``"BIO"`` or ``"BMES"``. It
            forbids broken chunks, in training and after.
        all_pairs: Learn every attribute with every label, not only the pairs seen together.
        all_transitions: Likewise for a label and the next.
        min_count: Leave out a pair or transition whose weighted absolute values sum to less.
        tol: The relative distance from the least objective at which to stop. The default is 1e-7
            up to 2,000 tokens and rises to 1e-3 at 100,000, where more steps cost real time.
        max_steps: 2,000 by default.
        callback: Called with a `Progress` after each step. Returning True stops the training.
        mesh: Devices that share out the sentences. Every process passes the whole corpus.

    Examples:
        >>> result = fit([[["w=the"], ["w=cat"]], [["w=cat"]]], [["DET", "NOUN"], ["NOUN"]])
        >>> result.converged, result.model.labels
        (True, ('DET', 'NOUN'))
    """
    l1 = 0.0 if l1 is None else float(checks.number("l1", l1, 0))
    l2 = float(checks.number("l2", l2, 0))
    min_count = float(checks.number("min_count", min_count, -math.inf))
    max_steps = _MAX_STEPS if max_steps is None else checks.count("max_steps", max_steps, 0)
    tol = None if tol is None else float(checks.number("tol", tol, 0))
    corpus, attributes = _items.encode_new(sentences)
    rows = _targets.label_lists(labels, corpus.lengths)
    weights = _sentence_weights(sample_weight, len(rows))
    if not weights.all():
        kept = corpus.matrix[np.repeat(weights > 0, corpus.lengths)]
        corpus = Corpus(kept, corpus.lengths * (weights > 0))
        rows = [row if weight else [] for row, weight in zip(rows, weights, strict=True)]
    unit = _unit(weights, l1 + l2)
    l1, l2, min_count = l1 / unit, l2 / unit, min_count / unit
    targets = _targets.encode(rows, corpus.lengths, weights / unit)
    placement = None if mesh is None else Placement(mesh)
    shards = 1 if placement is None else placement.count
    _check_size(len(targets.weights), len(attributes), len(targets.names), all_pairs, shards)

    rules = _targets.rules(targets, scheme, corpus.lengths)
    pairs = _targets.choose_pairs(corpus, targets, min_count, all_pairs)
    is_free = _targets.choose_transitions(targets, min_count, all_transitions) & rules[0]
    problem = corpus, targets, pairs, is_free, rules, l2 + l1, float_dtype()
    loss = CorpusLoss(*problem) if placement is None else ShardedLoss(placement, *problem)
    is_stopped = False

    def should_stop(state: quasi_newton.Report) -> bool:
        nonlocal is_stopped
        if callback is not None:
            active = int(np.count_nonzero(state.weights))
            answer = callback(
                Progress(state.num_steps, unit * state.objective, unit * state.gap, active)
            )
            # A callback that only logs may well return a count of characters.
            is_stopped = answer is True or answer is np.True_
        return is_stopped

    solution = quasi_newton.minimise(
        loss,
        np.zeros(loss.size, loss.dtype),
        l1=l1,
        l2=l2,
        is_convex=targets.is_complete,
        tol=_default_tolerance(len(targets.weights)) if tol is None else tol,
        max_steps=max_steps,
        should_stop=should_stop,
    )
    status = solution.status
    if not (l1 or l2) and _is_separated(corpus, targets, pairs, solution.objective):
        status = Status.SEPARATED
    model = _model(solution.weights, loss, pairs, attributes)
    objective, gap = unit * solution.objective, unit * solution.gap
    result = Fit(model, objective, gap, int(status), solution.num_steps, loss.size)
    if not result.converged and not is_stopped:
        warn(result.explain())
    return result


def _unit(weights: np.ndarray, penalty: float) -> float:
    """The size of one sentence, for the solver's tolerances. A power of two divides exactly."""
    mean = weights.sum() / max(np.count_nonzero(weights), 1)
    return 2.0 ** round(math.log2(max(mean, 1e-9 * penalty) or 1))


def _default_tolerance(num_tokens: int) -> float:
    return 10 ** float(np.interp(math.log(num_tokens), np.log([2_000, 100_000]), [-7, -3]))


def _sentence_weights(given: ArrayLike | None, count: int) -> np.ndarray:
    weights = np.ones(count) if given is None else np.asarray(checks.real("sample_weight", given))
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, expected ({count},); give one per sentence."
        )
    checks.non_negative("sample_weight", weights, np.dtype(np.float64))
    return weights.astype(np.float64)


def _check_size(tokens: int, attributes: int, labels: int, all_pairs: bool, shards: int) -> None:
    if all_pairs and attributes * labels > MAX_ALL_PAIRS:
        raise ValueError(
            f"all_pairs asks for {attributes * labels:,} weights and the limit is "
            f"{MAX_ALL_PAIRS:,}; learn only the pairs seen, or use fewer attributes."
        )
    if tokens * max(labels, 8) > MAX_SCORES * shards:
        raise ValueError(
            f"{tokens:,} tokens with {labels} labels exceed the limit of {MAX_SCORES:,} scores "
            "per device; train on a mesh, on a sample, or in minibatches with jlogit.crf."
        )


def _is_separated(
    corpus: Corpus, targets: _targets.Targets, pairs: sparse.csr_array, objective: float
) -> bool:
    """Whether every sentence is fitted, or one weight can grow for ever and harm no token.

    It can if its label has all of the attribute's values of one sign and none of the other.
    """
    if len(targets.names) == 1:
        return False
    if objective < math.log(2) * targets.weights.min():
        return True
    if not (targets.is_complete and pairs.nnz):
        return False
    rows, columns = pairs.nonzero()
    sides = corpus.matrix.maximum(0), corpus.matrix.minimum(0)
    counts = [side.astype(bool).T @ targets.given for side in sides]
    own = np.array([count.tocsr()[rows, columns] for count in counts])
    totals = np.array([count.sum(1)[rows] for count in counts])
    return bool(((own == totals) & (own[::-1] == 0) & totals.any(0)).any())


def _model(
    weights: np.ndarray, loss: CorpusLoss | ShardedLoss, pairs: sparse.csr_array, names: list[str]
) -> Tagger:
    states = sparse.csr_array((weights[: pairs.nnz], pairs.indices, pairs.indptr), pairs.shape)
    states = states.copy()
    states.eliminate_zeros()
    counts = np.diff(states.indptr)
    attributes = tuple(itertools.compress(names, counts.tolist()))
    ids = np.repeat(np.arange(len(attributes), dtype=np.int32), counts[counts > 0])
    arrays = states.data, ids, states.indices.astype(np.int32), loss.transitions(weights)
    leaves = jax.device_put((*arrays, loss.start, loss.end))
    return Tagger(*leaves, labels=loss.targets.names, attributes=attributes)
