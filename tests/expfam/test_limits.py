"""Requests that would exhaust memory are refused, with the alternative."""

import jax
import numpy as np
import pytest

from jlogit import crf, expfam
from jlogit.expfam import kernels

WIDE, NARROW, Y = np.zeros((2, 10**6), np.float32), np.zeros((2, 1)), [0, 1]
KEY, TALL = jax.random.key(0), np.zeros((10**6, 1), np.float32)
COUNTS = expfam.Joint(expfam.Poisson(), np.ones((2, 1000)), np.zeros(2), 1000, 2)
HMM = expfam.HMM(np.eye(2)[0], np.eye(2), COUNTS)
CHAINS = expfam.ChainJoint(crf.Chain(np.zeros((2, 50, 40)), np.eye(40)), np.zeros(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: expfam.fit(expfam.Gaussian(), WIDE, Y), "covariance='diagonal'"),
        (lambda: expfam.Gaussian().log_base(WIDE), "covariance='diagonal'"),
        (lambda: expfam.Gaussian("per_class").statistic(WIDE), "covariance='diagonal'"),
        (lambda: expfam.fit(expfam.Categorical(10**6), WIDE, Y), "hash the categories"),
        (lambda: expfam.fit(expfam.Poisson(), WIDE, Y, num_classes=10**6), "fewer classes"),
        (lambda: expfam.fit_hmm(expfam.Poisson(), NARROW, Y, num_states=10**6), "merge states"),
        (
            lambda: expfam.fit_hmm_em(
                jax.random.key(0), expfam.Poisson(), NARROW, num_states=10**6
            ),
            "merge states",
        ),
        (lambda: expfam.sample(KEY, COUNTS, 10**10), "in a loop"),
        (lambda: expfam.sample(KEY, COUNTS, (10**30, 2)), "in a loop"),
        (lambda: expfam.sample(KEY, COUNTS, 10**7), "in a loop"),
        (lambda: expfam.sample(KEY, COUNTS, 2.5), "number of draws"),
        (lambda: expfam.sample_sequences(KEY, HMM, 10**10), "in a loop"),
        (lambda: expfam.sample_sequences(KEY, HMM, 1000, 10**4), "in a loop"),
        (lambda: CHAINS.sample(KEY, 10**6), "in a loop"),
        (lambda: expfam.fit(expfam.Poisson(), NARROW, Y, num_classes=10**9), "fewer classes"),
        (
            lambda: expfam.fit_mixture(KEY, expfam.Poisson(), TALL, num_classes=10**4),
            "lower num_classes",
        ),
        (
            lambda: expfam.fit_hmm_em(KEY, expfam.Poisson(), TALL, num_states=10**4),
            "lower num_states",
        ),
        (lambda: kernels.random_fourier(KEY, kernels.RBF(), NARROW, 10**9), "lower num_features"),
    ],
)
def test_refusal(call, message):
    with pytest.raises(ValueError, match=message):
        call()
