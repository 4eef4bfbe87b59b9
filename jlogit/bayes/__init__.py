"""Bayesian logistic regression: priors, Gaussian and sampled posteriors, and their predictions."""

from jlogit._gaussian import Belief
from jlogit.bayes._arviz import to_arviz
from jlogit.bayes._draws import Chains, Draws
from jlogit.bayes._model import hierarchical_model, numpyro_model
from jlogit.bayes._normal import normal_prior
from jlogit.bayes._nuts import hierarchical, nuts
from jlogit.bayes._predict import (
    credible_interval,
    log_likelihood,
    predict_log_proba,
    predict_proba,
    sample,
    uncertainty,
)
from jlogit.bayes._priors import ShrinkagePrior, horseshoe_prior, laplace_prior, student_t_prior
from jlogit.bayes._rows import check_table_size
from jlogit.bayes._select import select_batch
from jlogit.bayes._summaries import Uncertainty
from jlogit.bayes._svi import Approximation, approximate, laplace, svi

__all__ = [
    "Approximation",
    "Belief",
    "Chains",
    "Draws",
    "ShrinkagePrior",
    "Uncertainty",
    "credible_interval",
    "hierarchical",
    "hierarchical_model",
    "horseshoe_prior",
    "laplace",
    "laplace_prior",
    "log_likelihood",
    "normal_prior",
    "numpyro_model",
    "nuts",
    "predict_log_proba",
    "predict_proba",
    "sample",
    "select_batch",
    "student_t_prior",
    "svi",
    "to_arviz",
    "uncertainty",
]
