"""A Gaussian belief about a row model's weights."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._core import checks, control, dispatch
from jlogit._core.arrays import float_dtype, is_traced, matmul, root_of
from jlogit._core.backend import xp
from jlogit._core.records import annotation, record, static
from jlogit._data import frames
from jlogit._gaussian import layout, low_rank
from jlogit._matrix import product
from jlogit.likelihoods import Bernoulli, Likelihood
from jlogit.regression import Logistic, refuse_rounding

T = TypeVar("T")

MAX_WEIGHTS = 20_000
# If terms of this size cancel in a score, float32 changes its probability by about 1e-4.
_LARGE_INTERCEPT = 3000.0
# A draw keeps a shift of all classes if they differ by at least this many of its rounding errors.
_LEAST_GAP = 1024
# What NumPy takes for one number of a root, and for one term of a matrix product.
SECONDS_PER_NUMBER, SECONDS_PER_TERM = 5e-9, 1e-10


@record
class Belief:
    """``weights ~ N(loc, root @ root.T)``, where the weights are `coef` and then the intercept.

    It serves as prior and as posterior. Build one with `normal_prior`. A softmax model's weights
    are its ``(features + intercept, classes)`` matrix, row by row. An ordinal model's are `coef`,
    the first threshold and the logs of the gaps between thresholds.

    Attributes:
        loc: The mean.
        root: A square root of the covariance, not necessarily triangular. Unlike the covariance
            it stays accurate in float32 over long streams. If `is_diagonal`, it is the vector of
            standard deviations.
        basis: If given, the precision is diagonal plus low rank, and `root` is a vector. The
            covariance is ``diag(root) @ (I - B @ B.T) @ diag(root)`` for ``B = basis[:weights]``.
            An upper triangle follows, which makes the columns orthonormal.
        origin: If given, `root` is for the weights of the columns less this row, while `loc` is
            still for the columns as given. A diagonal posterior that was fitted on centred
            columns keeps in this way how its intercept depends on its coefficients.
        needs_float64: As in `Logistic`. An estimator's `posterior_` on timestamps has it set.
        feature_names: As in `Logistic`.
    """

    loc: Float[Array, " weights"]
    root: Float[Array, "weights weights"] | Float[Array, " weights"]
    likelihood: Likelihood = static(Bernoulli(), kw_only=True)
    fit_intercept: bool = static(True, kw_only=True)
    is_diagonal: bool = static(False, kw_only=True)
    origin: Float[Array, " features"] | None = dataclasses.field(default=None, kw_only=True)
    basis: low_rank.Basis | None = dataclasses.field(default=None, kw_only=True)
    needs_float64: bool = static(False, kw_only=True)
    feature_names: tuple[str, ...] | None = annotation()

    @property
    def link(self) -> links.Link:
        return self.likelihood.link

    @property
    def num_classes(self) -> int | None:
        return self.likelihood.num_classes

    @property
    def rank(self) -> int | None:
        """That of the precision's low-rank part; None for a full or diagonal covariance."""
        return None if self.basis is None else self.basis.shape[-1]

    @property
    def mean(self) -> Logistic:
        """The mean of each weight. To predict, use `bayes.predict_proba` and not this model."""
        return _derived(means, self)

    @property
    def std(self) -> Logistic:
        """The standard deviation of each weight."""
        return _derived(standard_deviations, self)

    @property
    def covariance(self) -> Float[Array, "weights weights"]:
        if not is_full(self):
            check_size(self.root.shape[-1], "use .std")
        size = np.shape(self.loc)[-1]
        return _derived(_covariance, self, np.size(self.loc) * size**2 * SECONDS_PER_TERM)


def is_full(belief: Belief) -> bool:
    return not belief.is_diagonal and belief.basis is None


def _derived(function: Callable[[Belief], T], belief: Belief, seconds: float = 0.0) -> T:
    """``function(belief)``, which NumPy computes if it can read `belief` and is quick."""
    seconds += np.size(belief.root) * (1 + (belief.rank or 0)) * SECONDS_PER_NUMBER
    backend = "numpy" if belief.needs_float64 and isinstance(belief.loc, np.ndarray) else "auto"
    if not dispatch.stays_on_host(backend, None, belief, seconds=seconds):
        return function(belief)
    result = returned(dispatch.in_numpy(function, belief), belief)
    return frames.attached(result, belief.feature_names)


def returned(result: T, belief: Belief) -> T:
    """Weights that the host has found from `belief`, in its dtype and, if it allows, in JAX."""
    dtype = jax.dtypes.canonicalize_dtype(belief.loc.dtype)
    if belief.needs_float64 and dtype != np.float64:
        return jax.tree.map(np.array, result)
    return dispatch.to_jax(result, dtype)


def precision_scope(belief: Any, *others: Any) -> contextlib.AbstractContextManager[None]:
    """Where a float64 belief keeps its digits, unless a trace has rounded it or the `others`."""
    dtype = getattr(getattr(belief, "loc", None), "dtype", None)
    is_rounded = dtype == np.float64 != jax.dtypes.canonicalize_dtype(np.float64)
    return dispatch.float64_scope(
        is_rounded and not is_traced(belief, others) and dispatch.is_eager()
    )


def flagged(belief: Belief) -> Belief:
    """A host `belief` with `needs_float64` set if its intercept shows columns far from zero."""
    is_far = (np.abs(belief.loc[..., num_coefficients(belief) :]) > _LARGE_INTERCEPT).any()
    return dataclasses.replace(
        belief, needs_float64=bool(is_far) and belief.loc.dtype == np.float64
    )


def check_size(size: int, remedy: str) -> None:
    if size > MAX_WEIGHTS:
        raise ValueError(
            f"a full covariance of {size:,} weights is past the limit of {MAX_WEIGHTS:,}; {remedy}."
        )


def num_features(belief: Belief) -> int:
    num_constants = belief.fit_intercept * math.prod(belief.likelihood.score_shape)
    return (np.shape(belief.loc)[-1] - num_constants) // math.prod(belief.likelihood.coef_shape)


def num_coefficients(belief: Belief) -> int:
    return num_features(belief) * math.prod(belief.likelihood.coef_shape)


def per_weight(belief: Belief, factors: Float[Array, " features"]) -> Float[Array, " weights"]:
    """Each feature's factor for its coefficients, and 1 for the other weights."""
    factors = xp.repeat(factors, math.prod(belief.likelihood.coef_shape))
    return xp.pad(factors, (0, len(belief.loc) - len(factors)), constant_values=1)


def _constant_loadings(belief: Belief) -> Array:
    """Those of a low-rank belief's intercepts or thresholds: ``(..., constants, noise)``."""

    def of_one(belief: Belief) -> Array:
        assert belief.basis is not None
        x = xp.zeros(num_features(belief), belief.root.dtype)
        loadings = score_loadings(belief, x if belief.origin is None else -belief.origin)
        return belief.likelihood.to_weights(loadings).reshape(-1, len(belief.basis))

    if belief.loc.ndim == 1:
        return of_one(belief)
    return control.map_over(_constant_loadings, belief)


def score_loadings(belief: Belief, x: Array) -> Float[Array, "*scores noise"]:
    """Like `whiten`'s, for a low-rank belief and one row less its origin. No shift is left out."""
    assert belief.basis is not None
    likelihood, x = belief.likelihood, xp.pad(x, (0, int(belief.fit_intercept)), constant_values=1)
    table = x[:, None] * layout.by_score(likelihood, belief.root, signed=False).reshape(len(x), -1)
    columns = layout.columns_of(likelihood, table, low_rank.unit(table.shape[1], x))
    return low_rank.residual(belief.basis, columns).T.reshape(*likelihood.score_shape, -1)


def marginal_sds(belief: Belief) -> Array:
    if belief.basis is not None:
        sds = xp.abs(belief.root) * root_of(low_rank.variances(belief.basis))
        if belief.origin is None:
            return sds
        constants = xp.linalg.norm(_constant_loadings(belief), axis=-1)
        return xp.concatenate([sds[..., : num_coefficients(belief)], constants], -1)
    if not belief.is_diagonal:
        return xp.linalg.norm(with_full_root(belief).root, axis=-1)
    if belief.origin is None:
        return xp.abs(belief.root)
    squares = belief.root**2, -(belief.origin**2)
    return xp.sqrt(layout.uncentred(belief.likelihood, *squares, signed=False))


def means(belief: Belief) -> Logistic:
    return _summary(belief, belief.loc, 0)


def standard_deviations(belief: Belief) -> Logistic:
    return _summary(belief, marginal_sds(belief), 1)


def _covariance(belief: Belief) -> Array:
    if belief.is_diagonal and belief.origin is None:
        return _diagonal_matrix(belief.root**2)
    root = with_full_root(belief).root
    return matmul(root, xp.swapaxes(root, -1, -2))


def _summary(belief: Belief, values: Array, moment: int) -> Logistic:
    """A `moment` of each weight as a model. Thresholds are not weights, and get their own."""
    model = to_model(belief, values)
    if model.thresholds is None:
        return model
    return dataclasses.replace(model, thresholds=_threshold_moments(belief)[moment])


@control.default_promotion
def _threshold_moments(belief: Belief) -> tuple[Array, Array]:
    """Their means and standard deviations: they are sums of one normal and of log-normal gaps."""
    count = num_coefficients(belief)
    if belief.is_diagonal:
        covariance = _diagonal_matrix(marginal_sds(belief)[..., count:] ** 2)
    else:
        is_low = belief.basis is not None
        root = _constant_loadings(belief) if is_low else with_full_root(belief).root[..., count:, :]
        covariance = matmul(root, xp.swapaxes(root, -1, -2))
    loc, is_gap = belief.loc[..., count:], xp.arange(covariance.shape[-1]) > 0
    exponents = loc + xp.diagonal(covariance, 0, -2, -1) / 2
    factors = xp.exp(xp.where(is_gap, exponents, 0))
    are_gaps = is_gap[:, None] & is_gap
    covariance = xp.where(are_gaps, xp.expm1(covariance * are_gaps), covariance)
    sums = (factors[..., None] * covariance * factors[..., None, :]).cumsum(-1).cumsum(-2)
    return xp.where(is_gap, factors, loc).cumsum(-1), root_of(xp.diagonal(sums, 0, -2, -1))


def _diagonal_matrix(values: Array) -> Array:
    values = xp.asarray(values)
    unit = xp.eye(values.shape[-1], dtype=values.dtype)
    return values[..., None] * xp.broadcast_to(unit, (*values.shape, len(unit)))


def with_full_root(belief: Belief) -> Belief:
    """The same Gaussian, with a matrix for its root and no origin."""
    root = belief.root if is_full(belief) else _diagonal_matrix(belief.root)
    if belief.basis is not None:
        if belief.loc.ndim > 1:
            return control.map_over(with_full_root, belief)
        check_size(len(root), "this call cannot take a low-rank belief so wide")
        root = matmul(root, low_rank.colour(belief.basis, low_rank.unit(len(root), root)).T)
    if belief.origin is not None:
        columns, origin = xp.swapaxes(root, -1, -2), belief.origin[..., None, :]
        root = xp.swapaxes(layout.uncentred(belief.likelihood, columns, origin), -1, -2)
    return dataclasses.replace(belief, root=root, is_diagonal=False, origin=None, basis=None)


def without_origin(belief: Belief) -> Belief:
    """`belief` in its own form but with no origin, for a learner that knows of none.

    A diagonal one becomes its mean-field approximation, which keeps each weight's precision.
    """
    if belief.origin is None:
        return belief
    if belief.basis is not None:
        raise ValueError("a learner cannot take a low-rank belief that has an origin.")
    if not belief.is_diagonal:
        return with_full_root(belief)
    likelihood = belief.likelihood
    sds = layout.by_score(likelihood, belief.root, signed=False)
    ratios = belief.origin.reshape(-1, *[1] * (sds.ndim - 1)) * sds[:-1] / sds[-1:]
    sds = xp.concatenate([sds[:-1] / xp.hypot(1, xp.nan_to_num(ratios)), sds[-1:]])
    root = layout.by_weight(likelihood, sds, signed=False)
    return dataclasses.replace(belief, root=root, origin=None)


def mean_field(belief: Belief) -> Belief:
    """The diagonal belief that keeps each weight's precision, from a full one that is regular."""
    sds = xp.linalg.norm(belief.root, axis=1)
    root = sds / xp.linalg.norm(xp.linalg.inv(belief.root / sds[:, None]), axis=0)
    return dataclasses.replace(belief, root=root, is_diagonal=True)


def centred(belief: Belief, origin: Array) -> Belief:
    """A belief whose root is for the weights of ``x - origin``, with its mean for them too."""
    loc = layout.uncentred(belief.likelihood, belief.loc, -origin)
    return dataclasses.replace(belief, loc=loc, origin=None)


def uncentred(belief: Belief, origin: Any) -> Belief:
    """A belief about the weights of ``x - origin``, as one about those of `x`."""
    if origin is None:
        return belief
    loc = layout.uncentred(belief.likelihood, belief.loc, origin)
    belief = dataclasses.replace(belief, loc=loc, origin=origin)
    return with_full_root(belief) if is_full(belief) else belief


def colour(belief: Belief, noise: Array) -> Array:
    """The weights that standard normal `noise`, of shape ``(..., weights)``, stands for."""
    if belief.basis is not None:
        noise = low_rank.colour(belief.basis, noise)
    if not is_full(belief):
        change = noise * xp.broadcast_to(belief.root, noise.shape)
    else:
        change = matmul(noise, _without_swamping_shifts(belief).T)
    if belief.origin is not None:
        change = layout.uncentred(belief.likelihood, change, belief.origin)
    return xp.broadcast_to(belief.loc, change.shape) + change


def _without_swamping_shifts(belief: Belief) -> Array:
    """A full root, less each feature's shift of all classes if that would round away the rest."""
    if not belief.likelihood.ignores_shift:
        return belief.root
    table = layout.by_score(belief.likelihood, belief.root)
    gaps, sizes = ((table[:, 1:] - table[:, :-1]) ** 2).sum(2), (table[:, 1:] ** 2).sum(2)
    is_swamped = (gaps > 0) & (gaps < (_LEAST_GAP * xp.finfo(table.dtype).eps) ** 2 * sizes)
    # Taking the first class away is exact, and taking the mean away at once is not.
    rest = table - table[:, :1]
    rest = rest - rest.mean(1, keepdims=True)
    return xp.where(is_swamped.any(1)[:, None, None], rest, table).reshape(belief.root.shape)


def log_density(belief: Belief, weights: Array) -> Array:
    """That of weights ``(..., weights)``."""
    change = weights - belief.loc
    if belief.is_diagonal:
        if belief.origin is not None:
            change = layout.uncentred(belief.likelihood, change, -belief.origin)
        noise, log_volume = change / belief.root, jnp.log(jnp.abs(belief.root)).sum()
    else:
        root = with_full_root(belief).root
        noise = jnp.linalg.solve(root, change.reshape(-1, len(root)).T).T.reshape(change.shape)
        log_volume = jnp.linalg.slogdet(root)[1]
    return -((noise**2).sum(-1) + len(belief.loc) * math.log(2 * math.pi)) / 2 - log_volume


def to_model(belief: Belief, weights: Array) -> Logistic:
    """The models of weights ``(..., weights)``."""
    likelihood, stack = belief.likelihood, weights.shape[:-1]
    coef, rest = xp.split(weights, [num_coefficients(belief)], axis=-1)
    constants = xp.zeros((*stack, *likelihood.score_shape), xp.result_type(weights))
    if belief.fit_intercept:
        latent = likelihood.to_scores(xp.moveaxis(rest, -1, 0))
        constants = layout.scores_last(likelihood, likelihood.constrain(latent))
    return Logistic(
        coef.reshape(*stack, num_features(belief), *likelihood.coef_shape),
        *likelihood.from_constants(constants),
        likelihood=likelihood,
        needs_float64=belief.needs_float64,
        feature_names=belief.feature_names,
    )


def to_weights(model: Logistic, fit_intercept: bool, dtype: np.dtype) -> Array:
    """The inverse of `to_model`, for one model."""
    likelihood, parts = model.likelihood, (model.coef, model.intercept, model.thresholds)
    coef, *constants = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), parts)
    latent = likelihood.unconstrain(likelihood.constants(*constants))
    return xp.concatenate([coef.ravel(), *[likelihood.to_weights(latent)] * fit_intercept])


def linear_scores(belief: Belief, x: Array, values: Array) -> Array:
    """Dense rows' latent scores ``(..., *scores, *more)`` under weights ``(weights, *more)``."""
    likelihood, d, count = belief.likelihood, x.shape[-1], num_coefficients(belief)
    shape = (*likelihood.coef_shape, *values.shape[1:])
    coef = values[:count].reshape(d, *[math.prod(shape)] * bool(shape))
    linear = product(x, coef).reshape((*x.shape[:-1], *shape))
    linear = likelihood.lift(linear, x.ndim - 1)
    return linear + likelihood.to_scores(values[count:]) if belief.fit_intercept else linear


def whiten(belief: Belief, x: Array, offset: Array | None) -> tuple[Array, Array]:
    """Latent scores as ``centres + loadings @ u``, where ``u`` is standard normal under `belief`.

    That has a full covariance. For dense rows ``(..., features)`` the shapes are ``(..., *scores)``
    and ``(..., *scores, weights)``. A shift that the likelihood ignores is left out of the
    loadings, since its variance stays large and would swamp the rest.
    """
    likelihood, x, root = belief.likelihood, x.astype(belief.loc.dtype), belief.root
    if likelihood.ignores_shift:
        table = layout.by_score(likelihood, root)
        root = (table - table[:, :1]).reshape(root.shape)
    centres = linear_scores(belief, x, belief.loc)
    if offset is not None:
        centres = centres + likelihood.lift(offset.astype(x.dtype), x.ndim - 1)
    return centres, linear_scores(belief, x, root)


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
    if len(shape) != 1 or np.shape(belief.root) != shape * (1 + is_full(belief)):
        raise ValueError(
            f"{name} has loc {shape} and root {np.shape(belief.root)}, expected (weights,) and "
            f"(weights,{' weights' * is_full(belief)}); for a stack of beliefs use "
            "vmap."
        )
    if belief.basis is not None:
        found = np.shape(belief.basis)
        if belief.is_diagonal or len(found) != 2 or found[0] != shape[0] + found[1]:
            raise ValueError(
                f"{name}.basis has shape {found}; give (weights + rank, rank) with is_diagonal "
                "false, or None."
            )
    belief.likelihood.check()
    if shape[0] % math.prod(belief.likelihood.coef_shape) or num_features(belief) < 0:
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
    dtype = float_dtype(belief.loc)
    if belief.needs_float64 and dtype != np.float64:
        refuse_rounding(name)
    if isinstance(belief.loc, jax.Array):
        return belief
    arrays = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.array(leaf, dtype), belief)
    return frames.attached(jax.device_put(arrays), belief.feature_names)


def check_values(name: str, belief: Belief) -> None:
    if not is_traced(belief):
        checks.finite(f"{name}.loc", belief.loc, belief.loc.dtype)
        checks.finite(f"{name}.root", belief.root, belief.loc.dtype)
        checks.finite(f"{name}.origin", belief.origin, belief.loc.dtype)
        checks.finite(f"{name}.basis", belief.basis, belief.loc.dtype)
