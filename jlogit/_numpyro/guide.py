"""The Gaussian that SVI fits to one batch, and its natural-gradient step.

The latents are one vector. Its first entries, the dense ones, have a full covariance. Each of the
rest depends linearly on those and is otherwise independent, which is the exact form of a Gaussian
posterior with a local latent for each row:

    dense = loc + root @ e
    rest  = loc + coupling @ e + scale * f,        e and f standard normal.

A step is written in the guide's own whitened coordinates, where its Fisher information is the
identity. So the gradient of a step is the natural gradient, and its size does not depend on the
units of the data. See Khan and Lin, "Conjugate-computation variational inference" (2017).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jlogit._core.arrays import matmul

# The parts of a step have the names and shapes of the guide's fields.
Step = dict[str, Array]

# The Fisher information of a log standard deviation is 2.
_ROOT_TWO = math.sqrt(2)
# One step keeps the precision in each direction between these multiples of what it was. The lower
# keeps it positive, and the upper keeps the noise of a steep direction out of the others.
_LEAST_PRECISION, _MOST_PRECISION = 0.5, 30.0


class Guide(NamedTuple):
    """`root` is lower triangular with a positive diagonal, so that guides can be averaged."""

    loc: Float[Array, " latents"]
    root: Float[Array, "dense dense"]
    coupling: Float[Array, "rest dense"]
    scale: Float[Array, " rest"]

    def _split(self, values: Array) -> list[Array]:
        return jnp.split(values, [len(self.root)], axis=-1)

    def _spread(self, noise: Array) -> Array:
        dense, rest = self._split(noise)
        rest = matmul(dense, self.coupling.T) + self.scale * rest
        return jnp.concatenate([matmul(dense, self.root.T), rest], -1)

    def at(self, noise: Array) -> Array:
        """The latents that standard normal `noise` stands for."""
        return self.loc + self._spread(noise)

    def draw(self, noise: Float[Array, "particles latents"], step: Step) -> tuple[Array, Array]:
        """Latents after `step`, to first order, and their log-density before it.

        Holding the density fixed gives the "sticking the landing" gradient of Roeder, Wu and
        Duvenaud (2017), whose noise vanishes where the posterior is Gaussian.
        """
        symmetric = (step["root"] + step["root"].T) / (2 * _ROOT_TWO)
        change = Guide(step["loc"], symmetric, step["coupling"], step["scale"] / _ROOT_TWO)
        noise = noise + change.loc + change._spread(noise)
        log_volume = jnp.log(jnp.diag(self.root)).sum() + jnp.log(self.scale).sum()
        log_density = -((noise**2).sum(-1) + len(self.loc) * math.log(2 * math.pi)) / 2 - log_volume
        return self.at(noise), log_density

    def moved(self, step: Step, rate: Array) -> "Guide":
        """The guide after `rate` times `step`, which is linear in the natural parameters.

        For minus the gradient, at rate 1, that is Newton's step.
        """
        changes, axes = jnp.linalg.eigh(-_ROOT_TWO * step["root"])
        rest = -_ROOT_TWO * step["scale"]
        largest = jnp.abs(jnp.concatenate([changes, rest])).max()
        rate = rate * jnp.minimum(1, _MOST_PRECISION / largest)
        precisions = jnp.maximum(1 + rate * changes, _LEAST_PRECISION)
        rest = jnp.maximum(1 + rate * rest, _LEAST_PRECISION)
        covariance = matmul(axes / precisions, axes.T)
        coupling = rate * step["coupling"] / rest[:, None]
        dense_shift, rest_shift = self._split(rate * step["loc"])
        dense_shift = matmul(covariance, dense_shift)
        shift = jnp.concatenate([dense_shift, rest_shift / rest + matmul(coupling, dense_shift)])
        lower = jnp.linalg.cholesky(covariance)
        return Guide(
            self.at(shift),
            matmul(self.root, lower),
            matmul(self.coupling + self.scale[:, None] * coupling, lower),
            self.scale / jnp.sqrt(rest),
        )

    def narrowed(self, factor: float) -> "Guide":
        return Guide(self.loc, factor * self.root, factor * self.coupling, factor * self.scale)

    def grain(self, size: int) -> Array:
        """The coarsest rounding among the first `size` means, in standard deviations."""
        loc, root = self.marginal(size)
        sds = root if root.ndim == 1 else jnp.diag(root)
        return jnp.finfo(loc.dtype).eps * jnp.abs(loc / sds).max()

    def marginal(self, size: int) -> tuple[Array, Array]:
        """The mean and root of the first `size` latents, which are all dense or all independent."""
        return self.loc[:size], self.root if len(self.root) else self.scale[:size]


def starting_at(loc: Array, root: Array, rest_scale: Array, *, is_dense: bool) -> Guide:
    """A guide whose first latents have `root`, a matrix or standard deviations."""
    if not is_dense:
        root, rest_scale = jnp.zeros((0, 0), loc.dtype), jnp.concatenate([root, rest_scale])
    root = jnp.diag(root) if root.ndim == 1 else root
    return Guide(loc, root, jnp.zeros((len(rest_scale), len(root)), loc.dtype), rest_scale)


def whitened(root: Array, values: Array) -> Array:
    """`values`, whose first axis is the latents, in the units of a triangular or diagonal root."""
    return values / root if root.ndim == 1 else solve_triangular(root, values, lower=True)


def mean_field(root: Array) -> Array:
    """The standard deviations of the independent Gaussian that variational inference would pick."""
    if root.ndim == 1:
        return root
    sds = jnp.diag(root)
    return sds / jnp.linalg.norm(whitened(root, jnp.diag(sds)), axis=0)
