"""Training at full size."""

import numpy as np
import pytest

from evaluation import corpora
from jlogit import tagger
from tests.tagger.corpora import corpus

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


def test_conll2000_reaches_crfsuites_objective_and_f1():
    (x, y), (test_x, test_y) = corpora.load("CoNLL-2000")
    result = tagger.fit(x, y)
    # python-crfsuite learns as many weights from these items, and stops at this objective.
    assert result.converged
    assert result.num_features == 452_755
    assert result.objective == pytest.approx(13_139.36, rel=1e-3)
    assert tagger.chunk_scores(test_y, tagger.predict(result.model, test_x)).f1 >= 0.935


def test_a_sentence_of_20_000_tokens_is_the_sum_of_its_halves():
    sentences, labels = corpus(size=6_600)
    items, tags = ([token for row in rows for token in row] for rows in (sentences, labels))
    pieces = [slice(start, start + 10_000) for start in range(0, len(tags), 10_000)]
    whole = tagger.fit([items], [tags])
    halves = tagger.fit([items[piece] for piece in pieces], [tags[piece] for piece in pieces])
    assert whole.converged
    assert np.isclose(whole.objective, halves.objective, rtol=1e-3)
