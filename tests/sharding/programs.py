"""Meshes of four devices, and what a compiled program sends between them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
)


def mesh_of(name):
    shape, names = ((2, 2), ("model", "data")) if "2-D" in name else ((4,), ("data",))
    kind = AxisType.Explicit if "explicit" in name else AxisType.Auto
    return jax.make_mesh(shape, names, (kind,) * len(shape))


def split(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data")))


def messages(compiled):
    """The kind and the number of entries of each array that the program sends."""
    return sorted(
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for shapes, kind in _COLLECTIVE.findall(compiled.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    )


def assert_only_sums(compiled, *, up_to):
    sent = messages(compiled)
    assert {kind for kind, _ in sent} == {"all-reduce"}, sent
    assert max(size for _, size in sent) <= up_to, sent


def assert_same(got, right, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, atol=tolerance, rtol=tolerance)


def compiled_for(function, arrays, rows):
    """The program for that many rows, which need not exist."""
    shapes = [
        jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype, sharding=a.sharding) for a in arrays
    ]
    return function.lower(*shapes).compile()


def sentences(count):
    rng = np.random.default_rng(0)
    words = [rng.integers(12, size=length) for length in rng.integers(1, 9, count)]
    labels = [((row + (rng.random(len(row)) < 0.2)) % 3).tolist() for row in words]
    return [[[f"w={word}"] for word in row] for row in words], labels
