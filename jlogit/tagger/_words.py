"""Attributes for plain words, good enough to start with."""

import functools
import itertools
import operator
from collections.abc import Iterable


def word_features(words: Iterable[str], *, window: int = 2) -> list[list[str]]:
    """One sentence's items: each word, its shape and affixes, and its neighbours.

    Args:
        words: The tokens of one sentence.
        window: How many words to each side lend their form and shape.

    Examples:
        >>> word_features(["Oslo"], window=0)[0][:5]
        ['bias', 'word=oslo', 'shape=Xx', 'prefix=o', 'suffix=o']
    """
    if isinstance(words, str):
        raise ValueError("words is one string; split it into a list of tokens first.")
    if operator.index(window) < 0:
        raise ValueError(f"window is {window}; give the number of words to each side, from 0.")
    words = list(words)
    for position, word in enumerate(words):
        if not isinstance(word, str):
            raise ValueError(
                f"token {position} is {word!r}, not a string; give one sentence's words, such as "
                "[row[0] for row in sentence]."
            )
    lowered, shapes = [word.lower() for word in words], list(map(_shape, words))
    items = []
    for position, word in enumerate(lowered):
        item = ["bias", f"word={word}", f"shape={shapes[position]}"]
        for size in range(1, min(len(word), 4) + 1):
            item += f"prefix={word[:size]}", f"suffix={word[-size:]}"
        for other in range(max(position - window, 0), min(position + window + 1, len(words))):
            if offset := other - position:
                item += f"word[{offset}]={lowered[other]}", f"shape[{offset}]={shapes[other]}"
            if abs(offset) == 1:
                item.append(f"pair[{offset}]={word} {lowered[other]}")
        items.append(item)
    if items:
        items[0].append("first")
        items[-1].append("last")
    return items


@functools.lru_cache(1 << 14)
def _shape(word: str) -> str:
    """Runs of capitals, other letters and digits as X, x and d: ``Xx-d`` for ``Covid-19``."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word
    )
    return "".join(kind for kind, _ in itertools.groupby(kinds))
