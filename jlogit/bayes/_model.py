"""The Bayesian models as NumPyro programs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jlogit import _data
from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike
from jlogit._data import frames
from jlogit._gaussian import belief
from jlogit._matrix import (
    MatrixLike,
    Sparse,
    column_means,
)
from jlogit.bayes import _hierarchy, _priors
from jlogit.bayes._hierarchy import Hierarchy
from jlogit.bayes._priors import Prior
from jlogit.regression import Logistic, scores


def numpyro_model(
    prior: Prior,
    x: MatrixLike,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    subsample_size: int | None = None,
) -> Logistic:
    """The model of `nuts` and `svi`, with jlogit's likelihood, for any of NumPyro's methods.

    Its latent site ``"whitened"`` holds the weights in units of their prior, which suits guides
    and samplers whatever that prior's shape. ``"coef"``, ``"intercept"`` and any
    ``"thresholds"`` are deterministic sites, and ``"y"`` is observed, or drawn if `y` is None. It
    returns the drawn model, so other models can call it. A NaN in `x` or `offset` raises
    `ValueError`; if they are traced, that row's log-probability is NaN and its drawn label -1.

    With `subsample_size`, the plate ``"rows"`` draws that many rows and scales their
    log-probability to stand for all, as stochastic variational inference needs.

    To predict from `nuts`, give `Predictive` the result's `latent_sites`. Values for ``"coef"``
    and ``"intercept"`` do as well, if NumPyro is told to condition on deterministic sites.
    """
    frames.agreed(getattr(_priors.base_of(prior), "feature_names", None), x, "the prior")
    x = _data.matrix(x, sample_weight)
    hierarchy = _hierarchy.fixed(_priors.checked(prior, x.shape[1]))
    return _program(hierarchy, x, y, None, sample_weight, offset, subsample_size)


def hierarchical_model(
    x: MatrixLike,
    y: ArrayLike | None = None,
    groups: ArrayLike | Sequence[ArrayLike] | None = None,
    *,
    num_groups: int | Sequence[int] | None = None,
    prior: Prior | None = None,
    slopes: Sequence[int] | Sequence[Sequence[int]] = (),
    group_scale: ArrayLike = 1.0,
    learn_scale: str | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    subsample_size: int | None = None,
) -> Logistic:
    """The model of `hierarchical`, with the same arguments, as a NumPyro program.

    Besides the sites of `numpyro_model` it records those that apply of ``"coef_scale"``,
    ``"group_effects"`` and ``"group_scale"``. For a list of factors, those two names end in
    ``_0``, ``_1`` and so on. It returns the model that the groups share.
    """
    frames.agreed(getattr(_priors.base_of(prior), "feature_names", None), x, "the prior")
    x = _data.matrix(x, sample_weight)
    parts = _hierarchy.checked(
        prior, x, groups, num_groups, slopes, group_scale, learn_scale, sample_weight
    )
    return _program(parts[0], x, y, parts[1], sample_weight, offset, subsample_size)


@control.default_promotion
def _program(
    hierarchy: Hierarchy,
    x: Any,
    y: Any,
    groups: Any,
    sample_weight: Any,
    offset: Any,
    subsample_size: int | None,
) -> Logistic:
    # NumPyro is slow to import, and only models and samplers need it.
    import numpyro

    from jlogit._numpyro.distributions import Labels
    from jlogit.bayes import _sites

    base = _priors.base_of(hierarchy.prior)
    likelihood, dtype = base.likelihood, base.loc.dtype
    given = _data.read(likelihood, x, y, sample_weight, offset, has_labels=y is not None)
    # NumPyro traces the weights, so `scores` would return NaN for a bad value and not raise.
    dataclasses.replace(given, y=None).raise_cause(likelihood, dtype)
    weight, offset, rows = given.weight, given.offset, x.shape[:1]
    if weight is not None and offset is not None:
        counted = (weight != 0).reshape(-1, *[1] * len(likelihood.coef_shape))
        offset = jnp.where(counted | jnp.isfinite(offset), offset, 0)
    x = given.with_tame_padding().x
    rows_of_x = x if isinstance(x, Sparse) else jnp.asarray(x, dtype)
    origin = None
    if hierarchy.is_centred:
        counts = jnp.ones(rows, dtype) if weight is None else jnp.asarray(weight, dtype)
        origin = column_means(rows_of_x, counts)

    def recorded(name: str, value: Any) -> Any:
        # A handler may substitute another value, and the rest of the model must use that one.
        return jnp.asarray(numpyro.deterministic(name, value))

    factors = _sites.feature_factors(hierarchy)
    if factors is not None:
        scales = _priors.feature_scales(base)
        factors = recorded("coef_scale", factors * scales) / jnp.where(scales > 0, scales, 1)
    whitened = _sites.whitened(hierarchy, origin, factors)
    if factors is not None:
        whitened *= _sites.weight_factors(hierarchy, factors)
    model = belief.to_model(base, belief.colour(base, whitened))
    coef, intercept = recorded("coef", model.coef), recorded("intercept", model.intercept)
    thresholds = None if model.thresholds is None else recorded("thresholds", model.thresholds)
    model = dataclasses.replace(model, coef=coef, intercept=intercept, thresholds=thresholds)
    observed = None if y is None else jnp.asarray(given.y)
    if subsample_size is not None:
        subsample_size = checks.count("subsample_size", subsample_size, 1, rows[0])
        # A subsample could miss a bad label, or give the wrong position for it.
        given.raise_cause(likelihood, dtype)
    plate = numpyro.plate("rows", rows[0], subsample_size)

    def picked(values: Any) -> Any:
        if subsample_size is None or np.ndim(values) == 0:
            return values
        with plate as indices:
            return jnp.asarray(values)[indices]

    # Sparse rows cannot be picked, so their scores are.
    before, after = (lambda v: v, picked) if isinstance(x, Sparse) else (picked, lambda v: v)
    total = scores(model, before(x), offset=before(offset))
    for k, factor in enumerate(hierarchy.factors):
        spread = recorded(f"group_scale{factor.suffix}", _sites.group_scale(factor))
        centre = _hierarchy.group_origin(hierarchy, factor, origin)
        effects = _sites.group_effects(hierarchy, factor, spread, centre)
        effects = recorded(f"group_effects{factor.suffix}", effects)
        columns = _hierarchy.varying_columns(before(rows_of_x), factor.slopes, dtype)
        total += _hierarchy.group_scores(effects, columns, before(groups[:, k]))
    labels = Labels(after(total), likelihood, thresholds=thresholds, sample_weight=picked(weight))
    observed = picked(observed)
    with plate:
        numpyro.sample("y", labels, obs=observed)
    return model
