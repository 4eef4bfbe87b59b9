import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jlogit
from jlogit import Logistic
from tests.cases import DX, DY, gaussian

pytestmark = pytest.mark.usefixtures("either_backend")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 3))
BINARY = Logistic(RNG.normal(size=3), 0.3)
SOFTMAX = Logistic(RNG.normal(size=(3, 4)), RNG.normal(size=4))


def test_binary_calls_match_numpy():
    y, offset, weight = np.array([0, 1, 1, 0, 0.25, 1]), RNG.normal(size=6), np.arange(6)
    s = X @ BINARY.coef + 0.3 + offset
    log_likelihood = y * s - np.logaddexp(0, s)
    assert_allclose(jlogit.scores(BINARY, X, offset=offset), s, atol=1e-6)
    assert_allclose(jlogit.predict_proba(BINARY, X, offset=offset), special.expit(s), atol=1e-6)
    assert_allclose(
        jlogit.predict_log_proba(BINARY, X, offset=offset), special.log_expit(s), atol=1e-6
    )
    assert_array_equal(jlogit.predict(BINARY, X, offset=offset), s > 0)
    assert_allclose(jlogit.log_likelihood(BINARY, X, y, offset=offset), log_likelihood, atol=1e-6)
    penalty = [1, 2, 3] @ BINARY.coef**2 / 2 + 0.5 * np.abs(BINARY.coef).sum()
    got = jlogit.objective(BINARY, X, y, l2=[1, 2, 3], l1=0.5, sample_weight=weight, offset=offset)
    assert got == pytest.approx(penalty - weight @ log_likelihood, rel=1e-6)


def test_softmax_calls_match_numpy():
    y = np.array([0, 3, 1, 2, 2, 0])
    log_probs = special.log_softmax(X @ SOFTMAX.coef + SOFTMAX.intercept, 1)
    assert_allclose(jlogit.predict_log_proba(SOFTMAX, X), log_probs, atol=1e-6)
    assert_allclose(jlogit.predict_proba(SOFTMAX, X[2]), np.exp(log_probs[2]), atol=1e-6)
    assert_array_equal(jlogit.predict(SOFTMAX, X), log_probs.argmax(1))
    penalty = [1, 2, 3] @ (SOFTMAX.coef**2).sum(1) / 2
    right = penalty - log_probs[np.arange(6), y].sum()
    assert jlogit.objective(SOFTMAX, X, y, l2=[1, 2, 3]) == pytest.approx(right, rel=1e-6)


def test_large_rows_do_not_round_a_small_one():
    x = np.full((100, 1), 1e9)
    x[0] = 0.3
    assert jlogit.scores(Logistic(np.ones(1), 0.0), x)[0] == pytest.approx(0.3)


def test_gradient_over_millions_of_sorted_rows():
    x, y = gaussian(4_000_000)
    x, y = (x + 3).astype(np.float32), np.sort(y)
    gradient = jax.grad(jlogit.objective)(Logistic(jnp.full(3, 0.1), jnp.array(0.0)), x, y)
    assert_allclose(gradient.coef, (special.expit(x @ np.full(3, 0.1)) - y) @ x, rtol=1e-4)


def test_optax_reaches_the_fit():
    optimiser = optax.sgd(0.3)

    def step(_, carry):
        model, state = carry
        updates, state = optimiser.update(jax.grad(jlogit.objective)(model, DX, DY, l2=1), state)
        return optax.apply_updates(model, updates), state

    model = Logistic(jnp.zeros(1), jnp.zeros(()))
    model, _ = jax.lax.fori_loop(0, 200, step, (model, optimiser.init(model)))
    assert_allclose([model.intercept, model.coef[0]], (-0.334360, 0.668720), atol=1e-5)


@pytest.mark.parametrize("model", [BINARY, SOFTMAX], ids=["binary", "softmax"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_row_raises_or_spoils_only_itself(model, value):
    # Enough rows for XLA's vectorised maximum, which drops NaN.
    x = np.tile(X, (2000, 1))
    x[4, 1] = value
    with pytest.raises(ValueError, match=r"x\[4, 1\]"):
        jlogit.predict(model, x)
    assert np.flatnonzero(jax.jit(jlogit.predict)(model, x) == -1).tolist() == [4]
    probs = jax.jit(jlogit.predict_proba)(model, x).reshape(len(x), -1)
    assert np.isnan(probs[4]).all()
    assert np.isfinite(np.delete(probs, 4, 0)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jlogit.scores(BINARY, X[:, :2]), "x has 2 features but model has 3"),
        (lambda: jlogit.scores(BINARY.coef, X), "pass fit.model"),
        (lambda: jlogit.scores(jax.tree.map(lambda v: np.stack([v] * 3), BINARY), X), "use vmap"),
        (lambda: jlogit.scores(SOFTMAX, X, offset=np.zeros(6)), "one offset per score"),
        (lambda: jlogit.log_likelihood(BINARY, X, np.arange(6)), r"y\[2\] is 2"),
        (lambda: jlogit.objective(BINARY, X, np.ones(6), l2=-1), "l2 must not be negative"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
