"""scikit-learn's scorers on held-out rows, which may lack a class."""

import copy
import inspect
from typing import Any

import numpy as np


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
