"""From a tag at each position to a `Segmentation`, and back.

Concrete tags are converted in NumPy, so preparing a corpus compiles nothing.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, as_indices, class_indices, first_index, is_traced
from jlogit._core.backend import on_host, xp
from jlogit.crf import _segments, _spelling
from jlogit.crf._schemes import SCHEMES, allowed_transitions, listed, split_tag
from jlogit.crf._segments import Segmentation

_ANY_TAG = np.iinfo(np.int32).max


def segment_types(tag_names: Iterable[str]) -> tuple[str, ...]:
    """The names of the segments' tags: ``"O"`` and the chunk types, in order of first appearance.

    A chunk without a type is named ``"_"``.

    Examples:
        >>> segment_types(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
        ('O', 'PER', 'LOC')
    """
    return tuple("O" if kind is None else kind or "_" for kind in _kinds(listed(tag_names))[0])


def to_segmentation(
    tags: ArrayLike,
    tag_names: Iterable[str] | None = None,
    *,
    scheme: str = "BIO",
    longest: int | None = None,
) -> Segmentation:
    """The segments that `tags` spell.

    An unknown or illegal tag, or a segment that is too long, raises `ValueError` with its place.
    Under a trace that sequence gets tags -1 throughout, and so a log-probability of NaN.

    Args:
        tags: ``(..., time)``, indices. Negative ones are padding, and come last.
        tag_names: The name of each index. Then each chunk is a segment, each ``"O"`` is one of a
            single position, and their tags index `segment_types`. Without names, each run of one
            tag is a segment of that tag.
        scheme: How the names spell chunks; see `allowed_transitions`.
        longest: The most positions that a segment may cover.

    Examples:
        >>> found = to_segmentation([1, 2, 1, 0, -1], ["O", "B-PER", "I-PER"])
        >>> found.tags.tolist(), found.begins.tolist()
        ([1, 1, 1, 0, -1], [True, False, True, True, False])
    """
    tags = as_indices("tags", tags)
    if not tags.ndim:
        raise ValueError("tags has shape (); expected (..., time), with one index per position.")
    longest = _ANY_TAG if longest is None else checks.count("longest", longest, most=_ANY_TAG)
    names = None if tag_names is None else listed(tag_names)
    tables = None if names is None else _reading_tables(names, scheme)
    found, is_unknown, is_illegal = _computed(_read, tags, tables)
    if is_traced(found):
        return _without_bad_rows(found, is_unknown | is_illegal, longest)
    tags, known = np.asarray(tags), "from 0" if names is None else f"0 to {len(names) - 1}"
    remedy = f"tags are the integers {known}, and only negative ones may follow a negative one."
    _segments.refuse("tags", tags, is_unknown, remedy)
    if names is not None and is_illegal.any():
        rows = [[names[int(t)] for t in row if t >= 0] for row in tags.reshape(-1, tags.shape[-1])]
        fault = _spelling.find_illegal_tags(rows, scheme)[0]
        place = [*first_index(is_illegal)[:-1], fault.position]
        raise ValueError(f"tags{place}: {fault.reason}. {_spelling.advice(rows, scheme)}")
    _segments.check_segmentation(found.tags, found.begins, tags >= 0, math.inf, longest)
    return jax.device_put(found)


def to_tags(
    segmentation: Segmentation, tag_names: Iterable[str], *, scheme: str = "BIO"
) -> Int[Array, "*batch time"]:
    """The indices into `tag_names` that spell a segmentation; -1 where its tags are negative.

    This undoes `to_segmentation`. A segment that the names cannot spell raises `ValueError`; under
    a trace that sequence gets -1 throughout.

    Examples:
        >>> to_tags(Segmentation([1, 1, 1, 0], [1, 0, 1, 1]), ["O", "B-PER", "I-PER"]).tolist()
        [1, 2, 1, 0]
    """
    arrays, names = _segments.read_segmentation(segmentation), listed(tag_names)
    table = _spelling_table(names, scheme)
    tags, is_missing = _computed(_spell, arrays["tags"], arrays["begins"], table)
    if is_traced(tags):
        return tags
    kinds, begins = np.asarray(arrays["tags"]), np.asarray(arrays["begins"])
    _segments.check_segmentation(kinds, begins, ~(kinds < 0), len(table), math.inf)
    remedy = f"tag_names lacks the {scheme} tag that this segment needs there."
    _segments.refuse("tags", kinds, is_missing, remedy)
    return jax.device_put(tags)


def to_spans(segmentation: Segmentation) -> list[Any]:
    """A concrete segmentation's ``(start, stop, tag)`` triples, in lists nested like its batch.

    Examples:
        >>> to_spans(Segmentation([1, 1, 1, 0, -1], [1, 0, 1, 1, 0]))
        [(0, 2, 1), (2, 3, 1), (3, 4, 0)]
    """
    arrays = _segments.read_segmentation(segmentation)
    if is_traced(arrays):
        raise ValueError("the segmentation is traced; call to_spans outside jit, vmap and grad.")
    tags, begins = np.asarray(arrays["tags"]), np.asarray(arrays["begins"])
    _segments.check_segmentation(tags, begins, ~(tags < 0), math.inf, math.inf)

    def spans(tags: np.ndarray, begins: np.ndarray) -> list[Any]:
        if tags.ndim > 1:
            return list(map(spans, tags, begins))
        starts = np.flatnonzero((begins == 1) | (tags < 0) | (np.arange(len(tags)) == 0)).tolist()
        bounds = zip(starts, [*starts[1:], len(tags)], strict=False)
        return [(start, stop, int(tags[start])) for start, stop in bounds if tags[start] >= 0]

    return spans(tags, begins)


def _kinds(names: list[str], scheme: str | None = None) -> tuple[list[str | None], np.ndarray]:
    """The chunk types, with None for outside, and the index among them of each name's type."""
    kinds = [None if name == "O" else split_tag(name, scheme)[1] for name in names]
    distinct = list(dict.fromkeys(kinds))
    return distinct, np.array(list(map(distinct.index, kinds)), np.int32)


def _reading_tables(names: list[str], scheme: str) -> tuple[np.ndarray, ...]:
    """Each tag's type; whether each pair is legal; whether its second tag begins a segment.

    The last row and column of a table of pairs stand for the ends of the sequence.
    """
    rules, kinds = allowed_transitions(names, scheme), _kinds(names, scheme)[1]
    is_legal = np.ones((len(names) + 1,) * 2, bool)
    is_legal[:-1, :-1], is_legal[-1, :-1] = rules.transitions, rules.start
    is_legal[:-1, -1] = rules.end
    continues = np.isin([split_tag(name)[0] for name in names], SCHEMES[scheme].continuing)
    begins = np.pad(~continues | (kinds[:, None] != kinds), (0, 1), constant_values=True)
    return kinds, is_legal, begins


def _spelling_table(names: list[str], scheme: str) -> np.ndarray:
    """Each type's tag, or -1: alone, first, inner, last, and first after a chunk of its type."""
    kinds, rules = _kinds(names, scheme)[0], SCHEMES[checks.choice("scheme", scheme, SCHEMES)]
    index = {split_tag(name): i for i, name in enumerate(names)}
    prefixes = [*rules.spelling, *rules.separating]
    keys = [[("O", "") if kind is None else (p, kind) for p in prefixes] for kind in kinds]
    return np.array([[index.get(key, -1) for key in row] for row in keys], np.int32)


def _computed(function: Callable[..., Any], *arrays: Any) -> Any:
    if is_traced(arrays):
        return control.default_promotion(function)(*jax.tree.map(xp.asarray, arrays))
    with on_host():
        return function(*jax.tree.map(np.asarray, arrays))


def _shifted(values: Array, by: int, fill: Any) -> Array:
    """At each position, what stands one before it (1) or one after it (-1)."""
    time = values.shape[-1]
    return xp.where(xp.arange(time) == (0 if by > 0 else time - 1), fill, xp.roll(values, by, -1))


def _read(tags: Array, tables: tuple[Array, ...] | None) -> tuple[Any, Array, Array]:
    """The segmentation, and which positions hold an unknown tag and an illegal one."""
    known = class_indices(tags, _ANY_TAG if tables is None else len(tables[0]))
    is_used, before = known >= 0, _shifted(known, 1, -1)
    is_unknown = ~(tags < 0) & (~is_used | _shifted(tags < 0, 1, False))
    if tables is None:
        return Segmentation(known, is_used & (known != before)), is_unknown, xp.zeros_like(is_used)
    kinds, is_legal, begins = tables
    found = Segmentation(xp.where(is_used, kinds[known], -1), is_used & begins[before, known])
    is_illegal = ~is_legal[before, known] | ~is_legal[known, _shifted(known, -1, -1)]
    return found, is_unknown, is_illegal


@control.jit
def _without_bad_rows(found: Any, is_bad: Array, longest: Array) -> Segmentation:
    position = xp.arange(is_bad.shape[-1])
    starts = jax.lax.cummax(xp.where(found.begins, position, 0), is_bad.ndim - 1)
    is_bad = (is_bad | ((found.tags >= 0) & (position - starts >= longest))).any(-1, keepdims=True)
    return Segmentation(xp.where(is_bad, -1, found.tags), found.begins & ~is_bad)


def _spell(kinds: Array, begins: Array, table: Array) -> tuple[Array, Array]:
    """The tags, and which positions have none that spells them."""
    known = class_indices(kinds, len(table))
    is_first = (begins == 1) | (xp.arange(kinds.shape[-1]) == 0)
    is_last = _shifted(is_first | (known < 0), -1, True)
    is_same = known == _shifted(known, 1, -1)
    role = xp.where(is_first, xp.where(is_last, 0, 1), xp.where(is_last, 3, 2))
    if table.shape[1] > 4:
        role = xp.where(is_first & is_same, 4, role)
    tags = xp.where(known >= 0, table[known, role], -1)
    is_broken = ((begins != 0) & (begins != 1)) | ~(is_first | is_same)
    is_missing = ~(kinds < 0) & ((tags < 0) | is_broken)
    return xp.where(is_missing.any(-1, keepdims=True), -1, tags), is_missing
