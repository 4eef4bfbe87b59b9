"""Losses of margins and of probabilities, calibration, and the plug-in regret bound.

NumPy arrays and small JAX arrays are served in NumPy, so nothing compiles for them.
Everything works under `jit`, `vmap` and `grad`, and losses come back unreduced. A bad value raises
`ValueError` when it is concrete, and gives NaN for that example under a trace.
"""

import math
from functools import partial

import numpy as np
from jaxtyping import Array, Float

from jlogit import _data, likelihoods, links
from jlogit._core import checks, control, devices, dispatch
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    as_indices,
    describe_first,
    float_dtype,
    is_traced,
)
from jlogit._core.backend import xp
from jlogit._core.records import record
from jlogit.likelihoods import Likelihood

__all__ = [
    "Calibration",
    "brier_score",
    "calibration_curve",
    "excess_risk",
    "log_loss",
    "logistic_loss",
    "regret_bound",
    "zero_one_loss",
]

_NATS_PER_UNIT = {"nats": 1.0, "bits": math.log(2)}
_PROBABILITY = "probabilities lie between 0 and 1; for scores, apply the link's inverse first."


def logistic_loss(margins: ArrayLike, *, unit: str = "nats") -> Float[Array, "..."]:
    """``log(1 + exp(-margin))``, where a margin is the score times a label of -1 or +1.

    With ``unit="bits"`` it is an upper bound on `zero_one_loss`.

    Examples:
        >>> float(logistic_loss(0.0, unit="bits"))
        1.0
    """
    return _logistic_loss(_margins(margins), _nats_per(unit))


def zero_one_loss(margins: ArrayLike) -> Float[Array, "..."]:
    """1 where the margin is not positive, else 0. A margin of exactly zero is an error.

    Examples:
        >>> zero_one_loss([-1.0, 0.0, 2.0]).tolist()
        [1.0, 1.0, 0.0]
    """
    return _zero_one_loss(_margins(margins))


def log_loss(
    probs: ArrayLike, y: ArrayLike, *, num_classes: int | None = None, unit: str = "nats"
) -> Float[Array, "..."]:
    """Minus the log of the probability given to each label; infinite if that is zero.

    Args:
        probs: Of the positive class, shaped like `y`; with `num_classes`, ``(..., classes)``.
        y: Bool, 0/1, -1/+1 or proportions; with `num_classes`, class indices.
        num_classes: None means binary. Static.
        unit: "nats" or "bits".

    Examples:
        >>> log_loss([0.5, 0.75], [1, 0], unit="bits").round(4).tolist()
        [1.0, 2.0]
    """
    likelihood = likelihoods.resolve(num_classes=num_classes)
    return _log_loss(*_forecasts(probs, y, likelihood), likelihood, _nats_per(unit))


def brier_score(
    probs: ArrayLike, y: ArrayLike, *, num_classes: int | None = None
) -> Float[Array, "..."]:
    """The squared error of each forecast. The arguments are those of `log_loss`.

    A binary score is ``(p - y)**2``, between 0 and 1. With `num_classes` it is summed over the
    classes, and lies between 0 and 2.

    Examples:
        >>> brier_score([0.5, 0.75], [1, 0]).tolist()
        [0.25, 0.5625]
    """
    likelihood = likelihoods.resolve(num_classes=num_classes)
    return _brier_score(*_forecasts(probs, y, likelihood), likelihood)


@record
class Calibration:
    """Forecasts against outcomes, bin by bin. An empty bin has NaN means and zero weight.

    Attributes:
        predicted: The mean forecast.
        observed: The share of positives.
        weight: The number of rows, or their summed weight.
        edges: Bin i holds ``edges[i] < p <= edges[i + 1]``; the first holds its left edge too.
    """

    predicted: Float[Array, " bins"]
    observed: Float[Array, " bins"]
    weight: Float[Array, " bins"]
    edges: Float[Array, " bins+1"]


def calibration_curve(
    probs: ArrayLike,
    y: ArrayLike,
    *,
    num_bins: int = 10,
    strategy: str = "uniform",
    sample_weight: ArrayLike | None = None,
) -> Calibration:
    """Bin binary forecasts, and compare each bin's mean with its share of positives.

    Args:
        probs: Of the positive class, shape ``(rows,)``. For class k of a softmax model, pass
            ``probs[:, k]`` and ``y == k``.
        y: Bool, 0/1, -1/+1 or proportions.
        num_bins: Static.
        strategy: "uniform" for bins of equal width, "quantile" for bins of equal weight. Equal
            forecasts share a bin, so ties can leave quantile bins empty. Static.
        sample_weight: Non-negative; a weight of 2 counts a row twice. A row of weight 0 may hold
            anything.

    Raises:
        ValueError: For a bad shape or value. Under a trace a bad value makes the curve NaN.

    Examples:
        >>> calibration_curve([0.1, 0.3, 0.8], [0, 1, 1], num_bins=2).observed.tolist()
        [0.5, 1.0]
    """
    checks.choice("strategy", strategy, ("uniform", "quantile"))
    num_bins = checks.count("num_bins", num_bins)
    probs = as_array("probs", probs)
    if probs.ndim != 1 or probs.size == 0:
        raise ValueError(
            f"probs has shape {probs.shape}; expected (rows,), with at least one. For class k of "
            "several, pass probs[:, k] and y == k."
        )
    weight = _data.weights(sample_weight, probs.shape)
    checks.non_negative("sample_weight", weight, float_dtype(probs))
    probs, y = _forecasts(probs, y, likelihoods.Bernoulli(), weight)
    weight = np.ones(probs.shape) if weight is None else weight
    # A forecast of 0.1 lies on that edge in its own precision.
    edges = np.arange(num_bins + 1) / num_bins
    edges = edges.astype(np.float32) if probs.dtype.itemsize <= 4 else edges
    return _calibration(probs, y, weight, edges, strategy)


def regret_bound(probs: ArrayLike, true_probs: ArrayLike) -> Float[Array, "..."]:
    """``2 |probs - true_probs|``, which bounds `excess_risk` at each point and so in the mean.

    Examples:
        >>> float(regret_bound(0.375, 0.75)), float(excess_risk(0.375, 0.75))
        (0.75, 0.5)
    """
    return _regret_bound(*_pair(probs, true_probs))


def excess_risk(probs: ArrayLike, true_probs: ArrayLike) -> Float[Array, "..."]:
    """How much likelier the rule ``probs > 0.5`` is to err at each point than the Bayes rule."""
    return _excess_risk(*_pair(probs, true_probs))


def _nats_per(unit: str) -> float:
    return _NATS_PER_UNIT[checks.choice("unit", unit, _NATS_PER_UNIT)]


def _check(
    name: str,
    values: AnyArray,
    low: float,
    high: float,
    remedy: str,
    weight: AnyArray | None = None,
) -> None:
    if not is_traced(values, weight):
        host = np.asarray(values, float)
        bad = ~((host >= low) & (host <= high)) & (weight is None or np.asarray(weight) != 0)
        if bad.any():
            raise ValueError(f"{describe_first(name, values, bad)}; {remedy}")


def _margins(margins: ArrayLike) -> AnyArray:
    values = as_array("margins", margins)
    _check("margins", values, -np.inf, np.inf, "remove the NaN.")
    return values


def _probabilities(name: str, probs: ArrayLike, weight: AnyArray | None = None) -> AnyArray:
    values = as_array(name, probs)
    _check(name, values, 0, 1, _PROBABILITY, weight)
    return values


def _pair(probs: ArrayLike, true_probs: ArrayLike) -> tuple[AnyArray, AnyArray]:
    estimate, truth = _probabilities("probs", probs), _probabilities("true_probs", true_probs)
    if estimate.shape != truth.shape and estimate.shape and truth.shape:
        raise ValueError(
            f"probs has shape {estimate.shape} and true_probs {truth.shape}; give one of each "
            "per point."
        )
    return estimate, truth


def _forecasts(
    probs: ArrayLike, y: ArrayLike, likelihood: Likelihood, weight: AnyArray | None = None
) -> tuple[AnyArray, AnyArray]:
    given, y = as_array("probs", probs), as_indices("y", y)
    shape = (*y.shape, *likelihood.coef_shape)
    if given.shape != shape:
        raise ValueError(
            f"probs has shape {given.shape}, expected {shape} for y of shape {y.shape}; give the "
            "positive class's probability, or pass num_classes and one column per class."
        )
    _probabilities("probs", given, weight)
    if not is_traced(y, weight):
        likelihood.check_labels(y, weight)
    if likelihood.coef_shape and not is_traced(given):
        totals, slack = np.asarray(given, float).sum(-1), _slack(given)
        _check("probs.sum(-1)", totals, 1 - slack, 1 + slack, "the classes must sum to 1.")
    return given, y


def _slack(probs: AnyArray) -> float:
    """How far from 1 the classes may sum. Half precision rounds them by more."""
    return 1e-2 if probs.dtype.itemsize < 4 else 1e-3


def _floats(values: Array) -> Array:
    return xp.asarray(values, float_dtype(values))


def _valid(probs: Array, *, is_table: bool = False) -> Array:
    """As floats, with NaN for traced values that are no probabilities. Others were checked."""
    values = _floats(probs)
    values = xp.where((values >= 0) & (values <= 1), values, np.nan)
    if not (is_table and is_traced(probs)):
        return values
    return xp.where(xp.abs(values.sum(-1, keepdims=True) - 1) <= _slack(probs), values, np.nan)


@dispatch.light
def _logistic_loss(margins: Array, unit: float) -> Array:
    return -links.logit.log_cdf(margins) / unit


@dispatch.light
def _zero_one_loss(margins: Array) -> Array:
    values = _floats(margins)
    return xp.where(xp.isnan(values), values, (values <= 0).astype(values.dtype))


@partial(dispatch.light, typed_by=2)
def _regret_bound(estimate: Array, truth: Array) -> Array:
    return 2 * xp.abs(_valid(estimate) - _valid(truth))


@partial(dispatch.light, typed_by=2)
def _excess_risk(estimate: Array, truth: Array) -> Array:
    estimate, truth = _valid(estimate), _valid(truth)
    excess = xp.where((estimate > 0.5) != (truth > 0.5), xp.abs(2 * truth - 1), 0)
    return xp.where(xp.isnan(estimate + truth), np.nan, excess)


def _targets(y: AnyArray, likelihood: Likelihood, dtype: np.dtype) -> Array:
    """Proportions or one-hot rows, with NaN for a bad label."""
    labels = likelihood.encode(y, dtype)
    shares = likelihood.shares(labels).astype(dtype)
    return likelihood.reported(xp.where(likelihood.is_label(labels), shares, np.nan))


@partial(dispatch.light, static_argnames="likelihood")
def _log_loss(probs: Array, y: AnyArray, likelihood: Likelihood, unit: float) -> Array:
    probs = _valid(probs, is_table=bool(likelihood.coef_shape))
    target = _targets(y, likelihood, probs.dtype)
    # An outcome that neither happened nor could have adds nothing, to the gradient either.
    loss = -target * xp.log(xp.where((target == 0) & (probs == 0), 1, probs))
    if likelihood.coef_shape:
        return loss.sum(-1) / unit
    rest = xp.log1p(-xp.where((target == 1) & (probs == 1), 0, probs))
    return (loss - (1 - target) * rest) / unit


@partial(dispatch.light, static_argnames="likelihood")
def _brier_score(probs: Array, y: AnyArray, likelihood: Likelihood) -> Array:
    probs = _valid(probs, is_table=bool(likelihood.coef_shape))
    squares = (probs - _targets(y, likelihood, probs.dtype)) ** 2
    return squares.sum(-1) if likelihood.coef_shape else squares


@partial(dispatch.light, static_argnames="strategy")
@devices.reduces_rows
def _calibration(
    probs: Array, y: AnyArray, weight: Array, edges: Array, strategy: str
) -> Calibration:
    probs, num_bins = _valid(probs), len(edges) - 1
    weight, edges = weight.astype(probs.dtype), edges.astype(probs.dtype)
    target = likelihoods.Bernoulli().encode(y, probs.dtype, weight)
    probs, target = (xp.where((weight == 0) & xp.isnan(v), 0, v) for v in (probs, target))
    if strategy == "quantile":
        order = xp.argsort(probs)
        reached = xp.cumsum(weight[order])
        # Comparing products, not quotients, is exact for whole weights.
        wanted = xp.arange(1, num_bins) * reached[-1]
        inner = probs[order][
            xp.minimum(xp.searchsorted(reached * num_bins, wanted), len(probs) - 1)
        ]
        edges = xp.concatenate([edges[:1], inner, edges[-1:]])
    bins = xp.searchsorted(edges[1:-1], probs)

    def totals(index: Array) -> Array:
        # One sum per bin, because a scatter loses accuracy over millions of float32 terms.
        share = xp.where(bins == index, weight, 0)
        return xp.stack([(share * probs).sum(), (share * target).sum(), share.sum()])

    is_valid = xp.isfinite(probs + target + weight).all() & (weight >= 0).all()
    predicted, observed, total = xp.where(
        is_valid, control.map_over(totals, xp.arange(num_bins)).T, np.nan
    )

    def mean(values: Array) -> Array:
        return xp.where(total > 0, values / xp.where(total > 0, total, 1), np.nan)

    return Calibration(mean(predicted), mean(observed), total, edges)
