"""An HMM against a CRF on CoNLL-2000 chunking. Both see each token's word and part of speech."""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks.experiments.report import Panel, tuned
from evaluation import data
from jlogit import crf, expfam, tagger

SIZES = (10, 30, 100, 300, 1000, 3000, 8000)
SMOOTHINGS, PENALTIES = (0.01, 0.1, 1.0), (0.02, 0.2, 2.0)

# Each token is a word, a part of speech and a chunk tag.
Corpus = list[list[list[str]]]
Labelling = list[list[str]]


def _tags(corpus: Corpus) -> Labelling:
    return [[tag for _, _, tag in sentence] for sentence in corpus]


def _hmm(train: Corpus, test: Corpus, smoothing: float) -> Labelling:
    names = [sorted(set(column)) for column in zip(*itertools.chain(*train), strict=True)]
    codes = [{name: code for code, name in enumerate(column)} for column in names]

    def encoded(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """Codes, with -1 for what training never saw, and the mask."""
        lengths = np.array([len(sentence) for sentence in corpus])
        mask = np.arange(lengths.max()) < lengths[:, None]
        table = np.zeros((*mask.shape, 3), np.int32)
        table[mask] = [
            [known.get(name, -1) for known, name in zip(codes, token, strict=True)]
            for token in itertools.chain(*corpus)
        ]
        return table, mask

    table, mask = encoded(train)
    hmm = expfam.fit_hmm(
        expfam.Categorical((len(names[0]), len(names[1]))),
        table[..., :2],
        table[..., 2],
        num_states=len(names[2]),
        mask=mask,
        smoothing=smoothing,
        transition_smoothing=smoothing,
    )
    # A value that training never saw says nothing, as it says nothing to the CRF.
    table, mask = encoded(test)
    log_probs = np.split(np.asarray(hmm.emissions.natural).T, [len(names[0])])
    emissions = sum(np.where(table[..., [j]] < 0, 0, log_probs[j][table[..., j]]) for j in (0, 1))
    chain = expfam.hmm_to_chain(hmm.initial_probs, hmm.transition_probs, emissions, mask=mask)
    paths = np.asarray(crf.viterbi(chain)[0]).tolist()
    return [[names[2][state] for state in path if state >= 0] for path in paths]


def _crf(train: Corpus, test: Corpus, l2: float) -> list:
    def attributes(corpus: Corpus) -> list:
        """One weight for each of the HMM's probabilities; "first" stands for the initial ones."""
        return [
            [[f"w={w}", f"pos={pos}", *["first"] * (t == 0)] for t, (w, pos, _) in enumerate(row)]
            for row in corpus
        ]

    fit = tagger.fit(attributes(train), _tags(train), l2=l2, all_pairs=True, all_transitions=True)
    return tagger.predict(fit.model, attributes(test))


def _curve(
    method: Callable[[Corpus, Corpus, float], Labelling], settings: tuple[float, ...]
) -> np.ndarray:
    train, test = (
        tagger.read_conll(data.path(f"conll2000_{part}.txt.gz")) for part in ("train", "test")
    )
    train = [train[i] for i in np.random.default_rng(0).permutation(len(train))]
    validation = train[SIZES[-1] :]
    f1 = np.empty((2, len(SIZES), len(settings), 1))
    for i, j in np.ndindex(len(SIZES), len(settings)):
        labels = method(train[: SIZES[i]], validation + test, settings[j])
        f1[0, i, j] = tagger.chunk_scores(_tags(validation), labels[: len(validation)]).f1
        f1[1, i, j] = tagger.chunk_scores(_tags(test), labels[len(validation) :]).f1
    return 100 * tuned(-f1[0], f1[1])


def run() -> list[Panel]:
    curves = {"HMM": _curve(_hmm, SMOOTHINGS), "CRF": _curve(_crf, PENALTIES)}
    return [Panel("CoNLL-2000 chunking: test F1, %", "training sentences", SIZES, {**curves})]
