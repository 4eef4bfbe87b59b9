"""The CRF estimator and its measures against sklearn-crfsuite's."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from jlogit.sklearn import CRF, metrics, scorers

RNG = np.random.default_rng(0)
TAGS = [np.sort(RNG.integers(0, 3, RNG.integers(1, 8))) for _ in range(40)]
WORDS = [[f"w{2 * tag + RNG.integers(4)}" for tag in tags] for tags in TAGS]
Y = [["ABC"[tag] for tag in tags] for tags in TAGS]


def features(sentences):
    return [
        [{"word": word, "first": i == 0, "place": i / 4} for i, word in enumerate(words)]
        for words in sentences
    ]


X = features(WORDS)


@pytest.fixture
def peer():
    return pytest.importorskip("sklearn_crfsuite")


def test_the_arguments_are_sklearn_crfsuites(peer):
    assert CRF().get_params() == peer.CRF().get_params()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "lbfgs", "c1": 0.3, "c2": 0.1, "all_possible_transitions": True},
        {"c2": 0.5, "all_possible_states": True, "min_freq": 0, "num_memories": 9},
        {"min_freq": 4, "delta": 1e-9},
    ],
)
def test_models_equal_sklearn_crfsuites(peer, options):
    ours = pickle.loads(pickle.dumps(CRF(**options).fit(X, Y)))
    right = peer.CRF(**options | {"delta": 1e-10, "epsilon": 1e-10}).fit(X, Y)
    assert ours.classes_ == right.classes_
    assert sorted(ours.attributes_) == sorted(right.attributes_)
    assert ours.num_attributes_ == right.num_attributes_
    for name in ("state_features_", "transition_features_"):
        got, expected = getattr(ours, name), getattr(right, name)
        for key in got | expected:
            assert got.get(key, 0) == pytest.approx(expected.get(key, 0), abs=1e-2), key
    assert ours.predict(X).tolist() == right.predict(X).tolist()
    assert ours.score(X, Y) == right.score(X, Y)
    marginals = (crf.predict_marginals_single(X[0]) for crf in (ours, right))
    for got, expected in zip(*marginals, strict=True):
        assert got == pytest.approx(expected, abs=2e-3)
    losses = [crf.training_log_.last_iteration["loss"] for crf in (ours, right)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(FunctionTransformer(features), CRF())
    search = GridSearchCV(pipeline, {"crf__c1": [100, 0.1]}, scoring=scorers.flat_accuracy, cv=2)
    assert search.fit(WORDS, Y).best_params_ == {"crf__c1": 0.1}


def test_progress_and_held_out_accuracy(capsys):
    pytest.importorskip("tqdm")
    with pytest.warns(ConvergenceWarning, match="raise max_iterations"):
        crf = CRF(max_iterations=3, verbose=True).fit(X, Y, X[:9], Y[:9])
    assert "3/3" in capsys.readouterr().err
    assert [step["num"] for step in crf.training_log_.iterations] == [1, 2, 3]
    assert crf.training_log_.last_iteration["item_accuracy_float"] == crf.score(X[:9], Y[:9])


def test_predictions_are_lists_whatever_the_lengths():
    crf = CRF().fit(X, Y)
    assert crf.predict([X[0], X[0]])[1] == crf.predict_single(X[0])
    assert crf.predict([[]]).tolist() == [[]]
    assert crf.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "ap"}, "algorithm='lbfgs'"),
        ({"gamma": 1}, "c1 and c2"),
        ({"model_filename": "ner.crfsuite"}, "jlogit.save"),
        ({"c2": -1}, "c2 is -1"),
    ],
)
def test_an_argument_that_cannot_be_honoured_names_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        CRF(**options).fit(X, Y)


def test_an_unfitted_crf_says_so():
    with pytest.raises(NotFittedError):
        CRF().predict(X)
    with pytest.raises(NotFittedError, match="files are not read"):
        CRF(model_filename="ner.crfsuite").predict(X)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flat_accuracy_score", {}),
        ("flat_precision_score", {"average": "macro"}),
        ("flat_recall_score", {"average": "macro"}),
        ("flat_f1_score", {"average": "weighted", "labels": ["A", "C"]}),
        ("flat_fbeta_score", {"average": "macro", "beta": 2}),
        ("flat_classification_report", {"labels": ["C", "A"], "digits": 3}),
        ("sequence_accuracy_score", {}),
    ],
)
def test_measures_equal_sklearn_crfsuites(name, options):
    right = getattr(pytest.importorskip("sklearn_crfsuite.metrics"), name)
    guess = [[tags[0], *tags[:-1]] for tags in Y]
    assert getattr(metrics, name)(Y, guess, **options) == right(Y, guess, **options)


def test_misaligned_sequences_are_refused():
    with pytest.raises(ValueError, match="same lengths"):
        metrics.flat_accuracy_score([["A"], ["B", "C"]], [["A", "B"], ["C"]])


def test_remedies_name_the_estimators_arguments():
    with pytest.warns(ConvergenceWarning, match="such as c2=1"):
        CRF(c2=0).fit([[["a"], ["b"]]], [["A", "B"]])
    with pytest.raises(ValueError, match=r"^min_freq is"):
        CRF(min_freq=float("nan")).fit(X, Y)
