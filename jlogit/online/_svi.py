"""Sequential variational inference with a window of recent rows."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._core import checks, control, devices
from jlogit._core.arrays import AnyArray
from jlogit._core.control import replace_where, select
from jlogit._core.records import record, static
from jlogit._data import Rows
from jlogit._gaussian import Belief, full, variational
from jlogit._gaussian.evidence import Evidence, evidence_of
from jlogit.online import _filter, _refit, _reservoir, _scores, _settled, _stream
from jlogit.online._learner import Learner, LearnerState, check_full
from jlogit.online._report import Flags

_MAX_WINDOW = 1_000_000
# A refit is due once this share of the window is new.
_REFIT_EVERY = 8
# The sample of older rows is this many windows long. Its error falls with the root of its size.
_WINDOWS_IN_SAMPLE = 8


@record
class SVIState(LearnerState):
    """The state of `svi`. Its size does not depend on the rows seen.

    Attributes:
        belief: Given all rows.
        base: Given the rows that have left the window.
        window: Recent rows, the oldest first. Free slots have weight zero.
        num_new: Rows that only the filter has learned since the last refit.
        prior: Given no rows. Without a window this field and the later ones are None.
        sample: A random sample of the rows that have left the window, weighted to stand for all.
        anchors: The scores around which `base` took those rows in.
        num_left: How many rows have left the window.
    """

    belief: Belief
    base: Belief
    window: Rows
    num_new: Int[Array, ""]
    prior: Belief | None = None
    sample: Rows | None = None
    anchors: Float[Array, " rows *classes"] | None = None
    num_left: Int[Array, ""] | None = None


class _Refitting(NamedTuple):
    state: SVIState
    is_due: Array
    is_rebuild: Array | bool
    converged: Array


@record
class SVI(Learner[SVIState]):
    """The learner that `svi` returns."""

    tol: AnyArray | None
    max_steps: AnyArray
    window: int = static()

    _state_type = SVIState

    def _start(self, key: Array, prior: Belief) -> SVIState:
        check_full("svi", prior)
        most = _refit.most_rows(prior) // (1 + _WINDOWS_IN_SAMPLE)
        _refit.check_room("window", self.window, most, prior)
        zero, sample = jnp.int32(0), _stream.empty(prior, _WINDOWS_IN_SAMPLE * self.window)
        state = SVIState(_filter.aligned(prior), prior, _stream.empty(prior, self.window), zero)
        if not self.window:
            return state
        return dataclasses.replace(
            state,
            prior=prior,
            sample=sample,
            anchors=prior.likelihood.lift(sample.offset, 1),
            num_left=zero,
        )

    def _first_try(self) -> "SVI":
        return _refit.without_newton(self)

    def _learns_in_batches(self) -> bool:
        return True

    def _learn(self, state: SVIState, rows: Rows, batch_size: int) -> tuple[SVIState, Array, Flags]:
        state, (moments, converged) = _stream.in_batches(self._learn_batch, state, rows, batch_size)
        return (
            state,
            _scores.log_predictive(state.belief, *moments, y=rows.y),
            {"unconverged": ~converged},
        )

    def _learn_batch(self, state: SVIState, rows: Rows) -> tuple[SVIState, Any]:
        filtered, moments = _settled.filter_rows(_filter.start(state.belief), rows)
        rows = rows.masked(~jax.vmap(lambda mean: jnp.isnan(mean).any())(moments[0]))
        # Padding goes last, so that it takes no slot in the window.
        order = jnp.argsort(rows.weight == 0, stable=True)
        joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b[order]]), state.window, rows)
        count = (rows.weight > 0).sum(dtype=jnp.int32)
        num_new, size = state.num_new + count, len(state.window.y)
        is_due = (count > 0) & (_REFIT_EVERY * num_new >= (state.window.weight > 0).sum())
        # A refit frees enough slots for all the rows that can arrive before the next one.
        spare = size // _REFIT_EVERY
        num_leaving, most_leaving = count + spare, len(order) + spare

        def refitted(due: _Refitting) -> _Refitting:
            state, converged, is_stale = self._refit(
                due.state, due.is_rebuild, num_leaving, most_leaving
            )
            is_due = jnp.where(due.is_rebuild, False, is_stale)
            return _Refitting(state, is_due, jnp.bool_(True), due.converged & converged)

        num_new = jnp.where(is_due, 0, num_new)
        state = dataclasses.replace(state, belief=filtered.belief, window=joined, num_new=num_new)
        start = _Refitting(state, is_due, jnp.bool_(False), jnp.bool_(True))
        if devices.is_cpu():
            # The first trip refits and a second may rebuild, which saves compiling the fit twice. A
            # conditional would also copy the sample at each row.
            end = control.while_loop(lambda due: due.is_due, refitted, start)
        else:
            # Compiled apart, each fit takes its rows at once. A long batch is nearly always due.
            refit = partial(refitted, start._replace(is_rebuild=False))
            is_long = len(order) >= size
            end = select(is_due, refit(), start) if is_long else replace_where(is_due, refit, start)
            end = replace_where(end.is_due, partial(refitted, end._replace(is_rebuild=True)), end)
        state, *_, converged = end
        window = state.window.per_row(lambda v: lax.dynamic_slice_in_dim(v, count, size))
        return dataclasses.replace(state, window=window), (moments, jnp.full(len(order), converged))

    def _refit(
        self, state: SVIState, is_rebuild: Array | bool, num_leaving: Array, most_leaving: int
    ) -> tuple[SVIState, Array, Array]:
        """The state after a fit, whether that converged, and whether the base is now stale.

        A refit fits the window under the base, which then takes in the window's first rows. A
        rebuild fits the sample and the window under the prior, and makes a new base of the sample.
        """
        rows, sample = state.window, state.sample
        prior, evidence, num_absorbed = _problem(state, is_rebuild, num_leaving)
        guide, converged = _refit.fit(prior, evidence, state.belief, self.tol, self.max_steps)
        leaving = evidence.first(
            num_absorbed, most_leaving if devices.is_cpu() else len(evidence.y)
        )
        absorbed = full.absorb(leaving, guide).belief(prior)
        fitted = guide.belief(prior), select(leaving.weight.sum() > 0, absorbed, prior)
        # Without a refit only the filter knows the leaving rows, so it takes over all of them.
        fallback = state.belief, select(jnp.asarray(is_rebuild), state.base, state.belief)
        (belief, base), is_sound = _refit.if_sound(fitted, jnp.bool_(True), fallback)
        is_gone = jnp.where(is_rebuild, False, (jnp.arange(len(rows.y)) < num_leaving) | ~is_sound)
        window, gone = (
            dataclasses.replace(rows, weight=jnp.where(is_in, rows.weight, 0))
            for is_in in (~is_gone, is_gone)
        )
        state = dataclasses.replace(state, belief=belief, base=base, window=window)
        if sample is None or state.anchors is None or state.num_left is None:
            return state, converged & is_sound, jnp.bool_(False)

        anchors, num_left = state.anchors, state.num_left
        if is_rebuild is not True:
            sample, anchors, num_left = _reservoir.added(sample, anchors, num_left, gone, belief)
        anchors = jnp.where(is_rebuild & is_sound, _reservoir.scores(belief, sample), anchors)
        state = dataclasses.replace(state, sample=sample, anchors=anchors, num_left=num_left)
        return state, converged & is_sound, _reservoir.is_stale(sample, anchors, num_left, belief)


def _problem(
    state: SVIState, is_rebuild: Array | bool, num_leaving: Array
) -> tuple[Belief, Evidence, Array]:
    """The prior and the evidence of a refit or a rebuild, and how many first rows to absorb."""
    window, sample = state.window, state.sample
    if state.prior is None or sample is None or is_rebuild is False:
        return state.base, evidence_of(state.base, window), num_leaving
    if is_rebuild is True:
        rows = jax.tree.map(lambda *v: jnp.concatenate(v), sample, window)
        return state.prior, evidence_of(state.prior, rows), jnp.int32(len(sample.y))
    prior, size = select(is_rebuild, state.prior, state.base), len(window.y)
    length = size + -(-len(sample.y) // size) * size

    def of(*parts: Rows) -> Evidence:
        evidence = evidence_of(prior, jax.tree.map(lambda *v: jnp.concatenate(v), *parts))
        spare = [(0, length - len(evidence.y))]
        rows = {
            k: jnp.pad(v, spare + [(0, 0)] * (v.ndim - 1)) for k, v in evidence.per_row().items()
        }
        return dataclasses.replace(evidence, **rows)

    evidence = control.cond(is_rebuild, lambda: of(sample, window), lambda: of(window))
    num_blocks = jnp.where(is_rebuild, jnp.int32(length // size), 1)
    evidence = dataclasses.replace(evidence, num_blocks=num_blocks, block_size=size)
    return prior, evidence, jnp.where(is_rebuild, len(sample.y), num_leaving)


def svi(*, window: int = 512, tol: float | None = None, max_steps: int | None = None) -> SVI:
    """A learner that keeps a full-covariance Gaussian up to date by variational inference.

    Each row is predicted by a filter that has seen all rows before it. The most recent rows are
    refitted exactly, under the posterior of the older ones as prior, whenever an eighth of them
    is new. So a row is reduced to a Gaussian only when the belief around it has settled.

    If the belief moves far after that, as in a sorted stream, the older rows are fitted again from
    a random sample of them, which is eight windows long.

    Args:
        window: How many recent rows to keep. With 0, each batch is one `bayes.svi` from the last
            posterior, which is faster but lets the mean lag behind exact Bayes.
        tol: As in `bayes.svi`.
        max_steps: As in `bayes.svi`.
    """
    return SVI(
        *checks.stopping(tol, max_steps, variational.MAX_STEPS),
        checks.count("window", window, 0, _MAX_WINDOW),
    )
