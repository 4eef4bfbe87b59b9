"""Why a path's log-probability is ``-inf``."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core.arrays import ArrayLike, first_index, is_traced
from jlogit.crf import _calls, _chain, _paths
from jlogit.crf._arguments import TAGS
from jlogit.crf._chain import Chain, Lattice
from jlogit.crf._schemes import names_for


def check_path(chain: Chain, tags: ArrayLike, tag_names: Iterable[str] | None = None) -> None:
    """Raise `ValueError` for the first step of `tags` that a concrete chain forbids.

    Such a step makes the loss infinite. The message gives its place and, with `tag_names`, the
    names of its tags.
    """
    if is_traced(chain, tags):
        raise ValueError("the chain or the tags are traced; call check_path outside jit and grad.")
    found = _calls.run(_steps, chain, {TAGS: tags}, returns="time, time, time, time")
    emissions, others, previous, is_cut = map(np.asarray, found)
    chain = _chain.checked(chain)
    names = range(_chain.sizes(chain)[1])
    if tag_names is not None:
        names = list(map(str, names_for(chain, tag_names)))
    if not (is_forbidden := (emissions == -np.inf) | (others == -np.inf)).any():
        return
    at = first_index(is_forbidden)
    tag = names[int(np.broadcast_to(np.asarray(tags), is_forbidden.shape)[at])]
    problem = f"tags{list(at)} is {tag!r}, which the chain forbids"
    if emissions[at] == -np.inf:
        raise ValueError(f"{problem} there: its emission is -inf.")
    place = "at the start" if previous[at] < 0 else f"after {names[previous[at]]!r}"
    place = "at the end" if is_cut[at] else place
    raise ValueError(
        f"{problem} {place}. IOB1 tags, whose chunks open with I, break BIO's constraints; "
        "crf.convert_tags converts them. crf.find_illegal_tags lists the tags that a scheme "
        "forbids, and crf.repair_tags repairs them."
    )


def _steps(lattice: Lattice, tags: Array) -> tuple[Array, ...]:
    """The path's scores, the tag before each or -1, and 1 where it may not end but does."""
    previous = jnp.where(lattice.is_linked, _paths.previous_tags(lattice, tags), -1)
    is_cut = ~lattice.is_followed & (lattice.end[tags] == -jnp.inf)
    return *_paths.path_terms(lattice, tags), previous, is_cut.astype(jnp.int32)
