"""A feature-based CRF tagger for text, which reads python-crfsuite's item formats."""

from jlogit.crf import Entity
from jlogit.tagger._chunks import ChunkScores, chunk_scores
from jlogit.tagger._conll import read_conll
from jlogit.tagger._entities import entities
from jlogit.tagger._fit import Progress, fit
from jlogit.tagger._model import Fit, Tagger, state_weights, transition_weights
from jlogit.tagger._predict import marginals, predict, top_k
from jlogit.tagger._words import word_features

__all__ = [
    "ChunkScores",
    "Entity",
    "Fit",
    "Progress",
    "Tagger",
    "chunk_scores",
    "entities",
    "fit",
    "marginals",
    "predict",
    "read_conll",
    "state_weights",
    "top_k",
    "transition_weights",
    "word_features",
]
