"""The posterior of each row's scores, as a normal distribution or as equally likely values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.arrays import einsum, root_of, standard_deviation
from jlogit._matrix import Sparse
from jlogit.bayes import _belief, _cubature, _design, _draws, _hierarchy, _origin
from jlogit.bayes._belief import Belief
from jlogit.bayes._draws import Draws
from jlogit.bayes._quadrature import over_rows

# A new group's effects are averaged over about this many pairs of a draw and a node.
_NEW_GROUP_NODES = 1 << 14


def moments(belief: Belief, x: Array | Sparse, offset: Array) -> tuple[Array, Array]:
    """The mean of each row's scores, and their standard deviation or `_cubature` spread."""
    classes = belief.num_classes
    loc, root = _belief.by_feature(belief.loc, classes), _belief.by_feature(belief.root, classes)
    means = _design.times(x, loc) + offset
    x = _origin.shifted(x, belief.origin)
    if belief.is_diagonal:
        return means, root_of(_design.times(x, root**2, squared=True))
    if classes is None:
        return means, standard_deviation(_design.times(x, root))
    contrasts = (root[:, 1:] - root[:, :1]).reshape(len(root), -1)

    def spread(row: Array) -> Array:
        loadings = _design.times(row, contrasts).reshape(classes - 1, -1)
        return _cubature.with_reference(_cubature.triangular_root(loadings))

    return means, over_rows(spread, _design.dense(x, loc.dtype), cost=contrasts.shape[1])


def over_draws(
    summarise: Callable[[Array], Any],
    draws: Draws,
    x: Array | Sparse,
    offset: Array,
    groups: Array,
) -> Any:
    """`summarise` applied to each row's equally likely scores, ``(*classes, values)``.

    A row whose group the draws do not hold gets normal effects of their `group_scale`.
    """
    draws = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), _draws.pooled(draws))
    weights = jnp.concatenate([draws.models.coef, draws.models.intercept[None]])
    flat, shape = weights.reshape(len(weights), -1), weights.shape[1:]
    effects, scales = draws.group_effects, draws.group_scale
    centres = 0 if draws.group_origin is None else draws.group_origin
    repeats = 1 if effects is None else max(_NEW_GROUP_NODES // shape[-1], 2)
    is_multiplied = isinstance(x, Sparse) and x.shape[1] > flat.shape[1]

    def row(features: Array, offset: Array, columns: Array, group: Array) -> Any:
        scores = features if is_multiplied else _design.times(features, flat)
        scores = scores.reshape(shape) + offset[..., None]
        if effects is not None and scales is not None:
            nodes = _cubature.even_nodes(offset.size, shape[-1] * repeats)
            nodes = nodes.reshape(offset.size, shape[-1], repeats)
            spreads = ((columns[:, None] - centres) * scales).T
            new = standard_deviation(spreads)[None, :, None] * nodes.astype(scores.dtype)
            new = new.reshape(*shape, repeats)
            own = einsum("e,e...->...", columns, effects[group])[..., None]
            added = jnp.where((group >= 0) & (group < len(effects)), own, new)
            scores = (scores[..., None] + added).reshape(*shape[:-1], -1)
        return summarise(scores)

    # Sparse rows cannot be taken a few at a time, so hold them or their scores, whichever is less.
    rows = _design.times(x, flat) if is_multiplied else _design.dense(x, flat.dtype)
    columns = _hierarchy.varying_columns(x, draws.slopes, flat.dtype)
    return over_rows(row, rows, offset, columns, groups, cost=flat.shape[1] * repeats)
