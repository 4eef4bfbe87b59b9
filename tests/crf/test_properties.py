"""Random chains against enumeration: masks, forbidden pairs and score ranges from 1 to 1e4."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from tests.crf.enumeration import Enumeration, random_chain

CHAINS = {
    "seed": st.integers(0, 10**9),
    "scale": st.sampled_from([1, 10, 30, 60, 100, 1e4]),
    "forbidden": st.sampled_from([0, 0.2, 0.5]),
}
SCORES = "emissions", "transitions", "start", "end", "edges"


def gradient(function, chain):
    fields = {name: getattr(chain, name) for name in SCORES}
    return jax.grad(lambda given: function(dataclasses.replace(chain, **given)))(fields)


@jax.jit
def everything(chain, tags, direction):
    return {
        "log_partition": crf.log_partition(chain),
        "score": crf.score(chain, tags),
        "log_prob": crf.log_prob(chain, tags),
        "marginals": crf.marginals(chain),
        "viterbi": crf.viterbi(chain),
        "gradient": gradient(crf.log_partition, chain),
        "second": gradient(
            lambda c: (gradient(crf.log_partition, c)["emissions"] * direction).sum(), chain
        ),
    }


@pytest.mark.parametrize("edges", [False, True])
@settings(max_examples=400)
@given(**CHAINS)
def test_against_enumeration(edges, seed, scale, forbidden):
    chain = random_chain(seed, scale, forbidden, edges=edges)
    right, rng = Enumeration(chain), np.random.default_rng(seed)
    index, direction = rng.integers(len(right.paths)), rng.normal(size=chain.emissions.shape)
    got = everything(chain, right.paths[index], direction)
    close = {"rtol": 1e-6, "atol": 2e-6 * scale + 1e-6}
    probable = {"atol": min(1e-6 * scale + 1e-6, 1e-3)}

    assert_allclose(got["log_partition"], right.log_partition, **close)
    assert_allclose(got["score"], right.scores[index], **close)
    log_prob = right.scores[index] - right.log_partition if right.is_legal else -np.inf
    assert_allclose(got["log_prob"], log_prob, **close)
    assert_allclose(got["marginals"], right.marginals, **probable)
    assert not got["marginals"][~right.one_hot[right.scores > -np.inf].any(0)].any()

    path, score = got["viterbi"]
    assert_allclose(score, right.scores.max(), **close)
    assert_array_equal(path, right.paths[right.scores.argmax()] if right.is_legal else -1)

    assert_allclose(got["gradient"]["emissions"], right.marginals, **probable)
    assert_allclose(got["gradient"]["transitions"], right.pairs.sum(0), **probable)
    for name, end in (("start", slice(1)), ("end", slice(-1, None))):
        assert_allclose(got["gradient"][name], right.marginals[right.used[end]].sum(0), **probable)
    if edges:
        assert_allclose(got["gradient"]["edges"], right.pairs, **probable)

    # The second derivative of log Z is the covariance of the counts.
    values = (right.one_hot * direction).sum((1, 2))
    weights = right.probs * (values - right.probs @ values)
    covariance = np.einsum("p,ptk->tk", weights, right.one_hot)
    assert_allclose(got["second"]["emissions"], covariance, atol=10 * probable["atol"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got["second"]))


def test_any_batch_shape_equals_one_sequence_at_a_time():
    chains = [random_chain(seed, scale, 0.2) for seed, scale in enumerate([1, 1e3, 1, 10, 1, 100])]
    stacked = jax.tree.map(
        lambda *leaves: np.stack(leaves).reshape(2, 3, *leaves[0].shape), *chains
    )
    # Transitions vary along the second axis only, and the start scores are shared.
    stacked = dataclasses.replace(
        stacked, transitions=stacked.transitions[0], start=chains[0].start
    )
    singles = [
        Enumeration(
            dataclasses.replace(c, transitions=chains[i % 3].transitions, start=chains[0].start)
        )
        for i, c in enumerate(chains)
    ]
    assert_allclose(
        crf.log_partition(stacked).ravel(), [s.log_partition for s in singles], rtol=1e-5
    )
    assert_allclose(
        crf.marginals(stacked).reshape(6, 5, 3), [s.marginals for s in singles], atol=1e-4
    )
    assert_allclose(crf.viterbi(stacked)[1].ravel(), [s.scores.max() for s in singles], rtol=1e-5)
