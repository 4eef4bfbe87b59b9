"""`jit`, loops and branches that work whatever the caller's settings are.

Strict rank and dtype promotion are meant for the caller's own code, so ours is traced with JAX's
defaults. Inside `shard_map` a value's type names the mesh axes over which it varies, and a loop
may not change a type. So a loop that starts from constants first marks them as varying.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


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
        return function(*args, **kwargs)

    return jax.jit(default_promotion(run), **options)


def scan(step: Callable[..., Any], start: Any, xs: Any = None, **options: Any) -> tuple[Any, Any]:
    def probe() -> Any:
        return step(start, jax.tree.map(lambda leaf: leaf[0], xs))

    def varying_step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, output = step(carry, x)
        return _vary(carry, axes), output

    axes = _varying_axes((start, xs), probe)
    return lax.scan(varying_step if axes else step, _vary(start, axes), xs, **options)


def while_loop(goes_on: Callable[[T], Any], step: Callable[[T], T], start: T) -> T:
    axes = _varying_axes(start, lambda: (goes_on(start), step(start)))
    return lax.while_loop(goes_on, _varying(step, axes), _vary(start, axes))


def fori_loop(lower: Any, upper: Any, step: Callable[[Any, T], T], start: T) -> T:
    axes = _varying_axes((lower, upper, start), lambda: step(jnp.asarray(lower), start))
    # A bound that is a Python number stays one, or the loop would lose its reverse derivative.
    lower = _vary(lower, axes) if _varying_axes(upper) else lower
    return lax.fori_loop(lower, upper, _varying(step, axes), _vary(start, axes))


def cond(flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    axes = _varying_axes((flag, operands), lambda: (if_true(*operands), if_false(*operands)))
    return lax.cond(flag, _varying(if_true, axes), _varying(if_false, axes), *operands)


def switch(index: Any, branches: list[Callable[[], T]]) -> T:
    axes = _varying_axes(index, lambda: [branch() for branch in branches])
    return lax.switch(index, [_varying(branch, axes) for branch in branches])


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
