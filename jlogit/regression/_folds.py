"""Assigning rows to the folds of a cross-validation, on the host."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.core import Tracer

from jlogit._core.arrays import AnyArray, ArrayLike, is_traced

_MAX_CELLS = 10**9


def memberships(
    folds: Any, y: AnyArray, weight: AnyArray | None, groups: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """How often each row is trained on, and held out, in each fold: two (folds, rows) arrays."""
    rows, is_count = len(y), isinstance(folds, int | np.integer)
    folds = list(folds) if isinstance(folds, Iterator) else folds
    traced_folds = isinstance(folds, Array | list | tuple) and is_traced(folds)
    if traced_folds or isinstance(groups, Tracer) or (is_count and groups is None and is_traced(y)):
        raise ValueError("the folds depend on traced values; compute each row's fold outside jit.")
    if isinstance(folds, int | np.integer):
        # Rows of weight 0 are in no fold, so they cannot change where the others go.
        is_known = weight is not None and not is_traced(weight) and np.asarray(weight).any()
        kept = np.flatnonzero(np.asarray(weight)) if is_known else np.arange(rows)
        count, folds = int(folds), np.full(rows, -1)
        if groups is None:
            folds[kept] = _stratified(np.asarray(y)[kept], count)
        else:
            folds[kept] = _grouped(group_indices(groups, rows, kept), count)
    elif groups is not None:
        raise ValueError("groups is for a number of folds; these folds are already given.")
    if not hasattr(folds, "__iter__"):
        raise ValueError(
            f"folds is a {type(folds).__name__}; give a number, each row's fold, or (train, test) "
            "pairs such as splitter.split(x, y)."
        )
    folds = np.asarray(folds) if hasattr(folds, "shape") else list(folds)
    if len(folds) and not np.isscalar(folds[0]):
        _check_size(len(folds), rows)
        counts = np.array(
            [[_counts(part, rows) for part in (train, test)] for train, test in folds]
        )
        return counts[:, 0], counts[:, 1]
    ids = np.asarray(folds)
    if ids.shape != (rows,) or ids.dtype.kind not in "iu" or ids.min() < -1 or ids.max() < 0:
        raise ValueError(f"folds must hold one integer for each of the {rows} rows, from 0, or -1.")
    names = np.unique(ids[ids >= 0])
    _check_size(len(names), rows)
    return ids != names[:, None], ids == names[:, None]


def _check_size(count: int, rows: int) -> None:
    if count * rows > _MAX_CELLS:
        raise ValueError(
            f"{count:,} folds x {rows:,} rows is past the limit of {_MAX_CELLS:,}; use fewer folds."
        )


def _counts(part: Any, rows: int) -> np.ndarray:
    index = np.asarray(part)
    if index.dtype == bool and index.shape == (rows,):
        return index.astype(np.int32)
    if index.ndim != 1 or index.dtype.kind not in "iu" or ((index < 0) | (index >= rows)).any():
        raise ValueError(f"a fold's train and test parts must be row indices from 0 to {rows - 1}.")
    return np.bincount(index, minlength=rows).astype(np.int32)


def _check_count(count: int, available: int, what: str) -> None:
    if not 2 <= count <= available:
        raise ValueError(f"folds is {count}; give from 2 to the number of {what}, {available}.")


def _stratified(y: np.ndarray, count: int) -> np.ndarray:
    _check_count(count, len(y), "rows")
    ids = np.empty(len(y), np.int32)
    ids[np.lexsort((np.random.default_rng(0).random(len(y)), y))] = np.arange(len(y)) % count
    return ids


def group_indices(
    groups: ArrayLike | None, rows: int, kept: np.ndarray, name: str = "groups"
) -> np.ndarray:
    """The groups of the `kept` rows, numbered from 0."""
    groups = np.asarray(groups)
    if groups.shape != (rows,):
        raise ValueError(
            f"{name} has shape {groups.shape}; give one label for each of the {rows} rows."
        )
    try:
        labels, indices = np.unique(groups[kept], return_inverse=True)
    except TypeError:
        raise ValueError(f"{name} mixes types or has missing values; label every row.") from None
    if (labels != labels).any():
        raise ValueError(f"{name} has missing values; label every row.")
    return indices


def _grouped(members: np.ndarray, count: int) -> np.ndarray:
    """Each group, the largest first, joins the fold with the fewest rows."""
    sizes = np.bincount(members)
    _check_count(count, len(sizes), "groups")
    loads, ids = [(0, fold) for fold in range(count)], np.empty(len(sizes), np.int32)
    for group in np.argsort(-sizes, kind="stable"):
        load, ids[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), int(ids[group])))
    return ids[members]
