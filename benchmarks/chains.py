"""CRF losses with their gradients, Viterbi and spans, against pytorch-crf and a textbook scan."""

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

_TEXTBOOK_TARGETS = {(32, 128, 9): 2, (64, 128, 32): 7, (32, 128, 128): 12}


def inputs(shape: tuple[int, int, int]) -> tuple[tuple, np.ndarray, np.ndarray]:
    """Emissions, transitions, start and end; a mask of lengths from half to full; tags."""
    batch, time, tags = shape
    rng = np.random.default_rng(0)
    shapes = shape, (tags, tags), (tags,), (tags,)
    scores = tuple(rng.normal(size=size).astype(np.float32) for size in shapes)
    mask = np.arange(time) < rng.integers(time // 2, time + 1, (batch, 1))
    return scores, mask, rng.integers(tags, size=(batch, time))


def summed_loss(scores: tuple, mask: Any, tags: Any) -> Any:
    return -crf.log_prob(crf.Chain(*scores, mask=mask), tags).sum()


def _textbook_loss(scores: tuple, mask: Any, tags: Any) -> Any:
    emissions, transitions, start, end = scores

    def step(alpha: Any, here: tuple) -> tuple:
        emission, is_used = here
        moved = jax.nn.logsumexp(alpha[:, :, None] + transitions, 1) + emission
        return jnp.where(is_used[:, None], moved, alpha), None

    alpha, _ = lax.scan(step, start + emissions[:, 0], (emissions.swapaxes(0, 1)[1:], mask.T[1:]))
    gold = (jnp.take_along_axis(emissions, tags[..., None], -1)[..., 0] * mask).sum()
    gold += (transitions[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum()
    gold += start[tags[:, 0]].sum() + end[tags[jnp.arange(len(tags)), mask.sum(1) - 1]].sum()
    return jax.nn.logsumexp(alpha + end, 1).sum() - gold


def _pytorch_crf(
    scores: tuple, mask: np.ndarray, tags: np.ndarray
) -> tuple[Callable, Callable] | None:
    """Its loss with gradient, and its decoding."""
    torch, torchcrf = (
        harness.import_peer("torch", "torch"),
        harness.import_peer("torchcrf", "pytorch-crf"),
    )
    if torchcrf is None:
        return None
    device = "cuda" if harness.is_gpu() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        harness.missing.add("torch with CUDA")
        return None
    model = torchcrf.CRF(len(scores[1]), batch_first=True).to(device)
    emissions, *rest = (torch.tensor(values, device=device) for values in scores)
    names = "transitions", "start_transitions", "end_transitions"
    model.load_state_dict(dict(zip(names, rest, strict=True)))
    used, gold = torch.tensor(mask, device=device), torch.tensor(tags, device=device)
    emissions.requires_grad_()

    def loss() -> float:
        value = -model(emissions, gold, used)
        torch.autograd.grad(value, [emissions, *model.parameters()])
        return value.item()

    return loss, torch.no_grad()(lambda: model.decode(emissions, used))


def loss_and_gradient(shape: tuple[int, int, int], *, bio: bool = False) -> list[Row]:
    scores, mask, tags = inputs(shape)
    peer = None if bio else _pytorch_crf(scores, mask, tags)
    ours = jax.jit(jax.value_and_grad(summed_loss))
    free = jax.device_put((scores, mask, tags))
    if bio:
        # Tag 0 is O; odd tags begin a chunk and the even tag after each continues it.
        previous, following = np.indices(scores[1].shape)
        is_inside = (following > 0) & (following % 2 == 0)
        scores[1][is_inside & (previous != following) & (previous != following - 1)] = -np.inf
        scores[2][is_inside[0]] = -np.inf
        tags = np.where(tags % 2 == 0, 0, tags)
        free = jax.device_put((inputs(shape)[0], mask, tags))
    args = jax.device_put((scores, mask, tags))
    cold, (value, gradient) = harness.first_call(lambda: ours(*args))

    with jax.enable_x64():
        # exp(-1e4) is zero in float64, and unlike -inf leaves the textbook's gradient finite.
        wide = tuple(np.maximum(part.astype(np.float64), -1e4) for part in scores)
        right_value, right = jax.device_get(
            jax.jit(jax.value_and_grad(_textbook_loss))(wide, mask, tags)
        )
    pairs = zip(jax.device_get(gradient), right, strict=True)
    error = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
    harness.require(error < 1e-4 and np.isclose(value, right_value, rtol=1e-5), "wrong CRF loss")

    if bio:
        peers = [Peer("jlogit without constraints", lambda: ours(*free))]
    else:
        textbook = jax.jit(jax.value_and_grad(_textbook_loss))
        target = 3 if harness.is_gpu() else _TEXTBOOK_TARGETS[shape]
        peers = [Peer("textbook scan", lambda: textbook(*args), target)]
    if peer:
        harness.require(np.isclose(peer[0](), right_value, rtol=1e-4), "pytorch-crf disagrees")
        peers.insert(0, Peer("pytorch-crf", peer[0], 100 if harness.is_gpu() else 12))
    return harness.compare(
        f"CRF loss and gradient {shape}{', BIO' if bio else ''}",
        lambda: ours(*args),
        peers,
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, *args),
        accuracy=f"gradient {error:.0e} from float64",
    )


def viterbi(shape: tuple[int, int, int]) -> list[Row]:
    scores, mask, tags = inputs(shape)
    chain = jax.device_put(crf.Chain(*scores, mask=mask))
    cold, (decoded, _) = harness.first_call(lambda: crf.viterbi(chain))
    peer, accuracy = _pytorch_crf(scores, mask, tags), "not compared"
    if peer:
        agreement = np.mean(np.asarray(decoded)[mask] == np.concatenate(peer[1]()))
        harness.require(agreement > 0.999, "pytorch-crf decodes other paths")
        accuracy = f"{agreement:.2%} of tags agree"
    return harness.compare(
        f"Viterbi {shape}",
        lambda: crf.viterbi(chain),
        [Peer("pytorch-crf", peer[1], 80 if harness.is_gpu() else 13)] if peer else [],
        cold_seconds=cold,
        memory=harness.temporary_bytes(crf.viterbi, chain),
        accuracy=accuracy,
    )


def compile_time(shape: tuple[int, int, int]) -> list[Row]:
    args = jax.device_put(inputs(shape))

    def compiling(loss: Callable) -> None:
        jax.clear_caches()
        jax.jit(jax.value_and_grad(loss)).lower(*args).compile()

    return harness.compare(
        f"compiling the CRF loss and gradient {shape}",
        partial(compiling, summed_loss),
        [Peer("textbook scan", partial(compiling, _textbook_loss), 0.5)],
        cold_seconds=0,
        memory=None,
        accuracy="not compared",
    )


def _packed(scores: tuple, mask: Any) -> crf.Chain:
    """Sequences of 24 positions."""
    return crf.Chain(*scores, mask=mask, resets=mask & (jnp.arange(mask.shape[1]) % 24 == 0))


# Each is a loss of scores, a mask and tags, with its target against the plain unpacked loss.
_LOSSES: dict[str, tuple[Callable, float | None]] = {
    "packed": (lambda s, m, y: -crf.log_prob(_packed(s, m), y), 0.7),
    "packed, by sequence": (lambda s, m, y: -crf.sequence_log_probs(_packed(s, m), y), None),
    "weighted": (lambda s, m, y: crf.weighted_loss(_packed(s, m), y, token_weights=m), None),
    "softmax margin": (lambda s, m, y: crf.softmax_margin_loss(_packed(s, m), y, costs=0), None),
}


def other_loss(name: str, shape: tuple[int, int, int]) -> list[Row]:
    (loss, target), args = _LOSSES[name], jax.device_put(inputs(shape))
    ours = jax.jit(jax.value_and_grad(lambda *given: loss(*given).sum()))
    plain = jax.jit(jax.value_and_grad(summed_loss))
    cold, (value, _) = harness.first_call(lambda: ours(*args))
    (emissions, *shared), mask, tags = args
    parts = (slice(first, first + 24) for first in range(0, shape[1], 24))
    apart = sum(summed_loss((emissions[:, p], *shared), mask[:, p], tags[:, p]) for p in parts)
    error = abs(float(value / apart) - 1)
    harness.require(error < 1e-5, "the packed loss differs from that of its sequences")
    return harness.compare(
        f"CRF loss and gradient {shape}, {name}",
        lambda: ours(*args),
        [Peer("jlogit, plain and unpacked", lambda: plain(*args), target)],
        cold_seconds=cold,
        memory=harness.temporary_bytes(ours, *args),
        accuracy=f"loss {error:.0e} from the sequences apart",
    )


def confidence(shape: tuple[int, int, int]) -> list[Row]:
    scores, mask, tags = jax.device_put(inputs(shape))
    chain, starts = crf.Chain(*scores, mask=mask), np.arange(shape[1] - 3)
    calls = {
        "log_marginals": partial(crf.log_marginals, chain),
        f"{len(starts)} spans a row": partial(crf.span_log_prob, chain, tags, starts, starts + 4),
    }
    colds, (log_probs, spans) = zip(*map(harness.first_call, calls.values()), strict=True)
    first = (np.arange(shape[1])[:, None] >= 4) | jax.nn.one_hot(tags, shape[2], dtype=bool)
    errors = (
        jnp.abs(jnp.exp(log_probs) - crf.marginals(chain)).max(),
        jnp.abs(spans[:, 0] - crf.partial_log_prob(chain, first)).max(),
    )
    harness.require(max(errors) < 1e-4, "wrong log-marginals or spans")
    peers = [Peer("jlogit's marginals", partial(crf.marginals, chain))]
    return [
        row
        for (name, call), cold, error in zip(calls.items(), colds, errors, strict=True)
        for row in harness.compare(
            f"CRF {name} {shape}",
            call,
            peers,
            cold_seconds=cold,
            memory=None,
            accuracy=f"{error:.0e} from the fast pass",
        )
    ]


def parallel(shape: tuple[int, int, int]) -> list[Row]:
    scores, mask, tags = jax.device_put(inputs(shape))

    @partial(jax.jit, static_argnums=1)
    @jax.value_and_grad
    def loss(scores: tuple, parallel: bool) -> Any:
        return -crf.log_prob(crf.Chain(*scores, mask=mask, parallel=parallel), tags).sum()

    cold, (_, gradient) = harness.first_call(lambda: loss(scores, True))
    error = jnp.abs(gradient[0] - loss(scores, False)[1][0]).max()
    harness.require(error < 1e-5, "the parallel scan disagrees")
    return harness.compare(
        f"CRF loss and gradient {shape}, parallel in time",
        lambda: loss(scores, True),
        [Peer("jlogit in sequence", lambda: loss(scores, False))],
        cold_seconds=cold,
        memory=harness.temporary_bytes(lambda given: loss(given, True), scores),
        accuracy=f"marginals {error:.0e} from the sequential ones",
    )


CASES = [
    *(partial(loss_and_gradient, shape) for shape in _TEXTBOOK_TARGETS),
    partial(loss_and_gradient, (32, 128, 9), bio=True),
    *(partial(viterbi, shape) for shape in _TEXTBOOK_TARGETS),
    *(partial(other_loss, name, (32, 128, 9)) for name in _LOSSES),
    partial(other_loss, "packed", (64, 128, 32)),
    partial(confidence, (32, 128, 9)),
    partial(compile_time, (32, 128, 9)),
]
