"""`summary`: standard errors, tests and measures of fit."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from jlogit import links
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike, is_traced, weighted
from jlogit._core.backend import on_host, xp
from jlogit._core.status import Status
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression import _effects, _notes, _sample
from jlogit.regression._covariance import Information, Parameters
from jlogit.regression._display import Display
from jlogit.regression._estimate import Task, fit_constants
from jlogit.regression._leverage import rests_on_one_cluster
from jlogit.regression._result import Fit
from jlogit.regression._row_terms import Terms
from jlogit.regression._table import (
    DROPPED,
    NOT_IDENTIFIED,
    ONE_CLUSTER,
    ONE_ROW,
    SEPARATED,
    MarginalEffects,
    Summary,
)

# In a fit that diverges, a probability below this is taken to be on its way to zero.
_VANISHING = 1e-5


@on_host()
def summary(
    fit: Fit,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weights: str | None = None,
    offset: ArrayLike | None = None,
    covariance: str | None = None,
    groups: ArrayLike | None = None,
    information: str = "observed",
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    reference_class: int = 0,
    level: float = 0.95,
) -> Summary:
    """Standard errors, tests, intervals and measures of fit. Print the result for a table.

    Runs on the host in float64, for one concrete fit of at most 5,000 parameters.

    Args:
        fit: The result of `fit`.
        x: As given to `fit`, like `y`, `sample_weight` and `offset`.
        weights: What `sample_weight` holds. A "frequency" of 2 counts a row twice. "sampling"
            weights, such as survey or class weights, count only relative to each other. By
            default whole numbers are frequencies, or beside proportions their trials, and any
            others are sampling weights.
        covariance: "model" inverts the information, "robust" is the HC0 sandwich, and "cluster"
            sums gradients within `groups`. The default is "cluster" with `groups`, else "robust"
            for sampling weights, else "model".
        groups: A label for each row, of any sortable type.
        information: "observed" is the Hessian, as in statsmodels' `Probit`; "expected" is
            Fisher's, as in R's `glm`. They agree for logit. A Firth fit uses "expected".
        feature_names: By default a frame's columns, or x0, x1 and so on.
        class_names: One per class; for a binary model, the negative and then the positive.
        reference_class: The softmax class that the others are compared with.
        level: The coverage of the intervals.

    Raises:
        ValueError: For bad input, data other than that fitted, a trace or a stack of fits.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> round(float(summary(jlogit.fit(x, y), x, y).std_err.coef[0]), 3)
        1.633
    """
    _check_fit(fit, x, y, sample_weight, offset, groups)
    _check_covariance(covariance, groups, weights)
    _check_options(fit.model.likelihood, information, reference_class, level)
    columns = frames.agreed(fit.model.feature_names, x, "the model") or getattr(x, "columns", None)
    columns = columns if feature_names is None else feature_names
    sample = _sample.read(fit, x, y, sample_weight, offset, groups)
    has_proportions = bool(fit.model.likelihood.saturated(sample.y).sum() < 0)
    # Unless they are said to be frequencies, whole weights beside proportions are their trials.
    are_trials = has_proportions and weights is None
    weights = weights or _weight_kind(sample.weight)
    is_sampled = weights == "sampling"
    kind = "cluster" if groups is not None else covariance or ("robust" if is_sampled else "model")
    # Sampling weights are scaled to sum to the number of rows. So is the penalty, which keeps the
    # estimate at the optimum.
    unit = sample.weight.mean() if is_sampled else 1.0
    likelihood, weight, num_features = fit.model.likelihood, sample.weight / unit, sample.x.shape[1]
    features = _sample.names("feature_names", columns, [f"x{j}" for j in range(num_features)])
    if class_names is None and likelihood.has_thresholds:
        class_names = frames.levels(y, likelihood.num_classes)
    classes = _sample.names("class_names", class_names, sample.class_names)

    display = Display(fit, reference_class)
    params, shown = display.params, display.is_shown
    offsets = likelihood.lift(sample.offset.T).reshape(len(params), -1).T
    scores = sample.x @ params[:, 1:].T + params[:, 0] + offsets
    converged = bool(fit.converged)
    diverges = int(fit.status) in (Status.SEPARATED, Status.EMPTY_CLASS)
    expected = fit.firth or information == "expected"
    terms = Terms(likelihood, scores, sample.y, expected=expected, floor=_VANISHING * diverges)
    if not fit.firth and (converged or diverges):
        _sample.check_was_fitted(fit, sample, params, terms)

    parameters = _parameters(fit, params, sample.eps, unit)
    info = structure = Information(sample.x, weight, terms, parameters)
    if not converged:
        # At zero scores only the columns themselves can make the information singular.
        zeros = np.zeros_like(scores) + likelihood.constrain(xp.zeros(len(params)))
        flat = Terms(likelihood, zeros, sample.y, expected=likelihood.num_outcomes is not None)
        structure = Information(sample.x, weight, flat, parameters)
    meat = info.row_meat(is_sampled or are_trials) if kind == "robust" else None
    if sample.groups is not None:
        meat = info.cluster_meat(sample.groups)

    is_free = display.depends_on(parameters.free)
    jacobian, flat_jacobian = (display.jacobian(i.design.to_raw()) for i in (info, structure))
    is_identified = structure.identifies(flat_jacobian).reshape(shown.shape)
    is_finite = info.identifies(jacobian).reshape(shown.shape)
    # The fit names columns, not classes, so it decides only where no class was seen to diverge.
    separating = np.asarray(fit.separating_features) & (int(fit.status) == Status.SEPARATED)
    is_finite[:, 1:] &= ~(separating & is_finite[:, 1:].all(0))
    # Short of the optimum, curvature says nothing about the estimate's spread.
    has_errors = converged or diverges
    is_lone = np.zeros(num_features + 1, bool)
    if meat is not None and has_errors:
        is_lone = _unsupported(info, parameters, sample, is_sampled or are_trials)
    lone = ONE_ROW if sample.groups is None else ONE_CLUSTER
    marks = np.select(
        [~is_free, ~is_identified, ~is_finite & diverges, is_lone[None, :]],
        [DROPPED, NOT_IDENTIFIED, SEPARATED, lone],
        "",
    )
    is_valid = (marks == "") & is_finite & has_errors
    matrix = info.propagate(jacobian[shown.ravel()], meat)
    matrix[~np.outer(is_valid[shown], is_valid[shown])] = np.nan
    variance = np.full(shown.shape, np.nan)
    variance[shown] = matrix.diagonal()

    log_likelihood = float(weight @ terms.log_likelihood)
    saturated = float(weight @ likelihood.saturated(sample.y))
    null = _null_log_likelihood(likelihood, sample, weight, fit.fit_intercept)
    size, count = structure.degrees_of_freedom, float(len(weight) if is_sampled else weight.sum())
    # A sum under sampling weights is not a likelihood, and the criteria do not hold for it.
    misfit = np.nan if is_sampled else -2 * log_likelihood
    num_groups = None if sample.groups is None else int(sample.groups.max()) + 1
    notes = _notes.on_fit(fit, features, set(marks[shown].tolist()))
    notes += _notes.on_covariance(kind, num_groups, size, is_sampled)

    effects = None
    if likelihood.num_outcomes is not None:
        values, by_params, is_dummy = _effects.average(info, terms, params[:, 1:].T, scores, sample)
        has_effect = info.identifies(by_params).reshape(values.shape) & has_errors
        has_effect &= parameters.free[:, 1:].any(0) & ~separating & ~is_lone[1:]
        variances = info.propagate(by_params, meat).diagonal().reshape(values.shape)
        fields = _wald(values, np.where(has_effect, variances, np.nan), level)
        effects = MarginalEffects(
            *(field.T if len(field) > 1 else field[0] for field in fields),
            feature_names=features,
            class_names=classes,
            level=level,
            notes=notes,
            discrete=tuple(is_dummy.tolist()),
            marks=tuple(np.where((marks == lone).any(0), lone, "")[1:].tolist()),
        )
    estimate, *inference = _wald(display.values, variance, level)
    has_odds = likelihood.link is links.logit and effects is not None
    return Summary(
        display.as_model(estimate, fixed=0),
        *(display.as_model(values, fixed=np.nan) for values in inference),
        odds_ratio=display.as_model(np.exp(estimate), fixed=1) if has_odds else None,
        covariance=matrix,
        marginal_effects=effects,
        log_likelihood=log_likelihood,
        deviance=float(np.maximum(2 * (saturated - log_likelihood), 0)),
        null_deviance=float(np.maximum(2 * (saturated - null), 0)),
        aic=2 * size + misfit,
        bic=float(np.log(count)) * size + misfit,
        degrees_of_freedom=size,
        num_observations=count,
        converged=converged,
        covariance_kind=kind,
        num_groups=num_groups,
        level=level,
        fit_intercept=fit.fit_intercept and not likelihood.has_thresholds,
        reference_class=int(reference_class),
        feature_names=features,
        class_names=classes,
        marks=tuple(marks[shown].tolist()),
        notes=notes,
        weight_kind=weights,
    )


def _check_fit(fit: Fit, *data: Any) -> None:
    if not isinstance(fit, Fit):
        raise ValueError(f"fit is a {type(fit).__name__}; pass the whole result of jlogit.fit.")
    if is_traced(fit, data):
        raise ValueError("summary runs on the host; call it outside jit, vmap and grad.")
    if np.ndim(fit.status):
        raise ValueError(
            "fit is a stack of fits; pick one with jax.tree.map(lambda leaf: leaf[i], fit)."
        )
    if int(fit.status) == Status.INVALID_INPUT:
        raise ValueError(f"there is no estimate to summarise: {fit.explain()}")


def _check_covariance(
    covariance: str | None, groups: ArrayLike | None, weights: str | None
) -> None:
    if not isinstance(weights, str | None):
        raise ValueError(
            "weights is the kind of weight, 'frequency' or 'sampling'; pass the numbers as "
            "sample_weight."
        )
    checks.choice("weights", weights, (None, "frequency", "sampling"))
    checks.choice("covariance", covariance, (None, "model", "robust", "cluster"))
    if groups is None and covariance == "cluster":
        raise ValueError("covariance='cluster' needs groups, one label per row.")
    if groups is not None and covariance not in (None, "cluster"):
        raise ValueError(f"covariance={covariance!r} would ignore groups; leave one of them out.")


def _weight_kind(weight: np.ndarray) -> str | None:
    if (weight == 1).all():
        return None
    return "frequency" if (weight == weight.round()).all() else "sampling"


def _check_options(
    likelihood: Likelihood, information: str, reference_class: int, level: float
) -> None:
    if checks.choice("information", information, ("observed", "expected")) == "expected":
        likelihood.need_outcomes("information='expected'")
    if not 0 < level < 1:
        raise ValueError(f"level is {level}; give a coverage between 0 and 1, such as 0.95.")
    count = math.prod(likelihood.coef_shape)
    if np.asarray(reference_class).dtype.kind not in "iu" or not 0 <= reference_class < count:
        allowed = (
            f"an integer from 0 to {count - 1}"
            if count > 1
            else "0 for a binary model, and for any but softmax"
        )
        raise ValueError(f"reference_class is {reference_class!r}; it must be {allowed}.")


def _parameters(fit: Fit, params: np.ndarray, eps: float, unit: float) -> Parameters:
    free = np.ones(params.shape, bool)
    free[:, 0] = fit.fit_intercept
    if fit.l1 is not None:
        free[:, 1:] = (params[:, 1:] != 0) | (np.asarray(fit.l1) == 0)
    free[: fit.model.likelihood.num_shared, 1:] = False
    return Parameters(free, np.asarray(fit.l2, float) / unit, fit.fit_intercept, eps)


def _null_log_likelihood(
    likelihood: Likelihood, sample: _sample.Sample, weight: np.ndarray, fit_intercept: bool
) -> float:
    """The best log-likelihood that the offset and any intercept or thresholds can reach."""
    if not fit_intercept:
        return float(weight @ likelihood.log_prob(sample.offset.T, sample.y))
    if likelihood.num_outcomes is not None and not sample.offset.any():
        totals = likelihood.shares(sample.y) @ weight
        return float(weighted(totals, xp.log(totals / weight.sum())).sum())
    rows = Rows(sample.x, sample.y, weight, sample.offset)
    return -float(fit_constants(Task(rows, np.zeros(0), likelihood, fit_intercept)).objective)


def _unsupported(
    info: Information, parameters: Parameters, sample: _sample.Sample, are_single: bool
) -> np.ndarray:
    """Whether the intercept and each feature rest on one cluster of the sandwich.

    A frequency stands for that many rows, unless the rows `are_single` and have one residual each.
    """
    return rests_on_one_cluster(
        info.design,
        info.importance,
        parameters.free.sum(0) > 0,
        sample.groups,
        1 if are_single else np.maximum(sample.weight, 1),
        has_penalty=bool(parameters.l2.any()),
    )


def _wald(estimate: np.ndarray, variance: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
    """The estimate, its standard error, z, p and the two ends of its interval."""
    # A sandwich of too few groups is singular, and rounding can leave a variance just below zero.
    std_err = np.sqrt(np.maximum(variance, 0))
    z = estimate / std_err
    # SciPy's special functions would take longer to import than a summary takes.
    margin = -statistics.NormalDist().inv_cdf((1 - level) / 2) * std_err
    return (
        estimate,
        std_err,
        z,
        np.vectorize(math.erfc, [float])(abs(z) / math.sqrt(2)),
        estimate - margin,
        estimate + margin,
    )
