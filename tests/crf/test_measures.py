"""Partial likelihood, entropy and divergence: known values, float32 at scale, and bad input."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jlogit import crf
from tests.crf.enumeration import Enumeration, stack
from tests.crf.test_cases import BIO, INF, C

UNKNOWN_MIDDLE = np.array([[1, 0], [1, 1], [1, 0]], bool)
OTHER = replace(C, transitions=C.transitions.T)


def measures(p, q, allowed):
    return [crf.partial_log_prob(p, allowed), crf.entropy(p), crf.kl(p, q)]


def test_an_unknown_tag_is_summed_out():
    assert crf.partial_log_prob(C, UNKNOWN_MIDDLE) == pytest.approx(-1.726096, abs=1e-6)
    assert crf.partial_log_prob(C, np.ones((3, 2), bool)) == 0
    assert crf.kl(C, C) == 0


def test_a_common_offset_changes_no_measure():
    moved = crf.Chain(C.emissions + 1e6, C.transitions - 1e6)
    right = Enumeration(C)
    assert_allclose(
        measures(moved, OTHER, UNKNOWN_MIDDLE),
        [right.partial_log_prob(UNKNOWN_MIDDLE), right.entropy, right.kl(Enumeration(OTHER))],
        rtol=1e-5,
    )
    assert_allclose(crf.pair_marginals(moved), right.pairs, atol=1e-6)


def test_small_measures_keep_their_digits():
    confident = replace(C, emissions=40 * C.emissions)
    assert crf.entropy(confident) == pytest.approx(Enumeration(confident).entropy, rel=1e-4, abs=0)
    near = replace(C, transitions=C.transitions + np.eye(2) / 1024)
    assert crf.kl(C, near) == pytest.approx(Enumeration(C).kl(Enumeration(near)), rel=1e-3, abs=0)


def test_an_improbable_path_that_q_forbids_makes_the_divergence_infinite():
    p = replace(C, emissions=1e5 * C.emissions)
    q = replace(p, emissions=np.where([[0, 0], [0, 0], [0, 1]], -INF, p.emissions))
    assert (crf.kl(p, q), crf.kl(q, p)) == (INF, 0)


@pytest.mark.optimised
def test_a_very_long_chain():
    rng, time = np.random.default_rng(0), 100_000
    gold = np.eye(5, dtype=bool)[rng.integers(5, size=time)]
    emissions = (rng.normal(size=(time, 5)) + 12 * gold).astype(np.float32)
    p, q = (crf.Chain(emissions, rng.normal(size=(5, 5)).astype(np.float32)) for _ in "pq")
    allowed = gold | (rng.random((time, 1)) < 0.5)
    got = measures(p, q, allowed)

    # The textbook differences of totals, which float64 can afford.
    with jax.enable_x64():
        p, q = jax.tree.map(np.float64, (p, q))
        (log_p, counts), (log_q, _), (log_allowed, _) = (
            jax.value_and_grad(crf.log_partition)(chain)
            for chain in (p, q, replace(p, emissions=np.where(allowed, p.emissions, -INF)))
        )
        mean_p, mean_q = (
            (counts.emissions * c.emissions).sum() + (counts.transitions * c.transitions).sum()
            for c in (p, q)
        )
        right = np.array([log_allowed - log_p, log_p - mean_p, mean_p - log_p - mean_q + log_q])
    assert_allclose(got[0], right[0], atol=0.005)
    assert_allclose(got[1:], right[1:], rtol=1e-5)


def test_gradients_store_nothing_of_size_time_by_pairs():
    time, tags = 300, 20
    chain = crf.Chain(jnp.zeros((time, tags)), jnp.zeros((tags, tags)))

    def total(p, q):
        return sum(measures(p, q, np.ones((time, tags), bool)))

    program = str(jax.make_jaxpr(jax.grad(total, (0, 1)))(chain, chain))
    assert f"[{time},{tags}]" in program
    assert f"[{time},{tags},{tags}]" not in program


def test_no_positions():
    chain = replace(C, emissions=C.emissions[:0])
    assert measures(chain, chain, UNKNOWN_MIDDLE[:0]) == [0, 0, 0]
    assert crf.pair_marginals(chain).shape == (0, 2, 2)


def test_broken_sequences_spare_the_batch():
    good = np.array([[0.5, 1, 0], [0, 0.2, 1]])
    batch = replace(BIO, emissions=np.stack([good, good - INF, good * np.nan]))
    other, allowed = crf.Chain(-good, np.eye(3)), np.array([[1, 1, 0], [0, 1, 1]])

    @jax.jit
    def with_gradient(chain):
        def first(chain):
            values = jnp.stack(measures(chain, other, allowed))
            return values[:, 0].sum(), values

        return jax.grad(first, has_aux=True)(chain)

    got, values = with_gradient(batch)
    right, alone = with_gradient(replace(BIO, emissions=np.stack([good] * 3)))
    assert_allclose(values.T, [alone[:, 0], [-INF, 0, 0], [np.nan] * 3], rtol=1e-6)
    assert_allclose(got.emissions, right.emissions, atol=1e-6)
    assert_allclose(got.transitions, right.transitions, atol=1e-6)


def test_different_masks_spoil_only_their_own_divergence():
    p = replace(C, mask=np.array([[1, 1, 1], [1, 1, 0]]))
    assert np.isnan(jax.jit(crf.kl)(p, stack([OTHER, OTHER]))).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"p.mask\[1, 2\].*same mask"):
        crf.kl(p, stack([OTHER, OTHER]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.partial_log_prob(C, [0, 1, 0]), "one boolean per position and tag"),
        (lambda: crf.partial_log_prob(C, UNKNOWN_MIDDLE / 2), r"allowed\[0, 0\] is 0.5"),
        (lambda: crf.kl(C, replace(C, emissions=C.emissions[:2])), "must agree"),
        (lambda: crf.kl(stack([C] * 2), stack([C] * 3)), "do not broadcast"),
        (lambda: crf.kl(C, replace(C, emissions=C.emissions * np.nan)), r"q.emissions\[0, 0\]"),
        (lambda: crf.entropy(C.emissions), "wrap the scores"),
        (lambda: crf.entropy(replace(C, emissions=np.full((3, 2), 3e38))), "scale them down"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
