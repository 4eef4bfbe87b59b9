"""Logistic regression, linear-chain CRFs and sequential Bayesian learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jlogit import crf, datasets, likelihoods, links, metrics
from jlogit.regression import (
    ConvergenceWarning,
    CrossValidation,
    Fit,
    Logistic,
    MarginalEffects,
    Sparse,
    Status,
    Summary,
    as_sparse,
    cross_validate,
    fit,
    fit_batches,
    fit_path,
    log_likelihood,
    objective,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
    summary,
    with_reference_class,
    without_reference_class,
)
from jlogit.storage import load, save

if TYPE_CHECKING:
    from jlogit import bayes, expfam, online, plot, sharding, tagger

__version__ = "0.2.0"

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
    "bayes",
    "crf",
    "cross_validate",
    "datasets",
    "expfam",
    "fit",
    "fit_batches",
    "fit_path",
    "likelihoods",
    "links",
    "load",
    "log_likelihood",
    "metrics",
    "objective",
    "online",
    "plot",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "save",
    "scores",
    "sharding",
    "summary",
    "tagger",
    "with_reference_class",
    "without_reference_class",
]


def __getattr__(name: str) -> Any:
    """Load the larger parts on first use, which keeps `import jlogit` quick."""
    # Interfaces to other libraries load those libraries, so `import *` leaves them out.
    if name in __all__ or name in ("numpyro", "sklearn"):
        return importlib.import_module(f"jlogit.{name}")
    raise AttributeError(f"module 'jlogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
