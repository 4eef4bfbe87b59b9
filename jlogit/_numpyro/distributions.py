"""Labels, tag sequences and beliefs as NumPyro distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints

from jlogit import crf, likelihoods, links
from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, as_array, float_dtype, is_traced, weighted
from jlogit._gaussian import Belief
from jlogit._gaussian import belief as beliefs
from jlogit._gaussian.layout import scores_first
from jlogit.likelihoods import Likelihood
from jlogit.regression import Logistic


class _Classes(constraints.integer_interval):
    """Labels from 0 up. NumPyro's masks fill in a 1, which also suits labels coded -1/+1."""

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.ones_like(prototype)


class Labels(Distribution):
    """Labels under any of jlogit's likelihoods. Each row is one entry of the batch shape.

    Unlike NumPyro's Bernoulli it takes links, weights and proportions, and its derivatives are
    exact at a score of zero. A bad label raises `ValueError`, or under a trace gives NaN.

    Args:
        scores: As `jlogit.scores` gives them: ``(*rows)``, or ``(*rows, classes)`` for softmax.
        likelihood: As in `jlogit.fit`. The default is binary, whatever the shape of `scores`.
        link: Shorthand for ``likelihoods.Bernoulli(link)``.
        num_classes: Shorthand for ``likelihoods.Categorical(num_classes)``.
        thresholds: For an ordinal likelihood, increasing along a last axis of ``classes - 1``.
        sample_weight: Multiplies each row's log-probability. A row of weight 0 may hold any label.

    Examples:
        >>> labels = Labels(jnp.zeros((5, 4)), num_classes=4)
        >>> labels.batch_shape, round(float(jnp.exp(labels.log_prob(2)[0])), 2)
        ((5,), 0.25)
    """

    pytree_data_fields = ("scores", "thresholds", "sample_weight")
    pytree_aux_fields = ("likelihood", "has_enumerate_support")

    def __init__(
        self,
        scores: ArrayLike,
        likelihood: Likelihood | None = None,
        *,
        link: links.Link = links.logit,
        num_classes: int | None = None,
        thresholds: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> None:
        self.likelihood = likelihood = likelihoods.resolve(likelihood, link, num_classes)
        self.has_enumerate_support = likelihood.num_outcomes is not None
        if likelihood.has_thresholds != (thresholds is not None):
            raise ValueError(
                f"thresholds must be given for an Ordinal likelihood and for no other; this one is "
                f"{likelihood}."
            )
        self.scores = as_array("scores", scores)
        self.thresholds = None if thresholds is None else as_array("thresholds", thresholds)
        self.sample_weight = (
            None if sample_weight is None else as_array("sample_weight", sample_weight)
        )
        checks.non_negative("sample_weight", self.sample_weight, float_dtype(self.scores))
        rows = {
            "scores": _rows("scores", self.scores, likelihood.coef_shape),
            "thresholds": _rows("thresholds", self.thresholds, likelihood.score_shape),
            "sample_weight": _rows("sample_weight", self.sample_weight, ()),
        }
        if thresholds is not None and not is_traced(thresholds) and np.any(np.diff(thresholds) < 0):
            raise ValueError("thresholds must increase; draw them with constraints.ordered_vector.")
        try:
            super().__init__(np.broadcast_shapes(*rows.values()), validate_args=False)
        except ValueError:
            raise ValueError(f"the rows' axes do not broadcast together: {rows}.") from None

    @constraints.dependent_property(event_dim=0)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        count = self.likelihood.num_outcomes
        return constraints.real if count is None else _Classes(0, count - 1)

    def _all_scores(self, rows: tuple[int, ...]) -> Array:
        """The scores of `rows` as the likelihood takes them, with any thresholds among them."""
        likelihood = self.likelihood
        scores = jnp.asarray(self.scores, float_dtype(self.scores, self.thresholds))
        scores = jnp.broadcast_to(scores, (*rows, *likelihood.coef_shape))
        if self.thresholds is not None:
            thresholds = jnp.broadcast_to(self.thresholds, (*rows, *likelihood.score_shape))
            scores = likelihood.constants(scores, thresholds.astype(scores.dtype))
        return scores_first(likelihood, scores)

    @control.default_promotion
    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        self.likelihood.need_outcomes("drawing labels")
        log_probs = self.likelihood.log_probs(self._all_scores(self.batch_shape))
        shape = (*sample_shape, *self.batch_shape)
        labels = jax.random.categorical(key, jnp.moveaxis(log_probs, 0, -1), shape=shape)
        return jnp.where(jnp.isnan(log_probs).any(0), -1, labels.astype(jnp.int32))

    @control.default_promotion
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        likelihood, weight, value = self.likelihood, self.sample_weight, as_array("y", value)
        try:
            rows = np.broadcast_shapes(value.shape, self.batch_shape)
        except ValueError:
            raise ValueError(
                f"y has shape {value.shape} but the scores are for rows {self.batch_shape}. If "
                "their last axis is classes, pass num_classes."
            ) from None
        if not is_traced(value, weight):
            shown = value if weight is None else np.broadcast_to(value, rows)
            likelihood.check_labels(shown, weight)
        scores = self._all_scores(rows)
        y = jnp.broadcast_to(likelihood.encode(value, scores.dtype, weight), rows)
        if weight is None:
            return likelihood.log_prob(scores, y)
        weight = jnp.asarray(weight, scores.dtype)
        log_probs = likelihood.log_prob(scores, jnp.where(weight == 0, 0, y))
        return weighted(jnp.where(weight >= 0, weight, jnp.nan), log_probs)

    def enumerate_support(self, expand: bool = True) -> Array:
        self.likelihood.need_outcomes("enumerating labels")
        labels = jnp.arange(self.likelihood.num_outcomes).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(labels, (len(labels), *self.batch_shape)) if expand else labels


def _rows(name: str, values: Any, last: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of `values` before `last`."""
    if values is None:
        return ()
    rank = values.ndim - len(last)
    if rank < 0 or values.shape[rank:] != last:
        raise ValueError(f"{name} has shape {values.shape}, expected (..., {last[0]}).")
    return values.shape[:rank]


class _Tags(constraints.Constraint):
    """Sequences of tags, which may hold anything where they are masked."""

    is_discrete, event_dim = True, 1

    def __init__(self, num_tags: int, mask: Any) -> None:
        self.num_tags, self.mask = num_tags, mask

    @control.default_promotion
    def __call__(self, x: Any) -> Array:
        is_tag = constraints.integer_interval(0, self.num_tags - 1)(jnp.asarray(x))
        return jnp.all(is_tag if self.mask is None else is_tag | (self.mask == 0), -1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (self.mask,), (("mask",), {"num_tags": self.num_tags})


class Paths(Distribution):
    """The tag sequences of a `crf.Chain`, with its batch shape and the event shape ``(time,)``.

    `log_prob` is `crf.log_prob` and draws are exact, as from `crf.sample`. The chain's own mask
    skips positions, and NumPyro's masks skip whole sequences.

    Examples:
        >>> paths = Paths(crf.Chain(jnp.zeros((4, 3, 2)), jnp.zeros((2, 2))))
        >>> paths.batch_shape, paths.event_shape
        ((4,), (3,))
    """

    pytree_data_fields = ("chain",)

    def __init__(self, chain: crf.Chain) -> None:
        self.chain = crf.checked(chain)
        time, _ = crf.sizes(self.chain)
        super().__init__(crf.batch_shape(self.chain), (time,), validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=1)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _Tags(crf.sizes(self.chain)[1], self.chain.mask)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return crf.sample(key, self.chain, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return crf.log_prob(self.chain, value)

    def entropy(self) -> Array:
        return crf.entropy(self.chain)

    @property
    def mode(self) -> Array:
        return crf.viterbi(self.chain)[0]


class Weights(Distribution):
    """The distribution that `as_distribution` returns."""

    pytree_data_fields = ("belief",)
    support = constraints.real_vector  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, belief: Belief) -> None:
        self.belief = belief
        super().__init__((), belief.loc.shape, validate_args=False)

    @control.default_promotion
    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, (*sample_shape, *self.event_shape), self.belief.loc.dtype)
        return beliefs.colour(self.belief, noise)

    @control.default_promotion
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return beliefs.log_density(self.belief, self._checked(value))

    @property
    def mean(self) -> Array:
        return self.belief.loc

    @property
    def variance(self) -> Array:
        return beliefs.marginal_sds(self.belief) ** 2

    @control.default_promotion
    def to_model(self, weights: Float[Array, "*stack weights"]) -> Logistic:
        """The model that a draw stands for."""
        return beliefs.to_model(self.belief, self._checked(weights))

    def _checked(self, weights: Any) -> Array:
        weights = as_array("weights", weights)
        _rows("weights", weights, self.event_shape)
        return jnp.asarray(weights, float_dtype(weights, self.belief.loc))


def as_distribution(belief: Belief) -> Weights:
    """A `bayes.Belief` as the distribution of its vector of weights, for use as a prior site.

    The weights are in the order of `Belief.loc`: the coefficients, then the intercept. The result's
    ``to_model(weights)`` gives them as a `Logistic`.

    Examples:
        >>> prior = as_distribution(Belief(jnp.zeros(3), jnp.eye(3)))
        >>> prior.to_model(prior.sample(jax.random.key(0))).coef.shape
        (2,)
    """
    belief = beliefs.checked("belief", belief)
    beliefs.check_values("belief", belief)
    if not is_traced(belief):
        with jax.ensure_compile_time_eval():
            is_fixed = np.asarray(beliefs.marginal_sds(belief)) == 0
        if is_fixed.any():
            raise ValueError(
                f"belief fixes weight {is_fixed.argmax()}, so it has no density; drop that column, "
                "or use bayes.numpyro_model."
            )
    return Weights(belief)
