"""Effects that follow the formula: a variable is changed, and every column is made again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jlogit import regression
from jlogit.formula import _coding, _frames
from jlogit.formula._coding import Coding, Values
from jlogit.formula._expressions import Scope, label, unknown
from jlogit.formula._functions import Categories
from jlogit.regression import Summary

# A derivative's step, as a share of the variable's spread or, near zero, of its value.
_STEP, _LEAST_SIZE = 1e-4, 1e-7
# A column has jumped within a step if the step's two halves differ by this share of its range.
_JUMP = 1e-3
_STEPS = "leaves out the steps that it makes"


class Effect(NamedTuple):
    """A value and a row of the Jacobian for each outcome."""

    name: str
    values: np.ndarray
    jacobian: np.ndarray
    mark: str = ""


class Population:
    """The rows that effects are averaged over. `model` supplies any group effects."""

    def __init__(
        self,
        coding: Coding,
        scope: Scope | None,
        summary: Summary,
        model: Any,
        columns: pd.DataFrame,
        weight: np.ndarray,
    ) -> None:
        self._coding, self._scope, self._summary, self._model = coding, scope, summary, model
        self._columns, self._share = columns, weight / weight.sum()
        evaluate = coding.evaluator(columns, scope)
        self._values = _coding.evaluated(coding, evaluate, coding.factors)
        self._values |= _coding.labelled(evaluate, coding.labels)

    def _arrays(self, values: Values) -> tuple[np.ndarray, Any]:
        """The columns, and the offset with the groups' effects."""
        design = _coding.design(self._coding, values, len(self._share))
        x, offset = design.fixed.x, 0.0 if design.offset is None else design.offset
        if design.group_terms:
            with jax.enable_x64():
                means = regression.multilevel_scores(self._model, 0 * x, design.group_terms)[0]
                offset = offset + np.asarray(means) - np.asarray(self._model.fixed.intercept)
        return x, offset

    def _readers(self, names: Sequence[str]) -> list[str]:
        """The factors that read any of these variables."""
        coding = self._coding
        for name in names:
            if name not in (known := coding.variables(coding.factors)):
                cause = unknown(name, known).replace("the frame has no column", "no term reads")
                raise ValueError(f"{cause}; the model's variables are {_frames.listed(known)}.")
        found = [text for text in coding.factors if {*coding.variables([text])} & {*names}]
        coding.refuse_row_bound(found)
        return found

    def _changed(self, settings: Mapping[str, Any]) -> tuple[pd.DataFrame, Values]:
        sources, columns = self._readers(list(settings)), self._columns.copy(deep=False)
        for name, setting in settings.items():
            if not callable(setting) and np.ndim(setting):
                raise ValueError(
                    f"{name} must be set to one value, or by a function of its column."
                )
            given = setting(columns[name]) if callable(setting) else [setting] * len(columns)
            column = pd.Series(given)
            if len(column) != len(columns) or _frames.is_missing(column).any():
                raise ValueError(f"the setting of {name} does not give a value for each row.")
            column = _frames.plain(name, column)
            columns[name] = _frames.conformed(name, column, self._coding.columns[name])
        evaluate = self._coding.evaluator(columns, self._scope)
        return columns, self._values | _coding.evaluated(self._coding, evaluate, sources)

    def mean(self, settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The mean probabilities with these variables set, and their Jacobian."""
        x, offset = self._arrays(self._changed(settings)[1])
        return regression.mean_probabilities(self._summary, x, offset, self._share)

    def effects(self, name: str, at: Mapping[str, Any], fitted: "Population") -> Iterator[Effect]:
        """A variable's slope, or its changes from the first of its values in the fit."""
        choices = fitted.choices(name)
        if not choices:
            yield self._slope(name, at)
            return
        means = self._means(name, list(choices.values()), at, fitted)
        (first, base), *others = zip(choices, means, strict=True)
        is_flag = list(choices) in (["False", "True"], ["0", "1"], ["0.0", "1.0"])
        is_flag &= self._coding.columns[name][0] == "number" and f"`{name}`" in self._values
        for text, (values, jacobian) in others:
            shown = name if is_flag else f"{name}[T.{text}]"
            yield Effect(shown, values - base[0], jacobian - base[1], f"{text} against {first}")

    def _means(
        self, name: str, values: Sequence[Any], at: Mapping[str, Any], fitted: "Population"
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`mean` at each of these values, which the variable has in some fitted row."""
        coding, sources = self._coding, {*self._readers([name])}
        terms = [term for term in coding.terms if sources & {*term}]
        others = [coding.offset, *(term for own, _, _ in coding.group_terms for term in own)]
        is_alone = not any(sources & {*term} for term in others)
        if len(values) < 3 or not is_alone or any(coding.variables(t) != [name] for t in terms):
            yield from (self.mean({**at, name: value}) for value in values)
            return
        # Its columns depend on nothing else, so a fitted row has them, and no matrix is made again.
        coded = _coding.matrix(coding.terms, fitted._values, len(fitted._share))
        moved = np.concatenate([coded.places[term] for term in terms])
        x, offset = self._arrays(self._changed(at)[1])
        x, last = np.array(x, order="F"), np.nan
        for value in values:
            row = coded.x[(fitted._columns[name] == value).to_numpy().argmax(), moved]
            x[:, moved[row != last]], last = row[row != last], row
            yield regression.mean_probabilities(self._summary, x, offset, self._share)

    def choices(self, name: str) -> dict[str, Any]:
        """A value for each level's label, the reference first; none if it has a slope."""
        column, sources = self._columns[name], self._readers([name])
        own = [text for text in sources if self._coding.variables([text]) == [name]]
        steps = [text for text in own if _is_discrete(self._values[text])]
        codes, found = pd.factorize(column, sort=True)
        rows = np.unique(codes, return_index=True)[1]
        is_discrete = column.dtype.kind not in "ifMm" or set(found) == {0, 1}
        for value in (self._values[text] for text in steps):
            if isinstance(value, Categories) and set(value.values.categories) == set(found):
                base = getattr(value.contrasts, "base", None)
                levels = sorted(value.values.categories.tolist(), key=lambda level: level != base)
                return {str(level): level for level in levels}
        if is_discrete:
            return {str(level): level for level in _frames.plain_levels(found)}
        if steps != sources:
            return {}
        # The variable acts only through bands or thresholds, so any value stands for its band.
        choices = {}
        for row in rows:
            shown = [_level(self._values[text], int(row)) for text in steps]
            if len(steps) > 1 or not isinstance(self._values[steps[0]], Categories):
                shown = [f"{label(text)} {level}" for text, level in zip(steps, shown, strict=True)]
            choices.setdefault(", ".join(shown), column.iloc[row])
        return choices

    def _slope(self, name: str, at: Mapping[str, Any]) -> Effect:
        columns, values = self._changed(at)
        sources, count = self._readers([name]), len(columns)
        smooth = [text for text in sources if not _is_discrete(values[text])]
        mark = _STEPS * (smooth != sources)
        if columns[name].dtype.kind not in "if" or not smooth:
            return self._without_slope(name, "has no slope; use contrast")

        def stacked(moved: np.ndarray) -> np.ndarray:
            evaluate = self._coding.evaluator(
                columns.assign(**{name: moved}), self._scope, extends=True
            )
            x, offset = self._arrays(values | _coding.evaluated(self._coding, evaluate, smooth))
            return np.column_stack([x, np.broadcast_to(offset, count)])

        middle = columns[name].to_numpy(float)
        step = _step(middle, self._columns[name].to_numpy(float))
        low, high = middle - step, middle + step
        centre = stacked(middle)
        with np.errstate(invalid="ignore"):
            fall, rise = centre - stacked(low), stacked(high) - centre
            slopes = (fall + rise) / (high - low)[:, None]
            has_jump = abs(rise - fall) > _JUMP * (np.ptp(centre, 0) + _JUMP * abs(centre).max(0))
        if has_jump.any():
            level = np.where(abs(rise) < abs(fall), rise, fall) / step[:, None]
            slopes, mark = np.where(has_jump, level, slopes), _STEPS
        if not np.isfinite(slopes).all():
            return self._without_slope(name, "has no slope in some rows; use contrast")
        if not slopes.any() and not at:
            return self._without_slope(name, "has no slope; use contrast")
        found = regression.mean_slopes(
            self._summary,
            *(centre[:, :-1], _offset(centre), self._share, slopes[:, :-1], _offset(slopes)),
        )
        return Effect(name, *found, mark)

    def _without_slope(self, name: str, mark: str) -> Effect:
        values, jacobian = self.mean({})
        return Effect(name, np.nan * values, np.nan * jacobian, mark)


def _offset(stacked: np.ndarray) -> np.ndarray | float:
    """The last column. Several classes have no offset, and would not broadcast against zeros."""
    return stacked[:, -1] if stacked[:, -1].any() else 0.0


def _is_discrete(value: Any) -> bool:
    return isinstance(value, Categories) or _coding.is_flag(value)


def _level(value: Any, row: int) -> str:
    return str((value.values if isinstance(value, Categories) else value)[row])


def _step(values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Short enough for a logarithm near zero, and long enough to outlast rounding."""
    spread = fitted.std() or abs(fitted).max() or 1.0
    least = max(abs(fitted[fitted != 0]).min(initial=spread), _LEAST_SIZE * spread)
    return _STEP * np.clip(abs(values), min(least, spread), spread)


def columns_of(effects: Sequence[Effect], summary: Summary, level: float) -> dict[str, Any]:
    """A row for each outcome and effect, with the columns of a summary."""
    classes = summary.class_names if summary.estimate.likelihood.score_shape else [None]
    pairs = [(k, effect) for k in range(len(classes)) for effect in effects]
    values = np.array([effect.values[k] for k, effect in pairs])
    jacobian = np.reshape([e.jacobian[k] for k, e in pairs], (len(pairs), len(summary.covariance)))
    variance = regression.delta_variance(summary, jacobian)
    lacking = np.isnan(summary.covariance.diagonal())
    marks = []
    for (_, effect), row, is_known in zip(pairs, jacobian, ~np.isnan(variance), strict=True):
        causes = [summary.marks[j] or "not converged" for j in np.flatnonzero(lacking & (row != 0))]
        cause = f"involves a coefficient marked '{causes[0]}'" if causes else "centre the columns"
        is_explained = is_known or np.isnan(effect.values).all()
        marks.append("; ".join(filter(None, [effect.mark, "" if is_explained else cause])))
    with np.errstate(invalid="ignore", divide="ignore"):
        fields = regression.wald(values, variance, level)
    names = [e.name if classes[k] is None else f"{classes[k]}: {e.name}" for k, e in pairs]
    keys = "estimate", "std_err", "z", "p_value", "lower", "upper"
    return {"name": names, **dict(zip(keys, fields, strict=True)), "mark": marks}
