"""`jit`, loops and branches that work on either back end, whatever the caller's settings are.

Strict rank and dtype promotion are meant for the caller's own code, so ours is traced with JAX's
defaults. Inside `shard_map` a value's type names the mesh axes over which it varies, and a loop
may not change a type. So a loop that starts from constants first marks them as varying.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse import linalg

from jlogit._core import buckets, programs
from jlogit._core.backend import is_host, on_jax, xp

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_LEAST_PADDED = 1024


def default_promotion(function: F) -> F:
    """`function` under JAX's default promotion rules.

    A custom derivative rule needs this, because JAX traces it after `jit` has returned.
    """

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return run  # pyright: ignore[reportReturnType]


def jit(function: Callable[..., Any], **options: Any) -> Any:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        # The gradient of a shared argument is summed over devices where it is marked as varying.
        # That must not be in a branch, which only some of the devices might take.
        if axes := _varying_axes((args, kwargs)):
            args, kwargs = jax.tree.map(
                lambda leaf: _vary(leaf, axes) if isinstance(leaf, Array) else leaf, (args, kwargs)
            )
        with on_jax():
            return function(*args, **kwargs)

    return programs.jit(default_promotion(run), **options)


def jax_only(function: F) -> F:
    """An entrywise function written in JAX, such as a user's, in a form that the host can call."""
    compiled = jit(function)

    def run(*arrays: Any) -> Any:
        if not is_host():
            return function(*arrays)
        arrays = np.broadcast_arrays(*arrays)
        # Rounding the size up spares most compilations.
        shape, size = arrays[0].shape, arrays[0].size
        spare = buckets.bucket(max(size, _LEAST_PADDED)) - size
        with jax.enable_x64():
            values = compiled(*(np.pad(array.ravel(), (0, spare)) for array in arrays))
        return np.asarray(values)[:size].reshape(shape)

    return run  # pyright: ignore[reportReturnType]


def scan(step: Callable[..., Any], start: Any, xs: Any = None, **options: Any) -> tuple[Any, Any]:
    if is_host():
        carry, outputs = start, []
        arrays, structure = jax.tree.flatten(xs)
        order = slice(None, None, -1 if options.get("reverse") else 1)
        for i in range(options.get("length") or len(arrays[0]))[order]:
            carry, output = step(carry, structure.unflatten([array[i] for array in arrays]))
            outputs.append(output)
        return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *outputs[order])

    def probe() -> Any:
        return step(start, jax.tree.map(lambda leaf: leaf[0], xs))

    def varying_step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, output = step(carry, x)
        return _vary(carry, axes), output

    axes = _varying_axes((start, xs), probe)
    return lax.scan(varying_step if axes else step, _vary(start, axes), xs, **options)


def map_over(function: Callable[[Any], T], xs: Any, *, batch_size: int | None = None) -> T:
    """`lax.map`."""
    if is_host():
        return scan(lambda _, x: (None, function(x)), None, xs)[1]
    return lax.map(function, xs, batch_size=batch_size)


def vmap(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.vmap`. On the host `function` gets the mapped axis last, and must broadcast over it."""

    def run(*args: Any) -> T:
        moved = jax.tree.map(lambda leaf: np.ascontiguousarray(np.moveaxis(leaf, 0, -1)), args)
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), function(*moved))

    return run if is_host() else jax.vmap(function)


def while_loop(goes_on: Callable[[T], Any], step: Callable[[T], T], start: T) -> T:
    if is_host():
        while goes_on(start):
            start = step(start)
        return start
    axes = _varying_axes(start, lambda: (goes_on(start), step(start)))
    return lax.while_loop(goes_on, _varying(step, axes), _vary(start, axes))


def fori_loop(lower: Any, upper: Any, step: Callable[[Any, T], T], start: T) -> T:
    if is_host():
        return functools.reduce(lambda carry, i: step(i, carry), np.arange(lower, upper), start)
    axes = _varying_axes((lower, upper, start), lambda: step(jnp.asarray(lower), start))
    # A bound that is a Python number stays one, or the loop would lose its reverse derivative.
    lower = _vary(lower, axes) if _varying_axes(upper) else lower
    return lax.fori_loop(lower, upper, _varying(step, axes), _vary(start, axes))


def cond(flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    if is_host():
        return (if_true if flag else if_false)(*operands)
    axes = _varying_axes((flag, operands), lambda: (if_true(*operands), if_false(*operands)))
    return lax.cond(flag, _varying(if_true, axes), _varying(if_false, axes), *operands)


def switch(index: Any, branches: list[Callable[[], T]]) -> T:
    axes = _varying_axes(index, lambda: [branch() for branch in branches])
    return lax.switch(index, [_varying(branch, axes) for branch in branches])


def cg(multiply: Callable[[T], T], rhs: T, *, tol: float, **options: Any) -> T:
    """JAX's conjugate gradients. From JAX 0.12, its tolerances must vary as `rhs` does."""
    zero: Any = 0 * lax.stop_gradient(jax.tree.leaves(rhs)[0].sum()) if _varying_axes(rhs) else 0.0
    return linalg.cg(multiply, rhs, tol=tol + zero, atol=zero, **options)[0]


def select(flag: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees."""
    return jax.tree.map(lambda a, b: xp.where(flag, a, b), if_true, if_false)


def replace_where(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """``compute()`` if the scalar `flag` holds, else `otherwise`.

    Under `vmap` a plain `lax.cond` runs both branches. This skips `compute` unless some member
    of the batch needs it.
    """
    return cond(anywhere(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise)


def anywhere(flag: Array) -> Array:
    """Whether `flag` holds for any entry, looking across enclosing `vmap`s too."""
    return xp.any(flag) if is_host() else _anywhere(flag)


@jax.custom_batching.custom_vmap
def _anywhere(flag: Array) -> Array:
    return jnp.any(flag)


@_anywhere.def_vmap
def _anywhere_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _anywhere(flag), False


def _varying_axes(tree: Any, probe: Callable[[], Any] | None = None) -> frozenset[str]:
    """The mesh axes over which `tree` varies or, if it is constant, the result of `probe`."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    axes = frozenset().union(*map(_axes_of, jax.tree.leaves(tree)))
    return _varying_axes(jax.eval_shape(probe)) if probe and not axes else axes


def _axes_of(leaf: Any) -> frozenset[str]:
    has_type = isinstance(leaf, Array | jax.ShapeDtypeStruct)
    return jax.typeof(leaf).manual_axis_type.varying if has_type else frozenset()


def _vary(tree: T, axes: frozenset[str]) -> T:
    def mark(leaf: Any) -> Any:
        missing = tuple(axes - _axes_of(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def _varying(function: Callable[..., T], axes: frozenset[str]) -> Callable[..., T]:
    return (lambda *args: _vary(function(*args), axes)) if axes else function
