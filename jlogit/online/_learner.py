"""The interface of sequential learners, and running one over a stream."""

import abc
import operator
import warnings
from functools import partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit import bayes
from jlogit._arrays import ArrayLike, is_traced, record
from jlogit._solvers.status import ConvergenceWarning
from jlogit.bayes import _rows
from jlogit.bayes._rows import CleanRows, Rows

State = TypeVar("State")


@record
class Info:
    """What happened to each row.

    Attributes:
        log_loss: Minus the log of the probability that the row's label had before the row was
            learned, in nats and without its weight. NaN if skipped, and 0 for weight 0.
        skipped: The row held a NaN, an infinity, a bad label or a negative weight, and was not
            learned.
        converged: Whether the update that included the row converged.
    """

    log_loss: Float[Array, " rows"]
    skipped: Bool[Array, " rows"]
    converged: Bool[Array, " rows"]


class Learner(abc.ABC, Generic[State]):
    """A sequential learner: a pytree of settings whose methods are pure functions of a state."""

    @abc.abstractmethod
    def init(self, key: Array, prior: bayes.Belief) -> State:
        """The state before any row. It holds the key, so a resumed run is identical."""

    @abc.abstractmethod
    def posterior(self, state: State) -> bayes.Belief:
        """The current belief about the weights."""

    @abc.abstractmethod
    def _learn(self, state: State, rows: CleanRows) -> tuple[State, Array, Array]:
        """The next state, each row's loss, and whether the update converged."""

    def update(
        self,
        state: State,
        x: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> tuple[State, Info]:
        """Predict and then learn one batch of rows, in order.

        Each new batch shape compiles once. To keep one shape, pad with rows of weight 0.
        """
        return _checked_run(self, state, x, y, sample_weight, offset, None)

    def predict_proba(
        self, state: State, x: ArrayLike, *, offset: ArrayLike | None = None
    ) -> Float[Array, " *rows"]:
        """The probability of the positive class for each row."""
        return bayes.predict_proba(self.posterior(state), x, offset=offset)


def run(
    learner: Learner[State],
    state: State,
    x: ArrayLike,
    y: ArrayLike,
    *,
    batch_size: int = 1,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> tuple[State, Info]:
    """`learner.update` on consecutive batches, as one compiled scan. The last may be short.

    Example:
        >>> from jlogit import online
        >>> learner = online.svi()
        >>> state = learner.init(jax.random.key(0), bayes.normal_prior(1))
        >>> state, info = run(learner, state, [[1.0], [-1.0], [2.0]], [1, 0, 1], batch_size=2)
        >>> round(float(info.log_loss[0]), 4)
        0.6931
    """
    if not isinstance(learner, Learner):
        raise ValueError(f"learner is {learner!r}; pass a learner such as online.svi().")
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size is {batch_size}; give an integer of at least 1.")
    return _checked_run(learner, state, x, y, sample_weight, offset, operator.index(batch_size))


def _checked_run(
    learner: Learner[State],
    state: State,
    x: Any,
    y: Any,
    weight: Any,
    offset: Any,
    size: int | None,
) -> tuple[State, Info]:
    rows = _rows.checked("the state", learner.posterior(state), x, y, weight, offset)
    count = len(rows.x)
    state, info, converged = _run(learner, state, rows, max(min(size or count, count), 1))
    if not is_traced(converged) and not converged:
        warnings.warn(
            f"the update at row {int(jnp.argmin(info.converged))} did not converge; see "
            "info.converged. Raise max_steps, standardise the columns or narrow the prior.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return state, info


@partial(jax.jit, static_argnames="size")
def _run(learner: Learner[State], state: State, rows: Rows, size: int) -> tuple[State, Info, Array]:
    clean, skipped = _rows.cleaned(rows, learner.posterior(state).loc.dtype)
    count = len(skipped)
    num_batches = -(-count // size)

    def batched(values: Array) -> Array:
        padding = [(0, num_batches * size - count)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding).reshape(num_batches, size, *values.shape[1:])

    def step(state: State, batch: CleanRows) -> tuple[State, tuple[Array, Array]]:
        state, losses, converged = learner._learn(state, batch)
        return state, (jnp.where(batch.weight > 0, losses, 0), converged)

    state, (losses, converged) = lax.scan(step, state, jax.tree.map(batched, clean))
    losses = jnp.where(skipped, jnp.nan, losses.ravel()[:count])
    return state, Info(losses, skipped, jnp.repeat(converged, size)[:count]), converged.all()
