"""A caller's rows beside a prior: reading them, and centring both.

A prior that jlogit chooses is on the intercept of centred columns, as in rstanarm. On the raw
intercept it would also hold back the slope of any column far from zero, such as a year. So a fit
moves the rows to their mean, and moves its result back. Only the intercept changes on the way.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Array

from jlogit import _data
from jlogit._core import buckets
from jlogit._core.arrays import ArrayLike, is_traced
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief
from jlogit._matrix import MatrixLike, column_means, is_sparse, less, placed
from jlogit.likelihoods import Likelihood

# A full covariance works on a dense table of rows by weights, whatever the form of x.
MAX_TABLE = 2**32


def read(
    prior: Any,
    x: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    *,
    converts: bool = True,
) -> tuple[Rows, frames.Names]:
    """The arguments as arrays, if they fit each other and `prior`; and the columns' names."""
    names = frames.agreed(getattr(prior, "feature_names", None), x, "the prior")
    x = _data.matrix(x, sample_weight, converts=converts)
    belief.checked("prior", prior, x.shape[1])
    check_table_size(prior, x.shape)
    return _data.read(prior.likelihood, x, y, sample_weight, offset, converts=converts), names


def check_table_size(
    prior: Belief, shape: tuple[int, ...], remedy: str = 'use covariance="diagonal"'
) -> None:
    if belief.is_full(prior) and shape[0] * shape[1] > MAX_TABLE:
        raise ValueError(
            f"a full covariance needs x as a dense table, and {shape[0]:,} rows of "
            f"{shape[1]:,} features are past the limit of {MAX_TABLE:,} numbers; {remedy}."
        )


def on_device(rows: Rows, dtype: np.dtype, size: int | None = None) -> Rows:
    """`rows` for a jitted call, padded to `size` if that is given."""
    x = placed(rows.x, dtype, centre=False, rows=size)[0]
    return dataclasses.replace(rows if size is None else rows.padded(size), x=x)


def rounded_count(likelihood: Likelihood, rows: Rows, *others: Any) -> int | None:
    """To how many a compiled call pads `rows`; None if they must stay as they are."""
    *shape, width = rows.x.shape
    if not (math.prod(shape) and buckets.may_pad(rows)) or is_traced(others):
        return None
    # Most of the work is at the nodes, of which fits and narrow predictions use only a part.
    nodes = likelihood.nodes_per_row // 16
    return buckets.bucket(math.prod(shape), nodes if is_sparse(rows.x) else max(width, nodes))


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
