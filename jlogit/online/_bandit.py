"""Contextual bandits: choose one arm's row, then learn only that arm's reward."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jlogit import _data, bayes, likelihoods
from jlogit._core import buckets, checks, control
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced
from jlogit._data import frames
from jlogit._gaussian import Belief
from jlogit._gaussian import belief as beliefs
from jlogit._matrix import MatrixLike, Sparse, checked_rows, compressed, is_sparse
from jlogit.online import _learner, _padding, _report, _sparse_arms, _stream
from jlogit.online._learner import Learner, State
from jlogit.online._report import Flags, Info

Policy = Callable[[Array, Belief, Array], Array]


def thompson(key: Array, belief: Belief, x: MatrixLike) -> Int[Array, " *rounds"]:
    """Choose an arm by Thompson sampling: the best one under a model drawn from `belief`.

    Each arm is thus tried as often as it is likely to be the best, and nothing needs tuning.

    Args:
        key: A new random key for each call.
        belief: About a binary model of the reward, such as ``learner.posterior(state)``.
        x: One row per arm, ``(arms, features)``. With more axes in front, each round gets its own
            draw. A NaN or infinite entry raises `ValueError`; under a trace that round gives -1.
            Sparse rows are one round. Only their features' weights are drawn, once for all arms, so
            a key gives another draw than for the same rows made dense.

    Examples:
        >>> sure = Belief(jnp.array([5.0, 0.0]), 0.1 * jnp.eye(2))
        >>> int(thompson(jax.random.key(0), sure, [[-1.0], [1.0]]))
        1
    """
    checks.key(key)
    frames.agreed(getattr(belief, "feature_names", None), x, "the belief")
    rows: Any = compressed.of_host(x) if is_sparse(x) else _stream.numbers("x", _data.dense_rows(x))
    if len(rows.shape) < 2 or rows.shape[-2] == 0:
        raise ValueError(f"x has shape {rows.shape}; expected one row per arm, (arms, features).")
    belief = beliefs.checked("belief", belief, rows.shape[-1])
    _check_binary(belief)
    if is_sparse(x):
        arms = _sparse_arms.best(key, belief, _padded_arms(rows), np.int32(rows.shape[0]))
    else:
        padded = _padded_rounds(key, rows) if buckets.may_pad(rows) else rows
        arms = _padding.restored(_thompson(key, belief, padded), padded.shape[:-2], rows.shape[:-2])
    if not is_traced(arms) and (np.asarray(arms) < 0).any():
        if is_sparse(x):
            checked_rows(x)
        else:
            checks.finite("x", rows, belief.loc.dtype)
        beliefs.check_values("belief", belief)
        raise ValueError(f"a score overflows {belief.loc.dtype}; rescale x.")
    return arms


def _padded_arms(x: compressed.Compressed | Sparse) -> compressed.Compressed | Sparse:
    if isinstance(x, Sparse):
        return x
    size = buckets.bucket(x.shape[0], 1)
    return dataclasses.replace(x, spans=buckets.padded(x.spans, size), shape=(size, x.shape[1]))


def _padded_rounds(key: Array, x: Any) -> np.ndarray:
    """More arms, which repeat the first and so lose the tie with it, and more rounds."""
    x = np.asarray(x)
    *rounds, arms, width = x.shape
    count = math.prod(rounds)
    x = buckets.padded(x, buckets.bucket(arms, count * width), -2, x[..., :1, :])
    if not rounds or not buckets.extends_draws(key):
        return x
    return buckets.padded(x.reshape(count, *x.shape[-2:]), buckets.bucket(count, arms * width))


@control.jit
def _thompson(key: Array, belief: Belief, x: Array) -> Array:
    x = x.astype(belief.loc.dtype)
    coef = bayes.sample(key, belief, x.shape[:-2]).coef
    # What all arms share, such as a timestamp, would round away what tells them apart.
    leads = ((x - x[..., :1, :]) * coef[..., None, :]).sum(-1)
    return jnp.where(jnp.isfinite(leads).all(-1), leads.argmax(-1), -1)


def _check_binary(belief: Belief) -> None:
    likelihoods.require(
        belief.likelihood, "a bandit, whose reward is binary,", likelihoods.Bernoulli
    )


def run_bandit(
    key: Array,
    learner: Learner[State],
    state: State,
    x: ArrayLike,
    rewards: ArrayLike,
    *,
    policy: Policy = thompson,
) -> tuple[State, Int[Array, " rounds"], Info]:
    """Play a bandit whose rewards are all on record, as one compiled scan.

    Args:
        key: For the policy.
        learner: Sees only each round's chosen row and its reward.
        state: From ``learner.init``.
        x: Shape ``(rounds, arms, features)``.
        rewards: What each arm would pay, from 0 to 1, with shape ``(rounds, arms)``.
        policy: ``policy(key, belief, rows)`` returns the index of an arm. Static. A round whose
            index is out of range, such as one with a NaN under `thompson`, is skipped and warns.

    Returns:
        The last state, the chosen arms, and the `Info` of their rows.
    """
    checks.key(key)
    _learner.check_learner("learner", learner)
    learner._check(state)
    rows, paid = _stream.numbers("x", x), _stream.numbers("rewards", rewards)
    if rows.ndim != 3 or paid.shape != rows.shape[:2] or rows.shape[1] == 0:
        raise ValueError(
            f"x has shape {rows.shape} and rewards {paid.shape}; expected (rounds, arms, features) "
            "and (rounds, arms)."
        )
    names = _learner.names_in(state)
    padded = rows, paid, np.ones(len(rows), bool)
    if buckets.may_pad(padded) and buckets.extends_draws(key):
        size = _padding.length(len(rows), math.prod(rows.shape[1:]))
        padded = tuple(buckets.padded(part, size) for part in padded)
    state, report = _run_bandit(key, learner, state, padded, policy)
    arms, losses, skipped, flags = jax.tree.map(partial(buckets.trimmed, size=len(rows)), report)
    if not is_traced(skipped, rows, paid):
        _warn_of_bad_rounds(learner._belief_at_hand(state), rows, paid, np.asarray(arms), skipped)
    return _learner.named(state, names), arms, _report.reported(losses, skipped, flags)


def _warn_of_bad_rounds(
    belief: Belief, x: AnyArray, rewards: AnyArray, arms: np.ndarray, skipped: Array
) -> None:
    rounds, is_arm = np.arange(len(arms)), (arms >= 0) & (arms < x.shape[1])
    paid = np.where(is_arm, np.asarray(rewards)[rounds, arms * is_arm], 0)
    _report.warn_if_mixed(belief, paid, None, skipped)
    if np.asarray(skipped).any():
        # A round without an arm is judged by its largest entries, which a NaN is among.
        x = np.asarray(x)
        rows = np.where(is_arm[:, None], x[rounds, arms * is_arm], np.abs(x).max(1))
        _report.warn_of_skipped(
            skipped,
            belief,
            (rows, paid, None, None),
            otherwise="no arm in range or a score that overflows; check the policy or rescale x",
        )


@partial(control.jit, static_argnames="policy")
def _run_bandit(
    key: Array, learner: Learner[State], state: State, rounds: tuple, policy: Policy
) -> tuple[State, tuple[Array, Array, Array, Flags]]:
    """`rounds` holds the rows, the rewards and which rounds are not padding."""
    _check_binary(learner._belief(state))

    def play(state: State, round_: tuple[Array, ...]) -> tuple[State, Any]:
        key, rows, payouts, is_given = round_
        arm = jnp.asarray(policy(key, learner._posterior(state), rows))
        if arm.shape or not jnp.issubdtype(arm.dtype, jnp.integer):
            raise ValueError(
                f"policy returned {arm.dtype} of shape {arm.shape}; return one arm's integer index."
            )
        reward = jnp.where((arm >= 0) & (arm < len(rows)), payouts[arm], jnp.nan)
        state, *report = _learner.advance(learner, state, rows[arm], reward, is_given, None, 1)
        return state, (arm, *report)

    return control.scan(play, state, (jax.random.split(key, len(rounds[0])), *rounds))
