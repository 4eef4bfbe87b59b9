"""Assumed density filtering: learn a row by matching the mean and variance of its score."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._arrays import matmul, select, weighted
from jlogit.bayes._belief import Belief, whiten
from jlogit.bayes._quadrature import log_predictive, over_rows, standard_deviation, tilted_moments
from jlogit.bayes._rows import CleanRows


def filter_rows(belief: Belief, rows: CleanRows) -> tuple[Belief, Float[Array, " rows"]]:
    """The belief after the rows, and each row's loss before it was learned."""

    def step(belief: Belief, row: CleanRows) -> tuple[Belief, tuple[Array, Array]]:
        mean, loadings = whiten(belief, row.x, row.offset)
        sd = standard_deviation(loadings)
        shift, shrink = tilted_moments(belief.link, mean, sd, row.y, row.weight)
        direction = loadings / jnp.where(sd > 0, sd, 1)
        column = matmul(belief.root, direction)
        learned = dataclasses.replace(
            belief,
            loc=belief.loc + shift * column,
            root=belief.root + (shrink - 1) * column[:, None] * direction,
        )
        return select((row.weight > 0) & jnp.isfinite(shift), learned, belief), (mean, sd)

    belief, (means, sds) = lax.scan(step, belief, rows)
    positive, negative = over_rows(partial(log_predictive, belief.link), means, sds)
    return belief, -weighted(rows.y, positive) - weighted(1 - rows.y, negative)
