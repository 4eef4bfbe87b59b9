"""sklearn-crfsuite's measures of tagged sequences.

Each ``flat_`` function is scikit-learn's measure of that name over all tokens, with its options.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sklearn import metrics

__all__ = [
    "flat_accuracy_score",
    "flat_classification_report",
    "flat_f1_score",
    "flat_fbeta_score",
    "flat_precision_score",
    "flat_recall_score",
    "sequence_accuracy_score",
]

_Tags = Iterable[Sequence[Any]]


def flat_accuracy_score(y_true: _Tags, y_pred: _Tags) -> float:
    """The share of tokens that are tagged right."""
    return float(metrics.accuracy_score(*_flat(y_true, y_pred)))


def flat_precision_score(y_true: _Tags, y_pred: _Tags, **options: Any) -> Any:
    """Precision over the tokens."""
    return metrics.precision_score(*_flat(y_true, y_pred), **options)


def flat_recall_score(y_true: _Tags, y_pred: _Tags, **options: Any) -> Any:
    """Recall over the tokens."""
    return metrics.recall_score(*_flat(y_true, y_pred), **options)


def flat_f1_score(y_true: _Tags, y_pred: _Tags, **options: Any) -> Any:
    """F1 over the tokens."""
    return metrics.f1_score(*_flat(y_true, y_pred), **options)


def flat_fbeta_score(y_true: _Tags, y_pred: _Tags, beta: float, **options: Any) -> Any:
    """F-beta over the tokens."""
    return metrics.fbeta_score(*_flat(y_true, y_pred), beta=beta, **options)


def flat_classification_report(
    y_true: _Tags, y_pred: _Tags, labels: Any = None, **options: Any
) -> Any:
    """A table of precision, recall and F1 for each label."""
    return metrics.classification_report(*_flat(y_true, y_pred), labels=labels, **options)


def sequence_accuracy_score(y_true: _Tags, y_pred: _Tags) -> float:
    """The share of sequences without an error, or 0 if there are none.

    Examples:
        >>> sequence_accuracy_score([["B", "I"], ["O", "O"]], [["B", "I"], ["O", "B"]])
        0.5
    """
    pairs = _paired(y_true, y_pred)
    return sum(true == predicted for true, predicted in pairs) / max(len(pairs), 1)


def _paired(y_true: _Tags, y_pred: _Tags) -> list[tuple[list[Any], list[Any]]]:
    true, predicted = (list(map(list, tags)) for tags in (y_true, y_pred))
    if list(map(len, true)) != list(map(len, predicted)):
        raise ValueError("y_true and y_pred must hold sequences of the same lengths, in one order.")
    return list(zip(true, predicted, strict=True))


def _flat(y_true: _Tags, y_pred: _Tags) -> tuple[list[Any], list[Any]]:
    pairs = _paired(y_true, y_pred)
    return [tag for pair in pairs for tag in pair[0]], [tag for pair in pairs for tag in pair[1]]
