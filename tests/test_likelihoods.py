import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jlogit.likelihoods import bernoulli_log_prob, categorical_log_prob

SCORES = np.array([-2.0, 0.0, 0.5, 3.0], np.float32)


@pytest.mark.parametrize("y", [[0, 1, 1, 0], [False, True, True, False], [-1, 1, 1, -1]])
def test_label_codings_agree_with_scipy(y):
    right = stats.bernoulli.logpmf([0, 1, 1, 0], special.expit(SCORES))
    assert_allclose(bernoulli_log_prob(SCORES, y), right, rtol=1e-5)
    assert_allclose(jax.vmap(bernoulli_log_prob)(SCORES, np.array(y)), right, rtol=1e-5)


def test_slope_in_a_proportion_is_the_log_odds():
    slopes = jax.vmap(jax.grad(bernoulli_log_prob, 1))(SCORES, jnp.array([0, 0.3, 1, 0.5]))
    assert_allclose(slopes, SCORES, atol=1e-6)


@pytest.mark.parametrize(
    ("scores", "y", "message"),
    [
        (SCORES, [0, 1, 2, 1], r"y\[2\] is 2"),
        (SCORES, [0, 1, -1, 1], "mixes -1 with 0"),
        (SCORES, [0, 1, np.nan, 1], r"y\[2\] is nan"),
        (SCORES, [0, 1, 2**32, 1], "bad label"),
        (SCORES, np.zeros((4, 1)), "one label per example"),
        (SCORES, ["no", "yes", "no", "no"], "encode it"),
        ([0.0, np.nan], [0, 1], r"scores\[1\] is nan"),
    ],
)
def test_bad_binary_input_names_the_cause(scores, y, message):
    with pytest.raises(ValueError, match=message):
        bernoulli_log_prob(scores, y)


def test_a_traced_bad_label_spoils_only_its_example():
    assert_array_equal(
        np.isnan(jax.jit(bernoulli_log_prob)(SCORES, np.array([0, 2, 1, 1]))), [0, 1, 0, 0]
    )
    got = jax.jit(categorical_log_prob)(jnp.zeros((4, 3)), jnp.array([0, 3, -1, 1.5]))
    assert_array_equal(np.isnan(got), [0, 1, 1, 1])


@pytest.mark.parametrize(
    "scores", [[0, 0, 0], [1, -2, 0.5], [40, 0, -5], [0, 60, 60], [1e6, 1e6 + 1, 0]]
)
def test_categorical_derivatives_keep_their_relative_accuracy(scores):
    s = np.array(scores, np.float32)
    p = special.softmax(s.astype(float))
    others = np.array([np.delete(p, k).sum() for k in range(3)])
    hessian = np.where(np.eye(3), -p * others, np.outer(p, p))
    value = np.log1p(-others[0]) if p[0] > 0.5 else np.log(p[0])
    assert_allclose(categorical_log_prob(s, 0), value, rtol=1e-5)
    assert_allclose(jax.grad(categorical_log_prob)(s, 0), [others[0], *-p[1:]], rtol=1e-5)
    assert_allclose(jax.hessian(categorical_log_prob)(s, 0), hessian, rtol=1e-5, atol=1e-36)


@pytest.mark.parametrize(
    ("scores", "value", "gradient"),
    [
        ([np.inf, 0, 1], 0, [0, 0, 0]),
        ([0, np.inf, 1], -np.inf, [1, -1, 0]),
        ([0, -np.inf, 0], -np.log(2), [0.5, 0, -0.5]),
        ([-np.inf, 0, 0], -np.inf, [1, -0.5, -0.5]),
    ],
)
def test_categorical_at_infinity(scores, value, gradient):
    s = jnp.array(scores)
    assert_allclose(categorical_log_prob(s, 0), value, rtol=1e-6)
    assert_allclose(jax.grad(categorical_log_prob)(s, 0), gradient, rtol=1e-6)
    assert np.isfinite(jax.hessian(categorical_log_prob)(s, 0)).all()


@pytest.mark.parametrize(
    ("scores", "y", "message"),
    [
        (np.zeros((2, 3)), [0, 3], "integers 0 to 2"),
        (np.zeros((2, 3)), np.eye(3)[:2], "one class index per example"),
        (np.full((1, 3), -np.inf), [0], "all scores"),
    ],
)
def test_bad_categorical_input_names_the_cause(scores, y, message):
    with pytest.raises(ValueError, match=message):
        categorical_log_prob(scores, y)


def test_categorical_where_the_compiler_repeats_the_scores_with_other_rounding():
    @jax.jit
    def log_probs(s, flag):
        return categorical_log_prob(
            jnp.tile(jnp.where(flag, s - s.mean(), 0), (3, 1)), np.arange(3)
        )

    with jax.enable_x64():
        for s in np.random.default_rng(0).normal(7, size=(20, 3)):
            assert_allclose(log_probs(s, True), special.log_softmax(s), rtol=1e-12)


def test_half_precision_is_computed_in_float32():
    half = jnp.asarray(SCORES, jnp.bfloat16)
    assert_array_equal(bernoulli_log_prob(half, 1), bernoulli_log_prob(SCORES, 1), strict=True)
