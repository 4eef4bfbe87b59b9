"""Predictions averaged over a belief."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit._arrays import ArrayLike, is_traced
from jlogit._matrix import MatrixLike, Sparse, as_sparse, is_sparse, placed
from jlogit.bayes import _belief, _cubature, _design
from jlogit.bayes._belief import Belief
from jlogit.bayes._quadrature import log_predictive, over_rows, root_of, standard_deviation
from jlogit.regression import Logistic, _inputs


def sample(key: Array, belief: Belief, shape: int | tuple[int, ...] = ()) -> Logistic:
    """Models drawn from `belief`, stacked along `shape`. Apply them with `vmap`."""
    belief = _belief.checked("belief", belief)
    shape = tuple(np.atleast_1d(shape).astype(int).tolist())
    noise = jax.random.normal(key, (*shape, len(belief.loc)), belief.loc.dtype)
    return _belief.to_model(belief, _belief.colour(belief, noise))


def predict_proba(
    posterior: Belief, x: MatrixLike, *, offset: ArrayLike | None = None
) -> Float[Array, " *rows"]:
    """The probability of the positive class, or of each class, averaged over `posterior`."""
    x = as_sparse(x) if is_sparse(x) else _inputs.rows(x)
    dtype = _belief.checked("posterior", posterior, x.shape[-1]).loc.dtype
    offset = _inputs.offsets(offset, x.shape[:-1], posterior.num_classes)
    probs, is_bad = _predict(posterior, placed(x, dtype, centre=False)[0], offset)
    if not is_traced(probs) and is_bad:
        _inputs.check_rows(x, None, None, None, dtype)
        _inputs.check_finite("offset", offset, dtype)
        _belief.check_values("posterior", posterior)
        raise ValueError(f"a score's variance overflows {dtype}; rescale x.")
    return probs


def score_moments(belief: Belief, x: Array | Sparse, offset: Array | None) -> tuple[Array, Array]:
    """The mean of each row's scores, and their standard deviation or `_cubature` spread."""
    classes = belief.num_classes
    if not isinstance(x, Sparse):
        x = x.astype(belief.loc.dtype)
    loc, root = _belief.by_feature(belief.loc, classes), _belief.by_feature(belief.root, classes)
    means = _design.times(x, loc) + (0 if offset is None else offset.astype(loc.dtype))
    if belief.is_diagonal:
        return means, root_of(_design.times(x, root**2, squared=True))
    if classes is None:
        return means, standard_deviation(_design.times(x, root))
    contrasts = (root[:, 1:] - root[:, :1]).reshape(len(root), -1)

    def spread(row: Array) -> Array:
        loadings = _design.times(row, contrasts).reshape(classes - 1, -1)
        return _cubature.with_reference(_cubature.triangular_root(loadings))

    return means, over_rows(spread, _design.dense(x, loc.dtype), cost=contrasts.shape[1])


@jax.jit
def _predict(belief: Belief, x: Array | Sparse, offset: Array | None) -> tuple[Array, Array]:
    rows, classes = x.shape[:-1], belief.num_classes
    count = int(np.prod(rows))
    if not isinstance(x, Sparse):
        x = x.reshape(count, x.shape[-1])
    if offset is not None and offset.ndim:
        offset = offset.reshape(count, *offset.shape[len(rows) :])
    means, spreads = score_moments(belief, x, offset)
    if classes is None:
        log_probs, _ = over_rows(partial(log_predictive, belief.link), means, spreads)
        is_good = jnp.isfinite(means + spreads)
    else:
        cost = classes * _cubature.PREDICTION_NODES
        log_probs = over_rows(_cubature.log_predictive, means, spreads, cost=cost)
        is_good = jnp.isfinite((means + log_probs).sum(-1, keepdims=True))
    probs = jnp.where(is_good, jnp.exp(log_probs), jnp.nan)
    return probs.reshape((*rows, *means.shape[1:])), ~is_good.all()
