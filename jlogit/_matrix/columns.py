"""Statistics of the columns of a NumPy array or a SciPy matrix: where they lie, and their sizes.

They also serve rows that come in parts. The parts' `bounds` merge by their maximum and their
`log_sizes` by their sum, and any part's `medians` will do.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit._matrix.dense import CODE_RATIO, PROFILE_ROWS

PerColumn = Float[np.ndarray, " columns"]
PairPerColumn = Float[np.ndarray, "2 columns"]


def sample(x: Any, counted: np.ndarray | None = None) -> Any:
    """A few evenly spread rows, among those that are `counted`."""
    count = x.shape[0] if counted is None else np.count_nonzero(counted)
    picks = (2 * np.arange(PROFILE_ROWS) + 1) * count // (2 * PROFILE_ROWS)
    return x[picks if counted is None else np.flatnonzero(counted)[picks]]


def medians(x: Any) -> PerColumn:
    """Those of a `sample`. Each is one of its column's values, so a constant cancels exactly."""
    rows = sample(x)
    if isinstance(rows, np.ndarray):
        return np.sort(rows, axis=0)[PROFILE_ROWS // 2].astype(np.float64)
    result = np.zeros(x.shape[1])
    filled = np.flatnonzero(np.bincount(rows.indices) > PROFILE_ROWS // 2)
    result[filled] = medians(rows[:, filled].toarray())
    return result


def bounds(x: np.ndarray, counted: np.ndarray | None = None) -> PairPerColumn:
    """The highest value and minus the lowest, among the rows that are `counted`."""
    among = {"axis": 0, "dtype": np.float64, "where": counted is None or counted[:, None]}
    high = np.maximum.reduce(x, initial=-np.inf, **among)
    return np.stack([high, -np.minimum.reduce(x, initial=np.inf, **among)])


@np.errstate(over="ignore", invalid="ignore")
def origins(middle: PerColumn, extremes: PairPerColumn, dtype: np.dtype) -> PerColumn:
    """`middle` for each column whose `bounds` stay within half of it, else zero.

    Subtracting such an origin costs no value a digit, and saves many if `dtype` would round them.
    """
    middle = middle.astype(dtype)
    distance = np.maximum(extremes[0] - middle, extremes[1] + middle)
    return np.where(np.isfinite(middle) & (distance < np.abs(middle) / 2), middle, 0)


def log_sizes(columns: Any) -> PairPerColumn:
    """For a CSC matrix, the summed logs of each column's non-zeros, and their number.

    A column's largest value is left out if it is a code, `CODE_RATIO` times all others.
    """
    if not columns.data.all():
        columns = columns.copy()
        columns.eliminate_zeros()
    filled = np.diff(columns.indptr) > 0
    starts, counts = columns.indptr[:-1][filled], np.diff(columns.indptr)[filled]
    logs = np.abs(columns.data)
    np.log(logs, out=logs)
    if logs.max(initial=0) - logs.min(initial=0) > np.log(CODE_RATIO):
        is_top = logs == np.repeat(np.maximum.reduceat(logs, starts), counts)
        second = np.maximum.reduceat(np.where(is_top, -np.inf, logs), starts)
        limit = np.where(second > -np.inf, second + np.log(CODE_RATIO), np.inf)
        is_real = logs <= np.repeat(limit, counts)
        logs, counts = logs * is_real, np.add.reduceat(is_real, starts, dtype=int)
    result = np.zeros((2, columns.shape[1]), columns.dtype)
    result[:, filled] = np.add.reduceat(logs, starts), counts
    return result


def typical_sizes(logs: PairPerColumn) -> PerColumn:
    """The geometric means from `log_sizes`, which an outlier hardly moves; 1 for no values."""
    return np.exp(logs[0] / logs[1].clip(1))
