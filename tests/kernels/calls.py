"""A small call of each function, for the table of transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from jlogit import Logistic, expfam
from jlogit.expfam import bregman, kernels

Y, NEW, KERNEL = np.arange(12) % 2, np.array([[0.3, -0.2], [1.0, 0.5]]), kernels.RBF(0.8)


def fourier(x):
    return kernels.FourierTransform(expfam.member(expfam.Poisson(), x[0]))


CALLS = {
    "expfam.kernels.gram": lambda x: kernels.gram(fourier(x), x),
    "expfam.kernels.fit": lambda x: kernels.predict_proba(kernels.fit(KERNEL, x, Y).model, NEW),
    "expfam.kernels.nystrom": lambda x: kernels.nystrom(jax.random.key(0), KERNEL, x, 1)(NEW),
    "expfam.kernels.random_fourier": lambda x: kernels.random_fourier(
        jax.random.key(0), kernels.RBF(jnp.exp(x[0])), x, 4
    )(x)[:, 0],
    "expfam.bregman.divergence": lambda x: bregman.divergence(
        bregman.negative_entropy, jnp.exp(x), jnp.exp(x[0])
    ),
    "expfam.fit_prior_shift": lambda x: (
        expfam.fit_prior_shift(Logistic(np.array([2.0, -1.0]), 0.2), x, [1, 2]).class_priors
    ),
}
UNDIFFERENTIABLE = set()
