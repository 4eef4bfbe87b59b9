"""The full filter's choice of route, and its fast path for plain logit rows with narrow scores.

On a CPU a loop's time is set by the number of kernels in its body. That path has a sixth as many as
the general step, and gives the same result to within rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jlogit import likelihoods
from jlogit._core import control
from jlogit._core.arrays import root_of
from jlogit._core.control import anywhere
from jlogit._core.derivatives import custom_jvp_except
from jlogit._data import Rows
from jlogit._gaussian.belief import whiten
from jlogit._quadrature import line
from jlogit.online import _filter, _many_classes, _parallel, _stream
from jlogit.online._filter import Filtered, Learned

_BATCH = 32
# Below this margin, the logit's slope and curvature have reached their limits.
_LOWEST = -20.0


def filter_rows(state: Filtered, rows: Rows) -> Learned:
    """What `_filter.step` gives on each row in turn, by the fastest route.

    The moments of a row of weight 0 are finite, and mean nothing. Softmax means may all be shifted.
    """
    if len(rows.y) >= _BATCH and _parallel.suits(state.belief):
        return _by_stretches(_parallel.filter_rows, state, rows)
    if _many_classes.suits(state.belief, len(rows.y)):
        return _by_stretches(_many_classes.filter_rows, state, rows)
    return _in_turn(state, rows)


@custom_jvp_except(0)
def _by_stretches(route: Callable[..., Learned], state: Filtered, rows: Rows) -> Learned:
    """`route`, with the derivatives of `_in_turn`. Its own loops and trials have none."""
    return route(state, rows)


@partial(_by_stretches.defjvp, symbolic_zeros=True)
@control.default_promotion
def _by_stretches_jvp(_: Callable[..., Learned], primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def of_moving(values: dict[int, Array]) -> Learned:
        return _in_turn(*structure.unflatten([values.get(i, v) for i, v in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def _in_turn(state: Filtered, rows: Rows) -> Learned:
    belief = state.belief
    if belief.likelihood != likelihoods.Bernoulli() or len(rows.y) < _BATCH:
        return _stream.scan(_filter.step, state, rows)
    return _stream.in_batches(_filter_batch, state, rows, _BATCH)


def _filter_batch(state: Filtered, rows: Rows) -> Learned:
    means, loadings = whiten(state.belief, rows.x, rows.offset)
    is_plain = (rows.weight == 1) & ((rows.y == 0) | (rows.y == 1))
    # Variances only fall, so a row that is narrow now is narrow in its turn.
    is_settled = is_plain & ((loadings**2).sum(1) <= 1) & jnp.isfinite(means)
    signs = (2 * rows.y - 1) * rows.weight
    return control.cond(
        anywhere(~is_settled & (rows.weight > 0)),
        lambda: _stream.scan(_filter.step, state, rows),
        lambda: _filter_settled(state, signs, jnp.column_stack([loadings, means])),
    )


def _filter_settled(state: Filtered, signs: Array, scores: Array) -> Learned:
    # Each column of the table is the loadings and the mean of a normal variable: first the rows'
    # margins, then the weights' changes. One update serves them all. A row's column stops changing
    # at its turn, and so records its forecast.
    belief, count = state.belief, len(signs)
    table = jnp.pad(signs * scores.T, ((0, 0), (0, len(belief.loc))))
    # Summed apart from the root, changes below its last bit are not lost.
    base = jnp.pad(belief.root.T, ((0, 1), (count, 0)))
    is_mean = np.arange(len(table)) == len(table) - 1
    nodes, masses = (np.tile(part, (3, 1)).astype(table.dtype) for part in line.HERMITE)
    powers = np.arange(3)[:, None]

    # XLA spends a kernel on each root or quotient of scalars that is then broadcast, so they are
    # taken of whole vectors here.
    def step(turn: Array, table: Array) -> Array:
        own = lax.dynamic_index_in_dim(table, turn, 1, False, allow_negative_indices=False)
        covariances = ((base + table) * jnp.where(is_mean, 0, own)[:, None]).sum(0)
        variance = lax.dynamic_index_in_dim(
            covariances, turn, 0, False, allow_negative_indices=False
        )
        margins = jnp.maximum(own[-1], _LOWEST) + root_of(variance * nodes**2) * np.sign(nodes)
        odds = jnp.exp(-margins)
        p = 1 / (1 + odds)
        # The means of p, p q and p q², where p = 1 - q is the label's probability.
        terms = p * jnp.where(powers > 0, odds * p, 1) * jnp.where(powers > 1, odds * p, 1)
        mass, first, second = (masses * terms).sum(1)
        # The site's slope is first / mass, and its curvature is numerator / mass².
        numerator = first * (mass + first) - 2 * second * mass
        scale = jnp.where(is_mean, 1, mass + jnp.sqrt(mass**2 - numerator * variance * ~is_mean))
        change = jnp.where(is_mean, first, -numerator * own) / (mass * scale)
        return table + change[:, None] * jnp.where(
            jnp.arange(table.shape[1]) > turn, covariances, 0
        )

    forecasts, changes = jnp.split(control.fori_loop(0, count, step, table), [count], 1)
    learned = _filter.moved(state, changes[-1], belief.root + changes[:-1].T)
    return learned, (signs * forecasts[-1], root_of((forecasts[:-1] ** 2).sum(0)))
