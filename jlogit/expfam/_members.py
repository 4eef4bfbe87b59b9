"""Members and joints from given parameters: natural ones, or NumPyro's distributions."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jlogit._core import control
from jlogit._core.arrays import ArrayLike, as_array, is_traced, owned
from jlogit._data import frames
from jlogit.expfam import _inputs, _precision, _rows
from jlogit.expfam._categorical import Categorical
from jlogit.expfam._counts import Bernoulli, Multinomial, Poisson
from jlogit.expfam._family import Family, Params
from jlogit.expfam._gaussian import Gaussian
from jlogit.expfam._joint import Joint, Member, is_blurred
from jlogit.expfam._normal import GaussianParams
from jlogit.expfam._positive import Exponential, Gamma, GammaParams
from jlogit.expfam._special import safe_log


@_precision.precise("source", "natural")
def member(source: Any, natural: ArrayLike | None = None) -> Member:
    """The member of a family with these natural parameters, or a NumPyro distribution as one.

    Args:
        source: A `Family`, or NumPyro's Normal, MultivariateNormal, Bernoulli, Categorical,
            Multinomial, Poisson, Exponential or Gamma. A vector of scalar distributions is a row
            of independent columns.
        natural: For a family.

    Examples:
        >>> member(Exponential(), [-2.0, -0.5]).mean.tolist()
        [0.5, 2.0]
    """
    if natural is None:
        return _marked(source if isinstance(source, Member) else _from_numpyro(source, 0))
    natural = as_array("natural", natural)
    if natural.ndim != 1:
        raise ValueError(f"natural has shape {natural.shape}; give one vector, or use vmap.")
    columns = source._columns(len(natural)) if isinstance(source, Family) else 0
    family = _inputs.family(source, columns, 1)
    if family._size(columns) != len(natural):
        raise ValueError(f"no statistic of {family} has {len(natural)} entries, as natural does.")
    params, is_inside = _member(family, jnp.asarray(natural, _precision.dtype_of(natural)))
    if not is_traced(params, is_inside) and not is_inside:
        raise ValueError(f"natural lies outside the natural domain of {type(family).__name__}.")
    return _marked(Member(family, params, columns))


def _marked(model: Member) -> Member:
    return _precision.flagged_if(model, lambda: is_blurred(model))


@control.jit
def _member(family: Family, natural: jax.Array) -> tuple[Params, jax.Array]:
    is_inside = family.in_domain(natural)
    return _inputs.spoiled(family._params(natural), ~is_inside), is_inside


@_precision.precise("members")
def mixture(members: Sequence[Any], priors: ArrayLike | None = None) -> Joint:
    """The joint whose classes are these members of one family.

    Args:
        members: Each a `Member` or a NumPyro distribution.
        priors: The class probabilities; equal by default.

    Examples:
        >>> mixture([member(Poisson(), [0.0])] * 2, [0.25, 0.75]).priors.round(2).tolist()
        [0.25, 0.75]
    """
    parts = [member(part) for part in members]
    if not parts:
        raise ValueError("a mixture needs at least one member.")
    names = _inputs.common_names("the members", *(part.feature_names for part in parts))
    first = parts[0]
    for index, part in enumerate(parts):
        if part.num_columns != first.num_columns or not Family._is_comparable(
            first.family, part.family
        ):
            raise ValueError(
                f"members 0 and {index} differ in their family or their columns. Gaussians from "
                "different fits count as different families; convert them with to_numpyro()."
            )
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(part.params for part in parts))
    joint = _weighted(Member(first.family, stack, first.num_columns), priors)
    is_needed = any(part.needs_float64 for part in parts)
    return frames.attached(_precision.flagged_if(joint, lambda: is_needed), names)


def _weighted(stack: Member, priors: Any) -> Joint:
    leaf = jax.tree.leaves(stack.params)[0]
    count = len(leaf)
    priors = _inputs.checked_priors(np.full(count, 1 / count) if priors is None else priors, count)
    log_priors = _inputs.log_probabilities(jnp.asarray(priors, leaf.dtype))
    return Joint(stack.family, stack.params, log_priors, stack.num_columns, count)


def _distributions() -> Any:
    # Whoever holds one of NumPyro's distributions has imported it, so jlogit need not.
    return sys.modules.get("numpyro.distributions")


def is_numpyro(value: Any) -> bool:
    return _distributions() is not None and isinstance(value, _distributions().Distribution)


def from_numpyro(source: Any) -> Joint | Member:
    if not isinstance(source, _distributions().MixtureSameFamily):
        return member(source)
    stack = _from_numpyro(source.component_distribution, 1)
    return _weighted(stack, source.mixing_distribution.probs)


def _from_numpyro(source: Any, stacked: int) -> Member:
    """The member, with `stacked` leading axes on its parameters."""
    if not is_numpyro(source):
        raise ValueError(
            f"expected a family with its natural parameters or a NumPyro distribution, got only a "
            f"{type(source).__name__}."
        )
    known, shape = _distributions(), source.shape()
    if len(shape) > stacked + 1:
        raise ValueError(f"the distribution draws shape {shape}; expected one row, (columns,).")
    shape = shape if len(shape) > stacked else (*shape, 1)
    while isinstance(source, known.Independent | known.ExpandedDistribution):
        source = source.base_dist

    def values(array: Any, *own: int) -> jax.Array:
        array = jnp.asarray(owned(array), _precision.dtype_of(jnp.asarray(array)))
        full = (*given, *own)
        return jnp.broadcast_to(array, full).reshape(*shape, *own)

    given = shape if len(source.shape()) == len(shape) or shape[-1] > 1 else shape[:-1]
    family, params = _converted(known, source, values)
    is_valid = _are_valid(family, params, stacked)
    if not is_traced(params, is_valid) and not is_valid:
        raise ValueError(f"the parameters of this {type(source).__name__} are not valid.")
    return Member(family, params, shape[-1])


@partial(control.jit, static_argnames="stacked")
def _are_valid(family: Family, params: Params, stacked: int) -> jax.Array:
    natural = jax.vmap(family._natural)(params if stacked else _rows.stack_of_one(params))
    return jax.vmap(family.in_domain)(natural).all()


def _converted(known: Any, source: Any, values: Any) -> tuple[Family, Params]:
    if isinstance(source, known.Normal):
        return Gaussian("diagonal"), GaussianParams(values(source.loc), values(source.scale))
    if isinstance(source, known.MultivariateNormal):
        root = values(source.scale_tril, source.event_shape[0])
        return Gaussian("per_class"), GaussianParams(values(source.loc), root)
    if isinstance(source, known.BernoulliLogits):
        return Bernoulli(), values(source.logits)
    if isinstance(source, known.BernoulliProbs):
        return Bernoulli(), Bernoulli().to_natural(values(source.probs))
    if isinstance(source, known.CategoricalLogits | known.CategoricalProbs):
        size = np.shape(source.probs)[-1]
        return Categorical(size), lax.collapse(safe_log(values(source.probs, size)), -2)
    if isinstance(source, known.MultinomialLogits | known.MultinomialProbs):
        return Multinomial(np.unique(source.total_count).item()), safe_log(values(source.probs))
    if isinstance(source, known.Poisson):
        return Poisson(), values(source.rate)
    if isinstance(source, known.Exponential):
        return Exponential(), -values(source.rate)
    if isinstance(source, known.Gamma):
        return Gamma(), GammaParams(values(source.concentration), values(source.mean))
    raise ValueError(
        f"NumPyro's {type(source).__name__} has no built-in family. Subclass expfam.Family, or "
        "use draws from it as a weighted_sample."
    )
