"""The names under which types and links are stored.

These names are part of the format, so never change or remove one. A type is found by following its
name from `jlogit`; if it moves or is renamed, give its new place in `_ELSEWHERE`. A package is
imported only when one of its types is read. A new type needs its name here and a sample in
tests/storage/samples.py.
"""

import functools
import importlib
import sys

from jlogit import links

LINKS: dict[str, links.Link] = {
    "logit": links.logit,
    "probit": links.probit,
    "cloglog": links.cloglog,
    "cauchit": links.cauchit,
}

_BY_PACKAGE = {
    "": """
        Logistic Fit CrossValidation Summary MarginalEffects
        ConditionalFit HypothesisTest ProfileIntervals ProbabilityIntervals Influence
        Multilevel GroupEffects MultilevelFit MultilevelSummary Variances
    """,
    "likelihoods.": "Bernoulli Categorical Ordinal",
    "metrics.": "Calibration",
    "crf.": "Chain Constraints Segments Segmentation",
    "tagger.": "Tagger Fit ChunkScores",
    "bayes.": "Belief ShrinkagePrior Approximation Draws Chains Uncertainty",
    "online.": """
        Info Bounds ADF ADFState GradientDescent DescentState SVI SVIState Replay ReplayState
        SMC SMCState Cloud Mixture Guarded Filters MixtureState Rows
        Columns NumPyroSVI NumPyroSVIState
    """,
    "numpyro.": "SequentialState SequentialInfo Blank Constant",
    "formula.": "Result Coding Rows",
    "expfam.": """
        Bernoulli Categorical Exponential Gamma Gaussian Multinomial Poisson Product Tilted Points
        GaussianParams Moments GammaParams GammaMoments Member Joint Statistics HMM SequenceJoint
        ChainJoint EMFit PriorShift
    """,
    "expfam.kernels.": """
        RBF LaplaceTransform FourierTransform Similarities Nystrom RandomFourier KernelLogistic
        KernelFit
    """,
}
RECORDS = tuple(prefix + name for prefix, names in _BY_PACKAGE.items() for name in names.split())

# What a pickle names, though a file holds it in another way or not at all.
PICKLED_ONLY = (
    *("Status", "Sparse", "Sparse.Layout", "Sparse.Stacked", "Sparse.Bucket", "Sparse.Triplets"),
    *("ConvergenceWarning", "likelihoods.Custom"),
)

_ELSEWHERE = {
    "formula.Coding": "formula._coding.Coding",
    "formula.Rows": "formula._reading.Rows",
    "online.Rows": "_data.Rows",
    "online.Columns": "online._diagonal.Columns",
    "likelihoods.Custom": "likelihoods._custom.Custom",
    "Sparse.Layout": "_matrix.layout.Layout",
    "Sparse.Stacked": "_matrix.layout.Stacked",
    "Sparse.Bucket": "_matrix.layout.Bucket",
    "Sparse.Triplets": "_matrix.sparse.Triplets",
}

# Each type's module, and its name there.
_PLACES = {
    name: f"jlogit.{_ELSEWHERE.get(name, name)}".rsplit(".", 1) for name in RECORDS + PICKLED_ONLY
}


def type_named(name: str) -> type:
    module, attribute = _PLACES[name]
    return getattr(importlib.import_module(module), attribute)


@functools.lru_cache(maxsize=256)
def name_of(cls: type) -> str | None:
    """The name of exactly this type, if it has one."""
    # Whoever holds a type has imported its package, so the others need not be searched.
    for name, (module, attribute) in _PLACES.items():
        if getattr(sys.modules.get(module), attribute, None) is cls:
            return name
    return None
