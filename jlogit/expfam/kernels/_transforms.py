"""Kernels from a distribution's Laplace and Fourier transforms (Banerjee's Theorems 6 to 8)."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core.records import static
from jlogit.expfam import _inputs, _members
from jlogit.expfam._family import Family
from jlogit.expfam._joint import Joint, Member
from jlogit.expfam._special import choose
from jlogit.expfam._tilted import Tilted
from jlogit.expfam.kernels._characteristic import has_closed_form, mixture_log_characteristic
from jlogit.expfam.kernels._kernel import Kernel


class LaplaceTransform(Kernel):
    """``L(a + b)``, a kernel on natural parameters, where ``L = exp(log_partition)``.

    It is defined on rows whose doubles lie in the natural domain.

    Attributes:
        base: A `Family`; or a `Member`, a `Joint` or a NumPyro distribution, for which
            ``L(a) = E exp(statistic(x) @ a)``.
        normalised: Divide by ``sqrt(L(2a) L(2b))``, which cannot overflow. That is the
            Bhattacharyya coefficient of the members at ``2a`` and ``2b``. Static.

    Examples:
        >>> from jlogit.expfam import Exponential, kernels
        >>> round(float(kernels.gram(LaplaceTransform(Exponential()), [[-1]], [[-3]])[0, 0]), 4)
        0.25
    """

    base: Any
    normalised: bool = static(False, kw_only=True)

    def pair(self, u: Array, v: Array) -> Array:
        diagonal = (self._log_transform(2 * u) + self._log_transform(2 * v)) / 2
        value = self._log_transform(u + v) - (diagonal if self.normalised else 0)
        return jnp.where(jnp.isfinite(diagonal), jnp.exp(value), jnp.nan)

    def checked(self, num_inputs: int) -> "LaplaceTransform":
        if isinstance(self.base, Family):
            base, columns = self.base, self.base._columns(num_inputs)
            size = _inputs.family(base, columns, 1)._size(columns)
        else:
            base = _distribution(self.base)
            size = base.family._size(base.num_columns)
        _check_width(num_inputs, size, "natural parameter")
        return replace(self, base=base, normalised=bool(self.normalised))

    @property
    def _terms(self) -> int:
        return 1 if isinstance(self.base, Family) else len(_joint(self.base).log_weights)

    def _log_transform(self, natural: Array) -> Array:
        if not isinstance(self.base, Family):
            return Tilted(_inputs.cast(_joint(self.base), natural.dtype), False).log_partition(
                natural
            )
        family = _inputs.cast(self.base, natural.dtype)
        return jnp.where(family.in_domain(natural), family.log_partition(natural), jnp.nan)


class FourierTransform(Kernel):
    """``E cos(w @ (u - v))`` for draws ``w`` from `base`: a stationary kernel on data.

    This is ``Re L(i(u - v)) / L(0)``. A centred Gaussian of covariance ``I / s^2`` gives
    ``RBF(s)``, and a family of counts gives a kernel of period ``2 pi``.

    Attributes:
        base: A `Member`, a `Joint` as a mixture, or a NumPyro distribution. For a family of your
            own, ``w`` is the statistic of a draw and ``log_partition`` must take complex input.

    Examples:
        >>> from jlogit.expfam import Exponential, kernels, member
        >>> kernel = FourierTransform(member(Exponential(), [-1.0]))
        >>> round(float(kernels.gram(kernel, [[0]], [[2]])[0, 0]), 4)
        0.2
    """

    base: Any

    stationary: ClassVar[bool] = True

    def pair(self, u: Array, v: Array) -> Array:
        base = _inputs.cast(_joint(self.base), u.dtype)
        shares = jax.nn.softmax(base.log_weights)
        return jnp.exp(mixture_log_characteristic(base.family, base.params, shares, u - v)).real

    def frequencies(self, key: Array, count: int, num_inputs: int, dtype: np.dtype) -> Array:
        base, (first, second) = _inputs.cast(_joint(self.base), dtype), jax.random.split(key)
        labels = choose(first, jax.nn.softmax(base.log_weights)[None], jnp.zeros(count, jnp.int32))
        draws = base.family._draw(second, base.params, labels).astype(dtype)
        draws = _inputs.spoiled(draws, base.family._is_lost(draws))
        return draws if has_closed_form(base.family) else base.family.statistic(draws)

    def checked(self, num_inputs: int) -> "FourierTransform":
        if isinstance(self.base, Family):
            raise ValueError(
                "a Fourier kernel needs one distribution, not a whole family; pass "
                "expfam.member(family, natural)."
            )
        base = _distribution(self.base)
        if has_closed_form(base.family):
            _check_width(num_inputs, base.num_columns, "column")
        else:
            _check_width(num_inputs, base.family._size(base.num_columns), "statistic")
        return replace(self, base=base)

    @property
    def _terms(self) -> int:
        return len(_joint(self.base).log_weights)


def _distribution(base: Any) -> Joint | Member:
    base = _members.from_numpyro(base) if _members.is_numpyro(base) else base
    _joint(base)
    return base


def _joint(base: Any) -> Joint:
    return _inputs.joint(base, or_member=True)


def _check_width(given: int, expected: int, what: str) -> None:
    if given != expected:
        raise ValueError(
            f"x has {given} columns, expected {expected}: one for each {what} of the base."
        )
