"""Per-example log-likelihoods, with derivatives that hold at 0, far out and at infinity."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import _labels, _log_probs, links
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

__all__ = ["bernoulli_log_prob", "categorical_log_prob"]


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
    log_probs, has_nan = _bernoulli(scores, y, link)
    if not is_traced(log_probs) and has_nan:
        _raise_cause(scores, y, None)
    return log_probs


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
    log_probs, has_nan = _categorical(scores, y)
    if not is_traced(log_probs) and has_nan:
        _raise_cause(scores, y, scores.shape[-1])
    return log_probs


@partial(control.jit, static_argnames="link")
def _bernoulli(scores: AnyArray, y: AnyArray, link: links.Link) -> tuple[Array, Array]:
    dtype = float_dtype(scores)
    values = _log_probs.bernoulli(
        link, 0, jnp.asarray(scores, dtype), _labels.proportions(y, dtype)
    )
    return values, jnp.isnan(values).any()


@control.jit
def _categorical(scores: AnyArray, y: AnyArray) -> tuple[Array, Array]:
    labels = _labels.class_indices(y, scores.shape[-1])
    values = _log_probs.categorical(jnp.asarray(scores, float_dtype(scores)), labels)
    return values, jnp.isnan(values).any()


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


def _raise_cause(scores: AnyArray, y: AnyArray, num_classes: int | None) -> None:
    _labels.check_labels(y, num_classes)
    if np.isnan(scores).any():
        raise ValueError(f"{describe_first('scores', scores, np.isnan(scores))}; remove the NaN.")
    if num_classes is not None:
        raise ValueError("all scores of an example are -inf; leave at least one class possible.")
