"""The priors as NumPyro sample sites. Every latent site is standardised, or non-centred."""

from typing import Any, TypeGuard

import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import distributions

from jlogit.bayes import _belief, _priors
from jlogit.bayes._hierarchy import Hierarchy
from jlogit.bayes._priors import Prior, ShrinkagePrior
from jlogit.regression._model import class_shape


def _draw(name: str, distribution: Any, shape: tuple[int, ...]) -> Array:
    return jnp.asarray(numpyro.sample(name, distribution.expand(shape).to_event(len(shape))))


def _half_t(one: Array) -> Any:
    return distributions.FoldedDistribution(distributions.StudentT(3 * one, 0 * one, one))


def _has_tails(prior: Prior) -> TypeGuard[ShrinkagePrior]:
    """Whether the coefficients are not normal once their scales are given."""
    return isinstance(prior, ShrinkagePrior) and prior.family != "horseshoe"


def feature_factors(hierarchy: Hierarchy) -> Array | None:
    """What multiplies each feature's prior scale; None if the scales are fixed."""
    prior, base = hierarchy.prior, _priors.base_of(hierarchy.prior)
    d, one = _belief.num_features(base), jnp.ones((), base.loc.dtype)
    if isinstance(prior, ShrinkagePrior) and prior.global_scale is not None:
        cauchy = distributions.HalfCauchy(one)
        scales = prior.global_scale * _draw("global", cauchy, ()) * _draw("local", cauchy, (d,))
        return scales / jnp.hypot(scales, _priors.feature_scales(base))
    if hierarchy.learn_scale is None:
        return None
    shape = () if hierarchy.learn_scale == "shared" else (d,)
    return jnp.broadcast_to(_draw("scale_factor", _half_t(one), shape), (d,))


def weight_factors(hierarchy: Hierarchy, factors: Array) -> Array:
    """`feature_factors` for every weight."""
    base = _priors.base_of(hierarchy.prior)
    padded = jnp.pad(factors, (0, int(base.fit_intercept)), constant_values=1)
    return jnp.repeat(padded, base.num_classes or 1)


def whitened(hierarchy: Hierarchy) -> Array:
    """The weights in units of their prior scales."""
    prior, base = hierarchy.prior, _priors.base_of(hierarchy.prior)
    size, one = len(base.loc), jnp.ones((), base.loc.dtype)
    normal = distributions.Normal(0 * one, one)
    if not _has_tails(prior):
        return _draw("whitened", normal, (size,))
    if prior.df is None:
        heavy = distributions.Laplace(0 * one, one)
    else:
        heavy = distributions.StudentT(prior.df, 0 * one, one)
    count = _priors.num_coefficients(base)
    parts = [_draw("whitened", heavy, (count,))]
    if base.fit_intercept:
        parts.append(_draw("whitened_intercept", normal, (size - count,)))
    return jnp.concatenate(parts)


def split_whitened(hierarchy: Hierarchy, values: Array) -> dict[str, Array]:
    """The sites at which `whitened` returns `values`."""
    prior = hierarchy.prior
    if not _has_tails(prior):
        return {"whitened": values}
    count = _priors.num_coefficients(prior.base)
    return {"whitened": values[:count], "whitened_intercept": values[count:]}


def group_effects(hierarchy: Hierarchy) -> tuple[Array, Array] | tuple[None, None]:
    """Each group's effects, and each effect's standard deviation among groups."""
    if hierarchy.group_scale is None:
        return None, None
    one, shape = jnp.ones((), hierarchy.group_scale.dtype), hierarchy.group_scale.shape
    classes = class_shape(_priors.base_of(hierarchy.prior).num_classes)
    scales = hierarchy.group_scale * _draw("group_scale_factor", _half_t(one), shape)
    normal = distributions.Normal(0 * one, one)
    standard = _draw("group_whitened", normal, (hierarchy.num_groups, *shape, *classes))
    return standard * scales.reshape(*shape, *[1] * len(classes)), scales
