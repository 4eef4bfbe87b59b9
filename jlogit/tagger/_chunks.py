"""Precision, recall and F1 of whole chunks, as the CoNLL shared tasks count them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from jlogit._core import checks
from jlogit._core.records import record, static
from jlogit.crf import SCHEMES, is_whole, read_chunks
from jlogit.tagger._items import as_lists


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


def chunk_scores(
    true: Iterable[Iterable[str]],
    predicted: Iterable[Iterable[str]],
    *,
    scheme: str | None = None,
    strict: bool = False,
) -> ChunkScores:
    """Compare the chunks of two labellings, in BIO, IOB1, BIOES, BILOU, BMES or BMEWO.

    As in conlleval and seqeval, a label that cannot continue a chunk begins one.

    Args:
        true: A list of labels for each sentence.
        predicted: The same, from a tagger.
        scheme: The labels' scheme. A label with another's prefix is then an error.
        strict: Count only the chunks that are spelled as `scheme` demands, as seqeval's strict mode
            does.

    Examples:
        >>> scores = chunk_scores([["B-PER", "I-PER", "B-LOC"]], [["B-PER", "I-PER", "O"]])
        >>> scores.precision, scores.recall, scores.by_type["PER"].f1
        (1.0, 0.5, 1.0)
        >>> chunk_scores([["B-PER"]], [["I-PER"]], scheme="BIO", strict=True).f1
        0.0
    """
    if strict or scheme is not None:
        checks.choice("scheme", scheme, SCHEMES)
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
            wanted, found = (set(_chunks(tags, scheme, strict)) for tags in (right, guess))
        except ValueError as error:
            raise ValueError(f"sentence {index}: {error}") from None
        for counter, chunks in zip(counts, (wanted & found, found, wanted), strict=True):
            counter.update(kind or "_" for kind, _, _ in chunks)
    types = tuple(sorted(counts[1] | counts[2]))
    correct, found, wanted = counts
    parts = tuple(ChunkScores(correct[kind], found[kind], wanted[kind]) for kind in types)
    return ChunkScores(correct.total(), found.total(), wanted.total(), parts, types)


def _chunks(labels: list[str], scheme: str | None, strict: bool) -> Iterator[tuple[str, int, int]]:
    """Each chunk's type, first position and the position after it."""
    for chunk in read_chunks(labels, scheme):
        if scheme is None or not strict:
            yield chunk
        elif scheme == "IOB1":
            yield from _strict_iob1(labels, chunk)
        elif is_whole(labels, chunk, scheme):
            yield chunk


def _strict_iob1(labels: list[str], chunk: tuple[str, int, int]) -> Iterator[tuple[str, int, int]]:
    """seqeval keeps the I's after an illegal B, and drops a B before a B of another type."""
    kind, start, stop = chunk
    start += not is_whole(labels, chunk, "IOB1")
    last, following = [*labels[stop - 1 : stop + 1], "O"][:2]
    if start < stop and not (last[0] == following[0] == "B" and last != following):
        yield kind, start, stop
