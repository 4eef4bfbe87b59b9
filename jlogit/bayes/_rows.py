"""A caller's rows beside a prior: reading them, and centring both.

A prior that jlogit chooses is on the intercept of centred columns, as in rstanarm. On the raw
intercept it would also hold back the slope of any column far from zero, such as a year. So a fit
moves the rows to their mean, and moves its result back. Only the intercept changes on the way.
"""

import dataclasses
from typing import Any

from jaxtyping import Array

from jlogit import _data
from jlogit._core.arrays import ArrayLike
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief
from jlogit._matrix import MatrixLike, column_means, less, placed

# A full covariance works on a dense table of rows by weights, whatever the form of x.
MAX_TABLE = 2**32


def read(
    prior: Any,
    x: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
) -> tuple[Rows, frames.Names]:
    """The arguments as arrays, if they fit each other and `prior`; and the columns' names."""
    names = frames.agreed(getattr(prior, "feature_names", None), x, "the prior")
    x = _data.matrix(x, sample_weight)
    belief.checked("prior", prior, x.shape[1])
    check_table_size(prior, x.shape)
    return _data.read(prior.likelihood, x, y, sample_weight, offset), names


def check_table_size(
    prior: Belief, shape: tuple[int, ...], remedy: str = 'use covariance="diagonal"'
) -> None:
    if not prior.is_diagonal and shape[0] * shape[1] > MAX_TABLE:
        raise ValueError(
            f"a full covariance needs x as a dense table, and {shape[0]:,} rows of "
            f"{shape[1]:,} features are past the limit of {MAX_TABLE:,} numbers; {remedy}."
        )


def on_device(prior: Belief, rows: Rows) -> Rows:
    return dataclasses.replace(rows, x=placed(rows.x, prior.loc.dtype, centre=False)[0])


def raise_cause(prior: Belief, rows: Rows) -> None:
    belief.check_values("prior", prior)
    rows.raise_cause(prior.likelihood, prior.loc.dtype)


def centred(prior: Belief, rows: Rows, *, is_on_centred: bool) -> tuple[Belief, Rows, Array | None]:
    """The same problem with a prior that has no origin, and the origin taken from the rows.

    If `is_on_centred`, `prior` already describes the weights of the centred columns.
    """
    origin = prior.origin
    if is_on_centred:
        origin = column_means(rows.x, rows.weight)
    elif origin is not None:
        prior = belief.centred(prior, origin)
    return prior, dataclasses.replace(rows, x=less(rows.x, origin)), origin
