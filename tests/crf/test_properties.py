"""Random chains against enumeration: masks, forbidden pairs and score ranges from 1 to 1e4."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jlogit import crf
from tests.crf.enumeration import TAGS, TIME, Enumeration, random_chain, rival, stack

CHAINS = {
    "seed": st.integers(0, 10**9),
    "scale": st.sampled_from([1, 10, 30, 60, 100, 1e4]),
    "forbidden": st.sampled_from([0, 0.2, 0.5]),
}
SCORES = "emissions", "transitions", "start", "end", "edges"
RANKED = 12


def scores_of(chain):
    return {name: getattr(chain, name) for name in SCORES}


def gradient(function, chain):
    return jax.grad(lambda given: function(dataclasses.replace(chain, **given)))(scores_of(chain))


@jax.jit
def everything(chain, other, tags, allowed, direction):
    return {
        "log_partition": crf.log_partition(chain),
        "score": crf.score(chain, tags),
        "log_prob": crf.log_prob(chain, tags),
        "partial_log_prob": crf.partial_log_prob(chain, allowed),
        "marginals": crf.marginals(chain),
        "pair_marginals": crf.pair_marginals(chain),
        "entropy": crf.entropy(chain),
        "kl": crf.kl(chain, other),
        "viterbi": crf.viterbi(chain),
        "top_k": crf.top_k(chain, RANKED),
        "marginal_decode": crf.marginal_decode(chain),
        "sample": crf.sample(jax.random.key(0), chain, 4),
        "gradient": gradient(crf.log_partition, chain),
        "second": gradient(
            lambda c: (gradient(crf.log_partition, c)["emissions"] * direction).sum(), chain
        ),
    }


@pytest.mark.parametrize(
    ("edges", "parallel", "packed"),
    [
        pytest.param(False, False, False, marks=pytest.mark.optimised),
        (True, False, False),
        (False, True, False),
        pytest.param(True, True, False, marks=pytest.mark.slow),
        (False, False, True),
        (True, True, True),
    ],
)
@settings(max_examples=200)
@given(**CHAINS)
def test_against_enumeration(edges, parallel, packed, seed, scale, forbidden):
    chain = random_chain(seed, scale, forbidden, edges=edges, packed=packed)
    chain = dataclasses.replace(chain, parallel=parallel)
    right, rng = Enumeration(chain), np.random.default_rng(seed)
    index, direction = rng.integers(len(right.paths)), rng.normal(size=chain.emissions.shape)
    other, allowed = rival(chain, seed, scale, forbidden / 10), rng.random((TIME, TAGS)) < 0.8
    got = jax.device_get(everything(chain, other, right.paths[index], allowed, direction))
    close = {"rtol": 1e-6, "atol": 2e-6 * scale + 1e-6}
    probable = {"atol": min(1e-6 * scale + 1e-6, 1e-3)}

    assert_allclose(got["log_partition"], right.log_partition, **close)
    assert_allclose(got["score"], right.scores[index], **close)
    assert_allclose(got["log_prob"], right.log_probs[index], **close)
    assert_allclose(got["partial_log_prob"], right.partial_log_prob(allowed), **close)
    assert_allclose(got["marginals"], right.marginals, **probable)
    assert not got["marginals"][~right.one_hot[right.scores > -np.inf].any(0)].any()
    assert_allclose(got["pair_marginals"], right.pairs, **probable)
    assert_allclose(got["entropy"], right.entropy, **probable)
    assert_allclose(got["kl"], right.kl(Enumeration(other)), rtol=1e-4, atol=close["atol"])
    check_paths(got, right, close, probable)

    assert_allclose(got["gradient"]["emissions"], right.marginals, **probable)
    assert_allclose(got["gradient"]["transitions"], right.pairs.sum(0), **probable)
    for name, end in (("start", 0), ("end", -1)):
        ends = [used[end] for used in right.sequences]
        assert_allclose(got["gradient"][name], right.marginals[ends].sum(0), **probable)
    if edges:
        assert_allclose(got["gradient"]["edges"], right.pairs, **probable)

    # The second derivative of log Z is the covariance of the counts.
    values = (right.one_hot * direction).sum((1, 2))
    weights = right.probs * (values - right.probs @ values)
    covariance = np.einsum("p,ptk->tk", weights, right.one_hot)
    assert_allclose(got["second"]["emissions"], covariance, atol=10 * probable["atol"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got["second"]))


def check_paths(got, right, close, probable):
    path, score = got["viterbi"]
    assert_allclose(score, right.scores.max(), **close)
    assert_array_equal(path, right.paths[right.scores.argmax()] if right.is_legal else -1)

    (paths, scores), best = got["top_k"], right.best_scores(RANKED)
    exists = best > -np.inf
    assert_allclose(scores, best, **close)
    assert_allclose(right.scores[right.index(paths[exists])], best[exists], **close)
    assert len(np.unique(paths[exists], axis=0)) == exists.sum()
    assert_array_equal(paths[~exists], -1)

    if not right.is_legal:
        assert_array_equal([got["marginal_decode"], *got["sample"]], -1)
        return
    assert (right.probs[right.index(got["sample"])] > 1e-9).all()
    correct = np.where(right.scores > -np.inf, (right.one_hot * right.marginals).sum((1, 2)), -1)
    assert_allclose(correct[right.index(got["marginal_decode"])], correct.max(), **probable)


@pytest.mark.parametrize(("edges", "packed"), [(False, False), (True, False), (False, True)])
def test_draws_follow_the_enumerated_distribution(edges, packed):
    chains = [random_chain(seed, 1, 0.1, edges=edges, packed=packed) for seed in range(8)]
    draws = np.asarray(crf.sample(jax.random.key(0), stack(chains), 5000))
    for right, paths in zip(map(Enumeration, chains), draws.swapaxes(0, 1), strict=True):
        counts = np.bincount(right.index(paths), minlength=len(right.paths))
        assert not counts[right.probs == 0].any()
        tail = np.minimum(
            stats.binom.cdf(counts, 5000, right.probs),
            stats.binom.sf(counts - 1, 5000, right.probs),
        )
        assert tail.min() > 1e-5


WEIGHTS = np.random.default_rng(0).normal(size=(TIME, TAGS, TAGS))
ALLOWED = WEIGHTS[..., 0] > -0.9
# Each measure of a chain and a rival, and of their enumerations.
MEASURES = {
    "partial_log_prob": (
        lambda p, _: crf.partial_log_prob(p, ALLOWED),
        lambda p, _: p.partial_log_prob(ALLOWED),
    ),
    "pair_marginals": (
        lambda p, _: (crf.pair_marginals(p) * WEIGHTS[1:]).sum(),
        lambda p, _: (p.pairs * WEIGHTS[1:]).sum(),
    ),
    "entropy": (lambda p, _: crf.entropy(p), lambda p, _: p.entropy),
    "kl": (crf.kl, Enumeration.kl),
    "top_k": (lambda p, _: crf.top_k(p, 3)[1][2] ** 2, lambda p, _: p.best_scores(3)[2] ** 2),
}


def moved(chains, directions, t):
    def move(chain, direction):
        scores = jax.tree.map(lambda a, b: a + t * b, scores_of(chain), direction)
        return dataclasses.replace(chain, **scores)

    return [move(*pair) for pair in zip(chains, directions, strict=True)]


@functools.cache
def lines(edges, step=1e-3):
    """Pairs of chains, directions, and enumerations a step below, at and above each pair."""
    rng, cases = np.random.default_rng(0), []
    for seed in range(24):
        scale = [1, 1, 3, 100][seed % 4]
        chain = random_chain(seed, scale, [0, 0.2, 0.4][seed % 3], edges=edges)
        chains = [chain, rival(chain, seed, 1, 0.02)]
        directions = jax.tree.map(lambda a: rng.normal(size=a.shape), list(map(scores_of, chains)))
        near = [list(map(Enumeration, moved(chains, directions, t))) for t in (-step, 0, step)]
        cases.append((chains, directions, near))
    return *zip(*cases, strict=True), step


@pytest.mark.parametrize("edges", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", MEASURES)
def test_derivatives_under_vmap_against_enumeration(name, edges):
    (ours, enumerated), (chains, directions, near, step) = MEASURES[name], lines(edges)

    def derivatives(chains, directions):
        def along(t):
            return ours(*moved(chains, directions, t))

        # Forward over reverse, or reverse over reverse.
        if edges:
            return jax.jvp(jax.value_and_grad(along), (0.0,), (1.0,))
        (reverse, value), second = jax.value_and_grad(
            lambda t: jax.value_and_grad(along)(t)[::-1], has_aux=True
        )(0.0)
        return (value, reverse), (jax.jvp(along, (0.0,), (1.0,))[1], second)

    found = jax.jit(jax.vmap(derivatives))(stack(chains), stack(directions))
    (value, reverse), (forward, second) = jax.device_get(found)
    right = np.array([[enumerated(*pair) for pair in line] for line in near])
    is_finite = np.isfinite(right[:, 1])
    below, here, above = right[is_finite].T
    assert is_finite.sum() >= 12
    assert_allclose(value, right[:, 1], rtol=1e-5, atol=1e-4)
    for slope in (forward, reverse):
        assert_allclose(slope[is_finite], (above - below) / (2 * step), rtol=1e-3, atol=1e-3)
    assert_allclose(second[is_finite], (above - 2 * here + below) / step**2, rtol=1e-3, atol=2e-3)
    if name != "top_k":  # Its measure here squares -inf.
        assert np.isfinite([forward, reverse, second]).all()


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
    assert_allclose(
        crf.top_k(stacked, 99)[1].reshape(6, 99), [s.best_scores(99) for s in singles], 1e-5, 1e-3
    )
