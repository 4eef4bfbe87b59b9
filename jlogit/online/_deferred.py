"""Records whose arrays stay on the host until someone reads them.

Making one JAX array takes longer than filtering a row in NumPy. A loop that only passes its state
on to the next `update` need never make any.
"""

from typing import TYPE_CHECKING, Any, TypeVar

import jax

T = TypeVar("T")


class Deferrable:
    """A record that `deferred` can make."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            held = self.__dict__
            if name not in held.get("_on_host", ()):
                return object.__getattribute__(self, name)
            # The first reader may be inside a trace, or outside a scope of 64 bits.
            with jax.ensure_compile_time_eval(), jax.enable_x64():
                return held.setdefault(name, jax.device_put(held["_on_host"][name]))


def deferred(cls: type[T], on_host: dict[str, Any], **fields: Any) -> T:
    """A record of `fields`, and of those `on_host`, which become JAX arrays when they are read."""
    value = object.__new__(cls)
    value.__dict__.update(fields, _on_host=on_host)
    return value


def held_on_host(value: Deferrable) -> dict[str, Any] | None:
    return value.__dict__.get("_on_host")
