"""Assumed density filtering with independent weights. A row touches only its own columns.

On columns far from zero, such as a year, the weights are anything but independent: every row says
the same about their sum, and a diagonal filter would count that as news each time. So for dense
rows it keeps the weights independent on the columns less a running origin.
"""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import accumulate, root_of
from jlogit._core.control import select
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian import layout
from jlogit._gaussian.belief import Belief, without_origin
from jlogit.online import _scores, _stream
from jlogit.online._drift import Drift
from jlogit.online._filter import Filtered

# Sparse rows of at most this many features are taken as dense ones, which costs no more.
FEW_FEATURES = 64
# One entry shows a column to be far from zero if it moves the score this many times as much as the
# intercept does under the prior.
_FAR = 5.0


@record
class Columns:
    """The running moments of the dense rows (Welford), and the origin that the belief is on.

    Attributes:
        scatter: The sum of squared deviations. It starts above zero, so that a few rows do not
            move the origin of a standardised column.
    """

    count: Float[Array, ""]
    mean: Float[Array, " features"]
    scatter: Float[Array, " features"]
    origin: Float[Array, " features"]

    def after(self, x: Array) -> "Columns":
        count, gap = self.count + 1, x - self.mean
        mean = self.mean + gap / count
        scatter = self.scatter + gap * (x - mean)
        # The origin leaves zero gradually, as the mean grows from 1.4 to 2 standard deviations.
        squares = count * mean**2
        is_far = squares > 2 * scatter
        ratio = jnp.where(is_far, scatter, 1) / jnp.where(is_far, squares, 1)
        return Columns(count, mean, scatter, jnp.clip(2 - 4 * ratio, 0, 1) * mean)


def columns_of(prior: Belief) -> Columns | None:
    """Those before any row; None if `prior` has no use for them."""
    if not (prior.is_diagonal and prior.fit_intercept):
        return None
    sds = jnp.abs(_scores.by_column(prior, prior.root, signed=False)[:, -1])
    is_free = (sds[:-1] > 0) & (sds[-1] > 0)
    scatter = (_FAR * sds[-1] / jnp.where(is_free, sds[:-1], 1)) ** 2
    most, zeros = jnp.finfo(sds.dtype).max / 4, jnp.zeros_like(scatter)
    return Columns(zeros.sum(), zeros, jnp.where(is_free, jnp.minimum(scatter, most), most), zeros)


def with_origin(belief: Belief, columns: Columns | None) -> Belief:
    return belief if columns is None else dataclasses.replace(belief, origin=columns.origin)


def prepared(belief: Belief, columns: Columns | None, rows: Rows) -> tuple[Belief, Rows]:
    """The belief and the rows as the filter takes them. It has no origin for wide sparse rows."""
    belief = with_origin(belief, columns)
    if columns is not None and len(columns.origin) <= FEW_FEATURES:
        rows = _stream.dense(rows, belief)
    return belief if rows.entries is None else without_origin(belief), rows


def filter_rows(
    state: Filtered, seen: Columns | None, rows: Rows, drift: Drift | None
) -> tuple[Filtered, Columns | None, tuple[Array, Array]]:
    """The state after the rows, and the moments of each row's scores before it was learned."""
    belief, rows = prepared(state.belief, seen, rows)
    is_centred = belief.origin is not None
    if seen is not None and not is_centred:
        seen = dataclasses.replace(seen, origin=jnp.zeros_like(seen.origin))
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

    def step(carry: tuple[Array, Array, Any], row: Rows) -> tuple[tuple, tuple]:
        table, now, seen = carry
        mean, sds = _scores.independent(
            belief, row, lambda at: read(table, at, now)[:2], seen.origin if is_centred else None
        )
        slope, curvature, ratio = belief.likelihood.site(mean, sds, row.y, row.weight)
        is_sound = jnp.isfinite(mean.sum() + sds.sum() + slope.sum() + curvature.sum())

        is_learned = (row.weight > 0) & is_sound
        moved = select(is_learned, seen.after(row.x), seen) if is_centred else seen

        def write(table: Array, columns: Any, values: Array) -> Array:
            loc, sd, compensation, sd_compensation, *rest = before = read(table, columns, now)
            origin = jnp.append(seen.origin, 0) if is_centred else jnp.zeros_like(values)
            loading = (values - origin)[:, None] * sd
            change = slope * loading * sd
            if is_centred:
                change = change - is_intercept * (origin[:, None] * change).sum(0)
            loc, compensation = accumulate((loc, compensation), change)
            lost = curvature * loading**2
            # No weight can lose a larger share of its variance than the score does.
            fall = sd * lost / (1 + root_of(jnp.maximum(1 - lost, jnp.minimum(ratio, 1))))
            sd, sd_compensation = accumulate((sd, sd_compensation), -fall)
            if is_centred:
                # At the new origin, the score has the variance that it had under the old one.
                added = ((jnp.append(moved.origin - seen.origin, 0)[:, None] * sd) ** 2).sum(0)
                sd = jnp.where(is_intercept & (added > 0), root_of(sd**2 + added), sd)
            after = jnp.stack([loc, sd, compensation, sd_compensation, *rest], 1)
            after = jnp.where(is_sound, after, jnp.stack(before, 1))
            return table.at[columns].set(after, mode="drop")

        carry = _stream.fold(write, table, row, belief), now + is_learned, moved
        return carry, (jnp.where(is_sound, mean, jnp.nan), sds)

    is_intercept = (jnp.arange(len(table)) == len(table) - 1)[:, None]
    (table, now, seen), moments = _stream.scan(
        step, (table, jnp.zeros((), table.dtype), seen), rows
    )
    loc, sd, compensation = (
        layout.by_weight(belief.likelihood, part, signed=signed)
        for part, signed in zip(read(table, slice(None), now), (True, False, True), strict=False)
    )
    return (
        Filtered(dataclasses.replace(state.belief, loc=loc, root=sd), compensation),
        seen,
        moments,
    )
