"""L-BFGS with an elastic-net penalty, for a loss that is costly and has very many weights.

The loop runs on the host, so only the loss is compiled and each step can be reported. With L1, a
step stays in one orthant (Andrew and Gao, 2007) and the curvature is that of the free weights.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import solve_triangular

from jlogit._core.status import Status

# A long memory saves up to half the steps. With many weights it is cut to this many numbers.
_LEAST_PAIRS, _MOST_PAIRS, _REMEMBERED = 16, 48, 1 << 27
_HALVINGS = 30


class Loss(Protocol):
    """A smooth function that is never negative."""

    is_convex: bool

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, which is ``inf`` if it cannot be computed, and the gradient."""
        ...

    def stiffness(self) -> np.ndarray:
        """A positive diagonal that stands for the penalised Hessian at the last evaluation."""
        ...


class Solution(NamedTuple):
    weights: np.ndarray
    objective: float
    gap: float
    status: Status
    num_steps: int


class _Point(NamedTuple):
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


def _shrunk(values: np.ndarray, amount: float) -> np.ndarray:
    return values - values.clip(-amount, amount) if amount else values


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
            return solve_triangular(triangle, right, trans=transposed, check_finite=False)

        first = solved(np.vecdot(steps, gradient)[by_age], transposed=False)
        newest = changes[by_age[-1]]
        result = gradient - combined(first, changes)
        result *= inverse
        result *= float(triangle[-1, -1]) / (_dot(newest * inverse, newest) or math.inf)
        missing = triangle.diagonal() * first - np.vecdot(changes, result)[by_age]
        second = solved(missing, transposed=True)
        return result + combined(second, steps)


class _Floor:
    """A lower bound on the minimum, from a plane that lies under a convex loss.

    Each tangent plane is one, and so is any average of them. The average is far tighter than the
    latest tangent, because the gradients' swings along stiff directions cancel in it.
    """

    def __init__(self, like: np.ndarray, l1: float, l2: float) -> None:
        self.l1, self.l2 = l1, l2
        self.height, self.slope, self.value = 0.0, np.zeros_like(like), 0.0

    def add(self, point: _Point) -> None:
        height = point.loss - _dot(point.loss_gradient, point.weights)
        if not self.l2:
            # Scaled until the L1 term outweighs it, which averages it with the plane at zero.
            steepest = max(float(np.abs(point.loss_gradient).max(initial=0)), self.l1)
            self.value = max(self.value, height * self.l1 / steepest if steepest else height)
            return
        change = point.loss_gradient - self.slope
        felt = change * (point.weights != 0) if self.l1 else change
        rise = self.l2 * (height - self.height) - _dot(_shrunk(self.slope, self.l1), change)
        share = min(max(rise / (_dot(felt, felt) or math.inf), 0.0), 1.0)
        self.height += share * (height - self.height)
        self.slope += share * change
        excess = _shrunk(self.slope, self.l1)
        self.value = max(self.value, self.height - _dot(excess, excess) / (2 * self.l2))


@np.errstate(over="ignore", invalid="ignore")
def minimise(
    loss: Loss,
    start: np.ndarray,
    *,
    l1: float,
    l2: float,
    tol: float,
    max_steps: int,
    report: Callable[[Solution], bool],
) -> Solution:
    """Minimise ``loss + l2/2 |w|² + l1 |w|₁`` to within `tol` times the minimum, or `tol` / 100.

    That is proven by a lower bound where there is a useful one. Otherwise the last third of the
    steps must together have gained less than a quarter of it. `report` sees each step, and ends the
    search by returning true.
    """

    def visit(weights: np.ndarray) -> _Point:
        value, gradient = loss.evaluate(weights)
        penalty = l2 / 2 * _dot(weights, weights) + (l1 and l1 * _dot(np.sign(weights), weights))
        return _Point(weights, value, gradient, gradient + l2 * weights, value + penalty)

    here, memory, floor = visit(start), _Memory(start), _Floor(start, l1, l2)
    history, inverse = [here.objective], 1 / loss.stiffness()
    next_refresh = 4
    while True:
        steps, allowance = len(history) - 1, tol / (1 + tol) * max(here.objective, 0.01)
        if loss.is_convex:
            floor.add(here)
        gap = max(here.objective - floor.value, 0.0)
        window = max(steps // 3, 10)
        is_flat = steps >= window and history[-1 - window] - here.objective <= allowance / 4
        status = Status.CONVERGED if gap <= allowance or is_flat else Status.MAX_STEPS
        solution = Solution(here.weights, here.objective, gap, status, steps)
        if (steps and report(solution)) or status == Status.CONVERGED or steps >= max_steps:
            return solution
        if steps == next_refresh:
            inverse, next_refresh = 1 / loss.stiffness(), steps + max(steps // 4, 4)

        there, promise = _step(here, memory, inverse, l1, visit)
        if there is None and memory.count:
            memory.count = 0
            there, _ = _step(here, memory, inverse, l1, visit)
        if there is None:
            is_done = promise <= allowance
            return solution._replace(status=Status.CONVERGED if is_done else Status.STALLED)
        step, change = there.weights - here.weights, there.gradient - here.gradient
        memory.add(step, change * (step != 0) if l1 else change)
        history.append(there.objective)
        here = there


def _step(
    here: _Point,
    memory: _Memory,
    inverse: np.ndarray,
    l1: float,
    visit: Callable[[np.ndarray], _Point],
) -> tuple[_Point | None, float]:
    """A lower point, if one is found, and the gain that the slope promised for a whole step."""
    gradient, orthant = here.gradient, None
    if l1:
        signs = np.sign(here.weights)
        gradient = np.where(signs, gradient + l1 * signs, _shrunk(gradient, l1))
        orthant = np.where(signs, signs, -np.sign(gradient))
        inverse = inverse * np.abs(orthant)
    descent = memory.solve(gradient, inverse)
    promise = _dot(gradient, descent)
    if not promise > 0:
        return None, abs(promise)
    # The loss is not negative, so no sensible step promises more than the whole objective.
    length = min(1.0, 2 * here.objective / promise)
    for _ in range(_HALVINGS):
        weights = here.weights - length * descent
        if orthant is not None:
            weights *= weights * orthant > 0
        step = weights - here.weights
        slope = _dot(gradient, step)
        if not slope < 0:
            length /= 2
            continue
        there = visit(weights)
        gain = here.objective - there.objective
        if gain >= -1e-4 * slope:
            return there, promise
        # Where rounding hides the gain, a slope that is still downhill at the end shows it.
        is_level = abs(gain) <= 1e-5 * max(here.objective, 1)
        if is_level and _dot(there.gradient - here.gradient, step) <= -1.8 * slope:
            return there, promise
        length *= min(max(slope / (2 * (slope + gain)), 0.1), 0.5) if math.isfinite(gain) else 0.2
    return None, promise
