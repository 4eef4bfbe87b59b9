"""The normal prior."""

import contextlib
import math

import jax
import numpy as np
from jaxtyping import Array

from jlogit import likelihoods, links
from jlogit._core import checks, dispatch
from jlogit._core.arrays import ArrayLike, as_array, float_dtype, is_traced
from jlogit._core.backend import on_host, xp
from jlogit._gaussian.belief import Belief, check_size, to_weights
from jlogit.likelihoods import Likelihood
from jlogit.regression import Logistic, check_model_values, checked_start, refuse_rounding

# A fit holds about twenty vectors of the weights, and one of this length takes 4 GB.
_MAX_DIAGONAL_WEIGHTS = 10**9
_DEFAULT_RANK = 32


def normal_prior(
    d: int,
    *,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
    rank: int | None = None,
    mean: Logistic | None = None,
) -> Belief:
    """Independent normal weights for a model on `d` features.

    Args:
        d: The number of features; 0 leaves only the intercept.
        scale: The standard deviation of the coefficients: one number or one per feature.
        intercept_scale: That of the intercept. The default is `scale`, if that is one number.
        fit_intercept: If false, the intercept is zero.
        likelihood: One from `jlogit.likelihoods`, in place of `num_classes` and `link`. Under
            `Ordinal`, the first threshold has `intercept_scale`, and the logs of the gaps are
            standard normal.
        num_classes: None for a binary model, else the number of softmax classes.
        link: A binary model's link.
        covariance: What Gaussian posteriors keep: ``"full"``; ``"diagonal"``, which needs
            memory only in proportion to the weights and ignores their correlations; or
            ``"low_rank"``, a diagonal precision plus the `rank` strongest directions.
        rank: For ``"low_rank"``: 32 by default, and at most the number of weights is used. The
            belief holds ``rank + 2`` numbers for each weight.
        mean: The model to centre the prior on; zero by default.

    Examples:
        >>> normal_prior(2, scale=3.0).std.coef.tolist()
        [3.0, 3.0]
    """
    likelihood = likelihoods.resolve(likelihood, link, num_classes)
    fit_intercept = bool(fit_intercept) or likelihood.has_thresholds
    d, classes = checks.count("d", d, 0), math.prod(likelihood.coef_shape)
    size = (d + fit_intercept) * classes + likelihood.num_shared
    if size == 0:
        raise ValueError(f"d is {d}; give the number of features, at least 1 without an intercept.")
    if size > _MAX_DIAGONAL_WEIGHTS:
        raise ValueError(
            f"{size:,} weights are past the limit of {_MAX_DIAGONAL_WEIGHTS:,}; drop unused "
            "columns, or hash them into fewer."
        )
    if checks.choice("covariance", covariance, ("full", "diagonal", "low_rank")) == "full":
        check_size(size, 'pass covariance="diagonal" or "low_rank"')
    rank = _checked_rank(rank, covariance, size)
    scales = {"scale": (as_array("scale", scale), d)}
    if fit_intercept:
        if intercept_scale is None and scales["scale"][0].ndim:
            raise ValueError("scale has one entry per feature, so give intercept_scale as well.")
        given = scale if intercept_scale is None else intercept_scale
        scales["intercept_scale"] = as_array("intercept_scale", given), 1
    dtype = float_dtype(*(value for value, _ in scales.values()))
    for name, (value, count) in scales.items():
        if value.shape not in ((), (count,)):
            raise ValueError(f"{name} has shape {value.shape}, expected () or ({count},).")
        checks.non_negative(name, value, dtype)
    if mean is not None:
        mean = checked_start("mean", mean, d, likelihood)
        if mean.needs_float64 and dtype != np.float64:
            refuse_rounding("mean")
    # Under `jit`, a large root from the host would be copied into the program.
    is_host = (
        dispatch.stays_on_host("auto", None, (scales, mean), seconds=0) and dispatch.is_eager()
    )
    with on_host() if is_host else contextlib.nullcontext():
        sds = xp.concatenate([xp.full(count, value, dtype) for value, count in scales.values()])
        sds = xp.repeat(xp.where(sds >= 0, sds, np.nan), classes)
        sds = xp.pad(sds, (0, likelihood.num_shared), constant_values=1)
        loc = xp.zeros_like(sds) if mean is None else _weights_of(mean, fit_intercept, dtype)
        parts = loc, xp.diag(sds) if covariance == "full" else sds
        basis = None if rank is None else xp.eye(size + rank, rank, -size, dtype=dtype)
    parts, basis = jax.device_put((parts, basis)) if is_host else (parts, basis)
    return Belief(
        *parts,
        basis=basis,
        likelihood=likelihood,
        fit_intercept=fit_intercept,
        is_diagonal=covariance == "diagonal",
        feature_names=None if mean is None else mean.feature_names,
    )


def _checked_rank(rank: int | None, covariance: str, size: int) -> int | None:
    if covariance != "low_rank":
        if rank is not None:
            raise ValueError(f'rank is {rank}, which needs covariance="low_rank".')
        return None
    rank = min(checks.count("rank", _DEFAULT_RANK if rank is None else rank), size)
    if size * rank > _MAX_DIAGONAL_WEIGHTS // 4:
        raise ValueError(
            f"{size:,} weights at rank {rank} are past the limit of "
            f'{_MAX_DIAGONAL_WEIGHTS // 4:,} numbers; lower rank, or pass covariance="diagonal".'
        )
    return rank


def _weights_of(mean: Logistic, fit_intercept: bool, dtype: np.dtype) -> Array:
    check_model_values("mean", mean, dtype)
    if not (fit_intercept or is_traced(mean.intercept)) and np.asarray(mean.intercept).any():
        raise ValueError("mean has an intercept that is not zero, but fit_intercept is false.")
    return to_weights(mean, fit_intercept, dtype)
