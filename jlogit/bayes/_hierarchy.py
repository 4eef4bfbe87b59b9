"""What a sampled model consists of besides its data, and the checks of that."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import _data
from jlogit._core import checks
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_indices,
    class_indices,
    describe_first,
    float_dtype,
    is_traced,
)
from jlogit._core.records import record, static
from jlogit._matrix import Sparse, times
from jlogit.bayes import _priors
from jlogit.bayes._normal import normal_prior
from jlogit.bayes._priors import Prior, ShrinkagePrior

# One draw of this many effects takes 400 MB. More come from using identifiers as group numbers.
_MAX_EFFECTS = 10**8


@record
class Hierarchy:
    """A prior on the shared weights, and what is learned above it.

    Attributes:
        group_scale: The scale of the prior on each effect's spread; None without groups.
        is_centred: Whether the priors on the intercept and its effects are for centred columns.
    """

    prior: Prior
    group_scale: Float[Array, " effects"] | None = None
    num_groups: int = static(0)
    slopes: tuple[int, ...] = static(())
    learn_scale: str | None = static(None)
    is_centred: bool = static(False)


def fixed(prior: Prior) -> Hierarchy:
    """The hierarchy in which nothing is learned above `prior`."""
    return Hierarchy(prior, is_centred=_priors.is_centred(prior))


def checked(
    prior: Prior | None,
    x: AnyArray | Sparse,
    groups: ArrayLike | None,
    num_groups: int | None,
    slopes: Sequence[int],
    group_scale: Any,
    learn_scale: str | None,
    sample_weight: ArrayLike | None,
) -> tuple[Hierarchy, AnyArray | None]:
    """The arguments of a hierarchical model, and `groups` as an array."""
    count, width = x.shape
    is_centred = prior is None or _priors.is_centred(prior)
    if prior is None:
        scale = jnp.asarray(_priors.DEFAULT_SCALE, float_dtype(x))
        prior = normal_prior(width, scale=scale, covariance="diagonal")
    prior = _priors.checked(prior, width)
    base = _priors.base_of(prior)
    _check_learn_scale(prior, learn_scale)
    columns = _columns(slopes, width)
    if groups is None:
        if columns or num_groups is not None:
            raise ValueError("groups is None, but num_groups or slopes is given; pass the groups.")
        if learn_scale is None:
            raise ValueError("give groups or learn_scale, or use bayes.nuts for a fixed prior.")
        return Hierarchy(prior, learn_scale=learn_scale, is_centred=is_centred), None
    num_groups, classes = (
        checks.count("num_groups", num_groups),
        math.prod(base.likelihood.coef_shape),
    )
    if (effects := num_groups * (1 + len(columns)) * classes) > _MAX_EFFECTS:
        raise ValueError(
            f"{num_groups:,} groups have {effects:,} effects, past the limit of {_MAX_EFFECTS:,}; "
            "number the groups from 0 with np.unique(return_inverse=True), or list fewer slopes."
        )
    scales = _priors.positive("group_scale", group_scale, base.loc.dtype, 1 + len(columns))
    groups = group_indices(groups, (count,))
    if (weight := _data.weights(sample_weight, (count,))) is not None:
        groups = (jnp if is_traced(groups, weight) else np).where(weight != 0, groups, 0)
    if not is_traced(groups):
        with jax.ensure_compile_time_eval():
            check_groups(groups, class_indices(groups, num_groups) < 0, f"0 to {num_groups - 1}")
    return Hierarchy(prior, scales, num_groups, columns, learn_scale, is_centred), groups


def _columns(slopes: Sequence[int], width: int) -> tuple[int, ...]:
    given = np.asarray(slopes)
    # A mask of bools would pass for the columns 0 and 1.
    is_indices = given.ndim == 1 and (given.size == 0 or given.dtype.kind in "iu")
    if not is_indices or len(np.intersect1d(given, np.arange(width))) < len(given):
        raise ValueError(f"slopes is {slopes!r}; list distinct columns from 0 to {width - 1}.")
    return tuple(given.tolist())


def _check_learn_scale(prior: Prior, learn_scale: str | None) -> None:
    if learn_scale is None:
        return
    checks.choice("learn_scale", learn_scale, ("shared", "per_feature"))
    if isinstance(prior, ShrinkagePrior) and prior.family == "horseshoe":
        raise ValueError("the horseshoe learns its own scales; leave out learn_scale.")
    base = _priors.base_of(prior)
    if base.rank:
        raise ValueError("learn_scale cannot take a prior with covariance='low_rank'.")
    root = base.root
    if root.ndim == 2 and not is_traced(root) and np.any(root - np.diag(np.diag(root))):
        raise ValueError("learn_scale needs a prior of independent weights, as from normal_prior.")


def group_indices(groups: Any, rows: tuple[int, ...]) -> AnyArray:
    if not is_traced(groups) and any(isinstance(g, str) for g in np.ravel(groups)[:1]):
        raise ValueError("groups holds text; number them with np.unique(return_inverse=True).")
    groups = as_indices("groups", groups)
    if groups.shape != rows:
        raise ValueError(f"groups has shape {groups.shape}, expected {rows}; give one per row.")
    return groups


def check_groups(groups: AnyArray, is_bad: Any, allowed: str) -> None:
    if is_bad.any():
        raise ValueError(
            f"{describe_first('groups', groups, is_bad)}; groups are the integers {allowed}."
        )


def varying_columns(x: Array | Sparse, slopes: tuple[int, ...], dtype: np.dtype) -> Array:
    """What multiplies each effect of a row's group: 1, then the columns in `slopes`."""
    picks = jnp.arange(x.shape[1] + 1)[:, None] == jnp.array([x.shape[1], *slopes])
    return times(x, picks.astype(dtype))


def group_origin(hierarchy: Hierarchy, origin: Array | None) -> Array | None:
    """What centring takes from the `varying_columns`; None if nothing."""
    if origin is None or not (hierarchy.is_centred and hierarchy.slopes):
        return None
    return jnp.pad(origin[np.array(hierarchy.slopes)], (1, 0))


def group_scores(effects: Array, columns: Array, groups: Array) -> Array:
    """What effects ``(groups, effects, *classes)`` add to the scores; NaN for a bad group."""
    index = class_indices(groups, len(effects))
    own = effects.at[index].get(mode="fill", wrap_negative_indices=False)
    return (own * columns.reshape(*columns.shape, *[1] * (effects.ndim - 2))).sum(1)
