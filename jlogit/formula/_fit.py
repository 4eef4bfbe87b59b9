"""`fit` and `cross_validate`: from a formula and a frame to the array calls."""

import dataclasses
import inspect
import numbers
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from jlogit import likelihoods, links, regression
from jlogit._core.arrays import ArrayLike
from jlogit._data import frames
from jlogit._solvers.strategy import host_seconds
from jlogit.formula import _reading
from jlogit.formula._hypotheses import find_term
from jlogit.formula._reading import Reading
from jlogit.formula._result import Result
from jlogit.formula._syntax import INTERCEPT, term_name
from jlogit.likelihoods import Likelihood
from jlogit.regression import CrossValidation, Logistic, Summary

# An analyst's next fit has other columns and would compile again, so NumPy keeps longer work than
# it does in the array calls.
_HOST_SECONDS = 3.0
_DEPENDENT = 1e-10


def fit(
    formula: str,
    frame: Any,
    *,
    weights: str | ArrayLike | None = None,
    offset: str | ArrayLike | None = None,
    strata: str | ArrayLike | None = None,
    groups: str | ArrayLike | None = None,
    covariance: str | None = None,
    weight_kind: str | None = None,
    information: str = "observed",
    link: links.Link = links.logit,
    likelihood: Likelihood | None = None,
    ordered: bool | None = None,
    event: Any = None,
    l2: ArrayLike | Mapping[str, float] = 0.0,
    l1: ArrayLike | Mapping[str, float] | None = None,
    standardise: bool = False,
    firth: bool = False,
    tol: float | None = None,
    max_steps: int | None = None,
    context: Mapping[str, Any] | None = None,
) -> Result:
    """Fit the model that a formula describes to the complete rows of a frame.

    The response decides between a binary, binomial, multinomial and ordinal model. With `strata`
    the fit is conditional, and with a term such as ``(1 | ward)`` it is multilevel. A formula is
    code, as in R, so never pass one that a stranger wrote.

    Args:
        formula: Such as ``"cured ~ log(dose) * site + (1 | ward)"``.
        frame: Of pandas or polars, or a dict of columns.
        weights: A column's name or a value for each row, like `offset`, `strata` and `groups`.
            Beside proportions they are the trials. A row of weight 0 is left out.
        offset: Added to the scores, as is a term ``offset(...)``.
        strata: The matched sets or choice sets of a conditional logit.
        groups: The clusters, for clustered errors.
        covariance: As in `jlogit.summary`, like `information`.
        weight_kind: "frequency", "sampling" or "trials": the `weights` of `jlogit.summary`.
        link: As in `jlogit.fit`, like `likelihood`, `standardise`, `firth`, `tol` and `max_steps`.
        ordered: Whether three or more classes are ordered. By default they are if the column is an
            ordered Categorical or an Enum.
        event: Which of two classes is modelled. By default the later one, as in R.
        l2: As in `jlogit.fit`, like `l1`; or a dict from terms to strengths, with 0 for the rest.
        context: What the names that are not columns stand for. By default the caller's variables.

    Raises:
        ValueError: For a formula, a column or a value that cannot be used, naming it.

    Warns:
        ConvergenceWarning: With the cause, if the fit did not converge.

    Examples:
        >>> frame = {"site": ["a"] * 4 + ["b"] * 4, "cured": [1, 0, 0, 0, 1, 1, 1, 0]}
        >>> table = fit("cured ~ site", frame).summary().to_frame(odds_ratios=True)
        >>> table.odds_ratio.round(3).to_dict()
        {'Intercept': 0.333, 'site[T.b]': 9.0}
    """
    options = {"weights": weights, "offset": offset, "strata": strata, "groups": groups}
    kinds = {"likelihood": likelihood, "link": link, "ordered": ordered, "event": event}
    read = _reading.read(formula, frame, _variables(context), options, **kinds)
    rows, response, design = read.rows, read.response, read.design
    if weight_kind is not None and weights is None:
        raise ValueError("weight_kind says what weights holds; pass weights too.")
    weight_kind = weight_kind or ("trials" if response.are_trials else None)
    if covariance == "robust" and weight_kind == "frequency" and response.are_counts:
        raise ValueError(
            "robust errors take one residual from each row of cbind(successes, failures), and "
            "cannot count it several times; repeat the rows, or leave out weight_kind."
        )
    ridge, lasso = _by_column(l2, read), _by_column(l1, read)
    given = {
        "l2": np.any(ridge),
        "l1": l1 is not None,
        "standardise": standardise,
        "firth": firth,
        "a response of more than two classes": not isinstance(
            response.likelihood, likelihoods.Bernoulli
        ),
    }
    x, has_intercept = _named(read), INTERCEPT in read.coding.terms
    if not (has_intercept or design.fixed.names):
        raise ValueError(f"the formula {formula!r} has no term and no intercept to fit.")
    data = {"sample_weight": rows.weight, "offset": design.offset}
    names = {"feature_names": design.fixed.names, "class_names": response.classes or None}
    if design.group_terms:
        given |= {"strata": design.strata is not None, "groups": rows.groups is not None}
        given |= {"covariance": covariance not in (None, "model"), "tol": tol is not None}
        given[f"information={information!r}"] = information != "observed"
        is_fractional = rows.weight is not None and (rows.weight % 1).any()
        given["sampling weights"] = weight_kind == "sampling" or (is_fractional and not weight_kind)
        _refuse("a formula with group terms", given)
        solution = regression.fit_multilevel(
            *(x, rows.y, design.group_terms),
            link=response.likelihood.link,
            fit_intercept=has_intercept,
            max_steps=max_steps,
            **data,
        )
        return _result(formula, read, options, solution, solution.model, solution.summary(**names))

    shared = {"l2": ridge, "tol": tol, "max_steps": max_steps, **data}
    with jax.enable_x64():
        if design.strata is None:
            solution = regression.fit(
                *(x, rows.y),
                likelihood=response.likelihood,
                l1=lasso,
                fit_intercept=has_intercept,
                firth=firth,
                standardise=standardise,
                backend=_backend(read, l1 is not None, firth),
                **shared,
            )
        else:
            given |= {"l2": False, "link": response.likelihood.link is not links.logit}
            _refuse("a fit with strata", given)
            solution = regression.fit_conditional(x, rows.y, design.strata, **shared)
        solution = jax.tree.map(np.array, solution)
    model: Logistic = regression.narrowed(
        solution.model, design.fixed.x, rows.weight, design.offset
    )
    exact = dataclasses.replace(solution.model, needs_float64=model.needs_float64)
    solution = frames.attached(dataclasses.replace(solution, model=exact), design.fixed.names)
    model = frames.attached(model, design.fixed.names)
    table = regression.summary(
        *(solution, design.fixed.x, rows.y),
        weights=weight_kind,
        strata=design.strata,
        covariance=covariance,
        groups=rows.groups,
        information=information,
        # The effects of single columns would ignore how the formula ties them together.
        marginal_effects=False,
        **data,
        **names,
    )
    return _result(formula, read, options, solution, model, table, weight_kind)


def cross_validate(
    formula: str,
    frame: Any,
    folds: int | str | ArrayLike = 5,
    *,
    groups: str | ArrayLike | None = None,
    weights: str | ArrayLike | None = None,
    offset: str | ArrayLike | None = None,
    l1: ArrayLike | str | None = None,
    l2: ArrayLike | str | None = None,
    standardise: bool = False,
    link: links.Link = links.logit,
    likelihood: Likelihood | None = None,
    ordered: bool | None = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> CrossValidation:
    """`jlogit.cross_validate` on the complete rows, to choose the penalties of `fit`.

    Args:
        folds: A number of folds; or each row's fold, as a column's name or an array. Any labels
            will do, and a row of -1 is never held out.
        groups: With a number of folds, what is never split between folds.
        l1: The grid, as in `jlogit.cross_validate`, like `l2` and any further `options`.

    The other arguments are those of `fit`. Transforms learn their knots and centres from all rows.
    """
    is_count = isinstance(folds, numbers.Number)
    if isinstance(folds, Iterator) or (isinstance(folds, list) and isinstance(folds[0], tuple)):
        raise ValueError("folds holds pairs of positions; give a number, or each row's fold.")
    columns = {"weights": weights, "offset": offset, "groups": groups}
    kinds = {"likelihood": likelihood, "link": link, "ordered": ordered, "event": None}
    columns["folds"] = None if is_count else folds
    read = _reading.read(formula, frame, _variables(context), columns, **kinds)
    design = read.design
    given = {"group terms": bool(design.group_terms), "strata": design.strata is not None}
    _refuse("cross_validate", given)
    if not is_count:
        labels = np.asarray(read.source.aligned("folds", folds)[read.rows.is_used].tolist())
        folds = np.full(len(labels), -1)
        is_held_out = labels != -1
        folds[is_held_out] = np.unique(labels[is_held_out], return_inverse=True)[1]
    return regression.cross_validate(
        *(_named(read), read.rows.y, folds),
        groups=read.rows.groups,
        l1=l1,
        l2=l2,
        likelihood=read.response.likelihood,
        sample_weight=read.rows.weight,
        offset=design.offset,
        fit_intercept=INTERCEPT in read.coding.terms,
        standardise=standardise,
        **options,
    )


def _variables(context: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """`context`, or the variables of the function that called this one's caller."""
    if context is not None:
        return context
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_back
    return ChainMap(caller.f_locals, caller.f_globals)


def _named(read: Reading) -> pd.DataFrame:
    """The design matrix, with the names that a fit's warnings then use."""
    return pd.DataFrame(read.design.fixed.x, columns=pd.Index(read.design.fixed.names), copy=False)


def _refuse(owner: str, given: Mapping[str, Any]) -> None:
    if found := [name for name, is_given in given.items() if is_given]:
        raise ValueError(f"{owner} does not take {' or '.join(found)}.")


def _backend(read: Reading, has_l1: bool, firth: bool) -> str:
    likelihood, (rows, features) = read.response.likelihood, read.design.fixed.x.shape
    is_short = host_seconds(rows, features, likelihood, has_l1, firth) < _HOST_SECONDS
    return "numpy" if is_short and likelihood.is_built_in else "auto"


def _by_column(penalty: Any, read: Reading) -> Any:
    if isinstance(penalty, str):
        raise ValueError(f"a penalty is {penalty!r}; give a number. cross_validate chooses one.")
    if not isinstance(penalty, Mapping):
        return penalty
    fixed = read.design.fixed
    strengths = np.zeros(len(fixed.names))
    for term, strength in penalty.items():
        strengths[fixed.places[find_term(term, list(fixed.places))]] = strength
    return strengths


def _result(
    formula: str,
    read: Reading,
    options: Mapping[str, Any],
    solution: Any,
    model: Any,
    table: Summary,
    weight_kind: str | None = None,
) -> Result:
    response, fixed, size = read.response, read.design.fixed, read.source.size
    lines = [
        f"Formula: {' '.join(formula.split())}",
        f"Response: {response.title}",
        f"Rows: {len(response.y):,} of {size:,} used",
    ]
    if read.num_missing:
        lines[-1] += f"; {read.num_missing:,} dropped for missing values"
        lines[-1] += f" ({_reading.counted(read.missing)})"
    if weightless := size - len(response.y) - read.num_missing:
        lines[-1] += f"; {weightless:,} dropped for having no weight or trials"
    table = dataclasses.replace(table, intercept_name=term_name(INTERCEPT))
    is_aliased = regression.NOT_IDENTIFIED in table.marks and read.design.strata is None
    result = Result(
        formula,
        model,
        solution,
        table,
        read.rows,
        _dependences(fixed.x, INTERCEPT in read.coding.terms) if is_aliased else None,
        coding=read.coding,
        classes=response.classes,
        preface=tuple(lines),
        places=tuple((term, tuple(own)) for term, own in fixed.places.items()),
        named=tuple((key, given) for key, given in options.items() if isinstance(given, str)),
        num_dropped=read.num_missing,
        weight_kind=weight_kind,
        library=read.source.library,
    )
    return result._with(read.scope, read.source.index)


def _dependences(x: np.ndarray, has_intercept: bool) -> np.ndarray:
    """Combinations of a constant and the columns that are zero in every fitted row."""
    centre = x.mean(0) * has_intercept
    scale = abs(x - centre).max(0)
    scale = np.where(scale > _DEPENDENT * abs(centre), scale, np.maximum(abs(centre), 1))
    _, sizes, directions = np.linalg.svd(np.linalg.qr((x - centre) / scale, mode="r"))
    directions = directions[np.count_nonzero(sizes > _DEPENDENT * len(x) ** 0.5) :] / scale
    return np.column_stack([-directions @ centre, directions])
