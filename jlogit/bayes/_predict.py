"""Predictions averaged over a belief."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._arrays import ArrayLike, is_traced
from jlogit._matrix import to_device
from jlogit.bayes import _belief
from jlogit.bayes._belief import Belief
from jlogit.bayes._quadrature import log_predictive, over_rows, standard_deviation
from jlogit.regression import _inputs


def predict_proba(
    posterior: Belief, x: ArrayLike, *, offset: ArrayLike | None = None
) -> Float[Array, " *rows"]:
    """The probability of the positive class, averaged over `posterior`.

    It lies nearer one half than the prediction of the mean model, the more so the less is known.
    `x` has shape ``(..., features)``. A NaN or infinite entry raises `ValueError`; under a trace
    that row's result is NaN.
    """
    x = _inputs.rows(x)
    dtype = _belief.checked("posterior", posterior, x.shape[-1]).loc.dtype
    offset = _inputs.offsets(offset, x.shape[:-1], None)
    probs, is_bad = _predict(posterior, to_device(x, dtype, centre=False)[0], offset)
    if not is_traced(probs) and is_bad:
        _inputs.check_finite("x", x, dtype)
        _inputs.check_finite("offset", offset, dtype)
        _belief.check_values("posterior", posterior)
        raise ValueError(f"a score's variance overflows {dtype}; rescale x.")
    return probs


@jax.jit
def _predict(belief: Belief, x: Array, offset: Array | None) -> tuple[Array, Array]:
    means, loadings = _belief.whiten(belief, x, offset)
    sds = standard_deviation(loadings)
    log_probs, _ = over_rows(partial(log_predictive, belief.link), means.ravel(), sds.ravel())
    is_good = jnp.isfinite(means + sds)
    return jnp.where(is_good, jnp.exp(log_probs).reshape(means.shape), jnp.nan), ~is_good.all()
