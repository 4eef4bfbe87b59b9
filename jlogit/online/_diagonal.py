"""Assumed density filtering with independent weights. A row touches only its own columns."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import accumulate, root_of
from jlogit._data import Rows
from jlogit._gaussian import layout
from jlogit.online import _scores, _stream
from jlogit.online._drift import Drift
from jlogit.online._filter import Filtered


def filter_rows(
    state: Filtered, rows: Rows, drift: Drift | None
) -> tuple[Filtered, tuple[Array, Array]]:
    """The state after the rows, and the moments of each row's scores before it was learned."""
    belief = state.belief
    # With one table, read once and written once, XLA updates in place. A weight's drift is applied
    # when it is next read, so the table also holds the time of its last visit.
    of_means, of_sds = (partial(_scores.by_column, belief, signed=s) for s in (True, False))
    zeros = jnp.zeros_like(of_means(belief.loc))
    parts = [of_means(belief.loc), of_sds(belief.root), of_means(state.compensation), zeros]
    if drift is not None:
        parts += [zeros, of_means(drift.prior.loc), of_sds(drift.prior.root)]
    table = jnp.stack(parts, 1)

    def read(table: Array, columns: Any, now: Array) -> list[Array]:
        loc, sd, compensation, sd_compensation, *rest = jnp.unstack(
            _scores.gather(table, columns), axis=1
        )
        if drift is not None:
            visit, prior_loc, prior_sd = rest
            kept, added = drift.after(now - visit)
            loc += (kept - 1) * (loc - prior_loc)
            sd = root_of((kept * sd) ** 2 + added * prior_sd**2)
            rest = [jnp.full_like(visit, now), prior_loc, prior_sd]
        return [loc, sd, compensation, sd_compensation, *rest]

    def step(carry: tuple[Array, Array], row: Rows) -> tuple[tuple[Array, Array], tuple]:
        table, now = carry
        mean, sds = _scores.independent(belief, row, lambda at: read(table, at, now)[:2])
        slope, curvature, ratio = belief.likelihood.site(mean, sds, row.y, row.weight)
        is_sound = jnp.isfinite(mean.sum() + sds.sum() + slope.sum() + curvature.sum())

        def write(table: Array, columns: Any, values: Array) -> Array:
            loc, sd, compensation, sd_compensation, *rest = before = read(table, columns, now)
            loading = values[:, None] * sd
            loc, compensation = accumulate((loc, compensation), slope * loading * sd)
            lost = curvature * loading**2
            # No weight can lose a larger share of its variance than the score does.
            fall = sd * lost / (1 + root_of(jnp.maximum(1 - lost, jnp.minimum(ratio, 1))))
            sd, sd_compensation = accumulate((sd, sd_compensation), -fall)
            after = jnp.stack([loc, sd, compensation, sd_compensation, *rest], 1)
            after = jnp.where(is_sound, after, jnp.stack(before, 1))
            return table.at[columns].set(after, mode="drop")

        carry = _stream.fold(write, table, row, belief), now + ((row.weight > 0) & is_sound)
        return carry, (jnp.where(is_sound, mean, jnp.nan), sds)

    (table, now), moments = _stream.scan(step, (table, jnp.zeros((), table.dtype)), rows)
    loc, sd, compensation = (
        layout.by_weight(belief.likelihood, part, signed=signed)
        for part, signed in zip(read(table, slice(None), now), (True, False, True), strict=False)
    )
    return Filtered(dataclasses.replace(belief, loc=loc, root=sd), compensation), moments
