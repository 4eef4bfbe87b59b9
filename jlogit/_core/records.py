"""Records: the frozen dataclasses that are our models, states and results, and are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
def record(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    `register_dataclass` would be shorter, but its structures compare equal whatever their class.
    Then `jit` can take its program for `Bernoulli()` to serve `Poisson()`.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    roles = {f.name: f.metadata.get("role") for f in dataclasses.fields(made) if f.init}
    fixed = [name for name, role in roles.items() if role == "static"]
    children = [name for name, role in roles.items() if role is None]
    keys, names = [jax.tree_util.GetAttrKey(name) for name in children], fixed + children

    def flatten(value: T) -> tuple[list, tuple]:
        # A record pickled before a field was added finds that field's default on the class.
        held = value.__getattribute__
        return list(map(held, children)), tuple(map(held, fixed))

    def flatten_with_keys(value: T) -> tuple[list, tuple]:
        parts, structure = flatten(value)
        return list(zip(keys, parts, strict=True)), structure

    def unflatten(structure: tuple, parts: Iterable) -> T:
        return made(**dict(zip(names, (*structure, *parts), strict=True)))

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return made


def static(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """A field of a `record` that is part of its structure and not a leaf."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"role": "static"})


def annotation() -> Any:
    """A field of a `record` that is neither structure nor leaf. Transformations drop it."""
    return dataclasses.field(default=None, kw_only=True, metadata={"role": "annotation"})
