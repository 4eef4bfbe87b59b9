"""Logarithms of characteristic functions, ``log E exp(i w @ gap)``.

Each is a difference of log-partitions, one of them complex. That difference cancels, and the
noise would cost a Gram matrix its definiteness, so the built-in families have closed forms.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit._core.arrays import matmul
from jlogit.expfam._categorical import Categorical
from jlogit.expfam._counts import Bernoulli, Multinomial, Poisson
from jlogit.expfam._family import Family, Params
from jlogit.expfam._gaussian import Gaussian
from jlogit.expfam._positive import Exponential, Gamma
from jlogit.expfam._product import Product
from jlogit.expfam._tilted import Points, Tilted

_CLOSED = (Bernoulli, Categorical, Exponential, Gamma, Gaussian, Multinomial, Points, Poisson)


def has_closed_form(family: Family) -> bool:
    """Whether ``w`` is a row drawn from the family, and not that row's statistic."""
    if isinstance(family, Product):
        return all(map(has_closed_form, family.families))
    if isinstance(family, Tilted):
        return has_closed_form(family.base.family)
    return type(family) in _CLOSED


def mixture_log_characteristic(family: Family, stack: Params, shares: Array, gap: Array) -> Array:
    each = _closed_form if has_closed_form(family) else _from_log_partition
    logs = jax.vmap(lambda params: each(family, params, gap))(stack)
    if len(shares) == 1:
        return logs[0]
    peak = lax.stop_gradient(jnp.where(shares > 0, logs.real, -jnp.inf).max())
    return peak + jnp.log((shares * jnp.exp(jnp.where(shares > 0, logs - peak, 0))).sum())


def _from_log_partition(family: Family, params: Params, gap: Array) -> Array:
    natural = family._natural(params)
    return family.log_partition(natural + 1j * gap) - family.log_partition(natural)


def _closed_form(family: Family, params: Params, gap: Array) -> Array:
    match family:
        case Gaussian():
            is_diagonal = family.covariance == "diagonal"
            scaled = gap * params.root if is_diagonal else matmul(gap, family._root(params))
            return lax.complex(-(scaled**2).sum() / 2, (gap * family._mean(params)).sum())
        case Bernoulli():
            return jnp.log1p(family._mean(params) * _expm1_i(gap)).sum()
        case Poisson():
            return (family._mean(params) * _expm1_i(gap)).sum()
        case Multinomial():
            return family._total() * jnp.log1p((jnp.exp(params) * _expm1_i(gap)).sum())
        case Categorical():
            changes = [
                (jnp.exp(params[at]) * _expm1_i(gap[columns, None] * np.arange(at.shape[1]))).sum(1)
                for columns, at in family._groups(len(params))
            ]
            return jnp.log1p(jnp.concatenate(changes)).sum()
        case Exponential() | Gamma():
            shape = params.shape if isinstance(family, Gamma) else 1
            scaled = gap * family._mean(params) / shape
            return (shape * lax.complex(-jnp.log1p(scaled**2) / 2, jnp.arctan(scaled))).sum()
        case Product():
            parts = family._parts(params)
            return jnp.asarray(sum(_closed_form(f, own, gap[at]) for f, at, own in parts))
        case Tilted():
            stack, log_weights = family._components(params)
            shares = jax.nn.softmax(log_weights)
            return mixture_log_characteristic(family.base.family, stack, shares, gap)
        case _:
            return 1j * (gap * params).sum()


def _expm1_i(angle: Array) -> Array:
    """``exp(i angle) - 1``."""
    return lax.complex(-2 * jnp.sin(angle / 2) ** 2, jnp.sin(angle))
