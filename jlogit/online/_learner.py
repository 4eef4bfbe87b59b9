"""The interface of sequential learners, and running one over a stream."""

import abc
import dataclasses
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jlogit import _data
from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, is_traced
from jlogit._core.records import annotation, record
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief
from jlogit._gaussian import belief as beliefs
from jlogit._matrix import (
    MatrixLike,
    Sparse,
)
from jlogit._matrix.compressed import Compressed
from jlogit.online import _padding, _report, _scores, _stream
from jlogit.online._report import Flags, Info

State = TypeVar("State")

# A long stream is cut into blocks of about this many rows, which bounds the scratch memory.
_BLOCK = 4096
# Float32 counts the rows of a block exactly.
_LARGEST_BLOCK = 1 << 23
# 4 GiB in float32, and an update holds two states. The largest full covariance takes under half.
_MAX_STATE = 2**30
_SCALARS = float, int, np.floating, np.integer, np.bool_


@record
class LearnerState:
    """What every learner's state has.

    Attributes:
        feature_names: The columns of the frames that were learned, as in `Logistic`.
    """

    feature_names: frames.Names = annotation(default=None)


class Learner(abc.ABC, Generic[State]):
    """A sequential learner: a pytree of settings whose methods are pure functions of a state."""

    _state_type: ClassVar[type]
    _takes_low_rank: ClassVar[bool] = False

    def init(self, key: Array, prior: Belief) -> State:
        """The state before any row. It holds any key it needs, so a saved one resumes the run."""
        checks.key(key)
        beliefs.check_values("prior", beliefs.checked("prior", prior))
        return named(_init(self, key, prior), prior.feature_names)

    def posterior(self, state: State) -> Belief:
        """The current belief about the weights."""
        self._check(state)
        return frames.attached(_posterior(self, state), names_in(state))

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

        A bad row does not raise; it is skipped, is marked in the `Info` and, outside a trace,
        warns.
        """
        is_row = type(x) is np.ndarray and x.ndim == 1 and isinstance(y, _SCALARS)
        if is_row and sample_weight is None and offset is None and _report.is_plain(x):
            self._check(state)
            if result := self._update_on_host(state, x, y):
                return result
        return _checked_run(self, state, x, y, sample_weight, offset, None)

    def predict_proba(
        self, state: State, x: MatrixLike, *, offset: ArrayLike | None = None
    ) -> Float[Array, "..."]:
        """For each row the probability of the positive class, or else of each class.

        A NaN or infinite entry raises `ValueError`; under a trace that row's result is NaN.
        """
        self._check(state)
        frames.agreed(names_in(state), x, "the state")
        x, offset = _stream.features(x), _stream.numbers("offset", offset)
        state = self._as_it_lies(state)
        padded = _padding.unlabelled(self._belief_at_hand(state), x, offset)
        probs = _predict(self, state, *padded)
        probs = _padding.restored(probs, padded[0].shape[:-1], x.shape[:-1])
        # A row that is plainly good lets the call return before the device does.
        if (offset is None and _report.is_plain(x)) or is_traced(probs):
            return probs
        if np.isnan(np.asarray(probs)).any():
            if isinstance(x, np.ndarray | Array):
                checks.finite("x", x, probs.dtype)
            if offset is not None:
                checks.finite("offset", np.asarray(offset), probs.dtype)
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

    def _update_on_host(self, state: State, x: Any, y: Any) -> tuple[State, Info] | None:
        """`update` for one short, finite NumPy row, if that can be done without a jitted call."""
        return None

    def _as_it_lies(self, state: State) -> State:
        """`state` for a jitted call, with no JAX arrays made of those that are on the host."""
        return state

    def _belief(self, state: Any) -> Belief:
        """A belief with the model's structure, at no cost. Sparse rows need a diagonal one."""
        return state.belief

    def _belief_at_hand(self, state: Any) -> Belief:
        """`_belief` for its static fields alone, which outside a trace dispatches nothing."""
        return self._belief(state)

    def _posterior(self, state: State) -> Belief:
        return self._belief(state)

    def _log_probs(self, state: State, rows: Rows) -> Float[Array, "rows outcomes"]:
        belief = self._belief(state)
        return _scores.log_predictive(belief, *_scores.moments(belief, rows))

    def _first_try(self) -> "Learner[State]":
        """A learner that compiles faster, and gives the same result unless it is unconverged."""
        return self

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

    Every row is predicted from all rows before it, so `batch_size` matters only to `svi` and
    `numpyro_svi`.

    Examples:
        >>> from jlogit import bayes, online
        >>> learner = online.adf()
        >>> state = learner.init(jax.random.key(0), bayes.normal_prior(1))
        >>> state, info = run(learner, state, [[1.0], [-1.0], [2.0]], [1, 0, 1])
        >>> round(float(info.log_loss[0]), 4)
        0.6931
    """
    check_learner("learner", learner)
    return _checked_run(
        learner, state, x, y, sample_weight, offset, checks.count("batch_size", batch_size)
    )


def check_learner(name: str, learner: Any) -> None:
    if not isinstance(learner, Learner):
        raise ValueError(f"{name} is {learner!r}; pass a learner such as online.adf().")


def names_in(state: Any) -> frames.Names:
    return getattr(state, "feature_names", None)


def named(state: Any, names: frames.Names) -> Any:
    return state if names is None else dataclasses.replace(state, feature_names=names)


def check_full(name: str, prior: Belief) -> None:
    if prior.is_diagonal:
        raise ValueError(
            f"{name} needs a prior with covariance='full'; for a diagonal one use online.adf()."
        )


def _checked_run(
    learner: Learner[State],
    state: State,
    x: Any,
    y: ArrayLike,
    weight: ArrayLike | None,
    offset: ArrayLike | None,
    size: Any,
) -> tuple[State, Info]:
    names = names_in(state)
    names = names if type(x) is np.ndarray else frames.agreed(names, x, "the state")
    learner._check(state)
    state = learner._as_it_lies(state)
    belief = learner._belief_at_hand(state)
    if type(y) is not np.ndarray and frames.is_ordered(y):
        y = frames.ranks(y, belief.likelihood)
    given = (
        _stream.features(x),
        _stream.numbers("y", np.nan if y is None else y),
        _stream.numbers("sample_weight", weight),
        _stream.numbers("offset", offset),
    )
    padded = _padding.rows(belief, *given)
    size = size if learner._learns_in_batches() else 1
    size = None if size is None or (size > 1 and size >= padded[1].size) else size
    first = learner._first_try()
    first = learner if first is learner or is_traced(learner, belief.loc, padded) else first
    after, *report = advance(first, state, *padded, size)
    if first is not learner:
        flags = report[2].get("unconverged", False)
        if is_traced(flags) or np.asarray(flags).any():
            after, *report = advance(learner, state, *padded, size)
    if padded[1].shape != given[1].shape:
        read: Any = jnp.asarray if is_traced(report) else np.asarray
        report = jax.tree.map(lambda values: read(values)[: len(given[1])], report)
    losses, skipped, flags = report
    if not isinstance(skipped, Tracer) and not _report.are_plainly_good(belief, *given):
        _report.warn_if_mixed(belief, given[1], given[2], skipped)
        if np.asarray(skipped).any():
            _report.warn_of_skipped(skipped, belief, given)
    return named(after, names), _report.reported(losses, skipped, flags)


@control.jit
def _init(learner: Learner[State], key: Array, prior: Belief) -> State:
    if prior.rank and not learner._takes_low_rank:
        raise ValueError(
            f"the learner {type(learner).__name__} cannot take a prior with covariance='low_rank'; "
            "use online.adf()."
        )
    # This runs while tracing, so nothing has been allocated yet.
    state = learner._start(key, beliefs.without_origin(prior))
    size = sum(leaf.size for leaf in jax.tree.leaves(state))
    if size > _MAX_STATE:
        raise ValueError(
            f"a state of {size:,} numbers is past the limit of 2**30; use a prior with fewer "
            "weights, or a smaller learner such as online.adf()."
        )
    return state


@control.jit
def _posterior(learner: Learner[State], state: State) -> Belief:
    return learner._posterior(state)


@partial(control.jit, static_argnums=6)
def advance(
    learner: Learner[State], state: State, x: Any, y: Any, weight: Any, offset: Any, size: Any
) -> tuple[State, Array, Array, Flags]:
    """`run` on arrays, in batches of `size` or in one: the state, losses, skips and flags."""
    learner._check(state)
    if _stream.is_one_row(x, y):
        state, *report = advance(learner, state, *_stream.as_batch(x, y, weight, offset), size)
        return state, *jax.tree.map(lambda values: values[0], report)

    belief = learner._belief(state)
    rows, is_bad = _stream.cleaned(belief, x, y, weight, offset)
    size = min(size or len(y), len(y))

    def learn(state: State, block: Rows) -> tuple[State, tuple[Array, Flags]]:
        state, log_probs, flags = learner._learn(state, _prepared(block, belief), size)
        losses = _scores.losses(belief, log_probs, block.y)
        return state, (jnp.where(block.weight > 0, losses, 0), flags)

    losses, flags = rows.weight, {}
    if weight is None or weight.dtype == bool:
        rows = dataclasses.replace(rows, weight=rows.weight.astype(jnp.int8))
    if size:
        state, (losses, flags) = _stream.in_batches(learn, state, rows, _block(rows, belief, size))
    losses = jnp.where(is_bad, jnp.nan, losses)
    return state, losses, jnp.isnan(losses), flags


@control.jit
def _predict(learner: Learner[State], state: State, x: Any, offset: Any) -> Array:
    belief, shape = learner._belief(state), x.shape[:-1]
    likelihood, classes = belief.likelihood, belief.likelihood.coef_shape
    likelihood.need_outcomes("a learner's predict_proba")
    count = int(np.prod(shape))
    if not isinstance(x, Compressed | Sparse):
        x = _data.dense_rows(x).reshape(count, x.shape[-1])
    offset = _data.offsets(offset, shape, likelihood)
    if offset is not None:
        offset = jnp.broadcast_to(offset, shape + classes).reshape(count, *classes)
    rows, is_bad = _stream.cleaned(belief, x, None, None, offset)

    def predict(_: None, block: Rows) -> tuple[None, Array]:
        return None, learner._log_probs(state, _prepared(block, belief))

    _, log_probs = _stream.in_batches(predict, None, rows, _block(rows, belief, 1))
    probs = likelihood.reported(jnp.where(is_bad, jnp.nan, jnp.exp(log_probs.T)))
    return probs.reshape(shape + probs.shape[1:])


def _prepared(rows: Rows, belief: Belief) -> Rows:
    return _stream.dense(rows, belief) if beliefs.is_full(belief) else rows


def _block(rows: Rows, belief: Belief, batch_size: int) -> int:
    """The length of equal blocks that hold whole batches."""
    # A block passes over all weights once, which has to be small beside the work on its rows.
    is_sparse = belief.is_diagonal and rows.entries is not None
    most = min(max(_BLOCK, is_sparse * len(belief.loc)), _LARGEST_BLOCK)
    count = max(len(rows.y), 1)
    num_blocks = -(-count // most)
    return -(-count // (num_blocks * batch_size)) * batch_size
