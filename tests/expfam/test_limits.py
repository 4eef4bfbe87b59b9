"""Requests that would exhaust memory are refused, with the alternative."""

import jax
import numpy as np
import pytest

from jlogit import expfam

WIDE, NARROW, Y = np.zeros((2, 10**6), np.float32), np.zeros((2, 1)), [0, 1]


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
    ],
)
def test_refusal(call, message):
    with pytest.raises(ValueError, match=message):
        call()
