"""Assumed density filtering, the fastest Bayesian learner."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._core import buckets, checks
from jlogit._core.arrays import AnyArray, float_dtype
from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian import Belief
from jlogit.online import _diagonal, _filter, _one_row, _report, _scores, _settled, _stream
from jlogit.online._deferred import Deferrable, deferred, held_on_host
from jlogit.online._drift import Drift
from jlogit.online._filter import Filtered
from jlogit.online._learner import Learner, LearnerState
from jlogit.online._report import Flags, Info

# Drift costs O(weights³), so it is applied once every ``weights // _WEIGHTS_PER_WAIT`` rows.
_WEIGHTS_PER_WAIT = 8


@record
class ADFState(LearnerState, Deferrable):
    """The state of `adf`. Its size does not depend on the rows seen.

    Attributes:
        compensation: The rounding error of the belief's mean.
        prior: Kept only for drift or forgetting.
        num_waiting: Rows whose drift a full covariance has yet to receive.
    """

    belief: Belief
    compensation: Float[Array, " weights"]
    prior: Belief | None
    num_waiting: Int[Array, ""] | None


@record
class ADF(Learner[ADFState]):
    """The learner that `adf` returns. Both fields are None if the weights are fixed."""

    drift: AnyArray | None
    forgetting: AnyArray | None

    _state_type = ADFState

    def _start(self, key: Array, prior: Belief) -> ADFState:
        rest = (None, None) if self.drift is None else (prior, jnp.int32(0))
        return ADFState(_filter.aligned(prior), jnp.zeros_like(prior.loc), *rest)

    def _update_on_host(self, state: ADFState, x: Any, y: Any) -> tuple[ADFState, Info] | None:
        parts = held_on_host(state)
        belief = parts["belief"] if parts else state.belief
        if self.drift is not None or state.prior is not None or not _one_row.suits(belief, x, y):
            return None
        if not parts:
            if not buckets.may_pad(state) or belief.loc.dtype != float_dtype(belief.loc):
                return None
            parts = jax.tree.map(np.asarray, {"belief": belief, "compensation": state.compensation})
        if not (result := _one_row.step(parts["belief"], parts["compensation"], x, y)):
            return None
        parts, names = {"belief": result[0], "compensation": result[1]}, state.feature_names
        state = deferred(ADFState, parts, prior=None, num_waiting=None, feature_names=names)
        return state, _report.of_good_row(result[2])

    def _as_it_lies(self, state: ADFState) -> ADFState:
        parts = held_on_host(state)
        return ADFState(**parts, prior=None, num_waiting=None) if parts else state

    def _learn(self, state: ADFState, rows: Rows, batch_size: int) -> tuple[ADFState, Array, Flags]:
        filtered, num_waiting, drift = (
            Filtered(state.belief, state.compensation),
            state.num_waiting,
            None,
        )
        if (state.prior is None) != (self.drift is None):
            raise ValueError("state and learner differ in whether they drift; call learner.init.")
        if state.prior is not None:
            rates = (
                jnp.asarray(rate, state.compensation.dtype)
                for rate in (self.drift, self.forgetting)
            )
            drift = Drift(state.prior, *rates)

        if state.belief.is_diagonal:
            filtered, moments = _diagonal.filter_rows(filtered, rows, drift)
        elif drift is None:
            filtered, moments = _settled.filter_rows(filtered, rows)
        else:
            (filtered, num_waiting), moments = _with_drift(filtered, num_waiting, rows, drift)
        state = ADFState(filtered.belief, filtered.compensation, state.prior, num_waiting)
        return state, _scores.log_predictive(state.belief, *moments, y=rows.y), {}


def _with_drift(filtered: Filtered, num_waiting: Any, rows: Rows, drift: Drift) -> tuple[Any, Any]:
    wait = max(len(filtered.compensation) // _WEIGHTS_PER_WAIT, 1)

    def step(carry: tuple[Filtered, Array], row: Rows) -> tuple[tuple[Filtered, Array], Any]:
        filtered, moments = _filter.step(carry[0], row)
        num_waiting = carry[1] + ((row.weight > 0) & ~jnp.isnan(moments[0]).any())
        belief = replace_where(
            (num_waiting == wait) & (drift.rate + drift.forgetting != 0),
            lambda: drift.applied(filtered.belief, wait),
            filtered.belief,
        )
        return (dataclasses.replace(filtered, belief=belief), num_waiting % wait), moments

    return _stream.scan(step, (filtered, num_waiting), rows)


def adf(*, drift: float | None = None, forgetting: float | None = None) -> ADF:
    """A learner that matches a Gaussian to the posterior after every row. It has nothing to tune.

    It takes a prior with any likelihood. With a full covariance a row costs O(weights²). With a
    diagonal one it costs in proportion to the row's non-zeros, if `x` is sparse.

    Args:
        drift: Let the weights wander. After each row they take a random step whose covariance is
            this multiple of the prior's.
        forgetting: After each row, move this share of the way back to the prior. The learner then
            remembers about ``1 / forgetting`` rows.
    """
    if drift is None and forgetting is None:
        return ADF(None, None)
    return ADF(
        checks.number("drift", 0 if drift is None else drift, 0),
        checks.number("forgetting", 0 if forgetting is None else forgetting, 0, 1),
    )
