"""Predictions averaged over a posterior, and how uncertain they are.

`x` is sparse or has shape ``(..., features)``. A NaN or infinite entry raises `ValueError`; under
a trace that row's result is NaN.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import _data
from jlogit._core import buckets, checks, control, devices, dispatch
from jlogit._core.arrays import ArrayLike, float_dtype, is_traced, weighted
from jlogit._core.backend import special, xp
from jlogit._core.records import record
from jlogit._core.softmax import log_softmax
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief, predictive
from jlogit._matrix import MatrixLike, Sparse, is_sparse, to_scipy
from jlogit.bayes import _draws, _hierarchy, _rows, _scores
from jlogit.bayes._draws import Draws
from jlogit.likelihoods import Likelihood
from jlogit.regression import Logistic

Posterior = Belief | Draws

_MAX_DRAWN = 2**32
# What NumPy takes for each of a row's nodes, and besides for a row of several scores.
_SECONDS_PER_NODE, _SECONDS_PER_LOOP = 5e-8, 5e-4


@record
class Uncertainty:
    """The entropy of each row's prediction in nats, split by its cause.

    Attributes:
        total: The sum of the other two.
        noise: What would be left if the weights were known: the aleatoric part.
        ignorance: What more data could remove: the epistemic part, which is the mutual
            information between the label and the weights.
    """

    total: Float[Array, " *rows"]
    noise: Float[Array, " *rows"]
    ignorance: Float[Array, " *rows"]


def sample(key: Array, posterior: Posterior, shape: int | tuple[int, ...] = ()) -> Logistic:
    """Models drawn from `posterior`, stacked along `shape`. Apply them with `vmap`.

    `Draws` are picked with replacement, and give the weights that all groups share.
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
        backend: By default NumPy predicts from a `Belief` and host rows if it is quick, which
            compiles nothing. ``"numpy"`` or ``"jax"`` overrides that choice.

    Examples:
        >>> belief = Belief(jnp.array([1.0]), jnp.array([[2.0]]))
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
        dtype, likelihood = _kind_of(posterior)
        shown = min(dtype, widest, key=lambda option: option.itemsize)
        if isinstance(posterior, Draws) and backend == "numpy":
            raise ValueError("backend='numpy' takes a Belief; for Draws, leave backend out.")
        seconds, others = _host_seconds(call, posterior, rows.x), (posterior, rows, tail)
        is_host = dispatch.stays_on_host(
            backend, rows.x, others, seconds=seconds, is_built_in=likelihood.is_built_in
        )
        result, is_bad = (_on_host if is_host else _compiled)(
            call, shown, posterior, rows, groups, tail
        )
    if not is_traced(result) and is_bad:
        rows.raise_cause(likelihood, dtype)
        if groups is not None:
            _hierarchy.check_groups(groups, ~_is_group(groups), "from 0, and -1 for a new one")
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
    likelihood = _kind_of(posterior)[1]
    if not has_labels:
        likelihood.need_outcomes(f"bayes.{call}")
    _check_size(posterior, x)
    rows = _data.read(
        likelihood, x, y, None, offset, any_rank=True, has_labels=has_labels, converts=False
    )
    if groups is not None:
        if getattr(posterior, "group_effects", None) is None:
            raise ValueError("this posterior has no groups; leave out groups.")
        groups = _hierarchy.group_indices(groups, x.shape[:-1])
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
    terms = entries * math.prod(likelihood.score_shape) * len(posterior.loc)
    products = 0 if posterior.is_diagonal else terms * belief.SECONDS_PER_TERM
    numbers = (4 * entries + np.size(posterior.root)) * belief.SECONDS_PER_NUMBER
    per_row = likelihood.nodes_per_row * _SECONDS_PER_NODE
    if call == "uncertainty" or (call == "credible_interval" and likelihood.score_shape):
        per_row *= 4
    return count * (per_row + _SECONDS_PER_LOOP * bool(likelihood.score_shape)) + numbers + products


def _on_host(
    call: str, shown: np.dtype, posterior: Any, rows: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    if is_sparse(rows.x):
        x = to_scipy(rows.x).astype(float, copy=False)
        rows = dataclasses.replace(rows, x=x if _stays_sparse(posterior, x) else x.toarray())
    # As in a compiled call, the belief's dtype decides which values are too large.
    rows.raise_cause(posterior.likelihood, posterior.loc.dtype)
    result, is_bad = dispatch.in_numpy(_summarise, call, np.float64, posterior, rows, groups, tail)
    return dispatch.to_jax(result, shown), is_bad


def _compiled(
    call: str, shown: np.dtype, posterior: Posterior, rows: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    (dtype, likelihood), shape = _kind_of(posterior), rows.x.shape[:-1]
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    size = _rows.rounded_count(likelihood, rows, posterior, tail)
    if size is None or not shape or not buckets.may_pad(groups):
        return _compiled_summary(call, shown, posterior, _rows.on_device(rows, dtype), groups, tail)

    def flat(values: Any) -> Any:
        has_rows = not is_sparse(values) and values.ndim
        return (
            np.asarray(values).reshape(count, *values.shape[len(shape) :]) if has_rows else values
        )

    def restored(values: Array) -> Array:
        if is_traced(values):
            return values[:count].reshape((*shape, *values.shape[1:]))
        return jax.device_put(np.asarray(values)[:count].reshape((*shape, *values.shape[1:])))

    count = math.prod(shape)
    rows, groups = jax.tree.map(flat, (rows, groups), is_leaf=is_sparse)
    groups = None if groups is None else buckets.padded(groups, size)
    result, is_bad = _compiled_summary(
        call, shown, posterior, _rows.on_device(rows, dtype, size), groups, tail
    )
    return jax.tree.map(restored, result), is_bad


def _check_size(posterior: Posterior, x: Any) -> None:
    """Refuse rows for which the numbers held at once would be far more than `x` itself."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1] * is_sparse(x)
    classes = math.prod(_kind_of(posterior)[1].score_shape)
    if isinstance(posterior, Draws):
        held = min(width, np.size(posterior.models.intercept))
    else:
        held = 0 if posterior.is_diagonal else width + classes**2
    if rows * (held + classes) > _rows.MAX_TABLE:
        raise ValueError(
            f"predicting {rows:,} rows needs {held + classes:,} numbers for each, past the limit "
            f"of {_rows.MAX_TABLE:,} in all; pass fewer rows at a time."
        )


def _kind_of(posterior: Posterior) -> tuple[np.dtype, Likelihood]:
    if isinstance(posterior, Draws):
        return float_dtype(posterior.models.coef), posterior.models.likelihood
    return posterior.loc.dtype, posterior.likelihood


def _is_group(groups: Any) -> Array:
    # Against unsigned groups, an integer -1 would wrap around.
    return (groups >= -1.0) & (groups % 1 == 0)


def _summarise(
    call: str, shown: np.dtype, posterior: Posterior, given: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    (dtype, likelihood), x, rows = _kind_of(posterior), given.x, given.x.shape[:-1]
    count, each = math.prod(rows), likelihood.coef_shape
    if not is_sparse(x):
        x = x.astype(dtype).reshape(count, x.shape[-1])
    offset = xp.full((*rows, *each), 0 if given.offset is None else given.offset, dtype)
    offset = offset.reshape(count, *each)
    y = None if given.y is None else likelihood.encode(given.y, dtype, given.weight).reshape(count)
    if tail is not None:
        tail = xp.where((tail > 0) & (tail < 0.5), tail, xp.nan).astype(dtype)
    if isinstance(posterior, Draws):
        groups = jnp.full(count, -1) if groups is None else groups.reshape(count)
        offset = jax.vmap(jnp.where, (0, 0, None))(_is_group(groups), offset, jnp.nan)
        summarise = partial(_of_values, call, likelihood, tail)
        result = _scores.over_draws(summarise, posterior, x, offset, groups.astype(jnp.int32), y)
    else:
        summarise = partial(_of_normal, call, likelihood, tail)
        moments = predictive.moments(posterior, x, offset)
        result = predictive.over_rows(summarise, *moments, y, cost=likelihood.nodes_per_row)
    is_bad = xp.isnan(sum(leaf.sum(tuple(range(1, leaf.ndim))) for leaf in jax.tree.leaves(result)))
    is_bad = (is_bad if given.weight is None else is_bad & (given.weight != 0)).any()
    return jax.tree.map(
        lambda leaf: leaf.reshape((*rows, *leaf.shape[1:])).astype(shown), result
    ), is_bad


_compiled_summary = control.jit(devices.maps_rows(_summarise), static_argnames=("call", "shown"))


def _split(log_probs: Float[Array, "outcomes values *rows"], weights: Array | float) -> Uncertainty:
    masses = weights * xp.exp(log_probs)
    log_means = special.logsumexp(log_probs + xp.log(weights), 1, keepdims=True)
    noise = -weighted(masses, log_probs).sum((0, 1))
    # The divergence, as terms that are each positive and of second order in `log_ratio`. The terms
    # of first order sum to zero, but their rounding would drown what a narrow posterior leaves.
    log_ratio = xp.where(masses > 0, log_probs - log_means, 0)
    lower = xp.maximum(log_ratio, -1)
    terms = xp.where(
        (masses > 0) & (log_ratio > -1),
        masses * (lower + xp.expm1(-lower)),
        masses * (log_ratio - 1) + weights * xp.exp(log_means),
    )
    ignorance = terms.sum((0, 1))
    return Uncertainty(noise + ignorance, noise, ignorance)


def _of_log_probs(call: str, likelihood: Likelihood, log_probs: Array, y: Array | None) -> Array:
    """What a call shows of one row's predictive log-probabilities."""
    if y is not None:
        return likelihood.pick(log_probs, y)
    return likelihood.reported(xp.exp(log_probs) if call == "predict_proba" else log_probs)


def _of_values(call: str, likelihood: Likelihood, tail: Any, scores: Array, y: Any) -> Any:
    """The summary of one row's equally likely scores."""
    log_probs, count = likelihood.log_probs(scores, y), scores.shape[-1]
    if call == "uncertainty":
        result = _split(log_probs, 1 / count)
    elif call == "credible_interval":
        probs = likelihood.reported(jnp.exp(log_probs))
        result = tuple(jnp.quantile(probs, jnp.stack([tail, 1 - tail]), 0))
    else:
        averaged = jax.nn.logsumexp(log_probs, 1) - math.log(count)
        # Normalising again gives a probability near 1 the digits of the others.
        averaged = averaged if likelihood.num_outcomes is None else log_softmax(averaged)
        result = _of_log_probs(call, likelihood, averaged, y)
    return predictive.if_finite(result, scores)


def _of_normal(
    call: str, likelihood: Likelihood, tail: Any, mean: Array, scale: Array, y: Any
) -> Any:
    """The summary of one row's normal scores."""
    if call == "credible_interval":
        return likelihood.interval(mean, scale, tail)
    if call == "uncertainty":
        scores, weights = likelihood.nodes(mean, scale)
        return _split(likelihood.log_probs(scores), weights)
    return _of_log_probs(call, likelihood, likelihood.log_predictive(mean, scale, y), y)
