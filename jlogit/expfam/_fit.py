"""Maximum-likelihood classifiers, from all the rows at once or from merged batches."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlogit import _data, likelihoods
from jlogit._core import checks, control, devices
from jlogit._core.arrays import ArrayLike, first_index, is_traced
from jlogit._core.records import annotation, record, static
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike, Sparse, is_sparse, tamed
from jlogit.expfam import _inputs, _padding, _precision, _rows
from jlogit.expfam._family import Family, Regularisation
from jlogit.expfam._gaussian import Gaussian, suits_float32
from jlogit.expfam._joint import Joint, class_count, is_blurred, labelling
from jlogit.expfam._rows import Assignment, Table
from jlogit.expfam._special import safe_log


@record
class Statistics:
    """All that a fit needs to know of some rows, from `statistics` or `merge`.

    Those of float64 or integer host rows are NumPy arrays in float64, since only the estimate
    shows whether float32 would do.

    Attributes:
        family: The family that they are sufficient for.
        moments: Each class's statistics, in the form that the family merges best.
        weights: Each class's summed weight.
        label_coding: -1 if some binary label was -1, 1 if some was 0 or a proportion, and else 0.
            Batches may not mix the two, just as the rows of one batch may not.
        feature_names: The columns of the frame that was summarised.
    """

    family: Family
    moments: Any
    weights: Float[Array, " classes"]
    num_columns: int = static()
    num_classes: int | None = static()
    label_coding: Float[Array, ""] | float = 0.0
    feature_names: tuple[str, ...] | None = annotation(default=None)


@_precision.precise("x", tries_float32=_precision.is_large)
def fit(
    family: Family,
    x: MatrixLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    priors: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> Joint:
    """Fit a member of `family` to each class by maximum likelihood: LDA, QDA or naive Bayes.

    Args:
        family: Such as ``Gaussian(covariance="shared")``.
        x: Shape ``(rows, columns)``. Counts may be sparse.
        y: Class indices, or for a binary joint bool, 0/1, -1/+1 or proportions.
        num_classes: None means binary. Static.
        sample_weight: A weight of 2 counts a row twice. A row of weight 0 may hold anything.
        priors: The class probabilities, in place of the classes' shares of the weight.
        smoothing: A count added to every outcome of a discrete family, in every class.
        shrinkage: Moves a Gaussian covariance this share of the way to its mean variance times
            the identity.
        ridge: Added to a Gaussian's variances after that: one number, or one per column.

    Raises:
        ValueError: For a bad shape or value, an empty class or a singular covariance. Under a
            trace all but the first give a joint of NaN.

    Examples:
        >>> from jlogit.expfam import Poisson
        >>> fit(Poisson(), [[0], [2], [4], [6]], [0, 0, 1, 1]).means.tolist()
        [[1.0], [5.0]]
    """
    _precision.require_of_float32(lambda: isinstance(family, Gaussian))
    totals = statistics(family, x, y, num_classes=num_classes, sample_weight=sample_weight)
    joint = estimate(totals, priors=priors, smoothing=smoothing, shrinkage=shrinkage, ridge=ridge)
    _precision.require_of_float32(lambda: suits_float32(joint.family, joint.params))
    return joint


@_precision.precise("x")
def statistics(
    family: Family,
    x: MatrixLike,
    y: ArrayLike,
    *,
    num_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
) -> Statistics:
    """Summarise a batch, which may be empty or lack some classes. The arguments are `fit`'s."""
    likelihood, names = likelihoods.resolve(num_classes=num_classes), frames.names(x)
    x, count = _inputs.rows(family, x, sample_weight), class_count(likelihood.num_classes)
    family, dtype = _inputs.family(family, x.shape[1], count), _precision.dtype_of(x)
    if is_sparse(x):  # Dense rows go in blocks.
        _inputs.check_shares(x.shape[0], count, "num_classes")
    rows = _data.read(likelihood, x, y, sample_weight, converts=False)
    padding = _padding.of_rows(
        x, (rows.y, rows.weight), family, width=_inputs.width(family, x, count)
    )
    moved, shift = _inputs.place(family, x, dtype, padding.rows, counted=rows.weight)
    ready = Rows(moved, padding.padded(rows.y), padding.weights(rows.weight))
    result = _statistics(family, ready, shift, likelihood.num_classes, rows.weight is None)
    if not is_traced(result, rows) and np.isnan(result.weights).any():
        devices.require_local(rows)
        checks.non_negative("sample_weight", rows.weight, dtype)
        likelihood.check_labels(rows.y, rows.weight)
        _inputs.check_support(family, x, dtype, rows.weight)
        raise ValueError(f"the statistics overflow {dtype}; rescale x or sample_weight.")
    return _precision.kept(dataclasses.replace(result, feature_names=names))


@_precision.precise("first", "others")
def merge(first: Statistics, *others: Statistics) -> Statistics:
    """The statistics of all the batches together."""
    batches = (first, *others)
    for other in batches:
        if not isinstance(other, Statistics):
            raise ValueError(f"merge takes Statistics as arguments, not a {type(other).__name__}.")
        if jax.tree.structure(other) != jax.tree.structure(first):
            raise ValueError("these statistics differ in family, columns or num_classes.")
    names = _inputs.common_names("these statistics", *(batch.feature_names for batch in batches))
    codings = [batch.label_coding for batch in batches]
    if not is_traced(codings) and np.ptp(np.array(codings)) == 2:
        raise ValueError(
            "across these batches, y mixes -1 with 0 or proportions. Use 0/1 or -1/+1 throughout."
        )
    merged = functools.reduce(_merge, others, first)
    return _precision.kept(dataclasses.replace(merged, feature_names=names))


@_precision.precise("statistics")
def estimate(
    statistics: Statistics,
    *,
    priors: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    shrinkage: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> Joint:
    """What `fit` gives for the rows behind `statistics`. The options are `fit`'s."""
    if not isinstance(statistics, Statistics):
        raise ValueError(f"expected Statistics, got a {type(statistics).__name__}.")
    family, columns = statistics.family, statistics.num_columns
    options = _inputs.regularisation(family, columns, smoothing, shrinkage, ridge)
    priors = _inputs.checked_priors(priors, class_count(statistics.num_classes))
    joint, flaws = _estimate(statistics, options, priors)
    if not is_traced(joint, flaws, statistics):
        raise_flaw(family, statistics.weights, flaws)
    joint = dataclasses.replace(joint, feature_names=statistics.feature_names)
    return marked(joint, statistics) if _precision.is_widened() else joint


def marked(joint: Joint, totals: Statistics) -> Joint:
    """A float64 estimate from `totals`, with its flag set if float32 cannot hold it."""
    emphasis = totals.family._emphasis(*jax.device_get((totals.moments, totals.weights)))
    return _precision.flagged(joint) if is_blurred(joint, emphasis) else joint


@functools.partial(control.jit, static_argnames=("num_classes", "is_tame"))
@devices.reduces_rows
def _statistics(
    family: Family, given: Rows, shift: Array, num_classes: int | None, is_tame: bool
) -> Statistics:
    likelihood, dtype = labelling(num_classes), shift.dtype
    rows, is_bad = given.cleaned_except_x(likelihood, dtype)
    is_binary = isinstance(likelihood, likelihoods.Bernoulli)
    assignment = Assignment(rows.weight, rows.y.astype(jnp.int32), class_count(num_classes))
    if is_binary and jnp.issubdtype(given.y.dtype, jnp.floating):
        assignment = Assignment((rows.weight * likelihood.shares(rows.y)).T, None, 2)
    result = summarise(family, rows.x, shift, assignment, num_classes, is_tame=is_tame)
    is_negative = is_binary & (rows.y < 1) & (rows.weight != 0)
    coding = jnp.where((is_negative & (given.y < 0)).any(), -1, is_negative.any().astype(dtype))
    weights = _inputs.spoiled(result.weights, is_bad.any())
    return dataclasses.replace(result, weights=weights, label_coding=coding)


def summarise(
    family: Family,
    x: Table,
    shift: Array,
    assignment: Assignment,
    num_classes: int | None,
    *,
    is_tame: bool = False,
) -> Statistics:
    """The statistics of ``x + shift``, whose weights are NaN if a counted row is bad.

    Args:
        is_tame: Whether every row of weight 0 is a copy of one that counts.
    """
    columns, dtype = len(shift), shift.dtype
    family = _inputs.cast(family, dtype)
    if x.shape[0] == 0:
        x = jnp.ones((1, columns), dtype)
        assignment = Assignment(jnp.zeros((1, assignment.count), dtype), None, assignment.count)

    def of_block(block: Table, part: Assignment) -> tuple[Any, Array]:
        block = block if is_tame or isinstance(block, Sparse) else tamed(block, part.of_rows != 0)
        block, is_possible = _inputs.sanitised(family, block, dtype)
        moments = family._summarise(block, part)
        moments = jax.tree.map(lambda leaf: jnp.where(is_possible.any(), leaf, 0), moments)
        return moments, _inputs.spoiled(part.of_classes, (~is_possible & (part.of_rows != 0)).any())

    def merged(a: tuple[Any, Array], b: tuple[Any, Array]) -> tuple[Any, Array]:
        return family._merge(*a, *b), a[1] + b[1]

    is_soft = assignment.labels is None
    width = family._width(columns, assignment.count) if is_soft else columns + assignment.count
    moments, weights = _rows.fold_blocks(of_block, merged, x, assignment, width)
    is_finite = jnp.stack(
        [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((moments, weights))]
    )
    weights = _inputs.spoiled(weights, ~is_finite.all())
    return Statistics(family, family._restored(moments, shift), weights, columns, num_classes)


@control.jit
def _merge(a: Statistics, b: Statistics) -> Statistics:
    moments = a.family._merge(a.moments, a.weights, b.moments, b.weights)
    weights = _inputs.spoiled(
        a.weights + b.weights, jnp.asarray(a.label_coding * b.label_coding < 0)
    )
    coding = jnp.sign(a.label_coding + b.label_coding)
    return dataclasses.replace(a, moments=moments, weights=weights, label_coding=coding)


@control.jit
def _estimate(totals: Statistics, options: Regularisation, priors: Any) -> tuple[Joint, Array]:
    return maximise(totals, options, priors)


def maximise(
    totals: Statistics, options: Regularisation, priors: Any = None, *, may_be_empty: bool = False
) -> tuple[Joint, Bool[Array, "classes columns"]]:
    """The estimate, which is NaN if anything is wrong, and the places where none exists."""
    weights = totals.weights
    options, is_bad = _inputs.prepared(options, totals.num_columns, weights.dtype)
    family, stack, flaws = totals.family._estimate(totals.moments, weights, options)
    if not may_be_empty:
        flaws |= (weights == 0)[:, None]
    is_bad |= flaws.any() | jnp.isnan(weights).any()
    if priors is not None:
        weights = priors.astype(weights.dtype)
        is_bad |= jnp.isnan(_inputs.log_probabilities(weights)).any()
    stack, log_priors = _inputs.spoiled((stack, safe_log(weights / weights.sum())), is_bad)
    return Joint(family, stack, log_priors, totals.num_columns, totals.num_classes), flaws


def raise_flaw(
    family: Family, weights: Any, flaws: Any, noun: str = "class", *, em_count: str | None = None
) -> None:
    """Raise if some class has no estimate. EM passes the name of its number of classes."""
    weights, flaws = np.asarray(weights), np.asarray(flaws)
    if np.isnan(weights).any():
        raise ValueError("the rows hold a bad value; summarise them outside jit to see which.")
    if not flaws.any():
        return
    is_empty = (weights == 0) & flaws.any(1)
    if is_empty.any():
        remedy = f"Lower {em_count}" if em_count else f"Add some, or leave the {noun} out"
        raise ValueError(
            f"{noun} {is_empty.argmax()} is empty: it has no rows of positive weight. {remedy}."
        )
    label, column = first_index(flaws)
    flaw = family._flaw(column, column)
    if em_count:
        flaw += f" If the {noun} has collapsed onto a few rows, lower {em_count}."
    raise ValueError(f"{noun} {label} has no estimate: {flaw}")
