"""Binary regression with normal group effects, fitted by Laplace's approximation."""

from jlogit.regression._multilevel.fit import fit_multilevel
from jlogit.regression._multilevel.model import GroupEffects, Multilevel
from jlogit.regression._multilevel.predict import multilevel_scores, predict_multilevel
from jlogit.regression._multilevel.result import MultilevelFit, MultilevelSummary
from jlogit.regression._multilevel.terms import GroupTerm
from jlogit.regression._multilevel.variances import Variances

__all__ = [
    "GroupEffects",
    "GroupTerm",
    "Multilevel",
    "MultilevelFit",
    "MultilevelSummary",
    "Variances",
    "fit_multilevel",
    "multilevel_scores",
    "predict_multilevel",
]
