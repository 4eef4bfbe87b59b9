"""Labelled rows, as the Bayesian learners take them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlogit import _labels
from jlogit._arrays import AnyArray, record
from jlogit._matrix import to_device
from jlogit.bayes import _belief
from jlogit.bayes._variational import Evidence
from jlogit.regression import _inputs


@record
class Rows:
    x: AnyArray
    y: AnyArray
    weight: AnyArray | None
    offset: AnyArray | None


@record
class CleanRows:
    """Rows of one float dtype, all finite, with `y` as proportions."""

    x: Float[Array, "rows features"]
    y: Float[Array, " rows"]
    weight: Float[Array, " rows"]
    offset: Float[Array, " rows"]


def checked(name: str, belief: Any, x: Any, y: Any, sample_weight: Any, offset: Any) -> Rows:
    """The arguments as arrays, if their shapes fit each other and `belief`."""
    x = _inputs.table(x)
    dtype, rows = _belief.checked(name, belief, x.shape[1]).loc.dtype, x.shape[:1]
    return Rows(
        to_device(x, dtype, centre=False)[0],
        _inputs.labels(y, rows),
        _inputs.weights(sample_weight, rows),
        _inputs.offsets(offset, rows, None),
    )


def cleaned(rows: Rows, dtype: np.dtype) -> tuple[CleanRows, Bool[Array, " rows"]]:
    """Rows in canonical form with bad ones turned into padding, and which those were."""
    x, y = jnp.asarray(rows.x, dtype), _labels.proportions(rows.y, dtype, rows.weight)
    weight = jnp.ones_like(y) if rows.weight is None else jnp.asarray(rows.weight, dtype)
    offset = jnp.zeros_like(y) if rows.offset is None else jnp.full_like(y, rows.offset)
    is_good = jnp.isfinite(x).all(1) & jnp.isfinite(y + weight + offset) & (weight > 0)
    y, kept, offset = (jnp.where(is_good, values, 0) for values in (y, weight, offset))
    return CleanRows(jnp.where(is_good[:, None], x, 0), y, kept, offset), ~is_good & (weight != 0)


def evidence(belief: _belief.Belief, rows: CleanRows) -> Evidence:
    """The rows in the coordinates where `belief` is standard normal."""
    return Evidence(*_belief.whiten(belief, rows.x, rows.offset), rows.y, rows.weight, belief.link)
