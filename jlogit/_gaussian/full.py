"""The objective and steps of a guide with a full covariance.

Each step works in the coordinates of the current guide, where the matrix to factor tends to the
identity however the columns are scaled.
"""

import dataclasses
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core import backend, control, devices
from jlogit._core.arrays import einsum, matmul, root_of, standard_deviation, weighted
from jlogit._core.backend import is_host, rsqrt, xp
from jlogit._gaussian.evidence import Change, Evidence, Guide, Point, prior_terms, unit_like
from jlogit._matrix import map_rows, over_blocks, times
from jlogit._matrix.blocks import Once
from jlogit._quadrature import cubature
from jlogit._solvers import packing

_NUMBERS_AT_ONCE, _ON_AN_ACCELERATOR = 1 << 21, 1 << 24
# NumPy takes this many rows times weights at a time, which stay in cache.
_IN_CACHE = 1 << 14


def cautious_guide(evidence: Evidence) -> Guide:
    """The prior, narrowed until no row's score is wide. From a wide one, steps start tiny."""
    rows = condensed(evidence)
    scale = rsqrt(1 + (rows**2).sum(tuple(range(rows.ndim - 1))) / 4)
    return Guide(
        xp.zeros_like(scale), scale * packing.identity(len(scale), scale.dtype), xp.log(scale).sum()
    )


def score_variance(evidence: Evidence, guide: Guide) -> Array:
    """The variance of a softmax contrast under `guide`, averaged over rows and classes."""
    rows = matmul(condensed(evidence), guide.root)
    return (rows**2).sum() / (rows.shape[1] * evidence.weight.sum())


def condensed(evidence: Evidence) -> Array:
    """Loadings on ``u`` with the same sums of squares as those of the weighted rows."""
    rows = xp.sqrt(evidence.weight)[:, None] * _with_ones(evidence)
    if evidence.root is None:
        return rows
    rows = devices.over_shards(partial(xp.linalg.qr, mode="r"), rows)
    return einsum("ni,ikp->nkp", rows, evidence.root)


def _with_ones(evidence: Evidence) -> Array:
    x = evidence.loadings
    missing = 0 if evidence.root is None else len(evidence.root) - x.shape[1]
    return xp.pad(x, [(0, 0), (0, missing)], constant_values=1)


def _contrast_loadings(x: Array, root: Array) -> Float[Array, "rows contrasts weights"]:
    return times(x, root.reshape(len(root), -1)).reshape(len(x), *root.shape[1:])


def _row_terms(
    evidence: Evidence, at_mean: bool, mean: Array, loadings: Array, y: Array
) -> list[Array]:
    """A row's log-likelihood, its gradient in the contrasts, and its Hessian times `loadings`."""
    likelihood, contrasts = evidence.several, slice(-len(loadings), None)
    if at_mean:
        # The new axis lines the curvature up with the columns of the loadings.
        value, gradient, curvature = likelihood.latent_terms(mean[:, None], y[None])
        product = likelihood.hessian_product(curvature, likelihood.with_reference(loadings))
        return [value[0], gradient[contrasts, 0], -product[contrasts]]
    lower = cubature.triangular_root(loadings)
    scale = likelihood.with_reference(lower)
    value, gradient, by_scale = likelihood.expected(mean, scale, y, evidence.num_nodes)
    # Price's theorem gives the mean Hessian from the gradient in the scale. One integrated directly
    # would agree only as far as the nodes are exact, and the climb would stall.
    inner = jnp.tril(matmul(lower.T, by_scale[contrasts]))
    half = matmul(inner + jnp.tril(inner, -1).T, solve_triangular(lower, loadings, lower=True))
    return [value, gradient[contrasts], solve_triangular(lower.T, half)]


def _sums_of_several(evidence: Evidence, guide: Guide, at_mean: bool) -> list[Array]:
    """The rows' log-likelihood, gradient and Hessian, for a likelihood of several scores."""
    assert evidence.root is not None
    root = matmul(evidence.root, guide.root)
    (_, contrasts, size), is_cpu = root.shape, is_host() or devices.is_cpu()

    def sums(block: Evidence) -> list[Array]:
        loadings = _contrast_loadings(block.loadings, root)
        rows = control.vmap(partial(_row_terms, evidence, at_mean))(
            block.scores(guide.loc), loadings, block.y
        )
        values, gradients, products = (
            control.vmap(weighted)(block.weight, terms) for terms in rows
        )
        by_weight = einsum("ni,nkp->ikp", _with_ones(block), products)
        return [values.sum(), (gradients[..., None] * loadings).sum((0, 1)), by_weight]

    def visit(rows: dict[str, Array], _: None, once: Once) -> tuple[None, list[Array]]:
        block = dataclasses.replace(evidence, **rows | {"weight": once(rows["weight"])})
        return None, jax.checkpoint(sums)(block)  # pyright: ignore[reportPrivateImportUsage]

    cost = contrasts * (size if at_mean and not is_cpu else max(size, evidence.num_nodes))
    most = max((_NUMBERS_AT_ONCE if is_cpu else _ON_AN_ACCELERATOR) // cost, 64)

    def in_blocks(rows: dict[str, Array]) -> list[Array]:
        if not is_host():
            return over_blocks(visit, rows, None, most)[1]
        count = len(evidence.y) * size // _IN_CACHE + 1
        blocks = zip(*(xp.array_split(values, count) for values in rows.values()), strict=True)
        parts = (
            sums(dataclasses.replace(evidence, **dict(zip(rows, b, strict=True)))) for b in blocks
        )
        return reduce(partial(jax.tree.map, xp.add), parts)

    value, gradient, by_weight = devices.sum_shards(in_blocks, evidence.per_row())
    hessian = einsum("ikp,ikq->pq", root, by_weight)
    return [value, gradient, (hessian + hessian.T) / 2]


def _rows_of_one(
    evidence: Evidence, guide: Guide, orders: int, at_mean: bool
) -> tuple[Array, list[Array]]:
    loadings = matmul(evidence.loadings, guide.root)
    sds = None if at_mean else standard_deviation(loadings)
    terms = evidence.one_score_terms(orders, evidence.scores(guide.loc), sds)
    return loadings, [weighted(evidence.weight, term) for term in terms]


def _sums(loadings: Array, gradients: Array, hessians: Array) -> tuple[Array, Array]:
    gradient = (gradients[:, None] * loadings).sum(0)
    return gradient, einsum("ni,nj->ij", hessians[:, None] * loadings, loadings)


def elbo(evidence: Evidence, guide: Guide) -> Array:
    if evidence.root is None:
        fit = _rows_of_one(evidence, guide, 1, False)[1][0].sum()
    else:
        fit = _sums_of_several(evidence, guide, False)[0]
    return fit + prior_terms(evidence.tails, guide, False)[0]


def evaluate(evidence: Evidence, guide: Guide, at_mean: bool, memory: Array | float = 0.0) -> Point:
    """The objective and its derivatives. Only a diagonal guide has a use for `memory`."""

    def add(totals: list[Array], block: Evidence) -> list[Array]:
        if block.root is None:
            loadings, (values, *terms) = _rows_of_one(block, guide, 3, at_mean)
            sums = [values.sum(), *_sums(loadings, *terms)]
        else:
            sums = _sums_of_several(block, guide, at_mean)
        return [total + part for total, part in zip(totals, sums, strict=True)]

    value, *factors = prior_terms(evidence.tails, guide, at_mean)
    value, gradient, hessian = evidence.fold(add, [value, *_sums(*factors)])
    return Point(guide, value, gradient, -hessian, gradient)


def natural_step(point: Point, rate: Array | float) -> Change:
    """A natural-gradient step, which at rate 1 is Newton's."""
    identity = unit_like(point.precision)
    lower = backend.cholesky(identity + rate * (point.precision - identity))
    inverse = backend.solve_lower(lower, identity)
    return rate * matmul(matmul(inverse, point.gradient), inverse), inverse.T


def absorb(evidence: Evidence, guide: Guide) -> Guide:
    """The prior times a Gaussian stand-in for the likelihood that is accurate around `guide`."""

    def add(totals: tuple[Array, Array], block: Evidence) -> tuple[Array, Array]:
        gradient, roots = _sites(block, guide)
        # The precision can be very ill-conditioned here, so factor it without forming it.
        return totals[0] + gradient, jnp.linalg.qr(jnp.concatenate([totals[1], roots]), mode="r")

    gradient, upper = evidence.fold(add, (-matmul(guide.loc, guide.root), guide.root))
    upper *= jnp.sign(packing.diagonal(upper))[:, None]
    inverse = solve_triangular(upper, unit_like(upper))
    return guide.moved(matmul(inverse, matmul(gradient, inverse)), inverse)


def _sites(evidence: Evidence, guide: Guide) -> tuple[Array, Array]:
    """The rows' gradient and a tall root of their information, in the coordinates of `guide`."""
    if evidence.root is None:
        loadings, (_, gradients, hessians) = _rows_of_one(evidence, guide, 3, False)
        gradient, roots = (
            (gradients[:, None] * loadings).sum(0),
            root_of(-hessians)[:, None] * loadings,
        )
    else:
        likelihood = evidence.several

        def row(mean: Array, loadings: Array, y: Array, weight: Array) -> tuple[Array, Array]:
            scale = likelihood.with_reference(cubature.triangular_root(loadings))
            gradient = likelihood.expected(mean, scale, y)[1][-len(loadings) :]
            root = likelihood.information_root(mean, scale, y)
            return (
                weighted(weight, matmul(gradient, loadings)),
                weighted(jnp.sqrt(weight), matmul(root, loadings)),
            )

        loadings = _contrast_loadings(evidence.loadings, matmul(evidence.root, guide.root))
        rows = evidence.scores(guide.loc), loadings, evidence.y, evidence.weight
        cost = evidence.centres.shape[1] ** 2 * cubature.FIT_NODES
        gradients, roots = map_rows(row, *rows, cost=cost)
        gradient, roots = gradients.sum(0), roots.reshape(-1, len(guide.loc))
    return gradient, roots
