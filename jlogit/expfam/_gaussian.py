"""The Gaussian families behind LDA, QDA and Gaussian naive Bayes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core.arrays import einsum, matmul, pair_index
from jlogit._core.records import static
from jlogit.expfam import _moments, _normal, _rows
from jlogit.expfam._family import Family, Regularisation, Scorer
from jlogit.expfam._moments import Moments, invert
from jlogit.expfam._normal import GaussianParams
from jlogit.expfam._rows import Assignment

_KINDS = ("shared", "per_class", "diagonal")
_MAX_ENTRIES = 10**9
# A column is singular if the others explain all but this many roundings of its variance.
SINGULAR_ROUNDINGS = 64
# A linear statistic is centred only where rounding would reach this share of a deviation.
_FAR = 2.0**-14
# Float32 computes well with rows that lie within this many deviations of the origin.
_NEAR = 16


class Gaussian(Family):
    """Gaussians of ``z = x - origin``.

    | covariance | classifier | statistic | base measure |
    |---|---|---|---|
    | "shared" | LDA | z | the Gaussian of mean zero |
    | "per_class" | QDA | z, then z_i z_j for i <= j | constant |
    | "diagonal" | naive Bayes | z, then z_i² | constant |

    Attributes:
        covariance: One of the three kinds.
        unbiased: Divide scatter by the weight less one for each mean, not by the weight.
        origin: Zero if None. A fit sets it to a round number near each column's mean, so that
            the statistic keeps its digits. With a shared covariance it stays zero, except in a
            float32 column more than 512 standard deviations from zero.
        root: The Cholesky factor of a shared covariance, which a fit sets. The identity if None.
    """

    covariance: str = static(default="shared")
    unbiased: bool = static(default=False, kw_only=True)
    origin: Float[Array, " columns"] | None = dataclasses.field(default=None, kw_only=True)
    root: Float[Array, "columns columns"] | None = dataclasses.field(default=None, kw_only=True)

    def statistic(self, x: Array) -> Array:
        z = self._centred(jnp.asarray(x))
        if self.covariance == "per_class":
            self._check(z.shape[-1], 1)
            first, second = np.triu_indices(z.shape[-1])
            return jnp.concatenate([z, z[..., first] * z[..., second]], -1)
        return z if self.covariance == "shared" else jnp.concatenate([z, z * z], -1)

    def log_partition(self, natural: Array) -> Array:
        if self.covariance == "per_class":
            return jnp.vectorize(_normal.full_log_partition, signature="(s)->()")(natural)
        if self.covariance == "diagonal":
            linear, square = jnp.split(natural, 2, -1)
            return (-linear * linear / (4 * square) - jnp.log(-2 * square) / 2).sum(-1)
        whitened = natural if self.root is None else matmul(natural, self.root)
        return (whitened * whitened).sum(-1) / 2

    def log_base(self, x: Array) -> Array:
        z = self._centred(jnp.asarray(x, jnp.result_type(x, float)))
        if self.covariance != "shared":
            return jnp.full(z.shape[:-1], -z.shape[-1] * _normal.HALF_LOG_TAU, z.dtype)
        self._check(z.shape[-1], 1)
        root = self._root(GaussianParams(z, None))
        return -(matmul(z, invert(root).T) ** 2).sum(-1) / 2 - _normal.log_volume(root)

    def to_natural(self, mean: Array) -> Array:
        columns = self._columns(len(mean))
        offset, second = mean[:columns], mean[columns:]
        if self.covariance == "per_class":
            second = second[pair_index(columns, diagonal=True)]
            root = jnp.linalg.cholesky(second - jnp.outer(offset, offset))
        else:
            root = jnp.sqrt(second - offset**2) if self.covariance == "diagonal" else None
        return self._natural(GaussianParams(offset, root))

    def sample(self, key: Array, natural: Array) -> Array:
        return self._draw_one(key, natural)

    def _centred(self, x: Array) -> Array:
        return x if self.origin is None else x - self.origin

    def _root(self, params: GaussianParams) -> Array:
        """One member's Cholesky factor, whatever the kind."""
        if params.root is not None:
            return jnp.diag(params.root) if self.covariance == "diagonal" else params.root
        identity = jnp.eye(params.offset.shape[-1], dtype=params.offset.dtype)
        return identity if self.root is None else self.root

    @property
    def _options(self) -> tuple[str, ...]:
        return "shrinkage", "ridge"

    @property
    def _is_maximum_likelihood(self) -> bool:
        return not self.unbiased

    def _support(self, column: int) -> str:
        return "Gaussian takes finite values, without NaN or inf"

    def _flaw(self, column: int, name: int) -> str:
        if self.covariance == "diagonal":
            cause = f"column {name} has no variance within it"
        else:
            whose = "the shared" if self.covariance == "shared" else "its"
            cause = (
                f"{whose} covariance is singular, as column {name} is constant or a combination "
                "of others there"
            )
        return f"{cause}. Drop the column, or raise ridge."

    def _check(self, columns: int, count: int) -> None:
        if self.covariance not in _KINDS:
            kinds = ", ".join(map(repr, _KINDS))
            raise ValueError(f"covariance is {self.covariance!r}; choose one of {kinds}.")
        matrices = {"shared": 1, "per_class": count, "diagonal": 0}[self.covariance]
        if matrices * columns**2 > _MAX_ENTRIES:
            raise ValueError(
                f"the covariances would hold {matrices * columns**2:,} entries, past the limit of "
                f"{_MAX_ENTRIES:,}; use covariance='diagonal' or fewer columns."
            )

    def _size(self, columns: int) -> int:
        products = {"shared": 0, "per_class": columns * (columns + 1) // 2, "diagonal": columns}
        return columns + products.get(self.covariance, 0)

    def _columns(self, size: int) -> int:
        if self.covariance == "per_class":
            return _normal.columns_of(size)
        return size // 2 if self.covariance == "diagonal" else size

    def _width(self, columns: int, count: int) -> int:
        return columns * count

    def _movable(self, columns: int) -> np.ndarray:
        return np.ones(columns, bool)

    def _origin(self, columns: int) -> Any:
        return np.zeros(columns) if self.origin is None else self.origin

    def _moved(self, shift: Array) -> "Gaussian":
        return dataclasses.replace(self, origin=-self._centred(shift))

    def _restored(self, moments: Moments, shift: Array) -> Moments:
        return _moments.shifted(moments, shift)

    def _summarise(self, x: Array, assignment: Assignment) -> Moments:
        return _moments.summarise(self.covariance, x, assignment)

    def _merge(self, a: Moments, weight_a: Array, b: Moments, weight_b: Array) -> Moments:
        return _moments.merge(self.covariance, a, weight_a, b, weight_b)

    def _estimate(self, moments: Moments, weights: Array, options: Regularisation) -> tuple:
        is_shared, eps = self.covariance == "shared", jnp.finfo(weights.dtype).eps
        scatter, mass = moments.scatter, weights - self.unbiased
        if is_shared:
            scatter, mass = scatter[None], mass.sum(keepdims=True)
        mass = jnp.where(mass > 0, mass, jnp.inf)[:, None]
        is_full = self.covariance != "diagonal"
        variances = (jnp.diagonal(scatter, axis1=1, axis2=2) if is_full else scatter) / mass
        kept = 1 - options.shrinkage
        added = options.shrinkage * variances.mean(1, keepdims=True) + options.ridge
        variances = kept * variances + added
        flaws = ~((variances > 0) & (variances < jnp.inf))
        if is_full:
            covariances = kept * scatter / mass[..., None] + jax.vmap(jnp.diag)(added)
            root, unexplained = jax.vmap(_moments.factor)(covariances)
            flaws |= ~flaws.any(1, keepdims=True) & ~(unexplained > SINGULAR_ROUNDINGS * eps)
        else:
            root = jnp.sqrt(variances)

        origin, distance = _moments.round_origin(
            moments, variances, weights, for_float32=options.is_widened
        )
        if is_shared:
            resolution = float(np.finfo(np.float32).eps) if options.is_widened else eps
            origin = jnp.where(distance * resolution > _FAR, origin, 0)
        family = dataclasses.replace(self, origin=origin, root=root[0] if is_shared else None)
        offset = (moments.anchor - origin) + moments.offset
        flaws |= (weights == 0)[:, None]
        return family, GaussianParams(offset, None if is_shared else root), flaws

    def _penalty(self, params: GaussianParams, options: Regularisation) -> tuple[Any, Any]:
        # A ridge acts as noise of that variance on each row, which costs this much on average.
        if self.covariance == "diagonal" and params.root is not None:
            return 0.0, -jnp.sum(options.ridge / params.root**2) / 2
        return 0.0, -jnp.sum(options.ridge * invert(self._root(params)) ** 2) / 2

    def _canonical(self, params: GaussianParams) -> tuple[Array, Array]:
        """The natural parameters, and the log-partition up to a constant."""
        if self.covariance == "diagonal" and params.root is not None:
            whitened = params.offset / params.root
            natural = jnp.concatenate([whitened / params.root, -0.5 / params.root**2])
            return natural, (whitened**2 / 2 + jnp.log(params.root)).sum()
        whitener = invert(self._root(params))
        whitened = matmul(whitener, params.offset)
        natural, partition = matmul(whitened, whitener), (whitened**2).sum() / 2
        if params.root is None:
            return natural, partition
        natural = _normal.pack(natural, matmul(whitener.T, whitener))
        return natural, partition + _normal.log_volume(params.root)

    def _natural(self, params: GaussianParams) -> Array:
        return self._canonical(params)[0]

    def _params(self, natural: Array) -> GaussianParams:
        zero = jnp.zeros(self._columns(len(natural)), natural.dtype)
        if self.covariance == "shared":
            return self._tilt(GaussianParams(zero, None), natural)[0]
        if self.covariance == "diagonal":
            linear, square = jnp.split(natural, 2)
            return GaussianParams(linear / (-2 * square), lax.rsqrt(-2 * square))
        linear, precision = _normal.unpack(natural)
        root = _inverse_root(precision)
        return GaussianParams(matmul(root, matmul(linear, root)), root)

    def _mean(self, params: GaussianParams) -> Array:
        return params.offset if self.origin is None else params.offset + self.origin

    def _mean_statistic(self, params: GaussianParams) -> Array:
        offset, root = params.offset, params.root
        if root is None:
            return offset
        if self.covariance == "diagonal":
            return jnp.concatenate([offset, root**2 + offset**2])
        second = matmul(root, root.T) + jnp.outer(offset, offset)
        return jnp.concatenate([offset, second[np.triu_indices(len(offset))]])

    def _contrast(self, stack: GaussianParams) -> tuple[Array, Array]:
        if self.covariance != "shared":
            natural, partition = jax.vmap(self._canonical)(stack)
            return natural, -partition
        centre = stack.offset.mean(0)
        coef, partition = jax.vmap(self._canonical)(GaussianParams(stack.offset - centre, None))
        return coef, -partition - matmul(coef, centre)

    def _scorer(self, stack: GaussianParams) -> Scorer:
        if stack.root is None:
            score = _normal.shared_scorer(stack.offset, self._root(stack))
        elif self.covariance == "diagonal":
            score = _normal.diagonal_scorer(stack.offset, stack.root)
        else:
            score = _normal.full_scorer(stack.offset, stack.root)
        return lambda x: score(self._centred(x))

    def _linear(self, columns: int) -> np.ndarray:
        return np.arange(columns)

    def _tilt(self, params: GaussianParams, step: Array) -> tuple[GaussianParams, Array]:
        # Working about the mean, in whitened units, spares a difference of two log-partitions.
        mean, root = params.offset, params.root
        if root is None:
            root = self._root(params)
            white_shift = matmul(step, root)
            gain = matmul(step, mean) + (white_shift**2).sum() / 2
            return GaussianParams(mean + matmul(root, white_shift), None), gain
        if self.covariance == "diagonal":
            linear, square = jnp.split(step, 2)
            stretch = lax.rsqrt(1 - 2 * square * root**2)
            white_shift = (linear + 2 * square * mean) * root * stretch
            gain = (linear + square * mean) * mean + white_shift**2 / 2 + jnp.log(stretch)
            return GaussianParams(mean + root * stretch * white_shift, root * stretch), gain.sum()
        linear, precision = _normal.unpack(step)
        identity, at_mean = jnp.eye(len(mean), dtype=mean.dtype), matmul(precision, mean)
        stretch = _inverse_root(identity + matmul(root.T, matmul(precision, root)))
        root = matmul(root, stretch)
        white_shift = matmul(linear - at_mean, root)
        gain = (linear - at_mean / 2) * mean + white_shift**2 / 2 + jnp.log(jnp.diagonal(stretch))
        return GaussianParams(mean + matmul(root, white_shift), root), gain.sum()

    def _is_comparable(self, other: Family) -> bool:
        return isinstance(other, Gaussian)

    def _kl(self, p: GaussianParams, other: Any, q: GaussianParams) -> Array:
        gap = p.offset - q.offset
        gap += jnp.asarray(self._origin(len(gap)) - other._origin(len(gap)), gap.dtype)
        if self.covariance == other.covariance == "diagonal" and q.root is not None:
            gap, ratio = gap / q.root, jnp.asarray(p.root) / q.root
            return ((gap**2 + ratio**2 - 1) / 2 - jnp.log(ratio)).sum()
        whitener = invert(other._root(q))
        gap, ratio = matmul(whitener, gap), matmul(whitener, self._root(p))
        return ((gap**2 + (ratio**2).sum(1) - 1) / 2 - jnp.log(jnp.diagonal(ratio))).sum()

    def _draw(self, key: Array, stack: GaussianParams, labels: Array) -> Array:
        noise = jax.random.normal(key, (len(labels), stack.offset.shape[1]), stack.offset.dtype)
        if stack.root is None:
            noise = _rows.times(noise, self._root(stack))
        elif self.covariance == "diagonal":
            noise *= stack.root[labels]
        else:
            roots = stack.root
            noise = lax.map(
                lambda row: einsum("de,e->d", roots[row[0]], row[1]), (labels, noise), batch_size=64
            )
        return self._mean(GaussianParams(stack.offset[labels] + noise, None))

    def _numpyro(self, distributions: Any, params: GaussianParams) -> Any:
        if self.covariance == "diagonal":
            return distributions.Normal(self._mean(params), params.root).to_event(1)
        return distributions.MultivariateNormal(self._mean(params), scale_tril=self._root(params))


@np.errstate(all="ignore")
def suits_float32(family: Family, stack: Any, reach: np.ndarray | float = 0.0) -> bool:
    """Whether float32 finds these members' log-odds to 1e-4. It can tell only for Gaussians.

    Args:
        reach: The furthest that a row lies from the origin, in each column.
    """
    if not isinstance(family, Gaussian) or stack.offset.shape[1] > _NEAR**2:
        return False
    root = np.asarray(family._root(stack) if stack.root is None else stack.root, float)
    if family.covariance == "diagonal":
        variances, precisions = root**2, root**-2
    else:
        variances, precisions = (root**2).sum(-1), (np.linalg.inv(root) ** 2).sum(-2)
    # A rounding counts in the deviation that its column keeps once the others are known.
    typical = (precisions * (variances + np.square(np.asarray(stack.offset, float)))).sum(-1)
    return bool(np.maximum(typical.max(), (precisions * np.square(reach)).max()) <= _NEAR**2)


def _inverse_root(precision: Array) -> Array:
    """The Cholesky factor of the inverse, from that of the matrix with its order reversed."""
    return invert(jnp.linalg.cholesky(precision[::-1, ::-1])).T[::-1, ::-1]
