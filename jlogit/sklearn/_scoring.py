"""scikit-learn's scorers on held-out rows, which may lack a class."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing


def with_classes(scorer: Any, classes: np.ndarray) -> Any:
    """`scorer` told the classes and the positive one, where it takes them and has none of its own.

    scikit-learn has no public way to add an argument to a scorer. Any other callable stays as is.
    """
    if not (hasattr(scorer, "_score_func") and hasattr(scorer, "_kwargs")):
        return scorer
    parameters = inspect.signature(scorer._score_func).parameters
    added: dict[str, Any] = {"labels": classes} if "labels" in parameters else {}
    # As in scikit-learn, a metric without `labels` keeps its default if that is a class.
    takes_positive = "pos_label" in parameters and len(classes) == 2
    if takes_positive and (added or parameters["pos_label"].default not in classes.tolist()):
        added["pos_label"] = classes[1]
    scorer = copy.copy(scorer)
    scorer._kwargs = added | scorer._kwargs
    return scorer


def reads_labels_only(scorer: Any) -> bool:
    """Whether `scorer` compares predicted labels, and so needs no list of the classes."""
    return getattr(scorer, "_response_method", None) == "predict"


def held_out(params: dict[str, Any], rows: np.ndarray, count: int) -> dict[str, Any]:
    """A scorer's arguments, with those that have one of `count` entries per row cut to `rows`."""

    def is_per_row(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) == count
        return getattr(value, "shape", ())[:1] == (count,)

    return {
        name: _safe_indexing(value, rows) if is_per_row(value) else value
        for name, value in params.items()
    }
