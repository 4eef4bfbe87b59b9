"""A posterior given by draws, and what a sampler reports about them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.records import record, static
from jlogit._core.status import Result, Status
from jlogit._data import frames
from jlogit.regression import Logistic

MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100


class FactorDraws(NamedTuple):
    """One factor's part of the group fields of `Draws`."""

    effects: Array
    scale: Array
    slopes: tuple[int, ...]
    origin: Array | None


@record
class Draws:
    """Draws from a posterior. Every array starts with the axes ``(chains, draws)``.

    If the model has a list of factors, `slopes` and the three group fields are tuples, with an
    entry for each factor.

    Attributes:
        models: The weights that all groups share.
        coef_scale: Each feature's prior scale, if it was learned.
        group_effects: What each group adds to its effects: the intercept, then the coefficients
            of the columns in `slopes`.
        group_scale: The standard deviation of each effect among groups.
        group_origin: If given, the effects are independent, and of that standard deviation, on
            the columns less this: 0 for the intercept, then the means of the columns in `slopes`.
    """

    models: Logistic
    coef_scale: Float[Array, "chains draws features"] | None = None
    group_effects: Float[Array, "chains draws groups effects *classes"] | Any = None
    group_scale: Float[Array, "chains draws effects"] | Any = None
    slopes: tuple[Any, ...] = static((), kw_only=True)
    group_origin: Float[Array, "chains draws effects"] | Any = dataclasses.field(
        default=None, kw_only=True
    )

    @property
    def mean(self) -> Logistic:
        """The mean of each weight. To predict, use `bayes.predict_proba` and not this model."""
        return self._reduced(jnp.mean)

    @property
    def std(self) -> Logistic:
        """The standard deviation of each weight."""
        return self._reduced(jnp.std)

    def _reduced(self, statistic: Any) -> Logistic:
        # Counted from the end, so that a stack of posteriors from vmap works too.
        end = np.ndim(self.models.intercept) - len(self.models.likelihood.coef_shape)
        model = jax.tree.map(lambda leaf: statistic(leaf, axis=(end - 2, end - 1)), self.models)
        return frames.attached(model, self.models.feature_names)


@record
class Chains(Result):
    """The result of a sampler.

    Attributes:
        r_hat: Each weight's rank-normalised split R-hat, near 1 if the chains agree.
        ess: Each weight's bulk effective sample size.
        max_r_hat: The worst R-hat of anything in `posterior`, scales and group effects included.
        min_ess: Likewise the worst effective sample size.
        diverging: Whether the trajectory to each draw broke down, which biases the result.
        energy: The Hamiltonian at each draw, up to a constant.
        num_steps: The leapfrog steps that each draw took.
        latent_sites: The draws as the latent sites of `numpyro_model` or `hierarchical_model`,
            for NumPyro's `Predictive` and `log_likelihood`. As in `MCMC.get_samples`, the chains
            are joined along one first axis.
    """

    posterior: Draws
    r_hat: Logistic
    ess: Logistic
    max_r_hat: Float[Array, ""]
    min_ess: Float[Array, ""]
    diverging: Bool[Array, "chains draws"]
    energy: Float[Array, "chains draws"]
    num_steps: Int[Array, "chains draws"]
    latent_sites: dict[str, Array] | None = None

    @property
    def num_divergences(self) -> Int[Array, ""]:
        return self.diverging.sum((-2, -1))

    @property
    def status(self) -> Int[Array, ""]:
        """Converged means no divergences, no R-hat above 1.01, and 100 effective draws a chain."""
        is_long_enough = self.min_ess >= MIN_ESS_PER_CHAIN * self.diverging.shape[-2]
        has_mixed = (self.num_divergences == 0) & (self.max_r_hat <= MAX_R_HAT) & is_long_enough
        status = jnp.where(has_mixed, Status.CONVERGED.value, Status.UNMIXED.value)
        is_bad = jnp.isnan(self.posterior.mean.intercept).reshape(*status.shape, -1).any(-1)
        return jnp.where(is_bad, Status.INVALID_INPUT.value, status)

    def _explain(self, status: Status) -> str:
        least = MIN_ESS_PER_CHAIN * len(self.diverging)
        faults = {
            f"{self.num_divergences} of {self.diverging.size} draws diverged, so raise "
            "target_accept or narrow the prior": self.num_divergences > 0,
            f"R-hat reaches {self.max_r_hat:.3f}, so raise num_warmup and "
            "num_samples": not self.max_r_hat <= MAX_R_HAT,
            f"an effective sample size is {self.min_ess:.0f}, below {least}, so raise "
            "num_samples": not self.min_ess >= least,
        }
        if status == Status.CONVERGED:
            return f"converged, with an effective sample size of at least {self.min_ess:.0f}."
        if status == Status.INVALID_INPUT:
            return "NUTS gave NaN: the input holds a bad value, or a score overflows; rescale x."
        return f"NUTS may be inaccurate: {'; '.join(f for f, holds in faults.items() if holds)}."


def checked(name: str, draws: Draws, width: int | None = None) -> Draws:
    """`draws`, if they are one posterior and fit rows of `width` features."""
    shape, classes = np.shape(draws.models.coef), draws.models.likelihood.coef_shape
    if len(shape) != 3 + len(classes) or 0 in shape[:2]:
        axes = "chains, draws, features" + ", classes" * len(classes)
        raise ValueError(f"{name} has coef {shape}, expected ({axes}); for a stack use vmap.")
    if width is not None and width != shape[2]:
        raise ValueError(f"x has {width} features but {name} has {shape[2]}.")
    return draws


def num_listed(draws: Draws) -> int | None:
    """The number of factors, if they were given as a list."""
    return len(draws.group_effects) if isinstance(draws.group_effects, tuple) else None


def factors(draws: Draws) -> list[FactorDraws]:
    fields = draws.group_effects, draws.group_scale, draws.slopes, draws.group_origin
    if (count := num_listed(draws)) is None:
        return [] if draws.group_effects is None else [FactorDraws(*fields)]
    parts = zip(*(field or [None] * count for field in fields), strict=True)
    return [FactorDraws(*part) for part in parts]


def pooled(draws: Draws) -> Draws:
    """`draws` with one axis for the draws of all chains."""
    count = np.prod(np.shape(draws.models.coef)[:2])
    return jax.tree.map(lambda leaf: jnp.reshape(leaf, (count, *np.shape(leaf)[2:])), draws)
