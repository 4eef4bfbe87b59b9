"""Choosing penalties by held-out loss."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit import likelihoods, links
from jlogit._core import buckets, control, devices, dispatch
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced, root_of
from jlogit._core.backend import xp
from jlogit._core.control import select
from jlogit._core.records import record
from jlogit._core.status import Result, Status, has_failed, warn
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression import _fit, _folds, _path
from jlogit.regression._estimate import Task
from jlogit.regression._predict import weighted_loss
from jlogit.regression._result import Fit


@record
class CrossValidation(Result):
    """Held-out losses for each fold and pair of penalties.

    Attributes:
        l2: The penalties that were tried.
        l1: Likewise, or None.
        log_loss: The weighted mean loss of a fold's held-out rows, in nats. Rows of a class that
            the fold was not trained on are left out.
        held_out_weight: The total weight of those rows.
        status: Each fit's `Status`.
    """

    l2: Float[Array, " fits *features"]
    l1: Float[Array, " fits *features"] | None
    log_loss: Float[Array, "folds fits"]
    held_out_weight: Float[Array, " folds"]
    status: Int[Array, "folds fits"]

    def explain(self) -> str:
        """How the fits ended, in words."""
        status, counted = np.asarray(self.status), np.asarray(self.counted)
        if not status.any():
            return f"all {status.size} fits converged."
        fold, index = np.argwhere(status)[0]
        return (
            f"{np.count_nonzero(status)} of {status.size} fits failed, the first in fold {fold} at "
            f"penalty {index} with status {self._explain(Status(status[fold, index]))}. The choice "
            f"rests on {counted.any(0).sum()} penalties in {counted.any(1).sum()} folds."
        )

    def _explain(self, status: Status) -> str:
        # Any other bad value raises, outside a trace.
        cause = " (too few classes in its training rows, or a bad value)"
        return status.name + cause * (status == Status.INVALID_INPUT)

    @property
    @dispatch.light
    def counted(self) -> Bool[Array, "folds fits"]:
        """The fits behind `mean_log_loss`: all sound, and of the same folds for each penalty.

        A fold is left out if counting it would cost more than half of the penalties. A penalty is
        left out if its fit failed in a fold that remains.
        """
        has_rows = (self.held_out_weight > 0)[:, None]
        is_sound = self.converged & has_rows
        # These fits reached their optimum. Where they are the rule, as with many rare classes,
        # they say more than the few others do.
        is_near = (self.status == Status.EMPTY_CLASS.value) | (
            self.status == Status.IMPRECISE.value
        )
        is_near &= has_rows
        is_sound |= is_near & (is_near.sum() > is_sound.sum())

        order = xp.argsort(-is_sound.sum(1), stable=True)
        shared = xp.cumsum(~is_sound[order], 0) == 0
        is_kept = 2 * shared.sum(1) >= shared[0].sum()
        penalties = (shared | ~is_kept[:, None]).all(0)
        return is_kept[xp.argsort(order), None] & penalties[None, :]

    @property
    @dispatch.light
    def mean_log_loss(self) -> Float[Array, " fits"]:
        """The mean over the held-out rows of the `counted` fits; NaN for a penalty with none."""
        counted = self.counted
        weight = xp.where(counted, self.held_out_weight[:, None], 0)
        total = xp.where(counted.any(0), weight.sum(0), 1)
        mean = (weight * xp.where(counted, self.log_loss, 0)).sum(0) / total
        return xp.where(counted.any(0), mean, xp.nan)

    @property
    @dispatch.light
    def best_index(self) -> Int[Array, ""]:
        """Where `mean_log_loss` is least; -1 if it is NaN throughout."""
        loss = self.mean_log_loss
        return xp.where(xp.isnan(loss).all(), -1, xp.argmin(xp.where(xp.isnan(loss), np.inf, loss)))

    @property
    @dispatch.light
    def best_l2(self) -> Float[Array, " *features"]:
        return _chosen(self.l2, self.best_index)

    @property
    @dispatch.light
    def best_l1(self) -> Float[Array, " *features"] | None:
        return None if self.l1 is None else _chosen(self.l1, self.best_index)

    @property
    @dispatch.light
    def std_err(self) -> Float[Array, " fits"]:
        """That of `mean_log_loss`, from the folds' spread as in glmnet; NaN without two folds."""
        counted, mean = self.counted, self.mean_log_loss
        weight, count = xp.where(counted, self.held_out_weight[:, None], 0), counted.sum(0)
        squares = (weight * xp.where(counted, self.log_loss - mean[None, :], 0) ** 2).sum(0)
        total = xp.where(count > 1, weight.sum(0) * (count - 1).astype(weight.dtype), 1)
        return xp.where(count > 1, root_of(squares / total), xp.nan)

    @property
    @dispatch.light
    def one_se_index(self) -> Int[Array, ""]:
        """The strongest `l1`, and then `l2`, whose loss is within a standard error of the least.

        It is -1 if that error is NaN.
        """
        loss, best = self.mean_log_loss, self.best_index
        is_kept = loss <= loss[best] + self.std_err[best]
        for penalty in (self.l2,) if self.l1 is None else (self.l1, self.l2):
            total = penalty.reshape(len(loss), -1).sum(1)
            strongest = xp.argmax(xp.where(is_kept, total, -1))
            is_kept = is_kept & (total >= total[strongest])
        return xp.where(is_kept.any(), xp.argmax(is_kept), -1)

    @property
    @dispatch.light
    def one_se_l2(self) -> Float[Array, " *features"]:
        return _chosen(self.l2, self.one_se_index)

    @property
    @dispatch.light
    def one_se_l1(self) -> Float[Array, " *features"] | None:
        return None if self.l1 is None else _chosen(self.l1, self.one_se_index)


def _chosen(penalties: Array, index: Array) -> Array:
    return xp.where(index < 0, xp.nan, penalties[index])


def cross_validate(
    x: MatrixLike,
    y: ArrayLike,
    folds: Any = 5,
    *,
    groups: ArrayLike | None = None,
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
) -> CrossValidation:
    """`fit_path` on each fold's training rows, scored on its held-out rows.

    Args:
        folds: A number of folds, stratified by label after a fixed shuffle; or each row's fold,
            with -1 for never held out; or (train, test) pairs of row indices.
        standardise: As in `fit`, by each fold's own training rows. Pass it to the final fit too.
        groups: With a number of folds, a label for each row. A group is never split.

    The other arguments are those of `fit_path`. The folds must be known outside any trace.
    A fit that fails gives a warning, and has no part in the choice of penalties.
    """
    likelihood = likelihoods.resolve(likelihood, link, num_classes)
    task = _fit.make_task(
        likelihood, x, y, sample_weight, offset, fit_intercept, False, standardise
    )
    grid = _path.Grid.of(task, l1, l2, num_penalties)
    devices.require_local(task, "cross_validate draws its folds on one host; use fit_path.")
    train, test = _folds.memberships(folds, task.rows.y, task.rows.weight, groups)

    def validate(task: Task, *args: Any) -> CrossValidation:
        # Any padding is in no fold.
        size = task.rows.x.shape[0]
        return _validate(task, *(buckets.padded(part, size, 1) for part in (train, test)), *args)

    options = _fit.solver_options(task, solver, tol, max_steps)
    result = grid.run(validate, task, options, backend, repeats=len(train))
    if isinstance(result.status, np.ndarray):
        result = dispatch.to_jax(result, task.origin.dtype)
    if has_failed(result):
        if not is_traced(result):
            _check_folds(task, train, np.asarray(result.status), grid)
        warn(result.explain())
    return result


def _check_folds(task: Task, train: np.ndarray, status: np.ndarray, grid: _path.Grid) -> None:
    """Raise for a bad value. A fold with too few classes merely fails, unless all folds do."""
    is_invalid = status == Status.INVALID_INPUT
    for fold in np.flatnonzero(is_invalid.any(1)):
        trained = _weighted(task, train[fold])
        if is_invalid.all() or _fit.missing_classes(trained) is None:
            try:
                grid.raise_cause(trained)
            except ValueError as error:
                raise ValueError(f"in fold {fold}, {error}") from None


def _weighted(task: Task, counts: AnyArray) -> Task:
    weight = counts if task.rows.weight is None else counts * task.rows.weight
    return dataclasses.replace(task, rows=dataclasses.replace(task.rows, weight=weight))


def _harmless(leaf: Array) -> Array:
    """Finite parameters that, as thresholds, rise."""
    return xp.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape) * xp.finfo(leaf.dtype).eps


@partial(dispatch.either, static_argnames="solver")
@devices.reduces_rows
def _validate(
    task: Task,
    train: AnyArray,
    test: AnyArray,
    l2: AnyArray,
    l1: AnyArray | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    solver: str,
) -> CrossValidation:
    task = dataclasses.replace(task, rows=task.rows.with_tame_padding())

    def one(counts: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        # A fold is a choice of weights, so every fold has the same shapes.
        trained, held = (_weighted(task, part.astype(task.origin.dtype)) for part in counts)
        fits = _path.follow(trained, l2, l1, tol, max_steps, solver)
        if task.likelihood.coef_shape and task.fit_intercept:
            # Such a class's probability tends to zero whatever the penalty.
            labels = task.likelihood.encode(task.rows.y, task.origin.dtype)
            is_unseen = fits.empty_classes[0][labels] & (labels >= 0)
            held = _weighted(held, ~is_unseen)
        total = xp.asarray(held.rows.weight).sum()

        def mean_loss(fit: Fit) -> Array:
            # A NaN that is only masked afterwards would still spoil the other fits' gradients.
            is_valid = fit.status != Status.INVALID_INPUT
            model = select(is_valid, fit.model, jax.tree.map(_harmless, fit.model))
            loss = weighted_loss(model, held.rows, held.origin)
            return xp.where(is_valid & (total > 0), loss / xp.where(total > 0, total, 1), xp.nan)

        return control.map_over(mean_loss, fits), total, fits.status

    return CrossValidation(
        xp.asarray(l2),
        None if l1 is None else xp.asarray(l1),
        *control.map_over(one, (train, test)),
    )
