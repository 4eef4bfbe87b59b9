"""Binary and softmax regression. The top-level package exports the same names."""

from jlogit._solvers.status import ConvergenceWarning, Status
from jlogit.regression._fit import fit
from jlogit.regression._model import Logistic
from jlogit.regression._predict import (
    log_likelihood,
    objective,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
)
from jlogit.regression._result import Fit

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Logistic",
    "Status",
    "fit",
    "log_likelihood",
    "objective",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
]
