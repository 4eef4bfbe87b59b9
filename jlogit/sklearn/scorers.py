"""sklearn-crfsuite's scorers, for the `scoring` of a search over a `CRF`."""

from sklearn.metrics import make_scorer

from jlogit.sklearn import metrics

__all__ = ["flat_accuracy", "sequence_accuracy"]

flat_accuracy = make_scorer(metrics.flat_accuracy_score)
sequence_accuracy = make_scorer(metrics.sequence_accuracy_score)
