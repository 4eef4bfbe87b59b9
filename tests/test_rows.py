"""What every call makes of a caller's rows: padding, frames and buffers."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jlogit
from jlogit import bayes, online
from jlogit._core.backend import on_host
from jlogit._data import Rows
from jlogit._matrix import aligned_empty
from jlogit.regression._estimate import Task, fit_constants

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(64, 2)).astype(np.float32)
Y = (X[:, 0] + RNG.logistic(size=64) > 0).astype(float)
FRAME = pd.DataFrame(X, columns=["age", "dose"])
PRIOR, ADF = bayes.normal_prior(2), online.adf()
MODEL = jlogit.Logistic(np.float32([1, -1]), np.float32(0.5))


def summary(x, y, **rows):
    return jlogit.summary(jlogit.fit(x, y, **rows), x, y, **rows).covariance


def gradient(x, y, **rows):
    return jax.grad(lambda l2: jlogit.fit(x, y, l2=l2, **rows).model.coef[0])(1.0)


CALLS = {
    "summary": summary,
    "gradient of a fit": gradient,
    "sparse": lambda x, y, **rows: jlogit.fit(sparse.csr_array(x), y, **rows).model.coef,
    "cross_validate": lambda x, y, **rows: jlogit.cross_validate(x, y, 2, l2=1, **rows).log_loss,
    "objective": lambda x, y, **rows: jax.grad(jlogit.objective)(MODEL, x, y, **rows).coef,
    "laplace": lambda x, y, **rows: bayes.laplace(PRIOR, x, y, **rows).posterior.loc,
    "adf": lambda x, y, **rows: ADF.update(ADF.init(KEY, PRIOR), x, y, **rows)[0].belief.loc,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_row_of_weight_zero_is_ignored_whatever_it_holds(name):
    x, y, offset, weight = X.copy(), Y.copy(), np.zeros(64), np.r_[np.zeros(4), np.ones(60)]
    right = CALLS[name](x, y, sample_weight=weight, offset=offset)
    x[0], x[1, 0], x[2, 1], y[1], y[3], offset[2:4] = np.nan, np.inf, 3e38, -100, np.nan, np.nan
    got = CALLS[name](x, y, sample_weight=weight, offset=offset)
    assert np.isfinite(right).all()
    assert_allclose(got, right, rtol=1e-4)


def test_padding_is_ignored_in_a_table_that_is_read_in_blocks_and_hides_no_other_fault():
    x, y, weight = np.tile(X, (200, 1)), np.tile(Y, 200), np.tile(np.arange(64) > 0, 200)
    right = jlogit.fit(x, y, sample_weight=weight).model.coef
    x[~weight] = np.nan
    assert_allclose(jlogit.fit(x, y, sample_weight=weight).model.coef, right, rtol=1e-5)
    x[65, 1] = np.nan
    with pytest.raises(ValueError, match=r"x\[65, 1\] is nan"):
        jlogit.fit(x, y, sample_weight=weight)


def test_a_learner_does_not_read_a_buffer_after_it_returns():
    start, buffer = ADF.init(KEY, PRIOR), aligned_empty((16, 2), np.dtype(np.float32))
    fresh = reused = start
    for rows in np.split(np.tile(np.arange(64), 20), 80):
        buffer[:] = X[rows]
        reused = ADF.update(reused, buffer, Y[rows])[0]
        buffer[:] = 0
        fresh = ADF.update(fresh, X[rows], Y[rows])[0]
    assert_allclose(reused.belief.loc, fresh.belief.loc)


def test_a_model_knows_its_frames_columns():
    model, posterior = jlogit.fit(FRAME, Y).model, bayes.laplace(PRIOR, FRAME, Y).posterior
    state = ADF.update(ADF.update(ADF.init(KEY, PRIOR), FRAME, Y)[0], X, Y)[0]
    calls = [
        lambda x: jlogit.predict_proba(model, x),
        lambda x: jlogit.predict_proba(posterior.mean, x),
        lambda x: bayes.predict_proba(posterior, x),
        lambda x: bayes.laplace(posterior, x, Y).posterior.loc,
        lambda x: bayes.predict_proba(ADF.posterior(state), x),
        lambda x: ADF.update(state, x, Y)[1].log_loss,
    ]
    for call in calls:
        assert_allclose(call(FRAME), call(X))
        with pytest.raises(ValueError, match="has the columns 'dose', 'age' in other places"):
            call(FRAME[["dose", "age"]])
    with pytest.raises(ValueError, match="lacks the column 'dose' and has the unknown column 'mg'"):
        jlogit.predict(model, FRAME.rename(columns={"dose": "mg"}).iloc[0])
    years = FRAME.set_axis(["age", 2020], axis=1)
    with pytest.raises(ValueError, match="in other places"):
        jlogit.predict(jlogit.fit(years, Y).model, years[[2020, "age"]])
    assert jax.tree.structure(model) == jax.tree.structure(MODEL)
    assert jax.jit(lambda m: m)(model).feature_names is None


def test_a_category_with_integer_levels_is_refused():
    frame = FRAME.assign(dose=pd.Categorical(np.arange(64) % 3))
    calls = jlogit.fit, lambda x, y: ADF.update(ADF.init(KEY, PRIOR), x, y)
    for call in calls:
        with pytest.raises(ValueError, match=r"categorical column 'dose'.*get_dummies"):
            call(frame, Y)


@pytest.mark.parametrize(
    "likelihood", [jlogit.likelihoods.Categorical(3), jlogit.likelihoods.Ordinal(3)]
)
def test_the_solver_runs_on_numpy_without_compiling(likelihood, compilations):
    y, offset = np.arange(64) % 3, RNG.normal(size=(64, *likelihood.coef_shape))
    with compilations() as events, on_host():
        got = fit_constants(Task(Rows(X, y, None, offset), np.zeros(2), likelihood, True))
    right = jlogit.fit(X[:, :0], y, likelihood=likelihood, offset=offset)
    assert not events and got.objective.dtype == np.float64
    assert got.objective == pytest.approx(float(right.objective), rel=1e-6)
