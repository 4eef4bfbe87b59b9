"""Chains, posteriors, families and taggers on four devices. test_devices.py runs this file."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jlogit import bayes, crf, expfam, sharding, tagger
from tests.sharding.programs import (
    assert_only_sums,
    assert_same,
    compiled_for,
    mesh_of,
    messages,
    sentences,
)

KEY = jax.random.key(0)


def table(rows, classes=2):
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(classes, size=rows))
    return rng.normal(size=(rows, 3)) + y[:, None] * [1, 0, -0.5], y


def test_a_chain_sends_only_the_gradient_of_its_transitions():
    rng = np.random.default_rng(0)
    mask = np.arange(9) < rng.integers(10, size=(30, 1))
    chain = crf.Chain(rng.normal(size=(30, 9, 3)), rng.normal(size=(3, 3)), mask=mask)
    tags = rng.integers(3, size=mask.shape)

    @jax.jit
    def step(chain, tags):
        def loss(*scores):
            return -crf.log_prob(crf.Chain(*scores, mask=chain.mask), tags).sum()

        value, gradients = jax.value_and_grad(loss, (0, 1))(chain.emissions, chain.transitions)
        return (value, gradients[1]), (gradients[0], *crf.viterbi(chain))

    data = sharding.shard_chain(chain, tags, mesh=mesh_of("explicit"))
    compiled = step.lower(*data).compile()
    assert_only_sums(compiled, up_to=9)
    (totals, per_sequence), right = compiled(*data), step(chain, tags)
    assert_same((totals, [sharding.local_rows(part)[:30] for part in per_sequence]), right, 1e-5)
    assert all(len(part.addressable_data(0)) == 8 for part in per_sequence)


def test_a_chain_needs_one_batch_axis():
    with pytest.raises(ValueError, match="one first axis"):
        sharding.shard_chain(crf.Chain(np.zeros((4, 2)), np.zeros((2, 2))))


@pytest.mark.parametrize(
    ("classes", "covariance", "batch_size"),
    [
        (None, "full", None),
        pytest.param(None, "diagonal", 50, marks=pytest.mark.slow),
        pytest.param(3, "full", 50, marks=pytest.mark.slow),
        pytest.param(3, "diagonal", None, marks=pytest.mark.slow),
    ],
)
def test_svi_sends_no_rows(classes, covariance, batch_size):
    prior = bayes.normal_prior(3, num_classes=classes, covariance=covariance)
    fit = jax.jit(
        lambda x, y, weight: bayes.svi(
            KEY, prior, x, y, sample_weight=weight, batch_size=batch_size
        )
    )
    x, y = table(401, classes or 2)
    data = sharding.shard_rows(x, y, mesh=mesh_of("explicit"))
    assert_only_sums(compiled_for(fit, data, 1 << 20), up_to=12 * 12)
    got, right = fit(*data), fit(x, y, None)
    assert got.converged
    assert_same(*[(r.posterior.mean, r.posterior.std, r.log_evidence) for r in (got, right)], 1e-3)


def test_class_moments_merge_across_shards_that_lack_classes():
    @jax.jit
    def fit(x, y, weight):
        family = expfam.Gaussian(covariance="per_class")
        return expfam.fit(family, x, y, num_classes=3, sample_weight=weight)

    x, y = table(40_001, 3)
    data = sharding.shard_rows(x + 100, y, mesh=mesh_of("explicit 2-D"), axis="data")
    compiled = fit.lower(*data).compile()
    assert_only_sums(compiled, up_to=27)
    assert messages(compiled_for(fit, data, 1 << 20)) == messages(compiled)
    joint = jax.device_get(compiled(*data))
    assert_same(joint.means, np.array([x[y == k].mean(0) + 100 for k in range(3)]), 1e-6)
    covariances = [joint.member(k).to_numpyro().covariance_matrix for k in range(3)]
    assert_same(covariances, [np.cov(x[y == k].T, ddof=0) for k in range(3)], 1e-4)


def test_sparse_counts():
    rng = np.random.default_rng(0)
    x, y = rng.poisson(np.linspace(0.01, 1, 50)[:, None], (50, 30)), np.arange(50) % 2
    *data, weight = sharding.shard_rows(sparse.csr_array(x), y, mesh=mesh_of("automatic"))
    joint = expfam.fit(expfam.Poisson(), *data, sample_weight=weight)
    assert_same(joint.means, np.array([x[y == k].mean(0) for k in range(2)]), 1e-5)


@pytest.mark.parametrize(
    ("count", "is_partial"),
    [
        (30, False),
        pytest.param(3, False, marks=pytest.mark.slow),
        pytest.param(30, True, marks=pytest.mark.slow),
    ],
)
def test_a_tagger_trains_on_every_device(count, is_partial):
    words, labels = sentences(count)
    labels[0][0] = None if is_partial else labels[0][0]
    used = set()

    def watch(_):
        used.update(a.device for a in jax.live_arrays() if a.ndim == 3 and len(a.devices()) == 1)

    got = tagger.fit(words, labels, l1=0.1, mesh=mesh_of("explicit"), callback=watch)
    right = tagger.fit(words, labels, l1=0.1)
    assert got.converged and len(used) == 4
    assert_same(got.objective, right.objective, 1e-5)
    assert got.model.attributes == right.model.attributes
    assert_same(got.model, right.model, 5e-3)
