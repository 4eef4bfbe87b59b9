"""Families of counts, whose statistic is `x` itself. All take sparse rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import weighted
from jlogit._core.control import anywhere, replace_where
from jlogit._core.records import static
from jlogit._matrix import Sparse
from jlogit.expfam import _count_draws, _rows
from jlogit.expfam._family import Family, Regularisation, Scorer
from jlogit.expfam._rows import Assignment, Table
from jlogit.expfam._special import itakura_saito, log_gamma_rest, log_ratio, safe_log, share

# Poisson scores about common rates cancel too far if a class expects this many more counts.
_SPREAD = 1024
# With this, a multinomial needs float64 from a few thousand counts of one outcome in a row.
_COUNTS_PER_ROUNDING = 8


class _Counts(Family):
    def statistic(self, x: Array) -> Array:
        return x

    @property
    def _takes_sparse(self) -> bool:
        return True

    @property
    def _options(self) -> tuple[str, ...]:
        return ("smoothing",)

    def _columns(self, size: int) -> int:
        return size

    def _linear(self, columns: int) -> np.ndarray:
        return np.arange(columns)

    def _mean(self, params: Array) -> Array:
        return self._mean_statistic(params)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isinf(values), 0, values)


def _scores(x: Table, coef: Array, intercept: Array) -> Array:
    """``x @ coef.T + intercept``, where -inf rules out a non-zero entry and +inf all but a one."""
    scores = _rows.times(x, _finite(coef)) + intercept

    def ruled_out() -> Array:
        signs = jnp.where(jnp.isinf(coef), -jnp.sign(lax.stop_gradient(coef)), 0)
        return _rows.times(x, signs) + (signs < 0).sum(1) > 0

    is_impossible = replace_where(jnp.isinf(coef).any(), ruled_out, jnp.zeros(scores.shape, bool))
    return jnp.where(is_impossible, -jnp.inf, scores)


def _log_factorials(x: Table) -> Array:
    return _rows.row_sums(x, lambda count: gammaln(count + 1.0))


class Bernoulli(_Counts):
    """Independent columns of 0 and 1. The natural parameters are the logits."""

    def log_partition(self, natural: Array) -> Array:
        return jnp.logaddexp(natural, 0).sum(-1)

    def in_support(self, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def in_domain(self, natural: Array) -> Array:
        return ~jnp.isnan(natural).any(-1)

    def to_mean(self, natural: Array) -> Array:
        return jax.nn.sigmoid(natural)

    def to_natural(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def sample(self, key: Array, natural: Array) -> Array:
        return jax.random.bernoulli(key, self.to_mean(natural)).astype(jnp.int32)

    def _support(self, column: int) -> str:
        return "Bernoulli takes 0 or 1; for counts, pass x > 0"

    def _summarise(self, x: Table, assignment: Assignment) -> tuple[Array, Array]:
        ones = _rows.totals(x, assignment.matrix)
        if isinstance(x, Sparse):
            zeros = assignment.of_classes[:, None] - ones
            return ones, jnp.where(zeros < 0, 0, zeros)
        return ones, _rows.totals(1 - x, assignment.matrix)

    def _estimate(self, moments: Any, weights: Array, options: Regularisation) -> tuple:
        ones, zeros = (safe_log(count + options.smoothing) for count in moments)
        return self, ones - zeros, jnp.isnan(ones - zeros)

    def _penalty(self, params: Array, options: Regularisation) -> tuple[Any, Any]:
        return weighted(options.smoothing, self._log_probs(params).sum()), 0.0

    def _log_probs(self, logits: Array) -> Array:
        """Of a one and of a zero, along a new first axis."""
        signed = jnp.stack([logits, -logits])
        finite = jax.nn.log_sigmoid(_finite(signed))
        return jnp.where(jnp.isinf(signed), jnp.where(signed > 0, 0, -jnp.inf), finite)

    def _scorer(self, stack: Array) -> Scorer:
        # What the classes share is set apart, so that their differences keep their digits.
        zeros, logits = _finite(self._log_probs(stack)[1]), _finite(stack).mean(0)
        shared = zeros.mean(0)
        return lambda x: (
            _scores(x, stack - logits, (zeros - shared).sum(1)),
            _rows.times(x, logits[None])[:, 0] + shared.sum(),
        )

    def _contrast(self, stack: Array) -> tuple[Array, Array]:
        zeros = self._log_probs(stack)[1]
        return stack, (zeros - zeros.mean(0)).sum(1)

    def _tilt(self, params: Array, step: Array) -> tuple[Array, Array]:
        ones, zeros = self._log_probs(params)
        return params + step, jnp.logaddexp(ones + step, zeros).sum()

    def _kl(self, p: Array, other: Family, q: Array) -> Array:
        p, q = self._log_probs(p), self._log_probs(q)
        return jnp.sum(jnp.exp(p) * jnp.where(p == -jnp.inf, 0, p - q))

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        return distributions.Bernoulli(probs=self.to_mean(params)).to_event(1)


def _against(rates: Array, reference: Array) -> tuple[Array, Array]:
    """The coefficients and intercepts of Poisson log-densities less that of `reference`."""
    return log_ratio(rates, reference), (reference - rates).sum(1)


def _poisson_log_probs(x: Table, rates: Array, labels: Array) -> Array:
    """Each row's log-density under the positive rates that its label names."""
    if isinstance(x, Sparse):
        scores = _rows.times(x, jnp.log(rates)) - rates.sum(1)
        return jnp.take_along_axis(scores, labels[:, None], 1)[:, 0] - _log_factorials(x)
    rate, count = rates[labels], jnp.where(x == 0, 1, x)
    surprise = count * itakura_saito(rate, count) + log_gamma_rest(count) + jnp.log(count)
    return -jnp.where(x == 0, rate, surprise).sum(1)


class Poisson(_Counts):
    """Independent columns of counts. The natural parameters are the log-rates."""

    def log_partition(self, natural: Array) -> Array:
        return jnp.exp(natural).sum(-1)

    def log_base(self, x: Array) -> Array:
        return -_log_factorials(x)

    def in_support(self, x: Array) -> Array:
        return (x >= 0) & (x < jnp.inf) & (x == jnp.floor(x))

    def to_mean(self, natural: Array) -> Array:
        return jnp.exp(natural)

    def to_natural(self, mean: Array) -> Array:
        return safe_log(mean)

    def sample(self, key: Array, natural: Array) -> Array:
        return _count_draws.poisson(key, jnp.exp(natural))

    def _support(self, column: int) -> str:
        return "Poisson takes the integers from 0"

    def _draw(self, key: Array, stack: Array, labels: Array) -> Array:
        return jax.vmap(_count_draws.poisson)(jax.random.split(key, len(labels)), stack[labels])

    # A member is held as its rates, since their logarithms would round large ones.
    def _natural(self, params: Array) -> Array:
        return safe_log(params)

    def _params(self, natural: Array) -> Array:
        return jnp.exp(natural)

    def _mean_statistic(self, params: Array) -> Array:
        return params

    def _estimate(self, moments: Array, weights: Array, options: Regularisation) -> tuple:
        rates = share(moments + options.smoothing, weights[:, None])
        return self, rates, (weights[:, None] == 0) | ~jnp.isfinite(rates)

    def _penalty(self, params: Array, options: Regularisation) -> tuple[Any, Any]:
        return weighted(options.smoothing, safe_log(params).sum()), 0.0

    def _reference(self, stack: Array) -> Array:
        """Each column's least positive rate: subtracting a larger one would round it away."""
        least = jnp.where(stack > 0, stack, jnp.inf).min(0)
        return lax.stop_gradient(jnp.where(least < jnp.inf, least, 1))

    def _contrast(self, stack: Array) -> tuple[Array, Array]:
        return _against(stack, self._reference(stack))

    def _scorer(self, stack: Array) -> Scorer:
        least, (coef, intercept) = self._reference(stack), self._contrast(stack)
        is_spread = anywhere(-intercept.min() > _SPREAD)
        references = lax.stop_gradient(jnp.where(is_spread & (stack > 0), stack, least))

        def score(x: Table) -> tuple[Array, Array]:
            rough = _scores(x, coef, intercept)

            def from_nearest() -> tuple[Array, Array]:
                # Measured from the nearest class, two close ones stay apart beside a distant third.
                nearest = rough.argmax(1)

                def refine(label: Array, scores: Array) -> Array:
                    exact = _scores(x, *_against(stack, references[label]))
                    return jnp.where(nearest[:, None] == label, exact, scores)

                return control.fori_loop(0, len(stack), refine, rough), nearest

            scores, nearest = control.cond(
                is_spread, from_nearest, lambda: (rough, jnp.zeros(len(rough), int))
            )
            return scores, _poisson_log_probs(x, references, nearest)

        return score

    def _tilt(self, params: Array, step: Array) -> tuple[Array, Array]:
        return params * jnp.exp(step), jnp.sum(params * jnp.expm1(step))

    def _kl(self, p: Array, other: Family, q: Array) -> Array:
        return jnp.where(p == 0, q, p * itakura_saito(q, jnp.where(p == 0, 1, p))).sum()

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        return distributions.Poisson(params).to_event(1)


def _normalised(stack: Array) -> Array:
    """In float64, log-probabilities that were once rounded to float32 add up to one again."""
    if stack.dtype != np.float64:
        return stack
    return stack - lax.stop_gradient(jax.nn.logsumexp(stack, 1, keepdims=True))


class Multinomial(_Counts):
    """Counts of draws from one set of outcomes, such as words. Fractions, as in tf-idf, pass too.

    The natural parameters are the log-probabilities, up to a shift.

    Attributes:
        total: The sum of every row, which sampling and tilting need. With None, rows may have
            any sum and their density is conditional on it; the log-partition, the mean and the
            KL divergence are then those of one draw.
    """

    total: int | None = static(default=None)

    def log_partition(self, natural: Array) -> Array:
        return self._draws * jax.nn.logsumexp(natural, -1)

    def log_base(self, x: Array) -> Array:
        return gammaln(_rows.row_sums(x, lambda count: count) + 1.0) - _log_factorials(x)

    def in_support(self, x: Array) -> Array:
        return (x >= 0) & (x < jnp.inf)

    def to_mean(self, natural: Array) -> Array:
        return self._draws * jax.nn.softmax(natural)

    def to_natural(self, mean: Array) -> Array:
        return safe_log(mean / mean.sum(-1, keepdims=True))

    def sample(self, key: Array, natural: Array) -> Array:
        return _count_draws.multinomial(key, self._total(), jax.nn.softmax(natural))

    @property
    def _draws(self) -> float:
        return 1.0 if self.total is None else float(self.total)

    def _total(self) -> int:
        if self.total is None:
            raise ValueError(
                "this call needs the sum of a row; use Multinomial(total=...), or Poisson() for "
                "rows of any sum."
            )
        return self.total

    def _support(self, column: int) -> str:
        return "Multinomial takes finite counts that are not negative"

    def _flaw(self, column: int, name: int) -> str:
        return "its rows hold no counts. Add smoothing."

    def _is_possible(self, x: Table) -> Array:
        if self.total is None:
            return super()._is_possible(x)
        gap = _rows.row_sums(x, lambda count: count) - self.total
        return super()._is_possible(x) & (jnp.abs(gap) <= 1e-5 * self.total)

    def _params(self, natural: Array) -> Array:
        return natural - jax.nn.logsumexp(natural)

    def _estimate(self, moments: Array, weights: Array, options: Regularisation) -> tuple:
        stack = self.to_natural(moments + options.smoothing)
        return self, stack, jnp.isnan(stack)

    def _emphasis(self, moments: Any, weights: Any) -> Any:
        # Each draw adds to the divergence, and a log-probability's rounding grows with its count.
        means = moments / (weights + (weights == 0))[:, None]
        return (means.sum(1) + ((means / _COUNTS_PER_ROUNDING) ** 2).sum(1)).max() / self._draws

    def _penalty(self, params: Array, options: Regularisation) -> tuple[Any, Any]:
        return weighted(options.smoothing, params.sum()), 0.0

    def _contrast(self, stack: Array) -> tuple[Array, Array]:
        return _normalised(stack), jnp.zeros_like(stack[:, 0])

    def _scorer(self, stack: Array) -> Scorer:
        stack = _normalised(stack)
        shared = _finite(stack).mean(0)
        return lambda x: (
            _scores(x, stack - shared, jnp.zeros_like(stack[:, 0])),
            _rows.times(x, shared[None])[:, 0] + self.log_base(x),
        )

    def _tilt(self, params: Array, step: Array) -> tuple[Array, Array]:
        self._total()
        return super()._tilt(params, step)

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        return distributions.Multinomial(self._total(), probs=jnp.exp(params))
