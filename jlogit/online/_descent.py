"""Online gradient descent."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit import likelihoods
from jlogit._core import checks
from jlogit._core.arrays import AnyArray, accumulate
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian import Belief
from jlogit.online import _scores, _standardised, _stream
from jlogit.online._learner import Learner, LearnerState
from jlogit.online._report import Flags

# With this rate on rows of length 1, the summed loss is at most 1.53 L_w + 0.45 |w|² for every w.
# That is for a binary logit model. A softmax has 1.53 L_w + 0.9 |w|² at half the rate.
RATE = 1.7


@record
class DescentState(LearnerState):
    """The state of `gradient_descent`.

    Attributes:
        belief: The weights, as a diagonal belief without uncertainty.
        compensation: With a radius, their rounding error.
        longest: With a radius, the largest squared length of a row so far.
        columns: Without a radius, each column's running statistics and standardised weights.
        num_rows: Without a radius, the rows learned.
    """

    belief: Belief
    compensation: Float[Array, " weights"]
    longest: Float[Array, ""]
    columns: _standardised.Table | None = None
    num_rows: Float[Array, ""] | None = None


@record
class GradientDescent(Learner[DescentState]):
    """The learner that `gradient_descent` returns."""

    learning_rate: AnyArray
    radius: AnyArray | None

    _state_type = DescentState

    def _start(self, key: Array, prior: Belief) -> DescentState:
        kinds = likelihoods.Bernoulli, likelihoods.Categorical
        likelihoods.require(
            prior.likelihood, "online.gradient_descent, which adaptive includes,", *kinds
        )
        zeros = jnp.zeros_like(prior.loc)
        belief = dataclasses.replace(prior, root=zeros, is_diagonal=True)
        rest = (_standardised.start(prior), zeros[0]) if self.radius is None else ()
        return DescentState(belief, zeros, zeros[0], *rest)

    def _log_probs(self, state: DescentState, rows: Rows) -> Array:
        return _scores.log_probs(state.belief, _scores.moments(state.belief, rows)[0])

    def _learn(
        self, state: DescentState, rows: Rows, batch_size: int
    ) -> tuple[DescentState, Array, Flags]:
        rate = jnp.asarray(self.learning_rate, state.belief.loc.dtype)
        # The state tells the rule, so that one begun with plain steps goes on with them.
        if state.columns is None or state.num_rows is None:
            state, scores = self._plain_steps(state, rows, rate)
        elif self.radius is None:
            belief, columns, num_rows, scores = _standardised.descend(
                state.belief, state.columns, state.num_rows, rows, rate
            )
            state = dataclasses.replace(state, belief=belief, columns=columns, num_rows=num_rows)
        else:
            raise ValueError("state is from a learner without a radius; call learner.init.")
        return state, _scores.log_probs(state.belief, scores), {}

    def _plain_steps(
        self, state: DescentState, rows: Rows, rate: Array
    ) -> tuple[DescentState, Array]:
        belief = state.belief
        radius = jnp.asarray(1 if self.radius is None else self.radius, rate.dtype)

        def step(carry: tuple[Array, Array], row: Rows) -> tuple[tuple[Array, Array], Array]:
            table, before = carry

            def read(columns: Any) -> list[Array]:
                loc = _scores.gather(table, columns)[:, 0]
                return [loc, jnp.zeros_like(loc)]

            scores, _ = _scores.independent(belief, row, read)
            slope = _scores.gradient(belief, scores, row) * rate
            longest = jnp.maximum(before, _stream.squared_norm(row, belief))
            slope /= jnp.maximum(radius**2, longest)
            is_sound = jnp.isfinite(scores + slope + longest).all()

            def write(table: Array, columns: Any, values: Array) -> Array:
                loc, compensation = jnp.unstack(_scores.gather(table, columns), axis=1)
                moved = accumulate(
                    (loc, compensation), values[:, None] * jnp.where(is_sound, slope, 0)
                )
                return table.at[columns].set(jnp.stack(moved, 1), mode="drop")

            longest = jnp.where(is_sound & (row.weight > 0), longest, before)
            carry = _stream.fold(write, table, row, belief), longest
            return carry, jnp.where(is_sound, scores, jnp.nan)

        table = jnp.stack(
            [_scores.by_column(belief, v) for v in (belief.loc, state.compensation)], 1
        )
        (table, longest), scores = _stream.scan(step, (table, state.longest), rows)
        state = DescentState(
            dataclasses.replace(belief, loc=table[:, 0].ravel()), table[:, 1].ravel(), longest
        )
        return state, scores


def gradient_descent(
    *, learning_rate: float = RATE, radius: float | None = None
) -> GradientDescent:
    """A learner that takes one gradient step per row, from the prior's mean. It has no uncertainty.

    By default it is AdaGrad on columns that it standardises as they arrive, so their units do not
    matter. A row costs in proportion to its non-zeros, if `x` is sparse.

    Args:
        learning_rate: A factor on every step.
        radius: If given, take plain steps on the raw columns, of ``learning_rate / radius**2``
            times the gradient, for which a loss bound is proven. Once a row is longer than
            `radius`, counting an intercept as a column of 1, the longest row so far takes its
            place.
    """
    return GradientDescent(
        checks.number("learning_rate", learning_rate, 0, above=True),
        None if radius is None else checks.number("radius", radius, 0, above=True),
    )
