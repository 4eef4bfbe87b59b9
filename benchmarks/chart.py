"""Draw the README's picture from the results of a run: `python -m benchmarks.chart`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

_FIGURE = "docs/figures/speed.png"
# A bar's label, and how its row's work and peer begin.
_BARS = (
    ("CRF loss and gradient, against pytorch-crf", "CRF loss and gradient (64", "pytorch-crf"),
    ("Viterbi, against pytorch-crf", "Viterbi (64", "pytorch-crf"),
    ("posterior by SVI, against NumPyro", "bayes.svi", "NumPyro"),
    ("Bayesian pass over a stream, against river", "online.run with adf", "river"),
    ("crossed multilevel fit, against R's glmer", "crossed VerbAgg", "glmer"),
    ("1,000 bootstrap fits, against scikit-learn", "1,000 bootstrap", "a loop of scikit-learn"),
    ("dense fit, against scikit-learn", "binary fit, 500,000", "scikit-learn"),
    ("sparse fit, against scikit-learn", "sparse fit, polarity, l2", "scikit-learn"),
    ("lasso path, against adelie", "lasso path", "adelie"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default="benchmark-results/results.json")
    rows = json.loads(parser.parse_args().results.read_text())["rows"]
    ratios = {
        label: row["ratio"]
        for label, work, peer in _BARS
        for row in reversed(rows)
        if row["work"].startswith(work) and (row["peer"] or "").startswith(peer)
    }
    labels = sorted(ratios, key=ratios.__getitem__)
    figure = Figure((7.5, 2.7), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [ratios[label] - 1 for label in labels], left=1)
    axes.bar_label(bars, [f"{ratios[label]:.2g}x" for label in labels], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.18, 100), xlabel="times as fast, warm, on two CPU cores")
    axes.set_xticks([1, 3, 10, 30], ["1", "3", "10", "30"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_FIGURE, dpi=110)


if __name__ == "__main__":
    main()
