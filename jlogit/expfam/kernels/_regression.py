"""Kernel logistic regression: `jlogit.fit` on features whose inner products are the kernel."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jlogit import _data, links, regression
from jlogit._core import checks, control, devices
from jlogit._core.arrays import FULL, AnyArray, ArrayLike, is_traced, matmul, owned
from jlogit._core.records import annotation, record
from jlogit._core.status import BAD_VALUE, Result, warn_unless_converged
from jlogit._data import frames
from jlogit.expfam import _inputs, _padding, _precision
from jlogit.expfam.kernels import _features, _kernel
from jlogit.expfam.kernels._cholesky import ROUNDING
from jlogit.expfam.kernels._features import FeatureMap, Nystrom, Similarities
from jlogit.expfam.kernels._kernel import Kernel
from jlogit.regression import Fit, Logistic, Status, checked_model

# The most that rounding the kernel may shift the scores of a converged fit: an exact one, where
# this keeps probabilities within about 0.01, and an approximate one.
_MAX_EXACT_ROUNDING = 0.03
_MAX_ROUNDING = 0.1
# Float32 holds a model if it moves no score further than this, on a sample of so many rows.
_MOST_CHANGE, _SAMPLE_ROWS = 2e-4, 1024

# An exact fit's shifted rows, and the places of its landmarks among them.
_Training = tuple[AnyArray, Array]


@record
class KernelLogistic:
    """A model whose scores are ``features(x) @ linear.coef + linear.intercept``.

    Attributes:
        features: `Similarities` after an exact or a Nyström fit, so that ``linear.coef`` holds
            the landmarks' dual coefficients; an exact fit's landmarks are its rows. Otherwise the
            map that was given.
        linear: The logistic model on those features.
        feature_names: The columns of the frame that was fitted, as in `jlogit.Logistic`.
    """

    features: FeatureMap
    linear: Logistic
    feature_names: tuple[str, ...] | None = annotation(default=None)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 cannot hold the model, as for `jlogit.Logistic`."""
        return self.linear.needs_float64


@record
class KernelFit(Result):
    """The result of `kernels.fit`.

    Attributes:
        model: The estimate, or the last iterate if the fit did not converge.
        objective: The penalised, summed loss there.
        status: A `jlogit.Status` code. ``IMPRECISE`` means that `l2` is too small for the dtype.
        num_steps: Newton steps taken.
    """

    model: KernelLogistic
    objective: Float[Array, ""]
    status: Int[Array, ""]
    num_steps: Int[Array, ""]

    def _explain(self, status: Status) -> str:
        steps, dtype = int(self.num_steps), self.objective.dtype
        return {
            Status.CONVERGED: f"converged in {steps} steps.",
            Status.MAX_STEPS: f"did not converge in {steps} steps; raise max_steps or l2.",
            Status.EMPTY_CLASS: "no finite estimate exists: y has no rows of some class. Add such "
            "rows, or number only the classes that have rows.",
            Status.IMPRECISE: f"l2 is so small that rounding the kernel to {dtype} changes the "
            f"scores; raise l2{' or use float64' if dtype == np.float32 else ''}.",
            Status.INVALID_INPUT: BAD_VALUE,
        }.get(status, f"did not converge: progress stopped after {steps} steps. Raise l2.")


@_precision.precise("x")
def fit(
    kernel: Kernel | FeatureMap,
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    l2: ArrayLike = 1.0,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: float | None = None,
    max_steps: int | None = None,
) -> KernelFit:
    """Fit a binary or softmax model whose scores are a function in the kernel's Hilbert space.

    Minimises ``sum_i sample_weight_i * nll_i + l2/2 * |f|^2``; the intercept is not penalised.
    The result can be differentiated with respect to the data, `l2` and the kernel's parameters.
    The other arguments, the errors and the warnings are those of `jlogit.fit`.

    Args:
        kernel: A `Kernel` gives the exact estimate, for at most 10,000 rows, in O(rows^3) time
            and O(rows^2) memory. A map from `nystrom` or `random_fourier` approximates it in time
            and memory proportional to the rows.
        x: Dense, of shape ``(rows, inputs)``.
        l2: One positive number.

    Examples:
        >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> predict(fit(_kernel.RBF(0.5), x, y).model, x).tolist()
        [0, 1, 1, 0]
    """
    strength = checks.number("l2", l2, 0, above=True)
    options: Any = {"fit_intercept": fit_intercept, "tol": tol, "max_steps": max_steps}
    solve = partial(regression.fit, num_classes=num_classes, l2=strength, link=link, **options)
    result = fit_with(solve, kernel, x, y, sample_weight)
    # The linear fit has warned of its own failure.
    if not is_traced(result.status) and int(result.status) == Status.IMPRECISE:
        warn_unless_converged(result)
    if _precision.is_widened():
        return dataclasses.replace(result, model=marked(result.model, x, sample_weight))
    return result


def fit_with(
    solve: Callable[..., Fit], kernel: Kernel | FeatureMap, x: Any, y: Any, sample_weight: Any
) -> KernelFit:
    """`fit`, with ``solve(features, y, sample_weight=...)`` for the linear fit and its warnings."""
    is_map = isinstance(kernel, FeatureMap)
    names = frames.agreed(kernel.feature_names if is_map else None, x, "the feature map")
    x = _data.table(x)
    y, weight = owned((_data.labels(y, x.shape[:1]), _data.weights(sample_weight, x.shape[:1])))
    if is_map:
        _features.check_size(kernel, x)
    else:
        kernel = _checked_exact(kernel, x)
    width = kernel.num_features if isinstance(kernel, FeatureMap) else len(x)
    padding = _padding.of_rows(x, (y, weight), kernel, width=width)
    x, y, weight = padding.padded(x), padding.padded(y), padding.weights(weight)
    if isinstance(kernel, FeatureMap):
        features, training = kernel, None
    else:
        features, order = _features.from_rows(None, kernel, x, len(x), weight)
        training = _inputs.shifted(x, features.origin), order
    design = _features.evaluate(features, x, None, weight)
    fitted = solve(design, y, sample_weight=weight)
    result = _assemble(features, training, fitted, design, y, weight)
    named: Any = dataclasses.replace(result.model.features, feature_names=names)
    linear = result.model.linear
    if training:
        named = dataclasses.replace(named, landmarks=padding.trimmed(named.landmarks))
        linear = dataclasses.replace(linear, coef=padding.trimmed(linear.coef))
    return dataclasses.replace(result, model=KernelLogistic(named, linear, feature_names=names))


def marked(model: KernelLogistic, x: Any, sample_weight: Any) -> KernelLogistic:
    """A float64 model of the rows `x`, with its flags set if float32 cannot hold it."""
    rows = np.asarray(_data.table(x))
    rows = rows if sample_weight is None else rows[np.asarray(sample_weight) != 0]
    rows = rows[:: -(-len(rows) // _SAMPLE_ROWS)]
    exact, rough = (np.asarray(scores(one, rows)) for one in (model, _precision.rounded(model)))
    if not _precision.needs_float64(model) and np.allclose(rough, exact, 0, _MOST_CHANGE):
        return model
    features = _precision.kept(model.features)
    if isinstance(features, Similarities):
        features = _precision.flagged(features)
    return dataclasses.replace(model, features=features, linear=_precision.flagged(model.linear))


def scores(model: KernelLogistic, x: ArrayLike) -> Float[Array, "*rows_classes"]:
    """Shape ``(rows,)``, or ``(rows, classes)`` for softmax."""
    return _apply(regression.scores, model, x)


def predict_log_proba(model: KernelLogistic, x: ArrayLike) -> Float[Array, "*rows_classes"]:
    """The logarithm of `predict_proba`, accurate where that would round to 0 or 1."""
    return _apply(regression.predict_log_proba, model, x)


def predict_proba(model: KernelLogistic, x: ArrayLike) -> Float[Array, "*rows_classes"]:
    """The positive class's probability, ``(rows,)``, or every class's, ``(rows, classes)``."""
    return _apply(regression.predict_proba, model, x)


def predict(model: KernelLogistic, x: ArrayLike) -> Int[Array, " *rows"]:
    """The most probable class as an integer."""
    return _apply(regression.predict, model, x)


def log_likelihood(model: KernelLogistic, x: ArrayLike, y: ArrayLike) -> Float[Array, " *rows"]:
    """``log P(y | x)`` for each row, in nats."""
    return _apply(regression.log_likelihood, model, x, y)


def _checked_exact(kernel: Any, x: AnyArray) -> Kernel:
    kernel = _kernel.checked_kernel(kernel, x.shape[1])
    if len(x) == 0:
        raise ValueError(f"x has shape {x.shape}, so there is nothing to fit.")
    if len(x) > _features.MAX_LANDMARKS:
        raise ValueError(
            f"an exact kernel fit on {len(x):,} rows is past the limit of "
            f"{_features.MAX_LANDMARKS:,}; in place of the kernel, pass a feature map from "
            "kernels.nystrom or kernels.random_fourier."
        )
    return kernel


@control.jit
@devices.reduces_rows
def _assemble(
    features: FeatureMap,
    training: _Training | None,
    linear: Fit,
    design: Array,
    y: Array,
    weight: Array | None,
) -> KernelFit:
    coef, status = linear.model.coef, linear.status
    if isinstance(features, Nystrom):
        duals = _duals(linear, design, y, weight)
        counts = jnp.ones(len(design), bool) if weight is None else weight > 0
        rounding = _rounding(design, duals, counts)
        limit = _MAX_ROUNDING if training is None else _MAX_EXACT_ROUNDING
        status = jnp.where(linear.converged & (rounding > limit), Status.IMPRECISE, status)
        if training is None:
            landmarks, coef = features.landmarks, _on_landmarks(features, coef)
        else:
            # The landmarks stand in for the rows that the factor dropped only on the data, and
            # not between or beyond it. So each row keeps its own coefficient, unless rounding
            # swamps that, and the landmarks take what is left.
            rows, order = training
            duals = jnp.where(counts & (rounding <= _MAX_ROUNDING), duals.T, 0).T
            coef = duals.at[order].add(_on_landmarks(features, coef - matmul(design.T, duals)))
            landmarks = jnp.where(counts[:, None], rows, features.landmarks[0])
        flag = features.needs_float64
        features = Similarities(features.kernel, features.origin, landmarks, needs_float64=flag)
    model = KernelLogistic(features, dataclasses.replace(linear.model, coef=coef))
    return KernelFit(model, linear.objective, status.astype(jnp.int32), linear.num_steps)


def _duals(linear: Fit, design: Array, y: Array, weight: Array | None) -> Array:
    """Each row's coefficient at the optimum, which is its residual over `l2`."""

    def loss(offset: Array) -> Array:
        return regression.objective(linear.model, design, y, sample_weight=weight, offset=offset)

    zeros = jnp.zeros((len(design), *linear.model.intercept.shape), design.dtype)
    with jax.default_matmul_precision(FULL):
        return -jax.grad(loss)(zeros) / linear.l2[0]


def _on_landmarks(features: Nystrom, coef: Array) -> Array:
    """Dual coefficients spare each prediction a triangular solve, and the model its factor."""
    return solve_triangular(features.factor, (coef.T * features.used).T, lower=True, trans=1)


def _rounding(design: Array, duals: Array, counts: Array) -> Array:
    """About how far a score moves when each dual coefficient multiplies a rounded kernel."""
    design, duals = jax.lax.stop_gradient((design, duals))
    variances = jnp.where(counts, (design**2).sum(-1), 0)
    variance = (duals.T**2 * variances).sum(-1).max() * variances.mean(where=counts)
    return ROUNDING * jnp.finfo(design.dtype).eps * jnp.sqrt(variance)


@_precision.precise("model", "x")
def _apply(function: Any, model: KernelLogistic, x: ArrayLike, *labels: ArrayLike) -> Array:
    """A prediction call of `regression`, given the features' part of the scores as an offset."""
    if not isinstance(model, KernelLogistic):
        raise ValueError(
            f"model is a {type(model).__name__}, not a KernelLogistic; from a fit, pass fit.model."
        )
    linear = checked_model("model.linear", model.linear, model.features.num_features)
    frames.agreed(model.feature_names, x, "the model")
    offset = _features.evaluate(model.features, x, linear.coef)
    rows = offset.shape[: offset.ndim - len(linear.likelihood.coef_shape)]
    constant = dataclasses.replace(linear, coef=np.zeros((0, *linear.coef.shape[1:]), offset.dtype))
    return function(constant, np.zeros((*rows, 0), offset.dtype), *labels, offset=offset)
