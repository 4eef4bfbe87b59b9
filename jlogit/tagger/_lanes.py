"""The loss of labelled sentences that lie end to end in lanes, and its gradient.

Lanes leave almost no padding, whatever the lengths. The passes multiply odds relative to the true
path, so the normalisers' logarithms add up to the loss itself, and they overwrite their buffers,
because fresh memory costs a CPU more than this arithmetic does. The price is a limited range:
where that is exceeded the loss is not finite, and the caller turns to `jlogit.crf`.
"""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._arrays import matmul, record

_SHORTEST = 128
# What a position is to its sentence, as bits.
FIRST, LAST, PADDING = 1, 2, 7


@record
class Lanes:
    """Padding is a sentence of one token with weight zero.

    Attributes:
        tags: The true labels.
        roles: `FIRST`, `LAST`, both, neither, or `PADDING`.
        weights: The sentence's weight.
        gates: For each role, 1 for the labels that it permits and 0 for the others.
    """

    tags: Int[Array, "time lanes"]
    roles: Int[Array, "time lanes"]
    weights: Float[Array, "time lanes"]
    gates: Float[Array, "8 labels"]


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

    def placed(values: np.ndarray, padding: int) -> np.ndarray:
        grid = np.full(shape[:2], padding, values.dtype)
        grid.ravel()[places] = values
        return grid

    roles = (FIRST * is_first + LAST * np.roll(is_first, -1)).astype(np.int32)
    gates = np.zeros((PADDING + 1, shape[2]), weights.dtype)
    gates[:, : len(may_start)] = 1
    gates[[FIRST, FIRST | LAST], : len(may_start)] *= may_start
    gates[[LAST, FIRST | LAST], : len(may_end)] *= may_end
    parts = placed(tags.astype(np.int32), 0), placed(roles, PADDING), placed(weights, 0), gates
    return Lanes(*jax.device_put(parts))


def loss_and_gradient(
    lanes: Lanes,
    scores: Float[Array, "time lanes labels"],
    transitions: Float[Array, "labels labels"],
) -> tuple[Array, Array, Array, tuple[Array, Array]]:
    """Each lane's loss, its gradient in the scores, the expected transitions, and used buffers."""
    info = jnp.finfo(scores.dtype)
    kernel = jnp.exp(transitions)
    is_first = lanes.roles & FIRST > 0
    steps = jnp.where(is_first, 0, transitions[jnp.roll(lanes.tags, 1, 0), lanes.tags])
    true = jnp.take_along_axis(scores, lanes.tags[..., None], -1, mode="promise_in_bounds")
    odds = jnp.exp(scores - (true + steps[..., None])) * lanes.gates[lanes.roles]

    def forward(message: Array, here: tuple) -> tuple:
        # message'[j] = odds[j] * sum_i message[i] kernel[i, j] / total
        odds, role = here
        message = odds * jnp.where(role & FIRST, 1, matmul(message, kernel))
        total = message.sum(-1, keepdims=True)
        message *= 1 / total
        return message, (message, total)

    ones, roles = jnp.ones_like(odds[0]), lanes.roles[..., None]
    _, (messages, totals) = lax.scan(forward, ones, (odds, roles))

    def backward(carry: tuple, here: tuple) -> tuple:
        # future[i] = sum_j kernel[i, j] odds'[j] future'[j] / total'
        (entering, pairs, largest), (odds, message, total, role, tag, weight) = carry, here
        future = jnp.where(role & LAST, 1, matmul(entering, kernel.T))
        pairs += matmul((weight * message).T, entering)
        gradient = weight * (message * future - (tag == jnp.arange(len(kernel))))
        entering = jnp.where(role & FIRST, 0, (odds + info.tiny) * future * (1 / total))
        return (entering, pairs, jnp.maximum(largest, future)), gradient

    start = jnp.zeros_like(ones), jnp.zeros_like(kernel), ones
    given = odds, messages, totals, roles, lanes.tags[..., None], lanes.weights[..., None]
    (_, pairs, largest), gradient = lax.scan(backward, start, given, reverse=True)
    # What underflow drops from a message matters only if that label's future is enormous.
    is_safe = largest.sum(-1) < float(info.tiny) ** -0.5
    losses = (lanes.weights * jnp.log(totals[..., 0])).sum(0)
    return jnp.where(is_safe, losses, jnp.inf), gradient, pairs * kernel, (odds, messages)
