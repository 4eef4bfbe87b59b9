"""Sequential Monte Carlo: a cloud of weighted models that tends to exact Bayes as it grows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jlogit._core import checks, control
from jlogit._core.arrays import einsum, matmul, weighted
from jlogit._core.control import select
from jlogit._core.records import record, static
from jlogit._core.softmax import log_softmax
from jlogit._data import Rows
from jlogit._gaussian.belief import Belief, whiten
from jlogit._matrix import map_rows
from jlogit.online import _refit, _scores
from jlogit.online._drift import square
from jlogit.online._learner import Learner, LearnerState, check_full
from jlogit.online._report import Flags

_MAX_PARTICLES = 1 << 20
_PARTICLES_PER_WEIGHT = 8
_ROWS_AT_ONCE = 64
# Limits on the stages that one row is split into, and on the moves after each.
_MAX_STAGES = 200
_MAX_MOVES = 1000
# Moves go on until no coordinate is more correlated than this with where it began.
_CORRELATION = 0.25
_ACCEPTANCE = 0.3
# A probability that rests on this many effective particles is off by about an eighth.
_ENOUGH_PARTICLES = 64
# In a small cloud, only an outcome that this share of the particles foresees counts as rare.
_RARE_SHARE = 1 / 16


@record
class Cloud:
    """Weighted particles, in the coordinates where the prior is standard normal."""

    key: Array
    particles: Float[Array, "particles weights"]
    log_weights: Float[Array, " particles"]

    def gaussian(self) -> tuple[Array, Array]:
        """The mean and a triangular root of the covariance."""
        weights = jnp.exp(self.log_weights)[:, None]
        mean = (weights * self.particles).sum(0)
        return mean, square((jnp.sqrt(weights) * (self.particles - mean)).T)


@record
class SMCState(LearnerState):
    """The state of `smc`.

    Attributes:
        history: The rows so far, then padding.
        count: How many those are.
    """

    cloud: Cloud
    prior: Belief
    history: Rows
    count: Int[Array, ""]


@record
class SMC(Learner[SMCState]):
    """The learner that `smc` returns."""

    capacity: int = static()
    num_particles: int = static()

    _state_type = SMCState

    def _start(self, key: Array, prior: Belief) -> SMCState:
        check_full("smc", prior)
        prior.likelihood.need_outcomes("online.smc")
        count, size = self.num_particles, len(prior.loc)
        # A move holds each particle's weights and its scores for a piece of the history.
        most = _refit.MAX_STORED // (size + _ROWS_AT_ONCE * math.prod(prior.likelihood.score_shape))
        if most < _PARTICLES_PER_WEIGHT * size:
            raise ValueError(
                f"the particles for {size:,} weights are past the limit of 2**28 stored numbers; "
                "use online.replay."
            )
        _refit.check_room("num_particles", count, most, prior)
        if count < _PARTICLES_PER_WEIGHT * size:
            raise ValueError(
                f"{count:,} particles are too few for {size:,} weights; raise num_particles to "
                f"{_PARTICLES_PER_WEIGHT * size:,} or more, or use online.replay."
            )
        key, own = jax.random.split(key)
        # Mirrored pairs make the first predictions exactly symmetric.
        half = jax.random.normal(own, (-(-count // 2), size), prior.loc.dtype)
        particles = jnp.concatenate([half, -half])[:count]
        cloud = Cloud(key, particles, jnp.full(count, -np.log(count), particles.dtype))
        return SMCState(cloud, prior, _refit.buffer(prior, self.capacity), jnp.int32(0))

    def _belief(self, state: SMCState) -> Belief:
        return state.prior

    def _posterior(self, state: SMCState) -> Belief:
        prior, (mean, root) = state.prior, state.cloud.gaussian()
        loc = prior.loc + matmul(prior.root, mean)
        return dataclasses.replace(prior, loc=loc, root=matmul(prior.root, root))

    def _log_probs(self, state: SMCState, rows: Rows) -> Array:
        def forecast(x: Array, offset: Array) -> tuple[Array, Array, Array]:
            scores = _particle_scores(state.prior, state.cloud.particles, x, offset)
            return _forecast(state.prior, state.cloud, scores)

        cost = len(state.cloud.particles) * (state.prior.likelihood.num_outcomes or 1)
        return _predictive(state, *map_rows(forecast, rows.x, rows.offset, cost=cost))

    def _learn(self, state: SMCState, rows: Rows, batch_size: int) -> tuple[SMCState, Array, Flags]:
        prior = state.prior

        def step(carry: tuple[Cloud, Rows, Array], row: Rows) -> tuple[Any, Any]:
            cloud, history, before = carry
            scores = _particle_scores(prior, cloud.particles, row.x, row.offset)
            forecast = _forecast(prior, cloud, scores)
            is_learned = (row.weight > 0) & jnp.isfinite(forecast[1].sum() + forecast[2].sum())
            history, count = _refit.appended(history, before, row, is_learned)
            row = row.masked(is_learned)
            rare, is_rare = _rare_outcome(prior, cloud, scores, row)
            moved, log_rare, converged = _weigh_and_absorb(
                cloud, prior, history, row, before, rare, is_rare
            )
            flags = {"unmixed": ~converged, "buffer_full": is_learned & (count == before)}
            carry = select(is_learned, moved, cloud), history, count
            return carry, (forecast, (rare, is_rare, log_rare), flags)

        start = state.cloud, state.history, state.count
        (cloud, *stored), (forecasts, rarities, flags) = control.scan(step, start, rows)
        log_probs = jax.vmap(_corrected)(_predictive(state, *forecasts), *rarities)
        return SMCState(cloud, prior, *stored), log_probs, flags


def _particle_scores(prior: Belief, particles: Array, x: Array, offset: Array) -> Array:
    centres, loadings = whiten(prior, x, offset)
    return centres + einsum("pw,...w->p...", particles, loadings)


def _forecast(prior: Belief, cloud: Cloud, scores: Array) -> tuple[Array, Array, Array]:
    """One row's log-probabilities by the particles, and the mean and scale of its scores."""
    log_probs = jax.nn.logsumexp(cloud.log_weights[:, None] + _scores.log_probs(prior, scores), 0)
    weights = jnp.exp(cloud.log_weights)
    mean = (weights * scores.T).sum(-1)
    return log_probs, mean, prior.likelihood.scale_of(jnp.sqrt(weights) * (scores - mean).T)


def _predictive(state: SMCState, log_probs: Array, means: Array, scales: Array) -> Array:
    """The cloud's Gaussian counts as one more particle, for outcomes that no particle foresees."""
    tails = _scores.log_predictive(state.prior, means, scales)
    return log_softmax(jnp.logaddexp(log_probs, tails - np.log(len(state.cloud.particles)).item()))


def _log_likelihood(
    prior: Belief, particles: Array, rows: Rows
) -> Float[Array, " particles *rows"]:
    scores = _particle_scores(prior, particles, rows.x, rows.offset)
    losses = _scores.losses(prior, _scores.log_probs(prior, scores), rows.y)
    return -weighted(rows.weight, losses)


def _effective_share(log_weights: Array) -> Array:
    return 1 / (jax.nn.softmax(log_weights) ** 2).sum(-1) / log_weights.shape[-1]


def _rare_outcome(prior: Belief, cloud: Cloud, scores: Array, row: Rows) -> tuple[Array, Array]:
    """The row's outcome that the fewest particles foresee, and whether they are too few."""
    joint = cloud.log_weights[None, :] + _scores.log_probs(prior, scores).T
    count = len(cloud.particles)
    is_seen = prior.likelihood.shares(row.y) > 0
    shares = jnp.where(is_seen, jnp.nan_to_num(_effective_share(joint)), 1)
    is_rare = (shares.min() < min(_ENOUGH_PARTICLES / count, _RARE_SHARE)) & (row.weight > 0)
    return shares.argmin(), is_rare


def _corrected(log_probs: Array, rare: Array, is_rare: Array, log_rare: Array) -> Array:
    """One row's log-probabilities, with a better estimate for its rare outcome."""
    is_replaced = is_rare & (jnp.arange(len(log_probs)) == rare)
    return log_softmax(jnp.where(is_replaced, log_rare, log_probs))


def _weigh_and_absorb(
    cloud: Cloud, prior: Belief, history: Rows, row: Rows, slot: Array, rare: Array, is_rare: Array
) -> tuple[Cloud, Array, Array]:
    """The cloud after one row, the log-probability of its rare outcome, and convergence.

    An average over particles cannot resolve a probability below one over their number. Learning
    that outcome once, in stages, can: this is annealed importance sampling. The row itself will
    not do, as it may have a weight or be a proportion.
    """
    probe = dataclasses.replace(row, y=rare.astype(row.y.dtype), weight=jnp.ones_like(row.weight))

    # Both turns are one loop, which saves compiling the stages twice.
    def turn(index: Array, carry: tuple[Cloud, Array, Array]) -> tuple[Cloud, Array, Array]:
        _, log_rare, converged = carry
        is_probe = index == 0
        moved, log_evidence, is_mixed = _absorb(
            cloud, prior, history, select(is_probe, probe, row), slot
        )
        return moved, jnp.where(is_probe, log_evidence, log_rare), converged & is_mixed

    start = cloud, jnp.zeros((), cloud.particles.dtype), jnp.bool_(True)
    return control.fori_loop(jnp.where(is_rare, 0, 1), 2, turn, start)


@record
class _Tempering:
    """A cloud that has learned the share `done` of a row, and the log-evidence of that share."""

    cloud: Cloud
    log_likelihood: Float[Array, " particles"]
    done: Array
    log_evidence: Array
    num_stages: Array
    is_mixed: Array

    def finished(self) -> Float[Array, " particles"]:
        """The log-weights, not normalised, after the rest of the row."""
        return self.cloud.log_weights + weighted(1 - self.done, self.log_likelihood)


def _absorb(
    cloud: Cloud, prior: Belief, history: Rows, row: Rows, slot: Array
) -> tuple[Cloud, Array, Array]:
    """The cloud after one row, the row's log-evidence, and whether the moves converged.

    A row that would leave few particles is learned in stages.
    """
    dtype, is_known = cloud.particles.dtype, slot < len(history.y)

    def is_too_much(state: _Tempering) -> Array:
        return (_effective_share(state.finished()) < 0.5) & (state.num_stages < _MAX_STAGES)

    def stage(state: _Tempering) -> _Tempering:
        powers = (1 - state.done) * jnp.exp2(-jnp.arange(64, dtype=dtype))
        gains = weighted(powers[:, None], state.log_likelihood[None, :])
        trials = state.cloud.log_weights[None, :] + gains
        chosen = jnp.argmax((_effective_share(trials) > 0.3).at[-1].set(True))
        done = jnp.where(chosen == 0, 1, state.done + powers[chosen])

        def log_target(particles: Array) -> Array:
            past = _log_history(prior, particles, history, jnp.where(is_known, slot, 0))
            present = weighted(done, _log_likelihood(prior, particles, row))
            return past + present - (particles**2).sum(1) / 2

        cloud = dataclasses.replace(state.cloud, log_weights=jax.nn.log_softmax(trials[chosen]))
        cloud, is_mixed = _renew(cloud, log_target, is_known)
        return _Tempering(
            cloud,
            _log_likelihood(prior, cloud.particles, row),
            done,
            state.log_evidence + jax.nn.logsumexp(trials[chosen]),
            state.num_stages + 1,
            state.is_mixed & is_mixed,
        )

    zero, log_likelihood = jnp.zeros((), dtype), _log_likelihood(prior, cloud.particles, row)
    start = _Tempering(cloud, log_likelihood, zero, zero, jnp.int32(0), jnp.bool_(True))
    state = control.while_loop(is_too_much, stage, start)
    return (
        dataclasses.replace(state.cloud, log_weights=jax.nn.log_softmax(state.finished())),
        state.log_evidence + jax.nn.logsumexp(state.finished()),
        state.is_mixed & (state.num_stages < _MAX_STAGES),
    )


def _log_history(prior: Belief, particles: Array, history: Rows, count: Array) -> Array:
    """Each particle's log-likelihood of the first `count` rows, at a cost in proportion to them."""

    def add(piece: Array, total: Array) -> Array:
        slots = _ROWS_AT_ONCE * piece + jnp.arange(_ROWS_AT_ONCE)
        rows = history.per_row(lambda values: jnp.take(values, slots, 0, mode="clip"))
        return total + _log_likelihood(prior, particles, rows.masked(slots < count)).sum(1)

    return control.fori_loop(0, -(-count // _ROWS_AT_ONCE), add, jnp.zeros_like(particles[:, 0]))


def _renew(
    cloud: Cloud, log_target: Callable[[Array], Array], is_known: Array
) -> tuple[Cloud, Array]:
    """Resample, then make Metropolis moves that would leave the cloud's own Gaussian unchanged.

    Unless the target `is_known`, that Gaussian stands in for it.
    """
    count, dtype = len(cloud.particles), cloud.particles.dtype
    mean, root = cloud.gaussian()
    key, own = jax.random.split(cloud.key)
    points = (jnp.arange(count) + jax.random.uniform(own, dtype=dtype)) / count
    picks = jnp.searchsorted(jnp.cumsum(jnp.exp(cloud.log_weights)), points).clip(max=count - 1)
    origin = solve_triangular(root, (cloud.particles[picks] - mean).T, lower=True).T

    def log_excess(white: Array) -> Array:
        log_ratio = log_target(mean + matmul(white, root.T)) + (white**2).sum(1) / 2
        return jnp.where(is_known, log_ratio, 0)

    def is_stuck(white: Array) -> Array:
        return ((white * origin).sum(0) > _CORRELATION * (origin**2).sum(0)).any()

    def move(carry: tuple) -> tuple:
        key, white, log_ratio, size, num_moves = carry
        key, noise_key, accept_key = jax.random.split(key, 3)
        noise = jax.random.normal(noise_key, white.shape, dtype)
        # The first trip evaluates the start, which saves compiling the target again.
        proposal = jnp.where(num_moves == 0, white, jnp.sqrt(1 - size**2) * white + size * noise)
        proposed = log_excess(proposal)
        is_taken = jnp.log(jax.random.uniform(accept_key, (count,), dtype)) < proposed - log_ratio
        size = jnp.minimum(size * jnp.exp(is_taken.mean(dtype=dtype) - _ACCEPTANCE), 1)
        white = jnp.where(is_taken[:, None], proposal, white)
        return key, white, jnp.where(is_taken, proposed, log_ratio), size, num_moves + 1

    def goes_on(carry: tuple) -> Array:
        return is_stuck(carry[1]) & (carry[4] < _MAX_MOVES)

    start = key, origin, jnp.full(count, -jnp.inf, dtype), jnp.ones((), dtype), 0
    key, white, *_ = control.while_loop(goes_on, move, start)
    is_sound = jnp.isfinite(white).all()
    particles = jnp.where(is_sound, mean + matmul(white, root.T), cloud.particles[picks])
    return Cloud(key, particles, jnp.full(count, -np.log(count), dtype)), is_sound & ~is_stuck(
        white
    )


def smc(*, capacity: int, num_particles: int = 4096) -> SMC:
    """A learner that tends to exact Bayes as `num_particles` grows: a reference for the others.

    When few particles carry most of the weight, they are resampled and moved by Metropolis steps
    on the whole history. It is meant for up to a few dozen weights. Its `posterior` is the Gaussian
    with the particles' moments, while its predictions come from the particles.

    Args:
        capacity: How many rows to keep. After that, particles are redrawn from their own Gaussian;
            those rows are marked in ``info.buffer_full`` and warn.
        num_particles: The error of the summed loss falls with its square root.
    """
    count = checks.count("num_particles", num_particles, 2, _MAX_PARTICLES)
    return SMC(checks.count("capacity", capacity, 1, _refit.MAX_CAPACITY), count)
