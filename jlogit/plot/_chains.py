"""A chain's marginals and transitions, as grids of cells."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jlogit import crf
from jlogit._core.arrays import ArrayLike, as_array
from jlogit.plot import _canvas
from jlogit.plot._canvas import LITERAL, Axes
from jlogit.tagger import Tagger

# Past this many cells, an axis stops growing and names only some of them.
_MAX_NAMES = 100
_MAX_NUMBERED_TAGS = 12


def marginals(
    chain: crf.Chain | ArrayLike | Sequence[Mapping[Any, float]],
    *,
    tag_names: Sequence[str] | None = None,
    tokens: Sequence[str] | None = None,
    tags: ArrayLike | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The probability of each tag at each position of one sequence.

    Args:
        chain: A `crf.Chain` without batch axes, its ``(time, tags)`` marginals, or one sentence
            of `tagger.marginals`. Masked positions are left out.
        tag_names: By default a tagger's labels, or the indices. A tagger's own labels in another
            order set the order of the rows.
        tokens: A name for each position, masked ones included.
        tags: A path to mark, such as the true or the decoded one: tag names or indices. Integers
            are labels for a tagger that has integer labels.
        ax: Where to draw.
    """
    probs, labels = _probabilities(chain)
    time, count = probs.shape
    rows, order = _named(tag_names, labels, count)
    probs = probs[:, order]
    used, positions = np.flatnonzero(probs.any(1)), _canvas.names("tokens", tokens, time)
    if not len(used):
        raise ValueError("there is nothing to plot: the sequence is empty or has no legal path.")
    path = None if tags is None else _path(tags, rows, labels, order)
    if path is not None and (path.shape != (time,) or not np.isin(path[used], range(count)).all()):
        raise ValueError(f"tags must hold {time} tag indices, from 0 to {count - 1} unless masked.")

    columns = [positions[t] for t in used]
    ax = _grid(ax, probs[used].T, rows, columns, 0.22, "probability", cmap="Blues", vmin=0, vmax=1)
    if path is not None:
        size = 5 * min(1, _MAX_NAMES / max(len(used), count))
        ax.plot(path[used], "o", color="tab:orange", markersize=size, mec="white", mew=size / 8)
    return ax


def _named(given: Any, labels: Any, count: int) -> tuple[list[str], np.ndarray]:
    """Each row's name and the index of its tag."""
    names = _canvas.names("tag_names", labels if given is None else given, count)
    if given is None or labels is None or set(names) != set(map(str, labels)):
        return names, np.arange(count)
    return names, _canvas.indices("tag_names", names, labels)


def _path(tags: Any, rows: list[str], labels: list | None, order: np.ndarray) -> np.ndarray:
    """The row of each tag."""
    if labels is not None and _canvas.is_text(tags) == _canvas.is_text(labels):
        return _canvas.indices("tags", tags, [labels[index] for index in order])
    if _canvas.is_text(tags):
        return _canvas.indices("tags", tags, rows)
    path = np.asarray(as_array("tags", tags))
    return np.where(np.isin(path, order), (path[..., None] == order).argmax(-1), -1)


def _probabilities(given: Any) -> tuple[np.ndarray, list | None]:
    labels = None
    if isinstance(given, crf.Chain):
        given = crf.marginals(given)
    elif isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        labels = list(given[0])
        given = [[token[label] for label in labels] for token in given]
    probs = np.asarray(as_array("chain", given), float)
    if probs.ndim != 2:
        raise ValueError(
            f"the marginals have shape {probs.shape}, expected (time, tags); pick one sequence, "
            "as in crf.marginals(chain)[0]."
        )
    if not ((probs >= 0) & (probs < 1.01)).all():
        raise ValueError("marginals lie between 0 and 1; for scores, give a crf.Chain.")
    return probs, labels


def transitions(
    chain: crf.Chain | Tagger | ArrayLike,
    *,
    tag_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The score of each tag followed by each other. Forbidden pairs are grey, with a cross.

    Args:
        chain: A `crf.Chain`, a tagger's model, or ``(tags, tags)`` transitions. A chain's `edges`
            are left out.
        tag_names: As for `marginals`.
        ax: Where to draw.
    """
    given = chain.transitions if isinstance(chain, crf.Chain | Tagger) else chain
    scores = np.asarray(as_array("transitions", given), float)
    if scores.ndim != 2 or scores.shape[0] != scores.shape[1] or not scores.size:
        raise ValueError(f"transitions has shape {scores.shape}, expected (tags, tags).")
    if not (scores < np.inf).all():
        raise ValueError("transitions holds NaN or inf; a score is finite, or -inf to forbid.")
    own = chain.labels if isinstance(chain, Tagger) else None
    labels, order = _named(tag_names, own, len(scores))
    scores = scores[np.ix_(order, order)]
    is_legal, is_small = scores > -np.inf, len(scores) <= _MAX_NUMBERED_TAGS
    largest = np.abs(scores[is_legal]).max(initial=0) or 1

    colours = _canvas.pyplot().get_cmap("RdBu_r").with_extremes(bad="0.8")
    caption = "score" + "; crossed: forbidden" * (not is_legal.all())
    cell = 0.5 if is_small else 0.2
    ax = _grid(ax, scores, labels, labels, cell, caption, cmap=colours, vmin=-largest, vmax=largest)
    size = 4 * min(1, _MAX_NAMES / len(scores))
    ax.plot(*np.nonzero(~is_legal.T), "x", color="0.5", markersize=size, mew=size / 6)
    for i, j in np.argwhere(is_legal & is_small):
        ink = "white" if abs(scores[i, j]) > 0.6 * largest else "black"
        text = f"{scores[i, j]:.2f}" if largest < 10 else f"{scores[i, j]:.3g}"
        ax.text(int(j), int(i), text, color=ink, ha="center", va="center", fontsize="small")
    ax.set(xlabel="next tag", ylabel="tag")
    return ax


def _grid(
    ax: Axes | None,
    values: np.ndarray,
    rows: list[str],
    columns: list[str],
    cell: float,
    caption: str,
    **style: Any,
) -> Axes:
    """Named cells, `cell` inches a side where their names allow, and a colour bar."""
    (left, row_line), (below, column_line) = _canvas.extent(rows), _canvas.extent(columns)
    down, across = (range(0, size, math.ceil(size / _MAX_NAMES)) for size in values.shape)
    width = max(len(across) * max(cell, column_line), 2.5)
    height = max(len(down) * max(cell, row_line), 1.6)
    is_upright = below < width / len(across)
    ax = _canvas.axes(ax, width + left + 1.4, height + (0.2 if is_upright else below) + 0.5)
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **style)
    ax.set_yticks(down, [_canvas.wrapped(rows[i]) for i in down], **LITERAL)
    names = [_canvas.wrapped(columns[j]) for j in across]
    ax.set_xticks(across, names, rotation=0 if is_upright else 90, **LITERAL)
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, label=caption, pad=0.1 / width, aspect=height / 0.15)
    return ax
