"""Logistic regression, linear-chain CRFs and sequential Bayesian learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jlogit import crf, datasets, likelihoods, links, metrics
from jlogit.regression import (
    ConditionalFit,
    ConvergenceWarning,
    CrossValidation,
    Fit,
    GroupEffects,
    GroupTerm,
    HypothesisTest,
    Influence,
    Logistic,
    MarginalEffects,
    Multilevel,
    MultilevelFit,
    MultilevelSummary,
    ProbabilityIntervals,
    ProfileIntervals,
    Sparse,
    Status,
    Summary,
    Variances,
    as_sparse,
    cross_validate,
    fit,
    fit_batches,
    fit_conditional,
    fit_multilevel,
    fit_path,
    influence,
    likelihood_ratio_test,
    log_likelihood,
    multilevel_scores,
    objective,
    predict,
    predict_conditional,
    predict_interval,
    predict_log_proba,
    predict_multilevel,
    predict_proba,
    profile_intervals,
    scores,
    summary,
    wald_test,
    with_reference_class,
    without_reference_class,
)
from jlogit.storage import load, save

if TYPE_CHECKING:
    from jlogit import bayes, expfam, online, plot, sharding, tagger

__version__ = "0.2.0"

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
    "bayes",
    "crf",
    "cross_validate",
    "datasets",
    "expfam",
    "fit",
    "fit_batches",
    "fit_conditional",
    "fit_multilevel",
    "fit_path",
    "influence",
    "likelihood_ratio_test",
    "likelihoods",
    "links",
    "load",
    "log_likelihood",
    "metrics",
    "multilevel_scores",
    "objective",
    "online",
    "plot",
    "predict",
    "predict_conditional",
    "predict_interval",
    "predict_log_proba",
    "predict_multilevel",
    "predict_proba",
    "profile_intervals",
    "save",
    "scores",
    "sharding",
    "summary",
    "tagger",
    "wald_test",
    "with_reference_class",
    "without_reference_class",
]


def __getattr__(name: str) -> Any:
    """Load the larger parts on first use, which keeps `import jlogit` quick."""
    # Interfaces to other libraries load those libraries, so `import *` leaves them out.
    if name in __all__ or name in ("formula", "numpyro", "sklearn"):
        return importlib.import_module(f"jlogit.{name}")
    raise AttributeError(f"module 'jlogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
