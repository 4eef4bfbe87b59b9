"""Precision, recall and F1 of whole chunks, as the CoNLL shared tasks count them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from jlogit._core.records import record, static
from jlogit.crf import SCHEMES, split_tag
from jlogit.tagger._items import as_lists

# No prefix means one thing in one scheme and another in the next, so none need be named.
_CONTINUING = {prefix for scheme in SCHEMES.values() for prefix in scheme.continuing}
_EXTENDABLE = {prefix for scheme in SCHEMES.values() for prefix in scheme.extendable}


@record
class ChunkScores:
    """Counts of chunks and their ratios, which are 0 if nothing is counted. `str` is a table.

    Attributes:
        num_correct: Predicted chunks with the right start, end and type.
        types: The chunk types, sorted.
        parts: The scores of each type; `by_type` names them.
    """

    num_correct: int
    num_predicted: int
    num_true: int
    parts: tuple["ChunkScores", ...] = ()
    types: tuple[str, ...] = static(())

    @property
    def precision(self) -> float:
        return self.num_correct / max(self.num_predicted, 1)

    @property
    def recall(self) -> float:
        return self.num_correct / max(self.num_true, 1)

    @property
    def f1(self) -> float:
        return 2 * self.num_correct / max(self.num_predicted + self.num_true, 1)

    @property
    def by_type(self) -> dict[str, "ChunkScores"]:
        return dict(zip(self.types, self.parts, strict=True))

    def __str__(self) -> str:
        rows = [*self.by_type.items(), ("overall", self)]
        width = max(len(name) for name, _ in rows)
        lines = [
            f"{name:{width}} {s.precision:10.4f} {s.recall:7.4f} {s.f1:7.4f} {s.num_true:7d}"
            for name, s in rows
        ]
        return "\n".join([f"{'':{width}}  precision  recall      F1  chunks", *lines])


def chunk_scores(true: Iterable[Iterable[str]], predicted: Iterable[Iterable[str]]) -> ChunkScores:
    """Compare the chunks of two labellings, in BIO, IOB1, BIOES, BILOU, BMES or BMEWO.

    As in conlleval and seqeval, a label that cannot continue a chunk begins one.

    Examples:
        >>> scores = chunk_scores([["B-PER", "I-PER", "B-LOC"]], [["B-PER", "I-PER", "O"]])
        >>> scores.precision, scores.recall, scores.by_type["PER"].f1
        (1.0, 0.5, 1.0)
    """
    remedy = "give a list of labels for each sentence."
    true, predicted = as_lists("true", true, remedy), as_lists("predicted", predicted, remedy)
    if len(true) != len(predicted):
        raise ValueError(f"true has {len(true)} sentences but predicted has {len(predicted)}.")
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for index, (right, guess) in enumerate(zip(true, predicted, strict=True)):
        if len(right) != len(guess):
            raise ValueError(
                f"sentence {index} has {len(right)} true labels but {len(guess)} predicted ones."
            )
        try:
            wanted, found = set(_chunks(right)), set(_chunks(guess))
        except ValueError as error:
            raise ValueError(f"sentence {index}: {error}") from None
        for counter, chunks in zip(counts, (wanted & found, found, wanted), strict=True):
            counter.update(kind for kind, _, _ in chunks)
    types = tuple(sorted(counts[1] | counts[2]))
    correct, found, wanted = counts
    parts = tuple(ChunkScores(correct[kind], found[kind], wanted[kind]) for kind in types)
    return ChunkScores(correct.total(), found.total(), wanted.total(), parts, types)


def _chunks(labels: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each chunk's type, first position and the position after it."""
    start, current, is_open = 0, None, False
    for position, label in enumerate([*labels, "O"]):
        prefix, kind = split_tag(label)
        if not (is_open and prefix in _CONTINUING and kind == current):
            if current is not None:
                yield current or "_", start, position
            start, current = position, None if prefix == "O" else kind
        is_open = prefix in _EXTENDABLE
