"""What refits a result on its rows: `drop1`, likelihood-ratio tests and profile intervals."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jlogit import regression
from jlogit.formula import _hypotheses
from jlogit.formula._syntax import term_name
from jlogit.formula._tables import Columns
from jlogit.regression import Fit, GroupTerm, HypothesisTest, ProfileIntervals, Summary

if TYPE_CHECKING:
    from jlogit.formula._result import Arrays, Result

# A column is in the span of others if this share of its length is left.
_NESTED = 1e-7


def drop1(result: "Result", terms: Sequence[str] | None, test: str | None) -> Columns:
    places, covariance = dict(result.places), result.table.covariance_kind
    chosen = [term for term in places if not any({*term} < {*other} for other in places)]
    if terms is not None:
        chosen = [_hypotheses.find_term(text, list(places)) for text in terms]
    names, keys = list(map(term_name, chosen)), ["statistic", "p_value"]
    if test == "wald" or (test is None and covariance != "model"):
        tests, kind = list(map(result.wald_test, names)), "Wald"
        detail = f"Covariance: {covariance}"
    else:
        _require_likelihood(result, "a likelihood-ratio test")
        data, keys = result.arrays(), ["log_likelihood", "deviance", "aic", "bic", *keys]
        tests = [_without(result, data, places[term]) for term in chosen]
        kind = tests[0].kind if tests else "likelihood-ratio"
        detail = f"With all terms: AIC {result.aic:.2f}, BIC {result.bic:.2f}"
    columns = {"name": names, "df": np.array([t.degrees_of_freedom for t in tests], int)}
    columns |= {key: np.array([getattr(t, key) for t in tests], float) for key in keys}
    header = [f"Each term left out in turn ({kind} tests)", result.preface[0], detail]
    return Columns(header, columns, list(dict.fromkeys(n for t in tests for n in t.notes)))


def _without(result: "Result", data: "Arrays", columns: Sequence[int]) -> HypothesisTest:
    if isinstance(fit := result.solution, Fit):
        return regression.likelihood_ratio_test(fit, drop=columns, **_keywords(result, data))
    if len(columns) == data.x.shape[1] and not fit.fit_intercept:
        raise ValueError(
            "without its only term the model has no shared coefficient; use wald_test."
        )
    smaller = regression.fit_multilevel(
        *(np.delete(data.x, columns, 1), data.y, data.terms),
        link=result.table.estimate.link,
        sample_weight=data.sample_weight,
        offset=data.offset,
        fit_intercept=fit.fit_intercept,
    )
    return _laplace_test(result.table, smaller.summary())


def likelihood_ratio_test(one: "Result", other: "Result") -> HypothesisTest:
    small, large = sorted([one, other], key=lambda result: result.table.degrees_of_freedom)
    for result in small, large:
        _require_likelihood(result, "a likelihood-ratio test")
    inner, outer = small.arrays(), large.arrays()
    if len(inner.x) != len(outer.x):
        raise ValueError(
            f"the fits are of different rows, {len(inner.x):,} and {len(outer.x):,}, as when a "
            "column of one formula has missing values. Fit both to the rows that are complete in "
            "all columns, or use drop1."
        )
    for field in "y", "sample_weight", "offset", "strata":
        if not np.array_equal(getattr(inner, field), getattr(outer, field)):
            raise ValueError(f"the fits differ in their rows, their order or their {field}.")
    singles = [fit for fit in (small.solution, large.solution) if isinstance(fit, Fit)]
    if len(singles) == 2:
        nested = singles[0], inner.x
        return regression.likelihood_ratio_test(
            singles[1], nested=nested, **_keywords(large, outer)
        )
    if any(fit.firth or fit.l1 is not None or np.any(fit.l2) for fit in singles):
        raise ValueError("a penalised or Firth fit cannot be tested against a multilevel one.")
    _check_nested(small.table, inner, large.table, outer)
    variances = {
        sum(term.intercept + len(term.slope_names or ()) for term in data.terms)
        for data in (inner, outer)
    }
    return _laplace_test(large.table, small.table, on_boundary=len(variances) > 1)


def profile_intervals(
    result: "Result", terms: Sequence[str] | None, level: float
) -> ProfileIntervals:
    table, places = result.table, dict(result.places)
    if not isinstance(result.solution, Fit):
        raise ValueError(
            "a multilevel fit has no profile intervals; use the summary's intervals, or drop1."
        )
    _require_likelihood(result, "a profile interval")
    wanted = list(range(len(table.covariance))) if terms is None else []
    for text in terms or ():
        wanted += _hypotheses.positions(table, places, text) or table.positions(text)
    plain = dataclasses.replace(table, intercept_name="intercept")
    found = regression.profile_intervals(
        result.solution,
        parameters=None if terms is None else [plain.parameter_names[j] for j in wanted],
        feature_names=table.feature_names,
        class_names=table.class_names,
        level=level,
        **_keywords(result, result.arrays()),
    )
    names = tuple(table.parameter_names[j] for j in wanted)
    return dataclasses.replace(found, parameter_names=names)


def _keywords(result: "Result", data: "Arrays") -> dict[str, Any]:
    fields = {key: getattr(data, key) for key in ("x", "y", "sample_weight", "offset", "strata")}
    return fields | {"weights": result.weight_kind}


def _require_likelihood(result: "Result", call: str) -> None:
    if (kind := result.table.covariance_kind) != "model":
        raise ValueError(
            f"{call} rests on the likelihood, and would ignore this fit's {kind} errors; use "
            "wald_test or the summary's intervals."
        )


def _laplace_test(large: Summary, small: Summary, *, on_boundary: bool = False) -> HypothesisTest:
    """The likelihood-ratio test of two fits that are known to be nested."""
    if not (large.converged and small.converged):
        raise ValueError("a likelihood-ratio test needs both fits to have converged.")
    size = round(large.degrees_of_freedom - small.degrees_of_freedom)
    statistic = max(2 * (large.log_likelihood - small.log_likelihood), 0.0)
    note = "a variance cannot fall below zero, so this p-value is too large, about twice for one."
    measures = {key: getattr(small, key) for key in ("log_likelihood", "deviance", "aic", "bic")}
    notes = (note,) * on_boundary
    return regression.chi_squared_test(statistic, size, "likelihood-ratio", notes, **measures)


def _check_nested(small: Summary, inner: "Arrays", large: Summary, outer: "Arrays") -> None:
    """Raise unless the smaller model, whose `Arrays` are `inner`, is a case of the larger."""
    if small.estimate.likelihood != large.estimate.likelihood:
        raise ValueError("the fits differ in their link; compare their aic.")
    if np.mod(inner.y, 1).any() and small.weight_kind != large.weight_kind:
        raise ValueError("these fits can be compared only if their weights are the trials.")
    count = len(inner.x)
    fixed = _with_ones(inner.x, small.fit_intercept), _with_ones(outer.x, large.fit_intercept)

    def is_within(one: GroupTerm, other: GroupTerm) -> bool:
        ours, theirs = [pd.factorize(pd.Series(term.groups))[0] for term in (one, other)]
        columns = (
            _with_ones(np.zeros((count, 0)) if term.slopes is None else term.slopes, term.intercept)
            for term in (one, other)
        )
        return np.array_equal(ours, theirs) and _is_spanned(*columns)

    has_groups = all(any(is_within(one, other) for other in outer.terms) for one in inner.terms)
    if not (has_groups and _is_spanned(*fixed)):
        raise ValueError(
            "the models are not nested: each has a term that the other lacks. Compare their aic."
        )


def _with_ones(x: Any, has_intercept: bool) -> np.ndarray:
    return np.column_stack([np.ones((len(x), int(has_intercept))), x - x.mean(0) * has_intercept])


def _is_spanned(inner: np.ndarray, outer: np.ndarray) -> bool:
    inner, outer = (x / np.where(x.any(0), np.linalg.norm(x, axis=0), 1) for x in (inner, outer))
    missed = inner - outer @ np.linalg.lstsq(outer, inner)[0]
    return bool((np.linalg.norm(missed, axis=0) < _NESTED).all())
