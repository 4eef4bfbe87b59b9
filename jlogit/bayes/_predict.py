"""Predictions averaged over a posterior, and how uncertain they are.

`x` is sparse or has shape ``(..., features)``. A NaN or infinite entry raises `ValueError`; under
a trace that row's result is NaN.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jlogit import _data
from jlogit._core import buckets, checks, control, dispatch
from jlogit._core.arrays import ArrayLike, is_traced
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief
from jlogit._matrix import MatrixLike, Sparse, is_sparse, to_scipy
from jlogit.bayes import _draws, _hierarchy, _rows, _touched
from jlogit.bayes._draws import Draws
from jlogit.bayes._summaries import Posterior, Uncertainty, kind_of, summarised
from jlogit.regression import Logistic

_MAX_DRAWN = 2**32
# What NumPy takes for each of a row's nodes, and besides for a row of several scores.
_SECONDS_PER_NODE, _SECONDS_PER_LOOP = 5e-8, 5e-4


def sample(key: Array, posterior: Posterior, shape: int | tuple[int, ...] = ()) -> Logistic:
    """Models drawn from `posterior`, stacked along `shape`. Apply them with `vmap`.

    `Draws` are picked with replacement, and give the weights that all groups share.

    On a column as large as an income, float32 cannot hold the differences between a softmax's
    classes beside the shift of them all. Draws then narrow or leave out that column's shift,
    which changes no probability.
    """
    checks.key(key)
    shape = checks.shape("shape", shape)
    if isinstance(posterior, Draws):
        models = _draws.pooled(_draws.checked("posterior", posterior)).models
        _check_draws(shape, models.coef[0].size + 1)
        picks = jax.random.randint(key, shape, 0, len(models.coef))
        picked = jax.tree.map(lambda leaf: leaf[picks], models)
        return frames.attached(picked, posterior.models.feature_names)
    # A key gives other noise in float64, so only a belief that needs that precision gets it.
    needs_float64 = getattr(posterior, "needs_float64", False)
    with belief.precision_scope(posterior if needs_float64 else None, key):
        posterior = belief.checked("posterior", posterior)
        _check_draws(shape, len(posterior.loc))
        models = _drawn(key, posterior, shape)
    if models.coef.dtype != jax.dtypes.canonicalize_dtype(models.coef.dtype):
        models = belief.returned(models, posterior)
    return frames.attached(models, posterior.feature_names)


@partial(control.jit, static_argnames="shape")
def _drawn(key: Array, posterior: Belief, shape: tuple[int, ...]) -> Logistic:
    noise = jax.random.normal(key, (*shape, len(posterior.loc)), posterior.loc.dtype)
    return belief.to_model(posterior, belief.colour(posterior, noise))


def _check_draws(shape: tuple[int, ...], num_weights: int) -> None:
    if math.prod(shape) * num_weights > _MAX_DRAWN:
        raise ValueError(
            f"{math.prod(shape):,} draws of {num_weights:,} weights are past the limit of "
            f"{_MAX_DRAWN:,} numbers; draw in a loop, or use bayes.predict_proba, which needs none."
        )


def predict_proba(
    posterior: Posterior,
    x: MatrixLike,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    backend: str = "auto",
) -> Float[Array, " *rows_classes"]:
    """The positive class's probability, or every class's, averaged over `posterior`.

    It is less extreme than the prediction of the mean model, the more so the less is known.

    Args:
        posterior: A `Belief` or `Draws`.
        x: Shape ``(..., features)``, or sparse.
        offset: Added to each row's scores.
        groups: For a posterior with groups, each row's. A new group is -1 or any index past the
            known ones, and is averaged over all that it might be. None makes every row's new.
            For a list of factors, give a list of such arrays, or a column for each.
        backend: By default NumPy predicts from a `Belief` and host rows if it is quick, which
            compiles nothing. ``"numpy"`` or ``"jax"`` overrides that choice.

    Examples:
        >>> belief = Belief(np.array([1.0]), np.array([[2.0]]))
        >>> round(float(predict_proba(belief, [])), 4)
        0.6477
    """
    return _call("predict_proba", posterior, x, offset, groups, backend)


def predict_log_proba(
    posterior: Posterior,
    x: MatrixLike,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    backend: str = "auto",
) -> Float[Array, " *rows_classes"]:
    """The logarithm of `predict_proba`, accurate where that would round to 0 or 1."""
    return _call("predict_log_proba", posterior, x, offset, groups, backend)


def log_likelihood(
    posterior: Posterior,
    x: MatrixLike,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    backend: str = "auto",
) -> Float[Array, " *rows"]:
    """``log E P(y | x)`` for each row, in nats: the log of its predictive probability.

    A proportion gets the mean over its trials. The other arguments are those of `predict_proba`.
    """
    return _call("log_likelihood", posterior, x, offset, groups, backend, y=y)


def credible_interval(
    posterior: Posterior,
    x: MatrixLike,
    *,
    level: float = 0.95,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    backend: str = "auto",
) -> tuple[Float[Array, " *rows_classes"], Float[Array, " *rows_classes"]]:
    """The lower and upper end of the central interval that holds each probability.

    `level` is the interval's posterior mass. The other arguments are those of `predict_proba`.
    """
    mass = checks.real("level", level)
    if mass.shape or not (is_traced(mass) or 0 < mass < 1):
        raise ValueError(f"level is {level}; give one number between 0 and 1, such as 0.95.")
    return _call("credible_interval", posterior, x, offset, groups, backend, tail=(1 - mass) / 2)


def uncertainty(
    posterior: Posterior,
    x: MatrixLike,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    backend: str = "auto",
) -> Uncertainty:
    """How much of each prediction's entropy is noise, and how much ignorance of the weights.

    The arguments are those of `predict_proba`.
    """
    return _call("uncertainty", posterior, x, offset, groups, backend)


def _call(
    call: str,
    posterior: Any,
    x: Any,
    offset: Any,
    groups: Any,
    backend: str,
    *,
    tail: Any = None,
    y: Any = None,
) -> Any:
    widest = jax.dtypes.canonicalize_dtype(np.float64)
    with belief.precision_scope(posterior, x, offset, tail, y):
        rows, groups = _read(call, posterior, x, y, offset, groups)
        dtype, likelihood = kind_of(posterior)
        shown = min(dtype, widest, key=lambda option: option.itemsize)
        if isinstance(posterior, Draws) and backend == "numpy":
            raise ValueError("backend='numpy' takes a Belief; for Draws, leave backend out.")
        marginal, narrow = _touched.narrowed(posterior, rows)
        if narrow is not rows:
            rows.raise_cause(likelihood, dtype)
        seconds, others = _host_seconds(call, marginal, narrow.x), (marginal, narrow, tail)
        is_host = dispatch.stays_on_host(
            backend, narrow.x, others, seconds=seconds, is_built_in=likelihood.is_built_in
        )
        compute = _on_host if is_host else _compiled
        result, is_bad = compute(call, shown, marginal, narrow, groups, tail)
    if not is_traced(result) and is_bad:
        rows.raise_cause(likelihood, dtype)
        if groups is not None:
            _hierarchy.check_groups(groups)
        for path, leaf in jax.tree.leaves_with_path(posterior):
            checks.finite(f"posterior{jax.tree_util.keystr(path)}", leaf, dtype)
        raise ValueError(f"a score or its variance overflows {dtype}; rescale x.")
    return result


def _read(call: str, posterior: Any, x: Any, y: Any, offset: Any, groups: Any) -> tuple[Rows, Any]:
    frames.agreed(frames.known_by(posterior), x, "the posterior")
    x, has_labels = _data.matrix(x, any_rank=True, converts=False), call == "log_likelihood"
    (_draws if isinstance(posterior, Draws) else belief).checked(
        "posterior", posterior, x.shape[-1]
    )
    likelihood = kind_of(posterior)[1]
    if not has_labels:
        likelihood.need_outcomes(f"bayes.{call}")
    _check_size(posterior, x)
    rows = _data.read(
        likelihood, x, y, None, offset, any_rank=True, has_labels=has_labels, converts=False
    )
    if groups is not None:
        if getattr(posterior, "group_effects", None) is None:
            raise ValueError("this posterior has no groups; leave out groups.")
        groups = _hierarchy.group_indices(groups, x.shape[:-1], _draws.num_listed(posterior))
    return rows, groups


def _stays_sparse(posterior: Belief, x: Any) -> bool:
    """Whether NumPy takes `x` as a sparse matrix. Any other root or an origin would fill it."""
    return is_sparse(x) and posterior.is_diagonal and posterior.origin is None


def _host_seconds(call: str, posterior: Posterior, x: Any) -> float:
    """About how long NumPy takes."""
    if isinstance(posterior, Draws) or isinstance(x, Sparse):
        return math.inf
    likelihood, count = posterior.likelihood, math.prod(x.shape[:-1])
    entries = x.nnz if _stays_sparse(posterior, x) else math.prod(x.shape)
    terms = entries * math.prod(likelihood.score_shape) * (posterior.rank or len(posterior.loc))
    products = 0 if posterior.is_diagonal else terms * belief.SECONDS_PER_TERM
    numbers = (4 * entries + np.size(posterior.root)) * belief.SECONDS_PER_NUMBER
    per_row = likelihood.nodes_per_row * _SECONDS_PER_NODE
    if call == "uncertainty" or (call == "credible_interval" and likelihood.score_shape):
        per_row *= 4
    if posterior.rank:
        per_row += (
            _SECONDS_PER_LOOP + len(posterior.loc) * posterior.rank * belief.SECONDS_PER_NUMBER
        )
    return count * (per_row + _SECONDS_PER_LOOP * bool(likelihood.score_shape)) + numbers + products


def _on_host(
    call: str, shown: np.dtype, posterior: Any, rows: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    if is_sparse(rows.x):
        x = to_scipy(rows.x).astype(float, copy=False)
        rows = dataclasses.replace(rows, x=x if _stays_sparse(posterior, x) else x.toarray())
    # As in a compiled call, the belief's dtype decides which values are too large.
    if dispatch.is_eager():
        rows.raise_cause(posterior.likelihood, posterior.loc.dtype)
    result, is_bad = dispatch.in_numpy(summarised, call, np.float64, posterior, rows, groups, tail)
    return dispatch.to_jax(result, shown), is_bad


def _compiled(
    call: str, shown: np.dtype, posterior: Posterior, rows: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    (dtype, likelihood), shape = kind_of(posterior), rows.x.shape[:-1]
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    size = _rows.rounded_count(likelihood, rows, posterior, tail)
    if size is None or not shape or not buckets.may_pad(groups):
        return summarised(call, shown, posterior, _rows.on_device(rows, dtype), groups, tail)

    def flat(values: Any) -> Any:
        if is_sparse(values) or not values.ndim:
            return values
        return np.asarray(values).reshape(count, *values.shape[len(shape) :])

    count = math.prod(shape)
    rows, groups = jax.tree.map(flat, (rows, groups), is_leaf=is_sparse)
    groups = None if groups is None else buckets.padded(groups, size)
    result, is_bad = summarised(
        call, shown, posterior, _rows.on_device(rows, dtype, size), groups, tail
    )
    return jax.tree.map(partial(buckets.trimmed, size=count, shape=shape), result), is_bad


def _check_size(posterior: Posterior, x: Any) -> None:
    """Refuse rows for which the numbers held at once would be far more than `x` itself."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1] * is_sparse(x)
    classes = math.prod(kind_of(posterior)[1].score_shape)
    if isinstance(posterior, Draws):
        held = min(width, np.size(posterior.models.intercept))
    elif posterior.rank:
        held = classes * (classes + posterior.rank)
    else:
        held = 0 if posterior.is_diagonal else width + classes**2
    if rows * (held + classes) > _rows.MAX_TABLE:
        raise ValueError(
            f"predicting {rows:,} rows needs {held + classes:,} numbers for each, past the limit "
            f"of {_rows.MAX_TABLE:,} in all; pass fewer rows at a time."
        )
