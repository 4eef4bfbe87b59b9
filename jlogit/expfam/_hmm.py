"""Joint distributions of sequences and their states, and the chains that are their conditionals."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import crf
from jlogit._core import checks, control
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    describe_first,
    float_dtype,
    is_traced,
    owned,
)
from jlogit._core.records import record
from jlogit._matrix import MatrixLike, is_sparse
from jlogit.expfam import _inputs, _padding, _precision, _predict, _rows
from jlogit.expfam._family import Family
from jlogit.expfam._joint import Joint, class_count
from jlogit.expfam._padding import Padding
from jlogit.expfam._rows import Table


@record
class HMM:
    """A hidden Markov model.

    Attributes:
        initial_probs: The first state's distribution.
        transition_probs: Row ``i`` is the distribution of the state after ``i``.
        emissions: Its classes are the states' distributions, as from `mixture`. Its priors play
            no part; a fit sets them to the states' shares of the positions.
    """

    initial_probs: ArrayLike
    transition_probs: ArrayLike
    emissions: Joint

    @property
    def needs_float64(self) -> bool:
        """That of `emissions`."""
        return self.emissions.needs_float64


@record
class SequenceJoint:
    """The joint from `from_crf`: an HMM whose states follow a chain that need not be normalised.

    Attributes:
        emissions: Its classes are the states' distributions, and its `log_weights` score a state
            at each position.
        transitions: Scores of adjacent states, as in `crf.Chain`, like `start` and `end`.
    """

    emissions: Joint
    transitions: Float[Array, "states states"]
    start: Float[Array, " states"]
    end: Float[Array, " states"]


Sequences = HMM | SequenceJoint


def hmm_to_chain(
    initial_probs: ArrayLike,
    transition_probs: ArrayLike,
    emission_log_probs: ArrayLike,
    *,
    mask: ArrayLike | None = None,
) -> crf.Chain:
    """The CRF that is an HMM's posterior over states. Its log-partition is the HMM's evidence.

    Args:
        initial_probs: Shape ``(..., states)``.
        transition_probs: ``(..., states, states)``, with rows that sum to 1. Zeros forbid.
        emission_log_probs: ``(..., time, states)``: ``log p(x_t | state)``.
        mask: ``(..., time)``; a false position is skipped.

    Examples:
        >>> chain = hmm_to_chain([1, 0], [[0, 1], [1, 0]], jnp.log(jnp.full((3, 2), 0.5)))
        >>> round(float(jnp.exp(crf.log_partition(chain))), 3), crf.viterbi(chain)[0].tolist()
        (0.125, [0, 1, 0])
    """
    emissions = as_array("emission_log_probs", emission_log_probs)
    if emissions.ndim < 2:
        raise ValueError(
            f"emission_log_probs has shape {emissions.shape}; expected (..., time, states)."
        )
    probs = checked_probs(initial_probs, transition_probs, emissions.shape[-1])
    start, transitions = _logs(*probs, float_dtype(*probs, emissions))
    mask = None if mask is None else as_array("mask", mask)
    return crf.Chain(owned(emissions), transitions, start, mask=owned(mask))


def checked_probs(initial: Any, transitions: Any, count: int) -> tuple[AnyArray, AnyArray]:
    given = {"initial_probs": (initial, (count,)), "transition_probs": (transitions, (count,) * 2)}
    arrays = []
    for name, (value, shape) in given.items():
        arrays.append(as_array(name, value))
        if arrays[-1].shape[-len(shape) :] != shape:
            raise ValueError(f"{name} has shape {arrays[-1].shape}, but there are {count} states.")
        _inputs.check_probabilities(name, arrays[-1])
    return arrays[0], arrays[1]


def _logs(initial: Any, transitions: Any, dtype: np.dtype) -> tuple[Array, Array]:
    def one(values: AnyArray) -> Array:
        is_checked = isinstance(values, np.ndarray)
        return (_inputs.logarithms if is_checked else _device_logs)(values, dtype)

    return one(initial), one(transitions)


@partial(control.jit, static_argnames="dtype")
def _device_logs(values: Array, dtype: np.dtype) -> Array:
    return _inputs.log_probabilities(values.astype(dtype))


@_precision.precise("model", "x")
def to_chain(model: Sequences, x: MatrixLike, *, mask: ArrayLike | None = None) -> crf.Chain:
    """The posterior over the states of `x`, of shape ``(..., time, columns)``, as a chain.

    ``crf.log_partition`` of it is ``log p(x)`` and ``crf.score`` is ``log p(x, states)``. Use
    ``crf.marginals`` for each position's posterior and ``crf.viterbi`` to decode.
    """
    model = checked(model)
    joint = model.emissions
    x, mask = sequences(partial(_inputs.rows_for, joint), x, mask)
    dtype = _precision.dtype_of(x, joint.log_weights)
    padding = _padding.of_sequences(x, mask, model)
    moved, shift = place(joint.family, x, mask, dtype, padding, fitted=True)
    chain, is_bad = _to_chain(model, moved, shift, padding.padded(mask))
    if padding.sizes:
        emissions, end = padding.trimmed(chain.emissions), chain.end
        if end is not None and len(padding.sizes) == 2:
            end = padding.of_batch.trimmed(end)
        mask = jax.device_put(np.array(mask))
        chain = dataclasses.replace(chain, emissions=emissions, end=end, mask=mask)
    if not is_traced(chain, is_bad, model, x) and is_bad:
        _predict.check_model(joint)
        _inputs.check_support(joint.family, x, dtype, mask)
        raise ValueError(f"a density overflows {dtype}; rescale x.")
    if isinstance(model, HMM):
        # On their way into the compiled call, the least probabilities may have become zero.
        start, transitions = _logs(model.initial_probs, model.transition_probs, dtype)
        chain = dataclasses.replace(chain, start=start, transitions=transitions)
    return chain


def place(
    family: Family, x: Any, mask: AnyArray, dtype: np.dtype, padding: Padding, *, fitted: bool
) -> tuple[Any, AnyArray]:
    """`_inputs.place` for sequences. A single one is padded as a table."""
    if padding.rows is None:
        x, mask = padding.padded(x), padding.padded(mask)
    return _inputs.place(family, x, dtype, padding.rows, counted=mask, fitted=fitted)


@control.jit
def _to_chain(model: Sequences, x: Table, shift: Array, mask: Array) -> tuple[crf.Chain, Array]:
    chain = posterior(_inputs.cast(model, shift.dtype), x, shift, mask)
    return chain, jnp.isnan(jnp.asarray(chain.emissions)).any()


def posterior(model: Sequences, x: Table, shift: Array, mask: Array) -> crf.Chain:
    """The chain, with NaN emissions at a position outside the support."""
    prior = _prior(model, mask, shift.dtype)
    weights = model.emissions.log_weights if isinstance(model, SequenceJoint) else 0

    def finish(scores: Array, common: Array, is_possible: Array, is_used: Array) -> Array:
        densities = _inputs.spoiled(scores + common[:, None] + weights, ~is_possible[:, None])
        return jnp.where(is_used[:, None], densities, 0)

    emissions = _predict.map_densities(
        finish, model.emissions, _rows.flat(x), shift, mask.ravel() != 0
    )
    emissions = emissions.reshape(*mask.shape, emissions.shape[1])
    if isinstance(model, SequenceJoint):
        prior = dataclasses.replace(prior, end=model.end - crf.log_partition(prior)[..., None])
    return dataclasses.replace(prior, emissions=emissions)


def _prior(model: Sequences, mask: AnyArray, dtype: np.dtype) -> crf.Chain:
    """The distribution of the states alone."""
    weights = model.emissions.log_weights
    shape, library = (mask.shape[-1], len(weights)), jnp if is_traced(weights) else np
    if isinstance(model, SequenceJoint):
        emissions = library.broadcast_to(library.asarray(weights), shape)
        return crf.Chain(emissions, model.transitions, model.start, model.end, mask)
    start, transitions = _logs(model.initial_probs, model.transition_probs, dtype)
    return crf.Chain(library.zeros(shape, dtype), transitions, start, mask=mask)


def sample_sequences(
    key: Array, model: Sequences, length: int, shape: int | tuple[int, ...] = ()
) -> tuple[Array, Int[Array, "*shape time"]]:
    """Sequences of shape ``(*shape, length, columns)``, and their states."""
    checks.key(key)
    model, time, sizes = (
        checked(model),
        checks.count("length", length, 0),
        checks.shape("shape", shape),
    )
    joint, draws = model.emissions, math.prod(sizes)
    # Beside the result, each state has a score at each position, and in each draw of one step.
    scores = (time + draws) * len(joint.log_weights)
    _inputs.check_draws(draws * time * (joint.num_columns + 1) + scores)
    first, second = jax.random.split(key)
    prior = _prior(model, np.ones(time, bool), float_dtype(joint.log_weights))
    states = crf.sample(first, prior, sizes)
    padding = _padding.of_draws(second, states.shape, joint.num_columns, (joint, states))
    x, is_lost = _draw(second, joint, padding.padded(states, -1))
    x = padding.trimmed(x)
    _predict.check_drawn(joint, x, is_lost)
    return x, states


_draw = control.jit(_predict.draw)


def checked(model: Any) -> Sequences:
    if not isinstance(model, Sequences):
        raise ValueError(
            f"expected an HMM or a SequenceJoint, got a {type(model).__name__}; from an EM fit, "
            "pass its model."
        )
    model = dataclasses.replace(model, emissions=_inputs.joint(model.emissions))
    count = class_count(model.emissions.num_classes)
    if isinstance(model, SequenceJoint):
        return model
    initial, transitions = checked_probs(model.initial_probs, model.transition_probs, count)
    if (initial.ndim, transitions.ndim) != (1, 2):
        raise ValueError("this HMM's probabilities have batch axes; for a stack of HMMs use vmap.")
    return HMM(initial, transitions, model.emissions)


def sequences(read: Callable[..., Any], x: Any, mask: Any) -> tuple[Any, AnyArray]:
    """``read(x, weight)`` as sequences, and their mask."""
    # The masked rows of a sparse sequence are dropped like those of weight 0.
    x = read(x, mask if is_sparse(x) and np.shape(mask) == x.shape[:1] else None)
    if len(x.shape) < 2:
        raise ValueError(f"x has shape {x.shape}; expected (..., time, columns).")
    mask = np.ones(x.shape[:-1], bool) if mask is None else as_array("mask", mask)
    if mask.shape != x.shape[:-1]:
        raise ValueError(
            f"mask has shape {mask.shape}, expected {x.shape[:-1]} for x of shape {x.shape}, whose "
            "last two axes must be time and columns; for one column pass x[..., None]."
        )
    if mask.dtype != bool and not is_traced(mask) and (is_bad := ~np.isin(mask, (0, 1))).any():
        raise ValueError(f"{describe_first('mask', mask, is_bad)}; a mask is bool or 0/1.")
    return x, mask
