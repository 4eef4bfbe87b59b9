"""Densities, Bayes' rule and draws.

`x` is sparse or has shape ``(..., columns)``. A row outside the family's support raises
`ValueError`; under a trace its result is NaN, or -1 from `predict`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit import _data
from jlogit._core import checks, control, devices
from jlogit._core.arrays import ArrayLike, first_index, is_traced
from jlogit._core.softmax import log_softmax
from jlogit._matrix import Matrix, MatrixLike
from jlogit.expfam import _count_draws, _inputs, _padding, _precision, _rows
from jlogit.expfam._gaussian import suits_float32
from jlogit.expfam._joint import Joint, Member, class_count, labelling
from jlogit.expfam._rows import Table
from jlogit.expfam._special import choose

T = TypeVar("T")


def predict_proba(joint: Joint, x: MatrixLike) -> Float[Array, "*rows_classes"]:
    """``P(y | x)`` by Bayes' rule: ``(rows, classes)``, or the positive class's if binary.

    Examples:
        >>> from jlogit.expfam import Gaussian, fit
        >>> joint = fit(Gaussian(), [[-3.0], [-1.0], [1.0], [3.0]], [0, 0, 1, 1])
        >>> predict_proba(joint, [[0.0]]).tolist()
        [0.5]
    """
    return _call(_proba, joint, x)


def predict_log_proba(joint: Joint, x: MatrixLike) -> Float[Array, "*rows_classes"]:
    """The logarithm of `predict_proba`, accurate where that would round to 0 or 1."""
    return _call(_log_proba, joint, x)


def predict(joint: Joint, x: MatrixLike) -> Int[Array, " *rows"]:
    """The most probable class. A tie goes to the lower."""
    return _call(_most_probable, joint, x)


def log_prob(
    model: Joint | Member, x: MatrixLike, y: ArrayLike | None = None
) -> Float[Array, " *rows"]:
    """``log p(x)`` for each row, or with the labels `y` of a joint, ``log p(x, y)``."""
    return _call(_marginal if y is None else _with_labels, model, x, y)


def sample(key: Array, model: Joint | Member, shape: int | tuple[int, ...] = ()) -> Any:
    """Rows of shape ``(*shape, columns)`` from a member, or rows and their classes from a joint.

    Raises:
        ValueError: If a draw overflows its dtype, as at a Poisson rate beyond the integers. Under
            a trace it is -1 for a count, and otherwise not finite.
    """
    checks.key(key)
    joint, sizes = _inputs.joint(model, or_member=True), checks.shape("shape", shape)
    _inputs.check_draws(math.prod(sizes) * (joint.num_columns + 1))
    padding = _padding.of_draws(key, sizes, joint.num_columns, joint)
    x, y, is_lost = _sample(key, joint, padding.sizes or sizes)
    x = padding.trimmed(x)
    check_drawn(joint, x, is_lost)
    return x if isinstance(model, Member) else (x, padding.trimmed(y))


@_precision.precise("p", "q")
def kl(p: Member, q: Member) -> Float[Array, ""]:
    """``KL(p ‖ q)`` in nats, between two members of a family or any two Gaussians."""
    if not (isinstance(p, Member) and isinstance(q, Member)):
        raise ValueError("kl takes two members, such as expfam.member(...) or joint.member(0).")
    if p.num_columns != q.num_columns or not p.family._is_comparable(q.family):
        raise ValueError("p and q must belong to one family, with the same number of columns.")
    return _kl(p, q)


@control.jit
def _kl(p: Member, q: Member) -> Array:
    return p.family._kl(p.params, q.family, q.params)


@partial(control.jit, static_argnames="shape")
def _sample(key: Array, joint: Joint, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    first, second = jax.random.split(key)
    y = choose(first, joint.priors[None], jnp.zeros(shape, jnp.int32))
    y = jnp.where(jnp.isnan(joint.priors).any(), -1, y)
    x, is_lost = draw(second, joint, y)
    return x, y, is_lost


def draw(key: Array, joint: Joint, labels: Array) -> tuple[Array, Array]:
    """A row of each given class, and whether any overflowed.

    Where the class is -1, the row is NaN, or -1 if it is of integers.
    """
    x = joint.family._draw(key, joint.params, labels.ravel())
    x, has_class = x.reshape(*labels.shape, joint.num_columns), labels[..., None] >= 0
    marker = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else -1
    return jnp.where(has_class, x, marker), (joint.family._is_lost(x) & has_class).any()


def check_drawn(joint: Joint, x: Array, is_lost: Array) -> None:
    if is_traced(is_lost) or not is_lost:
        return
    check_model(joint)
    is_lost = joint.family._is_lost(x)
    if not is_lost.any():  # It was padding.
        return
    index = first_index(is_lost)
    cause = f"it overflows {x.dtype}. Use larger units."
    cause = _count_draws.rate_limit() if x[index] == -1 else cause
    raise ValueError(f"cannot sample column {index[-1]}: {cause}")


# Takes the joint, the two parts of the log-densities and the labels. The classes run along the
# first axis, over which a CPU reduces several times as fast.
_Head = Callable[[Joint, Array, Array, Any], Array]


def _log_proba(joint: Joint, scores: Array, common: Array, y: None) -> Array:
    log_probs = log_softmax(scores + joint.log_weights[:, None], 0)
    return labelling(joint.num_classes).reported(log_probs)


def _proba(joint: Joint, scores: Array, common: Array, y: None) -> Array:
    return jnp.exp(_log_proba(joint, scores, common, y))


def _most_probable(joint: Joint, scores: Array, common: Array, y: None) -> Array:
    scores += joint.log_weights[:, None]
    is_defined = (scores > -jnp.inf).any(0) & ~jnp.isnan(scores).any(0)
    return jnp.where(is_defined, scores.argmax(0).astype(jnp.int32), -1)


def _marginal(joint: Joint, scores: Array, common: Array, y: None) -> Array:
    scores += jax.nn.log_softmax(joint.log_weights)[:, None]
    is_impossible = (scores == -jnp.inf).all(0)
    total = jax.nn.logsumexp(jnp.where(is_impossible, 0, scores), 0)
    return jnp.where(is_impossible, -jnp.inf, total + common)


def _with_labels(joint: Joint, scores: Array, common: Array, y: Array) -> Array:
    scores += jax.nn.log_softmax(joint.log_weights)[:, None]
    return labelling(joint.num_classes).pick(scores, y) + common


@_precision.precise("model", "x", tries_float32=_precision.is_large)
def _call(head: _Head, model: Joint | Member, x: MatrixLike, y: ArrayLike | None = None) -> Array:
    joint = _inputs.joint(model, or_member=head is _marginal)
    _precision.require_of_float32(lambda: suits_float32(joint.family, joint.params))
    x, family = _inputs.rows_for(joint, x), joint.family
    y = None if y is None else _data.labels(y, x.shape[:-1])
    dtype = _precision.dtype_of(x, joint.log_weights)
    padding = _padding.of_rows(x, y, joint, width=_inputs.width(family, x, len(joint.log_weights)))
    moved, shift = _inputs.place(family, x, dtype, padding.rows, fitted=True)

    def is_near() -> bool:
        gap = np.abs(shift - np.asarray(family._origin(len(shift))))
        return suits_float32(family, joint.params, gap + np.asarray(_reach(moved)))

    _precision.require_of_float32(is_near)
    result, is_bad = _evaluate(head, joint, moved, shift, padding.padded(y, 1))
    result = padding.trimmed(result)
    if not is_traced(result, joint, x, y) and is_bad:
        devices.require_local(result)
        if y is not None:
            labelling(joint.num_classes).check_labels(y)
        found = np.asarray(result)
        found = found < 0 if head is _most_probable else np.isnan(found)
        if found.any():
            raise_undefined(joint, x, dtype, found.reshape(*x.shape[:-1], -1).any(-1))
    return result


@control.jit
def _reach(x: Array) -> Float[Array, " columns"]:
    return jnp.abs(x).reshape(-1, x.shape[-1]).max(0)


def check_model(joint: Joint) -> None:
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(joint)):
        raise ValueError("the model holds NaN; make it outside jit and vmap to see why.")


def raise_undefined(joint: Joint, x: Matrix, dtype: np.dtype, is_bad: Any) -> None:
    check_model(joint)
    _inputs.check_support(joint.family, x, dtype)
    remedy = (
        ", which a fit with smoothing allows for" if "smoothing" in joint.family._options else ""
    )
    raise ValueError(
        f"x{list(first_index(is_bad)) or ''} has probability zero in every class. It holds a value "
        f"that no class has seen{remedy}, or its density overflows {dtype}."
    )


@partial(control.jit, static_argnames="head")
@devices.maps_rows
def _evaluate(head: _Head, joint: Joint, x: Table, shift: Array, y: Any) -> tuple[Array, Array]:
    joint = _inputs.cast(joint, shift.dtype)
    y = None if y is None else labelling(joint.num_classes).encode(y.ravel(), shift.dtype)

    def finish(scores: Array, common: Array, is_possible: Array, y: ArrayLike) -> Array:
        result, marker = head(joint, scores.T, common, y), -1 if head is _most_probable else jnp.nan
        return jnp.where(lax.expand_dims(is_possible, range(1, result.ndim)), result, marker)

    result = map_densities(finish, joint, _rows.flat(x), shift, y)
    is_bad = result < 0 if head is _most_probable else jnp.isnan(result)
    return result.reshape(x.shape[:-1] + result.shape[1:]), is_bad.any()


def map_densities(
    finish: Callable[[Array, Array, Array, Any], T],
    joint: Joint,
    x: Table,
    shift: Array,
    y: ArrayLike,
) -> T:
    """``finish(scores, common, is_possible, y)`` for blocks of rows and their part of `y`.

    ``log p(x + shift | class)`` is `scores`, ``(rows, classes)``, plus `common`, ``(rows,)``,
    which cancels in Bayes' rule. A row that is not possible gets the values of another, which
    keeps NaN out of the gradients.
    """
    dtype, count = shift.dtype, class_count(joint.num_classes)
    if x.shape[0] == 0:
        return finish(jnp.zeros((0, count), dtype), jnp.zeros(0, dtype), jnp.zeros(0, bool), y)
    family = joint.family._moved(shift)
    score = family._scorer(joint.params)

    def of_block(block: Table, y: ArrayLike) -> T:
        block, is_possible = _inputs.sanitised(family, block, dtype)
        return finish(*score(block), is_possible, y)

    return _rows.map_blocks(of_block, x, y, family._width(joint.num_columns, count))
