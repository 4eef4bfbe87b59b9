"""Kernels, their feature maps, and kernel logistic regression."""

from jlogit.expfam.kernels._features import (
    FeatureMap,
    Nystrom,
    RandomFourier,
    Similarities,
    nystrom,
    random_fourier,
)
from jlogit.expfam.kernels._kernel import RBF, Kernel, gram
from jlogit.expfam.kernels._regression import (
    KernelFit,
    KernelLogistic,
    fit,
    log_likelihood,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
)

__all__ = [
    "RBF",
    "FeatureMap",
    "Kernel",
    "KernelFit",
    "KernelLogistic",
    "Nystrom",
    "RandomFourier",
    "Similarities",
    "fit",
    "gram",
    "log_likelihood",
    "nystrom",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "random_fourier",
    "scores",
]
