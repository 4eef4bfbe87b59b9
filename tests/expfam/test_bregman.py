"""Bregman divergences against closed forms, and Theorem 9 against a numerical search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from jlogit.expfam import bregman

RNG = np.random.default_rng(0)
P, Q = RNG.dirichlet(np.ones(3), size=(2, 6)).astype(np.float32)
WEIGHTS = RNG.random(6)
CLOSED_FORMS = {
    bregman.squared_norm: lambda p, q: ((p - q) ** 2).sum(-1),
    bregman.negative_entropy: lambda p, q: special.kl_div(p, q).sum(-1),
    bregman.burg_entropy: lambda p, q: (p / q - np.log(p / q) - 1).sum(-1),
}


def quartic(p):
    return jnp.sum(p**2) ** 2


@pytest.mark.parametrize("phi", CLOSED_FORMS)
@pytest.mark.parametrize(("p", "q"), [(P, Q), (P, P + Q / 1000), (P + 1e4, Q + 1e4), (P, P)])
def test_divergences_match_closed_forms_even_where_the_definition_cancels(phi, p, q):
    right = CLOSED_FORMS[phi](p.astype(float), q.astype(float))
    np.testing.assert_allclose(bregman.divergence(phi, p, q), right, rtol=2e-3)


def test_zero_probabilities_give_the_limits():
    p, q = [[1, 0, 0], [0.5, 0.5, 0]], [[0.5, 0.5, 0], [1, 0, 0]]
    got = bregman.divergence(bregman.negative_entropy, p, q)
    np.testing.assert_allclose(got, [np.log(2), np.inf], rtol=1e-5)


def minimiser(expected):
    best = optimize.minimize(
        lambda z: WEIGHTS @ np.asarray(expected(special.softmax([0, *z]))),
        np.zeros(2),
        method="Nelder-Mead",
    )
    return special.softmax([0, *best.x])


@pytest.mark.parametrize("phi", [*CLOSED_FORMS, quartic])
def test_the_average_minimises_the_second_argument_and_not_the_first(phi):
    average = np.asarray(bregman.average(P, weights=WEIGHTS))
    second = minimiser(lambda q: bregman.divergence(phi, P, np.tile(q, (6, 1))))
    first = minimiser(lambda p: bregman.divergence(phi, np.tile(p, (6, 1)), P))
    np.testing.assert_allclose(second, average, atol=1e-3)
    # The squared distance is the one symmetric case.
    assert (np.abs(first - average).max() < 5e-3) == (phi is bregman.squared_norm)


def test_information_under_entropy_is_mutual_information():
    shares = WEIGHTS / WEIGHTS.sum()
    right = stats.entropy(shares @ P) - shares @ stats.entropy(P, axis=1)
    got = bregman.information(bregman.negative_entropy, P, weights=WEIGHTS)
    np.testing.assert_allclose(got, right, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bregman.divergence(bregman.negative_entropy, -P, Q), r"at \[0\].*domain"),
        (lambda: bregman.divergence(bregman.negative_entropy, P, -Q), "domain"),
        (lambda: bregman.divergence(lambda p: -quartic(p), P, Q), "not convex"),
        (lambda: bregman.divergence(quartic, P, Q[:, :1]), "one size"),
        (lambda: bregman.average(P, weights=-WEIGHTS), "not be negative"),
        (lambda: bregman.average(P, weights=0 * WEIGHTS), "every weight is zero"),
        (lambda: bregman.average(P[:0]), "at least one"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_under_a_trace_only_the_bad_pair_is_nan():
    traced = jax.jit(bregman.divergence, static_argnums=0)
    got = traced(bregman.burg_entropy, np.r_[-P[:1], P[1:]], Q)
    assert np.flatnonzero(np.isnan(got)).tolist() == [0]
