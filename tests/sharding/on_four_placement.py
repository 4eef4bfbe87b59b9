"""What the helpers do with the caller's arrays. test_devices.py runs this file."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jlogit
from jlogit import crf, sharding
from jlogit._matrix import aligned_empty
from tests.cases import gaussian


def adoptable(values):
    """A copy whose memory a CPU device would take as its own."""
    buffer = aligned_empty(values.shape, values.dtype)
    buffer[...] = values
    return buffer


def ones(*shape):
    return adoptable(np.ones(shape, np.float32))


def assert_detached(result, *buffers):
    before = [np.array(leaf) for leaf in jax.tree.leaves(result)]
    for buffer in buffers:
        buffer[...] = 7
    for leaf, values in zip(jax.tree.leaves(result), before, strict=True):
        assert_array_equal(leaf + 0, values)


def test_sharded_rows_do_not_read_the_callers_buffers_afterwards():
    x, y, weight = ones(256, 16), ones(256), ones(256)
    assert_detached(sharding.shard_rows(x, y, sample_weight=weight), x, y, weight)


def test_nor_does_a_sharded_chain():
    given = ones(64, 16, 4), ones(4, 4), ones(64, 16)
    assert_detached(sharding.shard_chain(crf.Chain(*given[:2]), given[2]), *given)


@pytest.mark.parametrize("place", [sharding.shard_rows, jlogit.as_sparse])
def test_nor_does_a_sparse_matrix(place):
    x = sparse.csr_array(np.tile(np.eye(16, dtype=np.float32), (16, 1)))
    x.data, x.indices = adoptable(x.data), adoptable(x.indices)
    assert_detached(place(x), x.data, x.indices)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_a_row_of_weight_zero_may_hold_anything(convert):
    x, y = gaussian(203)
    counts = np.arange(203) % 5 > 0
    spoilt = np.where(counts[:, None], x, [np.nan, np.inf, 1e300])
    *data, weight = sharding.shard_rows(
        convert(spoilt), np.where(counts, y, np.nan), sample_weight=counts
    )
    right = jlogit.fit_batches([(x[counts], y[counts])])
    assert_allclose(jlogit.fit(*data, sample_weight=weight).model.coef, right.model.coef, atol=1e-4)
