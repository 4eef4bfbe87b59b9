"""Moving each process's own rows to its devices of a mesh."""

import dataclasses
import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jlogit._core import control, devices
from jlogit._matrix import padding, sparse
from jlogit._matrix.host import aligned_empty
from jlogit._matrix.layout import Stacked
from jlogit._matrix.sparse import Sparse


class Placement:
    """The shards of a leading axis, and those that this process fills.

    Attributes:
        count: All shards.
        own: This process's shards, in order.
    """

    def __init__(self, mesh: Mesh | None, axis: str | tuple[str, ...] | None = None) -> None:
        mesh = Mesh(jax.devices(), ("data",)) if mesh is None else mesh
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh is a {type(mesh).__name__}; make one with jax.make_mesh.")
        names = tuple(jax.tree.leaves(mesh.axis_names if axis is None else axis))
        if not names or not set(names) <= set(mesh.axis_names):
            raise ValueError(f"axis is {axis!r}, but the mesh's axes are {mesh.axis_names}.")
        self.mesh, self.sharding = mesh, NamedSharding(mesh, PartitionSpec(names))
        self.count = int(np.prod([mesh.shape[name] for name in names]))
        places = self.sharding.devices_indices_map((self.count,)).items()
        holders = {(index[0].start or 0, device.process_index) for device, index in places}
        if len(holders) > self.count:
            raise ValueError(
                f"along axis {axis!r}, two processes would hold the same rows; leave out axis."
            )
        self.own = sorted(shard for shard, process in holders if process == jax.process_index())
        if not self.own:
            raise ValueError("the mesh has none of this process's devices.")

    def largest(self, values: Any) -> np.ndarray:
        """The entrywise maximum over the processes, each of which must call this."""
        values = np.asarray(values)
        return self._combined(jnp.max, values, values)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Likewise the sum."""
        return self._combined(jnp.sum, values, np.zeros_like(values))

    def agrees(self, description: bytes) -> bool:
        """Whether all processes say the same. If not, their programs would hang or crash."""
        digest = zlib.crc32(description) >> 1
        return not self.largest(np.array([digest, -digest], np.int32)).sum()

    def shard_size(self, rows: int) -> int:
        """The rows per shard that leave room for every process's `rows`."""
        size = int(self.largest(max(-(-rows // len(self.own)), 1)))
        if size * self.count >= 2**31:
            raise ValueError("with padding there are 2**31 rows or more; fit on a sample.")
        return size

    def rows(self, values: np.ndarray, size: int, fill: Any = None) -> Array:
        """`values` in shards of `size`, padded at the end with `fill` or with its first row."""
        if fill is None:
            fill = values[0] if len(values) else 0
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        # The caller may write to `values` afterwards. A CPU would adopt that memory, so it gets a
        # copy, and other devices are waited for.
        is_on_cpu = self.mesh.local_devices[0].platform == "cpu"

        def shard(start: int) -> np.ndarray:
            part = values[start : start + size]
            if len(part) == size and not is_on_cpu:
                return part
            result = aligned_empty((size, *part.shape[1:]), dtype)
            # An overflow becomes inf, which a fit reports unless the row's weight is zero.
            with np.errstate(over="ignore"):
                result[: len(part)], result[len(part) :] = part, fill
            return result

        return self._joined([shard(i * size) for i in range(len(self.own))]).block_until_ready()

    def stack(self, trees: list[Any]) -> Any:
        """One tree for each of this process's shards, as one with a first axis of all shards."""
        return jax.tree.map(lambda *leaves: self._joined([v[None] for v in leaves]), *trees)

    def everywhere(self, values: np.ndarray) -> Array:
        """A copy of `values`, which every process has, on every device."""
        sharding, values = NamedSharding(self.mesh, PartitionSpec()), np.array(values)
        return jax.make_array_from_callback(values.shape, sharding, lambda _: values)

    def _combined(self, reduce: Any, values: np.ndarray, neutral: np.ndarray) -> np.ndarray:
        if len(self.own) == self.count:
            return values
        parts = self.stack([values] + [neutral] * (len(self.own) - 1))
        return np.asarray(_reduced(reduce, parts))

    def _joined(self, parts: list[np.ndarray]) -> Array:
        size, by_shard = len(parts[0]), dict(zip(self.own, parts, strict=True))
        return jax.make_array_from_callback(
            (size * self.count, *parts[0].shape[1:]),
            self.sharding,
            lambda index: by_shard[(index[0].start or 0) // size],  # type: ignore
        )


@partial(control.jit, static_argnums=0)
@devices.reduces_rows
def _reduced(reduce: Any, parts: Array) -> Array:
    return reduce(parts, 0)


def sparse_rows(placement: Placement, matrix: Any, size: int) -> Sparse:
    """A sparse matrix in shards of `size` rows, padded at the end."""
    rows, origin = sparse.stored(*sparse.checked_rows(matrix), placement.largest)
    columns = int(rows.shape[1])
    starts = [min(i * size, rows.shape[0]) for i in range(len(placement.own))]
    parts = [sparse.on_host(rows[start : start + size], origin) for start in starts]
    needs = zip(*map(padding.room_of, parts), strict=True)
    room: Any = [placement.largest(np.max(need, 0)) for need in needs]
    # A scale need only be of the right order, and a shard without a column knows nothing of it.
    scales = [np.where(part.by_columns.positions > 0, part.scale, 0) for part in parts]
    scale = placement.largest(np.max(scales, 0))
    parts = [padding.padded(part, (size, columns), padding.Room(*room)) for part in parts]
    by_rows, by_columns, entries = placement.stack(
        [(part.by_rows, part.by_columns, part.entries) for part in parts]
    )
    return Sparse(
        Stacked(**_fields(by_rows), is_transposed=False),
        Stacked(**_fields(by_columns), is_transposed=True),
        placement.everywhere(origin),
        placement.everywhere(np.where(scale > 0, scale, 1)),
        entries,
        (size * placement.count, columns),
    )


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
