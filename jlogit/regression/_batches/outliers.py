"""The test of `jlogit._solvers.outliers`, in passes over the data."""

import numpy as np

from jlogit._core.backend import on_host
from jlogit._solvers.outliers import MAX_COLUMNS, differ_in_rank, spectrum
from jlogit.regression._batches.minimise import Objective
from jlogit.regression._batches.passes import Sums, as_numpy

# How many times the typical rows' curvature the outliers may have, for each solver.
_NEWTON_LIMIT, _QUASI_NEWTON_LIMIT = 1e10, 1e6
# Past this many times an outlier can pin its column, which shows in a step that changes its score.
_PINNING_LIMIT, _UNSETTLED_CHANGE = 1e3, 0.1


def are_hiding_rows(objective: Objective, end: Sums) -> bool:
    """Whether outliers take a direction that the data has from the last Hessian."""
    passes, width = objective.passes, end.params.shape[-1]
    limit = _QUASI_NEWTON_LIMIT if end.hessian is None else _NEWTON_LIMIT
    rounding = 100 / limit
    with on_host():
        # Spare the passes where the Hessian shows that nothing is lost.
        if end.hessian is not None and spectrum(end.hessian[:width, :width])[0] > rounding:
            return False
    sizes = passes.typical_sizes(np.zeros_like(passes.survey.origin))
    dominance = passes.features(end.diagonal) / sizes**2 / passes.survey.total_weight

    if end.hessian is None and (pinned := dominance > _PINNING_LIMIT).any():
        # L-BFGS stops once an outlier's loss is small, though it still holds its column back.
        step = objective.subgradient(end) / objective.diagonal(end) * passes.stack(1.0 * pinned)
        if passes.evaluate(end.params, step).largest > _UNSETTLED_CHANGE:
            return True

    picked = np.argsort(-dominance)[: min(MAX_COLUMNS, np.count_nonzero(dominance > limit))]
    if len(picked) < 2:
        return False
    grams = np.zeros((2, len(picked) + 1, len(picked) + 1))
    for rows in passes.source:
        x = np.column_stack([as_numpy(rows.x[:, picked]) / sizes[picked], np.ones(len(rows.y))])
        grams += [(z.T * rows.weight) @ z for z in (x, x / np.abs(x).max(1, keepdims=True))]
    with on_host():
        return bool(differ_in_rank(grams, rounding))
