"""A user's own likelihood of one score."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import AnyArray
from jlogit._core.backend import on_host, xp
from jlogit._core.derivatives import derivative
from jlogit._quadrature import line
from jlogit.likelihoods._base import Likelihood, refuse_labels
from jlogit.likelihoods._one_score import OneScore

LogProb = Callable[[Array, Array], Array]

# A score at which any likelihood has reached its limit, and whose square is finite in float32.
_FAR = 1e15


def from_log_prob(log_prob: LogProb, *, name: str = "custom") -> Likelihood:
    """Your own likelihood of one score per row, for fits, posteriors and learners.

    It is static under `jit`, so build it once and reuse it. A fit finds the optimum if `log_prob`
    is concave in the score, and otherwise a local one. Calls that need classes, such as
    `predict_proba`, refuse it.

    Args:
        log_prob: ``log_prob(score, y)`` for one row, written in JAX, which gives its derivatives.
            `y` is a float. A label is valid if the result is finite at a score of zero.
        name: Shown in tables and messages.

    Examples:
        >>> import jlogit
        >>> poisson = from_log_prob(lambda score, y: y * score - jnp.exp(score))
        >>> model = jlogit.fit([[0], [0], [1], [1]], [1, 3, 5, 7], likelihood=poisson).model
        >>> round(float(jnp.exp(model.coef[0])), 3)
        3.0
    """
    if not callable(log_prob):
        raise ValueError(f"log_prob is {log_prob!r}; pass a function of (score, y).")
    shape = jax.eval_shape(log_prob, jnp.zeros(()), jnp.zeros(()))
    if getattr(shape, "shape", None) != () or not jnp.issubdtype(shape.dtype, jnp.floating):
        raise ValueError(f"log_prob gives {shape} for one score and label; it must give one float.")
    return Custom(log_prob, name)


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(OneScore):
    function: LogProb
    name: str

    def __repr__(self) -> str:
        return f"from_log_prob({self.name})"

    def title(self, class_names: tuple[str, ...], reference: int) -> str:
        return f"Regression, {self.name} likelihood"

    @property
    def is_built_in(self) -> bool:
        return False

    @property
    def label_rule(self) -> str:
        return f"labels are finite, and {self} must be finite for them at a score of zero"

    def encode(self, y: AnyArray, dtype: np.dtype, weight: AnyArray | float | None = None) -> Array:
        labels = xp.asarray(y, dtype)
        is_label = xp.isfinite(labels + _formula(self.function, 0)(xp.zeros_like(labels), labels))
        return xp.where(is_label, labels, np.nan)

    def check_labels(self, y: AnyArray, weight: AnyArray | None = None) -> None:
        with on_host():
            is_bad = np.isnan(np.asarray(self.encode(np.asarray(y), np.dtype(float))))
        refuse_labels(y, is_bad, weight, f"{self.label_rule}.")

    def shares(self, y: Array) -> Array:
        return xp.zeros((0, *y.shape), y.dtype)

    def derivative(self, order: int, scores: Array, y: Array) -> Array:
        # Padding has the label 0. If that is not a valid one, it must still not give a NaN.
        spare = self.encode(xp.asarray([0, 1, 0.5]), scores.dtype)
        y = xp.where(y == 0, spare[self.is_label(spare).argmax()], y)
        return xp.where(self.is_label(y), _formula(self.function, order)(scores, y), np.nan)

    def log_probs(self, scores: Array, y: Array | None = None) -> Array:
        assert y is not None
        return self.log_prob(scores, y)[None]

    def pick(self, log_probs: Array, y: Array) -> Array:
        return log_probs[0]

    def saturated(self, y: Array) -> Array:
        return xp.full(y.shape, np.nan)

    def fewest_classes(self, fit_intercept: bool) -> int:
        return 0

    def null_scores(self, class_weights: Array) -> Array:
        # There is no closed form, so this is only a start.
        return xp.zeros((), class_weights.dtype)

    def retreat(self, change: Array, y: Array) -> Array:
        far = self.log_prob(xp.sign(change) * _FAR, y)
        return xp.where(far > self.log_prob(xp.zeros_like(change), y), 0, xp.abs(change))

    def magnitude(self, scores: Array, y: Array) -> Array:
        # In an exponential family the terms are about the curvature times the score.
        curvature = xp.abs(self.derivative(2, scores, y))
        return xp.abs(self.log_prob(scores, y)) + curvature * (1 + xp.abs(scores))

    @property
    def tail_step(self) -> float:
        return 0.03

    def _relative(self, function: line.Derivatives, origin: Array, scores: Array) -> Array | None:
        return line.differences(function, origin, scores)

    def log_predictive(self, mean: Array, scale: Array, y: Array | None = None) -> Array:
        assert y is not None
        one = xp.ones_like(mean)
        return line.around_mode(self._of_row(y, one), mean, scale, one).log_total[None]


@functools.lru_cache(maxsize=64)
def _formula(function: LogProb, order: int) -> LogProb:
    def of_row(score: Array, y: Array) -> Array:
        return derivative(lambda s: function(s, y), order)(score).astype(score.dtype)

    return control.jax_only(jnp.vectorize(of_row))
