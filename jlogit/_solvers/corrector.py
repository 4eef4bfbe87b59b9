"""The corrector of a predictor-corrector method for lasso paths: binary, logit link, in NumPy.

From a start near the optimum, plain Newton steps in the non-zero parameters reach it, and one
Hessian serves them all. The safeguards and diagnoses of `orthant` cost many times as much as these
steps. They are left out: a result counts only if it meets the optimality conditions, and the caller
gives any other problem to `orthant`.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from jlogit._core.backend import HostArray, cholesky
from jlogit._solvers.loss import RowLoss

_MAX_STEPS = 30
# A step that raises the objective by more than this share is redone with care, and then halved.
_ROUNDING = 1e-12
# A Hessian also covers the zeros whose gradient is above this share of the penalty.
_NEAR = 0.95
# It is renewed after a step that leaves more than this share of the optimality conditions' error.
_SLOW = 0.3
# The Hessian only guides the steps, so it is formed in float32 and damped by that rounding.
_DAMPING = 1e-6
# From this size SciPy's quicker factoring starts threads of its own, which compete with NumPy's.
_LEAST_THREADED = 128

PerColumn = Float[np.ndarray, " columns"]


class Optimum(NamedTuple):
    params: PerColumn
    value: float
    residuals: HostArray
    num_steps: int


def correct(
    columns: Float[np.ndarray, "columns rows"],
    loss: RowLoss,
    offset: HostArray,
    l2: PerColumn,
    l1: PerColumn,
    params: PerColumn,
    allowed: PerColumn,
    max_steps: int,
) -> Optimum | None:
    """The optimum near `params`, or None if the steps do not settle.

    Args:
        columns: Standardised, with that of the intercept.
        allowed: How far each parameter's least subgradient may be from zero.
    """
    y, weight, hessian, is_careful = loss.y, loss.weight, None, False
    last, last_value, last_error = params, np.inf, np.inf
    for count in range(min(max_steps, _MAX_STEPS) + 1):
        scores = params @ columns + offset
        # On a few hundred rows, the likelihood's general formulas would double a step's time.
        odds = np.exp(-np.abs(scores))
        losses = np.log1p(odds) + ((is_likely := scores > 0) - y) * scores
        value = weight @ losses + (sizes := np.abs(params)) @ (l1 + l2 / 2 * sizes)
        if value > last_value * (1 + _ROUNDING):
            params, hessian, is_careful = (last + params) / 2 if is_careful else last, None, True
            continue
        probs = np.maximum(odds, is_likely) / (1 + odds)
        residuals = weight * (probs - y)
        smooth = columns @ residuals + l2 * params
        is_zero = params == 0
        free = (~(is_zero & (np.abs(smooth) < l1))).nonzero()[0]
        orthant = np.sign(params - is_zero * smooth) * l1
        gradient = (smooth + orthant)[free]
        error = np.abs(gradient / allowed[free]).max(initial=0)
        if not error + value < np.inf:
            return None
        if error <= 1:
            return Optimum(params, value, residuals, count)

        is_slow = hessian is not None and hessian.has_factored(free) and error > _SLOW * last_error
        if hessian is None or is_slow or not hessian.covered[free].all():
            covered = ~is_zero | (np.abs(smooth) >= _NEAR * l1)
            hessian = _Hessian(columns, covered, weight * probs * (1 - probs), l2)
        last, last_value, last_error = params, value, error
        params = _stepped(hessian, params, free, gradient, orthant, is_careful)
    return None


def _stepped(
    hessian: "_Hessian",
    params: PerColumn,
    free: np.ndarray,
    gradient: np.ndarray,
    orthant: PerColumn,
    is_careful: bool,
) -> PerColumn:
    """A Newton step. What would change sign goes to zero, and the others' step is found again.

    Dropping all such parameters at once is quick, but only dropping them in turn must descend.
    """
    target, reached = np.zeros(len(params)), params[free]
    while len(free):
        moved = params[free] - hessian.solve(free, gradient)
        crosses = moved * orthant[free] < 0
        if not crosses.any():
            target[free] = moved
            break
        if is_careful:
            shares = np.where(crosses, np.fmax(reached / (reached - moved), 0), np.inf)
            crosses = shares == shares.min()
            reached = (reached + shares.min() * (moved - reached))[~crosses]
        dropped, free = free[crosses], free[~crosses]
        gradient = gradient[~crosses] - params[dropped] @ hessian.block(dropped, free)
    return target


class _Hessian:
    """That of the `covered` parameters, with the factor of the block that was last solved with."""

    def __init__(
        self, columns: np.ndarray, covered: np.ndarray, curvature: HostArray, l2: PerColumn
    ) -> None:
        weighted = columns[covered].astype(np.float32)
        weighted *= np.sqrt(curvature, dtype=np.float32)
        self._matrix = (weighted @ weighted.T).astype(np.float64)
        diagonal = self._matrix.ravel()[:: len(weighted) + 1]
        diagonal += _DAMPING * diagonal + l2[covered]
        self.covered, self._places, self._factored = covered, covered.cumsum() - 1, b""

    def block(self, rows: np.ndarray, columns: np.ndarray) -> HostArray:
        return self._matrix.take(self._places[rows], 0).take(self._places[columns], 1)

    def has_factored(self, free: np.ndarray) -> bool:
        return free.tobytes() == self._factored

    def solve(self, free: np.ndarray, values: np.ndarray) -> np.ndarray:
        if not self.has_factored(free):
            self._upper, self._factored = _factor(self.block(free, free)), free.tobytes()
        solve = scipy.linalg.blas.dtrsv
        return solve(self._upper, solve(self._upper, values, trans=1))


def _factor(matrix: HostArray) -> HostArray:
    """The upper Cholesky factor, by columns. That of an indefinite matrix gives useless steps."""
    if len(matrix) < _LEAST_THREADED:
        return scipy.linalg.lapack.dpotrf(matrix.T, lower=0, clean=0, overwrite_a=1)[0]
    return cholesky(matrix.T).T
