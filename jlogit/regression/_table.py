"""What `summary` returns, and how it prints as text and as HTML."""

import html
import importlib
import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit._core.records import record, static
from jlogit._data import frames
from jlogit.regression._model import Logistic

SEPARATED, NOT_IDENTIFIED, DROPPED = "separated", "not identified", "zero under L1"
ONE_CLUSTER, ONE_ROW = "rests on one cluster", "rests on one row"
CONSTANT = "constant within sets"
_FIELDS = "estimate", "std_err", "z", "p_value", "lower", "upper"
_WIDTH = 88

# A row of headings and the rows below it. Each is a name, numbers and a mark.
Block = list[list[str]]


@record
class MarginalEffects:
    """The change in probability per unit of each feature, averaged over the rows.

    Each array is shaped like ``coef``; a softmax or ordinal model has a column for every class.
    Standard errors come from the delta method.

    Attributes:
        discrete: For each feature, whether it holds only 0 and 1. Its effect is then the change
            from 0 to 1, and otherwise the derivative.
        marks: For each feature, the mark of coefficients that the sandwich cannot support, or "".
    """

    estimate: Float[np.ndarray, " features *classes"]
    std_err: Float[np.ndarray, " features *classes"]
    z: Float[np.ndarray, " features *classes"]
    p_value: Float[np.ndarray, " features *classes"]
    lower: Float[np.ndarray, " features *classes"]
    upper: Float[np.ndarray, " features *classes"]
    feature_names: tuple[str, ...] = static()
    class_names: tuple[str, ...] = static()
    level: float = static()
    notes: tuple[str, ...] = static()
    discrete: tuple[bool, ...] = static(())
    marks: tuple[str, ...] = static(())

    def to_dict(self) -> dict[str, Any]:
        """The table's columns, as in `Summary`. With several classes a name is "class: feature"."""
        labels = [f"{label}: " for label in self.class_names] if self.estimate.ndim == 2 else [""]
        return {
            "name": [label + name for label in labels for name in self.feature_names],
            **{field: getattr(self, field).T.ravel() for field in _FIELDS},
            "mark": [self._remark(j) for j in range(len(self.feature_names))] * len(labels),
        }

    def to_frame(self) -> Any:
        """`to_dict` as a frame of pandas, indexed by name."""
        return as_frame(self.to_dict())

    def __repr__(self) -> str:
        return as_text(*self._parts())

    def _repr_html_(self) -> str:
        return as_html(*self._parts())

    def _parts(self) -> tuple[list[str], list[Block], Sequence[str]]:
        fields = (self.estimate, self.std_err, self.z, self.p_value, self.lower, self.upper)
        classes = self.class_names if self.estimate.ndim == 2 else self.class_names[1:]
        values = np.stack(fields, -1).reshape(len(self.estimate), len(classes), len(fields))
        blocks = []
        for k, label in enumerate(classes):
            rows = [
                [name, *cells(values[j, k]), self._remark(j)]
                for j, name in enumerate(self.feature_names)
            ]
            blocks.append([[f"P(y = {label})", *headings("effect", self.level), ""], *rows])
        title = "Average marginal effects: the change in probability per unit of a feature"
        return [title], blocks, self.notes

    def _remark(self, j: int) -> str:
        change = "discrete change, 0 to 1" if self.discrete and self.discrete[j] else ""
        return "; ".join(filter(None, [change, *self.marks[j : j + 1]]))


@record
class Summary:
    """Wald inference for a fit, in float64 NumPy arrays. It prints as a table, in notebooks too.

    The first seven fields are shaped like the model. A parameter that is fixed at zero, not
    identified, without a finite estimate or, in a sandwich, determined by one cluster or row has
    NaN for its standard error and all that follows from it.

    Attributes:
        estimate: The model; for softmax, in reference-class form.
        p_value: Two-sided, from the normal distribution.
        lower, upper: The ends of the confidence interval of coverage `level`.
        odds_ratio: ``exp(estimate)``, or None unless the link is logit.
        covariance: Of the parameters in `parameter_names`, which is the order of the table.
        marginal_effects: None for a conditional fit, and for your own likelihood, whose deviances
            are NaN.
        log_likelihood: Weighted and summed, without the penalty. It has binomial coefficients only
            for trials. Sampling weights are first scaled to a mean of 1, for the deviances too.
        deviance: Twice the log-likelihood's distance from that of the saturated model.
        null_deviance: The deviance of the intercept and the offset alone.
        degrees_of_freedom: The number of identified parameters, which an L2 penalty shrinks.
        aic, bic: NaN under sampling weights, which give no likelihood.
        num_observations: The sum of the frequencies; for sampling weights or trials, the rows.
        marks: For each of `parameter_names`, why it has no standard error, or "".
        notes: The cautions printed below the table.
        weight_kind: "frequency", "sampling" or "trials", or None without weights.
        title: In place of the likelihood's, as the table's first line.
        num_sets: The sets of a conditional fit, or None.
    """

    estimate: Logistic
    std_err: Logistic
    z: Logistic
    p_value: Logistic
    lower: Logistic
    upper: Logistic
    odds_ratio: Logistic | None
    covariance: Float[np.ndarray, "parameters parameters"]
    marginal_effects: MarginalEffects | None
    log_likelihood: float
    deviance: float
    null_deviance: float
    aic: float
    bic: float
    degrees_of_freedom: float
    num_observations: float
    converged: bool = static()
    covariance_kind: str = static()
    num_groups: int | None = static()
    level: float = static()
    fit_intercept: bool = static()
    reference_class: int = static()
    feature_names: tuple[str, ...] = static()
    class_names: tuple[str, ...] = static()
    marks: tuple[str, ...] = static()
    notes: tuple[str, ...] = static()
    weight_kind: str | None = static(None)
    title: str | None = static(None)
    num_sets: int | None = static(None)
    intercept_name: str = static("intercept")

    @property
    def parameters(self) -> Float[np.ndarray, " parameters"]:
        """The estimates in the order of `parameter_names`."""
        return self._flat(self.estimate)

    def _flat(self, model: Logistic) -> np.ndarray:
        constants = model.intercept[None] if model.thresholds is None else model.thresholds
        values = np.concatenate([constants, model.coef])
        values = values[len(values) - len(self._row_names()) :]
        return np.delete(values, self.reference_class, 1).T.ravel() if values.ndim > 1 else values

    def to_dict(self, *, odds_ratios: bool = False) -> dict[str, Any]:
        """The table's columns: "name", the first six fields and "mark". Polars takes it as it is.

        Args:
            odds_ratios: Add "odds_ratio", "odds_ratio_lower" and "odds_ratio_upper".
        """
        columns = {field: self._flat(getattr(self, field)) for field in _FIELDS}
        columns |= odds(columns, self.odds_ratio is not None) if odds_ratios else {}
        return {"name": list(self.parameter_names), **columns, "mark": list(self.marks)}

    def to_frame(self, *, odds_ratios: bool = False) -> Any:
        """`to_dict` as a frame of pandas, indexed by name."""
        return as_frame(self.to_dict(odds_ratios=odds_ratios))

    def positions(self, names: Any) -> list[int]:
        """Where some names of parameters, or of features in any class, are in `parameter_names`."""
        if np.ndim(names) > 1 or np.size(names) == 0:
            raise ValueError(f"{names!r} is not a name or a list of names.")
        known, rows = self.parameter_names, self._row_names()
        bare = rows * (len(known) // len(rows))
        return [
            j
            for name in (names if np.ndim(names) else [names])
            for j in positions(name, known if name in known else bare)
        ]

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The rows of the table; for softmax each is ``"class: feature"``."""
        if not self.estimate.likelihood.coef_shape:
            return self._row_names()
        return tuple(
            f"{label}: {name}"
            for k, label in enumerate(self.class_names)
            if k != self.reference_class
            for name in self._row_names()
        )

    def _row_names(self) -> tuple[str, ...]:
        if self.estimate.thresholds is None:
            return (self.intercept_name,) * self.fit_intercept + self.feature_names
        cuts = (f"{below}|{above}" for below, above in itertools.pairwise(self.class_names))
        return (*cuts, *self.feature_names)

    def __repr__(self) -> str:
        return as_text(self._header(), self._blocks(), self.notes)

    def _repr_html_(self) -> str:
        return as_html(self._header(), self._blocks(), self.notes)

    def _blocks(self) -> list[Block]:
        columns = self.to_dict(odds_ratios=self.odds_ratio is not None)
        _, *numbers, marks = columns.values()
        titles, labels = headings("estimate", self.level), [""]
        titles += ["odds ratio", *titles[-2:]] * (self.odds_ratio is not None)
        if self.estimate.likelihood.coef_shape:
            others = list(self.class_names)
            reference = others.pop(self.reference_class)
            labels = [f"{label} vs {reference}" for label in others]
        table = np.array(numbers).T
        rows = ([*cells(table[i]), mark] for i, mark in enumerate(marks))
        return [
            [[label, *titles, ""], *([name, *next(rows)] for name in self._row_names())]
            for label in labels
        ]

    def _header(self) -> list[str]:
        model = self.title or self.estimate.likelihood.title(self.class_names, self.reference_class)
        kind = {
            "model": "model-based",
            "robust": "robust (sandwich, HC0)",
            "cluster": f"clustered (sandwich, {self.num_groups} groups)",
        }[self.covariance_kind]
        measures = (
            f"{self.log_likelihood:.2f}   Deviance: {self.deviance:.2f}   "
            f"Null deviance: {self.null_deviance:.2f}"
        )
        if self.weight_kind == "sampling":
            measures = f"Pseudo-log-likelihood: {measures}"
        else:
            measures = f"Log-likelihood: {measures}   AIC: {self.aic:.2f}   BIC: {self.bic:.2f}"
        weights = {
            None: [],
            "frequency": ["Weights: frequency (a weight of 2 counts a row twice)"],
            "trials": ["Weights: each row's number of trials"],
            "sampling": ["Weights: sampling (scaled to a mean of 1)"],
        }[self.weight_kind]
        return [
            model + ("" if self.converged else " (DID NOT CONVERGE)"),
            f"Observations: {self.num_observations:,.10g}   "
            f"Parameters: {self.degrees_of_freedom:.4g}   Covariance: {kind}",
            *weights,
            measures,
        ]


def check_summary(value: object) -> None:
    if not isinstance(value, Summary):
        raise ValueError(f"summary is a {type(value).__name__}; pass the result of jlogit.summary.")


def positions(name: str, known: Sequence[str]) -> list[int]:
    if name not in known:
        raise ValueError(
            f"{name!r} is no name here; choose among the {frames.listed(list(known))}."
        )
    return [j for j, own in enumerate(known) if own == name]


@np.errstate(over="ignore")
def odds(columns: dict[str, np.ndarray], has_odds: bool) -> dict[str, np.ndarray]:
    """The columns of the odds ratios and their intervals."""
    if not has_odds:
        raise ValueError("only under the logit link are coefficients the logs of odds ratios.")
    ends = {f"odds_ratio_{end}": np.exp(columns[end]) for end in ("lower", "upper")}
    return {"odds_ratio": np.exp(columns["estimate"]), **ends}


def as_frame(columns: dict[str, Any]) -> Any:
    """A frame of pandas, indexed by any column "name"."""
    try:
        frame = importlib.import_module("pandas").DataFrame(columns)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "to_frame needs pandas; install it, or pass to_dict() to another library's frame."
        ) from error
    return frame.set_index("name") if "name" in columns else frame


def headings(first: str, level: float) -> list[str]:
    return [first, "std err", "z", "p", f"[{50 * (1 - level):g}%", f"{50 * (1 + level):g}%]"]


def cell(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")


def cells(values: np.ndarray) -> list[str]:
    texts = list(map(cell, values))
    if np.isnan(values[1]):
        return [texts[0], *"-" * (len(texts) - 1)]
    texts[2:4] = f"{values[2]:.2f}", "<0.0001" if values[3] < 1e-4 else f"{values[3]:.4f}"
    return texts


def as_text(header: list[str], blocks: list[Block], notes: Sequence[str]) -> str:
    rows = [row for block in blocks for row in [[], *block]]
    return "\n".join([*header, *_aligned(rows), *wrapped(notes)])


def as_html(header: list[str], blocks: list[Block], notes: Sequence[str]) -> str:
    def element(tag: str, text: str, side: str = "left") -> str:
        style = f"text-align: {side}; white-space: pre-wrap"
        return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'

    def line(row: list[str], tag: str) -> str:
        numbers = "".join(element(tag, cell, "right") for cell in row[1:-1])
        return f"<tr>{element('th', row[0])}{numbers}{element(tag, row[-1])}</tr>"

    parts = [element("p", "\n".join(header)), "<table>"]
    for titles, *rows in blocks:
        parts += ["<tbody>", line(titles, "th"), *(line(row, "td") for row in rows), "</tbody>"]
    parts += ["</table>", *(element("p", f"Note: {note}") for note in notes)]
    # The classes keep MathJax 2 and 3 from reading names with dollar signs as formulas.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _aligned(rows: list[list[str]]) -> list[str]:
    """Names to the left, numbers to the right, then a mark. An empty row is a blank line."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]

    def line(row: list[str]) -> str:
        numbers = map(str.rjust, row[1:-1], widths[1:-1])
        return "  ".join([row[0].ljust(widths[0]), *numbers, row[-1]]).rstrip()

    return [line(row) if row else "" for row in rows]


def wrapped(notes: Sequence[str]) -> list[str]:
    lines = [textwrap.fill(f"Note: {note}", _WIDTH, subsequent_indent="  ") for note in notes]
    return ["", *lines] if lines else []
