"""What a sampled model consists of besides its data, and the checks of that."""

import math
from collections.abc import Sequence
from typing import Any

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
class Factor:
    """One way of grouping the rows.

    Attributes:
        scale: The scale of the prior on each effect's spread.
        suffix: What follows the names of its sites: nothing, or "_0", "_1"... in a list of factors.
    """

    scale: Float[Array, " effects"]
    num_groups: int = static()
    slopes: tuple[int, ...] = static()
    suffix: str = static()

    @property
    def num_effects(self) -> int:
        return self.num_groups * (1 + len(self.slopes))


@record
class Hierarchy:
    """A prior on the shared weights, and what is learned above it.

    Attributes:
        is_centred: Whether the priors on the intercept and its effects are for centred columns.
    """

    prior: Prior
    factors: tuple[Factor, ...] = ()
    learn_scale: str | None = static(None)
    is_centred: bool = static(False)

    def as_given(self, per_factor: Sequence[Any]) -> Any:
        """A tuple if the caller listed factors, and otherwise the one value or None."""
        if not self.factors:
            return None
        return tuple(per_factor) if self.factors[0].suffix else per_factor[0]


def fixed(prior: Prior) -> Hierarchy:
    """The hierarchy in which nothing is learned above `prior`."""
    return Hierarchy(prior, is_centred=_priors.is_centred(prior))


def checked(
    prior: Prior | None,
    x: AnyArray | Sparse,
    groups: Any,
    num_groups: Any,
    slopes: Any,
    group_scale: Any,
    learn_scale: str | None,
    sample_weight: ArrayLike | None,
) -> tuple[Hierarchy, AnyArray | None]:
    """The arguments of a hierarchical model, and `groups` as an array ``(rows, factors)``."""
    count, width = x.shape
    is_centred = prior is None or _priors.is_centred(prior)
    if prior is None:
        scale = jnp.asarray(_priors.DEFAULT_SCALE, float_dtype(x))
        prior = normal_prior(width, scale=scale, covariance="diagonal")
    prior = _priors.checked(prior, width)
    base = _priors.base_of(prior)
    _check_learn_scale(prior, learn_scale)
    if groups is None:
        if num_groups is not None or _columns(slopes, width):
            raise ValueError("groups is None, but num_groups or slopes is given; pass the groups.")
        if learn_scale is None:
            raise ValueError("give groups or learn_scale, or use bayes.nuts for a fixed prior.")
        return Hierarchy(prior, learn_scale=learn_scale, is_centred=is_centred), None
    is_listed, factors = np.ndim(num_groups) == 1 and len(num_groups) > 0, []
    given = num_groups, slopes, group_scale
    for k, (size, own, scale) in enumerate(_per_factor(*given) if is_listed else [given]):
        columns, size = _columns(own, width), checks.count("num_groups", size)
        scales = _priors.positive("group_scale", scale, base.loc.dtype, 1 + len(columns))
        factors.append(Factor(scales, size, columns, f"_{k}" * is_listed))
    sizes, classes = [f.num_groups for f in factors], math.prod(base.likelihood.coef_shape)
    if (effects := classes * sum(factor.num_effects for factor in factors)) > _MAX_EFFECTS:
        raise ValueError(
            f"{sum(sizes):,} groups have {effects:,} effects, past the limit of {_MAX_EFFECTS:,}; "
            "number the groups from 0 with np.unique(return_inverse=True), or list fewer slopes."
        )
    groups = group_indices(groups, (count,), len(factors) if is_listed else None)
    if (weight := _data.weights(sample_weight, (count,))) is not None:
        groups = (jnp if is_traced(groups, weight) else np).where(weight[:, None] != 0, groups, 0)
    if not is_traced(groups):
        check_groups(groups, sizes)
    return Hierarchy(prior, tuple(factors), learn_scale, is_centred), groups


def _per_factor(num_groups: Sequence[Any], slopes: Any, scale: Any) -> list[tuple[Any, ...]]:
    """Each factor's arguments. One list of slopes, or one scale, serves for all."""
    count = len(num_groups)
    slopes = slopes if np.iterable(slopes) and any(map(np.iterable, slopes)) else [slopes] * count
    scale = scale if np.iterable(scale) else [scale] * count
    for name, values in ("slopes", slopes), ("group_scale", scale):
        if len(values) != count:
            raise ValueError(f"{name} is {values}; give an entry for each of the {count} factors.")
    return list(zip(num_groups, slopes, scale, strict=True))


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


def group_indices(groups: Any, rows: tuple[int, ...], factors: int | None = None) -> AnyArray:
    """The groups as ``(*rows, factors)``, from such a table or a list of its columns.

    If `factors` is None, `groups` is the array of the only factor.
    """
    if factors is None:
        return _indices("groups", groups, rows)[..., None]
    if not isinstance(groups, list | tuple):
        return _indices("groups", groups, (*rows, factors))
    if len(groups) != factors:
        raise ValueError(
            f"groups is a list of {len(groups)}; give an array for each of the {factors} factors."
        )
    parts = [_indices(f"groups[{k}]", part, rows) for k, part in enumerate(groups)]
    return (jnp if is_traced(parts) else np).stack(parts, -1)


def _indices(name: str, groups: Any, shape: tuple[int, ...]) -> AnyArray:
    if not is_traced(groups) and any(isinstance(g, str) for g in np.ravel(groups)[:1]):
        raise ValueError(f"{name} holds text; number them with np.unique(return_inverse=True).")
    groups = as_indices(name, groups)
    if groups.shape != shape:
        raise ValueError(
            f"{name} has shape {groups.shape}, expected {shape}; give one per row for each factor "
            "whose size is in num_groups."
        )
    return groups if is_traced(groups) else np.asarray(groups)


def check_groups(groups: AnyArray, sizes: Sequence[int] | None = None) -> None:
    """Raise for a concrete group outside its factor's size or, without `sizes`, below -1."""
    for k, own in enumerate(np.moveaxis(np.asarray(groups), -1, 0)):
        low, high = (-1.0, np.inf) if sizes is None else (0, sizes[k])
        allowed = "from 0, and -1 for a new one" if sizes is None else f"0 to {high - 1}"
        if (is_bad := ~((own >= low) & (own < high) & (own == np.floor(own)))).any():
            where = f" in factor {k}" * (groups.shape[-1] > 1)
            found = describe_first("groups", own, is_bad)
            raise ValueError(f"{found}{where}; groups are the integers {allowed}.")


def varying_columns(x: Array | Sparse, slopes: tuple[int, ...], dtype: np.dtype) -> Array:
    """What multiplies each effect of a row's group: 1, then the columns in `slopes`."""
    picks = jnp.arange(x.shape[1] + 1)[:, None] == jnp.array([x.shape[1], *slopes])
    return times(x, picks.astype(dtype))


def group_origin(hierarchy: Hierarchy, factor: Factor, origin: Array | None) -> Array | None:
    """What centring takes from the `varying_columns`; None if nothing."""
    if origin is None or not (hierarchy.is_centred and factor.slopes):
        return None
    return jnp.pad(origin[np.array(factor.slopes)], (1, 0))


def group_scores(effects: Array, columns: Array, groups: Array) -> Array:
    """What effects ``(groups, effects, *classes)`` add to the scores; NaN for a bad group."""
    index = class_indices(groups, len(effects))
    own = effects.at[index].get(mode="fill", wrap_negative_indices=False)
    return (own * columns.reshape(*columns.shape, *[1] * (effects.ndim - 2))).sum(1)
