"""Forward-backward in O(log time) rounds, by associative scans over tags x tags matrices.

That is `tags` times the arithmetic of a sequential pass, so it suits few tags, long sequences and
an accelerator. A product of steps is normalised as a whole, which can round the one row that
matters. So each message is checked against one exact step from the message before it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import Posterior, advance, finite_max, normalise, predecessors


def posterior(lattice: Lattice) -> tuple[Posterior, Array]:
    """The posterior, and whether it can be trusted."""
    steps = lattice.positions()
    products = lax.associative_scan(_log_product, jax.vmap(_step, (None, 0))(lattice, steps))
    # The first position's rows are all alike, so any row of a product is the message.
    leaving = products[:, 0] - finite_max(products[:, 0])
    totals = normalise(leaving)[1][:, None]
    leaving -= jnp.where(totals > -jnp.inf, totals, 0)
    entering = jnp.roll(leaving, 1, 0)

    redone, peaks, residuals = jax.vmap(advance, (None, 0, 0))(lattice, entering, steps)
    slack = 64 * jnp.finfo(leaving.dtype).eps
    agrees = jnp.isclose(redone, leaving, rtol=slack, atol=slack) | ~lattice.mask[:, None]

    # marginal[t - 1] = back[t] @ marginal[t]
    back = jax.vmap(predecessors, (None, 0, 0))(lattice, entering, steps)
    is_linked = lattice.is_linked[:, None, None]
    last = jnp.broadcast_to(normalise(leaving[-1])[0][:, None], back.shape[1:])
    links = jnp.where(steps.is_preceded[:, None, None], back, jnp.eye(len(last), dtype=last.dtype))
    links = jnp.concatenate([links[1:], last[None]])
    marginals = lax.associative_scan(_reverse_product, links, reverse=True)[..., 0]
    sums = marginals.sum(-1, keepdims=True)
    marginals = jnp.where(lattice.mask[:, None], marginals / jnp.where(sums > 0, sums, 1), 0)
    pairs = jnp.where(is_linked, back * marginals[:, None], 0)
    pairs = pairs.sum(0) if lattice.edges is None else pairs
    return Posterior(peaks, residuals, marginals, pairs), agrees.all()


def _step(lattice: Lattice, here: Position) -> Float[Array, "tags tags"]:
    """The scores of arriving at each tag from each tag; the identity where masked."""
    emissions = jnp.where(here.is_used, here.emissions, 0)
    scores = jnp.where(here.is_linked, lattice.pair_scores(here), lattice.start)
    scores += jnp.where(here.is_followed, 0, lattice.end) + (emissions - finite_max(emissions))
    identity = jnp.where(jnp.eye(len(scores), dtype=bool), 0, -jnp.inf)
    return jnp.where(here.is_used, scores - finite_max(scores, None), identity)


def _log_product(earlier: Array, later: Array) -> Array:
    product = normalise(earlier[..., None] + later[:, None], -2)[1]
    return product - finite_max(product.reshape(len(product), earlier.shape[-1] ** 2))[..., None]


def _reverse_product(later: Array, earlier: Array) -> Array:
    return (earlier[..., None] * later[:, None]).sum(-2)
