"""Tagging schemes against their grammars, and constraints in training and decoding."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jlogit import crf
from jlogit.crf._schemes import split_tag

RULES = crf.allowed_transitions(["O", "B", "I"])
FREE = crf.Chain(np.array([[3e6, 0, 0], [1, 0, 2e6]]), np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("scheme", "grammar"),
    [
        ("BIO", r"(O|B-(.)(I-\2)*)*"),
        ("BIOES", r"(O|S-.|B-(.)(I-\2)*E-\2)*"),
        ("BILOU", r"(O|U-.|B-(.)(I-\2)*L-\2)*"),
        ("BMES", r"(O|S-.|B-(.)(M-\2)*E-\2)*"),
        ("BMEWO", r"(O|W-.|B-(.)(M-\2)*E-\2)*"),
    ],
)
def test_the_legal_paths_are_those_of_the_grammar(scheme, grammar):
    names = [f"{prefix}-{kind}" for kind in "xy" for prefix in scheme if prefix != "O"] + ["O"]
    paths = np.array(list(itertools.product(range(len(names)), repeat=4)))
    chain = crf.Chain(np.zeros((4, len(names))), np.zeros((len(names),) * 2))
    scores = crf.score(crf.constrain(chain, crf.allowed_transitions(names, scheme=scheme)), paths)
    spelled = ["".join(names[tag] for tag in path) for path in paths]
    assert scores.tolist() == [0 if re.fullmatch(grammar, text) else -np.inf for text in spelled]


def test_word_segmentation_needs_neither_types_nor_an_outside_tag():
    rules = crf.allowed_transitions("BMES", scheme="BMES")
    steps = {"BMES"[i] + "BMES"[j] for i, j in np.argwhere(rules.transitions)}
    assert steps == {"BM", "BE", "MM", "ME", "EB", "ES", "SB", "SS"}
    np.testing.assert_array_equal([rules.start, rules.end], [[1, 0, 0, 1], [0, 0, 1, 1]])


def test_a_type_may_hold_hyphens_or_be_absent():
    assert split_tag("B-WORK-OF-ART") == ("B", "WORK-OF-ART")
    assert split_tag("U") == ("U", "")


def test_constraints_hold_in_decoding_and_training():
    assert crf.viterbi(FREE)[0].tolist() == [0, 2]
    assert crf.viterbi(crf.constrain(FREE, RULES))[0].tolist() == [0, 0]

    def log_prob(chain, rules):
        return crf.log_prob(crf.constrain(chain, rules), [1, 2])

    flat = crf.Chain(np.zeros((2, 3)), np.zeros((3, 3)))
    value, gradient = jax.jit(jax.value_and_grad(log_prob))(flat, RULES)
    assert value == pytest.approx(-np.log(5))
    np.testing.assert_allclose(
        5 * gradient.transitions, [[-1, -1, 0], [-1, -1, 4], [0, 0, 0]], 1e-5
    )


def test_constraining_keeps_the_precision():
    with jax.enable_x64():
        chain = crf.constrain(crf.Chain(np.zeros((2, 3), np.float32), np.eye(3, dtype=int)), RULES)
    assert {leaf.dtype for leaf in jax.tree.leaves(chain)} == {jnp.dtype("float32")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crf.allowed_transitions(["O", "S-PER"]), "'S-PER' is not a BIO tag"),
        (lambda: crf.allowed_transitions(["O", "INTJ"]), "'INTJ' is not a BIO tag"),
        (lambda: crf.allowed_transitions(["O"], scheme="IO"), "'BIO', 'BIOES', 'BILOU'"),
        (lambda: crf.allowed_transitions(range(3)), "not a string"),
        (lambda: crf.allowed_transitions({"B": 1, "O": 0}), "index order"),
        (lambda: crf.allowed_transitions([]), "empty"),
        (lambda: crf.constrain(FREE, crf.allowed_transitions("OB")), "the chain has 3 tags"),
        (lambda: crf.constrain(FREE, crf.Constraints(np.zeros((3, 3)))), "give booleans"),
        (lambda: crf.constrain(FREE, RULES.transitions), "crf.Constraints"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
