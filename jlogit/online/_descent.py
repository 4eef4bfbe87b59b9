"""Online gradient descent."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit import _log_probs
from jlogit._arrays import AnyArray, accumulate, record, weighted
from jlogit.bayes import Belief
from jlogit.online import _rows, _scores
from jlogit.online._adf import number
from jlogit.online._learner import Learner
from jlogit.online._report import Flags
from jlogit.online._rows import Rows

# With this rate on rows of length 1, the summed loss is at most 1.53 L_w + 0.45 |w|² for every w.
RATE = 1.7


@record
class DescentState:
    """The state of `gradient_descent`.

    Attributes:
        belief: The weights, as a diagonal belief without uncertainty.
        excess: Their rounding error.
        longest: The largest squared length of a row so far.
    """

    belief: Belief
    excess: Float[Array, " weights"]
    longest: Float[Array, ""]


@record
class GradientDescent(Learner[DescentState]):
    """The learner that `gradient_descent` returns."""

    learning_rate: AnyArray
    radius: AnyArray

    _state_type = DescentState

    def _start(self, key: Array, prior: Belief) -> DescentState:
        zeros = jnp.zeros_like(prior.loc)
        belief = dataclasses.replace(prior, root=zeros, is_diagonal=True)
        return DescentState(belief, zeros, zeros[0])

    def _log_probs(self, state: DescentState, rows: Rows) -> Array:
        return _scores.log_probs(state.belief, _scores.moments(state.belief, rows)[0])

    def _learn(
        self, state: DescentState, rows: Rows, batch_size: int
    ) -> tuple[DescentState, Array, Flags]:
        belief = state.belief
        rate, radius = (jnp.asarray(v, belief.loc.dtype) for v in (self.learning_rate, self.radius))

        def step(carry: tuple[Array, Array], row: Rows) -> tuple[tuple[Array, Array], Array]:
            table, before = carry

            def read(columns: Any) -> list[Array]:
                loc = _scores.gather(table, columns)[:, 0]
                return [loc, jnp.zeros_like(loc)]

            scores, _ = _scores.independent(belief, row, read)
            if belief.num_classes is None:
                slope = _log_probs.bernoulli(belief.link, 1, scores, row.y)
            else:
                slope = (jnp.arange(len(scores)) == row.y) - jnp.exp(_log_probs.log_softmax(scores))
            slope = weighted(row.weight, slope) * rate
            longest = jnp.maximum(before, _rows.squared_norm(row, belief))
            slope /= jnp.maximum(radius**2, longest)
            is_sound = jnp.isfinite(scores + slope + longest).all()

            def write(table: Array, columns: Any, values: Array) -> Array:
                loc, excess = jnp.unstack(_scores.gather(table, columns), axis=1)
                moved = accumulate((loc, excess), values[:, None] * jnp.where(is_sound, slope, 0))
                return table.at[columns].set(jnp.stack(moved, 1), mode="drop")

            longest = jnp.where(is_sound & (row.weight > 0), longest, before)
            carry = _rows.fold(write, table, row, belief), longest
            return carry, jnp.where(is_sound, scores, jnp.nan)

        table = jnp.stack([_scores.by_column(belief, v) for v in (belief.loc, state.excess)], 1)
        (table, longest), scores = _rows.scan(step, (table, state.longest), rows)
        state = DescentState(
            dataclasses.replace(belief, loc=table[:, 0].ravel()), table[:, 1].ravel(), longest
        )
        return state, _scores.log_probs(belief, scores), {}


def gradient_descent(*, learning_rate: float = RATE, radius: float = 1.0) -> GradientDescent:
    """A learner that takes one gradient step per row, from the prior's mean. It has no uncertainty.

    The step is ``learning_rate / radius**2`` times the gradient. Once a row is longer than
    `radius`, counting an intercept as a column of 1, the longest row so far takes its place, so
    raw columns do not throw it off. A row costs in proportion to its non-zeros, if `x` is sparse.
    """
    return GradientDescent(
        number("learning_rate", learning_rate, 0, float("inf"), above=True),
        number("radius", radius, 0, float("inf"), above=True),
    )
