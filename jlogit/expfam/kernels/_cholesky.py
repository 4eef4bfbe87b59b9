"""A Cholesky factor of a Gram matrix that may be singular, without jitter.

Smooth kernels and repeated rows make most Gram matrices singular to working precision. Pivoting
takes the least explained row next, and stops when the rows taken explain the rest up to rounding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import control
from jlogit._core.arrays import matmul

_PANEL = 128
# A row counts as explained when this many epsilons of its own variance are left.
ROUNDING = 16


class _Elimination(NamedTuple):
    start: Array
    schur_complement: Array
    unexplained: Array
    order: Array
    columns: Array


def pivoted_cholesky(
    gram: Float[Array, "size size"], eligible: Bool[Array, " size"]
) -> tuple[Int[Array, " size"], Bool[Array, " size"], Float[Array, "size size"]]:
    """An order of the rows, which places in it are used, and the factor of the rows used.

    The factor is the identity in the unused places, which come last. It is NaN if `gram` is not
    finite or not positive semi-definite among the `eligible` rows.
    """
    size = len(gram)
    gram = jnp.where(eligible & eligible[:, None], gram, 0)
    order, columns, is_valid = _eliminate(lax.stop_gradient(gram))
    order, columns = order[:size], columns[:size]
    used = order >= 0
    order = jnp.where(used, order, order[0])
    both = used & used[:, None]
    factor = jnp.where(both, jnp.tril(columns.T[order]), jnp.eye(size, dtype=gram.dtype))
    factor = jnp.where(is_valid, factor, jnp.nan)
    return order, used, _with_derivatives(jnp.where(both, gram[order][:, order], 0), factor)


def _eliminate(gram: Array) -> tuple[Array, Array, Array]:
    """The pivots, with -1 after the last; the factor's columns; and whether `gram` is valid."""
    size, eps = len(gram), jnp.finfo(gram.dtype).eps
    width, variance = min(size, _PANEL), jnp.diag(gram)
    length = -(-size // width) * width
    unit = jnp.where(variance == 0, 1, jnp.abs(variance))

    def factor_panel(state: _Elimination) -> _Elimination:
        start, rest, left, order, columns = state

        def add_column(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            left, order, panel = carry
            pivot = jnp.argmax(left / unit).astype(jnp.int32)
            is_needed = left[pivot] > ROUNDING * eps * unit[pivot]
            column = (rest[pivot] - matmul(panel[:, pivot], panel)) * lax.rsqrt(left[pivot])
            column = jnp.where(is_needed, column.at[pivot].set(jnp.sqrt(left[pivot])), 0)
            left = jnp.where(is_needed, (left - column**2).at[pivot].set(0), left)
            order = order.at[start + j].set(jnp.where(is_needed, pivot, -1))
            return left, order, panel.at[j].set(column)

        empty = jnp.zeros((width, size), gram.dtype)
        left, order, panel = control.fori_loop(0, width, add_column, (left, order, empty))
        columns = lax.dynamic_update_slice_in_dim(columns, panel, start, 0)
        # One product per panel does nearly all the arithmetic.
        return _Elimination(start + width, rest - matmul(panel.T, panel), left, order, columns)

    def is_unexplained(state: _Elimination) -> Array:
        return (state.start < size) & (state.unexplained > ROUNDING * eps * unit).any()

    order, columns = jnp.full(length, -1, jnp.int32), jnp.zeros((length, size), gram.dtype)
    start = _Elimination(jnp.int32(0), gram, variance, order, columns)
    _, rest, _, order, columns = control.while_loop(is_unexplained, factor_panel, start)
    root = jnp.sqrt(unit)
    return order, columns, (jnp.abs(rest) <= 8 * jnp.sqrt(eps) * root * root[:, None]).all()


@jax.custom_jvp
def _with_derivatives(gram: Array, factor: Array) -> Array:
    """`factor`, as a function of the matrix `gram` that it factors."""
    return factor


@_with_derivatives.defjvp
@control.default_promotion
def _with_derivatives_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    factor = primals[1]

    # Factoring `gram` afresh could fail by rounding; its change, once whitened, cannot.
    def nearby(gram: Array) -> Array:
        half = solve_triangular(factor, gram - lax.stop_gradient(gram), lower=True)
        change = solve_triangular(factor, half.T, lower=True)
        return matmul(factor, jnp.linalg.cholesky(jnp.eye(len(gram), dtype=gram.dtype) + change))

    return jax.jvp(nearby, primals[:1], tangents[:1])
