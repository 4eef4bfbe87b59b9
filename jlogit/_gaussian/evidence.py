"""Data and a Gaussian guess at the posterior, in coordinates ``u`` that whiten the prior."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.scipy import special, stats
from jaxtyping import Array, Float

from jlogit._core.arrays import matmul, standard_deviation
from jlogit._core.backend import stop_gradient, xp
from jlogit._core.control import fori_loop, select
from jlogit._core.derivatives import derivative
from jlogit._core.records import record, static
from jlogit._data import Rows
from jlogit._gaussian import layout, low_rank
from jlogit._gaussian.belief import Belief, is_full, whiten
from jlogit._matrix import as_dense, map_rows, take_rows, times
from jlogit._quadrature import cubature, line
from jlogit._solvers import packing
from jlogit.likelihoods import Likelihood, OneScore, SeveralScores

T = TypeVar("T")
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
    """Rows whose latent scores are `centres` plus a linear function of ``u``.

    Attributes:
        loadings: That function's matrix, for a full covariance and one score. Otherwise the rows
            of x, and there is a `root`.
        root: What ``u`` adds to the weights: their standard deviations if `is_diagonal`, else
            ``(features + intercept, contrasts, weights)``.
        tails: None if the prior is Gaussian.
        factor: For a low-rank prior, under which ``u`` has the precision ``I + factor @ factor.T``.
        num_nodes: On how many a full covariance integrates a row of several scores.
        num_blocks: If given, only this many first blocks of `block_size` rows have any weight.
    """

    centres: Float[Array, " rows *scores"]
    loadings: Float[Array, "rows columns"]
    y: Array
    weight: Float[Array, " rows"]
    likelihood: Likelihood = static()
    root: Array | None = None
    tails: Tails | None = None
    is_diagonal: bool = static(False)
    num_nodes: int = static(cubature.FIT_NODES)
    num_blocks: Array | None = None
    block_size: int = static(0)
    factor: low_rank.Factor | None = None

    @property
    def several(self) -> SeveralScores:
        assert isinstance(self.likelihood, SeveralScores)
        return self.likelihood

    def per_row(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("centres", "loadings", "y", "weight")}

    def subset(self, index: Array, weight: Array, shards: int = 1) -> "Evidence":
        """The rows at `index` in each shard, with their weights multiplied by `weight`."""
        rows = {name: take_rows(v, index, shards, 0) for name, v in self.per_row().items()}
        return dataclasses.replace(self, **rows | {"weight": rows["weight"] * weight})

    def first(self, count: Array, block_size: int) -> "Evidence":
        """The first `count` rows. `fold` visits whole blocks of them, which must all fit."""
        weight = jnp.where(jnp.arange(len(self.y)) < count, self.weight, 0)
        num_blocks = None if block_size >= len(self.y) else jnp.maximum(-(-count // block_size), 1)
        return dataclasses.replace(
            self, weight=weight, num_blocks=num_blocks, block_size=block_size
        )

    def fold(self, function: Callable[[T, "Evidence"], T], start: T) -> T:
        """Fold over the blocks, so that one program serves few rows and many at their own cost."""
        if self.num_blocks is None:
            return function(start, self)
        size = self.block_size

        def visit(index: Array, carry: T) -> T:
            take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
            rows = {name: take(v, index * size, size) for name, v in self.per_row().items()}
            return function(carry, dataclasses.replace(self, **rows, num_blocks=None))

        return fori_loop(jnp.int32(0), self.num_blocks, visit, start)

    def scores(self, u: Array) -> Array:
        if self.root is None:
            return self.centres + times(self.loadings, u)
        if self.is_diagonal:
            weights = layout.by_score(self.likelihood, self.root * u)
            return self.centres + times(self.loadings, weights)
        contrasts = times(self.loadings, matmul(self.root, u))
        return self.centres + self.likelihood.with_reference(contrasts, axis=1)

    def one_score_terms(self, orders: int, means: Array, sds: Array | None) -> list[Array]:
        """Each row's mean log-likelihood and its derivatives; without `sds`, those at the means."""
        assert isinstance(self.likelihood, OneScore)
        # Nothing holds back the score of a row of weight zero, so its terms could overflow.
        means, sds = jax.tree.map(lambda v: xp.where(self.weight > 0, v, 0), (means, sds))
        if sds is None:
            return [self.likelihood.derivative(k, means, self.y) for k in range(orders)]
        expected = partial(self.likelihood.expected, orders)
        return map_rows(expected, means, sds, self.y, cost=line.NODES)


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
        diagonal = factor if factor.ndim == 1 else packing.diagonal(factor)
        return Guide(
            self.loc + compose(self.root, shift),
            compose(self.root, factor),
            self.log_det + xp.log(diagonal).sum(),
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
        return xp.abs((self.gradient * self.direction).sum()) / 2 + (error**2).sum() / 4


def compose(root: Array, other: Array) -> Array:
    return root * other if root.ndim == 1 else matmul(root, other)


def unit_like(root: Array) -> Array:
    return xp.ones_like(root) if root.ndim == 1 else packing.identity(len(root), root.dtype)


def rotation_of(prior: Belief) -> Float[Array, "weights weights"] | None:
    """What turns ``u`` into the coordinates of ``prior.root``; None if they are the same.

    Data say nothing about a shift of all softmax classes. Those directions get the last axes to
    themselves, or in float32 their width would drown the contrasts of a column of large values.
    """
    if not prior.likelihood.ignores_shift or not is_full(prior):
        return None
    root = layout.by_score(prior.likelihood, stop_gradient(prior.root))
    contrasts = prior.likelihood.contrasts(root, 1).reshape(-1, len(prior.loc))
    return xp.linalg.qr(contrasts.T, mode="complete")[0]


def axes(prior: Belief) -> Array:
    """The root of `prior` that defines ``u``."""
    rotation = rotation_of(prior)
    if rotation is None:
        return prior.root
    size, rotated = len(rotation), layout.by_score(prior.likelihood, matmul(prior.root, rotation))
    # Along the last axes the classes differ only by rounding.
    exact = xp.where(xp.arange(size) < size - len(rotated), rotated, rotated[:, :1])
    return (stop_gradient(exact) + (rotated - stop_gradient(rotated))).reshape(size, size)


def evidence_of(prior: Belief, rows: Rows) -> Evidence:
    """Cleaned rows, in the coordinates where `prior` is standard normal."""
    likelihood, labels = prior.likelihood, (rows.y, rows.weight)
    x = as_dense(rows.x, prior.loc.dtype) if is_full(prior) else rows.x
    if is_full(prior) and not likelihood.score_shape:
        return Evidence(*whiten(prior, x, rows.offset), *labels, likelihood)
    centres = times(x, layout.by_score(likelihood, prior.loc)) + likelihood.lift(rows.offset, 1)
    if is_full(prior):
        root = likelihood.contrasts(layout.by_score(likelihood, axes(prior)), 1)
        return Evidence(centres, x, *labels, likelihood, root)
    factor = None if prior.basis is None else low_rank.factor_of(prior.basis)
    return Evidence(centres, x, *labels, likelihood, prior.root, is_diagonal=True, factor=factor)


def prior_terms(
    tails: Tails | None, guide: Guide, at_mean: bool
) -> tuple[Array, Array, Array, Array]:
    """The prior's part of the objective, and its factors' loadings and first two derivatives."""
    loc, root = guide.loc, guide.root
    if tails is None:
        # Subtracted entry by entry, or millions of untouched weights would drown the rest.
        width = 0 if at_mean else (unit_like(root) - root**2).sum() / 2 + guide.log_det
        return width - (loc**2).sum() / 2, root, -loc, -xp.ones_like(loc)
    if tails.basis is not None:
        loc, root = matmul(tails.basis, loc), matmul(tails.basis, root)
    sds = root if root.ndim == 1 else standard_deviation(root)
    if tails.df is None:
        gradients, hessians = -special.erf(loc / sds / 2**0.5), -2 * stats.norm.pdf(loc / sds) / sds
        values = gradients * loc + hessians * sds**2 - jnp.log(2.0)
    else:
        df = tails.df

        def log_density(order: int, u: Array) -> Array:
            return derivative(lambda u: stats.t.logpdf(u, df), order)(u)

        expected = partial(line.expectations, log_density, 3)
        values, gradients, hessians = jax.vmap(expected)(loc, sds)
    normal = stats.norm.logpdf(loc) - sds**2 / 2, -loc, -jnp.ones_like(loc)
    values, gradients, hessians = select(
        jnp.arange(len(loc)) < tails.count, (values, gradients, hessians), normal
    )
    return (
        (values + jnp.log(2 * jnp.pi * jnp.e) / 2).sum() + guide.log_det,
        root,
        gradients,
        hessians,
    )
