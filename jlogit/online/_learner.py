"""The interface of sequential learners, and running one over a stream."""

import abc
import dataclasses
import math
import operator
import warnings
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from jlogit._arrays import AnyArray, ArrayLike, is_traced, record
from jlogit._matrix import MatrixLike, Sparse
from jlogit._solvers.status import ConvergenceWarning
from jlogit.bayes import Belief, _belief, _svi
from jlogit.online import _rows, _scores
from jlogit.online._rows import Rows
from jlogit.online._sparse import Compressed
from jlogit.regression import _inputs

State = TypeVar("State")

# A long stream is cut into blocks of about this many rows, which bounds the scratch memory.
_BLOCK = 4096
# Float32 counts the rows of a block exactly.
_LARGEST_BLOCK = 1 << 23


class StreamWarning(UserWarning):
    """A learner's buffer is full, a row lies outside its radius, or `bounds` left out bad rows."""


@record
class Info:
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
        "the update at row {} did not converge; see info.converged. Raise max_steps, standardise "
        "the columns or narrow the prior.",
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


class Learner(abc.ABC, Generic[State]):
    """A sequential learner: a pytree of settings whose methods are pure functions of a state."""

    _state_type: ClassVar[type]

    def init(self, key: Array, prior: Belief) -> State:
        """The state before any row. It holds any key it needs, so a resumed run is identical."""
        _svi.check_key(key)
        _belief.check_values("prior", _belief.checked("prior", prior))
        return _init(self, key, prior)

    def posterior(self, state: State) -> Belief:
        """The current belief about the weights."""
        self._check(state)
        return _posterior(self, state)

    def update(
        self,
        state: State,
        x: MatrixLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> tuple[State, Info]:
        """Predict and then learn a batch of rows, in order, or one row with a scalar label.

        A bad row does not raise; it is skipped and marked in the `Info`. Each new batch shape
        compiles once. To keep one shape, pad with rows of weight 0.
        """
        return _checked_run(self, state, x, y, sample_weight, offset, None)

    def predict_proba(
        self, state: State, x: MatrixLike, *, offset: ArrayLike | None = None
    ) -> Float[Array, "..."]:
        """For each row the probability of the positive class, or of each class for softmax.

        A NaN or infinite entry raises `ValueError`; under a trace that row's result is NaN.
        """
        self._check(state)
        x, offset = _rows.features(x), _rows.numbers("offset", offset)
        probs = _predict(self, state, x, offset)
        # A row that is plainly good lets the call return before the device does.
        if (offset is None and _is_plain_row(x)) or is_traced(probs):
            return probs
        if np.isnan(np.asarray(probs)).any():
            if isinstance(x, np.ndarray | Array):
                _inputs.check_finite("x", x, probs.dtype)
            if offset is not None:
                _inputs.check_finite("offset", np.asarray(offset), probs.dtype)
            raise ValueError(
                f"a row of x holds a NaN or inf, or its score's variance overflows {probs.dtype}; "
                "replace or rescale it."
            )
        return probs

    @abc.abstractmethod
    def _start(self, key: Array, prior: Belief) -> State:
        """`init`, for a valid prior."""

    @abc.abstractmethod
    def _learn(self, state: State, rows: Rows, batch_size: int) -> tuple[State, Array, Flags]:
        """The next state, each outcome's log-probability before each row, and any flags."""

    def _belief(self, state: Any) -> Belief:
        """A belief with the model's structure, at no cost. Sparse rows need a diagonal one."""
        return state.belief

    def _posterior(self, state: State) -> Belief:
        return self._belief(state)

    def _log_probs(self, state: State, rows: Rows) -> Float[Array, "rows outcomes"]:
        belief = self._belief(state)
        return _scores.log_predictive(belief, *_scores.moments(belief, rows))

    def _learns_in_batches(self) -> bool:
        return False

    def _check(self, state: Any) -> None:
        if not isinstance(state, self._state_type):
            raise ValueError(
                f"state is a {type(state).__name__}, not this learner's; get one from "
                "learner.init(key, prior)."
            )


def run(
    learner: Learner[State],
    state: State,
    x: MatrixLike,
    y: ArrayLike,
    *,
    batch_size: int = 1,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> tuple[State, Info]:
    """`learner.update` on consecutive batches, as one compiled scan. The last may be short.

    Every row is predicted from all rows before it, so only `svi` depends on `batch_size`.

    Examples:
        >>> from jlogit import bayes, online
        >>> learner = online.adf()
        >>> state = learner.init(jax.random.key(0), bayes.normal_prior(1))
        >>> state, info = run(learner, state, [[1.0], [-1.0], [2.0]], [1, 0, 1])
        >>> round(float(info.log_loss[0]), 4)
        0.6931
    """
    check_learner("learner", learner)
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size is {batch_size}; give an integer of at least 1.")
    return _checked_run(learner, state, x, y, sample_weight, offset, operator.index(batch_size))


def check_learner(name: str, learner: Any) -> None:
    if not isinstance(learner, Learner):
        raise ValueError(f"{name} is {learner!r}; pass a learner such as online.adf().")


def check_full(name: str, prior: Belief) -> None:
    if prior.is_diagonal:
        raise ValueError(
            f"{name} needs a prior with covariance='full'; for a diagonal one use online.adf()."
        )


def reported(losses: Array, skipped: Array, flags: Flags, *, stacklevel: int) -> Info:
    """The `Info`, after a warning for each concrete flag that is set.

    A learner without flags makes no one wait for the device, and pays for no arrays of them there.
    """
    never = np.zeros(losses.shape, bool)
    known: dict[str, Any] = dict.fromkeys(_WARNINGS, never)
    for name, flag in flags.items():
        known[name] = flag if isinstance(flag, Tracer) else np.asarray(flag)
        if not isinstance(flag, Tracer) and known[name].any():
            category, message = _WARNINGS[name]
            warnings.warn(message.format(known[name].argmax()), category, stacklevel=stacklevel + 1)
    return Info(losses, skipped, ~known.pop("unconverged"), **known)


def _is_plain_row(x: Any) -> bool:
    """Whether `x` is short, on the host and far from overflow. At this size Python beats NumPy."""
    return type(x) is np.ndarray and x.size <= 256 and math.hypot(*x.ravel().tolist()) < 1e12


def _checked_run(
    learner: Learner[State], state: State, x: Any, y: Any, weight: Any, offset: Any, size: Any
) -> tuple[State, Info]:
    # Shapes are checked while tracing, so that a repeated call runs next to no Python.
    state, losses, skipped, flags = advance(
        learner,
        state,
        _rows.features(x),
        _rows.numbers("y", np.nan if y is None else y),
        _rows.numbers("sample_weight", weight),
        _rows.numbers("offset", offset),
        size if learner._learns_in_batches() else 1,
    )
    return state, reported(losses, skipped, flags, stacklevel=3)


@jax.jit
def _init(learner: Learner[State], key: Array, prior: Belief) -> State:
    return learner._start(key, prior)


@jax.jit
def _posterior(learner: Learner[State], state: State) -> Belief:
    return learner._posterior(state)


@partial(jax.jit, static_argnums=6)
def advance(
    learner: Learner[State], state: State, x: Any, y: Any, weight: Any, offset: Any, size: Any
) -> tuple[State, Array, Array, Flags]:
    """`run` on arrays, in batches of `size` or in one: the state, losses, skips and flags."""
    learner._check(state)
    # The rows of a SciPy matrix keep their first axis.
    if y.ndim == 0 and len(x.shape) > 0 and x.shape[:-1] in ((), (1,)):
        rest = jax.tree.map(lambda values: values[None], (y, weight, offset))
        state, *report = advance(learner, state, x[None] if len(x.shape) == 1 else x, *rest, size)
        return state, *jax.tree.map(lambda values: values[0], report)

    belief = learner._belief(state)
    rows, is_bad = _rows.cleaned(belief, x, y, weight, offset)
    size = min(size or len(y), len(y))

    def learn(state: State, block: Rows) -> tuple[State, tuple[Array, Flags]]:
        state, log_probs, flags = learner._learn(state, _prepared(block, belief), size)
        losses = _scores.losses(belief, log_probs, block.y)
        return state, (jnp.where(block.weight > 0, losses, 0), flags)

    losses, flags = rows.weight, {}
    if weight is None:
        rows = dataclasses.replace(rows, weight=rows.weight.astype(jnp.int8))
    if size:
        state, (losses, flags) = _rows.in_batches(learn, state, rows, _block(rows, belief, size))
    losses = jnp.where(is_bad, jnp.nan, losses)
    return state, losses, jnp.isnan(losses), flags


@jax.jit
def _predict(learner: Learner[State], state: State, x: Any, offset: Any) -> Array:
    belief, shape = learner._belief(state), x.shape[:-1]
    classes = () if belief.num_classes is None else (belief.num_classes,)
    count = int(np.prod(shape))
    if not isinstance(x, Compressed | Sparse):
        x = _inputs.rows(x).reshape(count, x.shape[-1])
    offset = _inputs.offsets(offset, shape, belief.num_classes)
    if offset is not None:
        offset = jnp.broadcast_to(offset, shape + classes).reshape(count, *classes)
    rows, is_bad = _rows.cleaned(belief, x, None, None, offset)

    def predict(_: None, block: Rows) -> tuple[None, Array]:
        return None, learner._log_probs(state, _prepared(block, belief))

    _, log_probs = _rows.in_batches(predict, None, rows, _block(rows, belief, 1))
    probs = jnp.where(is_bad[:, None], jnp.nan, jnp.exp(log_probs))
    return (probs if classes else probs[:, 1]).reshape(shape + classes)


def _prepared(rows: Rows, belief: Belief) -> Rows:
    return rows if belief.is_diagonal else _rows.dense(rows, belief)


def _block(rows: Rows, belief: Belief, batch_size: int) -> int:
    """The length of equal blocks that hold whole batches."""
    # A block passes over all weights once, which has to be small beside the work on its rows.
    is_sparse = belief.is_diagonal and rows.entries is not None
    most = min(max(_BLOCK, is_sparse * len(belief.loc)), _LARGEST_BLOCK)
    count = max(len(rows.y), 1)
    num_blocks = -(-count // most)
    return -(-count // (num_blocks * batch_size)) * batch_size
