"""L1 fits on the host that solve for a working set of columns, and check the others afterwards.

The sequential strong rule guesses the set from the fit before. One product with `x` then shows
whether any other column's gradient exceeds its penalty. If so, that column joins and the fit is
repeated, so a wrong guess costs only time.
"""

import dataclasses

import jax
import numpy as np

from jlogit._core import devices, dispatch
from jlogit._core.arrays import AnyArray
from jlogit._core.backend import HostArray
from jlogit._core.status import Status
from jlogit._solvers import corrector
from jlogit._solvers.loss import RowLoss
from jlogit.likelihoods import Bernoulli, Likelihood
from jlogit.regression._estimate import Task, on_raw_columns, solve_task
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit

# With fewer columns, a single fit gains nothing by leaving some out.
_LEAST_FEATURES = 256
# The set at most doubles at once, or grows by this many columns.
_LEAST_GROWTH = 64
# The corrector factors the Hessian of the columns in use. The working set has up to twice as many.
_MAX_USED = 2048
# The host holds up to three copies of a table, in float64.
_MAX_ENTRIES = 2**25
# The corrector's fit is the exact optimum for penalties within this share of those given, by the
# size in bytes of the floats in which results are returned.
_TOLERANCES = {4: 1e-6, 8: 1e-9}
# If rounding can shift scores by more, the general solver judges whether the fit is precise.
_HARMLESS_ROUNDING = 1e-3

# A fit, and the loss's gradient in its scores.
_Outcome = tuple[Fit, HostArray]


def _has_corrector(likelihood: Likelihood, solver: str) -> bool:
    return likelihood == Bernoulli() and solver != "cg"


def screens(task: Task, l1: AnyArray | None) -> bool:
    """Whether a single fit on the host uses a working set."""
    return l1 is not None and task.num_features >= _LEAST_FEATURES


def suits_host(task: Task, l2: AnyArray | None, l1: AnyArray | None, solver: str) -> bool:
    """Whether the corrector serves these penalties. It then outruns a compiled fit on a CPU."""
    x = task.rows.x
    if not isinstance(x, np.ndarray) or l1 is None or not dispatch.is_readable(l2, l1):
        return False
    # A lasso uses at most as many columns as there are rows.
    most_used = x.shape[1] if l2 is None or np.asarray(l2).any() else min(x.shape)
    is_served = _has_corrector(task.likelihood, solver) and bool((np.asarray(l1) > 0).all())
    return is_served and x.size <= _MAX_ENTRIES and most_used <= _MAX_USED and devices.is_cpu()


def solve_once(
    task: Task,
    l2: HostArray,
    l1: HostArray | None,
    init: Logistic | None,
    tol: HostArray | None,
    max_steps: HostArray,
    solver: str,
) -> Fit:
    """`solve_task`, with screening where that pays."""
    if not screens(task, l1):
        return solve_task(task, l2, l1, init, tol, max_steps, solver)
    if task.standardises:
        task, l2, l1 = on_raw_columns(task, l2, l1)
    return Screen(task, tol, max_steps, solver).solve(l2, l1, init)


class Screen:
    """A task on the host, with what its fits so far have shown about the columns."""

    def __init__(
        self, task: Task, tol: HostArray | None, max_steps: HostArray, solver: str
    ) -> None:
        self._task, self._tol, self._max_steps, self._solver = task, tol, int(max_steps), solver
        rows, is_bad = task.rows.cleaned_except_x(task.likelihood, task.origin.dtype)
        # Rows of weight zero may hold anything, and a fold has many.
        is_whole = rows.weight.all() or not rows.weight.any()
        kept = rows if is_whole else rows.per_row(lambda values: values[rows.weight != 0])
        self._x = np.asarray(kept.x, float)
        self._offset = 0.0 if kept.offset is None else kept.offset
        self._loss = RowLoss(kept.y, kept.weight, task.likelihood)
        self._working, self._is_outside = np.zeros(0, int), np.ones(task.num_features, bool)
        self._slopes = np.zeros(task.num_features)
        self._last: Fit | None = None
        self._columns = _Standardised(self._x, task.fit_intercept)
        self._rarer = self._loss.class_weights().min(initial=np.inf)
        # With valid rows of both classes and L1 on every column, an optimum exists.
        is_valid = not is_bad.any() and self._rarer > 0
        self._may_correct = is_valid and _has_corrector(task.likelihood, solver)
        default = _TOLERANCES[jax.dtypes.canonicalize_dtype(float).itemsize]
        # `tol` bounds a gain in nats, which a loose share of a large penalty would exceed.
        self._share = default if tol is None else min(float(tol), default)

    def solve(self, l2: HostArray, l1: HostArray, start: Logistic | None) -> Fit:
        """What `solve_task` gives. `num_steps` and its limit count the steps of all rounds.

        After the first call, `start` must be zero wherever the last fit was.
        """
        is_ordinary = (l1 > 0) & (l2 >= 0) & (l1 + l2 < np.inf)
        is_plain = bool(is_ordinary.all())
        l2, l1 = (np.full(len(self._slopes), values, float) for values in (l2, l1))
        if not is_plain:
            # The solver must see a bad penalty to report it.
            self._add((~is_ordinary & self._is_outside).nonzero()[0])
        if self._last is None:
            self._begin(start)
        self._admit(l1 if self._last is None else np.minimum(2 * l1 - self._last.l1, l1))
        steps = 0
        while True:
            given = l2, l1, start, steps
            self._last, residuals = (is_plain and self._corrected(*given)) or self._solved(*given)
            start, steps = self._last.model, int(self._last.num_steps)
            if int(self._last.status) == Status.INVALID_INPUT or len(self._working) == len(l1):
                return self._last
            self._measure(residuals)
            if not self._admit(l1):
                return self._last

    def mean_score(self, coef: HostArray) -> HostArray:
        """The mean of ``x @ coef`` over the rows, where few coefficients are not zero."""
        used = _used(coef)
        return (self._x[:, used] @ coef[used]).sum(0) / len(self._x)

    def _begin(self, start: Logistic | None) -> None:
        """Take the columns that `start` uses, and at least one."""
        used = np.zeros(1, int)
        if start is not None and start.coef.any():
            used = _used(start.coef)
            self._measure(self._residuals(start, used))
        self._add(used[self._is_outside[used]])

    def _measure(self, residuals: HostArray) -> None:
        """Find the size of the loss's gradient for each feature; infinite with a bad value."""
        if self._task.fit_intercept:
            # Their sum is zero but for the solver's error, which a column's mean would magnify.
            weight = self._loss.weight
            residuals = residuals - residuals.sum(-1, keepdims=True) / weight.sum() * weight
        slopes = np.abs(residuals @ self._x)
        self._slopes = np.fmin(slopes if slopes.ndim == 1 else slopes.max(0), np.inf)

    def _admit(self, limits: np.ndarray) -> bool:
        """Add the columns whose slopes most exceed `limits`, and say whether there were any."""
        found = ((self._slopes > limits) & self._is_outside).nonzero()[0]
        if len(found) > (most := max(len(self._working), _LEAST_GROWTH)):
            found = np.sort(found[np.argsort((limits - self._slopes)[found])[:most]])
        self._add(found)
        return len(found) > 0

    def _add(self, features: np.ndarray) -> None:
        if len(features):
            self._working = np.concatenate([self._working, features])
            self._is_outside[features] = False

    def _residuals(self, model: Logistic, features: np.ndarray) -> HostArray:
        likelihood = model.likelihood
        constants = likelihood.constants(model.intercept, model.thresholds)
        linear: HostArray = self._x[:, features] @ model.coef[features] + self._offset
        scores = likelihood.scores(linear + likelihood.lower(constants), constants)
        return likelihood.lower(self._loss.gradient(scores))

    def _solved(self, l2: HostArray, l1: HostArray, start: Logistic | None, steps: int) -> _Outcome:
        """The general solver's fit on the working set, after `steps` that were taken before."""
        task, kept = self._task, np.sort(self._working)
        rows = dataclasses.replace(task.rows, x=task.rows.x[:, kept])
        part = dataclasses.replace(task, rows=rows, origin=task.origin[kept])
        start = start and dataclasses.replace(start, coef=start.coef[kept])
        left = np.array(self._max_steps - steps)
        fit = solve_task(part, l2[kept], l1[kept], start, self._tol, left, self._solver)

        def spread(values: HostArray, fill: float) -> HostArray:
            whole = np.full((len(l1), *values.shape[1:]), fill, values.dtype)
            whole[kept] = values
            return whole

        coef = spread(fit.model.coef, np.nan if fit.status == Status.INVALID_INPUT else 0)
        model, flags = dataclasses.replace(fit.model, coef=coef), spread(fit.separating_features, 0)
        changes = {"model": model, "num_steps": steps + fit.num_steps, "l2": l2, "l1": l1}
        fit = dataclasses.replace(fit, separating_features=flags, **changes)
        return fit, self._residuals(model, kept)

    def _corrected(
        self, l2: HostArray, l1: HostArray, start: Logistic | None, steps: int
    ) -> _Outcome | None:
        """Likewise the corrector's, if it finds one that leaves no doubt about the status."""
        task, kept = self._task, self._working
        if not self._may_correct or len(kept) > 2 * _MAX_USED:
            return None
        (columns, centre, scale), first = self._columns.of(kept), int(task.fit_intercept)
        ridge, lasso, params = np.zeros((3, len(columns)))
        ridge[first:], lasso[first:] = l2[kept] / scale / scale, l1[kept] / scale
        if start is not None:
            own = start.coef[kept]
            params[first:], params[:first] = own * scale, start.intercept + own @ centre
        allowed = self._share * np.minimum(lasso, self._rarer)
        # The intercept has no penalty to take a share of.
        allowed[:first] = allowed[first:].min()
        given = ridge, lasso, params, allowed, self._max_steps - steps
        if (found := corrector.correct(columns, self._loss, self._offset, *given)) is None:
            return None

        coef: HostArray = np.zeros(len(l1))
        coef[kept] = own = found.params[first:] / scale
        if not max(task.resolution, 2**-52) * (np.abs(own) @ np.abs(centre)) < _HARMLESS_ROUNDING:
            return None
        intercept = first * found.params[0] - own @ centre
        model = Logistic(coef, intercept, likelihood=task.likelihood)
        arrays: dict[str, HostArray] = {
            "objective": found.value,
            "status": np.int32(Status.CONVERGED),
            "num_steps": np.int32(steps + found.num_steps),
            "separating_features": np.zeros(len(l1), bool),
            "empty_classes": np.zeros(2, bool),
        }
        fit = Fit(model, **arrays, l2=l2, l1=l1, fit_intercept=task.fit_intercept, firth=False)
        return fit, found.residuals


def _used(coef: HostArray) -> np.ndarray:
    """The features that have a coefficient other than zero."""
    return (coef if coef.ndim == 1 else coef.any(1)).nonzero()[0]


class _Standardised:
    """Some columns of `x` as rows, after the intercept's. Each is read and scaled only once."""

    def __init__(self, x: np.ndarray, fit_intercept: bool) -> None:
        self._x, self._first = x, int(fit_intercept)
        self._store = np.ones((self._first, len(x)))
        self._centre = self._scale = np.zeros(0)

    def of(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of `features`, which extend the last call's, with their centres and scales."""
        start, end = self._first + len(self._scale), self._first + len(features)
        if end > len(self._store):
            old, self._store = self._store, np.empty((2 * end, len(self._x)))
            self._store[:start] = old[:start]
        if len(added := self._store[start:end]):
            added[:] = self._x[:, features[len(self._scale) :]].T
            centre = added.sum(1) * (self._first / len(self._x))
            added -= centre[:, None]
            scale = np.abs(added).max(1)
            scale[scale == 0] = 1
            added /= scale[:, None]
            self._centre = np.concatenate([self._centre, centre])
            self._scale = np.concatenate([self._scale, scale])
        return self._store[:end], self._centre, self._scale
