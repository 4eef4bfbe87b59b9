"""What every public call shares: check shapes, run one jitted kernel, explain a bad value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import control, devices
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    as_indices,
    class_indices,
    describe_first,
    is_traced,
)
from jlogit.crf import _chain
from jlogit.crf._chain import Chain, Lattice

# A result with its bad sequences spoiled, and whether there are any.
Outcome = tuple[Any, Array]


def outcome(result: Any, is_bad: Array) -> Outcome:
    return jax.tree.map(lambda leaf: _chain.spoil(leaf, is_bad), result), is_bad.any()


def finish(found: Outcome, *inputs: Any, check: Callable[..., None] = _chain.check_values) -> Any:
    """The result, unless it is concrete and bad: then ``check(*inputs)`` raises with the cause."""
    result, is_bad = found
    if not is_traced(found, inputs) and is_bad:
        devices.require_local(inputs)
        check(*inputs)
        raise ValueError("the emissions of one position overflow when added; scale them down.")
    return result


def run(function: Callable[..., Any], chain: Chain, *options: Any) -> Any:
    """``function(lattice, *options)`` for each sequence. The options are static."""
    chain = _chain.checked(chain)
    return finish(_plain(function, options, chain), chain)


@partial(control.jit, static_argnums=(0, 1))
@devices.maps_rows
def _plain(function: Callable[..., Any], options: tuple, chain: Chain) -> Outcome:
    return outcome(*_chain.over_batch(lambda lattice: function(lattice, *options), chain))


def run_on_tags(function: Callable[[Lattice, Array], Array], chain: Chain, tags: ArrayLike) -> Any:
    """``function(lattice, tags)`` for each sequence."""
    chain, tags = _chain.checked(chain), as_indices("tags", tags)
    time = _chain.sizes(chain)[0]
    if tags.shape[-1:] != (time,):
        raise ValueError(
            f"tags has shape {tags.shape}, expected (..., {time}); give one tag index per position."
        )
    _chain.batch_shape(chain, tags=tags.shape[:-1])
    return finish(_on_tags(function, chain, tags), chain, tags, check=_check_tags)


@partial(control.jit, static_argnums=0)
@devices.maps_rows
def _on_tags(function: Callable[[Lattice, Array], Array], chain: Chain, tags: Array) -> Outcome:
    def one(lattice: Lattice, path: Array) -> tuple[Array, Array]:
        return function(lattice, path), ((path < 0) & lattice.mask).any()

    paths = class_indices(tags, _chain.sizes(chain)[1])
    (result, is_unknown), is_bad = _chain.over_batch(one, chain, (paths, 1))
    return outcome(result, is_bad | is_unknown)


def _check_tags(chain: Chain, tags: AnyArray) -> None:
    _chain.check_values(chain)
    count = _chain.sizes(chain)[1]
    is_unknown = ~np.isin(tags, np.arange(count)) & _chain.host_mask(chain)
    _refuse(
        "tags", tags, is_unknown, f"tags are the integers 0 to {count - 1}. Mask padded positions."
    )


def run_on_sets(
    function: Callable[[Lattice, Array], Array], chain: Chain, allowed: ArrayLike
) -> Any:
    """``function(lattice, allowed)`` for each sequence, with a set of tags at each position."""
    chain, allowed = _chain.checked(chain), as_array("allowed", allowed)
    time, tags = _chain.sizes(chain)
    if allowed.shape[-2:] != (time, tags):
        raise ValueError(
            f"allowed has shape {allowed.shape}, expected (..., {time}, {tags}); give one boolean "
            "per position and tag."
        )
    _chain.batch_shape(chain, allowed=allowed.shape[:-2])
    return finish(_on_sets(function, chain, allowed), chain, allowed, check=_check_sets)


@partial(control.jit, static_argnums=0)
@devices.maps_rows
def _on_sets(function: Callable[[Lattice, Array], Array], chain: Chain, allowed: Array) -> Outcome:
    def one(lattice: Lattice, flags: Array) -> tuple[Array, Array]:
        is_unclear = (flags != 0) & (flags != 1) & lattice.mask[:, None]
        return function(lattice, flags != 0), is_unclear.any()

    (result, is_unclear), is_bad = _chain.over_batch(one, chain, (allowed, 2))
    return outcome(result, is_bad | is_unclear)


def _check_sets(chain: Chain, allowed: AnyArray) -> None:
    _chain.check_values(chain)
    is_unclear = ~np.isin(allowed, (0, 1)) & _chain.host_mask(chain)[..., None]
    _refuse("allowed", allowed, is_unclear, "allowed is bool or 0/1.")


def run_on_pair(function: Callable[[Lattice, Lattice], Array], p: Chain, q: Chain) -> Any:
    """``function(p's lattice, q's lattice)`` for each sequence."""
    p, q = _chain.checked(p, "p"), _chain.checked(q, "q")
    if _chain.sizes(p) != _chain.sizes(q):
        raise ValueError(
            f"p has (time, tags) = {_chain.sizes(p)} and q has {_chain.sizes(q)}; they must agree."
        )
    _chain.batch_shape(p, q=_chain.batch_shape(q))
    return finish(_on_pair(function, p, q), p, q, check=_check_pair)


@partial(control.jit, static_argnums=0)
@devices.maps_rows
def _on_pair(function: Callable[[Lattice, Lattice], Array], p: Chain, q: Chain) -> Outcome:
    def one(first: Lattice, second: Lattice) -> tuple[Array, Array]:
        return function(first, second), jnp.any(first.mask != second.mask)

    (result, differs), is_bad = _chain.over_pairs(one, p, q)
    return outcome(result, is_bad | differs)


def _check_pair(p: Chain, q: Chain) -> None:
    _chain.check_values(p, "p.")
    _chain.check_values(q, "q.")
    mask = _chain.host_mask(p)
    _refuse("p.mask", mask, mask != _chain.host_mask(q), "q's differs. Give both the same mask.")


def _refuse(name: str, values: AnyArray, flags: np.ndarray, remedy: str) -> None:
    if flags.any():
        found = describe_first(name, np.broadcast_to(values, flags.shape), flags)
        raise ValueError(f"{found}; {remedy}")
