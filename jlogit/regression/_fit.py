"""`fit`: argument checks before the traced estimate, and errors or warnings after it."""

import warnings

import jax
import numpy as np

from jlogit import _labels, links
from jlogit._core.arrays import AnyArray, ArrayLike, float_dtype, is_traced
from jlogit._core.status import ConvergenceWarning, Status
from jlogit._matrix import Matrix, MatrixLike, Sparse, as_sparse, is_sparse, placed
from jlogit.regression import _firth, _inputs
from jlogit.regression._estimate import Task, estimate
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit, advice

_SOLVERS = ("auto", "newton", "cg")
# A solver holds some twenty arrays of this size: over 40 GB in float32.
_MAX_COEFFICIENTS = 2**29
_MAX_SCORES = 2**32
_MAX_STEPS = 500
MAX_HESSIAN_PARAMS = 20_000


def fit(
    x: MatrixLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
    init: Logistic | None = None,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
) -> Fit:
    """Fit a binary or softmax model.

    Minimises ``sum_i sample_weight_i * nll_i + l2/2 * |coef|^2 + l1 * |coef|_1``; the intercept
    is not penalised. Columns need no scaling. The call works under `jit` and `vmap`, and the
    result can be differentiated with respect to the data and the penalties.

    Args:
        x: Shape ``(rows, features)``: dense, SciPy sparse, BCOO or from `as_sparse`. Its dtype
            sets the precision.
        y: For a binary model bool, 0/1, -1/+1 or proportions; else class indices.
        num_classes: The number of softmax classes. None means binary. Static.
        l2: One over the variance of a Gaussian prior, or 1/C in scikit-learn. One number, or one
            per feature.
        l1: One over the scale of a Laplace prior, likewise. It makes coefficients exactly zero.
            Whether it is None is static.
        link: For binary models. Static.
        sample_weight: Non-negative; a weight of 2 counts a row twice.
        offset: Added to the scores: shape ``(rows,)``, or ``(rows, classes)`` for softmax.
        fit_intercept: If false, the intercept is zero. Static.
        firth: Add Firth's penalty, minus half the log-determinant of the Fisher information,
            which keeps a binary estimate finite on separated data. Static.
        init: A model to start from. It is passed over if predicting the class frequencies is
            better, or if it is so confident that it could hide separation.
        solver: "newton" factors the Hessian, "cg" never forms it, "auto" chooses by shape.
        tol: Stop after a step that gains less than this many nats, per unit of mean weight, and
            changes no score by more than this, relative to one plus its size.
        max_steps: The limit on Newton steps; 500 by default.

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
    x = checked_matrix(x, num_classes)
    task = make_task(x, y, num_classes, link, sample_weight, offset, fit_intercept, firth)
    l2 = _inputs.penalty("l2", l2, x.shape[1])
    l1 = None if l1 is None else _inputs.penalty("l1", l1, x.shape[1])
    if firth:
        _check_firth(task, l1)
    if init is not None:
        init = _inputs.init(init, x.shape[1], task.num_classes)
    result = estimate(task, l2, l1, init, *solver_options(task, solver, tol, max_steps))

    if not is_traced(result.status):
        status = int(result.status)
        if status == Status.INVALID_INPUT and not is_traced(result):
            raise_cause(x, task, l2, l1, init)
        if status != Status.CONVERGED:
            takes_firth = num_classes is None and l1 is None and x.shape[1] <= _firth.MAX_PARAMS
            warnings.warn(advice(result, takes_firth=takes_firth), ConvergenceWarning, stacklevel=2)
    return result


def checked_matrix(x: MatrixLike, num_classes: int | None) -> Matrix:
    """`x` as a matrix of rows. A fit that is too large is refused before `x` is converted."""
    x = x if is_sparse(x) else _inputs.table(x)
    if len(x.shape) == 2:
        _check_size(x.shape, _labels.checked_num_classes(num_classes) or 1)
    return as_sparse(x) if is_sparse(x) else x


def make_task(
    x: Matrix,
    y: ArrayLike,
    num_classes: int | None,
    link: links.Link,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    fit_intercept: bool,
    firth: bool = False,
) -> Task:
    rows = x.shape[:1]
    if rows == (0,) or (x.shape[1] == 0 and not fit_intercept):
        raise ValueError(f"x has shape {x.shape}, so there is nothing to fit.")
    num_classes = _labels.checked_num_classes(num_classes)
    y, weight = _inputs.labels(y, rows), _inputs.weights(sample_weight, rows)
    offset, link = _inputs.offsets(offset, rows, num_classes), _inputs.link(link, num_classes)
    is_known = isinstance(x, np.ndarray) and weight is not None and not is_traced(weight)
    counted = np.asarray(weight) > 0 if is_known else None
    moved, origin = placed(x, float_dtype(x), centre=fit_intercept, counted=counted)
    return Task(
        moved, origin, y, weight, offset, num_classes, link, bool(fit_intercept), bool(firth)
    )


def _check_size(shape: tuple[int, ...], classes: int) -> None:
    if shape[1] * classes > _MAX_COEFFICIENTS:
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


def _check_firth(task: Task, l1: AnyArray | None) -> None:
    if task.num_classes is not None or l1 is not None:
        raise ValueError(
            "firth=True is for binary models without l1; leave it out. A positive l1 or l2 also "
            "keeps the estimate finite."
        )
    if task.x.shape[1] > _firth.MAX_PARAMS:
        raise ValueError(
            f"firth=True on {task.x.shape[1]:,} features is past the limit of "
            f"{_firth.MAX_PARAMS:,}; use l2 instead."
        )


def solver_options(
    task: Task, solver: str, tol: float | None, max_steps: int | None
) -> tuple[AnyArray | None, AnyArray, str]:
    if solver not in _SOLVERS:
        raise ValueError(f"solver is {solver!r}; choose one of {', '.join(map(repr, _SOLVERS))}.")
    size = (task.x.shape[1] + task.fit_intercept) * (task.num_classes or 1)
    if solver == "newton" and size > MAX_HESSIAN_PARAMS:
        raise ValueError(
            f"solver='newton' would form a Hessian of {size:,} parameters, past the limit of "
            f"{MAX_HESSIAN_PARAMS:,}; use solver='cg' or 'auto'."
        )
    if solver == "newton" and isinstance(task.x, Sparse) and task.x.entries is None:
        # A wide sparse matrix has no Hessian to factor, and both solvers reach the same optimum.
        solver = "cg"
    return *_inputs.stopping(tol, max_steps, _MAX_STEPS), solver


def raise_cause(
    x: Matrix, task: Task, l2: AnyArray | None, l1: AnyArray | None, init: Logistic | None
) -> None:
    """Find the value behind `Status.INVALID_INPUT`. Searching only then keeps good calls fast."""
    dtype = task.origin.dtype
    _inputs.check_rows(x, task.y, task.weight, task.num_classes, dtype)
    _inputs.check_finite("offset", task.offset, dtype)
    _inputs.check_non_negative("l2", l2, dtype)
    _inputs.check_non_negative("l1", l1, dtype)
    if init is not None:
        _inputs.check_finite("init.coef", init.coef, dtype)
        _inputs.check_finite("init.intercept", init.intercept, dtype)
    if (cause := missing_classes(task)) is not None:
        raise ValueError(cause)
    raise ValueError(f"the gradient overflows {dtype}; rescale x, offset or sample_weight.")


def missing_classes(task: Task) -> str | None:
    """Why a concrete task has too few classes to be fitted, if it has."""
    labels = np.asarray(task.y)
    seen = np.unique(labels if task.weight is None else labels[np.asarray(task.weight) > 0])
    if len(seen) == 0:
        return "every sample_weight is zero, so there is nothing to fit."
    if len(seen) > 1 or not task.fit_intercept or 0 < seen[0] < 1:
        return None
    where = "" if task.weight is None else " among the rows of positive weight"
    return f"y holds only one class, {seen[0]}{where}; {_inputs.NEEDS_TWO_CLASSES}"
