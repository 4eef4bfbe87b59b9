"""Bayesian logistic regression with Gaussian beliefs."""

from jlogit.bayes._belief import Belief, normal_prior
from jlogit.bayes._model import numpyro_model
from jlogit.bayes._predict import predict_proba, sample
from jlogit.bayes._priors import ShrinkagePrior, laplace_prior, student_t_prior
from jlogit.bayes._svi import Approximation, laplace, svi

__all__ = [
    "Approximation",
    "Belief",
    "ShrinkagePrior",
    "laplace",
    "laplace_prior",
    "normal_prior",
    "numpyro_model",
    "predict_proba",
    "sample",
    "student_t_prior",
    "svi",
]
