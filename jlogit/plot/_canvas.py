"""What the plots share: axes, colours, and users' names drawn as typed."""

import textwrap
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jlogit._core.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# Text properties that keep dollar signs and backslashes from being read as TeX.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# The room that text takes at the default size, in inches.
CHARACTER, LINE = 0.085, 0.17
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 1}
_WRAP = 48
# Matplotlib would drop these from a later legend if their names start with an underscore.
_NAMED: weakref.WeakSet[Any] = weakref.WeakSet()


def pyplot() -> Any:
    return require("matplotlib.pyplot", "plot")


def axes(ax: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    return pyplot().subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def colours(count: int) -> list[Any]:
    """The style's colours, or an even spread of hues if it has too few."""
    cycle = pyplot().rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(cycle):
        return cycle[:count]
    return [tuple(colour) for colour in pyplot().get_cmap("turbo")(np.linspace(0.05, 0.95, count))]


def names(argument: str, given: Iterable[Any] | None, count: int, prefix: str = "") -> list[str]:
    """One string per item; by default `prefix` and the index."""
    if given is None:
        return [f"{prefix}{index}" for index in range(count)]
    found = [str(name) for name in given]
    if isinstance(given, str | Mapping | set | frozenset) or len(found) != count:
        raise ValueError(f"{argument} must be a sequence of {count} names, in index order.")
    return found


def indices(argument: str, given: Any, known: Sequence[Any], source: str = "tags") -> np.ndarray:
    """The place of each of the names `given` among those `known`."""
    places = {str(name): place for place, name in enumerate(known)}
    found = [str(name) for name in np.asarray(given, object).ravel()]
    if unknown := [name for name in found if name not in places]:
        raise ValueError(f"{argument} holds {unknown[0]!r}, but the {source} are {list(places)}.")
    return np.array([places[name] for name in found], int).reshape(np.shape(given))


def is_text(values: Any) -> bool:
    return any(isinstance(value, str) for value in np.asarray(values, object).flat)


def wrapped(name: str) -> str:
    return name if len(name) <= _WRAP else textwrap.fill(name, _WRAP)


def extent(labels: Iterable[str]) -> tuple[float, float]:
    """The width and height that the largest of `labels` needs once wrapped."""
    texts = [wrapped(label).split("\n") for label in labels]
    width = max((len(line) for lines in texts for line in lines), default=0)
    return CHARACTER * width, LINE * max(map(len, texts), default=1)


def legend(ax: Axes, handles: Sequence[Any], *, outside: bool = False, **options: Any) -> None:
    """A legend of what is already labelled on `ax`, and of `handles`."""
    earlier = [line for line in ax.lines if line in _NAMED] + ax.get_legend_handles_labels()[0]
    shown = [old for old in dict.fromkeys(earlier) if old not in handles] + list(handles)
    _NAMED.update(handles)
    if outside:
        options |= {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # The names go in afterwards, since matplotlib hides those that start with an underscore.
    box = ax.legend(shown, [""] * len(shown), **options)
    for text, handle in zip(box.get_texts(), shown, strict=True):
        text.set(text=wrapped(str(handle.get_label())), **LITERAL)
