"""CoNLL column files and CoNLL-U."""

import gzip
import os
import re
import zlib
from collections import Counter

_MARKER = re.compile(r"-DOCSTART-(\s|$)|#(begin|end) document")
_METADATA = re.compile(r"# ?[\w.:-]+( \w+)? = |# new(doc|par)\b")
_WORD_ID, _OTHER_ID = re.compile(r"\d+"), re.compile(r"\d+[-.]\d+")
_SPACES, _NEWLINE = re.compile(r"[ \t]+"), re.compile(r"\r\n?|\n")


def read_conll(path: str | os.PathLike[str], *, encoding: str = "utf-8") -> list[list[list[str]]]:
    """A file's sentences, each a list of rows of column strings.

    Blank lines end sentences. Columns are separated by tabs or, if there are none, by spaces.
    Document markers, comments, and CoNLL-U's multiword ranges and empty nodes are skipped. A name
    that ends in ``.gz`` is decompressed.

    Raises:
        ValueError: A row has another number of columns than the rest, or is not in `encoding`.
    """
    name = os.fspath(path)
    lines = [line.strip(" \t") for line in _text(name, encoding).split("\n")]
    plain = [line for line in lines if line and line[0] != "#" and not _MARKER.match(line)]
    # With tabs a token may hold spaces, as in "New York" or "10 000".
    has_tabs = 2 * sum("\t" in line for line in plain or lines) > len(plain)

    def columns(line: str) -> list[str]:
        if not has_tabs:
            return _SPACES.split(line)
        return [column.strip(" ") for column in line.split("\t")]

    rows = list(map(columns, plain or filter(None, lines)))
    width = max(counts := Counter(map(len, rows)), key=counts.__getitem__, default=0)
    is_numbered = width >= 8 and all(
        _WORD_ID.fullmatch(row[0]) or _OTHER_ID.fullmatch(row[0]) for row in rows
    )

    sentences: list[list[list[str]]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line or _MARKER.match(line):
            sentences.append([])
            continue
        row = columns(line)
        if line[0] == "#" and (is_numbered or _is_comment(line, row, width, sentences[-1])):
            continue
        if len(row) != width:
            raise ValueError(
                f"{name}, line {number}: {line[:80]!r} has {len(row)} columns, but most rows have "
                f"{width}. Give every row the same columns, with _ for an empty one, and separate "
                "all of them by tabs if a token holds a space."
            )
        if not (is_numbered and _OTHER_ID.fullmatch(row[0])):
            sentences[-1].append(row)
    return list(filter(None, sentences))


def _is_comment(line: str, row: list[str], width: int, earlier: list[list[str]]) -> bool:
    """Whether a line that starts with ``#`` is no token. Comments stand before a sentence."""
    return not earlier and (len(row) != width or bool(_METADATA.match(line)))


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
