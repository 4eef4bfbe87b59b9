"""Metrics against scikit-learn and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import calibration
from sklearn import metrics as peer

from jlogit import metrics

RNG = np.random.default_rng(0)
# Numbers that float32 holds, so that a traced call is given the same ones.
P, WEIGHT = np.float64(np.float32(RNG.random(200))), RNG.integers(3, size=200)
Y = RNG.random(200) < P
TABLE, CLASSES = RNG.dirichlet(np.ones(3), 200), RNG.integers(3, size=200)


def test_losses_of_a_margin():
    margins = np.array([-np.inf, -200, -1, 0, 1, 50, np.inf])
    assert_allclose(metrics.logistic_loss(margins), np.logaddexp(0, -margins), rtol=1e-6)
    assert metrics.zero_one_loss(margins).tolist() == [1, 1, 1, 1, 0, 0, 0]
    assert (metrics.logistic_loss(margins, unit="bits") >= metrics.zero_one_loss(margins)).all()
    assert jax.grad(metrics.logistic_loss)(0.0) == -0.5
    assert jax.hessian(metrics.logistic_loss)(0.0) == 0.25


@pytest.mark.parametrize(
    ("probs", "y", "classes"), [(P, Y, None), (P, 2 * Y - 1, None), (TABLE, CLASSES, 3)]
)
@pytest.mark.parametrize(
    ("loss", "right"),
    [(metrics.log_loss, peer.log_loss), (metrics.brier_score, peer.brier_score_loss)],
)
def test_losses_of_probabilities(loss, right, probs, y, classes):
    got = loss(probs, y, num_classes=classes)
    assert_allclose(got.mean(), right(y, probs), rtol=1e-5)
    each = jax.jit(jax.vmap(lambda p, t: loss(p, t, num_classes=classes)))(probs, y)
    assert_allclose(each, got, rtol=1e-5)
    assert_allclose(jax.jit(lambda p: loss(p, y, num_classes=classes))(probs), got, rtol=1e-5)


def test_concrete_arguments_compile_nothing_and_agree_with_the_compiled_calls(compilations):
    calls = [
        lambda p: metrics.logistic_loss(p),
        lambda p: metrics.zero_one_loss(p),
        lambda p: metrics.log_loss(p, Y),
        lambda p: metrics.brier_score(p, Y),
        lambda p: metrics.regret_bound(p, P[::-1]),
        lambda p: metrics.excess_risk(p, P[::-1]),
        lambda p: metrics.calibration_curve(p, Y),
        lambda p: metrics.calibration_curve(p, Y, strategy="quantile", sample_weight=WEIGHT),
    ]
    # Some of these lie on the edges of bins.
    probs = np.float32(np.clip(P.round(2), 0.01, 0.99))
    with compilations() as events:
        found = [[call(p) for call in calls] for p in (probs, jax.device_put(probs))]
    assert not events
    assert all(leaf.dtype == np.float32 and leaf.devices() for leaf in jax.tree.leaves(found))
    right = jax.jit(lambda p: [call(p) for call in calls])(probs)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), found, [right] * 2)


def test_certain_forecasts_are_not_clipped():
    assert metrics.log_loss([0, 1, 0, 1], [0, 1, 1, 0]).tolist() == [0, 0, np.inf, np.inf]
    slopes = jax.grad(lambda p: metrics.log_loss(p, [0, 1]).sum())(jnp.array([0.0, 1.0]))
    assert slopes.tolist() == [1, -1]
    slopes = jax.grad(lambda p: metrics.log_loss(p, 0, num_classes=2))(jnp.array([1.0, 0.0]))
    assert slopes.tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("call", "values", "message"),
    [
        (metrics.logistic_loss, [1.0, np.nan], "margins"),
        (metrics.zero_one_loss, [1.0, np.nan], "margins"),
        (lambda p: metrics.log_loss(p, [1, 1]), [0.5, 1.5], "between 0 and 1"),
        (lambda y: metrics.brier_score([0.5, 0.5], y), [1, 2], "bad label"),
        (lambda y: metrics.log_loss(TABLE[:2], y, num_classes=3), [1, 3], "bad label"),
        (lambda p: metrics.log_loss(p, [0, 0], num_classes=2), [[1, 0], [1, 1]], "sum to 1"),
        (lambda p: metrics.regret_bound(p, 0.5), [0.5, -1], "between 0 and 1"),
        (lambda p: metrics.excess_risk(p, 0.5), [0.5, -1], "between 0 and 1"),
    ],
)
def test_a_bad_value_raises_or_spoils_only_its_example(call, values, message):
    with pytest.raises(ValueError, match=message):
        call(values)
    assert np.isnan(jax.jit(call)(np.array(values))).tolist() == [False, True]


def test_bad_shapes_and_options():
    with pytest.raises(ValueError, match="num_classes"):
        metrics.log_loss(TABLE, CLASSES)
    with pytest.raises(ValueError, match="y == k"):
        metrics.calibration_curve(TABLE, CLASSES)
    with pytest.raises(ValueError, match="unit"):
        metrics.logistic_loss(1.0, unit="bans")
    for name, value in (("num_bins", 0), ("strategy", "equal"), ("sample_weight", -WEIGHT)):
        with pytest.raises(ValueError, match=name):
            metrics.calibration_curve(P, Y, **{name: value})


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_calibration(strategy):
    got = metrics.calibration_curve(P, Y, strategy=strategy)
    right = calibration.calibration_curve(Y, P, n_bins=10, strategy=strategy)
    assert_allclose([got.observed, got.predicted], right, rtol=1e-5)
    got = metrics.calibration_curve(P, Y, strategy=strategy, sample_weight=WEIGHT)
    right = metrics.calibration_curve(P.repeat(WEIGHT), Y.repeat(WEIGHT), strategy=strategy)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        assert_allclose(a, b, rtol=1e-5)


def test_calibration_with_empty_bins_and_under_transformations():
    def curve(probs):
        return metrics.calibration_curve(probs, [0, 1, 1], num_bins=3)

    got = jax.vmap(curve)(jnp.array([[0.0, 0.2, 1.0], [0.0, 0.2, 2.0]]))
    assert_allclose(got.observed, [[0.5, np.nan, 1], [np.nan] * 3])
    assert got.weight[0].tolist() == [2, 0, 1]
    slopes = jax.grad(lambda p: jnp.nansum(curve(p).predicted))(jnp.array([0.0, 0.2, 1.0]))
    assert slopes.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("shift", [0.0, 0.3, -1.0])
def test_regret_between_two_normal_classes(shift):
    # With classes N(-1, 1) and N(1, 1), the rule x > t errs with probability
    # (Phi(t - 1) + Phi(-t - 1)) / 2, and the true log-odds are 2 x.
    x = special.ndtri((np.arange(20_000) + 0.5) / 20_000)
    x = np.concatenate([x - 1, x + 1])
    estimate, truth = special.expit(2 * (x - shift)), special.expit(2 * x)
    right = (special.ndtr(shift - 1) + special.ndtr(-shift - 1)) / 2 - special.ndtr(-1)
    excess, bound = metrics.excess_risk(estimate, truth), metrics.regret_bound(estimate, truth)
    assert_allclose(excess.mean(), right, atol=5e-5)
    assert (excess <= bound).all()
    assert_allclose(bound.mean(), 2 * np.abs(estimate - truth).mean(), rtol=1e-5)


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_calibration_ignores_a_row_of_weight_zero_whatever_it_holds(strategy):
    def curve(probs, y, weight):
        found = metrics.calibration_curve(
            probs, y, num_bins=2, strategy=strategy, sample_weight=weight
        )
        return found.predicted.sum(), found

    clean = np.array([[0.1, 0.3, 0.8, 0.9], [0, 1, 1, 0], [1, 2, 1, 2]])
    padded = np.hstack([clean, [[np.nan, np.inf, 7], [np.nan, -100, -1], [0, 0, 0]]])
    gradient, right = jax.grad(curve, has_aux=True)(*clean)
    padded_gradient, traced = jax.jit(jax.grad(curve, has_aux=True))(*padded)
    np.testing.assert_allclose(padded_gradient, np.pad(gradient, (0, 3)), 1e-6)
    for found in curve(*padded)[1], traced:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), found, right)
