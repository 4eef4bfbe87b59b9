"""The objective and steps of a guide with a full covariance.

Each step works in the coordinates of the current guide, where the matrix to factor tends to the
identity however the columns are scaled.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array

from jlogit._core import control, devices
from jlogit._core.arrays import einsum, matmul, standard_deviation, weighted
from jlogit.bayes import _cubature, _design
from jlogit.bayes._evidence import Change, Evidence, Guide, Point, prior_terms, unit_like
from jlogit.bayes._quadrature import over_rows

_NUMBERS_AT_ONCE = 1 << 21


def cautious_guide(evidence: Evidence) -> Guide:
    """The prior, narrowed until no row's score is wide. From a wide one, steps start tiny."""
    rows = _condensed(evidence)
    scale = lax.rsqrt(1 + (rows**2).sum(tuple(range(rows.ndim - 1))) / 4)
    return Guide(jnp.zeros_like(scale), jnp.diag(scale), jnp.log(scale).sum())


def score_variance(evidence: Evidence, guide: Guide) -> Array:
    """The variance of a softmax contrast under `guide`, averaged over rows and classes."""
    rows = matmul(_condensed(evidence), guide.root)
    return (rows**2).sum() / (rows.shape[1] * evidence.weight.sum())


def _condensed(evidence: Evidence) -> Array:
    """Loadings on ``u`` with the same sums of squares as those of the weighted rows."""
    rows = jnp.sqrt(evidence.weight)[:, None] * _with_ones(evidence)
    if evidence.root is None:
        return rows
    rows = devices.over_shards(partial(jnp.linalg.qr, mode="r"), rows)
    return einsum("ni,ikp->nkp", rows, evidence.root[0])


def _with_ones(evidence: Evidence) -> Array:
    x = evidence.loadings
    missing = 0 if evidence.root is None else evidence.root.shape[1] - x.shape[1]
    return jnp.pad(x, [(0, 0), (0, missing)], constant_values=1)


def _softmax_loadings(evidence: Evidence, root: Array) -> Array:
    loadings = _design.times(evidence.loadings, root.reshape(len(root), -1))
    return loadings.reshape(len(loadings), *root.shape[1:])


def _softmax_row(
    at_mean: bool, num_nodes: int, means: Array, loadings: Array, y: Array
) -> list[Array]:
    """A row's expected log-likelihood, its slope in the contrasts, its bend times `loadings`."""
    if at_mean:
        value, slope, probs = _cubature.terms_at_mean(means, y)
        return [value, slope[1:], matmul(-_cubature.fisher(probs)[1:, 1:], loadings)]
    lower = _cubature.triangular_root(loadings)
    spread = _cubature.with_reference(lower)
    value, slope, by_spread, _ = _cubature.expected_terms(means, spread, y, num_nodes)
    # The mean Hessian would agree only as far as the nodes are exact, and the climb would stall.
    inner = jnp.tril(matmul(lower.T, by_spread[1:]))
    pull = matmul(inner + jnp.tril(inner, -1).T, solve_triangular(lower, loadings, lower=True))
    return [value, slope[1:], solve_triangular(lower.T, pull)]


def _softmax_sums(evidence: Evidence, guide: Guide, at_mean: bool) -> list[Array]:
    return devices.sum_shards(
        lambda rows: _shard_sums(dataclasses.replace(evidence, **rows), guide, at_mean),
        evidence.per_row(),
    )


def _shard_sums(evidence: Evidence, guide: Guide, at_mean: bool) -> list[Array]:
    assert evidence.root is not None
    root = matmul(evidence.root[0], guide.root)
    count, (_, contrasts, size) = len(evidence.y), root.shape

    def sums(block: Evidence) -> list[Array]:
        loadings = _softmax_loadings(block, root)
        row = partial(_softmax_row, at_mean, evidence.num_nodes)
        rows = jax.vmap(row)(block.scores(guide.loc), loadings, block.y)
        values, slopes, pulls = (jax.vmap(weighted)(block.weight, terms) for terms in rows)
        by_weight = einsum("ni,nkp->ikp", _with_ones(block), pulls)
        return [values.sum(), (slopes[..., None] * loadings).sum((0, 1)), by_weight]

    at_once = max(_NUMBERS_AT_ONCE // (contrasts * max(size, evidence.num_nodes)), 64)
    if count <= at_once:
        totals = sums(evidence)
    else:

        def add(totals: list[Array], start: Array) -> tuple[list[Array], None]:
            index = start + jnp.arange(at_once)
            block = evidence.subset(index.clip(max=count - 1), index < count)
            return jax.tree.map(jnp.add, totals, sums(block)), None

        zeros = [jnp.zeros(shape, root.dtype) for shape in ((), (size,), root.shape)]
        totals, _ = control.scan(jax.checkpoint(add), zeros, jnp.arange(0, count, at_once))  # pyright: ignore[reportPrivateImportUsage]
    bend = einsum("ikp,ikq->pq", root, totals[2])
    return [*totals[:2], (bend + bend.T) / 2]


def _binary_rows(
    evidence: Evidence, guide: Guide, orders: int, at_mean: bool
) -> tuple[Array, list[Array]]:
    loadings = matmul(evidence.loadings, guide.root)
    sds = None if at_mean else standard_deviation(loadings)
    terms = evidence.binary_terms(orders, evidence.scores(guide.loc), sds)
    return loadings, [weighted(evidence.weight, term) for term in terms]


def _sums(loadings: Array, slopes: Array, bends: Array) -> tuple[Array, Array]:
    gradient = (slopes[:, None] * loadings).sum(0)
    return gradient, einsum("ni,nj->ij", bends[:, None] * loadings, loadings)


def elbo(evidence: Evidence, guide: Guide) -> Array:
    if evidence.root is None:
        fit = _binary_rows(evidence, guide, 1, False)[1][0].sum()
    else:
        fit = _softmax_sums(evidence, guide, False)[0]
    return fit + prior_terms(evidence.tails, guide, False)[0]


def evaluate(evidence: Evidence, guide: Guide, at_mean: bool, memory: Array | float = 0.0) -> Point:
    """The objective and its derivatives. Only a diagonal guide has a use for `memory`."""
    if evidence.root is None:
        loadings, (values, *terms) = _binary_rows(evidence, guide, 3, at_mean)
        fit, (gradient, bend) = values.sum(), _sums(loadings, *terms)
    else:
        fit, gradient, bend = _softmax_sums(evidence, guide, at_mean)
    value, *factors = prior_terms(evidence.tails, guide, at_mean)
    prior_gradient, prior_bend = _sums(*factors)
    gradient += prior_gradient
    return Point(guide, fit + value, gradient, -bend - prior_bend, gradient)


def natural_step(point: Point, rate: Array | float) -> Change:
    """A natural-gradient step, which at rate 1 is Newton's."""
    identity = unit_like(point.precision)
    lower = lax.linalg.cholesky(identity + rate * (point.precision - identity))
    shift = rate * cho_solve((lower, True), point.gradient)
    return shift, solve_triangular(lower, identity, lower=True).T


def absorb(evidence: Evidence, guide: Guide) -> Guide:
    if evidence.root is None:
        loadings, (_, slopes, bends) = _binary_rows(evidence, guide, 3, False)
        roots = (jnp.sqrt(jnp.where(bends < 0, -bends, 1)) * (bends < 0))[:, None] * loadings
        gradient = (slopes[:, None] * loadings).sum(0)
    else:

        def row(means: Array, loadings: Array, y: Array, weight: Array) -> tuple[Array, Array]:
            spread = _cubature.with_reference(_cubature.triangular_root(loadings))
            _, slope, _, (probs, mass) = _cubature.expected_terms(means, spread, y)
            fisher = _cubature.fisher_root(probs, mass)
            return weight * matmul(slope[1:], loadings), jnp.sqrt(weight) * matmul(fisher, loadings)

        loadings = _softmax_loadings(evidence, matmul(evidence.root[0], guide.root))
        rows = evidence.scores(guide.loc), loadings, evidence.y, evidence.weight
        gradients, roots = over_rows(
            row, *rows, cost=evidence.y.shape[1] ** 2 * _cubature.FIT_NODES
        )
        gradient, roots = gradients.sum(0), roots.reshape(-1, len(guide.loc))
    # The precision can be very ill-conditioned here, so factor it without forming it.
    upper = jnp.linalg.qr(jnp.concatenate([guide.root, roots]), mode="r")
    upper *= jnp.sign(jnp.diag(upper))[:, None]
    shift = cho_solve((upper, False), gradient - matmul(guide.loc, guide.root))
    return guide.moved(shift, solve_triangular(upper, unit_like(upper)))
