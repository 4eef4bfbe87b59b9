"""Each row's scores, as equally likely values from a posterior's draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import ArrayLike, einsum, standard_deviation
from jlogit._matrix import Sparse, as_dense, map_rows, times
from jlogit._quadrature import cubature
from jlogit.bayes import _draws, _hierarchy
from jlogit.bayes._draws import Draws

# A new group's effects are averaged over about this many pairs of a draw and a node.
_NEW_GROUP_NODES = 1 << 14


def over_draws(
    summarise: Callable[[Array, Any], Any],
    draws: Draws,
    x: Array | Sparse,
    offset: Array,
    groups: Array,
    y: Array | None,
) -> Any:
    """`summarise` applied to each row's equally likely scores, ``(*scores, values)``, and label.

    `groups` has a column for each factor. A group that the draws do not hold gets normal effects
    of their `group_scale`.
    """
    draws, likelihood = _draws.pooled(draws), draws.models.likelihood
    constants = likelihood.constants(draws.models.intercept, draws.models.thresholds).T
    draws = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), draws)
    weights = jnp.concatenate([draws.models.coef, likelihood.lower(constants)[None]])
    flat, shape = weights.reshape(len(weights), -1), weights.shape[1:]
    factors = _draws.factors(draws)
    repeats = max(_NEW_GROUP_NODES // shape[-1], 2) if factors else 1
    is_multiplied = isinstance(x, Sparse) and x.shape[1] > flat.shape[1]

    def row(
        features: Array, offset: Array, columns: list[Array], group: Array, y: ArrayLike
    ) -> Any:
        scores = features if is_multiplied else times(features, flat)
        scores = scores.reshape(shape) + offset[..., None]
        if factors:
            nodes = cubature.even_nodes(offset.size, shape[-1] * repeats)
            nodes = nodes.reshape(offset.size, shape[-1], repeats)
            known, spreads = 0, []
            for k, (effects, scales, _, origin) in enumerate(factors):
                is_known = (group[k] >= 0) & (group[k] < len(effects))
                known += jnp.where(
                    is_known, einsum("e,e...->...", columns[k], effects[group[k]]), 0
                )
                centred = columns[k][:, None] - (0 if origin is None else origin)
                spreads.append(jnp.where(is_known, 0, centred * scales))
            spread = standard_deviation(jnp.concatenate(spreads).T)
            new = (spread[None, :, None] * nodes.astype(scores.dtype)).reshape(*shape, repeats)
            scores = ((scores + known)[..., None] + new).reshape(*shape[:-1], -1)
        if likelihood.has_thresholds:
            scores = jnp.concatenate([jnp.repeat(constants[:-1], repeats, 1), scores[None]])
        return summarise(scores, y)

    # Sparse rows cannot be taken a few at a time, so hold them or their scores, whichever is less.
    rows = times(x, flat) if is_multiplied else as_dense(x, flat.dtype)
    columns = [_hierarchy.varying_columns(x, factor.slopes, flat.dtype) for factor in factors]
    return map_rows(row, rows, offset, columns, groups, y, cost=flat.shape[1] * repeats)
