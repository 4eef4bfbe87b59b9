"""Choosing penalties by held-out loss."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit import _devices, links
from jlogit._arrays import AnyArray, ArrayLike, is_traced, record
from jlogit._matrix import MatrixLike
from jlogit._solvers.status import ConvergenceWarning, Status
from jlogit.regression import _fit, _folds, _inputs, _path
from jlogit.regression._estimate import Task
from jlogit.regression._predict import weighted_loss


@record
class CrossValidation:
    """Held-out losses for each fold and pair of penalties.

    Attributes:
        l2: The penalties that were tried.
        l1: Likewise, or None.
        log_loss: The weighted mean loss of a fold's held-out rows, in nats.
        held_out_weight: The total weight of those rows.
        status: Each fit's `Status`.
    """

    l2: Float[Array, " fits *features"]
    l1: Float[Array, " fits *features"] | None
    log_loss: Float[Array, "folds fits"]
    held_out_weight: Float[Array, " folds"]
    status: Int[Array, "folds fits"]

    @property
    def converged(self) -> Bool[Array, "folds fits"]:
        return self.status == Status.CONVERGED.value

    @property
    def mean_log_loss(self) -> Float[Array, " fits"]:
        """The mean over all held-out rows."""
        weight = self.held_out_weight[:, None]
        return jnp.where(weight > 0, weight * self.log_loss, 0).sum(0) / weight.sum()

    @property
    def best_index(self) -> Int[Array, ""]:
        """Where `mean_log_loss` is least; -1 if it is NaN throughout."""
        return jnp.nanargmin(self.mean_log_loss)

    @property
    def best_l2(self) -> Float[Array, " *features"]:
        return self._best(self.l2)

    @property
    def best_l1(self) -> Float[Array, " *features"] | None:
        return None if self.l1 is None else self._best(self.l1)

    def _best(self, penalties: Array) -> Array:
        return jnp.where(self.best_index < 0, jnp.nan, penalties[self.best_index])


def cross_validate(
    x: MatrixLike,
    y: ArrayLike,
    folds: Any = 5,
    *,
    groups: Any = None,
    l1: ArrayLike | str | None = None,
    l2: ArrayLike | str | None = None,
    num_penalties: int = 30,
    num_classes: int | None = None,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    solver: str = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
) -> CrossValidation:
    """`fit_path` on each fold's training rows, scored on its held-out rows, in one compilation.

    Args:
        folds: A number of folds, stratified by label after a fixed shuffle; or each row's fold,
            with -1 for never held out; or (train, test) pairs of row indices.
        groups: With a number of folds, a label for each row. A group is never split.

    The other arguments are those of `fit_path`. The folds must be known outside any trace.
    """
    x = _inputs.matrix(x)
    task = _fit.make_task(x, y, num_classes, link, sample_weight, offset, fit_intercept)
    l2s, l1s = _path.grid(task, l1, l2, num_penalties)
    _devices.require_local(task, "cross_validate draws its folds on one host; use fit_path.")
    train, test = _folds.memberships(folds, task.y, groups)
    result = _validate(
        task, train, test, l2s, l1s, *_fit.solver_options(task, solver, tol, max_steps)
    )
    if is_traced(result.status):
        return result
    status = np.asarray(result.status)
    if (status == Status.INVALID_INPUT).any() and not is_traced(result):
        fold = int(np.argwhere(status == Status.INVALID_INPUT)[0, 0])
        try:
            _path.raise_cause(x, _weighted(task, train[fold]), (l2s, l1s), (l2, l1))
        except ValueError as error:
            raise ValueError(f"in fold {fold}, {error}") from None
    if status.any():
        fold, index = np.argwhere(status)[0]
        warnings.warn(
            f"{np.count_nonzero(status)} of {status.size} fits failed, the first in fold {fold} at "
            f"penalty {index} with status {Status(status[fold, index]).name}.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _weighted(task: Task, counts: AnyArray) -> Task:
    return dataclasses.replace(task, weight=counts if task.weight is None else counts * task.weight)


@partial(jax.jit, static_argnames="solver")
@_devices.reduces_rows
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
    def one(counts: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        # A fold is a choice of weights, so every fold has the same shapes.
        trained, held = (_weighted(task, part.astype(task.origin.dtype)) for part in counts)
        fits = _path.follow(trained, l2, l1, tol, max_steps, solver)
        losses = lax.map(
            lambda model: weighted_loss(
                model, held.x, held.origin, held.y, held.weight, held.offset
            ),
            fits.model,
        )
        total = jnp.asarray(held.weight).sum()
        return losses / total, total, fits.status

    return CrossValidation(
        jnp.asarray(l2), None if l1 is None else jnp.asarray(l1), *lax.map(one, (train, test))
    )
