"""Reading a user's model: which latent sites it has, where to start them, and their log-density.

Latents are unconstrained here, as in NumPyro's autoguides. A global site is carried from batch to
batch, and a local one belongs to its batch alone.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import ExpandedDistribution, MaskedDistribution, biject_to

from jlogit._numpyro import batches
from jlogit._numpyro.batches import Batch

Model = Callable[..., Any]
Site = dict[str, Any]
# The names and unconstrained shapes of sites, in their order in a vector.
Layout = tuple[tuple[str, tuple[int, ...]], ...]

# Of this many draws from a prior, the second and the last but one span about 2.4 of its sds.
_NUM_DRAWS, _SPAN = 16, 2.4


class _Survey(NamedTuple):
    """The shapes of the latent and the observed sites, and the plates around each."""

    latent: dict[str, tuple[int, ...]]
    observed: dict[str, tuple[int, ...]]
    plates: dict[str, set[str]]


def size_of(layout: Layout) -> int:
    return sum(math.prod(shape) for _, shape in layout)


def unpacked(layout: Layout, vector: Array) -> dict[str, Array]:
    ends = np.cumsum([math.prod(shape) for _, shape in layout])
    parts = zip(layout, jnp.split(vector, ends[:-1]), strict=True)
    return {name: part.reshape(shape) for (name, shape), part in parts}


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _transform(site: Site) -> Any:
    return biject_to(site["fn"].support)


def _free_shape(site: Site) -> tuple[int, ...]:
    shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
    return tuple(_transform(site).inverse_shape(shape))


def _trace(model: Model, batch: Batch, key: Array, value_of: Callable[[Site], Any]) -> Any:
    """One run, hidden from any handler outside, with the latents that `value_of` gives."""

    def substituted(site: Site) -> Any:
        return value_of(site) if _is_latent(site) else None

    seeded = handlers.substitute(handlers.seed(model, key), substitute_fn=substituted)
    with handlers.block(), handlers.trace() as trace:
        batches.call(seeded, batch)
    return trace


def _at(values: dict[str, Array], otherwise: Callable[[Site], Any]) -> Callable[[Site], Any]:
    return lambda site: (
        _transform(site)(values[site["name"]]) if site["name"] in values else otherwise(site)
    )


def _feasible(site: Site) -> Array:
    name, support = site["name"], site["fn"].support
    if support.is_discrete:
        raise ValueError(
            f"the latent site {name!r} is discrete, and a Gaussian cannot carry it forward. Sum it "
            "out, as MixtureSameFamily does, or if it is data, pass its values."
        )
    try:
        return _transform(site)(jnp.zeros(_free_shape(site)))
    except NotImplementedError:
        raise ValueError(
            f"the latent site {name!r} has the support {support}, which NumPyro cannot map to "
            "real numbers; reparameterise it."
        ) from None


def _survey(model: Model, batch: Batch) -> _Survey:
    found = _Survey({}, {}, {})

    def run(batch: Batch) -> None:
        trace = _trace(model, batch, jax.random.key(0), _feasible)
        for name, site in trace.items():
            if site["type"] in ("param", "mutable"):
                raise ValueError(
                    f"{name!r} is a {site['type']} site, which has no posterior to carry forward; "
                    "give it a prior with numpyro.sample, or fix it with handlers.substitute and "
                    "handlers.block."
                )
            if site["type"] != "sample":
                continue
            found.plates[name] = {frame.name for frame in site["cond_indep_stack"]}
            if site["is_observed"]:
                found.observed[name] = jnp.shape(site["fn"].log_prob(site["value"]))
                continue
            for frame in site["cond_indep_stack"]:
                if frame.name in trace and trace[frame.name]["args"][0] != frame.size:
                    raise ValueError(
                        f"the latent site {name!r} is in the subsampled plate {frame.name!r}; "
                        "leave out subsample_size, and pass smaller batches."
                    )
            found.latent[name] = tuple(_transform(site).inverse_shape(jnp.shape(site["value"])))

    jax.eval_shape(run, batch)
    return found


def _local_names(model: Model, batch: Batch, survey: _Survey) -> set[str]:
    """The latents that grow with the batch or, if it cannot, share an observed site's plates."""
    sizes = {np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf)}
    stacks = [survey.plates[name] for name in survey.observed if survey.plates[name]]
    grown = []
    for size in sizes:
        longer = batches.resized(batch, size, size + 1)
        # An int may be the number of rows by chance, so plates are better evidence.
        for other in [longer] if stacks else [longer, batches.recounted(longer, size, size + 1)]:
            # Whatever the model raises, it says only that this axis is not free to change.
            with contextlib.suppress(Exception):
                grown.append(_survey(model, other))
                break
    if grown := [other for other in grown if other.observed != survey.observed]:
        return {n for n, s in survey.latent.items() if any(o.latent.get(n) != s for o in grown)}
    return {n for n in survey.latent if any(stack <= survey.plates[n] for stack in stacks)}


def carried(
    model: Model, batch: Batch, local: tuple[str, ...] | None
) -> tuple[Layout, tuple[str, ...]]:
    """The global sites, and the names of the local ones, which are worked out if not given."""
    survey = _survey(model, batch)
    names = _local_names(model, batch, survey) if local is None else set(local)
    if unknown := sorted(names - survey.latent.keys()):
        raise ValueError(f"local names {unknown}; the latent sites are {list(survey.latent)}.")
    layout = tuple((name, shape) for name, shape in survey.latent.items() if name not in names)
    if not size_of(layout):
        raise ValueError(
            f"the model has no latent site to carry forward; its local ones are {sorted(names)}. "
            "If every batch shares them, pass local=()."
        )
    return layout, tuple(sorted(names))


def local_layout(model: Model, batch: Batch, layout: Layout, local: tuple[str, ...]) -> Layout:
    """The local sites of this batch, if its global ones are those of `layout`."""
    found, expected = _survey(model, batch).latent, dict(layout)
    for name in sorted((found.keys() | expected.keys()) - set(local)):
        if found.get(name) != expected.get(name):
            shapes = (f"of shape {s[name]}" if name in s else "absent" for s in (found, expected))
            raise ValueError(
                "the latent site {!r} is {} in this batch, and {} in the state. If it is data, "
                "pass its values; if each batch has its own, name it in local.".format(
                    name, *shapes
                )
            )
    return tuple((name, shape) for name, shape in found.items() if name in local)


def _prior_range(site: Site) -> tuple[Array, Array]:
    """The point nearest to zero in the bulk of a site's prior, and about its standard deviation."""
    zeros = jnp.zeros(_free_shape(site))
    shape = (_NUM_DRAWS, *(site["kwargs"].get("sample_shape") or ()))
    try:
        draws = site["fn"].sample(jax.random.key(0), shape)
    except NotImplementedError:
        return zeros, zeros + 1
    ordered = jnp.sort(_transform(site).inv(draws), axis=0)
    low, high = ordered[1], ordered[-2]
    is_sound = jnp.isfinite(high - low) & (high > low)
    centre, spread = jnp.clip(0, low, high), (high - low) / _SPAN
    return jnp.where(is_sound, centre, 0), jnp.where(is_sound, spread, 1)


def start(
    model: Model, batch: Batch, key: Array, layout: Layout, known: dict[str, Array], pick: Any
) -> tuple[Array, Array]:
    """A first mean and scale for the sites of `layout`, each given the sites before it.

    `pick` is one of NumPyro's strategies for a first value, or None.
    """

    def first_value(site: Site) -> Array:
        return pick(site) if pick else _transform(site)(_prior_range(site)[0])

    trace = _trace(model, batch, key, _at(known, first_value))
    sites = [trace[name] for name, _ in layout]
    ranges = [_prior_range(site) for site in sites]
    locs = [
        _transform(site).inv(site["value"]) if pick else centre
        for site, (centre, _) in zip(sites, ranges, strict=True)
    ]
    scales = [spread for _, spread in ranges]
    return tuple(jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, v)]) for v in (locs, scales))  # pyright: ignore[reportReturnType]


def _unmasked(fn: Any) -> tuple[Any, bool]:
    """A distribution without its masks, and whether it had any."""
    is_masked = False
    while isinstance(fn, ExpandedDistribution | MaskedDistribution):
        fn, is_masked = fn.base_dist, is_masked or isinstance(fn, MaskedDistribution)
    return fn, is_masked


def idle(
    model: Model, batch: Batch, key: Array, values: dict[str, Array], local: tuple[str, ...]
) -> dict[str, Array]:
    """For each masked local site, the entries on which no density depends near `values`.

    The latent of a masked row is idle. One that imputes a value for another site is not.
    """

    def total(values: dict[str, Array]) -> Array:
        trace = _trace(model, batch, key, _at(values, _feasible)).values()
        return sum(s["fn"].log_prob(s["value"]).sum() for s in trace if s["type"] == "sample")  # pyright: ignore[reportReturnType]

    trace = _trace(model, batch, key, _at(values, _feasible)) if local else {}
    masked = [name for name in values if name in local and _unmasked(trace[name]["fn"])[1]]
    slopes = jax.grad(total)(values) if masked else {}
    ranks = {name: _transform(trace[name]).domain.event_dim for name in masked}
    return {name: (slopes[name] == 0).all(tuple(range(-rank, 0))) for name, rank in ranks.items()}


def log_densities(
    model: Model, batch: Batch, key: Array, values: dict[str, Array], is_idle: dict[str, Array]
) -> dict[str, Array]:
    """Each sample site's term of the log joint density of the unconstrained `values`."""
    terms = {}
    for name, site in _trace(model, batch, key, _at(values, _feasible)).items():
        if site["type"] != "sample":
            continue
        fn, value = site["fn"], site["value"]
        log_probs = fn.log_prob(value)
        # Without its prior an idle latent would be flat, and its guide would widen without end.
        if name in is_idle:
            log_probs = jnp.where(is_idle[name], _unmasked(fn)[0].log_prob(value), log_probs)
        terms[name] = jnp.sum(log_probs * (1 if site["scale"] is None else site["scale"]))
        if name in values:
            terms[name] += jnp.sum(_transform(site).log_abs_det_jacobian(values[name], value))
    return terms


def constrained(model: Model, batch: Batch, values: dict[str, Array]) -> dict[str, Array]:
    trace = _trace(model, batch, jax.random.key(0), _at(values, _feasible))
    return {name: trace[name]["value"] for name in values}


def prior_draw(model: Model, batch: Batch, key: Array, layout: Layout) -> dict[str, Array]:
    """The sites of `layout` from the model's own prior; NaN where that is improper."""

    def drawn(site: Site) -> Array:
        try:
            return site["fn"](*site["args"], **site["kwargs"])
        except NotImplementedError:
            return jnp.nan * _feasible(site)

    trace = _trace(model, batch, key, drawn)
    return {name: trace[name]["value"] for name, _ in layout}
