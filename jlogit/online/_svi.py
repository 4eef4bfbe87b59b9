"""Sequential variational inference with a window of recent rows."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jlogit._arrays import AnyArray, record, replace_where, select, static
from jlogit.bayes import Belief, _svi, _variational
from jlogit.online import _filter, _refit, _rows, _scores
from jlogit.online._learner import Learner, check_full
from jlogit.online._report import Flags
from jlogit.online._rows import Rows
from jlogit.regression import _inputs

_MAX_WINDOW = 1_000_000
# A refit is due once this share of the window is new.
_REFIT_EVERY = 8


@record
class SVIState:
    """The state of `svi`. Its size does not depend on the rows seen.

    Attributes:
        belief: Given all rows.
        base: Given the rows that have left the window.
        window: Recent rows, the oldest first. Free slots have weight zero.
        num_new: Rows that only the filter has learned since the last refit.
    """

    belief: Belief
    base: Belief
    window: Rows
    num_new: Int[Array, ""]


@record
class SVI(Learner[SVIState]):
    """The learner that `svi` returns."""

    tol: AnyArray | None
    max_steps: AnyArray
    window: int = static()

    _state_type = SVIState

    def _start(self, key: Array, prior: Belief) -> SVIState:
        check_full("svi", prior)
        window = _refit.buffer(prior, self.window)
        return SVIState(_filter.aligned(prior), prior, window, jnp.int32(0))

    def _learns_in_batches(self) -> bool:
        return True

    def _learn(self, state: SVIState, rows: Rows, batch_size: int) -> tuple[SVIState, Array, Flags]:
        state, (moments, converged) = _rows.in_batches(self._learn_batch, state, rows, batch_size)
        return state, _scores.log_predictive(state.belief, *moments), {"unconverged": ~converged}

    def _learn_batch(self, state: SVIState, rows: Rows) -> tuple[SVIState, Any]:
        filtered, moments = _rows.scan(_filter.step, _filter.start(state.belief), rows)
        rows = _rows.masked(rows, ~jax.vmap(lambda mean: jnp.isnan(mean).any())(moments[0]))
        # Padding goes last, so that it takes no slot in the window.
        order = jnp.argsort(rows.weight == 0, stable=True)
        joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b[order]]), state.window, rows)
        count = (rows.weight > 0).sum(dtype=jnp.int32)
        num_new, size = state.num_new + count, len(state.window.y)
        is_due = (count > 0) & (_REFIT_EVERY * num_new >= (state.window.weight > 0).sum())
        # A refit frees enough slots for all the rows that can arrive before the next one.
        spare = size // _REFIT_EVERY
        num_leaving, most_leaving = count + spare, len(order) + spare

        def refitted() -> tuple[tuple[Belief, Belief, Array], Array]:
            leaving = _refit.first(joined, num_leaving, most_leaving)
            *beliefs, converged = self._refit(filtered.belief, state.base, joined, leaving)
            # Without a refit only the filter knows the leaving rows, so it takes over all of them.
            fallback = filtered.belief, filtered.belief, jnp.int32(len(joined.y))
            return _refit.if_sound((*beliefs, num_leaving), converged, fallback)

        (belief, base, num_left), converged = replace_where(
            is_due, refitted, ((filtered.belief, state.base, jnp.int32(0)), jnp.bool_(True))
        )
        has_left = jnp.arange(len(joined.y)) < num_left
        joined = _rows.masked(joined, ~has_left)
        window = jax.tree.map(lambda values: lax.dynamic_slice_in_dim(values, count, size), joined)
        state = SVIState(belief, base, window, jnp.where(is_due, 0, num_new))
        return state, (moments, jnp.full(len(order), converged))

    def _refit(
        self, filtered: Belief, base: Belief, rows: Rows, leaving: Rows
    ) -> tuple[Belief, Belief, Array]:
        """The posterior of `rows` under `base`, `base` after those `leaving`, and convergence."""
        guide, converged = _refit.fit(base, rows, filtered, self.tol, self.max_steps)
        absorbed = _variational.absorb(_refit.evidence(base, leaving), guide).belief(base)
        return guide.belief(base), select((leaving.weight > 0).any(), absorbed, base), converged


def svi(*, window: int = 512, tol: float | None = None, max_steps: int | None = None) -> SVI:
    """A learner that keeps a full-covariance Gaussian up to date by variational inference.

    Each row is predicted by a filter that has seen all rows before it. The most recent rows are
    refitted exactly, under the posterior of the older ones as prior, whenever an eighth of them
    is new. So a row is reduced to a Gaussian only when the belief around it has settled.

    Args:
        window: How many rows to keep. With 0, each batch is one `bayes.svi` from the last
            posterior, which is faster but lets the mean lag behind exact Bayes.
        tol: As in `bayes.svi`.
        max_steps: As in `bayes.svi`.
    """
    if not 0 <= operator.index(window) <= _MAX_WINDOW:
        raise ValueError(f"window is {window}; give a number of rows from 0 to {_MAX_WINDOW:,}.")
    return SVI(*_inputs.stopping(tol, max_steps, _svi.MAX_STEPS), operator.index(window))
