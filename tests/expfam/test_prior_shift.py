"""New class priors, against Bayes' rule and against EM in float64."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jlogit
from jlogit.expfam import fit_prior_shift, shift_priors

ROWS, MEANS, OLD = 2000, np.array([-1.0, 0.0, 1.5]), np.array([0.2, 0.5, 0.3])


def population(means, old, new):
    """The exact model under the old priors, and rows drawn under the new."""
    rng = np.random.default_rng(0)
    x = rng.normal(rng.choice(means, ROWS, p=new))[:, None]
    return jlogit.Logistic(means[None], np.log(old) - means**2 / 2), x


def em(x, means, old, weight=1.0, smoothing=1.0):
    densities, priors = stats.norm.pdf(x, means), old
    weight = np.broadcast_to(weight, len(x))
    for _ in range(20_000):
        counts = priors * ((weight / (densities @ priors)) @ densities) + smoothing * old
        priors, last = counts / counts.sum(), priors
        if np.abs(priors - last).max() < 1e-10:
            break
    return priors


@pytest.mark.parametrize("new", [[0.6, 0.1, 0.3], [3, 0, 1]])
def test_the_shifted_model_is_bayes_rule_under_the_new_priors(new):
    model, x = population(MEANS, OLD, OLD)
    joint = stats.norm.pdf(x, MEANS) * new
    got = jlogit.predict_proba(shift_priors(model, 10 * OLD, new), x)
    np.testing.assert_allclose(got, joint / joint.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("spread", "old", "new", "smoothing"),
    [
        (1, OLD, [0.6, 0.1, 0.3], 1.0),
        (1, OLD, [0.5, 0, 0.5], 1e-3),
        (1, OLD, [0, 0, 1], 1e-6),
        (0.2, OLD, [0.6, 0.1, 0.3], 1.0),
        (20, OLD, [0, 0.9, 0.1], 1.0),
        (2, np.array([1e-6, 0.5, 0.5 - 1e-6]), [0.9, 0.05, 0.05], 1.0),
        (0, OLD, [0.6, 0.1, 0.3], 1.0),
    ],
)
def test_the_estimate_is_the_limit_of_em(spread, old, new, smoothing):
    model, x = population(spread * MEANS, old, new)
    weight = np.arange(ROWS) % 3
    result = fit_prior_shift(model, x, old, sample_weight=weight, smoothing=smoothing)
    right = em(x, spread * MEANS, old, weight, smoothing)
    assert result.converged
    assert result.num_steps < 40
    np.testing.assert_allclose(result.class_priors, right, atol=5e-4)


def test_a_binary_model_recovers_the_new_share():
    means, old = np.array([-1.0, 1.0]), np.array([0.5, 0.5])
    x = population(means, old, [0.9, 0.1])[1]
    result = fit_prior_shift(jlogit.Logistic(np.array([2.0]), 0.0), x, old)
    np.testing.assert_allclose(result.class_priors, [0.9, 0.1], atol=0.02)
    np.testing.assert_allclose(result.model.intercept, special.logit(em(x, means, old)[1]), 1e-4)


def test_two_derivatives_of_the_estimate_are_those_of_em():
    model, x = population(MEANS, OLD, [0.6, 0.1, 0.3])
    x, step = x[:100], 0.02

    def first_share(shift):
        return fit_prior_shift(model, x + shift, OLD).class_priors[0]

    below, at, above = (em(x + shift, MEANS, OLD)[0] for shift in (-step, 0, step))
    first, second = jax.jit(lambda at: jax.jvp(jax.grad(first_share), (at,), (1.0,)))(0.0)
    assert first == pytest.approx((above - below) / (2 * step), rel=0.01)
    assert second == pytest.approx((above - 2 * at + below) / step**2, rel=0.02)


def test_without_rows_the_old_priors_stand():
    model, x = population(MEANS, OLD, OLD)
    np.testing.assert_allclose(fit_prior_shift(model, x[:0], OLD).class_priors, OLD, rtol=1e-6)


def test_a_bad_member_of_a_batch_spoils_only_itself():
    model, x = population(MEANS, OLD, OLD)
    result = jax.vmap(lambda old: fit_prior_shift(model, x, old))(np.array([OLD, [0, 1, 1]]))
    assert result.converged.tolist() == [True, False]
    assert np.isnan(result.class_priors).all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"old_priors": 0.5}, r"\[1 - p, p\]"),
        ({"old_priors": [1, 0, 1]}, "zero for class 1"),
        ({"old_priors": [1, -1, 1]}, "not be negative"),
        ({"smoothing": 0}, r"smoothing is 0.* \(0, inf\)"),
        ({"sample_weight": -np.ones(ROWS)}, "not be negative"),
        ({"x": np.full((ROWS, 1), np.nan)}, r"x\[0, 0\] is nan"),
        ({"model": jlogit.Logistic(np.ones(1), 0.0, link=jlogit.links.probit)}, "logit link"),
        ({"model": None}, "not a Logistic"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    model, x = population(MEANS, OLD, OLD)
    with pytest.raises(ValueError, match=message):
        fit_prior_shift(**{"model": model, "x": x, "old_priors": OLD, **changes})
