"""Assumed density filtering, the fastest Bayesian learner."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import buckets, checks
from jlogit._core.arrays import AnyArray, float_dtype
from jlogit._core.control import cond, replace_where
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian.belief import Belief, mean_field, num_features, with_full_root, without_origin
from jlogit.online import (
    _diagonal,
    _filter,
    _low_rank,
    _one_row,
    _report,
    _scores,
    _settled,
    _stream,
)
from jlogit.online._deferred import Deferrable, deferred, held_on_host
from jlogit.online._drift import Drift
from jlogit.online._filter import Filtered
from jlogit.online._learner import Learner, LearnerState
from jlogit.online._report import Flags, Info

# Drift costs O(weights³), so it is applied once every ``weights // _WEIGHTS_PER_WAIT`` rows.
_WEIGHTS_PER_WAIT = 8
# With this many weights, a row of the full filter costs a few times one of the diagonal filter.
_FEW_WEIGHTS = 256


@record
class ADFState(LearnerState, Deferrable):
    """The state of `adf`. Its size does not depend on the rows seen.

    Attributes:
        compensation: The rounding error of the belief's mean.
        prior: Kept only for drift or forgetting.
        num_waiting: Rows whose drift a full covariance has yet to receive.
        columns: For a diagonal belief, the origin that its root is on; see `Belief.origin`.
        joint: For a diagonal belief of few weights, the same with a full covariance. If the first
            row shows raw columns, this learns in its place.
        is_joint: Whether it does.
    """

    belief: Belief
    compensation: Float[Array, " weights"]
    prior: Belief | None
    num_waiting: Int[Array, ""] | None
    columns: _diagonal.Columns | None = None
    joint: Belief | None = None
    is_joint: Bool[Array, ""] | None = None


@record
class ADF(Learner[ADFState]):
    """The learner that `adf` returns. Both fields are None if the weights are fixed."""

    drift: AnyArray | None
    forgetting: AnyArray | None

    _state_type = ADFState
    _takes_low_rank = True

    def _start(self, key: Array, prior: Belief) -> ADFState:
        if prior.rank and self.drift is not None:
            raise ValueError(
                "adf's drift and forgetting cannot take a prior with covariance='low_rank'; use "
                "'full' or 'diagonal'."
            )
        rest = (None, None) if self.drift is None else (prior, jnp.int32(0))
        # Drift is in the prior's terms, which another origin would change.
        columns = _diagonal.columns_of(prior) if self.drift is None else None
        state = ADFState(_filter.aligned(prior), jnp.zeros_like(prior.loc), *rest, columns)
        is_small = len(prior.loc) <= _FEW_WEIGHTS and num_features(prior) <= _diagonal.FEW_FEATURES
        if columns is None or not is_small:
            return state
        joint = _filter.aligned(with_full_root(prior))
        return dataclasses.replace(state, joint=joint, is_joint=jnp.bool_(False))

    def _posterior(self, state: ADFState) -> Belief:
        belief, joint = (
            without_origin(_diagonal.with_origin(state.belief, state.columns)),
            state.joint,
        )
        return (
            belief
            if joint is None
            else cond(state.is_joint, lambda: mean_field(joint), lambda: belief)
        )

    def _log_probs(self, state: ADFState, rows: Rows) -> Array:
        belief, rows = _diagonal.prepared(state.belief, state.columns, rows)

        def under(belief: Belief) -> Array:
            return _scores.log_predictive(belief, *_scores.moments(belief, rows))

        if (joint := state.joint) is None:
            return under(belief)
        return cond(state.is_joint, lambda: under(joint), lambda: under(belief))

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
        if state.joint is not None and self.drift is None:
            return *_either_filter(state, _stream.dense(rows, state.belief)), {}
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

        columns = state.columns
        if state.belief.is_diagonal:
            filtered, columns, moments = _diagonal.filter_rows(filtered, columns, rows, drift)
        elif state.belief.rank:
            filtered, moments = _low_rank.filter_rows(filtered, rows)
        elif drift is None:
            filtered, moments = _settled.filter_rows(filtered, rows)
        else:
            (filtered, num_waiting), moments = _with_drift(filtered, num_waiting, rows, drift)
        state = ADFState(filtered.belief, filtered.compensation, state.prior, num_waiting, columns)
        return state, _scores.log_predictive(state.belief, *moments, y=rows.y), {}


def _either_filter(state: ADFState, rows: Rows) -> tuple[ADFState, Array]:
    """Raw columns differ in units and are seldom independent, which no origin mends."""
    belief, joint, columns = state.belief, state.joint, state.columns
    assert joint is not None and columns is not None

    def jointly() -> tuple[ADFState, Array]:
        filtered, moments = _settled.filter_rows(Filtered(joint, state.compensation), rows)
        loc, compensation = filtered.belief.loc, filtered.compensation
        after = dataclasses.replace(belief, loc=loc), compensation, None, None, columns
        return ADFState(*after, filtered.belief, jnp.bool_(True)), _scores.log_predictive(
            joint, *moments, y=rows.y
        )

    def apart() -> tuple[ADFState, Array]:
        start = Filtered(belief, state.compensation)
        filtered, seen, (means, sds) = _diagonal.filter_rows(start, columns, rows, None)
        after = ADFState(
            filtered.belief, filtered.compensation, None, None, seen, joint, jnp.bool_(False)
        )
        return after, _scores.log_predictive(belief, means, sds, y=rows.y)

    first = jnp.argmax(rows.weight > 0)
    is_raw = (rows.x[first] ** 2 > columns.scatter).any() & (belief.root != 0).all()
    is_first = (columns.count == 0) & (rows.weight[first] > 0)
    return cond(state.is_joint | (is_first & is_raw), jointly, apart)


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
    diagonal one it costs in proportion to the row's non-zeros, if `x` is sparse. With a
    low-rank one it costs O(weights x rank x (rank + classes)), and there is no drift or forgetting.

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
