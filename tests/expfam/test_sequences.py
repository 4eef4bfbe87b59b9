"""HMMs against hmmlearn, and both directions of Theorem 3 against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import special

from jlogit import ConvergenceWarning, Logistic, crf, expfam

KEY = jax.random.key(0)
INITIAL = np.array([0.7, 0.3, 0.0])
TRANSITIONS = np.array([[0.8, 0.2, 0.0], [0.0, 0.7, 0.3], [0.4, 0.0, 0.6]])
MEANS, SCALES = np.array([[0.0, 0], [3, 0], [0, 3]]), np.array([[1.0, 1], [0.5, 1], [1, 0.7]])
HMM = expfam.HMM(
    INITIAL, TRANSITIONS, expfam.mixture(list(map(distributions.Normal, MEANS, SCALES)))
)
LENGTHS = np.arange(60) % 30 + 21
MASK = np.arange(50) < LENGTHS[:, None]
PATHS = np.array(list(itertools.product(range(2), repeat=3)))


@pytest.fixture(scope="module")
def data():
    x, states = expfam.sample_sequences(KEY, HMM, 50, 60)
    return np.where(MASK[..., None], x, np.nan), np.where(MASK, states, -100)


def hmmlearn_twin(**options):
    peer = pytest.importorskip("hmmlearn.hmm").GaussianHMM(3, "diag", init_params="", **options)
    peer.startprob_, peer.transmat_ = INITIAL, TRANSITIONS
    peer.means_, peer.covars_ = MEANS, SCALES**2
    return peer


def test_evidence_posteriors_and_paths_equal_hmmlearns(data):
    x, peer = data[0], hmmlearn_twin()
    chain = expfam.to_chain(HMM, x, mask=MASK)
    evidence, posteriors = peer.score_samples(x[MASK], LENGTHS)
    assert_allclose(crf.log_partition(chain).sum(), evidence, rtol=1e-6)
    assert_allclose(crf.marginals(chain)[MASK], posteriors, atol=1e-5)
    assert (crf.viterbi(chain)[0][MASK] == peer.predict(x[MASK], LENGTHS)).all()


def test_baum_welch_takes_hmmlearns_steps(data):
    x = data[0]
    peer = hmmlearn_twin(n_iter=3, tol=-np.inf, covars_prior=0).fit(x[MASK], LENGTHS)
    with pytest.warns(ConvergenceWarning, match="2 steps; raise max_steps"):
        fit = expfam.fit_hmm_em(
            KEY,
            expfam.Gaussian("diagonal"),
            x,
            num_states=3,
            mask=MASK,
            init=HMM,
            tol=0,
            max_steps=2,
        )
    assert_allclose(fit.model.transition_probs, peer.transmat_, atol=1e-5)
    assert_allclose(fit.model.initial_probs, peer.startprob_, atol=1e-5)
    assert_allclose(fit.model.emissions.means, peer.means_, atol=1e-5)
    assert_allclose(fit.objective, peer.score(x[MASK], LENGTHS), rtol=1e-6)
    assert (fit.model.transition_probs[TRANSITIONS == 0] == 0).all()


def test_em_finds_the_hmm_with_no_labels_or_a_few(data):
    x, states = data[0].astype(np.float64) + 1.7e9, data[1]
    for known in (None, np.where(np.arange(60)[:, None] < 2, states, -1)):
        fit = expfam.fit_hmm_em(KEY, expfam.Gaussian("diagonal"), x, known, num_states=3, mask=MASK)
        offsets = np.asarray(fit.model.emissions.params.offset)
        order = np.argsort(offsets[:, 0] + 2 * offsets[:, 1]) if known is None else np.arange(3)
        assert fit.converged
        assert_allclose(fit.model.transition_probs[order][:, order], TRANSITIONS, atol=0.05)
        assert_allclose(offsets[order] - offsets[order[0]], MEANS, atol=0.15)


def test_samples_follow_the_hmm_and_a_labelled_fit_counts_them(data):
    x, states = data
    hmm = expfam.fit_hmm(expfam.Gaussian("diagonal"), x, states, num_states=3, mask=MASK)
    assert_allclose(hmm.transition_probs, TRANSITIONS, atol=0.05)
    assert (hmm.transition_probs[TRANSITIONS == 0] == 0).all()
    assert_allclose(hmm.initial_probs, np.bincount(states[:, 0], minlength=3) / 60, rtol=1e-6)
    assert_allclose(hmm.emissions.means, MEANS, atol=0.12)

    with pytest.raises(ValueError, match=r"states\[0, 0\] is 3"):
        bad = np.where(np.arange(50) == 0, 3, states)
        expfam.fit_hmm(expfam.Gaussian("diagonal"), x, bad, num_states=3, mask=MASK)
    with pytest.raises(ValueError, match="state 2 is empty"):
        expfam.fit_hmm(expfam.Gaussian("diagonal"), x, states % 2, num_states=3, mask=MASK)
    with pytest.raises(ValueError, match=r"x\[0, 21, 0\] is nan.*column 0"):
        expfam.to_chain(HMM, x)


def test_a_gap_joins_its_neighbours_and_smoothing_covers_an_absent_state():
    x, states, mask = [[9, 0], [1, 0], [-5, 7], [40_000, 1]], [2, 0, 2, 1], [0, 1, 0, 1]
    family = expfam.Categorical([50_000, 2])
    hmm = expfam.fit_hmm(
        family, x, states, num_states=3, mask=mask, smoothing=1, transition_smoothing=1
    )
    assert_allclose(hmm.initial_probs, [0.5, 0.25, 0.25])
    assert_allclose(hmm.transition_probs, [[0.25, 0.5, 0.25], [1 / 3] * 3, [1 / 3] * 3])
    joint = 0.5 * 0.5 * (2 / 50_001 * 2 / 3) ** 2
    assert_allclose(crf.score(expfam.to_chain(hmm, x, mask=mask), states), np.log(joint), rtol=1e-6)


def test_probabilities_below_the_range_of_float32_do_not_forbid():
    initial, transitions = np.array([1, 1e-50]), np.array([[1, 1e-60], [0.5, 0.5]])
    chain = expfam.hmm_to_chain(initial, transitions, -300 * np.eye(2)[[0, 1, 0]])
    assert_allclose(crf.log_partition(chain), np.log(0.5e-110), rtol=1e-6)
    chain = expfam.to_chain(expfam.HMM(INITIAL + 1e-50, TRANSITIONS, HMM.emissions), MEANS)
    assert_allclose(np.asarray(chain.start)[2], np.log(1e-50), rtol=1e-6)
    assert_allclose(expfam.weighted_sample(MEANS, [1e-60, 3e-60, 0]).priors, [0.25, 0.75, 0], 1e-4)


def test_the_chain_of_an_hmm_sums_its_paths_with_finite_gradients_at_zeros():
    emissions = np.random.default_rng(0).normal(size=(3, 2))
    initial, transitions = np.array([1.0, 0]), np.array([[0.25, 0.75], [0, 1]])
    paths = initial[PATHS[:, 0]] * transitions[PATHS[:, :-1], PATHS[:, 1:]].prod(1)
    paths *= np.exp(emissions[np.arange(3), PATHS].sum(1))
    evidence = jax.jit(
        jax.value_and_grad(lambda t: crf.log_partition(expfam.hmm_to_chain(initial, t, emissions)))
    )
    value, gradient = evidence(transitions)
    assert_allclose(value, np.log(paths.sum()), rtol=1e-5)
    assert np.isfinite(gradient).all()
    assert np.isnan(evidence(transitions.T)[0])
    with pytest.raises(ValueError, match=r"transition_probs\[0\] sums to 0.25"):
        expfam.hmm_to_chain(initial, transitions.T, emissions)
    with pytest.raises(ValueError, match=r"initial_probs\[1\] is -0.5"):
        expfam.hmm_to_chain([1.5, -0.5], transitions, emissions)


RNG = np.random.default_rng(1)
INPUTS = np.array(list(itertools.product(range(3), repeat=3)))
PAIRS, START, END = np.array([[0.3, -np.inf], [0.5, -0.2]]), RNG.normal(size=2), RNG.normal(size=2)


def enumerated(emissions, base):
    """p(input, path) from the definition."""
    scores = emissions[:, np.arange(3), PATHS].sum(-1) + PAIRS[PATHS[:, :-1], PATHS[:, 1:]].sum(1)
    return special.softmax(np.log(base)[:, None] + scores + START[PATHS[:, 0]] + END[PATHS[:, -1]])


def assert_frequencies(inputs, tags, probs):
    counts = np.bincount(8 * np.asarray(inputs) + np.asarray(tags) @ [4, 2, 1], minlength=27 * 8)
    expected = probs.ravel() * len(tags)
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0)).all()


def test_a_linear_crf_and_independent_positions_define_the_enumerated_joint():
    model, letters = (
        Logistic(RNG.normal(size=(3, 2)), RNG.normal(size=2)),
        np.array([0.5, 0.3, 0.2]),
    )
    probs = enumerated(model.coef[INPUTS] + model.intercept, letters[INPUTS].prod(1))
    joint = expfam.from_crf(model, PAIRS, distributions.Categorical(letters), start=START, end=END)
    chain = expfam.to_chain(joint, INPUTS[..., None])
    assert_allclose(np.exp(crf.score(chain, PATHS[:, None])).T, probs, rtol=1e-4)
    x, tags = expfam.sample_sequences(KEY, joint, 3, 20_000)
    assert_frequencies(np.asarray(x)[..., 0] @ [9, 3, 1], tags, probs)


def test_any_crf_and_a_list_of_inputs_define_the_enumerated_joint():
    emissions, weights = RNG.normal(size=(27, 3, 2)), RNG.random(27)
    probs = enumerated(emissions, weights)
    joint = expfam.from_chain(crf.Chain(jnp.asarray(emissions), PAIRS, START, END), weights)
    assert_allclose(np.exp(joint.log_prob(PATHS[:, None])).T, probs, rtol=1e-4)
    assert_frequencies(*joint.sample(KEY, 20_000), probs)


def test_a_parallel_chain_stays_parallel():
    chain = crf.Chain(np.zeros((2, 3, 2)), PAIRS, parallel=True)
    assert expfam.from_chain(chain).chain.parallel
