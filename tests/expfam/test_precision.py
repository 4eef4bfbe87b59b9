"""Float64 and integer host data get float64's answers while JAX's 64-bit types are off."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from sklearn import naive_bayes
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jlogit
from jlogit import crf, expfam
from jlogit.expfam import _precision, kernels
from jlogit.sklearn import GenerativeClassifier, KernelLogisticRegression

KEY, RNG, Y = jax.random.key(0), np.random.default_rng(0), np.arange(300) % 3
NOISE = RNG.normal(size=(300, 2))
# One class lies at zero, so no origin serves all three.
TIMES = np.array([0, 1.7e9, 1.7e9 + 60])[Y, None] + 40 * NOISE[:, :1]
COUNTS = RNG.multinomial(
    10**7, np.array([[0.2, 0.3, 0.5], [0.2002, 0.2998, 0.5], [0.9, 0.1, 0]])[Y]
)
CLOSE = np.c_[NOISE[:, 0], NOISE[:, 0] + 1e-5 * (NOISE[:, 1] + Y)]
LDA, QDA, NAIVE = map(expfam.Gaussian, ("shared", "per_class", "diagonal"))


def fit(family, x, **options):
    return expfam.fit(family, x, Y, num_classes=3, **options)


def by_class(x, log_density):
    """``log p(x, class)``, from the density that a class's rows give all of `x`."""
    return np.stack([log_density(x[k == Y]) for k in range(3)], 1) - np.log(3)


def normal(x):
    return by_class(x, lambda rows: stats.norm(rows.mean(0), rows.std(0)).logpdf(x).sum(1))


def gamma(x):
    return by_class(x, lambda rows: stats.gamma(*stats.gamma.fit(rows, floc=0)).logpdf(x[:, 0]))


def poisson(x):
    return by_class(x, lambda rows: stats.poisson(rows.mean(0)).logpmf(x).sum(1))


def multinomial(x):
    def log_density(rows):
        return stats.multinomial(x[0].sum(), (rows.sum(0) + 1) / (rows.sum() + 3)).logpmf(x)

    return by_class(x, log_density)


RATES = RNG.poisson(np.array([5, 1e9, 1e9 + 3e4])[Y, None])
NARROW = RNG.gamma(1e8, np.array([1e-3, 1, 1 + 1e-4])[Y, None])
MEDIUM = COUNTS // 10**4
MEDIUM[:, 2] = 1000 - MEDIUM[:, :2].sum(1)


@pytest.mark.parametrize(
    ("family", "x", "reference", "is_flagged"),
    [
        (NAIVE, TIMES, normal, True),
        (QDA, TIMES.astype(np.int64), normal, True),
        (NAIVE, 1.7e9 + 40 * NOISE + 30 * Y[:, None], normal, False),
        (NAIVE, 1e-50 * (NOISE + Y[:, None]), normal, True),
        (NAIVE, 1e25 * (NOISE + Y[:, None]), normal, False),
        (expfam.Multinomial(), COUNTS, multinomial, True),
        (expfam.Multinomial(), sparse.csr_array(COUNTS), multinomial, True),
        (expfam.Multinomial(), MEDIUM, multinomial, False),
        (expfam.Poisson(), RATES, poisson, True),
        (expfam.Gamma(), NARROW, gamma, True),
    ],
)
def test_fits_densities_and_logistic_models_reach_float64(family, x, reference, is_flagged):
    options = {"smoothing": 1} if reference is multinomial else {}
    right = reference(x.toarray() if sparse.issparse(x) else x)
    parts = [expfam.statistics(family, x[k == Y], Y[k == Y], num_classes=3) for k in range(3)]
    for joint in fit(family, x, **options), expfam.estimate(expfam.merge(*parts), **options):
        assert joint.needs_float64 == is_flagged
        kinds = {(isinstance(leaf, jax.Array), leaf.dtype.name) for leaf in jax.tree.leaves(joint)}
        assert kinds == {(False, "float64") if is_flagged else (True, "float32")}
        probs = expfam.predict_proba(joint, x)
        assert (isinstance(probs, jax.Array), probs.dtype) == (True, np.float32)
        assert_allclose(probs, special.softmax(right, 1), atol=1e-4)
        total = np.float64(expfam.log_prob(joint, x, Y)).sum()
        assert total == pytest.approx(right[np.arange(300), Y].sum(), rel=1e-6, abs=1e-3)
    if x is not TIMES and family is not QDA:  # There the squares are past float64 too.
        probs = jlogit.predict_proba(expfam.to_logistic(joint), expfam.features(joint, x))
        assert_allclose(probs, special.softmax(right, 1), atol=1e-4)


@pytest.mark.parametrize("is_large", [False, True])
def test_nearly_dependent_columns_and_a_distant_class(is_large, monkeypatch):
    # A large table is tried in float32 first.
    monkeypatch.setattr(_precision, "LARGE", 0 if is_large else _precision.LARGE)
    plain = NOISE + np.c_[0 * Y, Y]
    distant = plain + 1e5 * (Y == 2)[:, None]

    def lda(x):
        return LinearDiscriminantAnalysis("lsqr").fit(x, Y).predict_proba(x)

    def qda(x):
        def log_density(rows):
            return stats.multivariate_normal(rows.mean(0), np.cov(rows.T, bias=True)).logpdf(x)

        return special.softmax(by_class(x, log_density), 1)

    # `CLOSE` is a linear map of `plain`.
    for family, x, right in [
        (LDA, plain, lda(plain)),
        (LDA, CLOSE, lda(plain)),
        (QDA, CLOSE, qda(plain)),
        (QDA, distant, qda(distant)),
    ]:
        joint = fit(family, x)
        assert_allclose(expfam.predict_proba(joint, x), right, atol=1e-4)
        probs = jlogit.predict_proba(expfam.to_logistic(joint), expfam.features(joint, x))
        assert_allclose(probs, expfam.predict_proba(joint, x), atol=1e-4)


def test_a_flag_survives_saving_and_refuses_a_trace(tmp_path):
    joint = fit(NAIVE, TIMES)
    jlogit.save(tmp_path / "joint", joint)
    loaded = jlogit.load(tmp_path / "joint")
    assert loaded.needs_float64
    assert_allclose(loaded.means[:, 0], [TIMES[k == Y].mean() for k in range(3)], rtol=1e-14)
    for traced in (
        lambda: jax.jit(expfam.predict_proba)(joint, TIMES),
        lambda: jax.jit(lambda x: expfam.log_prob(joint.member(1), x))(TIMES),
        lambda: jax.jit(expfam.sample)(KEY, joint),
    ):
        with pytest.raises(ValueError, match=r"needs float64.*Centre the columns.*jax_enable_x64"):
            traced()
    with jax.enable_x64():
        probs = jax.jit(expfam.predict_proba)(joint, TIMES)
    assert_allclose(probs, special.softmax(normal(TIMES), 1), atol=1e-6)


def test_members_keep_their_digits():
    joint = fit(NAIVE, TIMES)
    (a, s), (b, t) = ((TIMES[k == Y].mean(), TIMES[k == Y].std()) for k in (1, 2))
    right = np.log(t / s) + (s**2 + (a - b) ** 2) / (2 * t**2) - 0.5
    assert_allclose(expfam.kl(joint.member(1), joint.member(2)), right, rtol=1e-6)
    again = expfam.mixture([joint.member(k) for k in range(3)])
    assert_allclose(expfam.predict_proba(again, TIMES), expfam.predict_proba(joint, TIMES), 0, 1e-6)


@pytest.mark.slow
def test_em_and_hmms_take_the_steps_of_float64():
    few = np.where(np.arange(300) < 30, Y, -1)
    x, states, known = TIMES.reshape(10, 30, 1), Y.reshape(10, 30), few.reshape(10, 30)

    def results():
        mixture = expfam.fit_mixture(KEY, NAIVE, TIMES, few, num_classes=3)
        em = expfam.fit_hmm_em(KEY, NAIVE, x, known, num_states=3, transition_smoothing=50)
        hmm = expfam.fit_hmm(NAIVE, x, states, num_states=3, transition_smoothing=50)
        probs = [crf.marginals(expfam.to_chain(model, x)) for model in (em.model, hmm)]
        found = (
            [mixture.objective, em.objective],
            [expfam.predict_proba(mixture.model, TIMES), *probs],
        )
        return jax.device_get(found)

    objectives, probs = results()
    with jax.enable_x64():
        right_objectives, right_probs = results()
    assert_allclose(objectives, right_objectives, rtol=1e-6)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), probs, right_probs)


def test_tilts_and_prior_shifts_of_a_model_on_unix_times():
    x = 1.7e9 + 300 * NOISE[:, :1]
    model, scores = jlogit.Logistic(np.array([1 / 300]), np.array(-1.7e9 / 300)), NOISE[:, 0]
    normal = expfam.fit(NAIVE, x, Y > 0).member(0)
    for base in x, normal:
        joint = expfam.from_logistic(model, base)
        assert_allclose(expfam.predict_proba(joint, x), special.expit(scores), atol=1e-4)
        again = jlogit.predict_proba(expfam.to_logistic(joint), x)
        assert_allclose(again, special.expit(scores), atol=1e-4)
    right = special.log_softmax(np.logaddexp(0, scores))
    assert_allclose(expfam.log_prob(expfam.from_logistic(model, x), x), right, atol=1e-4)

    shifted = expfam.shift_priors(model, [1, 1], [1, 3])
    assert_allclose(jlogit.predict_proba(shifted, x), special.expit(scores + np.log(3)), atol=1e-4)
    found, share = expfam.fit_prior_shift(model, x + 200, [1, 1]), 0.5
    for _ in range(500):
        probs = special.expit(scores + 2 / 3 + special.logit(share))
        share = (probs.sum() + 0.5) / 301
    assert_allclose(found.class_priors[1], share, atol=1e-4)
    assert_allclose(jlogit.predict_proba(found.model, x + 200), probs, atol=1e-4)


def test_kernels_on_clusters_that_share_no_origin():
    x, y, kernel = TIMES[:60], NOISE[:60, 0] + NOISE[:60, 1] > 0, kernels.RBF(30.0)
    gram = np.exp(-(((x - x.T) / 30) ** 2) / 2)
    assert_allclose(kernels.gram(kernel, x), gram, atol=1e-6)
    features = kernels.nystrom(KEY, kernel, x, 60)
    assert_allclose(np.inner(features(x), features(x)), gram, atol=1e-6)
    estimator = KernelLogisticRegression(kernel).fit(x, y)
    near = np.where(x > 1e9, x - 1.7e9 + 1000, x)
    right = KernelLogisticRegression(kernel).fit(near, y).predict_proba(near)[:, 1]
    for model in (
        estimator.model_,
        kernels.fit(kernel, x, y).model,
        kernels.fit(features, x, y).model,
    ):
        assert model.needs_float64
        assert_allclose(kernels.predict_proba(model, x), right, atol=1e-4)
        assert_allclose(jlogit.predict_proba(model.linear, model.features(x)), right, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "x", "peer"),
    [
        ("lda", 1.7e9 + 300 * NOISE[:, :1] + 200 * Y[:, None], None),
        ("gaussian", TIMES, naive_bayes.GaussianNB(var_smoothing=0)),
        ("multinomial", COUNTS, naive_bayes.MultinomialNB()),
    ],
)
def test_an_estimators_joint_gives_its_probabilities_with_or_without_a_flag(family, x, peer):
    estimator = GenerativeClassifier(family).fit(x, Y)
    joint, right = estimator.joint_, (peer.fit(x, Y) if peer else estimator).predict_proba(x)
    assert joint.needs_float64
    for given in joint, dataclasses.replace(joint, needs_float64=False):
        assert_allclose(expfam.predict_proba(given, x), right, atol=1e-4)
