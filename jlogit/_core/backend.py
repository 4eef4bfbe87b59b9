"""The two array back ends: JAX, and NumPy in float64 for work that stays on the host.

Likelihoods, dense matrices and solvers are written against `xp`, the functions here and the loops
in `control`, so one algorithm serves both. Such code never writes ``a += b``, which in NumPy
would change an array that something else may hold.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import jax.numpy as jnp
import jax.scipy
import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.
from jax import Array, lax

T = TypeVar("T")
# A NumPy array in code that hands it to functions written against `xp`, which are typed for JAX.
HostArray = Any

# Loading `scipy.linalg` takes as long as thousands of NumPy's general solves of this size.
_SMALL_FACTOR = 100

_is_host = ContextVar("is_host", default=False)
is_host = _is_host.get


@contextlib.contextmanager
def _using(*, host: bool) -> Iterator[None]:
    token = _is_host.set(host)
    try:
        yield
    finally:
        _is_host.reset(token)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Compute with NumPy. As in JAX, an overflow or a NaN is a value and not a warning."""
    with _using(host=True), np.errstate(all="ignore"):
        yield


def on_jax() -> contextlib.AbstractContextManager[None]:
    return _using(host=False)


class _Namespace:
    """Whichever of two modules belongs to the current back end."""

    def __init__(self, host: str, device: ModuleType) -> None:
        self._host, self._device = host, device

    def __getattr__(self, name: str) -> Any:
        if not is_host():
            return getattr(self._device, name)
        return getattr(getattr(scipy, self._host) if self._host else np, name)


if TYPE_CHECKING:
    import jax.numpy as xp
    from jax.scipy import special
else:
    xp, special = _Namespace("", jnp), _Namespace("special", jax.scipy.special)

__all__ = ["special", "xp"]


def stop_gradient(tree: T) -> T:
    return tree if is_host() else lax.stop_gradient(tree)


def barrier(tree: T) -> T:
    """`tree`, which XLA must compute as written and not merge into what follows."""
    return tree if is_host() else lax.optimization_barrier(tree)


def rsqrt(values: Array) -> Array:
    return values**-0.5 if is_host() else lax.rsqrt(values)


def softmax(scores: Array) -> Array:
    """Along the first axis."""
    if not is_host():
        return jax.nn.softmax(scores, axis=0)
    odds = xp.exp(scores - scores.max(0))
    return odds / odds.sum(0)


def cholesky(matrix: Array) -> Array:
    """The lower factor, read from the lower triangle; NaN unless that is positive definite."""
    if not is_host():
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    try:
        return xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return xp.full_like(matrix, np.nan)


def cho_solve(lower: Array, values: Array) -> Array:
    if is_host() and len(lower) <= _SMALL_FACTOR:
        return xp.linalg.solve(lower.T, solve_lower(lower, values))
    linalg: Any = scipy.linalg if is_host() else jax.scipy.linalg
    return linalg.cho_solve((lower, True), values, check_finite=False)


def solve_lower(lower: Array, values: Array) -> Array:
    if is_host() and len(lower) <= _SMALL_FACTOR:
        # Reversed, the matrix is upper triangular, so elimination is plain back substitution.
        return xp.linalg.solve(lower[::-1, ::-1], values[::-1])[::-1]
    linalg: Any = scipy.linalg if is_host() else jax.scipy.linalg
    return linalg.solve_triangular(lower, values, lower=True, check_finite=False)
