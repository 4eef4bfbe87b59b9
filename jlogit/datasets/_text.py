"""A tagging task derived from the documentation that ships with Python."""

import dataclasses
import re
import textwrap

import numpy as np
from jaxtyping import Bool, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences:
    """Padded sequences of tokens and their tags, which index `tag_names`."""

    tokens: Int[np.ndarray, "sequences time"]
    tags: Int[np.ndarray, "sequences time"]
    mask: Bool[np.ndarray, "sequences time"]
    tag_names: tuple[str, ...]


def word_boundaries() -> Sequences:
    """Lines of Python's language reference without their spaces: find the words.

    Tokens are lower-case ASCII codes, at most 64 to a line. A word's first letter is tagged B,
    its other letters I, and any other character O. The text is that of `pydoc_data` in the
    running Python, without repeated paragraphs, so it varies a little between versions.
    """
    from pydoc_data.topics import topics  # pyright: ignore[reportMissingImports]

    width = 64
    text = "\n\n".join(topics.values()).lower().encode("ascii", "ignore").decode()
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    prose = [part for part in paragraphs if len(re.findall("[a-z]", part)) > 0.7 * len(part)]
    lines = [line for part in prose for line in textwrap.wrap(part, width)]

    tokens, tags = np.zeros((2, len(lines), width), np.int32)
    for row, line in enumerate(lines):
        marked = re.sub("[a-z]+", lambda word: "B" + "I" * (len(word[0]) - 1), line)
        characters = line.replace(" ", "").encode()
        tokens[row, : len(characters)] = list(characters)
        tags[row, : len(characters)] = [max("OBI".find(c), 0) for c in marked.replace(" ", "")]
    return Sequences(tokens, tags, tokens > 0, ("O", "B", "I"))
