"""Minimising Laplace's approximation, and proving that the end is a minimum.

L-BFGS descends in whitened coordinates. The objective is even in a standard deviation, so its
gradient vanishes at zero whether or not that is the best value. A variance is therefore set to
zero only if that costs nothing, and stays there only if no larger one is better. In the other
directions the Hessian, from differences of exact gradients, must be positive definite.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jlogit._core.status import Status
from jlogit._solvers.quasi_newton import Search
from jlogit.regression._multilevel.laplace import Point, Problem

# Squared distances to the minimum, in standard errors: where L-BFGS stops, and what is accepted.
_AIM, _ACCEPTED = 1e-9, 1e-7
_STEPS_AT_ONCE = 40
# A standard deviation this far from zero, in the same units, is not tried at zero.
_CLEARLY_POSITIVE = 9
# The step of a difference of gradients, in standard errors.
_DIFFERENCE = 1e-4
# A change of the objective is rounding below this many nats, plus this share of it.
_NEGLIGIBLE, _RELATIVE = 1e-8, 1e-12
# Limits on the first estimate of a variance, and on a whitened curvature.
_LEAST_START, _LEAST_CURVATURE = 1e-10, 1e-6
# Standard deviations to try in place of zero: in search of a second minimum, and of a near one.
_FAR, _NEAR = (0.3, 1.0, 3.0), 0.1 * 0.3 ** np.arange(10)


class Solution(NamedTuple):
    """Where the search ended.

    Attributes:
        sizes, axes: The eigenvalues of the point's root, with exact zeros, and its eigenvectors.
        spread: A square root of the parameters' covariance; NaN short of a minimum.
    """

    point: Point
    sizes: np.ndarray
    axes: np.ndarray
    spread: np.ndarray
    status: Status
    num_steps: int


class _Whitened:
    """The objective along some directions from a point, for `Search`."""

    def __init__(self, origin: Point, directions: np.ndarray) -> None:
        self.last = self.near = origin
        self._origin, self._directions = origin.params, directions

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        if weights.any():
            params = self._origin + self._directions @ weights
            self.last = Point(self.near.problem, params, self.near)
        if self.last.value == math.inf:
            return math.inf, np.zeros_like(weights)
        return self.last.value, self.last.gradient @ self._directions

    def preconditioner(self) -> np.ndarray:
        return np.ones(self._directions.shape[1])


def minimise(problem: Problem, max_steps: int) -> Solution:
    point, steps = _start(problem), 0
    everywhere = np.eye(len(point.params))
    directions = _whitened(point, everywhere)
    while True:
        before = point.value
        point, taken = _descend(point, directions, min(_STEPS_AT_ONCE, max_steps - steps))
        steps += taken
        point, sizes, axes = _onto_boundary(point)
        better, status = _off_boundary(point, sizes, axes), None
        if better is None:
            directions = _whitened(point, _free_directions(problem, sizes, axes))
            curvatures, rotation = np.linalg.eigh(_hessian(point, directions))
            directions = directions @ rotation / np.sqrt(abs(curvatures) + _LEAST_CURVATURE**2)
            is_level = np.square(point.gradient @ directions).sum() <= _ACCEPTED
            if is_level and (curvatures > _LEAST_CURVATURE).all():
                return Solution(point, sizes, axes, directions, Status.CONVERGED, steps)
            if is_level:
                better = _best_along(point, directions[:, 0], _NEAR)
            if better is None and (is_level or not taken or point.value >= before):
                status = Status.STALLED
        status = Status.MAX_STEPS if steps >= max_steps else status
        if status is not None:
            return Solution(point, sizes, axes, everywhere * np.nan, status, steps)
        if better is not None:
            point, directions, steps = better, _whitened(better, everywhere), steps + 1


def _start(problem: Problem) -> Point:
    """One step of EM from unit variances. It finds their scale wherever the groups are large."""
    unit = np.eye(len(problem.z))
    point = Point(problem, problem.coordinates(unit))
    if point.value == math.inf:
        raise ValueError("the likelihood overflows; rescale offset or sample_weight.")
    counts = np.diff(problem.pattern.starts)
    variances, axes = _eigen(problem, unit - problem.root(point.gradient) / counts)
    root = axes * np.sqrt(np.maximum(variances, _LEAST_START)) @ axes.T
    moved = Point(problem, problem.coordinates(root), point)
    return moved if moved.value < point.value else point


def _eigen(problem: Problem, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and vectors of each term's block."""
    values, vectors = np.empty(len(matrix)), np.zeros_like(matrix)
    for block in problem.blocks:
        values[block], vectors[block, block] = np.linalg.eigh(matrix[block, block])
    return values, vectors


def _whitened(point: Point, directions: np.ndarray) -> np.ndarray:
    """Combinations of `directions` that are about one standard error long, and conjugate."""
    # The average information vanishes with a variance, while the curvature does not.
    floor = np.full(len(point.params), 1 / (1 + np.square(point.root).sum()))
    floor[: len(point.problem.x)] = 0
    metric = directions.T @ (point.average_information + np.diag(floor)) @ directions
    scale = 1 / np.sqrt(metric.diagonal())
    values, vectors = np.linalg.eigh(metric * np.outer(scale, scale))
    return directions * scale @ vectors / np.sqrt(np.maximum(values, np.finfo(float).eps))


def _descend(point: Point, directions: np.ndarray, max_steps: int) -> tuple[Point, int]:
    loss = _Whitened(point, directions)
    search = Search(loss, np.zeros(directions.shape[1]), l1=0.0, l2=0.0)
    while search.num_steps < max_steps and search.predicted_gain > _AIM and search.advance():
        loss.near = loss.last
    return loss.near, search.num_steps


def _rounding(point: Point) -> float:
    return _NEGLIGIBLE + _RELATIVE * abs(point.value)


def _with_root(point: Point, root: np.ndarray) -> Point:
    problem = point.problem
    return Point(problem, point.params + problem.coordinates(root - point.root), point)


def _onto_boundary(point: Point) -> tuple[Point, np.ndarray, np.ndarray]:
    """The point with a positive root, in which each eigenvalue is zero if that costs nothing."""
    signed, axes = _eigen(point.problem, point.root)
    sizes = abs(signed)
    if (signed < 0).any():
        point = _with_root(point, axes * sizes @ axes.T)
    information = point.average_information
    for j in np.argsort(sizes):
        removal = point.problem.coordinates(sizes[j] * np.outer(axes[:, j], axes[:, j]))
        if removal @ information @ removal > _CLEARLY_POSITIVE:
            continue
        fewer = np.where(np.arange(len(sizes)) == j, 0, sizes)
        trial = _with_root(point, axes * fewer @ axes.T)
        if trial.value <= point.value + _rounding(point):
            point, sizes = trial, fewer
    return point, sizes, axes


def _off_boundary(point: Point, sizes: np.ndarray, axes: np.ndarray) -> Point | None:
    """A lower point at which a variance that is zero here is not, if there is one."""
    problem = point.problem
    for block in problem.blocks:
        null = axes[:, block][:, sizes[block] == 0]
        if not null.size:
            continue
        # Just off the boundary, the gradient in the root is proportional to that in the variances.
        nudge = _DIFFERENCE / math.sqrt(problem.weight.sum())
        beside = _with_root(point, point.root + nudge * null @ null.T)
        slopes, vectors = np.linalg.eigh(null.T @ problem.root(beside.gradient) @ null)
        direction = problem.coordinates(np.outer(null @ vectors[:, 0], null @ vectors[:, 0]))
        lengths = [*_FAR, *_NEAR] if slopes[0] < 0 else _FAR
        if (better := _best_along(point, direction, lengths)) is not None:
            return better
    return None


def _best_along(point: Point, direction: np.ndarray, lengths: Iterable[float]) -> Point | None:
    trials = (Point(point.problem, point.params + length * direction, point) for length in lengths)
    best = min(trials, key=lambda trial: trial.value)
    return best if best.value < point.value - 2 * _rounding(point) else None


def _free_directions(problem: Problem, sizes: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """All but those within the root's null space, which by symmetry meet no other in a Hessian."""
    free = [axes @ matrix @ axes.T for matrix in problem.basis if (matrix @ sizes).any()]
    fixed = np.eye(len(problem.x) + len(problem.basis), len(problem.x))
    return np.column_stack([fixed, *map(problem.coordinates, free)])


def _hessian(point: Point, directions: np.ndarray) -> np.ndarray:
    changes = np.zeros(directions.shape[::-1])
    for change, direction in zip(changes, directions.T, strict=True):
        moved = Point(point.problem, point.params + _DIFFERENCE * direction, point)
        if moved.value < math.inf:
            change[:] = (moved.gradient - point.gradient) / _DIFFERENCE
    hessian = changes @ directions
    return (hessian + hessian.T) / 2
