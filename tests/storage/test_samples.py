"""Files of every kind, written by earlier releases, still open and work."""

import dataclasses
import importlib
import json
import pkgutil

import jax
import numpy as np
import pytest

import jlogit
from jlogit import tagger
from jlogit.storage import load, save
from jlogit.storage._names import RECORDS, type_named
from tests.storage import samples
from tests.storage.same import assert_same, parts

FILES = sorted(samples.FOLDER.glob("version_*/*.safetensors"))
# Data, which has formats of its own, and links, which are stored by name.
NOT_RECORDS = {jlogit.Sparse, jlogit.datasets.Table, jlogit.datasets.Sequences, jlogit.links.Link}
NOT_RECORDS.add(jlogit.GroupTerm)
# It holds code, and is stored by the name that the caller gives.
NOT_RECORDS.add(type(jlogit.likelihoods.from_log_prob(lambda score, y: score * y)))


def sample(name):
    return load(samples.FOLDER / "version_1" / f"{name}.safetensors")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_sample_gives_its_stored_answers_and_saves_again(path, tmp_path):
    value, right = load(path), json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(samples.answer(path.stem, value), right, rtol=1e-4, atol=2e-4)
    save(tmp_path / "again", value)
    assert_same(load(tmp_path / "again"), value)


def test_every_name_in_the_table_has_a_sample():
    assert {path.stem for path in FILES} == set(samples.SAMPLES)
    stored = {type(part) for path in FILES for part in parts(load(path))}
    assert [name for name in RECORDS if type_named(name) not in stored] == []


def public_classes(package):
    """The exported classes of `package` and of its public modules, and their subclasses."""
    found = [getattr(package, name) for name in package.__all__]
    for cls in found:
        if isinstance(cls, type):
            found += cls.__subclasses__()
            yield cls
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        # These two need extras, and hold no records.
        if module.name[0] != "_" and module.name not in ("plot", "sklearn"):
            yield from public_classes(importlib.import_module(f"{package.__name__}.{module.name}"))


def test_every_public_record_is_in_the_table():
    records = {
        cls
        for cls in public_classes(jlogit)
        if dataclasses.is_dataclass(cls)
        and cls.__module__.startswith("jlogit.")
        and not cls.__name__.startswith("_")
        # A doctest's class claims the module of its docstring.
        and hasattr(importlib.import_module(cls.__module__), cls.__name__)
    }
    assert jlogit.Logistic in records
    assert records - NOT_RECORDS - set(map(type_named, RECORDS)) == set()


@pytest.mark.parametrize("name", samples.LEARNERS)
def test_a_resumed_stream_equals_an_uninterrupted_one(name, tmp_path, compilations):
    learner, state, _ = sample(f"online_{name}")
    state, _ = learner.update(state, samples.X, 1 - samples.Y)
    save(tmp_path / "stream", (learner, state))
    # Labels that are all alike surprise the learner into its refits and resampling.
    rows = samples.X, 0 * samples.Y
    uninterrupted = learner.update(state, *rows)
    learner, state = load(tmp_path / "stream")
    with compilations() as events:
        resumed = learner.update(state, *rows)
    assert_same(resumed, uninterrupted)
    assert not events


def test_column_names_survive_a_file(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(samples.X, columns=samples.COLUMNS)
    learner = jlogit.online.adf()
    state, _ = learner.update(learner.init(samples.key(), samples.prior()), frame, samples.Y)
    save(tmp_path / "named", (jlogit.fit(frame, samples.Y, l2=0.1), state))
    fit, state = load(tmp_path / "named")
    swapped = frame[["dose", "age"]]
    with pytest.raises(ValueError, match="'dose', 'age' in other places"):
        jlogit.predict_proba(fit.model, swapped)
    with pytest.raises(ValueError, match="'dose', 'age' in other places"):
        learner.predict_proba(state, swapped)


def test_a_tagger_keeps_half_a_million_names(tmp_path):
    model = sample("tagger")
    names = (*model.attributes, *(f"w[{i}]={chr(i)}\n" for i in range(500_000)))
    save(tmp_path / "tagger", dataclasses.replace(model, attributes=names))
    loaded = load(tmp_path / "tagger")
    assert loaded.attributes == names
    assert tagger.predict(loaded, samples.SENTENCES) == samples.TAGS


def test_orbax_restores_the_pytrees(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    names = ("softmax_fit", "belief", "online_smc", "online_guarded", "tagger", "hmm", "kernel_fit")
    values = {name: sample(name) for name in sorted(names)}
    blank = jax.tree.map(
        lambda leaf: (jax.numpy if isinstance(leaf, jax.Array) else np).zeros_like(leaf), values
    )
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", values)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "step", blank), values)
