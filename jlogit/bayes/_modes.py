"""Choosing between the modes that a Student-t prior can give a posterior.

If the rows put a coefficient many prior scales from zero but fix it only loosely, as for a column
in small units, the posterior has one mode at zero and another far out. A climb from the prior
stops at the first even if nearly all the mass is at the second.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._core.control import replace_where, select
from jlogit._data import Rows
from jlogit._gaussian import belief, variational
from jlogit._gaussian.belief import Belief
from jlogit._gaussian.evidence import Evidence, Guide, evidence_of
from jlogit._matrix import column_means, less, transposed_times
from jlogit.bayes import _priors

# A prior is wide if it lets one standard deviation of a column move a score by this much.
_WIDE = 2.5
# A second mode needs a prior at least this many times as narrow, so others are spared the search.
_NARROWER = 10.0
# The climbs only have to tell which mode is higher.
_TOL = 1e-2
_MAX_STEPS = 100


def better_start(evidence: Evidence, base: Belief, rows: Rows, start: Guide) -> Guide:
    """The better of the optima from zero and from far out; `start` if the prior is not narrow.

    `evidence` is that of `rows` under the Student-t prior, and `base` the normal with its scales.
    """
    evidence, base, rows = lax.stop_gradient((evidence, base, rows))
    factors, tol = _widening(base, rows), jnp.asarray(_TOL)

    def search() -> Guide:
        root = factors * base.root if base.is_diagonal else factors[:, None] * base.root
        wide = dataclasses.replace(base, root=root)
        mode = variational.climb(evidence_of(wide, rows), None, tol, _MAX_STEPS, at_mean=True)
        far = variational.guide_of(mode[0].guide.belief(wide), base)

        def climb(start: Guide) -> tuple[Guide, Array]:
            point = variational.climb(evidence, None, tol, _MAX_STEPS, at_mean=False, start=start)
            return point[0].guide, point[0].value

        starts = jax.tree.map(lambda *both: jnp.stack(both), variational.cautious(evidence), far)
        guides, values = lax.map(climb, starts)
        near, far = (jax.tree.map(lambda leaf, i=i: leaf[i], guides) for i in range(2))
        return select(values[1] > values[0], far, near)

    return replace_where((factors > _NARROWER).any(), search, start)


def _widening(base: Belief, rows: Rows) -> Array:
    """How many times each weight's prior scale must grow to be wide."""
    x, shares = rows.x, rows.weight / rows.weight.sum()
    if base.fit_intercept:
        x = less(x, column_means(x, rows.weight))
    variances = transposed_times(x, shares, intercept=False, squared=True)
    score_sds = _priors.feature_scales(base) * jnp.sqrt(variances)
    return belief.per_weight(base, jnp.where(score_sds > 0, jnp.maximum(_WIDE / score_sds, 1), 1))
