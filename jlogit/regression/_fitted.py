"""A fit beside its data, from which summaries, tests, profiles and diagnostics all start."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit import _data
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import xp
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike, is_sparse
from jlogit.likelihoods import Bernoulli
from jlogit.regression import _sample
from jlogit.regression._conditional import ConditionalFit, in_sets
from jlogit.regression._covariance import Information, Parameters
from jlogit.regression._display import Display
from jlogit.regression._model import checked_model
from jlogit.regression._result import Fit
from jlogit.regression._row_terms import Terms
from jlogit.regression._set_terms import SetInformation, SetTerms

# In a fit that diverges, a probability below this is taken to be on its way to zero.
_VANISHING = 1e-5
# Proportions times their trials are counts to within this share of the trials.
_COUNT_ROUNDING = 1e-6


class Fitted:
    """The arguments are those of `summary`, and `call` is the name in error messages.

    Attributes:
        weight: The rows' weights. Sampling weights are scaled to a mean of 1.
        weights: Their kind.
        are_single: Whether a weighted row has one residual, and does not stand for several rows.
        sets: A conditional fit's, within which the sample's columns are then centred; else None.
    """

    def __init__(
        self,
        call: str,
        fit: Fit,
        x: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        strata: ArrayLike | None,
        *,
        groups: ArrayLike | None = None,
        weights: str | None = None,
        expected: bool = False,
        reference_class: int = 0,
    ) -> None:
        check_fit(call, fit, x, y, sample_weight, offset, strata, groups)
        _check_kinds(fit, strata, weights)
        self.call, self.fit, self.likelihood = call, fit, fit.model.likelihood
        names = frames.agreed(fit.model.feature_names, x, "the model")
        self._columns = names or getattr(x, "columns", None)
        x = x if is_sparse(x) else _data.table(x)
        checked_model("fit.model", fit.model, x.shape[1])
        sample = _sample.read(
            self.likelihood, x, y, sample_weight, offset, groups, fit.fit_intercept
        )
        self.sets = None
        if strata is not None:
            sample, self.sets = in_sets(sample, strata, x.shape[0])
        self.sample, self.num_rows = sample, x.shape[0]

        has_proportions = bool(self.likelihood.saturated(sample.y).sum() < 0)
        # Unless they are said to be frequencies, whole weights beside proportions are their trials.
        are_trials = weights == "trials" or (has_proportions and weights is None)
        self.weights = weights or _weight_kind(sample.weight)
        self.is_sampled = self.weights == "sampling"
        self.are_single = self.is_sampled or are_trials
        # Sampling weights are scaled to sum to the number of rows. So is the penalty, which keeps
        # the estimate at the optimum.
        unit = sample.weight.mean() if self.is_sampled else 1.0
        self.weight = sample.weight / unit
        self._constant = log_choices(_whole_counts(sample)) if weights == "trials" else 0.0

        self.display = Display(fit, reference_class)
        params = self.display.params
        self.offsets = np.reshape(self.likelihood.lift(sample.offset.T), (len(params), -1)).T
        self.scores = sample.x @ params[:, 1:].T + params[:, 0] + self.offsets
        self.diverges = int(fit.status) in (Status.SEPARATED, Status.EMPTY_CLASS)
        # Short of the optimum, curvature says nothing about the estimate's spread.
        self.is_at_optimum = bool(fit.converged) or self.diverges
        self.terms = self.terms_at(self.scores, fit.firth or expected, _VANISHING * self.diverges)
        if self.is_at_optimum and not fit.firth:
            self.check_was_fitted()
        self.parameters = _parameters(fit, params, sample.eps, unit)

    def check_was_fitted(self) -> None:
        _sample.check_was_fitted(self.fit, self.sample, self.display.params, self.terms)

    def require_optimum(self) -> None:
        if not self.is_at_optimum:
            raise ValueError(f"{self.call} needs a fit at its optimum: {self.fit.explain()}")

    def feature_names(self, given: Sequence[str] | None = None) -> tuple[str, ...]:
        default = [f"x{j}" for j in range(self.sample.x.shape[1])]
        return _sample.names("feature_names", self._columns if given is None else given, default)

    def terms_at(self, scores: np.ndarray, expected: bool = False, floor: float = 0.0) -> Terms:
        if self.sets is not None:
            return SetTerms(self.sets, scores, self.sample.y, self.weight, floor)
        return Terms(self.likelihood, scores, self.sample.y, expected=expected, floor=floor)

    def _information(self, terms: Terms) -> Information:
        kind = Information if self.sets is None else SetInformation
        return kind(self.sample.x, self.weight, terms, self.parameters)

    @functools.cached_property
    def information(self) -> Information:
        return self._information(self.terms)

    @functools.cached_property
    def structure(self) -> Information:
        """An information that only the columns themselves can make singular."""
        if self.fit.converged:
            return self.information
        zeros = np.zeros_like(self.scores) + self.likelihood.constrain(xp.zeros(self.terms.width))
        return self._information(self.terms_at(zeros, self.likelihood.num_outcomes is not None))

    @property
    def num_observations(self) -> float:
        are_rows = self.weights in ("sampling", "trials")
        return float(len(self.weight) if are_rows else self.weight.sum())

    def deviance(self, log_likelihood: float) -> float:
        saturated = float(self.weight @ self.likelihood.saturated(self.sample.y))
        return float(np.maximum(2 * (saturated - log_likelihood), 0))

    def measures(self, log_likelihood: float, size: float) -> dict[str, Any]:
        """Those of a model of `size` parameters, as a summary reports them."""
        whole = log_likelihood + self._constant
        # A sum under sampling weights is not a likelihood, and the criteria do not hold for it.
        misfit = np.nan if self.is_sampled else -2 * whole
        count = self.num_observations if self.sets is None else self.weight @ self.sample.y
        return {
            "log_likelihood": whole,
            "deviance": self.deviance(log_likelihood),
            "aic": 2 * size + misfit,
            "bic": float(np.log(count)) * size + misfit,
        }


def check_fit(call: str, fit: Fit, *data: Any) -> None:
    if not isinstance(fit, Fit):
        raise ValueError(f"fit is a {type(fit).__name__}; pass the whole result of jlogit.fit.")
    checks.untraced(call, fit, data)
    if np.ndim(fit.status):
        raise ValueError(
            "fit is a stack of fits; pick one with jax.tree.map(lambda leaf: leaf[i], fit)."
        )
    if int(fit.status) == Status.INVALID_INPUT:
        raise ValueError(f"there is no estimate to summarise: {fit.explain()}")


def _check_kinds(fit: Fit, strata: ArrayLike | None, weights: str | None) -> None:
    if not isinstance(weights, str | None):
        raise ValueError(
            "weights is the kind of weight, 'frequency', 'sampling' or 'trials'; pass the numbers "
            "as sample_weight."
        )
    checks.choice("weights", weights, (None, "frequency", "sampling", "trials"))
    is_conditional = isinstance(fit, ConditionalFit)
    if is_conditional and strata is None:
        raise ValueError("fit is conditional; pass the strata that it was fitted to.")
    if strata is not None and not is_conditional:
        raise ValueError("strata is for a result of fit_conditional; for clusters, pass groups.")
    if weights == "trials" and (is_conditional or not isinstance(fit.model.likelihood, Bernoulli)):
        raise ValueError("weights='trials' is for the proportions of a binary, unconditional fit.")


def _weight_kind(weight: np.ndarray) -> str | None:
    if (weight == 1).all():
        return None
    return "frequency" if (weight == weight.round()).all() else "sampling"


def binomial_counts(sample: _sample.Sample) -> np.ndarray:
    """Each row's trials, successes and failures, as ``(3, rows)``."""
    return sample.weight * np.stack([np.ones_like(sample.y), sample.y, 1 - sample.y])


def log_choices(counts: np.ndarray) -> float:
    """The sum of the logs of the binomial coefficients."""
    return float(scipy.special.gammaln(counts + 1).sum(1) @ [1, -1, -1])


def _whole_counts(sample: _sample.Sample) -> np.ndarray:
    trials, counts = sample.weight, binomial_counts(sample)
    if (
        odd := np.flatnonzero((abs(counts - counts.round()) > _COUNT_ROUNDING * trials).any(0))
    ).size:
        raise ValueError(
            f"row {sample.kept[odd[0]]} has {counts[1, odd[0]]:g} successes in {trials[odd[0]]:g} "
            "trials; weights='trials' needs whole numbers, with y as successes / trials."
        )
    return counts.round()


def _parameters(fit: Fit, params: np.ndarray, eps: float, unit: float) -> Parameters:
    free = np.ones(params.shape, bool)
    free[:, 0] = fit.fit_intercept
    if fit.l1 is not None:
        free[:, 1:] = (params[:, 1:] != 0) | (np.asarray(fit.l1) == 0)
    if isinstance(fit, ConditionalFit):
        free[:, 1:] = ~np.asarray(fit.constant_features)
    free[: fit.model.likelihood.num_shared, 1:] = False
    return Parameters(free, np.asarray(fit.l2, float) / unit, fit.fit_intercept, eps)
