"""Sentences in python-crfsuite's item formats, as one sparse matrix of tokens by attributes.

A corpus has millions of entries but far fewer distinct ones. So each entry costs one dictionary
look-up driven from C, and Python code runs only for an entry's first appearance.
"""

import array
import functools
import itertools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

Item = Collection[str] | Mapping[str, Any]
Sentences = Iterable[Iterable[Item]]

_NESTED = (list, tuple, set, frozenset, Mapping)
_BLOCK = 512
# Real-valued attributes hardly ever repeat, so remembering all of them would only fill memory.
_REMEMBERED_NUMBERS = 1 << 16
_LARGEST = float(np.finfo(np.float32).max)

_flat = itertools.chain.from_iterable


class Corpus(NamedTuple):
    """All tokens, one to a row, and each sentence's length. A row may repeat a column."""

    matrix: sparse.csr_array
    lengths: np.ndarray


def encode_new(sentences: Sentences) -> tuple[Corpus, list[str]]:
    """The corpus and the names of its columns, in order of appearance."""
    columns: dict[Any, int] = defaultdict(itertools.count().__next__)

    def look_up(names: list[str]) -> np.ndarray:
        "".join(names)  # The quickest proof that all names are strings.
        return np.fromiter(map(columns.__getitem__, names), np.int32, len(names))

    parts, lengths = _encode(sentences, look_up)
    return Corpus(sparse.csr_array(parts, (lengths.sum(), len(columns))), lengths), list(columns)


class Vocabulary:
    """Finds names by their 64-bit hashes, many at a time.

    A large dict waits for memory three times per name, which takes longer than the tagging. An
    unseen name passes for one of a million known ones with probability 1e-13.
    """

    def __init__(self, names: Collection[str]) -> None:
        hashes = _hashes(names)
        order = np.argsort(hashes)
        self.size, bits = len(names), len(names).bit_length() + 1
        self.shift = np.uint64(64 - bits)
        self.hashes = np.append(hashes[order], ~np.uint64(0))
        self.columns = np.append(order, self.size).astype(np.int32)
        counts = np.bincount((hashes >> self.shift).astype(np.intp), minlength=1 << bits)
        self.firsts = (counts.cumsum() - counts).astype(np.int32)

    def find(self, names: Collection[str]) -> np.ndarray:
        """Each name's index, or `size` for an unseen one."""
        hashes = _hashes(names)
        places = self.firsts[hashes >> self.shift]
        behind = np.flatnonzero(self.hashes[places] < hashes)
        while len(behind):
            places[behind] += 1
            behind = behind[self.hashes[places[behind]] < hashes[behind]]
        return np.where(self.hashes[places] == hashes, self.columns[places], self.size)


def _hashes(names: Collection[str]) -> np.ndarray:
    hashes = np.fromiter(map(hash, names), np.int64, len(names))
    text = "".join(names)
    if len(text.encode("latin-1", "ignore")) < len(text):
        # Python hashes a string's bytes in memory, and "NN" has the same bytes as "\u4e4e". So a
        # name with such wide characters is also known by its length.
        codes, sizes = (
            np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4"),
            _sizes(names),
        )
        wide = np.searchsorted(sizes.cumsum(), np.flatnonzero(codes > 0xFF), side="right")
        hashes[wide] ^= sizes[wide]
    return hashes.view(np.uint64)


def encode_known(sentences: Sentences, vocabulary: Vocabulary) -> Corpus:
    """The corpus on the vocabulary's columns and a last one, which collects all other names."""
    parts, lengths = _encode(sentences, vocabulary.find)
    return Corpus(sparse.csr_array(parts, (lengths.sum(), vocabulary.size + 1)), lengths)


def as_lists(name: str, rows: Any, remedy: str) -> list[Any]:
    """`rows` as a list of lists. A string in place of either would be read letter by letter."""

    def listed(value: Any, where: str) -> Any:
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise ValueError(f"{where} is of type {type(value).__name__}; {remedy}")
        return list(value)

    return [
        row if type(row) is list else listed(_unwrapped(row), f"{name}[{i}]")
        for i, row in enumerate(listed(rows, name))
    ]


def locate(lengths: np.ndarray, token: int) -> tuple[int, int]:
    """A token's sentence and its position there."""
    sentence = int(np.searchsorted(lengths.cumsum(), token, side="right"))
    return sentence, int(token - lengths[:sentence].sum())


class _Occurrences(dict):
    """Numbers each entry of a dict item, as ``self[key][value]``, and lists its attribute.

    Two look-ups by plain keys are quicker than one by a pair.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.amounts = array.array("d")
        self.room = _REMEMBERED_NUMBERS

    def __missing__(self, key: str) -> "_Values":
        if not isinstance(key, str):
            raise TypeError(f"the attribute name {key!r} is not a string")
        values = self[key] = _Values()
        values.key, values.entries = key, weakref.proxy(self)
        return values


class _Values(dict):
    __slots__ = "entries", "key"
    entries: _Occurrences
    key: str

    def __missing__(self, value: Any) -> int:
        name, entries = self.key, self.entries
        number = len(entries.names)
        if isinstance(value, str):
            self[value] = number
            name, value = f"{name}:{value}", 1.0
        elif not math.isfinite(value) or abs(float(value)) > _LARGEST:
            raise ValueError(f"{name!r} has the value {value}; values must be finite in float32")
        elif value in (0, 1):
            self[value] = number
        elif entries.room:
            self[value] = number
            entries.room -= 1
        entries.amounts.append(value)
        entries.names.append(name)
        return number


def _encode(
    sentences: Any, look_up: Callable[[list[str]], np.ndarray]
) -> tuple[tuple[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """The parts of a CSR matrix, and the lengths. `look_up` raises TypeError for a non-string."""
    remedy = "give a list of sentences, each a list with one item per token."
    sentences = as_lists("sentences", sentences, remedy)
    lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
    items = list(_flat(sentences))
    entries = _Occurrences()

    def read(block: list[Any]) -> tuple[np.ndarray, np.ndarray, bool]:
        """The size of each item, the code of each entry, and whether those index `entries`."""
        kinds = set(map(type, block))
        try:
            if kinds <= {list, tuple, set, frozenset}:
                return _sizes(block), look_up(functools.reduce(operator.iadd, block, [])), False
            if kinds == {dict}:
                tables = map(entries.__getitem__, _flat(block))
                codes = map(dict.__getitem__, tables, _flat(map(dict.values, block)))
                return _sizes(block), np.fromiter(codes, np.int32), True
        except (TypeError, ValueError, OverflowError):
            pass  # Nested or faulty: the general way reads it, or says where the fault is.
        rows = []
        for item in block:
            try:
                rows.append([entries[key][value] for key, value in _flattened(item)])
            except (TypeError, ValueError, OverflowError) as error:
                sentence, position = locate(lengths, len(blocks) * _BLOCK + len(rows))
                raise ValueError(f"sentence {sentence}, token {position}: {error}.") from None
        return _sizes(rows), np.fromiter(_flat(rows), np.int32), True

    blocks: list[tuple[np.ndarray, np.ndarray, bool]] = []
    for start in range(0, len(items), _BLOCK):
        blocks.append(read(items[start : start + _BLOCK]))

    columns = look_up(entries.names)
    amounts = np.array(entries.amounts)
    pointers = np.concatenate([[0], *(sizes for sizes, _, _ in blocks)]).cumsum().astype(np.int32)
    indices, values = np.empty(pointers[-1], np.int32), np.ones(pointers[-1])
    for start, (_, codes, is_entry) in zip(pointers[::_BLOCK], blocks, strict=False):
        indices[start : start + len(codes)] = columns[codes] if is_entry else codes
        if is_entry:
            values[start : start + len(codes)] = amounts[codes]
    return (values, indices, pointers), lengths


def _unwrapped(sentence: Any) -> Any:
    """The items of a ``pycrfsuite.ItemSequence``, which cannot be iterated over."""
    items = getattr(sentence, "items", None)
    return sentence if items is None or isinstance(sentence, Iterable) else items()


def _sizes(rows: Collection[Any]) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int32, len(rows))


def _flattened(item: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An item's entries, with the keys of nested collections joined by colons."""
    if isinstance(item, str | bytes) or not isinstance(item, Iterable):
        raise TypeError(
            f"the item is {item!r}, not a list of strings or a dict; "
            "give a list of sentences, each a list of items, as [tagger.word_features(words)] is"
        )
    for key, value in item.items() if isinstance(item, Mapping) else ((key, 1) for key in item):
        name, value = _decoded(key), _decoded(value)
        if not isinstance(name, str):
            raise TypeError(f"the attribute name {name!r} is not a string")
        if isinstance(value, _NESTED):
            yield from _flattened(value, f"{prefix}{name}:")
        elif isinstance(value, str):
            yield prefix + name, value
        elif hasattr(value, "__float__") and np.ndim(value) == 0:
            yield prefix + name, float(value)
        else:
            raise TypeError(
                f"{prefix + name!r} has a value of type {type(value).__name__}; "
                "give a string, a number, or a list or dict of attributes"
            )


def _decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value
