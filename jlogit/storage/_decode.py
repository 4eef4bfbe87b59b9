"""From a JSON structure and named tensors back to an object. Names are only looked up in tables."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jlogit._core.status import Status
from jlogit.storage._names import LINKS, RECORDS

_UPGRADE = "which this release does not know; it needs a newer jlogit."


@dataclasses.dataclass(frozen=True)
class Decoder:
    tensors: Mapping[str, np.ndarray]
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
                return _known("link", name, LINKS)
            case {"record": name, "fields": dict(fields)}:
                return self._record(name, _known("type", name, RECORDS), fields)
            case {"custom": name, "fields": dict(fields)}:
                return self._record(name, self._custom(name, is_class=True), fields)
            case {"custom": name}:
                return self._custom(name, is_class=False)
        raise ValueError(f"it holds a value described by {sorted(node)}, {_UPGRADE}")

    def _record(self, name: str, cls: type, fields: dict[str, Any]) -> Any:
        unknown = sorted(fields.keys() - {field.name for field in dataclasses.fields(cls)})
        if unknown:
            cause = _UPGRADE if cls in RECORDS.values() else f"which {cls.__name__} lacks."
            raise ValueError(f"its {name} has the field {unknown[0]!r}, {cause}")
        # A field added since the file was written takes its default.
        return cls(**{field: self.decode(node) for field, node in fields.items()})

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


def _known(kind: str, name: str, table: Mapping[str, Any]) -> Any:
    if name not in table:
        raise ValueError(f"it holds the {kind} {name!r}, {_UPGRADE}")
    return table[name]
