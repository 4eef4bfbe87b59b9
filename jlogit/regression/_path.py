"""Fits along a sequence of penalties, each started from the one before."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import likelihoods, links
from jlogit._core import checks, control, devices, status
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced
from jlogit._core.control import select
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression import _fit
from jlogit.regression._estimate import Task, estimate, penalty_scales
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit, advice

Penalties = tuple[AnyArray, AnyArray | None]

_MAX_COEFFICIENTS = 2**31


def fit_path(
    x: MatrixLike,
    y: ArrayLike,
    *,
    l1: ArrayLike | str | None = None,
    l2: ArrayLike | str | None = None,
    num_penalties: int = 30,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
) -> Fit:
    """`fit` for each pair of penalties, in the order given, in one compiled loop.

    Args:
        l1: One number, one per fit ``(fits,)``, one per fit and feature ``(fits, features)``, or
            "auto": from the least value that zeroes every coefficient down by a factor of 1,000.
        l2: Likewise; "auto" runs from nearly the null model to nearly no penalty. The two
            broadcast together. With neither given, `l2` is "auto".
        num_penalties: The length of an automatic grid.

    Returns:
        A stack of fits, whose ``l1`` and ``l2`` hold the penalties. Strong ones first is fastest.
        The other arguments are those of `fit`.
    """
    likelihood = likelihoods.resolve(likelihood, link, num_classes)
    task, raw = _fit.make_task(likelihood, x, y, sample_weight, offset, fit_intercept)
    l2s, l1s = grid(task, l1, l2, num_penalties)
    fits = follow(task, l2s, l1s, *_fit.solver_options(task, solver, tol, max_steps))
    if status.has_failed(fits):
        if (np.asarray(fits.status) == Status.INVALID_INPUT).any() and not is_traced(fits):
            raise_cause(raw, task, (l2s, l1s), (l2, l1))
        failed = np.flatnonzero(fits.status)
        first = jax.tree.map(lambda leaf: leaf[failed[0]], lax.stop_gradient(fits))
        cause = advice(frames.attached(first, frames.names(x)))
        status.warn(f"{len(failed)} of {len(l2s)} fits failed; number {failed[0]}: {cause}")
    return frames.attached(fits, frames.names(x))


def raise_cause(x: MatrixLike, task: Task, penalties: Penalties, given: tuple[Any, Any]) -> None:
    # An automatic grid is NaN when the data is bad, and then it is not the cause.
    l2, l1 = (
        None if isinstance(g, str | None) else p for p, g in zip(penalties, given, strict=True)
    )
    _fit.raise_cause(x, task, l2, l1, None)


def grid(task: Task, l1: Any, l2: Any, count: int) -> Penalties:
    """The penalties with one leading axis of fits, and then none or one of features."""
    if l2 is None:
        l2 = "auto" if l1 is None else 0.0
    count = checks.count("num_penalties", count)
    found: dict[str, AnyArray] = {}
    for name, value in (("l2", l2), ("l1", l1)):
        if isinstance(value, str):
            if value != "auto":
                raise ValueError(f"{name} is {value!r}; give numbers or 'auto'.")
            found[name] = _automatic(task, name, count)
        elif value is not None:
            array = checks.real(name, value)
            if array.size == 0 or array.shape[1:] not in ((), (task.num_features,)):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected (fits,) or (fits, features)."
                )
            found[name] = array if array.ndim else array.reshape(1)
    size = max(map(len, found.values()))
    if any(len(values) not in (1, size) for values in found.values()):
        raise ValueError(
            f"l1 has {len(found['l1'])} values and l2 {len(found['l2'])}; they must broadcast."
        )
    if size * task.num_features * math.prod(task.likelihood.coef_shape) > _MAX_COEFFICIENTS:
        raise ValueError(
            f"{size:,} fits of {task.num_features:,} features are past the limit of "
            f"{_MAX_COEFFICIENTS:,} coefficients in all; use fewer penalties, or loop over "
            "jlogit.fit with init."
        )
    found = {name: values.repeat(size // len(values), 0) for name, values in found.items()}
    return found["l2"], found.get("l1")


@partial(control.jit, static_argnames=["name", "count"])
@devices.reduces_rows
def _automatic(task: Task, name: str, count: int) -> Array:
    gradients, curvatures = lax.stop_gradient(penalty_scales(task))
    if name == "l1":
        # A little above the threshold, so that rounding cannot release a coefficient.
        high = 1.001 * gradients.max(initial=0)
        low = 1e-3 * high
    else:
        is_varying = curvatures > 0
        typical = jnp.exp(jnp.log(jnp.where(is_varying, curvatures, 1)).sum() / is_varying.sum())
        high, low = 10 * curvatures.max(initial=0), 1e-4 * typical
    return jnp.where(
        high > 0, high * (low / high) ** jnp.linspace(0, 1, count, dtype=high.dtype), 1
    )


@partial(control.jit, static_argnames="solver")
@devices.reduces_rows
def follow(
    task: Task,
    l2: AnyArray,
    l1: AnyArray | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    solver: str,
) -> Fit:
    def step(models: tuple[Logistic, Logistic], given: tuple) -> tuple[tuple, Fit]:
        (before, last), (penalties, stride) = models, given
        start = jax.tree.map(lambda a, b: b + stride * (b - a), before, last)
        if l1 is not None:
            keeps_sign = start.coef * last.coef > 0
            start = dataclasses.replace(start, coef=jnp.where(keeps_sign, start.coef, 0))
        fit = estimate(task, *penalties, start, tol, max_steps, solver)
        model = jax.tree.map(jnp.nan_to_num, lax.stop_gradient(fit.model))
        return (select(fit.converged, last, model), model), fit

    likelihood, dtype = task.likelihood, task.origin.dtype
    coef = jnp.zeros((task.num_features, *likelihood.coef_shape), dtype)
    constants = likelihood.from_constants(jnp.zeros(likelihood.score_shape, dtype))
    zero = Logistic(coef, *constants, likelihood=likelihood)
    return control.scan(step, (zero, zero), ((l2, l1), _strides(l2, l1).astype(dtype)))[1]


def _strides(l2: AnyArray, l1: AnyArray | None) -> Array:
    """How far to carry on the last change of the model, for a start nearer to each optimum.

    A path is nearly straight in the logarithm of the penalty. A grid that jumps or turns gets 0.
    """
    total = sum(jnp.reshape(p, (len(p), -1)).sum(1) for p in (l2, l1) if p is not None)
    moves = jnp.diff(jnp.log(lax.stop_gradient(total)))
    ratios = moves[1:] / moves[:-1]
    ratios = jnp.where((ratios > 0) & (ratios < 2) & (jnp.abs(moves[1:]) < 1.5), ratios, 0)
    return jnp.pad(ratios, (min(len(l2), 2), 0))
