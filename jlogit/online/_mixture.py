"""Bayesian mixtures of learners, which lose little more than their best member."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit._core import checks, control
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced, root_of, weighted
from jlogit._core.records import record
from jlogit._core.softmax import log_softmax
from jlogit._data import Rows
from jlogit._gaussian import Belief
from jlogit.online import _scores, _stream
from jlogit.online._adf import ADF
from jlogit.online._bounds import is_certified
from jlogit.online._descent import GradientDescent, gradient_descent
from jlogit.online._drift import square
from jlogit.online._learner import Learner, LearnerState, check_learner
from jlogit.online._report import Flags

# With this share on gradient descent, the mixture's loss is within Theorem 5.
_GUARD_SHARE = 0.83
# Rows that were scaled to the radius exceed it by their rounding.
_ROUNDING = 1e-5
_MAX_ADAPTIVE_WEIGHTS = 5_000
# Each filter predicts a whole block of rows at once. The default has 12.
_MAX_FILTERS = 10_000


@record
class MixtureState(LearnerState):
    """The state of `mixture`, `guarded` or `adaptive`.

    Attributes:
        members: Each member's state.
        log_weights: The log of each member's posterior probability.
    """

    members: Any
    log_weights: Float[Array, " members"]


@record
class Mixture(Learner[MixtureState]):
    """The learner that `mixture` and `adaptive` return."""

    members: tuple[Learner, ...]
    weights: AnyArray

    _state_type = MixtureState

    def _start(self, key: Array, prior: Belief) -> MixtureState:
        prior.likelihood.need_outcomes("a mixture of learners")
        # The first member gets the key itself, so that wrapping a learner does not change it.
        states = tuple(
            member._start(jax.random.fold_in(key, i) if i else key, prior)
            for i, member in enumerate(self.members)
        )
        weights = jnp.asarray(self.weights, prior.loc.dtype)
        return MixtureState(states, jnp.log(weights / weights.sum()))

    def _check(self, state: Any) -> None:
        super()._check(state)
        if not isinstance(state.members, tuple) or len(state.members) != len(self.members):
            raise ValueError("state is another mixture's; get one from learner.init(key, prior).")
        for member, own in self._pairs(state):
            member._check(own)

    def _pairs(self, state: MixtureState) -> list[tuple[Learner, Any]]:
        return list(zip(self.members, state.members, strict=True))

    def _learns_in_batches(self) -> bool:
        return any(member._learns_in_batches() for member in self.members)

    def _first_try(self) -> "Mixture":
        members = tuple(member._first_try() for member in self.members)
        is_same = all(map(operator.is_, members, self.members))
        return self if is_same else dataclasses.replace(self, members=members)

    def _belief(self, state: MixtureState) -> Belief:
        beliefs = [member._belief(own) for member, own in self._pairs(state)]
        return min(beliefs, key=lambda belief: belief.is_diagonal)

    def _belief_at_hand(self, state: MixtureState) -> Belief:
        return self.members[0]._belief_at_hand(state.members[0])

    def _posterior(self, state: MixtureState) -> Belief:
        beliefs = [member._posterior(own) for member, own in self._pairs(state)]
        if len(beliefs) == 1:
            return beliefs[0]
        like = min(beliefs, key=lambda belief: belief.is_diagonal)
        locs = jnp.stack([belief.loc for belief in beliefs])
        roots = jnp.stack(
            [b.root if b.is_diagonal == like.is_diagonal else jnp.diag(b.root) for b in beliefs]
        )
        is_point = np.array([type(member) is GradientDescent for member in self.members])
        if is_point.all() or not is_point.any():
            return _merged(like, locs, roots, state.log_weights)
        # Gradient descent claims no uncertainty, so it gets the others' covariance plus the square
        # of its gap to their mean. Half at that mean and half two gaps from it have those moments.
        own, rest = state.log_weights[is_point] - math.log(2), state.log_weights[~is_point]
        others = _merged(like, locs[~is_point], roots[~is_point], rest)
        gaps = locs[is_point] - others.loc
        locs = others.loc + jnp.pad(2 * gaps, ((1 + len(gaps), 0), (0, 0)))
        log_weights = jnp.concatenate([jax.nn.logsumexp(rest, keepdims=True), own, own])
        return _merged(like, locs, jnp.stack([others.root] * len(locs)), log_weights)

    def _log_probs(self, state: MixtureState, rows: Rows) -> Array:
        each = jnp.stack([member._log_probs(own, rows) for member, own in self._pairs(state)], 1)
        return _averaged(state.log_weights, each)

    def _learn(
        self, state: MixtureState, rows: Rows, batch_size: int
    ) -> tuple[MixtureState, Array, Flags]:
        results = [member._learn(own, rows, batch_size) for member, own in self._pairs(state)]
        states, each, all_flags = zip(*results, strict=True)
        flags = {
            name: functools.reduce(jnp.logical_or, [own[name] for own in all_flags if name in own])
            for name in sorted(set().union(*all_flags))
        }
        log_weights, log_probs = _mix(
            self._belief(state), state.log_weights, jnp.stack(each, 1), rows
        )
        return MixtureState(states, log_weights), log_probs, flags


@record
class Guarded(Mixture):
    """The learner that `guarded` returns. Its last member is the guard."""

    def _start(self, key: Array, prior: Belief) -> MixtureState:
        if not is_certified(prior.likelihood):
            raise ValueError(
                "guarded is for the binary logit and the softmax, for which its bound is proven; "
                f"for {prior.likelihood} use the learner alone, or an online.mixture."
            )
        state = super()._start(key, prior)
        at_zero = dataclasses.replace(prior, loc=jnp.zeros_like(prior.loc))
        return dataclasses.replace(
            state, members=(state.members[0], self.members[1]._start(key, at_zero))
        )

    def _posterior(self, state: MixtureState) -> Belief:
        return self.members[0]._posterior(state.members[0])

    def _learn(
        self, state: MixtureState, rows: Rows, batch_size: int
    ) -> tuple[MixtureState, Array, Flags]:
        belief, guard = self._belief(state), self.members[1]
        assert isinstance(guard, GradientDescent) and guard.radius is not None
        _, squares = _stream.scan(
            lambda _, row: (None, _stream.squared_norm(row, belief)), None, rows
        )
        is_outside = (squares > guard.radius**2 * (1 + _ROUNDING)) & (rows.weight > 0)
        if belief.num_classes:
            # A softmax's squared gradient can be twice the logit's, so the proof halves the step.
            guard = dataclasses.replace(guard, learning_rate=guard.learning_rate / 2)
        mixed = Mixture((self.members[0], guard), self.weights)
        state, log_probs, flags = mixed._learn(state, rows, batch_size)
        flags["outside_radius"] = is_outside | flags.get("outside_radius", False)
        return state, log_probs, flags


@record
class Filters(Learner[MixtureState]):
    """An even mixture of `adf` filters that run as one batch, each with its own scale and drift."""

    scales: AnyArray
    filters: ADF

    _state_type = MixtureState

    def _start(self, key: Array, prior: Belief) -> MixtureState:
        if not prior.is_diagonal and len(prior.loc) > _MAX_ADAPTIVE_WEIGHTS:
            raise ValueError(
                f"adaptive on a full covariance of {len(prior.loc):,} weights is past the limit of "
                f"{_MAX_ADAPTIVE_WEIGHTS:,}; use a prior with covariance='diagonal'."
            )

        def start(learner: ADF, scale: Array) -> Any:
            return learner._start(key, dataclasses.replace(prior, root=scale * prior.root))

        scales = jnp.asarray(self.scales, prior.loc.dtype)
        log_weights = jnp.full_like(scales, -np.log(len(scales)))
        return MixtureState(jax.vmap(start)(self.filters, scales), log_weights)

    def _belief(self, state: MixtureState) -> Belief:
        return jax.tree.map(lambda stacked: stacked[0], state.members.belief)

    def _belief_at_hand(self, state: MixtureState) -> Belief:
        return state.members.belief

    def _posterior(self, state: MixtureState) -> Belief:
        stack = state.members.belief
        return _merged(self._belief(state), stack.loc, stack.root, state.log_weights)

    def _log_probs(self, state: MixtureState, rows: Rows) -> Array:
        predict = jax.vmap(lambda learner, own: learner._log_probs(own, rows), out_axes=1)
        return _averaged(state.log_weights, predict(self.filters, state.members))

    def _learn(
        self, state: MixtureState, rows: Rows, batch_size: int
    ) -> tuple[MixtureState, Array, Flags]:
        learn = jax.vmap(lambda learner, own: learner._learn(own, rows, 1)[:2], out_axes=(0, 1))
        states, each = learn(self.filters, state.members)
        log_weights, log_probs = _mix(self._belief(state), state.log_weights, each, rows)
        return MixtureState(states, log_weights), log_probs, {}


def _averaged(
    log_weights: Float[Array, "*rows members"], each: Float[Array, "rows members outcomes"]
) -> Float[Array, "rows outcomes"]:
    """The weighted mean of the members' probabilities. One whose score overflowed abstains."""
    abstains = jnp.isnan(each).any(-1)
    log_weights = log_softmax(jnp.where(abstains, -jnp.inf, log_weights))
    mean = jax.nn.logsumexp(log_weights[..., None] + jnp.where(abstains[..., None], 0, each), 1)
    # Normalising again gives a near-certain outcome its tiny loss without rounding.
    return jnp.where(abstains.all(1, keepdims=True), jnp.nan, log_softmax(mean))


def _mix(belief: Belief, log_weights: Array, each: Array, rows: Rows) -> tuple[Array, Array]:
    """Bayes' rule over members: their last log-weights, and the mixture's log-probabilities."""

    def step(before: Array, losses: Array) -> tuple[Array, Array]:
        abstains = jnp.isnan(losses)
        losses = jnp.where(abstains, 0, losses)
        # Those who abstain keep their share.
        voters = jnp.where(abstains, -jnp.inf, before)
        moved = log_softmax(voters - losses) + jax.nn.logsumexp(voters)
        after = log_softmax(jnp.where(abstains, before, moved))
        return jnp.where(jnp.isnan(after).any(), before, after), before

    losses = weighted(rows.weight[:, None], _scores.losses(belief, each, rows.y[:, None]))
    log_weights, history = control.scan(step, log_weights, losses)
    return log_weights, _averaged(history, each)


def _merged(like: Belief, locs: Array, roots: Array, log_weights: Array) -> Belief:
    """The Gaussian with the mean and covariance of a mixture of Gaussians."""
    weights = jax.nn.softmax(log_weights)[:, None]
    loc = (weights * locs).sum(0)
    if like.is_diagonal:
        merged = root_of((weights * (roots**2 + (locs - loc) ** 2)).sum(0))
    else:
        parts = root_of(weights)[..., None] * jnp.concatenate([roots, (locs - loc)[..., None]], 2)
        merged = square(jnp.concatenate(list(parts), 1))
    return dataclasses.replace(like, loc=loc, root=merged)


def mixture(learners: Iterable[Learner], *, weights: ArrayLike | None = None) -> Mixture:
    """A learner that averages others' predictions, weighting each by how well it has predicted.

    On any stream it loses at most ``-log(weight)`` nats more than each member, where `weights`
    are the members' prior probabilities, equal by default. Its `posterior` is the Gaussian with
    the moments of the weighted members. `gradient_descent` has no covariance, so it gets that of
    the others, widened by how far it lies from their mean.
    """
    members = (learners,) if isinstance(learners, Learner) else tuple(learners)
    if not members:
        raise ValueError("learners is empty; give a list such as [online.adf(), online.svi()].")
    for i, member in enumerate(members):
        check_learner(f"learners[{i}]", member)
    shares = checks.real("weights", np.ones(len(members)) if weights is None else weights)
    if shares.shape != (len(members),) or not (
        is_traced(shares) or all(0 < share < np.inf for share in shares.tolist())
    ):
        raise ValueError(f"weights is {weights}; give one positive number per learner.")
    return Mixture(members, shares)


def guarded(learner: Learner, *, radius: float = 1.0) -> Guarded:
    """`learner` mixed with gradient descent, so that Banerjee's Theorem 5 holds for any stream.

    After every row the summed loss is at most ``2 L_w + radius**2 |w|**2 / 2`` for every fixed
    ``w`` with summed loss ``L_w``, and at most 1.78 nats above that of `learner` alone. For a
    softmax of any number of classes the first bound is ``2 L_w + radius**2 |w|**2``. Intercepts
    count in ``|w|``. Other likelihoods and links are refused. The `posterior` is that of `learner`.

    Offsets or weights below 1 add 0.19 nats to the first bound, whose sums are then weighted.
    Neither bound holds for weights above 1.

    Args:
        learner: Any learner.
        radius: A bound on each row's length, in which an intercept is one more column of 1. A
            longer row is still learned, but is marked in ``info.outside_radius`` and warns.
    """
    check_learner("learner", learner)
    shares = np.array([1 - _GUARD_SHARE, _GUARD_SHARE])
    # The proof is for plain steps, which a radius selects.
    if radius is None:
        raise ValueError("radius is None; give a bound on each row's length.")
    return Guarded((learner, gradient_descent(radius=radius)), shares)


def adaptive(
    *, scales: ArrayLike = (0.1, 1.0, 10.0), drifts: ArrayLike = (0.0, 1e-4, 1e-2, 1.0)
) -> Mixture:
    """A learner that finds its own prior scale and drift, for streams that may change.

    It is an even mixture of `gradient_descent` and one `adf` for each pair of a scale and a drift.

    Args:
        scales: Factors on the prior's standard deviations.
        drifts: As in `adf`, relative to each scaled prior.
    """
    grid = {"scales": checks.real("scales", scales), "drifts": checks.real("drifts", drifts)}
    for name, values in grid.items():
        if values.ndim != 1 or not values.size:
            raise ValueError(f"{name} has shape {values.shape}; give a list of numbers.")
        checks.non_negative(name, values, np.dtype(np.float32))
    if (count := len(grid["scales"]) * len(grid["drifts"])) > _MAX_FILTERS:
        raise ValueError(
            f"{count:,} filters are past the limit of {_MAX_FILTERS:,}; give fewer scales or "
            "drifts."
        )
    module = jnp if is_traced(grid) else np
    scale, drift = (part.ravel() for part in module.meshgrid(*grid.values(), indexing="ij"))
    filters = jax.device_put(Filters(scale, ADF(drift, module.zeros_like(drift))))
    return mixture([filters, gradient_descent()], weights=[len(scale), 1])
