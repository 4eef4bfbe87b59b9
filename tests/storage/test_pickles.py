"""Pickles that earlier releases wrote still open, and new ones do not name a class's module."""

import copy
import dataclasses
import json
import pickle
import pickletools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogit
from jlogit import Status, bayes, expfam, likelihoods
from jlogit.storage import _migrations, _pickles, load
from tests.storage import samples
from tests.storage.same import assert_same

pytest.importorskip("pandas")
pytest.importorskip("narwhals")
from tests.storage import pickles

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FOLDERS = sorted(samples.FOLDER.glob("pickles_*"))
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def skip_if_newer(folder):
    if folder.name == "pickles_1" and jax.__version_info__ < (0, 10, 2):
        pytest.skip("these records' keys name modules of JAX 0.10.2, which wrote them")


def opened(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@each_format
def test_pickled_records_equal_the_saved_ones(folder):
    skip_if_newer(folder)
    files = folder.with_name(folder.name.replace("pickles", "version")).glob("*.safetensors")
    right = {path.stem: load(path) for path in sorted(files)}
    assert_same(opened(folder, "records"), right)


@each_format
@pytest.mark.parametrize("name", pickles.OTHERS)
def test_a_pickle_predicts_resumes_and_summarises(folder, name):
    right = json.loads((folder / f"{name}.json").read_text())
    again = pickle.loads(pickle.dumps(opened(folder, name)))
    np.testing.assert_allclose(pickles.answer(name, again), right, rtol=1e-3, atol=1e-3)


@each_format
def test_a_pickled_estimator_has_every_argument(folder):
    for name in pickles.OTHERS.keys() - {"status", "sparse"}:
        estimator = opened(folder, name)
        assert estimator.get_params(deep=False).keys() <= vars(estimator).keys()


def test_a_fresh_process_needs_no_import_and_loads_only_what_it_opens(request):
    skip_if_newer(FOLDERS[0])
    code = """
import pickle, sys
from pathlib import Path
for name in "status", "sparse", "records":
    for folder in sys.argv[1:]:
        pickle.loads(Path(folder, f"{name}.pickle").read_bytes())
        print([m for m in ("jlogit.online", "numpyro", "sklearn") if m in sys.modules])
"""
    command = [sys.executable, "-c", code, *FOLDERS]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    # Only the records of format 2 include a state of `SequentialSVI`.
    records = ["['jlogit.online']", "['jlogit.online', 'numpyro']"]
    assert done.stdout.splitlines() == ["[]"] * 4 + records, done.stderr


def test_a_new_pickle_names_no_module_that_may_move():
    values = [opened(FOLDERS[-1], name) for name in ("records", "sparse", "status")]
    values.append(likelihoods.from_log_prob(gaussian))
    texts = {arg for _, arg, _ in pickletools.genops(pickle.dumps(values)) if isinstance(arg, str)}
    modules = {text for text in texts if text.startswith("jlogit")}
    assert modules == {"jlogit.links", "jlogit.storage._pickles"}
    # JAX keeps this one in place for the sake of pickles.
    assert {text for text in texts if text.startswith("jax")} == {"jax._src.array"}


def gaussian(score, y):
    return -((y - score) ** 2)


def test_only_the_classes_that_moved_are_in_a_former_module():
    with pytest.raises(AttributeError, match="colour"):
        pickle.loads(b"cjlogit.bayes._belief\ncolour\n.")
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"cjlogit.bayes._beliefs\nBelief\n.")


@pytest.mark.parametrize(
    ("name", "version", "fields"),
    [("Logistic", 99, {}), ("Forest", 2, {}), ("Logistic", 2, {"dropout": 0.1})],
)
def test_a_later_releases_pickle_asks_for_an_upgrade(name, version, fields):
    with pytest.raises(pickle.UnpicklingError, match="newer jlogit"):
        _pickles.restore(name, version, fields)


NAN = np.nan
CODES = [Status.CONVERGED, Status.MAX_STEPS, Status.INVALID_INPUT, Status.STALLED]


@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("bayes.Approximation", {"log_evidence": [-1, -1, NAN]}),
        ("expfam.PriorShift", {"class_priors": [[0, 1], [0, 1], [NAN, NAN]]}),
        (
            "expfam.EMFit",
            {"history": [[1, 1, 1], [1, 2, 3], [NAN] * 3, [1, 2, 2]], "num_steps": [1, 2, 0, 1]},
        ),
    ],
)
def test_a_stack_of_older_results_gets_each_ones_status(name, fields, array):
    count = len(next(iter(fields.values())))
    fields = {key: array(value) for key, value in fields.items()}
    fields["converged"] = array(np.arange(count) == 0)
    status = _migrations.migrated(name, 1, fields)["status"]
    assert_same(status, array(CODES[:count], np.int32))


class Scaled(expfam.Family):
    factor: float

    def log_partition(self, natural):
        return self.factor * natural


@dataclasses.dataclass(frozen=True)
class Titled(likelihoods.Bernoulli):
    heading: str = "mine"


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_keep_names_and_ones_own_classes(clone):
    model = jlogit.Logistic(np.ones(1), 0.0, likelihood=Titled(), feature_names=("age",))
    for value in model, Scaled(2.0), bayes.normal_prior(1, num_classes=3), Status.STALLED:
        assert_same(clone(value), value)
        assert jax.tree.structure(clone(value)) == jax.tree.structure(value)


def test_a_deep_copy_shares_no_array():
    model = jlogit.Logistic(np.ones(1), 0.0)
    assert copy.copy(model).coef is model.coef
    assert not np.shares_memory(copy.deepcopy(model).coef, model.coef)
