"""From a CRF to a joint distribution: ``p(x, y)`` in proportion to ``base(x) exp(score(x, y))``."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import crf
from jlogit._core import checks, control, dispatch
from jlogit._core.arrays import AnyArray, ArrayLike, as_array, describe_first, is_traced, owned
from jlogit._core.backend import special, xp
from jlogit._core.records import record
from jlogit.expfam import _inputs, _padding, _precision
from jlogit.expfam._convert import from_logistic
from jlogit.expfam._hmm import SequenceJoint
from jlogit.expfam._special import choose
from jlogit.regression import Logistic

# How many trailing axes of each field of a chain belong to one sequence.
_OWN_AXES = {
    "emissions": 2,
    "transitions": 2,
    "start": 1,
    "end": 1,
    "mask": 1,
    "edges": 3,
    "resets": 1,
}


@_precision.precise("model", "base")
def from_crf(
    model: Logistic,
    transitions: ArrayLike,
    base: Any,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
) -> SequenceJoint:
    """The joint of a CRF with linear emission scores, for a base of independent positions.

    Each tag emits from its tilt of the base, as in `from_logistic`, and the tags form a Markov
    chain. Pass the result to `to_chain` and `sample_sequences`, at any length.

    Args:
        model: A softmax model whose scores for a position are the CRF's emissions there.
        transitions: The CRF's scores, as in `crf.Chain`, like `start` and `end`.
        base: The distribution of one position; anything that `from_logistic` takes.
    """
    joint = from_logistic(_inputs.logit_model("from_crf", model), base)
    count, dtype = len(joint.log_weights), joint.log_weights.dtype

    def scores(name: str, value: Any, *shape: int) -> Array:
        value = np.zeros(shape) if value is None else as_array(name, value)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {value.shape}, expected {shape} for {count} tags.")
        if not is_traced(value) and (is_bad := ~(np.asarray(value) < np.inf)).any():
            found = describe_first(name, value, is_bad)
            raise ValueError(f"{found}; a score is finite, or -inf to forbid.")
        return jnp.asarray(owned(value), dtype)

    pairs = scores("transitions", transitions, count, count)
    return SequenceJoint(joint, pairs, scores("start", start, count), scores("end", end, count))


@record
class ChainJoint:
    """The joint from `from_chain`, over a list of inputs and their tags.

    Attributes:
        chain: The conditional of the tags for each input.
        input_log_probs: ``log p(x)`` for each input.
    """

    chain: crf.Chain
    input_log_probs: Float[Array, " inputs"]

    def log_prob(self, tags: ArrayLike) -> Float[Array, "*batch inputs"]:
        """``log p(x, tags)`` for each input. `tags` broadcasts against ``(inputs, time)``."""
        return _sum(self.input_log_probs, crf.log_prob(self.chain, tags))

    def sample(
        self, key: Array, shape: int | tuple[int, ...] = ()
    ) -> tuple[Int[Array, "*shape"], Int[Array, "*shape time"]]:
        """Indices of inputs, and tags for them."""
        # Each draw gets its own emissions, and a copy of whatever else differs between inputs.
        shapes = {name: np.shape(getattr(self.chain, name)) for name in _OWN_AXES}
        copied = sum(
            math.prod(shapes[name][-own:])
            for name, own in _OWN_AXES.items()
            if name == "emissions" or len(shapes[name]) > own
        )
        checks.key(key)
        sizes = checks.shape("shape", shape)
        _inputs.check_draws(math.prod(sizes) * (copied + 1))
        first, second = jax.random.split(key)
        padding, logs = _padding.of_draws(first, sizes, 1, self), self.input_log_probs
        logs = _padding.of_rows(np.empty((len(logs), 0)), logs).padded(logs, -np.inf)
        inputs = padding.trimmed(_choose(first, logs, padding.sizes or sizes))
        fields = {name: getattr(self.chain, name) for name in _OWN_AXES}
        chain = replace(self.chain, **_chosen(self.input_log_probs, inputs, fields))
        return _unless_undefined(self.input_log_probs, inputs, crf.sample(second, chain))


def from_chain(chain: crf.Chain, weights: ArrayLike | None = None) -> ChainJoint:
    """The joint of any CRF, for a base that is a weighted list of whole input sequences.

    Args:
        chain: The CRF's scores for each input, along one batch axis.
        weights: In proportion to the base's probability of each input; equal by default. An input
            of weight 0 may hold any scores.

    Examples:
        >>> chain = crf.Chain(jnp.log(jnp.array([[[1.0, 1.0]], [[2.0, 4.0]]])), jnp.zeros((2, 2)))
        >>> jnp.exp(from_chain(chain).input_log_probs).round(2).tolist()
        [0.25, 0.75]
    """
    weights = None if weights is None else checks.real("weights", weights)
    chain = _held(chain, weights) if isinstance(chain, crf.Chain) else chain
    masses = crf.log_partition(chain)
    if masses.ndim != 1:
        raise ValueError(f"the chain has batch shape {masses.shape}; expected (inputs,).")
    if weights is not None:
        if weights.shape != masses.shape:
            raise ValueError(
                f"weights has shape {weights.shape}; give one per input, {masses.shape}."
            )
        checks.non_negative("weights", weights, masses.dtype)
        masses = _sum(masses, _inputs.logarithms(weights, masses.dtype))
    if not is_traced(masses) and not np.isfinite(np.asarray(masses)).any():
        raise ValueError("no input has both a positive weight and a legal path.")
    return ChainJoint(chain, _normalised(masses))


_sum = dispatch.light(lambda a, b: a + b, 2)
_normalised = dispatch.light(lambda masses: masses - special.logsumexp(masses))


def _held(chain: crf.Chain, weights: AnyArray | None) -> crf.Chain:
    """`chain` in arrays of its own, with zeros for the bad scores of the inputs of weight 0."""

    def field(name: str) -> Any:
        value, own = owned(as_array(name, getattr(chain, name))), _OWN_AXES[name]
        if name in ("mask", "resets") or weights is None or value.shape[:-own] != weights.shape:
            return value
        return _cleared(value, weights)

    return replace(
        chain, **{name: field(name) for name in _OWN_AXES if getattr(chain, name) is not None}
    )


@dispatch.light
def _cleared(scores: Array, weights: Array) -> Array:
    return xp.where((weights != 0) | (np.inf > scores.T), scores.T, 0).T


@partial(control.jit, static_argnames="shape")
def _choose(key: Array, log_probs: Array, shape: tuple[int, ...]) -> Array:
    return choose(key, jnp.exp(log_probs)[None], jnp.zeros(shape, jnp.int32))


@dispatch.light
def _chosen(log_probs: Array, inputs: Array, fields: dict[str, Any]) -> dict[str, Any]:
    """Those fields of a chain that differ between inputs, for each of `inputs`."""
    return {
        name: xp.broadcast_to(value, (len(log_probs), *value.shape[1:]))[inputs]
        for name, value in fields.items()
        if value is not None and value.ndim > _OWN_AXES[name]
    }


@dispatch.light
def _unless_undefined(log_probs: Array, inputs: Array, tags: Array) -> tuple[Array, Array]:
    is_bad = xp.isnan(log_probs).any()
    return xp.where(is_bad, -1, inputs), xp.where(is_bad, -1, tags)
