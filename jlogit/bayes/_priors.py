"""Priors with heavier tails than the normal's, which shrink small weights and spare large ones."""

import dataclasses
import math
from typing import Any, TypeGuard, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import likelihoods, links
from jlogit._core import dispatch
from jlogit._core.arrays import ArrayLike, as_array, float_dtype, is_traced
from jlogit._core.records import record, static
from jlogit._gaussian import Belief, belief
from jlogit._gaussian.evidence import Evidence, Tails, rotation_of
from jlogit.bayes._normal import normal_prior
from jlogit.likelihoods import Likelihood

# This standard deviation is weakly informative: it allows an average row almost any probability.
DEFAULT_SCALE = 5.0


@record
class ShrinkagePrior:
    """Independent coefficients with heavy tails, and a normal intercept.

    Attributes:
        base: The normal prior with the same scales; for the horseshoe, with the slab's.
        df: The degrees of freedom of a Student-t.
        global_scale: The horseshoe's `scale`.
        family: ``"laplace"``, ``"student_t"`` or ``"horseshoe"``.
        is_centred: Whether the intercept in `base` is that of the centred columns.
    """

    base: Belief
    df: Float[Array, ""] | None
    global_scale: Float[Array, " features"] | None
    family: str = static()
    is_centred: bool = static(False)


Prior = Belief | ShrinkagePrior


def laplace_prior(
    d: int,
    *,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
) -> ShrinkagePrior:
    """Coefficients with density ``exp(-abs(w) / scale) / (2 * scale)``, for `svi` and `nuts`.

    Its mode is the fit with ``l1=1/scale``. The arguments are those of `normal_prior`, except
    that without `intercept_scale` the intercept of the centred columns is normal with standard
    deviation 5.
    """
    base = _base(
        d,
        scale,
        intercept_scale,
        fit_intercept,
        likelihoods.resolve(likelihood, link, num_classes),
        covariance,
    )
    return ShrinkagePrior(base, None, None, "laplace", intercept_scale is None)


def student_t_prior(
    d: int,
    *,
    df: ArrayLike = 3.0,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
) -> ShrinkagePrior:
    """Student-t coefficients with `df` degrees of freedom, for `svi` and `nuts`; 1 is Cauchy.

    The other arguments are those of `laplace_prior`.
    """
    base = _base(
        d,
        scale,
        intercept_scale,
        fit_intercept,
        likelihoods.resolve(likelihood, link, num_classes),
        covariance,
    )
    df = positive("df", df, base.loc.dtype)
    return ShrinkagePrior(base, df, None, "student_t", intercept_scale is None)


def horseshoe_prior(
    d: int,
    *,
    scale: ArrayLike = 0.1,
    slab_scale: ArrayLike = 2.5,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    link: links.Link = links.logit,
) -> ShrinkagePrior:
    """The regularised horseshoe, for `nuts`: most coefficients near zero and a few large.

    A coefficient is normal with variance ``1 / (1 / s**2 + 1 / slab_scale**2)``, where `s` is
    `scale` times a shared and a local half-Cauchy. If about `k` coefficients should matter,
    ``2 * k / (d - k) / sqrt(rows)`` is a good `scale` for standardised columns. The other
    arguments are those of `laplace_prior`.
    """
    positive("slab_scale", slab_scale, float_dtype(), d)
    base = _base(
        d,
        slab_scale,
        intercept_scale,
        fit_intercept,
        likelihoods.resolve(likelihood, link, num_classes),
        "diagonal",
    )
    scale = positive("scale", scale, base.loc.dtype, d)
    return ShrinkagePrior(base, None, scale, "horseshoe", intercept_scale is None)


def _base(
    d: int,
    scale: ArrayLike,
    intercept_scale: ArrayLike | None,
    fit_intercept: bool,
    likelihood: Likelihood,
    covariance: str,
) -> Belief:
    if covariance == "low_rank":
        raise ValueError(
            'covariance="low_rank" needs bayes.normal_prior; use "full" or "diagonal".'
        )
    base = normal_prior(
        d,
        scale=scale,
        intercept_scale=DEFAULT_SCALE if intercept_scale is None else intercept_scale,
        fit_intercept=fit_intercept,
        likelihood=likelihood,
        covariance=covariance,
    )
    if not is_traced(base) and np.count_nonzero(np.asarray(base.root)) < len(base.loc):
        raise ValueError("a scale is 0; give positive scales, and drop a column to leave it out.")
    return base


def positive(name: str, value: ArrayLike, dtype: np.dtype, count: int | None = None) -> Array:
    """One positive number, or `count` of them; under a trace NaN for one that is not."""
    numbers, shape = as_array(name, value), () if count is None else (count,)
    numbers = numbers if is_traced(numbers) else np.asarray(numbers)
    is_positive = (numbers > 0) & (numbers < np.inf)
    if numbers.shape not in ((), shape) or not (is_traced(numbers) or is_positive.all()):
        more = "" if count is None else f", or {count} of them"
        raise ValueError(f"{name} is {value}; give one positive, finite number{more}.")
    if not is_traced(numbers):
        return cast(Array, dispatch.to_jax(np.full(shape, numbers, float), dtype))
    return jnp.where(is_positive, jnp.full(shape, numbers, dtype), jnp.nan)


def base_of(prior: Any) -> Belief:
    return prior.base if isinstance(prior, ShrinkagePrior) else prior


def is_centred(prior: Prior) -> bool:
    """Whether `prior` is on the intercept of the centred columns."""
    return isinstance(prior, ShrinkagePrior) and prior.is_centred and prior.base.fit_intercept


def is_student_t(prior: Prior) -> TypeGuard[ShrinkagePrior]:
    return isinstance(prior, ShrinkagePrior) and prior.family == "student_t"


def checked(prior: Any, width: int) -> Prior:
    """`prior`, if it is one prior and fits rows of `width` features."""
    base = belief.checked("prior", base_of(prior), width)
    return prior if isinstance(prior, ShrinkagePrior) else base


def feature_scales(base: Belief) -> Float[Array, " features"]:
    classes = math.prod(base.likelihood.coef_shape)
    return belief.marginal_sds(base)[: belief.num_coefficients(base) : classes]


def with_tails(evidence: Evidence, prior: ShrinkagePrior) -> Evidence:
    """`evidence` under `prior`, in place of the normal prior with the same scales."""
    tails = Tails(rotation_of(prior.base), prior.df, belief.num_coefficients(prior.base))
    return dataclasses.replace(evidence, tails=tails)
