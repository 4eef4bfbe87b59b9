"""Exponential families: generative classifiers and HMMs, and the logistic models they imply."""

from jlogit.expfam import bregman, kernels
from jlogit.expfam._categorical import Categorical
from jlogit.expfam._convert import features, from_logistic, to_logistic, weighted_sample
from jlogit.expfam._counts import Bernoulli, Multinomial, Poisson
from jlogit.expfam._family import Family
from jlogit.expfam._fit import Statistics, estimate, fit, merge, statistics
from jlogit.expfam._gaussian import Gaussian
from jlogit.expfam._joint import Joint, Member
from jlogit.expfam._members import member, mixture
from jlogit.expfam._positive import Exponential, Gamma
from jlogit.expfam._predict import kl, log_prob, predict, predict_log_proba, predict_proba, sample
from jlogit.expfam._prior_shift import PriorShift, fit_prior_shift, shift_priors
from jlogit.expfam._product import Product

__all__ = [
    "Bernoulli",
    "Categorical",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "Joint",
    "Member",
    "Multinomial",
    "Poisson",
    "PriorShift",
    "Product",
    "Statistics",
    "bregman",
    "estimate",
    "features",
    "fit",
    "fit_prior_shift",
    "from_logistic",
    "kernels",
    "kl",
    "log_prob",
    "member",
    "merge",
    "mixture",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "sample",
    "shift_priors",
    "statistics",
    "to_logistic",
    "weighted_sample",
]
