"""What `summary` returns, and how it prints as text and as HTML."""

import html
import itertools
import textwrap
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jlogit._core.records import record, static
from jlogit.regression._model import Logistic

SEPARATED, NOT_IDENTIFIED, DROPPED = "separated", "not identified", "zero under L1"
ONE_CLUSTER, ONE_ROW = "rests on one cluster", "rests on one row"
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

    def __repr__(self) -> str:
        return _as_text(*self._parts())

    def _repr_html_(self) -> str:
        return _as_html(*self._parts())

    def _parts(self) -> tuple[list[str], list[Block], Sequence[str]]:
        fields = (self.estimate, self.std_err, self.z, self.p_value, self.lower, self.upper)
        classes = self.class_names if self.estimate.ndim == 2 else self.class_names[1:]
        values = np.stack(fields, -1).reshape(len(self.estimate), len(classes), len(fields))
        blocks = []
        for k, label in enumerate(classes):
            rows = [
                [name, *_cells(values[j, k]), self._remark(j)]
                for j, name in enumerate(self.feature_names)
            ]
            blocks.append([[f"P(y = {label})", *_headings("effect", self.level), ""], *rows])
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
        marginal_effects: None for your own likelihood, whose deviances are NaN.
        log_likelihood: Weighted and summed, without the penalty or binomial coefficients.
            Sampling weights are first scaled to a mean of 1, for the deviances too.
        deviance: Twice the log-likelihood's distance from that of the saturated model.
        null_deviance: The deviance of the intercept and the offset alone.
        degrees_of_freedom: The number of identified parameters, which an L2 penalty shrinks.
        aic, bic: NaN under sampling weights, which give no likelihood.
        num_observations: The sum of the frequencies; under sampling weights, the number of rows.
        marks: For each of `parameter_names`, why it has no standard error, or "".
        notes: The cautions printed below the table.
        weight_kind: "frequency" or "sampling", or None without weights.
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
            return ("intercept",) * self.fit_intercept + self.feature_names
        cuts = (f"{below}|{above}" for below, above in itertools.pairwise(self.class_names))
        return (*cuts, *self.feature_names)

    def __repr__(self) -> str:
        return _as_text(self._header(), self._blocks(), self.notes)

    def _repr_html_(self) -> str:
        return _as_html(self._header(), self._blocks(), self.notes)

    def _blocks(self) -> list[Block]:
        is_single, reference = not self.estimate.likelihood.coef_shape, self.reference_class
        fields = (self.estimate, self.std_err, self.z, self.p_value, self.lower, self.upper)
        constants = [f.intercept[None] if f.thresholds is None else f.thresholds for f in fields]
        values = np.concatenate([np.stack(constants, -1), np.stack([f.coef for f in fields], -1)])
        values = values.reshape(len(values), -1, len(fields))[-len(self._row_names()) :]
        headings = _headings("estimate", self.level)
        if self.odds_ratio is not None:
            headings += ["odds ratio", *headings[-2:]]
            with np.errstate(over="ignore"):
                values = np.concatenate([values, np.exp(values[..., [0, 4, 5]])], -1)
        blocks, marks = [], iter(self.marks)
        for k in [0] if is_single else np.delete(range(len(self.class_names)), reference):
            title = "" if is_single else f"{self.class_names[k]} vs {self.class_names[reference]}"
            rows = [[title, *headings, ""]]
            for j, name in enumerate(self._row_names()):
                rows.append([name, *_cells(values[j, k]), next(marks)])
            blocks.append(rows)
        return blocks

    def _header(self) -> list[str]:
        model = self.estimate.likelihood.title(self.class_names, self.reference_class)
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
            "sampling": ["Weights: sampling (scaled to a mean of 1)"],
        }[self.weight_kind]
        return [
            model + ("" if self.converged else " (DID NOT CONVERGE)"),
            f"Observations: {self.num_observations:,.10g}   "
            f"Parameters: {self.degrees_of_freedom:.4g}   Covariance: {kind}",
            *weights,
            measures,
        ]


def _headings(first: str, level: float) -> list[str]:
    return [first, "std err", "z", "p", f"[{50 * (1 - level):g}%", f"{50 * (1 + level):g}%]"]


def _cells(values: np.ndarray) -> list[str]:
    cells = [f"{value:#.4g}".rstrip(".") for value in values]
    if np.isnan(values[1]):
        return [cells[0], *"-" * (len(cells) - 1)]
    cells[2:4] = f"{values[2]:.2f}", "<0.0001" if values[3] < 1e-4 else f"{values[3]:.4f}"
    return cells


def _as_text(header: list[str], blocks: list[Block], notes: Sequence[str]) -> str:
    rows = [row for block in blocks for row in [[], *block]]
    return "\n".join([*header, *_aligned(rows), *_wrapped(notes)])


def _as_html(header: list[str], blocks: list[Block], notes: Sequence[str]) -> str:
    def element(tag: str, text: str, side: str = "left") -> str:
        style = f"text-align: {side}; white-space: pre-wrap"
        return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'

    def line(row: list[str], tag: str) -> str:
        numbers = "".join(element(tag, cell, "right") for cell in row[1:-1])
        return f"<tr>{element('th', row[0])}{numbers}{element(tag, row[-1])}</tr>"

    parts = [element("p", "\n".join(header)), "<table>"]
    for headings, *rows in blocks:
        parts += ["<tbody>", line(headings, "th"), *(line(row, "td") for row in rows), "</tbody>"]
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


def _wrapped(notes: Sequence[str]) -> list[str]:
    lines = [textwrap.fill(f"Note: {note}", _WIDTH, subsequent_indent="  ") for note in notes]
    return ["", *lines] if lines else []
