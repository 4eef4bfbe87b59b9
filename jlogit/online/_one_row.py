"""One settled row of the logit filter in NumPy, which is done before a jitted call has begun.

It is the step of `_settled` for a single row, and gives the same result to within rounding.
"""

import math
from typing import cast

import numpy as np

from jlogit import likelihoods, links
from jlogit._core.arrays import accumulate
from jlogit._core.backend import HostArray
from jlogit._gaussian import Belief
from jlogit._quadrature import line

_NODES, _MASSES = line.HERMITE[0], line.HERMITE[1] / line.HERMITE[1].sum()
# The odds at any node stay far from overflow.
_LARGEST_SCORE = 50.0
# Beyond this many weights, the compiled step is the faster one.
_MOST_WEIGHTS = 128
_SIGNS = {1: 1.0, 0: -1.0, -1: -1.0}


def suits(belief: Belief, x: np.ndarray, y: float) -> bool:
    likelihood, size = belief.likelihood, len(x) + belief.fit_intercept
    is_logit = type(likelihood) is likelihoods.Bernoulli and likelihood.link is links.logit
    is_small = belief.root.shape == (size, size) and size <= _MOST_WEIGHTS
    return is_logit and is_small and not belief.is_diagonal and y in _SIGNS


def step(
    belief: Belief, compensation: HostArray, x: np.ndarray, y: float
) -> tuple[Belief, HostArray, HostArray] | None:
    """A host belief and its compensation after the row, and its loss; None unless it is settled."""
    loc, root = cast(HostArray, belief.loc), cast(HostArray, belief.root)
    row = np.array(x.tolist() + [1.0] * belief.fit_intercept, loc.dtype)
    loadings, sign = row.dot(root), _SIGNS[int(y)]
    margin, sd = sign * float(row.dot(loc)), math.hypot(*loadings.tolist())
    if not (sd <= 1 and abs(margin) < _LARGEST_SCORE):
        return None
    odds = np.exp(-sd * _NODES - margin)
    p = 1 / (1 + odds)
    # The means of p, q, p q and p q², where p = 1 - q is the label's probability.
    q, weighted = odds * p, _MASSES * p
    mass, rest = float(_MASSES.dot(p)), float(_MASSES.dot(q))
    first, second = float(weighted.dot(q)), float(weighted.dot(q * q))
    slope = first / mass
    curvature = slope * (1 + slope) - 2 * second / mass
    shrink = curvature / (1 + math.sqrt(1 - curvature * sd * sd))

    columns = root.dot(loadings)
    loc, compensation = accumulate((loc, compensation), sign * slope * columns)
    root = root - (shrink * columns)[:, None] * loadings
    loss = -math.log1p(-rest) if rest < mass else -math.log(mass)
    learned = object.__new__(Belief)
    learned.__dict__.update(belief.__dict__, loc=loc, root=root)
    return learned, compensation, loc.dtype.type(loss)
