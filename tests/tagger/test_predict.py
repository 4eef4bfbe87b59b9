"""Tagging, against enumeration and CRFsuite."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

from jlogit import crf, tagger
from jlogit._core import devices
from jlogit.crf import _host
from jlogit.tagger import _batches, _entities, _items, _predict
from tests.tagger.corpora import corpus, log_probs, with_values

X, Y = corpus()
NEW = corpus(seed=5, size=8, longest=4)[0]


@pytest.fixture(scope="module", params=[None, "BIO"])
def model(request):
    return tagger.fit(X, Y, scheme=request.param).model


def test_all_three_answers_agree_with_enumeration(model):
    answers = tagger.predict(model, NEW), tagger.marginals(model, NEW), tagger.top_k(model, NEW, 5)
    for sentence, best, marginals, ranked in zip(NEW, *answers, strict=True):
        right = {path: p for path, p in log_probs(model, sentence).items() if p > -np.inf}
        order = sorted(right, key=right.get, reverse=True)[:5]
        assert tuple(best) == order[0]
        assert [tuple(path) for path, _ in ranked] == order
        assert [p for _, p in ranked] == pytest.approx([right[path] for path in order], abs=1e-5)
        for position, probs in enumerate(marginals):
            sums = dict.fromkeys(model.labels, 0)
            for path, log_prob in right.items():
                sums[path[position]] += np.exp(log_prob)
            assert probs == pytest.approx(sums, abs=1e-5)


@pytest.mark.slow
def test_an_accelerators_larger_batches_give_the_same_answers(model, monkeypatch, request):
    monkeypatch.setattr(devices, "is_cpu", lambda: False)
    monkeypatch.setattr(_predict, "_MAX_HOST_COST", -1)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    test_all_three_answers_agree_with_enumeration(model)


@pytest.mark.parametrize("scheme", [None, "BIOES"])
def test_entities_agree_with_enumeration(model, scheme, monkeypatch):
    if scheme:
        labels = crf.convert_tags(Y, "BIO", scheme)
        model = tagger.fit(X, labels, scheme=scheme if model.start.min() < 0 else None).model
    # Several rows to a batch and several batches, with empty sentences among them.
    monkeypatch.setattr(_entities, "_PAIRS_AT_ONCE", 256 * len(model.labels) ** 2)
    sentences = [[], *corpus(seed=6, size=200, longest=4)[0], []]
    found, sizes = tagger.entities(model, sentences), set()
    for index, best in enumerate(tagger.predict(model, sentences)):
        assert [(e.type, e.start, e.stop) for e in found[index]] == crf.read_chunks(best)
        if any(index % 8 == 0 or e.stop - e.start > 1 for e in found[index]):
            right = collections.Counter()
            for path, log_prob in log_probs(model, sentences[index]).items():
                right.update(dict.fromkeys(crf.read_chunks(path), np.exp(log_prob)))
            for start, stop, kind, probability in found[index]:
                assert probability == pytest.approx(right[kind, start, stop], abs=1e-5)
                sizes.add(stop - start)
    assert len(sizes) > 1


def test_entities_need_chunk_labels(model):
    assert tagger.entities(model, []) == []
    with pytest.raises(ValueError, match="'NOUN' is not a chunk tag"):
        tagger.entities(dataclasses.replace(model, labels=("NOUN", "O", "VERB")), NEW)


def test_the_sentence_without_a_path_is_found_in_its_row(model):
    # Only sentences of even length have a path.
    swaps = np.where([[0, 1, 0], [1, 0, 0], [0, 0, 0]], 0, -np.inf).astype(np.float32)
    strict = dataclasses.replace(model, transitions=swaps, start=swaps[1], end=swaps[0])
    for call in tagger.predict, tagger.marginals, tagger.entities:
        with pytest.raises(ValueError, match="sentence 2: the scheme allows no labelling of 3"):
            call(strict, [[["w=1"]] * length for length in (2, 6, 3, 2)])


def test_empty_input_and_unseen_attributes(model):
    assert tagger.predict(model, []) == tagger.marginals(model, []) == []
    assert tagger.predict(model, [[], NEW[0], []]) == [[], *tagger.predict(model, NEW[:1]), []]
    assert tagger.top_k(model, [[]], 5) == [[([], 0.0)]]
    noisy = [[{**dict.fromkeys(item, 1), "unseen": 1e5} for item in x] for x in NEW]
    assert tagger.marginals(model, noisy) == tagger.marginals(model, NEW)


def test_values_of_1e5_give_sure_answers(model):
    probs = tagger.marginals(model, [[{"w=1": 1e5}, {"w=1": 1e5}]])[0]
    # XLA may divide by way of the reciprocal, which can round to the float just below 1.
    assert [row.pop("O") for row in probs] == pytest.approx([1, 1], abs=1e-7)
    assert probs == [{"B-X": 0, "I-X": 0}] * 2


def test_a_large_model_uses_a_sparse_table(model, monkeypatch):
    monkeypatch.setattr(_predict, "_DENSE_CELLS", 0)
    assert tagger.predict(dataclasses.replace(model), NEW) == tagger.predict(model, NEW)


def test_a_usual_job_compiles_nothing_and_large_ones_a_few_programs(compilations, monkeypatch):
    # Real values leave no two paths tied, where rounding would choose between them.
    model = tagger.fit(with_values(X), Y, scheme="BIO").model
    items = [item for sentence in with_values(X * 3) for item in sentence]
    sentences = [items[length : 2 * length] for length in range(0, 250, 4)]
    monkeypatch.setattr(_host, "_PAIRS_AT_ONCE", 500)
    with compilations() as events:
        on_host = tagger.predict(model, sentences)
        assert not events
        monkeypatch.setattr(_predict, "_MAX_HOST_COST", -1)
        assert [tagger.predict(model, [sentence])[0] for sentence in sentences] == on_host
        assert tagger.predict(model, sentences * 2) == on_host * 2
    assert 1 <= len(events) <= 4


def test_bad_calls_are_named(model):
    with pytest.raises(ValueError, match=r"sentence 1, token 0: 'unseen' has the value inf"):
        tagger.predict(model, [NEW[0], [{"unseen": np.inf}]])
    with pytest.raises(ValueError, match="sentence 0, token 0: the scores are not finite"):
        tagger.predict(dataclasses.replace(model, weights=model.weights * 9), [[{"w=1": 3e38}]])
    with pytest.raises(ValueError, match=r"`\.model`"):
        tagger.predict(tagger.fit(X, Y), NEW)
    with pytest.raises(ValueError, match="k is 0"):
        tagger.top_k(model, NEW, 0)
    closed = dataclasses.replace(model, end=model.end - np.inf)
    for call in tagger.predict, tagger.marginals:
        with pytest.raises(ValueError, match="sentence 1: the scheme allows no labelling"):
            call(closed, [[], NEW[0]])


def test_the_strongest_weights_come_first(model):
    for listing in tagger.state_weights, tagger.transition_weights:
        sizes = np.abs(list(listing(model).values()))
        assert np.isfinite(sizes).all()
        assert sizes.tolist() == sorted(sizes, reverse=True)
        assert list(listing(model, top=2)) == list(listing(model))[:2]


def test_items_mean_what_they_do_in_python_crfsuite(monkeypatch):
    peer = pytest.importorskip("pycrfsuite")
    monkeypatch.setattr(_items, "_BLOCK", 2)
    monkeypatch.setattr(_items, "_REMEMBERED_NUMBERS", 2)
    sentence = [
        ["a", "b:c"],
        ("é", ""),
        {"b": "c", "yes": True, "no": False, "n": 3, "x": -0.25},
        {"n": np.float32(1.5), "yes": np.True_, "s": np.str_("t"), "x": -0.25},
        {"d": {"e": {"f": 2.0, "g": "h"}}, "l": ["x", "y"], "t": {"z"}, b"raw": b"bytes"},
        [b"a"],
        {"a", "q"},
        {},
    ]
    for given in sentence, peer.ItemSequence(sentence):
        (matrix, _), names = _items.encode_new(iter([given]))
        rows = [matrix[[i]] for i in range(len(sentence))]
        got = [{names[j]: v for j, v in zip(r.indices, r.data, strict=True)} for r in rows]
        assert got == peer.ItemSequence(sentence).items()


@pytest.mark.parametrize("size", [0, 1, 2, 1000, 65_535])
def test_the_vocabulary_finds_what_a_dict_does(size):
    names = [f"name {i}" for i in range(2 * size + 5)]
    found = _items.Vocabulary(names[:size]).find(names)
    assert found.tolist() == [min(i, size) for i in range(len(names))]


def test_names_with_the_same_bytes_in_memory_are_told_apart():
    names = ["NN", "\u4e4e", "\xe9N", "\u4ee9", "\uf600\x01", "\U0001f600"]
    assert _items.Vocabulary(names).find(names).tolist() == [0, 1, 2, 3, 4, 5]
    assert _items.Vocabulary(names[::2]).find(names).tolist() == [0, 3, 1, 3, 2, 3]
    assert [_items.Vocabulary(names).find([name]).item() for name in names] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("longest", [30, 1238, 50_000])
def test_one_long_sentence_does_not_pad_the_others(longest):
    lengths = np.append(np.random.default_rng(0).integers(1, 31, 8000), longest)
    places, (time, lanes) = _batches.training_grid(lengths)
    assert len(set(places.tolist())) == lengths.sum()
    assert places.max() < (time - 1) * lanes
    assert time * lanes < 1.05 * lengths.sum() + longest
