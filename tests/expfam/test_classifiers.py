"""Fits against scikit-learn, columns far from zero, batches and bad input."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from sklearn import naive_bayes
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import jlogit
from jlogit import expfam

RNG = np.random.default_rng(0)
Y = RNG.choice(3, 300, p=[0.5, 0.3, 0.2])
# On a grid that float32 holds exactly at an offset of a million.
X = np.round(16 * (RNG.normal(size=(300, 3)) * (1 + Y[:, None] / 2) + Y[:, None] * [1, 0, -1])) / 16
COUNTS = RNG.poisson(RNG.gamma(1, 1, (3, 3))[Y])
WEIGHTS = RNG.integers(0, 3, 300)
LDA, QDA, NAIVE = map(expfam.Gaussian, ("shared", "per_class", "diagonal"))


def fit(family, x, y=Y, **options):
    return expfam.fit(family, x, y, num_classes=3, **options)


@pytest.mark.parametrize(
    ("family", "x", "options", "peer"),
    [
        (LDA, X, {}, LinearDiscriminantAnalysis("lsqr")),
        (LDA, X, {"shrinkage": 0.3}, LinearDiscriminantAnalysis("lsqr", 0.3)),
        (QDA, X, {"shrinkage": 0.3}, QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.3)),
        (NAIVE, X, {"ridge": 0.1 * X.var(0).max()}, naive_bayes.GaussianNB(var_smoothing=0.1)),
        (
            expfam.Bernoulli(),
            sparse.csr_array(COUNTS > 0),
            {"smoothing": 1},
            naive_bayes.BernoulliNB(),
        ),
        (expfam.Multinomial(), COUNTS, {"smoothing": 1}, naive_bayes.MultinomialNB()),
        (expfam.Categorical(3), COUNTS % 3, {"smoothing": 1}, naive_bayes.CategoricalNB()),
    ],
)
def test_probabilities_equal_scikit_learns(family, x, options, peer):
    probs = expfam.predict_proba(fit(family, x, **options), x)
    assert_allclose(probs, peer.fit(x, Y).predict_proba(x), atol=1e-5)


def test_an_unbiased_covariance_is_numpys():
    root = np.asarray(fit(expfam.Gaussian("per_class", unbiased=True), X).params.root)[1]
    assert_allclose(root @ root.T, np.cov(X[Y == 1].T), atol=1e-5)


def test_raw_breast_cancer_agrees_with_float64():
    table = jlogit.datasets.breast_cancer()
    peer = QuadraticDiscriminantAnalysis(solver="eigen", tol=0).fit(table.x, table.y)
    probs = expfam.predict_proba(expfam.fit(QDA, table.x, 2 * table.y - 1), table.x)
    assert_allclose(probs, peer.predict_proba(table.x)[:, 1], atol=1e-3)


@pytest.mark.parametrize("family", [LDA, QDA, NAIVE], ids=lambda family: family.covariance)
def test_offsets_change_nothing_in_fits_batches_or_the_logistic_model(family):
    right = expfam.predict_proba(fit(family, X), X)
    order = np.argsort(Y)
    for x in (np.float32(X + 1e6), X + np.array([1.7e9, 0, -1e8 - 3])):
        # Padding by zero weights gives batches of one shape, some of which lack a class.
        batches = [
            expfam.statistics(family, x[order], Y[order], num_classes=3, sample_weight=used)
            for used in np.arange(300) // 120 == np.arange(4)[:, None]
        ]
        for joint in (fit(family, x), expfam.estimate(expfam.merge(*batches[::-1]))):
            assert_allclose(expfam.predict_proba(joint, x), right, atol=1e-5)
            logistic = jlogit.predict_proba(expfam.to_logistic(joint), expfam.features(joint, x))
            assert_allclose(logistic, right, atol=1e-5)


def test_lda_acts_on_raw_columns():
    joint = fit(LDA, X + 50)
    assert_allclose(expfam.features(joint, X), X)
    peer = LinearDiscriminantAnalysis("lsqr").fit(X + 50, Y)
    assert_allclose(expfam.to_logistic(joint).coef, (peer.coef_ - peer.coef_.mean(0)).T, atol=1e-5)


def test_a_distant_class_leaves_close_ones_apart_and_the_logistic_model_warns_beyond_float64():
    near, far = (fit(LDA, X + gap * (Y == 2)[:, None]) for gap in (64, 16384))
    odds = [np.diff(expfam.predict_log_proba(joint, X)[:, :2]) for joint in (near, far)]
    assert_allclose(*odds, atol=1e-2)
    with pytest.warns(RuntimeWarning, match="scores round by"):
        expfam.to_logistic(fit(LDA, X + 1e9 * (Y == 2)[:, None]))


@pytest.mark.parametrize("family", [QDA, NAIVE], ids=lambda family: family.covariance)
def test_a_huge_class_or_a_constant_column_leaves_the_others_their_digits(family):
    x = np.c_[np.where(Y == 2, 1e9 + 1e8 * X[:, 0], 100 + X[:, 0]), X[:, 1], np.zeros(300)]
    new = np.c_[x[:, :2], Y * X[:, 2]]
    scores = np.log(np.bincount(Y))
    for k in range(3):
        rows = x[k == Y, :2]
        mean, sd = rows.mean(0), rows.std(0)
        normal = stats.multivariate_normal(cov=np.corrcoef(rows.T) if family is QDA else np.eye(2))
        own = normal.logpdf((x[:, :2] - mean) / sd) - np.log(sd).sum()
        scores = scores + np.outer(own, np.arange(3) == k)
    joint, right = fit(family, x, ridge=1e-9), special.softmax(scores, 1)
    assert_allclose(expfam.predict_proba(joint, new), right, atol=1e-4)


def test_one_classs_huge_coefficient_stays_out_of_the_others():
    x = np.c_[X[:, :2], np.where(Y == 2, 0, X[:, 2] + 8)]
    joint = fit(NAIVE, x, ridge=1e-9)
    logistic = jlogit.predict_proba(expfam.to_logistic(joint), expfam.features(joint, x))
    assert_allclose(logistic, expfam.predict_proba(joint, x), atol=1e-4)


@pytest.mark.parametrize("rates", [[100, 110, 1e9], [0, 1e6, 1.001e6]])
def test_two_close_poisson_classes_stay_apart_beside_a_distant_third(rates):
    x = np.c_[np.random.default_rng(0).poisson(np.array(rates)[Y]), COUNTS[:, 1:]]
    means = np.array([x[k == Y].mean(0) for k in range(3)])
    scores = stats.poisson(means).logpmf(x[:, None]).sum(2) + np.log(np.bincount(Y))
    probs = expfam.predict_proba(fit(expfam.Poisson(), x), x)
    assert_allclose(probs, special.softmax(scores, 1), atol=1e-3)


def test_thousands_of_categorical_columns_keep_their_digits():
    x, new = np.random.default_rng(0).integers(3, size=(2, 300, 3000))
    probs = expfam.predict_proba(fit(expfam.Categorical(3), x, smoothing=1), new)
    assert_allclose(probs, naive_bayes.CategoricalNB().fit(x, Y).predict_proba(new), atol=2e-4)


@pytest.mark.optimised
def test_the_compiler_cannot_cancel_a_constant_shift():
    x = X[:, :1] + 1.7e9
    joint = jax.jit(lambda y: fit(NAIVE, x, y))(Y)
    means = np.float64(joint.params.offset) + np.float64(joint.family.origin)
    assert_allclose(means, [x[k == Y].mean(0) for k in range(3)], rtol=0, atol=1e-4)


def test_large_counts_and_narrow_gammas_keep_their_digits():
    x = np.c_[RNG.poisson(1e6 + 500 * Y), RNG.gamma(1e6, 1 + Y / 2000)].astype(np.float32)
    joint = fit(expfam.Product([expfam.Poisson(), expfam.Gamma()], [0, 1]), x)
    x, rows = np.float64(x), np.float64(x[Y == 0])
    gamma = stats.gamma(*stats.gamma.fit(rows[:, 1], floc=0))
    right = stats.poisson(rows[:, 0].mean()).logpmf(x[:, 0]) + gamma.logpdf(x[:, 1])
    assert_allclose(expfam.log_prob(joint.member(0), x), right, atol=2e-3)


def test_weights_repeat_rows_and_a_row_of_weight_zero_may_hold_anything():
    joint = fit(QDA, np.where(WEIGHTS[:, None] > 0, X, np.nan), sample_weight=WEIGHTS)
    rows, labels = np.repeat(X, WEIGHTS, 0), np.repeat(Y, WEIGHTS)
    peer = QuadraticDiscriminantAnalysis(solver="eigen").fit(rows, labels)
    assert_allclose(expfam.predict_proba(joint, X), peer.predict_proba(X), atol=1e-5)
    filled = fit(NAIVE, np.where(WEIGHTS[:, None] > 0, X, 1e37), sample_weight=WEIGHTS)
    assert_allclose(filled.params.offset + filled.family.origin, peer.means_, atol=1e-5)


@pytest.mark.optimised
def test_many_sorted_rows_keep_their_variance():
    x = np.float32(
        np.sort(RNG.normal(1e6, 3, (300_007, 2)), 0) + [0, 1] * RNG.normal(size=(300_007, 1))
    )
    y = np.arange(len(x)) % 1000 < 1
    joint = expfam.fit(QDA, x, y, sample_weight=np.full(len(x), 0.1))
    for k, root in enumerate(np.asarray(joint.params.root)):
        assert_allclose(root @ root.T, np.cov(np.float64(x[y == k]).T, bias=True), rtol=1e-5)
    assert_allclose(joint.priors[1], y.mean(), rtol=1e-5)


def test_sparse_counts_equal_scipy_with_a_full_column_and_impossible_values():
    x = np.c_[COUNTS[:, 0] * (Y > 0), 5 + COUNTS[:, 1] % 2, COUNTS[:, 2]]
    matrix = jlogit.as_sparse(sparse.csr_array(x))
    joint = fit(expfam.Poisson(), matrix)
    rates = np.array([x[k == Y].mean(0) for k in range(3)])
    scores = stats.poisson(rates).logpmf(x[:, None]).sum(2) + np.log(np.bincount(Y) / 300)
    assert_allclose(
        expfam.log_prob(joint, matrix, (Y + 1) % 3), scores[range(300), (Y + 1) % 3], 1e-5
    )
    assert_allclose(expfam.log_prob(joint, x), special.logsumexp(scores, 1), 1e-5)
    assert expfam.features(joint, matrix) is matrix
    with pytest.raises(ValueError, match=r"class 0 has an infinite coefficient for feature 0"):
        expfam.to_logistic(joint)


def test_qda_prediction_needs_no_rows_x_columns_squared():
    x = jax.ShapeDtypeStruct((100_000, 50), np.float32)
    joint = jax.eval_shape(lambda x: fit(QDA, x, np.arange(100_000) % 3), x)
    analysis = jax.jit(expfam.predict_proba).lower(joint, x).compile().memory_analysis()
    assert analysis.temp_size_in_bytes < 2 * 100_000 * 50 * 4


LINE = np.where((Y == 1)[:, None], X[:, :1] * [1, 0.3, -1.7] + 5, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(QDA, LINE), r"class 1 .*singular, as column [012]"),
        (lambda: fit(LDA, np.c_[X[:, :2], 0.1 * Y]), "shared covariance is singular, as column 2"),
        (lambda: fit(NAIVE, np.c_[X[:, :2], np.where(Y == 2, 0.1, X[:, 2])]), "class 2 .*column 2"),
        (lambda: fit(QDA, X, Y % 2), "class 2 is empty"),
        (lambda: fit(LDA, X, Y + 1), "bad label"),
        (lambda: fit(LDA, X * [1, np.nan, 1]), r"x\[0, 1\] is nan.*column 1"),
        (lambda: fit(QDA, X, sample_weight=WEIGHTS - 1), "must not be negative"),
        (lambda: fit(expfam.Multinomial(), COUNTS * [1, 1, -1]), "support of column 2"),
        (lambda: fit(expfam.Categorical(3), COUNTS % [3, 4, 3]), "column 1: .* 0 to 2"),
        (lambda: expfam.predict_proba(fit(QDA, X), X + np.array([0, 0, np.inf])), "column 2"),
        (lambda: expfam.predict_proba(fit(QDA, X), X[:, :2]), "2 columns but the model has 3"),
        (lambda: fit(LDA, sparse.csr_array(X)), "toarray"),
        (lambda: fit(LDA, X, smoothing=1), "takes shrinkage and ridge"),
        (lambda: fit(LDA, X, priors=[1, 1, 1]), "sums to 3"),
        (lambda: fit(expfam.Gaussian("full"), X), "per_class"),
        (lambda: fit(expfam.Gaussian, X), "pass an instance"),
        (lambda: fit(expfam.Product([LDA], [[0, 1]]), X), "each of 0 to 2 once"),
        (lambda: expfam.Product([LDA], [["age", "dose"]]), "each family's positions"),
        (lambda: fit(QDA, np.zeros((3, 20_000)), [0, 1, 2]), "past the limit"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.optimised
def test_a_full_set_of_dummies_is_singular_among_many_rows():
    for rng in map(np.random.default_rng, range(8)):
        x, y = np.eye(4)[rng.integers(4, size=20_000)], rng.integers(3, size=20_000)
        with pytest.raises(ValueError, match="singular"):
            fit(LDA, x, y)


def test_shrinkage_mends_a_class_on_a_line():
    assert np.isfinite(expfam.predict_log_proba(fit(QDA, LINE, shrinkage=0.01), LINE)).all()


def test_under_a_trace_a_fault_spoils_only_its_own_fit_or_row():
    means = jax.jit(jax.vmap(lambda x: fit(QDA, x).means))(np.stack([X, LINE]))
    assert_allclose(means[0], [X[k == Y].mean(0) for k in range(3)], atol=1e-5)
    assert np.isnan(means[1]).all()

    def loss(joint):
        values = expfam.predict_log_proba(joint, np.r_[[[np.nan, 0, 0]], X[:3]])
        return values[1:, 0].sum(), values

    gradient, values = jax.jit(jax.grad(loss, has_aux=True))(fit(QDA, X))
    assert np.isnan(values).all(1).tolist() == [True, False, False, False]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_a_repeated_call_does_not_compile_and_empty_batches_pass(compilations):
    expfam.predict_proba(fit(LDA, X), X)
    with compilations() as events:
        joint = fit(expfam.Gaussian("shared"), X + 1, shrinkage=1)
        expfam.predict_proba(joint, X)
    assert not events
    assert expfam.predict_proba(joint, X[:0]).shape == (0, 3)
    assert not np.any(expfam.statistics(LDA, X[:0], Y[:0], num_classes=3).weights)
