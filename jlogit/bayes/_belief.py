"""A Gaussian belief about a logistic model's weights."""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import _labels, links
from jlogit._core.arrays import ArrayLike, as_array, float_dtype, is_traced, matmul
from jlogit._core.records import record, static
from jlogit._matrix import product
from jlogit.regression import Logistic, _inputs
from jlogit.regression._model import class_shape

MAX_WEIGHTS = 20_000
# A fit holds about twenty vectors of the weights, and one of this length takes 4 GB.
_MAX_DIAGONAL_WEIGHTS = 10**9


@record
class Belief:
    """``weights ~ N(loc, root @ root.T)``, where the weights are `coef` and then the intercept.

    It serves as prior and as posterior. Build one with `normal_prior`. A softmax model's weights
    are its ``(features + intercept, classes)`` matrix, row by row.

    Attributes:
        loc: The mean.
        root: A square root of the covariance, not necessarily triangular. Unlike the covariance
            it stays accurate in float32 over long streams. If `is_diagonal`, it is the vector of
            standard deviations.
        origin: If given, `root` is for the weights of the columns less this row, while `loc` is
            still for the columns as given. A diagonal posterior that was fitted on centred
            columns keeps in this way how its intercept depends on its coefficients.
    """

    loc: Float[Array, " weights"]
    root: Float[Array, "weights weights"] | Float[Array, " weights"]
    link: links.Link = static(links.logit, kw_only=True)
    fit_intercept: bool = static(True, kw_only=True)
    num_classes: int | None = static(None, kw_only=True)
    is_diagonal: bool = static(False, kw_only=True)
    origin: Float[Array, " features"] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def mean(self) -> Logistic:
        """The mean of each weight. To predict, use `bayes.predict_proba` and not this model."""
        return to_model(self, self.loc)

    @property
    def std(self) -> Logistic:
        """The standard deviation of each weight."""
        return to_model(self, marginal_sds(self))

    @property
    def covariance(self) -> Float[Array, "weights weights"]:
        if self.is_diagonal:
            _check_size(self.root.shape[-1], "use .std")
        if self.is_diagonal and self.origin is None:
            return _diagonal_matrix(self.root**2)
        root = with_full_root(self).root
        return matmul(root, jnp.swapaxes(root, -1, -2))


def normal_prior(
    d: int,
    *,
    scale: ArrayLike = 1.0,
    intercept_scale: ArrayLike | None = None,
    fit_intercept: bool = True,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    covariance: str = "full",
    mean: Logistic | None = None,
) -> Belief:
    """Independent normal weights for a model on `d` features.

    Args:
        d: The number of features; 0 leaves only the intercept.
        scale: The standard deviation of the coefficients: one number or one per feature.
        intercept_scale: That of the intercept. The default is `scale`, if that is one number.
        fit_intercept: If false, the intercept is zero.
        num_classes: None for a binary model, else the number of softmax classes.
        link: A binary model's link.
        covariance: What Gaussian posteriors keep: ``"full"``, or ``"diagonal"``, which needs
            memory only in proportion to the weights and ignores their correlations.
        mean: The model to centre the prior on; zero by default.

    Examples:
        >>> normal_prior(2, scale=3.0).std.coef.tolist()
        [3.0, 3.0]
    """
    size = operator.index(d) + bool(fit_intercept)
    if d < 0 or size == 0:
        raise ValueError(f"d is {d}; give the number of features, at least 1 without an intercept.")
    if covariance not in ("full", "diagonal"):
        raise ValueError(f'covariance is {covariance!r}; give "full" or "diagonal".')
    num_classes = _labels.checked_num_classes(num_classes)
    if size * (num_classes or 1) > _MAX_DIAGONAL_WEIGHTS:
        raise ValueError(
            f"{size * (num_classes or 1):,} weights are past the limit of "
            f"{_MAX_DIAGONAL_WEIGHTS:,}; drop unused columns, or hash them into fewer."
        )
    if covariance == "full":
        _check_size(size * (num_classes or 1), 'pass covariance="diagonal"')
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
    sds = jnp.concatenate([jnp.full(count, value, dtype) for value, count in scales.values()])
    sds = jnp.repeat(jnp.where(sds >= 0, sds, jnp.nan), num_classes or 1)
    loc = jnp.zeros_like(sds)
    if mean is not None:
        loc = _weights_of(_inputs.model("mean", mean, d), num_classes, fit_intercept, dtype)
    return Belief(
        loc,
        jnp.diag(sds) if covariance == "full" else sds,
        link=_inputs.link(link, num_classes),
        fit_intercept=bool(fit_intercept),
        num_classes=num_classes,
        is_diagonal=covariance == "diagonal",
    )


def _check_size(size: int, remedy: str) -> None:
    if size > MAX_WEIGHTS:
        raise ValueError(
            f"a full covariance of {size:,} weights is past the limit of {MAX_WEIGHTS:,}; {remedy}."
        )


def _weights_of(
    mean: Logistic, num_classes: int | None, fit_intercept: bool, dtype: np.dtype
) -> Array:
    if mean.num_classes != num_classes:
        raise ValueError(
            f"mean has num_classes={mean.num_classes} but the prior has {num_classes}; pass the "
            "same num_classes."
        )
    _inputs.check_finite("mean.coef", mean.coef, dtype)
    _inputs.check_finite("mean.intercept", mean.intercept, dtype)
    if not (fit_intercept or is_traced(mean.intercept)) and mean.intercept.any():
        raise ValueError("mean has an intercept that is not zero, but fit_intercept is false.")
    parts = [mean.coef, mean.intercept] if fit_intercept else [mean.coef]
    return jnp.concatenate([jnp.asarray(part, dtype).ravel() for part in parts])


def num_features(belief: Belief) -> int:
    return np.shape(belief.loc)[-1] // (belief.num_classes or 1) - belief.fit_intercept


def marginal_sds(belief: Belief) -> Array:
    if not belief.is_diagonal:
        return jnp.linalg.norm(with_full_root(belief).root, axis=-1)
    if belief.origin is None:
        return jnp.abs(belief.root)
    return jnp.sqrt(uncentred_weights(belief.root**2, -(belief.origin**2), belief.num_classes))


def uncentred_weights(weights: Array, origin: Array, num_classes: int | None) -> Array:
    """Weights ``(..., weights)`` of ``x - origin``, as the weights that give `x` those scores."""
    stack, classes = weights.shape[:-1], num_classes or 1
    coef, intercept = jnp.split(weights, [weights.shape[-1] - classes], axis=-1)
    by_class = coef.reshape(*stack, origin.shape[-1], classes)
    origin = jnp.broadcast_to(origin, by_class.shape[:-1])
    return jnp.concatenate([coef, intercept - (origin[..., None] * by_class).sum(-2)], -1)


def _diagonal_matrix(values: Array) -> Array:
    values = jnp.asarray(values)
    unit = jnp.eye(values.shape[-1], dtype=values.dtype)
    return values[..., None] * jnp.broadcast_to(unit, (*values.shape, len(unit)))


def with_full_root(belief: Belief) -> Belief:
    """The same Gaussian, with a matrix for its root and no origin."""
    root = _diagonal_matrix(belief.root) if belief.is_diagonal else belief.root
    if belief.origin is not None:
        columns, origin = jnp.swapaxes(root, -1, -2), belief.origin[..., None, :]
        root = jnp.swapaxes(uncentred_weights(columns, origin, belief.num_classes), -1, -2)
    return dataclasses.replace(belief, root=root, is_diagonal=False, origin=None)


def without_origin(belief: Belief) -> Belief:
    """`belief` in its own form but with no origin, for a learner that knows of none.

    A diagonal one becomes its mean-field approximation, which keeps each weight's precision.
    """
    if belief.origin is None:
        return belief
    if not belief.is_diagonal:
        return with_full_root(belief)
    sds = belief.root.reshape(-1, belief.num_classes or 1)
    reach = belief.origin[:, None] * sds[:-1] / sds[-1:]
    root = jnp.concatenate([sds[:-1] / jnp.hypot(1, jnp.nan_to_num(reach)), sds[-1:]]).ravel()
    return dataclasses.replace(belief, root=root, origin=None)


def by_feature(values: Array, num_classes: int | None) -> Array:
    """`values` with its first axis, the weights, split into features and classes."""
    rows = len(values) // (num_classes or 1)
    return values.reshape(rows, *class_shape(num_classes), *values.shape[1:])


def colour(belief: Belief, noise: Array) -> Array:
    """The weights that standard normal `noise`, of shape ``(..., weights)``, stands for."""
    if belief.is_diagonal:
        change = noise * jnp.broadcast_to(belief.root, noise.shape)
    else:
        change = matmul(noise, belief.root.T)
    if belief.origin is not None:
        change = uncentred_weights(change, belief.origin, belief.num_classes)
    return jnp.broadcast_to(belief.loc, change.shape) + change


def to_model(belief: Belief, weights: Array) -> Logistic:
    stack, classes = weights.shape[:-1], class_shape(belief.num_classes)
    d = num_features(belief)
    coef, intercept = jnp.split(weights, [d * math.prod(classes)], axis=-1)
    intercept = intercept if belief.fit_intercept else jnp.zeros((*stack, *classes), weights.dtype)
    return Logistic(
        coef.reshape(*stack, d, *classes),
        intercept.reshape((*stack, *classes)),
        link=belief.link,
        num_classes=belief.num_classes,
    )


def whiten(belief: Belief, x: Array, offset: Array | None) -> tuple[Array, Array]:
    """Scores as ``centres + loadings @ u``, where ``u`` is standard normal under `belief`.

    For dense rows ``(..., features)`` the shapes are ``(..., *classes)`` and
    ``(..., *classes, weights)``.
    """
    d = x.shape[-1]
    x = x.astype(belief.loc.dtype)
    loc = by_feature(belief.loc, belief.num_classes)
    centres = product(x, loc[:d]) + (loc[d] if belief.fit_intercept else 0)
    if belief.is_diagonal:
        if belief.fit_intercept:
            x = jnp.concatenate([x, jnp.ones((*x.shape[:-1], 1), x.dtype)], -1)
        if belief.num_classes is not None:
            x = jnp.kron(x[..., None, :], jnp.eye(belief.num_classes, dtype=x.dtype))
        loadings = x * belief.root
    else:
        root = belief.root.reshape(len(loc), -1)
        loadings = matmul(x, root[:d]) + (root[d] if belief.fit_intercept else 0)
        loadings = loadings.reshape(*centres.shape, len(belief.loc))
    return centres if offset is None else centres + offset.astype(x.dtype), loadings


def checked(name: str, belief: Any, width: int | None = None) -> Belief:
    """`belief`, if it is one belief and fits rows of `width` features."""
    if not isinstance(belief, Belief):
        raise ValueError(
            f"{name} is a {type(belief).__name__}, not a bayes.Belief; use bayes.normal_prior or "
            "the posterior of a result of bayes.svi or bayes.laplace."
        )
    for part in belief.loc, belief.root:
        if not jnp.issubdtype(getattr(part, "dtype", int), jnp.floating):
            raise ValueError(f"{name}.loc and .root must be arrays of floats, not lists or ints.")
    shape = np.shape(belief.loc)
    if len(shape) != 1 or np.shape(belief.root) != shape * (1 if belief.is_diagonal else 2):
        raise ValueError(
            f"{name} has loc {shape} and root {np.shape(belief.root)}, expected (weights,) and "
            f"(weights,{'' if belief.is_diagonal else ' weights'}); for a stack of beliefs use "
            "vmap."
        )
    _inputs.link(belief.link, belief.num_classes)
    if shape[0] % (belief.num_classes or 1):
        raise ValueError(f"{name} has {shape[0]} weights for {belief.num_classes} classes.")
    if belief.origin is not None and (
        np.shape(belief.origin) != (num_features(belief),) or not belief.fit_intercept
    ):
        raise ValueError(
            f"{name}.origin has shape {np.shape(belief.origin)}; give None, or for a model with "
            f"an intercept one number for each of its {num_features(belief)} features."
        )
    if width is not None and width != num_features(belief):
        raise ValueError(f"x has {width} features but {name} has {num_features(belief)}.")
    if not isinstance(belief.loc, jax.Array):
        dtype = float_dtype(np.asarray(belief.loc))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), belief)
    return belief


def check_values(name: str, belief: Belief) -> None:
    if not is_traced(belief):
        _inputs.check_finite(f"{name}.loc", belief.loc, belief.loc.dtype)
        _inputs.check_finite(f"{name}.root", belief.root, belief.loc.dtype)
        _inputs.check_finite(f"{name}.origin", belief.origin, belief.loc.dtype)
