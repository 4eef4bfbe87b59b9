"""The logarithm of the softmax, accurate where one probability is nearly 1."""

from jax import Array

from jlogit._core.backend import xp
from jlogit._core.derivatives import custom_jvp_except


@custom_jvp_except(1)
def log_softmax(scores: Array, axis: int = -1) -> Array:
    """Log-probabilities along `axis`, with full relative accuracy near zero."""
    top = scores.max(axis, keepdims=True)
    shifted = xp.where((scores >= top) & (top > -xp.inf), 0, scores - top)
    odds = xp.exp(shifted)
    # XLA may compute the scores again for each sum and round them differently, so the sums cannot
    # rely on equality with the top. Where one class stands out, no odds lie near this threshold.
    total, is_near = odds.sum(axis, keepdims=True), odds > 0.75
    stands_out = total < 1.5
    rest = xp.where(stands_out, xp.where(is_near, 0, odds).sum(axis, keepdims=True), total - 1)
    return xp.where(stands_out & is_near, 0, shifted) - xp.log1p(rest)


@log_softmax.defjvp
def _log_softmax_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    log_probs = log_softmax(primals[0], axis)
    return log_probs, centred(xp.exp(log_probs), tangents[0], axis)


def centred(probs: Array, values: Array, axis: int) -> Array:
    """`values` minus their mean under `probs`, accurate when one probability is nearly 1."""
    values = values - xp.where(probs > 0.5, values, 0).sum(axis, keepdims=True)
    # Without the selection, XLA 0.10 on a CPU gets this sum wrong for a batch of `values` that
    # share their `probs`.
    return values - xp.where(probs == 0, 0, probs * values).sum(axis, keepdims=True)
