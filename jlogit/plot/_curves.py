"""Links, losses, calibration and the losses of a stream."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import special

from jlogit import metrics
from jlogit._core.arrays import ArrayLike, as_array
from jlogit.links import Link, cauchit, cloglog, logit, probit
from jlogit.online import Bounds
from jlogit.plot import _canvas
from jlogit.plot._canvas import GUIDE, Axes

_BOUNDS = {
    "variational": ("variational", "--", "v"),
    "kakade_ng": ("Kakade-Ng", "-.", "s"),
    "banerjee": ("Banerjee", ":", "D"),
}


def links(
    links: Link | Iterable[Link] = (logit, probit, cloglog, cauchit),
    *,
    inverse: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each link's score against the probability or, with `inverse`, the other way round."""
    ax, scores = _canvas.axes(ax), np.linspace(-5, 5, 401)
    lines = []
    for link in [links] if isinstance(links, Link) else links:
        probs = np.asarray(link.inverse(scores))
        lines += ax.plot(*((scores, probs) if inverse else (probs, scores)), label=link.name)
    ax.axhline(0.5 if inverse else 0, **GUIDE)
    ax.axvline(0 if inverse else 0.5, **GUIDE)
    if inverse:
        ax.set(xlabel="score", ylabel="probability", xlim=(-5, 5))
    else:
        ax.set(xlabel="probability", ylabel="score", ylim=(-5, 5))
    _canvas.legend(ax, lines)
    return ax


def losses(*, unit: str = "bits", ax: Axes | None = None) -> Axes:
    """The logistic and 0-1 losses against the margin. In bits, the first bounds the second."""
    margins = np.linspace(-3, 3, 401)
    logistic, ax = metrics.logistic_loss(margins, unit=unit), _canvas.axes(ax)
    lines = ax.plot(margins, logistic, label=f"logistic loss, in {unit}")
    lines += ax.plot(margins, metrics.zero_one_loss(margins), drawstyle="steps", label="0-1 loss")
    ax.set(xlabel="margin: the score times a label of -1 or +1", ylabel="loss", xlim=(-3, 3))
    _canvas.legend(ax, lines)
    return ax


def calibration(
    probs: ArrayLike,
    y: ArrayLike,
    *,
    num_bins: int = 10,
    strategy: str = "uniform",
    sample_weight: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The share of positives against the mean forecast in each bin, with 95% Wilson intervals.

    The arguments are those of `metrics.calibration_curve`; the intervals read weights as counts.
    To compare models, call it again with the same `ax` and another `label`.
    """
    curve = metrics.calibration_curve(
        probs, y, num_bins=num_bins, strategy=strategy, sample_weight=sample_weight
    )
    bins = np.array([curve.predicted, curve.observed, curve.weight], float)
    predicted, observed, count = bins[:, bins[2] > 0]
    shrinkage = special.ndtri(0.975) ** 2 / count
    centre = (observed + shrinkage / 2) / (1 + shrinkage)
    half = np.sqrt(shrinkage * observed * (1 - observed) + shrinkage**2 / 4) / (1 + shrinkage)

    ax = _canvas.axes(ax, 4.8, 4.6)
    ax.axline((0, 0), slope=1, **GUIDE)
    (line,) = ax.plot(predicted, observed, "o-", markersize=4)
    ax.vlines(predicted, centre - half, centre + half, color=line.get_color(), alpha=0.4)
    ax.set(xlabel="mean forecast", ylabel="share of positives")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if label is not None:
        line.set_label(label)
        _canvas.legend(ax, [line])
    return ax


def cumulative_loss(
    log_loss: ArrayLike | Mapping[str, ArrayLike],
    bounds: Bounds | None = None,
    *,
    prefixes: ArrayLike | None = None,
    baseline: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The running total of a stream's losses, against the bounds on exact Bayes.

    Args:
        log_loss: ``info.log_loss`` from `online.run`, or a dict of them by learner's name. A
            skipped row adds nothing.
        bounds: From `online.bounds`. Those for the whole stream are marks at its end. A bound
            that does not apply is left out, and one far above the losses is only in the legend.
        prefixes: As given to `online.bounds`, which makes each bound a curve.
        baseline: Each row's loss under a reference, such as the best fixed model. Its running
            total comes off every curve, which leaves the regret.
        ax: Where to draw.
    """
    streams = log_loss if isinstance(log_loss, Mapping) else {"learner": log_loss}
    totals = {str(name): _running_total("log_loss", values) for name, values in streams.items()}
    if not totals:
        raise ValueError("log_loss is an empty dict; give at least one learner's losses.")
    count = max(map(len, totals.values())) - 1
    rows = np.asarray(count if prefixes is None else prefixes)
    if bounds is not None and (np.shape(bounds.best) != rows.shape or (rows > count).any()):
        raise ValueError(
            f"the bounds have shape {np.shape(bounds.best)} and the stream {count} rows; pass the "
            "same stream and prefixes as to online.bounds."
        )
    floor = np.zeros(count + 1) if baseline is None else _running_total("baseline", baseline)
    if len(floor) != count + 1:
        raise ValueError(f"baseline has {len(floor) - 1} rows, expected {count}.")

    ax = _canvas.axes(ax, 5.5 + max(_canvas.extent(totals)[0], 2.2))
    curves = {name: total - floor[: len(total)] for name, total in totals.items()}
    lines = [_draw_total(ax, name, curve) for name, curve in curves.items()]
    if bounds is not None:
        rows = rows.ravel().astype(int)
        shown = np.abs(np.concatenate([*curves.values(), np.ravel(bounds.best) - floor[rows]]))
        lines += _draw_bounds(ax, bounds, rows, floor[rows], 3 * shown[np.isfinite(shown)].max())
    quantity = "summed log loss" + ("" if baseline is None else " above the baseline")
    ax.set(xlabel="rows seen", ylabel=f"{quantity}, in nats")
    _canvas.legend(ax, lines, outside=True)
    return ax


def _running_total(name: str, log_loss: ArrayLike) -> np.ndarray:
    values = np.asarray(as_array(name, log_loss), float)
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {values.shape}, expected (rows,).")
    return np.append(0, np.nancumsum(values))


def _draw_total(ax: Axes, name: str, curve: np.ndarray) -> Any:
    # The line just ends there, which would look like a small total.
    is_finite = np.isfinite(curve)
    note = "" if is_finite.all() else f"\n(infinite from row {is_finite.argmin():,})"
    return ax.plot(curve, linewidth=2.5, label=name + note)[0]


def _draw_bounds(
    ax: Axes, bounds: Bounds, rows: np.ndarray, floor: np.ndarray, ceiling: float
) -> list:
    lines, order = [], rows.argsort()
    for field, (name, linestyle, marker) in _BOUNDS.items():
        values = (np.ravel(getattr(bounds, field)) - floor)[order]
        if not np.isfinite(values).any():
            continue
        lines += ax.plot(
            rows[order],
            np.where(values <= ceiling, values, np.nan),
            color=_canvas.pyplot().rcParams["text.color"],
            linestyle=linestyle if len(rows) > 1 else "none",
            linewidth=1,
            marker=marker,
            markevery=[-1],
            fillstyle="none",
            label=f"{name} bound: {values[-1]:.4g}"
            + ("" if values[-1] <= ceiling else "\n(off the scale)"),
        )
    return lines
