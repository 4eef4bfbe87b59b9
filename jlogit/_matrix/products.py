"""Products of raw rows with a model's coefficients."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jlogit._core import control, devices
from jlogit._core.arrays import FULL, einsum, matmul
from jlogit._core.backend import is_host, xp
from jlogit._core.derivatives import custom_jvp_except

_LONG = 1 << 14
_RUN = 1 << 10


@custom_jvp_except(2)
def product(
    x: Float[Array, "*rows features"],
    coef: Float[Array, " features *classes"],
    precision: str = FULL,
) -> Array:
    """``x @ coef``, with a gradient that stays accurate over millions of rows."""
    return matmul(x, coef, precision)


@partial(product.defjvp, symbolic_zeros=True)
@control.default_promotion
def _product_jvp(
    precision: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, coef), (d_x, d_coef) = primals, tangents
    value = product(x, coef, precision)
    tangent = jnp.zeros_like(value)
    if not isinstance(d_x, SymbolicZero):
        tangent += matmul(d_x, coef, precision)
    if not isinstance(d_coef, SymbolicZero):
        tangent += _tangent(x, d_coef, precision)
    return value, tangent


def _tangent(x: Array, d_coef: Array, precision: str) -> Array:
    """``x @ d_coef``, in a form whose transpose is not one long sum over the rows."""
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    if rows <= _LONG:
        return matmul(x, d_coef, precision)
    if devices.is_cpu() or not jax.typeof(x).sharding.mesh.empty or rows < 4 * _run(columns):
        return (x * d_coef).sum(-1) if d_coef.ndim == 1 else matmul(x, d_coef, precision)
    # For a batch of models that share `x`, this becomes one matrix product.
    flat, whole = x.reshape(rows, columns), rows // _run(columns) * _run(columns)
    runs = flat[:whole].reshape(-1, _run(columns), columns)
    copies = jnp.broadcast_to(d_coef, (len(runs), *d_coef.shape))
    first = einsum("rnd,rd...->rn...", runs, copies, precision=precision)
    parts = lax.collapse(first, 0, 2), matmul(flat[whole:], d_coef, precision)
    return jnp.concatenate(parts).reshape(*x.shape[:-1], *d_coef.shape[1:])


def _run(columns: int) -> int:
    return max(_RUN, 4 * columns)


def sum_over_rows(
    values: Float[Array, "*kinds rows"], x: Float[Array, "rows columns"]
) -> Float[Array, "*kinds columns"]:
    """``values @ x``.

    An accelerator takes the rows in short runs, which share out the work and keep the digits.
    """
    rows, columns = x.shape
    run = _run(columns)
    whole = rows // run * run
    if is_host() or devices.is_cpu() or whole < 4 * run:
        return matmul(values, x)
    runs = values[..., :whole].reshape(*values.shape[:-1], -1, run)
    sums = einsum("...rn,rnd->r...d", runs, x[:whole].reshape(-1, run, columns))
    return sums.sum(0) + matmul(values[..., whole:], x[whole:])


def split_product(origin: Float[Array, " features"], coef: Array) -> tuple[Array, Array]:
    """``origin @ coef`` as a leading part, whose terms are exact, and a small remainder.

    On a column far from zero the leading part nearly cancels the intercept.
    """
    info = jnp.finfo(coef.dtype)
    if is_host():
        return matmul(origin, coef), xp.zeros(coef.shape[1:])

    def head(values: Array) -> Array:
        return lax.reduce_precision(lax.stop_gradient(values), info.nexp, (info.nmant - 1) // 2)

    origin_head, coef_head = head(origin), head(coef)
    rest = matmul(origin_head, coef - coef_head) + matmul(origin - origin_head, coef)
    return matmul(origin_head, coef_head), rest
