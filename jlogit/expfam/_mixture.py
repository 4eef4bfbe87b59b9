"""Mixtures fitted by EM to rows of which some, or none, have labels."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit import _data
from jlogit._core import checks, control, devices
from jlogit._core.arrays import ArrayLike
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike
from jlogit.expfam import _em, _fit, _inputs, _padding, _precision, _predict, _seeding
from jlogit.expfam._em import Diagnosis, EMFit
from jlogit.expfam._family import Family, Regularisation
from jlogit.expfam._joint import Joint, class_count
from jlogit.expfam._rows import Assignment


@_precision.precise("x")
def fit_mixture(
    key: Array,
    family: Family,
    x: MatrixLike,
    y: ArrayLike | None = None,
    *,
    num_classes: int,
    sample_weight: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    init: Joint | None = None,
    tol: ArrayLike = 1e-6,
    max_steps: int = 500,
) -> EMFit:
    """Maximise ``log p(x, y)`` over the labelled rows plus ``log p(x)`` over the others, by EM.

    EM finds a local maximum. It starts from `init`, else from the labelled rows if every class
    has some, else from k-means.

    Args:
        key: For k-means.
        family: As in `fit`, like `x`, `smoothing` and `ridge`.
        x: Shape ``(rows, columns)``.
        y: Class indices, with -1 for a row without a label. None if no row has one.
        num_classes: The number of components. Static.
        sample_weight: Small weights on the unlabelled rows limit their say. A row of weight 0
            may hold anything.
        init: A joint to start from.
        tol: Stop after a step that gains less than this many nats per unit of weight.
        max_steps: The limit on steps. Static.

    Raises:
        ValueError: For a bad shape or value, or if a class collapses. Under a trace all but the
            first give a model of NaN.

    Warns:
        ConvergenceWarning: If EM did not converge. Under a trace, read ``status``.

    Examples:
        >>> from jlogit.expfam import Poisson
        >>> x, y = [[0], [1], [2], [29], [30], [31]], [0, -1, -1, -1, -1, 1]
        >>> result = fit_mixture(jax.random.key(0), Poisson(), x, y, num_classes=2)
        >>> result.model.means.round().tolist()
        [[1.0], [30.0]]
    """
    start = None if init is None else _inputs.joint(init)
    names = frames.agreed(frames.known_by(start), x, "init")
    x, count = _inputs.rows(family, x, sample_weight), checks.count("num_classes", num_classes)
    rows, columns = x.shape
    family, dtype = _inputs.family(family, columns, count), _precision.dtype_of(x)
    if rows == 0:
        raise ValueError(f"x has shape {x.shape}, so there is nothing to fit.")
    _inputs.check_shares(rows, count, "num_classes")
    y, weight = _em.checked_labels("y", y, (rows,)), _data.weights(sample_weight, (rows,))
    options = _inputs.regularisation(family, columns, smoothing, 0.0, ridge, is_em=True)
    check_start(key, start, family, x, count)
    stopping = _em.stopping(family, tol, max_steps)
    others = family, options, start, stopping
    padding = _padding.of_rows(x, (y, weight), others, width=count, key=None if start else key)
    moved, shift = _inputs.place(family, x, dtype, padding.rows, counted=weight)
    ready = Rows(moved, padding.padded(y), padding.weights(weight))
    result, diagnosis = _fit_mixture(key, family, ready, shift, options, start, count, *stopping)
    if _em.is_invalid(result, x, y, weight, start):
        checks.non_negative("sample_weight", weight, dtype)
        _em.check_labels("y", y, -1, count, True if weight is None else weight)
        _inputs.check_support(family, x, dtype, weight)
        raise_failure(family, diagnosis, start, "class", "num_classes")
    return frames.attached(dataclasses.replace(result, model=diagnosis.marked(result.model)), names)


def check_start(key: Array, start: Joint | None, family: Family, x: Any, count: int) -> None:
    """Check what EM starts from: the given joint or, without one, the key for k-means."""
    if start is None:
        checks.key(key)
        return
    _inputs.rows_for(start, x)
    if class_count(start.num_classes) != count:
        raise ValueError(f"init has {class_count(start.num_classes)} components, not {count}.")
    if (start.family._movable(x.shape[-1]) != family._movable(x.shape[-1])).any():
        raise ValueError("init and family must be Gaussian in the same columns.")


def raise_failure(
    family: Family,
    diagnosis: Diagnosis,
    start: Joint | None,
    noun: str,
    em_count: str | None = None,
) -> None:
    if start is not None:
        _predict.check_model(start)
    if not np.isnan(np.asarray(diagnosis.weights)).any():
        _fit.raise_flaw(family, diagnosis.weights, diagnosis.flaws, noun, em_count=em_count)
    raise ValueError(
        "the likelihood is not finite: init gives some of the data probability zero, every weight "
        "is zero, or x overflows."
    )


@partial(control.jit, static_argnames=("count", "max_steps"))
@devices.reduces_rows
def _fit_mixture(
    key: Array,
    family: Family,
    rows: Rows,
    shift: Array,
    options: Regularisation,
    init: Joint | None,
    count: int,
    tol: Array,
    max_steps: int,
) -> tuple[EMFit, Diagnosis]:
    x, dtype = rows.with_tame_padding().x, shift.dtype
    labels, is_bad = _em.partial_labels(rows.y, count)
    weights = jnp.ones(len(labels), dtype) if rows.weight is None else rows.weight.astype(dtype)
    weights = _inputs.spoiled(weights, is_bad & (weights != 0) | (weights < 0))

    def masses(shares: Array) -> Array:
        return shares * weights[:, None]

    def maximise(shares: Array) -> tuple[Joint, Diagnosis]:
        assignment = Assignment(masses(shares), None, count)
        totals = _fit.summarise(family, x, shift, assignment, count)
        joint, flaws = _fit.maximise(totals, options)
        return joint, Diagnosis.of(totals, flaws)

    def posterior(joint: Joint, handicaps: Any) -> tuple[Array, Array]:
        def finish(scores: Array, common: Array, _: Array, known: Any) -> tuple[Array, Array]:
            labels, weights = known
            scores = (scores + (jax.nn.log_softmax(joint.log_weights) + handicaps)).T
            is_allowed = (labels < 0) | (labels == jnp.arange(count)[:, None])
            scores = jnp.where(weights == 0, 0, jnp.where(is_allowed, scores, -jnp.inf))
            per_row = jax.nn.logsumexp(scores, 0) + jnp.where(weights == 0, 0, common)
            return jax.nn.softmax(scores, 0).T, weights * per_row

        shares, terms = _predict.map_densities(finish, joint, x, shift, (labels, weights))
        return shares, terms.sum()

    def expect(joint: Joint) -> tuple[Array, Array]:
        once, handicaps = _em.penalties(joint, options)
        shares, likelihood = posterior(joint, handicaps)
        return shares, likelihood + once

    if init is None:
        shares = _seeding.first_guess(key, x, labels, weights, count, is_widened=options.is_widened)
    else:
        shares = posterior(_inputs.cast(init, dtype), 0)[0]
    return _em.climb(maximise, expect, masses, shares, tol, max_steps)
