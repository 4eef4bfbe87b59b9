"""NumPyro's no-U-turn sampler on a whitened posterior, as one compiled program."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.util import log_density

from jlogit._core import control
from jlogit._core.arrays import AnyArray, class_indices, weighted
from jlogit._data import Rows
from jlogit._gaussian import belief, layout
from jlogit._matrix import less
from jlogit.bayes import _centring, _hierarchy, _priors, _rows, _sites, _whitening
from jlogit.bayes._diagnostics import diagnose
from jlogit.bayes._draws import Chains, Draws
from jlogit.bayes._hierarchy import Hierarchy

# Groups change the shared weights' posterior, so up to this many get a dense mass matrix.
_MAX_DENSE = 50
# These sites are positive, and are sampled as logarithms.
_SCALES = ("global", "local", "scale_factor", "group_scale_factor")

_Position = dict[str, Array]


def _effects(hierarchy: Hierarchy) -> tuple[Array, Array] | tuple[None, None]:
    scales = _sites.group_scale(hierarchy)
    return (None, None) if scales is None else (_sites.group_effects(hierarchy, scales), scales)


class _Target:
    """The posterior density in the sampler's coordinates, named after the model's sites."""

    def __init__(self, hierarchy: Hierarchy, rows: Rows, groups: Any) -> None:
        self.hierarchy, self.groups = hierarchy, groups
        self.base, self.rows, self.origin = _rows.centred(
            _priors.base_of(hierarchy.prior), rows, is_on_centred=hierarchy.is_centred
        )
        prior = hierarchy.prior
        tails = prior if _priors.is_student_t(prior) and hierarchy.learn_scale is None else None
        self.pilot = _whitening.pilot_of(self.base, self.rows, tails)
        self.stand_in = _whitening.stand_in(self.pilot)
        self.group_origin = _hierarchy.group_origin(hierarchy, self.origin)
        self.columns = less(
            _hierarchy.varying_columns(rows.x, hierarchy.slopes, self.base.loc.dtype),
            self.group_origin,
        )
        self.pilot_scores = self.pilot.evidence.scores(self.pilot.guide.loc)
        # Only differences matter, and float32 would lose them in a total over many rows.
        self.baseline = self.log_likelihoods(self.pilot_scores)
        self.centring = None
        if hierarchy.group_scale is not None:
            self.centring = _centring.centring_of(
                self.pilot.evidence,
                self.pilot_scores,
                self.columns * hierarchy.group_scale,
                class_indices(groups, hierarchy.num_groups),
                hierarchy.num_groups,
            )

    def log_likelihoods(self, scores: Array) -> Array:
        # Nothing holds back the scores of a row of weight zero, so its loss could overflow.
        likelihood, scores = self.base.likelihood, jnp.where(self.rows.weight > 0, scores.T, 0)
        return likelihood.log_prob(likelihood.constrain(scores), self.rows.y)

    def fit(self, scores: Array) -> Array:
        """The log-likelihood, less the pilot's."""
        return weighted(self.rows.weight, self.log_likelihoods(scores) - self.baseline).sum()

    def priors(self) -> tuple[Any, ...]:
        return tuple(
            part(self.hierarchy) for part in (_sites.feature_factors, _sites.whitened, _effects)
        )

    def at(self, sites: _Position, part: Any) -> Any:
        return handlers.substitute(part, sites)(self.hierarchy)

    def start(self, key: Array) -> _Position:
        sites = handlers.trace(handlers.seed(self.priors, key)).get_trace()
        shapes = {name: site["value"].shape for name, site in sites.items()}
        shapes.pop("whitened_intercept", None)
        shapes["whitened"] = self.base.loc.shape
        position = {
            name: jax.random.uniform(part, shape, self.base.loc.dtype, -1, 1)
            for (name, shape), part in zip(
                shapes.items(), jax.random.split(key, len(shapes)), strict=True
            )
        }
        position["whitened"] = self.drawn_in(position["whitened"])
        if self.hierarchy.group_scale is not None:
            # On a column of large values, the prior's own spread would saturate the link.
            sds = self.hierarchy.group_scale * jnp.abs(self.columns).max(0, initial=0)
            position["group_scale_factor"] -= jnp.log1p(sds)
        return position

    def drawn_in(self, position: Array) -> Array:
        """`position`, halved until the rows do not rule it out.

        The pilot is too wide on the steep side of separable rows, where a chain would never move.
        """

        def is_ruled_out(position: Array) -> Array:
            loss = -self.fit(self.pilot.place(position)[1])
            return (loss > 10 * (len(position) + 10)) & position.any()

        return control.while_loop(is_ruled_out, lambda position: position / 2, position)

    def evaluate(self, position: _Position) -> tuple[Array, tuple[Draws, _Position]]:
        """Minus the log-density, and the draw and latent sites that `position` stands for."""
        hierarchy, base = self.hierarchy, self.base
        logs = {name: value for name, value in position.items() if name in _SCALES}
        sites = position | {name: jnp.exp(value) for name, value in logs.items()}
        log_jacobian = sum(value.sum() for value in logs.values())
        factors = self.at(sites, _sites.feature_factors)
        if factors is None:
            whitened, scores = self.pilot.place(position["whitened"])
            scaled, coef_scale = whitened, None
        else:
            spread = _sites.weight_factors(hierarchy, factors)
            whitened, volume = self.stand_in.place(position["whitened"], spread)
            scaled, coef_scale = whitened * spread, factors * _priors.feature_scales(base)
            scores, log_jacobian = self.pilot.scores(scaled), log_jacobian + volume
        sites |= _sites.split_whitened(hierarchy, whitened)
        if self.centring is not None:
            change = base.likelihood.lower(scores - self.pilot_scores, 1)
            sites["group_whitened"], volume = self.centring.place(
                position["group_whitened"], sites["group_scale_factor"], change
            )
            log_jacobian += volume
        effects, group_scale = self.at(sites, _effects)
        if effects is not None:
            scores += base.likelihood.lift(
                _hierarchy.group_scores(effects, self.columns, self.groups), 1
            )
        energy = -(self.fit(scores) + log_density(self.priors, (), {}, sites)[0] + log_jacobian)

        # The draw and the sites are for the columns as given.
        weights = belief.colour(base, scaled)
        if self.origin is not None:
            weights = layout.uncentred(base.likelihood, weights, self.origin)
        if hierarchy.is_centred:
            count = belief.num_coefficients(base)
            intercept = weights[count:] / belief.marginal_sds(base)[count:]
            sites |= _sites.split_whitened(hierarchy, whitened.at[count:].set(intercept))
        if effects is not None and self.group_origin is not None:
            shift = (_sites.along_effects(self.group_origin, effects) * effects).sum(1)
            effects = effects.at[:, 0].subtract(shift)
            sites["group_whitened"] = effects / _sites.along_effects(group_scale, effects)
        model = belief.to_model(base, weights)
        draw = Draws(model, coef_scale, effects, group_scale, slopes=hierarchy.slopes)
        return energy, (draw, sites)


@partial(control.jit, static_argnames=("num_chains", "num_warmup", "num_samples", "max_tree_depth"))
def run(
    key: Array,
    hierarchy: Hierarchy,
    rows: Rows,
    groups: AnyArray | None,
    target_accept: Any,
    *,
    num_chains: int,
    num_warmup: int,
    num_samples: int,
    max_tree_depth: int,
) -> Chains:
    base = _priors.base_of(hierarchy.prior)
    clean, is_skipped = rows.cleaned(base.likelihood, base.loc.dtype)
    target = _Target(hierarchy, clean, groups)
    is_dense = groups is not None and len(base.loc) <= _MAX_DENSE

    def chain(key: Array) -> tuple[Any, ...]:
        kernel = NUTS(
            potential_fn=lambda position: target.evaluate(position)[0],
            target_accept_prob=jnp.asarray(target_accept, base.loc.dtype),  # pyright: ignore[reportArgumentType]
            dense_mass=[("whitened",)] if is_dense else False,  # pyright: ignore[reportArgumentType]
            max_tree_depth=max_tree_depth,
        )

        def step(state: Any, _: None) -> tuple[Any, tuple[Array, ...]]:
            state = kernel.sample(state, (), {})
            return state, (state.z, state.diverging, state.energy, state.num_steps)

        first, second = jax.random.split(key)
        state = kernel.init(first, num_warmup, target.start(second), (), {})
        _, history = control.scan(step, state, length=num_warmup + num_samples)
        positions, *stats = jax.tree.map(lambda leaf: leaf[num_warmup:], history)
        return lax.map(lambda position: target.evaluate(position)[1], positions), *stats

    drawn, diverging, energy, num_steps = jax.vmap(chain)(jax.random.split(key, num_chains))
    is_bad = is_skipped.any() | jnp.isnan(energy).any()
    draws, sites = jax.tree.map(lambda leaf: jnp.where(is_bad, jnp.nan, leaf), drawn)
    r_hat, ess, max_r_hat, min_ess = _diagnostics(draws)
    if target.group_origin is not None:
        origin = jnp.broadcast_to(target.group_origin, draws.group_scale.shape)
        draws = dataclasses.replace(draws, group_origin=origin)
    sites = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), sites)
    return Chains(draws, r_hat, ess, max_r_hat, min_ess, diverging, energy, num_steps, sites)


def _diagnostics(draws: Draws) -> tuple[Any, ...]:
    """The weights' R-hat and effective sample size, and the worst of each over all of `draws`."""
    _, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0, 0], draws))
    r_hat, ess = diagnose(jax.vmap(jax.vmap(lambda draw: ravel_pytree(draw)[0]))(draws))
    poison = 0 * r_hat.sum()
    return unravel(r_hat).models, unravel(ess).models, r_hat.max() + poison, ess.min() + poison
