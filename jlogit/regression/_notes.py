"""The cautions printed below a summary's table."""

from collections.abc import Sequence

import numpy as np

from jlogit.regression._result import Fit
from jlogit.regression._table import (
    CONSTANT,
    DROPPED,
    NOT_IDENTIFIED,
    ONE_CLUSTER,
    ONE_ROW,
    SEPARATED,
)


def on_fit(fit: Fit, features: Sequence[str], marks: set[str]) -> tuple[str, ...]:
    has_penalty = any(np.asarray(penalty).any() for penalty in (fit.l2, fit.l1))
    notes = {
        fit.explain(features): not fit.converged,
        f"a value marked '{SEPARATED}' is only where the solver stopped.": SEPARATED in marks,
        "some coefficients are not identified: their columns are constant or collinear, so other "
        "values fit equally well. Drop the redundant columns.": NOT_IDENTIFIED in marks,
        "the sets' own intercepts absorb a column that is constant within sets, so it has no "
        "estimate.": CONSTANT in marks,
        "the penalty biases the estimates, so p-values and intervals are not valid. Standard "
        "errors describe the curvature at the penalised estimate.": has_penalty,
        "coefficients that the L1 penalty set to zero have no standard error, and the others "
        "ignore that selection.": DROPPED in marks,
        "where one cluster alone determines a coefficient, as with a dummy that is 1 in that "
        "cluster only, the fit leaves no residual from which to estimate its "
        "error.": ONE_CLUSTER in marks,
        "where one row alone determines a coefficient, the fit leaves no residual from which to "
        "estimate its robust error.": ONE_ROW in marks,
        "Firth's estimate, with standard errors from the unpenalised Fisher information. Wald "
        "intervals are rough where the data is separated.": fit.firth,
    }
    return tuple(note for note, applies in notes.items() if applies)


def on_covariance(
    kind: str, num_groups: int | None, size: float, is_sampled: bool
) -> tuple[str, ...]:
    are_few = num_groups is not None and num_groups < max(30, size + 1)
    notes = {
        f"with only {num_groups} groups, clustered errors tend to be too small.": are_few,
        "model-based errors are not valid under unequal sampling weights; pass "
        "covariance='robust'.": is_sampled and kind == "model",
    }
    return tuple(note for note, applies in notes.items() if applies)
