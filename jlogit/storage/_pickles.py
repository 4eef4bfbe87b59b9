"""Pickles that outlive the layout of the package.

A record is pickled as a call of `restore` with its stored name and the format's version. A pickle
of format 1 instead names the class's module, and hands the fields to ``__setstate__``.
"""

import copyreg
import dataclasses
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax

from jlogit._core import records
from jlogit._core.status import Status
from jlogit.storage import _migrations, _names
from jlogit.storage._migrations import FORMAT_VERSION, MOVED, NEW_ATTRIBUTES, Fields


def install() -> None:
    """Take over the pickling of jlogit's own types. No other type or module is affected."""
    records.pickling.update(reduce=_reduce, set_state=_set_state)
    # These are not records, so they do not ask.
    for name in _names.RECORDS + _names.PICKLED_ONLY:
        if name.startswith("likelihoods.") or name == "Status":
            copyreg.pickle(_names.type_named(name), _reduce)
    # Being last, the finder is asked only for modules that do not exist.
    sys.meta_path.append(_FormerModules())
    for name in MOVED.keys() & sys.modules.keys():
        _lend_moved(sys.modules[name])


def restore(name: str, version: int, fields: Fields, keys: dict[str, str] | None = None) -> Any:
    """The object of a pickle. Pickles name this function and its module, so neither may move.

    The fields in `keys` hold the bits of random keys, and `keys` names their generators.
    """
    if version > FORMAT_VERSION or name not in _names.RECORDS + _names.PICKLED_ONLY:
        raise pickle.UnpicklingError(
            f"this {name} of format version {version} needs a newer jlogit; upgrade it."
        )
    if name == "Status":
        return Status(fields["code"])
    value = object.__new__(_names.type_named(name))
    typed = {k: jax.random.wrap_key_data(fields[k], impl=impl) for k, impl in (keys or {}).items()}
    _fill(value, name, version, fields | typed)
    return value


def estimator_state(cls: type, state: Fields) -> Fields:
    """An estimator's pickled attributes, with any that it has gained since."""
    for base in cls.__mro__:
        if base.__module__.startswith("jlogit."):
            state = NEW_ATTRIBUTES.get(base.__name__, {}) | state
    return state


def _reduce(value: Any, protocol: int = pickle.DEFAULT_PROTOCOL) -> Any:
    name = _names.name_of(type(value))
    if name is None:
        return object.__reduce_ex__(value, protocol)
    if name == "Status":
        return restore, (name, FORMAT_VERSION, {"code": int(value)})
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # A key would name private modules of JAX, and those have moved even between patch releases.
    keys = {k: str(jax.random.key_impl(item)) for k, item in fields.items() if _is_key(item)}
    bits = {k: jax.random.key_data(fields[k]) for k in keys}
    return restore, (name, FORMAT_VERSION, fields | bits, keys)


def _set_state(value: Any, state: Fields) -> None:
    if (name := _names.name_of(type(value))) is None:
        vars(value).update(state)
    else:
        _fill(value, name, 1, state)


def _fill(value: Any, name: str, version: int, fields: Fields) -> None:
    fields = _migrations.migrated(name, version, fields)
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    if unknown := sorted(fields.keys() - defaults.keys()):
        raise pickle.UnpicklingError(
            f"this {name} has the field {unknown[0]!r}, which needs a newer jlogit; upgrade it."
        )
    given = {field: item for field, item in defaults.items() if item is not dataclasses.MISSING}
    vars(value).update(given | {field: _current(item) for field, item in fields.items()})


def _is_key(item: Any) -> bool:
    return isinstance(item, jax.Array) and jax.numpy.issubdtype(item.dtype, jax.dtypes.prng_key)


def _current(item: Any) -> Any:
    """A key of format 1 carries the generator of its JAX, which a later one may lack."""
    if _is_key(item):
        return jax.random.wrap_key_data(jax.random.key_data(item), impl=jax.random.key_impl(item))
    return item


class _FormerModules:
    """Finds and loads the modules of `MOVED`, with nothing in them but the classes that left."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(fullname, loader) if fullname in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _lend_moved(module)


def _lend_moved(module: ModuleType) -> None:
    moved = MOVED[module.__name__]

    def find(attribute: str) -> type:
        if attribute not in moved:
            raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")
        return _names.type_named(moved[attribute])

    vars(module)["__getattr__"] = find
