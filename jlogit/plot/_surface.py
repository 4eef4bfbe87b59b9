"""A classifier of two features, over the plane."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jlogit import bayes, likelihoods
from jlogit._core.arrays import ArrayLike, as_array
from jlogit._core.backend import on_host
from jlogit._core.extras import require
from jlogit._data import frames
from jlogit.plot import _canvas
from jlogit.plot._canvas import LITERAL, Axes
from jlogit.regression import Logistic, predict_proba

_GRID, _DRAWS, _AGREEMENT = 120, 400, 0.95


def decision_surface(
    model: Any,
    x: ArrayLike,
    y: ArrayLike | Sequence[str] | None = None,
    *,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The predicted class over two features, paler where its probability is lower.

    Thin lines mark where that probability is 0.75 and 0.95. For a posterior, hatching covers the
    region where under 95% of its models agree on the class.

    Args:
        model: A `Logistic`, a posterior from `jlogit.bayes`, or any function from rows to
            probabilities, of shape ``(rows,)`` for the positive class or ``(rows, classes)``.
        x: Shape ``(rows, 2)``. The plot covers these points.
        y: Their labels, as for `jlogit.fit` or as strings from `class_names`. A proportion takes
            the colour of its majority.
        feature_names: By default a DataFrame's columns, the model's, or x0 and x1.
        class_names: One per class; for a binary model, the negative and then the positive.
        ax: Where to draw.
    """
    frames.refuse_categories(x)
    columns = getattr(x, "columns", frames.agreed(frames.known_by(model), x, "the model"))
    points = np.asarray(as_array("x", x), float)
    if points.shape[1:] != (2,) or not points.size or not np.isfinite(points).all():
        raise ValueError(f"x has shape {points.shape}; expected finite points of shape (rows, 2).")
    features = _canvas.names(
        "feature_names", columns if feature_names is None else feature_names, 2, "x"
    )
    margin = np.where(np.ptp(points, 0) > 0, 0.15 * np.ptp(points, 0), 1)
    across, up = np.linspace(points.min(0) - margin, points.max(0) + margin, _GRID).T
    grid = np.stack(np.meshgrid(across, up), -1).reshape(-1, 2)
    probs, agreement = _predictions(model, grid)
    count = probs.shape[1]
    classes = _canvas.names("class_names", class_names, count, "class ")
    labels = None if y is None else _class_indices(y, len(points), classes)

    width = max(_canvas.extent(classes)[0], 1.2)
    ax = _canvas.axes(ax, 5.6 + width, max(4.4, 1.2 + 0.23 * count))
    colours, patches = _canvas.colours(count), require("matplotlib.patches", "plot")
    handles = []
    for k, (name, colour) in enumerate(zip(classes, colours, strict=True)):
        _shade(ax, across, up, probs, k, colour)
        mine = points[:0] if labels is None else points[labels == k]
        handles += ax.plot(*mine.T, "o", color=colour, mec="0.2", mew=0.5, ms=4.5, label=name)
    if labels is None:
        ax.plot(*points.T, ".", color="0.3", ms=3)
    thin = {"colors": "0.35", "linewidths": 0.5}
    ax.clabel(ax.contour(across, up, _square(probs.max(1)), [0.75, 0.95], **thin), fontsize=8)
    if agreement is not None:
        doubt = ax.contourf(
            across, up, _square(agreement), [-1, _AGREEMENT], colors="none", hatches=["///"]
        )
        doubt.set(edgecolor="0.6", linewidth=0)
        label = f"under {_AGREEMENT:.0%} of\nmodels agree"
        handles.append(patches.Patch(facecolor="none", edgecolor="0.6", hatch="///", label=label))
    ax.set_xlabel(_canvas.wrapped(features[0]), **LITERAL)
    ax.set_ylabel(_canvas.wrapped(features[1]), **LITERAL)
    _canvas.legend(ax, handles, outside=True)
    return ax


def _square(values: np.ndarray) -> np.ndarray:
    return values.reshape(_GRID, _GRID)


def _predictions(model: Any, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Each class's probability and, for a posterior, the share of draws that agree on the class."""
    agreement = None
    if isinstance(model, Logistic):
        model.likelihood.need_outcomes("decision_surface")
        probs = predict_proba(model, grid)
    elif isinstance(model, bayes.Belief | bayes.Draws):
        draws = bayes.sample(jax.random.key(0), model, _DRAWS)
        draws.likelihood.need_outcomes("decision_surface")
        probs, agreement = bayes.predict_proba(model, grid), _agreement(draws, grid)
    elif callable(model):
        probs = model(grid)
    else:
        raise ValueError(
            f"model is a {type(model).__name__}; give a fit's .model, a result's .posterior, or a "
            "function from rows to probabilities."
        )
    probs = np.asarray(probs, float)
    probs = np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs
    is_shaped = probs.ndim == 2 and len(probs) == len(grid) and probs.shape[1] > 1
    if not is_shaped or not (np.abs(probs - 0.5) < 0.501).all():
        raise ValueError("model must give probabilities, of shape (rows,) or (rows, classes).")
    return probs, agreement


def _agreement(draws: Logistic, grid: np.ndarray) -> np.ndarray:
    draws = jax.tree.map(lambda leaf: np.asarray(leaf, float), draws)
    likelihood, votes = draws.likelihood, 0
    outcomes = np.arange(likelihood.num_outcomes or 0)[:, None]
    with on_host():
        stack = likelihood.constants(draws.intercept, draws.thresholds)
        for coef, constants in zip(draws.coef, stack, strict=True):
            scores = likelihood.scores(grid @ coef + likelihood.lower(constants), constants)
            votes += np.asarray(likelihood.most_probable(scores)) == outcomes
    return np.max(votes, 0) / len(stack)


def _class_indices(y: ArrayLike, rows: int, classes: list[str]) -> np.ndarray:
    y = _canvas.indices("y", y, classes, "class_names") if _canvas.is_text(y) else y
    labels, count = np.asarray(as_array("y", y)), len(classes)
    if labels.shape != (rows,):
        raise ValueError(f"y has shape {labels.shape}, expected ({rows},).")
    likelihoods.resolve(num_classes=None if count == 2 else count).check_labels(labels)
    return labels > 0.5 if count == 2 else labels


def _shade(ax: Axes, across: Any, up: Any, probs: np.ndarray, k: int, colour: Any) -> None:
    """Class `k`'s region, deeper the further it leads the runner-up, and its boundary."""
    lead = _square(probs[:, k] - np.delete(probs, k, 1).max(1))
    if lead.max() <= 0:
        return
    to_rgba = require("matplotlib.colors", "plot").to_rgba
    shades = [to_rgba(colour, alpha) for alpha in np.linspace(0.03, 0.42, 10)]
    # Without antialiasing, the bands overlap in dark seams that look like contour lines.
    ax.contourf(across, up, lead, np.linspace(0, 1.001, 11), colors=shades, antialiased=True)
    ax.contour(across, up, lead, [0], colors="0.15", linewidths=1.2)
