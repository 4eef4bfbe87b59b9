"""`GenerativeClassifier`."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_non_negative

from jlogit import expfam
from jlogit.sklearn import _base, _padding

_FAMILIES = {
    "lda": expfam.Gaussian("shared", unbiased=False),
    "qda": expfam.Gaussian("per_class", unbiased=False),
    "gaussian": expfam.Gaussian("diagonal", unbiased=False),
    "bernoulli": expfam.Bernoulli(),
    "multinomial": expfam.Multinomial(total=None),
    "poisson": expfam.Poisson(),
}
_COUNTS = expfam.Bernoulli | expfam.Multinomial | expfam.Poisson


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

    Attributes:
        joint_: The `jlogit.expfam.Joint`, for sampling, densities and `expfam.to_logistic`.
        means_: Each class's expected row: ``(classes, features)``.
        priors_: Shape ``(classes,)``.
    """

    def __init__(
        self,
        family: str | expfam.Family = "lda",
        *,
        priors: Any = None,
        smoothing: float | None = None,
        shrinkage: float = 0.0,
        ridge: Any = 0.0,
    ) -> None:
        self.family = family
        self.priors = priors
        self.smoothing = smoothing
        self.shrinkage = shrinkage
        self.ridge = ridge

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit by maximum likelihood.

        Raises:
            ValueError: Naming the class and the column, if a covariance is singular or a value
                lies outside the family's support.
        """
        if not isinstance(self.family, expfam.Family):
            _base.choice("family", self.family, list(_FAMILIES))
        x, indices, weight = self._read_training(X, y, sample_weight)
        if isinstance(self._family, _COUNTS):
            check_non_negative(x, f"{type(self).__name__} (input X)")
        is_discrete = isinstance(self._family, _COUNTS | expfam.Categorical)
        with _base.precision(x.dtype), self._naming():
            rows = _padding.with_more_rows(x)
            joint = expfam.fit(
                self._family,
                rows,
                _padding.extended(indices, rows.shape[0]),
                num_classes=len(self.classes_),
                sample_weight=_padding.extended(weight, rows.shape[0]),
                priors=self.priors,
                smoothing=float(is_discrete) if self.smoothing is None else self.smoothing,
                shrinkage=_base.number("shrinkage", self.shrinkage, 0, 1),
                ridge=self.ridge,
            )
            self.joint_, self.means_, self.priors_ = _base.on_host(
                (joint, joint.means, joint.priors)
            )
        return self._fitted()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log-probability of each of `classes_`, accurate where the probability rounds."""
        x = self._read_rows(X)
        with _base.precision(self.priors_.dtype), self._naming():
            return _padding.by_rows(partial(expfam.predict_log_proba, self.joint_), x)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = isinstance(self._family, _COUNTS)
        return tags

    @property
    def _family(self) -> Any:
        return _FAMILIES.get(self.family) if isinstance(self.family, str) else self.family

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        """Put labels and column names in place of the indices in an error."""
        try:
            yield
        except ValueError as error:
            names = {"class": self._class_names, "column": self._feature_names}
            message = re.sub(
                r"\b(class|column) (\d+)\b",
                lambda found: f"{found[1]} {names[found[1]][int(found[2])]!r}",
                str(error),
            )
            raise ValueError(message) from None
