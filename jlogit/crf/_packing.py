"""Several sequences in one row: where each begins, and each one's own log-probability."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlogit._core import buckets
from jlogit._core.arrays import ArrayLike, as_array
from jlogit.crf import _calls, _paths, _posterior
from jlogit.crf._arguments import TAGS
from jlogit.crf._chain import Chain, Lattice
from jlogit.crf._inference import less_normaliser


def resets_from_ids(segment_ids: ArrayLike) -> Bool[Array, "*batch time"]:
    """`Chain.resets` from integer ids of shape ``(..., time)``: true wherever the id changes.

    Padding still needs a mask, such as ``segment_ids > 0``. A masked position inside a sequence
    must have that sequence's id.

    Examples:
        >>> resets_from_ids([1, 1, 2, 2, 2, 0]).tolist()
        [True, False, True, False, False, True]
    """
    ids = as_array("segment_ids", segment_ids)
    if not ids.ndim or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(
            f"segment_ids has shape {ids.shape} and dtype {ids.dtype}; give one integer per "
            "position."
        )
    if not buckets.may_pad(ids):
        return (ids != jnp.roll(ids, 1, -1)).at[..., :1].set(True)  # pyright: ignore
    ids, resets = np.asarray(ids), np.ones(ids.shape, bool)
    resets[..., 1:] = ids[..., 1:] != ids[..., :-1]
    return jax.device_put(resets)


def sequence_log_probs(chain: Chain, tags: ArrayLike) -> Float[Array, "*batch time"]:
    """The log-probability of each sequence in a packed row, in order, followed by zeros.

    They sum to `log_prob`, whose gradient is quicker. A sequence that is wholly masked takes no
    entry. One with no legal path has ``-inf`` and leaves the others as they are. So has one
    whose tags are forbidden; `check_path` names the position.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)), resets=[1, 0, 1])
        >>> jnp.exp(sequence_log_probs(chain, [0, 1, 1])).round(3).tolist()
        [0.25, 0.5, 1.0]
    """
    return _calls.run(_sequence_log_probs, chain, {TAGS: tags}, returns="time")


def _sequence_log_probs(lattice: Lattice, tags: Array) -> Array:
    lattice = lattice.centred()
    result = _posterior.posterior(lattice)
    terms = less_normaliser(*_paths.path_terms(lattice, tags), result.peaks, result.residuals)
    # A scatter would add a long sequence's terms one by one, and lose digits.
    firsts = lattice.mask & ~lattice.is_linked
    starts = jnp.flatnonzero(firsts, size=len(tags) + 1, fill_value=len(tags))
    return _paths.range_sums(terms, starts[:-1], starts[1:])
