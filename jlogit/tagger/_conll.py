"""CoNLL column files and CoNLL-U."""

import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable

_MARKER = re.compile(r"-DOCSTART-(\s|$)|#(begin|end) document")
_METADATA = re.compile(r"# ?[\w.:-]+( \w+)? =( |\w)|# new(doc|par)\b")
_LABEL = re.compile(r"[BIESLU]-.+|[A-Z][A-Z$_-]*")
_ID = re.compile(r"\d+([-.]\d+)?")
_BLANKS, _NEWLINE = re.compile(r"[ \t]+"), re.compile(r"\r\n?|\n")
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
    texts = (line if line.strip() else "" for line in _text(name, encoding).split("\n"))
    lines = ["" if _MARKER.match(line) else line.strip(" \t") for line in texts]
    # The layout is judged by the lines that cannot be comments.
    plain = [line for line in lines if line and line[0] != "#"] or [
        line for line in lines if line and _LABEL.fullmatch(line.split()[-1])
    ]
    columns = _splitter(plain)
    rows = list(map(columns, plain))
    width = max(counts := Counter(map(len, rows)), key=counts.__getitem__, default=0)
    is_numbered = width >= _CONLLU_WIDTH and all(_ID.fullmatch(row[0]) for row in rows)
    labels = {row[-1] for row in rows}

    def is_comment(line: str, row: list[str], is_inside: bool) -> bool:
        if is_numbered or _METADATA.match(line):
            return True
        if len(row) != width:
            # One that ends in a label is a ragged row.
            return not (row[-1] in labels and (is_inside or len(row) < width))
        has_label = row[-1] in labels or _LABEL.fullmatch(row[-1])
        return not (has_label or is_inside or "\t" in line or width == 1)

    sentences: list[list[list[str]]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line:
            sentences.append([])
            continue
        row = columns(line)
        if line[0] == "#" and is_comment(line, row, bool(sentences[-1])):
            continue
        if len(row) != width:
            raise ValueError(
                f"{name}, line {number}: {line[:80]!r} has {len(row)} columns, but most rows have "
                f"{width}. Give every row the same columns, with _ for an empty one, and separate "
                "all of them by tabs if a token holds a space."
            )
        if not is_numbered or row[0].isdigit():
            sentences[-1].append(row)
    return list(filter(None, sentences))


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
