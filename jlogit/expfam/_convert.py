"""From a generative classifier to its logistic model, and back."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import _data
from jlogit._core import buckets, checks, control, dispatch
from jlogit._core.arrays import ArrayLike, first_index, float_dtype, is_traced
from jlogit._core.backend import xp
from jlogit._core.status import warn
from jlogit._data import frames
from jlogit._matrix import Matrix, MatrixLike, Sparse, as_sparse, is_sparse
from jlogit.expfam import _inputs, _members, _padding, _precision, _predict, _rows
from jlogit.expfam._family import Family
from jlogit.expfam._joint import Joint, Member, is_blurred, labelling
from jlogit.expfam._rows import Table
from jlogit.expfam._tilted import Points, Tilted
from jlogit.regression import Logistic

_MAX_FEATURE_ENTRIES = 2**31
# Rounding counts between classes this few nats apart. A model needs float64 from the first of
# these estimates of it, in nats, and gets a warning from the second.
_CONTESTED = 50.0
_MOST_ROUNDING, _ROUNDING = 4e-4, 0.02
# Float32 holds a sample if it moves no entry by more than this share of its column's spread.
_MOST_MOVE = 2e-5
_HARMLESS = float(np.finfo(np.float32).max) ** (1 / 3)
# The rounding, in nats, that a sum of zero over the classes may cost.
_CENTRING = 1e-3


@_precision.precise("model", "x", tests_float32_data=True)
def features(model: Joint | Member, x: MatrixLike) -> Matrix:
    """The sufficient statistic of each row: the input of the model that `to_logistic` gives.

    Sparse counts stay sparse. If that model needs float64, the result is a NumPy or SciPy array.
    """
    joint = _inputs.joint(model, or_member=True)
    family = joint.family
    x = _inputs.rows_for(joint, x)
    size = family._size(joint.num_columns)
    if size > joint.num_columns and math.prod(x.shape[:-1]) * size > _MAX_FEATURE_ENTRIES:
        raise ValueError(
            f"{math.prod(x.shape[:-1]):,} rows of {size:,} features are past the limit of 2**31 "
            "entries; pass fewer rows at a time, or use expfam.predict_proba, which builds none."
        )
    dtype = _precision.dtype_of(x, joint.log_weights)
    is_kept = model.needs_float64 or (_precision.is_judged() and _is_rough(joint))
    _precision.require_of_float32(lambda: not is_kept)
    padding = _padding.of_rows(x, None, joint, width=1 if is_sparse(x) else size)
    moved, shift = _inputs.place(family, x, dtype, padding.rows, fitted=True)
    result, is_bad = _features(family, moved, shift)
    if not is_traced(is_bad, x) and is_bad:
        _inputs.check_support(family, x, dtype)
    if is_sparse(x):
        return x if is_kept else as_sparse(x)
    return _precision.kept(padding.trimmed(result), is_kept)


def _is_rough(joint: Joint) -> bool:
    """Whether float32 would round the scores of the joint's logistic model too much."""
    has_scores = joint.family._has_divergence and joint.num_classes != 1
    return has_scores and float(_to_logistic(joint, np.dtype(np.float32))[2]) > _MOST_ROUNDING


@control.jit
def _features(family: Family, x: Table, shift: Array) -> tuple[Any, Array]:
    if isinstance(x, Sparse):
        return None, ~family._is_possible(x).all()
    family, rows = _inputs.cast(family, shift.dtype)._moved(shift), x.shape[:-1]
    x = x.astype(shift.dtype).reshape(math.prod(rows), len(shift))
    is_bad = ~family._is_possible(x)
    result = _inputs.spoiled(family.statistic(x), is_bad[:, None])
    return result.reshape(*rows, result.shape[1]), is_bad.any()


@_precision.precise("joint", tests_float32_data=True)
def to_logistic(joint: Joint) -> Logistic:
    """The logistic model on ``features(joint, x)`` that equals Bayes' rule.

    Class `k` has coefficients ``natural[k]`` and intercept ``log(priors[k]) -
    log_partition(natural[k])``. A shift common to the classes is taken out, so that both sum to
    zero as in `jlogit.fit`, unless that would cost the scores their digits. A joint from
    `from_logistic` returns its model. If there is one feature for each column, the model takes
    the joint's `feature_names`. If float32 cannot hold the model, it has `needs_float64` set.

    Raises:
        ValueError: If a class rules out some value, so that a coefficient would be infinite.
            Under a trace the model is NaN.

    Warns:
        RuntimeWarning: If the model's scores would cancel too far even for float64.

    Examples:
        >>> from jlogit.expfam import Gaussian, fit
        >>> to_logistic(fit(Gaussian(), [[-3.0], [-1.0], [1.0], [3.0]], [0, 0, 1, 1])).coef.tolist()
        [4.0]
    """
    joint = _inputs.joint(joint)
    dtype = _precision.result_dtype(float_dtype(joint.log_weights))
    model, is_infinite, rounding = _to_logistic(joint, dtype)
    names = joint.feature_names and joint.family._statistic_names(joint.feature_names)
    model = frames.attached(model, names)
    if is_traced(model, joint):
        return model
    if np.asarray(is_infinite).any():
        _predict.check_model(joint)
        label, feature = first_index(is_infinite)
        raise ValueError(
            f"class {label} has an infinite coefficient for feature {feature}, since it gives some "
            "value probability zero. Fit with smoothing."
        )
    rounding = float(rounding)
    _precision.require_of_float32(lambda: rounding <= _MOST_ROUNDING)
    model = _precision.flagged_if(model, lambda: joint.needs_float64 or rounding > _MOST_ROUNDING)
    rounding *= float(np.finfo(model.coef.dtype).eps / np.finfo(dtype).eps)
    if rounding > _ROUNDING:
        warn(
            f"in {model.coef.dtype} this model's scores round by about {rounding:.2g} nats, since "
            "some classes lie far from the origin for their spread. Use expfam.predict_proba, "
            "which does not.",
            RuntimeWarning,
        )
    return model


@partial(control.jit, static_argnames="dtype")
def _to_logistic(joint: Joint, dtype: np.dtype) -> tuple[Logistic, Array, Array]:
    """The model, its infinite coefficients, and the likely error of its scores in `dtype`."""
    eps = float(np.finfo(dtype).eps)
    coef, intercept = joint.family._contrast(joint.params)
    intercept += joint.log_weights
    is_infinite, rounding = ~jnp.isfinite(coef), jnp.zeros((), coef.dtype)
    if not isinstance(joint.family, Tilted):
        typical = jax.vmap(joint.family._mean_statistic)(joint.params)
        coef, intercept = _centred(typical, coef, intercept, eps)
        # Near the end of a dtype's range, a statistic or its coefficient keeps no digit.
        sizes = jnp.abs(jnp.append(typical, jnp.where(is_infinite, 0, coef)))
        is_extreme = (sizes > eps * float(np.finfo(dtype).max)).any()
        rounding = jnp.maximum(_rounding(typical, coef, intercept, eps), is_extreme)
    coef, intercept = _inputs.spoiled((coef, intercept), is_infinite.any())
    likelihood = labelling(joint.num_classes)
    if not likelihood.coef_shape:
        coef, intercept = coef[1] - coef[0], intercept[1] - intercept[0]
    return Logistic(coef.T, intercept, likelihood=likelihood), is_infinite, rounding


def _centred(typical: Array, coef: Array, intercept: Array, eps: float) -> tuple[Array, Array]:
    """Less their means over the classes, unless that rounds the scores of a typical row.

    One class's huge coefficient would make the others' huge too. The shift is then the largest
    that makes none larger.
    """
    weights = jnp.column_stack([coef, intercept])
    is_finite = jnp.isfinite(weights)
    mean = weights.mean(0, where=is_finite)
    common = jnp.clip(0, weights.min(0, where=is_finite, initial=jnp.inf), weights.max(0))
    extra = jnp.abs(mean - common)
    error = ((jnp.abs(typical) * extra[:-1]).sum(1).max() + extra[-1]) * eps
    weights -= jnp.where(error > _CENTRING, lax.stop_gradient(common), mean)
    return weights[:, :-1], weights[:, -1]


def _rounding(typical: Array, coef: Array, intercept: Array, eps: float) -> Array:
    """The likely error of a score, at the typical row of a class that another one contests."""
    scores = _rows.times(typical, coef) + intercept
    errors = jnp.sqrt(_rows.times(typical**2, coef**2) + intercept**2) * eps
    errors += jnp.diagonal(errors)[:, None]
    is_contested = jnp.diagonal(scores)[:, None] - scores < _CONTESTED + errors
    is_contested &= ~jnp.eye(len(coef), dtype=bool) & jnp.isfinite(errors)
    return jnp.where(is_contested, errors, 0).max()


@_precision.precise("x")
def weighted_sample(x: ArrayLike, weights: ArrayLike | None = None) -> Joint:
    """The distribution on the rows of `x`, as a base for `from_logistic`.

    Args:
        x: Shape ``(rows, columns)``.
        weights: In proportion to each row's probability; equal by default. A row of weight 0 may
            hold anything.
    """
    rows = _data.table(x)
    dtype, weights = _precision.dtype_of(rows), _data.weights(weights, rows.shape[:1])
    checks.non_negative("weights", weights, dtype)
    checks.finite_rows("x", rows, dtype, weights)
    if len(rows) == 0 or not (weights is None or is_traced(weights) or np.asarray(weights).any()):
        raise ValueError("a sample needs a row of positive weight.")
    logs = _inputs.logarithms(np.ones(len(rows)) if weights is None else weights, dtype)
    points = _points(rows, np.ones(len(rows)) if weights is None else weights)
    joint = Joint(Points(), points, logs, rows.shape[1], len(rows), feature_names=frames.names(x))

    def is_moved() -> bool:
        counted = np.asarray(points)[np.asarray(logs) > -np.inf]
        moves, spread = np.abs(_precision.rounded(counted) - counted).max(0), counted.std(0)
        return not ((moves <= _MOST_MOVE * spread) | (np.ptp(counted, 0) == 0)).all()

    return _precision.flagged_if(joint, is_moved)


@dispatch.light
def _points(x: Array, weights: Array) -> Array:
    """`x` as floats, with zeros for what could give a NaN in the rows of weight 0."""
    x = xp.asarray(x, float_dtype(x))
    return xp.where((weights != 0)[:, None] | (xp.abs(x) < _HARMLESS), x, 0)


@_precision.precise("model", "base")
def from_logistic(model: Logistic, base: Any) -> Joint:
    """The joint with `model` for its conditional, whose classes are tilts of `base`.

    Class `k` has density ``base(x) exp(features(x) @ coef[:, k] - psi[k])``, where `psi`
    normalises it, and a prior in proportion to ``exp(intercept[k] + psi[k])``. For a binary model,
    class 0 is the base itself.

    Args:
        model: A logit or softmax model on ``features(base, x)``. Where those are more than the
            columns, as for a quadratic Gaussian, it may be a model on `x` instead.
        base: A `Member`; a `Joint`, as a mixture; a `weighted_sample`, or its rows alone; or a
            NumPyro distribution that `member` takes, or a `MixtureSameFamily` of them.

    Raises:
        ValueError: If a class's tilt lies outside the natural domain. Under a trace the joint
            is NaN.

    Examples:
        >>> from jlogit.expfam import Gaussian, member
        >>> joint = from_logistic(Logistic(jnp.array([2.0]), -2.0), member(Gaussian(), [0.0]))
        >>> joint.means.tolist(), joint.priors.tolist()
        ([[0.0], [2.0]], [0.5, 0.5])
    """
    model = _inputs.logit_model("from_logistic", model)
    if _members.is_numpyro(base):
        base = _members.from_numpyro(base)
    elif isinstance(base, np.ndarray | jax.Array | list) or hasattr(base, "dtypes"):
        base = weighted_sample(base)
    is_needed = _precision.needs_float64(model, base)
    base = _inputs.joint(base, or_member=True)
    columns, size = base.num_columns, base.family._size(base.num_columns)
    width = len(model.coef)
    is_linear = width != size and width == columns and base.family._linear(columns) is not None
    if width != size and not is_linear:
        raise ValueError(f"the model has {width} features but features(base, x) has {size}.")
    family = Tilted(base, is_linear)
    names = _column_names(family, model.feature_names)
    (coef, log_weights), is_outside = _from_logistic(model, family._padded())
    joint = Joint(_held(family, coef.dtype), coef, log_weights, columns, model.num_classes)
    if not is_traced(joint, is_outside, model) and np.isnan(np.asarray(log_weights)).any():
        _predict.check_model(base)
        checks.finite("model.coef", model.coef, joint.log_weights.dtype)
        if not np.asarray(is_outside).any():
            raise ValueError("model.intercept holds NaN or +inf.")
        label = np.asarray(is_outside).argmax()
        raise ValueError(
            f"the tilt of class {label} lies outside the natural domain of the base: its density "
            "has no finite integral. Use a base with lighter tails, such as a Gaussian or a "
            "weighted sample."
        )

    def cancels() -> bool:
        scores = np.abs(np.append(model.intercept, joint.log_weights))
        return bool((scores[scores < np.inf] > _precision.LARGEST_SCORE).any())

    joint = _precision.flagged_if(joint, lambda: is_needed or cancels() or is_blurred(base))
    return frames.attached(joint, names)


def _held(family: Tilted, dtype: np.dtype) -> Tilted:
    """`family` in JAX's arrays of `dtype`, and without the names of its base."""
    if buckets.may_pad(family):
        return dispatch.to_jax(family, dtype)
    return _inputs.cast(family, dtype)


def _column_names(family: Tilted, features: frames.Names) -> frames.Names:
    """The base's or, if a model's `features` are the columns themselves, theirs."""
    names = family.base.feature_names
    if names is not None:
        _inputs.common_names("model and base", features, family._statistic_names(names))
        return names
    if features is None or len(features) != family.base.num_columns:
        return None
    return features if family._statistic_names(features) == features else None


@control.jit
def _from_logistic(model: Logistic, family: Tilted) -> tuple[tuple[Array, Array], Array]:
    """The classes' natural parameters and log-weights, and which lie outside the domain."""
    dtype = float_dtype(model.coef, family.base.log_weights)
    family = _inputs.cast(family, dtype)
    coef, intercept = model.coef.astype(dtype).T, model.intercept.astype(dtype)
    if not model.likelihood.coef_shape:
        coef, intercept = (jnp.stack([jnp.zeros_like(v), v]) for v in (coef, intercept))
    partitions = jax.vmap(family.log_partition)(coef)
    is_outside = ~jnp.isfinite(partitions)
    is_bad = is_outside.any() | ~(intercept < jnp.inf).all()
    return _inputs.spoiled((coef, intercept + partitions), is_bad), is_outside
