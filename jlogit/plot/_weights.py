"""Coefficients: with their intervals, and along a path of penalties."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jlogit import bayes
from jlogit._core import checks
from jlogit.plot import _canvas
from jlogit.plot._canvas import GUIDE, LITERAL, Axes
from jlogit.regression import DROPPED, ONE_CLUSTER, ONE_ROW, SEPARATED, Fit, Summary

_MAX_INTERVALS = 40


class _Intervals(NamedTuple):
    """Arrays of shape (features, series). A mark says why there is no interval."""

    centre: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    marks: np.ndarray
    features: list[str]
    series: list[str]
    caption: str


def coefficients(
    result: Any,
    *,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    level: float | None = None,
    max_features: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient with its confidence or credible interval.

    The intercept and an ordinal model's thresholds are left out. A coefficient that is separated
    or not identified shows that word in place of a number.

    Args:
        result: A `Summary`, or a posterior from `jlogit.bayes`. Draws give their quantiles.
        feature_names: By default those that the result knows, or x0, x1 and so on.
        class_names: Likewise, for a softmax model.
        level: The coverage; by default the summary's, or 0.95.
        max_features: If there are more, show those furthest from zero for their interval's width.
            By default as many as make 40 intervals.
        ax: Where to draw.
    """
    level = None if level is None else float(checks.number("level", level, 0, 1, above=True))
    read = _from_summary if isinstance(result, Summary) else _from_posterior
    found = read(result, feature_names, class_names, level)
    count, series = found.centre.shape
    limit = max(_MAX_INTERVALS // series, 1) if max_features is None else max_features
    limit = _checked_limit(count, "max_features", limit)
    rows = np.arange(count) if count <= limit else _clearest(found)[:limit]
    labels = [found.features[row] for row in rows]

    width, line = _canvas.extent(labels)
    width += 5 + (_canvas.extent(found.series)[0] + 0.6) * (series > 1)
    height = 1.1 + len(rows) * max(line + 0.06, 0.1 * series + 0.1)
    ax = _canvas.axes(ax, width, max(height, 0.6 + 0.23 * series))
    ax.axvline(0, **GUIDE)
    points = [
        _draw_series(ax, found, rows, k, colour) for k, colour in enumerate(_canvas.colours(series))
    ]
    for row in range(1, len(rows), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.5", alpha=0.08, linewidth=0, zorder=0)
    ax.set_yticks(range(len(rows)), list(map(_canvas.wrapped, labels)), **LITERAL)
    ax.set(xlabel=found.caption, ylim=(len(rows) - 0.5, -0.5))
    if count > limit:
        ax.set_title(f"the {limit} clearest of {count:,} features", fontsize="medium")
    if series > 1:
        _canvas.legend(ax, points, outside=True)
    return ax


def _checked_limit(features: int, name: str, limit: int) -> int:
    if not features:
        raise ValueError("the model has no features to plot.")
    return checks.count(name, limit)


def _from_summary(table: Summary, features: Any, classes: Any, level: float | None) -> _Intervals:
    count, level = len(table.feature_names), table.level if level is None else level
    features = table.feature_names if features is None else features
    columns, series = [0], [""]
    if table.estimate.likelihood.coef_shape:
        given = table.class_names if classes is None else classes
        classes = _canvas.names("class_names", given, len(table.class_names))
        columns = np.delete(range(len(classes)), table.reference_class)
        series = [f"{classes[k]} vs {classes[table.reference_class]}" for k in columns]
    centre, error = (_columns(model.coef)[:, columns] for model in (table.estimate, table.std_err))
    half = special.ndtri((1 + level) / 2) * error
    marks = np.reshape(table.marks, (len(columns), -1)).T
    marks = marks[len(marks) - count :]
    caption = f"coefficient, with {100 * level:g}% confidence interval"
    caption += "" if table.converged else "\n(the fit did not converge)"
    features = _canvas.names("feature_names", features, count)
    return _Intervals(centre, centre - half, centre + half, marks, features, series, caption)


def _from_posterior(posterior: Any, features: Any, classes: Any, level: float | None) -> _Intervals:
    level = 0.95 if level is None else level
    if not isinstance(posterior, bayes.Belief | bayes.Draws):
        raise ValueError(
            f"result is a {type(posterior).__name__}; give jlogit.summary(fit, x, y), or the "
            ".posterior of a Bayesian result. For a formula's result, use plot.forest."
        )
    mean, tails = posterior.mean, np.array([1 - level, 1 + level]) / 2
    if np.ndim(mean.coef) != 1 + len(mean.likelihood.coef_shape):
        raise ValueError("result is a stack of posteriors; pick one with jax.tree.map first.")
    centre, features = _columns(mean.coef), mean.feature_names if features is None else features
    if isinstance(posterior, bayes.Draws):
        lower, upper = map(_columns, np.quantile(np.asarray(posterior.models.coef), tails, (0, 1)))
    else:
        lower, upper = (centre + z * _columns(posterior.std.coef) for z in special.ndtri(tails))
    count, series = centre.shape
    return _Intervals(
        centre,
        lower,
        upper,
        np.full(centre.shape, ""),
        _canvas.names("feature_names", features, count, "x"),
        _canvas.names("class_names", classes, series, "class ") if series > 1 else [""],
        f"posterior mean, with {100 * level:g}% credible interval",
    )


def _columns(coef: Any) -> np.ndarray:
    coef = np.asarray(coef, float)
    return coef[:, None] if coef.ndim == 1 else coef


def _clearest(found: _Intervals) -> np.ndarray:
    """The features by falling distance from zero in interval widths, with separated ones first."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.nan_to_num(np.abs(found.centre) / (found.upper - found.lower))
    return np.argsort(-np.where(found.marks == SEPARATED, np.inf, distance).max(1), kind="stable")


def _draw_series(ax: Axes, found: _Intervals, rows: np.ndarray, k: int, colour: Any) -> Any:
    heights = np.arange(len(rows)) + 0.8 * ((k + 0.5) / len(found.series) - 0.5)
    marks = found.marks[rows, k]
    centres = np.where(
        np.isin(marks, ("", DROPPED, ONE_CLUSTER, ONE_ROW)), found.centre[rows, k], np.nan
    )
    ax.hlines(heights, found.lower[rows, k], found.upper[rows, k], color=colour)
    for height, mark in zip(heights[marks != ""], marks[marks != ""], strict=True):
        # Beside the edge, since zero itself may be at either end of the axis.
        place = {"transform": ax.get_yaxis_transform(), "ha": "right", "va": "center"}
        ax.text(0.99, height, str(mark), color=colour, fontsize="small", **place)
    return ax.plot(centres, heights, "o", markersize=4, color=colour, label=found.series[k])[0]


def penalty_path(
    path: Fit,
    *,
    feature_names: Sequence[str] | None = None,
    class_index: int | None = None,
    max_labels: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the penalty, from strong to weak.

    The axis is `l1` if that varies, else `l2`; for penalties by feature it is their mean. A fit
    that did not converge leaves a gap.

    Args:
        path: From `jlogit.fit_path`.
        feature_names: By default those of the frame that was fitted, or x0, x1 and so on.
        class_index: For a softmax model, the class whose coefficients to draw.
        max_labels: How many of the largest coefficients get a colour and a name.
        ax: Where to draw.
    """
    if not isinstance(path, Fit) or np.ndim(path.status) != 1:
        raise ValueError("path must be the result of one call of jlogit.fit_path.")
    feature_names = path.model.feature_names if feature_names is None else feature_names
    path = jax.device_get(path)
    coef, classes = np.asarray(path.model.coef, float), path.model.likelihood.coef_shape
    if class_index not in (range(*classes) if classes else [None]):
        expected = f"0 to {classes[0] - 1}" if classes else "None unless the model is a softmax"
        raise ValueError(f"class_index is {class_index}; give {expected}.")
    coef = coef if class_index is None else coef[..., class_index]
    max_labels = _checked_limit(coef.shape[1], "max_labels", max_labels)
    features = _canvas.names("feature_names", feature_names, coef.shape[1], "x")
    name, strengths = _varying_penalty(path)
    order = strengths.argsort()
    strengths, coef = strengths[order], np.where(path.converged[:, None], coef, np.nan)[order]
    sizes = np.nan_to_num(np.abs(coef)).max(0)
    ranked = np.argsort(-sizes, kind="stable")
    named, rest = ranked[:max_labels], ranked[max_labels : np.count_nonzero(sizes)]
    # The legend follows the order in which the lines end.
    named = named[np.argsort(-coef[np.isfinite(coef[:, 0]).argmax(), named], kind="stable")]

    width, line = _canvas.extent(features[j] for j in named)
    ax = _canvas.axes(ax, 6 + width, max(4, 0.6 + len(named) * (line + 0.06)))
    ax.axhline(0, **GUIDE)
    # One line with breaks, since thousands of separate ones are slow to draw.
    others = np.vstack([coef[:, rest], np.full(len(rest), np.nan)]).T.ravel()
    ax.plot(np.tile(np.append(strengths, np.nan), len(rest)), others, color="0.78", linewidth=0.7)
    lines = [
        ax.plot(strengths, coef[:, j], ".-", markersize=3, color=colour, label=features[j])[0]
        for j, colour in zip(named, _canvas.colours(len(named)), strict=True)
    ]
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
    ax.xaxis.set_inverted(True)
    failed = np.count_nonzero(~path.converged)
    note = f"\n({failed} of {len(coef)} fits did not converge)" if failed else ""
    ax.set(xlabel=f"{name} penalty{note}", ylabel="coefficient")
    _canvas.legend(ax, lines, outside=True)
    return ax


def _varying_penalty(path: Fit) -> tuple[str, np.ndarray]:
    l2 = np.asarray(path.l2, float).mean(1)
    l1 = None if path.l1 is None else np.asarray(path.l1, float).mean(1)
    return ("l1", l1) if l1 is not None and (np.ptp(l1) > 0 or np.ptp(l2) == 0) else ("l2", l2)
