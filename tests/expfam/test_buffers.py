"""A caller may overwrite its NumPy arrays as soon as a call has returned."""

import jax
import numpy as np
import pytest

import jlogit
from jlogit import crf, expfam, metrics
from jlogit._matrix import aligned_empty
from jlogit.expfam import bregman, kernels

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, Y, PAIRS = RNG.normal(size=(32, 2)), np.arange(32) % 2, RNG.normal(size=(2, 2))
# Long enough for JAX to return before it has computed.
MANY = RNG.random(1 << 20)


def normal(held):
    distributions = pytest.importorskip("numpyro.distributions")
    return distributions.Normal(held(X[0]), held([1, 2]))


def model(held):
    return jlogit.Logistic(held(PAIRS), held([0, 1]))


CALLS = {
    "fit": lambda held: expfam.fit(expfam.Gaussian(), held(X), held(Y), priors=held([0.5, 0.5])),
    "member": lambda held: expfam.member(normal(held)),
    "weighted_sample": lambda held: expfam.weighted_sample(held(X)),
    "from_crf": lambda held: expfam.from_crf(model(held), held(PAIRS), held(X), end=held([1, 2])),
    "from_chain": lambda held: expfam.from_chain(crf.Chain(held(X[None]), held(PAIRS))),
    "hmm_to_chain": lambda held: expfam.hmm_to_chain(
        held([1, 0]), np.eye(2), held(X), mask=held(Y)
    ),
    "shift_priors": lambda held: expfam.shift_priors(model(held), held([1, 1]), held([1, 2])),
    "kernel": lambda held: kernels.fit(kernels.RBF(held([1, 2])), held(X), held(Y)),
    "nystrom": lambda held: kernels.nystrom(KEY, kernels.RBF(held([1, 2])), held(X), 4),
    "average": lambda held: bregman.average(held(MANY), weights=held(MANY)),
    "marginals": lambda held: crf.marginals(crf.Chain(held(MANY.reshape(-1, 32, 2)), held(PAIRS))),
    "constrain": lambda held: crf.constrain(
        crf.Chain(held(X), held(PAIRS), mask=held(Y)), crf.allowed_transitions(["B", "I"])
    ),
    "logistic_loss": lambda held: metrics.logistic_loss(held(MANY)),
    "log_loss": lambda held: metrics.log_loss(held(MANY), held(MANY)),
    "calibration": lambda held: metrics.calibration_curve(
        held(MANY), held(MANY), sample_weight=held(MANY)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_overwriting_the_arguments_leaves_the_result(name):
    buffers = []

    def held(values):
        # JAX adopts such a buffer without copying it.
        buffers.append(aligned_empty(np.shape(values), np.dtype(np.float32)))
        buffers[-1][...] = values
        return buffers[-1]

    right = jax.tree.map(np.array, CALLS[name](held))
    found = CALLS[name](held)
    for buffer in buffers[::-1]:
        buffer[...] = np.nan
    jax.tree.map(np.testing.assert_array_equal, found, right)
