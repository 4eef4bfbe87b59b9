"""NumPyro's no-U-turn sampler on a whitened posterior, as one compiled program."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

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
from jlogit.bayes._hierarchy import Factor, Hierarchy

# Groups change the shared weights' posterior, so up to this many get a dense mass matrix.
_MAX_DENSE = 50
# The sites whose names start so are positive, and are sampled as logarithms.
_SCALES = ("global", "local", "scale_factor", "group_scale_factor")

_Position = dict[str, Array]


def _effects(hierarchy: Hierarchy, factor: Factor) -> tuple[Array, Array]:
    scales = _sites.group_scale(factor)
    return _sites.group_effects(hierarchy, factor, scales), scales


class _Grouping(NamedTuple):
    """A factor on the rows. `columns` multiply its effects, and are less any `origin`."""

    factor: Factor
    groups: Array
    origin: Array | None
    columns: Array
    centring: _centring.Centring


class _Target:
    """The posterior density in the sampler's coordinates, named after the model's sites."""

    def __init__(self, hierarchy: Hierarchy, rows: Rows, groups: Any) -> None:
        self.hierarchy = hierarchy
        self.base, self.rows, self.origin = _rows.centred(
            _priors.base_of(hierarchy.prior), rows, is_on_centred=hierarchy.is_centred
        )
        prior = hierarchy.prior
        tails = prior if _priors.is_student_t(prior) and hierarchy.learn_scale is None else None
        self.pilot = _whitening.pilot_of(self.base, self.rows, tails)
        self.stand_in = _whitening.stand_in(self.pilot)
        self.pilot_scores = self.pilot.evidence.scores(self.pilot.guide.loc)
        # Only differences matter, and float32 would lose them in a total over many rows.
        self.baseline = self.log_likelihoods(self.pilot_scores)
        self.groupings = [
            self._grouping(factor, rows.x, groups[:, k])
            for k, factor in enumerate(hierarchy.factors)
        ]

    def _grouping(self, factor: Factor, x: Any, groups: Array) -> _Grouping:
        origin = _hierarchy.group_origin(self.hierarchy, factor, self.origin)
        columns = less(_hierarchy.varying_columns(x, factor.slopes, self.base.loc.dtype), origin)
        centring = _centring.centring_of(
            self.pilot.evidence,
            self.pilot_scores,
            columns * factor.scale,
            class_indices(groups, factor.num_groups),
            factor.num_groups,
        )
        return _Grouping(factor, groups, origin, columns, centring)

    def log_likelihoods(self, scores: Array) -> Array:
        # Nothing holds back the scores of a row of weight zero, so its loss could overflow.
        likelihood, scores = self.base.likelihood, jnp.where(self.rows.weight > 0, scores.T, 0)
        return likelihood.log_prob(likelihood.constrain(scores), self.rows.y)

    def fit(self, scores: Array) -> Array:
        """The log-likelihood, less the pilot's."""
        return weighted(self.rows.weight, self.log_likelihoods(scores) - self.baseline).sum()

    def priors(self) -> None:
        _sites.feature_factors(self.hierarchy)
        _sites.whitened(self.hierarchy)
        for factor in self.hierarchy.factors:
            _effects(self.hierarchy, factor)

    def at(self, sites: _Position, part: Any, *more: Any) -> Any:
        return handlers.substitute(part, sites)(self.hierarchy, *more)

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
        for factor, _, _, columns, _ in self.groupings:
            # On a column of large values, the prior's own spread would saturate the link.
            sds = factor.scale * jnp.abs(columns).max(0, initial=0)
            position[f"group_scale_factor{factor.suffix}"] -= jnp.log1p(sds)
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
        logs = {name: value for name, value in position.items() if name.startswith(_SCALES)}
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
        # Each factor moves against the shared weights and the coarser factors, so the Jacobian is
        # triangular.
        drawn = {}
        for factor, groups, _, columns, centring in sorted(
            self.groupings, key=lambda grouping: grouping.factor.num_groups
        ):
            name, spread = f"group_whitened{factor.suffix}", f"group_scale_factor{factor.suffix}"
            change = base.likelihood.lower(scores - self.pilot_scores, 1)
            sites[name], volume = centring.place(position[name], sites[spread], change)
            log_jacobian += volume
            effects, _ = drawn[name] = self.at(sites, _effects, factor)
            scores += base.likelihood.lift(_hierarchy.group_scores(effects, columns, groups), 1)
        energy = -(self.fit(scores) + log_density(self.priors, (), {}, sites)[0] + log_jacobian)

        # The draw and the sites are for the columns as given.
        if factors is None and self.pilot.posterior is not None:
            # On a large column, the whitened weights have rounded away the classes' differences.
            weights = belief.colour(self.pilot.posterior, position["whitened"])
        else:
            weights = belief.colour(base, scaled)
        if self.origin is not None:
            weights = layout.uncentred(base.likelihood, weights, self.origin)
        if hierarchy.is_centred:
            count = belief.num_coefficients(base)
            intercept = weights[count:] / belief.marginal_sds(base)[count:]
            sites |= _sites.split_whitened(hierarchy, whitened.at[count:].set(intercept))
        all_effects, spreads = [], []
        for factor, _, origin, _, _ in self.groupings:
            effects, spread = drawn[name := f"group_whitened{factor.suffix}"]
            if origin is not None:
                shift = (_sites.along_effects(origin, effects) * effects).sum(1)
                effects = effects.at[:, 0].subtract(shift)
                sites[name] = effects / _sites.along_effects(spread, effects)
            all_effects.append(effects)
            spreads.append(spread)
        slopes = hierarchy.as_given([factor.slopes for factor in hierarchy.factors]) or ()
        by_group = map(hierarchy.as_given, (all_effects, spreads))
        draw = Draws(belief.to_model(base, weights), coef_scale, *by_group, slopes=slopes)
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
    origins = hierarchy.as_given([grouping.origin for grouping in target.groupings])
    origins = jax.tree.map(lambda own: jnp.broadcast_to(own, (*energy.shape, len(own))), origins)
    draws = dataclasses.replace(draws, group_origin=origins)
    sites = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), sites)
    return Chains(draws, r_hat, ess, max_r_hat, min_ess, diverging, energy, num_steps, sites)


def _diagnostics(draws: Draws) -> tuple[Any, ...]:
    """The weights' R-hat and effective sample size, and the worst of each over all of `draws`."""
    _, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0, 0], draws))
    r_hat, ess = diagnose(jax.vmap(jax.vmap(lambda draw: ravel_pytree(draw)[0]))(draws))
    poison = 0 * r_hat.sum()
    return unravel(r_hat).models, unravel(ess).models, r_hat.max() + poison, ess.min() + poison
