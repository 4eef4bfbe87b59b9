"""A forest plot: a formula's coefficients, grouped by term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jlogit._core import checks
from jlogit.plot import _canvas
from jlogit.plot._canvas import GUIDE, LITERAL, Axes
from jlogit.regression import NOT_IDENTIFIED, SEPARATED

# An odds ratio beyond the exponential of this would overflow the axis.
_WIDEST = 200


class _Row(NamedTuple):
    """A line of the plot. Without a `feature` it is a term's heading, or its reference level."""

    text: str
    term: int
    feature: int | None = None
    is_reference: bool = False


def forest(
    result: Any,
    *,
    terms: Sequence[str] | None = None,
    odds_ratios: bool | None = None,
    intervals: str = "wald",
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A formula's coefficients with their intervals, term by term, and each reference level.

    An interval without an end runs to the edge. A multinomial model has a colour for each class.

    Args:
        result: From `jlogit.formula.fit`. For the result of an array call, use `coefficients`.
        terms: Keys of ``result.terms``, in the order to draw them. By default all.
        odds_ratios: Whether to show odds ratios, on a log scale. By default, for the logit link.
        intervals: "wald" or "profile".
        level: Their coverage.
        ax: Where to draw.
    """
    if not hasattr(result, "reference_levels"):
        raise ValueError(
            f"result is a {type(result).__name__}; give the result of jlogit.formula.fit, or use "
            "plot.coefficients."
        )
    checks.choice("intervals", intervals, ("wald", "profile"))
    table = result.summary(level=level)
    has_odds = table.odds_ratio is not None
    odds_ratios = has_odds if odds_ratios is None else odds_ratios
    if odds_ratios and not has_odds:
        raise ValueError("only under the logit link are coefficients the logs of odds ratios.")
    rows, series = _rows(result, terms), [""]
    if table.estimate.likelihood.coef_shape:
        series = [f"{name} vs {table.class_names[0]}" for name in table.class_names[1:]]
    found = table if intervals == "wald" else result.profile_intervals(level=level)
    # Each is (series, features), without the intercept or the thresholds.
    centre, lower, upper, marks = (
        np.reshape(values, (len(series), -1))[:, -len(table.feature_names) :]
        for values in (found["estimate"], found["lower"], found["upper"], table["mark"])
    )
    centre = np.where(np.isin(marks, (SEPARATED, NOT_IDENTIFIED)), np.nan, centre)
    heights = np.array([i for i, row in enumerate(rows) if row.feature is not None])
    shown = [row.feature for row in rows if row.feature is not None]
    values, marks = np.stack([centre, lower, upper])[..., shown], marks[:, shown]
    finite = np.append(values[abs(values) < (_WIDEST if odds_ratios else np.inf)], 0)
    limits = np.array([finite.min(), finite.max()]) + np.array([-1, 1]) * (np.ptp(finite) or 1) / 16
    scale = np.exp if odds_ratios else np.asarray

    with np.errstate(over="ignore"):
        figures = [_figures(*parts) for parts in zip(*scale(values[:, 0]), marks[0], strict=True)]
    width, line = _canvas.extent(row.text for row in rows)
    width += 4.5 + _canvas.extent(figures if len(series) == 1 else series)[0]
    ax = _canvas.axes(ax, width, 1.1 + len(rows) * max(line + 0.08, 0.1 * len(series) + 0.1))
    ax.axvline(float(scale(0)), **GUIDE)
    points = []
    for k, colour in enumerate(_canvas.colours(len(series))):
        places = heights + 0.8 * ((k + 0.5) / len(series) - 0.5)
        ax.hlines(places, *scale(np.clip(values[1:, k], *limits)), color=colour)
        dots = scale(np.where(abs(values[0, k]) <= abs(limits).max(), values[0, k], np.nan))
        points += ax.plot(dots, places, "o", markersize=4, color=colour, label=series[k])
        for place, mark in zip(places, marks[k], strict=True):
            if mark and len(series) > 1:
                spot = {"transform": ax.get_yaxis_transform(), "ha": "right", "va": "center"}
                ax.text(0.99, place, str(mark), color=colour, fontsize="small", **spot)
    _label(ax, rows, float(scale(0)))
    if odds_ratios:
        _log_axis(ax, limits)
    caption = f"{'odds ratio' if odds_ratios else 'coefficient'}, with {100 * level:g}% "
    caption += "confidence interval" if intervals == "wald" else "profile-likelihood interval"
    caption += "" if table.converged else "\n(the fit did not converge)"
    ax.set(xlabel=caption, xlim=tuple(scale(limits)))
    ax.set_title(_canvas.wrapped(result.preface[1]), fontsize="medium", **LITERAL)
    if len(series) > 1:
        _canvas.legend(ax, points, outside=True)
    else:
        side = ax.secondary_yaxis("right")
        side.set_yticks(heights, figures, **LITERAL)
        side.tick_params(length=0)
    return ax


def _rows(result: Any, terms: Sequence[str] | None) -> list[_Row]:
    known, references, rows = result.terms, result.reference_levels, []
    names = list(known) if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if not names:
        raise ValueError("there are no terms to plot.")
    _canvas.indices("terms", names, list(known), "model's terms")
    for i, name in enumerate(names):
        if known[name] != (name,):
            rows.append(_Row(name, i))
        if name in references:
            rows.append(_Row(f"{references[name]} (reference)", i, is_reference=True))
        for column in known[name]:
            is_level = name in references and column.startswith(f"{name}[T.")
            text = column[len(name) + 3 : -1] if is_level else column
            rows.append(_Row(text, i, result.table.feature_names.index(column)))
    return rows


def _figures(centre: float, lower: float, upper: float, mark: str) -> str:
    estimate = "" if np.isnan(centre) else _figure(centre)
    interval = "" if np.isnan([lower, upper]).all() else f"({_figure(lower)} to {_figure(upper)})"
    return " ".join(filter(None, [estimate, interval, str(mark)]))


def _figure(value: float) -> str:
    """Three digits, with their trailing zeros."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:#.3g}".rstrip(".")


def _label(ax: Axes, rows: list[_Row], null: float) -> None:
    ax.set_yticks(range(len(rows)), [_canvas.wrapped(row.text) for row in rows], **LITERAL)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    for i, (row, text) in enumerate(zip(rows, ax.get_yticklabels(), strict=True)):
        if i == 0 or row.term != rows[i - 1].term:
            text.set_fontweight("bold")
        if row.term % 2:
            ax.axhspan(i - 0.5, i + 0.5, color="0.5", alpha=0.08, linewidth=0, zorder=0)
        if row.is_reference:
            ax.scatter(null, i, s=16, facecolors="none", edgecolors="0.4", zorder=2)


def _log_axis(ax: Axes, limits: np.ndarray) -> None:
    """With plain numbers at round odds ratios."""
    from matplotlib import ticker

    ax.set_xscale("log")
    decades = np.ptp(limits) / np.log(10)
    steps = (1.0, 2.0, 5.0) if decades < 3 else (1.0,)
    ax.xaxis.set_major_locator(
        ticker.LogLocator(subs=steps) if decades > 1 else ticker.AutoLocator()
    )
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
