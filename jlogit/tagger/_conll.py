"""CoNLL column files and CoNLL-U."""

import gzip
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable

from jlogit.crf import SCHEMES

_PREFIXES = "".join({prefix for scheme in SCHEMES.values() for prefix in scheme.prefixes} - {"O"})
_CHUNK_TAG = re.compile(rf"[{_PREFIXES}]-.+|O")
_LABEL = re.compile(rf"{_CHUNK_TAG.pattern}|[A-Z][A-Z$_-]*|#")
_MARKER = re.compile(r"-DOCSTART-(\s|$)|#(begin|end) document")
_METADATA = re.compile(r"# ?[\w.:-]+( \w+)? =( |\w)|# new(doc|par)\b")
_RANGE_OR_NODE = re.compile(r"\d+[-.]\d+")
# Files that were joined keep their byte-order marks. A mark on its own is a token.
_MARK = re.compile(r"^\ufeff(?![ \t])")
# Text mode on Windows turns a "\r\n" that is written into "\r\r\n".
_NEWLINE = re.compile(r"\r*\n|\r")
_FIELD = re.compile(r"[^ \t]+")
# A token and then a separator that is neither a tab nor a plain space.
_JOINED = re.compile(r"[^\s,;|/]+ ?([,;|/]|[^\S \t])(\S*$|[ \t])")
_CONLLU_WIDTH = 10


def read_conll(
    path: str | os.PathLike[str], *, encoding: str = "utf-8", comments: bool | None = None
) -> list[list[list[str]]]:
    """A file's sentences, each a list of rows of column strings.

    Blank lines end sentences. Columns are separated by tabs or spaces.
    Document markers, comments, and CoNLL-U's multiword ranges and empty nodes are skipped. A name
    that ends in ``.gz`` is decompressed.

    Args:
        comments: Whether a line that starts with ``#``, and could be a comment or a token, is a
            comment. By default such a line is an error.

    Raises:
        ValueError: A row has another number of columns than the rest, or is not in `encoding`.
    """
    name = os.fspath(path)
    text = _text(name, encoding)
    lines = [_MARK.sub("", line) for line in _NEWLINE.split(text)]
    lines = [line if line.strip() and not _MARKER.match(line) else "" for line in lines]
    layout = _Dialect(name, lines)
    # CoNLL-2008, 2009 and 2012 add a column for each predicate of a sentence.
    may_vary = layout.width > _CONLLU_WIDTH and (layout.is_numbered or "#begin document" in text)

    sentences: list[list[list[str]]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line:
            sentences.append([])
            continue
        row, sentence = layout.columns(line), sentences[-1]
        is_comment = _has_hash(line) and layout.is_comment(line, row, is_inside=bool(sentence))
        if is_comment is None and comments is None and number == 1 and layout.is_header(row):
            continue
        if is_comment is None and comments is None:
            raise ValueError(
                f"{name}, line {number}: {line[:80]!r} could be a comment or a token. Pass "
                "comments=True to skip such lines, or comments=False to read them as tokens."
            )
        if comments if is_comment is None else is_comment:
            continue
        width, others = layout.width, "most rows have"
        if may_vary and len(row) > _CONLLU_WIDTH:
            width, others = len(sentence[0] if sentence else row), "the sentence's first row has"
        if len(row) != width:
            raise ValueError(
                f"{name}, line {number}: {line[:80]!r} has {len(row)} columns, but {others} "
                f"{width}. Give every row the same columns, with _ for an empty one, and separate "
                "all of them by tabs if a token holds a space."
            )
        if not layout.is_numbered or row[0].isdecimal():
            sentence.append(row)
        elif not _RANGE_OR_NODE.fullmatch(row[0]):
            raise ValueError(
                f"{name}, line {number}: {line[:80]!r} does not begin with a word's number, as "
                "most rows do. Give it one, or begin the line with # if it is a comment."
            )
    return list(filter(None, sentences))


class _Dialect:
    """What a file's rows look like, judged by the lines that cannot be comments."""

    def __init__(self, name: str, lines: list[str]) -> None:
        plain = [line for line in lines if line and not _has_hash(line)] or [
            line
            for line in lines
            if line and (line[1:2] != " " or _LABEL.fullmatch(line.split()[-1]))
        ]
        self.columns = _splitter(name, plain)
        rows = list(map(self.columns, plain))
        self.width = max(counts := Counter(map(len, rows)), key=counts.__getitem__, default=0)
        self.is_numbered = _is_numbered([row[0] for row in rows], self.width)
        self.labels = {row[-1] for row in rows}
        self.has_chunks = bool(self.labels - {"O"}) and all(map(_CHUNK_TAG.fullmatch, self.labels))
        # A label for hashtags is on no plain line.
        for before, line in itertools.pairwise(lines):
            if _has_hash(line) and before and not _has_hash(before):
                row = self.columns(line)
                if self.is_comment(line, row, is_inside=True) is False:
                    self.labels.add(row[-1])

    def is_comment(self, line: str, row: list[str], *, is_inside: bool) -> bool | None:
        """Whether a line that starts with ``#`` is a comment or a token; None if nothing tells."""
        if self.is_numbered or _METADATA.match(line.lstrip()):
            return True
        if len(row) != self.width:
            # One that ends in a label is a ragged row.
            return not (row[-1] in self.labels and (is_inside or len(row) < self.width))
        # A comment can end in a number as well as a row can.
        has_known_label = row[-1] in self.labels and not row[-1].isdecimal()
        may_have_label, has_tabs = _LABEL.fullmatch(row[-1]), line.count("\t") >= self.width - 1
        if not self.has_chunks:
            return False if has_known_label or may_have_label or is_inside or has_tabs else None
        if has_known_label or _CHUNK_TAG.fullmatch(row[-1]):
            return False
        # Among chunk tags, a label of another kind takes more evidence.
        if line.lstrip().startswith("# "):
            return None if is_inside and may_have_label else True
        return False if is_inside and (may_have_label or has_tabs) else None

    def is_header(self, row: list[str]) -> bool:
        """Whether a first line that starts with ``#`` names the columns, above chunk tags."""
        return self.has_chunks and not _LABEL.fullmatch(row[-1])


def _has_hash(line: str) -> bool:
    return line.lstrip(" ").startswith("#")


def _is_numbered(firsts: list[str], width: int) -> bool:
    """Whether the first column counts the words. In a narrow file it could be the tokens."""
    words = [first for first in firsts if not _RANGE_OR_NODE.fullmatch(first)]
    numbers = [int(word) for word in words if word.isdecimal() and len(word) < 10]
    in_order = sum(this in (0, 1, last + 1) for last, this in itertools.pairwise([0, *numbers]))
    if width >= _CONLLU_WIDTH:
        return 2 * in_order > len(words)
    return width > 2 and in_order == len(words) and 2 in numbers


def _splitter(name: str, lines: list[str]) -> Callable[[str], list[str]]:
    """Split at any blanks if that makes a table, else at tabs, which let a token hold anything."""
    tabs = [line.count("\t") for line in lines if "\t" in line]
    split = _at_tabs if 2 * len(tabs) > len(lines) else _FIELD.findall
    if set(tabs) != {_CONLLU_WIDTH - 1} and not _has_phrases(lines):
        for other in (_FIELD.findall, str.split):
            widths = set(map(len, map(other, lines)))
            split = other if len(widths) == 1 and widths != {1} else split
    joined = [found for line in lines if (found := _JOINED.match(line))]
    # A separator that has split the row is no fault.
    joined = [found for found in joined if found[1] in "".join(split(found.string))]
    if len(joined) > max(sum(bool(line.strip(",;|")) for line in lines) / 2, 1):
        raise ValueError(
            f"{name} has {joined[0][1]!r} between its columns, as in {joined[0].string[:80]!r}. "
            "Bars, commas or semicolons can also be tokens, so save it with tabs."
        )
    return split


def _has_phrases(lines: list[str]) -> bool:
    """Whether tabs make a table whose first column holds tokens of several words.

    If the last of those words mostly look like labels, or repeat, they are a column of their own.
    """
    if not all("\t" in line and len(line.partition("\t")[0].split()) > 1 for line in lines):
        return False
    rows = list(map(_at_tabs, set(lines)))
    lasts = [row[0].split()[-1] for row in rows]
    labels = sum(bool(_LABEL.fullmatch(last)) for last in lasts)
    is_table = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    return is_table and 2 * labels < len(rows) <= 2 * len(set(lasts))


def _at_tabs(line: str) -> list[str]:
    return [column.strip(" ") or column for column in line.rstrip(" \t").split("\t")]


def _text(name: str, encoding: str) -> str:
    opener = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(name, "rt", encoding=encoding, newline="") as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise ValueError(
            f"{name}, line {len(re.findall(_NEWLINE, before)) + 1}: the bytes are not {encoding}. "
            "Pass the file's encoding, such as encoding='latin-1' or 'utf-16'; a compressed "
            "file's name must end in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is not a whole gzip file: {error}.") from None
