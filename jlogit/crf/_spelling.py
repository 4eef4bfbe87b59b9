"""Sentences of tag names: reading their chunks, finding and repairing faults, changing scheme."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jlogit.crf._schemes import SCHEMES, Scheme, listed, scheme_named, split_tag

# No prefix means one thing in one scheme and another in the next, so none need be named.
_CONTINUING = {prefix for scheme in SCHEMES.values() for prefix in scheme.continuing}
_EXTENDABLE = {prefix for scheme in SCHEMES.values() for prefix in scheme.extendable}

# A type, a first position, and the position after the last.
Chunk = tuple[str, int, int]


class IllegalTag(NamedTuple):
    """A tag that its scheme does not allow where it stands. `str` is a sentence that says so."""

    sentence: int
    position: int
    tag: str
    reason: str

    def __str__(self) -> str:
        return f"sentence {self.sentence}, position {self.position}: {self.reason}"


def find_illegal_tags(
    sentences: Iterable[Iterable[Any]], scheme: str, *, tag_names: Iterable[str] | None = None
) -> list[IllegalTag]:
    """Every tag that `scheme` does not allow where it stands, in order.

    A sentence with one has log-probability ``-inf`` under the scheme's constraints.

    Args:
        sentences: A list of tag names for each sentence or, with `tag_names`, of indices. A
            negative index, such as -100 for padding or a later subword, is skipped.
        scheme: One of those of `allowed_transitions`.
        tag_names: The name of each index.

    Examples:
        >>> print(*find_illegal_tags([["B-PER"], ["O", "I-PER"]], "BIO"))
        sentence 1, position 1: in BIO, 'I-PER' cannot follow 'O'
    """
    scheme_named(scheme)
    names, found = None if tag_names is None else listed(tag_names), []
    for index, tags in enumerate(_sentences(sentences)):
        positions = range(len(tags))
        if names is not None:
            positions = _named_positions(index, tags, len(names))
            tags = [names[int(tags[position])] for position in positions]
        for at, reason in _faults(tags, scheme):
            found.append(IllegalTag(index, positions[at], tags[at], reason))
    return found


def repair_tags(
    sentences: Iterable[Iterable[str]], scheme: str, *, drop: bool = False
) -> list[list[str]]:
    """The sentences with only legal tags. A sentence that is legal comes back as it was.

    As in conlleval, a tag that cannot continue a chunk begins one, and a chunk ends where it breaks
    off. With `drop`, such a broken chunk becomes ``"O"`` instead.

    Examples:
        >>> repair_tags([["O", "I-PER", "I-PER"]], "BIO")
        [['O', 'B-PER', 'I-PER']]
        >>> repair_tags([["B-PER", "O", "S-LOC"]], "BIOES", drop=True)
        [['O', 'O', 'S-LOC']]
    """
    rules, repaired = scheme_named(scheme), []
    for index, tags in enumerate(_sentences(sentences)):
        try:
            chunks = read_chunks(tags, scheme if drop else None)
        except ValueError as error:
            raise ValueError(f"sentence {index}: {error}") from None
        if drop:
            chunks = [chunk for chunk in chunks if is_whole(tags, chunk, scheme)]
        repaired.append(_spelled(chunks, len(tags), rules))
    return repaired


def convert_tags(sentences: Iterable[Iterable[str]], source: str, target: str) -> list[list[str]]:
    """The same chunks, spelled in another scheme.

    Args:
        sentences: A list of tag names for each sentence.
        source: Their scheme: ``"IOB1"``, ``"BIO"``, ``"BIOES"``, ``"BILOU"``, ``"BMES"`` or
            ``"BMEWO"``. An illegal tag is an error that gives its place.
        target: The scheme of the result.

    Examples:
        >>> convert_tags([["I-PER", "I-PER", "B-PER", "O"]], "IOB1", "BIOES")
        [['B-PER', 'E-PER', 'S-PER', 'O']]
    """
    rules, rows = scheme_named(target), _sentences(sentences)
    if found := find_illegal_tags(rows, source):
        raise ValueError(f"{found[0]}. {advice(rows, source)}")
    return [_spelled(read_chunks(tags), len(tags), rules) for tags in rows]


def advice(sentences: Sequence[Sequence[Any]], scheme: str) -> str:
    """What to do about sentences that are illegal in `scheme`, which may be legal in another."""
    for other in SCHEMES:
        if not any(next(_faults(tags, other), None) for tags in sentences):
            return (
                f"The tags are legal in {other}; if that is their scheme, "
                f"crf.convert_tags(tags, {other!r}, {scheme!r}) converts them."
            )
    return "crf.find_illegal_tags lists such tags, and crf.repair_tags repairs them."


def read_chunks(tags: Sequence[str], scheme: str | None = None) -> list[Chunk]:
    """A sentence's chunks as conlleval reads them. A `scheme` limits the prefixes."""
    chunks, start, current, is_open = [], 0, None, False
    for position, tag in enumerate([*tags, "O"]):
        try:
            prefix, kind = split_tag(tag, scheme)
        except ValueError as error:
            raise ValueError(f"{error} It is at position {position}.") from None
        if not (is_open and prefix in _CONTINUING and kind == current):
            if current is not None:
                chunks.append((current, start, position))
            start, current = position, None if prefix == "O" else kind
        is_open = prefix in _EXTENDABLE
    return chunks


def is_whole(tags: Sequence[str], chunk: Chunk, scheme: str) -> bool:
    """Whether one of `read_chunks`'s chunks begins and ends as `scheme` demands."""
    rules, (_, start, stop) = SCHEMES[scheme], chunk
    before = split_tag(tags[start - 1] if start else "O")
    is_begun = _is_supported(rules, before, split_tag(tags[start]))
    return is_begun and split_tag(tags[stop - 1])[0] not in rules.unfinished


def _is_supported(rules: Scheme, before: tuple[str, str], here: tuple[str, str]) -> bool:
    return here[0] not in rules.dependent or (
        before[0] in rules.extendable and before[1] == here[1]
    )


def _faults(tags: Sequence[Any], scheme: str) -> Iterator[tuple[int, str]]:
    """Each illegal tag's position, once, with the reason."""
    rules, before = SCHEMES[scheme], ("O", "")
    for position, tag in enumerate(tags):
        try:
            here = split_tag(tag, scheme)
        except ValueError as error:
            # Nothing is known of what may follow it.
            before = None
            yield position, str(error).removesuffix(".")
            continue
        is_cut = before and before[0] in rules.unfinished and here[0] not in rules.continuing
        if is_cut or (before and not _is_supported(rules, before, here)):
            place = f"follow {str(tags[position - 1])!r}" if position else "come first"
            yield position, f"in {scheme}, {str(tag)!r} cannot {place}"
        elif position == len(tags) - 1 and here[0] in rules.unfinished:
            yield position, f"in {scheme}, {str(tag)!r} cannot come last"
        before = here


def _spelled(chunks: Iterable[Chunk], length: int, rules: Scheme) -> list[str]:
    single, first, inner, last = rules.spelling
    tags, previous = ["O"] * length, None
    for kind, start, stop in chunks:
        prefixes = single if stop - start == 1 else first + inner * (stop - start - 2) + last
        if rules.separating and previous == (kind, start):
            prefixes = rules.separating[0] + prefixes[1:]
        tags[start:stop] = [joined(prefix, kind) for prefix in prefixes]
        previous = kind, stop
    return tags


def joined(prefix: str, kind: str) -> str:
    return f"{prefix}-{kind}" if kind else prefix


def _sentences(sentences: Any) -> list[list[Any]]:
    def items(value: Any, name: str) -> list[Any]:
        value = np.asarray(value).tolist() if hasattr(value, "dtype") else value
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise ValueError(
                f"{name} is of type {type(value).__name__}; give a list of tags for each sentence."
            )
        return list(value)

    return [items(row, f"sentences[{i}]") for i, row in enumerate(items(sentences, "sentences"))]


def _named_positions(sentence: int, tags: list[Any], count: int) -> list[int]:
    for position, tag in enumerate(tags):
        if not isinstance(tag, int | np.integer) or tag >= count:
            raise ValueError(
                f"sentence {sentence}, position {position}: the tag is {tag!r}; with tag_names, "
                f"give integers up to {count - 1}, or a negative one to skip a position."
            )
    return [position for position, tag in enumerate(tags) if tag >= 0]
