"""Coordinates in which a sampler sees a nearly standard normal, from a Laplace fit.

Any such change leaves the posterior as it is. A poor one only makes sampling slow.
"""

import dataclasses

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core.arrays import matmul, standard_deviation
from jlogit._core.records import record
from jlogit._data import Rows
from jlogit._gaussian import belief, variational
from jlogit._gaussian.belief import Belief
from jlogit._gaussian.evidence import Evidence, Guide, compose, evidence_of, rotation_of, unit_like
from jlogit.bayes import _modes, _priors
from jlogit.bayes._priors import ShrinkagePrior

# A diagonal prior of up to this many weights is whitened with their correlations.
_MAX_WHITENED = 1000
# That makes the rows dense, so it is also given up past this many rows times weights.
_MAX_TABLE = 10**9
# With learned scales, each gradient factors a matrix of this many weights at most.
_MAX_REFACTORED = 64


@record
class Pilot:
    """A Laplace fit, in the coordinates of its `evidence`.

    Attributes:
        rotation: Turns those coordinates into the whitened weights, if they differ.
        posterior: The fit as a belief, if there is a `rotation`.
    """

    evidence: Evidence
    guide: Guide
    rotation: Float[Array, "weights weights"] | None
    posterior: Belief | None

    def place(self, position: Array) -> tuple[Array, Array]:
        """The whitened weights at a standard normal `position`, and the rows' scores."""
        u = self.guide.loc + compose(self.guide.root, position)
        return self.rotated(u), self.evidence.scores(u)

    def rotated(self, values: Array) -> Array:
        return values if self.rotation is None else matmul(self.rotation, values)

    def scores(self, whitened: Array) -> Array:
        u = whitened if self.rotation is None else matmul(whitened, self.rotation)
        return self.evidence.scores(u)


def pilot_of(prior: Belief, rows: Rows, tails: ShrinkagePrior | None = None) -> Pilot:
    """Under the normal `prior`, or at the better mode if it stands for a Student-t `tails`."""
    size = len(prior.loc)
    is_small = size <= _MAX_WHITENED and size * len(rows.y) <= _MAX_TABLE
    if prior.rank or (prior.is_diagonal and is_small):
        prior = belief.with_full_root(prior)
    evidence = evidence_of(prior, rows)
    point, _, _ = variational.climb(evidence, None, jnp.asarray(1e-2), 100, at_mean=True)
    guide = point.guide
    if tails is not None:
        heavy = _priors.with_tails(evidence, dataclasses.replace(tails, base=prior))
        guide = _modes.better_start(heavy, prior, rows, guide)
    rotation = rotation_of(prior)
    return Pilot(evidence, guide, rotation, None if rotation is None else guide.belief(prior))


@record
class StandIn:
    """The likelihood as if ``matrix @ whitened`` had been seen as `target` with unit noise.

    Under learned scales, a weight that the data determine needs centred coordinates and one
    that they do not needs non-centred ones. This gives each its own blend.
    """

    matrix: Float[Array, "weights weights"] | Float[Array, " weights"]
    target: Float[Array, " weights"]

    def place(self, position: Array, factors: Array) -> tuple[Array, Array]:
        """The whitened weights at `position` before `factors` multiply them, and log-Jacobian."""
        scaled = self.matrix * factors
        if scaled.ndim == 1:
            upper = jnp.hypot(scaled, 1)
            return (scaled * self.target / upper + position) / upper, -jnp.log(upper).sum()
        basis, upper = jnp.linalg.qr(jnp.concatenate([unit_like(scaled), scaled]))
        signs, centre = jnp.sign(jnp.diag(upper)), matmul(self.target, basis[len(scaled) :])
        log_jacobian = -jnp.log(signs * jnp.diag(upper)).sum()
        return solve_triangular(upper, centre + signs * position), log_jacobian


def stand_in(pilot: Pilot) -> StandIn:
    loc, root = pilot.rotated(pilot.guide.loc), pilot.rotated(pilot.guide.root)
    # The share of the precision that the data gave; it is kept positive for the divisions.
    least = 1e-4
    if root.ndim == 1 or len(loc) > _MAX_REFACTORED:
        sds = root if root.ndim == 1 else standard_deviation(root)
        shares = jnp.sqrt(jnp.maximum(1 - sds**2, least))
        return StandIn(shares / sds, loc / sds / shares)
    values, vectors = jnp.linalg.eigh(unit_like(root) - matmul(root.T, root))
    shares = jnp.sqrt(jnp.maximum(values, least))
    matrix = jnp.linalg.solve(root.T, vectors).T
    return StandIn(shares[:, None] * matrix, matmul(matrix, loc) / shares)
