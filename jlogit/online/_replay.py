"""Filtering, corrected now and then by a variational fit to the whole history."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jlogit._core import checks, control
from jlogit._core.arrays import AnyArray
from jlogit._core.control import replace_where
from jlogit._core.records import record, static
from jlogit._data import Rows
from jlogit._gaussian import Belief, variational
from jlogit._gaussian.evidence import evidence_of
from jlogit.online import _filter, _refit, _scores
from jlogit.online._filter import Filtered
from jlogit.online._learner import Learner, LearnerState, check_full
from jlogit.online._report import Flags

# Shapes are static, so a refit reads the shortest of a few lengths of the buffer that will do.
_LENGTH_RATIO = 16
_SHORTEST = 512


@record
class ReplayState(LearnerState):
    """The state of `replay`.

    Attributes:
        compensation: The rounding error of the belief's mean.
        history: The rows so far, then padding.
        count: How many those are.
        num_fitted: How many there were at the last refit.
    """

    belief: Belief
    compensation: Float[Array, " weights"]
    prior: Belief
    history: Rows
    count: Int[Array, ""]
    num_fitted: Int[Array, ""]


@record
class Replay(Learner[ReplayState]):
    """The learner that `replay` returns."""

    growth: AnyArray
    tol: AnyArray | None
    max_steps: AnyArray
    capacity: int = static()

    _state_type = ReplayState

    def _start(self, key: Array, prior: Belief) -> ReplayState:
        check_full("replay", prior)
        history, zero = _refit.buffer(prior, self.capacity), jnp.int32(0)
        belief = _filter.aligned(prior)
        return ReplayState(belief, jnp.zeros_like(prior.loc), prior, history, zero, zero)

    def _first_try(self) -> "Replay":
        return _refit.without_newton(self)

    def _learn(
        self, state: ReplayState, rows: Rows, batch_size: int
    ) -> tuple[ReplayState, Array, Flags]:
        def step(carry: tuple[Filtered, Rows, Array, Array], row: Rows) -> tuple[Any, Any]:
            filtered, history, before, num_fitted = carry
            filtered, moments = _filter.step(filtered, row)
            is_learned = (row.weight > 0) & ~jnp.isnan(moments[0]).any()
            history, count = _refit.appended(history, before, row, is_learned)
            is_due = (count >= self.growth * num_fitted) | (count == len(history.y))
            is_due &= count > before

            def refitted() -> tuple[Filtered, Array]:
                belief, converged = self._refit(state.prior, history, count, filtered.belief)
                return _filter.start(belief), converged

            filtered, converged = replace_where(is_due, refitted, (filtered, jnp.bool_(True)))
            flags = {"unconverged": ~converged, "buffer_full": is_learned & (count == before)}
            return (filtered, history, count, jnp.where(is_due, count, num_fitted)), (
                moments,
                flags,
            )

        start = (
            Filtered(state.belief, state.compensation),
            state.history,
            state.count,
            state.num_fitted,
        )
        (filtered, *stored), (moments, flags) = control.scan(step, start, rows)
        state = ReplayState(filtered.belief, filtered.compensation, state.prior, *stored)
        return state, _scores.log_predictive(state.belief, *moments, y=rows.y), flags

    def _refit(
        self, prior: Belief, history: Rows, count: Array, filtered: Belief
    ) -> tuple[Belief, Array]:
        def on_first(length: int) -> tuple[Belief, Array]:
            evidence = evidence_of(prior, _refit.first(history, count, length))
            guide, converged = _refit.fit(prior, evidence, filtered, self.tol, self.max_steps)
            return _refit.if_sound(guide.belief(prior), converged, filtered)

        lengths = [len(history.y)]
        while lengths[-1] // _LENGTH_RATIO >= _SHORTEST:
            lengths.append(lengths[-1] // _LENGTH_RATIO)
        shortest = (count <= jnp.array(lengths)).sum() - 1
        return control.switch(shortest, [partial(on_first, length) for length in lengths])


def replay(
    *, capacity: int, growth: float = 1.2, tol: float | None = None, max_steps: int | None = None
) -> Replay:
    """A learner that stays within a nat or so of exact Bayes by keeping its rows.

    It filters like `adf`, and refits its Gaussian to all rows so far whenever their number has
    grown by the factor `growth`. The refits add up to a fixed multiple of one fit to the stream.

    Args:
        capacity: How many rows to keep. Later rows are learned by the filter alone; they are marked
            in ``info.buffer_full`` and warn.
        growth: At least 1, which refits after every row.
        tol: As in `bayes.svi`.
        max_steps: As in `bayes.svi`.
    """
    return Replay(
        checks.number("growth", growth, 1),
        *checks.stopping(tol, max_steps, variational.MAX_STEPS),
        checks.count("capacity", capacity, 1, _refit.MAX_CAPACITY),
    )
