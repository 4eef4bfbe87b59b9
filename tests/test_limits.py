"""Requests that would exhaust memory. The inputs are views or shapes, so none takes any."""

import jax
import numpy as np
import pytest

import jlogit
from jlogit import bayes, crf, expfam, online
from jlogit._core import buckets
from jlogit.expfam import kernels

KEY, MILLION = jax.random.key(0), 10**6
WIDE, TALL, SMALL = (4, MILLION), (MILLION, 2), (4, 2)


def labels(x):
    return np.arange(len(x)) % 2


def wide_prior():
    return bayes.normal_prior(MILLION, covariance="diagonal")


@pytest.mark.parametrize(
    ("shape", "call", "alternative"),
    [
        (WIDE, lambda x: jlogit.fit(x, labels(x), solver="newton"), "solver='cg'"),
        (WIDE, lambda x: jlogit.fit(x, labels(x), firth=True), "use l2"),
        (WIDE, lambda x: jlogit.fit(x, labels(x), num_classes=10**4), "merge rare classes"),
        (TALL, lambda x: jlogit.fit(x, labels(x), num_classes=MILLION), "fit_batches"),
        (WIDE, lambda x: jlogit.fit_path(x, labels(x), l2=np.ones(10**5)), "fewer penalties"),
        (WIDE, lambda x: bayes.normal_prior(MILLION), "diagonal"),
        (WIDE, lambda x: bayes.sample(KEY, wide_prior(), MILLION), "in a loop"),
        (WIDE, lambda x: expfam.fit(expfam.Gaussian(), x, labels(x), num_classes=2), "diagonal"),
        (TALL, lambda x: kernels.fit(kernels.RBF(), x, labels(x), l2=1.0), "nystrom"),
        (SMALL, lambda x: online.replay(capacity=10**10), r"2,147,483,647"),
        (SMALL, lambda x: crf.top_k(crf.Chain(x, x[:2]), 10**9), "crf.sample"),
        ((64, 2000, 50), lambda x: crf.top_k(crf.Chain(x, x[0, :50]), 10**4), "split the batch"),
        ((8, 2000, 2000), lambda x: crf.pair_marginals(crf.Chain(x, x[0])), "split the batch"),
    ],
)
def test_the_refusal_names_an_alternative(shape, call, alternative):
    with pytest.raises(ValueError, match=alternative):
        jax.eval_shape(call, jax.ShapeDtypeStruct(shape, np.float32))


def test_a_billion_groups_are_refused():
    with pytest.raises(ValueError, match="number the groups"):
        bayes.hierarchical(KEY, np.eye(2), [0, 1], [0, 1], num_groups=10**9)


def test_padding_adds_few_rows_to_a_very_wide_table():
    assert buckets.bucket(6, MILLION) == 6
