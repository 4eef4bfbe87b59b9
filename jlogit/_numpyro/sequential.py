"""Sequential variational inference on any NumPyro model: each posterior is the next prior."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt32
from numpyro import handlers, infer
from numpyro.infer import autoguide
from numpyro.infer.autoguide import AutoMultivariateNormal

from jlogit._core import checks, control, status
from jlogit._core.arrays import AnyArray, is_traced, matmul
from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit._numpyro import ascent, batches, guide, sites
from jlogit._numpyro.batches import Batch

TOL, MAX_STEPS = 0.03, 10_000
# Whether each guide's latents are independent.
_IS_DIAGONAL = {
    autoguide.AutoNormal: True,
    autoguide.AutoDiagonalNormal: True,
    autoguide.AutoMultivariateNormal: False,
    autoguide.AutoLowRankMultivariateNormal: False,
}
# A step of a full covariance takes cubic time. Up to the first size it is cheap enough to serve a
# diagonal guide too, whose own steps crawl along strong correlations.
_ALWAYS_DENSE, _MOST_DENSE = 512, 4096
# The first guide is this share of the prior's width, since a wide one makes scores overflow.
_FIRST_WIDTH = 0.2
_FEWEST_PAIRS, _MOST_PAIRS = 16, 64
# The most steps for the integral of a prior, whose error is the square of the guide's.
_MASS_STEPS = 100


@record
class SequentialState:
    """The state of `SequentialSVI`. Its size does not depend on the rows seen.

    Attributes:
        loc: The mean of the global sites, unconstrained, flattened and joined in order.
        root: The lower Cholesky factor of their covariance or, for a diagonal guide, their
            standard deviations.
        num_batches: How many have been learned. At 0 the belief is the model's own prior, and
            `loc` and `root` mean nothing.
        key: The seed of the next update.
        arguments: The shapes of the batch given to `init`, with the values of only those arrays
            that the global sites' priors depend on. `sample` runs the model on them.
        sites: The name and unconstrained shape of each global site.
        local: The names of the sites that each batch has for itself.
    """

    loc: Float[Array, " latents"]
    root: Float[Array, "latents latents"] | Float[Array, " latents"]
    num_batches: Int[Array, ""]
    key: UInt32[Array, " 2"]
    arguments: Batch
    sites: tuple[tuple[str, tuple[int, ...]], ...] = static()
    local: tuple[str, ...] = static()


@record
class SequentialInfo(status.Result):
    """How the update on one batch ended.

    Attributes:
        status: A `Status` code; see `converged` and `explain`.
        log_evidence: An estimate of the batch's ELBO, a lower bound on the log of its probability
            given the earlier batches.
        error: What is compared with `tol`, in posterior standard deviations.
        num_steps: The steps of SVI.
    """

    status: Int[Array, ""]
    log_evidence: Float[Array, ""]
    error: Float[Array, ""]
    num_steps: Int[Array, ""]

    def _explain(self, status: Status) -> str:
        if status == Status.CONVERGED:
            return f"converged in {self.num_steps} steps."
        if status == Status.INVALID_INPUT:
            return "the batch was not learned; outside jit and vmap, update names the cause."
        if status == Status.IMPRECISE:
            return (
                "a latent is so far from zero, for its standard deviation, that rounding limits "
                "the fit; centre the data, or enable float64."
            )
        return (
            f"the batch did not converge in {self.num_steps} steps, and its error is about "
            f"{self.error:.2g} standard deviations; raise max_steps or num_particles, centre the "
            "data, or reparameterise the model."
        )


@record
class _Settings:
    """What a compiled update depends on, so that equal engines share it."""

    forgetting: AnyArray
    tol: AnyArray
    max_steps: AnyArray
    model: sites.Model = static()
    optimizer: Any = static()
    pick: Any = static()
    num_pairs: int | None = static()
    may_forget: bool = static()


class SequentialSVI:
    """Learns a NumPyro model batch by batch, with each posterior as the next prior.

    The first batch is fitted under the model's own priors. After that, the Gaussian posterior of
    the unconstrained global sites, with its correlations, takes the place of those priors. Each
    fit runs `numpyro.infer.SVI` with an optax optimiser until it has converged.

    Arrays and floats among the model's arguments are traced, so an update compiles once for their
    shapes. Ints, strings and other values are compiled in.

    Args:
        model: A NumPyro model of one batch, with continuous latent sites and no `numpyro.param`.
        guide: The class whose form the posterior has. `AutoNormal` and `AutoDiagonalNormal` keep
            no correlations. `AutoMultivariateNormal` and `AutoLowRankMultivariateNormal` keep them
            all. The `init_loc_fn` of an instance or a `functools.partial` starts the first batch.
        optimizer: One of optax's or NumPyro's. It sees natural gradients, and its steps are in
            posterior standard deviations. The default needs no tuning.
        forgetting: The share of the evidence so far that is dropped before each batch, from 0 to
            1. The prior is then ``posterior ** (1 - forgetting) * model's prior ** forgetting``.
        local: The latent sites that each batch has for itself. By default they are those whose
            shape follows the number of rows.
        tol: The error at which a batch has converged, in posterior standard deviations.
        max_steps: The most steps for a batch.
        num_particles: Draws for each step, rounded up to antithetic pairs. The default is from 32
            to 128, and grows with the number of global latents.

    Examples:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> def model(y):
        ...     numpyro.sample("y", Normal(numpyro.sample("mean", Normal(0.0, 1.0)), 1.0), obs=y)
        >>> svi = SequentialSVI(model)
        >>> state = svi.init(jax.random.key(0), np.zeros(2))
        >>> for batch in np.array([[1.0, 2.0], [3.0, 4.0]]):
        ...     state, info = svi.update(state, batch)
        >>> round(float(state.loc[0]), 1), bool(info.converged)
        (2.0, True)
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Any = AutoMultivariateNormal,
        optimizer: Any = None,
        *,
        forgetting: float = 0.0,
        local: Sequence[str] | None = None,
        tol: float | None = None,
        max_steps: int | None = None,
        num_particles: int | None = None,
    ) -> None:
        if not callable(model):
            raise ValueError(f"model is a {type(model).__name__}; pass a NumPyro model.")
        self._is_diagonal, pick = read_guide(guide, model)
        self._local = local if local is None else (local,) if type(local) is str else tuple(local)
        share = checks.real("forgetting", forgetting)
        if share.shape or not (is_traced(share) or 0 <= share <= 1):
            raise ValueError(f"forgetting is {forgetting}; give one number from 0 to 1.")
        tolerance, limit = checks.stopping(TOL if tol is None else tol, max_steps, MAX_STEPS)
        assert tolerance is not None
        pairs = None
        if num_particles is not None:
            pairs = (checks.count("num_particles", num_particles) + 1) // 2
        optimizer = checked_optimizer(optimizer)
        forgets = is_traced(share) or bool(share > 0)
        self._settings = _Settings(share, tolerance, limit, model, optimizer, pick, pairs, forgets)

    def init(self, key: Array, /, *args: Any, **kwargs: Any) -> SequentialState:
        """The state before any batch. The model's arguments give shapes, and are not learned."""
        checks.key(key)
        model, batch = self._settings.model, batches.read(args, kwargs)
        layout, local = control.default_promotion(sites.carried)(model, batch, self._local)
        size = sites.size_of(layout)
        if size > _MOST_DENSE and not self._is_diagonal:
            raise ValueError(
                f"a full covariance of {size:,} global latents is past the limit of "
                f"{_MOST_DENSE:,}; pass guide=AutoNormal."
            )
        root = np.ones(size) if self._is_diagonal else np.eye(size)
        loc, root, count = jax.device_put((np.zeros(size), root, np.int32(0)))
        state = SequentialState(loc, root, count, _seed(key), batch, layout, local)

        def draw(batch: Batch) -> dict[str, Array]:
            return _draw(model, dataclasses.replace(state, arguments=batch), key)

        arguments = batches.needed_by(control.default_promotion(draw), batch)
        return dataclasses.replace(state, arguments=arguments)

    def update(
        self, state: SequentialState, /, *args: Any, **kwargs: Any
    ) -> tuple[SequentialState, SequentialInfo]:
        """Learn one batch, given as the model's arguments.

        A batch that does not converge is kept as far as it got, and outside a trace it warns. One
        whose log-density is not finite raises `ValueError`; under a trace it leaves the belief as
        it was, and has the status `INVALID_INPUT`.
        """
        self._check(state)
        batch = batches.read(args, kwargs)
        after, info = _update(self._settings, state, batch)
        if status.has_failed(info):
            if np.asarray(info.status) == Status.INVALID_INPUT.value:
                _raise_cause(self._settings, state, batch)
            status.warn(info.explain())
        return after, info

    def sample(
        self, key: Array, state: SequentialState, shape: int | tuple[int, ...] = ()
    ) -> dict[str, Array]:
        """Draws of the global sites, constrained and stacked along `shape`, for `Predictive`."""
        checks.key(key)
        self._check(state)
        return _sample(self._settings, key, state, checks.shape("shape", shape))

    def _check(self, state: Any) -> None:
        if not isinstance(state, SequentialState):
            raise ValueError(
                f"state is a {type(state).__name__}; get one from svi.init(key, *batch)."
            )
        shape = (sites.size_of(state.sites),) * (1 if self._is_diagonal else 2)
        if np.shape(state.root) != shape or np.ndim(state.loc) != 1:
            raise ValueError(
                f"state.root has shape {np.shape(state.root)}, and this guide needs {shape}; use "
                "the guide that made the state, and for a stack of states use vmap."
            )


def read_guide(given: Any, model: sites.Model) -> tuple[bool, Any]:
    """Whether a guide is diagonal, and any strategy for first values that it was given."""
    kind: Any = getattr(given, "func", given)
    made: Any = given
    if not isinstance(given, autoguide.AutoGuide):
        try:
            # A guide that was written by hand must not add its sites to a trace.
            with handlers.block():
                made = given(model)
        except Exception:
            if kind in _IS_DIAGONAL:
                raise
    if type(made) not in _IS_DIAGONAL:
        kind = type(made) if isinstance(made, autoguide.AutoGuide) else kind
        raise ValueError(
            f"the guide {getattr(kind, '__name__', repr(kind))} is not one whose posterior can "
            f"become the next prior; pass one of {', '.join(g.__name__ for g in _IS_DIAGONAL)}."
        )
    pick = None if made.init_loc_fn is infer.init_to_uniform else made.init_loc_fn
    return _IS_DIAGONAL[type(made)], pick


def checked_optimizer(optimizer: Any) -> Any:
    is_numpyros = hasattr(optimizer, "eval_and_update")
    if not (
        optimizer is None or is_numpyros or isinstance(optimizer, optax.GradientTransformation)
    ):
        raise ValueError(f"optimizer is {optimizer!r}; pass one such as optax.adam(0.05), or None.")
    return optimizer


def _as_optax(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        after = optimizer.update(updates, state)
        return jax.tree.map(jnp.subtract, *map(optimizer.get_params, (after, state))), after

    return optax.GradientTransformation(optimizer.init, update)


@control.jit
def _seed(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


def _keys(state: SequentialState) -> Array:
    return jax.random.split(jax.random.wrap_key_data(state.key, impl="threefry2x32"), 3)


def _start(settings: _Settings, state: SequentialState, batch: Batch) -> tuple[guide.Guide, Any]:
    """The first guide of a batch, and the layout of all its latents."""
    model, key, size = settings.model, _keys(state)[0], len(state.loc)
    local = sites.local_layout(model, batch, state.sites, state.local)
    loc, spread = sites.start(model, batch, key, state.sites, {}, settings.pick)
    root = _FIRST_WIDTH * (spread if state.root.ndim == 1 else jnp.diag(spread))
    loc, root = control.select(state.num_batches == 0, (loc, root), (state.loc, state.root))
    rest = jnp.zeros(0), jnp.zeros(0)
    if local:
        rest = sites.start(model, batch, key, local, sites.unpacked(state.sites, loc), None)
    parts = (part.astype(state.loc.dtype) for part in (jnp.append(loc, rest[0]), root, rest[1]))
    is_dense = state.root.ndim == 2 or size <= _ALWAYS_DENSE
    return guide.starting_at(*parts, is_dense=is_dense), state.sites + local


def _moved_supports(model: sites.Model, state: SequentialState, batch: Batch) -> dict[str, Array]:
    """For each global site, whether `batch` gives its unconstrained value another meaning."""
    values = sites.unpacked(state.sites, state.loc)
    here, there = (sites.constrained(model, b, values) for b in (batch, state.arguments))
    return jax.tree.map(lambda a, b: ~jnp.allclose(a, b, atol=0, equal_nan=True), here, there)


def _log_mass(
    key: Array, log_prior: Callable[..., Array], state: SequentialState, is_mixed: Array, pairs: int
) -> Array:
    """The log of the integral of a batch's prior, which is below 0 where forgetting mixes two."""
    is_dense = state.root.ndim == 2
    start = guide.starting_at(state.loc, state.root, state.loc[:0], is_dense=is_dense)
    options = {"optimizer": ascent.default_optimizer(start, pairs), "num_pairs": pairs, "tol": TOL}
    steps = jnp.where(is_mixed, _MASS_STEPS, 0).astype(jnp.int32)
    return ascent.maximise(key, log_prior, start, len(state.loc), max_steps=steps, **options).elbo


@control.jit
def _update(
    settings: _Settings, state: SequentialState, batch: Batch
) -> tuple[SequentialState, SequentialInfo]:
    model, size, (_, key, next_key) = settings.model, len(state.loc), _keys(state)
    start, layout = _start(settings, state, batch)
    is_share = (settings.forgetting >= 0) & (settings.forgetting <= 1)
    share = jnp.where(state.num_batches == 0, 1, settings.forgetting).astype(state.loc.dtype)
    sds = state.root if state.root.ndim == 1 else jnp.diag(state.root)
    constant = jnp.log(sds).sum() + size * math.log(2 * math.pi) / 2

    # At the mean, a slope may be zero by symmetry.
    somewhere = start.at(jax.random.normal(key, start.loc.shape, start.loc.dtype))
    is_idle = sites.idle(model, batch, key, sites.unpacked(layout, somewhere), state.local)

    def prior_and_rest(key: Array, latents: Array) -> tuple[Array, Array]:
        terms = sites.log_densities(model, batch, key, sites.unpacked(layout, latents), is_idle)
        own = sum(terms.pop(name) for name, _ in state.sites)
        carried = -(guide.whitened(state.root, latents[:size] - state.loc) ** 2).sum() / 2
        prior = jnp.where(share > 0, share * own, 0) + (1 - share) * (carried - constant)
        return prior, jnp.asarray(sum(terms.values()))

    def log_joint(key: Array, latents: Array) -> Array:
        return jnp.add(*prior_and_rest(key, latents))

    def log_prior(key: Array, latents: Array) -> Array:
        return prior_and_rest(key, jnp.append(latents, start.loc[size:]))[0]

    pairs = settings.num_pairs or min(max(len(start.root), _FEWEST_PAIRS), _MOST_PAIRS)
    optimizer = _as_optax(settings.optimizer or ascent.default_optimizer(start, pairs))
    limits = {"tol": settings.tol, "max_steps": settings.max_steps.astype(jnp.int32)}
    fit = ascent.maximise(
        key, log_joint, start, size, optimizer=optimizer, num_pairs=pairs, **limits
    )
    loc, root = fit.guide.marginal(size)
    root = guide.mean_field(root) if state.root.ndim == 1 else root
    has_moved = jnp.stack(list(_moved_supports(model, state, batch).values())).any()
    is_bad = ~jnp.isfinite(fit.elbo + loc.sum() + root.sum()) | has_moved | ~is_share
    after = dataclasses.replace(
        state, loc=loc, root=root, num_batches=state.num_batches + 1, key=_seed(next_key)
    )
    outcome = status.outcome(fit.error <= settings.tol, is_bad)
    grain, elbo = fit.guide.grain(size), fit.elbo
    is_coarse = (grain > 1) | ((settings.tol < fit.error) & (fit.error <= grain))
    outcome = jnp.where(is_coarse & ~is_bad, Status.IMPRECISE.value, outcome)
    if settings.may_forget:
        elbo -= _log_mass(key, log_prior, state, (share > 0) & (share < 1), pairs)
    elbo, error = (jnp.where(is_bad, jnp.nan, value) for value in (elbo, fit.error))
    return control.select(is_bad, state, after), SequentialInfo(outcome, elbo, error, fit.num_steps)


@control.jit
def _faults(settings: _Settings, state: SequentialState, batch: Batch) -> tuple[Any, Any]:
    start, layout = _start(settings, state, batch)
    values = sites.unpacked(layout, start.loc)
    terms = sites.log_densities(settings.model, batch, _keys(state)[0], values, {})
    return terms, _moved_supports(settings.model, state, batch)


def _raise_cause(settings: _Settings, state: SequentialState, batch: Batch) -> None:
    terms, has_moved = jax.device_get(_faults(settings, state, batch))
    if moved := [name for name, flag in has_moved.items() if flag]:
        raise ValueError(
            f"the support of the site {moved[0]!r} is not what it was in the batch given to init, "
            "so its posterior cannot be carried forward; give it the same bounds in every batch."
        )
    bad = [repr(name) for name, term in terms.items() if not np.isfinite(term)]
    found = f"log-density of the site {', '.join(bad)}" if bad else "gradient of the log-density"
    raise ValueError(
        f"the {found} is not finite on this batch; drop or replace any NaN, inf or value outside a "
        "site's support."
    )


def _draw(model: sites.Model, state: SequentialState, key: Array) -> dict[str, Array]:
    noise = jax.random.normal(key, state.loc.shape, state.loc.dtype)
    change = state.root * noise if state.root.ndim == 1 else matmul(state.root, noise)
    values = sites.unpacked(state.sites, state.loc + change)
    learned = sites.constrained(model, state.arguments, values)
    prior = sites.prior_draw(model, state.arguments, key, state.sites)
    return control.select(state.num_batches == 0, prior, learned)


@partial(control.jit, static_argnums=3)
def _sample(
    settings: _Settings, key: Array, state: SequentialState, shape: tuple[int, ...]
) -> dict[str, Array]:
    keys = jax.random.split(key, math.prod(shape))
    draws = jax.vmap(partial(_draw, settings.model, state))(keys)
    return jax.tree.map(lambda values: values.reshape(shape + values.shape[1:]), draws)
