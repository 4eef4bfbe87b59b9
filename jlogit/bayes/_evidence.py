"""Data and a Gaussian guess at the posterior, in coordinates ``u`` that whiten the prior."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special, stats
from jaxtyping import Array, Float

from jlogit import _log_probs
from jlogit._core.arrays import matmul, standard_deviation
from jlogit._core.control import select
from jlogit._core.derivatives import derivative
from jlogit._core.records import record, static
from jlogit._matrix import take_rows
from jlogit.bayes import _belief, _cubature, _design, _quadrature
from jlogit.bayes._belief import Belief
from jlogit.bayes._priors import ShrinkagePrior, num_coefficients
from jlogit.links import Link

# A shift of a guide's mean and a triangular change of its root, in its own coordinates.
Change = tuple[Array, Array]


@record
class Tails:
    """A prior under which the first entries of ``basis @ u`` are standard Student-t, or Laplace.

    Attributes:
        basis: An orthogonal matrix, or None for the identity.
        df: The degrees of freedom; None for Laplace.
        count: How many they are. The rest, the intercepts, stay normal.
    """

    basis: Float[Array, "weights weights"] | None
    df: Float[Array, ""] | None
    count: int = static()


@record
class Evidence:
    """Rows whose scores are `centres` plus a linear function of ``u``.

    Attributes:
        loadings: If `root` is None, that function's matrix. Otherwise the rows of x.
        root: What ``u`` adds to the weights: their standard deviations if `is_diagonal`, else
            ``(features + intercept, classes - 1, weights)`` for softmax contrasts. A first axis
            of length one lets it be sliced along with the rows.
        tails: None if the prior is Gaussian.
        num_nodes: On how many a full covariance integrates a softmax row.
    """

    centres: Float[Array, " rows *classes"]
    loadings: Float[Array, "rows columns"]
    y: Float[Array, " rows *classes"]
    weight: Float[Array, " rows"]
    link: Link = static()
    root: Array | None = None
    tails: Tails | None = None
    is_diagonal: bool = static(False)
    num_nodes: int = static(_cubature.FIT_NODES)

    def per_row(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("centres", "loadings", "y", "weight")}

    def subset(self, index: Array, weight: Array, shards: int = 1) -> "Evidence":
        """The rows at `index` in each shard, with their weights multiplied by `weight`."""
        rows = {name: take_rows(v, index, shards, 0) for name, v in self.per_row().items()}
        return dataclasses.replace(self, **rows | {"weight": rows["weight"] * weight})

    def scores(self, u: Array) -> Array:
        if self.root is None:
            return self.centres + _design.times(self.loadings, u)
        root = self.root[0]
        if self.is_diagonal:
            return self.centres + _design.times(self.loadings, root * u.reshape(root.shape))
        contrasts = _design.times(self.loadings, matmul(root, u))
        return self.centres + _cubature.with_reference(contrasts, axis=1)

    def binary_terms(self, orders: int, means: Array, sds: Array | None) -> list[Array]:
        """Each row's mean log-likelihood and its derivatives; without `sds`, those at the means."""
        # Nothing holds back the score of a row of weight zero, so its terms could overflow.
        means, sds = jax.tree.map(lambda v: jnp.where(self.weight > 0, v, 0), (means, sds))
        if sds is None:
            return [_log_probs.bernoulli(self.link, k, means, self.y) for k in range(orders)]
        expected = partial(_quadrature.expected_log_likelihood, self.link, orders)
        return _quadrature.over_rows(expected, means, sds, self.y)


@record
class Guide:
    """``u ~ N(loc, root @ root.T)``, where a vector stands for a diagonal `root`.

    Attributes:
        log_det: That of `root`.
    """

    loc: Float[Array, " weights"]
    root: Float[Array, "weights weights"] | Float[Array, " weights"]
    log_det: Float[Array, ""]

    def moved(self, shift: Array, factor: Array) -> "Guide":
        """This guide changed within its own coordinates; `factor` is triangular."""
        diagonal = factor if factor.ndim == 1 else jnp.diag(factor)
        return Guide(
            self.loc + compose(self.root, shift),
            compose(self.root, factor),
            self.log_det + jnp.log(diagonal).sum(),
        )

    def belief(self, prior: Belief) -> Belief:
        root = axes(prior)
        loc = prior.loc + compose(root, self.loc)
        return dataclasses.replace(prior, loc=loc, root=compose(root, self.root))


@record
class Point:
    """A guide with its objective and natural gradient, which is zero at the optimum.

    Attributes:
        value: The ELBO, or the log-density of the mode up to a constant.
        precision: The precision that the guide should have, in its own coordinates.
        direction: The Newton step of a diagonal guide's mean; otherwise the gradient.
    """

    guide: Guide
    value: Array
    gradient: Array
    precision: Array
    direction: Array

    @property
    def residual(self) -> Array:
        """Roughly the nats that a full step would gain."""
        error = self.precision - unit_like(self.precision)
        return jnp.abs((self.gradient * self.direction).sum()) / 2 + (error**2).sum() / 4


def compose(root: Array, other: Array) -> Array:
    return root * other if root.ndim == 1 else matmul(root, other)


def unit_like(root: Array) -> Array:
    return jnp.ones_like(root) if root.ndim == 1 else jnp.eye(len(root), dtype=root.dtype)


def rotation_of(prior: Belief) -> Float[Array, "weights weights"] | None:
    """What turns ``u`` into the coordinates of ``prior.root``; None if they are the same.

    Data say nothing about a shift of all softmax classes. Those directions get the last axes to
    themselves, or in float32 their width would drown the contrasts of a column of large values.
    """
    if prior.num_classes is None or prior.is_diagonal:
        return None
    root = _belief.by_feature(lax.stop_gradient(prior.root), prior.num_classes)
    contrasts = (root[:, 1:] - root[:, :1]).reshape(-1, len(prior.loc))
    return jnp.linalg.qr(contrasts.T, mode="complete")[0]


def axes(prior: Belief) -> Array:
    """The root of `prior` that defines ``u``."""
    rotation = rotation_of(prior)
    if rotation is None:
        return prior.root
    size, rotated = (
        len(rotation),
        _belief.by_feature(matmul(prior.root, rotation), prior.num_classes),
    )
    # Along the last axes the classes differ only by rounding.
    exact = jnp.where(jnp.arange(size) < size - len(rotated), rotated, rotated[:, :1])
    return (lax.stop_gradient(exact) + (rotated - lax.stop_gradient(rotated))).reshape(size, size)


def evidence_of(prior: Belief, x: Array, y: Array, weight: Array, offset: Array) -> Evidence:
    classes = prior.num_classes
    if not prior.is_diagonal:
        x = _design.dense(x, prior.loc.dtype)
        if classes is None:
            return Evidence(*_belief.whiten(prior, x, offset), y, weight, prior.link)
    centres = _design.times(x, _belief.by_feature(prior.loc, classes)) + offset
    root = _belief.by_feature(axes(prior), classes)
    if not prior.is_diagonal:
        root = root[:, 1:] - root[:, :1]
    return Evidence(centres, x, y, weight, prior.link, root[None], None, prior.is_diagonal)


def with_tails(evidence: Evidence, prior: ShrinkagePrior) -> Evidence:
    """`evidence` under `prior`, in place of the normal prior with the same scales."""
    tails = Tails(rotation_of(prior.base), prior.df, num_coefficients(prior.base))
    return dataclasses.replace(evidence, tails=tails)


def prior_terms(
    tails: Tails | None, guide: Guide, at_mean: bool
) -> tuple[Array, Array, Array, Array]:
    """The prior's part of the objective, and the loadings, slopes and bends of its factors."""
    loc, root = guide.loc, guide.root
    if tails is None:
        # Subtracted entry by entry, or millions of untouched weights would drown the rest.
        spread = 0 if at_mean else (unit_like(root) - root**2).sum() / 2 + guide.log_det
        return spread - (loc**2).sum() / 2, root, -loc, -jnp.ones_like(loc)
    if tails.basis is not None:
        loc, root = matmul(tails.basis, loc), matmul(tails.basis, root)
    sds = root if root.ndim == 1 else standard_deviation(root)
    if tails.df is None:
        slopes, bends = -special.erf(loc / sds / 2**0.5), -2 * stats.norm.pdf(loc / sds) / sds
        values = slopes * loc + bends * sds**2 - jnp.log(2.0)
    else:
        df = tails.df

        def log_density(order: int, u: Array) -> Array:
            return derivative(lambda u: stats.t.logpdf(u, df), order)(u)

        expected = partial(_quadrature.expectations, log_density, 3)
        values, slopes, bends = jax.vmap(expected)(loc, sds)
    normal = stats.norm.logpdf(loc) - sds**2 / 2, -loc, -jnp.ones_like(loc)
    values, slopes, bends = select(
        jnp.arange(len(loc)) < tails.count, (values, slopes, bends), normal
    )
    return (values + jnp.log(2 * jnp.pi * jnp.e) / 2).sum() + guide.log_det, root, slopes, bends
