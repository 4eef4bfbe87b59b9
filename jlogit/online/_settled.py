"""The filter's fast path: plain logit rows whose scores are already narrow, as most are.

On a CPU a loop's time is set by the number of kernels in its body. This one has a sixth as many as
the general step, and gives the same result to within rounding.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import likelihoods
from jlogit._core import control
from jlogit._core.arrays import accumulate, root_of
from jlogit._core.control import anywhere
from jlogit._data import Rows
from jlogit._gaussian.belief import whiten
from jlogit._quadrature import line
from jlogit.online import _filter, _parallel, _stream
from jlogit.online._filter import Filtered

_BATCH = 32
# Below this margin, the logit's slope and curvature have reached their limits.
_LOWEST = -20.0


def filter_rows(state: Filtered, rows: Rows) -> tuple[Filtered, tuple[Array, Array]]:
    """What `_filter.step` gives on each row in turn, by the fastest route."""
    if len(rows.y) >= _BATCH and _parallel.suits(state.belief):
        return _parallel.filter_rows(_in_turn, state, rows)
    return _in_turn(state, rows)


def _in_turn(state: Filtered, rows: Rows) -> tuple[Filtered, tuple[Array, Array]]:
    belief = state.belief
    if belief.likelihood != likelihoods.Bernoulli() or len(rows.y) < _BATCH:
        return _stream.scan(_filter.step, state, rows)
    return _stream.in_batches(_filter_batch, state, rows, _BATCH)


def _filter_batch(state: Filtered, rows: Rows) -> tuple[Filtered, tuple[Array, Array]]:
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


def _filter_settled(
    state: Filtered, signs: Array, scores: Array
) -> tuple[Filtered, tuple[Array, Array]]:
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
    loc, compensation = accumulate((belief.loc, state.compensation), changes[-1])
    learned = Filtered(
        dataclasses.replace(belief, loc=loc, root=belief.root + changes[:-1].T), compensation
    )
    return learned, (signs * forecasts[-1], root_of((forecasts[:-1] ** 2).sum(0)))
