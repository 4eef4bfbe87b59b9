"""The filter of one score, parallel in time.

A row's Gaussian site depends only on the sites before it. So a sweep takes a guess at the moments
of every row's score, matches all sites at once, and finds the moments that the earlier sites
imply. The fixed point is the sequential filter, and a few sweeps usually reach it.

The sweeps work in the coordinates where the belief is standard normal, on a stretch of rows that
narrows it by a bounded factor. That keeps float32 accurate on raw columns. The settled stretch then
updates the belief's square root, and the next one begins. Where the stretches stay short, rows are
learned in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jlogit._core import control, devices
from jlogit._core.arrays import matmul, root_of, standard_deviation
from jlogit._data import Rows
from jlogit._gaussian.belief import Belief, whiten
from jlogit.online import _filter, _stream
from jlogit.online._filter import Filtered, Learned

# A stretch may add this multiple of the belief's precision, on average over the directions,
# and may leave this share of a score's variance.
_GROWTH, _LEAST_SHARE = 4, 1 / 64
_MOST_SWEEPS = 16
# A row has settled once a sweep moves its moments by this power of the machine epsilon, in units
# of its standard deviation. What is then left to move is smaller still.
_TOLERANCE = 0.7
# A shorter stretch is made up to this length by the sequential filter. The length then doubles.
_FEWEST_ROWS = 8
# Up to this many weights, an accelerator splits a block into chunks of about that many rows.
_MOST_CHUNKED, _LEAST_CHUNK = 256, 32
# The rows of a block that is one chunk.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 64, 1024
# With fewer weights, a CPU is about as fast row by row, and compiles that in half the time.
_LEAST_CPU_WEIGHTS = 256


class _Stretch(NamedTuple):
    """Rows `start` to `stop` of a block, with scores ``centres + norms * (directions @ u)``.

    Attributes:
        gram: That of the directions, if the block is one chunk.
        precisions: With `pulls`, the natural parameters of each site in ``directions @ u``.
        shifts: How far the earlier sites move the mean of each score from its centre.
        settled: The rows before this one have their last sites and moments.
    """

    centres: Float[Array, " rows"]
    norms: Float[Array, " rows"]
    directions: Float[Array, "rows weights"]
    gram: Float[Array, "rows rows"] | None
    precisions: Float[Array, " rows"]
    pulls: Float[Array, " rows"]
    shifts: Float[Array, " rows"]
    sds: Float[Array, " rows"]
    start: Int[Array, ""]
    settled: Int[Array, ""]
    stop: Int[Array, ""]
    num_sweeps: Int[Array, ""]


class _Progress(NamedTuple):
    state: Filtered
    moments: tuple[Array, Array]
    stretch: _Stretch
    fewest_rows: Int[Array, ""]


def suits(belief: Belief) -> bool:
    is_faster = not devices.is_cpu() or len(belief.loc) >= _LEAST_CPU_WEIGHTS
    return is_faster and not belief.likelihood.score_shape


def filter_rows(state: Filtered, rows: Rows) -> Learned:
    """What `_filter.step` gives on each row in turn."""
    count, size = len(rows.y), len(state.belief.loc)
    if devices.is_cpu() or size > _MOST_CHUNKED:
        num_blocks = -(-count // (_CPU_BLOCK if devices.is_cpu() else _ACCELERATOR_BLOCK))
        return _stream.in_batches(partial(_filter_block, 1), state, rows, -(-count // num_blocks))
    num_chunks = -(-count // max(size, _LEAST_CHUNK))
    spare = -count % num_chunks
    rows = rows.per_row(lambda values: jnp.pad(values, [(0, spare), (0, 0)][: values.ndim]))
    state, (means, sds) = _filter_block(num_chunks, state, rows)
    return state, (means[:count], sds[:count])


def _filter_block(num_chunks: int, state: Filtered, rows: Rows) -> Learned:
    count = len(rows.y)

    def begin(belief: Belief, start: Array) -> _Stretch:
        centres, loadings = whiten(belief, rows.x, rows.offset)
        norms = standard_deviation(loadings)
        centres = jnp.where(jnp.isfinite(centres + norms), centres, jnp.nan)
        counts = (jnp.arange(count) >= start) & (rows.weight > 0) & ~jnp.isnan(centres)
        norms = jnp.where(counts, norms, 0)
        directions = jnp.where(norms[:, None] > 0, loadings / norms[:, None], 0)
        gram = matmul(directions, directions.T) if num_chunks == 1 else None
        zeros, bounds = jnp.zeros_like(norms), (start, start, jnp.int32(count), jnp.int32(0))
        return _Stretch(centres, norms, directions, gram, zeros, zeros, zeros, norms, *bounds)

    def step(turn: Array, carry: Learned) -> Learned:
        state, found = _filter.step(carry[0], rows.per_row(lambda values: values[turn]))
        return state, jax.tree.map(lambda every, one: every.at[turn].set(one), carry[1], found)

    def finish(progress: _Progress) -> _Progress:
        state, moments, stretch, fewest_rows = progress
        found = stretch.centres + stretch.shifts, stretch.sds
        moments = control.select(jnp.arange(count) >= stretch.start, found, moments)
        end = jnp.clip(stretch.start + fewest_rows, stretch.settled, count)
        state, moments = control.fori_loop(
            stretch.settled, end, step, (_learned(state, stretch), moments)
        )
        empty = stretch._replace(start=end, settled=end, stop=end)
        return _Progress(
            state,
            moments,
            control.replace_where(end < count, lambda: begin(state.belief, end), empty),
            jnp.where(end > stretch.settled, 2 * fewest_rows, fewest_rows),
        )

    first = begin(state.belief, jnp.int32(0))
    start = _Progress(state, (first.centres, first.sds), first, jnp.int32(_FEWEST_ROWS))
    pack, unpack = _packing(start)

    def advance(packed: list[Array]) -> list[Array]:
        progress = unpack(packed)
        stretch = _swept(progress.stretch, state.belief, rows, num_chunks)
        swept = pack(progress._replace(stretch=stretch))
        is_over = (stretch.settled == stretch.stop) | (stretch.num_sweeps == _MOST_SWEEPS)
        return control.replace_where(is_over, lambda: pack(finish(unpack(swept))), swept)

    last = unpack(
        control.while_loop(
            lambda packed: unpack(packed).stretch.start < count, advance, pack(start)
        )
    )
    return last.state, last.moments


def _packing(like: _Progress) -> tuple[Callable[..., list[Array]], Callable[..., _Progress]]:
    """To and from stacks of equal shapes. A skipped branch takes a kernel to copy each array."""
    leaves, structure = jax.tree.flatten(like)
    groups: dict[object, list[int]] = {}
    for i, leaf in enumerate(leaves):
        groups.setdefault(i if leaf.ndim > 1 else leaf.shape, []).append(i)

    def pack(progress: _Progress) -> list[Array]:
        leaves = jax.tree.leaves(progress)
        return [jnp.stack([leaves[i] for i in group]) for group in groups.values()]

    def unpack(packed: list[Array]) -> _Progress:
        stacks = zip(groups.values(), packed, strict=True)
        found = {i: stack[place] for group, stack in stacks for place, i in enumerate(group)}
        return structure.unflatten(found[i] for i in range(len(found)))

    return pack, unpack


def _swept(stretch: _Stretch, like: Belief, rows: Rows, num_chunks: int) -> _Stretch:
    """One sweep. Settled rows keep their values, so none depends on a later row's label."""
    (count, size), norms = stretch.directions.shape, stretch.norms
    index, eps = jnp.arange(count, dtype=jnp.int32), jnp.finfo(norms.dtype).eps
    is_settled, tolerance = index < stretch.settled, eps**_TOLERANCE
    is_open = ~is_settled & (index < stretch.stop) & (norms > 0)

    means = stretch.centres + stretch.shifts
    weight = jnp.where(is_open, rows.weight, 0)
    slope, curvature, ratio = jax.vmap(like.likelihood.site)(means, stretch.sds, rows.y, weight)
    sites = curvature * norms * norms / ratio, (slope + curvature * stretch.shifts) * norms / ratio
    precisions, pulls = control.select(is_open, sites, (stretch.precisions, stretch.pulls))

    # The stretch ends before it teaches too much, or widens the belief by more than rounding, as
    # a likelihood that is not log-concave can.
    spent = jnp.maximum(precisions / (_GROWTH * size), -precisions / tolerance).cumsum()
    stop = jnp.where((spent <= 1) & jnp.isfinite(pulls) | is_settled, stretch.stop, index).min()
    stop = jnp.minimum(stop, stretch.stop)
    stretch = stretch._replace(
        precisions=jnp.where(index < stop, precisions, 0), pulls=jnp.where(index < stop, pulls, 0)
    )

    shifts, variances = _implied(stretch, num_chunks)
    stop = jnp.where(is_open & (variances < _LEAST_SHARE), jnp.minimum(index, stop), stop).min()
    shifts, sds = norms * shifts, norms * root_of(variances)
    change = jnp.abs(shifts - stretch.shifts) + jnp.abs(sds - stretch.sds)
    rounding = 4 * eps * (jnp.abs(means) + jnp.abs(shifts))
    is_still = ~is_open | (change <= tolerance * sds + rounding)
    return stretch._replace(
        shifts=jnp.where(is_settled, stretch.shifts, shifts),
        sds=jnp.where(is_settled, stretch.sds, sds),
        settled=jnp.minimum(jnp.where(is_still, count, index).min(), stop),
        stop=stop,
        num_sweeps=stretch.num_sweeps + 1,
    )


def _implied(stretch: _Stretch, num_chunks: int) -> tuple[Array, Array]:
    """The mean and variance of each ``directions @ u``, given the sites of the rows before it."""
    if stretch.gram is not None:
        return _within(
            stretch.gram, jnp.zeros_like(stretch.pulls), stretch.precisions, stretch.pulls
        )

    def of_chunk(before: Array, directions: Array, *sites: Array) -> tuple[Array, Array]:
        both = jnp.column_stack([directions.T, before[:, -1]])
        both = solve_triangular(_filter.factor(before[:, :-1]), both, lower=True)
        products = matmul(both[:, :-1].T, both)
        return _within(products[:, :-1], products[:, -1], *sites)

    chunks = devices.split_rows((stretch.directions, stretch.precisions, stretch.pulls), num_chunks)
    before = jnp.pad(jax.vmap(_information)(*chunks)[:-1], ((1, 0), (0, 0), (0, 0))).cumsum(0)
    means, variances = jax.vmap(of_chunk)(before, *chunks)
    return means.ravel(), variances.ravel()


def _within(gram: Array, means: Array, precisions: Array, pulls: Array) -> tuple[Array, Array]:
    """`_implied` for jointly normal scores. A Cholesky factor conditions each on those before."""
    roots = _roots(precisions)
    lower = _filter.factor(roots[:, None] * gram * roots)
    innovations = solve_triangular(lower, pulls / roots - roots * means, lower=True)
    gains = jnp.tril(lower, -1) / roots[:, None]
    return means + (gains * innovations).sum(1), jnp.diag(gram) - (gains**2).sum(1)


def _learned(state: Filtered, stretch: _Stretch) -> Filtered:
    """The state after the settled rows."""
    root, directions = state.belief.root, stretch.directions
    is_settled = jnp.arange(len(directions)) < stretch.settled
    precisions, pulls = (jnp.where(is_settled, v, 0) for v in (stretch.precisions, stretch.pulls))
    if stretch.gram is None:
        return _filter.informed(state, _information(directions, precisions, pulls))
    # Andrews' form, which solves in the number of rows and not that of weights.
    roots = _roots(precisions)
    lower = _filter.factor(roots[:, None] * stretch.gram * roots)
    both = jnp.stack([lower, lower + jnp.eye(len(lower), dtype=lower.dtype)])
    left, right = solve_triangular(both, jnp.stack([jnp.diag(roots)] * 2), lower=True)
    slopes = matmul(matmul(left, pulls / roots / roots), left)
    columns, shrink = matmul(root, directions.T), matmul(matmul(left.T, right), directions)
    return _filter.moved(state, matmul(columns, slopes), root - matmul(columns, shrink))


def _information(directions: Array, precisions: Array, pulls: Array) -> Array:
    """The sites' natural parameters in ``u``: the precision, and the pull as one more column."""
    return matmul(directions.T, jnp.column_stack([precisions[:, None] * directions, pulls]))


def _roots(precisions: Array) -> Array:
    """A site may pull and have no precision, so it is given one far below the rounding of 1."""
    return jnp.sqrt(jnp.maximum(precisions, jnp.finfo(precisions.dtype).eps ** 2))
