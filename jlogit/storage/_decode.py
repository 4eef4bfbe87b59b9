"""From a JSON structure and named tensors back to an object. Names are only looked up in tables."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jlogit._core.status import Status
from jlogit.storage._migrations import Fields, migrated
from jlogit.storage._names import LINKS, RECORDS, type_named

_UPGRADE = "which this release does not know; it needs a newer jlogit."


@dataclasses.dataclass(frozen=True)
class Decoder:
    tensors: Mapping[str, np.ndarray]
    version: int
    custom: Mapping[str, Any]
    allow_rounding: bool

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return tuple(map(self.decode, node))
            case {"float": text}:
                return float(text)
            case {"status": code}:
                return Status(code)
            case {"list": items}:
                return list(map(self.decode, items))
            case {"dict": entries}:
                return {self.decode(key): self.decode(item) for key, item in entries}
            case {"numpy": place}:
                return self.tensors[place]
            case {"scalar": place}:
                return self.tensors[place][()]
            case {"jax": place, "weak": is_weak}:
                return self._array(place, is_weak)
            case {"key": place, "impl": impl}:
                return jax.random.wrap_key_data(jnp.asarray(self.tensors[place]), impl=impl)
            case {"link": name}:
                return LINKS[_known("link", name, LINKS)]
            case {"record": name, "fields": dict(fields)}:
                cls = type_named(_known("type", name, RECORDS))
                values = migrated(name, self.version, self._fields(fields))
                return _built(name, cls, values, _UPGRADE)
            case {"custom": name, "fields": dict(fields)}:
                cls = self._custom(name, is_class=True)
                return _built(name, cls, self._fields(fields), f"which {cls.__name__} lacks.")
            case {"custom": name}:
                return self._custom(name, is_class=False)
        raise ValueError(f"it holds a value described by {sorted(node)}, {_UPGRADE}")

    def _fields(self, nodes: dict[str, Any]) -> Fields:
        return {field: self.decode(node) for field, node in nodes.items()}

    def _custom(self, name: str, *, is_class: bool) -> Any:
        value = self.custom.get(name)
        if value is None or (is_class and not isinstance(value, type)):
            raise ValueError(
                f"it refers to code by the name {name!r}. Pass custom={{{name!r}: ...}} with the "
                f"{'class' if is_class else 'object'} that was given to save."
            )
        return value

    def _array(self, place: str, is_weak: bool) -> jax.Array:
        stored = self.tensors[place]
        with np.errstate(over="ignore"):
            values = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype), copy=False)
        if values.dtype != stored.dtype:
            self._check_narrowing(place, stored, values)
        # A weak scalar stays weak, so that it promotes, and hits compiled programs, as before.
        if is_weak and values.dtype == jnp.result_type(values.item()):
            return jnp.asarray(values.item())
        return jnp.asarray(values)

    def _check_narrowing(self, place: str, stored: np.ndarray, values: np.ndarray) -> None:
        is_float, remedy = stored.dtype.kind == "f", 'jax.config.update("jax_enable_x64", True)'
        if is_float and not self.allow_rounding:
            raise ValueError(
                f"{place} is float64, which JAX would round to float32. First call {remedy}, or "
                "pass allow_rounding=True."
            )
        if (np.isinf(values) != np.isinf(stored) if is_float else values != stored).any():
            raise ValueError(f"{place} overflows {values.dtype}. First call {remedy}.")


def _built(name: str, cls: type, fields: Fields, why_unknown: str) -> Any:
    if unknown := sorted(fields.keys() - {field.name for field in dataclasses.fields(cls)}):
        raise ValueError(f"its {name} has the field {unknown[0]!r}, {why_unknown}")
    # A field added since the file was written takes its default.
    return cls(**fields)


def _known(kind: str, name: str, names: Collection[str]) -> str:
    if name not in names:
        raise ValueError(f"it holds the {kind} {name!r}, {_UPGRADE}")
    return name
