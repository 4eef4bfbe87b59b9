"""Damaged, foreign and newer files, and saves that fail."""

import errno
import functools
import os
import pickle
import stat

import numpy as np
import pytest
import safetensors.numpy

import jlogit
from jlogit.storage import _file, load, save
from tests.storage.same import assert_same

MODEL = jlogit.Logistic(np.array([1.0, -2.0], np.float32), 0.5)


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "model", MODEL)
    return tmp_path / "model"


def test_any_safetensors_reader_finds_the_arrays(path):
    assert safetensors.numpy.load_file(path)["obj.coef"].tolist() == [1, -2]


def test_every_truncation_is_reported(path):
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cannot load .*model: it is truncated"):
            load(path)


@pytest.mark.parametrize("bit", [1, 32])
def test_every_changed_byte_is_reported(path, bit):
    content = path.read_bytes()
    for i, byte in enumerate(content):
        path.write_bytes(content[:i] + bytes([byte ^ bit]) + content[i + 1 :])
        with pytest.raises(ValueError, match="cannot load"):
            load(path)


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(MODEL),
        b"a,b\n1,2\n" * 9,
        safetensors.numpy.save({"coef": MODEL.coef}),
        safetensors.numpy.save({"coef": MODEL.coef}, {"format": "pt"}),
    ],
    ids=["pickle", "text", "safetensors", "torch"],
)
def test_a_foreign_file_is_reported(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"not written by jlogit\.save"):
        load(path)


def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_file, "FORMAT_VERSION", 99)
        save(path, MODEL)
    with pytest.raises(ValueError, match=r"version 99, newer .* upgrade jlogit"):
        load(path)


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"record": "fractions.Fraction", "fields": {}}, "type 'fractions.Fraction'.*newer"),
        ({"record": "Logistic", "fields": {"dropout": 0.1}}, "field 'dropout'.*newer"),
        ({"link": "from_log_cdf"}, "link 'from_log_cdf'.*newer"),
        ({"set": []}, "newer"),
        ({"record": "Logistic", "fields": {}}, "damaged"),
        ({"numpy": "absent"}, "damaged"),
    ],
)
def test_names_are_looked_up_only_in_the_tables(path, structure, message):
    _file.write(path, structure, {})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_field_that_an_older_file_lacks_takes_its_default(path):
    fields = {"coef": {"numpy": "coef"}, "intercept": 0.5}
    _file.write(path, {"record": "Logistic", "fields": fields}, {"coef": MODEL.coef})
    assert_same(load(path), MODEL)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, step, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, step, fail)
        save(path, "new")
    assert_same(load(path), MODEL)
    assert list(path.parent.iterdir()) == [path]


def test_a_refused_object_leaves_the_old_file(path):
    with pytest.raises(ValueError, match="cannot save"):
        save(path, (MODEL, print))
    assert_same(load(path), MODEL)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes and symbolic links")
def test_saving_keeps_modes_and_links_as_a_plain_write_does(path):
    plain, link = path.with_name("plain"), path.with_name("latest")
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save(str(link), "new")
    assert (link.is_symlink(), load(path), stat.S_IMODE(path.stat().st_mode)) == (
        True,
        "new",
        0o640,
    )


def test_a_bad_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        save(tmp_path / "absent" / "model", MODEL)
    with pytest.raises(FileExistsError, match="not a regular file"):
        save(tmp_path, MODEL)


def nested(depth):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), 1)


def cycle():
    items = [MODEL]
    items.append({"again": (items,)})
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (cycle, r"obj\[1\]\['again'\]\[0\]: it is obj, .* cycle"),
        (lambda: nested(5000), "limit of 100 levels"),
        (lambda: {"k" * 10**6: [np.zeros(1)] * 101}, "101 arrays pass the 100 MB"),
    ],
)
def test_what_no_file_can_hold_is_refused_and_the_old_file_stays(path, make, message):
    with pytest.raises(ValueError, match=message):
        save(path, make())
    assert_same(load(path), MODEL)


def test_the_deepest_nesting_and_a_part_that_occurs_twice_come_back(path):
    save(path, [nested(99)] * 2)
    assert load(path) == [nested(99)] * 2
