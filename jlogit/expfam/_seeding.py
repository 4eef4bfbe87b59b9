"""The first guess at each row's class, from which EM starts."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jlogit._core import control
from jlogit._core.control import replace_where
from jlogit._matrix import Sparse
from jlogit.expfam import _rows
from jlogit.expfam._rows import Table
from jlogit.expfam._special import choose, share

_RESTARTS, _LLOYD_STEPS = 4, 8
# The share of a row that is spread at random over the classes, so that none rules a value out.
_DOUBT = 0.05


def first_guess(
    key: Array,
    x: Table,
    labels: Int[Array, " rows"],
    weights: Float[Array, " rows"],
    count: int,
    *,
    is_widened: bool,
    places: Int[Array, " rows"] | None = None,
) -> Float[Array, "rows classes"]:
    """The share of each row that counts in each class. A label of -1 is unknown.

    If every class has labelled rows, they decide, and the others together count as one row in
    each class, which keeps a covariance of few rows regular. Otherwise k-means does.

    Args:
        is_widened: Whether to draw in float32, the caller's dtype, whatever that of the rows.
        places: Where each row stood before padding was put between them.
    """
    dtype = jnp.dtype(jnp.float32) if is_widened else weights.dtype
    x, weights = lax.stop_gradient((x, weights))
    known = jax.nn.one_hot(labels, count, dtype=weights.dtype)
    is_unknown = (labels < 0)[:, None]
    faint = 1 / jnp.maximum((is_unknown[:, 0] & (weights > 0)).sum(), count)

    def clustered() -> Array:
        keys = jax.random.split(key, _RESTARTS + 1)
        found, costs = lax.map(
            lambda key: _k_means(key, x, labels, weights, count, dtype), keys[1:]
        )
        noise = jax.random.uniform(keys[0], known.shape, dtype, 0.1).astype(known.dtype)
        noise = noise if places is None else noise[places]
        best = jax.nn.one_hot(found[costs.argmin()], count, dtype=known.dtype)
        return (1 - _DOUBT) * best + _DOUBT * noise / noise.sum(1, keepdims=True)

    lacks_class = ((known * weights[:, None]).sum(0) == 0).any()
    guess = replace_where(lacks_class, clustered, jnp.full_like(known, faint))
    return jnp.where(is_unknown, guess, known)


def _k_means(
    key: Array, x: Table, labels: Array, weights: Array, count: int, draws: DTypeLike
) -> tuple[Array, Array]:
    """Clusters that keep the known labels, and their cost.

    Dense columns are standardised. Sparse rows, which cannot be centred, get unit length.
    """
    rows, shares = len(labels), weights / weights.sum()
    if isinstance(x, Sparse):
        lengths = jnp.sqrt(_rows.row_sums(x, jnp.square))
        scale, squares = share(jnp.sign(lengths), lengths)[:, None], jnp.sign(lengths)
    else:
        x = jnp.where(weights[:, None] > 0, x, x[weights.argmax()]).astype(weights.dtype)
        x -= x[weights.argmax()]
        x -= (shares[:, None] * x).sum(0)
        x = share(x, jnp.sqrt((shares[:, None] * x**2).sum(0)))
        scale, squares = 1, (x**2).sum(1)

    def centres_of(members: Array) -> Array:
        return share(_rows.totals(x, members * scale), members.sum(0)[:, None])

    def distances(centres: Array) -> Array:
        products = _rows.times(x, centres) * scale
        return jnp.maximum(squares[:, None] - 2 * products + (centres**2).sum(1), 0)

    def members_of(clusters: Array) -> Array:
        return jax.nn.one_hot(clusters, count, dtype=shares.dtype) * shares[:, None]

    is_seen, seen = members_of(labels).sum(0) > 0, centres_of(members_of(labels))

    def seed(nearest: Array, label: Array) -> tuple[Array, Array]:
        # k-means++: a row is drawn in proportion to its squared distance from the centres so far.
        odds = (shares * jnp.where(jnp.isinf(nearest), 1, nearest)).astype(draws)
        row = choose(jax.random.fold_in(key, label), odds[None], jnp.zeros((), jnp.int32))
        drawn = centres_of((jnp.arange(rows) == row).astype(shares.dtype)[:, None])
        centre = jnp.where(is_seen[label], seen[label], drawn)
        return jnp.minimum(nearest, distances(centre)[:, 0]), centre[0]

    def assign(centres: Array) -> Array:
        return jnp.where(labels < 0, distances(centres).argmin(1), labels)

    nearest = jnp.where(is_seen, distances(seen), jnp.inf).min(1)
    centres = control.scan(seed, nearest, jnp.arange(count))[1]
    centres = control.fori_loop(
        0, _LLOYD_STEPS, lambda _, c: centres_of(members_of(assign(c))), centres
    )
    return assign(centres), jnp.sum(members_of(assign(centres)) * distances(centres))
