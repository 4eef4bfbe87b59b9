"""Telling the caller what happened to each row: an `Info` and, outside a trace, warnings."""

import math
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from jlogit import likelihoods, links
from jlogit._core import control, status
from jlogit._core.arrays import AnyArray, ArrayLike, describe_first, is_traced
from jlogit._core.records import record
from jlogit._core.status import ConvergenceWarning
from jlogit._gaussian import Belief
from jlogit.online import _padding, _stream
from jlogit.online._deferred import Deferrable, deferred

# Up to this many numbers, Python reads an array faster than NumPy does.
_SHORT = 256
# A row of this length overflows float32 only under a prior whose scale passes 1e7.
_FAR_FROM_OVERFLOW = 1e12


class StreamWarning(UserWarning):
    """Rows were skipped, labels mix -1 and 0, a buffer is full, or a row is outside its radius."""


@record
class Info(Deferrable):
    """What happened to each row.

    Attributes:
        log_loss: Minus the log of the probability that the row's label had before the row was
            learned, in nats and without its weight. NaN if skipped, and 0 for weight 0.
        skipped: The row held a NaN, an infinity, a bad label or a negative weight, or its score
            overflowed, and it was not learned.
        converged: Whether the update that included the row converged.
        buffer_full: `replay` or `smc` had no room left for the row.
        outside_radius: The row is longer than `guarded` was promised, which voids its guarantee.
    """

    log_loss: Float[Array, " rows"]
    skipped: Bool[Array, " rows"]
    converged: Bool[AnyArray, " rows"]
    buffer_full: Bool[AnyArray, " rows"]
    outside_radius: Bool[AnyArray, " rows"]


# What a learner may flag for a row, and the warning that it becomes outside a trace.
Flags = dict[str, Bool[Array, " rows"]]
_WARNINGS = {
    "unconverged": (
        ConvergenceWarning,
        "the update at row {} did not converge; see info.converged. Raise the learner's "
        "max_steps, standardise the columns or narrow the prior.",
    ),
    "unmixed": (
        ConvergenceWarning,
        "the particles did not converge at row {}; see info.converged. Raise num_particles, "
        "standardise the columns or narrow the prior.",
    ),
    "buffer_full": (
        StreamWarning,
        "the buffer is full from row {} on; see info.buffer_full. Such rows are learned once and "
        "not revisited. Raise capacity, or use online.svi(), whose memory is flat.",
    ),
    "outside_radius": (
        StreamWarning,
        "row {} lies outside the radius, so the loss bound is not guaranteed; see "
        "info.outside_radius. Raise radius or scale the rows; an intercept is a column of 1.",
    ),
}


def reported(losses: Array, skipped: Array, flags: Flags) -> Info:
    """The `Info`, after a warning for each concrete flag that is set.

    A learner without flags makes no one wait for the device, and pays for no arrays of them there.
    """
    never = np.zeros(losses.shape, bool)
    if not flags:
        return _info(losses, skipped, converged=~never, buffer_full=never, outside_radius=never)
    known: dict[str, Any] = dict.fromkeys(_WARNINGS, never)
    for name, flag in flags.items():
        known[name] = flag if isinstance(flag, Tracer) else np.asarray(flag)
        if not isinstance(flag, Tracer) and known[name].any():
            category, message = _WARNINGS[name]
            status.warn(message.format(known[name].argmax()), category)
    converged = ~(known.pop("unconverged") | known.pop("unmixed"))
    return _info(losses, skipped, converged=converged, **known)


def of_good_row(loss: Any) -> Info:
    """The `Info` of one row that was learned on the host."""
    return _info(
        loss, np.False_, converged=np.True_, buffer_full=np.False_, outside_radius=np.False_
    )


def _info(losses: Any, skipped: Any, **flags: Any) -> Info:
    if isinstance(losses, np.ndarray | np.generic):
        return deferred(Info, {"log_loss": losses, "skipped": skipped}, **flags)
    return Info(losses, skipped, **flags)


def is_plain(values: Any) -> bool:
    """Whether `values` is short, on the host and far from overflow."""
    is_short = type(values) is np.ndarray and values.size <= _SHORT and values.dtype.kind in "fiub"
    return is_short and math.hypot(*values.ravel().tolist()) < _FAR_FROM_OVERFLOW


def are_plainly_good(
    belief: Belief, x: Any, y: ArrayLike, weight: ArrayLike | None, offset: ArrayLike | None
) -> bool:
    """Whether the host can tell at a glance that no row is bad, and need not wait for the device.

    The wait would add a third to the time of a single row's update.
    """
    # This link's loss is exp(score), which overflows on rows of an ordinary size.
    if belief.link is links.cloglog or not is_plain(x) or type(y) is not np.ndarray:
        return False
    is_good = belief.likelihood.accepts(set(y.ravel().tolist()))
    if weight is not None:
        is_good = is_good and is_plain(weight) and min(np.ravel(weight).tolist(), default=0) >= 0
    return is_good and (offset is None or is_plain(offset))


def warn_of_skipped(
    skipped: Array,
    belief: Belief,
    given: tuple[Any, Any, Any, Any],
    *,
    otherwise: str = "a score that overflows; rescale x or narrow the prior",
) -> None:
    """Warn with the count and causes of the skipped rows among `given`: x, y, weight and offset."""
    left = np.atleast_1d(skipped)
    causes = {
        "sample_weight": "a negative or non-finite sample_weight{}; give 0 to leave a row out",
        "x": "a NaN, an infinity or an overflow in x{}; fill, drop or rescale its column",
        "offset": "a NaN or an infinity in offset{}; replace it",
        "y": "a bad label{}; recode y, as " + belief.likelihood.label_rule,
    }
    found, parts = jax.device_get(_faults(belief, *_padding.rows(belief, *given))), []
    for name, cause in causes.items():
        rows = left & found[name][: len(left)]
        if rows.any():
            example = _example(name, given, int(rows.argmax()), belief.loc.dtype)
            parts.append(f"{rows.sum():,} had {cause.replace('{}', example, 1)}.")
        left = left & ~rows
    if left.any():
        parts.append(f"{left.sum():,} had {otherwise}.")
    status.warn(
        f"skipped {np.sum(np.asarray(skipped)):,} of {len(left):,} rows, first row "
        f"{np.argmax(np.asarray(skipped))}. {' '.join(parts)}",
        StreamWarning,
    )


def warn_if_mixed(belief: Belief, y: ArrayLike, weight: ArrayLike | None, skipped: Array) -> None:
    """Both -1 and 0 are negatives, but together they suggest a third class or a missing label."""
    is_binary = isinstance(belief.likelihood, likelihoods.Bernoulli)
    if not is_binary or is_traced(y, weight) or not (is_signed := np.asarray(y) == -1).any():
        return
    is_learned = ~np.asarray(skipped) & (weight is None or np.asarray(weight) > 0)
    signed, zeros = (is_signed & is_learned).sum(), ((np.asarray(y) == 0) & is_learned).sum()
    if signed and zeros:
        status.warn(
            f"y holds both -1 ({signed:,} rows) and 0 ({zeros:,} rows), and both count as "
            "negative. Use 0/1 or -1/+1 throughout, and drop rows that have no label.",
            StreamWarning,
        )


@control.jit
def _faults(belief: Belief, x: Any, y: Any, weight: Any, offset: Any) -> dict[str, Array]:
    rows = _stream.read(belief, *_stream.as_batch(x, y, weight, offset))
    return rows.encoded(belief.likelihood, belief.loc.dtype, alone=True)[1]


def _example(name: str, given: tuple[Any, Any, Any, Any], row: int, dtype: np.dtype) -> str:
    """The bad entry in `row` of an argument, if that is a concrete array with an axis of rows."""
    values = given[("x", "y", "sample_weight", "offset").index(name)]
    if is_traced(values) or not isinstance(values, AnyArray):
        return ""
    values = np.asarray(values)
    if np.ndim(given[1]) == 0 or values.ndim == 0:
        is_bad = np.ones(values.shape, bool)
    else:
        is_bad = np.zeros(values.shape, bool)
        is_bad[row] = True
    if name in ("x", "offset"):
        is_bad &= ~(np.abs(values) < np.sqrt(np.finfo(dtype).max))
    return f" ({describe_first(name, values, is_bad)})" if is_bad.any() else ""
