"""Timing: warm, blocking on results, with the contenders taking turns."""

import dataclasses
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

_ROUNDS = 7
_TURN_SECONDS = 0.25


@dataclasses.dataclass
class Peer:
    """A contender. `target` is the least ratio of its time to jlogit's that is acceptable."""

    name: str
    call: Callable[[], Any]
    target: float | None = None


@dataclasses.dataclass
class Row:
    work: str
    seconds: float
    compile_seconds: float
    temporary_bytes: int | None
    accuracy: str
    peer: str | None = None
    peer_seconds: float | None = None
    ratio: float | None = None
    target: float | None = None


missing: set[str] = set()


def is_gpu() -> bool:
    return jax.default_backend() == "gpu"


def import_peer(module: str, package: str) -> Any:
    """The module, or None after noting that `package` is missing."""
    try:
        return importlib.import_module(module)
    except ImportError:
        missing.add(package)
        return None


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - started, result


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def temporary_bytes(function: Callable[..., Any], *args: Any) -> int | None:
    """The scratch memory that XLA reserves for one call, beyond its inputs and outputs."""
    analysis = jax.jit(function).lower(*args).compile().memory_analysis()
    return None if analysis is None else analysis.temp_size_in_bytes


def first_call(call: Callable[[], Any]) -> tuple[float, Any]:
    """The time and result of a call that has to compile."""
    jax.clear_caches()
    return timed(call)


def compare(
    work: str,
    call: Callable[[], Any],
    peers: list[Peer],
    *,
    cold_seconds: float,
    memory: int | None,
    accuracy: str,
) -> list[Row]:
    """Median times over several rounds, so that a slow spell of the machine hits everyone."""
    calls = [call, *(peer.call for peer in peers)]
    times: list[list[float]] = [[] for _ in calls]
    slowest = max(timed(contender)[0] for contender in calls)
    for _ in range(_ROUNDS if slowest < 2 else 3):
        for contender, record in zip(calls, times, strict=True):
            # Let the last contender's worker threads stop spinning.
            time.sleep(0.15)
            turn = [timed(contender)[0]]
            while sum(turn) < _TURN_SECONDS:
                turn.append(timed(contender)[0])
            record.append(statistics.median(turn))
    ours, *theirs = map(statistics.median, times)
    alone = Row(work, ours, max(cold_seconds - ours, 0), memory, accuracy)
    return [
        dataclasses.replace(
            alone, peer=peer.name, peer_seconds=seconds, ratio=seconds / ours, target=peer.target
        )
        for peer, seconds in zip(peers, theirs, strict=True)
    ] or [alone]


def require(condition: Any, message: str) -> None:
    """Speed counts only at equal accuracy, so a wrong result stops the run."""
    if not condition:
        raise AssertionError(message)
