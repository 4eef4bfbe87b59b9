"""Minimising a penalised loss whose every evaluation is a pass over the data."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jlogit._core.backend import on_host
from jlogit._core.status import Status
from jlogit._solvers import separation
from jlogit._solvers.quasi_newton import LEAST_WINDOW, Search, pseudo_gradient
from jlogit.regression._batches.passes import Passes, Sums

# The scaled Hessian's eigenvalues below the first belong to redundant columns. A start that
# pushes one below the second could hide separation.
_FLAT, _FADED = 1e-13, 1e-9
# A float64 Hessian's eigenvalues are right to about this.
_ROUNDING = 1e-15
_HALVINGS = 40
# The last Newton step changes no score by more than this.
_SETTLED_CHANGE = 1e-3
# The share of a separating step that may go against a label or a penalty.
_SLACK = 1e-6
# The share of the objective that rounding may hide.
_NOISE = 1e-13
# A proximal Newton step is done once its subgradient has shrunk by this factor.
_FORCING, _MAX_INNER_STEPS = 1e-7, 5000


class Outcome(NamedTuple):
    """`escape` is the direction of separation, if there is one."""

    sums: Sums
    status: Status
    num_steps: int
    escape: np.ndarray | None = None


@dataclasses.dataclass
class Objective:
    """The loss plus ``l2/2 * params**2 + l1 * |params|``, to be minimised within `tol` nats."""

    passes: Passes
    l2: np.ndarray
    l1: np.ndarray
    tol: float

    def value(self, at: Sums) -> float:
        return at.loss + np.sum(self.l2 / 2 * at.params**2 + self.l1 * np.abs(at.params))

    def is_minor(self, gain: float, at: Sums) -> bool:
        return gain <= self.tol + _NOISE * abs(self.value(at))

    def diagonal(self, at: Sums) -> np.ndarray:
        """The penalised Hessian's, with 1 for a parameter that has no curvature."""
        diagonal = at.diagonal + self.l2
        return np.where(diagonal > 0, diagonal, 1)

    def subgradient(self, at: Sums) -> np.ndarray:
        return pseudo_gradient(at.params, at.gradient + self.l2 * at.params, self.l1)

    def is_stationary(self, at: Sums) -> bool:
        """Whether the gains of moving each parameter alone add up to little."""
        return self.is_minor(np.sum(self.subgradient(at) ** 2 / self.diagonal(at)) / 2, at)

    def prefers(self, warm: Sums, null: Sums) -> bool:
        """Whether `warm` is the better start. Far along a separating direction it is not."""
        scale = self.diagonal(null).ravel() ** -0.5

        def rank(at: Sums) -> int:
            if at.hessian is None:
                return 0
            hessian = at.hessian + np.diag((self.l2 + self.l1).ravel())
            return np.linalg.matrix_rank(scale[:, None] * hessian * scale, _FADED, hermitian=True)

        return self.value(warm) <= self.value(null) and rank(warm) >= rank(null)


def newton(objective: Objective, here: Sums, max_steps: int) -> Outcome:
    """Newton's method, with a pass for each step and each halving of one."""
    for count in range(1, max_steps + 1):
        value = objective.value(here)
        whole = step = _newton_step(objective, here)
        for _ in range(_HALVINGS):
            trial = objective.passes.evaluate(here.params + step, step)
            gain = value - objective.value(trial)
            # Large coefficients that cancel leave more rounding in the value than its size implies.
            if gain >= -_NOISE * abs(value) - objective.tol / 100:
                break
            step = step / 2
        else:
            return Outcome(here, Status.STALLED, count)
        here = trial
        if not objective.is_minor(gain, here) or step is not whole:
            continue
        if here.largest <= _SETTLED_CHANGE and objective.is_stationary(here):
            return Outcome(here, Status.CONVERGED, count)
        if _separates(objective, step, here):
            return Outcome(here, Status.SEPARATED, count, step)
    return Outcome(here, Status.MAX_STEPS, max_steps)


def _separates(objective: Objective, step: np.ndarray, after: Sums) -> bool:
    """The test of `separation.observe`. Standardising the step takes a pass, so it comes last."""
    if not separation.is_one_sided(after.largest, after.retreat, _SLACK):
        return False
    step = step * objective.passes.units
    with on_host():
        is_free = separation.is_free(step, objective.l2 + objective.l1 > 0, _SLACK)
    return bool(is_free) and after.retreat <= _SLACK * np.abs(step).max()


def _newton_step(objective: Objective, at: Sums) -> np.ndarray:
    """The step to the minimum of the quadratic model plus the L1 penalty (proximal Newton)."""
    assert at.hessian is not None
    scale = objective.diagonal(at).ravel() ** -0.5
    hessian = scale[:, None] * (at.hessian + np.diag(objective.l2.ravel())) * scale
    gradient = scale * (at.gradient + objective.l2 * at.params).ravel()
    if not objective.l1.any():
        values, vectors = np.linalg.eigh(hessian)
        values, slopes, largest = abs(values), gradient @ vectors, abs(values).max()
        # A flat direction with a real slope is not redundant, unless that slope is the data's own
        # rounding. Its curvature is known only roughly, so it takes several steps.
        is_steep = objective.passes.source.is_float64 & (slopes**2 > _FLAT * objective.tol)
        moves = (values > _FLAT * largest) | is_steep
        step = -vectors[:, moves] @ (slopes / values.clip(_ROUNDING * largest))[moves]
        return (scale * step).reshape(at.params.shape)
    start, l1 = at.params.ravel() / scale, objective.l1.ravel() * scale
    search = Search(_Quadratic(start, gradient, hessian), start, l1=l1, l2=0.0)

    def residual() -> float:
        return np.abs(pseudo_gradient(search.here.weights, search.here.gradient, l1)).max()

    enough = max(_FORCING * residual(), _NOISE * np.abs(start).max())
    while residual() > enough and search.num_steps < _MAX_INNER_STEPS and search.advance():
        pass
    return (scale * search.here.weights).reshape(at.params.shape) - at.params


class _Quadratic(NamedTuple):
    """A quadratic model around `centre`, whose Hessian has a diagonal of ones."""

    centre: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        step = weights - self.centre
        change = self.hessian @ step
        return float((self.gradient + change / 2) @ step), self.gradient + change

    def preconditioner(self) -> np.ndarray:
        return np.ones_like(self.centre)


def quasi_newton(objective: Objective, start: Sums, max_steps: int) -> Outcome:
    """L-BFGS, for problems too wide for a Hessian. Their penalty rules out separation."""
    loss = _PassLoss(objective, start)
    search = Search(loss, start.params.ravel(), l1=objective.l1.ravel(), l2=objective.l2.ravel())
    here = start
    while search.num_steps < max_steps:
        if not search.advance():
            status = Status.CONVERGED if objective.is_stationary(here) else Status.STALLED
            return Outcome(here, status, search.num_steps)
        here = loss.latest
        # Along correlated columns much can be left to gain where each derivative alone is small.
        if objective.is_minor(search.gain_over(LEAST_WINDOW), here) and objective.is_stationary(
            here
        ):
            return Outcome(here, Status.CONVERGED, search.num_steps)
    return Outcome(here, Status.MAX_STEPS, max_steps)


@dataclasses.dataclass
class _PassLoss:
    """The loss as a function of flat parameters. The latest pass is not repeated."""

    objective: Objective
    latest: Sums

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        params = weights.reshape(self.latest.params.shape)
        if not np.array_equal(params, self.latest.params):
            self.latest = self.objective.passes.evaluate(params)
        loss = self.latest.loss
        return loss if math.isfinite(loss) else math.inf, self.latest.gradient.ravel()

    def preconditioner(self) -> np.ndarray:
        return self.objective.diagonal(self.latest).ravel()
