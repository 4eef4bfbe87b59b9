"""Minimising a penalised loss whose every evaluation is a pass over the data."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import optimize

from jlogit._core.status import Status
from jlogit.regression._batches.passes import Passes, Totals

# The scaled Hessian's eigenvalues below this belong to redundant columns.
_FLAT = 1e-13
_SETTLED_REACH = 1e-3
_SEPARATING_REACH = 0.02
_SLACK = 1e-6
# The share of the objective that rounding may hide.
_NOISE = 1e-13
# L-BFGS must have gained nothing over this many steps.
_QUIET_STEPS = 10

_Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclasses.dataclass
class Outcome:
    params: np.ndarray
    totals: Totals
    value: float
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

    def value(self, params: np.ndarray, totals: Totals) -> float:
        return totals.loss + np.sum(self.l2 / 2 * params**2 + self.l1 * np.abs(params))

    def is_minor(self, gain: float, value: float) -> bool:
        return gain <= self.tol + _NOISE * value

    def scale(self, totals: Totals) -> np.ndarray:
        """Units in which each parameter has curvature 1."""
        diagonal = totals.diagonal + self.l2
        return np.where(diagonal > 0, diagonal, 1) ** -0.5

    def slopes(self, params: np.ndarray, totals: Totals) -> np.ndarray:
        """The smallest subgradient."""
        smooth = totals.gradient + self.l2 * params
        at_zero = smooth - smooth.clip(-self.l1, self.l1)
        return np.where(params == 0, at_zero, smooth + self.l1 * np.sign(params))

    def urge(self, params: np.ndarray, totals: Totals) -> float:
        """The summed gains of moving each parameter alone; zero only at the optimum."""
        return np.sum((self.slopes(params, totals) * self.scale(totals)) ** 2) / 2

    def prefers(self, warm: tuple[np.ndarray, Totals], null: tuple[np.ndarray, Totals]) -> bool:
        """Whether `warm` is the better start. Far along a separating direction it is not."""
        scale = self.scale(null[1]).ravel()

        def rank(totals: Totals) -> int:
            if totals.hessian is None:
                return 0
            hessian = totals.hessian + np.diag((self.l2 + self.l1).ravel())
            return np.linalg.matrix_rank(scale[:, None] * hessian * scale, 1e-9, hermitian=True)

        return self.value(*warm) <= self.value(*null) and rank(warm[1]) >= rank(null[1])


def newton(objective: Objective, params: np.ndarray, totals: Totals, max_steps: int) -> Outcome:
    """Newton's method, with a pass for each step and each halving of one."""
    value = objective.value(params, totals)
    for count in range(1, max_steps + 1):
        whole = step = _newton_step(objective, params, totals)
        for _ in range(40):
            trial = objective.passes.evaluate(params + step, step, full=True)
            gain = value - objective.value(params + step, trial)
            if gain >= -_NOISE * value:
                break
            step = step / 2
        else:
            return Outcome(params, totals, value, Status.STALLED, count)
        params, totals, value = params + step, trial, value - gain
        if not objective.is_minor(gain, value) or step is not whole:
            continue
        is_level = objective.is_minor(objective.urge(params, totals), value)
        if totals.reach <= _SETTLED_REACH and is_level:
            return Outcome(params, totals, value, Status.CONVERGED, count)
        if _separates(objective, step, totals):
            return Outcome(params, totals, value, Status.SEPARATED, count, step)
    return Outcome(params, totals, value, Status.MAX_STEPS, max_steps)


def _separates(objective: Objective, step: np.ndarray, totals: Totals) -> bool:
    """Whether a step is long, hurts no row and costs no penalty, and so could go on for ever."""
    if totals.reach <= _SEPARATING_REACH or totals.retreat > _SLACK * totals.reach:
        return False
    # A lone outlier also outruns every other row, but it needs only a tiny move of the parameters.
    moves = np.abs(step) * objective.passes.units
    penalised = moves[(objective.l2 > 0) | (objective.l1 > 0)].max(initial=0)
    return max(totals.retreat, penalised) <= _SLACK * moves.max()


def _newton_step(objective: Objective, params: np.ndarray, totals: Totals) -> np.ndarray:
    assert totals.hessian is not None
    scale = objective.scale(totals).ravel()
    hessian = scale[:, None] * (totals.hessian + np.diag(objective.l2.ravel())) * scale
    gradient = scale * (totals.gradient + objective.l2 * params).ravel()
    if not objective.l1.any():
        step = -np.linalg.pinv(hessian, _FLAT, hermitian=True) @ gradient
        return (scale * step).reshape(params.shape)
    start = params.ravel() / scale

    def model(point: np.ndarray) -> tuple[float, np.ndarray]:
        bend = hessian @ (point - start)
        return float((gradient + bend / 2) @ (point - start)), gradient + bend

    end, _ = _lasso(model, start, objective.l1.ravel() * scale, 5000, lambda: False)
    return (scale * end).reshape(params.shape) - params


def quasi_newton(
    objective: Objective, params: np.ndarray, totals: Totals, max_steps: int
) -> Outcome:
    """L-BFGS, for problems too wide for a Hessian. Their penalty rules out separation."""
    scale, still = objective.scale(totals), np.zeros_like(params)
    latest, values = (params, totals), [objective.value(params, totals)]

    def smooth(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        here = scale * point.reshape(scale.shape)
        latest = here, objective.passes.evaluate(here, still, full=False)
        value = latest[1].loss + np.sum(objective.l2 / 2 * here**2)
        return value, (scale * (latest[1].gradient + objective.l2 * here)).ravel()

    def is_level() -> bool:
        return objective.is_minor(objective.urge(*latest), values[-1])

    def is_done() -> bool:
        # Along correlated columns much can be left to gain where each slope alone is small.
        values.append(objective.value(*latest))
        gain = values[-_QUIET_STEPS - 1 :][0] - values[-1]
        return objective.is_minor(gain, values[-1]) and is_level()

    start, l1 = (params / scale).ravel(), (objective.l1 * scale).ravel()
    _, count = _lasso(smooth, start, l1, max_steps, is_done)
    if count >= max_steps:
        status = Status.CONVERGED if is_done() else Status.MAX_STEPS
    else:
        status = Status.CONVERGED if is_level() else Status.STALLED
    return Outcome(*latest, objective.value(*latest), status, count)


def _lasso(
    smooth: _Smooth, start: np.ndarray, l1: np.ndarray, max_steps: int, is_done: Callable[[], bool]
) -> tuple[np.ndarray, int]:
    """Minimise ``smooth + l1 * |point|``, and count the steps.

    A penalised entry is the difference of two that are bounded below by zero, where they can rest.
    """
    size, split = len(start), np.flatnonzero(l1)

    def joined(parts: np.ndarray) -> np.ndarray:
        point = parts[:size].copy()
        point[split] -= parts[size:]
        return point

    def whole(parts: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = smooth(joined(parts))
        penalty = l1 @ parts[:size] + l1[split] @ parts[size:]
        return float(value + penalty), np.concatenate([l1 + gradient, (l1 - gradient)[split]])

    def stop_if_done(_: np.ndarray) -> None:
        if is_done():
            raise StopIteration

    lower = np.concatenate([np.where(l1 > 0, 0, -np.inf), np.zeros(len(split))])
    result = optimize.minimize(
        whole,
        np.maximum(np.concatenate([start, -start[split]]), lower),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(lower, np.inf),  # pyright: ignore[reportArgumentType]
        callback=stop_if_done,
        options={"maxiter": max_steps, "maxfun": 10 * max_steps + 20, "ftol": 0, "gtol": 1e-12},
    )
    return joined(result.x), result.nit
