"""Estimators with the interfaces of scikit-learn and sklearn-crfsuite."""

from jlogit._extras import require

require("sklearn", "sklearn")
require("narwhals", "sklearn")

from jlogit.sklearn._base import ConvergenceWarning  # noqa: E402
from jlogit.sklearn._generative import GenerativeClassifier  # noqa: E402
from jlogit.sklearn._kernel import KernelLogisticRegression  # noqa: E402
from jlogit.sklearn._logistic import LogisticRegression  # noqa: E402
from jlogit.sklearn._logistic_cv import LogisticRegressionCV  # noqa: E402

__all__ = [
    "ConvergenceWarning",
    "GenerativeClassifier",
    "KernelLogisticRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
]
