"""Run the benchmarks on JAX's default device, print a table, and save it with its JSON."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax

from benchmarks import harness
from benchmarks.harness import Row
from evaluation import data

_GROUPS = (
    "chains",
    "segments",
    "cold",
    "dense",
    "sparse_fits",
    "paths",
    "many_fits",
    "multilevel",
    "tagging",
    "posteriors",
    "streams",
    "filters",
    "generative",
    "large",
    "devices",
)
_PACKAGES = (
    *("jlogit", "jax", "numpy", "numpyro", "scikit-learn", "statsmodels", "glum", "torch"),
    *("pytorch-crf", "python-crfsuite", "hmmlearn", "river", "vowpalwabbit", "torch-struct"),
    "adelie",
)
_COLUMNS = (
    "work",
    "jlogit",
    "against",
    "its time",
    "ratio",
    "target",
    "first call",
    "scratch",
    "accuracy",
)


def _line(row: Row) -> str:
    is_missed = row.target is not None and row.ratio is not None and row.ratio < row.target
    cells = (
        row.work,
        harness.duration(row.seconds),
        row.peer or "",
        harness.duration(row.peer_seconds),
        "" if row.ratio is None else f"{row.ratio:.3g}x",
        "" if row.target is None else f"{row.target}x{' MISSED' if is_missed else ''}",
        harness.duration(row.seconds + row.compile_seconds),
        "" if row.temporary_bytes is None else f"{row.temporary_bytes / 1e6:.1f} MB",
        row.accuracy,
    )
    return f"| {' | '.join(cells)} |"


def _machine() -> dict[str, str]:
    installed = {dist.name: dist.version for dist in metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "host": f"{platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }


def _run_tests(log: Path) -> tuple[str, int]:
    """The last line of pytest's output, and its exit status."""
    # The workers share one card, so none may reserve it.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--dist", "loadfile"]
    chosen = ["-m", "not slow", "-k", "optimised or accelerator", "--optimise"]
    with log.open("w") as file:
        done = subprocess.run(
            [*command, *chosen], env=environment, stdout=file, stderr=file, check=False
        )
    return log.read_text().strip().splitlines()[-1], done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=_GROUPS)
    parser.add_argument("--data", help=f"the folder of public data sets (default: ${data.SETTING})")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--tests", action="store_true", help="run the core value tests first")
    args = parser.parse_args()
    if args.data:
        os.environ[data.SETTING] = args.data
    args.output.mkdir(parents=True, exist_ok=True)

    text: list[str] = []

    def say(line: str) -> None:
        text.append(line)
        print(line, flush=True)

    tests, status = _run_tests(args.output / "tests.txt") if args.tests else (None, 0)
    machine, rows, skipped = _machine(), [], []
    say("; ".join(f"{name} {value}" for name, value in machine.items()) + "\n")
    if tests:
        say(f"Tests: {tests}\n")
    say(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    groups = [importlib.import_module(f"benchmarks.{name}") for name in args.only]
    for case in (case for group in groups for case in group.CASES):
        try:
            for row in case():
                rows.append(dataclasses.asdict(row))
                say(_line(row))
        except data.UnavailableError as error:
            skipped.append(str(error))
    for reason in dict.fromkeys(skipped):
        say(f"\nSkipped: {reason}.")
    if harness.missing:
        names = ", ".join(sorted(harness.missing))
        say(f'\nCould not import {names}. Install the peers with: pip install ".[benchmarks]"')

    report = {
        "machine": machine,
        "tests": tests,
        "rows": rows,
        "skipped": skipped,
        "missing": sorted(harness.missing),
    }
    (args.output / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    (args.output / "results.md").write_text("\n".join(text) + "\n")
    print(f"\nSaved results.json and results.md in {args.output}")
    sys.exit(status)


if __name__ == "__main__":
    main()
