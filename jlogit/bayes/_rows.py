"""Labelled rows, as the Bayesian learners take them."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlogit import _labels
from jlogit._core import control
from jlogit._core.arrays import AnyArray
from jlogit._core.records import record
from jlogit._matrix import Sparse, placed
from jlogit.bayes import _belief
from jlogit.bayes._evidence import Evidence, evidence_of
from jlogit.regression import _inputs
from jlogit.regression._model import class_shape

# A full covariance works on a dense table of rows by weights, whatever the form of x.
MAX_TABLE = 2**32


@record
class Rows:
    x: Any
    y: AnyArray
    weight: AnyArray | None
    offset: AnyArray | None


@record
class CleanRows:
    """Rows of one float dtype, all finite. `y` holds proportions, or is one-hot for softmax.

    `x` is a dense matrix, unless `checked` was told to let a `Sparse` through.
    """

    x: Float[Array, "rows features"]
    y: Float[Array, " rows *classes"]
    weight: Float[Array, " rows"]
    offset: Float[Array, " rows *classes"]


def checked(
    name: str, belief: Any, x: Any, y: Any, sample_weight: Any, offset: Any, *, sparse: bool = False
) -> Rows:
    """The arguments as arrays, if their shapes fit each other and `belief`."""
    x = _inputs.matrix(x) if sparse else _inputs.table(x)
    dtype, rows = _belief.checked(name, belief, x.shape[1]).loc.dtype, x.shape[:1]
    check_size(belief, rows[0])
    return Rows(
        placed(x, dtype, centre=False)[0],
        _inputs.labels(y, rows),
        _inputs.weights(sample_weight, rows),
        _inputs.offsets(offset, rows, belief.num_classes),
    )


def check_size(
    belief: _belief.Belief, rows: int, remedy: str = 'use covariance="diagonal"'
) -> None:
    """Refuse rows that a full covariance would turn into too large a dense table."""
    columns = _belief.num_features(belief)
    if not belief.is_diagonal and rows * columns > MAX_TABLE:
        raise ValueError(
            f"a full covariance needs x as a dense table, and {rows:,} rows of {columns:,} "
            f"features are past the limit of {MAX_TABLE:,} numbers; {remedy}."
        )


def cleaned(
    rows: Rows, dtype: np.dtype, num_classes: int | None = None
) -> tuple[CleanRows, Bool[Array, " rows"]]:
    """Rows in canonical form with bad ones turned into padding, and which those were."""
    count, classes = len(rows.y), class_shape(num_classes)
    if num_classes is None:
        y = _labels.proportions(rows.y, dtype, rows.weight)
    else:
        labels = _labels.class_indices(rows.y, num_classes)[:, None]
        y = jnp.where(labels < 0, jnp.nan, labels == jnp.arange(num_classes)).astype(dtype)
    weight = jnp.ones(count, dtype) if rows.weight is None else jnp.asarray(rows.weight, dtype)
    offset = jnp.zeros_like(y) if rows.offset is None else jnp.full_like(y, rows.offset)
    is_good = jnp.isfinite(y + offset).all(tuple(range(1, y.ndim)))
    is_good &= jnp.isfinite(weight) & (weight > 0)
    x = rows.x
    if not isinstance(x, Sparse):
        x = jnp.asarray(x, dtype)
        is_good &= jnp.isfinite(x).all(1)
        x = jnp.where(is_good[:, None], x, 0)
    y, offset = (jnp.where(is_good.reshape(count, *[1] * len(classes)), v, 0) for v in (y, offset))
    clean = CleanRows(cast(Array, x), y, jnp.where(is_good, weight, 0), offset)
    return clean, ~is_good & (weight != 0)


@control.jit
def has_bad_row(belief: _belief.Belief, rows: Rows) -> Bool[Array, ""]:
    return cleaned(rows, belief.loc.dtype, belief.num_classes)[1].any()


def evidence(belief: _belief.Belief, rows: CleanRows) -> Evidence:
    """The rows in the coordinates where `belief` is standard normal."""
    return evidence_of(belief, rows.x, rows.y, rows.weight, rows.offset)


def check_values(prior: _belief.Belief, x: Any, rows: Rows) -> None:
    """Raise for the first bad value; `x` is as the caller gave it."""
    dtype = prior.loc.dtype
    _belief.check_values("prior", prior)
    x = rows.x if isinstance(rows.x, Sparse) else _inputs.table(x)
    _inputs.check_rows(x, rows.y, rows.weight, prior.num_classes, dtype)
    _inputs.check_finite("offset", rows.offset, dtype)
