"""The filter of a large softmax gives the result of the square-root step on each row in turn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jlogit import bayes, likelihoods
from jlogit._quadrature import cubature
from jlogit.likelihoods import _softmax_sites
from jlogit.online import _filter, _many_classes, _stream
from tests.online.test_parallel import assert_same_belief

RNG = np.random.default_rng(0)
X, OFFSET = RNG.normal(size=(150, 3)), RNG.normal(size=(150, 5))
Y = (X @ RNG.normal(size=(3, 5)) + OFFSET + RNG.gumbel(size=(150, 5))).argmax(1)
WEIGHT = RNG.choice([0, 0.1, 1, 3], 150)
PRIOR = bayes.normal_prior(3, num_classes=5)
WINS = jax.jit(jax.vmap(_softmax_sites.win_by_probits))


@pytest.fixture(scope="module")
def both():
    """A function of x that gives both results, and how many rows fell back to the step."""
    step, fallen = _filter.step, []

    def counted(state, row):
        jax.debug.callback(lambda: fallen.append(1))
        return step(state, row)

    @jax.jit
    def compiled(x):
        rows = _stream.cleaned(PRIOR, x, Y, WEIGHT, OFFSET)[0]
        state = _filter.start(_filter.aligned(PRIOR))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_filter, "step", counted)
            patch.setattr(_many_classes, "_STRETCH", 50)
            found = _many_classes.filter_rows(state, rows)
        return found, _stream.scan(step, state, rows), rows.weight > 0

    def run(x):
        fallen.clear()
        results = jax.device_get(compiled(x))
        jax.effects_barrier()
        return *results, len(fallen)

    return run


def spoiled(value):
    return np.where(np.arange(150)[:, None] == 60 + WEIGHT[60:].argmax(), value, X)


@pytest.mark.parametrize(
    ("x", "num_fallen"),
    [
        (X, 0),
        (X * [1, 1e-3, 0.5] + [2, 0, -2], 0),
        (spoiled(np.nan), 0),
        (spoiled(1e4), 50),
        (X * [12, 2e4, 9] + [45, 5e4, 2005], 150),
    ],
    ids=["plain", "off centre", "nan", "outlier", "raw"],
)
def test_it_is_the_square_root_filter(both, x, num_fallen):
    (state, moments), (right, right_moments), counts, fallen = both(x)
    assert fallen == num_fallen
    for both_ways in zip(moments, right_moments, strict=True):
        found, expected = ((values - values[:, :1])[counts] for values in both_ways)
        assert_allclose(found, expected, atol=1e-3, rtol=1e-3)
    assert_same_belief(state.belief, right.belief.loc, right.belief.root, 1e-3)


@pytest.mark.parametrize("weight", [0, 1, 3])
def test_a_contest_has_the_exact_moments(weight):
    margins, sds = (v.ravel() for v in np.meshgrid([-12, -6, -1, 0.5, 3, 10, 40], [0.1, 1, 4, 30]))
    e = np.linspace(-9, 9, 20_001)[:, None]
    masses = special.softmax(weight * special.log_expit(margins + sds * e) - e**2 / 2, 0)
    shifts = (masses * e).sum(0)
    site = WINS(margins, sds**2, np.full(len(sds), float(weight)))
    assert_allclose(site.slope * sds, shifts, atol=1e-5 if weight == 1 else 1e-3)
    assert_allclose(site.ratio, (masses * (e - shifts) ** 2).sum(0), 5e-5 if weight == 1 else 5e-3)


@pytest.mark.parametrize("sd", [0.1, 3, 6, 20])
def test_a_prediction_is_the_mean_over_its_nodes(sd):
    mean, scale = np.array([0, 1, -2, 3, -3], "f4"), sd * np.tril(np.ones((5, 5), "f4"))[:, 1:] / 2
    nodes, weights = cubature.rule(4, cubature.PREDICTION_NODES)
    right = special.softmax(mean[:, None] + scale @ nodes, 0) @ weights
    found = jax.jit(likelihoods.Categorical(5).log_predictive)(mean, scale)
    assert_allclose(np.exp(found), right, rtol=1e-4, atol=2e-4 * (sd > 1))
