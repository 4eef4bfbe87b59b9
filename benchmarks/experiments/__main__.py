"""Run the experiments, print their tables and draw their figures."""

import argparse
from pathlib import Path

from benchmarks.experiments import chunking, spam, unlabelled
from benchmarks.experiments.report import draw, table
from evaluation import data

_EXPERIMENTS = {"spam": spam.run, "chunking": chunking.run, "unlabelled": unlabelled.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experiments", description=__doc__)
    parser.add_argument("--only", choices=_EXPERIMENTS, help="run one experiment")
    parser.add_argument("--figures", type=Path, default=Path(__file__).parents[2] / "docs/figures")
    options = parser.parse_args()
    options.figures.mkdir(parents=True, exist_ok=True)
    for name in [options.only] if options.only else _EXPERIMENTS:
        try:
            panels = _EXPERIMENTS[name]()
        except data.UnavailableError as error:
            parser.exit(1, f"{name}: {error}\n")
        print(*map(table, panels), sep="\n\n", end="\n\n", flush=True)
        draw(panels, options.figures / f"{name}.png")


if __name__ == "__main__":
    main()
