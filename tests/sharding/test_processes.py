"""Two processes of two devices each, joined over the loopback address."""

import contextlib
import socket

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jlogit
from jlogit import storage, tagger
from tests.cases import gaussian
from tests.sharding.launch import start
from tests.sharding.programs import sentences

# docs/scaling.md states this limit, for the worker's heartbeat timeout.
FAILS_WITHIN = 60
PARTS = slice(301), slice(301, None)


@contextlib.contextmanager
def job(stage, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(2):
            process = start("-m", "tests.sharding.worker", stage, rank, port, folder, devices=2)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def wait_for(process, word):
    lines = []
    for line in process.stdout:
        if line.strip() == word:
            return
        lines.append(line)
    raise AssertionError("".join(lines))


def finished(stage, folder):
    with job(stage, folder) as processes:
        for process in processes:
            output = process.communicate(timeout=900)[0]
            assert process.returncode == 0, output
    return [storage.load(folder / f"found{rank}") for rank in range(2)]


@pytest.fixture
def data(tmp_path):
    x, y = gaussian()
    # Sorted by label, neither process's rows resemble the whole.
    x, y = x[np.argsort(y)], np.sort(y)
    for rank, part in enumerate(PARTS):
        np.savez(tmp_path / f"rows{rank}", x=x[part], y=y[part])
    return x, y


def test_a_job_fails_with_its_process_and_resumes_from_a_saved_model(data, tmp_path):
    with job("start", tmp_path) as (survivor, victim):
        wait_for(survivor, "saved")
        victim.kill()
        survivor.communicate(timeout=FAILS_WITHIN)
        assert survivor.returncode != 0

    right = jlogit.fit(*data, l2=1)
    assert np.abs(storage.load(tmp_path / "checkpoint").coef - right.model.coef).max() > 1e-3
    for found, part in zip(finished("resume", tmp_path), PARTS, strict=True):
        assert found["fit"].converged and found["fit"].num_steps < right.num_steps
        assert_allclose(found["fit"].model.coef, right.model.coef, atol=1e-5)
        assert_allclose(found["probs"], jlogit.predict_proba(right.model, data[0])[part], atol=1e-5)


@pytest.mark.slow
def test_the_other_models_train_on_two_processes(data, tmp_path):
    x, y = data
    storage.save(tmp_path / "checkpoint", None)
    for found in finished("everything", tmp_path):
        assert_allclose(found["sparse"].coef, found["fit"].model.coef, atol=1e-4)
        assert_allclose(found["chain"], log_softmax(x, 1)[np.arange(len(y)), 1 * y].sum(), 1e-5)
        assert_allclose(found["means"], [x[~y].mean(0), x[y].mean(0)], atol=1e-5)
        assert_allclose(found["tagger"], tagger.fit(*sentences(30)).objective, 1e-5)
        assert_allclose(found["svi"].coef, found["fit"].model.coef, atol=0.02)
