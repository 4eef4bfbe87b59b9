"""Chunks' probabilities, against the sum over all paths."""

import collections

import jax
import numpy as np
import pytest

from jlogit import crf
from tests.crf.enumeration import Enumeration, random_chain, stack

BIO = ["O", "B-X", "I-X"]


def chunks(right, path, names):
    return [
        (int(used[start]), int(used[stop - 1]) + 1, kind)
        for used in right.sequences
        for kind, start, stop in crf.read_chunks([names[tag] for tag in path[used]])
    ]


@pytest.mark.parametrize("names", [BIO, ["B", "E", "S"], ["I-X", "I-Y", "B-X"]])
@pytest.mark.parametrize("options", [{}, {"packed": True, "edges": True}])
def test_against_enumeration_with_masks_resets_and_forbidden_steps(names, options):
    chains = [random_chain(seed, 2, 0.2, **options) for seed in range(24)]
    batch, sizes = stack(chains), set()
    each = zip(chains, np.asarray(crf.viterbi(batch)[0]), crf.entities(batch, names), strict=True)
    for chain, best, found in each:
        right, mass = Enumeration(chain), collections.Counter()
        assert [e[:3] for e in found] == (chunks(right, best, names) if right.is_legal else [])
        for path, probability in zip(right.paths, right.probs, strict=True):
            mass.update(dict.fromkeys(chunks(right, path, names), probability))
        for entity in found:
            assert entity.probability == pytest.approx(mass[entity[:3]], abs=1e-5)
            sizes.add(entity.stop - entity.start)
    assert len(sizes) > 1


@pytest.mark.parametrize(
    ("shape", "right"),
    [
        ((1,), [(0, 1, "X", 1)]),
        ((2, 1, 1), [[[(0, 1, "X", 1)]]] * 2),
        ((2, 0), [[], []]),
        ((0, 4), []),
    ],
)
def test_the_lists_nest_as_the_batch_axes_do(shape, right):
    chain = crf.Chain(np.broadcast_to([0.0, 200, 0], (*shape, 3)), np.zeros((3, 3)))
    assert crf.entities(chain, BIO) == right


def test_bad_input():
    chain = crf.Chain(np.zeros((2, 3)), np.zeros((3, 3)))
    with pytest.raises(ValueError, match="2 names, but the chain has 3 tags"):
        crf.entities(chain, BIO[:2])
    with pytest.raises(ValueError, match="to_spans"):
        crf.entities(crf.Segments(np.zeros((2, 1, 3)), np.zeros((3, 3))), BIO)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda chain: crf.entities(chain, BIO))(chain)
