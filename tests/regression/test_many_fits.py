"""A `vmap` of dense fits runs in groups, which must show in nothing but time and memory."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jlogit
from jlogit import Status, likelihoods
from tests.cases import gaussian, newton

X, Y = gaussian(3000)
X = X.astype(np.float32)
# A prime number of members, so that the last group overlaps the one before.
WEIGHTS = np.random.default_rng(0).poisson(1, (199, len(X))).astype(np.float32)


def test_each_member_has_its_own_fit_and_status_in_little_memory():
    weights = WEIGHTS.copy()
    weights[40, 0] = -1
    weights[41] = (X[:, 0] > 0) == Y
    fit = jax.jit(jax.vmap(lambda weight: jlogit.fit(X, Y, sample_weight=weight)))
    program = fit.lower(weights).compile()
    assert program.memory_analysis().temp_size_in_bytes < len(weights) * X.nbytes

    fits, statuses = program(weights), np.full(len(weights), Status.CONVERGED)
    statuses[40:42] = Status.INVALID_INPUT, Status.SEPARATED
    assert_array_equal(fits.status, statuses)
    good = statuses == Status.CONVERGED
    right = [newton(X, Y, weight=weight)[0] for weight in weights[good]]
    assert_allclose(np.asarray(fits.model.coef)[good], right, rtol=1e-4)


def test_gradients_pass_through_the_groups():
    weights, l2 = WEIGHTS[:23], np.linspace(1, 50, 23)

    def slope(l2, weight):
        return jlogit.fit(X, Y, l2=l2, sample_weight=weight).model.coef[0]

    got = jax.jit(jax.grad(lambda l2: jax.vmap(slope)(l2, weights).sum()))(l2)
    right = [
        (newton(X, Y, strength + 0.01, weight)[0] - newton(X, Y, strength - 0.01, weight)[0])[0]
        for strength, weight in zip(l2, weights, strict=True)
    ]
    assert_allclose(got, np.array(right) / 0.02, rtol=1e-3)


def test_a_likelihood_may_close_over_the_mapped_value():
    x, y, precisions = X[:50, :1], X[:50, 1], np.float32([0.5, 2])

    def slope(precision):
        normal = likelihoods.from_log_prob(lambda score, y: -precision / 2 * (score - y) ** 2)
        return jlogit.fit(x, y, likelihood=normal, l2=10.0, fit_intercept=False).model.coef[0]

    right = x[:, 0] @ y / ((x**2).sum() + 10 / precisions)
    assert_allclose(jax.vmap(slope)(precisions), right, rtol=1e-4)
