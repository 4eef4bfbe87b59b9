"""HMMs fitted by counting labelled states, or by the Baum-Welch form of EM."""

import dataclasses
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit import crf
from jlogit._core import checks, control, devices
from jlogit._core.arrays import ArrayLike, class_indices, is_traced, weighted
from jlogit._core.records import record
from jlogit._data import frames
from jlogit._matrix import MatrixLike
from jlogit.expfam import _em, _fit, _hmm, _inputs, _mixture, _padding, _precision, _rows, _seeding
from jlogit.expfam._em import Diagnosis, EMFit
from jlogit.expfam._family import Family, Regularisation
from jlogit.expfam._hmm import HMM
from jlogit.expfam._rows import Assignment, Table
from jlogit.expfam._special import safe_log

_MAX_STATES = 30_000


@record
class _Sequences:
    family: Family
    x: Table
    shift: Array
    states: Array
    mask: Array
    options: Regularisation
    transition_smoothing: Array
    # Where each position stood before the sequences were padded.
    places: Array | None


@record
class _Occupancy:
    """How often each state emits each position, comes first, and follows each other."""

    positions: Assignment
    initial: Float[Array, " states"]
    transitions: Float[Array, "states states"]


@_precision.precise("x")
def fit_hmm(
    family: Family,
    x: MatrixLike,
    states: ArrayLike,
    *,
    num_states: int,
    mask: ArrayLike | None = None,
    transition_smoothing: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> HMM:
    """The maximum-likelihood HMM for sequences whose states are known.

    Args:
        family: That of the emissions, regularised by `smoothing`, `shrinkage` and `ridge` as in
            `fit`. With smoothing, a Bernoulli, categorical or multinomial state may be absent.
        x: Shape ``(..., time, columns)``.
        states: Shape ``(..., time)``.
        num_states: Static.
        mask: ``(..., time)``; a false position is skipped, whatever it holds.
        transition_smoothing: A count added to every first state and every transition. A state
            that nothing follows gets uniform transitions.

    Raises:
        ValueError: For a bad shape or value, or a state without an estimate. Under a trace all
            but the first give a model of NaN.

    Examples:
        >>> from jlogit.expfam import Poisson
        >>> hmm = fit_hmm(Poisson(), [[1], [1], [5], [7]], [0, 0, 1, 1], num_states=2)
        >>> hmm.transition_probs.tolist(), hmm.emissions.means.tolist()
        ([[0.5, 0.5], [0.0, 1.0]], [[1.0], [6.0]])
    """
    if states is None:
        raise ValueError("states is None; for sequences without labels use fit_hmm_em.")
    count, names = checks.count("num_states", num_states), frames.names(x)
    options = transition_smoothing, smoothing, shrinkage, ridge
    task, check_values = _task(family, x, states, mask, count, *options)
    hmm, diagnosis = _fit_hmm(task, count)
    if not is_traced(hmm, task) and np.isnan(hmm.emissions.log_weights).any():
        check_values()
        _mixture.raise_failure(family, diagnosis, None, "state")
    return frames.attached(_marked(hmm, diagnosis), names)


@_precision.precise("x")
def fit_hmm_em(
    key: Array,
    family: Family,
    x: MatrixLike,
    states: ArrayLike | None = None,
    *,
    num_states: int,
    mask: ArrayLike | None = None,
    transition_smoothing: ArrayLike = 0.0,
    smoothing: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    init: HMM | None = None,
    tol: ArrayLike = 1e-6,
    max_steps: int = 500,
) -> EMFit:
    """Fit an HMM by EM to sequences of whose states some, or none, are known.

    An unknown state is -1. The other arguments are those of `fit_hmm` and `fit_mixture`, and
    `tol` is in nats per position. Without `transition_smoothing`, a transition that `init`
    forbids stays forbidden.
    """
    count, start = (
        checks.count("num_states", num_states),
        None if init is None else _hmm.checked(init),
    )
    names = frames.agreed(frames.known_by(start), x, "init")
    options = transition_smoothing, smoothing, 0.0, ridge
    task, check_values = _task(family, x, states, mask, count, *options, em=(key, start))
    result, diagnosis = _fit_hmm_em(key, task, start, count, *_em.stopping(family, tol, max_steps))
    if _em.is_invalid(result, task, start):
        check_values()
        _mixture.raise_failure(family, diagnosis, start and start.emissions, "state", "num_states")
    result = dataclasses.replace(result, model=_marked(result.model, diagnosis))
    return frames.attached(result, names)


def _marked(hmm: HMM, diagnosis: Diagnosis) -> HMM:
    return dataclasses.replace(hmm, emissions=diagnosis.marked(hmm.emissions))


def _task(
    family: Family,
    x: Any,
    states: Any,
    mask: ArrayLike | None,
    count: int,
    added: Any,
    *strengths: Any,
    em: tuple[Array, _hmm.Sequences | None] | None = None,
) -> tuple[_Sequences, Callable[[], None]]:
    """What a fit works on, and a function that raises for its first bad value.

    Args:
        em: EM's key, and the model that it starts from.
    """
    if count > _MAX_STATES:
        raise ValueError(
            f"num_states is {count:,}, past the limit of {_MAX_STATES:,}, as every pair has a "
            "transition; merge states, or leave out the transitions with fit or fit_mixture."
        )
    x, mask = _hmm.sequences(partial(_inputs.rows, family, any_rank=True), x, mask)
    if math.prod(x.shape[:-1]) == 0 or not (is_traced(mask) or np.asarray(mask).any()):
        raise ValueError("x has no unmasked position, so there is nothing to fit.")
    family, dtype = _inputs.family(family, x.shape[-1], count), _precision.dtype_of(x)
    added = checks.number("transition_smoothing", added, 0)
    checks.non_negative("transition_smoothing", added, dtype)
    states = _em.checked_labels("states", states, mask.shape)
    options = _inputs.regularisation(family, x.shape[-1], *strengths, is_em=bool(em))
    key, start = em or (None, None)
    if em:
        _inputs.check_shares(mask.size, count, "num_states")
        _mixture.check_start(em[0], start and start.emissions, family, x, count)
    others = family, options, added, start
    padding = _padding.of_sequences(x, (states, mask), others, key=None if start else key)
    places = padding.sizes and em and np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    parts: Any = (
        *_hmm.place(family, x, mask, dtype, padding, fitted=False),
        *map(padding.padded, (states, mask)),
        options,
        added,
        padding.padded(places),
    )

    def check_values() -> None:
        _em.check_labels("states", states, -1 if em else 0, count, mask)
        _inputs.check_support(family, x, dtype, mask)

    return _Sequences(family, *parts), check_values


def _weights(task: _Sequences, is_bad_state: Array) -> Array:
    """1 for each position in use, 0 for the masked ones and NaN for bad ones."""
    is_bad = (task.mask != 0) & (is_bad_state | (task.mask != 1)) | jnp.isnan(
        task.transition_smoothing
    )
    return _inputs.spoiled(task.mask.astype(task.shift.dtype), is_bad).ravel()


def _maximise(task: _Sequences, counts: _Occupancy) -> tuple[HMM, Diagnosis]:
    def normalised(values: Array) -> Array:
        dtype = task.shift.dtype
        values = values.astype(dtype) + task.transition_smoothing.astype(dtype)
        values = jnp.where(values.sum(-1, keepdims=True) == 0, 1, values)
        return values / values.sum(-1, keepdims=True)

    positions = counts.positions
    totals = _fit.summarise(task.family, _rows.flat(task.x), task.shift, positions, positions.count)
    joint, flaws = _fit.maximise(totals, task.options, may_be_empty=True)
    probs = normalised(counts.initial), normalised(counts.transitions)
    probs = _inputs.spoiled(probs, jnp.isnan(joint.log_weights).any())
    return HMM(*probs, joint), Diagnosis.of(totals, flaws)


@partial(control.jit, static_argnames="count")
@devices.reduces_rows
def _fit_hmm(task: _Sequences, count: int) -> tuple[HMM, Diagnosis]:
    states, is_used = class_indices(task.states, count), task.mask != 0
    weights, states = _weights(task, states < 0), jnp.maximum(states, 0)
    latest = lax.cummax(jnp.where(is_used, jnp.arange(is_used.shape[-1]), -1), is_used.ndim - 1)
    before = jnp.roll(latest, 1, -1).at[..., 0].set(-1)
    # The extra row counts the states that nothing precedes. Integers count exactly.
    previous = jnp.where(before < 0, count, jnp.take_along_axis(states, before, -1))
    pairs = (
        jnp.zeros((count + 1, count), jnp.int32).at[previous, states].add(is_used.astype(jnp.int32))
    )
    return _maximise(
        task, _Occupancy(Assignment(weights, states.ravel(), count), pairs[-1], pairs[:-1])
    )


@partial(control.jit, static_argnames=("count", "max_steps"))
@devices.reduces_rows
def _fit_hmm_em(
    key: Array, task: _Sequences, init: HMM | None, count: int, tol: Array, max_steps: int
) -> tuple[EMFit, Diagnosis]:
    dtype = task.shift.dtype
    states, is_bad = _em.partial_labels(task.states, count)
    weights = _weights(task, is_bad)
    is_allowed = (states[..., None] < 0) | (states[..., None] == jnp.arange(count))

    def positions(shares: Array) -> Assignment:
        return Assignment(shares.reshape(-1, count) * weights[:, None], None, count)

    def counted(hmm: HMM, handicaps: Any) -> tuple[_Occupancy, Array]:
        chain = _hmm.posterior(hmm, task.x, task.shift, task.mask)

        def evidence(emissions: Array, start: Array, transitions: Array) -> Array:
            scores = dataclasses.replace(
                chain, emissions=emissions, start=start, transitions=transitions
            )
            return crf.log_partition(scores).sum()

        # The gradient in a score is its expected count, with no time x states² array.
        emissions = jnp.where(is_allowed, chain.emissions + handicaps, -jnp.inf)
        total, (shares, *pairs) = jax.value_and_grad(evidence, (0, 1, 2))(
            emissions, chain.start, chain.transitions
        )
        return _Occupancy(positions(shares), *pairs), total

    def expect(hmm: HMM) -> tuple[_Occupancy, Array]:
        once, handicaps = _em.penalties(hmm.emissions, task.options)
        counts, total = counted(hmm, handicaps)
        logs = sum(
            safe_log(jnp.asarray(p)).sum() for p in (hmm.initial_probs, hmm.transition_probs)
        )
        return counts, total + once + weighted(
            task.transition_smoothing.astype(dtype), jnp.asarray(logs)
        )

    if init is None:
        places = None if task.places is None else task.places.ravel()
        guess = partial(_seeding.first_guess, is_widened=task.options.is_widened, places=places)
        shares = guess(key, _rows.flat(task.x), states.ravel(), weights, count)
        counts = _Occupancy(
            positions(shares), jnp.ones(count, dtype), jnp.ones((count, count), dtype)
        )
    else:
        counts, total = counted(_inputs.cast(init, dtype), 0)
        counts = _inputs.spoiled(counts, ~jnp.isfinite(total))
    masses = operator.attrgetter("positions.weights")
    return _em.climb(partial(_maximise, task), expect, masses, counts, tol, max_steps)
