"""Whether float32 can find a model on a host table, and whether it can hold one."""

import dataclasses
import operator
from typing import Any

import jax
import numpy as np

from jlogit._core import dispatch
from jlogit._core.backend import HostArray, on_host
from jlogit._matrix import is_sparse
from jlogit.regression._model import Logistic

_EPS = float(np.finfo(np.float32).eps)
_SAMPLE_ROWS = 2048
_ENTRIES_AT_ONCE = 1 << 22
_MOST_COLUMNS = 192
# A float32 solver resolves curvatures down to this share of a standardised column's.
_LEAST_CURVATURE = 1e-5
# A dependence among columns that holds to within this many float64 roundings is exact.
_ROUNDINGS = 1e3
# A column this many spreads from zero has an intercept that float32 rounds too much.
_FAR = 1e4
# Float32 holds the squares of numbers up to this size, and down to its reciprocal.
_RANGE = 1e18
# The most that float32 may change a probability, and a change of score that cannot do that.
_MOST_CHANGE = 8e-5
_HARMLESS_SHIFT = 1e-4


def sample(x: Any, weight: Any = None) -> Any:
    """Some rows of positive weight. A fixed draw, unlike a stride, sees all of a panel's groups."""
    counted = np.arange(x.shape[0]) if weight is None else np.flatnonzero(np.asarray(weight) > 0)
    if len(counted) > _SAMPLE_ROWS:
        counted = np.sort(np.random.default_rng(0).choice(counted, _SAMPLE_ROWS, replace=False))
    return x[counted].astype(np.float64)


def _largest(rows: Any) -> np.ndarray:
    """Each column's largest size."""
    if rows.shape[0] == 0:
        return np.zeros(rows.shape[1])
    return abs(rows).max(0).toarray().ravel() if is_sparse(rows) else abs(rows).max(0)


@np.errstate(all="ignore")
def suits_float32(rows: Any, l2: HostArray, *, intercept: bool) -> bool:
    """Whether a float32 solver reaches the optimum, to judge by a `sample` of the rows.

    Args:
        l2: The least penalty of each feature, per unit of the rows' total weight.
    """
    if rows.shape[0] == 0:
        return True
    largest = _largest(rows)
    if not ((largest == 0) | ((largest > 1 / _RANGE) & (largest < _RANGE))).all():
        return False
    squares = (rows * rows).sum(0) / rows.shape[0]
    # A column whose penalty outweighs the rounding of its curvature is in no weak direction.
    loose = np.flatnonzero(_LEAST_CURVATURE * squares > 4 * l2)
    loose = loose[np.argsort(-squares[loose], kind="stable")[:_MOST_COLUMNS]]
    columns = rows[:, loose].toarray() if is_sparse(rows) else rows[:, loose]
    if intercept:
        columns = columns - columns[:1]
        columns = columns - columns.mean(0)
    spread = np.sqrt((columns**2).mean(0))
    varies = spread > 0
    distance = np.sqrt(squares[loose][varies]) / spread[varies]
    if not varies.any() or distance.max() > _FAR:
        return not varies.any()
    columns = columns[:, varies] / (spread[varies] * np.sqrt(len(columns)))
    if np.linalg.eigvalsh(columns.T @ columns)[0] > _LEAST_CURVATURE:
        return True
    # A Gram matrix cannot tell a near dependence from an exact one.
    sizes = np.linalg.svd(columns, compute_uv=False)
    exact = _ROUNDINGS * np.finfo(float).eps * distance.max()
    return not ((sizes > exact) & (sizes**2 < _LEAST_CURVATURE)).any()


@np.errstate(all="ignore")
def is_rough(model: Logistic, rows: Any) -> bool:
    """Whether rounding a float32 model, or any in a stack, could spoil a `sample`'s results."""
    coef = np.moveaxis(np.asarray(model.coef), -1 - len(model.likelihood.coef_shape), -1)
    terms = np.maximum(np.abs(coef) @ _largest(rows), np.abs(np.asarray(model.intercept)))
    return bool((_EPS * terms > 2 * _HARMLESS_SHIFT).any())


@on_host()
def needs_float64(model: Logistic, x: Any, weight: Any = None, offset: Any = None) -> bool:
    """Whether float32 would change what a host model, or any in a stack, says of any row of `x`."""
    likelihood, count = model.likelihood, x.shape[0]
    if model.intercept.ndim > len(likelihood.coef_shape):
        if not is_sparse(x) and _rounds_harmlessly(model, x):
            return False
        each = (jax.tree.map(operator.itemgetter(i), model) for i in range(len(model.coef)))
        return any(needs_float64(one, x, weight, offset) for one in each)

    def scores(model: Logistic, rows: Any, offset: HostArray = 0) -> HostArray:
        constants = likelihood.constants(model.intercept, model.thresholds)
        linear = rows @ model.coef + likelihood.lower(constants) + offset
        return likelihood.scores(linear, constants)

    rounded = jax.tree.map(lambda leaf: leaf.astype(np.float32).astype(float), model)
    offset = np.broadcast_to(0 if offset is None else offset, (count, *likelihood.coef_shape))
    counts = np.ones(count, bool) if weight is None else np.asarray(weight) > 0
    step = max(_ENTRIES_AT_ONCE * count // max(x.size, 1), 1)
    for part in (slice(first, first + step) for first in range(0, count, step)):
        rows = x if step >= count else x[part]
        exact, near = (scores(one, rows, offset[part]) for one in (model, rounded))
        is_moved = ~(np.abs(near - exact) <= _HARMLESS_SHIFT) & np.isfinite(exact)
        is_moved = np.atleast_2d(is_moved).any(0) & counts[part]
        if not is_moved.any():
            continue
        if likelihood.num_outcomes is None:
            return True
        exact, near = (np.exp(likelihood.log_probs(s[..., is_moved])) for s in (exact, near))
        if not (np.abs(near - exact) <= _MOST_CHANGE).all():
            return True
    return False


def _rounds_harmlessly(stack: Logistic, x: np.ndarray) -> bool:
    """Whether a bound, which reads `x` once for all the models, shows that no score shifts far."""
    coef, *constants = (np.abs(leaf - leaf.astype(np.float32)) for leaf in jax.tree.leaves(stack))
    largest = np.maximum(x.max(0).astype(float), -x.min(0).astype(float))
    shifts = np.moveaxis(coef, 1, -1) @ largest + 2 * sum(part.max() for part in constants)
    return bool(shifts.max() <= _HARMLESS_SHIFT)


def narrowed(model: Logistic, x: Any, weight: Any = None, offset: Any = None) -> Logistic:
    """A float64 host model in JAX's arrays or, if those would round it too much, as it is."""
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if dtype != np.float64 and needs_float64(model, x, weight, offset):
        return dataclasses.replace(model, needs_float64=True)
    return dispatch.to_jax(dataclasses.replace(model, needs_float64=False), dtype)
