"""Multilevel fits beside R's `glmer`, and their time at one and ten times the rows and groups.

`Rscript` must be on the PATH, with lme4. Run as a module, this times a first fit of VerbAgg.
"""

import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np

import jlogit
from benchmarks import harness
from benchmarks.harness import Peer, Row
from evaluation import data, multilevel

_MAX_GROWTH = 14
# It prints a line for each of two fits: seconds, log-likelihood, estimates and their errors.
_GLMER = """
suppressMessages(library(lme4))
rows <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
formula <- r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)
for (round in 1:2) {
  seconds <- system.time(fit <- suppressWarnings(glmer(formula, rows, binomial)))[["elapsed"]]
  cat(sprintf("%.8f", c(seconds, logLik(fit), coef(summary(fit))[, 1:2])), "\n")
}
"""


def _fit(study: multilevel.Study) -> jlogit.MultilevelFit:
    fit = jlogit.fit_multilevel(study.x, study.y, [jlogit.GroupTerm(*term) for term in study.terms])
    harness.require(fit.converged, fit.explain())
    return fit


def _glmer() -> np.ndarray:
    if shutil.which("Rscript") is None:
        raise data.UnavailableError("Rscript is not on the PATH, so glmer cannot be timed")
    command = ["Rscript", "-", str(data.path("verbagg.csv.gz"))]
    done = subprocess.run(command, input=_GLMER, capture_output=True, text=True, check=False)
    if done.returncode:
        raise data.UnavailableError(f"R could not run glmer: {' '.join(done.stderr.split())}")
    return np.loadtxt(done.stdout.splitlines())


def verbagg() -> list[Row]:
    study, (first, second) = multilevel.verbagg(), _glmer()
    command = [sys.executable, "-m", "benchmarks.multilevel"]
    cold = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    fit = _fit(study)
    warm = float(np.median([harness.timed(partial(_fit, study))[0] for _ in range(5)]))
    gap = abs(fit.log_likelihood - first[1])
    error = abs(np.append(fit.estimate, np.sqrt(fit.covariance.diagonal())) - first[2:]).max()
    harness.require(gap < 0.05 and error < 0.005, f"glmer differs by {gap:.1e} and {error:.1e}")
    accuracy = f"log-likelihoods {gap:.0e} apart, estimates and errors {error:.0e}"
    work, extra = "crossed VerbAgg", max(cold - warm, 0)
    return [
        Row(work, warm, extra, None, accuracy, "glmer", second[0], second[0] / warm, 3),
        Row(f"cold: {work}", cold, 0, None, accuracy, "glmer", first[0], first[0] / cold, 1),
    ]


def tenfold(small: tuple[int, int, int], large: tuple[int, int, int], *, nested: bool) -> list[Row]:
    """The sizes are the rows and the levels of the two factors."""
    little, big = (
        partial(_fit, multilevel.simulated(*sizes, nested=nested)) for sizes in (small, large)
    )
    name = "{:,} rows, {:,} and {:,} levels".format
    return harness.compare(
        f"{'nested' if nested else 'crossed'}, {name(*large)}",
        big,
        [Peer(name(*small), little, round(1 / _MAX_GROWTH, 4))],
        cold_seconds=0,
        memory=None,
        accuracy="converged",
    )


CASES = [
    verbagg,
    partial(tenfold, (10_000, 1_000, 100), (100_000, 10_000, 1_000), nested=True),
    partial(tenfold, (10_000, 500, 50), (100_000, 5_000, 50), nested=False),
    partial(tenfold, (10_000, 500, 500), (100_000, 5_000, 500), nested=False),
    partial(tenfold, (10_000, 500, 50), (100_000, 5_000, 500), nested=False),
]

if __name__ == "__main__":
    print(harness.timed(partial(_fit, multilevel.verbagg()))[0])
