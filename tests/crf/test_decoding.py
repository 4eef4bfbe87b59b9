"""The k best paths, decoding by marginals and sampling: known values, shapes and limits."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from tests.crf.test_cases import INF, C

KEY = jax.random.key(0)


def test_the_best_paths_come_first_and_missing_ones_last():
    tags, scores = crf.top_k(C, 10)
    assert tags[:3].tolist() == [[1, 1, 1], [1, 1, 0], [0, 1, 1]]
    assert scores[:3].tolist() == [4, 3.5, 3]
    assert_array_equal(tags[8:], -1)
    assert_array_equal(scores[8:], -INF)


def test_tied_paths_are_each_listed_once():
    tags, scores = crf.top_k(crf.Chain(np.zeros((3, 2)), np.zeros((2, 2))), 10)
    assert len(np.unique(tags[:8], axis=0)) == 8
    assert_array_equal(scores[:8], 0)


def test_a_long_chain_ranks_paths_closer_than_its_score_can_tell():
    emissions = np.tile([1000.0, 0], (5000, 1))
    emissions[[4000, 10], 1] = 999.99, 999.98
    tags, _ = crf.top_k(crf.Chain(emissions, np.zeros((2, 2))), 4)
    assert [np.flatnonzero(path).tolist() for path in tags] == [[], [4000], [10], [10, 4000]]


def test_no_positions_make_one_path():
    chain = replace(C, emissions=C.emissions[:0])
    tags, scores = crf.top_k(chain, 2)
    assert (tags.shape, scores.tolist()) == ((2, 0), [0, -INF])
    assert crf.sample(KEY, chain, 2).shape == (2, 0)
    assert crf.marginal_decode(chain).shape == (0,)


def test_decoding_by_marginals_takes_no_forbidden_step():
    # The likeliest first tag is 0, the likeliest second is 1, and 1 cannot follow 0.
    joint = np.array([[0.2, 0, 0.2], [0, 0.35, 0], [0, 0.25, 0]])
    chain = crf.Chain(np.zeros((2, 3)), np.log(joint, np.full((3, 3), -INF), where=joint > 0))
    assert crf.marginals(chain).argmax(-1).tolist() == [0, 1]
    assert crf.marginal_decode(chain).tolist() == [1, 1]


def test_draws_are_independent_across_a_batch_and_ignore_a_common_offset():
    emissions = np.broadcast_to(C.emissions + 1e6, (2, 3, 2))
    draws = np.asarray(crf.sample(KEY, crf.Chain(emissions, C.transitions + 1e6), (100, 200)))
    assert draws.shape == (100, 200, 2, 3)
    assert_allclose(draws.mean((0, 1)), [(0.663261, 0.876424, 0.560269)] * 2, atol=0.015)
    assert abs(np.corrcoef(draws[..., 0].reshape(-1, 2).T)[0, 1]) < 0.03


def test_a_bad_sequence_gives_no_paths():
    chain = replace(C, emissions=np.stack([C.emissions, C.emissions * np.nan]))
    draws, (tags, scores) = jax.jit(lambda c: (crf.sample(KEY, c, 3), crf.top_k(c, 3)))(chain)
    assert (draws[:, 0] >= 0).all()
    assert_array_equal([draws[:, 1], tags[1]], -1)
    assert_array_equal(scores, [[4, 3.5, 3], [np.nan] * 3])


def test_a_repeated_call_does_not_compile(compilations):
    def calls(chain, key):
        chain = crf.constrain(chain, crf.allowed_transitions("OB"))
        return crf.top_k(chain, 2), crf.sample(key, chain)

    calls(C, KEY)
    key = jax.random.key(1)
    with compilations() as events:
        calls(replace(C, emissions=-C.emissions), key)
    assert not events


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.top_k(C, 0), "k is 0.*at least 1"),
        (lambda: crf.top_k(C, 10**9), "from 1 to 10,000"),
        (lambda: crf.top_k(C, 2.5), "give an integer"),
        (lambda: jax.jit(crf.top_k)(C, 2), "outside any trace"),
        (lambda: crf.top_k(replace(C, emissions=np.zeros((500, 500, 2))), 10**4), "split"),
        (lambda: crf.sample(KEY, C, (10**6, 10**6)), "fewer paths"),
        (lambda: crf.sample(KEY, C, -1), "number of draws"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
