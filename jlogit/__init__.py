"""Logistic regression, linear-chain CRFs and sequential Bayesian learning in JAX."""

from jlogit import bayes, crf, datasets, likelihoods, links, online
from jlogit.regression import (
    ConvergenceWarning,
    Fit,
    Logistic,
    Status,
    fit,
    log_likelihood,
    objective,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
)

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Logistic",
    "Status",
    "bayes",
    "crf",
    "datasets",
    "fit",
    "likelihoods",
    "links",
    "log_likelihood",
    "objective",
    "online",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
]
