"""Derivative rules that JAX's own would get wrong, and that the host can use too."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jlogit._core.backend import is_host

T = TypeVar("T")
Entrywise = Callable[[Array], Array]


class _CustomJVP(jax.custom_jvp):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fun(*args, **kwargs) if is_host() else super().__call__(*args, **kwargs)


def custom_jvp_except(*fixed: int) -> Callable[[Callable[..., T]], "jax.custom_jvp[T]"]:
    """`jax.custom_jvp` with arguments that have no derivative. The host calls the bare function."""
    return lambda function: cast(Any, _CustomJVP(function, nondiff_argnums=fixed))


class Formulas:
    """An entrywise function, differentiated by the given formulas for the orders they cover."""

    def __init__(self, value: Entrywise, first: Entrywise, *higher: Entrywise) -> None:
        self.first = Formulas(first, *higher) if higher else first
        self._value = _CustomJVP(value)
        self._value.defjvp(lambda s, ds: (self(*s), self.first(*s) * ds[0]))

    def __call__(self, values: Array) -> Array:
        return self._value(values)


def derivative(function: Entrywise, order: int = 1) -> Entrywise:
    """The derivative of a function that acts on each entry separately."""
    if order == 0:
        return function
    if isinstance(function, Formulas):
        return derivative(function.first, order - 1)
    lower = derivative(function, order - 1)
    return lambda x: jax.jvp(lower, (x,), (jnp.ones_like(x),))[1]


@custom_jvp_except()
def ratio(a: Array, b: Array) -> Array:
    """``a / b``. JAX's own derivative squares `b`, which underflows long before `b` does."""
    return a / b


@ratio.defjvp
def _ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    value = ratio(a, b)
    return value, ratio(da - value * db, b)
