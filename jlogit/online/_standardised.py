"""AdaGrad on columns that are standardised as they arrive, so that their units do not matter.

Each weight is kept for its standardised column, and is turned into one for the raw column whenever
that column's running centre and scale change. A row touches only its non-zero columns, so dense and
sparse rows give the same result. As in normalised AdaGrad (Ross, Mineiro and Langford), a step is
divided by the length of the standardised row, for which the root of its non-zeros stands in.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core.arrays import root_of
from jlogit._core.derivatives import ratio
from jlogit._data import Rows
from jlogit._gaussian.belief import Belief, num_features
from jlogit.online import _scores, _stream

# An entry counts as at most this many scales from its column's mean (winsorising), so that one
# outlier does not flatten the column.
_FARTHEST = 10.0
# Outliers in a row mean that the column has changed its units or has begun to vary. From the second
# on, the scale grows at once to keep the entry within this many.
_FAR = 5.0
# With this factor, one learning rate suits both these steps and plain ones.
_RATE_FACTOR = 0.5
# A scale is at least this many roundings of the centre, or the raw score would be mostly rounding.
_LEAST_SCALE = 100.0
# Float32 counts exactly to 2**24, and a block has up to 2**23 rows.
_LARGEST_COUNT = 2**23


class _Running(NamedTuple):
    """For some columns, one entry per score.

    Attributes:
        loc: The weight of the raw column. The intercept's is before the `shift`s.
        start: Its first value.
        standard: What has been learned since, as a weight of the standardised column.
        shift: What centring this column takes off every score.
        squares: The sum of the squared gradients of `standard`.
        num_entries: How often the column was not zero.
        mean: The running mean of those entries.
        deviation: Their running mean absolute deviation.
        was_outlier: 1 if the last of them was clipped.
    """

    loc: Array
    start: Array
    standard: Array
    shift: Array
    squares: Array
    num_entries: Array
    mean: Array
    deviation: Array
    was_outlier: Array


Table = Float[Array, "columns fields scores"]


def start(prior: Belief) -> Table:
    loc = _scores.by_column(prior, prior.loc)
    return jnp.stack([loc, loc] + [jnp.zeros_like(loc)] * (len(_Running._fields) - 2), 1)


def descend(
    belief: Belief, table: Table, num_rows: Array, rows: Rows, rate: Array
) -> tuple[Belief, Table, Array, Array]:
    """The weights, table and count after `rows`, and each row's scores before it was learned."""

    def step(carry: tuple[Table, Array, Array], row: Rows) -> tuple[Any, Array]:
        table, shift, num_rows = carry

        def add(totals: Array, columns: Any, values: Array) -> Array:
            loc = _read(table, columns).loc
            is_entry = jnp.broadcast_to((values != 0)[:, None], loc.shape)
            return totals + jnp.stack([values[:, None] * loc, is_entry.astype(loc.dtype)]).sum(1)

        scores, length = _stream.fold(add, jnp.zeros((2, len(shift)), shift.dtype), row, belief)
        scores = (scores - shift).reshape(row.offset.shape) + row.offset
        slope = _scores.gradient(belief, scores, row)
        is_sound = jnp.isfinite(scores + slope**2).all()
        is_learned = is_sound & (row.weight > 0)
        slope = jnp.where(is_learned, slope, 0)
        step_size = _RATE_FACTOR * rate * lax.rsqrt(jnp.maximum(length, 1))
        num_rows += is_learned

        def write(carry: tuple[Table, Array], columns: Any, values: Array) -> tuple[Table, Array]:
            table, shift = carry
            places = jnp.arange(len(table)) if isinstance(columns, slice) else columns
            is_centred = (places < num_features(belief)) & belief.fit_intercept
            old = _read(table, columns)
            new = _stepped(
                old, values[:, None], is_centred[:, None], num_rows, slope, step_size, row.weight
            )
            is_touched = (is_learned & (values != 0))[:, None]
            new = _Running(*(jnp.where(is_touched, a, b) for a, b in zip(new, old, strict=True)))
            table = table.at[columns].set(jnp.stack(new, 1), mode="drop")
            return table, shift + (new.shift - old.shift).sum(0)

        table, shift = _stream.fold(write, (table, shift), row, belief)
        return (table, shift, num_rows), jnp.where(is_sound, scores, jnp.nan)

    shift = _read(table, slice(None)).shift.sum(0)
    (table, _, num_rows), scores = _stream.scan(step, (table, shift, num_rows), rows)
    columns = _read(table, slice(None))
    loc = columns.loc.at[num_features(belief) :].add(-columns.shift.sum(0, keepdims=True))
    # Halving all counts keeps each column's share of the rows.
    kept = jnp.where(num_rows > _LARGEST_COUNT, 0.5, 1).astype(table.dtype)
    table = table.at[:, _Running._fields.index("num_entries")].multiply(kept)
    return dataclasses.replace(belief, loc=loc.ravel()), table, kept * num_rows, scores


def _read(table: Table, columns: Any) -> _Running:
    return _Running(*jnp.unstack(_scores.gather(table, columns), axis=1))


def _stepped(
    old: _Running,
    values: Array,
    is_centred: Array,
    num_rows: Array,
    slope: Array,
    step_size: Array,
    weight: Array,
) -> _Running:
    """Columns after one more non-zero entry each."""
    count = old.num_entries + 1
    share = jnp.where(is_centred, count / jnp.maximum(num_rows, count), 0)
    # The zeros spread a column too. One that is not centred is measured from zero.
    from_zeros = root_of(1 - share)
    limit = _FARTHEST * (old.deviation + from_zeros * jnp.abs(old.mean))
    is_outlier = jnp.abs(values - old.mean) > limit
    distance = jnp.where(limit > 0, jnp.clip(values - old.mean, -limit, limit), values - old.mean)
    # Entry n has weight n, so an outlier among the first, which nothing could clip, soon fades.
    gain = 2 / (count + 1)
    mean = old.mean + gain * distance
    gap = jnp.abs(distance) * (old.num_entries > 0)
    least = jnp.where((old.was_outlier > 0) | (limit == 0), gap / _FAR, 0)
    deviation = jnp.maximum(old.deviation + gain * (gap - old.deviation), least)

    centre, scale = share * mean, deviation + from_zeros * jnp.abs(mean)
    rounding = jnp.finfo(values.dtype).eps * jnp.abs(mean)
    # A column that has not varied yet is zero once centred, whatever its scale.
    scale = jnp.where(scale > 0, scale + _LEAST_SCALE * rounding, 1)
    gradient = jnp.atleast_1d(slope)[None, :] * ratio(old.mean + distance - centre, scale)
    squares = old.squares + gradient**2
    # One more gradient of a typical size keeps a well-predicted row from taking a full first step.
    norm = root_of(squares + (weight / 2) ** 2)
    standard = old.standard + step_size[None, :] * ratio(gradient, jnp.where(norm > 0, norm, 1))
    change = ratio(standard, scale)
    statistics = count, mean, deviation, is_outlier.astype(count.dtype)
    return _Running(old.start + change, old.start, standard, centre * change, squares, *statistics)
