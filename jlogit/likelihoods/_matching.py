"""Moment matching for several scores, of which only the last can be very wide.

Everything is in the coordinates ``e`` in which the scores, ``mean + lower @ e``, were standard
normal before the row.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import matmul, root_of, weighted
from jlogit._quadrature import cubature, line
from jlogit.likelihoods._base import Site

# Below this variance a Newton step matches the moments, whose changes are too small for the nodes.
_NARROW = 1e-3
# A heavy row is learned in pieces that double, so that none outweighs what is known. This many
# pieces hold any weight up to 4e9.
_PIECES = 32
# With this power, half the nodes are trusted to 0.4% and a tenth of them to about a half.
_DISTRUST = 8


class Slices(NamedTuple):
    """Nodes for all but the last score, which at each is normal around ``scores[-1]``."""

    nodes: Float[Array, "scores-1 nodes"]
    weights: Float[Array, " nodes"]
    scores: Float[Array, "scores nodes"]
    sd: Float[Array, ""]


class Update(NamedTuple):
    """After the row, ``e`` has the mean `shift` and the lower triangular root ``I - shrink``."""

    shift: Array
    shrink: Array

    def joint(self, lower: Array) -> tuple[Array, Array]:
        """As `Likelihood.joint_site`."""
        inverse = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
        return matmul(self.shift, inverse), matmul(inverse.T, matmul(self.shrink, inverse))

    def independent(self, sd: Array) -> Site:
        lost = 2 * jnp.diag(self.shrink) - (self.shrink**2).sum(1)
        ratio = ((jnp.eye(len(sd), dtype=sd.dtype) - self.shrink) ** 2).sum(1)
        return Site(self.shift / sd, lost / sd / sd, ratio)

    def applied(self, mean: Array, lower: Array) -> tuple[Array, Array]:
        return mean + matmul(lower, self.shift), lower - matmul(lower, self.shrink)


def by_nodes(
    slices: Slices, along_last: Callable[[Array], tuple[line.Derivatives, Array]], weight: Array
) -> Update:
    """The exact moments. `along_last` gives a slice's log-likelihood and its mean argument."""

    def of_slice(scores: Array) -> tuple[Array, Array, Array]:
        function, mean = along_last(scores)
        return line.summarised(lambda k, s: weighted(weight, function(k, s)), mean, slices.sd)

    log_totals, shifts, variances = jax.vmap(of_slice, 1)(slices.scores)
    masses = jax.nn.softmax(log_totals + jnp.log(slices.weights))
    shifts = jnp.where(jnp.isfinite(shifts), shifts, 0)
    points = jnp.concatenate([slices.nodes, shifts[None]])
    shift, identity = (masses * points).sum(1), jnp.eye(len(points), dtype=points.dtype)
    within = root_of(weighted(masses, variances).sum()) * identity[:, -1:]
    between = root_of(masses) * (points - shift[:, None])
    # A very surprising label puts all the mass on a few outer nodes, whose covariance says nothing.
    # The fewer they are, the more of the earlier one is kept.
    effective_share = 1 / (masses**2 / slices.weights).sum()
    kept = (1 - effective_share) ** _DISTRUST
    earlier = identity[:, :-1].at[-1].set(matmul(slices.weights * shifts, slices.nodes.T))
    deviations = jnp.concatenate([root_of(1 - kept) * between, root_of(kept) * earlier, within], 1)
    return Update(shift, identity - cubature.triangular_root(deviations))


def update(
    exact: Callable[[Array, Array, Array], Update],
    terms: Callable[[Array, Array], tuple[Array, Array]],
    mean: Array,
    lower: Array,
    weight: Array,
) -> Update:
    """What a row teaches.

    Args:
        exact: `by_nodes`, as a function of a mean, a root and a weight.
        terms: The gradient at a mean, and the curvature there times a root.
    """

    def learn(mean: Array, lower: Array, weight: Array) -> Update:
        gradient, product = terms(mean, lower)
        shift = weighted(weight, matmul(gradient, lower))
        gained = weighted(weight, matmul(lower.T, product))
        shrink = jnp.tril(gained) - jnp.diag(jnp.diag(gained)) / 2
        size = (lower**2).sum() + jnp.abs(gained).sum() + (shift**2).sum()
        return control.replace_where(
            ~(size < _NARROW) & (weight > 0),
            lambda: exact(mean, lower, weight),
            Update(shift - matmul(gained, shift), shrink),
        )

    # Integers stand for a stream without weights.
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        return learn(mean, lower, weight)

    def add_piece(total: Update, learned: Array) -> tuple[Update, None]:
        def added() -> Update:
            piece = jnp.minimum(weight - learned, jnp.maximum(learned, 1))
            step = learn(*total.applied(mean, lower), piece)
            root = jnp.eye(len(mean), dtype=mean.dtype) - total.shrink
            return Update(*(old + matmul(root, new) for old, new in zip(total, step, strict=True)))

        return control.replace_where(weight > learned, added, total), None

    learned = jnp.floor(2.0 ** jnp.arange(-1, _PIECES, dtype=mean.dtype))
    return control.scan(add_piece, Update(jnp.zeros_like(mean), jnp.zeros_like(lower)), learned)[0]
