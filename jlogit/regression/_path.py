"""Fits along a sequence of penalties, each started from the one before."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from jlogit import likelihoods, links
from jlogit._core import buckets, checks, control, devices, dispatch, status
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced
from jlogit._core.backend import is_host, stop_gradient, xp
from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression import _fit, _routes, _screening
from jlogit.regression._estimate import Task, on_raw_columns, penalty_scales, solve_task, spreads
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit, advice

T = TypeVar("T")
# A model's coefficients and its constants, or a change of both.
_Point = list[Array]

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
    standardise: bool = False,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
    backend: str = "auto",
) -> Fit:
    """`fit` for each pair of penalties, in the order given, each started from the one before.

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
    task = _fit.make_task(
        likelihood, x, y, sample_weight, offset, fit_intercept, False, standardise
    )
    grid = Grid.of(task, l1, l2, num_penalties)
    fits = grid.run(follow, task, _fit.solver_options(task, solver, tol, max_steps), backend)
    fits = _routes.released(_routes.judged(fits, task), task)
    if status.has_failed(fits):
        if (np.asarray(fits.status) == Status.INVALID_INPUT).any() and not is_traced(fits):
            grid.raise_cause(task)
        failed = np.flatnonzero(fits.status)
        first = jax.tree.map(lambda leaf: _on_host(leaf)[failed[0]], fits)
        cause = advice(frames.attached(first, frames.names(x)))
        status.warn(f"{len(failed)} of {grid.size} fits failed; number {failed[0]}: {cause}")
    return frames.attached(fits, frames.names(x))


def _on_host(leaf: AnyArray) -> AnyArray:
    """Under `grad` a fit's status is concrete, and so are its values once they are held fixed."""
    return np.asarray(stop_gradient(leaf) if is_traced(leaf) else leaf)


@record
class Grid:
    """Penalties with one leading axis of `size` fits, and then none or one of features.

    Attributes:
        automatic: The names and lengths of those that are None here, because the data decides them.
    """

    l2: AnyArray | None
    l1: AnyArray | None
    automatic: tuple[tuple[str, int], ...] = static()
    size: int = static()

    @staticmethod
    def of(task: Task, l1: Any, l2: Any, count: int) -> "Grid":
        if l2 is None:
            l2 = "auto" if l1 is None else 0.0
        count = checks.count("num_penalties", count)
        found: dict[str, AnyArray] = {}
        sizes: dict[str, int] = {}
        for name, value in (("l2", l2), ("l1", l1)):
            if isinstance(value, str):
                if value != "auto":
                    raise ValueError(f"{name} is {value!r}; give numbers or 'auto'.")
                sizes[name] = count
            elif value is not None:
                array = checks.real(name, value)
                if array.size == 0 or array.shape[1:] not in ((), (task.num_features,)):
                    raise ValueError(
                        f"{name} has shape {array.shape}; expected (fits,) or (fits, features)."
                    )
                array = array if is_traced(array) or not buckets.may_pad(array) else np.array(array)
                found[name] = array if array.ndim else array.reshape(1)
                sizes[name] = len(found[name])
        size = max(sizes.values())
        if any(length not in (1, size) for length in sizes.values()):
            raise ValueError(
                f"l1 has {sizes['l1']} values and l2 {sizes['l2']}; they must broadcast."
            )
        if size * task.num_features * math.prod(task.likelihood.coef_shape) > _MAX_COEFFICIENTS:
            raise ValueError(
                f"{size:,} fits of {task.num_features:,} features are past the limit of "
                f"{_MAX_COEFFICIENTS:,} coefficients in all; use fewer penalties, or loop over "
                "jlogit.fit with init."
            )
        found = {name: values.repeat(size // len(values), 0) for name, values in found.items()}
        automatic = tuple((name, sizes[name]) for name in sizes if name not in found)
        return Grid(found.get("l2"), found.get("l1"), automatic, size)

    def run(
        self, kernel: Callable[..., T], task: Task, options: tuple, backend: str, repeats: int = 1
    ) -> T:
        """``kernel(task, l2, l1, *options)``, which follows the path `repeats` times."""

        def job(task: Task, grid: Grid, *options: Any) -> T:
            found = {name: _automatic(task, name, n, self.size) for name, n in self.automatic}
            return kernel(task, found.get("l2", grid.l2), found.get("l1", grid.l1), *options)

        # An automatic penalty is positive.
        l1 = np.ones(()) if "l1" in dict(self.automatic) else self.l1
        given = task.rows.x, (task, self, options), task.likelihood, backend
        is_quicker = _screening.suits_host(task, self.l2, l1, options[-1])
        fits = repeats * self.size
        if _routes.stays_on_host(*given, has_l1=l1 is not None, fits=fits, is_quicker=is_quicker):
            return _routes.on_host(job, task, self, *options)
        least = self.l2.min(0) if isinstance(self.l2, np.ndarray) else 0.0
        return _routes.compiled(job, task, self, *options, least_l2=least)

    def raise_cause(self, task: Task) -> None:
        _fit.raise_cause(task, self.l2, self.l1, None)


@partial(dispatch.either, static_argnames=["name", "count", "size"])
@devices.reduces_rows
def _automatic(task: Task, name: str, count: int, size: int) -> Array:
    gradients, curvatures = stop_gradient(penalty_scales(task))
    if task.standardises:
        spread = stop_gradient(spreads(task))
        gradients, curvatures = gradients / spread, curvatures / spread / spread
    if name == "l1":
        # A little above the threshold, so that rounding cannot release a coefficient.
        high = 1.001 * gradients.max(initial=0)
        low = 1e-3 * high
    else:
        is_varying = curvatures > 0
        typical = xp.exp(xp.log(xp.where(is_varying, curvatures, 1)).sum() / is_varying.sum())
        high, low = 10 * curvatures.max(initial=0), 1e-4 * typical
    powers = xp.linspace(0, 1, count, dtype=high.dtype)
    return xp.broadcast_to(xp.where(high > 0, high * (low / high) ** powers, 1), size)


@partial(dispatch.either, static_argnames="solver")
@devices.reduces_rows
def follow(
    task: Task,
    l2: AnyArray,
    l1: AnyArray | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    solver: str,
) -> Fit:
    likelihood, dtype = task.likelihood, task.origin.dtype
    if task.standardises:
        each = jax.tree.map(lambda p: xp.asarray(p, dtype).reshape(len(p), -1), (l2, l1))
        task, l2, l1 = on_raw_columns(task, *each)
    screens = is_host() and l1 is not None and task.num_features > 0
    screen = _screening.Screen(task, tol, max_steps, solver) if screens else None

    def step(carry: tuple[_Point, _Point], given: tuple) -> tuple[tuple, Fit]:
        (last, move), (own_l2, own_l1, stride) = carry, given
        guess, constants = (a + stride * b for a, b in zip(last, move, strict=True))
        coef = guess if l1 is None else xp.where(guess * last[0] > 0, guess, 0)
        if screen is not None and task.fit_intercept:
            # Zeroing the coefficient of a column far from zero would move every score far.
            constants = constants + likelihood.lift(screen.mean_score(guess - coef))
        start = Logistic(coef, *likelihood.from_constants(constants), likelihood=likelihood)
        if screen is None:
            fit = solve_task(task, own_l2, own_l1, start, tol, max_steps, solver)
        else:
            fit = screen.solve(own_l2, own_l1, start)
        model, is_optimum = stop_gradient(fit.model), fit.status == Status.CONVERGED.value
        found = model.coef, likelihood.constants(model.intercept, model.thresholds)
        point = [xp.where(xp.isfinite(part), part, 0) for part in found]
        return (point, [(a - b) * is_optimum for a, b in zip(point, last, strict=True)]), fit

    shapes = (task.num_features, *likelihood.coef_shape), likelihood.score_shape
    zero = [xp.zeros(shape, dtype) for shape in shapes]
    return control.scan(step, (zero, zero), (l2, l1, _strides(l2, l1).astype(dtype)))[1]


def _strides(l2: AnyArray, l1: AnyArray | None) -> Array:
    """How far to carry on the last change of the model, for a start nearer to each optimum.

    A path is nearly straight in the logarithm of the penalty. A grid that jumps or turns gets 0.
    """
    total = sum(xp.reshape(p, (len(p), -1)).sum(1) for p in (l2, l1) if p is not None)
    moves = xp.diff(xp.log(stop_gradient(total)))
    ratios = moves[1:] / moves[:-1]
    ratios = xp.where((ratios > 0) & (ratios < 2) & (xp.abs(moves[1:]) < 1.5), ratios, 0)
    return xp.pad(ratios, (min(len(l2), 2), 0))
