"""Messages and marginals as logarithms, each entry accurate however small its probability.

A CPU runs the log-space recursions. Those are many kernels a step, so an accelerator takes
logarithms of the fast passes, unless one of their entries may have lost digits to underflow.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit.crf import _exact, _scaled, _sweeps
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import finite_max, log_softmax, normalise
from jlogit.crf._posterior import guarded


def messages(lattice: Lattice) -> Float[Array, "time+1 tags"]:
    """The messages of `_exact.forward`, each up to a constant."""
    return posterior(lattice)[0] if _sweeps.is_fused(lattice) else _exact.forward(lattice)[0]


def posterior(lattice: Lattice) -> tuple[Float[Array, "time+1 tags"], Float[Array, "time tags"]]:
    """`messages`, and the log-marginals, which are ``-inf`` where masked."""
    if _sweeps.is_fused(lattice):
        found, scores = guarded(_fast_posterior, _exact_posterior, lattice)
        log_probs = log_softmax(scores.T).T
    else:
        found, log_probs = _exact_posterior(lattice)
    return found, jnp.where(lattice.mask[:, None], log_probs, -jnp.inf)


def _fast_posterior(lattice: Lattice) -> tuple[tuple[Array, Array], Array]:
    arrivals, onward, is_safe = _scaled.log_passes(lattice)
    scores = jax.vmap(_exact.arrive, (None, 0, 0))(lattice, lattice.positions(), arrivals)[0]
    whole = scores + jnp.where(lattice.is_followed[:, None], onward, 0)
    return (lattice.entering(scores), whole), is_safe


def _exact_posterior(lattice: Lattice) -> tuple[Array, Array]:
    found = _exact.forward(lattice)[0]

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(later: Array, given: tuple[Array, Position]) -> tuple[Array, Array]:
        # earlier[i] = logsumexp_j(log P(previous tag i | this tag j) + later[j])
        message, here = given
        later = log_softmax(later)
        pairs = log_softmax(_exact.backward_scores(lattice, message, here)) + later
        return jnp.where(here.is_preceded, normalise(pairs)[1], later), later

    return found, control.scan(step, found[-1], (found[:-1], lattice.positions()), reverse=True)[1]


def futures(lattice: Lattice) -> Float[Array, "time tags"]:
    """The log-weight of all that follows each tag in its sequence, up to a constant a position."""
    if _sweeps.is_fused(lattice):
        return guarded(_fast_futures, _exact_futures, lattice)
    return _exact_futures(lattice)


def _fast_futures(lattice: Lattice) -> tuple[Array, Array]:
    return _scaled.log_passes(lattice)[1:]


def _exact_futures(lattice: Lattice) -> Array:
    @jax.checkpoint
    def step(future: Array, here: Position) -> tuple[Array, Array]:
        # future'[i] = logsumexp_j(pair[i, j] + emission[j] + future[j]) - peak
        onward = jnp.where(here.is_followed, future, lattice.end)
        earlier = normalise(lattice.pair_scores(here) + with_emissions(here, onward))[1]
        return jnp.where(here.is_used, earlier, future), onward

    return control.scan(step, jnp.zeros_like(lattice.end), lattice.positions(), reverse=True)[1]


def with_emissions(here: Position, others: Array) -> Array:
    """A position's emissions plus `others`, less their peak, which comes off the emissions."""
    emissions = jnp.where(here.is_used, here.emissions, 0)
    return (emissions - finite_max(emissions + others)) + others
