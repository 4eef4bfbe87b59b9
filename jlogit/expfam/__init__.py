"""Exponential families: generative classifiers and HMMs, and the logistic models they imply."""

from jlogit.expfam import bregman, kernels
from jlogit.expfam._categorical import Categorical
from jlogit.expfam._convert import features, from_logistic, to_logistic, weighted_sample
from jlogit.expfam._counts import Bernoulli, Multinomial, Poisson
from jlogit.expfam._em import EMFit
from jlogit.expfam._family import Family
from jlogit.expfam._fit import Statistics, estimate, fit, marked, merge, statistics
from jlogit.expfam._gaussian import SINGULAR_ROUNDINGS, Gaussian
from jlogit.expfam._hmm import HMM, SequenceJoint, hmm_to_chain, sample_sequences, to_chain
from jlogit.expfam._hmm_fit import fit_hmm, fit_hmm_em
from jlogit.expfam._inputs import checked_priors, logarithms
from jlogit.expfam._joint import Joint, Member
from jlogit.expfam._members import member, mixture
from jlogit.expfam._mixture import fit_mixture
from jlogit.expfam._moments import Moments
from jlogit.expfam._normal import GaussianParams
from jlogit.expfam._positive import Exponential, Gamma, GammaMoments, GammaParams
from jlogit.expfam._predict import kl, log_prob, predict, predict_log_proba, predict_proba, sample
from jlogit.expfam._prior_shift import PriorShift, fit_prior_shift, shift_priors
from jlogit.expfam._product import Product
from jlogit.expfam._structured import ChainJoint, from_chain, from_crf
from jlogit.expfam._tilted import Points, Tilted

__all__ = [
    "HMM",
    "Bernoulli",
    "Categorical",
    "ChainJoint",
    "EMFit",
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
    "SequenceJoint",
    "Statistics",
    "bregman",
    "estimate",
    "features",
    "fit",
    "fit_hmm",
    "fit_hmm_em",
    "fit_mixture",
    "fit_prior_shift",
    "from_chain",
    "from_crf",
    "from_logistic",
    "hmm_to_chain",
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
    "sample_sequences",
    "shift_priors",
    "statistics",
    "to_chain",
    "to_logistic",
    "weighted_sample",
]
