"""Eager calls of nearby shapes share a program, and padding changes no result."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from jlogit._core import buckets

KEY = jax.random.key(3)
CALLS = {
    "log_prob": crf.log_prob,
    "partial_log_prob": lambda c, tags: crf.partial_log_prob(c, tags[..., None] != np.arange(3)),
    "pair_marginals": lambda c, _: crf.pair_marginals(c),
    "kl": lambda c, _: crf.kl(c, replace(c, transitions=np.eye(3, dtype=np.float32))),
    "viterbi": lambda c, _: crf.viterbi(c),
    "top_k": lambda c, _: crf.top_k(c, 3),
    "sample": lambda c, _: crf.sample(KEY, c, (2, 3)),
    "span_log_prob": lambda c, tags: crf.span_log_prob(c, tags, tags[..., 6:], tags[..., 6:] + 5),
}


def problem(batch, time):
    """A packed chain in which the fields have different batch axes, and tags."""
    rng = np.random.default_rng(time)
    scores = (rng.normal(size=shape).astype("f4") for shape in ((*batch, time, 3), (3, 3), 3))
    resets = crf.resets_from_ids(rng.integers(2, size=(*batch[-1:], time)))
    return crf.Chain(*scores, resets=resets), rng.integers(3, size=(*batch, time))


@pytest.mark.parametrize("name", CALLS)
def test_many_shapes_share_one_program_and_keep_their_results(name, compilations, monkeypatch):
    call = CALLS[name]
    jax.clear_caches()
    with compilations() as events:
        for batch, time in ((8,), 16), ((2,), 9), ((7,), 12), ((3, 1), 14), ((2, 3), 11):
            chain, tags = problem(batch, time)
            found = [call(chain, tags), call(jax.device_put(chain), tags)]
    assert len(events) == 1 + (name == "span_log_prob")
    monkeypatch.setattr(buckets, "may_pad", lambda *_: False)
    for result in found:
        for got, right in zip(*map(jax.tree.leaves, (result, call(chain, tags))), strict=True):
            assert isinstance(got, jax.Array)
            assert_allclose(got, right, rtol=1e-5, atol=1e-6, strict=True)


def test_a_key_that_would_notice_padding_gets_none():
    chain, key = problem((3,), 5)[0], jax.random.key(0, impl="rbg")
    assert_array_equal(crf.sample(key, chain), jax.jit(crf.sample)(key, chain))
    with jax.threefry_partitionable(False):
        assert_array_equal(crf.sample(KEY, chain), jax.jit(crf.sample)(KEY, chain))


def test_added_rows_are_not_mistaken_for_bad_ones():
    # Every row resets where the shared edges hold NaN, and q's mask is shared while p's is not.
    edges = np.where(np.arange(2)[:, None, None], np.nan, np.zeros((2, 2)))
    q = crf.Chain(np.zeros((3, 2)), np.zeros((2, 2)), edges=edges, resets=[[0, 0, 1]] * 3)
    assert_allclose(crf.kl(replace(q, mask=np.ones((3, 3), bool)), q), np.zeros(3))


def test_concrete_arguments_work_inside_jit():
    chain = problem((3,), 5)[0]
    assert_array_equal(jax.jit(lambda: crf.viterbi(chain)[0])(), crf.viterbi(chain)[0])
