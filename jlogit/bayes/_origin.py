"""Moving between the columns as given and the columns less an origin.

A prior that jlogit chooses is on the intercept of centred columns, as in rstanarm. On the raw
intercept it would also hold back the slope of any column far from zero, such as a year. So a fit
moves the rows to their mean, and moves its result back. Only the intercept changes on the way.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import AnyArray
from jlogit._matrix import Sparse
from jlogit.bayes import _belief, _design
from jlogit.bayes._belief import Belief
from jlogit.bayes._rows import CleanRows


def column_means(x: Array | Sparse, weight: Array) -> Array:
    """The weighted mean of the rows, or zero if none has any weight."""
    if not isinstance(x, Sparse):
        x = jnp.where(weight[:, None] > 0, x, 0)
    total = weight.sum()
    return _design.transposed_times(x, weight / jnp.where(total > 0, total, 1), intercept=False)


def shifted(x: Any, origin: AnyArray | None) -> Any:
    """``x - origin``. A `Sparse` stays as sparse as it was."""
    if origin is None:
        return x
    if isinstance(x, Sparse):
        return dataclasses.replace(x, origin=x.origin - origin)
    return x - origin[None, :]


def centred(
    prior: Belief, rows: CleanRows, *, is_on_centred: bool
) -> tuple[Belief, CleanRows, Array | None]:
    """The same problem with a prior that has no origin, and the origin taken from the rows.

    If `is_on_centred`, `prior` already describes the weights of the centred columns.
    """
    origin = prior.origin
    if is_on_centred:
        origin = column_means(rows.x, rows.weight)
    elif origin is not None:
        loc = _belief.uncentred_weights(prior.loc, -origin, prior.num_classes)
        prior = dataclasses.replace(prior, loc=loc, origin=None)
    return prior, dataclasses.replace(rows, x=shifted(rows.x, origin)), origin


def uncentred(belief: Belief, origin: Any) -> Belief:
    """A belief about the weights of ``x - origin``, as one about those of `x`."""
    if origin is None:
        return belief
    loc = _belief.uncentred_weights(belief.loc, origin, belief.num_classes)
    belief = dataclasses.replace(belief, loc=loc, origin=origin)
    return belief if belief.is_diagonal else _belief.with_full_root(belief)
