"""Point estimates of row models. The top-level package exports the same names."""

from jlogit._core.status import ConvergenceWarning, Status
from jlogit._matrix import Sparse, as_sparse
from jlogit.regression._batches import fit_batches
from jlogit.regression._cross_validate import CrossValidation, cross_validate
from jlogit.regression._fit import attempt, fit, make_task
from jlogit.regression._model import (
    Logistic,
    check_model_values,
    checked_model,
    checked_start,
    refuse_rounding,
)
from jlogit.regression._path import fit_path
from jlogit.regression._precision import narrowed, needs_float64
from jlogit.regression._predict import (
    log_likelihood,
    objective,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
)
from jlogit.regression._reference import with_reference_class, without_reference_class
from jlogit.regression._result import Fit
from jlogit.regression._routes import stays_on_host
from jlogit.regression._summary import summary
from jlogit.regression._table import (
    DROPPED,
    ONE_CLUSTER,
    ONE_ROW,
    SEPARATED,
    MarginalEffects,
    Summary,
)

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "Logistic",
    "MarginalEffects",
    "Sparse",
    "Status",
    "Summary",
    "as_sparse",
    "cross_validate",
    "fit",
    "fit_batches",
    "fit_path",
    "log_likelihood",
    "objective",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
    "summary",
    "with_reference_class",
    "without_reference_class",
]
