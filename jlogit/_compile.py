"""Shortening the wait for a first result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# JAX 0.10 has two code generators for a CPU. The older one takes half the time over the many
# small kernels of a solver, and they run as fast. JAX 0.11 has dropped it.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a large program. Only an outermost `jit` may choose how it is compiled."""
    nested = jax.jit(function, **options)
    if _QUICK is None:
        return nested
    outermost = jax.jit(function, compiler_options=_QUICK, **options)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (outermost if get_opaque_trace_state() == _UNTRACED else nested)(*args, **kwargs)

    return run
