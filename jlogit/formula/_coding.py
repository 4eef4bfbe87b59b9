"""From plain columns to design matrices, in the same way for the fitted rows and for new ones.

Factors are evaluated and checked here. formulaic gets their values, and makes the contrasts, the
products and the names.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.materializers import NAAction
from formulaic.parser.types import Factor, Term
from formulaic.transforms import C

from jlogit._core.records import record, static
from jlogit.formula import _frames, _syntax
from jlogit.formula._expressions import Evaluator, Scope, label, names_in
from jlogit.formula._functions import Categories
from jlogit.formula._syntax import INTERCEPT
from jlogit.regression import GroupTerm

Terms = tuple[_syntax.Term, ...]
# Each factor's value by its source: `Categories` of a `pandas.Categorical`, or numbers.
Values = dict[str, Any]

_MAX_LEVELS = 5_000
_PROBE_ROWS = 24


@record
class Coding:
    """A formula's right-hand side, and all that the fitted rows decided about it.

    Attributes:
        columns: The kind of each column that is read, without its values.
        constants, states, own_names: As in `Evaluator`.
        levels: Those of each categorical factor that had rows, in the order of their coding.
        row_bound: The factors whose value in a row depends on the other rows.
    """

    terms: Terms = static()
    group_terms: tuple[_syntax.GroupTerm, ...] = static()
    offset: tuple[str, ...] = static()
    strata: tuple[str, ...] = static()
    columns: dict[str, _frames.Packed] = static()
    constants: dict[str, Any] = static()
    states: dict[str, Any] = static()
    own_names: tuple[str, ...] = static()
    levels: dict[str, tuple[Any, ...]] = static()
    row_bound: tuple[str, ...] = static(())

    @property
    def predictors(self) -> list[str]:
        """The sources of all that has a coefficient, whether shared or a group's."""
        return sources_of(sum((terms for terms, _, _ in self.group_terms), self.terms))

    @property
    def factors(self) -> list[str]:
        """The sources of all that enters the scores as a number or a level."""
        return _distinct([*self.predictors, *sources_of((self.offset,))])

    @property
    def labels(self) -> list[str]:
        """The sources that only tell groups or strata apart."""
        groups = (source for _, by, _ in self.group_terms for source in by)
        return _distinct([*groups, *self.strata])

    def variables(self, sources: Iterable[str]) -> list[str]:
        """The columns that these expressions read."""
        names = (name for source in sources for name in names_in(source, self.columns))
        return _distinct(name for name in names if name in self.columns)

    def evaluator(self, columns: pd.DataFrame, scope: Scope | None, **modes: bool) -> Evaluator:
        return Evaluator(columns, self.constants, self.states, self.own_names, scope, **modes)

    def refuse_row_bound(self, sources: Iterable[str]) -> None:
        if bound := [source for source in sources if source in self.row_bound]:
            raise ValueError(
                f"the value of {label(bound[0])} in one row depends on the other rows, so it "
                "cannot be computed for new or changed ones. Make it a column of the frame, or "
                "use a transform that remembers the fitted rows, such as scale or center."
            )


class Matrix(NamedTuple):
    """The columns without the intercept, their names, and the places of each term's."""

    x: np.ndarray
    names: tuple[str, ...]
    places: dict[_syntax.Term, list[int]]


class Design(NamedTuple):
    """The rows as the array calls take them."""

    fixed: Matrix
    offset: np.ndarray | None
    strata: np.ndarray | None
    group_terms: list[GroupTerm]


def sources_of(terms: Terms) -> list[str]:
    return _distinct(source for term in terms for source in term if (source,) != INTERCEPT)


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def is_flag(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == bool


def learned(blank: Coding, columns: pd.DataFrame, scope: Scope) -> tuple[Coding, Values]:
    """`blank`, whose dicts are filled from the rows that are fitted, and the factors' values."""
    values = evaluated(blank, blank.evaluator(columns, scope, learns=True), blank.factors)
    for source, levels in blank.levels.items():
        if len(levels) < 2:
            raise ValueError(
                f"{label(source)} has only the level {_frames.listed(levels)} in the "
                f"{len(columns):,} rows that are fitted, so it has no effect to estimate; take it "
                "out of the formula."
            )
        if len(levels) > _MAX_LEVELS:
            raise ValueError(
                f"{label(source)} has {len(levels):,} levels, such as {levels[0]!r}, past the "
                f"limit of {_MAX_LEVELS:,}. If it holds numbers as text, convert it; if it names "
                "groups, use (1 | group) or strata."
            )
    values |= labelled(blank.evaluator(columns, scope, learns=True), blank.labels)
    sources = _distinct([*blank.factors, *blank.labels])
    bound = tuple(key for key in sources if not _holds_alone(blank, columns, scope, key, values))
    return dataclasses.replace(blank, row_bound=bound), values


def _holds_alone(
    coding: Coding, columns: pd.DataFrame, scope: Scope, source: str, values: Values
) -> bool:
    """Whether a few rows, and one row, by themselves get the values that they have among all."""
    if label(source) in columns:
        return True
    is_factor, key = source in coding.factors, label_key(source)
    among = _numbers(values[source]) if is_factor else values[key]

    def holds(rows: np.ndarray) -> bool:
        evaluate = coding.evaluator(columns.iloc[rows].reset_index(drop=True), scope)
        if not is_factor:
            return np.array_equal(labelled(evaluate, [source])[key], among[rows])
        alone = _numbers(evaluated(coding, evaluate, [source])[source])
        is_alike = alone.shape == among[rows].shape
        return is_alike and np.allclose(alone, among[rows], 1e-6, 1e-9 * abs(among).max())

    count = min(_PROBE_ROWS, (len(columns) + 1) // 2)
    probes = [np.random.default_rng(0).choice(len(columns), count, replace=False)]
    if is_factor:
        # A sample would miss the few rows of ``x.rank() > 990``, and has all the levels that
        # ``x.cat.codes`` numbers.
        first = among.reshape(len(columns), -1)[:, 0]
        probes += [np.array([row]) for row in (first.argmin(), first.argmax())]
    try:
        return all(map(holds, probes))
    except ValueError:
        return False


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, Categories):
        return value.values.codes
    value = getattr(value, "__wrapped__", value)
    return np.asarray(
        np.transpose(list(value.values())) if isinstance(value, dict) else value, float
    )


def evaluated(coding: Coding, evaluate: Evaluator, sources: Iterable[str]) -> Values:
    """The checked values of these factors. Only a derivative's may be other than finite."""
    values: Values = {}
    for source in sources:
        name, value = label(source), marked(evaluate, source)
        if isinstance(value, Categories):
            if evaluate.learns:
                coding.levels[source] = levels_of(name, value)
            levels = coding.levels.get(source, ())
            codes = _frames.coded(name, value.values, levels)
            value = value._replace(values=pd.Categorical.from_codes(codes, pd.Index(levels)))
        elif source in coding.levels:
            raise ValueError(f"{name} held categories in the fit, and here holds numbers.")
        elif not evaluate.extends:
            numbers = _numbers(value).reshape(len(evaluate.columns), -1)
            _refuse_rows(evaluate, source, ~np.asarray(np.isfinite(numbers).all(1)), "not finite")
        values[source] = value
    return values


def marked(evaluate: Evaluator, source: str) -> Any:
    """An expression's value: `Categories` of a plain column, an array, or a transform's columns."""
    name, value, count = label(source), evaluate(source), len(evaluate.columns)
    inner = value.values if isinstance(value, Categories) else value
    shape = np.shape(_numbers(inner) if isinstance(inner, dict) else inner)
    if shape[:1] != (count,):
        found = f"{shape[0]:,} values" if shape else "one value"
        raise ValueError(f"{name} gives {found}, and not one for each of the {count:,} rows.")
    if len(shape) > 1:
        return inner
    column = pd.Series(getattr(inner, "__wrapped__", inner))
    if column.dtype.kind != "f" or isinstance(value, Categories):
        _refuse_rows(evaluate, source, _frames.is_missing(column), "missing")
    column = _frames.plain(name, column)
    if isinstance(value, Categories):
        return value._replace(values=column)
    if column.dtype.kind in "Mm":
        raise ValueError(
            f"{name} holds times; use a number, such as {{{source}.dt.year}} or the days since a "
            f"date, or write C({source}) for a level each."
        )
    return column.to_numpy() if column.dtype.kind in "bif" else Categories(column)


def _refuse_rows(evaluate: Evaluator, source: str, is_bad: np.ndarray, fault: str) -> None:
    if is_bad.any():
        columns, count = evaluate.columns, int(is_bad.sum())
        read = [name for name in names_in(source, columns) if name in columns]
        held = [f"{name} = {columns[name].iloc[is_bad.argmax()]}" for name in read]
        raise ValueError(
            f"{label(source)} is {fault} in {count:,} row{'s' * (count > 1)}, first where "
            f"{' and '.join(held)}. Change the term, or mark those values as missing."
        )


def levels_of(name: str, value: Categories) -> tuple[Any, ...]:
    """The levels that have rows, in the order that was asked for, the column's own or sorted."""
    found = _frames.plain_levels(pd.factorize(value.values, sort=True)[1])
    if value.levels is not None:
        given = _frames.plain_levels(list(value.levels))
        found = [given[k] for k in np.unique(_frames.coded(name, pd.Series(found), given))]
    if value.first is not None:
        if value.first not in found:
            raise ValueError(
                f"{name}: no fitted row has the level {value.first!r}; they have "
                f"{_frames.listed(found)}."
            )
        found.sort(key=lambda level: level != value.first)
    return tuple(found)


def label_key(source: str) -> str:
    """Where `Values` hold an expression as labels, since it may be a factor too."""
    return f"|{source}"


def labelled(evaluate: Evaluator, sources: Iterable[str]) -> Values:
    """The values of expressions that tell groups apart, as strings or numbers."""
    values = {}
    for source in sources:
        value = evaluate(source)
        value = pd.Series(value.values if isinstance(value, Categories) else value)
        if len(value) != len(evaluate.columns):
            raise ValueError(f"{label(source)} does not give a label for each row.")
        _refuse_rows(evaluate, source, _frames.is_missing(value), "missing")
        codes, found = pd.factorize(value)
        values[label_key(source)] = np.array(_frames.plain_levels(found), object)[codes]
    return values


def combined(values: Mapping[str, np.ndarray], sources: Iterable[str]) -> np.ndarray | None:
    """A number for each combination of these labels."""
    result = None
    for source in sources:
        codes, found = pd.factorize(values[label_key(source)], sort=True)
        result = codes if result is None else pd.factorize(result * len(found) + codes)[0]
    return result


def matrix(terms: Terms, values: Values, count: int) -> Matrix:
    def key(source: str) -> str:
        # A column named like the intercept keeps its backticks.
        return source if label(source) in ("1", "Intercept") else label(source)

    def factor(source: str) -> Factor:
        return Factor(key(source), eval_method="literal" if (source,) == INTERCEPT else "lookup")

    def given(value: Any) -> Any:
        if isinstance(value, Categories):
            return C(value.values, value.contrasts)
        if is_flag(value):
            # As in R and statsmodels, a term such as a:flag without its margins needs both levels.
            return C(pd.Categorical.from_codes(value.astype(np.int8), pd.Index([False, True])))
        return value.astype(float) if type(value) is np.ndarray else value

    formula: Any = SimpleFormula([Term(map(factor, term)) for term in terms], _ordering="none")
    context = {key(source): given(values[source]) for source in sources_of(terms)}
    spec = ModelSpec(formula, output="numpy", na_action=NAAction.IGNORE)
    try:
        built: Any = spec.get_model_matrix(pd.DataFrame(index=range(count)), context=context)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot code the categories as the formula asks: {error}") from error
    first, spec = int(INTERCEPT in terms), built.model_spec
    places = zip(terms[first:], list(spec.term_indices.values())[first:], strict=True)
    names = spec.column_names[first:]
    for flag in (key(source) for source in sources_of(terms) if is_flag(values[source])):
        names = [f":{name}".replace(f":{flag}[T.True]", f":{flag}")[1:] for name in names]
    return Matrix(
        np.asarray(built.__wrapped__, float)[:, first:],
        tuple(names),
        {term: [place - first for place in own] for term, own in places},
    )


def design(coding: Coding, values: Values, count: int) -> Design:
    """Without their labels among the `values`, all groups are new."""
    offset = None
    for source in coding.offset:
        if type(value := values[source]) is not np.ndarray or value.ndim != 1:
            raise ValueError(f"the offset {label(source)} must be one number for each row.")
        offset = value.astype(float) + (0 if offset is None else offset)
    group_terms = [own for term in coding.group_terms for own in _group_terms(term, values, count)]
    fixed = matrix(coding.terms, values, count)
    return Design(fixed, offset, combined(values, coding.strata), group_terms)


def _group_terms(term: _syntax.GroupTerm, values: Values, count: int) -> Iterator[GroupTerm]:
    """One for all of the term's columns or, if they are independent, one for each."""
    terms, by, are_correlated = term
    slopes, groups, has_intercept = matrix(terms, values, count), None, INTERCEPT in terms
    if all(label_key(source) in values for source in by):
        labels = [values[label_key(source)].tolist() for source in by]
        groups = labels[0] if len(by) == 1 else list(zip(*labels, strict=True))
    blocks = [(has_intercept, slice(None))]
    if not are_correlated:
        blocks = [(True, slice(0))] * has_intercept
        blocks += [(False, slice(j, j + 1)) for j in range(len(slopes.names))]
    for intercept, own in blocks:
        names = slopes.names[own] or None
        x = slopes.x[:, own] if names else None
        yield GroupTerm(
            groups, x, intercept=intercept, name=_syntax.term_name(by), slope_names=names
        )
