"""Choosing a batch of rows to label, for active learning.

Each row is treated as a noisy measurement of one score, with as much information as its label has
about the weights. The batch is grown greedily, and each choice conditions the other rows' scores,
as in pivoted Cholesky factorisation. Their covariance is estimated from draws of the weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import _data
from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, is_traced, matmul, root_of
from jlogit._core.backend import on_host, xp
from jlogit._data import Rows
from jlogit._gaussian import belief
from jlogit._matrix import MatrixLike, times
from jlogit.bayes import _predict, _rows
from jlogit.bayes._summaries import Posterior, kind_of

# With this many draws, independent rows seem to share 0.2% of their variance.
_NUM_DRAWS = 512
# A row repeats another if their scores differ by less than this share of its variance.
_REPEAT = 1e-3


def select_batch(
    key: Array, posterior: Posterior, x: MatrixLike, count: int, *, offset: ArrayLike | None = None
) -> Int[Array, " count"]:
    """The indices of `count` rows whose labels would together teach the most, the best first.

    The first has the greatest `uncertainty` ``.ignorance``. Each later one has the most left once
    the labels before it are allowed for, so rows that would teach the same thing are not all
    chosen. A duplicate of a chosen row comes only after every distinct row. For softmax, what rows
    share is judged by the contest of each one's two likeliest classes.

    Args:
        key: For the 512 draws of the weights that show what rows share.
        posterior: A `Belief`, or `Draws`, whose rows are taken to be of new groups.
        x: The candidates: ``(rows, features)``, dense or sparse. Under a trace, one that holds a
            NaN comes last.
        count: Static.
        offset: Added to each row's scores.

    Examples:
        >>> from jlogit import bayes
        >>> x = [[3.0, 0.0], [3.0, 0.0], [0.0, 2.0]]
        >>> select_batch(jax.random.key(0), bayes.normal_prior(2), x, 2).tolist()
        [0, 2]
    """
    checks.key(key)
    count, shape = checks.count("count", count), _data.matrix(x, converts=False).shape
    if count > shape[0]:
        raise ValueError(f"count is {count}, but x has only {shape[0]} rows.")
    ignorance = _predict.uncertainty(posterior, x, offset=offset).ignorance
    with belief.precision_scope(posterior, key, x, offset):
        dtype, likelihood = kind_of(posterior)
        rows = _data.read(
            likelihood,
            _data.matrix(x, converts=False),
            None,
            None,
            offset,
            has_labels=False,
            converts=False,
        )
        size = _rows.rounded_count(likelihood, rows, key, posterior)
        rows = _rows.on_device(rows, jax.dtypes.canonicalize_dtype(dtype), size)
        scores = _drawn_scores(key, posterior, rows)
    if is_traced(scores, ignorance):
        return _compiled_greedy(scores[: shape[0]], ignorance, count)
    with on_host():
        chosen = _greedy(xp.asarray(scores, float)[: shape[0]], xp.asarray(ignorance, float), count)
    return jax.device_put(chosen)


@control.jit
def _drawn_scores(key: Array, posterior: Posterior, rows: Rows) -> Float[Array, "rows draws"]:
    def scores(model: Any) -> Array:
        offset = 0 if rows.offset is None else rows.offset
        shift = model.intercept if model.thresholds is None else -model.thresholds.mean()
        return times(rows.x, model.coef) + shift + offset

    weights: Array | None = None
    if kind_of(posterior)[1].coef_shape:
        central = scores(posterior.mean)
        # Ordered by class, so that rows on either side of one boundary are alike.
        pair = jnp.sort(jax.lax.top_k(central, 2)[1], 1)
        weights = jax.nn.one_hot(pair[:, 0], central.shape[1], dtype=central.dtype)
        weights = weights - jax.nn.one_hot(pair[:, 1], central.shape[1], dtype=central.dtype)

    def draw(key: Array) -> Array:
        drawn = scores(_predict.sample(key, posterior))
        return drawn if weights is None else (weights * drawn).sum(1)

    return control.map_over(draw, jax.random.split(key, _NUM_DRAWS), batch_size=8).T


def _greedy(scores: Array, ignorance: Array, count: int) -> Array:
    is_bad = ~xp.isfinite(scores.sum(1) + ignorance)
    scores, ignorance = xp.where(is_bad[:, None], 0, scores), xp.where(is_bad, 0, ignorance)
    deviations = scores - scores.mean(1, keepdims=True)
    squares = (deviations**2).sum(1)
    # A measurement with loadings `a` and unit noise has the information log(1 + a @ a) / 2.
    loadings = (
        deviations * root_of(xp.expm1(2 * ignorance) / xp.where(squares > 0, squares, 1))[:, None]
    )

    def choose(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        # A row's turn is how often it has been repeated, and comes before its gain.
        loadings, turns = state
        gains = (loadings**2).sum(1)
        best = xp.where(turns == turns.min(), gains, -1).argmax()
        root = xp.sqrt(1 + gains[best])
        shared = matmul(loadings, loadings[best]) / (root * (1 + root))
        is_repeat = ((scores - scores[best]) ** 2).sum(1) <= _REPEAT * squares[best]
        turns = xp.where(xp.arange(len(turns)) == best, 4 * count, turns + is_repeat)
        return (loadings - shared[:, None] * loadings[best], turns), best.astype(np.int32)

    return control.scan(choose, (loadings, xp.where(is_bad, 2 * count, 0)), length=count)[1]


_compiled_greedy = control.jit(_greedy, static_argnames="count")
