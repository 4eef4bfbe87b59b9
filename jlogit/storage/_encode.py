"""From an object to a JSON structure and named tensors. docs/saving.md lists the nodes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jlogit._core.status import Status
from jlogit.likelihoods import Likelihood
from jlogit.links import Link
from jlogit.storage._names import LINKS, RECORDS, name_of

_DTYPES = {
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
# Ten times the depth of any model, and well within Python's stack for saving and for loading.
_MAX_DEPTH = 100
_LINK_NAMES = {link: name for name, link in LINKS.items()}


class Encoder:
    """Collects in `tensors` the arrays of what it encodes, each named by its place."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._custom_names = {id(value): name for name, value in custom.items()}
        # Equal likelihoods share compiled programs, so a result may hold one for the other.
        self._likelihoods = {name: v for name, v in custom.items() if isinstance(v, Likelihood)}
        # The places of the objects that enclose the current one, by their identity.
        self._enclosing: dict[int, str] = {}

    def encode(self, value: Any, place: str) -> Any:
        if id(value) in self._enclosing:
            raise ValueError(
                f"cannot save {place}: it is {self._enclosing[id(value)]}, which encloses it. "
                "A file cannot hold a cycle, so remove that reference."
            )
        if len(self._enclosing) > _MAX_DEPTH:
            raise ValueError(
                f"cannot save {place[:60]}...: it is nested past the limit of {_MAX_DEPTH} levels. "
                "Put its parts in one flat list or dict."
            )
        self._enclosing[id(value)] = place
        node = self._node(value, place)
        del self._enclosing[id(value)]
        return node

    def _node(self, value: Any, place: str) -> Any:
        # Types are matched exactly, since a subclass would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, int, str, np.str_):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is Status:
            return {"status": int(value)}
        if kind in (tuple, list):
            items = [self.encode(item, f"{place}[{i}]") for i, item in enumerate(value)]
            return items if kind is tuple else {"list": items}
        if kind is dict:
            return {"dict": [self._entry(key, item, place) for key, item in value.items()]}
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._array(value, place)
        if kind is Link and value in _LINK_NAMES:
            return {"link": _LINK_NAMES[value]}
        if name_of(kind) in RECORDS:
            return {"record": name_of(kind), "fields": self._fields(value, place)}
        if id(value) in self._custom_names:
            return {"custom": self._custom_names[id(value)]}
        for name, likelihood in self._likelihoods.items():
            if type(likelihood) is kind and likelihood == value:
                return {"custom": name}
        if id(kind) in self._custom_names and dataclasses.is_dataclass(kind):
            return {"custom": self._custom_names[id(kind)], "fields": self._fields(value, place)}
        raise ValueError(f"cannot save {place}: {_why_not(value)}")

    def _entry(self, key: Any, item: Any, place: str) -> list[Any]:
        if not isinstance(key, str | int):
            raise ValueError(f"cannot save {place}: its key {key!r} is not a string or an int.")
        return [self.encode(key, place), self.encode(item, f"{place}[{key!r}]")]

    def _fields(self, value: Any, place: str) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {name: self.encode(getattr(value, name), f"{place}.{name}") for name in names}

    def _array(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, Tracer):
            raise ValueError(f"cannot save {place}: it is traced; save outside jit, vmap and grad.")
        if np.ma.is_masked(value):
            raise ValueError(f"cannot save {place}: it has masked entries; fill them first.")
        if not isinstance(value, jax.Array):
            node = {"numpy" if isinstance(value, np.ndarray) else "scalar": place}
        elif jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            node = {"key": place, "impl": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        else:
            node = {"jax": place, "weak": value.weak_type and value.ndim == 0}
        if value.dtype.name not in _DTYPES:
            raise ValueError(
                f"cannot save {place}: its dtype is {value.dtype}. Arrays must hold real numbers; "
                "give strings as a list."
            )
        # safetensors copies an array's memory as it lies, whatever its strides.
        self.tensors[place] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return node


def _why_not(value: Any) -> str:
    name, is_ours = type(value).__name__, type(value).__module__.startswith("jlogit.")
    if isinstance(value, Link):
        return (
            f"the link {value.name!r} holds code, which is never stored. Pass "
            f"custom={{{value.name!r}: link}} to save and to load."
        )
    if dataclasses.is_dataclass(type(value)) and not is_ours:
        return (
            f"{name} is your own class, and code is never stored. Pass custom={{{name!r}: {name}}} "
            "to save and to load."
        )
    if isinstance(value, Likelihood):
        return (
            f"the likelihood {value!r} holds code, which is never stored. Pass "
            f"custom={{{getattr(value, 'name', name)!r}: likelihood}} to save and to load."
        )
    if hasattr(value, "get_params"):
        return f"{name} is an estimator; save the fitted model that it holds, or use pickle."
    return (
        f"it is a {name}. A file holds jlogit's models, results and learners, dense arrays, keys, "
        "numbers and strings, in plain tuples, lists and dicts."
    )
