"""`fit`: argument checks before the traced estimate, and errors or warnings after it."""

import dataclasses
import math

import jax
import numpy as np

from jlogit import _data, likelihoods, links
from jlogit._core import checks, status
from jlogit._core.arrays import AnyArray, ArrayLike, float_dtype, is_traced, resolution
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike, is_sparse
from jlogit._matrix.sparse import MAX_COLUMNS, NARROW
from jlogit.likelihoods import Likelihood
from jlogit.regression import _firth, _routes, _screening
from jlogit.regression._estimate import Task, estimate
from jlogit.regression._model import Logistic, check_model_values, checked_start
from jlogit.regression._result import Fit, advice

_SOLVERS = ("auto", "newton", "cg")
# A solver holds some twenty arrays of this size: over 40 GB in float32.
_MAX_COEFFICIENTS = 2**29
_MAX_SCORES = 2**32
MAX_STEPS = 500
MAX_HESSIAN_PARAMS = 20_000


def fit(
    x: MatrixLike,
    y: ArrayLike,
    *,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
    standardise: bool = False,
    init: Logistic | None = None,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
    backend: str = "auto",
) -> Fit:
    """Fit a binary, softmax or ordinal model, or one with your own likelihood.

    Minimises ``sum_i sample_weight_i * nll_i + l2/2 * |coef|^2 + l1 * |coef|_1``; the intercept
    is not penalised. Columns need no scaling. The call works under `jit` and `vmap`, and the
    result can be differentiated with respect to the data and the penalties.

    Args:
        x: Shape ``(rows, features)``: dense, a frame, SciPy sparse, BCOO or from `as_sparse`.
            Float64 or integer host data is fitted to float64's accuracy.
        y: For a binary model bool, 0/1, -1/+1 or proportions; else class indices.
        likelihood: One from `jlogit.likelihoods`, in place of `num_classes` and `link`. Static.
        num_classes: The number of softmax classes. None means binary. Static.
        l2: One over the variance of a Gaussian prior, or 1/C in scikit-learn. One number, or one
            per feature.
        l1: One over the scale of a Laplace prior, likewise. It makes coefficients exactly zero.
            Whether it is None is static.
        link: For binary models. Static.
        sample_weight: Non-negative; 2 counts a row twice, and 0 ignores it whatever it holds.
        offset: Added to the scores: shape ``(rows,)``, or ``(rows, classes)`` for softmax.
        fit_intercept: If false, the intercept is zero, as it always is beside thresholds. Static.
        firth: Add Firth's penalty, minus half the log-determinant of the Fisher information,
            which keeps a binary estimate finite on separated data. Static.
        standardise: Penalise the coefficients of the columns scaled to a weighted standard
            deviation of 1. The model is still that of the columns as given. Static.
        init: A model to start from. It is passed over if predicting the class frequencies is
            better, or if it is so confident that it could hide separation.
        solver: "newton" factors the Hessian, "cg" never forms it, "auto" chooses by shape.
        tol: Stop after a step that gains less than this many nats, per unit of mean weight, and
            changes no score by more than this, relative to one plus its size.
        max_steps: The limit on Newton steps; 500 by default.
        backend: "numpy" runs the solver on the host in float64, and "jax" compiles it. "auto"
            keeps a small host table on the host, so that its first fit compiles nothing.

    Raises:
        ValueError: For a bad shape or value. Under a trace a bad value gives a NaN model and
            `Status.INVALID_INPUT`.

    Warns:
        ConvergenceWarning: With the cause, if the fit did not converge. Under a trace, read
            ``converged`` or ``status``.

    Examples:
        >>> result = fit([[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0])
        >>> bool(result.converged), round(float(result.model.coef[0]), 4)
        (True, 2.1972)
    """
    likelihood = likelihoods.resolve(likelihood, link, num_classes)
    task = make_task(likelihood, x, y, sample_weight, offset, fit_intercept, firth, standardise)
    l2 = checks.per_feature("l2", l2, task.num_features)
    l1 = None if l1 is None else checks.per_feature("l1", l1, task.num_features)
    if init is not None:
        init = checked_start("init", init, task.num_features, likelihood)
        frames.agreed(init.feature_names, x, "init")
    result = attempt(task, l2, l1, init, solver, tol, max_steps, backend)
    result = frames.attached(_routes.released(result, task), frames.names(x))
    if status.has_failed(result):
        if int(result.status) == Status.INVALID_INPUT and not is_traced(result):
            raise_cause(task, l2, l1, init)
        status.warn(advice(result, takes_firth=not _obstacle_to_firth(task, l1)))
    return result


def attempt(
    task: Task,
    l2: AnyArray,
    l1: AnyArray | None,
    init: Logistic | None,
    solver: str,
    tol: ArrayLike | None,
    max_steps: ArrayLike | None,
    backend: str,
) -> Fit:
    """The fit in the arrays of the back end that made it. A failure shows in its status alone."""
    if task.firth and (obstacle := _obstacle_to_firth(task, l1)):
        raise ValueError(obstacle)
    if init is not None:
        # A start need not be exact.
        init = dataclasses.replace(init, needs_float64=False)
    args = l2, l1, init, *solver_options(task, solver, tol, max_steps)
    given = task.rows.x, (task, args), task.likelihood, backend
    is_quicker = _screening.screens(task, l1) and _screening.suits_host(task, l2, l1, args[-1])
    if _routes.stays_on_host(
        *given, has_l1=l1 is not None, firth=task.firth, is_quicker=is_quicker
    ):
        return _routes.judged(_routes.on_host(_screening.solve_once, task, *args), task)
    return _routes.judged(_routes.compiled(estimate, task, *args, least_l2=l2), task)


def make_task(
    likelihood: Likelihood,
    x: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    fit_intercept: bool,
    firth: bool = False,
    standardise: bool = False,
) -> Task:
    """The task with its rows as they were read, and an origin of zeros in the result's dtype."""
    # A fit that is too large is refused before a sparse matrix is converted.
    x = x if is_sparse(x) else _data.table(x)
    if len(x.shape) == 2:
        _check_size(x, math.prod(likelihood.score_shape))
    rows = _data.read(likelihood, x, y, sample_weight, offset, converts=False)
    fit_intercept = bool(fit_intercept) or likelihood.has_thresholds
    if x.shape[0] == 0 or (x.shape[1] == 0 and not fit_intercept):
        raise ValueError(f"x has shape {x.shape}, so there is nothing to fit.")
    origin = np.zeros(x.shape[1], float_dtype(rows.x))
    options = fit_intercept, bool(firth), resolution(rows.x), bool(standardise)
    return Task(rows, origin, likelihood, *options)


def _check_size(x: MatrixLike, classes: int) -> None:
    shape = x.shape
    # Where the limit on a sparse matrix's width is the tighter one, its conversion names that.
    binds = not is_sparse(x) or MAX_COLUMNS * classes > _MAX_COEFFICIENTS
    if binds and shape[1] * classes > _MAX_COEFFICIENTS:
        counted = f"{shape[1]:,} features" + (f" x {classes:,} classes" if classes > 1 else "")
        remedy = ", or merge rare classes" if classes > 1 else ""
        raise ValueError(
            f"{counted} are past the limit of {_MAX_COEFFICIENTS:,} coefficients; drop the empty "
            f"or rare columns, or hash them into fewer{remedy}."
        )
    if shape[0] * classes > _MAX_SCORES * jax.device_count():
        raise ValueError(
            f"{shape[0]:,} rows x {classes:,} classes are past the limit of {_MAX_SCORES:,} scores "
            "per device; check num_classes, or use jlogit.fit_batches."
        )


def _obstacle_to_firth(task: Task, l1: AnyArray | None) -> str | None:
    if not isinstance(task.likelihood, likelihoods.Bernoulli) or l1 is not None:
        return (
            f"firth=True is for binary models without l1, and this is {task.likelihood}"
            f"{' with l1' * (l1 is not None)}; leave it out. A positive l1 or l2 also keeps the "
            "estimate finite."
        )
    if task.num_features > _firth.MAX_PARAMS:
        return (
            f"firth=True on {task.num_features:,} features is past the limit of "
            f"{_firth.MAX_PARAMS:,}; use l2 instead."
        )
    return None


def solver_options(
    task: Task, solver: str, tol: ArrayLike | None, max_steps: ArrayLike | None
) -> tuple[AnyArray | None, AnyArray, str]:
    checks.choice("solver", solver, _SOLVERS)
    x, likelihood = task.rows.x, task.likelihood
    size = (task.num_features + task.fit_intercept) * math.prod(likelihood.coef_shape)
    if solver == "newton" and (size := size + likelihood.num_shared) > MAX_HESSIAN_PARAMS:
        raise ValueError(
            f"solver='newton' would form a Hessian of {size:,} parameters, past the limit of "
            f"{MAX_HESSIAN_PARAMS:,}; use solver='cg' or 'auto'."
        )
    if solver == "newton" and is_sparse(x) and x.shape[1] > NARROW:
        # A wide sparse matrix has no Hessian to factor, and both solvers reach the same optimum.
        solver = "cg"
    return *checks.stopping(tol, max_steps, MAX_STEPS), solver


def raise_cause(
    task: Task, l2: AnyArray | None, l1: AnyArray | None, init: Logistic | None
) -> None:
    """Find the value behind `Status.INVALID_INPUT`. Searching only then keeps good calls fast."""
    dtype = task.origin.dtype
    if _routes.is_wide(task):
        task.rows.raise_cause(task.likelihood, np.dtype(np.float64))
    task.rows.raise_cause(task.likelihood, dtype)
    checks.non_negative("l2", l2, dtype)
    checks.non_negative("l1", l1, dtype)
    if init is not None:
        check_model_values("init", init, dtype)
    if (cause := missing_classes(task)) is not None:
        raise ValueError(cause)
    raise ValueError(f"the gradient overflows {dtype}; rescale x, offset or sample_weight.")


def missing_classes(task: Task) -> str | None:
    """Why a concrete task has too few classes to be fitted, if it has."""
    labels, weight = np.asarray(task.rows.y), task.rows.weight
    seen = np.unique(labels if weight is None else labels[np.asarray(weight) > 0])
    where = "" if weight is None else " among the rows of positive weight"
    return too_few_classes(task.likelihood, seen, task.fit_intercept, where)


def too_few_classes(
    likelihood: Likelihood, seen: np.ndarray, fit_intercept: bool, where: str = ""
) -> str | None:
    """Why the distinct labels `seen` are too few, if they are."""
    if len(seen) == 0:
        return "every sample_weight is zero, so there is nothing to fit."
    if len(seen) >= likelihood.fewest_classes(fit_intercept) or 0 < seen[0] < 1:
        return None
    if likelihood.has_thresholds:
        empty = np.setdiff1d(np.arange(likelihood.num_classes), seen).tolist()
        return (
            f"y has no rows of level {', '.join(map(str, empty[:12]))}{where}, so the thresholds "
            "around such a level have no estimate. Number only the levels that have rows, as "
            "np.unique(y, return_inverse=True) does, and lower num_classes to match."
        )
    return (
        f"y holds only one class, {seen[0]}{where}; a fit with an intercept needs at least two. "
        "For differences within matched pairs, pass fit_intercept=False."
    )
