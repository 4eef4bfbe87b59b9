"""Likelihoods: how a row's label depends on its scores.

Pass one to a fit or a prior as ``likelihood=``. The options ``link=`` and ``num_classes=`` are
shorthand for `Bernoulli` and `Categorical`.
"""

from jlogit.likelihoods._base import Curvature, Likelihood, SeveralScores, Site
from jlogit.likelihoods._bernoulli import Bernoulli
from jlogit.likelihoods._categorical import Categorical
from jlogit.likelihoods._custom import from_log_prob
from jlogit.likelihoods._examples import bernoulli_log_prob, categorical_log_prob
from jlogit.likelihoods._one_score import OneScore
from jlogit.likelihoods._ordinal import Ordinal
from jlogit.likelihoods._shorthand import require, resolve

__all__ = [
    "Bernoulli",
    "Categorical",
    "Likelihood",
    "Ordinal",
    "bernoulli_log_prob",
    "categorical_log_prob",
    "from_log_prob",
]
