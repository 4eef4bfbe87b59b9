"""The labels of a training corpus, the rules they obey, and the weights they call for."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jlogit import crf
from jlogit.tagger._items import Corpus, as_lists, locate
from jlogit.tagger._model import Label

MAX_LABELS = 4096
# Not tuples: (word, tag) or (tag, chunk) would pass for a choice between its parts.
_CHOICES = (set, frozenset, list)


class Targets(NamedTuple):
    """What is known of each token.

    Attributes:
        given: Tokens by labels: one entry for a known label, several for a choice, none if unknown.
        weights: The weight of each token's sentence.
    """

    names: tuple[Label, ...]
    given: sparse.csr_array
    weights: np.ndarray
    is_first: np.ndarray

    @property
    def is_complete(self) -> bool:
        return bool((np.diff(self.given.indptr) == 1).all())

    def allowed(self) -> np.ndarray:
        return self.given.astype(bool).toarray() | (np.diff(self.given.indptr) == 0)[:, None]

    def transition_counts(self) -> np.ndarray:
        linked = self.given[1:] * (self.weights * ~self.is_first)[1:, None]
        return (self.given[:-1].T @ linked).toarray()


def label_lists(labels: Any, lengths: np.ndarray) -> list[list[Any]]:
    rows = as_lists("labels", labels, "give a list of labels for each sentence.")
    if len(rows) != len(lengths):
        raise ValueError(f"there are {len(lengths)} sentences but {len(rows)} lists of labels.")
    for index, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        if len(row) != length:
            raise ValueError(
                f"sentence {index} has {length} tokens but {len(row)} labels; give one label per "
                "token, with None for an unknown one."
            )
    return rows


def encode(rows: list[list[Any]], lengths: np.ndarray, weights: np.ndarray) -> Targets:
    """The targets of all sentences. One that is left out has length zero and an empty row."""
    flat = list(itertools.chain.from_iterable(rows))
    sizes = np.ones(len(flat), np.int32)
    if not all(map(_is_label, set(map(type, flat)))):
        choices = [_choices(label, lengths, token) for token, label in enumerate(flat)]
        flat, sizes = list(itertools.chain.from_iterable(choices)), list(map(len, choices))
    names = {name: index for index, name in enumerate(dict.fromkeys(flat))}
    if not names:
        raise ValueError("there is no labelled token with a positive weight to learn from.")
    if len(names) > MAX_LABELS:
        raise ValueError(
            f"there are {len(names):,} labels and the limit is {MAX_LABELS:,}, as time grows with "
            "their square. Merge rare labels, or train a tagger for each part of a compound label."
        )
    ids = np.fromiter(map(names.__getitem__, flat), np.int32, len(flat))
    parts = np.ones(len(ids)), ids, np.append(0, np.cumsum(sizes)).astype(np.int32)
    is_first = np.zeros(len(sizes), bool)
    is_first[(lengths.cumsum() - lengths)[lengths > 0]] = True
    plain = tuple(name.item() if isinstance(name, np.generic) else name for name in names)
    given = sparse.csr_array(parts, (len(sizes), len(names)))
    return Targets(plain, given, np.repeat(weights, lengths), is_first)


def _is_label(kind: type) -> bool:
    return issubclass(kind, str | int | np.integer)


def _choices(label: Any, lengths: np.ndarray, token: int) -> list[Label]:
    if label is None:
        return []
    choices = label if isinstance(label, _CHOICES) else (label,)
    if not choices or not all(_is_label(type(choice)) for choice in choices):
        sentence, position = locate(lengths, token)
        raise ValueError(
            f"sentence {sentence}, token {position}: the label is {label!r}; give a string or an "
            "integer, a set of them if it is one of several, or None if it is unknown."
        )
    return sorted(set(choices), key=str)


def rules(targets: Targets, scheme: str | None, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """The transitions, first labels and last labels allowed, if the targets can obey them."""
    count = len(targets.names)
    if scheme is None:
        return np.ones((count, count), bool), np.ones(count, bool), np.ones(count, bool)
    found = crf.allowed_transitions(targets.names, scheme)  # pyright: ignore[reportArgumentType]
    steps, start, end = (np.asarray(rule) for rule in (found.transitions, found.start, found.end))
    # Follow the labels that each token can take, all sentences at once.
    reachable, is_last = targets.allowed(), np.roll(targets.is_first, -1)
    reachable[is_last] &= end
    tokens = np.flatnonzero(targets.is_first)
    reachable[tokens] &= start
    linked = steps.astype(np.float32)
    while len(tokens := tokens[~is_last[tokens]] + 1):
        reachable[tokens] &= reachable[tokens - 1] @ linked > 0
    if not reachable.any(1).all():
        token = int(reachable.any(1).argmin())
        sentence, position = locate(lengths, token)
        shown = " or ".join(repr(targets.names[i]) for i in targets.given[[token]].indices)
        advice = ""
        if targets.is_complete:
            labels = np.array(targets.names, object)[targets.given.indices]
            advice = " " + crf.advice([*map(list, np.split(labels, lengths.cumsum()))], scheme)
        raise ValueError(
            f"sentence {sentence}, token {position}: the {scheme} scheme does not allow "
            f"{shown or 'any label'} there. Correct the labels, or train without a scheme.{advice}"
        )
    return steps, start, end


def choose_pairs(
    corpus: Corpus, targets: Targets, min_count: float, all_pairs: bool
) -> sparse.csr_array:
    """Attributes by labels, with an entry for each weight to learn.

    A pair's count is the sum of its absolute values times the sentences' weights. CRFsuite sums
    the values with their signs, and so loses attributes that are negative or cancel.
    """
    layout, sizes = (corpus.matrix.indices, corpus.matrix.indptr), np.abs(corpus.matrix.data)
    if not (all_pairs or sizes.all()):
        # The imaginary part keeps a pair whose values are all zero.
        sizes = sizes + 1j
    matrix = sparse.csr_array((sizes, *layout), corpus.matrix.shape)
    by_label = (targets.given * targets.weights[:, None]).T.tocsr()
    if all_pairs:
        return sparse.csr_array(min_count <= (by_label @ matrix).toarray().T)
    pairs = (by_label @ matrix).T.tocsr()
    pairs.data = pairs.data.real >= min_count
    pairs.eliminate_zeros()
    return pairs


def choose_transitions(targets: Targets, min_count: float, all_transitions: bool) -> np.ndarray:
    counts = targets.transition_counts()
    # Any transition may hide behind an unknown label.
    has_unknown = not np.diff(targets.given.indptr).all()
    return ((counts > 0) | all_transitions | has_unknown) & (counts >= min_count)
