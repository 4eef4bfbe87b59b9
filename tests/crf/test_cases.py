"""Chains with known values, long chains, the underflow guard, and bad input."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from jlogit.crf import _chain, _scaled

INF = np.inf
C = crf.Chain(np.array([[1, 0], [0, 2], [0.5, 0]]), np.array([[0.5, -1], [0, 1]]))
BIO = crf.Chain(None, np.array([[0, 0, -INF], [0, 0, 0], [0, 0, 0]]), np.array([0, 0, -INF]))


def gradients(function, chain):
    def of_scores(emissions, transitions):
        return function(replace(chain, emissions=emissions, transitions=transitions)).sum()

    return jax.grad(of_scores, (0, 1))(chain.emissions, chain.transitions)


def is_fast(chain):
    return _chain.over_batch(lambda lattice: _scaled.posterior(lattice)[1], _chain.checked(chain))[
        0
    ]


@pytest.mark.optimised
def test_known_values():
    assert crf.log_partition(C) == pytest.approx(4.919243, abs=1e-6)
    assert_allclose(crf.marginals(C)[:, 1], (0.663261, 0.876424, 0.560269), atol=1e-6)
    tags, score = crf.viterbi(C)
    assert (tags.tolist(), score) == ([1, 1, 1], 4)
    assert crf.score(C, [[1, 1, 0], [0, 1, 1]]).tolist() == [3.5, 3]


@pytest.mark.parametrize("hole", [0, 1, 2])
@pytest.mark.parametrize(("filler", "tag"), [(np.nan, -100), (INF, 1), (-INF, 7)])
def test_a_masked_position_is_skipped_whatever_it_holds(hole, filler, tag):
    emissions = np.insert(C.emissions[[0, 2]], hole, filler, 0)
    chain, tags = (
        crf.Chain(emissions, C.transitions, mask=np.insert([1, 1], hole, 0)),
        np.insert([0, 0], hole, tag),
    )
    assert crf.log_partition(chain) == pytest.approx(2.546006, abs=1e-6)
    assert crf.log_prob(chain, tags) == pytest.approx(-0.546006, abs=1e-6)
    assert crf.viterbi(chain)[0][hole] == -1
    emissions, transitions = gradients(lambda c: crf.log_prob(c, tags), chain)
    assert np.isfinite(emissions).all()
    assert np.isfinite(transitions).all()
    assert not emissions[hole].any()


def test_one_position():
    assert crf.log_prob(replace(C, emissions=C.emissions[:1]), [0]) == pytest.approx(
        -0.313262, abs=1e-6
    )


@pytest.mark.parametrize(
    "chain", [replace(C, emissions=C.emissions[:0]), replace(C, mask=np.zeros(3, bool))]
)
def test_an_empty_sequence_is_certain(chain):
    chain, tags = (
        replace(chain, start=np.ones(2), end=np.ones(2)),
        np.zeros(len(chain.emissions), int),
    )
    assert crf.log_partition(chain) == crf.log_prob(chain, tags) == crf.viterbi(chain)[1] == 0
    assert not any(part.any() for part in gradients(lambda c: crf.log_prob(c, tags), chain))
    assert not crf.marginals(chain).any()


@pytest.mark.optimised
def test_huge_emissions():
    chain = replace(C, emissions=1e5 * C.emissions)
    assert crf.marginals(chain)[:, 1].tolist() == [0, 1, 0]
    assert crf.log_partition(chain) == 349999


@pytest.mark.optimised
def test_a_common_offset_changes_no_probability():
    chain = replace(C, start=np.array([0.01, 0.02]), end=np.array([0.03, -0.01]))
    moved = replace(chain, emissions=C.emissions + 1e6)
    assert_allclose(crf.marginals(moved), crf.marginals(chain), atol=1e-6)
    assert crf.log_prob(moved, [0, 1, 1]) == pytest.approx(
        float(crf.log_prob(chain, [0, 1, 1])), abs=1e-6
    )


@pytest.mark.parametrize("size", [1e6, 1e9])
@pytest.mark.optimised
def test_no_score_outweighs_a_constraint(size):
    chain = replace(BIO, emissions=np.array([[3 * size, 0, 0], [1, 0, 2 * size]]))
    assert crf.viterbi(chain)[0].tolist() == [0, 0]
    assert crf.marginals(chain)[1, 0] == pytest.approx(1 / (1 + np.exp(-1)), abs=1e-6)


@pytest.mark.optimised
def test_forbidden_tags_leave_gradients_finite():
    chain = replace(BIO, emissions=np.array([[0, -INF, -INF], [0, 0, 0], [0, 0, 0]]))
    assert crf.log_partition(chain) == pytest.approx(np.log(5))
    assert_allclose(crf.marginals(chain)[-1], (0.4, 0.4, 0.2), atol=1e-6)
    assert all(np.isfinite(part).all() for part in gradients(crf.log_partition, chain))


@pytest.mark.parametrize(
    ("emissions", "right"),
    [
        ([[0, -88], [-87, 0]], -86.687),
        # Tag 1 underflows going forward and going backward, yet holds nearly all the mass.
        ([[0, -50]] * 2 + [[-30, 0]] * 10 + [[0, -50]] * 2, -200),
    ],
)
@pytest.mark.optimised
def test_underflow_is_caught(emissions, right):
    chain = crf.Chain(np.array(emissions, float), np.where(np.eye(2), 0, -INF))
    assert not is_fast(chain)
    assert crf.log_partition(chain) == pytest.approx(right, abs=1e-3)


@pytest.mark.parametrize("penalty", [-INF, -1e4])
def test_constrained_chains_stay_on_the_fast_path(penalty):
    rng = np.random.default_rng(0)
    emissions, mask = rng.normal(0, 5, (64, 500, 3)), rng.random((64, 500)) < 0.9
    assert is_fast(
        crf.Chain(emissions, BIO.transitions.clip(penalty), BIO.start.clip(penalty), mask=mask)
    ).all()


@pytest.mark.parametrize("spike", [0, 200], ids=["fast", "exact"])
def test_a_very_long_chain(spike):
    rng, time = np.random.default_rng(0), 100_000
    tags = rng.integers(5, size=time)
    emissions = (rng.normal(size=(time, 5)) + 12 * np.eye(5)[tags]).astype(np.float32)
    start = np.where(np.arange(5) == tags[0], -spike, 0).astype(np.float32)
    emissions[0, tags[0]] += spike
    chain = crf.Chain(emissions, rng.normal(size=(5, 5)).astype(np.float32), start)
    assert is_fast(chain) == (not spike)

    wide, kernel = emissions.astype(float), np.exp(chain.transitions.astype(float))
    message, log_prob = np.exp(wide[0] + start), 0.0
    for t in range(1, time):
        # Each message is relative to the gold path, so the ratios multiply to its probability.
        message = message / message[tags[t - 1]] @ kernel * np.exp(wide[t])
        log_prob -= np.log(
            message[tags[t]] / (kernel[tags[t - 1], tags[t]] * np.exp(wide[t, tags[t]]))
        )
    log_prob -= np.log(message.sum() / message[tags[-1]])
    assert crf.log_prob(chain, tags) == pytest.approx(log_prob, abs=0.01)
    assert_allclose(crf.marginals(chain).sum(1), 1, atol=1e-6)
    got = gradients(lambda c: crf.log_prob(c, tags), chain)[1]
    with jax.enable_x64():
        right = gradients(lambda c: crf.log_prob(c, tags), jax.tree.map(np.float64, chain))[1]
    assert_allclose(got, right, atol=0.02)


def test_half_precision_gives_the_float32_answer():
    rng = np.random.default_rng(0)
    half = crf.Chain(*(jnp.asarray(rng.normal(size=s), jnp.bfloat16) for s in ((512, 4), (4, 4))))
    full = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), half)
    assert_allclose(crf.log_partition(half), crf.log_partition(full), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("emission", "tags", "right"),
    [
        (0, [0, 2], -INF),
        (-INF, [0, 0], -INF),
        (np.nan, [0, 0], np.nan),
        (0, [0, -1], np.nan),
        (0, [3, 0], np.nan),
    ],
    ids=["forbidden gold", "no legal path", "NaN score", "tag -1", "tag K"],
)
def test_a_broken_sequence_spares_the_batch(emission, tags, right):
    good = replace(BIO, emissions=np.array([[0.5, 1, 0], [0, 0.2, 1]]))
    batch = replace(BIO, emissions=np.stack([good.emissions, np.full((2, 3), emission)]))
    both = np.array([[1, 2], tags])
    assert_allclose(
        jax.jit(crf.log_prob)(batch, both), [crf.log_prob(good, [1, 2]), right], rtol=1e-6
    )
    got = gradients(lambda c: crf.log_prob(c, both)[0], batch)
    alone = gradients(lambda c: crf.log_prob(c, [1, 2]), good)
    assert_allclose(got[0], [alone[0], np.zeros((2, 3))], atol=1e-6)
    assert_allclose(got[1], alone[1], atol=1e-6)


def test_no_legal_path():
    chain = replace(BIO, emissions=np.array([[0, -INF, -INF], [-INF, -INF, 0]]))
    tags, score = crf.viterbi(chain)
    assert crf.log_partition(chain) == score == -INF
    assert_array_equal(tags, -1)


def test_a_nan_in_a_large_batch_is_found():
    # Enough entries for XLA's vectorised maximum, which drops NaN.
    emissions = np.zeros((64, 200, 32), np.float32)
    emissions[7, 100, 5] = np.nan
    tags, scores = jax.jit(crf.viterbi)(crf.Chain(emissions, np.zeros((32, 32))))
    assert np.flatnonzero(np.isnan(scores)).tolist() == [7]
    assert_array_equal(tags[7], -1)


@pytest.mark.parametrize(
    ("change", "tags", "message"),
    [
        ({}, [0, -1, 0], r"tags\[1\] is -1"),
        ({}, [0, 2, 0], "integers 0 to 1"),
        ({}, [0, 2**32, 0], "integers 0 to 1"),
        ({}, [0, 0], "one tag index per position"),
        ({"emissions": np.zeros(3)}, [0, 0, 0], "time, tags"),
        ({"emissions": np.full((3, 2), np.nan)}, [0, 0, 0], r"emissions\[0, 0\] is nan"),
        ({"transitions": np.array([[0, INF], [0, 0]])}, [0, 0, 0], r"transitions\[0, 1\] is inf"),
        ({"transitions": np.zeros((3, 3))}, [0, 0, 0], "transitions has shape"),
        ({"start": np.zeros(3)}, [0, 0, 0], "start has shape"),
        ({"mask": [3, 2, 1]}, [0, 0, 0], "bool or 0/1"),
        ({"mask": np.ones((4, 3))}, np.zeros((5, 3)), "do not broadcast"),
    ],
)
def test_bad_input_names_the_cause(change, tags, message):
    with pytest.raises(ValueError, match=message):
        crf.log_prob(replace(C, **change), tags)


@pytest.mark.slow
def test_pytorch_crfs_parameters_carry_over():
    peer, torch = pytest.importorskip("torchcrf"), pytest.importorskip("torch")
    rng, layer = np.random.default_rng(0), peer.CRF(4, batch_first=True).requires_grad_(False)
    fields = layer.transitions, layer.start_transitions, layer.end_transitions
    fields = [field.copy_(torch.tensor(rng.normal(size=field.shape))).numpy() for field in fields]
    emissions, tags = rng.normal(size=(3, 6, 4)).astype(np.float32), rng.integers(4, size=(3, 6))
    mask = np.arange(6) < np.array([[6], [1], [4]])
    chain, given = crf.Chain(emissions, *fields, mask), map(torch.tensor, (emissions, tags, mask))
    emissions, torch_tags, torch_mask = given
    right = layer(emissions, torch_tags, torch_mask, reduction="none")
    assert_allclose(crf.log_prob(chain, tags), right.numpy(), rtol=1e-5)
    decoded = [row[row >= 0].tolist() for row in np.asarray(crf.viterbi(chain)[0])]
    assert decoded == layer.decode(emissions, torch_mask)
