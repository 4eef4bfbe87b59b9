"""A Gaussian belief about a logistic model's weights."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._arrays import ArrayLike, as_array, float_dtype, is_traced, matmul, record, static
from jlogit._matrix import product
from jlogit.regression import Logistic, _inputs

MAX_WEIGHTS = 20_000


@record
class Belief:
    """``weights ~ N(loc, root @ root.T)``, where the weights are `coef` and then the intercept.

    It serves as prior and as posterior. Build one with `normal_prior`.

    Attributes:
        loc: The mean.
        root: A square root of the covariance, not necessarily triangular. Unlike the covariance
            it stays accurate in float32 over long streams.
    """

    loc: Float[Array, " weights"]
    root: Float[Array, "weights weights"]
    link: links.Link = static(links.logit, kw_only=True)
    fit_intercept: bool = static(True, kw_only=True)

    @property
    def mean(self) -> Logistic:
        """The mean of each weight. To predict, use `bayes.predict_proba` and not this model."""
        return to_model(self, self.loc)

    @property
    def std(self) -> Logistic:
        """The standard deviation of each weight."""
        return to_model(self, jnp.linalg.norm(self.root, axis=-1))

    @property
    def covariance(self) -> Float[Array, "weights weights"]:
        return matmul(self.root, jnp.swapaxes(self.root, -1, -2))


def normal_prior(
    d: int,
    *,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    link: links.Link = links.logit,
) -> Belief:
    """Independent normal weights of mean zero, for a binary model on `d` features.

    Args:
        d: The number of features; 0 leaves only the intercept.
        scale: The standard deviation of the coefficients: one number or one per feature.
        intercept_scale: That of the intercept. The default is `scale`, if that is one number.
        fit_intercept: If false, the intercept is zero.
        link: The model's link.

    Example:
        >>> normal_prior(2, scale=3.0).std.coef.tolist()
        [3.0, 3.0]
    """
    size = operator.index(d) + bool(fit_intercept)
    if d < 0 or size == 0:
        raise ValueError(f"d is {d}; give the number of features, at least 1 without an intercept.")
    if size > MAX_WEIGHTS:
        raise ValueError(
            f"a full covariance of {size:,} weights is past the limit of {MAX_WEIGHTS:,}; use "
            "fewer features, or jlogit.fit with l2=1/scale**2 for the mode."
        )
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
        _inputs.check_non_negative(name, value, dtype)
    diagonal = jnp.concatenate([jnp.full(count, value, dtype) for value, count in scales.values()])
    return Belief(
        jnp.zeros(size, dtype),
        jnp.diag(jnp.where(diagonal >= 0, diagonal, jnp.nan)),
        link=_inputs.link(link, None),
        fit_intercept=bool(fit_intercept),
    )


def sample(key: Array, belief: Belief, shape: int | tuple[int, ...] = ()) -> Logistic:
    """Models drawn from `belief`, stacked along `shape`. Apply them with `vmap`."""
    belief = checked("belief", belief)
    shape = tuple(np.atleast_1d(shape).astype(int).tolist())
    noise = jax.random.normal(key, (*shape, len(belief.loc)), belief.loc.dtype)
    return to_model(belief, belief.loc + matmul(noise, belief.root.T))


def to_model(belief: Belief, weights: Array) -> Logistic:
    if belief.fit_intercept:
        coef, intercept = weights[..., :-1], weights[..., -1]
    else:
        coef, intercept = weights, jnp.zeros(weights.shape[:-1], weights.dtype)
    return Logistic(coef, intercept, link=belief.link, num_classes=None)


def whiten(belief: Belief, x: Array, offset: Array | None) -> tuple[Array, Array]:
    """Scores as ``centres + loadings @ u``, where ``u`` is standard normal under `belief`."""
    d = x.shape[-1]
    x = x.astype(belief.loc.dtype)
    centres, loadings = product(x, belief.loc[:d]), matmul(x, belief.root[:d])
    if belief.fit_intercept:
        centres, loadings = centres + belief.loc[d], loadings + belief.root[d]
    return centres if offset is None else centres + offset.astype(x.dtype), loadings


def checked(name: str, belief: Any, num_features: int | None = None) -> Belief:
    """`belief`, if it is one belief and fits rows of `num_features`."""
    if not isinstance(belief, Belief):
        raise ValueError(
            f"{name} is a {type(belief).__name__}, not a bayes.Belief; use bayes.normal_prior or "
            "a result's posterior."
        )
    shape = np.shape(belief.loc)
    if len(shape) != 1 or np.shape(belief.root) != shape * 2:
        raise ValueError(
            f"{name} has loc {shape} and root {np.shape(belief.root)}, expected (weights,) and "
            "(weights, weights); for a stack of beliefs use vmap."
        )
    if num_features is not None and num_features != shape[0] - belief.fit_intercept:
        raise ValueError(
            f"x has {num_features} features but {name} has {shape[0] - belief.fit_intercept}."
        )
    return belief


def check_values(name: str, belief: Belief) -> None:
    if not is_traced(belief):
        _inputs.check_finite(f"{name}.loc", belief.loc, belief.loc.dtype)
        _inputs.check_finite(f"{name}.root", belief.root, belief.loc.dtype)
