"""Tagging: the best labels, their probabilities, and the runners-up."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jlogit import crf
from jlogit._core import checks, control
from jlogit.tagger import _items
from jlogit.tagger._batches import Packed, at_once, batches, packed
from jlogit.tagger._items import Sentences, Vocabulary
from jlogit.tagger._model import Label, Tagger

_DENSE_CELLS = 1 << 24
_POSITIONS_AT_ONCE = 1 << 14
# In pairs of labels compared: Python's cost of a step, and a few tenths of a second.
_STEP_COST, _MAX_HOST_COST = 50_000, 300_000_000

# Each living model's attributes, and its weights as attributes by labels.
_TABLES: weakref.WeakKeyDictionary[Tagger, tuple[Vocabulary, Any]] = weakref.WeakKeyDictionary()


def predict(model: Tagger, sentences: Sentences) -> list[list[Label]]:
    """The most probable labels of each sentence. Attributes that the model lacks are ignored."""
    scores, lengths = token_scores(model, sentences)
    labels = np.array(model.labels, object)[best_tags(model, scores, lengths)]
    return _split(labels.tolist(), lengths)


def best_tags(model: Tagger, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    pairs, longest = len(model.labels) ** 2, int(lengths.max(initial=0))
    if len(scores) * pairs + _STEP_COST * longest <= _MAX_HOST_COST:
        tags = _viterbi_on_host(model, scores, lengths)
    else:
        tags = _per_token(_viterbi, model, scores, lengths, np.empty(len(scores), np.int32))
    _require_paths(model, tags >= 0, lengths)
    return tags


def marginals(model: Tagger, sentences: Sentences) -> list[list[dict[Label, float]]]:
    """For each token of each sentence, the probability of each label."""
    scores, lengths = token_scores(model, sentences)
    probs = _per_token(crf.marginals, model, scores, lengths, np.empty_like(scores))
    _require_paths(model, probs.sum(1) > 0, lengths)
    return _split([dict(zip(model.labels, row, strict=True)) for row in probs.tolist()], lengths)


def top_k(model: Tagger, sentences: Sentences, k: int) -> list[list[tuple[list[Label], float]]]:
    """For each sentence its `k` best labellings, best first, each with its log-probability.

    A sentence with fewer than `k` legal labellings gets those that it has.
    """
    k = checks.count("k", k, 1, crf.MAX_PATHS)
    scores, lengths = token_scores(model, sentences)
    names = np.array(model.labels, object)
    best: list[list[tuple[list[Label], float]]] = [[([], 0.0)] for _ in lengths]
    for chosen, tokens, mask in batches(lengths, k + len(names)):
        chain = crf.Chain(scores[tokens], model.transitions, model.start, model.end, mask)
        found = jax.device_get(_top_k(chain, k))
        for sentence, paths, log_probs in zip(chosen, *found, strict=False):
            is_legal = paths[:, 0] >= 0
            labels = names[paths[is_legal, : lengths[sentence]]].tolist()
            best[sentence] = list(zip(labels, log_probs[is_legal].tolist(), strict=True))
    return best


def token_scores(model: Tagger, sentences: Sentences) -> tuple[np.ndarray, np.ndarray]:
    """Each token's score for each label, less the best of them, and the sentences' lengths."""
    if not isinstance(model, Tagger):
        raise ValueError(f"model is a {type(model).__name__}; pass the `.model` of tagger.fit.")
    if model not in _TABLES:
        _TABLES[model] = _table(model)
    vocabulary, table = _TABLES[model]
    matrix, lengths = _items.encode_known(sentences, vocabulary)
    scores = (matrix @ table).toarray() if sparse.issparse(table) else matrix @ table
    scores -= scores.max(1, keepdims=True)
    dtype = jnp.result_type(model.transitions)
    is_sound = scores.min(1) >= jnp.finfo(dtype).min
    if not is_sound.all():
        sentence, position = _items.locate(lengths, int(is_sound.argmin()))
        raise ValueError(
            f"sentence {sentence}, token {position}: the scores are not finite in {dtype}; "
            "rescale the attributes' values."
        )
    return scores.astype(dtype), lengths


def _table(model: Tagger) -> tuple[Vocabulary, Any]:
    where = np.asarray(model.attribute_ids), np.asarray(model.label_ids)
    shape = len(model.attributes) + 1, len(model.labels)
    table = sparse.csr_array((np.asarray(model.weights, np.float64), where), shape)
    is_small = shape[0] * shape[1] <= _DENSE_CELLS
    return Vocabulary(model.attributes), table.toarray() if is_small else table


def chain_of(model: Tagger, scores: np.ndarray, batch: Packed) -> crf.Chain:
    shared = model.transitions, model.start, model.end
    return crf.Chain(scores[batch.tokens], *shared, batch.mask, resets=batch.resets)


def _per_token(
    function: Callable[[crf.Chain], Any],
    model: Tagger,
    scores: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    for batch in packed(lengths, at_once(_POSITIONS_AT_ONCE, len(model.labels))):
        result = np.asarray(function(chain_of(model, scores, batch)))
        out[batch.tokens[batch.mask]] = result[batch.mask]
    return out


def _require_paths(model: Tagger, has_path: np.ndarray, lengths: np.ndarray) -> None:
    """A sentence without a legal path fails its whole row. Its length alone is the cause."""
    if has_path.all():
        return
    suspects = np.unique(np.repeat(np.arange(len(lengths)), lengths)[~has_path])
    for sentence in suspects[np.sort(np.unique(lengths[suspects], return_index=True)[1])]:
        scores = np.zeros((lengths[sentence], len(model.labels)))
        if _viterbi_on_host(model, scores, lengths[[sentence]]).min() < 0:
            raise ValueError(
                f"sentence {sentence}: the scheme allows no labelling of {lengths[sentence]} "
                "tokens with the labels seen in training. Train on more labels, or without a "
                "scheme."
            )
    raise ValueError("the model's transitions hold NaN or +inf; train it again.")


def _split(flat: list[Any], lengths: np.ndarray) -> list[list[Any]]:
    bounds: Iterator[tuple[int, int]] = itertools.pairwise([0, *lengths.cumsum().tolist()])
    return [flat[start:stop] for start, stop in bounds]


def _viterbi_on_host(model: Tagger, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    chain = crf.Chain(scores, model.transitions, model.start, model.end)
    return crf.viterbi_on_host(chain, lengths)


def _viterbi(chain: crf.Chain) -> Array:
    return crf.viterbi(chain)[0]


@partial(control.jit, static_argnums=1)
def _top_k(chain: crf.Chain, k: int) -> tuple[Array, Array]:
    paths, scores = crf.top_k(chain, k)
    return paths, (scores - scores[:, :1]) + crf.log_prob(chain, paths[:, 0])[:, None]
