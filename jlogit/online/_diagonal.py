"""Assumed density filtering with independent weights. A row touches only its own columns."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import accumulate, root_of
from jlogit.online import _rows, _scores, _sites
from jlogit.online._drift import Drift
from jlogit.online._filter import Filtered
from jlogit.online._rows import Rows


def filter_rows(
    state: Filtered, rows: Rows, drift: Drift | None
) -> tuple[Filtered, tuple[Array, Array]]:
    """The state after the rows, and the moments of each row's scores before it was learned."""
    belief = state.belief
    # With one table, read once and written once, XLA updates in place. A weight's drift is applied
    # when it is next read, so the table also holds the time of its last visit.
    parts = [belief.loc, belief.root, state.excess, jnp.zeros_like(belief.loc)]
    if drift is not None:
        parts += [jnp.zeros_like(belief.loc), drift.prior.loc, drift.prior.root]
    table = jnp.stack([_scores.by_column(belief, part) for part in parts], 1)

    def read(table: Array, columns: Any, now: Array) -> list[Array]:
        loc, sd, excess, sd_excess, *rest = jnp.unstack(_scores.gather(table, columns), axis=1)
        if drift is not None:
            visit, prior_loc, prior_sd = rest
            kept, added = drift.after(now - visit)
            loc += (kept - 1) * (loc - prior_loc)
            sd = root_of((kept * sd) ** 2 + added * prior_sd**2)
            rest = [jnp.full_like(visit, now), prior_loc, prior_sd]
        return [loc, sd, excess, sd_excess, *rest]

    def step(carry: tuple[Array, Array], row: Rows) -> tuple[tuple[Array, Array], tuple]:
        table, now = carry
        mean, spread = _scores.independent(belief, row, lambda at: read(table, at, now)[:2])
        if belief.num_classes is None:
            site = _sites.binary(belief.link, mean, spread, row.y, row.weight)
            slope, curvature, ratio = site.slope, site.curvature, site.ratio
        else:
            slope, precision_root = _sites.softmax(mean, jnp.diag(spread), row.y, row.weight)
            curvature = (_sites.shrinkage(precision_root, jnp.diag(spread))[0] ** 2).sum(0)
            ratio = 1 - curvature * spread
        is_sound = jnp.isfinite(mean.sum() + spread.sum() + slope.sum() + curvature.sum())

        def write(table: Array, columns: Any, values: Array) -> Array:
            loc, sd, excess, sd_excess, *rest = before = read(table, columns, now)
            loading = values[:, None] * sd
            loc, excess = accumulate((loc, excess), slope * loading * sd)
            lost = curvature * loading**2
            # No weight can lose a larger share of its variance than the score does.
            fall = sd * lost / (1 + root_of(jnp.maximum(1 - lost, jnp.minimum(ratio, 1))))
            sd, sd_excess = accumulate((sd, sd_excess), -fall)
            after = jnp.stack([loc, sd, excess, sd_excess, *rest], 1)
            after = jnp.where(is_sound, after, jnp.stack(before, 1))
            return table.at[columns].set(after, mode="drop")

        carry = _rows.fold(write, table, row, belief), now + ((row.weight > 0) & is_sound)
        return carry, (jnp.where(is_sound, mean, jnp.nan), spread)

    (table, now), moments = _rows.scan(step, (table, jnp.zeros((), table.dtype)), rows)
    loc, sd, excess = (part.ravel() for part in read(table, slice(None), now)[:3])
    return Filtered(dataclasses.replace(belief, loc=loc, root=sd), excess), moments
