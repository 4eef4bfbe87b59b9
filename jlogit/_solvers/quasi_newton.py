"""L-BFGS with an elastic-net penalty, for a loss that is costly and has very many weights.

The loop runs on the host, so only the loss is compiled and each step can be reported. With L1 it
is OWL-QN (Andrew and Gao, 2007): a step stays in one orthant, and the curvature is that of the
free weights. `Search` takes the steps, and `minimise` stops them by the duality gap.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import scipy

from jlogit._core.status import Status

# A long memory saves up to half the steps. With many weights it is cut to this many numbers.
_LEAST_PAIRS, _MOST_PAIRS, _REMEMBERED = 16, 48, 1 << 27
# The Hessian's diagonal is renewed after this many steps, or once their number grows by one part.
_REFRESH = 4
_BACKTRACKS = 30
# Armijo's condition: a step must gain this share of what its slope predicts.
_ARMIJO = 1e-4
# The approximate Wolfe condition (Hager and Zhang, 2005). If the objective changes by less than
# this share of itself, the slope may instead rise by this multiple of its size.
_ROUNDING, _MOST_RISE = 1e-5, 1.8
# A failed step shrinks by a factor in this range, or by the last one if the loss overflowed.
_LEAST_FACTOR, _MOST_FACTOR, _OVERFLOW_FACTOR = 0.1, 0.5, 0.2
# A relative tolerance applies to an objective of at least this.
_LEAST_OBJECTIVE = 0.01
# The fewest steps over which an objective can be called flat.
LEAST_WINDOW = 10

# One strength for all weights, or one for each.
Penalty = float | np.ndarray


class SmoothLoss(Protocol):
    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, which is ``inf`` if it cannot be computed, and the gradient."""
        ...

    def preconditioner(self) -> np.ndarray:
        """A positive diagonal that stands for the penalised Hessian at the last evaluation."""
        ...


class Report(NamedTuple):
    """Where `minimise` stands. `gap` bounds the objective's distance from its minimum."""

    weights: np.ndarray
    objective: float
    gap: float
    status: Status
    num_steps: int


class Iterate(NamedTuple):
    """`gradient` includes the L2 penalty, and `objective` both."""

    weights: np.ndarray
    loss: float
    loss_gradient: np.ndarray
    gradient: np.ndarray
    objective: float


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # Unlike one long product, blocks keep float32 accurate.
    whole = len(a) // 1024 * 1024
    blocks = np.vecdot(a[:whole].reshape(-1, 1024), b[:whole].reshape(-1, 1024))
    return float(blocks.sum(dtype=np.float64)) + float(a[whole:] @ b[whole:])


def _soft_threshold(values: np.ndarray, amount: Penalty) -> np.ndarray:
    return values - values.clip(-amount, amount) if np.any(amount) else values


def pseudo_gradient(weights: np.ndarray, gradient: np.ndarray, l1: Penalty) -> np.ndarray:
    """The smallest subgradient of a function with that `gradient`, plus the L1 penalty."""
    return np.where(weights, gradient + l1 * np.sign(weights), _soft_threshold(gradient, l1))


class _Memory:
    """The last steps and changes of gradient, used in the compact form of Byrd et al. (1994).

    No product here is one that a BLAS would spread over threads, which would fight the device's.
    """

    def __init__(self, like: np.ndarray) -> None:
        self.room = int(np.clip(_REMEMBERED // (2 * len(like) or 1), _LEAST_PAIRS, _MOST_PAIRS))
        self.steps, self.changes = np.empty((2, self.room, len(like)), like.dtype)
        self.products = np.zeros((self.room, self.room))
        self.count = 0

    def add(self, step: np.ndarray, change: np.ndarray) -> None:
        if _dot(step, change) > 0:
            slot, self.count = self.count % self.room, self.count + 1
            self.steps[slot], self.changes[slot] = step, change
            self.products[: self.count, slot] = np.vecdot(self.steps[: self.count], change)

    def solve(self, gradient: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        """The inverse Hessian times `gradient`, starting from a multiple of a diagonal."""
        if not self.count:
            return inverse * gradient
        steps, changes = self.steps[: self.count], self.changes[: self.count]
        by_age = np.arange(self.count - len(steps), self.count) % self.room
        by_slot, triangle = np.argsort(by_age), self.products[np.ix_(by_age, by_age)]

        def combined(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.einsum("i,ij->j", factors[by_slot].astype(rows.dtype), rows)

        def solved(right: np.ndarray, *, transposed: bool) -> np.ndarray:
            return scipy.linalg.solve_triangular(
                triangle, right, trans=transposed, check_finite=False
            )

        first = solved(np.vecdot(steps, gradient)[by_age], transposed=False)
        newest = changes[by_age[-1]]
        result = gradient - combined(first, changes)
        result *= inverse
        result *= float(triangle[-1, -1]) / (_dot(newest * inverse, newest) or math.inf)
        missing = triangle.diagonal() * first - np.vecdot(changes, result)[by_age]
        second = solved(missing, transposed=True)
        return result + combined(second, steps)


class Search:
    """The descent of ``loss + l2/2 * w**2 + l1 * |w|``, a step at a time.

    Attributes:
        here: The lowest point so far.
        history: The objective at the start and after each step.
        predicted_gain: What the slope predicted for the last quasi-Newton step, at full length.
    """

    def __init__(self, loss: SmoothLoss, start: np.ndarray, *, l1: Penalty, l2: Penalty) -> None:
        self._loss, self._l1, self._l2, self._has_l1 = loss, l1, l2, bool(np.any(l1))
        self.here, self._memory = self._visit(start), _Memory(start)
        self.history, self.predicted_gain = [self.here.objective], math.inf
        self._next_refresh = 0

    @property
    def num_steps(self) -> int:
        return len(self.history) - 1

    def gain_over(self, steps: int) -> float:
        """How far the objective fell in that many last steps, or in all if there were fewer."""
        return self.history[max(self.num_steps - steps, 0)] - self.here.objective

    @np.errstate(over="ignore", invalid="ignore")
    def advance(self) -> bool:
        """Take a step, unless rounding leaves none that gains."""
        if self.num_steps == self._next_refresh:
            self._inverse = 1 / self._loss.preconditioner()
            self._next_refresh += max(self.num_steps // _REFRESH, _REFRESH)
        there = self._step()
        if there is None and self._memory.count:
            predicted_gain, self._memory.count = self.predicted_gain, 0
            there, self.predicted_gain = self._step(), predicted_gain
        if there is None:
            return False
        step, change = there.weights - self.here.weights, there.gradient - self.here.gradient
        self._memory.add(step, change * (step != 0) if self._has_l1 else change)
        self.history.append(there.objective)
        self.here = there
        return True

    @np.errstate(over="ignore", invalid="ignore")
    def _visit(self, weights: np.ndarray) -> Iterate:
        value, gradient = self._loss.evaluate(weights)
        ridge = self._l2 * weights
        penalty = _dot(ridge, weights) / 2
        if self._has_l1:
            penalty += _dot(self._l1 * np.sign(weights), weights)
        return Iterate(weights, value, gradient, gradient + ridge, value + penalty)

    def _step(self) -> Iterate | None:
        """A lower point along the quasi-Newton direction, by backtracking."""
        here, gradient, inverse, orthant = self.here, self.here.gradient, self._inverse, None
        if self._has_l1:
            gradient = pseudo_gradient(here.weights, gradient, self._l1)
            # Zero for a weight that stays at zero, and for one without L1, which may cross it.
            orthant = np.sign(np.where(here.weights, here.weights, -gradient) * (self._l1 > 0))
            inverse = inverse * ((orthant != 0) | (self._l1 == 0))
        descent = self._memory.solve(gradient, inverse)
        predicted = _dot(gradient, descent)
        self.predicted_gain = abs(predicted)
        if not predicted > 0:
            return None
        # Most losses are never negative, so a step should not promise more than the objective.
        length = min(1.0, 2 * here.objective / predicted) if here.objective > 0 else 1.0
        for _ in range(_BACKTRACKS):
            weights = here.weights - length * descent
            if orthant is not None:
                weights *= (weights * orthant > 0) | (self._l1 == 0)
            step = weights - here.weights
            slope = _dot(gradient, step)
            if not slope < 0:
                length *= _MOST_FACTOR
                continue
            there = self._visit(weights)
            gain = here.objective - there.objective
            if gain >= -_ARMIJO * slope:
                return there
            is_level = abs(gain) <= _ROUNDING * max(abs(here.objective), 1)
            if is_level and _dot(there.gradient - here.gradient, step) <= -_MOST_RISE * slope:
                return there
            # The minimum of the parabola through both points.
            factor = slope / (2 * (slope + gain)) if math.isfinite(gain) else _OVERFLOW_FACTOR
            length *= min(max(factor, _LEAST_FACTOR), _MOST_FACTOR)
        return None


class _DualBound:
    """A lower bound on the minimum, from a plane that lies under a convex, non-negative loss.

    Each tangent plane is one, and so is any average of them. The average is far tighter than the
    latest tangent, because the gradients' swings along directions of high curvature cancel in it.
    """

    def __init__(self, like: np.ndarray, l1: float, l2: float) -> None:
        self.l1, self.l2 = l1, l2
        self.height, self.slope, self.value = 0.0, np.zeros_like(like), 0.0

    def add(self, point: Iterate) -> None:
        height = point.loss - _dot(point.loss_gradient, point.weights)
        if not self.l2:
            # Scaled until the L1 term outweighs it, which averages it with the plane at zero.
            steepest = max(float(np.abs(point.loss_gradient).max(initial=0)), self.l1)
            self.value = max(self.value, height * self.l1 / steepest if steepest else height)
            return
        change = point.loss_gradient - self.slope
        active = change * (point.weights != 0) if self.l1 else change
        rise = self.l2 * (height - self.height) - _dot(_soft_threshold(self.slope, self.l1), change)
        share = min(max(rise / (_dot(active, active) or math.inf), 0.0), 1.0)
        self.height += share * (height - self.height)
        self.slope += share * change
        shrunk = _soft_threshold(self.slope, self.l1)
        self.value = max(self.value, self.height - _dot(shrunk, shrunk) / (2 * self.l2))


@np.errstate(over="ignore", invalid="ignore")
def minimise(
    loss: SmoothLoss,
    start: np.ndarray,
    *,
    l1: float,
    l2: float,
    is_convex: bool,
    tol: float,
    max_steps: int,
    should_stop: Callable[[Report], bool],
) -> Report:
    """Minimise a non-negative loss plus its penalty, to within `tol` times the minimum.

    That is proven by a lower bound where there is a useful one. Otherwise the last third of the
    steps must together have gained less than a quarter of it. `should_stop` sees each step.
    """
    search, bound = Search(loss, start, l1=l1, l2=l2), _DualBound(start, l1, l2)
    while True:
        here, steps = search.here, search.num_steps
        allowance = tol / (1 + tol) * max(here.objective, _LEAST_OBJECTIVE)
        if is_convex:
            bound.add(here)
        gap = max(here.objective - bound.value, 0.0)
        window = max(steps // 3, LEAST_WINDOW)
        is_flat = steps >= window and search.gain_over(window) <= allowance / 4
        status = Status.CONVERGED if gap <= allowance or is_flat else Status.MAX_STEPS
        report = Report(here.weights, here.objective, gap, status, steps)
        if (steps and should_stop(report)) or status == Status.CONVERGED or steps >= max_steps:
            return report
        if not search.advance():
            is_done = search.predicted_gain <= allowance
            return report._replace(status=Status.CONVERGED if is_done else Status.STALLED)
