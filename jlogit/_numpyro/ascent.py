"""Running NumPyro's SVI until it has converged, with no step size or count to choose.

SVI's parameters are one step away from the current guide, in that guide's units. The step that its
optimiser returns is folded into the guide, unless it raises the loss on the same particles, and
then the rate is cut. Steps come in rounds, each averaged (Polyak and Ruppert). Once a round's
gradient is mostly noise, the next is longer and slower. The fit has converged when a round's mean
gradient is small and its average agrees with that of the round before.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from numpyro import infer
from numpyro.distributions import Delta, ImproperUniform, constraints

from jlogit._core import control
from jlogit._core.control import select
from jlogit._numpyro.guide import Guide, whitened

_FIRST_ROUND = 10
_LONGER, _SLOWER = 1.5, 0.75
# What multiplies the rate after a step that is refused, and after one that is taken.
_BACKTRACK, _RECOVER = 0.3, 1.5
# A noisy step may raise the loss by this many nats, besides a share of it for rounding.
_SLACK, _ROUNDING = 1.0, 1e-5
# A guide whose particles overflow is narrowed by this factor, at most so many times in a row.
_RETREAT, _MOST_RETREATS = 0.3, 30
# The noise of independent latents does not vanish at the optimum, and the worst of their hundreds
# of errors is about this many times a typical one.
_LEEWAY = 3
# After this many steps, an error that rounding can explain ends the fit.
_PATIENCE = 100


class Ascent(NamedTuple):
    """The last round's average guide and ELBO, and its estimated error in standard deviations."""

    guide: Guide
    elbo: Array
    error: Array
    num_steps: Array


class _Iterate(NamedTuple):
    guide: Guide
    svi_state: Any
    rate: Array
    num_retreats: Array


class _Sums(NamedTuple):
    """Over the steps of a round that had a finite loss. `moves` are from its first guide."""

    moves: Guide
    gradient: Array
    squares: Array
    loss: Array
    num_steps: Array


class _Progress(NamedTuple):
    iterate: _Iterate
    result: Ascent
    length: Array
    top_rate: Array


def default_optimizer(guide: Guide, num_pairs: int) -> optax.GradientTransformation:
    """Natural-gradient descent, slowed where few particles must estimate a large Hessian."""
    if len(guide.root):
        return optax.sgd(min(0.5, num_pairs / (num_pairs + len(guide.root))))
    # Independent latents get no Newton step along their correlations, and momentum makes up for it.
    momentum = optax.masked(optax.trace(0.9, nesterov=True), {k: k == "loc" for k in Guide._fields})
    return optax.chain(momentum, optax.sgd(0.3))


def _svi(log_joint: Callable[[Array, Array], Array], optimizer: Any, num_pairs: int) -> infer.SVI:
    def model(current: Guide) -> None:
        flat = ImproperUniform(constraints.real, (), (2 * num_pairs, len(current.loc)))
        particles: Any = numpyro.sample("particles", flat)
        # If the model subsamples its rows, each antithetic pair gets a subsample of its own.
        key: Any = numpyro.prng_key()
        keys = jax.random.split(key, num_pairs)
        log_joints = jax.vmap(log_joint)(jnp.concatenate([keys, keys]), particles)
        numpyro.factor("log_joint", log_joints.mean())

    def guide(current: Guide) -> None:
        # The parameters hold the last step, which `current` has already taken.
        last = {k: numpyro.param(k, jnp.zeros_like(v)) for k, v in current._asdict().items()}
        step = jax.tree.map(lambda part: part - lax.stop_gradient(part), last)
        key: Any = numpyro.prng_key()
        noise = jax.random.normal(key, (num_pairs, len(current.loc)), current.loc.dtype)
        particles, log_density = current.draw(jnp.concatenate([noise, -noise]), step)
        numpyro.sample("particles", Delta(particles, log_density.mean(), 2, validate_args=False))

    # The first link records the gradient, and the last makes the step replace the parameters.
    chain = optax.chain(optax.trace(0.0), optimizer, optax.add_decayed_weights(-1.0))
    return infer.SVI(model, guide, chain, infer.Trace_ELBO())


def _gradient(svi_state: Any) -> Array:
    recorded = jax.tree.leaves(svi_state, is_leaf=lambda node: isinstance(node, optax.TraceState))
    return ravel_pytree(next(n for n in recorded if isinstance(n, optax.TraceState)))[0]


def _step(svi: infer.SVI, old: _Iterate, top_rate: Array) -> tuple[_Iterate, Array, Array]:
    """The next iterate, and the loss and gradient at the old one."""
    svi_state, loss = svi.update(old.svi_state, old.guide)
    gradient, step = _gradient(svi_state), svi.get_params(svi_state)
    is_finite = jnp.isfinite(loss + (gradient**2).sum())
    guide = old.guide.moved(select(is_finite, step, jax.tree.map(jnp.zeros_like, step)), old.rate)
    # From the old state, `evaluate` draws the same noise as `update` did.
    rise = svi.evaluate(old.svi_state, guide) - loss
    is_taken = is_finite & jnp.isfinite(rise) & (rise <= _SLACK + _ROUNDING * jnp.abs(loss))
    kept = select(is_finite, old.guide, old.guide.narrowed(_RETREAT))
    optim_state = select(is_taken, svi_state.optim_state, old.svi_state.optim_state)
    factor = jnp.where(is_taken, _RECOVER, jnp.where(is_finite, _BACKTRACK, 1))
    new = _Iterate(
        select(is_taken, guide, kept),
        svi_state._replace(optim_state=optim_state),
        jnp.minimum(old.rate * factor, top_rate),
        jnp.where(is_finite, 0, old.num_retreats + 1),
    )
    return new, loss, gradient


def _distance(new: Guide, old: Guide, size: int) -> Array:
    """The largest change in the mean or the root of the first `size` latents, in their units."""
    (loc, root), (old_loc, old_root) = new.marginal(size), old.marginal(size)
    changes = whitened(root, loc - old_loc), whitened(root, root - old_root)
    return jnp.abs(ravel_pytree(changes)[0]).max() / (_LEEWAY if root.ndim == 1 else 1)


def maximise(
    key: Array,
    log_joint: Callable[[Array, Array], Array],
    start: Guide,
    size: int,
    *,
    optimizer: optax.GradientTransformation,
    num_pairs: int,
    tol: Any,
    max_steps: Any,
) -> Ascent:
    """The guide with the highest ELBO for ``log_joint(key, latents)``.

    The ELBO is NaN if no guide has a finite one. `tol` is for the first `size` latents.
    """
    svi, dtype = _svi(log_joint, optimizer, num_pairs), start.loc.dtype
    zero, one, none = jnp.zeros((), dtype), jnp.ones((), dtype), jnp.int32(0)

    def run_round(progress: _Progress) -> _Progress:
        first, before = progress.iterate.guide, progress.result
        length = jnp.minimum(progress.length.astype(jnp.int32), max_steps - before.num_steps)

        def add_step(_: Array, carry: tuple[_Iterate, _Sums]) -> tuple[_Iterate, _Sums]:
            iterate, loss, gradient = _step(svi, carry[0], progress.top_rate)
            moves = jax.tree.map(jnp.subtract, iterate.guide, first)
            terms = _Sums(moves, gradient, (gradient**2).sum(), loss.astype(dtype), one)
            sums = jax.tree.map(jnp.add, carry[1], terms)
            return iterate, select(iterate.num_retreats == 0, sums, carry[1])

        no_moves = jax.tree.map(jnp.zeros_like, first)
        empty = _Sums(no_moves, ravel_pytree(no_moves)[0], zero, zero, zero)
        iterate, sums = control.fori_loop(none, length, add_step, (progress.iterate, empty))
        means = jax.tree.map(lambda total: total / sums.num_steps, sums)
        average = jax.tree.map(jnp.add, first, means.moves)
        error = jnp.maximum(_distance(average, before.guide, size), jnp.abs(means.gradient).max())
        # XLA's maximum may drop a NaN.
        is_sound = (sums.num_steps == length) & jnp.isfinite(
            ravel_pytree((average, means))[0]
        ).all()
        error = jnp.where(is_sound, error, jnp.inf)
        # Independent noise alone would make the two sides equal.
        is_noisy = (means.gradient**2).sum() * sums.num_steps < means.squares
        average = select(sums.num_steps > 0, average, iterate.guide)
        return _Progress(
            iterate,
            Ascent(average, -means.loss, error, before.num_steps + length),
            progress.length * jnp.where(is_noisy, _LONGER, 1),
            progress.top_rate * jnp.where(is_noisy, _SLOWER, 1),
        )

    def goes_on(progress: _Progress) -> Array:
        result, has_hope = progress.result, progress.iterate.num_retreats < _MOST_RETREATS
        is_stuck = (result.num_steps >= _PATIENCE) & (result.error <= result.guide.grain(size))
        return ~((result.error <= tol) | is_stuck) & (result.num_steps < max_steps) & has_hope

    iterate = _Iterate(start, svi.init(key, start), one, none)
    begun = _Progress(iterate, Ascent(start, zero, one * jnp.inf, none), one * _FIRST_ROUND, one)
    return control.while_loop(goes_on, run_round, begun).result
