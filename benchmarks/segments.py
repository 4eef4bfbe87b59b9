"""A semi-Markov chain's loss with its gradient, against a textbook scan and torch-struct."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import harness
from benchmarks.harness import Peer, Row
from jlogit import crf

# Shapes are (batch, time, longest, tags).
_TARGETS = {(16, 512, 16, 20): 5}
# torch-struct multiplies matrices of side longest x tags, by broadcasting: 500 GB at that shape.
_SMALL = 8, 64, 4, 8
# Unlike -inf, this leaves the textbook's gradient finite.
_IMPOSSIBLE = -1e9


def _inputs(shape: tuple[int, int, int, int]) -> tuple[tuple, crf.Segmentation, np.ndarray]:
    """Scores and transitions; gold segments; their lengths where they begin, and zero elsewhere."""
    batch, time, longest, count = shape
    rng = np.random.default_rng(0)
    scores = tuple(rng.normal(size=size).astype(np.float32) for size in (shape, (count, count)))
    sizes = np.zeros((batch, time), np.int32)
    for row in sizes:
        stops = np.unique(rng.integers(1, longest + 1, time).cumsum().clip(max=time))
        row[np.append(0, stops[:-1])] = np.diff(stops, prepend=0)
    tags = np.take_along_axis(rng.integers(count, size=sizes.shape), (sizes > 0).cumsum(1) - 1, 1)
    return scores, crf.Segmentation(tags, sizes > 0), sizes


def _loss(scores: tuple, gold: crf.Segmentation) -> Any:
    return -crf.log_prob(crf.Segments(*scores), gold).sum()


def _gold_score(scores: tuple, tags: Any, sizes: Any) -> Any:
    """It takes JAX arrays or PyTorch tensors."""
    rows, positions = np.indices(tags.shape)
    own = scores[0][rows, positions, sizes - 1, tags] * (sizes > 0)
    return own.sum() + (scores[1][tags[:, :-1], tags[:, 1:]] * (sizes[:, 1:] > 0)).sum()


def _textbook_loss(scores: tuple, tags: Any, sizes: Any) -> Any:
    """Each step sums over a table of lengths x tags x tags. Going backward needs no gather."""
    segments, transitions = scores

    def step(window: Any, here: tuple) -> tuple:
        position, own = here
        table = (own + window)[:, :, None, :] + jnp.where(position > 0, transitions, 0)
        beta = jax.nn.logsumexp(table, (1, 3))
        return jnp.concatenate([beta[:, None], window[:, :-1]], 1), None

    window = jnp.full_like(segments[:, 0], _IMPOSSIBLE).at[:, 0].set(0)
    steps = jnp.arange(tags.shape[1]), segments.swapaxes(0, 1)
    window, _ = lax.scan(step, window, steps, reverse=True)
    return window[:, 0, 0].sum() - _gold_score(scores, tags, sizes)


def _torch_struct(scores: tuple, tags: Any, sizes: np.ndarray) -> Callable[[], float] | None:
    torch = harness.import_peer("torch", "torch")
    peer = harness.import_peer("torch_struct", "torch-struct")
    if peer is None:
        return None
    device = "cuda" if harness.is_gpu() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        harness.missing.add("torch with CUDA")
        return None
    given = tuple(torch.tensor(part, device=device, requires_grad=True) for part in scores)
    gold = [torch.tensor(part, device=device) for part in (tags, sizes)]
    is_later = (torch.arange(tags.shape[1], device=device) > 0)[:, None, None, None]

    def loss() -> float:
        # It wants [start, length, tag, previous tag], and sums over a tag before the first.
        edges = given[0][..., None] + torch.where(is_later, given[1].T, -math.log(len(given[1])))
        edges = torch.nn.functional.pad(edges, (0, 0, 0, 0, 1, 0))
        value = peer.SemiMarkov().sum(edges).sum() - _gold_score(given, *gold)
        torch.autograd.grad(value, given)
        return value.item()

    return loss


def loss_and_gradient(shape: tuple[int, int, int, int]) -> list[Row]:
    scores, gold, sizes = _inputs(shape)
    ours, textbook = (jax.jit(jax.value_and_grad(loss)) for loss in (_loss, _textbook_loss))
    args, its_args = jax.device_put(((scores, gold), (scores, gold.tags, sizes)))
    cold, (value, gradient) = harness.first_call(lambda: ours(*args))

    with jax.enable_x64():
        wide = tuple(part.astype(np.float64) for part in scores)
        right_value, right = jax.device_get(textbook(wide, gold.tags, sizes))
    pairs = zip(jax.device_get(gradient), right, strict=True)
    error = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
    harness.require(error < 1e-5 and np.isclose(value, right_value, rtol=1e-6), "wrong loss")

    peers = [Peer("textbook scan", lambda: textbook(*its_args), _TARGETS.get(shape))]
    if shape == _SMALL and (peer := _torch_struct(scores, gold.tags, sizes)):
        harness.require(np.isclose(peer(), right_value, rtol=1e-4), "torch-struct disagrees")
        peers.insert(0, Peer("torch-struct", peer))
    return harness.compare(
        f"Segments loss and gradient {shape}",
        lambda: ours(*args),
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, *args),
        accuracy=f"gradient {error:.0e} from float64",
    )


CASES = [partial(loss_and_gradient, shape) for shape in (*_TARGETS, _SMALL)]
