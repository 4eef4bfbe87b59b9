"""The summed loss of a whole corpus of known paths and its gradient, for a solver on the host.

This is `log_prob` of a packed chain, laid out for thousands of rows ("lanes") whose tags never
change. Time is the first axis, and the backward loop forms the gradient while its step is in the
cache. The passes multiply odds relative to the true path, so the normalisers' logarithms add up to
the loss itself. The price is a limited range: where that is exceeded the result is not finite, and
the caller turns to `log_prob`.

The tag axis has spare columns. The kernel's last one is all ones, so one matrix product gives
both a step and the normaliser of the message before it, which the next message keeps in that
column. Buffers are overwritten, because fresh memory costs a CPU more than this arithmetic does.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import control
from jlogit._core.arrays import accumulate, matmul
from jlogit._core.records import record
from jlogit._matrix.layout import gather


@record
class Lanes:
    """Paths that lie end to end. Padding, which fills the last position, has weight zero.

    Attributes:
        tags: The true tags.
        steps: The true transition into a position, as an index into the flattened matrix.
        weights: The sequence's weight.
        is_allowed: None if any tag may begin and end a sequence.
    """

    tags: Int[Array, "time lanes"]
    steps: Int[Array, "time lanes"]
    is_first: Bool[Array, "time lanes"]
    weights: Float[Array, "time lanes"]
    is_allowed: Bool[Array, "time lanes width"] | None

    @staticmethod
    def width(num_tags: int) -> int:
        """At least one spare column, and whole groups of eight for a CPU's vector unit."""
        return (num_tags // 8 + 1) * 8

    @staticmethod
    def of(
        tags: np.ndarray,
        resets: np.ndarray,
        weights: np.ndarray,
        may_start: np.ndarray,
        may_end: np.ndarray,
    ) -> "Lanes":
        """From arrays of shape ``(time, lanes)``, and the tags that may begin and end a path."""
        width, is_used, is_allowed = Lanes.width(len(may_start)), weights > 0, None
        tags, is_first = tags.astype(np.int32), resets | ~is_used
        steps = np.where(is_first, width * width - 1, np.roll(tags, 1, 0) * width + tags)
        if not (may_start.all() and may_end.all()):
            is_allowed = np.ones((*tags.shape, width), bool)
            is_allowed[is_used & is_first, : len(may_start)] = may_start
            is_allowed[is_used & np.roll(is_first, -1, 0), : len(may_end)] &= may_end
        return Lanes(*jax.device_put((tags, steps, is_first, weights, is_allowed)))

    @np.errstate(over="ignore")
    def evaluate(
        self, buffers: list[Float[Array, "time lanes width"]], transitions: np.ndarray
    ) -> tuple[list[Array], float, np.ndarray]:
        """Three buffers in place of those given, the loss, and the expected transitions.

        The first buffer comes with the emissions, and the last returns with the gradient in them.
        """
        count = len(transitions)
        extra = 0, self.width(count) - count
        kernel = np.pad(np.exp(transitions), extra)
        kernel[:count, -1] = 1
        buffers, losses, pairs = _passes(buffers, self, np.pad(transitions, extra), kernel)
        loss = float(np.asarray(losses).sum(dtype=np.float64))
        return buffers, loss, np.asarray(pairs)[:count, :count]


@partial(control.jit, donate_argnums=0)
def _passes(
    buffers: list[Float[Array, "time lanes width"]], lanes: Lanes, transitions: Array, kernel: Array
) -> tuple[list[Array], Array, Array]:
    scores, messages, gradient = buffers
    time, _, width = scores.shape
    tiny, columns = float(jnp.finfo(scores.dtype).tiny), np.arange(width)
    is_spare = columns == width - 1
    true = jnp.take_along_axis(scores, lanes.tags[..., None], -1, mode="promise_in_bounds")
    odds = jnp.exp(scores - (true + gather(transitions.ravel(), lanes.steps)[..., None]))
    odds = odds if lanes.is_allowed is None else jnp.where(lanes.is_allowed, odds, 0)

    def at(values: Array, t: Array) -> Array:
        row = lax.dynamic_index_in_dim(values, t, keepdims=False, allow_negative_indices=False)
        return row if row.ndim == 2 else row[:, None]

    def put(values: Array, row: Array, t: Array) -> Array:
        return lax.dynamic_update_index_in_dim(values, row, t, 0, allow_negative_indices=False)

    def forward(t: Array, messages: Array) -> Array:
        # message'[j] = odds[j] * sum_i message[i] kernel[i, j] / sum_i message[i]
        moved = matmul(at(messages, t - 1), kernel)
        total = jnp.where(t > 0, moved[:, -1:], 1)
        message = at(odds, t) * jnp.where(at(lanes.is_first, t), 1, moved / total)
        return put(messages, jnp.where(is_spare, total, message), t)

    messages = control.fori_loop(0, time, forward, messages)

    def backward(step: Array, carry: tuple) -> tuple:
        # future[i] = sum_j kernel[i, j] odds'[j] future'[j] / sum_i message[i]
        (entering, gradient, pairs), t = carry, time - 1 - step
        message, future = at(messages, t), matmul(entering, kernel.T)
        pairs = accumulate(pairs, matmul(message.T, entering))
        is_true = at(lanes.tags, t) == columns
        gradient = put(gradient, message * future - is_true * at(lanes.weights, t), t)
        # What underflow drops from a message matters only if that tag's future is enormous.
        entering = jnp.where(future < tiny**-0.5, (at(odds, t) + tiny) * future, jnp.nan)
        # Through the column of ones, the sequence before starts from its weight. NaN stays NaN.
        closing = is_spare * at(lanes.weights, t - 1) + 0 * entering
        entering = jnp.where(at(lanes.is_first, t), closing, entering) / message[:, -1:]
        return entering, gradient, pairs

    start = jnp.zeros_like(odds[0]), gradient, (jnp.zeros_like(kernel),) * 2
    _, gradient, (pairs, _) = control.fori_loop(0, time, backward, start)
    losses = lanes.weights[:-1] * jnp.log(messages[1:, :, -1])
    return [odds, messages, gradient], losses, pairs * kernel
