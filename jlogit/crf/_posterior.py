"""The guarded choice among the forward-backward algorithms, and its derivatives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import matmul
from jlogit._core.control import anywhere, replace_where
from jlogit.crf import _exact, _parallel, _paths, _scaled
from jlogit.crf._chain import Lattice
from jlogit.crf._exact import Posterior

# An algorithm that also says whether its result can be trusted.
Fast = Callable[[Lattice], tuple[Any, Array]]


def posterior(lattice: Lattice) -> Posterior:
    if lattice.is_parallel and len(lattice.mask) > 1:
        return guarded(_parallel.posterior, _exact.posterior, lattice)
    if lattice.edges is None:
        return guarded(_scaled.posterior, _exact.posterior, lattice)
    return _exact_posterior(lattice)


# With `jit`, here and below, the value and the derivative of `normaliser` share one trace.
_exact_posterior = control.jit(_exact.posterior)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@partial(control.jit, static_argnums=(0, 1))
def guarded(fast: Fast, exact: Callable[[Lattice], Any], lattice: Lattice) -> Any:
    """The result of `fast` where it can be trusted, and that of `exact` elsewhere."""
    result, is_safe = fast(lattice)
    return replace_where(~is_safe, lambda: exact(lattice), result)


@guarded.defjvp
@control.default_promotion
def _guarded_jvp(
    fast: Fast, exact: Callable[[Lattice], Any], primals: tuple[Lattice], tangents: tuple[Lattice]
) -> tuple[Any, Any]:
    # A failed fast pass holds infinities, which a select would leak into derivatives as NaN. So
    # differentiate only the algorithm that serves the whole batch.
    def either(lattice: Lattice) -> Any:
        is_safe = fast(lax.stop_gradient(lattice))[1]
        return control.cond(anywhere(~is_safe), exact, lambda given: fast(given)[0], lattice)

    return jax.jvp(either, primals, tangents)


@jax.custom_jvp
def normaliser(lattice: Lattice, tags: Array | None = None) -> tuple[Array, Array, Array]:
    """``log Z`` in three parts that sum to it: peaks, residuals and a zero with its derivative.

    With `tags`, the derivative is less that of their emissions, start and end scores. One
    difference of counts then replaces three scatters, which are slow to compile.
    """
    return _parts(lattice, tags, posterior(lattice))


def _parts(lattice: Lattice, tags: Array | None, result: Posterior) -> tuple[Array, Array, Array]:
    # Higher derivatives go through this zero itself, so it must agree with the rule below.
    shares = result.residuals
    if tags is not None:
        held = lax.stop_gradient({"transitions": lattice.transitions, "edges": lattice.edges})
        shares -= jnp.add(*_paths.path_terms(replace(lattice, **held), tags))
    total = shares.sum()
    total = jnp.where(jnp.isfinite(total), total, 0)
    return result.peaks, lax.stop_gradient(result.residuals), total - lax.stop_gradient(total)


@partial(normaliser.defjvp, symbolic_zeros=True)
@control.default_promotion
def _normaliser_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The derivative of log Z in any score is that score's expected count.
    (lattice, tags), (tangent, _) = primals, tangents
    result = posterior(lattice)
    marginals, pairs = result.marginals, result.pairs
    if tags is not None:
        marginals = marginals - (
            lattice.mask[:, None] & (tags[:, None] == jnp.arange(len(lattice.start)))
        )
    ends = ~jnp.stack([lattice.is_linked, lattice.is_followed])
    first, last = matmul(ends.astype(marginals.dtype), marginals)
    counts = [
        (tangent.emissions, marginals),
        (tangent.start, first),
        (tangent.end, last),
        (tangent.transitions, pairs if tangent.edges is None else pairs.sum(0)),
        (tangent.edges, pairs),
    ]
    change = jnp.zeros((), pairs.dtype)
    for d_score, count in counts:
        if d_score is not None and not isinstance(d_score, SymbolicZero):
            change += jnp.sum(d_score * count)
    zeros = jnp.zeros_like(result.peaks)
    return _parts(lattice, tags, result), (zeros, zeros, change)
