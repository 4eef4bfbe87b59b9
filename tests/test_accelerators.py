"""What can be checked of accelerators without one: their forms are right, and they lower."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jlogit
from jlogit import crf
from jlogit._matrix import dense
from tests.cases import gaussian, newton
from tests.crf.enumeration import Enumeration, random_chain, stack
from tests.test_transformations import CALLS, UNDIFFERENTIABLE, X

pytestmark = pytest.mark.usefixtures("accelerator_forms")


@pytest.mark.parametrize("name", sorted(CALLS))
def test_lowers_for_cuda_at_full_precision_without_the_host(name):
    def total(x):
        return (CALLS[name](x) ** 2).sum()

    function = jax.jit(total if name in UNDIFFERENTIABLE else jax.value_and_grad(total))
    text = function.trace(X.astype(np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|pinned_host", text)
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


def test_chains_match_enumeration():
    chains = [random_chain(seed, [1, 30, 100][seed % 3], seed % 2 / 4) for seed in range(90)]
    right = [Enumeration(chain) for chain in chains]
    got = jax.jit(lambda chain: (crf.log_partition(chain), crf.marginals(chain)))(stack(chains))
    assert_allclose(got[0], [one.log_partition for one in right], rtol=1e-5, atol=1e-5)
    assert_allclose(got[1], [one.marginals for one in right], atol=1e-4)


def test_second_derivatives_of_a_chain_match_enumeration():
    chain = random_chain(0, 1, 0.0)
    right = Enumeration(chain)

    def along(t):
        emissions = jnp.asarray(chain.emissions).at[:, 0].add(t)
        return crf.log_partition(crf.Chain(**{**vars(chain), "emissions": emissions}))

    counts = right.one_hot[..., 0].sum(1)
    variance = right.probs @ counts**2 - (right.probs @ counts) ** 2
    assert_allclose(jax.jit(jax.hessian(along))(0.0), variance, rtol=1e-4)


@pytest.mark.parametrize("num_classes", [None, 2])
def test_fits_match_float64(num_classes):
    x, y = gaussian(5000)
    coef = jlogit.fit(x, y, num_classes=num_classes).model.coef
    assert_allclose(
        coef if num_classes is None else coef @ np.array([-1, 1]), newton(x, y)[0], 1e-4
    )


@pytest.mark.parametrize("num_classes", [None, 2])
def test_a_table_past_one_block_matches_float64_whatever_its_padding(num_classes, monkeypatch):
    monkeypatch.setattr(dense, "_ACCELERATOR_BLOCK", (1 << 15, 256, 1 << 24))
    x, y = gaussian(40_001)
    x, weight = (x + 100).astype(np.float32), np.arange(len(x)) % 3
    padded = jnp.where(weight[:, None] > 0, x, np.nan)
    result = jlogit.fit(padded, y, num_classes=num_classes, sample_weight=weight, backend="jax")
    coef = result.model.coef if num_classes is None else result.model.coef @ np.array([-1, 1])
    assert result.converged
    assert_allclose(coef, newton(x, y, weight=weight)[0], 1e-4)


@pytest.mark.parametrize("num_classes", [None, 2])
def test_gradients_of_many_models_on_many_rows_match_float64(num_classes):
    x, y = gaussian(20_001)
    coefs = np.random.default_rng(0).normal(size=(4, 3))

    def loss(coef):
        if num_classes is None:
            return jlogit.objective(jlogit.Logistic(coef, 0.0), x, y)
        return jlogit.objective(jlogit.Logistic(jnp.outer(coef, jnp.arange(2)), np.zeros(2)), x, y)

    right = (1 / (1 + np.exp(-coefs @ x.T)) - y) @ x
    assert_allclose(jax.jit(jax.vmap(jax.grad(loss)))(coefs), right, rtol=1e-5, atol=1e-2)
