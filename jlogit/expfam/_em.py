"""The EM loop that mixtures and HMMs share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import checks, control, devices
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_indices,
    class_indices,
    describe_first,
    is_traced,
)
from jlogit._core.control import replace_where, select
from jlogit._core.records import record
from jlogit._core.status import BAD_VALUE, Result, Status, outcome, warn_unless_converged
from jlogit.expfam import _inputs, _precision
from jlogit.expfam._family import Family, Regularisation
from jlogit.expfam._fit import Statistics
from jlogit.expfam._joint import Joint, is_blurred
from jlogit.expfam._special import share

_MAX_STEPS = 1_000_000
# How many roundings of the objective may pass for no change.
_ROUNDINGS = 64
_STEPS_PER_ROUND = 16


@record
class EMFit(Result):
    """The result of `fit_mixture` or `fit_hmm_em`.

    Attributes:
        model: A `Joint` or an `HMM`.
        history: The objective at the start and after each of `max_steps` steps. It never falls,
            and repeats a value where rounding hides the gain, and once EM has stopped.
        num_steps: The steps taken.
        status: A `jlogit.Status` code. EM has converged once a step gains less than `tol`.
    """

    model: Any
    history: Float[Array, " steps"]
    num_steps: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def objective(self) -> Float[Array, ""]:
        """The model's summed log-likelihood, plus the terms of `smoothing` and `ridge`."""
        return self.history[..., -1]

    def _explain(self, status: Status) -> str:
        steps = int(self.num_steps)
        return {
            Status.CONVERGED: f"converged in {steps} steps.",
            Status.MAX_STEPS: f"EM did not converge in {steps} steps; raise max_steps or tol.",
            Status.STALLED: f"EM did not converge in {steps} steps; the next step would lower the "
            "likelihood. Raise tol.",
        }.get(status, f"a class has no estimate, or {BAD_VALUE}")


@record
class Diagnosis:
    """What the last M step knew of each class, to explain a failure or judge a rounding."""

    weights: Float[Array, " classes"]
    flaws: Bool[Array, "classes columns"]
    emphasis: Float[Array, ""]

    @staticmethod
    def of(totals: Statistics, flaws: Array) -> "Diagnosis":
        emphasis = totals.family._emphasis(totals.moments, totals.weights)
        return Diagnosis(totals.weights, flaws, jnp.asarray(emphasis, totals.weights.dtype))

    def marked(self, joint: Joint) -> Joint:
        """`joint`, with its flag set if the caller gets float32 and that cannot hold it."""
        return _precision.flagged_if(joint, lambda: is_blurred(joint, self.emphasis))


@record
class _EMState:
    model: Any
    diagnosis: Diagnosis
    expected: Any
    objective: Array
    num_steps: Array
    is_running: Array
    converged: Array


def climb(
    maximise: Callable[[Any], tuple[Any, Diagnosis]],
    expect: Callable[[Any], tuple[Any, Array]],
    masses: Callable[[Any], Float[Array, "rows classes"]],
    expected: Any,
    tol: Array,
    max_steps: int,
) -> tuple[EMFit, Diagnosis]:
    """Alternate the two steps, starting with `maximise`. If either fails, the model is NaN.

    `masses` gives each row's weight in each class, from what `expect` returns.
    """
    dtype = masses(expected).dtype
    eps = jnp.finfo(dtype).eps

    def advance(old: _EMState) -> _EMState:
        model, diagnosis = maximise(old.expected)
        expected, objective = expect(model)
        has_failed = ~jnp.isfinite(objective)
        model, objective = _inputs.spoiled((model, objective), has_failed)
        before, after = masses(old.expected), masses(expected)
        gain, size, total = objective - old.objective, jnp.abs(objective), after.sum()
        least_gain = tol.astype(dtype) * total
        # The objective's rounding can hide a slow climb. The gain of such a step is about twice
        # the divergence between its two posteriors, which does not cancel.
        motion = 2 * ((after - before) * share(after - before, after + before)).sum()
        is_moving = motion > jnp.maximum(least_gain, eps * total)
        # In exact arithmetic a step cannot lose. One that seems to is taken only in such a climb.
        is_running = (gain > least_gain) | (is_moving & (gain > -_ROUNDINGS * eps * (size + total)))
        converged = ~is_running & ~is_moving & (gain >= -jnp.sqrt(eps) * size - least_gain)
        flags, best = (is_running, converged), jnp.where(gain < 0, old.objective, objective)
        taken = _EMState(model, diagnosis, expected, best, old.num_steps + 1, *flags)
        kept = _EMState(old.model, old.diagnosis, expected, best, old.num_steps, *flags)
        return select((gain < 0) & ~is_running, kept, taken)

    # A scan of skipped steps, unlike a while loop, has a reverse-mode derivative.
    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(state: _EMState, _: None) -> tuple[_EMState, Array]:
        is_due = state.is_running & (state.num_steps < max_steps)
        state = replace_where(is_due, lambda: advance(state), state)
        return state, state.objective

    def round_of_steps(state: _EMState, _: None) -> tuple[_EMState, Array]:
        skipped = state, jnp.full(_STEPS_PER_ROUND, state.objective)
        steps = partial(control.scan, step, state, length=_STEPS_PER_ROUND)
        return replace_where(state.is_running, steps, skipped)

    model, diagnosis = jax.tree.map(jnp.zeros_like, jax.eval_shape(maximise, expected))
    first = _EMState(
        model,
        diagnosis,
        expected,
        objective=jnp.full((), -jnp.inf, dtype),
        num_steps=jnp.int32(-1),
        is_running=jnp.bool_(True),
        converged=jnp.bool_(False),
    )
    if devices.is_cpu():
        last, history = control.scan(step, first, length=max_steps + 1)
    else:
        # Each skip waits for the host, so whole rounds are skipped.
        last, rounds = control.scan(round_of_steps, first, length=max_steps // _STEPS_PER_ROUND + 1)
        history = rounds.ravel()[: max_steps + 1]
    status = outcome(last.converged, jnp.isnan(last.objective), last.num_steps == max_steps)
    return EMFit(last.model, history, last.num_steps, status), last.diagnosis


def penalties(joint: Joint, options: Regularisation) -> tuple[Array, Float[Array, " classes"]]:
    """What regularisation adds to the objective, and to a row's log-density in each class."""
    options = _inputs.prepared(options, joint.num_columns, joint.log_weights.dtype)[0]
    once, per_row = jax.vmap(joint.family._penalty, (0, None))(joint.params, options)
    return once.sum(), per_row


def partial_labels(labels: Array, count: int) -> tuple[Array, Array]:
    """Labels as int32 with -1 for unknown, and which were neither that nor a class."""
    indices = class_indices(labels, count)
    return indices, (indices < 0) & (labels != -1)


def checked_labels(name: str, labels: Any, shape: tuple[int, ...]) -> AnyArray:
    if labels is None:
        return np.full(shape, -1, np.int32)
    labels = as_indices(name, labels)
    if labels.shape != shape:
        raise ValueError(
            f"{name} has shape {labels.shape}, expected {shape}; give one per row of x."
        )
    return labels


def check_labels(name: str, labels: AnyArray, lowest: int, count: int, used: Any = True) -> None:
    is_bad = ~np.isin(labels, np.arange(lowest, count)) & np.asarray(used, bool)
    if is_bad.any():
        unknown = ", or -1 for unknown" if lowest else ""
        raise ValueError(
            f"{describe_first(name, labels, is_bad)}; expected integers 0 to {count - 1}{unknown}."
        )


def stopping(
    family: Family, tol: ArrayLike | None, max_steps: ArrayLike | None
) -> tuple[AnyArray, int]:
    if not family._is_maximum_likelihood:
        raise ValueError("an unbiased covariance maximises no likelihood; EM needs unbiased=False.")
    tolerance, limit = checks.number("tol", tol, 0), checks.count("max_steps", max_steps)
    if limit > _MAX_STEPS:
        raise ValueError(
            f"max_steps is past the limit of {_MAX_STEPS:,}; go on from a result with init."
        )
    return tolerance, limit


def is_invalid(result: EMFit, *inputs: Any) -> bool:
    """Whether a concrete fit is NaN. One that merely stopped early gets a warning."""
    if is_traced(result, inputs):
        return False
    if int(result.status) == Status.INVALID_INPUT:
        return True
    warn_unless_converged(result)
    return False
