"""EM for mixtures, against scikit-learn and a plain NumPy loop."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import mixture

from jlogit import ConvergenceWarning, expfam

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
Y = RNG.choice(3, 600, p=[0.5, 0.3, 0.2])
X = RNG.normal(size=(600, 2)) * np.array([[1, 1], [0.5, 1], [1, 0.6]])[Y] + 3.5 * np.eye(3, 2)[Y]
FEW = np.where(np.arange(600) < 6, Y, -1)


def fit(x=X, y=None, **options):
    return expfam.fit_mixture(KEY, expfam.Gaussian("per_class"), x, y, num_classes=3, **options)


def test_unlabelled_rows_reach_scikit_learns_optimum_at_any_offset():
    peer = mixture.GaussianMixture(3, reg_covar=0, tol=1e-9, max_iter=999, random_state=0).fit(X)
    for offset in (0, 1.7e9):
        result = fit(X + offset)
        assert result.converged
        assert_allclose(result.objective / 600, peer.score(X), atol=2e-5)
        assert_allclose(expfam.log_prob(result.model, X + offset), peer.score_samples(X), atol=0.03)


def test_a_climb_that_rounding_hides_goes_on():
    rng, family = np.random.default_rng(0), expfam.Gaussian("diagonal")
    x = 30 * rng.normal(size=(5000, 20))
    x[::2, 0] += 70
    start = expfam.fit(family, x, x[:, 0] > 90, num_classes=2)
    result = expfam.fit_mixture(KEY, family, x, num_classes=2, init=start)
    peer = mixture.GaussianMixture(2, covariance_type="diag", tol=1e-9, max_iter=999)
    peer.set_params(means_init=np.float64(start.means), random_state=0).fit(x)
    assert result.converged
    assert (np.diff(result.history) >= 0).all()
    assert_allclose(result.model.priors, peer.weights_, atol=0.02)


def test_a_few_labels_name_the_components_and_all_give_the_supervised_fit():
    assert set(FEW) == {-1, 0, 1, 2}
    for labels in (FEW, np.where(FEW == 2, -1, FEW)):
        assert (expfam.predict(fit(y=labels).model, X) == Y).mean() > 0.95
    assert_allclose(fit(y=Y).model.means, [X[k == Y].mean(0) for k in range(3)], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "x", "options"),
    [
        (expfam.Gaussian("per_class"), X, {"ridge": 0.5}),
        (
            expfam.Product(
                [expfam.Gamma(), expfam.Poisson(), expfam.Bernoulli(), expfam.Categorical(3)],
                range(4),
            ),
            np.c_[
                np.exp(X[:, 0] / 3), RNG.poisson(1 + Y), X[:, 1] > 1, RNG.binomial(2, 0.2 + Y / 4)
            ],
            {"smoothing": 5.0},
        ),
    ],
)
def test_every_regularised_step_gains_until_rounding(family, x, options):
    # A losing step is never taken, so a wrong objective would show as an early stop.
    with jax.enable_x64():
        result = expfam.fit_mixture(
            KEY, family, x, FEW, num_classes=3, tol=1e-13, max_steps=3000, **options
        )
    gains = np.diff(np.asarray(result.history))[: int(result.num_steps)]
    assert result.converged
    assert len(gains) > 10
    assert (gains >= 0).all()
    assert gains[-1] < 1e-8


def test_sparse_weighted_steps_equal_a_numpy_loop():
    counts = RNG.poisson(RNG.gamma(0.5, 0.4, (3, 20))[Y])
    weights, probs = np.where(FEW < 0, 0.3, 1), RNG.dirichlet(np.ones(20), 3)
    family, priors = expfam.Multinomial(), np.full(3, 1 / 3)
    start = expfam.mixture([expfam.member(family, np.log(p)) for p in probs])
    with pytest.warns(ConvergenceWarning):
        result = expfam.fit_mixture(
            KEY,
            family,
            sparse.csr_array(counts),
            FEW,
            num_classes=3,
            sample_weight=weights,
            smoothing=0.5,
            init=start,
            max_steps=3,
        )
    for _ in range(4):
        shares = special.softmax(counts @ np.log(probs).T + np.log(priors), 1)
        shares = np.where(FEW[:, None] < 0, shares, np.eye(3)[FEW]) * weights[:, None]
        probs, priors = shares.T @ counts + 0.5, shares.sum(0) / shares.sum()
        probs /= probs.sum(1, keepdims=True)
    assert_allclose(np.exp(result.model.natural), probs, rtol=1e-4)
    assert_allclose(result.model.priors, priors, rtol=1e-4)


def test_failures_name_their_cause():
    with pytest.raises(ValueError, match=r"class 0 .*singular, as column 1"):
        fit(X * [1, 0])
    with pytest.raises(ValueError, match=r"y\[0\] is -2; .*-1 for unknown"):
        fit(y=np.full(600, -2))
    with pytest.raises(ValueError, match=r"x\[0, 1\] is nan"):
        fit(X * [1, np.nan])
    with pytest.raises(ValueError, match="unbiased"):
        expfam.fit_mixture(KEY, expfam.Gaussian(unbiased=True), X, num_classes=2)


def test_em_advises_only_what_it_takes():
    for x, options in (X * [1, 0], {}), (X, {"smoothing": 1.0}):
        with pytest.raises(ValueError, match=r"(raise|takes) ridge\.") as error:
            fit(x, **options)
        assert "shrinkage" not in str(error.value)
    assert fit(X * [1, 0], ridge=0.1).converged
