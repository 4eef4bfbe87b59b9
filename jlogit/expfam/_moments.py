"""Class means and scatter that keep their digits however far a column lies from zero."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core.arrays import einsum, matmul
from jlogit._core.records import record
from jlogit.expfam import _rows
from jlogit.expfam._rows import Assignment
from jlogit.expfam._special import share

# Over more rows of 0/1 columns, a float32 product drifts far enough to hide their collinearity.
_RUN = 128
_RUNS_PER_CLASS = 6
# A class loses little by lying this many standard deviations from the origin.
_HARMLESS = 64
_DIGITS = int(jnp.finfo(jnp.float32).nmant)


@record
class Moments:
    """Each class's mean is ``anchor + offset``, two floats that hold more digits than one.

    Attributes:
        anchor: One of the class's rows, so that a constant column has no scatter at all.
        scatter: Summed products of deviations from the class means: ``(columns, columns)`` for a
            shared covariance, else ``(classes, columns[, columns])``.
    """

    anchor: Float[Array, "classes columns"]
    offset: Float[Array, "classes columns"]
    scatter: Float[Array, "..."]


def _scatter(kind: str, weights: Array, deviations: Array) -> Array:
    """From weights ``(classes, rows)`` and deviations ``(classes, rows, columns)``."""
    scaled = weights[..., None] * deviations
    if kind == "diagonal":
        return (scaled * deviations).sum(1)
    count, rows, columns = scaled.shape
    runs = -(-rows // _RUN)
    length = -(-rows // runs)

    def in_runs(values: Array) -> Array:
        padded = jnp.pad(values, ((0, 0), (0, runs * length - rows), (0, 0)))
        return padded.reshape(count, runs, length, columns)

    if kind == "shared" and runs == 1:
        # Spares a matrix for each class, of which there may be many.
        return einsum("knd,kne->de", scaled, deviations)
    # On a CPU, transposing first is faster than a product with a transposed operand.
    products = matmul(lax.optimization_barrier(in_runs(scaled).mT), in_runs(deviations))
    return products.sum((0, 1) if kind == "shared" else 1)


def summarise(kind: str, x: Array, assignment: Assignment) -> Moments:
    weights, labels = assignment.matrix, assignment.labels
    anchor = lax.stop_gradient(x[weights.argmax(0)])
    mass = weights.sum(0)[:, None]
    if labels is None:
        deviations = x - anchor[:, None]
        offset = share(einsum("nk,knd->kd", weights, deviations), mass)
        return Moments(anchor, offset, _scatter(kind, weights.T, deviations - offset[:, None]))
    deviations = x - anchor[labels]
    offset = share(_rows.totals(deviations, weights), mass)
    deviations -= offset[labels]
    if kind == "diagonal":
        # The square of a row that does not count may overflow.
        is_idle = (assignment.weights == 0)[:, None] & jnp.isinf(deviations**2)
        scatter = _rows.totals(jnp.where(is_idle, 0, deviations) ** 2, weights)
    elif kind == "shared":
        scatter = _scatter(kind, assignment.weights[None], deviations[None])
    else:
        scatter = _scatter_by_label(deviations, assignment.weights, labels, assignment.count)
    return Moments(anchor, offset, scatter)


def _scatter_by_label(deviations: Array, weights: Array, labels: Array, count: int) -> Array:
    """Each class's scatter, for about the cost of one, from short runs of rows of one class."""
    rows = len(labels)
    length = min(max(rows // (_RUNS_PER_CLASS * count), 1), _RUN)
    # One key sorts faster than a key with a payload, and a block is short enough for it to fit.
    order = jnp.sort(labels * rows + jnp.arange(rows, dtype=labels.dtype)) % rows
    sizes = jnp.bincount(labels, length=count)
    runs = -(-sizes // length)
    index = jnp.arange(min(rows // length + count, rows))
    owner = jnp.minimum((index[:, None] >= runs.cumsum()).sum(1), count - 1)
    rank = (index - (runs.cumsum() - runs)[owner])[:, None] * length + jnp.arange(length)
    picks = order[jnp.minimum((sizes.cumsum() - sizes)[owner, None] + rank, rows - 1)]
    used = jnp.where(rank < sizes[owner, None], weights[picks], 0)
    products = _scatter("per_class", used, deviations[picks])
    return jax.ops.segment_sum(products, owner, count, indices_are_sorted=True)


def merge(kind: str, a: Moments, weight_a: Array, b: Moments, weight_b: Array) -> Moments:
    """Chan, Golub and LeVeque's update, anchored at the heavier part."""
    keeps_a = (weight_a >= weight_b)[:, None]
    gap = (b.anchor - a.anchor) + (b.offset - a.offset)
    gap = jnp.where(((weight_a == 0) | (weight_b == 0))[:, None], 0, gap)
    share_a, share_b = (share(w, weight_a + weight_b)[:, None] for w in (weight_a, weight_b))
    return Moments(
        jnp.where(keeps_a, a.anchor, b.anchor),
        jnp.where(keeps_a, a.offset + share_b * gap, b.offset - share_a * gap),
        a.scatter + b.scatter + _scatter(kind, weight_a[:, None] * share_b, gap[:, None]),
    )


def shifted(moments: Moments, shift: Array) -> Moments:
    # Dropping a bit keeps the compiler from cancelling a constant shift, and with it the rounding
    # error that the offset takes up. With float32's digits in any dtype, `jit` rounds no anchor.
    anchor = lax.reduce_precision(moments.anchor + shift, jnp.finfo(shift.dtype).nexp, _DIGITS - 1)
    return Moments(anchor, moments.offset + (moments.anchor - (anchor - shift)), moments.scatter)


def round_origin(
    moments: Moments, variances: Array, weights: Array, *, for_float32: bool
) -> tuple[Array, Array]:
    """A round number near the middle of each column, and its size in standard deviations.

    Narrow classes count most, as they have the most to lose. Rounding makes the number zero for
    centred data, and constant under a small change of the data.
    """
    moments, variances, weights = lax.stop_gradient((moments, variances, weights))
    means, least = moments.anchor + moments.offset, variances.min(0)
    precisions = (weights / weights.sum())[:, None] * (least / variances)
    first = jnp.take_along_axis(means, precisions.argmax(0)[None], 0)[0]
    middle = first + (precisions * (means - first)).sum(0) / precisions.sum(0)
    spread = jnp.sqrt(least / precisions.sum(0))
    step = jnp.ldexp(jnp.ones_like(spread), jnp.frexp(spread)[1])
    origin = jnp.round(middle / step) * step
    if for_float32:
        near = lax.reduce_precision(origin, jnp.finfo(origin.dtype).nexp, _DIGITS)
        origin = jnp.where(jnp.abs(near - origin) <= _HARMLESS * step, near, origin)
    # Subtracting it must not round away the digits of a class that lies much nearer to zero.
    is_lossy = jnp.abs(means - origin) > 2 * jnp.abs(means) + _HARMLESS * jnp.sqrt(variances)
    origin = jnp.where(is_lossy.any(0), 0, origin)
    return origin, jnp.abs(origin) / spread


def factor(covariance: Array) -> tuple[Array, Array]:
    """The Cholesky factor, and for each column the share of it that the others leave unexplained.

    Where the factor does not exist, that share is zero at a column that is to blame.
    """
    size, eps = len(covariance), jnp.finfo(covariance.dtype).eps
    variances = jnp.diagonal(covariance)
    scale = jnp.sqrt(jnp.where(variances == 0, 1, variances))
    correlation = covariance / scale / scale[:, None]
    root = jnp.linalg.cholesky(correlation)
    # Only to name a column: a failed factor is NaN throughout, and this one still shows the cause.
    padded = lax.stop_gradient(correlation) + 64 * size * eps * jnp.eye(size, dtype=root.dtype)
    pivots = jnp.diagonal(jnp.linalg.cholesky(padded))
    unexplained = 1 / (invert(lax.stop_gradient(root)) ** 2).sum(0)
    blamed = jnp.where(jnp.arange(size) == jnp.nan_to_num(pivots).argmin(), 0, 1)
    return scale[:, None] * root, jnp.where(jnp.isnan(unexplained).any(), blamed, unexplained)


def invert(root: Array) -> Array:
    identity = jnp.eye(root.shape[-1], dtype=root.dtype)
    return jax.scipy.linalg.solve_triangular(
        root, jnp.broadcast_to(identity, root.shape), lower=True
    )
