"""The priors as NumPyro sample sites. Every latent site is standardised, or non-centred.

A prior on centred columns depends on the rows. What a site's value means must not, or draws would
predict wrongly on new rows. So the sites are for the columns as given, and only their
distribution takes the `origin`.
"""

import math
from typing import Any, TypeGuard

import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import distributions

from jlogit._gaussian import belief
from jlogit.bayes import _priors
from jlogit.bayes._distribution import Uncentred
from jlogit.bayes._hierarchy import Factor, Hierarchy
from jlogit.bayes._priors import Prior, ShrinkagePrior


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
    d, one = belief.num_features(base), jnp.ones((), base.loc.dtype)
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
    return belief.per_weight(base, factors)


def whitened(
    hierarchy: Hierarchy, origin: Array | None = None, factors: Array | None = None
) -> Array:
    """The weights in units of their prior scales, which `factors` multiply."""
    prior, base = hierarchy.prior, _priors.base_of(hierarchy.prior)
    size, one = len(base.loc), jnp.ones((), base.loc.dtype)
    normal = distributions.Normal(0 * one, one)
    count, classes = belief.num_coefficients(base), math.prod(base.likelihood.coef_shape)
    if origin is not None:
        scales = _priors.feature_scales(base) * (1 if factors is None else factors)
        # A first threshold is minus an intercept.
        sign = -1 if base.likelihood.has_thresholds else 1
        origin = sign * origin * scales / belief.marginal_sds(base)[count]
    if not _has_tails(prior):
        if origin is None:
            return _draw("whitened", normal, (size,))
        padded = jnp.pad(origin, (0, size // classes - len(origin)))
        return _draw("whitened", Uncentred((size,), padded, len(origin), classes), ())
    if prior.df is None:
        heavy = distributions.Laplace(0 * one, one)
    else:
        heavy = distributions.StudentT(prior.df, 0 * one, one)
    parts = [_draw("whitened", heavy, (count,))]
    if origin is not None:
        mean = -(origin[:, None] * parts[0].reshape(len(origin), classes)).sum(0)
        normal = distributions.Normal(jnp.pad(mean, (0, base.likelihood.num_shared)), one)
    if base.fit_intercept:
        parts.append(_draw("whitened_intercept", normal, (size - count,)))
    return jnp.concatenate(parts)


def split_whitened(hierarchy: Hierarchy, values: Array) -> dict[str, Array]:
    """The sites at which `whitened` returns `values`."""
    prior = hierarchy.prior
    if not _has_tails(prior):
        return {"whitened": values}
    count = belief.num_coefficients(prior.base)
    intercept = {"whitened_intercept": values[count:]} if prior.base.fit_intercept else {}
    return {"whitened": values[:count]} | intercept


def group_scale(factor: Factor) -> Array:
    """Each effect's standard deviation among groups."""
    one, shape = jnp.ones((), factor.scale.dtype), factor.scale.shape
    return factor.scale * _draw(f"group_scale_factor{factor.suffix}", _half_t(one), shape)


def group_effects(
    hierarchy: Hierarchy, factor: Factor, scales: Array, origin: Array | None = None
) -> Array:
    """Each group's effects, given their `group_scale` and any `_hierarchy.group_origin`."""
    classes = _priors.base_of(hierarchy.prior).likelihood.coef_shape
    name, shape = f"group_whitened{factor.suffix}", (factor.num_groups, len(scales), *classes)
    if origin is None:
        one = jnp.ones((), scales.dtype)
        standard = _draw(name, distributions.Normal(0 * one, one), shape)
    else:
        uncentred = Uncentred(shape, origin * scales / scales[0], 0, math.prod(classes))
        standard = _draw(name, uncentred, ())
    return standard * along_effects(scales, standard)


def along_effects(values: Array, effects: Array) -> Array:
    """One number per effect, shaped to multiply `effects` of ``(groups, effects, *classes)``."""
    return values.reshape(1, -1, *[1] * (effects.ndim - 2))
