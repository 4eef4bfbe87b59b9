"""Log-marginals, spans, the losses and packed sequences' own log-probabilities."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from tests.crf.enumeration import TAGS, TIME, Enumeration, random_chain, stack

STARTS, STOPS = np.triu_indices(TIME + 1)
SMALL = crf.Chain(np.array([[1, 0], [0, 2], [0.5, 0]]), np.array([[0.5, -1], [0, 1]]))


def measures(chain, tags, tokens, classes, costs):
    return {
        "log_marginals": crf.log_marginals(chain),
        "spans": crf.span_log_prob(chain, tags, STARTS, STOPS),
        "sequences": crf.sequence_log_probs(chain, tags),
        "weighted": crf.weighted_loss(chain, tags, token_weights=tokens, tag_weights=classes),
        "margin": crf.softmax_margin_loss(chain, tags, costs=costs),
        "log_prob": crf.log_prob(chain, tags),
    }


@np.errstate(invalid="ignore")
def enumerated(chain, tags, tokens, classes, costs):
    right = Enumeration(chain)
    index, sequences, weighted = right.index(tags), np.zeros(TIME), 0
    for number, used in enumerate(right.sequences):
        scores = right.scores_of(used)
        # The mass of the paths that agree with each prefix of this sequence.
        agree = [(right.paths == tags)[:, used[:size]].all(1) for size in range(len(used) + 1)]
        masses = np.array([np.logaddexp.reduce(scores[chosen]) for chosen in agree])
        sequences[number] = masses[-1] - masses[0] if masses[-1] > -np.inf else -np.inf
        weighted -= (tokens * classes[tags])[used] @ np.diff(masses)
    extra = (costs[tags, right.paths] * (right.paths != tags)).sum(1)
    margin = np.logaddexp.reduce(right.scores + extra) - right.scores[index]
    return {
        "log_marginals": [list(map(right.log_mass, at)) for at in right.one_hot.transpose(1, 2, 0)],
        "spans": [right.span_log_prob(tags, *span) for span in zip(STARTS, STOPS, strict=True)],
        "sequences": sequences,
        "weighted": weighted if sequences.sum() > -np.inf else np.inf,
        "margin": margin if right.is_legal else np.inf,
        "log_prob": right.log_probs[index],
    }


def case(seed, scale, **options):
    chain = random_chain(seed, scale, [0, 0.2, 0.5][seed % 3], **options)
    chain = replace(chain, mask=chain.mask & (seed != 7))
    right, rng = Enumeration(chain), np.random.default_rng(seed)
    index = np.argmax(rng.random(len(right.paths)) + (seed % 5 > 0) * (right.scores > -np.inf))
    amounts = (rng.uniform(0.1, 2, shape) for shape in (TIME, TAGS, (TAGS, TAGS)))
    return chain, right.paths[index], *amounts


@pytest.mark.parametrize("options", [{}, {"edges": True, "packed": True}])
def test_against_enumeration(options):
    scales = [1, 30, 100, 1e4] * 30
    cases = [case(seed, scale, **options) for seed, scale in enumerate(scales)]
    found = jax.device_get(measures(*stack(cases)))
    for row, (given, scale) in enumerate(zip(cases, scales, strict=True)):
        for name, right in enumerated(*given).items():
            assert_allclose(found[name][row], right, 2e-6, 3e-6 * scale, err_msg=f"{name} {row}")


def test_gradients_against_enumeration():
    cases = [case(seed, [1, 1, 3, 100][seed % 4], packed=True) for seed in range(24)]
    rng, step = np.random.default_rng(0), 1e-3
    names = "emissions", "transitions", "start", "end"
    direction = {name: rng.normal(size=getattr(cases[0][0], name).shape) for name in names}

    def totals(function, xp, chain, *rest, t):
        moved = {name: getattr(chain, name) + t * change for name, change in direction.items()}
        parts = [xp.ravel(v) for _, v in sorted(function(replace(chain, **moved), *rest).items())]
        return [xp.where(xp.isfinite(v), v, 0) @ np.linspace(1, 2, len(v)) for v in parts]

    def slopes(*given):
        return jax.grad(
            lambda ts: sum(totals(measures, jax.numpy, *given, t=t)[i] for i, t in enumerate(ts))
        )([0.0] * 6)

    found = np.transpose(jax.jit(jax.vmap(slopes))(*stack(cases)))
    for got, given in zip(found, cases, strict=True):
        below, above = (np.array(totals(enumerated, np, *given, t=t)) for t in (-step, step))
        assert_allclose(got, (above - below) / (2 * step), rtol=1e-3, atol=2e-3)


def test_neutral_settings_give_the_plain_loss():
    chain = replace(SMALL, emissions=SMALL.emissions + 1e6)
    plain = -crf.log_prob(SMALL, [0, 1, 1])
    assert_allclose(crf.weighted_loss(chain, [0, 1, 1]), plain, rtol=1e-6)
    assert_allclose(crf.softmax_margin_loss(chain, [0, 1, 1], costs=0), plain, rtol=1e-6)
    hamming = crf.softmax_margin_loss(SMALL, [0, 1, 1], costs=[[0, 0.01], [0.01, 0]])
    assert_allclose(crf.softmax_margin_loss(chain, [0, 1, 1], costs=0.01), hamming, rtol=1e-6)


def test_a_weight_of_zero_drops_an_impossible_tag():
    chain = crf.Chain(np.array([[0, -np.inf], [0, 0]]), np.zeros((2, 2)))
    losses = crf.weighted_loss(chain, [1, 0], token_weights=[[0, 1], [1, 1]])
    assert_allclose(losses, [np.log(2), np.inf])


def test_a_small_sum_survives_a_long_chain_of_large_ones():
    time = 20_000
    emissions = np.tile(np.float32([0, -50]), (time, 1))
    tags = (np.arange(time) < time - 3).astype(int)
    chain = crf.Chain(emissions, np.zeros((2, 2)))
    spans = crf.span_log_prob(chain, tags, [time - 3, 0], [time, time])
    assert_allclose(spans, [-3 * np.exp(-50), -50 * (time - 3)], rtol=1e-5)


def test_resets_from_ids():
    ids = np.array([[4, 4, 2**32 + 4, 7, 7], [0, 1, 1, 1, 0]])
    right = [[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]]
    assert_array_equal(crf.resets_from_ids(ids), right)
    assert_array_equal(jax.jit(crf.resets_from_ids)(ids % 1000), right)
    with pytest.raises(ValueError, match="one integer per position"):
        crf.resets_from_ids([0.5, 1])


def test_lanes_give_the_packed_chains_loss_and_gradient():
    rng = np.random.default_rng(0)
    emissions, transitions = rng.normal(size=(9, 4, 3)), rng.normal(size=(3, 3)).astype("f4")
    tags, resets = rng.integers(3, size=(9, 4)), rng.random((9, 4)) < 0.3
    mask, everything = np.arange(9)[:, None] < [8, 3, 0, 6], np.ones(3, bool)
    resets[0] = True

    def loss(emissions):
        chain = crf.Chain(emissions.swapaxes(0, 1), transitions, mask=mask.T, resets=resets.T)
        return -crf.log_prob(chain, tags.T).sum()

    lanes = crf.Lanes.of(tags, resets, mask.astype("f4"), everything, everything)
    buffers = [jax.numpy.pad(emissions, ((0, 0), (0, 0), (0, 5))) for _ in range(3)]
    buffers, value, _ = lanes.evaluate(buffers, transitions)
    right, gradient = jax.jit(jax.value_and_grad(loss))(emissions)
    assert value == pytest.approx(float(right), rel=1e-6)
    assert_allclose(np.asarray(buffers[2])[..., :3], gradient, atol=1e-6)


PATH, SPAN = [0, 1, 1], [0]
# A call of a batch of two, its good and bad argument, and the message for the bad one.
BAD = [
    (lambda v: crf.entropy(replace(SMALL, resets=v)), PATH, [0, 2, 1], r"resets\[1, 1\] is 2"),
    (lambda v: crf.kl(SMALL, replace(SMALL, resets=v)), [1, 0, 0], PATH, r"at \[1, 1\]; give both"),
    (lambda v: crf.span_log_prob(SMALL, PATH, v, [2]), SPAN, [-1], r"starts\[1, 0\] is -1"),
    (lambda v: crf.span_log_prob(SMALL, PATH, [2], v), [3], [1], r"stops\[1, 0\] is 1"),
    (lambda v: crf.span_log_prob(SMALL, PATH, SPAN, v), [3], [4], "<= stop <= 3"),
    (lambda v: crf.weighted_loss(SMALL, PATH, token_weights=v), PATH, [1, -1, 1], "not negative"),
    (lambda v: crf.weighted_loss(SMALL, PATH, tag_weights=v), [1, 1], [1, np.nan], r"\[1, 1\] is"),
    (
        lambda v: crf.softmax_margin_loss(SMALL, PATH, costs=v),
        np.ones((2, 2)),
        [[0, np.inf], [0, 0]],
        r"costs\[1, 0, 1\] is inf",
    ),
]


@pytest.mark.parametrize(("call", "good", "bad", "message"), BAD)
def test_a_bad_value_is_named_or_spoils_its_row_alone(call, good, bad, message):
    both = np.array([good, bad])
    with pytest.raises(ValueError, match=message):
        call(both)
    assert np.isnan(jax.jit(call)(both)).ravel().tolist() == [False, True]


def test_a_bad_shape_is_named():
    with pytest.raises(ValueError, match=r"resets has shape \(2,\), expected \(..., 3\)"):
        crf.entropy(replace(SMALL, resets=[0, 1]))
    with pytest.raises(ValueError, match=r"starts has shape \(\), expected \(..., spans\)"):
        crf.span_log_prob(SMALL, PATH, 0, 1)
    with pytest.raises(ValueError, match=r"stops has shape \(2,\), expected \(..., 1\)"):
        crf.span_log_prob(SMALL, PATH, [0], [1, 2])
    with pytest.raises(ValueError, match="one weight per tag"):
        crf.weighted_loss(SMALL, PATH, tag_weights=[1, 1, 1])
