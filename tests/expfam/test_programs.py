"""Calls of nearly one shape share their programs, and padding changes neither values nor draws."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jlogit
from jlogit import crf, expfam
from jlogit._core import buckets
from jlogit.expfam import bregman, kernels

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
Y = np.arange(64) % 2
X = np.float32(RNG.normal(size=(64, 2)) + 3 * Y[:, None])
COUNTS = np.float32(RNG.multinomial(9, np.array([[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]])[Y]))
MODEL, PAIRS = jlogit.Logistic(np.float32([0.5, -0.4]), np.float32(0.1)), np.float32(np.eye(2))
NAIVE, RBF = expfam.Gaussian("diagonal"), kernels.RBF(2.0)
pytestmark = pytest.mark.filterwarnings("ignore:EM did not converge")


def classifier(x, y):
    joint = expfam.fit(NAIVE, x, y)
    found = expfam.predict_proba(joint, x), expfam.log_prob(joint, x, y), expfam.features(joint, x)
    return found, expfam.sample(KEY, joint, len(x))


def counts(x, y):
    rows = sparse.csr_array(COUNTS[: len(x)])
    return expfam.predict(expfam.fit(expfam.Multinomial(9), rows, y), rows)


def mixture(x, y):
    return expfam.fit_mixture(KEY, NAIVE, x, num_classes=2, max_steps=1).history


def hmm(x, y):
    # The batch and the length both vary.
    shape = (5 + len(x) % 2, len(x) // 7)
    x, y = (np.asarray(v)[: np.prod(shape)].reshape(*shape, *v.shape[1:]) for v in (x, y))
    model = expfam.fit_hmm(NAIVE, x, y, num_states=2, transition_smoothing=1)
    em = expfam.fit_hmm_em(KEY, NAIVE, x, num_states=2, max_steps=1)
    draws = expfam.sample_sequences(KEY, model, shape[1], 4)
    return em.history, em.model.transition_probs, expfam.to_chain(model, x).emissions, draws


def tilt(x, y):
    joint = expfam.from_logistic(MODEL, x)
    shift = expfam.fit_prior_shift(MODEL, x, [1, 1]).class_priors
    return joint.means, expfam.log_prob(joint, x), expfam.sample(KEY, joint, len(x)), shift


def chains(x, y):
    joint = expfam.from_chain(crf.Chain(np.asarray(x)[:, None], PAIRS), np.asarray(y))
    return joint.log_prob(np.asarray(y)[:, None]), joint.sample(KEY, len(x))


def kernel(x, y):
    features = kernels.nystrom(KEY, RBF, x, 5)
    probs = kernels.predict_proba(kernels.fit(RBF, x, y).model, x)
    return probs, features(x), kernels.gram(RBF, x), bregman.information(bregman.squared_norm, x)


@pytest.mark.parametrize(
    "call",
    [classifier, counts, mixture, hmm, tilt, chains, pytest.param(kernel, marks=pytest.mark.slow)],
)
def test_new_sizes_compile_nothing_and_give_the_unpadded_results(call, compilations, monkeypatch):
    call(X[:37], Y[:37])
    with compilations() as events:
        call(*jax.device_put((X[:50], np.int32(Y[:50]))))
        found = call(X[:43], Y[:43])
    assert not events
    monkeypatch.setattr(buckets, "bucket", lambda size, width=1: size)
    right = call(X[:43], Y[:43])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, right)


def test_float64_rows_share_programs_and_start_em_as_float32_rows_do(compilations):
    for call in classifier, mixture:
        call(np.float64(X[:37]), Y[:37])
        with compilations() as events:
            found = call(np.float64(X[:43]), Y[:43])
        assert not events
        right = call(X[:43], Y[:43])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, right)
