"""Laplace's approximation, and SVI beyond a binary model with a full normal prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

import jlogit
from jlogit import bayes, datasets, links
from jlogit._gaussian.belief import without_origin
from tests.bayes import oracles
from tests.cases import DX, DY, gaussian

KEY = jax.random.key(0)
X, CLASSES = oracles.three_classes()
WEIGHT = np.arange(60) % 3


def problem(num_classes):
    offset = np.outer(X[:, 0], [0, 0.5, -0.5])
    if num_classes is None:
        return CLASSES == 1, offset[:, 1], offset[:, :2]
    return CLASSES, offset, offset


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("num_classes", [None, 3])
@pytest.mark.usefixtures("either_backend")
def test_laplace_is_the_mode_and_its_hessian(num_classes, covariance):
    y, offset, shifts = problem(num_classes)
    centre = jlogit.Logistic(*(np.full((*s, *offset.shape[1:]), 0.3) for s in ((2,), ())))
    options = {"num_classes": num_classes, "covariance": covariance, "mean": centre}
    prior = bayes.normal_prior(2, scale=2.0, **options)
    result = bayes.laplace(prior, X, y, sample_weight=WEIGHT, offset=offset)

    def loss(w):
        fit = oracles.log_likelihood(oracles.scores_of(w[None], X) + shifts, y, WEIGHT)[0]
        return -fit - stats.norm.logpdf(w, 0.3, 2).sum()

    mode = optimize.minimize(loss, np.zeros(len(prior.loc))).x
    hessian = optimize.approx_fprime(mode, lambda w: optimize.approx_fprime(w, loss, 1e-5), 1e-5)
    hessian = hessian if covariance == "full" else np.diag(np.diag(hessian))
    evidence = -loss(mode) - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    assert_allclose(result.posterior.loc, mode, atol=1e-4)
    assert_allclose(result.posterior.covariance, np.linalg.inv(hessian), atol=3e-3)
    assert result.log_evidence == pytest.approx(evidence, abs=3e-3)


@pytest.mark.slow
def test_laplace_gives_the_penalised_fit_of_any_link():
    prior = bayes.normal_prior(1, intercept_scale=1e4, link=links.cauchit)
    fit = jlogit.fit(DX, DY, l2=1.0, link=links.cauchit)
    assert_allclose(bayes.laplace(prior, DX, DY).posterior.mean.coef, fit.model.coef, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "density", "num_classes", "covariance"),
    [
        (bayes.normal_prior, stats.norm, None, "diagonal"),
        (bayes.normal_prior, stats.norm, 3, "diagonal"),
        (bayes.normal_prior, stats.norm, 3, "full"),
        (bayes.laplace_prior, stats.laplace, 3, "full"),
        (bayes.student_t_prior, stats.t(3), None, "diagonal"),
    ],
)
def test_svi_maximises_a_monte_carlo_elbo(make, density, num_classes, covariance):
    y, offset, shifts = problem(num_classes)
    prior = make(2, scale=0.5, intercept_scale=2.0, num_classes=num_classes, covariance=covariance)
    result = bayes.svi(KEY, prior, X, y, sample_weight=WEIGHT, offset=offset)
    draws, noise, root = oracles.normal_draws(result.posterior)
    coef, intercept = np.split(draws, [2 * (num_classes or 1)], 1)
    ratios = oracles.log_likelihood(oracles.scores_of(draws, X) + shifts, y, WEIGHT)
    ratios += (density.logpdf(coef / 0.5) - np.log(0.5)).sum(1)
    ratios += stats.norm.logpdf(intercept, 0, 2).sum(1) - stats.norm.logpdf(noise).sum(1)
    ratios += np.linalg.slogdet(root)[1]
    assert result.log_evidence == pytest.approx(ratios.mean(), abs=0.05)
    # At the optimum the log-ratio is uncorrelated with whatever the Gaussian can express.
    errors = (ratios - ratios.mean()) / len(noise)
    second = noise.T @ (errors[:, None] * noise)
    assert np.abs(errors @ noise).max() < 0.05
    assert np.abs(np.diag(second) if covariance == "diagonal" else second).max() < 0.15


def test_a_shrinkage_priors_default_intercept_is_that_of_centred_columns():
    x, y = oracles.years(400)
    right = oracles.slope_on_a_grid(x, y, np.linspace(-0.1, 0.2, 301), stats.laplace.logpdf, 5)
    prior = bayes.laplace_prior(1, covariance="diagonal")
    posterior = bayes.svi(KEY, prior, sparse.csr_array(x), y).posterior
    assert_allclose([posterior.mean.coef[0], posterior.std.coef[0]], right, rtol=0.01)
    assert posterior.mean.intercept == pytest.approx(-2005 * right[0], rel=0.02)


@pytest.mark.usefixtures("either_backend")
def test_a_belief_with_an_origin_acts_as_its_full_form():
    loc, sds, origin = np.arange(9.0) / 20, np.arange(1.0, 10) / 10, np.array([1.0, -2])
    belief = bayes.Belief(
        loc, sds, likelihood=jlogit.likelihoods.Categorical(3), is_diagonal=True, origin=origin
    )
    root = np.kron(np.vstack([np.eye(2, 3), [*-origin, 1]]), np.eye(3)) * sds
    full = bayes.Belief(loc, root, likelihood=belief.likelihood)
    assert_allclose(belief.covariance, root @ root.T, atol=1e-6)
    assert_allclose(belief.std.intercept, np.linalg.norm(root[6:], axis=1), rtol=1e-5)
    assert_allclose(*(bayes.sample(KEY, b).intercept for b in (belief, full)), atol=1e-5)
    assert_allclose(*(bayes.predict_proba(b, X[:3]) for b in (belief, full)), atol=3e-3)
    options = {"sample_weight": WEIGHT, "offset": np.zeros((60, 3))}
    modes = (bayes.laplace(b, X, CLASSES, **options).posterior.loc for b in (belief, full))
    assert_allclose(*modes, atol=1e-4)
    precisions = np.diag(np.linalg.inv(root @ root.T))
    assert_allclose(without_origin(belief).root, precisions**-0.5, rtol=1e-5)


def test_svi_finds_the_far_mode_of_a_student_t_prior():
    x, y, mean, sd = oracles.far_mode()
    prior = bayes.student_t_prior(1)
    posterior = bayes.svi(KEY, prior, x, y).posterior
    assert_allclose([posterior.mean.coef[0], posterior.std.coef[0]], [mean, sd], atol=0.05 * sd)
    # Shuffled, the rows say nothing, and the mass is at zero.
    shuffled = bayes.svi(KEY, prior, x, np.random.default_rng(0).permutation(y)).posterior
    assert np.abs(shuffled.mean.coef[0]) < 0.1


def test_the_elbo_of_wide_softmax_scores_is_not_overstated():
    rng = np.random.default_rng(0)
    x, y = 30 * rng.normal(size=(16, 4)), np.arange(16) % 8
    result = bayes.svi(KEY, bayes.normal_prior(4, num_classes=8), x + 60 * np.eye(8, 4)[y], y)
    draws, noise, root = oracles.normal_draws(result.posterior, 200_000)
    ratios = oracles.log_likelihood(oracles.scores_of(draws, x + 60 * np.eye(8, 4)[y]), y)
    elbo = (ratios + ((noise**2).sum(1) - (draws**2).sum(1)) / 2).mean()
    assert result.log_evidence == pytest.approx(elbo + np.linalg.slogdet(root)[1], abs=0.1)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.usefixtures("either_backend")
def test_softmax_survives_a_column_of_millions(covariance):
    results = [
        bayes.laplace(
            bayes.normal_prior(
                2, scale=[1, scale], intercept_scale=1.0, num_classes=3, covariance=covariance
            ),
            X * [1, unit],
            CLASSES,
            sample_weight=WEIGHT,
            offset=np.zeros((60, 3)),
        )
        for scale, unit in ((1e3, 1), (1, 1e6))
    ]
    right = bayes.predict_proba(results[0].posterior, X)
    assert_allclose(bayes.predict_proba(results[1].posterior, X * [1, 1e6]), right, atol=3e-3)


def test_a_wide_sparse_problem_needs_no_square_matrix():
    y, offset, _ = problem(None)
    narrow = X * (np.abs(X) > 0.5) + [0, 20]
    wide = sparse.hstack([narrow, sparse.csr_array((60, 200_000))])
    options = {"sample_weight": WEIGHT, "offset": offset}
    small, large = (
        bayes.svi(KEY, bayes.normal_prior(x.shape[1], covariance="diagonal"), x, y, **options)
        for x in (narrow, wide)
    )
    assert_allclose(large.posterior.mean.coef[:2], small.posterior.mean.coef, atol=1e-3)
    assert_allclose(large.posterior.std.coef[:3], [*small.posterior.std.coef, 1], rtol=3e-3)
    assert large.log_evidence == pytest.approx(float(small.log_evidence), abs=1e-3)


def test_minibatches_reach_the_same_optimum_in_fewer_passes():
    x, y = gaussian(2000)
    order, prior = np.argsort(y), bayes.normal_prior(3)
    whole, batched = (bayes.svi(KEY, prior, x[order], y[order], batch_size=b) for b in (None, 128))
    assert_allclose(batched.posterior.loc, whole.posterior.loc, atol=2e-4)
    assert batched.num_steps < whole.num_steps


@pytest.mark.slow
def test_many_softmax_rows_equal_their_weights():
    prior = bayes.normal_prior(2, num_classes=3)
    tiled = bayes.svi(KEY, prior, np.tile(X, (70, 1)), np.tile(CLASSES, 70))
    heavy = bayes.svi(KEY, prior, X, CLASSES, sample_weight=np.full(60, 70))
    assert_allclose(tiled.posterior.loc, heavy.posterior.loc, atol=1e-3)
    assert tiled.log_evidence == pytest.approx(float(heavy.log_evidence), abs=0.01)


@pytest.mark.slow
def test_a_few_separable_raw_rows_converge():
    table = datasets.breast_cancer()
    result = bayes.svi(KEY, bayes.normal_prior(30, scale=100.0), table.x[:16], table.y[:16])
    assert result.converged


def test_the_evidence_prefers_the_right_prior():
    x, y = gaussian(200)
    scales = (0.03, 1.0, 30.0)
    evidence = [bayes.svi(KEY, bayes.normal_prior(3, scale=s), x, y).log_evidence for s in scales]
    assert np.argmax(evidence) == 1


def test_second_derivatives_hold_inside_a_scan():
    def mean(scale):
        prior = bayes.normal_prior(0, intercept_scale=scale)
        return bayes.svi(KEY, prior, np.zeros((4, 0)), DY[:4], tol=1e-20).posterior.loc[0]

    def scanned(scale):
        return jax.lax.scan(lambda s, _: (mean(s), None), scale, length=1)[0]

    with jax.enable_x64():
        low, middle, high = (float(mean(jnp.float64(1.5 + step))) for step in (-1e-3, 0, 1e-3))
        second = float(jax.jit(jax.jacfwd(jax.grad(scanned)))(1.5))
    assert second == pytest.approx((low - 2 * middle + high) / 1e-6, rel=1e-3)


@pytest.mark.usefixtures("either_backend")
def test_no_rows_leave_the_prior():
    prior = bayes.normal_prior(2, scale=2.0, num_classes=3)
    result = bayes.laplace(prior, np.zeros((0, 2)), [])
    assert_allclose(result.posterior.covariance, prior.covariance, atol=1e-5)
    assert result.log_evidence == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bayes.normal_prior(2, covariance="diag"), "'full', 'diagonal' or 'low_rank'"),
        (lambda: bayes.normal_prior(2, num_classes=3, link=links.probit), "for binary and ordered"),
        (lambda: bayes.normal_prior(9000, num_classes=3), 'covariance="diagonal"'),
        (lambda: bayes.normal_prior(10**5, covariance="diagonal").covariance, r"use \.std"),
        (lambda: bayes.normal_prior(2, mean=bayes.normal_prior(2, num_classes=3).mean), "classes"),
        (lambda: bayes.normal_prior(10**12, covariance="diagonal"), "past the limit"),
        (
            lambda: bayes.laplace(
                bayes.normal_prior(2000), sparse.csr_array((3 * 10**6, 2000)), np.ones(3 * 10**6)
            ),
            'past the limit.*covariance="diagonal"',
        ),
        (lambda: bayes.student_t_prior(2, df=0), "df is 0"),
        (lambda: bayes.laplace_prior(2, scale=0), "positive scales"),
        (lambda: bayes.horseshoe_prior(2, slab_scale=-1), "slab_scale is -1"),
        (lambda: bayes.laplace(bayes.laplace_prior(1), DX, DY), "or bayes.svi"),
        (lambda: bayes.svi(KEY, bayes.horseshoe_prior(1), DX, DY), "use bayes.nuts"),
        (lambda: bayes.svi(KEY, bayes.normal_prior(1), DX, DY, batch_size=0), "batch_size is 0"),
        (
            lambda: bayes.laplace(
                bayes.normal_prior(2, num_classes=3),
                X,
                CLASSES + 1,
                sample_weight=WEIGHT,
                offset=np.zeros((60, 3)),
            ),
            "with 3 classes",
        ),
    ],
)
@pytest.mark.usefixtures("either_backend")
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
