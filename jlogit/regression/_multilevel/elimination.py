"""Factoring the precision of the group effects, ``I + A.T @ diag(w) @ A``.

Each row of ``A`` has one entry per *column* of the model: the intercept or a slope of some term,
in the place of that row's group. The effects of one column meet no other of that column, so they
are eliminated all at once. That fills in nothing along a *chain* of columns whose groups are each
nested in the next one's. The other columns, the *crossed* ones, are left as one dense matrix,
of which only the lower triangle is kept.

Takahashi's recurrences then give the entries of the inverse that the rows touch, at the same cost.
Arrays have the groups or rows on their last axis.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit.regression._multilevel.crossings import Crossings

MAX_CROSSED = 4_000


def _sums(index: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Sums by `index` along the last axis."""
    result = np.empty((*values.shape[:-1], size))
    for place in np.ndindex(values.shape[:-1]):
        result[place] = np.bincount(index, values[place], size)
    return result


def _parents(inner: np.ndarray, outer: np.ndarray) -> np.ndarray | None:
    """The `outer` group of each `inner` one, if each has only one."""
    parents = np.zeros(inner.max() + 1, np.intp)
    parents[inner] = outer
    return parents if np.array_equal(parents[inner], outer) else None


def longest_chain(groups: Sequence[np.ndarray], widths: Sequence[int]) -> list[int]:
    """The terms, each nested in the next, that together have the most effects."""
    sizes = [int(index.max()) + 1 for index in groups]
    chains: list[list[int]] = []

    def effects(chain: list[int]) -> int:
        return sum(sizes[term] * widths[term] for term in chain)

    for term in np.argsort(sizes, kind="stable").tolist():
        above = [c for c in chains if _parents(groups[term], groups[c[0]]) is not None]
        chains.append([term, *max(above, key=effects, default=[])])
    return max(chains, key=effects)


class _Stage(NamedTuple):
    """One column of the chain.

    Attributes:
        ancestors: For each later column, the effect of the group that holds each of these.
        parent, parent_link: Each group's and each link's counterpart in the next stage.
    """

    effects: slice
    ancestors: np.ndarray
    links: Crossings
    parent: np.ndarray
    parent_link: np.ndarray


class Pattern:
    """Where the precision and its factor have entries.

    Args:
        groups: Each column's group in each row, numbered from 0 without gaps.
        chained: The number of first columns that form the chain.

    Attributes:
        effects: Each column's effect in each row, as an index into one vector of all effects.
    """

    def __init__(self, groups: Sequence[np.ndarray], chained: int) -> None:
        sizes = [int(index.max()) + 1 for index in groups]
        self.starts = starts = np.cumsum([0, *sizes])
        self.effects, self.size = np.stack(groups) + starts[:-1, None], int(starts[-1])
        self.chained, self.first_crossed = chained, int(starts[chained])
        self.width = width = self.size - self.first_crossed
        self.crossed = self.effects[chained:] - self.first_crossed
        keys, links = np.unique((groups[0] * width + self.crossed).ravel(), return_inverse=True)
        self.row_links, self.stages = links.reshape(self.crossed.shape), list[_Stage]()
        for column in range(chained):
            rows = np.empty(sizes[column], np.intp)
            rows[groups[column]] = np.arange(len(groups[column]))
            ancestors, own = self.effects[column + 1 : chained, rows], Crossings(keys, width)
            parent = parent_link = np.zeros(0, np.intp)
            if len(ancestors):
                parent = groups[column + 1][rows]
                keys = parent[own.group] * width + own.crossed
                keys, parent_link = np.unique(keys, return_inverse=True)
            effects = slice(starts[column], starts[column + 1])
            self.stages.append(_Stage(effects, ancestors, own, parent, parent_link))

    def times(self, a: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """``A @ effects``, where `a` holds the entries of ``A``, ``(columns, rows)``."""
        return np.einsum("jn,jn->n", a, effects.take(self.effects))

    def transposed_times(self, a: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.effects.ravel(), (a * values).ravel(), self.size)


class _Pivots(NamedTuple):
    """A stage's diagonal, and its entries toward ancestors and crossed effects divided by that."""

    diagonal: np.ndarray
    upward: np.ndarray
    across: np.ndarray


class Factor:
    """The factored precision. Raises `LinAlgError` unless that is positive definite."""

    def __init__(self, pattern: Pattern, a: np.ndarray, weight: np.ndarray) -> None:
        self._pattern, self._pivots = pattern, list[_Pivots]()
        chained, width, first = pattern.chained, pattern.width, pattern.stages[0]
        weighted, size = a * weight, first.effects.stop
        # What the rows give each group of the current stage: among its chain's effects, and
        # between those and crossed effects.
        front = np.empty((chained, chained, size))
        for i, j in itertools.combinations_with_replacement(range(chained), 2):
            front[i, j] = front[j, i] = np.bincount(pattern.effects[0], weighted[i] * a[j], size)
        sides = (weighted[:chained, None] * a[chained:]).reshape(chained, -1)
        side = _sums(pattern.row_links.ravel(), sides, len(first.links.group))
        dense = np.eye(width)
        for j, i in itertools.combinations_with_replacement(range(len(pattern.crossed)), 2):
            places = pattern.crossed[i] * width + pattern.crossed[j]
            np.add.at(dense.reshape(-1), places, weighted[chained + i] * a[chained + j])

        for stage, following in itertools.zip_longest(pattern.stages, pattern.stages[1:]):
            diagonal, group = 1 + front[0, 0], stage.links.group
            if not (diagonal > 0).all():
                raise np.linalg.LinAlgError
            pivots = _Pivots(diagonal, front[0, 1:] / diagonal, side[0] / diagonal[group])
            self._pivots.append(pivots)
            if width:
                stage.links.subtract_gram(dense, side[0] / np.sqrt(diagonal)[group])
            if following is not None:
                front = front[1:, 1:] - front[1:, :1] * pivots.upward
                front = _sums(stage.parent, front, following.ancestors.shape[1])
                side = side[1:] - side[0] * pivots.upward[:, group]
                side = _sums(stage.parent_link, side, len(following.links.group))
        # LAPACK reads the transpose, in which this lower triangle is the upper one.
        self._upper = dense
        if width:
            self._upper, failed = scipy.linalg.lapack.dpotrf(dense.T, clean=0, overwrite_a=1)
            if failed:
                raise np.linalg.LinAlgError

    def log_determinant(self) -> float:
        chain = sum(np.log(pivots.diagonal).sum() for pivots in self._pivots)
        return float(chain + 2 * np.log(self._upper.diagonal()).sum())

    def solve(self, values: np.ndarray) -> np.ndarray:
        pattern, result = self._pattern, values.copy()
        crossed = result[pattern.first_crossed :]
        steps = list(zip(pattern.stages, self._pivots, strict=True))
        for (effects, ancestors, links, *_), pivots in steps:
            own = result[effects]
            np.subtract.at(result, ancestors.ravel(), (pivots.upward * own).ravel())
            crossed -= np.bincount(links.crossed, pivots.across * own[links.group], len(crossed))
        if pattern.width:
            crossed[:] = scipy.linalg.lapack.dpotrs(self._upper, crossed)[0]
        for (effects, ancestors, links, *_), pivots in reversed(steps):
            own = result[effects] / pivots.diagonal - (pivots.upward * result[ancestors]).sum(0)
            terms = pivots.across * crossed[links.crossed]
            result[effects] = own - np.bincount(links.group, terms, len(own))
        return result

    def row_covariances(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each pair of columns ``i <= j``, the inverse's entry at each row's two effects."""
        pattern, dense = self._pattern, self._upper
        if pattern.width:
            dense = scipy.linalg.lapack.dpotri(dense)[0].T
        front = side = np.zeros(0)
        for stage, pivots in reversed(list(zip(pattern.stages, self._pivots, strict=True))):
            (count, size), group = stage.ancestors.shape, stage.links.group
            above, beside = (
                np.empty((1 + count, 1 + count, size)),
                np.empty((1 + count, len(group))),
            )
            if count:
                above[1:, 1:], beside[1:] = front[..., stage.parent], side[:, stage.parent_link]
            front, side = above, beside
            side[0] = -(pivots.upward[:, group] * side[1:]).sum(0)
            if pattern.width:
                side[0] -= stage.links.times(pivots.across, dense)
            crossing = _sums(group, pivots.across * side, size)
            front[0, 1:] = front[1:, 0] = -(front[1:, 1:] * pivots.upward).sum(1) - crossing[1:]
            front[0, 0] = 1 / pivots.diagonal - (front[0, 1:] * pivots.upward).sum(0) - crossing[0]

        chained, crossed = pattern.chained, pattern.crossed
        for i, j in itertools.combinations_with_replacement(range(len(pattern.effects)), 2):
            if j < chained:
                yield i, j, front[i, j].take(pattern.effects[0])
            elif i < chained:
                yield i, j, side[i].take(pattern.row_links[j - chained])
            else:
                yield i, j, dense.take(crossed[j - chained] * pattern.width + crossed[i - chained])
