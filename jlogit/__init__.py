"""Logistic regression, linear-chain CRFs and sequential Bayesian learning in JAX."""

from jlogit import bayes, crf, datasets, likelihoods, links, metrics, online
from jlogit.regression import (
    ConvergenceWarning,
    Fit,
    Logistic,
    MarginalEffects,
    Status,
    Summary,
    fit,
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

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Logistic",
    "MarginalEffects",
    "Status",
    "Summary",
    "bayes",
    "crf",
    "datasets",
    "fit",
    "likelihoods",
    "links",
    "log_likelihood",
    "metrics",
    "objective",
    "online",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
    "summary",
    "with_reference_class",
    "without_reference_class",
]
