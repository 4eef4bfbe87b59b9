import copy
import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jlogit import links
from jlogit.likelihoods import bernoulli_log_prob

BUILT_IN = [links.logit, links.probit, links.cloglog, links.cauchit]
# Each link's F and 1 - F, to be evaluated with many digits.
TAILS = {
    "logit": (lambda s: 1 / (1 + mp.exp(-s)), lambda s: 1 / (1 + mp.exp(s))),
    "probit": (mp.ncdf, lambda s: mp.ncdf(-s)),
    "cloglog": (lambda s: -mp.expm1(-mp.exp(s)), lambda s: mp.exp(-mp.exp(s))),
    "cauchit": (lambda s: mp.atan2(1, -s) / mp.pi, lambda s: mp.atan2(1, s) / mp.pi),
}


def three_orders(link, scores, y, first=jax.grad):
    def f(s):
        return bernoulli_log_prob(s, y, link=link)

    orders = jax.vmap(lambda s: (f(s), first(f)(s), jax.grad(first(f))(s)))
    return np.array(jax.jit(orders)(jnp.asarray(scores))).T


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("y", [0, 1])
@pytest.mark.parametrize("link", BUILT_IN, ids=repr)
def test_two_derivatives_match_high_precision(link, y, x64):
    sizes = np.array([0.125, 1, 1.875, 2.125, 2.5, 4.75, 5.25, 9, 17, 40])
    scores = np.concatenate([-sizes, [0], sizes[: 5 if link is links.cloglog else None]])
    with mp.workdps(120):
        tail = TAILS[link.name][1 - y]
        right = [list(mp.diffs(lambda s: mp.log(tail(s)), mp.mpf(s), 2)) for s in scores]
    with jax.enable_x64(x64):
        got = three_orders(link, scores, y)
    assert_allclose(got, np.array(right, float), rtol=1e-12 if x64 else 3e-5, atol=1e-36)


@pytest.mark.parametrize(
    ("link", "score", "right"),
    [
        (links.logit, 0.0, (-np.log(2), 0.5, -0.25)),
        (links.probit, -40.0, (-804.608442, 40.024969, -0.999377)),
        (links.cloglog, -110.0, (-110, 1, 0)),
        (links.cloglog, 100.0, (0, 0, 0)),
    ],
)
@pytest.mark.parametrize("first", [jax.grad, jax.jacfwd])
def test_known_values(link, score, right, first):
    assert_allclose(three_orders(link, [score], 1, first)[0], right, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("link", BUILT_IN, ids=repr)
@pytest.mark.parametrize(("y", "sure"), [(1, np.inf), (0, -np.inf)])
def test_infinite_scores_are_certain(link, y, sure):
    right, wrong = three_orders(link, [sure, -sure], y)
    assert right.tolist() == [0, 0, 0]
    assert wrong[0] == -np.inf
    assert not np.isnan(wrong).any()


@pytest.mark.parametrize(
    ("link", "distribution"),
    list(zip(BUILT_IN, [stats.logistic, stats.norm, stats.gumbel_l, stats.cauchy], strict=True)),
)
def test_link_and_inverse_match_scipy(link, distribution):
    p = np.array([0, 1e-20, 1e-4, 0.3, 0.5, 0.6, 0.999, 1], np.float32)
    assert_allclose(link(p), distribution.ppf(p.astype(float)), rtol=1e-5, atol=1e-7)
    assert_allclose(link.inverse(link(p)), p, rtol=1e-4)


def test_link_from_a_log_cdf_matches_the_built_in_one():
    custom = links.from_log_cdf(jax.nn.log_sigmoid)
    scores = [-np.inf, -60, -3, 0, 0.5, 8, 60, np.inf]
    for y, kept in ((1, slice(1, None)), (0, slice(-1))):
        right = three_orders(links.logit, scores[kept], y)
        assert_allclose(three_orders(custom, scores[kept], y), right, rtol=1e-5, atol=2e-6)
    p = jnp.array([0, 1e-20, 0.25, 0.9, 1])
    assert_allclose(custom(p), links.logit(p), rtol=1e-5)
    assert jax.grad(custom)(0.25) == pytest.approx(1 / (0.25 * 0.75), rel=1e-5)


def test_built_in_links_keep_their_identity_when_copied():
    assert pickle.loads(pickle.dumps(links.probit)) is links.probit
    assert copy.deepcopy(links.cloglog) is links.cloglog
