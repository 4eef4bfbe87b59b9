"""Estimators with the interfaces of scikit-learn and sklearn-crfsuite."""

# ruff: noqa: E402
from jlogit._core.extras import require

require("sklearn", "sklearn")
require("narwhals", "sklearn")

from jlogit.sklearn import metrics, scorers
from jlogit.sklearn._base import ConvergenceWarning
from jlogit.sklearn._bayes import BayesianLogisticRegression
from jlogit.sklearn._crf import CRF
from jlogit.sklearn._generative import GenerativeClassifier
from jlogit.sklearn._kernel import KernelLogisticRegression
from jlogit.sklearn._logistic import LogisticRegression
from jlogit.sklearn._logistic_cv import LogisticRegressionCV

__all__ = [
    "CRF",
    "BayesianLogisticRegression",
    "ConvergenceWarning",
    "GenerativeClassifier",
    "KernelLogisticRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "metrics",
    "scorers",
]
