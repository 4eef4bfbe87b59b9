"""Priors with heavier tails than the normal's, which shrink small weights and spare large ones."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._arrays import ArrayLike, as_array, is_traced, record, static
from jlogit.bayes import _belief
from jlogit.bayes._belief import Belief, normal_prior


@record
class ShrinkagePrior:
    """Independent coefficients with heavy tails, and a normal intercept.

    Attributes:
        base: The normal prior with the same scales.
        df: The degrees of freedom of a Student-t.
        slab_scale: The horseshoe's limit on large coefficients.
        family: ``"laplace"``, ``"student_t"`` or ``"horseshoe"``.
    """

    base: Belief
    df: Float[Array, ""] | None
    slab_scale: Float[Array, ""] | None
    family: str = static()


Prior = Belief | ShrinkagePrior


def laplace_prior(
    d: int,
    *,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike = 5.0,
    fit_intercept: bool = True,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
) -> ShrinkagePrior:
    """Coefficients with density ``exp(-abs(w) / scale) / (2 * scale)``, for `svi` and `nuts`.

    Its mode is the fit with ``l1=1/scale``. The arguments are those of `normal_prior`.
    """
    base = _base(d, scale, intercept_scale, fit_intercept, num_classes, link, covariance)
    return ShrinkagePrior(base, None, None, "laplace")


def student_t_prior(
    d: int,
    *,
    df: ArrayLike = 3.0,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike = 5.0,
    fit_intercept: bool = True,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
) -> ShrinkagePrior:
    """Student-t coefficients with `df` degrees of freedom, for `svi` and `nuts`; 1 is Cauchy.

    The other arguments are those of `normal_prior`.
    """
    base = _base(d, scale, intercept_scale, fit_intercept, num_classes, link, covariance)
    return ShrinkagePrior(base, positive("df", df, base.loc.dtype), None, "student_t")


def horseshoe_prior(
    d: int,
    *,
    scale: ArrayLike = 0.1,
    slab_scale: ArrayLike = 2.5,
    intercept_scale: ArrayLike = 5.0,
    fit_intercept: bool = True,
    num_classes: int | None = None,
    link: links.Link = links.logit,
) -> ShrinkagePrior:
    """The regularised horseshoe, for `nuts`: most coefficients near zero and a few large.

    A coefficient is normal with variance ``1 / (1 / s**2 + 1 / slab_scale**2)``, where `s` is
    `scale` times a shared and a local half-Cauchy. If about `k` coefficients should matter,
    ``2 * k / (d - k) / sqrt(rows)`` is a good `scale` for standardised columns. The other
    arguments are those of `normal_prior`.
    """
    base = _base(d, scale, intercept_scale, fit_intercept, num_classes, link, "diagonal")
    slab = positive("slab_scale", slab_scale, base.loc.dtype)
    return ShrinkagePrior(base, None, slab, "horseshoe")


def _base(
    d: int,
    scale: ArrayLike,
    intercept_scale: ArrayLike,
    fit_intercept: bool,
    num_classes: int | None,
    link: links.Link,
    covariance: str,
) -> Belief:
    base = normal_prior(
        d,
        scale=scale,
        intercept_scale=intercept_scale,
        fit_intercept=fit_intercept,
        num_classes=num_classes,
        link=link,
        covariance=covariance,
    )
    if not is_traced(base) and not _belief.marginal_sds(base).all():
        raise ValueError("a scale is 0; give positive scales, and drop a column to leave it out.")
    return base


def positive(name: str, value: ArrayLike, dtype: np.dtype) -> Array:
    """One positive number; under a trace NaN if it is not."""
    number = as_array(name, value)
    if number.shape or not (is_traced(number) or 0 < number < np.inf):
        raise ValueError(f"{name} is {value}; give one positive, finite number.")
    return jnp.where(number > 0, jnp.asarray(number, dtype), jnp.nan)


def base_of(prior: Any) -> Belief:
    return prior.base if isinstance(prior, ShrinkagePrior) else prior


def is_coefficient(base: Belief) -> np.ndarray:
    return np.arange(len(base.loc)) < _belief.num_features(base) * (base.num_classes or 1)


def with_scales(base: Belief, sds: Array) -> Belief:
    return dataclasses.replace(base, root=sds if base.is_diagonal else jnp.diag(sds))
