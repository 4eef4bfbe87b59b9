"""Converting, checking and repairing tags, against each scheme's grammar and against seqeval."""

import itertools
import re

import jax
import numpy as np
import pytest

from jlogit import crf, tagger

# The same chunks in each scheme: x on 0:3, x on 3:4, y on 4:6 and x on 7:8.
SPELLINGS = {
    "IOB1": "I-x I-x I-x B-x I-y I-y O I-x",
    "BIO": "B-x I-x I-x B-x B-y I-y O B-x",
    "BIOES": "B-x I-x E-x S-x B-y E-y O S-x",
    "BILOU": "B-x I-x L-x U-x B-y L-y O U-x",
    "BMES": "B-x M-x E-x S-x B-y E-y O S-x",
    "BMEWO": "B-x M-x E-x W-x B-y E-y O W-x",
}
GRAMMARS = {
    "IOB1": r"(O|I-(.)([BI]-\2)*)*",
    "BIO": r"(O|B-(.)(I-\2)*)*",
    "BIOES": r"(O|S-.|B-(.)(I-\2)*E-\2)*",
    "BILOU": r"(O|U-.|B-(.)(I-\2)*L-\2)*",
    "BMES": r"(O|S-.|B-(.)(M-\2)*E-\2)*",
}
PEERS = {"IOB1": "IOB1", "BIO": "IOB2", "BIOES": "IOBES", "BILOU": "BILOU"}
BIO = ["O", "B-x", "I-x"]


def names_of(scheme, kinds=("-x", "-y")):
    return ["O", *(prefix + kind for kind in kinds for prefix in scheme if prefix not in "O1")]


def every_sentence(scheme, **options):
    return [list(tags) for tags in itertools.product(names_of(scheme, **options), repeat=4)]


def is_legal(tags, scheme):
    return bool(re.fullmatch(GRAMMARS[scheme], "".join(tags)))


@pytest.mark.parametrize("types", ["", "-[xy]"])
def test_each_scheme_converts_to_each_other(types):
    for source, target in itertools.product(SPELLINGS, repeat=2):
        # Without types, IOB1 would need a B between x and y.
        if not (types and "IOB1" in (source, target)):
            given, right = (re.sub(types, "", SPELLINGS[s]).split() for s in (source, target))
            assert crf.convert_tags([given, []], source, target) == [right, []]


@pytest.mark.parametrize("scheme", GRAMMARS)
def test_illegal_tags_and_constraints_follow_the_grammar(scheme):
    sentences, names = every_sentence(scheme), names_of(scheme)
    illegal = {i for i, tags in enumerate(sentences) if not is_legal(tags, scheme)}
    found = crf.find_illegal_tags(sentences, scheme)
    assert {fault.sentence for fault in found} == illegal
    paths = np.array([list(map(names.index, tags)) for tags in sentences])
    rules = crf.allowed_transitions(names, scheme)
    is_allowed = np.c_[rules.start[paths[:, 0]], rules.transitions[paths[:, :-1], paths[:, 1:]]]
    is_allowed[:, -1] &= rules.end[paths[:, -1]]
    assert [list(fault[:2]) for fault in found] == np.argwhere(~is_allowed).tolist()
    assert crf.find_illegal_tags(paths, scheme, tag_names=names) == found


def test_a_fault_gives_its_place_and_reason():
    sentences = [["S-x"], ["I-x", "E-x", "B-x", "S-y", "PER", "E-x", "B-x"]]
    assert [str(fault)[:57] for fault in crf.find_illegal_tags(sentences, "BIOES")] == [
        "sentence 1, position 0: in BIOES, 'I-x' cannot come first",
        "sentence 1, position 3: in BIOES, 'S-y' cannot follow 'B-",
        "sentence 1, position 4: 'PER' is not a BIOES tag; expecte",
        "sentence 1, position 6: in BIOES, 'B-x' cannot come last",
    ]
    gaps = [[-100, 1, -100, 2, 0, -100, 2, -100]]
    assert [fault[:3] for fault in crf.find_illegal_tags(gaps, "BIO", tag_names=BIO)] == [
        (0, 6, "I-x")
    ]


@pytest.mark.parametrize("scheme", GRAMMARS)
@pytest.mark.parametrize("drop", [False, True])
def test_repair_makes_every_sentence_legal_and_leaves_legal_ones(scheme, drop):
    sentences = every_sentence(scheme)
    for tags, repaired in zip(
        sentences, crf.repair_tags(sentences, scheme, drop=drop), strict=True
    ):
        assert is_legal(repaired, scheme)
        assert (repaired == tags) == is_legal(tags, scheme)


@pytest.mark.parametrize("scheme", ["BIO", "BIOES"])
def test_repair_keeps_the_chunks_that_seqeval_reads(scheme):
    peer = pytest.importorskip("seqeval.scheme")
    from seqeval.metrics.sequence_labeling import get_entities

    sentences = every_sentence(scheme)
    kept, dropped = (crf.repair_tags(sentences, scheme, drop=drop) for drop in (False, True))
    for tags, lenient, strict in zip(sentences, kept, dropped, strict=True):
        assert get_entities(lenient) == get_entities(tags)
        whole = peer.Tokens(tags, getattr(peer, PEERS[scheme])).entities
        assert get_entities(strict) == [(chunk.tag, chunk.start, chunk.end - 1) for chunk in whole]


@pytest.mark.parametrize("scheme", PEERS)
@pytest.mark.parametrize("kinds", [("-x", "-WORK-OF-ART"), ("",)])
def test_strict_scores_are_seqevals(scheme, kinds):
    peer, schemes = pytest.importorskip("seqeval.metrics"), pytest.importorskip("seqeval.scheme")
    rng, names = np.random.default_rng(0), names_of(scheme, kinds)
    true = every_sentence(scheme, kinds=kinds)[:2000]
    true += [rng.choice(names, size).tolist() for size in rng.integers(0, 12, 500)]
    predicted = [[names[rng.integers(3)] if rng.random() < 0.2 else t for t in y] for y in true]
    scores = tagger.chunk_scores(true, predicted, scheme=scheme, strict=True)
    report = peer.classification_report(
        true, predicted, output_dict=True, mode="strict", scheme=getattr(schemes, PEERS[scheme])
    )
    assert set(scores.types) == {name for name in report if " avg" not in name}
    for name, part in {**scores.by_type, "micro avg": scores}.items():
        got = part.precision, part.recall, part.f1, part.num_true
        assert got == pytest.approx(tuple(report[name].values()))
    assert scores.num_true < tagger.chunk_scores(true, predicted, scheme=scheme).num_true


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_tags_become_segments_and_return(scheme, compilations):
    names = names_of(scheme)
    tags = np.array([[*map(names.index, SPELLINGS[scheme].split()), -1], [0, 0] + [-1] * 7])

    def there_and_back(tags):
        found = crf.to_segmentation(tags, names, scheme=scheme, longest=3)
        return found, crf.to_tags(found, names, scheme=scheme)

    with compilations() as events:
        eager = there_and_back(tags)
    assert not events
    assert crf.segment_types(names) == ("O", "x", "y")
    for found, back in (eager, jax.jit(there_and_back)(tags)):
        assert back.tolist() == tags.tolist()
        assert crf.to_spans(found) == [
            [(0, 3, 1), (3, 4, 1), (4, 6, 2), (6, 7, 0), (7, 8, 1)],
            [(0, 1, 0), (1, 2, 0)],
        ]


def test_without_names_each_run_is_a_segment():
    found = crf.to_segmentation([4, 4, 0, 4, -100, -100], longest=2)
    assert crf.to_spans(found) == [(0, 2, 4), (2, 3, 0), (3, 4, 4)]
    assert crf.to_spans(crf.to_segmentation(np.zeros((2, 0), int), BIO)) == [[], []]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 1, 2, 2], r"segment at tags\[1, 1:4\], of tag 1, covers 3 positions.* is 2"),
        ([0, 2, 2, 0], r"tags\[1, 1\]: in BIO, 'I-x' cannot follow 'O'"),
        ([0, 3, 0, 0], r"tags\[1, 1\] is 3"),
        ([0, -1, 0, 0], r"tags\[1, 2\] is 0.*follow a negative"),
    ],
)
def test_bad_gold_tags_are_named_or_spoil_their_own_row(row, message):
    def convert(tags):
        return crf.to_segmentation(tags, BIO, longest=2)

    tags = np.array([[1, 2, 0, -1], row])
    with pytest.raises(ValueError, match=message):
        convert(tags)
    assert jax.jit(convert)(tags).tags.tolist() == [[1, 1, 0, -1], [-1] * 4]


def test_a_segment_that_the_names_cannot_spell():
    found = crf.Segmentation(np.ones((2, 2), int), np.array([[1, 1], [1, 0]]))
    with pytest.raises(ValueError, match=r"tags\[1, 1\] is 1; tag_names lacks"):
        crf.to_tags(found, BIO[:2])
    assert jax.jit(lambda s: crf.to_tags(s, BIO[:2]))(found).tolist() == [[1, 1], [-1, -1]]


def test_an_iob1_corpus_under_bio_points_to_its_cause():
    labels, tags = [["O", "O", "O"], ["O", "I-x", "B-x"]], [[0, 0, 0], [0, 2, 1]]
    cause = r"legal in IOB1.*convert_tags\(tags, 'IOB1', 'BIO'\)"
    with pytest.raises(ValueError, match=f"sentence 1, token 1: .*{cause}"):
        tagger.fit([[["a"]] * 3] * 2, labels, scheme="BIO")
    with pytest.raises(ValueError, match=f"sentence 1, position 1: .*{cause}"):
        crf.convert_tags(labels, "BIO", "BIOES")
    with pytest.raises(ValueError, match=rf"tags\[1, 1\]: .*{cause}"):
        crf.to_segmentation(tags, BIO)
    chain = crf.constrain(crf.Chain(np.zeros((3, 3)), np.eye(3)), crf.allowed_transitions(BIO))
    with pytest.raises(ValueError, match=r"tags\[1, 1\] is 'I-x', .* after 'O'. IOB1"):
        crf.check_path(chain, tags, BIO)
    model = tagger.fit([[["a"], ["b"], ["c"]]] * 4, labels[1:] * 4, scheme="IOB1").model
    assert tagger.predict(model, [[["a"], ["b"], ["c"]]]) == labels[1:]
    assert tagger.predict(model, [[["c"]]]) != [["B-x"]]


def test_check_path_follows_masks_and_finds_each_kind_of_step():
    emissions, mask = np.zeros((4, 4)), [0, 1, 0, 1]
    emissions[3, 3] = -np.inf
    rules = crf.allowed_transitions("BMES", "BMES")
    chain = crf.constrain(crf.Chain(emissions, np.eye(4), mask=mask), rules)
    crf.check_path(chain, [-100, 0, -100, 2])
    for tags, message in [
        ([9, 1, 9, 2], r"tags\[1\] is 1, which the chain forbids at the start"),
        ([9, 3, 0, 2], r"tags\[3\] is 2, which the chain forbids after 3"),
        ([9, 0, 9, 1], r"tags\[3\] is 1, which the chain forbids at the end"),
        ([9, 3, 9, 3], "emission is -inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            crf.check_path(chain, tags)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.convert_tags(["O", "O"], "BIO", "BIOES"), r"sentences\[0\] is of type str"),
        (lambda: crf.convert_tags([], "BIO", "IOE"), "'IOB1'"),
        (lambda: crf.convert_tags([["B-x"], ["I-x"]], "BIO", "BMES"), "repair_tags"),
        (lambda: crf.repair_tags([["O", "PER"]], "BIO"), "sentence 0: 'PER'.*position 1"),
        (lambda: crf.find_illegal_tags([[0, 3]], "BIO", tag_names=BIO), "position 1: the tag is 3"),
        (lambda: tagger.chunk_scores([], [], strict=True), "scheme is None"),
        (lambda: tagger.chunk_scores([["S"]], [["B"]], scheme="BIO"), "'S' is not a BIO tag"),
        (lambda: jax.jit(crf.to_spans)(crf.to_segmentation([0])), "outside jit"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
