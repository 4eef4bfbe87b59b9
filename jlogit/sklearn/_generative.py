"""`GenerativeClassifier`."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from sklearn import preprocessing
from sklearn.utils import Tags
from sklearn.utils.validation import check_non_negative

from jlogit import expfam
from jlogit._core import checks
from jlogit.sklearn import _base, _empty_classes, _fallback_variance

_FAMILIES = {
    "lda": expfam.Gaussian("shared", unbiased=False),
    "qda": expfam.Gaussian("per_class", unbiased=False),
    "gaussian": expfam.Gaussian("diagonal", unbiased=False),
    "bernoulli": expfam.Bernoulli(),
    "multinomial": expfam.Multinomial(total=None),
    "poisson": expfam.Poisson(),
}
_COUNTS = expfam.Bernoulli | expfam.Multinomial | expfam.Poisson
_TERMS = {
    "covariance='diagonal'": "family='gaussian'",
    "lower num_classes": "merge rare classes",
    ", numbered from 0 without gaps": "",
}


class GenerativeClassifier(_base.Classifier):
    """LDA, QDA or naive Bayes: a density for each class from `jlogit.expfam.fit`, then Bayes' rule.

    Args:
        family: "lda", "qda", naive Bayes with "gaussian", "bernoulli", "multinomial" or "poisson"
            columns, or any `jlogit.expfam.Family`. The last three take sparse input.
        priors: The probability of each of `classes_`; by default its share of the weight.
        smoothing: A count added to every outcome. By default 1 for a family that is wholly
            discrete, like the `alpha` of scikit-learn's naive Bayes, and otherwise 0.
        shrinkage: Moves a covariance this share of the way to its mean variance times the identity.
        ridge: Added to the variances after that.
        fallback_variance: Where a Gaussian has no variance, in a constant column or along a
            combination of columns, it gets this share of the columns' own. Nothing else changes.
            By default 1e-6, but for "qda" 0, which makes such data an error.
        binarize: For "bernoulli", a value above this counts as 1 and any other as 0, as in
            `BernoulliNB`. With None, a value other than 0 or 1 is an error.

    Attributes:
        joint_: The `jlogit.expfam.Joint`, for sampling, densities and `expfam.to_logistic`.
        means_: Each class's expected row: ``(classes, features)``. NaN if it has no weight.
        priors_: Shape ``(classes,)``. Zero for a class without weight.
    """

    def __init__(
        self,
        family: str | expfam.Family = "lda",
        *,
        priors: Any = None,
        smoothing: float | None = None,
        shrinkage: float = 0.0,
        ridge: Any = 0.0,
        fallback_variance: float | None = None,
        binarize: float | None = 0.0,
    ) -> None:
        self.family = family
        self.priors = priors
        self.smoothing = smoothing
        self.shrinkage = shrinkage
        self.ridge = ridge
        self.fallback_variance = fallback_variance
        self.binarize = binarize

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit by maximum likelihood.

        Raises:
            ValueError: Naming the class and the column, if a value lies outside the family's
                support, or a covariance is singular and has no `fallback_variance`.
        """
        if not isinstance(self.family, expfam.Family):
            checks.choice("family", self.family, list(_FAMILIES))
        x, indices, weight = self._read_training(X, y, sample_weight)
        x = self._binarized(x)
        if isinstance(self._family, _COUNTS):
            counted = x if weight.all() else x[weight > 0]
            check_non_negative(counted, f"{type(self).__name__} (input X)")
        kept = _empty_classes.has_weight(indices, weight, len(self.classes_))
        with _base.precision(x.dtype), _base.rewording(_TERMS), self._naming(kept):
            totals = self._statistics(x, indices, weight, kept)
            joint = self._estimate(totals, self.priors if kept.all() else None)
            if x.dtype == np.float64:
                joint = expfam.marked(joint, totals)
            if not kept.all():
                joint = self._with_empty_classes(joint, kept, np.bincount(indices, weight))
            joint, self.means_, self.priors_ = _base.on_host((joint, joint.means, joint.priors))
        self.joint_ = self._named(joint)
        self.means_[~kept] = np.nan
        return self._fitted()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log-probability of each of `classes_`, accurate where the probability rounds."""
        x = self._binarized(self._read_rows(X))
        with _base.precision(self.priors_.dtype), self._naming():
            return np.array(expfam.predict_log_proba(self.joint_, x))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = isinstance(self._family, _COUNTS)
        tags.input_tags.positive_only = tags.input_tags.sparse and not self._binarizes
        return tags

    @property
    def _family(self) -> Any:
        return _FAMILIES.get(self.family) if isinstance(self.family, str) else self.family

    @property
    def _binarizes(self) -> bool:
        return self._family is _FAMILIES["bernoulli"] and self.binarize is not None

    def _binarized(self, x: Any) -> Any:
        if not self._binarizes:
            return x
        return preprocessing.binarize(x, threshold=_base.number("binarize", self.binarize, -np.inf))

    def _statistics(
        self, x: Any, y: np.ndarray, weight: np.ndarray, kept: np.ndarray
    ) -> expfam.Statistics:
        """Of the kept classes."""
        y, num_classes = _empty_classes.renumbered(y, kept), int(kept.sum())
        if num_classes == 1:
            # A joint has at least two classes, so each row counts once for both.
            y, weight, num_classes = np.full(len(y), 0.5), 2 * weight, None
        return expfam.statistics(self._family, x, y, num_classes=num_classes, sample_weight=weight)

    def _estimate(self, totals: expfam.Statistics, priors: Any) -> expfam.Joint:
        is_discrete = isinstance(self._family, _COUNTS | expfam.Categorical)
        share = self.fallback_variance
        share = None if share is None else _base.number("fallback_variance", share, 0, 1)
        estimate = partial(
            expfam.estimate,
            priors=priors,
            smoothing=float(is_discrete) if self.smoothing is None else self.smoothing,
            shrinkage=_base.number("shrinkage", self.shrinkage, 0, 1),
            ridge=self.ridge,
        )
        with contextlib.suppress(ValueError):
            return estimate(totals)
        # If a lack of variance was not the cause, this raises the same error.
        return estimate(_fallback_variance.filled(totals, share))

    def _with_empty_classes(
        self, joint: expfam.Joint, kept: np.ndarray, class_weights: np.ndarray
    ) -> expfam.Joint:
        """The joint of all classes. An empty one has prior zero, and another's density."""
        priors = expfam.checked_priors(self.priors, len(kept))
        weights = np.where(kept, class_weights if priors is None else priors, 0)
        if not weights.any():
            raise ValueError("priors are zero for every class that has weight; leave priors out.")
        source = _empty_classes.renumbered(np.arange(len(kept)), kept)
        return dataclasses.replace(
            joint,
            params=jax.tree.map(lambda leaf: np.asarray(leaf)[source], joint.params),
            log_weights=expfam.logarithms(weights / weights.sum(), joint.log_weights.dtype),
            num_classes=len(kept),
        )

    @contextlib.contextmanager
    def _naming(self, kept: Any = slice(None)) -> Iterator[None]:
        """Put labels and column names in place of the indices in an error."""
        try:
            yield
        except ValueError as error:
            names = {
                "class": np.array(self._class_names)[kept].tolist(),
                "column": self._feature_names,
            }
            message = re.sub(
                r"\b(class|column) (\d+)\b",
                lambda found: f"{found[1]} {names[found[1]][int(found[2])]!r}",
                str(error),
            )
            raise ValueError(message) from None
