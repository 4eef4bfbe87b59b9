"""Per-example log-likelihoods, with derivatives that hold at 0, far out and at infinity."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._core import control
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    as_indices,
    describe_first,
    float_dtype,
    is_traced,
)
from jlogit.likelihoods._base import Likelihood
from jlogit.likelihoods._bernoulli import Bernoulli
from jlogit.likelihoods._categorical import Categorical


def bernoulli_log_prob(
    scores: ArrayLike, y: ArrayLike, *, link: links.Link = links.logit
) -> Float[Array, "..."]:
    """``y log F(scores) + (1 - y) log(1 - F(scores))`` for each example.

    Args:
        scores: Any shape; infinite scores are allowed.
        y: Bool, 0/1, proportions or -1/+1, of the same shape or broadcasting to it.
        link: The distribution function ``F``.

    Raises:
        ValueError: For a bad label or a NaN score. Under a trace that example is NaN instead.

    Examples:
        >>> float(jax.grad(bernoulli_log_prob)(0.0, 1))
        0.5
    """
    scores, y = as_array("scores", scores), as_indices("y", y)
    _check_shapes(scores.shape, y.shape)
    return _checked(Bernoulli(link), scores, y)


def categorical_log_prob(scores: ArrayLike, y: ArrayLike) -> Float[Array, "..."]:
    """``scores[y] - logsumexp(scores)`` for each example.

    Args:
        scores: Shape ``(..., classes)``. ``-inf`` rules a class out, and classes at ``+inf``
            share all the probability.
        y: Class indices of shape ``(...)``.

    Raises:
        ValueError: For a bad label, a NaN score or an example whose scores are all ``-inf``.
            Under a trace that example is NaN instead.

    Examples:
        >>> round(float(categorical_log_prob(jnp.zeros(4), 2)), 4)
        -1.3863
    """
    scores, y = as_array("scores", scores), as_indices("y", y)
    if scores.ndim == 0 or scores.shape[-1] == 0 or y.ndim >= scores.ndim > 1:
        raise ValueError(
            f"scores has shape {scores.shape} and y {y.shape}; expected (..., classes) and one "
            "class index per example, (...)."
        )
    _check_shapes(scores.shape[:-1], y.shape)
    return _checked(Categorical(scores.shape[-1]), scores, y)


def _checked(likelihood: Likelihood, scores: AnyArray, y: AnyArray) -> Array:
    log_probs, has_nan = _log_prob(likelihood, scores, y)
    if not is_traced(log_probs) and has_nan:
        likelihood.check_labels(y)
        if (is_nan := np.isnan(np.asarray(scores))).any():
            found = describe_first("scores", scores, is_nan)
            raise ValueError(f"{found}; remove the NaN.")
        if likelihood.score_shape:
            raise ValueError(
                "all scores of an example are -inf; leave at least one class possible."
            )
    return log_probs


@partial(control.jit, static_argnames="likelihood")
def _log_prob(likelihood: Likelihood, scores: AnyArray, y: AnyArray) -> tuple[Array, Array]:
    dtype = float_dtype(scores)
    values, labels = jnp.asarray(scores, dtype), likelihood.encode(y, dtype)
    if likelihood.coef_shape:
        rows = np.broadcast_shapes(scores.shape[:-1], y.shape)
        values = jnp.broadcast_to(values, (*rows, *likelihood.coef_shape))
        labels = jnp.broadcast_to(labels, rows)
    log_probs = likelihood.rowwise(likelihood.log_prob, values.ndim)(values, labels)
    return log_probs, jnp.isnan(log_probs).any()


def _check_shapes(examples: tuple[int, ...], labels: tuple[int, ...]) -> None:
    # Two-sided broadcasting, as of (n, 1) with (n,), is nearly always a slip.
    try:
        fits = np.broadcast_shapes(examples, labels) in (examples, labels)
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"y has shape {labels} but the scores cover examples of shape {examples}; give one "
            "label per example."
        )
