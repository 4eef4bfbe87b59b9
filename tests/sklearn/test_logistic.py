"""The linear estimators against scikit-learn's and against published values."""

import pickle
import warnings

import jax
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from sklearn import exceptions, linear_model, metrics
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import get_scorer, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.fixes import parse_version

import jlogit
from jlogit.sklearn import LogisticRegression, LogisticRegressionCV

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 5))
SCORES = X @ RNG.normal(size=(5, 3)) + [1, 0, -1] + RNG.gumbel(size=(200, 3))
Y2 = np.where(SCORES[:, 0] > SCORES[:, 1], "yes", "no")
Y3 = np.array([7, 3, 5])[SCORES.argmax(1)]
WEIGHT = RNG.integers(0, 4, 200)
D_X, D_Y = np.repeat([[0.0], [1.0]], 4, 0), np.array([1, 0, 0, 0, 1, 1, 1, 0])
EXACT = {"tol": 1e-10, "max_iter": 10_000}
IS_OLD_PEER = parse_version(sklearn.__version__) < parse_version("1.9")


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y2, {}),
        (Y2, {"C": np.inf}),
        (Y2, {"C": 0.1, "class_weight": "balanced"}),
        (Y2, {"class_weight": {"yes": 3}}),
        (Y2, {"C": 0.05, "l1_ratio": 1.0, "solver": "saga"}),
        (Y2, {"C": 0.05, "l1_ratio": 0.4, "solver": "saga"}),
        (Y2, {"fit_intercept": False}),
        (Y2, {"C": 0.02, "solver": "liblinear", "intercept_scaling": 2.0}),
        (Y3, {"C": 0.3, "class_weight": "balanced", "solver": "newton-cg"}),
    ],
)
def test_fits_equal_scikit_learns(y, options):
    ours = LogisticRegression(**options).fit(X, y, WEIGHT)
    peer = linear_model.LogisticRegression(**options, **EXACT, random_state=0)
    with warnings.catch_warnings():
        if IS_OLD_PEER:
            # scikit-learn 1.8 takes C=inf for penalty=None, and warns that this ignores C.
            warnings.filterwarnings("ignore", "Setting penalty=None will ignore")
        peer.fit(X, y, WEIGHT)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-4, strict=True)
    assert_array_equal(ours.coef_ == 0, peer.coef_ == 0)
    assert_array_equal(ours.classes_, peer.classes_)
    assert_array_equal(ours.predict(X), peer.predict(X))
    for name in ("decision_function", "predict_proba", "predict_log_proba"):
        assert_allclose(getattr(ours, name)(X), getattr(peer, name)(X), atol=1e-3, strict=True)
    assert ours.n_iter_.shape == peer.n_iter_.shape


@pytest.mark.parametrize(
    ("spelled", "meant"),
    [
        ({"penalty": None}, {"C": np.inf}),
        ({"penalty": "l1", "C": 0.1}, {"l1_ratio": 1, "C": 0.1}),
        ({"penalty": "elasticnet", "l1_ratio": 0.5}, {"l1_ratio": 0.5}),
        ({"alpha": 4}, {"C": 0.25}),
        ({"alpha": 0}, {"C": np.inf}),
        ({"solver": "sag", "n_jobs": -1, "random_state": 3, "multi_class": "ovr"}, {}),
    ],
)
def test_other_spellings(spelled, meant):
    first, second = (LogisticRegression(**options).fit(X, Y2) for options in (spelled, meant))
    assert_array_equal(first.coef_, second.coef_)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y3, {"solver": "liblinear"}, "OneVsRestClassifier"),
        (Y3, {"multi_class": "ovr"}, "OneVsRestClassifier"),
        (Y3, {"link": "probit"}, "leave link out"),
        (Y3, {"firth": True}, "finite C"),
        (Y2, {"multi_class": "multinomial"}, "C doubled"),
        (Y2, {"dual": True}, "leave dual out"),
        (Y2, {"firth": True, "l1_ratio": 1}, "set l1_ratio to 0"),
        (Y2, {"firth": True, "penalty": "l1"}, "leave penalty out"),
        (Y2, {"firth": True, "class_weight": {"no": 0}}, "leave firth out"),
        (Y2, {"class_weight": {"no": 0, "yes": 0}}, "every row has weight zero"),
        (Y2, {"C": 0}, "C is 0"),
        (Y2, {"C": 2, "alpha": 2}, "only one"),
        (Y2, {"l1_ratio": 2}, "at most 1"),
        (Y2, {"link": "log"}, "'probit'"),
        (Y2, {"solver": "adam"}, "'auto'"),
        (Y2, {"class_weight": {"Yes": 2}}, "names 'Yes'"),
        (Y2, {"max_iter": 0}, "max_iter"),
    ],
)
def test_an_argument_that_cannot_be_honoured_names_the_remedy(y, options, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**options).fit(X, y)


def test_a_failed_refit_leaves_no_mixture_of_two_models():
    model = LogisticRegression().fit(X, Y2)
    with pytest.raises(ValueError, match="negative"):
        model.fit(X, Y3, -WEIGHT)
    with pytest.raises(exceptions.NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": None, "C": 4}, "Setting penalty=None will ignore the C and l1_ratio"),
        ({"penalty": "l2", "l1_ratio": 0.5}, "l1_ratio parameter is only used when penalty is"),
        ({"C": np.inf, "l1_ratio": 0.5}, "l1_ratio parameter is only used when penalty is"),
    ],
)
def test_an_ignored_argument_gives_scikit_learns_warning(options, message):
    # From 1.10 scikit-learn has neither the argument `penalty` nor these warnings.
    warns = "penalty" in linear_model.LogisticRegression().get_params()
    given = options if warns else {"C": 1.0 if options.get("penalty") else np.inf}
    with warnings.catch_warnings(record=True, action="always") as expected:
        peer = linear_model.LogisticRegression(**given, **EXACT).fit(X, Y2)
    assert any(str(warning.message).startswith(message) for warning in expected) == warns
    with pytest.warns(UserWarning, match=f"^{message}") as caught:
        assert_allclose(LogisticRegression(**options).fit(X, Y2).coef_, peer.coef_, atol=1e-4)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", [LogisticRegression, LogisticRegressionCV])
def test_scikit_learns_defaults_can_be_passed_on(kind):
    peer = getattr(linear_model, kind.__name__)()
    ours = kind(**peer.get_params()).fit(X, Y2)
    peer.set_params(**EXACT).fit(X, Y2)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-4)
    assert (ours.score(X, Y2), ours.n_iter_.shape) == (peer.score(X, Y2), peer.n_iter_.shape)


@pytest.mark.parametrize(
    ("options", "remedy", "cure"),
    [
        ({"C": np.inf}, "use a smaller, finite C", {"C": 1}),
        ({"alpha": 0}, "raise alpha", {"alpha": 1}),
        ({"penalty": None}, "leave penalty out and use", {"penalty": "auto"}),
    ],
)
def test_the_remedy_for_separation_is_in_the_arguments_in_force(options, remedy, cure):
    with pytest.warns(jlogit.ConvergenceWarning, match=remedy):
        model = LogisticRegression(**options).fit(X, X[:, 0] > 0)
    assert remedy in model.summary().notes[0]
    assert model.set_params(**cure).fit(X, X[:, 0] > 0).result_.converged


def test_float64_keeps_a_large_offset_and_changes_no_setting():
    far = X * [86400, 1, 1, 1, 1] + [1.7e12, 0, 0, 0, 0]
    near, model = (LogisticRegression(C=np.inf).fit(x, Y2) for x in (X, far))
    assert_allclose(model.predict_proba(far), near.predict_proba(X), atol=1e-6)
    assert_allclose(model.summary().z.coef, near.summary().z.coef, rtol=1e-5)
    assert not jax.config.jax_enable_x64


def test_float32_stays_float32_on_raw_columns():
    x, y = load_breast_cancer(return_X_y=True)
    model = LogisticRegression().fit(x.astype(np.float32), y)
    assert model.coef_.dtype == model.predict_proba(x.astype(np.float32)).dtype == np.float32
    assert model.result_.objective == pytest.approx(53.7946, abs=1e-3)


def test_a_link_shapes_every_prediction():
    model = LogisticRegression(C=np.inf, link="cloglog").fit(D_X, D_Y)
    assert_allclose(model.predict_proba([[0], [1]]), [[0.75, 0.25], [0.25, 0.75]], atol=1e-6)
    grid = np.linspace(0, 1, 50)[:, None]
    chance = model.predict_proba(grid)[:, 1]
    assert_allclose(chance, stats.gumbel_l.cdf(grid @ model.coef_[0] + model.intercept_))
    assert_array_equal(model.decision_function(grid) > 0, chance > 0.5)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(grid), chance > 0.5)


def test_clones_share_a_custom_link():
    link = jlogit.links.from_log_cdf(jax.nn.log_sigmoid)
    assert clone(LogisticRegression(link=link)).link is link


def test_firth_is_finite_on_separated_data():
    x, y = [[0], [0], [0], [0], [1], [1]], [0, 1, 0, 1, 1, 1]
    model = LogisticRegression(C=np.inf, firth=True).fit(x, y)
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], [0, 1.609438], atol=1e-4)


@pytest.mark.parametrize("kind", [exceptions.ConvergenceWarning, jlogit.ConvergenceWarning])
def test_running_out_of_steps_warns_in_both_libraries_terms(kind):
    with pytest.warns(kind, match="raise max_iter") as caught:
        LogisticRegression(max_iter=1).fit(X, Y2)
    assert caught[0].filename == __file__


def test_a_warm_start_saves_steps():
    model = LogisticRegression(warm_start=True)
    cold = model.fit(X, Y2).n_iter_
    assert model.set_params(C=1.01).fit(X, Y2).n_iter_ < cold
    assert_allclose(model.coef_, LogisticRegression(C=1.01).fit(X, Y2).coef_, atol=1e-6)
    assert model.fit(X[:, :3], Y2).coef_.shape == (1, 3)


@pytest.mark.parametrize("y", [Y2, Y3])
def test_a_warm_start_reads_coefficients_set_by_hand(y):
    peer = linear_model.LogisticRegression(**EXACT).fit(X, y)
    model = LogisticRegression(warm_start=True)
    model.coef_, model.intercept_ = peer.coef_, peer.intercept_
    assert model.fit(X, y).n_iter_ <= 1
    assert_allclose(model.coef_, peer.coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "options", "weights"),
    [(0.1, {}, None), (100, {}, "sampling"), (1, {"class_weight": {0: 7, 1: 7}}, None)],
)
def test_sampling_weights_give_an_error_that_ignores_their_scale(scale, options, weights):
    i = np.arange(24)
    x = (7 * i % 24) / 6 - 2
    y, weight = (x + 0.8 * (5 * i % 7 - 3) > 0).astype(int), scale * (1 + 3 * i % 5)
    model = LogisticRegression(C=np.inf, **options).fit(x[:, None], y, weight)
    assert model.summary(weights=weights).std_err.coef[0] == pytest.approx(0.855434, abs=1e-5)


def test_class_weights_are_never_frequencies():
    model = LogisticRegression(class_weight={"no": 2}).fit(X, Y2)
    with pytest.raises(ValueError, match="leave weights out"):
        model.summary(weights="frequency")
    assert model.summary(covariance="model").notes[-1].endswith("pass covariance='robust'.")


def test_the_summary_needs_no_data_until_pickled():
    model = LogisticRegression(C=np.inf).fit(D_X, np.where(D_Y, "yes", "no"))
    table = model.summary()
    assert_allclose([table.std_err.intercept, *table.std_err.coef], [1.154701, 1.632993], 1e-5)
    assert "positive class: yes" in str(table)
    copy = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match=r"summary\(X, y\)"):
        copy.summary()
    assert str(copy.summary(D_X, np.where(D_Y, "yes", "no"))) == str(model.summary())


def test_the_model_works_in_the_functional_calls():
    model = LogisticRegression().fit(X, Y3)
    assert_allclose(jlogit.predict_proba(model.model_, X), model.predict_proba(X), atol=1e-5)


def test_a_search_over_uneven_folds_compiles_nothing_new(compilations, compiled):
    LogisticRegression().fit(X, Y2)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression()),
        {
            "logisticregression__C": [1e-3, 1],
            "logisticregression__class_weight": [None, "balanced"],
        },
        cv=7,
        scoring="neg_log_loss",
    )
    with compilations() as events:
        search.fit(X, Y2)
    assert not events
    assert search.best_params_["logisticregression__C"] == 1


def test_sparse_folds_with_their_own_vocabularies_share_a_program(compilations, compiled):
    rng = np.random.default_rng(1)
    counts = rng.random((600, 700)) < np.outer(rng.random(600) ** 2, 4 / np.arange(1, 701) ** 0.7)
    x = sparse.csr_array(counts * rng.random(counts.shape))
    y = rng.random(600) < special.expit(x @ rng.normal(size=700))
    with compilations() as events:
        for train, _ in KFold(7).split(x):
            part = x[train][:, x[train].sum(0) > 0]
            ours = LogisticRegression().fit(part, y[train])
            peer = linear_model.LogisticRegression(**EXACT).fit(part, y[train])
            assert_allclose(ours.coef_, peer.coef_, atol=1e-3)
    assert len(events) == 1


@pytest.mark.slow
def test_a_narrow_sparse_table_with_a_far_column_equals_the_dense_fit():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(9000, 20)) * (rng.random((9000, 20)) < np.linspace(0.001, 0.9, 20))
    y = rng.random(9000) < special.expit(x.sum(1))
    x[:, 0] = 1e6 + rng.normal(size=9000)
    dense, stored = (LogisticRegression().fit(table, y) for table in (x, sparse.csr_array(x)))
    assert_allclose(stored.predict_proba(x), dense.predict_proba(x), atol=1e-4)
    assert_allclose(stored.summary().std_err.coef, dense.summary().std_err.coef, rtol=1e-3)


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y2, {"l1_ratios": [0.3, 1.0], "solver": "saga", "scoring": "neg_log_loss"}),
        (Y2, {"l1_ratios": [0.0], "scoring": "recall", "class_weight": "balanced", "refit": False}),
        (Y3, {"l1_ratios": [0.0], "scoring": "accuracy", "solver": "newton-cg"}),
    ],
)
def test_cross_validation_equals_scikit_learns(y, options, legacy):
    options = {"Cs": [1.0, 0.03, 0.2], "cv": 3, "use_legacy_attributes": legacy, **options}
    ours = LogisticRegressionCV(**options).fit(X, y, WEIGHT + 1)
    if IS_OLD_PEER and options["scoring"] == "recall":
        # scikit-learn 1.8 refuses this score on strings, so both go on with the classes' indices.
        on_strings, y = ours, (y == "yes").astype(int)
        ours = LogisticRegressionCV(**options).fit(X, y, WEIGHT + 1)
        assert_array_equal(on_strings.coef_, ours.coef_)
    peer = linear_model.LogisticRegressionCV(**options, **EXACT).fit(X, y, WEIGHT + 1)
    for name in ("C_", "Cs_", "l1_ratio_", "scores_", "coefs_paths_", "coef_", "intercept_"):
        got, right = getattr(ours, name), getattr(peer, name)
        if isinstance(right, dict):
            assert list(got) == list(right)
            got, right = list(got.values()), list(right.values())
        assert_allclose(got, right, atol=2e-4, strict=True, err_msg=name)
    assert ours.n_iter_.shape == peer.n_iter_.shape


def test_cross_validation_keeps_groups_and_shows_progress(capsys):
    pytest.importorskip("tqdm")
    groups, splitter = np.arange(200) // 10, GroupKFold(4)
    search = LogisticRegressionCV(alphas=[2.0], cv=splitter, use_legacy_attributes=False)
    search.fit(X, Y2, groups=groups)
    right = cross_val_score(LogisticRegression(C=0.5), X, Y2, groups=groups, cv=splitter)
    assert_allclose(search.scores_.ravel(), right)
    assert (search.C_, search.alpha_, search.summary().num_observations) == (0.5, 2, 200)
    assert capsys.readouterr().err == ""
    clone(search).set_params(verbose=1).fit(X, Y2, groups=groups)
    assert "4/4" in capsys.readouterr().err


def test_a_fold_without_weight_is_named():
    with pytest.raises(ValueError, match="in fold 0, every row has weight zero"):
        LogisticRegressionCV(cv=KFold(2)).fit(X, Y2, np.arange(200) < 100)


def test_a_scorer_sees_each_fits_arguments():
    def scorer(estimator, x, y):
        assert estimator.class_weight == "balanced" and estimator.n_iter_ > 0
        return -abs(estimator.C - 3) - abs(estimator.l1_ratio - 0.5)

    search = LogisticRegressionCV(
        Cs=[1, 3, 9], l1_ratios=[0.1, 0.5], cv=2, scoring=scorer, class_weight="balanced"
    )
    search.set_params(use_legacy_attributes=False).fit(X, Y2)
    assert (search.C_, search.l1_ratio_) == (3, 0.5)


@pytest.mark.parametrize("requested", [True, False])
def test_routing_gives_the_splitter_and_the_scorer_what_they_request(requested):
    groups, weight, scores = np.arange(200) // 10, WEIGHT + 1, []
    for kind, options in (LogisticRegressionCV, {}), (linear_model.LogisticRegressionCV, EXACT):
        with sklearn.config_context(enable_metadata_routing=True):
            scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=requested)
            search = kind(Cs=[0.1, 1], cv=GroupKFold(3), scoring=scorer, **options)
            search.set_params(l1_ratios=[0.0], use_legacy_attributes=False)
            search.set_fit_request(sample_weight=True)
            make_pipeline(search).fit(X, Y2, groups=groups, sample_weight=weight)
            held = {"sample_weight": weight} if requested else {}
            scores.append([*search.scores_.ravel(), search.score(X, Y2, **held)])
    assert_allclose(*scores, atol=1e-5)


def test_metadata_needs_routing():
    with pytest.raises(ValueError, match=r"'site' only with .*enable_metadata_routing"):
        LogisticRegressionCV().fit(X, Y2, site=WEIGHT)


@pytest.mark.parametrize(
    ("scoring", "metric"),
    [
        ("d2_log_loss_score", metrics.d2_log_loss_score),
        ("d2_brier_score", metrics.d2_brier_score),
        (make_scorer(metrics.log_loss, response_method="predict_proba"), metrics.log_loss),
    ],
)
def test_a_test_fold_may_lack_a_class(scoring, metric):
    test = np.flatnonzero(Y3 != 5)[:40]
    train = np.setdiff1d(np.arange(200), test)
    search = LogisticRegressionCV(Cs=[1], cv=[(train, test)], scoring=scoring)
    search.set_params(use_legacy_attributes=False).fit(X, Y3)
    peer = linear_model.LogisticRegression(**EXACT).fit(X[train], Y3[train])
    right = metric(Y3[test], peer.predict_proba(X[test]), labels=[3, 5, 7])
    assert search.scores_.item() == pytest.approx(right, abs=1e-4)
    right = metric(Y3[test], search.predict_proba(X[test]), labels=[3, 5, 7])
    assert search.score(X[test], Y3[test]) == pytest.approx(right)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_a_fold_whose_score_is_undefined_does_not_decide():
    folds = list(KFold(3).split(X))
    lone = (np.arange(200), np.flatnonzero(Y2 == "no"))
    options = {"Cs": [1e-4, 1], "l1_ratios": [1], "scoring": "roc_auc"}
    assert LogisticRegressionCV(cv=[lone, *folds], **options).fit(X, Y2).C_ == 1
