"""Derivatives of a fit against finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jlogit
from tests.cases import DX, DY

pytestmark = pytest.mark.usefixtures("compiled")


@pytest.mark.optimised
@pytest.mark.parametrize("warm", [False, True])
def test_known_slope_in_the_penalty(warm):
    init = jlogit.fit(DX, DY, l2=1.0).model if warm else None
    slope = jax.grad(lambda l2: jlogit.fit(DX, DY, l2=l2, init=init).model.coef[0])(1.0)
    assert slope == pytest.approx(-0.449928, abs=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"num_classes": 3}, {"link": jlogit.links.probit, "solver": "cg"}], ids=str
)
def test_two_orders_in_every_argument(options):
    rng, classes = np.random.default_rng(0), options.get("num_classes")
    labels = rng.integers(3, size=30)

    @jax.jit
    def outputs(x, y, weight, offset, l2):
        y = labels if classes else y
        fit = jlogit.fit(x, y, l2=l2, sample_weight=weight, offset=offset, tol=1e-12, **options)
        return fit.model.coef, fit.model.intercept, fit.objective

    offset = rng.normal(size=(30, 3) if classes else 30)
    args = (
        rng.normal(2, 3, (30, 2)),
        rng.uniform(0.1, 0.9, 30),
        rng.uniform(1, 2, 30),
        offset,
        np.array([0.5, 2]),
    )
    with jax.enable_x64():
        check_grads(outputs, args, order=1, modes=["fwd"], eps=1e-5)
        check_grads(outputs, args, order=2, modes=["rev"], eps=1e-5)


def test_a_failed_fit_has_nan_derivatives_that_spare_the_batch():
    def slopes(l2):
        return jax.vmap(lambda y: jlogit.fit(DX, y, l2=l2).model.coef[0])(jnp.array([DY, DY + 1]))

    jacobian = jax.jacrev(slopes)(1.0)
    assert jacobian[0] == pytest.approx(-0.449928, abs=1e-5)
    assert np.isnan(jacobian[1])


@pytest.mark.parametrize("firth", [False, True])
def test_second_derivatives_inside_a_scan(firth):
    def slope(l2):
        return jlogit.fit(DX.astype(float), DY, l2=l2, firth=firth, tol=1e-14).model.coef[0]

    with jax.enable_x64():
        bend = jax.hessian(lambda l2: jax.lax.map(slope, l2[None])[0])(jnp.array(1.0))
        np.testing.assert_allclose(bend, (slope(0.99) - 2 * slope(1) + slope(1.01)) / 1e-4, 1e-3)


def test_firths_derivatives_with_a_redundant_column_and_after_a_failure():
    def score(weight, x, max_steps=500):
        fit = jlogit.fit(x, DY, sample_weight=weight, firth=True, max_steps=max_steps)
        return jlogit.scores(fit.model, x)[-1]

    # With a half added to each cell, the last score is log((3 + 1/2) / (1 + 1/2)).
    right = [0, 0, 0, 0, 1 / 3.5, 1 / 3.5, 1 / 3.5, -1 / 1.5]
    gradient, twice = jax.jit(jax.grad(score)), np.tile(DX, 2)
    np.testing.assert_allclose(gradient(jnp.ones(8), twice, 500), right, atol=2e-3)
    assert np.isnan(gradient(jnp.ones(8), twice, 1)).any()
