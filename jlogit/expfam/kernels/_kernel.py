"""The kernel interface, the RBF kernel and Gram matrices."""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit import _data, _matrix
from jlogit._core import buckets, checks, control, devices
from jlogit._core.arrays import AnyArray, ArrayLike, describe_first, first_index, is_traced
from jlogit._core.records import record, static
from jlogit._data import frames
from jlogit._matrix import Matrix, placed, tamed
from jlogit.expfam import _inputs, _padding, _precision
from jlogit.expfam._inputs import shifted
from jlogit.expfam._padding import Padding

# The compiler fuses most of a kernel's entries away, so its blocks may be this many times as long.
_FUSED = 16
_MAX_ENTRIES = 4_000_000_000


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Kernel(abc.ABC):
    """A positive-definite kernel. To add one, subclass this and write `pair`.

    A subclass becomes a frozen dataclass and a pytree by itself.

    Attributes:
        stationary: Whether the kernel depends only on ``u - v``. Columns far from zero are then
            centred before they are rounded to float32.
    """

    stationary: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        record(cls)

    @abc.abstractmethod
    def pair(self, u: Float[Array, " inputs"], v: Float[Array, " inputs"]) -> Float[Array, ""]:
        """The kernel of two rows, or NaN where it is undefined."""

    def frequencies(
        self, key: Array, count: int, num_inputs: int, dtype: np.dtype
    ) -> Float[Array, "count inputs"]:
        """Draws of ``w`` for which ``E cos(w @ (u - v))`` is the kernel."""
        raise ValueError(
            f"{type(self).__name__} has no random Fourier features; use kernels.nystrom."
        )

    def checked(self, num_inputs: int) -> "Kernel":
        """This kernel with arrays as parameters. Raises if it does not suit rows of that width."""
        return self

    @property
    def _terms(self) -> int:
        """How many rows of scratch space `pair` needs."""
        return 1


class RBF(Kernel):
    """``exp(-|(u - v) / length_scale|^2 / 2)``: the Fourier kernel of a centred Gaussian.

    Attributes:
        length_scale: One positive number, or one per column. scikit-learn's ``gamma`` is
            ``1 / (2 length_scale^2)``.
    """

    length_scale: Any = 1.0

    stationary: ClassVar[bool] = True

    def pair(self, u: Array, v: Array) -> Array:
        # Expanding the square into a matrix product would cancel for rows far from the origin.
        return jnp.exp(-0.5 * jnp.sum(((u - v) * self._inverse_scale(u.dtype)) ** 2))

    def frequencies(self, key: Array, count: int, num_inputs: int, dtype: np.dtype) -> Array:
        return jax.random.normal(key, (count, num_inputs), dtype) * self._inverse_scale(dtype)

    def checked(self, num_inputs: int) -> "RBF":
        scale = checks.per_feature("length_scale", self.length_scale, num_inputs)
        if not is_traced(scale) and not (np.asarray(scale) > 0).all():
            found = describe_first("length_scale", scale, ~(np.asarray(scale) > 0))
            raise ValueError(f"{found}; it must be positive. Use inf to ignore a column.")
        return replace(self, length_scale=scale)

    def _inverse_scale(self, dtype: np.dtype) -> Array:
        scale = jnp.asarray(self.length_scale, dtype)
        return jnp.where(scale > 0, 1 / scale, jnp.nan)


@_precision.precise("x", "z")
def gram(kernel: Kernel, x: ArrayLike, z: ArrayLike | None = None) -> Float[Array, "rows others"]:
    """The kernel of each row of `x` with each row of `z`, which is `x` by default.

    Examples:
        >>> round(float(gram(RBF(2.0), [[0.0]], [[2.0]])[0, 0]), 4)
        0.6065
    """
    _inputs.common_names("x and z", frames.names(x), frames.names(z))
    x = _data.table(x)
    z = x if z is None else _data.table(z)
    if x.shape[1] != z.shape[1]:
        raise ValueError(f"x has {x.shape[1]} columns but z has {z.shape[1]}.")
    check_entries(len(x), len(z), "pass fewer rows at a time, or approximate with kernels.nystrom")
    kernel, dtype = checked_kernel(kernel, x.shape[1]), _precision.dtype_of(x, z)
    origin = choose_origin(kernel, z, dtype)
    of_x, of_z = (_padding.of_rows(a, b, kernel, width=len(b)) for a, b in ((x, z), (z, x)))
    result = pairwise(kernel, prepared(x, origin, of_x), prepared(z, origin, of_z))
    result = of_x.trimmed(buckets.trimmed(result, len(z), 1))
    held = _precision.result_dtype(dtype)
    if not is_traced(result) and (is_bad := overflows(result, held)).any():
        check_domain(kernel, x, origin)
        check_domain(kernel, z, origin, name="z")
        raise_undefined(x, is_bad, held)
    return result


def overflows(values: Array, dtype: np.dtype) -> np.ndarray:
    """Where concrete `values` are NaN or too large for `dtype`."""
    return ~(np.abs(np.asarray(values)) <= np.finfo(dtype).max)


def check_entries(rows: int, columns: int, remedy: str) -> None:
    if rows * columns > _MAX_ENTRIES:
        raise ValueError(
            f"a matrix of {rows:,} x {columns:,} is past the limit of {_MAX_ENTRIES:,} entries; "
            f"{remedy}."
        )


def checked_kernel(kernel: Any, num_inputs: int) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel is {kernel!r}; pass a Kernel, such as kernels.RBF(1.0).")
    return kernel.checked(num_inputs)


def choose_origin(
    kernel: Kernel, x: AnyArray, dtype: np.dtype, weight: AnyArray | None = None
) -> AnyArray:
    """Near the rows of a stationary kernel, wherever the caller's dtype would round them."""
    held = _precision.result_dtype(dtype)
    return placed(x, held, centre=kernel.stationary, weight=weight)[1].astype(dtype)


def prepared(x: AnyArray, origin: AnyArray, padding: Padding) -> Matrix:
    """``x - origin``, padded with copies of its first row."""
    return placed(shifted(x, origin), origin.dtype, centre=False, rows=padding.rows)[0]


def is_defined(kernel: Kernel, rows: Array) -> Bool[Array, " rows"]:
    """Whether each row is finite, and its kernel with itself too."""
    return jnp.isfinite(rows).all(1) & jnp.isfinite(jax.vmap(kernel.pair)(rows, rows))


def padded_safely(kernel: Kernel | None, rows: Array, weight: Array | None) -> Array:
    """`rows`, with one that counts in place of each row of weight 0 that could give a NaN.

    Zeros would not do, since they may lie outside the kernel's domain.
    """
    if weight is None:
        return rows
    kernel, fixed = lax.stop_gradient((kernel, rows))
    is_sound = (tamed(fixed, weight != 0) == fixed).all(1)
    is_sound &= True if kernel is None else is_defined(kernel, fixed)
    # Unlike an index, a sum leaves sharded rows where they are.
    filler = jnp.where((jnp.arange(len(rows)) == weight.argmax())[:, None], fixed, 0).sum(0)
    return jnp.where((is_sound | (weight != 0))[:, None], rows, filler)


def check_domain(
    kernel: Kernel,
    x: AnyArray,
    origin: AnyArray,
    weight: AnyArray | None = None,
    *,
    name: str = "x",
) -> None:
    """Raise for the first counted row whose kernel with itself is not finite."""
    is_bad = ~np.asarray(is_defined(kernel, jnp.asarray(shifted(x, origin))))
    raise_undefined(x, is_bad, _precision.result_dtype(origin.dtype), weight, name=name)


def raise_undefined(
    x: AnyArray,
    is_bad: np.ndarray,
    dtype: np.dtype,
    weight: AnyArray | None = None,
    *,
    name: str = "x",
) -> None:
    """Name the cause of the first flagged row that counts, if there is one."""
    if weight is not None:
        is_bad = (is_bad.T & (np.asarray(weight) != 0)).T
    if not is_bad.any():
        return
    checks.finite_rows(name, x, dtype, weight)
    row = first_index(is_bad)[: x.ndim - 1]
    raise ValueError(
        f"the kernel is undefined or overflows {dtype} at {name}{list(row) if row else ''}; "
        "keep the rows within its domain, and its parameters finite."
    )


def map_rows(function: Callable[[Array], Array], x: Array, entries_per_row: int) -> Array:
    """`function` of each row, in blocks that bound the memory, for derivatives too."""
    return _matrix.map_rows(jax.checkpoint(function), x, cost=1 + entries_per_row // _FUSED)


def against(kernel: Kernel, row: Array, z: Array) -> Array:
    """The kernel of one row with each row of `z`; NaN where either is not finite."""
    values = jax.vmap(kernel.pair, (None, 0))(row, z).astype(row.dtype)
    return jnp.where(jnp.isfinite(row).all() & jnp.isfinite(z).all(-1), values, jnp.nan)


@control.jit
@devices.maps_rows
def pairwise(kernel: Kernel, x: Array, z: Array) -> Array:
    return map_rows(lambda row: against(kernel, row, z), x, z.size * kernel._terms)
