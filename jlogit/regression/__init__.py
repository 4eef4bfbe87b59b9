"""Point estimates of row models. The top-level package exports the same names."""

from jlogit._core.status import ConvergenceWarning, Status
from jlogit._matrix import Sparse, as_sparse
from jlogit.regression._batches import fit_batches
from jlogit.regression._conditional import ConditionalFit, fit_conditional, predict_conditional
from jlogit.regression._cross_validate import CrossValidation, cross_validate
from jlogit.regression._effects import delta_variance, mean_probabilities, mean_slopes
from jlogit.regression._fit import attempt, fit, make_task
from jlogit.regression._hypotheses import (
    HypothesisTest,
    chi_squared_test,
    likelihood_ratio_test,
    wald_test,
)
from jlogit.regression._influence import Influence, influence
from jlogit.regression._model import (
    Logistic,
    check_model_values,
    checked_model,
    checked_start,
    refuse_rounding,
)
from jlogit.regression._multilevel import (
    GroupEffects,
    GroupTerm,
    Multilevel,
    MultilevelFit,
    MultilevelSummary,
    Variances,
    fit_multilevel,
    multilevel_scores,
    predict_multilevel,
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
from jlogit.regression._predict_interval import ProbabilityIntervals, predict_interval
from jlogit.regression._profile import ProfileIntervals, profile_intervals
from jlogit.regression._reference import with_reference_class, without_reference_class
from jlogit.regression._result import Fit
from jlogit.regression._routes import stays_on_host
from jlogit.regression._summary import summary, wald
from jlogit.regression._table import (
    DROPPED,
    NOT_IDENTIFIED,
    ONE_CLUSTER,
    ONE_ROW,
    SEPARATED,
    MarginalEffects,
    Summary,
    as_html,
    as_text,
    cell,
)

__all__ = [
    "ConditionalFit",
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "GroupEffects",
    "GroupTerm",
    "HypothesisTest",
    "Influence",
    "Logistic",
    "MarginalEffects",
    "Multilevel",
    "MultilevelFit",
    "MultilevelSummary",
    "ProbabilityIntervals",
    "ProfileIntervals",
    "Sparse",
    "Status",
    "Summary",
    "Variances",
    "as_sparse",
    "cross_validate",
    "fit",
    "fit_batches",
    "fit_conditional",
    "fit_multilevel",
    "fit_path",
    "influence",
    "likelihood_ratio_test",
    "log_likelihood",
    "multilevel_scores",
    "objective",
    "predict",
    "predict_conditional",
    "predict_interval",
    "predict_log_proba",
    "predict_multilevel",
    "predict_proba",
    "profile_intervals",
    "scores",
    "summary",
    "wald_test",
    "with_reference_class",
    "without_reference_class",
]
