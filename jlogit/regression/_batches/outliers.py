"""The test of `jlogit._solvers.outliers`, in passes over the data."""

import numpy as np
from scipy import sparse

from jlogit._matrix.sparse import typical_sizes
from jlogit._solvers.outliers import CLEAR, MAX_COLUMNS
from jlogit.regression._batches.minimise import Objective, Outcome
from jlogit.regression._batches.source import Source

# How many times the typical rows' curvature the outliers may have, for each solver.
_NEWTON_LIMIT = 1e10
_QUASI_NEWTON_LIMIT = 1e6
_PINNING_LIMIT = 1e3
_UNSETTLED_REACH = 0.1


def hide_rows(objective: Objective, end: Outcome) -> bool:
    """Whether outliers take a direction that the data has from the last Hessian."""
    passes, totals, source = objective.passes, end.totals, objective.passes.source
    width = totals.diagonal.shape[1]
    limit = _QUASI_NEWTON_LIMIT if totals.hessian is None else _NEWTON_LIMIT
    # Spare the passes where the Hessian shows that nothing is lost.
    if totals.hessian is not None and _rank(totals.hessian[:width, :width], 100 / limit) == width:
        return False
    sizes, features = _sizes(source), slice(source.num_features)
    excess = np.zeros(width)
    excess[features] = totals.diagonal[:, features].max(0) / sizes**2 / passes.survey.classes.sum()

    if totals.hessian is None and (pinned := excess > _PINNING_LIMIT).any():
        # L-BFGS stops once an outlier's loss is small, though it still holds its column back.
        step = objective.slopes(end.params, totals) * objective.scale(totals) ** 2 * pinned
        if passes.evaluate(end.params, step, full=False).reach > _UNSETTLED_REACH:
            return True

    picked = np.argsort(-excess)[: min(MAX_COLUMNS, np.count_nonzero(excess > limit))]
    if len(picked) < 2:
        return False
    seen, levelled = np.zeros((2, len(picked) + 1, len(picked) + 1))
    for chunk in source:
        x = sparse.csr_array(chunk.x[:, picked], dtype=float).toarray() / sizes[picked]
        x = np.column_stack([x, np.ones(len(x))])
        for gram, rows in (seen, x), (levelled, x / np.abs(x).max(1, keepdims=True)):
            gram += (rows.T * chunk.weight) @ rows
    return _rank(seen, 100 / limit) < _rank(levelled, CLEAR)


def _sizes(source: Source) -> np.ndarray:
    logs, counts = np.zeros((2, source.num_features))
    for chunk in source:
        columns = sparse.csc_array(chunk.x[chunk.weight > 0], dtype=float)
        logs += np.diff(columns.indptr) * np.log(typical_sizes(columns))
        counts += np.diff(columns.indptr)
    return np.exp(logs / counts.clip(1))


def _rank(gram: np.ndarray, threshold: float) -> int:
    scale = np.where(np.diag(gram) > 0, np.diag(gram), 1) ** -0.5
    return int(np.linalg.matrix_rank(scale[:, None] * gram * scale, threshold, hermitian=True))
