"""Rows that hold a code for missing values give the right fit or a warning."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import jlogit
from jlogit import ConvergenceWarning, Status

pytestmark = pytest.mark.usefixtures("either_backend")

RNG = np.random.default_rng(0)
X, CHANCE = RNG.normal(size=(500, 6)).astype(np.float32), RNG.random((500, 3))
Y = RNG.random(500) < special.expit(X @ [1.5, -1.5, 0.5, 1, -0.5, 0])


def widened(x):
    return sparse.hstack([sparse.csr_array(x), sparse.csr_array((len(x), 2100), dtype=x.dtype)])


FITS = {
    "dense": lambda x: jlogit.fit(x, Y, l2=1),
    "cg": lambda x: jlogit.fit(x, Y, l2=1, solver="cg"),
    "l1": lambda x: jlogit.fit(x, Y, l2=1, l1=1e-4),
    "sparse": lambda x: jlogit.fit(sparse.csr_array(x), Y, l2=1),
    "batches": lambda x: jlogit.fit_batches([(x, Y)], l2=1),
    "wide batches": lambda x: jlogit.fit_batches([(widened(x), Y)], l2=1),
}


def coded(code, share, *, together):
    x = X.copy()
    x[:, :3] = np.where((CHANCE[:, :1] if together else CHANCE) < share, code, x[:, :3])
    return x


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6])
@pytest.mark.parametrize("kind", FITS)
def test_a_code_in_several_columns_of_the_same_rows_is_reported(kind, share):
    with pytest.warns(ConvergenceWarning, match="code for missing data"):
        result = FITS[kind](coded(-99_999_999, share, together=True))
    assert result.status == Status.OUTLIERS
    assert not result.separating_features.any()


@pytest.mark.parametrize(
    "x",
    [
        coded(-999, 0.05, together=True),
        coded(1e9, 0.05, together=False),
        coded(1e9, 0.6, together=False),
        np.exp(5 * X),
        special.softmax(20 * X, axis=1),
    ],
    ids=["small code", "rare codes apart", "common codes apart", "heavy tails", "probabilities"],
)
@pytest.mark.parametrize("kind", ["dense", "l1", "sparse", "batches"])
def test_large_values_that_hide_nothing_are_fitted(kind, x):
    with jax.enable_x64():
        right = jlogit.fit(x.astype(float), Y, l2=1).objective.item()
    result = FITS[kind](x)
    assert result.converged
    assert_allclose(result.objective, right, atol=0.02)


@pytest.mark.parametrize("kind", ["dense", "l1", "sparse", "wide batches"])
def test_a_value_whose_square_overflows_is_reported(kind, either_backend):
    x = X.copy()
    x[1, 0] = 1e30
    if either_backend == "numpy" and "batches" not in kind:
        # Float64 holds the square, so the host finds the optimum.
        x[1, 0], result = 1e12, FITS[kind](x)
        assert_allclose(result.objective, FITS[kind](x).objective, rtol=1e-5)
        return
    with pytest.warns(ConvergenceWarning, match="Replace or clip"):
        assert FITS[kind](x).status == Status.OUTLIERS


def test_the_status_is_each_members_own_under_vmap_and_ignores_rows_without_weight():
    x, is_clean = coded(1e8, 0.05, together=True), CHANCE[:, 0] >= 0.05
    weights = np.stack([np.ones(500), is_clean])
    fits = jax.vmap(lambda w: jlogit.fit(x, Y.astype(int), num_classes=2, l2=1, sample_weight=w))(
        weights
    )
    assert fits.status.tolist() == [Status.OUTLIERS, Status.CONVERGED]
