"""The chunks of each sentence's best labelling, with their probabilities."""

import numpy as np

from jlogit import crf
from jlogit.crf import Entity
from jlogit.tagger import _predict
from jlogit.tagger._batches import packed
from jlogit.tagger._items import Sentences
from jlogit.tagger._model import Tagger

_PAIRS_AT_ONCE = 1 << 22


def entities(model: Tagger, sentences: Sentences) -> list[list[Entity]]:
    """For each sentence the chunks of its `predict`ed labels, in order, with their probabilities.

    A probability is that of all labellings with this chunk, read as `chunk_scores` reads them. So
    it includes that the chunk begins and ends just there.
    """
    scores, lengths = _predict.token_scores(model, sentences)
    grammar, tags = crf.Grammar(model.labels), _predict.best_tags(model, scores, lengths)
    owners, offsets = np.repeat(np.arange(len(lengths)), lengths), lengths.cumsum() - lengths
    found: list[list[Entity]] = [[] for _ in lengths]
    for batch in packed(lengths, _PAIRS_AT_ONCE // len(model.labels) ** 2):
        chain = _predict.chain_of(model, scores, batch)
        paths = np.where(batch.mask, tags[batch.tokens], -1)
        for row, (start, stop, kind, probability) in grammar.entities(chain, paths):
            token = batch.tokens[row, start]
            first = int(token - offsets[owners[token]])
            found[owners[token]].append(Entity(first, first + stop - start, kind, probability))
    return found
