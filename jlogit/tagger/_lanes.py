"""The loss of labelled sentences that lie end to end in lanes, and its gradient.

Lanes leave almost no padding, whatever the lengths. The passes multiply odds relative to the true
path, so the normalisers' logarithms add up to the loss itself. The price is a limited range: where
that is exceeded the result is not finite, and the caller turns to `jlogit.crf`.

The label axis has spare columns. The kernel's last one is all ones, so one matrix product gives
both a step and the normaliser of the message before it, which the next message keeps in that
column. Buffers are overwritten, because fresh memory costs a CPU more than this arithmetic does.
"""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import control
from jlogit._core.arrays import accumulate, matmul
from jlogit._core.records import record
from jlogit._matrix.layout import gather

_SHORTEST = 128


@record
class Lanes:
    """Padding is a sentence of one token with weight zero.

    Attributes:
        tags: The true labels.
        steps: The true transition into a position, as an index into the flattened matrix.
        weights: The sentence's weight.
        is_allowed: None if any label may begin and end a sentence.
    """

    tags: Int[Array, "time lanes"]
    steps: Int[Array, "time lanes"]
    is_first: Bool[Array, "time lanes"]
    weights: Float[Array, "time lanes"]
    is_allowed: Bool[Array, "time lanes width"] | None


def width_for(num_labels: int) -> int:
    """At least one spare column, and whole groups of eight for a CPU's vector unit."""
    return (num_labels // 8 + 1) * 8


def pack(lengths: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """Each token's place in a flattened ``(time, lanes)`` grid whose last row stays empty."""
    count = -(-int(lengths.sum()) // max(int(lengths.max()), _SHORTEST))
    ends = [(0, lane) for lane in range(count)]
    firsts = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    for sentence, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        end, lane = ends[0]
        firsts[sentence] = end * count + lane
        heapq.heapreplace(ends, (end + length, lane))
    starts = lengths.cumsum() - lengths
    places = np.repeat(firsts - starts * count, lengths) + np.arange(lengths.sum()) * count
    return places, (max(max(ends)[0], _SHORTEST) + 1, count)


def fill(
    shape: tuple[int, int, int],
    places: np.ndarray,
    tags: np.ndarray,
    is_first: np.ndarray,
    weights: np.ndarray,
    may_start: np.ndarray,
    may_end: np.ndarray,
) -> Lanes:
    """The lanes for scores of the given shape, from what is known of each token."""
    time, count, width = shape

    def placed(values: np.ndarray, padding: int) -> np.ndarray:
        grid = np.full((time * count, *values.shape[1:]), padding, values.dtype)
        grid[places] = values
        return grid.reshape(time, count, *values.shape[1:])

    tags, no_step, is_allowed = tags.astype(np.int32), width * width - 1, None
    steps = np.where(is_first, no_step, np.roll(tags, 1) * width + tags)
    if not (may_start.all() and may_end.all()):
        is_allowed = np.ones((len(tags), width), bool)
        is_allowed[is_first, : len(may_start)] = may_start
        is_allowed[np.roll(is_first, -1), : len(may_end)] &= may_end
        is_allowed = placed(is_allowed, True)
    parts = placed(tags, 0), placed(steps, no_step), placed(is_first, True), placed(weights, 0)
    return Lanes(*jax.device_put((*parts, is_allowed)))


@np.errstate(over="ignore")
def padded_transitions(transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The transitions with spare rows and columns, and the kernel."""
    count = len(transitions)
    extra = 0, width_for(count) - count
    kernel = np.pad(np.exp(transitions), extra)
    kernel[:count, -1] = 1
    return np.pad(transitions, extra), kernel


def passes(
    buffers: list[Float[Array, "time lanes width"]], lanes: Lanes, transitions: Array, kernel: Array
) -> tuple[list[Array], Array, Array]:
    """The three buffers, each position's share of the loss, and the expected transitions.

    The first buffer comes with the scores and the last returns with the gradient in them.
    """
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
        # What underflow drops from a message matters only if that label's future is enormous.
        entering = jnp.where(future < tiny**-0.5, (at(odds, t) + tiny) * future, jnp.nan)
        # Through the column of ones, the sentence before starts from its weight. NaN stays NaN.
        closing = is_spare * at(lanes.weights, t - 1) + 0 * entering
        entering = jnp.where(at(lanes.is_first, t), closing, entering) / message[:, -1:]
        return entering, gradient, pairs

    start = jnp.zeros_like(odds[0]), gradient, (jnp.zeros_like(kernel),) * 2
    _, gradient, (pairs, _) = control.fori_loop(0, time, backward, start)
    losses = lanes.weights[:-1] * jnp.log(messages[1:, :, -1])
    return [odds, messages, gradient], losses, pairs * kernel
