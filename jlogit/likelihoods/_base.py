"""What an engine may ask of a likelihood.

A row has one score or several. Several come first in every array here, so that sums over them run
along whole rows of memory. The methods on normal scores take one row, whose scores are
``mean + scale @ e`` for a standard normal ``e``; `scale` is a lower triangular matrix, or the
standard deviations if the scores are independent. For one score, those that predict also take
arrays of rows.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._core.arrays import AnyArray, class_indices, describe_first
from jlogit._core.backend import is_host, xp
from jlogit._quadrature import cubature

# Second derivatives in a likelihood's own form: a pytree with the rows as each leaf's last axis.
Curvature = Any
# (values, to_weights) -> the design's Gram matrix under each row of ``to_weights(values)``.
Gram = Callable[[Array, Callable[[Array], Array]], Array]


class Site(NamedTuple):
    """The effect of a row on independent normal scores, matched in mean and variance.

    Attributes:
        slope: The mean grows by ``slope * variance``.
        curvature: The variance falls by ``curvature * variance**2``.
        ratio: The new variance over the old. Given the curvature it is redundant, but one is
            accurate when a row teaches little and the other when it teaches much.
    """

    slope: Array
    curvature: Array
    ratio: Array


class Likelihood(abc.ABC):
    """How a row's label depends on its scores. It is static under `jit`.

    Attributes:
        link: The distribution function behind a binary or ordinal model.
        num_classes: The number of class indices; None for a binary model or other labels.
    """

    link: links.Link = links.logit
    num_classes: Any = None

    # Whether adding one number to all of a row's scores changes nothing.
    ignores_shift: ClassVar[bool] = False
    # Whether thresholds take the place of the intercept.
    has_thresholds: ClassVar[bool] = False

    @property
    def is_canonical(self) -> bool:
        """Whether the curvature is the same for every label."""
        return False

    @property
    def is_built_in(self) -> bool:
        """False if it calls a user's own JAX function."""
        return self.link.is_built_in

    def check(self) -> None:
        """Raise for a bad option."""
        if not isinstance(self.link, links.Link):
            raise ValueError(
                f"link is {self.link!r}; pass one from jlogit.links, such as links.probit."
            )

    @abc.abstractmethod
    def title(self, class_names: tuple[str, ...], reference: int) -> str:
        """The first line of a summary."""

    # From parameters to scores

    @property
    def coef_shape(self) -> tuple[int, ...]:
        """The shape of one feature's coefficients, and of one row's offset."""
        return ()

    @property
    def num_shared(self) -> int:
        """How many scores, the first ones, are parameters that all rows share."""
        return 0

    @property
    def score_shape(self) -> tuple[int, ...]:
        return self.coef_shape

    def lift(self, linear: Array, axis: int = 0) -> Array:
        """Values in the shape of `coef_shape` along `axis`, in that of `score_shape`."""
        return linear

    def lower(self, scores: Array, axis: int = 0) -> Array:
        """The transpose of `lift`: the scores that are a row's own, without the shared ones."""
        return scores

    def constants(self, intercept: Array, thresholds: Array | None) -> Array:
        """The scores of a row of zeros, along the last axis."""
        return intercept

    def from_constants(self, constants: Array) -> tuple[Array, Array | None]:
        """The intercept and the thresholds."""
        return constants, None

    def scores(self, linear: Float[Array, "*rows classes"], constants: Array) -> Array:
        """All scores, which come first, from the rows' own and any that `constants` shares."""
        return xp.moveaxis(linear, -1, 0) if self.coef_shape else linear

    def rowwise(self, function: Callable[..., Array], rank: int) -> Callable[..., Array]:
        """`function`, for arguments whose rows come first, the first of them having this `rank`.

        Mapping it over the rows spares the two transposes of moving the classes first and back.
        """
        for _ in range(rank - 1 if self.coef_shape and not is_host() else 0):
            function = jax.vmap(function)
        return function

    # Labels

    @property
    def num_outcomes(self) -> int | None:
        """None if the labels are not classes."""
        return self.num_classes

    @property
    def label_rule(self) -> str:
        return f"labels are the integers 0 to {self.num_classes - 1}"

    def encode(self, y: AnyArray, dtype: np.dtype, weight: AnyArray | float | None = None) -> Array:
        """Labels as the other methods take them. A bad one becomes -1 or, among floats, NaN."""
        return class_indices(y, self.num_classes)

    def is_label(self, labels: Array) -> Array:
        """Which encoded labels are good."""
        return labels >= 0

    def check_labels(self, y: AnyArray, weight: AnyArray | None = None) -> None:
        """Raise for the first bad label whose weight is not zero."""
        refuse_labels(
            y,
            ~np.isin(np.asarray(y), np.arange(self.num_classes)),
            weight,
            f"with {self.num_classes} classes, {self.label_rule}.",
        )

    def accepts(self, labels: set[float]) -> bool:
        """Whether Python can tell at a glance that these labels are all good."""
        return self.num_classes is not None and labels.issubset(range(self.num_classes))

    def class_names(self, y: np.ndarray) -> tuple[str, ...]:
        return tuple(map(str, range(self.num_outcomes or 0)))

    def shares(self, y: Array) -> Array:
        """How much of each row belongs to each outcome: ``(outcomes, *rows)``."""
        return y == xp.arange(self.num_classes).reshape(-1, *[1] * y.ndim)

    # Log-probabilities

    @abc.abstractmethod
    def log_prob(self, scores: Array, y: Array) -> Array:
        """The log-likelihood of each encoded label; NaN for a bad one."""

    @abc.abstractmethod
    def log_probs(self, scores: Array, y: Array | None = None) -> Float[Array, " outcomes *rows"]:
        """Each outcome's log-probability. Where labels are not classes, `y` is the one outcome."""

    def pick(self, log_probs: Array, y: Array) -> Array:
        """The log-likelihood of `y` under the outcomes' log-probabilities."""
        return xp.where(y < 0, np.nan, xp.where(self.shares(y), log_probs, 0).sum(0))

    def reported(self, per_outcome: Array) -> Array:
        """What a prediction shows of values with the outcomes first: it has them last."""
        return xp.moveaxis(per_outcome, 0, -1)

    def most_probable(self, scores: Array) -> Array:
        return self.log_probs(scores).argmax(0)

    def need_outcomes(self, call: str) -> None:
        if self.num_outcomes is None:
            raise ValueError(
                f"{call} needs a likelihood with classes, and {self} has none; use the model's "
                "scores or log_likelihood."
            )

    def response(self, scores: Array) -> tuple[Array, Callable[[int], Array]]:
        """The outcomes' probabilities, and a function for the gradient of each in the scores."""
        probs = xp.exp(self.log_probs(scores))

        def gradient(k: int) -> Array:
            slope = self.gradient(scores, self.encode(xp.full(probs.shape[1:], k), scores.dtype))
            return xp.where(probs[k] > 0, probs[k] * slope, 0)

        return probs, gradient

    def saturated(self, y: Array) -> Array:
        """The highest log-likelihood that any scores give each label; NaN if unknown."""
        return xp.zeros(y.shape)

    # Derivatives in the scores

    @abc.abstractmethod
    def gradient(self, scores: Array, y: Array) -> Array:
        """That of `log_prob`, in the shape of `scores`."""

    @abc.abstractmethod
    def curvature(self, scores: Array, y: Array, weight: Array, floor: float = 0.0) -> Curvature:
        """Minus the weighted Hessian of `log_prob`, kept above `floor` times the gradient."""

    @abc.abstractmethod
    def hessian_product(self, curvature: Curvature, change: Array) -> Array:
        """`curvature` times a change of the scores."""

    @abc.abstractmethod
    def hessian_diagonal(self, curvature: Curvature) -> Array: ...

    def definite(self, curvature: Curvature) -> Curvature:
        """A positive semi-definite stand-in, which is `curvature` itself for a convex loss."""
        return curvature

    def hessian_blocks(
        self, curvature: Curvature, gram: Gram
    ) -> Float[Array, "scores scores columns columns"]:
        """The Hessian in the coefficients of each pair of scores that are not shared."""
        return gram(self.lower(self.hessian_diagonal(curvature))[None], lambda w: w)[None]

    # What a solver needs besides

    def fewest_classes(self, fit_intercept: bool) -> int:
        """How many outcomes must have rows for a fit to be possible."""
        # One class would send an intercept to infinity. Without one, as for the differences within
        # matched pairs, the estimate may be finite.
        return 1 + fit_intercept

    @abc.abstractmethod
    def null_scores(self, class_weights: Array) -> Array:
        """The constant scores that fit the outcomes' total weights best."""

    @abc.abstractmethod
    def retreat(self, change: Array, y: Array) -> Float[Array, " rows"]:
        """How far a change of scores moves each row in a direction where its loss is unbounded."""

    def magnitude(self, scores: Array, y: Array) -> Array | None:
        """The size of the terms that cancel in `log_prob`; None if it is accurate throughout."""
        return None

    @property
    def tail_step(self) -> float:
        """The least that a Newton step moves a score whose loss is vanishing."""
        return 1.0 if self.link is links.logit else 0.03

    # Normal scores. A belief is normal in latent scores, which `constrain` maps to the scores.

    def constrain(self, latent: Array) -> Array:
        return latent

    def unconstrain(self, scores: Array) -> Array:
        return scores

    def latent_gradient(self, latent: Array, y: Array) -> Array:
        return self.gradient(latent, y)

    def to_scores(self, weights: Array, *, signed: bool = True) -> Array:
        """The latent `constants`, from the entries of a belief's mean that follow the coefficients.

        Unless `signed`, they are only put in order, as standard deviations must be.
        """
        return weights.reshape((*self.score_shape, *weights.shape[1:]))

    def to_weights(self, constants: Array, *, signed: bool = True) -> Array:
        """The inverse of `to_scores`."""
        return constants if self.score_shape else constants[None]

    def contrasts(self, values: Array, axis: int = 0) -> Array:
        """What matters of the scores along `axis`: if a shift does not, all less the first."""
        if not self.ignores_shift:
            return values
        first, rest = xp.split(values, [1], axis)
        return rest - first

    def with_reference(self, contrasts: Array, axis: int = 0) -> Array:
        """Scores that have these `contrasts`."""
        padding = [(0, 0)] * contrasts.ndim
        padding[axis] = (int(self.ignores_shift), 0)
        return xp.pad(contrasts, padding) if self.ignores_shift else contrasts

    @abc.abstractmethod
    def scale_of(self, loadings: Float[Array, "*scores weights"]) -> Array:
        """The scale of scores that are `loadings` times standard normal noise."""

    @property
    def needs_fine_nodes(self) -> bool:
        """Whether a variational fit at wide scores gains by being finished on more nodes."""
        return False

    @property
    @abc.abstractmethod
    def nodes_per_row(self) -> int:
        """About how many numbers one row's prediction holds at once."""

    @abc.abstractmethod
    def nodes(self, mean: Array, scale: Array) -> tuple[Array, Array]:
        """Scores ``(*scores, nodes)`` and weights, for the mean of any smooth function."""

    @abc.abstractmethod
    def log_predictive(self, mean: Array, scale: Array, y: Array | None = None) -> Array:
        """`log_probs`, with the probabilities averaged over the scores."""

    @abc.abstractmethod
    def interval(self, mean: Array, scale: Array, tail: Array) -> tuple[Array, Array]:
        """The `reported` probabilities that have the mass `tail` below them and above them."""

    @abc.abstractmethod
    def site(self, mean: Array, sd: Array, y: Array, weight: Array) -> Site:
        """What a row teaches about independent scores (assumed density filtering)."""

    @abc.abstractmethod
    def joint_site(self, mean: Array, scale: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """`site` for correlated scores, as a vector and a matrix ``(slope, shrink)``.

        If the scores are ``mean + loadings @ u``, the mean of ``u`` becomes ``loadings.T @ slope``
        and a square root of its covariance ``I - loadings.T @ shrink @ loadings``.
        """


class SeveralScores(Likelihood):
    """A likelihood of a vector of scores, whose normal means take a cubature."""

    def scale_of(self, loadings: Array) -> Array:
        return self.with_reference(cubature.triangular_root(self.contrasts(loadings)))

    def latent_terms(self, latent: Array, y: Array) -> tuple[Array, Array, Curvature]:
        """The log-likelihood, gradient and curvature in the latent scores."""
        one = xp.ones_like(latent[0])
        return self.log_prob(latent, y), self.gradient(latent, y), self.curvature(latent, y, one)

    @abc.abstractmethod
    def expected(
        self, mean: Array, scale: Array, y: Array, num_nodes: int = cubature.FIT_NODES
    ) -> tuple[Array, Array, Array]:
        """The mean log-likelihood, and its gradients in `mean` and in `scale`."""

    @abc.abstractmethod
    def mean_curvature(self, mean: Array, scale: Array, y: Array) -> Curvature:
        """A positive semi-definite stand-in for the mean of the latent curvature."""

    @abc.abstractmethod
    def information_root(self, mean: Array, scale: Array, y: Array) -> Array:
        """``R`` such that ``R.T @ R`` stands in likewise, for the `contrasts`."""


def refuse_labels(y: AnyArray, is_bad: np.ndarray, weight: AnyArray | None, remedy: str) -> None:
    if weight is not None:
        is_bad = is_bad & (np.asarray(weight) != 0)
    if is_bad.any():
        raise ValueError(f"bad label: {describe_first('y', y, is_bad)}; {remedy}")
