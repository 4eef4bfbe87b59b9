"""What the classifiers that fit scores share: prediction through a link, and class weights."""

from typing import Any

import numpy as np
from scipy import special

from jlogit import links
from jlogit._core import dispatch
from jlogit.sklearn import _base


class Discriminative(_base.Classifier):
    """A subclass gives `fit`, which sets the link, and `_scores`."""

    class_weight: Any
    _link: links.Link = links.logit

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores: ``(rows, classes)``, or ``(rows,)`` and positive for the second of two.

        A link such as cloglog does not give one half at zero; the score that does is subtracted.
        """
        scores = self._scores(X)
        if self._link is links.logit:
            return scores
        return scores - float(dispatch.in_numpy(self._link, np.array(0.5)))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log-probability of each of `classes_`, accurate where the probability rounds."""
        scores = self._scores(X)
        if scores.ndim == 2:
            return special.log_softmax(scores, axis=1)
        if self._link is links.logit:
            return special.log_expit(np.stack([-scores, scores], 1))
        tails = [
            dispatch.in_numpy(tail, scores) for tail in (self._link.log_sf, self._link.log_cdf)
        ]
        return np.stack(tails, 1).astype(scores.dtype)

    def _scores(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def _class_weights(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Each row's factor from `class_weight`."""
        size = len(self.classes_)
        if self.class_weight is None:
            return np.ones(len(y))
        if not isinstance(self.class_weight, dict):
            if not (isinstance(self.class_weight, str) and self.class_weight == "balanced"):
                raise ValueError(
                    f"class_weight is {self.class_weight!r}; give None, 'balanced' or a dict from "
                    "labels to weights."
                )
            totals = np.bincount(y, weight, size)
            return (totals.sum() / size / np.where(totals > 0, totals, 1))[y]
        labels = self.classes_.tolist()
        unknown = [key for key in self.class_weight if key not in labels]
        # A fold may lack a class that has a weight; then every class it does have must be named.
        if unknown and any(label not in self.class_weight for label in labels):
            raise ValueError(
                f"class_weight names {_base.listed(unknown)}, but the classes are "
                f"{_base.listed(labels)}."
            )
        factors = [self.class_weight.get(label, 1) for label in labels]
        return np.array([_base.number("a class_weight", factor, 0) for factor in factors])[y]
