"""The parallel scan, and the memory of a long chain's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jlogit import crf
from jlogit.crf import _chain, _parallel
from tests.crf.enumeration import random_chain, stack


def in_parallel(chain):
    return dataclasses.replace(chain, parallel=True)


def is_trusted(chain):
    return jax.jit(lambda c: _chain.over_batch(_parallel.posterior, c)[0][1])(chain)


@pytest.mark.parametrize("edges", [False, True])
def test_ordinary_chains_need_no_second_pass(edges):
    chains = [random_chain(seed, 3, seed % 3 / 5, edges=edges) for seed in range(100)]
    assert is_trusted(stack(chains)).all()


def test_a_row_that_a_product_rounds_is_redone():
    # The unreachable tag 2 scores far above the two that matter.
    emissions = np.tile(np.float32([0.3, 0.1, 3e6]), (4, 1))
    start, transitions = np.float32([0, 0, -np.inf]), np.zeros((3, 3), np.float32)
    transitions[:, 2] = -np.inf
    chain = crf.Chain(emissions, transitions, start)
    assert not is_trusted(chain)
    right = np.exp([0.3, 0.1, -np.inf]) / np.exp([0.3, 0.1]).sum()
    assert_allclose(crf.marginals(in_parallel(chain)), np.tile(right, (4, 1)), atol=1e-6)


def test_a_long_parallel_chain_matches_float64():
    rng = np.random.default_rng(0)
    tags = rng.integers(3, size=3000)
    emissions = (rng.normal(size=(3000, 3)) + 12 * np.eye(3)[tags]).astype(np.float32)
    chain = crf.Chain(emissions, rng.normal(size=(3, 3)).astype(np.float32))
    with jax.enable_x64():
        right = crf.log_prob(jax.tree.map(lambda a: a.astype(float), chain), tags)
    assert float(crf.log_prob(in_parallel(chain), tags)) == pytest.approx(float(right), abs=5e-4)


def test_too_many_tags_are_refused():
    with pytest.raises(ValueError, match="limit of 32"):
        crf.log_partition(crf.Chain(np.zeros((2, 33)), np.zeros((33, 33)), parallel=True))


@pytest.mark.optimised
def test_the_gradient_needs_at_most_eight_times_the_emissions():
    def loss(scores, mask, tags):
        return -crf.log_prob(crf.Chain(*scores, mask=mask), tags).sum()

    shape, spec = (32, 2000, 128), jax.ShapeDtypeStruct
    scores = [spec(size, jnp.float32) for size in (shape, (128, 128), (128,), (128,))]
    given = scores, spec(shape[:2], bool), spec(shape[:2], jnp.int32)
    memory = jax.jit(jax.value_and_grad(loss)).lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes / (4 * np.prod(shape)) <= 8
