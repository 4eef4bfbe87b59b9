"""Whether float32 can find a model on a host table, and whether it can hold one."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jlogit._core import dispatch
from jlogit._core.backend import HostArray, on_host
from jlogit._matrix import is_sparse
from jlogit.regression._model import Logistic

_EPS = float(np.finfo(np.float32).eps)
_SAMPLE_ROWS = 2048
_MOST_COLUMNS = 192
# A float32 solver resolves curvatures down to this share of a standardised column's.
_LEAST_CURVATURE = 1e-5
# A dependence among columns that holds to within this many float64 roundings is exact.
_ROUNDINGS = 1e3
# A column this many spreads from zero has an intercept that float32 rounds too much.
_FAR = 1e4
# The most that float32 may change a probability, and a change of score that cannot do that.
_MOST_CHANGE = 8e-5
_HARMLESS_SHIFT = 1e-4


def sample(x: Any, weight: Any = None) -> np.ndarray | slice:
    """The places of evenly spread rows of positive weight."""
    if weight is None:
        return slice(None, None, -(-x.shape[0] // _SAMPLE_ROWS) or 1)
    counted = np.flatnonzero(np.asarray(weight) > 0)
    return counted[:: -(-len(counted) // _SAMPLE_ROWS) or 1]


@np.errstate(all="ignore")
def suits_float32(rows: Any, l2: HostArray, *, intercept: bool) -> bool:
    """Whether a float32 solver reaches the optimum, to judge by a `sample` of the rows.

    Args:
        l2: The least penalty of each feature, per unit of the rows' total weight.
    """
    if rows.shape[0] == 0:
        return True
    rows = rows.astype(np.float64)
    squares = (rows * rows).sum(0) / rows.shape[0]
    # A column whose penalty outweighs the rounding of its curvature is in no weak direction.
    loose = np.flatnonzero(_LEAST_CURVATURE * squares > 4 * l2)
    loose = loose[np.argsort(-squares[loose], kind="stable")[:_MOST_COLUMNS]]
    columns = rows[:, loose].toarray() if is_sparse(rows) else rows[:, loose]
    if not np.isfinite(squares.astype(np.float32)).all():
        return False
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
    """Whether rounding a float32 model, or any in a stack, could change a probability too much."""
    sizes = np.asarray(abs(rows).sum(0), float).ravel() / max(rows.shape[0], 1)
    coef = np.moveaxis(np.asarray(model.coef), -1 - len(model.likelihood.coef_shape), -1)
    terms = np.maximum(np.abs(coef) @ sizes, np.abs(np.asarray(model.intercept)))
    return bool((_EPS * terms > 2 * _HARMLESS_SHIFT).any())


def needs_float64(model: Logistic, x: Any, weight: Any = None, offset: Any = None) -> bool:
    """Whether float32 would change what a host model, or any in a stack, says of the rows `x`."""
    places = sample(x, weight)
    rows = x[places]
    offset = 0 if offset is None else np.asarray(offset)[places] if np.ndim(offset) else offset
    if model.intercept.ndim == len(model.likelihood.coef_shape):
        return _changes(model, rows, offset)
    each = (jax.tree.map(lambda leaf, i=i: leaf[i], model) for i in range(len(model.coef)))
    return any(_changes(one, rows, offset) for one in each)


@on_host()
def _changes(model: Logistic, rows: Any, offset: HostArray) -> bool:
    likelihood = model.likelihood

    def scores(model: Logistic) -> HostArray:
        constants = likelihood.constants(model.intercept, model.thresholds)
        return likelihood.scores(
            rows @ model.coef + likelihood.lower(constants) + offset, constants
        )

    exact = scores(model)
    rounded = scores(jax.tree.map(lambda leaf: leaf.astype(np.float32).astype(float), model))
    is_kept = (np.abs(rounded - exact) <= _HARMLESS_SHIFT) | ~np.isfinite(exact)
    if is_kept.all() or likelihood.num_outcomes is None:
        return not is_kept.all()
    change = np.exp(likelihood.log_probs(rounded)) - np.exp(likelihood.log_probs(exact))
    return not (np.abs(change) <= _MOST_CHANGE).all()


def narrowed(model: Logistic, x: Any, weight: Any = None, offset: Any = None) -> Logistic:
    """A float64 host model in JAX's arrays or, if those would round it too much, as it is."""
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if dtype != np.float64 and needs_float64(model, x, weight, offset):
        return dataclasses.replace(model, needs_float64=True)
    return dispatch.to_jax(dataclasses.replace(model, needs_float64=False), dtype)
