"""Training, against CRFsuite and against enumeration."""

import dataclasses

import jax
import numpy as np
import pytest

from jlogit import ConvergenceWarning, Status, tagger
from tests.tagger.corpora import corpus, objective, with_values

X, Y = corpus()
VALUED = with_values(X)
MIXED = [
    [
        {
            "w": item[1],
            "is_odd": item[1][-1] in "13579",
            "length": len(item[2]),
            "minus": -1.5 if item[1] < "w=3" else 0.5,
            "nested": {"list": [item[2], "x", "x"], "set": {"y"}, "deep": {"rare": item[2][:6]}},
        }
        for item in sentence
    ]
    for sentence in X
]


@pytest.fixture
def crfsuite(tmp_path):
    peer = pytest.importorskip("pycrfsuite")

    def train(sentences, labels, **options):
        trainer, path = peer.Trainer(verbose=False), str(tmp_path / "model")
        for items, tags in zip(sentences, labels, strict=True):
            trainer.append(items, tags)
        trainer.set_params({"epsilon": 1e-8, "delta": 1e-10} | options)
        trainer.train(path)
        model = peer.Tagger()
        model.open(path)
        return trainer.logparser, model

    return train


def assert_same_weights(ours, theirs, atol=5e-3):
    keys = sorted(ours.keys() | theirs.keys())
    got, right = ([weights.get(key, 0) for key in keys] for weights in (ours, theirs))
    np.testing.assert_allclose(got, right, atol=atol)


@pytest.mark.parametrize(
    ("sentences", "ours", "theirs"),
    [
        (X, {}, {}),
        (X, {"l2": 0.02}, {"c2": 0.01}),
        (X, {"l1": 0.1, "l2": 0.2}, {"c1": 0.1, "c2": 0.1}),
        (X, {"all_pairs": True}, {"feature.possible_states": True}),
        (X, {"all_transitions": True}, {"feature.possible_transitions": True}),
        (X, {"min_count": 2}, {"feature.minfreq": 2}),
        (
            X,
            {"min_count": 1, "all_pairs": True},
            {"feature.minfreq": 1, "feature.possible_states": 1},
        ),
        # Only so does CRFsuite keep the pairs whose values sum to less than zero.
        (MIXED, {}, {"feature.minfreq": -1e9}),
        (MIXED, {"min_count": -np.inf}, {"feature.minfreq": -1e9}),
    ],
)
def test_the_model_is_crfsuites(crfsuite, sentences, ours, theirs):
    log, peer = crfsuite(sentences, Y, **theirs)
    result = tagger.fit(sentences, Y, **ours)
    assert result.converged
    assert result.num_features == log.featgen_num_features
    assert result.objective == pytest.approx(log.last_iteration["loss"], rel=1e-5)
    assert_same_weights(tagger.state_weights(result.model), peer.info().state_features, 0.02)
    assert_same_weights(tagger.transition_weights(result.model), peer.info().transitions, 0.02)
    for items, ours in zip(sentences, tagger.predict(result.model, sentences), strict=True):
        best = peer.probability(peer.tag(items))
        assert peer.probability(ours) == pytest.approx(best, abs=1e-3)


@pytest.mark.optimised
@pytest.mark.parametrize("options", [{}, {"all_pairs": True}, {"min_count": 20}])
def test_negative_values_are_learned(options):
    sentences = [[{"bias": 1, "e": -1}], [{"bias": 1, "e": -3}]]
    model = tagger.fit(sentences * 20, [["A"], ["B"]] * 20, **options).model
    # The values of a binary logistic regression on the two columns, with half the penalty.
    got = [tokens[0]["B"] for tokens in tagger.marginals(model, sentences)]
    assert got == pytest.approx([0.245, 0.891], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"min_count": 3}, {"min_count": 3, "all_pairs": True}])
def test_values_that_cancel_count_and_their_sign_changes_no_fit(options):
    def signed(sign):
        return [
            [{**dict.fromkeys(item, 1), "e": sign * (-1) ** i, "f": sign * i} for item in sentence]
            for i, sentence in enumerate(X)
        ]

    plus, minus = (tagger.fit(signed(sign), Y, **options) for sign in (1, -1))
    assert {"e", "f"} <= set(minus.model.attributes)
    assert plus.num_features == minus.num_features
    assert plus.objective == pytest.approx(minus.objective, rel=1e-5)


def test_l1_alone_reaches_crfsuites_objective_with_few_weights(crfsuite):
    log, _ = crfsuite(X, Y, c1=0.5, c2=0)
    result = tagger.fit(X, Y, l1=0.5, l2=0)
    assert result.objective == pytest.approx(log.last_iteration["loss"], rel=1e-5)
    assert len(result.model.weights) < result.num_features / 2


@pytest.mark.parametrize("l1", [None, 0.1])
def test_the_gap_is_a_true_bound_at_every_step(l1):
    seen = []
    best = tagger.fit(X, Y, l1=l1, l2=0.2, callback=seen.append)
    assert [progress.step for progress in seen] == list(range(1, best.num_steps + 1))
    assert all(p.objective - p.gap <= best.objective + 1e-4 for p in seen)
    rough = tagger.fit(X, Y, l1=l1, l2=0.2, tol=1e-2)
    assert rough.num_steps < best.num_steps
    assert rough.objective - best.objective <= rough.gap <= 1e-2 * rough.objective


def test_stopping_early_warns_unless_the_callback_asked():
    with pytest.warns(ConvergenceWarning, match="2 steps; raise max_steps"):
        assert tagger.fit(X, Y, max_steps=2).status == Status.MAX_STEPS
    result = tagger.fit(X, Y, callback=lambda progress: progress.step == 3)
    assert (result.num_steps, result.converged) == (3, False)
    assert result.objective == pytest.approx(objective(result.model, X, Y), rel=1e-5)


def test_separable_data_without_a_penalty_is_reported():
    with pytest.warns(ConvergenceWarning, match="no finite estimate"):
        assert tagger.fit(X, Y, l2=0, tol=1e-2).status == Status.SEPARATED
    counts = tagger.fit([[["a"]]] * 4, [["x"], ["x"], ["x"], ["y"]], l2=0)
    assert tagger.marginals(counts.model, [[["a"]]])[0][0]["x"] == pytest.approx(0.75, abs=1e-3)


def test_an_attribute_whose_sign_gives_the_label_separates():
    sentences, labels = [[{"e": e}] for e in (1, -2, 0, 0)], [["x"], ["y"], ["x"], ["y"]]
    with pytest.warns(ConvergenceWarning, match="no finite estimate"):
        tagger.fit(sentences, labels, l2=0, tol=1e-2)
    assert tagger.fit([*sentences, [{"e": -1}]], [*labels, ["x"]], l2=0).converged


def test_a_weight_is_a_number_of_copies():
    counts = np.arange(len(X)) % 3
    copies = [i for i, count in enumerate(counts) for _ in range(count)]
    weighted = tagger.fit([*X, [["unused"]]], [*Y, ["other"]], sample_weight=[*counts, 0])
    repeated = tagger.fit([X[i] for i in copies], [Y[i] for i in copies])
    assert weighted.objective == pytest.approx(repeated.objective, rel=1e-5)
    assert weighted.model.labels == repeated.model.labels
    assert_same_weights(*(tagger.state_weights(fit.model) for fit in (weighted, repeated)))


@pytest.mark.parametrize("unit", [1e-12, 1e-40, 1e35])
def test_scaling_weights_and_penalty_together_changes_only_the_objective(unit):
    plain, scaled = tagger.fit(X, Y), tagger.fit(X, Y, l2=2 * unit, sample_weight=[unit] * len(X))
    assert scaled.objective / unit == pytest.approx(plain.objective, rel=1e-5)
    assert_same_weights(*(tagger.state_weights(fit.model) for fit in (plain, scaled)))


def assert_is_a_minimum(result, sentences, labels, size=0.03):
    """The objective is the enumerated one, and is level along random directions."""
    model, rng = result.model, np.random.default_rng(0)
    assert result.converged
    assert result.objective == pytest.approx(objective(model, sentences, labels), rel=2e-5)
    parts = {name: np.asarray(getattr(model, name)) for name in ("weights", "transitions")}
    for name, part in parts.items():
        step = size * np.where(np.isfinite(part), part, 0) * rng.normal(size=part.shape)
        moved = (dataclasses.replace(model, **{name: part + sign * step}) for sign in (1, -1))
        above, below = (objective(other, sentences, labels) for other in moved)
        assert min(above, below) > result.objective - 1e-3
        assert abs(above - below) < 3e-3


def test_unknown_labels_are_summed_over():
    partly = [[*y[:-1], [None, {y[-1], "O"}, y[-1]][i % 3]] for i, y in enumerate(Y)]
    assert_is_a_minimum(tagger.fit(X, partly), X, partly)
    assert_is_a_minimum(tagger.fit(X, partly, scheme="BIO"), X, partly)


def test_a_scheme_holds_in_training_and_tagging():
    result = tagger.fit(X, Y, scheme="BIO")
    assert_is_a_minimum(result, X, Y)
    assert result.objective < tagger.fit(X, Y).objective - 1
    tempting = [[{"w=9": 50.0}], [{"w=2": 500.0}, {"w=9": 50.0}]]
    assert tagger.predict(tagger.fit(X, Y).model, tempting) == [["I-X"], ["O", "I-X"]]
    assert "I-X" not in np.concatenate(tagger.predict(result.model, tempting))


@pytest.mark.parametrize(("scheme", "inner"), [("BIOES", "I-X"), ("BMES", "M-X")])
def test_a_scheme_that_closes_chunks_constrains_the_last_label(scheme, inner):
    closed = [["S-X"] if len(y) == 1 else ["B-X", *[inner] * (len(y) - 2), "E-X"] for y in Y]
    closed[::2] = [["O"] * len(y) for y in closed[::2]]
    short = [i for i, y in enumerate(Y) if len(y) < 4]
    sentences, labels = [X[i] for i in short], [closed[i] for i in short]
    assert_is_a_minimum(tagger.fit(sentences, labels, scheme=scheme), sentences, labels)


def test_values_of_1e5_reach_the_optimum_of_the_rescaled_problem():
    large = with_values(X, 1e5)
    result = tagger.fit(large, Y)
    assert_is_a_minimum(result, large, Y)
    # At either scale the penalty on that attribute is negligible.
    assert result.objective == pytest.approx(tagger.fit(with_values(X, 1e3), Y).objective, rel=1e-5)


def test_scores_beyond_the_fast_range_still_give_the_proven_optimum():
    sentences, labels = [*X, [{"w=4": 1e5}, {"w=1": 1e5}]], [*Y, ["B-X", "O"]]
    result = tagger.fit(sentences, labels)
    assert result.converged
    assert result.objective == pytest.approx(objective(result.model, sentences, labels), rel=1e-5)
    assert result.gap < 1e-4 * result.objective


def test_empty_sentences_and_items_add_nothing_and_any_iterable_serves():
    right = tagger.fit(X, Y)
    result = tagger.fit(([*map(tuple, x)] for x in [[], *X, []]), map(np.array, [[], *Y, []]))
    assert result.objective == pytest.approx(right.objective, rel=1e-6)
    assert all(type(label) is str for label in result.model.labels)
    bare = tagger.fit([[[], {}, []]], [[1, 2, 1]])
    assert tagger.predict(bare.model, [[[], ["new"]]])[0] in ([1, 2], [2, 1])
    assert tagger.fit([[["a"]]], [["only"]]).objective == 0


def test_long_sentences_and_long_items_match_crfsuite(crfsuite):
    sentences, labels = corpus(size=150)
    sentences.append([item for sentence in sentences for item in sentence])
    labels.append([label for row in labels for label in row])
    sentences[0] = [[f"w={i % 10}" for i in range(70)] for _ in sentences[0]]
    log, _ = crfsuite(sentences, labels)
    result = tagger.fit(sentences, labels)
    assert result.objective == pytest.approx(log.last_iteration["loss"], rel=1e-5)


def test_float64_reaches_a_tighter_tolerance():
    with jax.enable_x64():
        result = tagger.fit(VALUED, Y, tol=1e-12)
        assert result.model.weights.dtype == np.float64
        assert result.objective == pytest.approx(objective(result.model, VALUED, Y), rel=1e-12)
    assert result.gap < 1e-9


def test_other_penalties_compile_nothing(compilations):
    tagger.fit(X, Y)
    with compilations() as events:
        tagger.fit(X[:-3], Y[:-3], l1=0.3, l2=1)
    assert not events


@pytest.mark.parametrize(
    ("sentences", "labels", "options", "message"),
    [
        ([[["a"]], [["a"]]], [["x"], ["x", "y"]], {}, "sentence 1 has 1 tokens but 2 labels"),
        ([[["a"]]], [], {}, "1 sentences but 0 lists"),
        ([[], [{"a": 1}, {"b": np.nan}]], [[], ["x", "y"]], {}, "sentence 1, token 1: 'b' .* nan"),
        ([[{"a": {"b": -np.inf}}]], [["x"]], {}, "sentence 0, token 0: 'a:b' .* -inf"),
        ([[{"a": 1e300}]], [["x"]], {}, "finite in float32"),
        ([[{"a": None}]], [["x"]], {}, "sentence 0, token 0: 'a' has a value of type NoneType"),
        ([[{"a": np.ones(3)}]], [["x"]], {}, "ndarray"),
        ([[["a"], ["b", 3]]], [["x", "y"]], {}, "token 1: the attribute name 3"),
        ([[{3: 1.0}]], [["x"]], {}, "the attribute name 3"),
        ([["the", "cat"]], [["x", "y"]], {}, "word_features"),
        ([{"a": 1}], [["x"]], {}, r"sentences\[0\] is of type dict"),
        ([[["a"], ["b"]]], ["xy"], {}, r"labels\[0\] is of type str"),
        ([[["a"], ["b"]]], [["x", np.nan]], {}, "sentence 0, token 1: the label is nan"),
        ([[["a"]]], [[set()]], {}, "the label is set"),
        ([[["a"]]], [[("cat", "NOUN")]], {}, r"the label is \('cat'"),
        ([[{"a": 10**400}]], [["x"]], {}, "sentence 0, token 0: int too large"),
        ([], [], {}, "no labelled token"),
        ([[["a"]]], [[None]], {}, "no labelled token"),
        ([[["a"]]], [["x"]], {"sample_weight": [-1]}, r"sample_weight\[0\] is -1"),
        ([[["a"]]], [["x"]], {"sample_weight": [1, 1]}, "one per sentence"),
        ([[["a"]]], [["x"]], {"l2": -1}, "l2 is -1"),
        ([[["a"]]], [["x"]], {"l1": np.nan}, "l1 is nan"),
        ([[["a"]]], [["x"]], {"scheme": "BIO"}, "not a BIO tag"),
        ([[], [[], []]], [[], ["O", "I-X"]], {"scheme": "BIO"}, "sentence 1, token 1: .* 'I-X'"),
        ([[[]] * 3], [["O", None, "I-X"]], {"scheme": "BIO"}, "token 2"),
        ([[[]] * 5000], [range(5000)], {}, "the limit is 4,096"),
        (
            [[[f"{i} {j}" for j in range(7)] for i in range(4000)]],
            [range(4000)],
            {"all_pairs": True},
            "the limit is 100,000,000",
        ),
    ],
)
def test_bad_input_is_named(sentences, labels, options, message):
    with pytest.raises(ValueError, match=message):
        tagger.fit(sentences, labels, **options)
