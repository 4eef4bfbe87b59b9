"""Exact equality of stored objects, by a route that shares nothing with the encoder."""

import dataclasses

import jax
import numpy as np

from jlogit import links


def parts(value):
    """`value` and everything inside it, static fields too."""
    yield value
    if dataclasses.is_dataclass(value) and not isinstance(value, links.Link):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from parts(item)


def assert_same(got, right):
    for a, b in zip(parts(got), parts(right), strict=True):
        assert type(a) is type(b)
        if isinstance(a, jax.Array | np.ndarray | np.generic):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
            assert a.tobytes() == b.tobytes()
        elif isinstance(a, links.Link):
            assert a is b
        elif isinstance(a, int | float | str):
            assert repr(a) == repr(b)
