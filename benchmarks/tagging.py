"""Training and tagging against python-crfsuite, with the same features and penalty.

Training is timed once, from Python lists to a model, with jlogit's compilation included.
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Peer, Row
from evaluation import corpora
from jlogit import tagger


def train_and_tag(task: str, c1: float, c2: float, target: float) -> list[Row]:
    (x, y), (test_x, test_y) = corpora.load(task)
    seconds, result = harness.first_call(lambda: tagger.fit(x, y, l1=c1, l2=2 * c2))
    harness.require(result.converged, result.explain())
    tag = partial(tagger.predict, result.model, test_x)
    cold, predicted = harness.first_call(tag)
    f1 = 100 * tagger.chunk_scores(test_y, predicted).f1
    work = f"{task}, c1 = {c1}, c2 = {c2}, compilation included"
    accuracy = f"objective {result.objective:.1f}, F1 {f1:.2f}, {result.num_steps} steps"
    crfsuite = harness.import_peer("pycrfsuite", "python-crfsuite")
    if crfsuite is None:
        return [Row(work, seconds, 0, None, accuracy)]

    trainer, peer = crfsuite.Trainer(params={"c1": c1, "c2": c2}, verbose=False), crfsuite.Tagger()

    def train(path: str) -> None:
        for items, labels in zip(x, y, strict=True):
            trainer.append(items, labels)
        trainer.train(path)

    def peer_tag() -> list[list[str]]:
        return [peer.tag(items) for items in test_x]

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model")
        peer_seconds, _ = harness.timed(lambda: train(path))
        peer.open(path)
    last = trainer.logparser.last_iteration
    peer_f1 = 100 * tagger.chunk_scores(test_y, peer_tag()).f1
    # With L1, CRFsuite stops further from the minimum than jlogit does.
    excess = result.objective / last["loss"] - 1
    harness.require((-5e-3 if c1 else -1e-3) < excess < 1e-3, "the objectives differ")
    harness.require(abs(f1 - peer_f1) < 0.3, "the F1 scores differ")
    accuracy += f"; CRFsuite {last['loss']:.1f}, {peer_f1:.2f}, {last['num']}"
    ratio = peer_seconds / seconds
    rows = [Row(work, seconds, 0, None, accuracy, "CRFsuite", peer_seconds, ratio, target)]
    if c1:
        return rows
    return rows + harness.compare(
        f"{task}, tagging the test set",
        tag,
        [Peer("CRFsuite", peer_tag, 1)],
        cold_seconds=cold,
        memory=None,
        accuracy=f"F1 {f1:.2f} against {peer_f1:.2f}",
    )


CASES = [
    partial(train_and_tag, "CoNLL-2000", 0, 1, 2),
    partial(train_and_tag, "Spanish NER", 0, 1, 2),
    partial(train_and_tag, "Spanish NER", 0.1, 0.1, 1),
]
