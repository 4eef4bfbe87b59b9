"""Records: the frozen dataclasses that are our models, states and results, and are pytrees."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")

# How records are pickled and copied. `jlogit.storage`, which knows their stored names, fills it in.
pickling: dict[str, Callable[..., Any]] = {}


def annotation(*, default: None = None, kw_only: bool = True) -> Any:
    """A field of a `record` that is neither structure nor leaf. Transformations drop it."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"role": "annotation"})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(annotation,))
def record(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    `register_dataclass` would be shorter, but its structures compare equal whatever their class.
    Then `jit` can take its program for `Bernoulli()` to serve `Poisson()`.
    """
    has_own_init = "__init__" in vars(cls) or hasattr(cls, "__post_init__")
    made: Any = dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    roles = {f.name: f.metadata.get("role") for f in dataclasses.fields(made) if f.init}
    fixed = [name for name, role in roles.items() if role == "static"]
    children = [name for name, role in roles.items() if role is None]
    keys, names = [jax.tree_util.GetAttrKey(name) for name in children], fixed + children
    get_children, get_fixed = _getter(children), _getter(fixed)
    annotations = {name: None for name, role in roles.items() if role == "annotation"}

    def flatten(value: T) -> tuple[tuple, tuple]:
        return get_children(value), get_fixed(value)

    def flatten_with_keys(value: T) -> tuple[list, tuple]:
        parts, structure = flatten(value)
        return list(zip(keys, parts, strict=True)), structure

    def unflatten(structure: tuple, parts: Iterable) -> T:
        fields = zip(names, (*structure, *parts), strict=True)
        if has_own_init:
            return made(**dict(fields))
        # A frozen dataclass's `__init__` is slow, which counts in a call of some microseconds.
        value = object.__new__(made)
        value.__dict__.update(fields, **annotations)
        return value

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    if made.__reduce_ex__ is object.__reduce_ex__:
        made.__reduce_ex__ = _reduce
    if not hasattr(made, "__setstate__"):
        made.__setstate__ = _set_state
    return made


def _getter(names: list[str]) -> Callable[[Any], tuple]:
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda value: (getattr(value, names[0]),)) if names else (lambda _: ())


def _reduce(value: Any, protocol: int) -> Any:
    return pickling["reduce"](value, protocol)


def _set_state(value: Any, state: dict[str, Any]) -> None:
    pickling["set_state"](value, state)


def static(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """A field of a `record` that is part of its structure and not a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"role": "static"})
