"""A fitted formula, and all that can be asked of it."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jlogit import regression
from jlogit._core import checks, status
from jlogit._core.arrays import ArrayLike
from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit.formula import _coding, _comparisons, _effects, _hypotheses, _reading
from jlogit.formula._coding import Coding, Design
from jlogit.formula._expressions import Scope
from jlogit.formula._frames import Source
from jlogit.formula._reading import Rows
from jlogit.formula._syntax import Term, term_name
from jlogit.formula._tables import Columns, Table
from jlogit.regression import Fit, GroupTerm, HypothesisTest, MultilevelFit, Summary

# A new row lies outside the span of the fitted ones if this share of its terms does not cancel.
_OUTSIDE = 1e-6


class Arrays(NamedTuple):
    """The complete rows of a frame, as the array calls take them.

    Attributes:
        x: Without a column of ones. The model's `feature_names` name the columns.
        offset, strata: None if the model has none.
        terms: A multilevel model's group terms, with positions in place of labels.
        y, sample_weight: For the fitted rows only.
        rows: The position of each row in the frame.
    """

    x: np.ndarray
    offset: np.ndarray | None
    strata: np.ndarray | None
    terms: tuple[GroupTerm, ...]
    y: Any
    sample_weight: np.ndarray | None
    rows: np.ndarray


@record
class Result(status.Result):
    """The result of `fit`. It prints as its summary, and `jlogit.save` stores it with its rows.

    Attributes:
        formula: As it was given.
        model: A `Logistic`, or a `Multilevel`, for the array calls and `jit`; see `arrays`.
        solution: What the array call returned, with a single-level model in float64.
        classes: The response's, in the order of `predict`'s columns. The event is the second.
        num_dropped: The rows that had a missing value.
    """

    formula: str = static()
    model: Any = dataclasses.field()
    solution: Fit | MultilevelFit = dataclasses.field()
    table: Summary = dataclasses.field()
    rows: Rows | None = dataclasses.field()
    # Combinations of a constant and the columns that vanish in the fitted rows.
    dependences: np.ndarray | None = dataclasses.field()
    coding: Coding = static()
    places: tuple[tuple[Term, tuple[int, ...]], ...] = static()
    classes: tuple[Any, ...] = static()
    preface: tuple[str, ...] = static()
    # The options that were given as the names of columns.
    named: tuple[tuple[str, str], ...] = static()
    num_dropped: int = static()
    weight_kind: str | None = static()
    library: str = static()
    # A file holds only the fields above, so it cannot grant its formula a scope.
    _scope: Scope | None = dataclasses.field(default=None, init=False)
    _index: pd.Index | None = dataclasses.field(default=None, init=False)

    def _with(self, scope: Scope | None, index: pd.Index | None, **changes: Any) -> "Result":
        result = dataclasses.replace(self, **changes)
        vars(result).update(_scope=scope, _index=index)
        return result

    def trusted(self, /, **objects: Any) -> "Result":
        """A loaded result whose formula may run any code. Call it only if you trust the file.

        Args:
            objects: The functions and modules of your own that the formula names.
        """
        return self._with(Scope((self._scope or {}) | objects), self._index)

    def without_rows(self) -> "Result":
        """The result without its copy of the data. Its table, Wald tests and predictions stay."""
        return self._with(self._scope, None, rows=None)

    # The fit

    @property
    def status(self) -> Any:
        return self.solution.status

    def _explain(self, status: Status) -> str:
        return self.solution.explain(self.table.feature_names)

    @property
    def log_likelihood(self) -> float:
        """Without any penalty. For successes out of trials it has the binomial coefficients."""
        return self.table.log_likelihood

    @property
    def aic(self) -> float:
        return self.table.aic

    @property
    def bic(self) -> float:
        return self.table.bic

    @property
    def terms(self) -> dict[str, tuple[str, ...]]:
        """The names of each term's columns."""
        names = self.table.feature_names
        return {term_name(term): tuple(names[j] for j in own) for term, own in self.places}

    @property
    def reference_levels(self) -> dict[str, Any]:
        """The level that the others are compared with, for each term that has one."""
        found, columns = {}, self.terms
        for source, levels in self.coding.levels.items():
            name = term_name((source,))
            absent = [v for v in levels if f"{name}[T.{v}]" not in columns.get(name, ())]
            if len(absent) == 1:
                found[name] = absent[0]
        return found

    def summary(self, *, level: float = 0.95) -> Table:
        """The coefficients with their standard errors, Wald tests and intervals."""
        table, margin = self.table, -statistics.NormalDist().inv_cdf((1 - _level(level)) / 2)
        lower, upper = (
            jax.tree.map(lambda a, b, z=z: a + z * b, table.estimate, table.std_err)
            for z in (-margin, margin)
        )
        table = dataclasses.replace(table, lower=lower, upper=upper, level=level)
        return Table(table, self.library, self.preface)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def variances(self) -> Table:
        """A multilevel model's standard deviations and correlations, as R's `VarCorr`."""
        self._require_groups("variances")
        assert isinstance(self.solution, MultilevelFit)
        return self._table(["Variation between groups"], self.solution.variances.to_dict())

    def group_effects(self) -> Table:
        """Each group's conditional modes with their standard errors, as R's `ranef`."""
        self._require_groups("group_effects")
        columns: dict[str, Any] = {}
        for term in self.model.terms:
            found = term.to_dict()
            levels = [":".join(map(str, v)) if type(v) is tuple else str(v) for v in found["level"]]
            for key, own in {"group": [term.name] * len(levels), **found, "level": levels}.items():
                columns[key] = [*columns.get(key, ()), *np.asarray(own).tolist()]
        return self._table(["Group effects (conditional modes)"], columns)

    def _require_groups(self, call: str) -> None:
        if not self.coding.group_terms:
            raise ValueError(f"{call} is for a formula with a group term, such as (1 | ward).")

    def _table(self, header: list[str], columns: dict[str, Any], *notes: str) -> Table:
        return Table(Columns(header, columns, notes), self.library)

    # Rows

    def _fitted(self) -> Rows:
        if self.rows is None:
            raise ValueError("this needs the fitted rows, which without_rows() has taken out.")
        return self.rows

    def _design(self, columns: pd.DataFrame, labels: Sequence[str]) -> Design:
        evaluate = self.coding.evaluator(columns, self._scope)
        values = _coding.evaluated(self.coding, evaluate, self.coding.factors)
        return _coding.design(
            self.coding, values | _coding.labelled(evaluate, labels), len(columns)
        )

    def _read(
        self, frame: Any, offset: Any, strata: Any, *, use_groups: bool = True
    ) -> tuple[Design | None, np.ndarray, pd.Index | None]:
        """The design of the complete rows, if there are any; which they are; and the index."""
        coding, given = self.coding, {"offset": offset, "strata": strata}
        labels = coding.labels if use_groups else list(coding.strata)
        if frame is None:
            if offset is not None or strata is not None:
                raise ValueError("offset and strata are for new rows; pass their frame too.")
            rows = self._fitted()
            return self._design(rows.frame(), labels), rows.is_used, self._index
        coding.refuse_row_bound(sources := coding.factors + labels)
        given = {key: dict(self.named).get(key) if v is None else v for key, v in given.items()}
        source = Source(frame)
        columns, is_whole = _reading.new_rows(coding, source, sources, given)
        if not is_whole.any():
            return None, is_whole, source.index
        design = self._design(columns, labels)
        if (vanishing := self.dependences) is not None:
            terms = np.column_stack([np.ones(len(columns)), design.fixed.x])
            size = np.maximum(abs(terms) @ abs(vanishing.T), _OUTSIDE)
            if count := (abs(terms @ vanishing.T) > _OUTSIDE * size).any(1).sum():
                status.warn(
                    f"the data does not determine the prediction of {count:,} rows, which rests on "
                    "coefficients that are not identified, as for an empty cell of an interaction.",
                    UserWarning,
                )
        return design, is_whole, source.index

    def arrays(self, frame: Any = None, *, offset: Any = None, strata: Any = None) -> Arrays:
        """The design matrix of a frame's complete rows, or of the fitted ones, in float64.

        The arguments are those of `predict`.
        """
        design, is_whole, _ = self._read(frame, offset, strata)
        if design is None:
            raise ValueError("the frame has no complete row.")
        rows = self.rows if frame is None else None
        labels = (None, None) if rows is None else (rows.y, rows.weight)
        terms = self.model.locate(design.group_terms) if design.group_terms else ()
        parts = design.fixed.x, design.offset, design.strata, terms
        return Arrays(*parts, *labels, np.flatnonzero(is_whole))

    def predict(
        self,
        frame: Any = None,
        *,
        offset: str | ArrayLike | None = None,
        strata: str | ArrayLike | None = None,
        use_groups: bool = True,
        unseen: str = "average",
    ) -> np.ndarray:
        """The probability of the event for each row of a frame, or NaN if it lacks a value.

        With three or more `classes` there is a column for each. For a conditional fit it is the
        probability that the row is the one chosen among the complete rows of its set.

        Args:
            frame: By default the one that was fitted, with NaN for the rows that were dropped.
            offset: Needed only if `fit` got it as an array, like `strata`.
            use_groups: If false, a multilevel model takes every group as new, and reads no labels.
            unseen: For a new group: "average" over its possible effects, or set them to "zero".

        Raises:
            ValueError: For a level that the fit did not see, naming it.
        """
        checks.choice("unseen", unseen, ("average", "zero"))
        design, is_whole, _ = self._read(frame, offset, strata, use_groups=use_groups)
        model = self.table.estimate
        model.likelihood.need_outcomes("predict")
        result = np.full((len(is_whole), *self._class_shape()), np.nan)
        if design is None:
            return result
        x, given = design.fixed.x, design.offset
        with jax.enable_x64():
            if design.group_terms:
                terms = design.group_terms
                found = regression.predict_multilevel(
                    self.model, x, terms, offset=given, unseen=unseen
                )
            elif design.strata is not None:
                found = regression.predict_conditional(model, x, design.strata, offset=given)
            else:
                backend = "numpy" if model.likelihood.is_built_in else "auto"
                found = regression.predict_proba(model, x, offset=given, backend=backend)
            result[is_whole] = found
        return result

    def _class_shape(self) -> tuple[int, ...]:
        return (len(self.classes),) if self.table.estimate.likelihood.score_shape else ()

    def predict_interval(
        self, frame: Any = None, *, offset: str | ArrayLike | None = None, level: float = 0.95
    ) -> Table:
        """`predict` with standard errors and confidence intervals, as `jlogit.predict_interval`.

        With several classes each has its columns, such as "low: estimate". A multilevel model's
        are for a group whose effects are zero.
        """
        design, is_whole, index = self._read(frame, offset, None, use_groups=False)
        x = np.zeros((0, len(self.table.feature_names))) if design is None else design.fixed.x
        given = None if design is None else design.offset
        found = vars(regression.predict_interval(self.table, x, offset=given, level=level))
        if self._class_shape():
            pairs = ((k, key) for k in range(len(self.classes)) for key in found)
            found = {f"{self.classes[k]}: {key}": found[key][:, k] for k, key in pairs}
        title = f"Probabilities with {100 * level:g}% confidence intervals"
        title += ", for a group whose effects are zero" * bool(self.coding.group_terms)
        return self._by_row(title, found, is_whole, index)

    def influence(self) -> Table:
        """Leverage, Cook's distance and residuals for each row of the frame; NaN if dropped."""
        if not isinstance(self.solution, Fit):
            raise ValueError(
                "a multilevel fit has no influence measures; for residuals, subtract predict() "
                "from the response."
            )
        rows, data = self._fitted(), self.arrays()
        found = regression.influence(
            self.solution, data.x, rows.y, sample_weight=rows.weight, offset=data.offset
        )
        return self._by_row("Influence", found.to_dict(), rows.is_used, self._index)

    def _by_row(
        self, title: str, found: Mapping[str, Any], is_used: np.ndarray, index: pd.Index | None
    ) -> Table:
        columns = {key: np.full(len(is_used), np.nan) for key in found}
        for key, values in found.items():
            columns[key][is_used] = values
        names = pd.RangeIndex(len(is_used)) if index is None else index
        return self._table([title], {"row": names, **columns})

    # Tests and intervals

    def wald_test(
        self, hypothesis: str | Sequence[str] | ArrayLike, *, value: ArrayLike = 0.0
    ) -> HypothesisTest:
        """A joint Wald test, with the fit's covariance.

        Args:
            hypothesis: A term or a coefficient that is zero, an equation such as
                ``"site[T.b] = site[T.c]"``, or a list of these. Or a matrix, as for
                `jlogit.wald_test`.
            value: Added to the right-hand sides.
        """
        if np.asarray(hypothesis).dtype.kind in "UO":
            given: Any = hypothesis
            hypothesis, own = _hypotheses.restrictions(self.table, dict(self.places), given)
            value = own + np.asarray(value)
        return regression.wald_test(self.table, hypothesis, value=value)

    def drop1(self, terms: str | Sequence[str] | None = None, *, test: str | None = None) -> Table:
        """Test each term by leaving its columns out, on the same rows, as R's `drop1`.

        Args:
            terms: By default all that no interaction contains.
            test: "likelihood-ratio" or "wald". By default the former, unless the errors are robust
                or clustered.
        """
        checks.choice("test", test, (None, "likelihood-ratio", "wald"))
        return Table(_comparisons.drop1(self, _listed(terms), test), self.library)

    def likelihood_ratio_test(self, other: "Result") -> HypothesisTest:
        """Test the smaller of this fit and `other` against the larger, as R's `anova`.

        Raises:
            ValueError: Unless they are nested, and fits of the same rows.
        """
        if not isinstance(other, Result):
            raise ValueError(f"other is a {type(other).__name__}; pass a result of formula.fit.")
        return _comparisons.likelihood_ratio_test(self, other)

    def profile_intervals(
        self, terms: str | Sequence[str] | None = None, *, level: float = 0.95
    ) -> Table:
        """Profile-likelihood intervals, as R's `confint`; for Firth, of the penalised likelihood.

        Args:
            terms: Terms or coefficients. By default all.
        """
        return Table(_comparisons.profile_intervals(self, _listed(terms), level), self.library)

    # Effects

    def _population(self, call: str, where: Any) -> _effects.Population:
        if self.coding.strata:
            raise ValueError(
                f"{call} needs each row's probability, and a conditional fit does not estimate the "
                "sets' intercepts. Report its odds ratios."
            )
        self.table.estimate.likelihood.need_outcomes(call)
        rows = self._fitted()
        columns, weight = rows.frame(), np.ones(len(rows.y)) if rows.weight is None else rows.weight
        if where is not None:
            self.coding.refuse_row_bound(self.coding.factors + self.coding.labels)
            is_chosen = _reading.chosen(where, rows.is_used, self._index)
            columns, weight = columns.loc[is_chosen].reset_index(drop=True), weight[is_chosen]
        coding = self.coding
        if (name := dict(self.named).get("offset")) in coding.columns:
            # An offset that was given by a variable's name moves with that variable.
            coding = dataclasses.replace(coding, offset=(*coding.offset[:-1], f"`{name}`"))
        return _effects.Population(coding, self._scope, self.table, self.model, columns, weight)

    def effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        where: ArrayLike | None = None,
        level: float = 0.95,
    ) -> Table:
        """Average marginal effects of the frame's variables, through every term that reads them.

        A number's effect is the slope of the probability. A category, a 0/1 column or a number that
        is only cut into bands has the change from its reference level to each other. The mean is
        over the fitted rows, with their weights, and errors come from the delta method.

        Args:
            variables: Columns of the frame. By default all that the terms read.
            at: Variables to set first, as for `contrast`.
            where: For each row of the fitted frame, whether to count it.
            level: The coverage of the intervals.
        """
        fitted = self._population("effects", None)
        population = fitted if where is None else self._population("effects", where)
        if variables is None:
            variables = self.coding.variables(self.coding.predictors)
        names = _listed(variables) or ()
        found = [effect for name in names for effect in population.effects(name, at or {}, fitted)]
        return self._effects_table("Average marginal effects", found, level)

    def contrast(
        self,
        changed: Mapping[str, Any],
        baseline: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
        level: float = 0.95,
    ) -> Table:
        """The mean probabilities under two settings of some variables, and their difference.

        Args:
            changed: From variables to a value, or to a function of the column, such as
                ``{"site": "b", "dose": lambda dose: 2 * dose}``. The rest stay as they are.
            baseline: Likewise. By default the rows as they are.

        The other arguments are those of `effects`.
        """
        population = self._population("contrast", where)
        (a, by_a), (b, by_b) = population.mean(changed), population.mean(baseline or {})
        rows = ("changed", a, by_a), ("baseline", b, by_b), ("difference", a - b, by_a - by_b)
        return self._effects_table(
            "Mean probabilities", [_effects.Effect(*row) for row in rows], level
        )

    def _effects_table(self, title: str, found: list[_effects.Effect], level: float) -> Table:
        columns = _effects.columns_of(found, self.table, _level(level))
        held = "each group's effects are held at their estimates, and add nothing to the errors."
        header = [f"{title}, with {100 * level:g}% confidence intervals", self.preface[1]]
        notes = [held] * bool(self.coding.group_terms)
        return self._table(header, columns, *notes, *self.table.notes)


def _listed(names: str | Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is {level}; give a coverage between 0 and 1, such as 0.95.")
    return level
