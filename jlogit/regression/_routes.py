"""Taking a task to NumPy or to a compiled program, in a precision that reaches the optimum."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jlogit._core import buckets, dispatch
from jlogit._core.arrays import AnyArray, is_traced
from jlogit._core.status import Status
from jlogit._matrix import MatrixLike, is_sparse, placed, to_scipy
from jlogit._solvers.strategy import host_seconds
from jlogit.likelihoods import Likelihood
from jlogit.regression import _precision
from jlogit.regression._estimate import Task
from jlogit.regression._result import Fit

T = TypeVar("T")

_FLOAT64 = np.dtype(np.float64)
_MAX_HOST_ENTRIES = 2**28
# Compiling a search costs about as much as this many of the largest fits that stay on the host.
_FITS_PER_COMPILATION = 50
# How a float32 fit can end where a float64 one would converge.
_DOUBTFUL = (Status.STALLED, Status.IMPRECISE, Status.INVALID_INPUT, Status.OUTLIERS)


def stays_on_host(
    x: MatrixLike,
    others: Any,
    likelihood: Likelihood,
    backend: str,
    *,
    has_l1: bool,
    firth: bool = False,
    fits: int = 1,
    is_quicker: bool = False,
) -> bool:
    """Whether these fits to `x` run in NumPy, which `is_quicker` if compiling would never pay."""
    seconds = host_seconds(x.shape[0], x.shape[1], likelihood, has_l1, firth)
    # NumPy takes a sparse matrix in dense form, so a compiled fit overtakes it sooner.
    seconds *= max(1, fits / _FITS_PER_COMPILATION) * (1 + is_sparse(x))
    if backend == "numpy" and is_sparse(x) and x.shape[0] * x.shape[1] > _MAX_HOST_ENTRIES:
        raise ValueError(
            f"backend='numpy' would make the sparse x of shape {x.shape} dense, past the limit of "
            f"{_MAX_HOST_ENTRIES:,} entries; leave backend out."
        )
    return dispatch.stays_on_host(
        backend, x, others, seconds=0 if is_quicker else seconds, is_built_in=likelihood.is_built_in
    )


def on_host(job: Callable[..., T], task: Task, *args: Any) -> T:
    """``job(task, *args)`` in NumPy, in float64."""
    x = to_scipy(task.rows.x).toarray() if is_sparse(task.rows.x) else task.rows.x
    return jax.tree.map(np.asarray, dispatch.in_numpy(job, _with(task, x=x), *args))


def compiled(job: Callable[..., T], task: Task, *args: Any, least_l2: AnyArray | float) -> T:
    """``job(task, *args)`` in JAX. A result that needed float64 comes back in NumPy's arrays.

    Args:
        job: Takes the task with its rows placed and padded, and gives a result with a `status`.
        least_l2: The weakest L2 penalty that the job applies.
    """
    rows, dtype = task.rows, task.origin.dtype
    is_eager = not is_traced(task, args)

    # An overflow becomes inf, which the fit reports.
    @np.errstate(over="ignore")
    def run(dtype: np.dtype) -> T:
        count, width = rows.x.shape
        # A fit's work on a row is a few products with the Hessian, or with the non-zeros.
        work = 32 if is_sparse(rows.x) else max(width, min(width, 64) ** 2 // 2, 8)
        pads = is_eager and buckets.may_pad(rows) and not buckets.is_vast(rows.x)
        size = buckets.bucket(count, work) if pads else None
        x, origin = placed(rows.x, dtype, centre=task.fit_intercept, weight=rows.weight, rows=size)
        ready = dataclasses.replace(task, rows=rows.padded(size) if size else rows, origin=origin)
        return job(_with(ready, x=x), *args)

    if not (is_wide(task) and dispatch.is_readable(task, args) and dispatch.is_eager()):
        return run(dtype)
    sample = _precision.sample(rows.x, rows.weight)
    # A penalty on standardised columns is not known yet in the columns' own units.
    least_l2 = 0.0 if task.standardises else least_l2
    total = rows.x.shape[0] if rows.weight is None else max(np.asarray(rows.weight).sum(), 1e-300)
    if _precision.suits_float32(sample, np.asarray(least_l2) / total, intercept=task.fit_intercept):
        result = run(dtype)
        status = np.asarray(cast(Fit, result).status)
        if (status == Status.INVALID_INPUT).any():
            rows.raise_cause(task.likelihood, _FLOAT64)
        is_rough = isinstance(result, Fit) and _precision.is_rough(result.model, sample)
        if not is_rough and not np.isin(status, _DOUBTFUL).any():
            return result
    with jax.enable_x64():
        return jax.tree.map(np.array, run(_FLOAT64))


def is_wide(task: Task) -> bool:
    """Whether the features are exact or float64 on the host, while results are float32."""
    is_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(task.rows.x))
    return is_host and task.resolution < np.finfo(task.origin.dtype).eps


def judged(fit: Fit, task: Task) -> Fit:
    """A fit, or a stack. One from NumPy is invalid if its objective overflows the task's dtype."""
    if not isinstance(fit.status, np.ndarray):
        return fit
    objective = np.asarray(fit.objective)
    overflows = np.abs(objective) > np.finfo(task.origin.dtype).max
    # Parameters that overflow leave a NaN, and no step then seems to gain anything.
    overflows |= np.isnan(objective) & (fit.status == Status.CONVERGED)
    status = np.where(overflows, Status.INVALID_INPUT, fit.status).astype(np.int32)
    return dataclasses.replace(fit, status=status)


def released(fit: Fit, task: Task) -> Fit:
    """A fit, or a stack, in JAX's arrays, but for a model that float32 cannot hold."""
    if not isinstance(fit.status, np.ndarray):
        return fit
    rows, model = task.rows, fit.model
    result = dispatch.to_jax(fit, task.origin.dtype)
    if is_wide(task) and _precision.needs_float64(model, rows.x, rows.weight, rows.offset):
        return dataclasses.replace(result, model=dataclasses.replace(model, needs_float64=True))
    return result


def _with(task: Task, **parts: Any) -> Task:
    return dataclasses.replace(task, rows=dataclasses.replace(task.rows, **parts))
