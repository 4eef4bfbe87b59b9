"""Links between a score and the probability of the positive class.

A link is a distribution function ``F``: ``P(y = 1) = F(score)``. The first two derivatives of
``log F`` and ``log(1 - F)`` are written by hand, since automatic ones cancel or overflow in the
tails.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import ArrayLike, as_array, float_dtype
from jlogit._core.backend import is_host, special, xp
from jlogit._core.derivatives import Entrywise, Formulas, derivative, ratio

__all__ = ["Link", "cauchit", "cloglog", "from_log_cdf", "logit", "probit"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Link:
    """A link function. Calling it maps probabilities to scores; `inverse` maps them back.

    Use one of the four given here or `from_log_cdf`. A link is static under `jit`, so build it
    once and reuse it.

    Examples:
        >>> round(float(logit(0.75)), 4), round(float(logit.inverse(0.0)), 4)
        (1.0986, 0.5)
    """

    name: str
    _log_cdf: Entrywise
    _log_sf: Entrywise
    _quantile: Entrywise

    def __call__(self, probability: ArrayLike) -> Float[Array, "..."]:
        """The score that has this probability."""
        return self._quantile(_as_float(probability))

    def inverse(self, scores: ArrayLike) -> Float[Array, "..."]:
        """``F(scores)``, the probability of the positive class."""
        return xp.exp(self.log_cdf(scores))

    def log_cdf(self, scores: ArrayLike) -> Float[Array, "..."]:
        """``log F(scores)``."""
        return self._log_cdf(_as_float(scores))

    def log_sf(self, scores: ArrayLike) -> Float[Array, "..."]:
        """``log(1 - F(scores))``."""
        return self._log_sf(_as_float(scores))

    def derivatives(self, order: int, scores: Array) -> tuple[Array, Array]:
        """The `order`-th derivatives of ``log F`` and of ``log(1 - F)``."""
        return derivative(self._log_cdf, order)(scores), derivative(self._log_sf, order)(scores)

    @property
    def is_built_in(self) -> bool:
        """False for a link from `from_log_cdf`."""
        return globals().get(self.name) is self

    def __repr__(self) -> str:
        return f"Link({self.name})"

    def __reduce_ex__(self, protocol: object) -> str | tuple[object, ...]:
        # The built-in links are compared by identity, so copies and pickles refer to them by name.
        if self.is_built_in:
            return self.name
        return Link, (self.name, self._log_cdf, self._log_sf, self._quantile)


def log_cdf_derivative(link: Link, order: int, scores: Array) -> Array:
    """The first of `Link.derivatives` alone."""
    return derivative(link._log_cdf, order)(scores)


def _as_float(values: ArrayLike) -> Array:
    array = as_array("a link's argument", values)
    return xp.asarray(array, float_dtype(array))


def _reflected(function: Entrywise) -> Entrywise:
    """``function(-s)``."""
    first, second = derivative(function), derivative(function, 2)
    return Formulas(lambda s: function(-s), lambda s: -first(-s), lambda s: second(-s))


def _symmetric(name: str, log_cdf: Entrywise, quantile: Entrywise) -> Link:
    return Link(name, log_cdf, _reflected(log_cdf), quantile)


def _lesser_odds(s: Array) -> Array:
    # Unlike with abs, XLA sees that this is the same for s and -s, and computes both tails once.
    return xp.exp(xp.minimum(s, -s))


def _logit_value(s: Array) -> Array:
    odds = _lesser_odds(s)
    if s.dtype == np.float64:
        return xp.minimum(s, 0) - xp.log1p(odds)
    # log1p(u) = 2 atanh(u / (2 + u)). The series is exact in float32 and, unlike log1p, vectorises.
    z = odds / (2 + odds)
    series = xp.zeros_like(z)
    for k in range(15, 0, -2):
        series = series * z**2 + 2 / k
    return xp.minimum(s, 0) - z * series


def _logit_slope(s: Array) -> Array:
    odds = _lesser_odds(s)
    return xp.where(s > 0, odds, 1) * (1 / (1 + odds))


def _logit_curvature(s: Array) -> Array:
    odds = _lesser_odds(s)
    return -odds * (1 / (1 + odds)) ** 2


_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def _probit_terms(s: Array) -> tuple[Array, Array, Array]:
    start, depth = (5.0, 30) if s.dtype == np.float64 else (2.0, 20)
    in_tail = s < -start

    # Far left, the slope is t + 1/(t + 2/(t + 3/...)) with t = -s. Keeping the part after t
    # apart gives the curvature without cancellation.
    t = xp.where(in_tail, -s, start)
    rest = xp.zeros_like(t)
    for k in range(depth, 1, -1):
        rest = k / (t + rest)
    correction = 1 / (t + rest)
    tail = (
        -0.5 * t**2 - _LOG_SQRT_2PI - xp.log(t + correction),
        t + correction,
        -(1 / (1 + rest / t) + correction**2),
    )

    s = xp.clip(s, -2 * start, 40)
    small = 0.5 * special.erfc(xp.abs(s) / math.sqrt(2))
    slope = xp.exp(-0.5 * s**2 - _LOG_SQRT_2PI) / xp.where(s < 0, small, 1 - small)
    body = (xp.where(s < 0, xp.log(small), xp.log1p(-small)), slope, -slope * (s + slope))
    return jax.tree.map(lambda a, b: xp.where(in_tail, a, b), tail, body)


def _cloglog_terms(s: Array) -> tuple[Array, Array, Array]:
    rate = xp.exp(xp.minimum(s, 7))  # exp(-rate) is already zero there
    is_small = rate < 0.1
    u = xp.where(is_small, 1, rate)
    survival, cdf = xp.exp(-u), -xp.expm1(-u)
    # The slope is rate / expm1(rate); near zero, its series gives 1 - slope without cancellation.
    r = xp.where(is_small, rate, 0)
    series = r / 2 - r**2 / 12 + r**4 / 720 - r**6 / 30240 + r**8 / 1209600
    slope = xp.where(is_small, 1 - series, u * survival / cdf)
    value = xp.where(u < 1, xp.log(cdf), xp.log1p(-survival))
    return (
        xp.where(is_small, s - r - xp.log1p(-series), value),
        slope,
        slope * (xp.where(is_small, series, 1 - slope) - rate),
    )


def _cauchit_terms(s: Array) -> tuple[Array, Array, Array]:
    small = xp.arctan2(1, xp.abs(s)) / math.pi
    value = xp.where(s < 0, xp.log(small), xp.log1p(-small))
    is_far = xp.abs(s) > xp.finfo(s.dtype).max / 16
    s = xp.where(is_far, 0, s)
    radius = xp.hypot(1, s)
    slope = xp.where(is_far, 0, 1 / (radius * xp.arctan2(1, -s)) / radius)
    return value, slope, -slope * (slope + 2 * (s / radius) / radius)


def _cauchit_quantile(p: Array) -> Array:
    size = 1 / xp.tan(math.pi * xp.where(p < 0.5, p, 1 - p))
    central = xp.tan(math.pi * (p - 0.5))
    score = xp.where(xp.abs(p - 0.5) < 0.25, central, xp.where(p < 0.5, -size, size))
    return xp.where((p < 0) | (p > 1), xp.nan, score)


def _from_terms(terms: Callable[[Array], tuple[Array, Array, Array]]) -> Entrywise:
    return Formulas(lambda s: terms(s)[0], lambda s: terms(s)[1], lambda s: terms(s)[2])


def _logit_quantile(p: Array) -> Array:
    # A first fit in NumPy takes far less time than loading `scipy.special`.
    return xp.log(p / (1 - p)) if is_host() else special.logit(p)


logit = _symmetric("logit", Formulas(_logit_value, _logit_slope, _logit_curvature), _logit_quantile)
"""The logistic distribution: a score is the log-odds."""

probit = _symmetric("probit", _from_terms(_probit_terms), lambda p: special.ndtri(p))
"""The standard normal distribution."""

cauchit = _symmetric("cauchit", _from_terms(_cauchit_terms), _cauchit_quantile)
"""The Cauchy distribution. Its loss is not convex, so a fit is a local optimum."""

cloglog = Link(
    "cloglog",
    _from_terms(_cloglog_terms),
    Formulas(*[lambda s: -xp.exp(s)] * 3),
    lambda p: xp.log(-xp.log1p(-p)),
)
"""The complementary log-log link, ``F(s) = 1 - exp(-exp(s))``."""


def from_log_cdf(
    log_cdf: Entrywise,
    *,
    log_sf: Entrywise | None = None,
    symmetric: bool = False,
    name: str = "custom",
) -> Link:
    """The link of any continuous distribution on the real line.

    Args:
        log_cdf: ``log F``, applied to each entry. Its derivatives come from JAX, so the link is
            as accurate in the tails as this function and its derivatives are.
        log_sf: ``log(1 - F)``. The default derives it from `log_cdf`, which holds until
            ``log F`` rounds to zero.
        symmetric: Whether ``1 - F(s) = F(-s)``, which gives `log_sf` exactly.
        name: Shown in tables.

    Examples:
        >>> loglog = from_log_cdf(lambda s: -jnp.exp(-s), name="loglog")
        >>> round(float(loglog(loglog.inverse(1.5))), 4)
        1.5
    """
    if symmetric and log_sf is not None:
        raise ValueError("give log_sf or symmetric=True, not both.")
    if log_sf is None:
        log_sf = (lambda s: log_cdf(-s)) if symmetric else (lambda s: _log1mexp(log_cdf(s)))
    lower, upper = _with_limits(log_cdf, -1), _with_limits(log_sf, 1)
    return Link(name, lower, upper, control.jax_only(_quantile_by_bisection(lower, upper)))


@jax.custom_jvp
def _log1mexp(a: Array) -> Array:
    return jnp.where(a > -math.log(2), jnp.log(-jnp.expm1(a)), jnp.log1p(-jnp.exp(a)))


@_log1mexp.defjvp
def _log1mexp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), (da,) = primals, tangents
    return _log1mexp(a), ratio(da * jnp.exp(a), jnp.expm1(a))


def _with_limits(log_tail: Entrywise, impossible_side: int) -> Entrywise:
    """`log_tail` with its limits at infinity, and flat where the outcome is certain."""

    def value(s: Array) -> Array:
        limit = jnp.where(s * impossible_side > 0, -jnp.inf, 0)
        return jnp.where(jnp.isinf(s), limit, log_tail(s))

    def flat_when_certain(order: int) -> Entrywise:
        def formula(s: Array) -> Array:
            exact = derivative(log_tail, order)(s)
            steep = -impossible_side * jnp.inf if order == 1 else 0
            exact = jnp.where(jnp.isnan(exact) & (value(s) == -jnp.inf), steep, exact)
            return jnp.where(~jnp.isfinite(exact) & (value(s) == 0), 0, exact)

        return formula

    return Formulas(*map(control.jax_only, (value, flat_when_certain(1), flat_when_certain(2))))


def _quantile_by_bisection(log_cdf: Entrywise, log_sf: Entrywise) -> Entrywise:
    def quantile(p: Array) -> Array:
        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            s = jnp.sinh(middle)
            below = jnp.where(p < 0.5, log_cdf(s) < jnp.log(p), log_sf(s) > jnp.log1p(-p))
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        # Bisecting asinh(score) reaches heavy tails in a fixed number of steps.
        end = jnp.full_like(p, math.log(jnp.finfo(p.dtype).max))
        low, high = control.fori_loop(0, jnp.finfo(p.dtype).bits + 8, halve, (-end, end))
        score = jnp.select([p == 0, p == 1], [-jnp.inf, jnp.inf], jnp.sinh((low + high) / 2))
        return jnp.where((p >= 0) & (p <= 1), score, jnp.nan)

    exact = jax.custom_jvp(quantile)
    exact.defjvp(lambda p, dp: (exact(*p), dp[0] / (p[0] * derivative(log_cdf)(exact(*p)))))
    return control.jit(exact)
