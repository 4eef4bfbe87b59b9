"""The filter of a large softmax, at under half the arithmetic of its square-root step.

For a stretch of rows it carries the covariance itself, from which a row's moments take a sum over
the features and no product with the classes. That only finds the rows' sites. They then update the
square root together, so the covariance's rounding ends with the stretch.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import einsum, matmul
from jlogit._data import Rows
from jlogit._gaussian import layout
from jlogit._gaussian.belief import Belief, linear_scores
from jlogit._quadrature import cubature
from jlogit.likelihoods import Categorical
from jlogit.online import _filter, _stream
from jlogit.online._filter import Filtered, Learned

_STRETCH = 512
# This many rows update the covariance in one product.
_GROUP = 4
# Below these sizes, updating the square root for a stretch costs more than the stretch saves.
_LEAST_WEIGHTS, _WEIGHTS_PER_ROW = 150, 4
# The terms of a score's variance may be this large, and a stretch may multiply a precision by this
# much. Float32 then keeps both within about 1e-4. Other stretches take the square-root step.
_LARGEST_VARIANCE, _MOST_GROWTH = 256.0, 1024.0


def suits(belief: Belief, count: int) -> bool:
    is_worthwhile = _LEAST_WEIGHTS <= len(belief.loc) <= _WEIGHTS_PER_ROW * min(count, _STRETCH)
    return is_worthwhile and type(belief.likelihood) is Categorical


def filter_rows(state: Filtered, rows: Rows) -> Learned:
    """What `_filter.step` gives on each row in turn."""
    count = len(rows.y)
    num_stretches = -(-count // _STRETCH)
    return _stream.in_batches(_filter_stretch, state, rows, -(-count // num_stretches))


def _filter_stretch(state: Filtered, rows: Rows) -> Learned:
    belief, likelihood = state.belief, state.belief.likelihood
    table = likelihood.contrasts(layout.by_score(likelihood, belief.root), 1)
    # In these coordinates the features' weights are uncorrelated, on average over the classes, so
    # the terms of a variance do not cancel on raw columns.
    by_feature = table.reshape(len(table), -1)
    axes = cubature.triangular_root(by_feature)
    table = solve_triangular(axes, by_feature, lower=True).reshape(table.shape)
    x = matmul(jnp.pad(rows.x, ((0, 0), (0, int(belief.fit_intercept))), constant_values=1), axes)
    terms = jnp.maximum(rows.weight, 1) * matmul(x**2, (table**2).sum(2).max(1))

    classes = (len(x), *likelihood.score_shape)
    unknown = (jnp.full(shape, jnp.nan, x.dtype) for shape in (classes, (*classes, table.shape[1])))
    found = control.replace_where(
        ((terms <= _LARGEST_VARIANCE) | (rows.weight == 0)).all(),
        lambda: _by_covariance(state, rows, x * (rows.weight[:, None] > 0), table),
        (state, tuple(unknown)),
    )
    is_sound = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(found)))
    return control.replace_where(~is_sound, lambda: _stream.scan(_filter.step, state, rows), found)


def _by_covariance(
    state: Filtered,
    rows: Rows,
    x: Float[Array, "rows features"],
    table: Float[Array, "features contrasts weights"],
) -> Learned:
    """The filter for contrasts that are a centre plus ``x @ table @ u``, with standard ``u``.

    The state is NaN if the rows teach too much.
    """
    belief, likelihood = state.belief, state.belief.likelihood
    assert isinstance(likelihood, Categorical)
    (width, count, _), root = table.shape, table.reshape(-1, table.shape[2])

    def of_scores(by_weight: Array, row: Array) -> Array:
        return (by_weight.reshape(-1, width, count) * row[:, None]).sum(1)

    def learn_row(carry: tuple[Array, Array], given: tuple[Array, ...]) -> tuple[tuple, tuple]:
        # The covariance is that at the group's start, less ``falls.T @ falls``.
        (change, falls), (turn, cross, row, centre, y, weight) = carry, given
        cross = cross - matmul(of_scores(falls, row).T, falls.reshape(-1, len(root)))
        covariance, shift = of_scores(cross, row), of_scores(change, row)[0]
        mean = centre + likelihood.with_reference(shift)
        slope, precision_root, fall_root = (
            part[..., 1:]
            for part in likelihood.natural_site(mean, jnp.pad(covariance, (1, 0)), y, weight)
        )
        carry = change + matmul(slope, cross), falls.at[turn].set(matmul(fall_root, cross))
        return carry, (mean, covariance, slope, precision_root, shift)

    def learn_group(carry: tuple[Array, Array], group: tuple[Array, ...]) -> tuple[tuple, tuple]:
        change, covariance = carry
        crosses = matmul(group[0], covariance.reshape(width, -1)).reshape(-1, count, len(root))
        given = jnp.arange(len(crosses)), crosses, *group
        (change, falls), found = control.scan(learn_row, (change, jnp.zeros_like(crosses)), given)
        falls = falls.reshape(-1, len(root))
        return (change, covariance - matmul(falls.T, falls)), found

    centres = linear_scores(belief, rows.x, belief.loc) + rows.offset
    start = jnp.zeros(len(root), x.dtype), matmul(root, root.T)
    _, (means, covariances, slopes, roots, shifts) = _stream.in_batches(
        learn_group, start, (x, centres, rows.y, rows.weight), _GROUP
    )

    precisions = matmul(roots.mT, roots)
    after = shifts + (covariances * slopes[:, None]).sum(2)
    pull = matmul(x.T, slopes + (precisions * after[:, None]).sum(2))
    precision = einsum("tf,tg,tkl->fkgl", x, x, precisions).reshape(len(root), -1)
    information = matmul(root.T, jnp.column_stack([matmul(precision, root), pull.ravel()]))
    information = jnp.where(jnp.diag(information).max() <= _MOST_GROWTH, information, jnp.nan)
    floor = jnp.finfo(x.dtype).eps ** 2 * jnp.eye(count, dtype=x.dtype)
    scales = likelihood.with_reference(jnp.linalg.cholesky(covariances + floor), 1)
    return _filter.informed(state, information), (means, scales)
