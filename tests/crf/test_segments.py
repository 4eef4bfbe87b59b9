"""Semi-Markov chains against enumeration, and against a textbook recursion in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from jlogit import crf
from jlogit._core import buckets

KEY, TIME, LONGEST, TAGS = jax.random.key(0), 5, 3, 2
LENGTHS = np.array([5, 4, 2, 1, 0])
SHAPE = len(LENGTHS), TIME, LONGEST, TAGS
SIZES = np.arange(1, LONGEST + 1)[:, None]


def all_spans(length, longest, start=0):
    if start == length:
        yield []
    for stop in range(start + 1, min(start + longest, length) + 1):
        for rest in all_spans(length, longest, stop):
            yield from ([(start, stop, tag), *rest] for tag in range(TAGS))


def written(spans, time):
    tags, begins = np.full(time, -1), np.zeros(time, bool)
    for start, stop, tag in spans:
        tags[start:stop], begins[start] = tag, True
    return tags, begins


class Enumeration:
    """Every segmentation of one sequence, in float64."""

    def __init__(self, scores, transitions, length):
        self.spans = list(all_spans(length, scores.shape[1]))
        self.uses = np.zeros((len(self.spans), *scores.shape))
        self.steps = np.zeros((len(self.spans), TAGS, TAGS))
        for uses, steps, spans in zip(self.uses, self.steps, self.spans, strict=True):
            for index, (start, stop, tag) in enumerate(spans):
                uses[start, stop - start - 1, tag] = 1
                steps[spans[index - 1][2], tag] += index > 0
        self.scores = np.where(self.uses, scores.astype(float), 0).sum((1, 2, 3))
        self.scores += (self.steps * np.where(self.steps, transitions, 0)).sum((1, 2))
        self.log_z = logsumexp(self.scores)
        self.log_probs = self.scores - (self.log_z if self.log_z > -np.inf else 0)
        self.probs = np.exp(self.log_probs)
        self.entropy = -self.probs @ np.where(self.probs > 0, self.log_probs, 0)
        self.marginals = np.tensordot(self.probs, self.uses, 1)
        self.pairs = np.tensordot(self.probs, self.steps, 1)


def case(name, shape=SHAPE, lengths=LENGTHS):
    """Float32 scores with garbage past each end, and transitions."""
    rng = np.random.default_rng(0)
    scores, transitions = rng.normal(size=shape), rng.normal(size=(TAGS, TAGS))
    match name:
        case "spread":
            scores, transitions = 1e4 * scores, 1e4 * transitions
        case "offset per position":
            scores += 1e4 * SIZES
        case "offset per segment":
            scores -= 1e4
        case "transitions cancel scores":
            scores, transitions = scores + 1e4, transitions - 1e4
        case "forbidden":
            scores[rng.random(shape) < 0.3], transitions[0, 0] = -np.inf, -np.inf
        case "finite stand-ins for -inf":
            scores[:, 1, 1], scores[:, :, 2], transitions[0, 0] = -1e30, np.finfo("f").min, -1e9
        case "no legal path":
            scores[:, :, [0, 2]] = -np.inf
    stops = np.arange(shape[1])[:, None] + np.arange(shape[2])
    is_past = stops >= lengths[:, None, None]
    scores[is_past] = rng.choice([np.nan, np.inf, -np.inf, 1e30], (is_past.sum(), TAGS))
    return scores.astype(np.float32), transitions.astype(np.float32)


def enumerations(scores, transitions, lengths=LENGTHS):
    return [Enumeration(row, transitions, n) for row, n in zip(scores, lengths, strict=True)]


def stacked(rows, time=TIME):
    return crf.Segmentation(*map(np.array, zip(*(written(r, time) for r in rows), strict=True)))


def assert_matches_enumeration(scores, transitions, lengths):
    segments, time = crf.Segments(scores, transitions, lengths), scores.shape[1]
    rights = enumerations(scores, transitions, lengths)
    assert_allclose(crf.log_partition(segments), [r.log_z for r in rights], 1e-6, 1e-6)
    assert_allclose(crf.marginals(segments), [r.marginals for r in rights], 1e-5, 1e-6)
    assert_allclose(crf.entropy(segments), [r.entropy for r in rights], 1e-5, 1e-6)
    best, score = crf.viterbi(segments)
    assert_allclose(score, [r.scores.max() for r in rights], 1e-6, 1e-6)
    wanted = [r.spans[r.scores.argmax()] if r.log_z > -np.inf else [] for r in rights]
    assert crf.to_spans(best) == wanted
    assert_array_equal(jax.tree.leaves(best), jax.tree.leaves(stacked(wanted, time)))

    # One axis of all segmentations, before the batch axis.
    count = max(len(r.spans) for r in rights)
    paths = [stacked([r.spans[i % len(r.spans)] for r in rights], time) for i in range(count)]
    found = crf.log_prob(segments, jax.tree.map(lambda *leaves: np.stack(leaves), *paths))
    right = np.stack([np.resize(r.log_probs, count) for r in rights], 1)
    assert_allclose(np.maximum(found, -1e38), np.maximum(right, -1e38), 1e-6, 2e-6)
    assert (np.asarray(found)[right == -np.inf] == -np.inf).all()


CASES = [
    *("plain", "spread", "offset per position", "offset per segment", "transitions cancel scores"),
    *("forbidden", "finite stand-ins for -inf", "no legal path"),
]


@pytest.mark.optimised
@pytest.mark.parametrize("name", CASES)
def test_values_equal_enumeration(name):
    assert_matches_enumeration(*case(name), LENGTHS)


@pytest.mark.parametrize(("time", "longest"), [(2, 6), (0, 2)])
def test_segments_may_be_longer_than_the_sequence(time, longest):
    lengths = np.array([time, time // 2])
    assert_matches_enumeration(*case("plain", (2, time, longest, TAGS), lengths), lengths)


@jax.jit
def derivatives(scores, transitions, gold, direction):
    def log_prob(*given):
        return crf.log_prob(crf.Segments(*given, LENGTHS), gold).sum()

    return jax.jvp(jax.grad(log_prob, (0, 1)), (scores, transitions), direction)


@pytest.mark.optimised
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_expected_counts_and_second_derivatives_their_covariances(name):
    scores, transitions = case(name)
    rng, rights = np.random.default_rng(1), enumerations(scores, transitions)
    direction = tuple(rng.normal(size=a.shape).astype(np.float32) for a in (scores, transitions))
    gold = stacked([r.spans[-1] for r in rights])
    first, second = derivatives(scores, transitions, gold, direction)
    assert_allclose(first[0], [r.uses[-1] - r.marginals for r in rights], atol=2e-6)
    assert_allclose(first[1], sum(r.steps[-1] - r.pairs for r in rights), atol=5e-6)
    pairs = 0
    for right, along, found in zip(rights, direction[0], second[0], strict=True):
        change = np.tensordot(right.uses, along, 3) + np.tensordot(right.steps, direction[1], 2)
        weights = -right.probs * (change - right.probs @ change)
        assert_allclose(found, np.tensordot(weights, right.uses, 1), atol=1e-5)
        pairs += np.tensordot(weights, right.steps, 1)
    assert_allclose(second[1], pairs, atol=1e-5)


def test_the_other_derivatives_are_finite_in_every_case():
    def total(*given):
        segments = crf.Segments(*given, LENGTHS)
        return crf.entropy(segments).sum() + (crf.marginals(segments) ** 2).sum()

    @jax.jit
    def twice(*given):
        return jax.jvp(jax.grad(total, (0, 1)), given, jax.tree.map(jnp.ones_like, given))

    for name in CASES:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(twice(*case(name)))), name


@pytest.mark.optimised
@pytest.mark.parametrize("large", [-1e9, -1e30, 1e30])
@pytest.mark.parametrize("where", ["first", "last", "transitions", "forced by constraints"])
def test_a_large_score_that_every_segmentation_takes_costs_no_digits(where, large):
    scores, transitions = case("plain")
    on_scores, on_pairs, times = np.zeros(SHAPE, bool), np.zeros((TAGS, TAGS), bool), LENGTHS > 0
    match where:
        case "first":
            on_scores[:, 0] = True
        case "last":
            on_scores |= (np.arange(TIME)[:, None, None] + SIZES) == LENGTHS[:, None, None, None]
        case "transitions":
            scores[:, :, 1:], on_pairs[:], times = -np.inf, True, (LENGTHS - 1).clip(0)
        case "forced by constraints":
            # Tag 0 would spare the large scores, but nothing may lead to it.
            scores[:, 0, :, 0], transitions[:, 0] = -np.inf, -np.inf
            on_scores[..., 1], scores[:, :, 1:], times = True, -np.inf, LENGTHS
            on_scores &= scores > -np.inf

    def filled(value):
        value = np.float32(value)
        return np.where(on_scores, value, scores), np.where(on_pairs, value, transitions)

    rights, segments = enumerations(*filled(0)), crf.Segments(*filled(large), LENGTHS)
    log_z = [r.log_z for r in rights] + times * large
    assert_allclose(crf.log_partition(segments), log_z, 1e-6, 1e-6)
    assert_allclose(crf.marginals(segments), [r.marginals for r in rights], 1e-5, 1e-6)
    assert_allclose(crf.entropy(segments), [r.entropy for r in rights], 1e-5, 1e-6)
    best = crf.viterbi(segments)[0]
    assert crf.to_spans(best) == [r.spans[r.scores.argmax()] for r in rights]
    assert_allclose(crf.log_prob(segments, best), [r.log_probs.max() for r in rights], 1e-5, 2e-6)
    assert_array_equal(
        *(crf.sample(KEY, crf.Segments(*filled(v), LENGTHS), 4000).tags for v in (large, 0))
    )
    rng = np.random.default_rng(1)
    direction = tuple(rng.normal(size=a.shape).astype(np.float32) for a in (scores, transitions))
    both = (jax.tree.leaves(derivatives(*filled(v), best, direction)) for v in (large, 0))
    for found, right in zip(*both, strict=True):
        assert_allclose(found, right, atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "offset per position", "forbidden", "no legal path"])
def test_draws_have_the_right_frequencies(name):
    scores, transitions, count = *case(name), 4000
    draws = crf.to_spans(crf.sample(KEY, crf.Segments(scores, transitions, LENGTHS), count))
    for row, right in enumerate(enumerations(scores, transitions)):
        if right.log_z == -np.inf:
            assert not any(draw[row] for draw in draws)
            continue
        index = {tuple(spans): i for i, spans in enumerate(right.spans)}
        seen = np.bincount([index[tuple(draw[row])] for draw in draws], minlength=len(index))
        expected = count * right.probs
        assert (abs(seen - expected) <= 4.5 * np.sqrt(expected) + 2 * (expected > 0)).all()


def textbook(scores, transitions):
    """log Z and the marginals, from forward and backward tables in float64."""
    (time, longest, tags), scores = scores.shape, scores.astype(float)
    before, after = np.zeros((time, tags)), np.full((time + longest, tags), -np.inf)
    after[time], total = 0, np.logaddexp.reduce
    for t in range(1, time):
        sizes = np.arange(min(longest, t))
        ended = total(before[t - 1 - sizes] + scores[t - 1 - sizes, sizes])
        before[t] = total(ended[:, None] + transitions)
    for t in reversed(range(time)):
        scores[t] += after[t + 1 : t + 1 + longest]
        after[t] = total(transitions + total(scores[t]), 1)
    log_z = total(scores[0], None)
    return log_z, np.exp(before[:, None] + scores - log_z)


@pytest.mark.optimised
@pytest.mark.parametrize("offset", [0, 1e4])
def test_twenty_thousand_positions_keep_their_digits_in_float32(offset):
    rng = np.random.default_rng(0)
    scores = (rng.normal(size=(20_000, LONGEST, TAGS)) + offset * SIZES).astype(np.float32)
    transitions = rng.normal(size=(TAGS, TAGS)).astype(np.float32)
    # Every segmentation has the same offset, which float64 can take off exactly.
    plain, segments = scores - offset * SIZES.astype(float), crf.Segments(scores, transitions)
    log_z, marginals = textbook(plain, transitions)
    assert_allclose(crf.log_partition(segments), log_z + offset * len(scores), 2e-7)
    assert_allclose(crf.marginals(segments), marginals, atol=2e-5)
    best = crf.viterbi(segments)[0]
    starts, stops, tags = np.array(crf.to_spans(best)).T
    score = plain[starts, stops - starts - 1, tags].sum()
    score += transitions[tags[:-1], tags[1:]].sum(dtype=float)
    assert crf.log_prob(segments, best) == pytest.approx(score - log_z, abs=0.01)
    # The entropy is log Z less the mean score, which is the slope of log Z in the scores' scale.
    scaled = [textbook(s * plain, s * transitions.astype(float))[0] for s in (1.0001, 0.9999)]
    assert crf.entropy(segments) == pytest.approx(log_z - np.subtract(*scaled) / 2e-4, rel=1e-5)


def test_batch_axes_broadcast_and_vmap_agrees():
    scores, pairs = np.split(np.random.default_rng(0).normal(size=(3, 1, 7, 2, 2)), [5], 2)
    lengths = np.array([5, 3], np.uint8)
    segments = crf.Segments(scores, pairs[0, 0], lengths[:, None, None])
    right = [
        [Enumeration(s, t, n).log_z for t in pairs[0, 0]] for n in (5, 3) for s in scores[:, 0]
    ]
    assert_allclose(crf.log_partition(segments), np.reshape(right, (2, 3, 2)), 1e-5)
    mapped = jax.vmap(lambda n: crf.log_partition(crf.Segments(scores, pairs[0, 0], n)))(lengths)
    assert_allclose(mapped, np.reshape(right, (2, 3, 2)), 1e-5)
    assert crf.sample(KEY, segments, (4, 1)).begins.shape == (4, 1, 2, 3, 2, 5)


def test_eager_calls_share_programs_and_padding_changes_no_draw(compilations, monkeypatch):
    scores = np.random.default_rng(0).normal(size=(5, 16, LONGEST, TAGS)).astype(np.float32)

    def results(time):
        segments = crf.Segments(
            scores[: time // 3, :time], np.eye(TAGS), time - np.arange(time // 3)
        )
        drawn = crf.sample(KEY, segments, 3)
        return jax.tree.leaves([drawn, crf.log_prob(segments, drawn), crf.marginals(segments)])

    padded = results(9)
    with compilations() as events:
        for time in range(10, 17):
            results(time)
    assert not events
    monkeypatch.setattr(buckets, "may_pad", lambda *_: False)
    for found, right in zip(padded, results(9), strict=True):
        assert_allclose(found, right, 1e-6)


def test_the_gradient_holds_no_table_of_lengths_by_pairs():
    def loss(*given):
        segments = crf.Segments(*given)
        return crf.entropy(segments) + crf.log_partition(segments)

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((500, 4, 256), (256, 256))]
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile()
    # One number for each position and pair of tags would be 64 times the scores.
    assert program.memory_analysis().temp_size_in_bytes < 32 * 4 * shapes[0].size


GOOD = {
    "scores": np.zeros((2, TIME, LONGEST, TAGS), np.float32),
    "lengths": np.array([5.0, 5.0]),
    "tags": np.array([[0.0, 0, 1, 1, 1]] * 2),
    "begins": np.array([[1, 1, 1, 0, 0]] * 2),
}


def log_prob(transitions, scores, lengths, tags, begins):
    return crf.log_prob(crf.Segments(scores, transitions, lengths), crf.Segmentation(tags, begins))


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def traced(transitions, given):
    values = log_prob(transitions, **given)
    return values.sum(), values


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": (np.s_[1, 2, 1, 0], np.nan)}, r"scores\[1, 2, 1, 0\] is nan"),
        ({"scores": (np.s_[1, 4, 0, 1], np.inf)}, r"scores\[1, 4, 0, 1\] is inf"),
        ({"scores": (1, 3e38)}, "sums must fit in float32"),
        ({"lengths": (1, 6)}, r"lengths\[1\] is 6.*from 0 to 5"),
        ({"lengths": (1, -1)}, r"lengths\[1\] is -1"),
        ({"lengths": (1, 2.5)}, r"lengths\[1\] is 2.5"),
        ({"tags": (np.s_[1, 1], 2)}, r"tags\[1, 1\] is 2.*0 to 1"),
        ({"tags": (np.s_[1, 0], -100)}, r"tags\[1, 0\] is -100"),
        ({"tags": (np.s_[1, 4], 0)}, r"tags\[1, 4\] is 0.*the tag changes"),
        ({"begins": (np.s_[1, 1], 2)}, r"begins\[1, 1\] is 2"),
        (
            {"tags": (np.s_[1, 1], 1), "begins": (np.s_[1, 2], 0)},
            r"segment at tags\[1, 1:5\], of tag 1.*covers 4 positions.*longest allowed is 3",
        ),
    ],
)
def test_a_bad_value_is_named_or_spoils_its_own_row(changes, message):
    given, transitions = {key: value.copy() for key, value in GOOD.items()}, np.eye(2, dtype="f")
    for key, (index, value) in changes.items():
        given[key][index] = value
    with pytest.raises(ValueError, match=message):
        log_prob(transitions, **given)
    gradient, values = traced(transitions, given)
    right_gradient, right = traced(transitions, GOOD)
    assert_allclose(values, [right[0], np.nan])
    assert_allclose(2 * gradient, right_gradient, 1e-6)


def test_a_bad_row_decodes_to_nothing_under_a_trace():
    best, score = jax.jit(crf.viterbi)(crf.Segments(GOOD["scores"], np.eye(2), np.array([1, 9])))
    assert crf.to_spans(best) == [[(0, 1, 0)], []]
    assert not best.begins[1].any()
    assert_array_equal(score, [0, np.nan])


FLAT = crf.Segments(GOOD["scores"], np.eye(2))
GOLD = crf.Segmentation(GOOD["tags"], GOOD["begins"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.entropy(crf.Segments(np.eye(2), np.eye(2))), "time, longest, tags"),
        (lambda: crf.entropy(crf.Segments(FLAT.scores, np.eye(3))), r"expected \(..., 2, 2\)"),
        (lambda: crf.entropy(crf.Segments(FLAT.scores, np.eye(2), [1, 2, 3])), "broadcast"),
        (lambda: crf.entropy(crf.Segments(FLAT.scores, np.eye(2), [True] * 2)), "mask.sum"),
        (lambda: crf.entropy(crf.Segments(FLAT.scores, np.eye(2) + np.nan)), r"transitions\[0, 0"),
        (lambda: crf.log_prob(FLAT, GOOD["tags"]), "crf.to_segmentation"),
        (lambda: crf.log_prob(FLAT, crf.Segmentation([0], [1])), r"\(..., 5\)"),
        (lambda: crf.log_prob(crf.Chain(np.zeros((5, 2)), np.eye(2)), GOLD), "crf.to_tags"),
        (lambda: crf.sample(KEY, FLAT, 10**8), "limit"),
    ],
)
def test_bad_shapes_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
