"""CoNLL column files and CoNLL-U."""

import gzip
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable

_MARKER = re.compile(r"-DOCSTART-(\s|$)|#(begin|end) document")
_METADATA = re.compile(r"# ?[\w.:-]+( \w+)? =( |\w)|# new(doc|par)\b")
_LABEL = re.compile(r"[BIESLU]-.+|[A-Z][A-Z$_-]*|#")
_CHUNK_TAG = re.compile(r"[BIESLU]-.+|O")
_RANGE_OR_NODE = re.compile(r"\d+[-.]\d+")
# Files that were joined keep their byte-order marks. A mark on its own is a token.
_MARK = re.compile(r"\A\ufeff|^\ufeff(?![ \t])", re.MULTILINE)
_BLANKS, _NEWLINE = re.compile(r"[ \t]+"), re.compile(r"\r\n?|\n")
_CSV_ROW = re.compile(r"[^\s,;]+[,;](\S*$|[ \t])")
_CONLLU_WIDTH = 10


def read_conll(path: str | os.PathLike[str], *, encoding: str = "utf-8") -> list[list[list[str]]]:
    """A file's sentences, each a list of rows of column strings.

    Blank lines end sentences. Columns are separated by tabs or spaces.
    Document markers, comments, and CoNLL-U's multiword ranges and empty nodes are skipped. A name
    that ends in ``.gz`` is decompressed.

    Raises:
        ValueError: A row has another number of columns than the rest, or is not in `encoding`.
    """
    name = os.fspath(path)
    text = _text(name, encoding)
    texts = (line if line.strip() else "" for line in text.split("\n"))
    lines = ["" if _MARKER.match(line) else line.strip(" \t") for line in texts]
    filled = [line for line in lines if line.strip(",;")]
    joined = list(filter(_CSV_ROW.match, filled))
    if len(joined) > max(len(filled) / 2, 1):
        raise ValueError(
            f"{name} has commas or semicolons between its columns, as in {joined[0][:80]!r}. "
            "Save it with tabs, or read it with the csv module."
        )
    layout = _Layout(lines)
    # CoNLL-2008, 2009 and 2012 add a column for each predicate of a sentence.
    may_vary = layout.width > _CONLLU_WIDTH and (layout.is_numbered or "#begin document" in text)

    sentences: list[list[list[str]]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line:
            sentences.append([])
            continue
        row, sentence = layout.columns(line), sentences[-1]
        if line[0] == "#" and layout.is_comment(line, row, is_inside=bool(sentence)):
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


class _Layout:
    """What a file's rows look like, judged by the lines that cannot be comments."""

    def __init__(self, lines: list[str]) -> None:
        plain = [line for line in lines if line and line[0] != "#"] or [
            line for line in lines if line and _LABEL.fullmatch(line.split()[-1])
        ]
        self.columns = _splitter(plain)
        rows = list(map(self.columns, plain))
        self.width = max(counts := Counter(map(len, rows)), key=counts.__getitem__, default=0)
        self.is_numbered = _is_numbered([row[0] for row in rows], self.width)
        self.labels = {row[-1] for row in rows}
        self.has_chunks = bool(self.labels - {"O"}) and all(map(_CHUNK_TAG.fullmatch, self.labels))
        # A label for hashtags is on no plain line.
        for before, line in itertools.pairwise(lines):
            if line[:1] == "#" and before[:1] not in ("", "#"):
                row = self.columns(line)
                if not self.is_comment(line, row, is_inside=True):
                    self.labels.add(row[-1])

    def is_comment(self, line: str, row: list[str], *, is_inside: bool) -> bool:
        """Whether a line that starts with ``#`` is a comment rather than a token."""
        if self.is_numbered or _METADATA.match(line):
            return True
        if len(row) != self.width:
            # One that ends in a label is a ragged row.
            return not (row[-1] in self.labels and (is_inside or len(row) < self.width))
        if self.has_chunks:
            return not _CHUNK_TAG.fullmatch(row[-1])
        has_label = row[-1] in self.labels or _LABEL.fullmatch(row[-1])
        return not (has_label or is_inside or line.count("\t") >= self.width - 1)


def _is_numbered(firsts: list[str], width: int) -> bool:
    """Whether the first column counts the words. In a narrow file it could be the tokens."""
    words = [first for first in firsts if not _RANGE_OR_NODE.fullmatch(first)]
    numbers = [int(word) for word in words if word.isdecimal() and len(word) < 10]
    in_order = sum(this in (0, 1, last + 1) for last, this in itertools.pairwise([0, *numbers]))
    if width >= _CONLLU_WIDTH:
        return 2 * in_order > len(words)
    return width > 2 and in_order == len(words) and 2 in numbers


def _splitter(lines: list[str]) -> Callable[[str], list[str]]:
    """Split at any blanks if that makes a table, else at tabs, which let a token hold spaces."""
    tabs = [line.count("\t") for line in lines if "\t" in line]
    is_conllu = set(tabs) == {_CONLLU_WIDTH - 1}
    is_table = len({len(_BLANKS.split(line)) for line in lines}) == 1
    if 2 * len(tabs) <= len(lines) or (is_table and not is_conllu):
        return _BLANKS.split
    return lambda line: [column.strip(" ") for column in line.split("\t")]


def _text(name: str, encoding: str) -> str:
    opener = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(name, "rt", encoding=encoding) as file:
            return _MARK.sub("", file.read())
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise ValueError(
            f"{name}, line {len(re.findall(_NEWLINE, before)) + 1}: the bytes are not {encoding}. "
            "Pass the file's encoding, such as encoding='latin-1' or 'utf-16'; a compressed "
            "file's name must end in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is not a whole gzip file: {error}.") from None
