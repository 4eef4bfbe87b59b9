"""Fits and predictions on four devices. test_devices.py runs this file."""

import jax
import numpy as np
import pytest
from scipy import sparse, special

import jlogit
from jlogit import sharding
from jlogit._matrix import to_scipy
from tests.sharding.programs import (
    assert_only_sums,
    assert_same,
    compiled_for,
    mesh_of,
    messages,
    split,
)


def labelled(x, classes=None):
    rng = np.random.default_rng(1)
    scores = x @ rng.normal(size=(x.shape[1], classes or 2))
    return x, (scores + rng.gumbel(size=scores.shape)).argmax(1).astype(np.int32)


def dense(rows, columns, classes=None):
    return labelled(np.random.default_rng(0).normal(size=(rows, columns)), classes)


def ragged(rows, columns, longest):
    """Rows that grow longer, so that every shard needs other buckets."""
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(rows), np.arange(rows) * longest // rows)
    places = owners, (rng.random(len(owners)) ** 3 * columns).astype(int)
    return sparse.csr_array((rng.normal(size=len(owners)), places), (rows, columns))


def slopes(model, x, y, l2):
    """The smooth objective's gradient in the coefficients, in float64."""
    coef = np.asarray(model.coef, float)
    residuals = special.expit(x @ coef + float(model.intercept)) - y
    return x.T @ residuals + l2 * coef


def test_a_tall_fit_keeps_its_rows_and_sends_the_same_for_many_more():
    fit = jax.jit(lambda x, y, weight: jlogit.fit(x, y, sample_weight=weight, l2=1))
    x, y = dense(70_001, 32)
    data = sharding.shard_rows(x, y, mesh=mesh_of("explicit"))
    compiled = fit.lower(*data).compile()
    result = compiled(*data)
    assert result.converged and result.model.coef.is_fully_replicated
    assert np.abs(slopes(result.model, x, y, 1)).max() < 2
    assert_only_sums(compiled, up_to=33 * 33)

    larger = compiled_for(fit, data, 1 << 22)
    assert sum(size for _, size in messages(larger)) == sum(size for _, size in messages(compiled))
    memory, share = larger.memory_analysis(), (1 << 22) * 32 * 4 / 4
    assert memory.argument_size_in_bytes < 1.1 * share
    assert memory.temp_size_in_bytes < share


def test_a_softmax_lasso_on_one_axis_of_two_equals_that_on_one_device():
    x, y = dense(400, 5, 3)
    options = {"num_classes": 3, "l1": 8.0, "l2": 0.1}
    got = jlogit.fit(*split(mesh_of("automatic 2-D"), x, y), **options)
    right = jlogit.fit(x, y, **options)
    assert_same((got.model, got.objective), (right.model, right.objective), 1e-4)
    assert np.array_equal(got.model.coef == 0, right.model.coef == 0)


def test_a_sparse_fit_with_a_column_far_from_zero_and_a_shard_without_weight():
    x, y = labelled(ragged(10_001, 40, 30))
    far = np.random.default_rng(0).normal(size=(len(y), 1)) + y[:, None]
    weight = np.arange(len(y)) > 2600
    given = sparse.hstack([x, 1e4 + far])
    data = sharding.shard_rows(given, y, sample_weight=weight, mesh=mesh_of("automatic"))
    assert abs(to_scipy(data[0])[: len(y)] - given).max() < 1e-6
    fit = jax.jit(lambda x, y, weight: jlogit.fit(x, y, sample_weight=weight, l2=1, tol=1e-4))
    compiled = fit.lower(*data).compile()
    assert_only_sums(compiled, up_to=42 * 42)
    result = compiled(*data)
    assert result.converged
    assert np.abs(slopes(result.model, given.tocsr()[weight], y[weight], 1)[:-1]).max() < 0.1
    scores = jlogit.scores(result.model, data[0])
    right = given @ np.asarray(result.model.coef, float) + float(result.model.intercept)
    assert_same(sharding.local_rows(scores)[: len(y)], right, 1e-3)


@pytest.mark.parametrize("last", [1, 3])
def test_shards_of_ones_beside_any_other_shard_have_the_dense_scores(last):
    x = 1.0 * (np.random.default_rng(0).random((50, 30)) < 0.4)
    x[-1] *= last
    given, _ = sharding.shard_rows(sparse.csr_array(x), mesh=mesh_of("automatic"))
    model = jlogit.Logistic(np.cos(np.arange(30)), 0.0)
    assert_same(sharding.local_rows(jlogit.scores(model, given))[:50], x @ model.coef, 1e-5)


def test_a_wide_sparse_lasso_meets_its_optimality_condition():
    x, y = labelled(ragged(1001, 9000, 6))
    *data, weight = sharding.shard_rows(x, y, mesh=mesh_of("explicit"))
    result = jlogit.fit(*data, sample_weight=weight, l1=0.6, l2=0.1)
    coef, slope = np.asarray(result.model.coef), slopes(result.model, x, y, 0.1)
    assert 20 < np.count_nonzero(coef) < 1000
    assert_same(slope[coef != 0], -0.6 * np.sign(coef[coef != 0]), 2e-3)
    assert np.abs(slope).max() < 0.602


def test_the_gradient_of_a_sparse_objective_sends_one_vector():
    x, y = labelled(ragged(101, 40, 8))
    model = jlogit.Logistic(np.linspace(-1, 1, 40, dtype=np.float32), np.float32(0))
    data = sharding.shard_rows(x, y, mesh=mesh_of("explicit"))
    gradient = jax.jit(jax.grad(lambda m, x, y, w: jlogit.objective(m, x, y, sample_weight=w)))
    compiled = gradient.lower(model, *data).compile()
    assert sum(size for _, size in messages(compiled)) < 50
    assert_same(compiled(model, *data).coef, slopes(model, x, y, 0), 1e-4)


def test_padding_has_no_weight_and_keeps_signed_labels():
    x, y, offset, weight = sharding.shard_rows([[1], [2]], [-1, 1], [0.5, 0], sample_weight=[2, 3])
    assert [shard.data.shape for shard in x.addressable_shards] == [(1, 1)] * 4
    assert weight.tolist() == [2, 3, 0, 0]
    model = jlogit.Logistic(np.ones(1), 0.0)
    value = jlogit.objective(model, x, y, sample_weight=weight, offset=offset)
    assert_same(value, 2 * np.logaddexp(0, 1.5) + 3 * np.logaddexp(0, -2), 1e-6)


def test_a_bad_value_is_found_in_its_shard():
    (x,) = split(mesh_of("explicit"), np.where(np.arange(8) == 6, np.nan, 1)[:, None])
    with pytest.raises(ValueError, match=r"x\[6, 0\] is nan"):
        jlogit.predict(jlogit.Logistic(np.ones(1), 0.0), x)


@pytest.mark.parametrize("times", [1.7e9 + np.arange(9.0), 1_700_000_000 + np.arange(9)])
def test_a_column_that_float32_would_blur_is_refused(times):
    with pytest.raises(ValueError, match=r"column 1 .* Subtract one constant"):
        sharding.shard_rows(np.column_stack([np.arange(9), times]))
    with pytest.raises(ValueError, match="Subtract one constant"):
        sharding.shard_rows(np.r_[times, 0][:, None], sample_weight=np.arange(10) < 9)


def test_columns_that_float32_can_hold_are_taken():
    x = np.column_stack([np.full(4, 0.1), 1e6 + np.arange(4), 1.7e9 + 1e7 * np.arange(4)])
    assert_same(sharding.shard_rows(x)[0], x, 1e-7)
    assert_same(sharding.shard_rows(np.arange(4)[:, None] << 40)[0], 2.0**40 * np.c_[:4], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sharding.shard_rows(np.eye(3), [0, 1]), "x has 3 rows"),
        (lambda: sharding.shard_rows(np.eye(3), axis="rows"), "the mesh's axes"),
        (lambda: sharding.shard_rows(np.eye(3), mesh=4), "make_mesh"),
        (lambda: jax.jit(sharding.shard_rows)(np.eye(3)), "outside jit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
