"""Thompson sampling on sparse rows, which draws only the weights of the features that occur."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jlogit._core import control
from jlogit._core.arrays import matmul
from jlogit._gaussian import Belief, low_rank
from jlogit._gaussian import belief as beliefs
from jlogit._matrix import Sparse, compressed
from jlogit._matrix.compressed import Compressed


@control.jit
def best(key: Array, belief: Belief, x: Compressed | Sparse, num_arms: Array) -> Int[Array, ""]:
    """The best of the first `num_arms` rows under one draw; -1 if a score is not finite."""
    x = compressed.of_sparse(x) if isinstance(x, Sparse) else x
    values = jnp.asarray(x.entries.values, belief.loc.dtype)
    slots, rows = jnp.arange(len(values)), jnp.arange(len(x.spans))
    has_entries = x.spans[:, 1] > x.spans[:, 0]
    starts = jnp.where(has_entries, x.spans[:, 0], len(slots))
    order = jnp.argsort(starts)
    arms = order[jnp.searchsorted(starts[order], slots, "right") - 1]
    is_entry = (slots >= x.spans[arms, 0]) & (slots < x.spans[arms, 1]) & (values != 0)

    # Entries of one feature share a place, and so its draw. Unused places come last.
    unused = len(belief.loc)
    columns = jnp.where(is_entry, x.entries.columns, unused)
    columns, places = jnp.unique(columns, return_inverse=True, size=len(slots), fill_value=unused)
    coef = _drawn(key, belief, columns)
    # What all arms share, such as a timestamp, would round away what tells them apart.
    is_shared = jnp.bincount(places, length=len(slots)) == num_arms
    common = jnp.where(is_shared, jax.ops.segment_max(values, places, len(slots)), 0)
    terms = jnp.where(is_entry, (values - common[places]) * coef[places], 0)
    leads = jax.ops.segment_sum(terms, arms, len(rows))
    chosen = jnp.where(rows < num_arms, leads, -jnp.inf).argmax()
    return jnp.where(jnp.isfinite(leads).all(), chosen, -1)


def _drawn(key: Array, belief: Belief, columns: Array) -> Array:
    """One draw of the weights at distinct `columns`, which is zero where they are out of range."""

    def taken(values: Array) -> Array:
        return values.at[columns].get(mode="fill", fill_value=0)

    def whole() -> Array:
        return jax.random.normal(key, belief.loc.shape, belief.loc.dtype)

    if beliefs.is_full(belief):
        return taken(belief.loc) + matmul(taken(belief.root), whole())
    # A key for each feature keeps its draw the same however the entries are laid out or padded.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, columns)
    noise = jax.vmap(lambda own: jax.random.normal(own, dtype=belief.loc.dtype))(keys)
    if (basis := belief.basis) is not None:
        top = jnp.where((columns < len(belief.loc))[:, None], taken(basis), 0)
        marginal, is_lost = low_rank.restricted(top)
        noise = control.replace_where(
            is_lost,
            lambda: taken(low_rank.colour(basis, whole())),
            low_rank.colour(marginal, noise),
        )
    return taken(belief.loc) + taken(belief.root) * noise
