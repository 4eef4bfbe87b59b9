"""Runs the files named on_four_*.py, each in a process with four CPU devices."""

from pathlib import Path

import pytest

from tests.sharding.launch import start

FILES = sorted(Path(__file__).parent.glob("on_four_*.py"))


def run(files, marks):
    process = start("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *files, devices=4)
    output = process.communicate()[0]
    assert process.returncode == 0, output


def test_four_devices():
    run(FILES, "not slow")


@pytest.mark.slow
def test_four_devices_with_more_options():
    run(FILES, "slow")
