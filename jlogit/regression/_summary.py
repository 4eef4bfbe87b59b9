"""`summary`: standard errors, tests and measures of fit."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from jlogit import links
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike, weighted
from jlogit._core.backend import on_host, xp
from jlogit._core.status import Status
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression import _effects, _notes, _sample
from jlogit.regression._estimate import Task, fit_constants
from jlogit.regression._fitted import Fitted, check_fit
from jlogit.regression._leverage import rests_on_one_cluster
from jlogit.regression._result import Fit
from jlogit.regression._sets import Sets
from jlogit.regression._table import (
    CONSTANT,
    DROPPED,
    NOT_IDENTIFIED,
    ONE_CLUSTER,
    ONE_ROW,
    SEPARATED,
    MarginalEffects,
    Summary,
)


@on_host()
def summary(
    fit: Fit,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weights: str | None = None,
    offset: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    covariance: str | None = None,
    groups: ArrayLike | None = None,
    information: str = "observed",
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    reference_class: int = 0,
    level: float = 0.95,
    marginal_effects: bool = True,
) -> Summary:
    """Standard errors, tests, intervals and measures of fit. Print the result for a table.

    Runs on the host in float64, for one concrete fit of at most 5,000 parameters.

    Args:
        fit: The result of `fit` or `fit_conditional`.
        x: As given there, like `y`, `sample_weight`, `offset` and `strata`.
        weights: What `sample_weight` holds. A "frequency" of 2 counts a row twice. "sampling"
            weights, such as survey or class weights, count only relative to each other. By
            default whole numbers are frequencies, or beside proportions their trials, and any
            others are sampling weights. With "trials" stated, the log-likelihood and the criteria
            are R's: they include the binomial coefficients, and count each row once.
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
        marginal_effects: If false, leave them out. With many dummies they take most of the time.

    Raises:
        ValueError: For bad input, data other than that fitted, a trace or a stack of fits.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> round(float(summary(jlogit.fit(x, y), x, y).std_err.coef[0]), 3)
        1.633
    """
    check_fit("summary", fit)
    _check_covariance(covariance, groups)
    _check_options(fit.model.likelihood, information, reference_class, level)
    fitted = Fitted(
        *("summary", fit, x, y, sample_weight, offset, strata),
        groups=groups,
        weights=weights,
        expected=information == "expected",
        reference_class=reference_class,
    )
    likelihood, sample, is_sampled = fitted.likelihood, fitted.sample, fitted.is_sampled
    kind = "cluster" if groups is not None else covariance or ("robust" if is_sampled else "model")
    features = fitted.feature_names(feature_names)
    if class_names is None and likelihood.has_thresholds:
        class_names = frames.levels(y, likelihood.num_classes)
    classes = _sample.names("class_names", class_names, sample.class_names)

    display, terms, parameters = fitted.display, fitted.terms, fitted.parameters
    params, shown, sets = display.params, display.is_shown, fitted.sets
    info, structure, has_errors = fitted.information, fitted.structure, fitted.is_at_optimum
    meat = info.row_meat(fitted.are_single) if kind == "robust" else None
    if sample.groups is not None:
        meat = info.cluster_meat(sample.groups, fitted.num_observations)

    is_free = display.depends_on(parameters.free)
    jacobian, flat_jacobian = (display.jacobian(i.design.to_raw()) for i in (info, structure))
    is_identified = structure.identifies(flat_jacobian).reshape(shown.shape)
    is_finite = info.identifies(jacobian).reshape(shown.shape)
    # The fit names columns, not classes, so it decides only where no class was seen to diverge.
    separating = np.asarray(fit.separating_features) & (int(fit.status) == Status.SEPARATED)
    is_finite[:, 1:] &= ~(separating & is_finite[:, 1:].all(0))
    is_lone = np.zeros(len(features) + 1, bool)
    if meat is not None and has_errors:
        is_lone = _unsupported(fitted)
    lone = ONE_ROW if sample.groups is None and sets is None else ONE_CLUSTER
    marks = np.select(
        [~is_free, ~is_identified, ~is_finite & fitted.diverges, is_lone[None, :]],
        [DROPPED if sets is None else CONSTANT, NOT_IDENTIFIED, SEPARATED, lone],
        "",
    )
    is_valid = (marks == "") & is_finite & has_errors
    matrix = info.propagate(jacobian[shown.ravel()], meat)
    matrix[~np.outer(is_valid[shown], is_valid[shown])] = np.nan
    variance = np.full(shown.shape, np.nan)
    variance[shown] = matrix.diagonal()

    size = structure.degrees_of_freedom
    num_groups = None if sample.groups is None else int(sample.groups.max()) + 1
    notes = _notes.on_fit(fit, features, set(marks[shown].tolist()))
    notes += _notes.on_covariance(kind, num_groups, size, is_sampled)

    effects = None
    if marginal_effects and likelihood.num_outcomes is not None and sets is None:
        coef = params[:, 1:].T
        values, by_params, is_dummy = _effects.average(info, terms, coef, fitted.scores, sample)
        has_effect = info.identifies(by_params).reshape(values.shape) & has_errors
        has_effect &= parameters.free[:, 1:].any(0) & ~separating & ~is_lone[1:]
        variances = info.propagate(by_params, meat).diagonal().reshape(values.shape)
        fields = wald(values, np.where(has_effect, variances, np.nan), level)
        effects = MarginalEffects(
            *(field.T if len(field) > 1 else field[0] for field in fields),
            feature_names=features,
            class_names=classes,
            level=level,
            notes=notes,
            discrete=tuple(is_dummy.tolist()),
            marks=tuple(np.where((marks == lone).any(0), lone, "")[1:].tolist()),
        )
    estimate, *inference = wald(display.values, variance, level)
    has_odds = likelihood.link is links.logit and likelihood.num_outcomes is not None
    return Summary(
        frames.attached(display.as_model(estimate, fixed=0), fit.model.feature_names),
        *(display.as_model(values, fixed=np.nan) for values in inference),
        odds_ratio=display.as_model(np.exp(estimate), fixed=1) if has_odds else None,
        covariance=matrix,
        marginal_effects=effects,
        **fitted.measures(float(fitted.weight @ terms.log_likelihood), size),
        null_deviance=fitted.deviance(_null_log_likelihood(fitted)),
        degrees_of_freedom=size,
        num_observations=fitted.num_observations,
        converged=bool(fit.converged),
        covariance_kind=kind,
        num_groups=num_groups,
        level=level,
        fit_intercept=fit.fit_intercept and not likelihood.has_thresholds,
        reference_class=int(reference_class),
        feature_names=features,
        class_names=classes,
        marks=tuple(marks[shown].tolist()),
        notes=notes,
        weight_kind=fitted.weights,
        title=None if sets is None else _title(sets),
        num_sets=None if sets is None else len(sets.sizes),
    )


def _title(sets: Sets) -> str:
    return (
        f"Conditional logit, {sets.cases.sum():,} cases in {len(sets.sizes):,} sets, of which "
        f"{(~sets.is_informative).sum():,} carry no information"
    )


def _check_covariance(covariance: str | None, groups: ArrayLike | None) -> None:
    checks.choice("covariance", covariance, (None, "model", "robust", "cluster"))
    if groups is None and covariance == "cluster":
        raise ValueError("covariance='cluster' needs groups, one label per row.")
    if groups is not None and covariance not in (None, "cluster"):
        raise ValueError(f"covariance={covariance!r} would ignore groups; leave one of them out.")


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


def _null_log_likelihood(fitted: Fitted) -> float:
    """The best log-likelihood that the offset and any intercept or thresholds can reach."""
    likelihood, sample, weight = fitted.likelihood, fitted.sample, fitted.weight
    if not fitted.fit.fit_intercept:
        return float(weight @ fitted.terms_at(fitted.offsets).log_likelihood)
    if likelihood.num_outcomes is not None and not sample.offset.any():
        totals = likelihood.shares(sample.y) @ weight
        return float(weighted(totals, xp.log(totals / weight.sum())).sum())
    rows = Rows(sample.x, sample.y, weight, sample.offset)
    return -float(fit_constants(Task(rows, np.zeros(0), likelihood, True)).objective)


def _unsupported(fitted: Fitted) -> np.ndarray:
    """Whether the intercept and each feature rest on one cluster of the sandwich."""
    groups, sets = fitted.sample.groups, fitted.sets
    repeats = 1 if fitted.are_single or groups is not None else np.maximum(fitted.weight, 1)
    return rests_on_one_cluster(
        fitted.information.design,
        fitted.information.importance,
        fitted.parameters.free.sum(0) > 0,
        sets.index if groups is None and sets is not None else groups,
        repeats,
        has_penalty=bool(fitted.parameters.l2.any()),
    )


def wald(estimate: np.ndarray, variance: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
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
