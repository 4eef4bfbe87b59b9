"""The generative estimator against scikit-learn's."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import discriminant_analysis, naive_bayes
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import cross_val_score

from jlogit import expfam
from jlogit.sklearn import GenerativeClassifier

IRIS = load_iris()
X, Y = IRIS.data[10:], IRIS.target_names[IRIS.target[10:]]
COUNTS = np.round(X).astype(int)


@pytest.mark.parametrize(
    ("family", "peer", "x"),
    [
        ("lda", discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr"), X),
        ("gaussian", naive_bayes.GaussianNB(var_smoothing=0), X + 1e9),
        ("multinomial", naive_bayes.MultinomialNB(), COUNTS),
        ("bernoulli", naive_bayes.BernoulliNB(), COUNTS > 2),
        ("bernoulli", naive_bayes.BernoulliNB(), X - 2.5),
    ],
)
def test_probabilities_equal_scikit_learns(family, peer, x):
    model = pickle.loads(pickle.dumps(GenerativeClassifier(family).fit(x, Y)))
    right = peer.fit(x, Y).predict_proba(x)
    assert_allclose(model.predict_proba(x), right, atol=1e-5)
    assert_array_equal(model.predict(x), peer.predict(x))
    assert_allclose(model.priors_, [40 / 140, 50 / 140, 50 / 140])


def test_qda_is_bayes_rule_on_each_classs_own_normal():
    # The default QDA of scikit-learn divides by the rows less one before version 1.9.1.
    classes = [X[name == Y] for name in IRIS.target_names]
    normals = [stats.multivariate_normal(own.mean(0), np.cov(own.T, ddof=0)) for own in classes]
    joint = np.column_stack([normal.pdf(X) for normal in normals]) * list(map(len, classes))
    model = pickle.loads(pickle.dumps(GenerativeClassifier("qda").fit(X, Y)))
    assert_allclose(model.predict_proba(X), joint / joint.sum(1, keepdims=True), atol=1e-5)


def test_sparse_counts_equal_scikit_learns():
    rng = np.random.default_rng(0)
    x, y = sparse.csr_array(rng.poisson(8 / np.arange(1, 701), (300, 700))), rng.random(300) < 0.3
    model = GenerativeClassifier("multinomial", smoothing=0.5).fit(x, y)
    right = naive_bayes.MultinomialNB(alpha=0.5).fit(x, y)
    assert_allclose(model.predict_log_proba(x), right.predict_log_proba(x), atol=1e-9)


def test_uneven_folds_compile_nothing_new(compilations):
    GenerativeClassifier().fit(X[20:], Y[20:]).predict(X[:20])
    with compilations() as events:
        assert cross_val_score(GenerativeClassifier(), X, Y, cv=6).mean() > 0.95
    assert not events


def test_a_singular_covariance_names_the_class_and_the_column():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    frame.loc[Y == "versicolor", "c"] = 4.0
    with pytest.raises(ValueError, match=r"class 'versicolor' .* column 'c'"):
        GenerativeClassifier("qda").fit(frame, Y)
    assert GenerativeClassifier("qda", shrinkage=0.1).fit(frame, Y).score(frame, Y) > 0.9
    assert GenerativeClassifier("qda", fallback_variance=1e-3).fit(frame, Y).score(frame, Y) > 0.9
    with pytest.raises(ValueError, match=r"class 'versicolor' .* column 'c'"):
        GenerativeClassifier("gaussian", fallback_variance=0).fit(frame, Y)


@pytest.mark.parametrize(
    ("family", "peer"),
    [
        ("lda", discriminant_analysis.LinearDiscriminantAnalysis()),
        ("gaussian", naive_bayes.GaussianNB()),
    ],
)
def test_the_digits_fit_as_accurately_as_in_scikit_learn(family, peer):
    x, y = load_digits(return_X_y=True)
    model = GenerativeClassifier(family).fit(x, y)
    assert model.score(x, y) == pytest.approx(peer.fit(x, y).score(x, y), abs=0.01)
    units = 10.0 ** (np.arange(64) % 9 - 4)
    rescaled = GenerativeClassifier(family).fit(x * units, y).predict_proba(x * units)
    assert_allclose(rescaled, model.predict_proba(x), atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-3)])
@pytest.mark.parametrize("extra", [np.full(140, 0.1), X[:, 0], 3 * X[:, 0] - X[:, 1] / 7])
def test_a_redundant_column_leaves_lda_as_it_was(extra, dtype, tolerance):
    x = np.column_stack([X[:, :3], extra]).astype(dtype)
    right = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr").fit(X[:, :3], Y)
    got = GenerativeClassifier().fit(x, Y).predict_proba(x)
    assert_allclose(got, right.predict_proba(X[:, :3]), atol=tolerance)


@pytest.mark.parametrize(
    "family", ["gaussian", expfam.Product([expfam.Gaussian("diagonal")] * 2, [[0, 1], [2, 3]])]
)
def test_the_fallback_variance_acts_only_where_there_is_none(family):
    x = X * [1e-6, 1, 1, 1e6]
    x[Y == "versicolor", 2] = 4.0
    right = naive_bayes.GaussianNB(var_smoothing=0).fit(x, Y)
    right.var_[1, 2] = 1e-6 * x[:, 2].var()
    got = GenerativeClassifier(family).fit(x, Y).predict_log_proba(x)
    assert_allclose(got, right.predict_log_proba(x), rtol=1e-7, atol=1e-7)


def test_a_pickle_that_lacks_an_argument_has_its_default():
    model = GenerativeClassifier()
    del model.fallback_variance, model.binarize
    assert pickle.loads(pickle.dumps(model)).get_params() == GenerativeClassifier().get_params()
