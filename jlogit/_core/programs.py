"""A `jax.jit` that lets its least recently used programs go.

JAX keeps every program for as long as its function lives. On a CPU each kernel holds a few memory
maps, and a process that passes Linux's 65,530 of them crashes. So here each shape of the arguments
gets a function of its own, and dropping that frees its traces and programs and nobody else's.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import jax

from jlogit._core.arrays import is_traced

# Costs are in memory maps, estimated on the high side. The rest of Linux's are left to the caller.
BUDGET = 30_000
_MAPS_PER_PROGRAM, _EQUATIONS_PER_MAP = 20, 3
# A trace holds no maps, but this keeps its memory bounded too.
_TRACE_COST = 10


class _Entry:
    """One function's programs for one shape. They differ in dtypes, static values or devices."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        @functools.wraps(function)
        def own(*args: Any, **kwargs: Any) -> Any:
            if entry := _running.get():
                entry.num_new_traces += 1
            return function(*args, **kwargs)

        self.jitted = jax.jit(own, **options)
        self.cost = self.last_use = self.num_new_traces = self.num_new_programs = 0


_entries: dict[Hashable, _Entry] = {}
_running: ContextVar[_Entry | None] = ContextVar("running", default=None)
_clock, _lock = itertools.count(), threading.RLock()


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        key = (call, structure, *[getattr(leaf, "shape", ()) for leaf in leaves])
        entry = _entries.get(key) or _added(key, _Entry(function, options))
        entry.last_use, outer = next(_clock), _running.set(entry)
        try:
            return entry.jitted(*args, **kwargs)
        finally:
            _running.reset(outer)
            if entry.num_new_traces or entry.num_new_programs:
                _charge(entry, args, kwargs)

    return call


def _added(key: Hashable, entry: _Entry) -> _Entry:
    with _lock:
        _listen()
        return _entries.setdefault(key, entry)


@functools.cache
def _listen() -> None:
    """Count compilations as they happen, since an eager `vmap` makes them without a new trace."""

    def count(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration") and (entry := _running.get()):
            entry.num_new_programs += 1

    jax.monitoring.register_event_duration_secs_listener(count)


def _charge(entry: _Entry, args: tuple, kwargs: dict[str, Any]) -> None:
    """Add what `entry` has just made to its cost, and drop the oldest until all fit the budget."""
    cost, has_compiled = _TRACE_COST * entry.num_new_traces, entry.num_new_programs
    entry.num_new_traces = entry.num_new_programs = 0
    if has_compiled:
        size = _num_equations(entry.jitted.trace(*args, **kwargs).jaxpr)
        # An eager gradient compiles its backward pass after this call has returned.
        maps = (_MAPS_PER_PROGRAM + size // _EQUATIONS_PER_MAP) * (1 + is_traced(args, kwargs))
        cost += min(maps, BUDGET // 2)
    with _lock:
        entry.cost += cost
        while sum(kept.cost for kept in _entries.values()) > BUDGET:
            del _entries[min(_entries.items(), key=lambda item: item[1].last_use)[0]]


def _num_equations(part: Any) -> int:
    """In a jaxpr, with those of its loops, branches and calls."""
    if isinstance(part, tuple):
        return sum(map(_num_equations, part))
    return sum(1 + _num_equations((*eqn.params.values(),)) for eqn in getattr(part, "eqns", ()))
