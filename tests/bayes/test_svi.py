import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from numpyro import infer
from scipy import special, stats

from evaluation import data, references
from jlogit import ConvergenceWarning, bayes, datasets, likelihoods, links
from tests.cases import DX, DY, gaussian

KEY = jax.random.key(0)


def test_a_posterior_is_the_next_prior():
    belief = bayes.normal_prior(0)
    for labels, exact in ((DY[:4], (-0.533538, 0.736983)), (DY[4:], (0, 0.592831))):
        belief = bayes.svi(KEY, belief, np.zeros((4, 0)), labels).posterior
        assert_allclose([belief.mean.intercept, belief.std.intercept], exact, atol=0.01)


def test_close_to_exact_bayes_and_below_its_evidence():
    x, y = gaussian(200)
    result, (loss, mean, sd) = (
        bayes.svi(KEY, bayes.normal_prior(3), x, y),
        references.exact_bayes(x, y),
    )
    assert -loss - 0.05 < result.log_evidence < -loss + 0.005
    assert_allclose(result.posterior.loc, mean, atol=0.02 * sd.min())
    assert_allclose(result.posterior.std.coef, sd[:3], rtol=0.02)


def test_german_credit_matches_the_published_posterior():
    x, y, mean, sd = data.german_credit()
    posterior = bayes.svi(KEY, bayes.normal_prior(24), x, y).posterior
    assert np.abs((posterior.loc - mean) / sd).max() < 0.02
    assert_allclose(np.sqrt(np.diag(posterior.covariance)), sd, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("link", [links.logit, links.probit], ids=repr)
def test_the_result_maximises_numpyros_elbo(link):
    x, y = gaussian(50)
    options = {"sample_weight": np.arange(50) % 3, "offset": x[:, 0] / 2}
    prior = bayes.normal_prior(3, scale=2.0, link=link)
    result = bayes.svi(KEY, prior, x, y, **options)

    def loss(loc, root):
        def guide(*_, **__):
            normal = numpyro.distributions.MultivariateNormal(loc, scale_tril=jnp.tril(root))
            numpyro.sample("whitened", normal)

        return infer.Trace_ELBO(100_000).loss(
            KEY, {}, bayes.numpyro_model, guide, prior, x, y, **options
        )

    root = jnp.linalg.cholesky(result.posterior.covariance) / 2
    value, slopes = jax.jit(jax.value_and_grad(loss, (0, 1)))(result.posterior.loc / 2, root)
    assert -value == pytest.approx(float(result.log_evidence), abs=0.01)
    assert max(np.abs(root.T @ slopes[0]).max(), np.abs(np.tril(root.T @ slopes[1])).max()) < 0.02


def test_the_numpyro_model_draws_labels():
    prior = bayes.Belief(jnp.array([2.0, -1.0]), jnp.eye(2))
    draws = infer.Predictive(bayes.numpyro_model, num_samples=20_000)(KEY, prior, DX[3:5])
    assert_allclose(draws["y"].mean(0), bayes.predict_proba(prior, DX[3:5]), atol=0.01)
    assert draws["coef"].mean() == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_unscaled_columns_match_float64(scale):
    table = datasets.breast_cancer()
    result = bayes.svi(KEY, bayes.normal_prior(30, scale=scale), table.x, table.y)
    with jax.enable_x64():
        right = jax.device_get(
            bayes.svi(KEY, bayes.normal_prior(30, scale=scale), table.x, table.y)
        )
    sd = np.linalg.norm(right.posterior.root, axis=1)
    assert result.log_evidence == pytest.approx(float(right.log_evidence), abs=0.01)
    assert np.abs((np.asarray(result.posterior.loc) - right.posterior.loc) / sd).max() < 0.02


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    x, y = gaussian(20)

    @jax.jit
    def outputs(scale, x):
        result = bayes.svi(KEY, bayes.normal_prior(3, scale=scale), x, y, tol=1e-20)
        return result.log_evidence, result.posterior.loc, result.posterior.covariance

    with jax.enable_x64():
        check_grads(outputs, (1.5, x), order=1, eps=1e-4, rtol=1e-4, atol=1e-4)


def predictive(link, mean, sd):
    belief = bayes.Belief(
        jnp.array([mean], float),
        jnp.array([[sd]], float),
        likelihood=likelihoods.Bernoulli(link),
    )
    return bayes.predict_proba(belief, np.zeros(0))


def test_prediction_is_the_posterior_average():
    assert predictive(links.logit, 1, 2) == pytest.approx(0.647726, abs=1e-6)


@pytest.mark.parametrize("sd", [0, 0.01, 0.9, 1.1, 5, 30, 1000])
@pytest.mark.parametrize("distance", [-8, -3, -0.5, 0, 2])
def test_predictions_hold_at_any_width_and_far_out(sd, distance):
    mean = distance * np.hypot(1, sd)
    assert predictive(links.probit, mean, sd) == pytest.approx(
        stats.norm.cdf(distance), rel=1e-3, abs=0
    )
    e = np.linspace(-12, 12, 400_001)
    right = np.trapezoid(stats.norm.pdf(e) * special.expit(mean + sd * e), e)
    assert predictive(links.logit, mean, sd) == pytest.approx(right, rel=1e-3, abs=0)


def test_draws_have_the_beliefs_moments():
    belief = bayes.Belief(jnp.array([1.0, -2.0]), jnp.array([[1.0, 2.0], [0.0, 0.5]]))
    models = bayes.sample(KEY, belief, (200, 500))
    draws = np.column_stack([models.coef.ravel(), models.intercept.ravel()])
    assert models.num_classes is None
    assert_allclose(draws.mean(0), [1, -2], atol=0.02)
    assert_allclose(np.cov(draws.T), [[5, 1], [1, 0.25]], rtol=0.02)


def test_a_traced_bad_label_spoils_only_its_posterior():
    results = jax.vmap(lambda y: bayes.svi(KEY, bayes.normal_prior(1), DX, y))(
        np.array([DY, DY + 1])
    )
    assert results.converged.tolist() == [True, False]
    assert np.isnan(results.posterior.loc).tolist() == [[False, False], [True, True]]


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        bayes.svi(KEY, bayes.normal_prior(1), 50 * DX, DY, max_steps=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bayes.svi(KEY, p, DX * np.nan, DY), r"x\[0, 0\] is nan"),
        (lambda p: bayes.svi(KEY, p, DX, DY + 1), r"y\[0\] is 2"),
        (lambda p: bayes.svi(KEY, p, DX, DY, sample_weight=-DY), "negative"),
        (lambda p: bayes.svi(KEY, p, np.zeros((8, 2)), DY), "x has 2 features but prior has 1"),
        (lambda p: bayes.svi(0, p, DX, DY), "jax.random.key"),
        (lambda p: bayes.predict_proba(p.mean, DX), "not a bayes.Belief"),
        (lambda p: bayes.predict_proba(bayes.Belief(np.r_[0, 1], p.root), DX), "arrays of floats"),
        (lambda p: bayes.predict_proba(p, [[np.inf]]), r"x\[0, 0\] is inf"),
        (lambda p: bayes.normal_prior(2, scale=-1.0), "negative"),
        (lambda p: bayes.normal_prior(2, scale=[1, 2]), "give intercept_scale"),
        (lambda p: bayes.normal_prior(10**6), "past the limit"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(bayes.normal_prior(1))
