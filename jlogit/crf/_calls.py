"""What every public call shares: check shapes, pad, run one jitted kernel, explain a bad value."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import buckets, control, devices
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_indices,
    describe_first,
    first_index,
    is_traced,
)
from jlogit._core.backend import on_host
from jlogit.crf import _chain, _padding
from jlogit.crf._arguments import Argument, Context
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


def run(
    function: Callable[..., Any],
    chain: Chain,
    given: Mapping[Argument, ArrayLike] | None = None,
    *,
    returns: str = "",
    copies: int = 1,
    **options: Any,
) -> Any:
    """``function(lattice, **given, **options)`` for each row, with each argument under its name.

    Args:
        returns: The names of a result's axes after the batch, with commas between several results.
        copies: How many times over the call handles the emissions.
        options: They are static.
    """
    chain = _chain.checked(chain)
    time, tags = _chain.sizes(chain)
    lengths, arrays, batches = _chain.axis_lengths(time, tags), {}, {}
    for kind, value in (given or {}).items():
        array, rank = as_indices(kind.name, value), len(kind.axes)
        # The first argument with an axis that the chain lacks sets its length.
        lengths = dict(zip(kind.axes[::-1], array.shape[::-1], strict=False)) | lengths
        expected = tuple(lengths.get(axis, axis) for axis in kind.axes)
        if array.shape[-rank:] != expected:
            raise ValueError(
                f"{kind.name} has shape {array.shape}, expected "
                f"(..., {', '.join(map(str, expected))}); give {kind.layout}."
            )
        arrays[kind], batches[kind.name] = array, array.shape[:-rank]
    batch, kinds, values = _chain.batch_shape(chain, **batches), (*arrays,), [*arrays.values()]
    kernel = partial(_kernel, function, tuple(options.items()), kinds, np.int32(time))
    check = partial(_check, kinds)
    if not buckets.may_pad(chain, values):
        return finish(kernel(chain, values), chain, values, check=check)

    padding = _padding.plan(batch, lengths, copies * width(chain))
    found = kernel(padding.chain(chain), [padding.array(v, k.axes) for k, v in arrays.items()])
    results, structure = jax.tree.flatten(finish(found, chain, values, check=check))
    axes = [tuple(names.split()) for names in returns.split(",")]
    return structure.unflatten(map(padding.trimmed, results, axes))


def width(*chains: Chain) -> int:
    """How many scores a position has."""
    return _chain.sizes(chains[0])[1] ** (1 + any(chain.edges is not None for chain in chains))


@partial(control.jit, static_argnums=(0, 1, 2))
@devices.maps_rows
def _kernel(
    function: Callable[..., Any],
    options: tuple,
    kinds: tuple[Argument, ...],
    time: Array,
    chain: Chain,
    arrays: list[Array],
) -> Outcome:
    def one(lattice: Lattice, *values: Array) -> tuple[Any, Array]:
        given = {kind.name: value for kind, value in zip(kinds, values, strict=True)}
        context = Context(time, len(lattice.start), lattice.start.dtype, given)
        cleaned, is_invalid = {}, jnp.zeros((), bool)
        for kind in kinds:
            value, is_valid = kind.read(given[kind.name], context)
            cleaned[kind.name] = jnp.where(is_valid, value, jnp.zeros_like(value))
            is_invalid |= _chain.any_of(_unmasked(kind, ~is_valid, lattice.mask))
        return function(lattice, **cleaned, **dict(options)), is_invalid

    extras = [(array, len(kind.axes)) for kind, array in zip(kinds, arrays, strict=True)]
    (result, is_invalid), is_bad = _chain.over_batch(one, chain, *extras)
    return outcome(result, is_bad | is_invalid)


def _unmasked(kind: Argument, flags: Any, mask: Any) -> Any:
    if kind.axes[0] != "time":
        return flags
    return flags & mask.reshape(mask.shape + (1,) * (len(kind.axes) - 1))


def _check(kinds: tuple[Argument, ...], chain: Chain, arrays: list[AnyArray]) -> None:
    _chain.check_values(chain)
    time, tags = _chain.sizes(chain)
    given = {kind.name: np.asarray(array) for kind, array in zip(kinds, arrays, strict=True)}
    context = Context(time, tags, _chain.score_dtype(chain), given)
    for kind in kinds:
        with on_host():
            is_valid = kind.read(given[kind.name], context)[1]
        flags = _unmasked(kind, ~is_valid, _chain.host_mask(chain))
        remedy = kind.remedy.format(time=time, last_tag=tags - 1)
        _refuse(kind.name, given[kind.name], flags, remedy)


def run_on_pair(function: Callable[[Lattice, Lattice], Array], p: Chain, q: Chain) -> Any:
    """``function(p's lattice, q's lattice)`` for each row."""
    p, q = _chain.checked(p, "p"), _chain.checked(q, "q")
    if _chain.sizes(p) != _chain.sizes(q):
        raise ValueError(
            f"p has (time, tags) = {_chain.sizes(p)} and q has {_chain.sizes(q)}; they must agree."
        )
    batch = _chain.batch_shape(p, q=_chain.batch_shape(q))
    if not buckets.may_pad(p, q):
        return finish(_on_pair(function, p, q), p, q, check=_check_pair)
    padding = _padding.plan(batch, _chain.axis_lengths(*_chain.sizes(p)), width(p, q))
    found = _on_pair(function, padding.chain(p), padding.chain(q))
    return padding.trimmed(finish(found, p, q, check=_check_pair), ())


@partial(control.jit, static_argnums=0)
@devices.maps_rows
def _on_pair(function: Callable[[Lattice, Lattice], Array], p: Chain, q: Chain) -> Outcome:
    def one(first: Lattice, second: Lattice) -> tuple[Array, Array]:
        differs = (first.mask != second.mask) | (first.is_linked != second.is_linked)
        return function(first, second), differs.any()

    (result, differs), is_bad = _chain.over_pairs(one, p, q)
    return outcome(result, is_bad | differs)


def _check_pair(p: Chain, q: Chain) -> None:
    _chain.check_values(p, "p.")
    _chain.check_values(q, "q.")
    mask = _chain.host_mask(p)
    _refuse("p.mask", mask, mask != _chain.host_mask(q), "q's differs. Give both the same mask.")
    differs = _chain.host_links(p)["is_linked"] != _chain.host_links(q)["is_linked"]
    if differs.any():
        raise ValueError(
            f"only one of p and q begins a sequence at {list(first_index(differs))}; give both the "
            "same resets."
        )


def _refuse(name: str, values: AnyArray, flags: np.ndarray, remedy: str) -> None:
    if flags.any():
        found = describe_first(name, np.broadcast_to(values, flags.shape), flags)
        raise ValueError(f"{found}; {remedy}")
