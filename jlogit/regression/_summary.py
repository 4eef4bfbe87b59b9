"""`summary`: standard errors, tests and measures of fit."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit import links
from jlogit._core.arrays import ArrayLike, is_traced
from jlogit._core.status import Status
from jlogit._matrix import is_sparse, to_scipy
from jlogit.regression import _effects, _notes, _sample
from jlogit.regression._covariance import Information, Parameters
from jlogit.regression._leverage import rests_on_one_cluster
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit
from jlogit.regression._row_terms import null_log_likelihood, response, row_terms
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


def summary(
    fit: Fit,
    x: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weights: str | None = None,
    offset: ArrayLike | None = None,
    covariance: str | None = None,
    groups: Any = None,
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
            default whole numbers are frequencies, and any others are sampling weights.
        covariance: "model" inverts the information, "robust" is the HC0 sandwich, and "cluster"
            sums gradients within `groups`. The default is "cluster" with `groups`, else "robust"
            for sampling weights, else "model".
        groups: A label for each row, of any sortable type.
        information: "observed" is the Hessian, as in statsmodels' `Probit`; "expected" is
            Fisher's, as in R's `glm`. They agree for logit. A Firth fit uses "expected".
        feature_names: By default a DataFrame's columns, or x0, x1 and so on.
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
    _check_options(fit.model, information, reference_class, level)
    columns = getattr(x, "columns", None) if feature_names is None else feature_names
    sample = _sample.read(fit, to_scipy(x) if is_sparse(x) else x, y, sample_weight, offset, groups)
    weights = weights or _weight_kind(sample.weight)
    is_sampled = weights == "sampling"
    kind = "cluster" if groups is not None else covariance or ("robust" if is_sampled else "model")
    # Sampling weights are scaled to sum to the number of rows. So is the penalty, which keeps the
    # estimate at the optimum.
    unit = sample.weight.mean() if is_sampled else 1.0
    model, weight, link = fit.model, sample.weight / unit, fit.model.link
    num_features, outputs = sample.x.shape[1], model.num_classes or 1
    features = _sample.names("feature_names", columns, [f"x{j}" for j in range(num_features)])
    classes = _sample.names("class_names", class_names, sample.class_names)

    coef = np.asarray(model.coef, float).reshape(num_features, outputs)
    params = np.vstack([np.asarray(model.intercept, float), coef]).T
    scores = sample.x @ coef + params[:, 0] + sample.offset
    converged = bool(fit.converged)
    diverges = int(fit.status) in (Status.SEPARATED, Status.EMPTY_CLASS)
    expected = fit.firth or information == "expected"
    floor = _VANISHING * diverges
    terms = row_terms(scores, sample.y, link, expected=expected, floor=floor)
    if not fit.firth and (converged or diverges):
        _sample.check_was_fitted(fit, sample, params, terms)

    parameters = _parameters(fit, params, sample.eps, unit)
    info = structure = Information(sample.x, weight, terms, parameters)
    if not converged:
        # At zero scores only the columns themselves can make the information singular.
        flat = row_terms(np.zeros_like(scores), sample.y, link, expected=True)
        structure = Information(sample.x, weight, flat, parameters)
    meat = info.row_meat(is_sampled) if kind == "robust" else None
    if sample.groups is not None:
        meat = info.cluster_meat(sample.groups)

    contrast = np.eye(outputs)
    if model.num_classes is not None:
        contrast[:, reference_class] -= 1
    shown = np.outer(contrast.any(1), np.append(fit.fit_intercept, [True] * num_features)) > 0
    is_free = abs(contrast) @ parameters.free > 0
    jacobian, flat_jacobian = (np.kron(contrast, i.design.to_raw()) for i in (info, structure))
    is_identified = structure.identifies(flat_jacobian).reshape(shown.shape)
    is_finite = info.identifies(jacobian).reshape(shown.shape)
    # The fit names columns, not classes, so it decides only where no class was seen to diverge.
    separating = np.asarray(fit.separating_features) & (int(fit.status) == Status.SEPARATED)
    is_finite[:, 1:] &= ~(separating & is_finite[:, 1:].all(0))
    # Short of the optimum, curvature says nothing about the estimate's spread.
    has_errors = converged or diverges
    is_lone = np.zeros(num_features + 1, bool)
    if meat is not None and has_errors:
        is_lone = _unsupported(info, parameters, sample, is_sampled)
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

    def as_model(values: np.ndarray) -> Logistic:
        intercept = values[:, 0].reshape(np.shape(model.intercept))
        return dataclasses.replace(
            model, coef=values[:, 1:].T.reshape(model.coef.shape), intercept=intercept
        )

    share, is_dummy = weight / weight.sum(), _effects.find_dummies(sample.x)
    effects, effect_jacobian = _effects.derivatives(info.design, share, terms, coef)
    # At a coefficient of zero, the change and its Jacobian equal the derivative's.
    if len(dummies := np.flatnonzero(is_dummy & coef.any(1))):
        respond = partial(response, link=link, floor=floor)
        effects[:, dummies], effect_jacobian[:, dummies] = _effects.changes(
            info.design, share, respond, coef, scores, sample.x, dummies
        )
    effect_jacobian = effect_jacobian.reshape(effects.size, params.size)
    has_effect = info.identifies(effect_jacobian).reshape(effects.shape) & has_errors
    has_effect &= parameters.free[:, 1:].any(0) & ~separating & ~is_lone[1:]
    effect_variance = info.propagate(effect_jacobian, meat).diagonal().reshape(effects.shape)
    effect_fields = _wald(effects, np.where(has_effect, effect_variance, np.nan), level)

    log_likelihood = float(weight @ terms.log_likelihood)
    saturated = 0.0
    if model.num_classes is None:
        saturated = -float(
            weight @ (scipy.special.entr(sample.y) + scipy.special.entr(1 - sample.y))
        )
    null = null_log_likelihood(sample.y, weight, sample.offset, link, fit.fit_intercept)
    size, count = structure.degrees_of_freedom, float(len(weight) if is_sampled else weight.sum())
    # A sum under sampling weights is not a likelihood, and the criteria do not hold for it.
    misfit = np.nan if is_sampled else -2 * log_likelihood
    num_groups = None if sample.groups is None else int(sample.groups.max()) + 1
    notes = _notes.on_fit(fit, features, set(marks[shown].tolist()))
    notes += _notes.on_covariance(kind, num_groups, size, is_sampled, has_proportions=saturated < 0)
    estimate, std_err, z, p_value, lower, upper = _wald(contrast @ params, variance, level)
    with np.errstate(over="ignore"):
        odds_ratio = as_model(np.exp(estimate)) if link is links.logit else None
    effect, effect_err, effect_z, effect_p, effect_lower, effect_upper = (
        values.T.reshape(model.coef.shape) for values in effect_fields
    )
    return Summary(
        estimate=as_model(estimate),
        std_err=as_model(std_err),
        z=as_model(z),
        p_value=as_model(p_value),
        lower=as_model(lower),
        upper=as_model(upper),
        odds_ratio=odds_ratio,
        covariance=matrix,
        marginal_effects=MarginalEffects(
            estimate=effect,
            std_err=effect_err,
            z=effect_z,
            p_value=effect_p,
            lower=effect_lower,
            upper=effect_upper,
            feature_names=features,
            class_names=classes,
            level=level,
            notes=notes,
            discrete=tuple(is_dummy.tolist()),
            marks=tuple(np.where((marks == lone).any(0), lone, "")[1:].tolist()),
        ),
        log_likelihood=log_likelihood,
        deviance=max(2 * (saturated - log_likelihood), 0.0),
        null_deviance=max(2 * (saturated - null), 0.0),
        aic=2 * size + misfit,
        bic=float(np.log(count)) * size + misfit,
        degrees_of_freedom=size,
        num_observations=count,
        converged=converged,
        covariance_kind=kind,
        num_groups=num_groups,
        level=level,
        fit_intercept=fit.fit_intercept,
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


def _check_covariance(covariance: str | None, groups: Any, weights: str | None) -> None:
    if not isinstance(weights, str | None):
        raise ValueError(
            "weights is the kind of weight, 'frequency' or 'sampling'; pass the numbers as "
            "sample_weight."
        )
    if weights not in (None, "frequency", "sampling"):
        raise ValueError(f"weights is {weights!r}; choose 'frequency' or 'sampling'.")
    if covariance not in (None, "model", "robust", "cluster"):
        raise ValueError(f"covariance is {covariance!r}; choose 'model', 'robust' or 'cluster'.")
    if groups is None and covariance == "cluster":
        raise ValueError("covariance='cluster' needs groups, one label per row.")
    if groups is not None and covariance not in (None, "cluster"):
        raise ValueError(f"covariance={covariance!r} would ignore groups; leave one of them out.")


def _weight_kind(weight: np.ndarray) -> str | None:
    if (weight == 1).all():
        return None
    return "frequency" if (weight == weight.round()).all() else "sampling"


def _check_options(model: Logistic, information: str, reference_class: int, level: float) -> None:
    if information not in ("observed", "expected"):
        raise ValueError(f"information is {information!r}; choose 'observed' or 'expected'.")
    if not 0 < level < 1:
        raise ValueError(f"level is {level}; give a coverage between 0 and 1, such as 0.95.")
    count = model.num_classes or 1
    if np.asarray(reference_class).dtype.kind not in "iu" or not 0 <= reference_class < count:
        allowed = f"an integer from 0 to {count - 1}" if count > 1 else "0 for a binary model"
        raise ValueError(f"reference_class is {reference_class!r}; it must be {allowed}.")


def _parameters(fit: Fit, params: np.ndarray, eps: float, unit: float) -> Parameters:
    free = np.ones(params.shape, bool)
    free[:, 0] = fit.fit_intercept
    if fit.l1 is not None:
        free[:, 1:] = (params[:, 1:] != 0) | (np.asarray(fit.l1) == 0)
    return Parameters(free, np.asarray(fit.l2, float) / unit, fit.fit_intercept, eps)


def _unsupported(
    info: Information, parameters: Parameters, sample: _sample.Sample, is_sampled: bool
) -> np.ndarray:
    """Whether the intercept and each feature rest on one cluster of the sandwich."""
    # A frequency stands for that many rows, but the trials behind a proportion have one residual.
    is_repeated = (sample.y == sample.y.round()) & (not is_sampled)
    return rests_on_one_cluster(
        info.design,
        info.importance,
        parameters.free.sum(0) > 0,
        sample.groups,
        np.where(is_repeated, np.maximum(sample.weight, 1), 1),
        has_penalty=bool(parameters.l2.any()),
    )


def _wald(estimate: np.ndarray, variance: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
    """The estimate, its standard error, z, p and the two ends of its interval."""
    # A sandwich of too few groups is singular, and rounding can leave a variance just below zero.
    std_err = np.sqrt(np.maximum(variance, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        z = estimate / std_err
    reach = -scipy.special.ndtri((1 - level) / 2) * std_err
    return estimate, std_err, z, 2 * scipy.special.ndtr(-abs(z)), estimate - reach, estimate + reach
