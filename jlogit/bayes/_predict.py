"""Predictions averaged over a posterior, and how uncertain they are.

`x` is sparse or has shape ``(..., features)``. A NaN or infinite entry raises `ValueError`; under
a trace that row's result is NaN.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jlogit import _log_probs
from jlogit._core import control, devices
from jlogit._core.arrays import ArrayLike, float_dtype, is_traced, weighted
from jlogit._core.records import record
from jlogit._matrix import MatrixLike, Sparse, as_sparse, is_sparse, placed
from jlogit.bayes import (
    _belief,
    _cubature,
    _draws,
    _hierarchy,
    _intervals,
    _quadrature,
    _rows,
    _scores,
)
from jlogit.bayes._belief import Belief
from jlogit.bayes._draws import Draws
from jlogit.bayes._svi import check_key
from jlogit.links import Link
from jlogit.regression import Logistic, _inputs
from jlogit.regression._model import class_shape

Posterior = Belief | Draws

_MAX_DRAWN = 2**32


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
    check_key(key)
    sizes = np.atleast_1d(shape)
    if sizes.ndim > 1 or (sizes < 0).any() or (sizes % 1).any():
        raise ValueError(f"shape is {shape}; give the number of draws, or a tuple of such numbers.")
    shape = tuple(sizes.astype(int).tolist())
    if isinstance(posterior, Draws):
        models = _draws.pooled(_draws.checked("posterior", posterior)).models
        _check_draws(shape, models.coef[0].size + 1)
        picks = jax.random.randint(key, shape, 0, len(models.coef))
        return jax.tree.map(lambda leaf: leaf[picks], models)
    belief = _belief.checked("posterior", posterior)
    _check_draws(shape, len(belief.loc))
    noise = jax.random.normal(key, (*shape, len(belief.loc)), belief.loc.dtype)
    return _belief.to_model(belief, _belief.colour(belief, noise))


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
) -> Float[Array, " *rows_classes"]:
    """The positive class's probability, or every class's, averaged over `posterior`.

    It is less extreme than the prediction of the mean model, the more so the less is known.

    Args:
        posterior: A `Belief` or `Draws`.
        x: Shape ``(..., features)``, or sparse.
        offset: Added to each row's scores.
        groups: For a posterior with groups, each row's. A new group is -1 or any index past the
            known ones, and is averaged over all that it might be. None makes every row's new.

    Examples:
        >>> belief = Belief(jnp.array([1.0]), jnp.array([[2.0]]))
        >>> round(float(predict_proba(belief, [])), 4)
        0.6477
    """
    return _call("mean", posterior, x, offset, groups)


def credible_interval(
    posterior: Posterior,
    x: MatrixLike,
    *,
    level: float = 0.95,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> tuple[Float[Array, " *rows_classes"], Float[Array, " *rows_classes"]]:
    """The lower and upper end of the central interval that holds each probability.

    `level` is the interval's posterior mass. The other arguments are those of `predict_proba`.
    """
    mass = _inputs.real("level", level)
    if mass.shape or not (is_traced(mass) or 0 < mass < 1):
        raise ValueError(f"level is {level}; give one number between 0 and 1, such as 0.95.")
    return _call("interval", posterior, x, offset, groups, (1 - mass) / 2)


def uncertainty(
    posterior: Posterior,
    x: MatrixLike,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Uncertainty:
    """How much of each prediction's entropy is noise, and how much ignorance of the weights.

    The arguments are those of `predict_proba`.
    """
    return _call("entropy", posterior, x, offset, groups)


def _call(kind: str, posterior: Any, x: Any, offset: Any, groups: Any, tail: Any = None) -> Any:
    x = as_sparse(x) if is_sparse(x) else _inputs.rows(x)
    if isinstance(posterior, Draws):
        _draws.checked("posterior", posterior, x.shape[-1])
    else:
        _belief.checked("posterior", posterior, x.shape[-1])
    _check_size(posterior, x)
    dtype, _, classes = _kind_of(posterior)
    offset = _inputs.offsets(offset, x.shape[:-1], classes)
    if groups is not None:
        if getattr(posterior, "group_effects", None) is None:
            raise ValueError("this posterior has no groups; leave out groups.")
        groups = _hierarchy.group_indices(groups, x.shape[:-1])
    rows = placed(x, dtype, centre=False)[0]
    result, is_bad = _summarise(kind, posterior, rows, offset, groups, tail)
    if not is_traced(result) and is_bad:
        _inputs.check_rows(x, None, None, None, dtype)
        _inputs.check_finite("offset", offset, dtype)
        if groups is not None:
            _hierarchy.check_groups(groups, ~_is_group(groups), "from 0, and -1 for a new one")
        for path, leaf in jax.tree.leaves_with_path(posterior):
            _inputs.check_finite(f"posterior{jax.tree_util.keystr(path)}", leaf, dtype)
        raise ValueError(f"a score or its variance overflows {dtype}; rescale x.")
    return result


def _check_size(posterior: Posterior, x: Any) -> None:
    """Refuse rows for which the numbers held at once would be far more than `x` itself."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1] * isinstance(x, Sparse)
    classes = _kind_of(posterior)[2] or 1
    if isinstance(posterior, Draws):
        held = min(width, np.size(posterior.models.intercept))
    else:
        held = 0 if posterior.is_diagonal else width + classes**2
    if rows * (held + classes) > _rows.MAX_TABLE:
        raise ValueError(
            f"predicting {rows:,} rows needs {held + classes:,} numbers for each, past the limit "
            f"of {_rows.MAX_TABLE:,} in all; pass fewer rows at a time."
        )


def _kind_of(posterior: Posterior) -> tuple[np.dtype, Link, int | None]:
    if isinstance(posterior, Draws):
        models = posterior.models
        return float_dtype(models.coef), models.link, models.num_classes
    return posterior.loc.dtype, posterior.link, posterior.num_classes


def _is_group(groups: Any) -> Array:
    # Against unsigned groups, an integer -1 would wrap around.
    return (groups >= -1.0) & (groups % 1 == 0)


@partial(control.jit, static_argnames="kind")
@devices.maps_rows
def _summarise(
    kind: str, posterior: Posterior, x: Any, offset: Any, groups: Any, tail: Any
) -> tuple[Any, Array]:
    (dtype, link, classes), rows = _kind_of(posterior), x.shape[:-1]
    count, each = math.prod(rows), class_shape(classes)
    if not isinstance(x, Sparse):
        x = x.astype(dtype).reshape(count, x.shape[-1])
    offset = jnp.full((*rows, *each), 0 if offset is None else offset, dtype).reshape(count, *each)
    tail = (
        None if tail is None else jnp.where((tail > 0) & (tail < 0.5), tail, jnp.nan).astype(dtype)
    )
    if isinstance(posterior, Draws):
        groups = jnp.full(count, -1) if groups is None else groups.reshape(count)
        offset = jax.vmap(jnp.where, (0, 0, None))(_is_group(groups), offset, jnp.nan)
        summarise = partial(_of_values, kind, link, tail)
        result = _scores.over_draws(summarise, posterior, x, offset, groups.astype(jnp.int32))
    else:
        summarise = partial(_of_normal if classes is None else _of_normals, kind, link, tail)
        cost = 64 if classes is None else classes * _cubature.PREDICTION_NODES
        result = _quadrature.over_rows(summarise, *_scores.moments(posterior, x, offset), cost=cost)
    is_bad = jnp.isnan(sum(leaf.sum() for leaf in jax.tree.leaves(result)))
    return jax.tree.map(lambda leaf: leaf.reshape((*rows, *leaf.shape[1:])), result), is_bad


def _log_probs_of(link: Link, scores: Array) -> Float[Array, "outcomes values"]:
    if scores.ndim == 2:
        return _log_probs.log_softmax(scores, 0)
    return jnp.stack([link.log_sf(scores), link.log_cdf(scores)])


def _split(log_probs: Float[Array, "outcomes values"], weights: Array | float) -> Uncertainty:
    masses = weights * jnp.exp(log_probs)
    log_means = jax.nn.logsumexp(log_probs + jnp.log(weights), 1, keepdims=True)
    noise = -weighted(masses, log_probs).sum()
    # The divergence, as terms that are each positive and of second order in `excess`. The terms
    # of first order sum to zero, but their rounding would drown what a narrow posterior leaves.
    excess = jnp.where(masses > 0, log_probs - log_means, 0)
    lower = jnp.maximum(excess, -1)
    terms = jnp.where(
        (masses > 0) & (excess > -1),
        masses * (lower + jnp.expm1(-lower)),
        masses * (excess - 1) + weights * jnp.exp(log_means),
    )
    ignorance = terms.sum()
    return Uncertainty(noise + ignorance, noise, ignorance)


def _if_finite(result: Any, *inputs: Array) -> Any:
    is_finite = jnp.stack([jnp.isfinite(values).all() for values in inputs]).all()
    return jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, jnp.nan), result)


def _of_values(kind: str, link: Link, tail: Any, scores: Array) -> Any:
    """The summary of one row's equally likely scores."""
    if kind == "entropy":
        return _if_finite(_split(_log_probs_of(link, scores), 1 / scores.shape[-1]), scores)
    probs = link.inverse(scores) if scores.ndim == 1 else jnp.exp(_log_probs_of(link, scores))
    if kind == "mean":
        return _if_finite(probs.mean(-1), scores)
    return _if_finite(tuple(jnp.quantile(probs, jnp.stack([tail, 1 - tail]), -1)), scores)


def _of_normal(kind: str, link: Link, tail: Any, mean: Array, sd: Array) -> Any:
    """The summary of a binary model's normal score."""
    if kind == "mean":
        result = jnp.exp(_quadrature.log_predictive(link, mean, sd)[0])
    elif kind == "interval":
        result = link.inverse(mean + sd * ndtri(tail)), link.inverse(mean - sd * ndtri(tail))
    else:
        weights, scores = _quadrature.normal_rule(mean, sd)
        result = _split(_log_probs_of(link, scores), weights)
    return _if_finite(result, mean, sd)


def _of_normals(kind: str, link: Link, tail: Any, means: Array, spread: Array) -> Any:
    """The summary of a softmax model's normal scores."""
    if kind == "interval":
        return _if_finite(_intervals.central(means, spread, tail), means, spread)
    if kind == "mean":
        return _if_finite(jnp.exp(_cubature.log_predictive(means, spread)), means, spread)
    log_probs, _, weights = _cubature.node_log_probs(means, spread, _cubature.PREDICTION_NODES)
    return _if_finite(_split(log_probs, weights), means, spread)
