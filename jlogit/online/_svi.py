"""Sequential variational inference with a window of recent rows."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jlogit._arrays import AnyArray, record, replace_where, select, static
from jlogit.bayes import Belief, _belief, _rows, _svi, _variational
from jlogit.bayes._rows import CleanRows
from jlogit.online._filter import filter_rows
from jlogit.online._learner import Learner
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

    key: Array
    belief: Belief
    base: Belief
    window: CleanRows
    num_new: Int[Array, ""]


@record
class SVI(Learner[SVIState]):
    """The learner that `svi` returns."""

    tol: AnyArray | None
    max_steps: AnyArray
    window: int = static()

    def init(self, key: Array, prior: Belief) -> SVIState:
        _svi.check_key(key)
        _belief.check_values("prior", _belief.checked("prior", prior))
        x = jnp.zeros((self.window, len(prior.loc) - prior.fit_intercept), prior.loc.dtype)
        zeros = jnp.zeros(self.window, x.dtype)
        return SVIState(key, prior, prior, CleanRows(x, zeros, zeros, zeros), jnp.int32(0))

    def posterior(self, state: SVIState) -> Belief:
        if not isinstance(state, SVIState):
            raise ValueError(
                f"state is a {type(state).__name__}; get one from learner.init(key, prior)."
            )
        return state.belief

    def _learn(self, state: SVIState, rows: CleanRows) -> tuple[SVIState, Array, Array]:
        belief, losses = filter_rows(state.belief, rows)
        # Padding goes last, so that it takes no slot in the window.
        order = jnp.argsort(rows.weight == 0, stable=True)
        joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b[order]]), state.window, rows)
        count = (rows.weight > 0).sum(dtype=jnp.int32)
        num_new, size = state.num_new + count, len(state.window.y)
        is_due = (count > 0) & (_REFIT_EVERY * num_new >= (state.window.weight > 0).sum())
        # A refit frees enough slots for all the rows that can arrive before the next one.
        num_leaving = count + size // _REFIT_EVERY

        belief, base, converged = replace_where(
            is_due,
            lambda: self._refit(
                belief, state.base, joined, num_leaving, len(losses) + size // _REFIT_EVERY
            ),
            (belief, state.base, jnp.bool_(True)),
        )
        has_left = is_due & (jnp.arange(len(joined.y)) < num_leaving)
        joined = dataclasses.replace(joined, weight=jnp.where(has_left, 0, joined.weight))
        window = jax.tree.map(lambda values: lax.dynamic_slice_in_dim(values, count, size), joined)
        return (
            SVIState(state.key, belief, base, window, jnp.where(is_due, 0, num_new)),
            losses,
            converged,
        )

    def _refit(
        self, filtered: Belief, base: Belief, rows: CleanRows, num_leaving: Array, most_leaving: int
    ) -> tuple[Belief, Belief, Array]:
        """The posterior of `rows` under `base`, and `base` updated with the first of them."""
        evidence = _rows.evidence(base, rows)
        guess = _variational.guide_of(filtered, base)
        guide, _, converged, _ = _variational.maximise(
            evidence, guess, tol=self.tol, max_steps=self.max_steps
        )
        leaving = jax.tree.map(lambda values: values[:most_leaving], evidence)
        weight = jnp.where(jnp.arange(most_leaving) < num_leaving, leaving.weight, 0)
        absorbed = _variational.absorb(dataclasses.replace(leaving, weight=weight), guide)
        beliefs = guide.belief(base), select((weight > 0).any(), absorbed.belief(base), base)
        # If the refit overflows, the belief survives and the failure is reported.
        is_sound = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(beliefs)))
        return *select(is_sound, beliefs, (filtered, base)), converged & is_sound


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
