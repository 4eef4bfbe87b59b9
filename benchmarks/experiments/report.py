"""Curves over repeated draws, as a table and as a figure."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Panel:
    """One measure of several methods. Each curve has shape ``(len(x), draws)``."""

    title: str
    x_label: str
    x: Sequence[float]
    curves: Mapping[Any, ArrayLike]
    decimals: int = 1
    is_logarithmic: bool = True


def tuned(validation: np.ndarray, test: np.ndarray) -> np.ndarray:
    """From ``(sizes, settings, draws)``, the test losses of each size's best setting."""
    return test[np.arange(len(test)), validation.mean(2).argmin(1)]


def _mean_and_error(curve: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(curve)
    return values.mean(1), values.std(1) / np.sqrt(max(values.shape[1] - 1, 1))


def table(panel: Panel) -> str:
    """Markdown, with the standard error over the draws in brackets."""
    columns = [[f"{value:,}" for value in panel.x]]
    for curve in panel.curves.values():
        cell = "{0:.{2}f} ({1:.{2}f})" if np.shape(curve)[1] > 1 else "{0:.{2}f}"
        pairs = zip(*_mean_and_error(curve), strict=True)
        columns.append([cell.format(*pair, panel.decimals) for pair in pairs])
    rows = [[panel.x_label, *panel.curves], ["---"] * len(columns), *zip(*columns, strict=True)]
    return "\n".join([panel.title, "", *(f"| {' | '.join(row)} |" for row in rows)])


def draw(panels: Sequence[Panel], path: Path) -> None:
    """Means, with bands of two standard errors."""
    figure = Figure(figsize=(max(4.0 * len(panels), 5.5), 3.3), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for (name, curve), marker in zip(panel.curves.items(), "os^D", strict=False):
            mean, error = _mean_and_error(curve)
            axes.plot(panel.x, mean, marker=marker, markersize=4, label=name)
            axes.fill_between(panel.x, mean - 2 * error, mean + 2 * error, alpha=0.2, linewidth=0)
        axes.set(xlabel=panel.x_label, xscale="log" if panel.is_logarithmic else "linear")
        axes.set_title(panel.title, fontsize=10)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        if panel.is_logarithmic:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)
