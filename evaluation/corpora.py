"""The public tagging corpora, with the features that are customary for each."""

from typing import Any

from evaluation import data
from jlogit import tagger

# Each template is a column, with the first and last offset of an n-gram in it.
_TEMPLATES = [
    *((0, offset, offset) for offset in range(-2, 3)),
    *((0, offset, offset + 1) for offset in (-1, 0)),
    *((1, offset, offset + span) for span in range(3) for offset in range(-2, 3 - span)),
]


def _chunking_items(rows: list[list[str]]) -> list[list[str]]:
    """A window of two to each side, with n-grams of words and of parts of speech."""
    columns, items = list(zip(*rows, strict=True)), [[] for _ in rows]
    for column, first, last in _TEMPLATES:
        for i in range(max(-first, 0), min(len(rows) - last, len(rows))):
            gram = "|".join(columns[column][i + first : i + last + 1])
            items[i].append(f"{'wp'[column]}[{first}:{last}]={gram}")
    items[0].append("first")
    items[-1].append("last")
    return items


def _entity_items(rows: list[list[str]]) -> list[dict[str, Any]]:
    """Dicts of strings and booleans, as is usual with sklearn-crfsuite."""
    items = []
    for i, (word, _, _) in enumerate(rows):
        item = {"bias": 1.0, "end3": word[-3:], "end2": word[-2:], "is_digit": word.isdigit()}
        for offset in (-1, 0, 1):
            if not 0 <= i + offset < len(rows):
                item[f"{offset}:outside"] = True
                continue
            other, part, _ = rows[i + offset]
            item[f"{offset}:word"] = other.lower()
            item[f"{offset}:is_title"] = other.istitle()
            item[f"{offset}:is_upper"] = other.isupper()
            item[f"{offset}:part"] = part
            item[f"{offset}:part2"] = part[:2]
        items.append(item)
    return items


_TASKS = {
    "CoNLL-2000": (_chunking_items, "conll2000_train.txt.gz", "conll2000_test.txt.gz"),
    "Spanish NER": (_entity_items, "esp.train.gz", "esp.testb.gz"),
}


def load(task: str) -> list[tuple[list, list]]:
    """The items and labels of the training set, then of the test set."""
    describe, *names = _TASKS[task]
    files = [tagger.read_conll(data.path(name), encoding="latin-1") for name in names]
    return [([describe(s) for s in file], [[row[-1] for row in s] for s in file]) for file in files]
