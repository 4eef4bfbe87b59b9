"""Tagging schemes: how tag names spell chunks, and the constraints that follow."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, as_array, float_dtype, owned
from jlogit._core.records import record
from jlogit.crf import _chain
from jlogit.crf._chain import Chain


class Scheme(NamedTuple):
    """Sets of prefixes.

    Attributes:
        spelling: Those of a chunk of one position, and of the first, inner and last of any other.
        continuing: Those that extend the chunk before them.
        extendable: Those whose chunk may go on.
        unfinished: Those whose chunk must go on.
        separating: Those that only begin a chunk right after another of its type.
    """

    spelling: str
    continuing: tuple[str, ...]
    extendable: tuple[str, ...]
    unfinished: tuple[str, ...] = ()
    separating: tuple[str, ...] = ()

    @property
    def prefixes(self) -> tuple[str, ...]:
        return (*dict.fromkeys([*self.separating, *self.spelling[1:], self.spelling[0]]), "O")

    @property
    def dependent(self) -> tuple[str, ...]:
        """The prefixes that must follow an extendable tag of their own type."""
        return self.separating or self.continuing


SCHEMES = {
    "BIO": Scheme("BBII", ("I",), ("B", "I")),
    "BIOES": Scheme("SBIE", ("I", "E"), ("B", "I"), ("B", "I")),
    "BILOU": Scheme("UBIL", ("I", "L"), ("B", "I"), ("B", "I")),
    "BMES": Scheme("SBME", ("M", "E"), ("B", "M"), ("B", "M")),
    "BMEWO": Scheme("WBME", ("M", "E"), ("B", "M"), ("B", "M")),
    "IOB1": Scheme("IIII", ("I",), ("B", "I"), separating=("B",)),
}
_PREFIXES: dict[str | None, tuple[str, ...]] = {
    None: tuple(dict.fromkeys(prefix for rules in SCHEMES.values() for prefix in rules.prefixes)),
    **{name: rules.prefixes for name, rules in SCHEMES.items()},
}


def split_tag(name: str, scheme: str | None = None) -> tuple[str, str]:
    """A tag's prefix and type: ``("B", "WORK-OF-ART")``, ``("B", "")`` or ``("O", "")``.

    The prefix must belong to `scheme` or, without one, to any of them.
    """
    if not isinstance(name, str):
        raise ValueError(f"the tag {name!r} is not a string; give names such as 'B-PER'.")
    prefixes = _PREFIXES[None if scheme is None else checks.choice("scheme", scheme, SCHEMES)]
    prefix, _, kind = name.partition("-")
    if prefix not in prefixes or (prefix == "O" and name != "O"):
        listed = ", ".join(prefix for prefix in prefixes if prefix != "O")
        raise ValueError(
            f"{str(name)!r} is not a {scheme or 'chunk'} tag; expected 'O', or one of {listed}, "
            "alone or with a hyphen and a type, as in 'B-PER'."
        )
    return prefix, kind


def scheme_named(name: str) -> Scheme:
    return SCHEMES[checks.choice("scheme", name, SCHEMES)]


@record
class Constraints:
    """Which steps a path may take, as booleans. Leading axes are batch axes.

    Attributes:
        transitions: ``(..., tags, tags)``; entry ``[i, j]`` lets tag ``j`` follow tag ``i``.
        start: ``(..., tags)``, the tags that may come first; all if None.
        end: ``(..., tags)``, the tags that may come last; all if None.
    """

    transitions: ArrayLike
    start: ArrayLike | None = None
    end: ArrayLike | None = None


def allowed_transitions(tag_names: Iterable[str], scheme: str = "BIO") -> Constraints:
    """The constraints under which every path spells whole chunks.

    Args:
        tag_names: The name of each tag, in index order: ``"O"``, or a prefix that is alone or
            followed by a hyphen and a type.
        scheme: ``"BIO"`` (also called IOB2), ``"BIOES"``, ``"BILOU"``, ``"BMES"``, ``"BMEWO"``
            or ``"IOB1"``. Each works with or without an ``"O"`` tag.

    Examples:
        >>> rules = allowed_transitions(["O", "B-PER", "I-PER"])
        >>> rules.transitions[0].tolist(), rules.start.tolist()
        ([True, True, False], [True, True, False])
    """
    rules = scheme_named(scheme)
    prefixes, kinds = np.array([split_tag(name, scheme) for name in listed(tag_names)]).T
    is_dependent, is_extendable, is_unfinished = (
        np.isin(prefixes, group) for group in (rules.dependent, rules.extendable, rules.unfinished)
    )
    extends = is_extendable[:, None] & (kinds[:, None] == kinds)
    transitions = np.where(is_dependent, extends, ~is_unfinished[:, None])
    return Constraints(transitions, start=~is_dependent, end=~is_unfinished)


def listed(tag_names: Iterable[str]) -> list[str]:
    if isinstance(tag_names, Mapping | Set):
        raise ValueError(
            f"tag_names is a {type(tag_names).__name__}; give a list of the names in index order."
        )
    if not (names := list(tag_names)):
        raise ValueError("tag_names is empty; give the name of each tag.")
    return names


def names_for(chain: Chain, tag_names: Iterable[str]) -> list[str]:
    names, count = listed(tag_names), _chain.sizes(chain)[1]
    if len(names) != count:
        raise ValueError(f"tag_names has {len(names)} names, but the chain has {count} tags.")
    return names


def constrain(chain: Chain, constraints: Constraints) -> Chain:
    """`chain` with ``-inf`` for every step that `constraints` forbids.

    Call it inside the loss and again before decoding. The parameters stay finite, and the
    forbidden ones get no gradient.

    Examples:
        >>> chain = Chain(jnp.zeros((4, 3)), jnp.zeros((3, 3)))
        >>> constrain(chain, allowed_transitions(["O", "B", "I"])).start.tolist()
        [0.0, 0.0, -inf]
    """
    chain = owned(_chain.checked(chain))
    if not isinstance(constraints, Constraints):
        raise ValueError(
            f"constraints is a {type(constraints).__name__}; use crf.allowed_transitions, or "
            "wrap boolean arrays in a crf.Constraints."
        )
    tags, rules, batches = _chain.sizes(chain)[1], {}, {}
    for key, expected in (("transitions", (tags, tags)), ("start", (tags,)), ("end", (tags,))):
        if getattr(constraints, key) is None:
            continue
        name = f"constraints.{key}"
        rule = as_array(name, getattr(constraints, key))
        if rule.dtype != bool:
            raise ValueError(f"{name} has dtype {rule.dtype}; give booleans, true where allowed.")
        if rule.shape[-len(expected) :] != expected:
            raise ValueError(f"{name} has shape {rule.shape}, but the chain has {tags} tags.")
        rules[key], batches[name] = owned(rule), rule.shape[: -len(expected)]
    _chain.batch_shape(chain, **batches)
    dtype = float_dtype(chain.emissions, chain.transitions, chain.start, chain.end, chain.edges)
    scores = {key: getattr(chain, key) for key in rules}
    return replace(chain, **_forbid(scores, rules, np.zeros((), dtype)))


@control.jit
def _forbid(scores: dict, rules: dict, zero: jax.Array) -> dict:
    """`zero` stands for absent scores and carries the chain's dtype."""
    given = {
        key: zero if value is None else value.astype(zero.dtype) for key, value in scores.items()
    }
    return {key: jnp.where(rule, given[key], -jnp.inf) for key, rule in rules.items()}
