"""Kernels, their feature maps, and kernel logistic regression."""

from jlogit.expfam.kernels._features import (
    MAX_LANDMARKS,
    FeatureMap,
    Nystrom,
    RandomFourier,
    Similarities,
    nystrom,
    random_fourier,
)
from jlogit.expfam.kernels._kernel import RBF, Kernel, check_entries, gram
from jlogit.expfam.kernels._regression import (
    KernelFit,
    KernelLogistic,
    fit,
    fit_with,
    log_likelihood,
    marked,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
)
from jlogit.expfam.kernels._transforms import FourierTransform, LaplaceTransform

__all__ = [
    "RBF",
    "FeatureMap",
    "FourierTransform",
    "Kernel",
    "KernelFit",
    "KernelLogistic",
    "LaplaceTransform",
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
