"""Conjugate gradients on just the columns that an L1 step may move.

On wide sparse data those are few. Their vectors then stay in cache, which makes a product and the
arithmetic around it about three times as fast.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.control import anywhere
from jlogit._matrix import SparseDesign
from jlogit._solvers.preconditioners import Preconditioner
from jlogit._solvers.problem import Problem

_SHARE = 8
_MIN_CAPACITY = 1024

_Solver = Callable[[Problem, Preconditioner, Array], tuple[Array, Array]]


def solve(
    solver: _Solver, problem: Problem, preconditioner: Preconditioner, rhs: Array
) -> tuple[Array, Array]:
    """What `solver` returns: a step, and its change of scores."""
    design, l1, free = problem.design, problem.l1, problem.free
    capacity = design.shape[1] // _SHARE
    is_wide = capacity >= _MIN_CAPACITY and preconditioner.factor is None
    if not (is_wide and isinstance(design, SparseDesign)):
        return solver(problem, preconditioner, rhs)
    assert l1 is not None and free is not None
    num_features, num_columns = design.x.shape[1], design.shape[1]
    moves = jnp.atleast_2d(free | problem.is_tied).any(0)[:num_features]

    def compact() -> tuple[Array, Array]:
        # The last slot stays empty, and stands in for every feature that is left out.
        slots = jnp.where(moves, jnp.cumsum(moves, dtype=jnp.int32) - 1, capacity - 1)
        features = jnp.full(capacity, num_columns, jnp.int32)
        features = features.at[slots].set(jnp.arange(num_features, dtype=jnp.int32))
        features = features.at[-1].set(num_columns)
        columns = jnp.append(features, jnp.arange(num_features, num_columns, dtype=jnp.int32))

        def kept(values: Array, fill: int = 0) -> Array:
            return values.at[..., columns].get(mode="fill", fill_value=fill)

        small = dataclasses.replace(
            problem,
            design=design.restricted(features, slots),
            l2=kept(problem.l2),
            l1=kept(l1, 1),
            free=kept(free, False),
            blur=None,
        )
        scaling = dataclasses.replace(preconditioner, scale=kept(preconditioner.scale))
        step, change = solver(small, scaling, kept(rhs))
        return jnp.zeros_like(rhs).at[..., columns].set(step, mode="drop"), change

    overflows = anywhere(moves.sum() >= capacity)
    return control.cond(overflows, lambda: solver(problem, preconditioner, rhs), compact)
