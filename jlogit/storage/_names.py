"""The names under which types and links are stored.

These names, and the types' field names, are the file format. Never change or remove one: if a class
moves or is renamed, point its old name at it. A new field needs a default that gives the old
behaviour. A new type needs a line here and a sample in tests/storage/samples.py.
"""

from jlogit import bayes, crf, links, metrics, online, regression
from jlogit.expfam import _prior_shift, kernels
from jlogit.online import _svi

LINKS: dict[str, links.Link] = {
    "logit": links.logit,
    "probit": links.probit,
    "cloglog": links.cloglog,
    "cauchit": links.cauchit,
}

RECORDS: dict[str, type] = {
    "Logistic": regression.Logistic,
    "Fit": regression.Fit,
    "CrossValidation": regression.CrossValidation,
    "Summary": regression.Summary,
    "MarginalEffects": regression.MarginalEffects,
    "metrics.Calibration": metrics.Calibration,
    "crf.Chain": crf.Chain,
    "crf.Constraints": crf.Constraints,
    "bayes.Belief": bayes.Belief,
    "bayes.Approximation": bayes.Approximation,
    "online.Info": online.Info,
    "online.SVI": _svi.SVI,
    "online.SVIState": _svi.SVIState,
    "expfam.PriorShift": _prior_shift.PriorShift,
    "expfam.kernels.RBF": kernels.RBF,
    "expfam.kernels.Similarities": kernels.Similarities,
    "expfam.kernels.Nystrom": kernels.Nystrom,
    "expfam.kernels.RandomFourier": kernels.RandomFourier,
    "expfam.kernels.KernelLogistic": kernels.KernelLogistic,
    "expfam.kernels.KernelFit": kernels.KernelFit,
}
