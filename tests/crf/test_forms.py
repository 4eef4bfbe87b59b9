"""The forms that a chain takes on an accelerator, run here against the oracles of the CPU's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jlogit import crf
from jlogit._core import devices
from jlogit.crf import _chain, _scaled
from tests.crf import test_labelling, test_properties, test_segments
from tests.crf.enumeration import Enumeration, random_chain, stack
from tests.crf.test_cases import BIO, INF, C


def _forms(monkeypatch, is_cpu):
    monkeypatch.setattr(devices, "is_cpu", lambda: is_cpu)
    # A program that was traced for the other device must not serve.
    jax.clear_caches()


@pytest.fixture
def accelerator(monkeypatch):
    _forms(monkeypatch, False)


@pytest.fixture(params=["cpu", "accelerator"])
def either_device(request, monkeypatch):
    _forms(monkeypatch, request.param == "cpu")


def is_fast(chain):
    def one(lattice):
        return _scaled.log_passes(lattice.centred())[2]

    return jax.jit(lambda given: _chain.over_batch(one, given)[0])(chain)


@pytest.mark.parametrize(
    ("edges", "packed"),
    [
        (False, True),
        pytest.param(False, False, marks=pytest.mark.slow),
        pytest.param(True, True, marks=pytest.mark.slow),
    ],
)
def test_measures_and_paths_match_enumeration(accelerator, edges, packed):
    test_properties.test_against_enumeration(edges, False, packed)


def test_log_marginals_spans_and_losses_match_enumeration(accelerator):
    test_labelling.test_against_enumeration({"packed": True})


def test_derivatives_through_the_fast_passes_match_enumeration(accelerator):
    chains = [random_chain(seed, 3, seed % 2 / 8, packed=True) for seed in range(12)]
    chains = [chain for chain in chains if Enumeration(chain).is_legal]
    # One row that fails the guard would send the derivatives of all through log space.
    assert is_fast(stack(chains)).all()
    direction, step = np.random.default_rng(0).normal(size=(8, 3)), 1e-3

    def moved(chain, t):
        emissions, pairs = (
            chain.emissions + t * direction[:5],
            chain.transitions + t * direction[5:],
        )
        return replace(chain, emissions=emissions, transitions=pairs)

    def derivatives(chain):
        return jax.jvp(jax.grad(lambda t: crf.entropy(moved(chain, t))), (0.0,), (1.0,))

    first, second = jax.jit(jax.vmap(derivatives))(stack(chains))
    below, here, above = (
        np.array([Enumeration(moved(chain, t)).entropy for chain in chains])
        for t in (-step, 0, step)
    )
    assert_allclose(first, (above - below) / (2 * step), atol=1e-4)
    assert_allclose(second, (above - 2 * here + below) / step**2, atol=1e-3)


@pytest.mark.parametrize("penalty", [-INF, -1e4])
def test_constrained_chains_stay_on_the_fast_passes(accelerator, penalty):
    rng = np.random.default_rng(0)
    emissions, mask = rng.normal(0, 5, (16, 100, 3)), rng.random((16, 100)) < 0.9
    rules = BIO.transitions.clip(penalty), BIO.start.clip(penalty)
    assert is_fast(crf.Chain(emissions, *rules, mask=mask)).all()


def test_ties_bad_rows_and_small_entropies(accelerator):
    rows = [0 * C.emissions, 40 * C.emissions, C.emissions * np.nan, C.emissions - INF]
    chain = crf.Chain(np.stack(rows), np.zeros((2, 2)))
    entropy, (tags, scores) = jax.jit(lambda c: (crf.entropy(c), crf.top_k(c, 9)))(chain)
    confident = Enumeration(replace(chain, emissions=rows[1])).entropy
    assert_allclose(entropy, [3 * np.log(2), confident, np.nan, 0], rtol=1e-4)
    assert len(np.unique(tags[0, :8], axis=0)) == 8
    assert_array_equal(scores[::2], [[0] * 8 + [-INF], [np.nan] * 9])
    assert_array_equal(tags[2:], -1)


def textbook_path(emissions, transitions):
    """Viterbi's algorithm with back-pointers. Of tied tags it takes the first."""
    best, pointers = emissions[0], []
    for scores in emissions[1:]:
        pairs = best[:, None] + transitions
        best = pairs.max(0) + scores
        pointers.append(pairs.argmax(0))
    path = [best.argmax()]
    for earlier in reversed(pointers):
        path.append(earlier[path[-1]])
    return path[::-1]


@pytest.mark.optimised
@pytest.mark.parametrize("num_tags", [9, 70, pytest.param(1030, marks=pytest.mark.slow)])
def test_best_paths_among_many_ties_are_the_textbooks(either_device, num_tags):
    # Whole scores tie often and add exactly. The length is no multiple of the unrolled steps.
    rng, shapes = np.random.default_rng(0), ((4, 37, num_tags), (num_tags, num_tags))
    emissions, transitions = (
        np.where(rng.random(shape) < 0.1, -INF, rng.integers(-num_tags, 0, shape) // 3)
        for shape in shapes
    )
    mask = rng.random(emissions.shape[:2]) < 0.9
    tags, _ = jax.jit(crf.viterbi)(crf.Chain(emissions + 1e6, transitions, mask=mask))
    for found, row, used in zip(np.asarray(tags), emissions, mask, strict=True):
        assert_array_equal(found[used], textbook_path(row[used], transitions))


def test_few_and_many_draws_are_those_of_a_cpu(monkeypatch):
    chains = stack([random_chain(seed, 1, 0.1, packed=True) for seed in range(8)])

    def draws(is_cpu):
        _forms(monkeypatch, is_cpu)
        # Few draws follow a table of choices, and many walk back step by step.
        return jnp.concatenate([crf.sample(jax.random.key(0), chains, n) for n in (20, 200)])

    assert_array_equal(draws(False), draws(True))


@pytest.mark.slow
def test_segments_match_enumeration(accelerator):
    scores, transitions = test_segments.case("forbidden")
    test_segments.assert_matches_enumeration(scores, transitions, test_segments.LENGTHS)
